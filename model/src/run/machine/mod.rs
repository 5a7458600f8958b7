//! Takes one run through its gates, stages and clean-up.
//!
//! This file has what concerns the run as a whole. `stages` takes a stage through its batches, `rollback` takes it back,
//! `lanes` keeps the jobs of an open step going, `waits` is for the steps that need no host, and
//! `approvals` for what people must allow.

mod approvals;
mod lanes;
mod rollback;
mod stages;
mod waits;

use std::cmp::Reverse;
use std::sync::Arc;

use super::listeners::Listeners;
use super::progress::{Cursor, Track};
use super::{Execution, tracing};
use crate::admission::clipped;
use crate::catalog::Catalog;
use crate::context::{Flow, LeaderContext, Timer, cost};
use crate::fleet::Fleet;
use crate::job::{JobChange, JobKind, QueuedJob, RunLock, SortKey};
use crate::limits::MAX_REASON_BYTES;
use crate::records::{ApprovalRecord, JobRecord, Record, RunPart, Stop, StopKind};
use crate::request::{Decide, Origin};
use crate::syntax::format_duration;
use crate::{
    Attempt, AttemptId, EventKind, HostName, JobKey, Moment, Phase, Run, RunId, RunState, Timestamp, WaitKind,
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
    /// What keeps the run as a whole from beginning.
    gate: Option<Gate>,
    /// One for each stage, and a last one for the clean-up.
    tracks: Vec<TrackState>,
    /// How many of its jobs have been denied at their start under this leader.
    pub(super) denials: u32,
}

/// What this leader knows of a [`Track`] beyond its records.
#[derive(Default)]
struct TrackState {
    /// How many lanes of the current step have a job that waits or runs. None while no step is open.
    busy_lanes: Option<usize>,
    /// How many lanes have a rescue under way.
    rescuing: usize,
    gate: Option<Gate>,
    /// The hosts among which the current step runs on any one, once a job of it has needed them.
    pool: Option<Arc<[HostName]>>,
    /// Its position in the queue for its budget.
    ticket: Option<SortKey>,
    /// Set once the current step has been found to be a `wait` that is wanted.
    waiting: Option<Box<waits::Waiting>>,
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
    /// A late result or an artifact, to store.
    Learned(Box<RunPart>),
    Cancel {
        user: String,
        after_batch: bool,
        request: u64,
    },
    Pause {
        user: String,
        paused: bool,
    },
    /// A job cannot start without these requests for approval.
    Ask(Vec<ApprovalRecord>),
    /// A decision on the requests with these indexes.
    Decide(Decide, Vec<u32>),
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
    /// A request for approval has been settled, so its waiting jobs must be looked at again.
    WakeJobs,
    /// The run wants its lock. If it cannot have it yet, it must be advanced when it may.
    RequestRunLock(RunLock),
    /// The run waits for something else first, so it must not hold up those behind it.
    WithdrawRunLock(RunLock),
    /// The run took its lock at this time, under an earlier leader.
    KeepRunLock(RunLock, Timestamp),
    /// The run has ended, and has no further use for its lock if it has one.
    Finished(Option<RunLock>),
}

/// What keeps a run, or one of its stages, from going on, where that is not a job in the queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    After(RunId),
    Delay(Moment),
    /// With the time at which it opens.
    Window(Option<Timestamp>),
    RunLock,
    Paused,
    Budget,
    /// A `wait` step that ends at this time.
    Sleep(Moment),
    /// A `wait` step that ends with an event, or else at this time.
    Event(Moment),
    /// The request for approval with this index.
    Approval(u32),
}

impl Gate {
    pub fn kind(self) -> WaitKind {
        match self {
            Gate::After(_) => WaitKind::Run,
            Gate::Delay(_) | Gate::Sleep(_) => WaitKind::Delay,
            Gate::Window(_) => WaitKind::Window,
            Gate::RunLock => WaitKind::RunLock,
            Gate::Paused => WaitKind::Pause,
            Gate::Budget => WaitKind::Budget,
            Gate::Event(_) => WaitKind::Event,
            Gate::Approval(_) => WaitKind::Approval,
        }
    }
}

