//! Compacts the store's history, and refuses new runs while the store is above its high-water mark or short of disk.

use std::sync::atomic::Ordering;
use std::time::Duration;

use leasehand_model::request::SetFull;
use leasehand_model::syntax::format_size;
use tokio::time::{Instant, sleep};

use super::{PAUSE, Result, Task, Upkeep};
use crate::store::{Health, Revision};

/// etcd's file never shrinks by itself, so it stays as large as its history has ever been. This bounds that history.
const MAX_HISTORY: Revision = 200;
/// How often the store is weighed while it changes or is full.
const CHECK_SIZE_EVERY: Duration = Duration::from_secs(1);
/// A few commits are compacted after so long.
const LINGER: Duration = Duration::from_secs(30);

pub(super) async fn run(upkeep: &Upkeep) {
    tokio::select! {
        () = compact(upkeep) => {}
        () = watch_store_size(upkeep) => {}
    }
}

async fn compact(upkeep: &Upkeep) {
    let (mut commits, mut compacted) = (upkeep.leader.commits(), 0);
    while commits.wait_for(|revision| *revision > compacted).await.is_ok() {
        tokio::select! {
            _ = async { commits.wait_for(|revision| *revision >= compacted + MAX_HISTORY).await.is_ok() } => {}
            () = upkeep.freed.notified() => {}
            () = sleep(LINGER) => {}
        }
        compacted = *commits.borrow();
        // Watches get this long to pass that revision. One that has not, lists again.
        sleep(PAUSE).await;
        upkeep.persist(Task::Compaction, || async { Ok(upkeep.store.compact(compacted).await?) }).await;
    }
}

async fn watch_store_size(upkeep: &Upkeep) {
    let mut commits = upkeep.leader.commits();
    loop {
        commits.mark_unchanged();
        let (began, revision) = (Instant::now(), *commits.borrow());
        let weigh = || upkeep.persist(Task::Weighing, move || check_store_size(upkeep, revision));
        let Some(full) = weigh().await else { return };
        sleep(CHECK_SIZE_EVERY.saturating_sub(began.elapsed())).await;
        // etcd counts a write only when it next syncs its file, so a burst is weighed once more after it has ended.
        if !full && !commits.has_changed().unwrap_or(true) {
            let Some(full) = weigh().await else { return };
            if !full {
                tokio::select! {
                    changed = commits.changed() => if changed.is_err() { return },
                    () = until_short_of_disk(upkeep) => {}
                }
            }
        }
    }
}

/// Another program can fill the disk while nothing is committed.
async fn until_short_of_disk(upkeep: &Upkeep) {
    loop {
        sleep(CHECK_SIZE_EVERY).await;
        if upkeep.disks.store_problem().await.is_some() {
            return;
        }
    }
}

/// Returns whether the store is too full for new runs.
async fn check_store_size(upkeep: &Upkeep, revision: Revision) -> Result<bool> {
    let was_full = upkeep.pressed.load(Ordering::Relaxed);
    if was_full {
        // etcd counts freed pages as in use until its next write, and a store that takes no runs may see none.
        upkeep.store.compact(revision).await?;
        let lease = upkeep.store.grant(CHECK_SIZE_EVERY).await?;
        upkeep.store.revoke(lease.id).await?;
    }
    let health = upkeep.store.health().await?;
    let above_the_mark = (health.used > upkeep.high_water).then(|| refusal(&health, upkeep.high_water));
    let reason = upkeep.disks.store_problem().await.or(above_the_mark);
    let full = reason.is_some();
    if full != was_full {
        match &reason {
            Some(reason) => tracing::warn!("{reason}"),
            None => tracing::info!("the store has room again, and takes new runs"),
        }
        upkeep.leader.serve(SetFull(reason)).await?;
        upkeep.pressed.store(full, Ordering::Relaxed);
        upkeep.pressure.notify_one();
    }
    Ok(full)
}

fn refusal(health: &Health, high_water: u64) -> String {
    let quota = if health.kind == "etcd" { ", and etcd's --quota-backend-bytes with it" } else { "" };
    format!(
        "the store is above its high-water mark of {}, so it takes no new runs; let unfinished runs end or cancel \
         them, check that the controllers can write to the blob store, or raise --high-water{quota}",
        format_size(high_water)
    )
}
