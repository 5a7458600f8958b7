//! The agent's care of one attempt, from its order or adoption until its journal entry can go.

mod download;
mod flow;
mod launch;
mod read;
mod recover;
mod ssh;
mod supply;
mod sweep;
mod tether;
mod trace;
mod upload;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use leasehand_model::agent::Lease;
use leasehand_model::link::Start;
use leasehand_model::{AttemptId, Ending, Outcome};
use leasehand_proto::Wire;
use tokio::sync::{mpsc, watch};

pub use self::recover::{Recovered, recover};

use self::flow::Flow;
use crate::bulk::Bulk;
use crate::disk;
use crate::journal::{Entry, Journal};
use crate::messages::Status;

/// What all attempts share.
pub struct Host {
    pub journal: Journal,
    pub supervisors: crate::supervisor::Pool,
    pub bulk: Bulk,
    pub lease: watch::Sender<Lease>,
    pub results: mpsc::Sender<(AttemptId, Outcome)>,
    pub spool_limit: u64,
    /// The limit on open files that jobs get.
    pub open_files: Option<u64>,
    pub reboot_command: Option<String>,
}

pub enum Origin {
    Ordered(Box<Start>),
    Recovered(Box<Recovered>),
}

pub struct Attempt {
    id: AttemptId,
    host: Arc<Host>,
    /// Set before there is any output.
    entry: OnceLock<Entry>,
    /// A copy of the entry's socket, for a later entry. It is closed if the supervisor goes without a result.
    listener: Mutex<Option<OwnedFd>>,
    view: watch::Sender<View>,
}

/// Everything about an attempt that one of its parts may wait for.
#[derive(Default)]
struct View {
    flows: [Flow; 2],
    kill: Option<Ending>,
    /// The result is committed.
    settled: bool,
}

impl Attempt {
    pub fn new(id: AttemptId, host: Arc<Host>) -> Arc<Attempt> {
        Arc::new(Attempt {
            id,
            host,
            entry: OnceLock::new(),
            listener: Mutex::default(),
            view: watch::Sender::default(),
        })
    }

    /// Returns once nothing of the attempt is left on this host.
    pub async fn run(self: Arc<Self>, mut origin: Origin) -> AttemptId {
        let execute = async {
            let span = trace::begin(&mut origin);
            let end = match origin {
                Origin::Ordered(start) => self.launch(*start).await,
                Origin::Recovered(recovered) => self.resume(*recovered).await,
            };
            trace::end(span, &end);
            self.report(end).await;
        };
        tokio::join!(execute, self.upload(0), self.upload(1));
        self.until(|view| view.settled).await;
        if let Some(entry) = self.entry.get().cloned() {
            let (host, listener) = (self.host.clone(), self.listener().take());
            disk::run(move || host.journal.end(&entry, listener)).await;
        }
        self.id
    }

    pub fn kill(&self, ending: Ending) {
        self.view.send_modify(|view| view.kill = view.kill.or(Some(ending)));
    }

    pub fn settle(&self) {
        self.view.send_modify(|view| view.settled = true);
    }

    async fn report(&self, mut end: Status) {
        let outcome = end.outcome.take().and_then(|outcome| Outcome::from_wire(outcome).ok());
        let mut outcome = outcome.unwrap_or_default();
        self.take_progress(end, true);
        [outcome.stdout, outcome.stderr] = self.extents().await;
        tracing::debug!(attempt = %self.id, ending = %outcome.ending, code = outcome.exit_code, "ended");
        let _ = self.host.results.send((self.id, outcome)).await;
    }

    fn take_progress(&self, status: Status, ended: bool) {
        self.view.send_modify(|view| {
            for (flow, progress) in view.flows.iter_mut().zip(status.streams) {
                flow.progress = progress;
            }
            view.flows.iter_mut().for_each(|flow| flow.ended = ended);
        });
    }

    async fn until(&self, condition: impl Fn(&View) -> bool) {
        // The sender is in `self`, so the wait cannot fail.
        let _ = self.view.subscribe().wait_for(condition).await;
    }

    fn listener(&self) -> MutexGuard<'_, Option<OwnedFd>> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn flow(&self, index: usize) -> Flow {
        self.view.borrow().flows[index].clone()
    }

    fn change_flow(&self, index: usize, change: impl FnOnce(&mut Flow)) {
        self.view.send_modify(|view| change(&mut view.flows[index]));
    }
}
