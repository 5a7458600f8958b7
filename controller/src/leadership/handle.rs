//! How the rest of the controller talks to the leader that runs in it.

use std::sync::Arc;

use leasehand_model::leader::{Fault, Leader};
use leasehand_model::link::{HostMessage, LeaderMessage};
use leasehand_model::{ControllerId, Now};
use tokio::sync::{mpsc, oneshot, watch};

use super::calls::{Call, CallQueue};
use crate::store::Revision;

/// Leader messages that may wait for one gateway: a few for each host of the largest run.
const LINK_BACKLOG: usize = 250_000;
/// Messages of either kind that may wait for the leader. Past that, their senders wait.
const INBOX: usize = 4_096;

/// What a gateway tells the leader. Leases depend on it, so it never waits behind a call.
pub(super) enum FromGateway {
    Link(ControllerId, mpsc::Sender<LeaderMessage>),
    Messages(ControllerId, Vec<HostMessage>),
}

/// The leader's end of its handles.
pub(super) struct Inbox {
    pub gateways: mpsc::Receiver<FromGateway>,
    pub calls: CallQueue,
}

#[derive(Clone)]
pub struct LeaderHandle {
    gateways: mpsc::Sender<FromGateway>,
    calls: mpsc::Sender<Call>,
    account: Arc<str>,
    commits: watch::Receiver<Revision>,
}

/// Why the leader gave no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// `in_doubt` is whether the call may have been committed all the same.
    #[error("the leader has stepped down")]
    Deposed { in_doubt: bool },
    #[error("{0}")]
    Fault(Fault),
}

impl LeaderHandle {
    pub(super) fn new(commits: watch::Receiver<Revision>) -> (LeaderHandle, Inbox) {
        let ((gateways, from_gateways), (calls, queued)) = (mpsc::channel(INBOX), mpsc::channel(INBOX));
        let inbox = Inbox { gateways: from_gateways, calls: CallQueue::new(queued) };
        (LeaderHandle { gateways, calls, account: "system".into(), commits }, inbox)
    }

    /// A handle whose calls take turns with those of other accounts, and keep their order among themselves.
    pub fn on_account_of(self, account: Arc<str>) -> LeaderHandle {
        LeaderHandle { account, ..self }
    }

    /// Runs `call` on the machine, and returns once everything that it saw or decided is committed.
    pub async fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Leader) -> R + Send + 'static,
    ) -> Result<R, CallError> {
        let (answer, answered) = oneshot::channel();
        let run = Box::new(|leader: &mut Leader, now: Now| -> super::calls::Reply {
            let result = leader.serve(now, call);
            Box::new(|| _ = answer.send(result))
        });
        self.calls.send(Call { account: self.account.clone(), run }).await.map_err(|_| NOT_SENT)?;
        answered.await.map_err(|_| CallError::Deposed { in_doubt: true })?.map_err(CallError::Fault)
    }

    /// Opens a gateway's link, in place of any that it had.
    pub async fn link(&self, gateway: ControllerId) -> Result<mpsc::Receiver<LeaderMessage>, CallError> {
        let (link, leader_messages) = mpsc::channel(LINK_BACKLOG);
        self.gateways.send(FromGateway::Link(gateway, link)).await.map(|()| leader_messages).map_err(|_| NOT_SENT)
    }

    pub async fn notify(&self, gateway: ControllerId, host_messages: Vec<HostMessage>) -> Result<(), CallError> {
        self.gateways.send(FromGateway::Messages(gateway, host_messages)).await.map_err(|_| NOT_SENT)
    }

    /// The revision of the latest commit.
    pub fn commits(&self) -> watch::Receiver<Revision> {
        self.commits.clone()
    }
}

const NOT_SENT: CallError = CallError::Deposed { in_doubt: false };
