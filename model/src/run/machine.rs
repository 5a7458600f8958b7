//! Takes one run through its gates, batches and stages.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Execution, tracing};
use crate::admission::clipped;
use crate::context::{Flow, LeaderContext, Timer, cost};
use crate::job::{JobChange, QueuedJob, RunLock, SortKey, job_event};
use crate::limits::MAX_REASON_BYTES;
use crate::records::{JobRecord, Record, Stop, StopKind};
use crate::request::Origin;
use crate::syntax::format_duration;
use crate::{
    Attempt, AttemptId, Event, EventKind, HostName, Job, JobKey, JobState, Moment, Run, RunId, RunState, Timestamp,
};

/// A run passes over at most so many steps that have nothing to do, before other work has a turn.
const MAX_PASSES: usize = 500;

/// A live run.
///
/// It is told what has happened as a [`RunInput`]. It stores its own records and events, sets its own timer, and
/// answers with the [`Effect`]s that others must carry out. It knows nothing of slots, leases or who holds a lock.
///
/// [`RunInput::Advance`] looks at everything afresh, so it is harmless at any time. The machine asks for one through
/// the ready queue whenever it may be able to go on.
pub(crate) struct RunMachine {
    execution: Execution,
    /// How many lanes of the current step have a job that waits or runs. None while no step is open.
    busy_lanes: Option<usize>,
    gate: Option<Gate>,
    /// The hosts among which the current step runs on any one, once a job of it has needed them.
    pool: Option<Arc<[HostName]>>,
    /// How many of its jobs have been denied at their start under this leader.
    pub(super) denials: u32,
}

#[derive(Debug)]
pub(crate) enum RunInput {
    /// The run has just been submitted, or loaded by a new leader.
    Resume,
    Advance,
    /// The answer to [`Effect::RequestRunLock`].
    RunLockGranted,
    /// The scheduler has started, retried or ended one of its jobs.
    JobChanged(Box<JobRecord>, JobChange),
    Cancel {
        user: String,
        after_batch: bool,
        request: u64,
    },
    /// Anything else that stops it, such as its time-out or a restore.
    Stop(Stop),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    Enqueue(QueuedJob),
    /// This attempt was started under an earlier leader, and must take its slot and locks again.
    Adopt(Box<Attempt>),
    /// These attempts must be killed, and the run's waiting jobs ended.
    Abort(Vec<(HostName, AttemptId)>),
    /// The run wants its lock. If it cannot have it yet, it must be advanced when it may.
    RequestRunLock(RunLock),
    /// The run waits for something else first, so it must not hold up those behind it.
    WithdrawRunLock(RunLock),
    /// The run took its lock at this time, under an earlier leader.
    KeepRunLock(RunLock, Timestamp),
    /// The run has ended, and has no further use for its lock if it has one.
    Finished(Option<RunLock>),
}

/// What keeps a run's next batch from starting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    After(RunId),
    Delay(Moment),
    /// With the time at which it opens.
    Window(Option<Timestamp>),
    RunLock,
}

/// The little that a run must know of what is outside it.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    /// The state of the run that it is to follow, if that is still in the store.
    pub awaited: Option<RunState>,
    /// Whether a host can be given work that requires these features.
    pub supports: &'a dyn Fn(&HostName, &[String]) -> bool,
}

/// The handling of one input.
struct Turn<'a> {
    run: &'a mut RunMachine,
    cx: &'a mut LeaderContext,
    surroundings: Surroundings<'a>,
    effects: Vec<Effect>,
}

impl RunMachine {
    pub(super) fn new(execution: Execution) -> RunMachine {
        RunMachine { execution, busy_lanes: None, gate: None, pool: None, denials: 0 }
    }

    pub(super) fn handle(
        &mut self,
        cx: &mut LeaderContext,
        surroundings: Surroundings,
        input: RunInput,
    ) -> Vec<Effect> {
        let mut turn = Turn { run: self, cx, surroundings, effects: Vec::new() };
        match input {
            RunInput::Resume => turn.resume(),
            RunInput::Advance => turn.advance(0),
            RunInput::RunLockGranted => turn.take_run_lock(),
            RunInput::JobChanged(record, change) => turn.job_changed(*record, change),
            RunInput::Cancel { user, after_batch, request } => turn.cancel(&user, after_batch, request),
            RunInput::Stop(stop) => turn.stop(stop, "system"),
        }
        turn.effects
    }

    pub fn execution(&self) -> &Execution {
        &self.execution
    }

    pub fn gate(&self) -> Option<Gate> {
        self.gate
    }

    pub fn run_lock(&self) -> Option<RunLock> {
        let Execution { record, plan, .. } = &self.execution;
        let key = SortKey {
            priority: Reverse(plan.priority),
            since: record.submitted,
            run: record.id,
            job: JobKey::default(),
        };
        Some(RunLock { lock: plan.run_lock.clone()?, key })
    }

