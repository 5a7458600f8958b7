//! The registered controllers, and which of them leads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::ControllerId;
use leasehand_model::leader::Member;
use leasehand_proto::v1::Registration;

use super::mirror::mirror;
use crate::layout;
use crate::node::Node;
use crate::store::{Change, Revision, Span, StoreError};

/// The cluster's membership, as this controller's watch last showed it. It can lag the store, so a leader's commits
/// check the leader key themselves.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members {
    /// False until the store has first been read.
    pub known: bool,
    pub controllers: BTreeMap<ControllerId, Registration>,
    pub leader: Option<ElectedLeader>,
    /// Why nobody may lead.
    pub halted: Option<String>,
}

/// The holder of the leader key. A controller that wins the key twice gives two values that differ in `created`.
#[derive(Clone, Debug, PartialEq)]
pub struct ElectedLeader {
    pub id: ControllerId,
    pub address: String,
    /// The key's create revision, which every transaction of this leader compares.
    pub created: Revision,
}

impl Members {
    /// Sorted and distinct.
    pub fn addresses(&self) -> Vec<String> {
        let addresses: std::collections::BTreeSet<_> =
            self.controllers.values().map(|member| &member.address).collect();
        addresses.into_iter().cloned().collect()
    }

    /// The registrations, as the leader's state machine takes them.
    pub fn registrations(&self) -> BTreeMap<ControllerId, Member> {
        let member =
            |one: &Registration| Member { ttl: Duration::from_millis(one.ttl_ms), features: one.features.clone() };
        self.controllers.iter().map(|(id, registration)| (*id, member(registration))).collect()
    }

    /// Says so if the controller that leads is in safe mode.
    pub fn safe_mode(&self) -> Option<String> {
        let leader = self.controllers.get(&self.leader.as_ref()?.id).filter(|leader| leader.safe_mode)?;
        Some(format!("the leader at {} is in safe mode, so no run, rule or schedule advances", leader.address))
    }

    fn apply(&mut self, Change { key, value, created, .. }: Change) -> Result<(), StoreError> {
        if key == layout::HALTED {
            self.halted = value.map(|reason| String::from_utf8_lossy(&reason).into_owned());
            return Ok(());
        }
        match value.map(|value| layout::message::<Registration>(&key, &value)).transpose()? {
            member if key == layout::LEADER => {
                self.leader = member.map(|member| ElectedLeader {
                    id: ControllerId(member.id),
                    address: member.address,
                    created,
                });
            }
            Some(member) => _ = self.controllers.insert(ControllerId(member.id), member),
            None => self.controllers.retain(|id, _| layout::registration(*id) != key),
        }
        Ok(())
    }
}

pub async fn watch_members(node: Arc<Node>) -> anyhow::Result<()> {
    mirror(&*node.store, Span::prefix(layout::MEMBERS), |whole, changes| {
        let before = node.members.borrow().clone();
        let mut members = if whole { Members { known: true, ..Default::default() } } else { before.clone() };
        changes.into_iter().try_for_each(|change| members.apply(change))?;
        if members.addresses() != before.addresses() {
            node.sessions.broadcast_addresses(members.addresses());
        }
        node.members.send_replace(members);
        Ok(())
    })
    .await
}
