//! Deletes what is older than `--retain`: archived runs and events, and the output, late results and uploads of runs.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use leasehand_model::limits::MAX_NOTIFIER_HOLD;
use leasehand_model::records::Record;
use leasehand_model::request::{ForgetLateResults, SaveNotifierCursors, SaveRuleCursors};
use leasehand_model::{AttemptId, RunId, Timestamp, Upload};

use super::{Result, Task, Upkeep, UpkeepError, copy, wall_before};
use crate::layout::{OUTPUT, UPLOADS};
use crate::store::{Pages, Span};
use crate::{layout, uploads};

/// However short retention is, an upload or a segment gets this long to be finished and used.
const MIN_AGE: Duration = Duration::from_secs(3600);
/// When a new leader first sweeps. It has more pressing work at first, but if it waited a whole period, frequent
/// failovers could keep retention from ever running.
const FIRST_SWEEP: Duration = Duration::from_secs(60);

pub(super) async fn run(upkeep: &Upkeep) {
    tokio::time::sleep(FIRST_SWEEP.min(upkeep.period())).await;
    while upkeep.persist(Task::Retention, || sweep(upkeep)).await.is_some() {
        tokio::time::sleep(upkeep.period()).await;
    }
}

async fn sweep(upkeep: &Upkeep) -> Result<()> {
    let cutoff = wall_before(upkeep.retain);
    sweep_events(upkeep, cutoff).await?;
    let expired = upkeep.archive.expire_runs(cutoff).await?;
    sweep_output(upkeep, &expired).await?;
    sweep_late_results(upkeep, cutoff).await?;
    upkeep.archive.expire_loose_records(upkeep.retain.max(MIN_AGE)).await?;
    sweep_uploads(upkeep).await
}

/// Spares the events that a rule has yet to deal with. Those that a notifier has yet to deliver are spared only up to a
/// fixed age, and it records them as given up when it finds them gone.
async fn sweep_events(upkeep: &Upkeep, cutoff: Timestamp) -> Result<()> {
    let of_rules = upkeep.leader.serve(SaveRuleCursors).await?.unwrap_or(u64::MAX);
    let of_notifiers = upkeep.leader.serve(SaveNotifierCursors).await?.unwrap_or(u64::MAX);
    let audit_cutoff = wall_before(upkeep.audit_retain);
    upkeep.archive.expire_events(cutoff, audit_cutoff, of_rules.min(of_notifiers)).await?;
    if of_notifiers < of_rules {
        upkeep.archive.expire_events(cutoff.min(wall_before(MAX_NOTIFIER_HOLD)), audit_cutoff, of_rules).await?;
    }
    Ok(())
}

/// One listing finds the runs that have any output, among them those that a restore forgot or a crash left behind.
async fn sweep_output(upkeep: &Upkeep, expired: &HashSet<RunId>) -> Result<()> {
    let with_output = upkeep.blobs.folders(OUTPUT).await?.into_iter().filter_map(|name| name.parse::<RunId>().ok());
    let (gone, mut unknown): (Vec<_>, Vec<_>) = with_output.partition(|run| expired.contains(run));
    for run in gone {
        upkeep.blobs.delete_all(&format!("{OUTPUT}/{run}")).await?;
    }
    let archived = upkeep.archive.run_coverage().await?;
    unknown.retain(|run| !archived.covers(run.number()));
    for run in unknown_runs(upkeep, unknown).await? {
        let folder = format!("{OUTPUT}/{run}");
        if upkeep.blobs.untouched_for(&folder, upkeep.retain).await? {
            upkeep.blobs.delete_all(&folder).await?;
        }
    }
    Ok(())
}

