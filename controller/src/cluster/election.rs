//! Takes the leader key when it is free, leads, and gives the key up when in doubt.

use std::sync::Arc;

use bytes::Bytes;
use tracing::{error, warn};

use super::Registered;
use crate::layout::{HALTED, LEADER};
use crate::leadership::{self, lead};
use crate::node::Node;
use crate::store::{Op, Precondition, Store, StoreError};

/// Runs for as long as the registration stands. `value` is the registration, of which the leader key is a copy.
pub async fn campaign(node: Arc<Node>, me: Registered, value: Bytes) -> anyhow::Result<()> {
    let node = &node;
    let (mut members, mut backoff) = (node.members.subscribe(), super::backoff());
    loop {
        node.registration.subscribe().wait_for(|registration| registration.in_touch).await?;
        let free = |members: &super::Members| members.leader.as_ref().is_none_or(|elected| elected.id == me.id);
        let elected = members
            .wait_for(|members| members.known && members.halted.is_none() && free(members))
            .await?
            .leader
            .clone();
        // This controller leads only once the watch shows it holding the key, whatever its put returned. That resolves
        // a put whose outcome is in doubt. It also ensures that the watch has delivered every registration under which
        // an earlier leader granted an epoch.
        let failure = match elected {
            None => {
                // This controller stepped down because its peers could not reach it, so they get one TTL to take the
                // key. If none does, it campaigns after all: an unreachable leader is better than none.
                if node.reachability.is_doubtful() {
                    let taken = members.wait_for(|members| members.leader.is_some());
                    if tokio::time::timeout(me.ttl, taken).await.is_ok() {
                        continue;
                    }
                }
                let preconditions = [LEADER, HALTED].map(|key| Precondition::Absent(key.to_owned()));
                let put = Op::Put { key: LEADER.to_owned(), value: value.clone(), lease: Some(me.lease) };
                node.store.commit(preconditions.into(), vec![put]).await.err()
            }
            Some(elected) => {
                let ours = |members: &super::Members| members.leader.as_ref() == Some(&elected);
                let mut members = node.members.subscribe();
                let why = tokio::select! {
                    why = lead(node, me, elected.created) => why.to_string(),
                    why = node.reachability.lost(node) => why,
                    () = node.out_of_touch() => "the store has not answered for a TTL".to_owned(),
                    _ = members.wait_for(|members| !ours(members)) => "the leader key is gone".to_owned(),
                };
                warn!("stepping down: {why}");
                let precondition = Precondition::Created(LEADER.to_owned(), elected.created);
                let resigned = node.store.commit(vec![precondition], vec![Op::Delete(LEADER.to_owned())]).await;
                tokio::time::sleep(backoff.next_delay()).await;
                resigned.err()
            }
        };
        match failure {
            Some(StoreError::NoSpace) => leadership::make_room(node).await,
            Some(_) => tokio::time::sleep(backoff.next_delay()).await,
            None if members.has_changed()? => {}
            None => _ = tokio::time::timeout(me.ttl, members.changed()).await,
        }
    }
}

/// The store has lost commits, and whoever led from it could run jobs again. Stops every controller from leading.
pub async fn halt(store: &dyn Store, evidence: &str) {
    let reason = format!(
        "the store has been rolled back ({evidence}), so no controller leads; take a `leasehand backup`, stop the \
         controllers, and `leasehand restore` it"
    );
    error!("{reason}");
    let ops =
        vec![Op::Put { key: HALTED.to_owned(), value: reason.into(), lease: None }, Op::Delete(LEADER.to_owned())];
    if let Err(error) = store.commit(Vec::new(), ops).await {
        warn!("cannot record that: {error}");
    }
}
