//! Breaks a lease rule from outside, by tampering with what the state machines are given and what they give back.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_model::leader::Transition;
use leasehand_model::link::{Hello, HostEvent, HostMessage, SessionAction};
use leasehand_model::records::{Record, Write};
use leasehand_model::{ControllerId, HostName, SessionId};

/// A way to break one of the lease rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    /// Rule 1: supervisors count the lease from when the acknowledgement came.
    LeaseFromReceipt,
    /// Rule 2: gateways are told that their registration stands, with no read to show it.
    AcknowledgeUnconfirmed,
    /// Rule 3: attaches are numbered as they reach the leader, so a stale one is granted. The leader would then close
    /// the live stream and the host would attach again, so that message is dropped too.
    GrantStaleAttach,
    /// Rule 4: a closed stream is reported as silence.
    TrustClosedSocket,
    /// Rule 4: a controller that the leader cannot hear keeps its registration.
    NeverEvict,
    /// Rule 5: a new leader finds a TTL of zero in every grant, and so waits only lease + margin.
    WaitWithoutTtl,
    /// Rule 6: supervisors do not heed the lease.
    OutliveLease,
    /// Rule 7: an agent reads orders with its clock set back into its lease.
    StartWithoutLease,
    /// Rule 8: every boot of a host looks the same to the leader.
    HideReboot,
    /// Rule 9: before each attach, the leader is told that the host's stream has closed.
    AdmitClone,
    /// No lease rule: a notifier is told that each message was delivered, whatever its receiver said.
    AssumeDelivered,
}

/// Stands between a leader and its driver.
pub(super) struct Saboteur {
    sabotage: Option<Sabotage>,
    attaches: u64,
    sessions: BTreeMap<HostName, (ControllerId, SessionId)>,
}

impl Saboteur {
    pub fn new(sabotage: Option<Sabotage>) -> Saboteur {
        Saboteur { sabotage, attaches: 0, sessions: BTreeMap::new() }
    }

    pub fn load(&self, records: &mut [Record]) {
        for record in records {
            if let (Some(Sabotage::WaitWithoutTtl), Record::Host(host)) = (self.sabotage, record) {
                host.grant.ttl = Duration::ZERO;
            }
        }
    }

    /// What the leader is told instead.
    pub fn intercept(&mut self, from: ControllerId, mut message: HostMessage) -> Vec<(ControllerId, HostMessage)> {
        let mut told = Vec::new();
        match (self.sabotage, &mut message.event) {
            (Some(Sabotage::TrustClosedSocket), event @ HostEvent::Detached) => *event = HostEvent::Silent,
            (Some(Sabotage::GrantStaleAttach), HostEvent::Attach { hello, .. }) => self.renumber(hello),
            (Some(Sabotage::HideReboot), HostEvent::Attach { hello, .. }) => {
                hello.instance.boot = "the same".into();
                self.renumber(hello);
            }
            (Some(Sabotage::AdmitClone), HostEvent::Attach { .. }) => {
                let holder = self.sessions.insert(message.host.clone(), (from, message.session));
                let detached =
                    |session| HostMessage { host: message.host.clone(), session, event: HostEvent::Detached };
                told.extend(holder.map(|(controller, session)| (controller, detached(session))));
            }
            _ => {}
        }
        told.push((from, message));
        told
    }

    pub fn transition(&self, transition: &mut Transition) {
        match self.sabotage {
            Some(Sabotage::NeverEvict) => transition.writes.retain(|write| !matches!(write, Write::Evict(_))),
            Some(Sabotage::GrantStaleAttach) => {
                transition.messages.retain(|(_, message)| !matches!(message.action, SessionAction::Close(_)));
            }
            _ => {}
        }
    }

    fn renumber(&mut self, hello: &mut Hello) {
        self.attaches += 1;
        hello.number = self.attaches;
    }
}
