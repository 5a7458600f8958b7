//! Decides when finished runs and old events move to the archive.

use std::sync::atomic::Ordering;

use leasehand_model::Timestamp;
use leasehand_model::request::{ForgetEvents, ForgetRuns};
use leasehand_model::run::Backlog;
use tokio::time::{Instant, sleep, sleep_until};

use super::copy::{self, BATCH_EVENTS, BATCH_JOBS, BATCH_RUNS, KEPT_EVENTS, KEPT_EVENTS_WHEN_FULL};
use super::{PAUSE, Result, Task, Upkeep, wall_before};

pub(super) async fn run(upkeep: &Upkeep) {
    let mut commits = upkeep.leader.commits();
    let (mut held, mut next_round, mut alerted) = (Backlog::default(), Instant::now(), false);
    loop {
        commits.mark_unchanged();
        // Age counts only once in a while, or a steady trickle would make a segment of each run and event.
        let by_age = Instant::now() >= next_round;
        let cutoff = by_age.then(|| wall_before(upkeep.period() / 2));
        let Some(left) = upkeep.persist(Task::Archiving, || pass(upkeep, held, cutoff, alerted)).await else { return };
        held = left;
        if by_age {
            next_round = Instant::now() + upkeep.period() / 2;
        }
        sleep(PAUSE).await;
        alerted = tokio::select! {
            biased;
            () = upkeep.pressure.notified() => true,
            changed = commits.changed() => if changed.is_err() { return } else { false },
            () = sleep_until(next_round) => false,
        };
    }
}

/// Moves each full batch, and what is older than `cutoff`. `held` is the part of the backlog that had to stay last
/// time, because live runs wait for it, and so fills no batch. The same is returned for next time. `alerted` says
/// that the store has just become too full, or has just got room again.
async fn pass(upkeep: &Upkeep, mut held: Backlog, cutoff: Option<Timestamp>, alerted: bool) -> Result<Backlog> {
    let is_old = |time: Option<Timestamp>| time.zip(cutoff).is_some_and(|(time, cutoff)| time <= cutoff);
    let mut first_batch = true;
    loop {
        let backlog = upkeep.leader.read(|view| view.backlog()).await?;
        let pressed = upkeep.pressed.load(Ordering::Relaxed);
        let runs_due = backlog.runs >= held.runs + BATCH_RUNS
            || backlog.jobs >= held.jobs + BATCH_JOBS
            || pressed && backlog.runs > 0
            || first_batch && is_old(backlog.oldest);
        let mut moved = false;
        if runs_due {
            (moved, held) = move_runs(upkeep).await?;
        }
        // A few events can be large, as each submission carries its workflow. They leave a full store with their runs.
        let drain = pressed && (alerted || moved);
        let through = backlog.last_event.saturating_sub(if drain { KEPT_EVENTS_WHEN_FULL } else { KEPT_EVENTS });
        if let Some(oldest) = copy::oldest_event(&*upkeep.store).await?.filter(|oldest| oldest.seq <= through)
            && (drain
                || through - oldest.seq >= if pressed { KEPT_EVENTS } else { BATCH_EVENTS }
                || first_batch && is_old(Some(oldest.time)))
            && let Some(last) =
                copy::events(&*upkeep.store, &upkeep.archive, through.min(oldest.seq + BATCH_EVENTS - 1)).await?
        {
            upkeep.leader.serve(ForgetEvents(last)).await?;
            moved = true;
        }
        if !moved {
            return Ok(held);
        }
        upkeep.freed.notify_one();
        first_batch = false;
        if pressed {
            sleep(PAUSE).await;
        }
    }
}

/// Returns whether any could move, and the backlog that cannot.
async fn move_runs(upkeep: &Upkeep) -> Result<(bool, Backlog)> {
    let ids = upkeep.leader.read(|view| view.archivable(BATCH_RUNS, BATCH_JOBS)).await?;
    copy::runs(&*upkeep.store, &upkeep.archive, &ids).await?;
    let moved = !ids.is_empty();
    upkeep.leader.serve(ForgetRuns(ids)).await?;
    let held =
        upkeep.leader.read(|view| if view.archivable(1, 1).is_empty() { view.backlog() } else { Backlog::default() });
    Ok((moved, held.await?))
}
