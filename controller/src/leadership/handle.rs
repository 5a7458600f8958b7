//! How the rest of the controller talks to the leader that runs in it.

use leasehand_model::ControllerId;
use leasehand_model::leader::Leader;
use leasehand_model::link::{Directive, Notice};
use tokio::sync::{mpsc, oneshot, watch};

use crate::store::Revision;

/// Directives that may wait for one gateway: a few for each host of the largest run.
const LINK_BACKLOG: usize = 250_000;

pub(super) type Reply = Box<dyn FnOnce() + Send>;
type Call = Box<dyn FnOnce(&mut Leader) -> Reply + Send>;

pub(super) enum Input {
    Call(Call),
    Link(ControllerId, mpsc::Sender<Directive>),
    Notices(ControllerId, Vec<Notice>),
}

#[derive(Clone)]
pub struct LeaderHandle {
    inputs: mpsc::Sender<Input>,
    commits: watch::Receiver<Revision>,
}

/// This controller has stopped leading.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the leader has stepped down")]
pub struct Deposed {
    /// Whether the call may have been committed all the same.
    pub in_doubt: bool,
}

impl LeaderHandle {
    pub(super) fn new(inputs: mpsc::Sender<Input>, commits: watch::Receiver<Revision>) -> LeaderHandle {
        LeaderHandle { inputs, commits }
    }

    /// Runs `call` on the machine, and returns once everything that it saw or decided is committed.
    pub async fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Leader) -> R + Send + 'static,
    ) -> Result<R, Deposed> {
        let (answer, answered) = oneshot::channel();
        self.send(Input::Call(Box::new(|leader| {
            let result = call(leader);
            Box::new(|| _ = answer.send(result))
        })))
        .await?;
        answered.await.map_err(|_| Deposed { in_doubt: true })
    }

    /// Opens a gateway's link, in place of any that it had.
    pub async fn link(&self, gateway: ControllerId) -> Result<mpsc::Receiver<Directive>, Deposed> {
        let (link, directives) = mpsc::channel(LINK_BACKLOG);
        self.send(Input::Link(gateway, link)).await.map(|()| directives)
    }

    pub async fn notify(&self, gateway: ControllerId, notices: Vec<Notice>) -> Result<(), Deposed> {
        self.send(Input::Notices(gateway, notices)).await
    }

    /// The revision of the latest commit.
    pub fn commits(&self) -> watch::Receiver<Revision> {
        self.commits.clone()
    }

    async fn send(&self, input: Input) -> Result<(), Deposed> {
        self.inputs.send(input).await.map_err(|_| Deposed { in_doubt: false })
    }
}
