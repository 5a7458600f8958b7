//! Frees space in a store that takes no more writes, where nobody can register or lead.

use std::collections::BTreeSet;

use leasehand_model::RunId;
use leasehand_model::records::{Record, Write};

use super::copy::{self, BATCH_JOBS, BATCH_RUNS, KEPT_EVENTS_WHEN_FULL};
use super::{Result, compact_history};
use crate::archive::Archive;
use crate::layout;
use crate::store::{MAX_OPS, Op, Outcome, Pages, Precondition, Span, Store};

/// Archives what can be, and gives the space back. It only deletes from the store, and several may do it at once.
///
/// What compaction frees is given back even if the archive cannot be written.
pub async fn rescue(store: &(dyn Store + 'static), archive: &Archive) -> Result<()> {
    compact_history(store).await?;
    let evacuated = evacuate(store, archive).await;
    compact_history(store).await?;
    // Defragmenting pauses each member, so it is not repeated once another controller has done it.
    if !store.health().await?.alarms.is_empty() {
        store.reclaim().await?;
    }
    evacuated
}

async fn evacuate(store: &(dyn Store + 'static), archive: &Archive) -> Result<()> {
    let Some(head) = store.get(layout::HEAD).await? else { return Ok(()) };
    // Once a leader writes again, a new run may wait for one of these, and the rest is that leader's to archive.
    let delete = async |ops: &[Op]| -> Result<bool> {
        let unchanged = Precondition::Modified(layout::HEAD.into(), head.modified);
        Ok(store.commit(vec![unchanged], ops.to_vec()).await? != Outcome::Refused)
    };
    for batch in batches(&finished(store).await?) {
        copy::runs(store, archive, &batch).await?;
        let deletes: Vec<_> = copy::spans(&batch).into_iter().map(Op::DeleteSpan).collect();
        for ops in deletes.chunks(MAX_OPS) {
            if !delete(ops).await? {
                return Ok(());
            }
        }
    }
    let through = layout::head(&head)?.event.saturating_sub(KEPT_EVENTS_WHEN_FULL);
    while let Some(last) = copy::events(store, archive, through).await?
        && delete(&[layout::op(Write::DeleteEvents(last))]).await?
    {}
    Ok(())
}

/// The runs that have ended and that no run still waits for, each with the number of its stored jobs.
async fn finished(store: &dyn Store) -> Result<Vec<(RunId, usize)>> {
    let (mut ended, mut awaited, mut after, mut jobs) = (Vec::new(), BTreeSet::new(), None, 0);
    let mut pages = Pages::new(store, Span::prefix(layout::RUNS));
    while let Some(items) = pages.next().await? {
        for item in &items {
            match layout::record(item)? {
                Record::Run(run) => (after, jobs) = (run.after, 0),
                Record::Progress(run, progress) if progress.finished.is_some() => ended.push((run, jobs)),
                Record::Progress(_, progress) => awaited.extend(after.filter(|_| progress.cleared.is_none())),
                _ => jobs += 1,
            }
        }
    }
    ended.retain(|(run, _)| !awaited.contains(run));
    Ok(ended)
}

fn batches(runs: &[(RunId, usize)]) -> Vec<Vec<RunId>> {
    let (mut batches, mut jobs) = (Vec::<Vec<_>>::new(), 0);
    for (run, size) in runs {
        match batches.last_mut().filter(|batch| batch.len() < BATCH_RUNS && jobs < BATCH_JOBS) {
            Some(batch) => batch.push(*run),
            None => {
                batches.push(vec![*run]);
                jobs = 0;
            }
        }
        jobs += size;
    }
    batches
}
