//! Takes one run through its gates, stages and clean-up.
//!
//! This file moves the run as a whole. `start` has the gates before it begins, and `stops` what halts it. `stages` takes
//! a stage through its batches, `rollback` takes it back, `lanes` keeps the jobs of an open step going, `waits` is for
//! the steps that need no host, and `approvals` for what people must allow.

mod approvals;
mod gate;
mod lanes;
mod rollback;
mod stages;
mod start;
mod stops;
mod waits;

use std::cmp::Reverse;
use std::sync::Arc;

pub(crate) use self::gate::Gate;
use super::listeners::Listeners;
use super::progress::{Cursor, Track};
use super::{Execution, tracing};
use crate::catalog::Catalog;
use crate::context::{Flow, LeaderContext, Timer, cost};
use crate::fleet::Fleet;
use crate::job::{JobChange, QueuedJob, RunLock, SortKey};
use crate::records::{ApprovalRecord, JobRecord, Record, RunPart, Stop, StopKind};
use crate::request::Decide;
use crate::{Attempt, AttemptId, EventKind, HostName, JobKey, Moment, Run, RunId, RunState, Timestamp};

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
