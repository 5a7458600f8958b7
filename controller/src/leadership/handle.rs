//! How the rest of the controller talks to the leader that runs in it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use leasehand_model::leader::{Failure, Fault, View};
use leasehand_model::link::{HostMessage, LeaderMessage};
use leasehand_model::request::{Call, Requester};
use leasehand_model::{ControllerId, Refusal};
use tokio::sync::{mpsc, oneshot, watch};

use super::calls::{CallQueue, Queued, Work};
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

/// The gateways from which something has arrived since the leader last looked.
///
/// A wide run's results can keep the leader busy for longer than a TTL. A gateway whose messages wait behind those is not
/// silent, and must not be evicted, so this goes round the queue.
#[derive(Clone, Default)]
pub(super) struct Heard(Arc<Mutex<BTreeSet<ControllerId>>>);

impl Heard {
    pub fn take(&self) -> BTreeSet<ControllerId> {
        std::mem::take(&mut self.lock())
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<ControllerId>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The leader's end of its handles.
pub(super) struct Inbox {
    pub gateways: mpsc::Receiver<FromGateway>,
    pub heard: Heard,
    pub calls: CallQueue<Work>,
}

#[derive(Clone)]
pub struct LeaderHandle {
    gateways: mpsc::Sender<FromGateway>,
    heard: Heard,
    calls: mpsc::Sender<Queued<Work>>,
    account: Arc<str>,
    requester: Requester,
    commits: watch::Receiver<Revision>,
}

/// Why a call on the leader did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// `in_doubt` is whether the call may have been committed all the same.
    #[error("the leader has stepped down")]
    Deposed { in_doubt: bool },
    #[error("{0}")]
    Fault(Fault),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl LeaderHandle {
    pub(super) fn new(commits: watch::Receiver<Revision>) -> (LeaderHandle, Inbox) {
        let ((gateways, from_gateways), (calls, queued)) = (mpsc::channel(INBOX), mpsc::channel(INBOX));
        let heard = Heard::default();
        let inbox = Inbox { gateways: from_gateways, heard: heard.clone(), calls: CallQueue::new(queued) };
        (
            LeaderHandle { gateways, heard, calls, account: "system".into(), requester: Requester::default(), commits },
            inbox,
        )
    }

    /// A handle whose calls take turns with those of other accounts, and keep their order among themselves.
    pub fn on_account_of(self, account: Arc<str>, requester: Requester) -> LeaderHandle {
        LeaderHandle { account, requester, ..self }
    }

    /// Has the leader carry out a request, and returns once everything that it saw or decided is committed.
    pub async fn serve<C: Call>(&self, call: C) -> Result<C::Reply, CallError> {
        let (reply, replied) = oneshot::channel();
        self.enqueue(Work::Request(call.into(), self.requester.clone(), reply)).await?;
        match replied.await.map_err(|_| IN_DOUBT)? {
            Ok(reply) => Ok(C::unwrap_reply(reply)),
            Err(Failure::Refused(refusal)) => Err(CallError::Refused(refusal)),
            Err(Failure::Fault(fault)) => Err(CallError::Fault(fault)),
        }
    }

    /// Asks the leader a question, and returns once everything that the answer shows is committed.
    pub async fn read<R: Send + 'static>(
        &self,
        question: impl FnOnce(View) -> R + Send + 'static,
    ) -> Result<R, CallError> {
        let (answer, answered) = oneshot::channel();
        self.enqueue(Work::question(self.requester.clone(), question, answer)).await?;
        answered.await.map_err(|_| IN_DOUBT)?.map_err(CallError::Fault)
    }

    /// Opens a gateway's link, in place of any that it had.
    pub async fn link(&self, gateway: ControllerId) -> Result<mpsc::Receiver<LeaderMessage>, CallError> {
        let (link, leader_messages) = mpsc::channel(LINK_BACKLOG);
        self.gateways.send(FromGateway::Link(gateway, link)).await.map(|()| leader_messages).map_err(|_| NOT_SENT)
    }

    pub async fn notify(&self, gateway: ControllerId, host_messages: Vec<HostMessage>) -> Result<(), CallError> {
        self.heard.lock().insert(gateway);
        self.gateways.send(FromGateway::Messages(gateway, host_messages)).await.map_err(|_| NOT_SENT)
    }

    /// The revision of the latest commit.
    pub fn commits(&self) -> watch::Receiver<Revision> {
        self.commits.clone()
    }

    async fn enqueue(&self, call: Work) -> Result<(), CallError> {
        self.calls.send(Queued { account: self.account.clone(), call }).await.map_err(|_| NOT_SENT)
    }
}

const IN_DOUBT: CallError = CallError::Deposed { in_doubt: true };
const NOT_SENT: CallError = CallError::Deposed { in_doubt: false };

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_gateway_is_heard_while_its_messages_wait_behind_those_of_another() {
        let (leader, inbox) = LeaderHandle::new(watch::channel(0).1);
        let (busy, quiet) = (ControllerId(1), ControllerId(2));
        for _ in 0..INBOX {
            leader.notify(busy, Vec::new()).await.unwrap();
        }
        assert_eq!(inbox.heard.take(), [busy].into());
        assert!(leader.notify(quiet, Vec::new()).now_or_never().is_none());
        assert_eq!(inbox.heard.take(), [quiet].into());
        assert_eq!(inbox.heard.take(), [].into());
    }
}
