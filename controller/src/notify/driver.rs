//! Drives the dispatcher: reads the log for it, starts a task for each message, and passes its reports to the leader.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use leasehand_model::Event;
use leasehand_model::notify::Dispatcher;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::Sender;
use crate::clock;
use crate::leadership::{CallError, LeaderHandle};
use crate::node::Node;

/// Positions in the log that are read at once, so that a backlog in a slow blob store delays no other notifier.
const MAX_READS: usize = 8;
/// At the end of the log, events gather for this long. The work for a command's events is then done in one go, and
/// mostly after that command has ended.
const GATHER: Duration = Duration::from_millis(250);
/// The pause after a read or a call that failed.
const RETRY: Duration = Duration::from_secs(1);

/// Works until the leader is deposed, or this future is dropped. `revision` changes with the notifiers' definitions.
pub async fn run(node: Arc<Node>, leader: LeaderHandle, mut revision: watch::Receiver<(usize, u64)>) {
    // A cluster that has no notifier needs no thread for them.
    if revision.wait_for(|(count, _)| *count > 0).await.is_err() {
        return;
    }
    let (stop, runtime) = (CancellationToken::new(), Handle::current());
    let _stop_on_drop = stop.clone().drop_guard();
    let work = async move {
        let sender = Arc::new(Sender::new(node, leader));
        // A report that failed is lost, so the next dispatcher begins at the cursors that were stored.
        while let Err(error @ (CallError::Fault(_) | CallError::Refused(_))) = drive(&sender, &mut revision).await {
            warn!("notifiers start again from their stored cursors: {error}");
            sleep(RETRY).await;
        }
    };
    // Conditions are users' code, and the runtime's own threads answer heartbeats, so this has a thread to itself.
    let until_stopped = async move {
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = work => {}
        }
    };
    _ = tokio::task::spawn_blocking(move || runtime.block_on(until_stopped)).await;
}

async fn drive(sender: &Arc<Sender>, revision: &mut watch::Receiver<(usize, u64)>) -> Result<(), CallError> {
    let (node, leader) = (&*sender.node, &sender.leader);
    let mut dispatcher = Dispatcher::new(fastrand::u64(..));
    let (mut positions, mut reads, mut sends) = (BTreeSet::new(), FuturesUnordered::new(), JoinSet::new());
    // The notifiers whose latest attempt failed. Only the first failure in a row is a warning.
    let mut failing = BTreeSet::new();
    revision.mark_changed();
    loop {
        let now = clock::steady();
        // The oldest position and the newest ones go first, as they do for rules.
        let wanted = dispatcher.demand(now);
        for &after in wanted.first().into_iter().chain(wanted.iter().rev()) {
            if positions.len() < MAX_READS && positions.insert(after) {
                reads.push(async move { (after, read(node, after).await) });
            }
        }
        for message in dispatcher.take_messages(now) {
            let sender = sender.clone();
            sends.spawn(async move { (sender.send(&message).await, message) });
        }
        if let Some(report) = dispatcher.take_report(now) {
            for one in &report.0 {
                for loss in &one.losses {
                    warn!(notifier = one.name, "gave up on events {} to {}: {}", loss.first, loss.last, loss.reason);
                }
            }
            leader.serve(report).await?;
        }
        let deadline = dispatcher.next_deadline(now);
        tokio::select! {
            changed = revision.changed() => match changed {
                Ok(()) => dispatcher.update(leader.read(|view| view.notifiers_to_dispatch()).await?),
                Err(_) => return Ok(()),
            },
            Some((after, events)) = reads.next() => {
                positions.remove(&after);
                let names = dispatcher.hosts_to_look_up(&events);
                let hosts = if names.is_empty() { Vec::new() } else { leader.read(move |view| view.hosts(&names)).await? };
                dispatcher.deliver(clock::now(), after, &events, &hosts);
            }
            Some(Ok(first)) = sends.join_next() => {
                let others = std::iter::from_fn(|| sends.try_join_next()?.ok());
                for (result, message) in [first].into_iter().chain(others) {
                    let notifier = &message.record.notifier.name;
                    match &result {
                        Ok(_) => _ = failing.remove(&message.record.id),
                        Err(error) if failing.insert(message.record.id) => {
                            warn!(notifier, "a notifier has begun to fail: {}", error.detail());
                        }
                        Err(error) => debug!(notifier, "a message failed: {}", error.detail()),
                    }
                    dispatcher.finish(clock::now(), &message, result);
                }
            }
            () = sleep(deadline.unwrap_or_default().since(clock::steady())), if deadline.is_some() => {}
        }
    }
}

/// Waits for the events that come next. If they cannot be read, it returns none after a pause.
async fn read(node: &Node, after: u64) -> Vec<Arc<Event>> {
    if node.log.wait_past(after).now_or_never().is_none() {
        node.log.wait_past(after).await;
        sleep(GATHER).await;
    }
    let events = node.events_after(after).await.unwrap_or_else(|status| {
        warn!("notifiers wait for the events after {after}: {}", status.message());
        Vec::new()
    });
    if events.is_empty() {
        sleep(RETRY).await;
    }
    events
}
