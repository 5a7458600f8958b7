//! The attempt manager: it connects the agent's state machine to the tasks that run the attempts.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::agent::{AgentAction, AgentState};
use leasehand_model::link::FromAgent;
use leasehand_model::{AttemptId, Ending, Outcome};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::attempt::{self, Attempt, AttemptContext, Origin};
use crate::error::Fatal;
use crate::journal::Journal;
use crate::{Args, clock};

const MAX_WAITING_RESULTS: usize = 64;

/// Owns the [`AgentState`] and one task for each attempt on this host. There is one for the life of the process, so
/// attempts carry on while control streams come and go.
///
/// The manager has no task of its own, so its owner must drive it:
///
/// - With a control stream, the owner feeds messages and time-outs to `state`, selects on [`Self::handle_next_event`],
///   and calls [`Self::apply_actions`] after each of those.
/// - Without one, it wraps whatever it waits for in [`Self::run_until`]. Results are then kept in `state`, which
///   reports them after the next attach.
///
/// Dropping the manager aborts the tasks but not the jobs. Their supervisors run on, and the next agent adopts them.
pub struct AttemptManager {
    pub state: AgentState,
    pub context: Arc<AttemptContext>,
    attempts: BTreeMap<AttemptId, Arc<Attempt>>,
    tasks: JoinSet<AttemptId>,
    results: mpsc::Receiver<(AttemptId, Outcome)>,
}

impl AttemptManager {
    /// Adopts every attempt that an earlier agent process left in the journal, and starts its task.
    pub async fn open(journal: Journal, dir: PathBuf, args: &Args) -> Result<AttemptManager, Fatal> {
        let open_files = crate::daemon::raise_open_files();
        let (recovered, lease) = attempt::recover(&journal).await?;
        let state = AgentState::new(journal.instance.clone(), lease);
        let (results, received) = mpsc::channel(MAX_WAITING_RESULTS);
        let lease = watch::Sender::new(lease);
        let (spool_limit, reboot_command) = (args.spool_limit, args.reboot_command.clone());
        let context = Arc::new(AttemptContext {
            journal,
            digests_dir: dir.join("digests"),
            supervisors: crate::supervisor::Pool::new(dir),
            bulk: Default::default(),
            lease,
            results,
            spool_limit,
            open_files,
            reboot_command,
            job_env: args.job_env.iter().cloned().collect(),
        });
        let mut manager =
            AttemptManager { state, context, attempts: BTreeMap::new(), tasks: JoinSet::new(), results: received };
        if !recovered.is_empty() {
            tracing::info!("taking over {} attempts from the journal", recovered.len());
        }
        for found in recovered {
            manager.state.adopt(found.id, found.spec.guarded, Duration::from_millis(found.spec.lost_after_ms));
            manager.spawn_attempt(found.id, Origin::Recovered(Box::new(found)));
        }
        Ok(manager)
    }

    pub fn has_attempts(&self) -> bool {
        !self.attempts.is_empty()
    }

    pub fn attempt(&self, id: AttemptId) -> Option<Arc<Attempt>> {
        self.attempts.get(&id).cloned()
    }

    /// Awaits `work`, and meanwhile takes in the attempts' results. It is for the times with no control stream.
    pub async fn run_until<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Fatal> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                handled = self.handle_next_event() => handled?,
                done = &mut work => return Ok(done),
            }
        }
    }

    /// Waits until an attempt has a result or its task has ended, and records that. It is cancel-safe.
    pub async fn handle_next_event(&mut self) -> Result<(), Fatal> {
        tokio::select! {
            Some((id, outcome)) = self.results.recv() => self.state.handle_finished(clock::now(), id, outcome),
            Some(departed) = self.tasks.join_next() => drop(self.attempts.remove(&departed?)),
        }
        Ok(())
    }

    /// Carries out what the state machine has decided. Returns the reason if that is to abandon the link.
    pub fn apply_actions(&mut self, mut send: impl FnMut(FromAgent)) -> Option<&'static str> {
        let mut abandon = None;
        for action in self.state.take_actions() {
            match action {
                AgentAction::Send(message) => send(message),
                AgentAction::Abandon(why) => abandon = Some(why),
                AgentAction::Extend(lease) => drop(self.context.lease.send_replace(lease)),
                // The state machine forgets an attempt once its result is committed, but the task may still be
                // uploading output. A repeated start order then looks new, and would run the job twice. So the attempt
                // is reported as ended instead.
                AgentAction::Spawn(start) if self.attempts.contains_key(&start.attempt) => {
                    let mut outcome = Outcome::default();
                    outcome.ending = Ending::Unknown;
                    outcome.ran = true;
                    self.state.handle_finished(clock::now(), start.attempt, outcome);
                }
                AgentAction::Spawn(start) => self.spawn_attempt(start.attempt, Origin::Ordered(start)),
                AgentAction::Kill(id, ending) => {
                    if let Some(attempt) = self.attempt(id) {
                        attempt.kill(ending);
                    }
                }
                AgentAction::Forget(id) => {
                    if let Some(attempt) = self.attempt(id) {
                        attempt.settle();
                    }
                }
            }
        }
        abandon
    }

    fn spawn_attempt(&mut self, id: AttemptId, origin: Origin) {
        let attempt = Attempt::new(id, self.context.clone());
        self.attempts.insert(id, attempt.clone());
        self.tasks.spawn(attempt.run(origin));
    }
}