/// What a run must know of, and may use of, what is outside it.
pub(super) struct Surroundings<'a> {
    /// The state of the run that it is to follow, if that is still in the store.
    pub awaited: Option<RunState>,
    pub fleet: &'a Fleet,
    pub catalog: &'a mut Catalog,
    pub listeners: &'a mut Listeners,
}

/// The handling of one input.
struct Turn<'a> {
    run: &'a mut RunMachine,
    cx: &'a mut LeaderContext,
    surroundings: Surroundings<'a>,
    effects: Vec<Effect>,
    /// How many steps it has looked at.
    passes: usize,
    /// The progress has changed since it was last stored. It is stored before the transition is sealed.
    is_dirty: bool,
}

impl RunMachine {
    pub(super) fn new(execution: Execution) -> RunMachine {
        let tracks = (0..=execution.stages.len()).map(|_| TrackState::default()).collect();
        RunMachine { execution, gate: None, tracks, denials: 0 }
    }

    pub(super) fn handle<'a>(
        &'a mut self,
        cx: &'a mut LeaderContext,
        surroundings: Surroundings<'a>,
        input: RunInput,
    ) -> Vec<Effect> {
        let mut turn = Turn { run: self, cx, surroundings, effects: Vec::new(), passes: 0, is_dirty: false };
        match input {
            RunInput::Resume => turn.resume(),
            RunInput::Advance => turn.advance(),
            RunInput::RunLockGranted => turn.take_run_lock(),
            RunInput::JobChanged(record, change) => turn.job_changed(*record, change),
            RunInput::Learned(part) => turn.store_part(*part),
            RunInput::Cancel { user, after_batch, request } => turn.cancel(&user, after_batch, request),
            RunInput::Pause { user, paused } => turn.pause(user, paused),
            RunInput::Ask(requests) => {
                turn.ask(requests);
                turn.arm_timer();
            }
            RunInput::Decide(decide, indexes) => turn.decide(decide, indexes),
            RunInput::Stop(stop) => turn.stop(stop, "system"),
        }
        turn.save();
        turn.effects
    }

    pub fn execution(&self) -> &Execution {
        &self.execution
    }

    /// What keeps the run from beginning, or else what holds up the first of its stages that is held up.
    pub fn gate(&self) -> Option<(Track, Gate)> {
        self.gates().next()
    }

    pub fn gate_of(&self, track: Track) -> Option<Gate> {
        self.gate.or(self.track(track).gate)
    }

    pub fn gates(&self) -> impl Iterator<Item = (Track, Gate)> {
        let tracks = self.execution.plan.stage_indexes().map(Some).chain([None]);
        let of_tracks = tracks.filter_map(|track| Some((track, self.track(track).gate?)));
        self.gate.map(|gate| (None, gate)).into_iter().chain(of_tracks)
    }

    /// The tags that a track's `wait` step is for, if it waits for an event.
    pub fn awaited_tags(&self, track: Track) -> &str {
        self.track(track).waiting.as_ref().map_or("", |waiting| &waiting.tags)
    }

    pub fn run_lock(&self) -> Option<RunLock> {
        let Execution { record, plan, .. } = &self.execution;
        Some(RunLock { lock: plan.run_lock.clone()?, key: self.sort_key(record.submitted, JobKey::default()) })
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
        cx.put(Record::Progress(self.id(), Box::new(self.execution.stored_progress())));
    }

    fn id(&self) -> RunId {
        self.execution.record.id
    }

    fn sort_key(&self, since: Moment, job: JobKey) -> SortKey {
        SortKey { priority: Reverse(self.execution.plan.priority), since, run: self.id(), job }
    }

    fn track(&self, track: Track) -> &TrackState {
        &self.tracks[track.map_or(self.tracks.len() - 1, |stage| stage as usize)]
    }

    fn track_mut(&mut self, track: Track) -> &mut TrackState {
        let cleanup = self.tracks.len() - 1;
        &mut self.tracks[track.map_or(cleanup, |stage| stage as usize)]
    }

    /// When the run as a whole runs out of time, and the stop that then applies.
    fn time_limit(&self) -> Option<(Moment, Stop)> {
        let execution = &self.execution;
        let Execution { record, plan, progress, .. } = execution;
        let stop = |reason, cleanup| Stop { kind: StopKind::Timeout, reason, cleanup, request: 0 };
        // Once the first step is open, each of its jobs expires by itself.
        let expiry = (plan.expire.filter(|_| progress.stop.is_none() && execution.is_unopened())).and_then(|after| {
            Some((
                execution.expires_at(record.submitted, after)?,
                stop(format!("expired after {}", format_duration(after)), false),
            ))
        });
        // A rollback has a time limit of its own.
        let is_timed = || execution.live_parts().any(|(phase, is_aborted)| phase != Phase::Rollback && !is_aborted);
        let timeout = plan.timeout.zip(progress.cleared).filter(|_| !plan.is_rollback && is_timed()).and_then(
            |(after, cleared)| {
                // Clean-up must be able to run after a time-out, and must not hang the run either. So each of its steps
                // gets as long again.
                let is_cleaning_up = execution.is_cleaning_up();
                let began = if is_cleaning_up { progress.opened.unwrap_or(cleared + after) } else { cleared };
                let reason = format!("the run timed out after {}{}", format_duration(after), execution.during());
                Some((execution.time_out_at(began, after)?, stop(reason, is_cleaning_up)))
            },
        );
        expiry.into_iter().chain(timeout).min_by_key(|(due, _)| *due)
    }
}

