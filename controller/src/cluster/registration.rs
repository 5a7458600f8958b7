//! Keeps this controller registered under a lease, and knows whether it still is.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::{ControllerId, Moment, features};
use leasehand_proto::Build;
use leasehand_proto::v1::Registration;
use prost::Message;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{info, warn};

use super::election::campaign;
use crate::marker::{self, MarkerError};
use crate::node::Node;
use crate::store::{LeaseId, Op, Pages, Span, StoreError};
use crate::{clock, layout};

/// Asked of the store, which may grant more.
const TTL: Duration = Duration::from_secs(3);

/// Whether this controller is registered, and whether it can currently prove it.
#[derive(Clone, Copy, Debug, Default)]
pub struct RegistrationStatus {
    pub registered: Option<Registered>,
    /// A read that was sent within the last TTL showed the registration.
    pub in_touch: bool,
}

/// One registration of this controller. Each has a new id, and the epochs granted under it end with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Registered {
    pub id: ControllerId,
    pub lease: LeaseId,
    pub ttl: Duration,
}

/// Registers, campaigns for the lead while the registration stands, and registers again whenever it is lost. Returns
/// only with an error that should stop the controller.
pub async fn stay_registered(node: Arc<Node>) -> anyhow::Result<()> {
    let mut backoff = super::backoff();
    let mut last_error = None;
    loop {
        match register(&node).await {
            Ok(Err(mismatch)) => anyhow::bail!("cannot join the cluster: {mismatch}"),
            Ok(Ok((registered, value))) => {
                info!(id = %registered.id, "registered");
                last_error = None;
                backoff.reset();
                node.registration.send_replace(RegistrationStatus { registered: Some(registered), in_touch: false });
                let confirmed = watch::Sender::new(Moment::default());
                // A task of its own, so that nothing that the leader does can hold up the renewals.
                let mut leading = JoinSet::new();
                leading.spawn(campaign(node.clone(), registered, value));
                tokio::select! {
                    () = renew(&node, registered) => {}
                    () = confirm(&node, registered, &confirmed) => {}
                    () = keep_in_touch(&node, confirmed.subscribe()) => {}
                    Some(failure) = leading.join_next() => return failure?,
                }
                leading.shutdown().await;
                warn!(id = %registered.id, "the registration is gone; registering again");
                node.registration.send_replace(RegistrationStatus::default());
                node.sessions.handle_unregistered();
                // An eviction deletes the registration but not its lease, which may hold the leader key too. Revoking
                // the lease frees that key at once.
                _ = node.store.revoke(registered.lease).await;
            }
            Err(error) => {
                if last_error.as_ref() != Some(&error) {
                    warn!("cannot register: {error}");
                }
                if error == StoreError::NoSpace {
                    crate::leadership::make_room(&node).await;
                }
                last_error = Some(error);
            }
        }
        sleep(backoff.next_delay()).await;
    }
}

/// The inner error says that a registered controller has no version of the protocol in common with this one, or that
/// the store's format has risen past this build's while it was not registered.
async fn register(node: &Node) -> Result<Result<(Registered, Bytes), String>, StoreError> {
    if let Some(mismatch) = mismatch(node, None).await? {
        return Ok(Err(mismatch));
    }
    if let Err(MarkerError::Refused(why)) = marker::of_store(&*node.store, node.authority.cluster_id()).await {
        return Ok(Err(why));
    }
    let lease = node.store.grant(TTL).await?;
    let id = ControllerId(fastrand::u64(1..));
    let registration = Registration {
        id: id.0,
        address: node.address.clone(),
        version: Build::OURS.release.to_owned(),
        protocol: Build::OURS.newest,
        oldest_protocol: Build::OURS.oldest,
        ttl_ms: lease.ttl.as_millis() as u64,
        since_ms: clock::now().wall.0,
        features: features::names(node.settings.features),
        safe_mode: node.settings.safe_mode,
    };
    let (key, value) = (layout::registration(id), Bytes::from(registration.encode_to_vec()));
    let put = Op::Put { key, value: value.clone(), lease: Some(lease.id) };
    let _ = node.store.commit(Vec::new(), vec![put]).await?;
    // Two incompatible controllers that start together can both pass the check above. So each checks again against
    // those registered before it, and the later one withdraws.
    if let Some(mismatch) = mismatch(node, Some(id)).await? {
        _ = node.store.revoke(lease.id).await;
        return Ok(Err(mismatch));
    }
    Ok(Ok((Registered { id, lease: lease.id, ttl: lease.ttl }, value)))
}

/// Compares this build with those of the registered controllers, or of those that registered `before` one.
async fn mismatch(node: &Node, before: Option<ControllerId>) -> Result<Option<String>, StoreError> {
    let (mut pages, mut members) = (Pages::new(&*node.store, Span::prefix(layout::MEMBERS)), Vec::new());
    while let Some(items) = pages.next().await? {
        members.extend(items.into_iter().filter(|item| ![layout::LEADER, layout::HALTED].contains(&item.key.as_str())));
    }
    members.sort_by_key(|item| item.created);
    let own = before.map(layout::registration);
    for item in members.iter().take_while(|item| Some(&item.key) != own.as_ref()) {
        let other = layout::message::<Registration>(&item.key, &item.value)?;
        let build = Build { release: &other.version, oldest: other.oldest_protocol, newest: other.protocol };
        if let Err(why) = Build::OURS.agree("this controller", build, &format!("the one at {}", other.address)) {
            return Ok(Some(why));
        }
    }
    Ok(None)
}

/// Returns when the lease has ended.
async fn renew(node: &Node, registered: Registered) {
    let mut backoff = super::backoff();
    loop {
        match node.store.renew(registered.lease).await {
            Ok(()) => {
                backoff.reset();
                sleep(registered.ttl / 4).await;
            }
            Err(StoreError::LeaseGone) => return,
            Err(_) => sleep(backoff.next_delay()).await,
        }
    }
}

/// Returns when the registration is gone. Only a read proves that it stands: etcd may acknowledge the renewal of a
/// lease that it is revoking.
async fn confirm(node: &Node, registered: Registered, confirmed: &watch::Sender<Moment>) {
    let (key, mut backoff) = (layout::registration(registered.id), super::backoff());
    loop {
        let sent = clock::steady();
        match node.store.get(&key).await {
            Ok(Some(_)) => {
                node.sessions.handle_confirmed(sent, registered.ttl);
                confirmed.send_replace(sent + registered.ttl);
                backoff.reset();
                sleep(registered.ttl / 4).await;
            }
            Ok(None) => return,
            Err(_) => sleep(backoff.next_delay()).await,
        }
    }
}

/// Keeps [`RegistrationStatus::in_touch`] true for exactly as long as the latest confirmation is valid.
async fn keep_in_touch(node: &Node, mut confirmed: watch::Receiver<Moment>) {
    loop {
        let left = confirmed.borrow_and_update().since(clock::steady());
        let in_touch = !left.is_zero();
        node.registration
            .send_if_modified(|registration| std::mem::replace(&mut registration.in_touch, in_touch) != in_touch);
        tokio::select! {
            _ = confirmed.changed() => {}
            () = sleep(left), if in_touch => {}
        }
    }
}