    /// The stop that applies if the run's time is up.
    pub fn overdue(&self, now: Moment) -> Option<Stop> {
        self.time_limit().filter(|(due, _)| now >= *due).map(|(_, stop)| stop)
    }

    /// Adds an event that shows the run as it now is.
    pub fn announce(&self, cx: &mut LeaderContext, kind: EventKind, source: &str) {
        cx.event(self.execution.event(kind, source));
    }

    pub(super) fn save_progress(&self, cx: &mut LeaderContext) {
        cx.put(Record::Progress(self.id(), Box::new(self.execution.progress.clone())));
    }

    fn id(&self) -> RunId {
        self.execution.record.id
    }

    /// When the run as a whole runs out of time, and the stop that then applies.
    fn time_limit(&self) -> Option<(Moment, Stop)> {
        let Execution { record, plan, progress, .. } = &self.execution;
        let stop = |reason, cleanup| Stop { kind: StopKind::Timeout, reason, cleanup, request: 0 };
        // Once the first step is open, each of its jobs expires by itself.
        let is_unopened = (progress.batch, progress.step, progress.opened) == (0, 0, None) && progress.stop.is_none();
        let expiry = plan
            .expire
            .filter(|_| is_unopened)
            .map(|after| (record.submitted + after, stop(format!("expired after {}", format_duration(after)), false)));
        let timeout = plan.timeout.zip(progress.cleared).filter(|_| !self.execution.is_aborted());
        let timeout = timeout.map(|(after, cleared)| {
            // Clean-up must be able to run after a time-out, and must not hang the run either. So each of its steps
            // gets as long again.
            let is_cleaning_up = !plan.is_main(progress.step);
            let began = if is_cleaning_up { progress.opened.unwrap_or(cleared + after) } else { cleared };
            let reason = format!("the run timed out after {}{}", format_duration(after), self.execution.during());
            (began + after, stop(reason, is_cleaning_up))
        });
        expiry.into_iter().chain(timeout).min_by_key(|(due, _)| *due)
    }
}

impl Execution {
    /// An event that shows the run as it now is.
    pub(super) fn event(&self, kind: EventKind, source: &str) -> Event {
        let run = self.summary();
        Event { depth: run.depth, run: Some(run), ..Event::new(kind, self.record.id, source) }
    }
}