impl Execution {
    /// When work that has waited since `since` expires. A session's `expire` is its client's patience with a host, which
    /// is far too short for an approval, so it stands still meanwhile.
    fn expires_at(&self, since: Moment, after: std::time::Duration) -> Option<Moment> {
        let is_session = self.plan.step(0).options.kind == JobKind::Session;
        if is_session { self.time_out_at(since, after) } else { Some(since + after) }
    }
}

impl Turn<'_> {
    fn resume(&mut self) {
        let Execution { record, progress, plan, .. } = &self.run.execution;
        self.cx.ready.open(Flow::Run(record.id), &record.user);
        if let Some(lock) = self.run.run_lock().filter(|_| progress.holds_run_lock) {
            self.effects.push(Effect::KeepRunLock(lock, progress.started_at.unwrap_or(record.submitted_at)));
        }
        self.effects.extend(self.run.execution.running().cloned().map(Box::new).map(Effect::Adopt));
        // A result may arrive before the run's first turn in the ready queue, so its busy lanes are counted at once.
        // Nor may another run look at a budget before this one has said which hosts it holds.
        let is_cleaning_up = self.run.execution.is_cleaning_up();
        for stage in plan.stage_indexes().filter(|_| !is_cleaning_up) {
            self.resume_stage(stage);
        }
        if self.run.execution.cursor(None).opened.is_some() {
            self.open_lanes(None);
        }
        self.cx.ready.advance(self.run.id());
    }

    /// Moves the run on as far as it can go.
    fn advance(&mut self) {
        self.review_approvals();
        if !self.run.execution.is_cleaning_up() {
            self.advance_stages();
            if self.run.execution.progress.stages.iter().all(|stage| stage.is_over()) {
                let (batch, step) = (self.run.execution.plan.cleanup_batch, self.run.execution.plan.on_failure.start);
                self.set_cursor(None, Cursor { batch, step, opened: None });
            }
        }
        if self.run.execution.is_cleaning_up() && self.advance_cleanup() {
            return self.finish();
        }
        if self.passes >= MAX_PASSES {
            self.cx.ready.advance(self.run.id());
        }
        self.arm_timer();
    }

    fn advance_stages(&mut self) {
        let is_free_to_begin = self.run.execution.progress.stop.is_none() && !self.cx.config.safe_mode;
        self.run.gate = if is_free_to_begin { self.check_start() } else { None };
        if self.run.gate.is_some() && self.run.execution.progress.stop.is_none() {
            // A stage may have waited for a window until now, and that gate would set the timer to a time that has passed.
            self.run.tracks.iter_mut().for_each(|track| track.gate = None);
            return;
        }
        self.run.gate = None;
        // A stage needs only those before it, so one round is enough, unless one of them stops the run.
        let (count, is_rollback) = (self.run.execution.stages.len() as u32, self.run.execution.plan.is_rollback);
        loop {
            self.stop_if_a_stage_is_doomed();
            let was_stopped = self.run.execution.progress.stop.is_some();
            for index in 0..count {
                self.advance_stage(if is_rollback { count - 1 - index } else { index });
            }
            if was_stopped || self.run.execution.progress.stop.is_none() {
                return;
            }
        }
    }

    /// True once the last clean-up step is over.
    fn advance_cleanup(&mut self) -> bool {
        while self.run.execution.progress.step < self.run.execution.plan.step_count() {
            if !self.advance_step(None) {
                return false;
            }
            // A cancel or a time-out that ended `on_failure` leaves `always` its turn.
            let Execution { plan, progress, .. } = &mut self.run.execution;
            if let Some(stop) = progress.stop.as_mut().filter(|stop| stop.kind != StopKind::Restore)
                && progress.step == plan.on_failure.end
            {
                stop.cleanup = false;
            }
        }
        true
    }

    /// Opens a track's current step if it is not open yet. If the step is over, moves to the next one and returns true.
    fn advance_step(&mut self, track: Track) -> bool {
        if self.passes >= MAX_PASSES {
            return false;
        }
        self.passes += 1;
        self.cx.meter.charge(cost::JOB);
        let cursor = self.run.execution.cursor(track);
        if self.run.track(track).busy_lanes.is_none() && self.run.execution.has_work(track) {
            if self.cx.config.safe_mode {
                return false;
            }
            self.set_cursor(track, Cursor { opened: Some(self.cx.now().steady), ..cursor });
            self.open_lanes(track);
        }
        self.poll_wait(track);
        let state = self.run.track_mut(track);
        if state.busy_lanes.is_some_and(|busy| busy > 0) {
            return false;
        }
        (state.busy_lanes, state.pool) = (None, None);
        self.set_cursor(track, Cursor { step: cursor.step + 1, opened: None, ..cursor });
        true
    }

    /// What keeps the run from beginning. This may also stop it.
    fn check_start(&mut self) -> Option<Gate> {
        let cleared = self.check_clearance();
        let cleared = self.check_start_approvals().or(cleared);
        let Some(lock) = self.run.run_lock().filter(|_| !self.run.execution.progress.holds_run_lock) else {
            return cleared;
        };
        let gate = cleared.or_else(|| self.check_pause_and_windows());
        self.effects.push(if gate.is_some() { Effect::WithdrawRunLock(lock) } else { Effect::RequestRunLock(lock) });
        gate.or(Some(Gate::RunLock))
    }

    /// The gates before every stage and batch. A rollback mends things, so it heeds no window.
    fn check_pause_and_windows(&mut self) -> Option<Gate> {
        let Execution { plan, progress, .. } = &self.run.execution;
        if progress.paused_by.is_some() {
            return Some(Gate::Paused);
        }
        Some(Gate::Window(plan.windows.check_open(self.cx).err().filter(|_| !plan.is_rollback)?.opens))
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
        self.is_dirty = true;
        None
    }

    fn take_run_lock(&mut self) {
        self.run.execution.progress.holds_run_lock = true;
        self.is_dirty = true;
        self.advance();
    }

    fn arm_timer(&mut self) {
        let now = self.cx.now();
        let gates = self.run.gates().filter_map(|(_, gate)| match gate {
            // A wait whose time is up may still be reading the log, which then wakes it.
            Gate::Delay(until) | Gate::Sleep(until) | Gate::Event(until) => (until > now.steady).then_some(until),
            Gate::Window(opens) => opens.map(|opens| now.steady + opens.since(now.wall)),
            Gate::After(_) | Gate::RunLock | Gate::Paused | Gate::Budget | Gate::Approval(_) => None,
        });
        let rollbacks = self.run.execution.plan.stage_indexes().filter_map(|stage| self.rollback_deadline(stage));
        let approvals =
            self.run.execution.pending_approvals().map(|record| record.deadline).filter(|due| *due > now.steady);
        let due = gates.chain(rollbacks).chain(approvals).chain(self.run.time_limit().map(|(due, _)| due)).min();
        self.cx.timers.set(Timer::Run(self.run.id()), due);
    }

    fn cancel(&mut self, user: &str, after_batch: bool, request: u64) {
        let execution = &self.run.execution;
        let earlier = execution.progress.stop.as_ref();
        // A second cancel ends the clean-up, so a client's repeat of the first must not be taken for one.
        let is_repeat = request != 0 && earlier.is_some_and(|stop| stop.request == request);
        let is_needless =
            if after_batch { earlier.is_some() } else { execution.live_parts().all(|(_, is_aborted)| is_aborted) };
        if is_repeat || is_needless {
            return;
        }
        let (kind, when) = match after_batch {
            true => (StopKind::AfterBatch, " after a batch".to_owned()),
            false => (StopKind::Cancel, execution.during()),
        };
        // Rollbacks and clean-up steps run after a cancel, so only a cancel that finds them running ends them.
        let stop =
            Stop { kind, reason: format!("cancelled by {user}{when}"), cleanup: execution.is_cleaning_up(), request };
        for stage in execution.plan.stage_indexes().filter(|_| !after_batch) {
            self.stop_rollback(stage, &stop);
        }
        self.stop(stop, &format!("user/{user}"));
    }

    fn pause(&mut self, user: String, paused: bool) {
        let paused_by = &mut self.run.execution.progress.paused_by;
        if paused_by.is_some() == paused {
            return;
        }
        let source = format!("user/{user}");
        *paused_by = paused.then_some(user);
        self.is_dirty = true;
        self.run.announce(self.cx, if paused { EventKind::RunPaused } else { EventKind::RunResumed }, &source);
        self.cx.ready.advance_now(self.run.id());
    }

    /// Commits the intent to stop. Each job then ends in a transition of its own, however many there are.
    fn stop(&mut self, stop: Stop, source: &str) {
        self.run.execution.progress.stop = Some(Stop { reason: clipped(&stop.reason, MAX_REASON_BYTES), ..stop });
        self.is_dirty = true;
        self.run.announce(self.cx, EventKind::RunStopping, source);
        self.cx.ready.advance_now(self.run.id());
        self.end_aborted_jobs();
        if self.run.execution.abort().is_some() || self.run.execution.is_unopened() {
            self.withdraw_all();
        }
    }

    fn end_aborted_jobs(&mut self) {
        let execution = &self.run.execution;
        if execution.is_aborted() {
            let aborted = execution.running().filter(|attempt| execution.abort_of(attempt.id.job.step).is_some());
            self.effects.push(Effect::Abort(aborted.map(|attempt| (attempt.host.clone(), attempt.id)).collect()));
        }
    }

    fn finish(&mut self) {
        self.withdraw_all();
        let execution = &mut self.run.execution;
        execution.progress.paused_by = None;
        let mut run =
            Run { state: execution.final_state(), finished_at: Some(self.cx.now().wall), ..execution.summary() };
        if run.state == RunState::Succeeded {
            run.reason.clear();
        }
        tracing::sample_run(self.cx, &execution.record, &run);
        self.surroundings.catalog.schedules.note_result(self.cx, &run);
        execution.progress.finished = Some(run);
        self.is_dirty = true;
        self.run.announce(self.cx, EventKind::RunFinished, "system");
        self.cx.timers.clear(Timer::Run(self.run.id()));
        self.cx.ready.close(&Flow::Run(self.run.id()));
        self.effects.push(Effect::Finished(self.run.run_lock()));
    }

    fn set_cursor(&mut self, track: Track, cursor: Cursor) {
        self.run.execution.set_cursor(track, cursor);
        self.is_dirty = true;
    }

    fn store_part(&mut self, part: RunPart) {
        self.cx.put(Record::RunPart(self.run.id(), Box::new(part.clone())));
        self.run.execution.keep_part(part);
    }

    fn save(&mut self) {
        if std::mem::take(&mut self.is_dirty) {
            self.run.save_progress(self.cx);
        }
    }

    /// Closes the transition, because one turn may go through more stages than one transition could hold.
    fn seal(&mut self) {
        self.save();
        self.cx.seal();
    }
}