async fn sweep_late_results(upkeep: &Upkeep, cutoff: Timestamp) -> Result<()> {
    let mut pages = Pages::new(&*upkeep.store, Span::prefix(layout::LATE));
    while let Some(items) = pages.next().await? {
        let mut old = Vec::<AttemptId>::new();
        for item in &items {
            match layout::record(item)? {
                Record::Late(late) if late.reported_at < cutoff => old.push(late.attempt),
                _ => {}
            }
        }
        // A late result is kept as long as its run, which may have ended long after the result came.
        let gone = unknown_runs(upkeep, old.iter().map(|attempt| attempt.run).collect()).await?;
        old.retain(|attempt| gone.contains(&attempt.run));
        if !old.is_empty() {
            upkeep.leader.serve(ForgetLateResults(old)).await?;
        }
    }
    Ok(())
}

/// Those of the runs that neither the store nor the archive holds. A run moves from the first to the second, so they
/// are asked in that order.
async fn unknown_runs(upkeep: &Upkeep, mut runs: Vec<RunId>) -> Result<BTreeSet<RunId>> {
    if runs.is_empty() {
        return Ok(BTreeSet::new());
    }
    let unstored = upkeep.leader.read(|view| {
        runs.retain(|run| view.run(*run).is_none() && !view.expects_more_of(*run));
        runs
    });
    let mut runs = BTreeSet::from_iter(unstored.await?);
    for archived in upkeep.archive.summaries(&runs.iter().map(|run| run.number()).collect::<Vec<_>>()).await? {
        runs.remove(&archived.id);
    }
    Ok(runs)
}

/// An upload is as old as its newest blob, which is `done` unless it was abandoned. An artifact's uploads
/// stay for as long as a run has that artifact, however old they are.
async fn sweep_uploads(upkeep: &Upkeep) -> Result<()> {
    let age = upkeep.retain.max(MIN_AGE);
    let blobs = upkeep.blobs.list(UPLOADS).await?;
    let hash = |name: &str| name.split('/').nth(1).unwrap_or_default().to_owned();
    let uploads = blobs.chunk_by(|one, next| hash(&one.name) == hash(&next.name));
    let stale = uploads.filter(|blobs| blobs.iter().all(|blob| blob.is_older_than(age)));
    let mut stale: BTreeSet<_> = stale.map(|blobs| hash(&blobs[0].name)).collect();
    if stale.is_empty() {
        return Ok(());
    }
    let named = upkeep.leader.read(|view| (view.uploads_in_use(), view.trees_in_use(), view.finished_runs()));
    let (in_use, trees, finished) = named.await?;
    let mut trees = BTreeSet::from_iter(trees);
    trees.extend(artifact_trees(upkeep, &finished).await?);
    for upload in in_use.iter().chain(&trees) {
        stale.remove(&upload.sha256);
    }
    for tree in trees {
        match uploads::manifest(&upkeep.blobs, &tree).await {
            Ok(manifest) => manifest.blobs().iter().for_each(|upload| _ = stale.remove(&upload.sha256)),
            // No job can use it, as after a restore onto other blobs.
            Err(status) if status.code() == tonic::Code::NotFound => {}
            Err(status) => {
                let why = format!("every upload is kept, since manifest {} cannot be read", tree.sha256);
                return Err(UpkeepError::Fault(format!("{why}: {}", status.message())));
            }
        }
    }
    for folder in stale.iter().map(|hash| format!("{UPLOADS}/{hash}")) {
        // A run may have come to use it since the listing. `done` goes first, so that none does from here on.
        if upkeep.blobs.untouched_for(&folder, age).await? {
            upkeep.blobs.delete(&format!("{folder}/done")).await?;
            upkeep.blobs.delete_all(&folder).await?;
        }
    }
    Ok(())
}

/// The manifests of the artifacts of these finished runs, and of all that are archived. A run moves from the store to
/// the archive, so they are read in that order.
async fn artifact_trees(upkeep: &Upkeep, finished: &[RunId]) -> Result<BTreeSet<Upload>> {
    let mut trees = BTreeSet::new();
    for span in copy::spans(finished) {
        let mut pages = Pages::new(&*upkeep.store, span);
        while let Some(items) = pages.next().await? {
            for item in &items {
                trees.extend(layout::record(item)?.artifacts().iter().map(|artifact| artifact.tree.clone()));
            }
        }
    }
    trees.extend(upkeep.archive.artifact_trees().await?);
    Ok(trees)
}