impl Turn<'_> {
    fn resume(&mut self) {
        let Execution { record, progress, .. } = &self.run.execution;
        self.cx.ready.open(Flow::Run(record.id), &record.user);
        if let Some(lock) = self.run.run_lock().filter(|_| progress.holds_run_lock) {
            self.effects.push(Effect::KeepRunLock(lock, progress.started_at.unwrap_or(record.submitted_at)));
        }
        self.effects.extend(self.run.execution.running().cloned().map(Box::new).map(Effect::Adopt));
        // A result may arrive before the run's first turn in the ready queue, so its busy lanes are counted at once.
        if progress.opened.is_some() {
            self.open_lanes();
        }
        self.cx.ready.advance(self.run.id());
    }

    /// Moves the run on as far as it can go. It has passed `passes` steps in this task already.
    fn advance(&mut self, mut passes: usize) {
        loop {
            if passes == MAX_PASSES {
                return self.cx.ready.advance(self.run.id());
            }
            passes += 1;
            self.cx.meter.charge(cost::JOB);
            self.run.gate = None;
            let execution = &mut self.run.execution;
            let is_between_batches = execution.progress.step == 0;
            match self.run.busy_lanes {
                Some(0) => {
                    self.run.busy_lanes = None;
                    self.run.pool = None;
                    execution.pass_step();
                }
                Some(_) => break,
                None if execution.is_over() => return self.finish(),
                None if is_between_batches && execution.progress.stop.is_some() => execution.begin_cleanup(),
                None if !execution.has_work() => execution.pass_step(),
                None if self.cx.config.safe_mode => break,
                None => {
                    self.run.gate = if is_between_batches { self.check_gates() } else { None };
                    if self.run.gate.is_none() {
                        self.open_step();
                    } else if self.run.execution.progress.stop.is_none() {
                        break;
                    }
                }
            }
        }
        self.arm_timer();
    }

    /// What keeps the next batch from starting. This may also stop the run.
    fn check_gates(&mut self) -> Option<Gate> {
        let gate = self.check_clearance().or_else(|| {
            let closed = self.run.execution.plan.windows.check_open(self.cx).err()?;
            Some(Gate::Window(closed.opens))
        });
        let Some(lock) = self.run.run_lock() else { return gate };
        if gate.is_some() {
            self.effects.push(Effect::WithdrawRunLock(lock));
            return gate;
        }
        if self.run.execution.progress.holds_run_lock {
            return None;
        }
        self.effects.push(Effect::RequestRunLock(lock));
        Some(Gate::RunLock)
    }

    /// The gates that a run passes only once: the run that it follows, and its delay. Its time-out counts from there.
    fn check_clearance(&mut self) -> Option<Gate> {
        let Execution { record, plan, progress, .. } = &self.run.execution;
        if progress.cleared.is_some() {
            return None;
        }
        if let Some(awaited) = record.after {
            let state = self.surroundings.awaited.unwrap_or(RunState::Failed);
            if !state.is_final() {
                return Some(Gate::After(awaited));
            }
            // A schedule's run only waits its turn, however the one before it ends.
            if state != RunState::Succeeded && !matches!(plan.origin, Origin::Schedule(_)) {
                self.stop(Stop::after(awaited, state), "system");
                return Some(Gate::After(awaited));
            }
        }
        let (due, now) = (record.submitted + plan.delay, self.cx.now().steady);
        if now < due {
            return Some(Gate::Delay(due));
        }
        self.run.execution.progress.cleared = Some(now);
        self.run.save_progress(self.cx);
        None
    }

    fn take_run_lock(&mut self) {
        self.run.execution.progress.holds_run_lock = true;
        self.run.save_progress(self.cx);
        self.open_step();
        self.advance(1);
    }

    fn arm_timer(&mut self) {
        let now = self.cx.now();
        let gate_opens = match self.run.gate {
            Some(Gate::Delay(until)) => Some(until),
            Some(Gate::Window(opens)) => opens.map(|opens| now.steady + opens.since(now.wall)),
            Some(Gate::After(_) | Gate::RunLock) | None => None,
        };
        let due = gate_opens.into_iter().chain(self.run.time_limit().map(|(due, _)| due)).min();
        self.cx.timers.set(Timer::Run(self.run.id()), due);
    }

    fn open_step(&mut self) {
        self.run.execution.progress.opened = Some(self.cx.now().steady);
        self.run.save_progress(self.cx);
        self.open_lanes();
    }

    fn open_lanes(&mut self) {
        let execution = &self.run.execution;
        let (batch, step, lanes) = (execution.progress.batch, execution.progress.step, execution.open_lanes());
        self.cx.meter.charge(cost::JOB * lanes.len() as u64);
        let mut busy = 0;
        for lane in lanes {
            if self.continue_lane(JobKey { batch, step, lane, item: 0 }) {
                busy += 1;
            }
        }
        self.run.busy_lanes = Some(busy);
    }

    /// Queues the lane's first unfinished job from `from` on, unless that is running. False if the lane is done.
    fn continue_lane(&mut self, from: JobKey) -> bool {
        let execution = &self.run.execution;
        let step = execution.plan.step(from.step);
        for item in from.item..step.jobs_per_lane {
            let job = JobKey { item, ..from };
            let since = match execution.stored(job).map(|record| (record.job.state, record.not_before)) {
                Some((JobState::Running, _)) => return true,
                Some((JobState::Pending, not_before)) => not_before,
                Some((state, _)) if state.is_failure() && !step.continues_on_error => return false,
                Some(_) => continue,
                // A lane's first job is queued even after a cancel, so that it gets a record that says so.
                None if item > 0 && execution.abort_of(job.step).is_some() => return false,
                None if execution.quarantine_of(job.step).is_some() => return false,
                None => execution.progress.opened.unwrap_or_default(),
            };
            self.enqueue(job, since);
            return true;
        }
        false
    }

    fn enqueue(&mut self, job: JobKey, since: Moment) {
        let hosts = self.executors(job);
        let execution = &self.run.execution;
        let Execution { record, plan, .. } = execution;
        // A later loop item keeps its lane's position in every queue, but has not been waiting itself.
        let queued = if job.item > 0 { since.max(self.cx.now().steady) } else { since };
        let is_untried = job.item == 0 && execution.attempts(job).is_empty();
        let waits_since = if (job.batch, job.step) == (0, 0) { record.submitted } else { since };
        let expires = plan.expire.filter(|_| is_untried).map(|expire| waits_since + expire);
        let key = SortKey { priority: Reverse(plan.priority), since, run: record.id, job };
        self.effects.push(Effect::Enqueue(QueuedJob { key, hosts, queued, expires }));
    }

    /// The pool of a job for any host may be large, so it is found once for all of the step's loop items and attempts.
    fn executors(&mut self, job: JobKey) -> Arc<[HostName]> {
        let RunMachine { execution, pool, .. } = &mut *self.run;
        let options = &execution.plan.step(job.step).options;
        if !options.any_host {
            return execution.executors(job);
        }
        let find = || {
            let hosts = execution.executors(job);
            self.cx.meter.charge(cost::HOST * hosts.len() as u64);
            let is_able = |name: &&HostName| (self.surroundings.supports)(name, &options.requires);
            // If no host knows the step's features, all stay, and the job fails with the advice to upgrade.
            if options.requires.is_empty() || hosts.iter().find(is_able).is_none() {
                return hosts;
            }
            hosts.iter().filter(is_able).cloned().collect()
        };
        pool.get_or_insert_with(find).clone()
    }

    fn job_changed(&mut self, mut record: JobRecord, change: JobChange) {
        let key = record.job.key;
        record.job.reason = clipped(&record.job.reason, MAX_REASON_BYTES);
        tracing::sample_job(self.cx, &self.run.execution.record, &record.job, change);
        let kind = match change {
            JobChange::Started { .. } => Some(EventKind::JobStarted),
            JobChange::Reported => None,
            JobChange::Retrying => Some(EventKind::JobRetrying),
            JobChange::Finished | JobChange::Dropped => Some(EventKind::JobFinished),
        };
        if kind == Some(EventKind::JobStarted) && self.run.execution.progress.started_at.is_none() {
            self.run.execution.progress.started_at = Some(self.cx.now().wall);
            self.run.save_progress(self.cx);
            self.run.announce(self.cx, EventKind::RunStarted, "system");
        }
        self.cx.put(Record::Job(Box::new(record.clone())));
        if let Some(kind) = kind {
            let event = job_event(kind, self.job_for_event(&record, change));
            self.cx.event(Event { depth: self.run.execution.record.depth, ..event });
        }
        self.run.execution.keep(record);

        let is_running = matches!(change, JobChange::Started { .. } | JobChange::Reported);
        if !is_running
            && !self.continue_lane(key)
            && let Some(busy) = &mut self.run.busy_lanes
        {
            *busy -= 1;
            if *busy == 0 {
                self.cx.ready.advance(self.run.execution.record.id);
            }
        }
    }

    /// The job with only the attempt that the event is about, since it may have a thousand.
    fn job_for_event(&self, record: &JobRecord, change: JobChange) -> Job {
        let Job { run, key, host, step, state, reason, timeout, attempts, .. } = &record.job;
        Job {
            run: *run,
            key: *key,
            host: host.clone(),
            step: step.clone(),
            item: self.run.execution.item_for_event(record),
            state: *state,
            reason: reason.clone(),
            timeout: *timeout,
            attempts: attempts.last().filter(|_| change != JobChange::Dropped).cloned().into_iter().collect(),
            waiting_for: None,
        }
    }

    fn cancel(&mut self, user: &str, after_batch: bool, request: u64) {
        let execution = &self.run.execution;
        let earlier = execution.progress.stop.as_ref();
        // A second cancel ends the clean-up, so a client's repeat of the first must not be taken for one.
        let is_repeat = request != 0 && earlier.is_some_and(|stop| stop.request == request);
        let is_needless = if after_batch { earlier.is_some() } else { execution.is_aborted() };
        if is_repeat || is_needless {
            return;
        }
        let (kind, when) =
            if after_batch { (StopKind::AfterBatch, " after a batch") } else { (StopKind::Cancel, execution.during()) };
        // Clean-up steps run after a cancel, so only a cancel that finds them running ends them.
        let cleanup = !execution.plan.is_main(execution.progress.step);
        self.stop(
            Stop { kind, reason: format!("cancelled by {user}{when}"), cleanup, request },
            &format!("user/{user}"),
        );
    }

    /// Commits the intent to stop. Each job then ends in a transition of its own, however many there are.
    fn stop(&mut self, stop: Stop, source: &str) {
        self.run.execution.progress.stop = Some(Stop { reason: clipped(&stop.reason, MAX_REASON_BYTES), ..stop });
        self.run.save_progress(self.cx);
        self.run.announce(self.cx, EventKind::RunStopping, source);
        self.cx.ready.advance_now(self.run.id());
        if self.run.execution.is_aborted() {
            let running = self.run.execution.running().map(|attempt| (attempt.host.clone(), attempt.id));
            self.effects.push(Effect::Abort(running.collect()));
        }
    }

    fn finish(&mut self) {
        let execution = &mut self.run.execution;
        let mut run =
            Run { state: execution.final_state(), finished_at: Some(self.cx.now().wall), ..execution.summary() };
        if run.state == RunState::Succeeded {
            run.reason.clear();
        }
        tracing::sample_run(self.cx, &execution.record, &run);
        execution.progress.finished = Some(run);
        self.run.save_progress(self.cx);
        self.run.announce(self.cx, EventKind::RunFinished, "system");
        self.cx.timers.clear(Timer::Run(self.run.id()));
        self.cx.ready.close(&Flow::Run(self.run.id()));
        self.effects.push(Effect::Finished(self.run.run_lock()));
    }
}
