//! Detects a store that has been rolled back, from an agent that holds a later epoch than the store knows.
//!
//! An agent gets a receipt for its epoch, and shows it when it next attaches. A rollback halts the cluster, so a host
//! that could simply claim a high epoch could stop everything. Receipts are therefore signed with the cluster key.

use bytes::Bytes;
use leasehand_model::records::GENERATION_SHIFT;
use leasehand_model::{Epoch, HostName};
use leasehand_transport::Kind;
use tonic::Status;

use crate::node::Node;
use crate::{cluster, layout};

/// The signed proof that `host` was granted `epoch`.
pub fn receipt(node: &Node, host: &HostName, epoch: Epoch) -> Bytes {
    [&epoch.0.to_be_bytes()[..], &node.authority.sign(claim(host, epoch).as_bytes())].concat().into()
}

/// Fails, and halts the cluster, if the receipt proves that the store has lost a commit.
pub async fn check_receipt(node: &Node, host: &HostName, receipt: &[u8]) -> Result<(), Status> {
    let Some((epoch, tag)) = receipt.split_first_chunk() else { return Ok(()) };
    let epoch = Epoch(u64::from_be_bytes(*epoch));
    // A restore ends everything from earlier generations, so losing their commits does no harm.
    let superseded = epoch.0 >> GENERATION_SHIFT < node.generation;
    let known = node.directory.host(host).is_some_and(|entry| entry.epoch >= epoch);
    if superseded || known || !node.authority.verify(claim(host, epoch).as_bytes(), tag) {
        return Ok(());
    }
    let latest = match node.enrolled_now(Kind::Host, host.as_str()).await?.map(|entry| entry.epoch) {
        Some(latest) if latest != Epoch::default() => latest,
        // A host that has enrolled afresh has no epoch of its own to compare.
        _ => node.store.get(layout::HEAD).await?.as_ref().map(layout::head).transpose()?.unwrap_or_default().epoch,
    };
    if latest >= epoch {
        return Ok(());
    }
    if node.members.borrow().halted.is_none() {
        cluster::halt(&*node.store, &format!("host {host} was granted an epoch that it does not know")).await;
    }
    Err(Status::unavailable("the controller's store has been rolled back, and must be restored"))
}

fn claim(host: &HostName, epoch: Epoch) -> String {
    format!("epoch {} of {host}", epoch.0)
}
