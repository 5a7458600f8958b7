//! The agent's task for one attempt, from its start order or adoption until its journal entry is removed.

mod download;
mod launch;
mod orphans;
mod output_state;
mod play_identity;
mod read;
mod recover;
mod save_proxy;
mod ssh;
mod supervisor_socket;
mod sync_proxy;
mod trace;
mod upload;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use leasehand_model::agent::Lease;
use leasehand_model::link::Start;
use leasehand_model::{AttemptId, Ending, Outcome};
use leasehand_proto::Wire;
use tokio::sync::{mpsc, watch};

pub use self::recover::{Recovered, recover};

use self::output_state::OutputState;
use crate::bulk::BulkRouter;
use crate::disk;
use crate::journal::{Entry, Journal};
use crate::messages::AttemptStatus;

/// What all attempts on this host share.
pub struct AttemptContext {
    pub journal: Journal,
    pub supervisors: crate::supervisor::Pool,
    pub bulk: BulkRouter,
    /// The host's current lease. The manager writes it, and each guarded attempt forwards it to its supervisor.
    pub lease: watch::Sender<Lease>,
    pub results: mpsc::Sender<(AttemptId, Outcome)>,
    pub spool_limit: u64,
    /// Where the digests of synced trees are remembered.
    pub digests_dir: std::path::PathBuf,
    /// The limit on open files that jobs get.
    pub open_files: Option<u64>,
    pub reboot_command: Option<String>,
    /// Variables for every job that does not set them itself.
    pub job_env: BTreeMap<String, String>,
}

/// How an attempt came to this agent process: by a start order, or from the journal.
pub enum Origin {
    Ordered(Box<Start>),
    Recovered(Box<Recovered>),
}

/// One attempt, as the agent sees it. The job itself runs under a supervisor, which is another process.
///
/// The manager calls [`Attempt::run`] once, as a task, which goes through these stages:
///
/// 1. It journals the attempt and hands it to a supervisor (`launch`), or reconnects to one (`recover`).
/// 2. It forwards kills and leases to the supervisor (`supervisor_socket`), and uploads both output streams (`upload`).
/// 3. It sends exactly one result to [`AttemptContext::results`].
/// 4. Once the uploads are done and [`Attempt::settle`] has been called, it removes the journal entry.
///
/// [`Attempt::kill`], [`Attempt::settle`] and [`Attempt::answer`] may be called at any stage. The stages and the
/// callers communicate through one watch channel, `state`.
pub struct Attempt {
    id: AttemptId,
    context: Arc<AttemptContext>,
    /// The journal entry. It is set before there is any output, and never for an attempt that is aborted before that.
    entry: OnceLock<Entry>,
    /// A copy of the entry's listening socket, kept so that a later attempt can reuse the directory. If the supervisor
    /// dies, this copy would make the socket look alive, so it is closed first thing in that case.
    listener: Mutex<Option<OwnedFd>>,
    state: watch::Sender<AttemptState>,
}

/// The state that the attempt's concurrent parts share, and wait for changes of.
#[derive(Default)]
struct AttemptState {
    outputs: [OutputState; 2],
    /// The ending to report, once a kill has been requested.
    kill: Option<Ending>,
    /// How the job has ended, without the extents of its output.
    outcome: Option<Box<Outcome>>,
    /// The result is committed.
    settled: bool,
}

impl Attempt {
    pub fn new(id: AttemptId, context: Arc<AttemptContext>) -> Arc<Attempt> {
        Arc::new(Attempt {
            id,
            context,
            entry: OnceLock::new(),
            listener: Mutex::default(),
            state: watch::Sender::default(),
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
        self.until(|state| state.settled).await;
        if let Some(entry) = self.entry.get().cloned() {
            let (context, listener) = (self.context.clone(), self.lock_listener().take());
            disk::run(move || context.journal.end(&entry, listener)).await;
        }
        self.id
    }

    /// Asks for the job's process tree to be ended, and returns at once. The first caller's `ending` is the one kept.
    pub fn kill(&self, ending: Ending) {
        self.state.send_modify(|state| state.kill = state.kill.or(Some(ending)));
    }

    /// Records that the leader has committed the result, so that the journal entry may be removed.
    pub fn settle(&self) {
        self.state.send_modify(|state| state.settled = true);
    }

    async fn report(&self, mut end: AttemptStatus) {
        let outcome = end.outcome.take().and_then(|outcome| Outcome::from_wire(outcome).ok());
        let mut outcome = outcome.unwrap_or_default();
        self.record_progress(end, true);
        self.state.send_modify(|state| state.outcome = Some(Box::new(outcome.clone())));
        [outcome.stdout, outcome.stderr] = self.extents().await;
        tracing::debug!(attempt = %self.id, ending = %outcome.ending, code = outcome.exit_code, "ended");
        let _ = self.context.results.send((self.id, outcome)).await;
    }

    fn record_progress(&self, status: AttemptStatus, ended: bool) {
        self.state.send_modify(|state| {
            for (output, progress) in state.outputs.iter_mut().zip(status.streams) {
                output.progress = progress;
            }
            state.outputs.iter_mut().for_each(|output| output.ended = ended);
        });
    }

    async fn until(&self, condition: impl Fn(&AttemptState) -> bool) {
        // The sender is in `self`, so the wait cannot fail.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    fn lock_listener(&self) -> MutexGuard<'_, Option<OwnedFd>> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn output(&self, index: usize) -> OutputState {
        self.state.borrow().outputs[index].clone()
    }

    fn update_output(&self, index: usize, change: impl FnOnce(&mut OutputState)) {
        self.state.send_modify(|state| change(&mut state.outputs[index]));
    }
}
