//! Leads the cluster: runs the leader's driver on a thread of its own, and the tasks that only a leader has.

mod calls;
mod commit;
mod driver;
mod handle;
mod log_consumer;

use std::sync::Arc;
use std::time::Duration;

pub use commit::Transaction;
pub use handle::{CallError, LeaderHandle};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::commit::StepDown;
use self::driver::Driver;
use crate::cluster::Registered;
use crate::node::Node;
use crate::store::{Revision, StoreError};
use crate::{notify, upkeep};

/// Leads until something goes wrong, or this future is dropped. `key_revision` is the leader key's create revision.
pub async fn lead(node: &Arc<Node>, me: Registered, key_revision: Revision) -> StepDown {
    let (stop, (loaded, ready)) = (CancellationToken::new(), oneshot::channel());
    let _stop_on_drop = stop.clone().drop_guard();
    let (own, runtime) = (node.clone(), Handle::current());
    let drive = async move {
        let driver = match Driver::load(&own, me, key_revision).await {
            Ok(driver) => driver,
            Err(why) => return why,
        };
        let (handle, inbox) = LeaderHandle::new(driver.commits());
        _ = loaded.send((handle, driver.demand(), driver.notifiers()));
        driver.run(inbox).await
    };
    // The runtime's own threads answer heartbeats, so however long the leader computes, it must not hold one of them.
    let thread = tokio::task::spawn_blocking(move || {
        runtime.block_on(async {
            tokio::select! {
                biased;
                () = stop.cancelled() => StepDown::Replaced,
                why = drive => why,
            }
        })
    });
    let (mut tasks, mut _published) = (JoinSet::new(), None);
    if let Ok((handle, demand, notifiers)) = ready.await {
        _published = Some(Published::new(node, handle.clone()));
        tasks.spawn(log_consumer::run(
            node.clone(),
            handle.clone().on_account_of("rules".into(), Default::default()),
            demand,
        ));
        tasks.spawn(notify::run(
            node.clone(),
            handle.clone().on_account_of("notifiers".into(), Default::default()),
            notifiers,
        ));
        tasks.spawn(upkeep::run(node.clone(), handle));
    }
    thread.await.unwrap_or_else(|error| StoreError::Broken(error.to_string()).into())
}

/// What any controller does when the store is full.
pub async fn make_room(node: &Node) {
    warn!("the store is full; archiving and compacting it");
    if let Err(error) = upkeep::rescue(&*node.store, &node.archive).await {
        warn!("cannot make room in the store: {error}");
    }
    tokio::time::sleep(Duration::from_millis(500)).await;
}

/// Offers the leader to this controller's handlers for exactly as long as it leads.
struct Published<'a>(&'a Node);

impl<'a> Published<'a> {
    fn new(node: &'a Node, handle: LeaderHandle) -> Published<'a> {
        node.leading.send_replace(Some(handle));
        Published(node)
    }
}

impl Drop for Published<'_> {
    fn drop(&mut self) {
        self.0.leading.send_replace(None);
    }
}
