//! Takes each run through its gates, batches and steps.

use std::cmp::Reverse;
use std::sync::Arc;

use super::agenda::Flow;
use super::placement::earliest;
use super::queue::{Blocked, Ticket};
use super::timers::Timer;
use super::{Leader, cost};
use crate::course::Course;
use crate::records::{Progress, Record, Stop, StopKind};
use crate::syntax::format_duration;
use crate::{
    AttemptId, Event, EventKind, HostName, JobKey, JobState, Lock, Moment, Run, RunId, RunState, Timestamp, Workflow,
};

pub(super) struct LiveRun {
    pub course: Course,
    /// How many lanes of the current step have a job that waits or runs. None until this leader has counted them.
    busy_lanes: Option<usize>,
    pub gate: Option<Gate>,
    /// The hosts among which the current step runs on any one, once a job of it has needed them.
    pool: Option<Arc<[HostName]>>,
}

/// What keeps a run's next batch from starting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gate {
    After(RunId),
    Delay(Moment),
    Window(Option<Timestamp>),
    RunLock,
}

/// A run passes over at most so many steps that have nothing to do, before other work has a turn.
const MAX_PASSES: usize = 500;

impl Leader {
    pub(super) fn keep_run(&mut self, course: Course) {
        let id = course.record.id;
        if course.progress.holds_run_lock {
            let since = course.progress.started_at.unwrap_or(course.record.submitted_at);
            self.run_locks.hold(&run_lock(&course), as_holder(id), None, since);
        }
        if let Some(awaited) = course.record.after.filter(|_| course.progress.cleared.is_none()) {
            self.finished.awaited.insert((awaited, id));
        }
        if let Some(ticker) = self.schedules.get_mut(&course.record.schedule) {
            ticker.live.insert(id);
        }
        if let Some(reactor) = self.rules.get_mut(&course.record.rule) {
            reactor.live.insert(id);
        }
        let running: Vec<_> = course.running().cloned().collect();
        // Counted at once, because a result may arrive before the run's turn on the agenda.
        let opened = course.progress.opened.is_some();
        self.agenda.open(Flow::Run(id), &course.record.user);
        self.runs.insert(id, LiveRun { course, busy_lanes: None, gate: None, pool: None });
        running.iter().for_each(|attempt| self.occupy(attempt));
        if opened {
            self.open_lanes(id);
        }
        self.agenda.advance(id);
    }

    /// Something has happened to the run that must not wait for the end of its rest.
    pub(super) fn hurry(&mut self, id: RunId) {
        self.agenda.end_rest(&Flow::Run(id));
        self.agenda.advance(id);
    }

    /// Moves a run on as far as it can go, looking at everything afresh.
    pub(super) fn advance(&mut self, id: RunId) {
        if !self.runs.contains_key(&id) {
            return;
        }
        self.check_time(id);
        for passes in 0.. {
            let Some(run) = self.runs.get_mut(&id) else { return };
            if passes == MAX_PASSES {
                return self.agenda.advance(id);
            }
            self.meter.charge(cost::JOB);
            run.gate = None;
            let progress = &run.course.progress;
            match run.busy_lanes {
                Some(0) => {
                    run.busy_lanes = None;
                    run.pool = None;
                    run.course.pass_step();
                }
                Some(_) => break,
                None if run.course.is_over() => return self.finish(id),
                None if progress.step == 0 && progress.stop.is_some() => run.course.begin_cleanup(),
                None if run.course.is_closed(progress.step) || run.course.open_lanes().is_empty() => {
                    run.course.pass_step();
                }
                None if self.config.safe_mode => break,
                None => {
                    if progress.step != 0 || self.pass_gates(id) {
                        let now = self.now.steady;
                        self.update(id, |progress| progress.opened = Some(now));
                        self.open_lanes(id);
                    } else if self.runs[&id].course.progress.stop.is_none() {
                        break;
                    }
                }
            }
        }
        let run = &self.runs[&id];
        let gate = match run.gate {
            Some(Gate::Delay(until)) => Some(until),
            Some(Gate::Window(Some(opens))) => Some(self.now.steady + opens.since(self.now.wall)),
            _ => None,
        };
        self.timers.set(Timer::Run(id), earliest(gate, time_limit(&run.course).map(|(due, _)| due)));
    }

    /// A job of the lane has ended, or gone back in the queue.
    pub(super) fn continue_lane(&mut self, id: RunId, key: JobKey) {
        if !self.resume_lane(id, key)
            && let Some(LiveRun { busy_lanes: Some(busy), .. }) = self.runs.get_mut(&id)
        {
            *busy -= 1;
            if *busy == 0 {
                self.agenda.advance(id);
            }
        }
    }

    pub(super) fn mark_started(&mut self, id: RunId) {
        if self.runs[&id].course.progress.started_at.is_none() {
            let now = self.now.wall;
            self.update(id, |progress| progress.started_at = Some(now));
            self.announce(id, EventKind::RunStarted, "system");
        }
    }

    pub(super) fn recheck_windows(&mut self) {
        let gated = self.runs.iter().filter(|(_, run)| matches!(run.gate, Some(Gate::Window(_))));
        gated.for_each(|(id, _)| self.agenda.advance(*id));
        let waiters = self.runs.keys().flat_map(|id| self.queue.of_run(*id));
        let parked = waiters.filter(|waiter| matches!(waiter.blocked, Blocked::Window(_)));
        Vec::from_iter(parked.map(|waiter| waiter.ticket)).into_iter().for_each(|ticket| self.queue.wake(ticket));
    }

    pub(super) fn update(&mut self, id: RunId, change: impl FnOnce(&mut Progress)) {
        if let Some(run) = self.runs.get_mut(&id) {
            change(&mut run.course.progress);
            self.out.put(Record::Progress(id, Box::new(run.course.progress.clone())));
        }
    }

    pub(super) fn announce(&mut self, id: RunId, kind: EventKind, source: &str) {
        let run = self.runs[&id].course.summary();
        self.out.event(self.now, Event { depth: run.depth, run: Some(run), ..Event::new(kind, id, source) });
    }

    /// The earliest time, from now on, at which the workflow's windows let a batch start.
    pub(super) fn next_window(&self, workflow: &Workflow) -> Option<Timestamp> {
        let windows = workflow.only_during.iter().chain(&workflow.not_during);
        self.meter.charge(windows.map(|text| cost::CALENDAR + cost::of_bytes(text.len())).sum());
        workflow.next_window(self.now.wall).ok().flatten()
    }

    fn check_time(&mut self, id: RunId) {
        if let Some((_, stop)) = time_limit(&self.runs[&id].course).filter(|(due, _)| self.now.steady >= *due) {
            let waiting = self.wait_of_run(id).map(|wait| format!(", waiting for {}", wait.text)).unwrap_or_default();
            self.stop(id, Stop { reason: stop.reason + &waiting, ..stop }, "system");
        }
    }

    /// Whether the next batch may start. If not, the run's gate says why, or the run has been stopped.
    fn pass_gates(&mut self, id: RunId) -> bool {
        let gate = self.clear(id).or_else(|| self.window(id)).or_else(|| self.take_run_lock(id));
        if !matches!(gate, None | Some(Gate::RunLock)) {
            self.leave_run_lock(id);
        }
        self.runs.entry(id).and_modify(|run| run.gate = gate);
        gate.is_none()
    }

    fn clear(&mut self, id: RunId) -> Option<Gate> {
        let Course { record, progress, .. } = &self.runs[&id].course;
        if progress.cleared.is_some() {
            return None;
        }
        if let Some(awaited) = record.after {
            let state = self.state_of(awaited).unwrap_or(RunState::Failed);
            if state.is_final() && state != RunState::Succeeded && record.schedule.is_empty() {
                self.stop(id, Stop::after(awaited, state), "system");
                return Some(Gate::After(awaited));
            } else if !state.is_final() {
                return Some(Gate::After(awaited));
            }
        }
        let (due, now) = (record.submitted + record.workflow.delay, self.now.steady);
        if now < due {
            return Some(Gate::Delay(due));
        }
        if let Some(awaited) = record.after {
            self.finished.awaited.remove(&(awaited, id));
        }
        self.update(id, |progress| progress.cleared = Some(now));
        None
    }

    fn window(&self, id: RunId) -> Option<Gate> {
        let opens = self.next_window(&self.runs[&id].course.record.workflow);
        (opens != Some(self.now.wall)).then_some(Gate::Window(opens))
    }

    fn take_run_lock(&mut self, id: RunId) -> Option<Gate> {
        let course = &self.runs[&id].course;
        let (lock, ticket) = (run_lock(course), run_ticket(course));
        if lock.is_empty() || course.progress.holds_run_lock {
            return None;
        }
        self.run_locks.join(&lock, ticket);
        if self.run_locks.obstacle(&lock, ticket).is_some() {
            return Some(Gate::RunLock);
        }
        self.run_locks.hold(&lock, as_holder(id), None, self.now.wall);
        self.leave_run_lock(id);
        self.update(id, |progress| progress.holds_run_lock = true);
        None
    }

    fn leave_run_lock(&mut self, id: RunId) {
        let course = &self.runs[&id].course;
        self.run_locks
            .leave(&run_lock(course), run_ticket(course))
            .iter()
            .for_each(|next| self.agenda.advance(next.run));
    }

    fn open_lanes(&mut self, id: RunId) {
        let course = &self.runs[&id].course;
        let Progress { batch, step, .. } = course.progress;
        let lanes = course.open_lanes();
        self.meter.charge(cost::JOB * lanes.len() as u64);
        let busy =
            lanes.into_iter().filter(|lane| self.resume_lane(id, JobKey { batch, step, lane: *lane, item: 0 })).count();
        self.runs.entry(id).and_modify(|run| run.busy_lanes = Some(busy));
    }

    /// Queues the lane's first unfinished job from `from` on. False if the lane has no more to do.
    fn resume_lane(&mut self, id: RunId, from: JobKey) -> bool {
        let course = &self.runs[&id].course;
        let step = course.step(from.step);
        for item in from.item..step.items.len().max(1) as u32 {
            let job = JobKey { item, ..from };
            let since = match course.stored(job).map(|record| (record.job.state, record.not_before)) {
                Some((JobState::Running, _)) => return true,
                Some((JobState::Pending, not_before)) => not_before,
                Some((state, _)) if state.is_failure() && !step.continue_on_error => return false,
                Some(_) => continue,
                None if item > 0 && course.abort(job.step).is_some() => return false,
                None if course.quarantine(job.step).is_some() => return false,
                None => course.progress.opened.unwrap_or_default(),
            };
            let ticket = Ticket { priority: Reverse(course.record.workflow.priority), since, run: id, job };
            // A later loop item keeps its lane's place in line, but has not been waiting.
            let queued = if item > 0 { since.max(self.now.steady) } else { since };
            let hosts = if step.any { self.pool(id, job) } else { course.candidates(job).into() };
            self.queue.add(ticket, hosts, queued);
            return true;
        }
        false
    }

    /// The hosts for a job that runs on any one. They are found once for all of the step's loop items and attempts.
    fn pool(&mut self, id: RunId, job: JobKey) -> Arc<[HostName]> {
        let LiveRun { course, pool, .. } = &self.runs[&id];
        if let Some(pool) = pool {
            return pool.clone();
        }
        let (mut hosts, required) = (course.candidates(job), &course.step(job.step).requires);
        self.meter.charge(cost::HOST * hosts.len() as u64);
        // If no host knows the step's features, all stay, and the job fails with the advice to upgrade.
        let is_able =
            |name: &HostName| self.hosts.contains_key(name) && self.check_host_features(name, required).is_ok();
        if !required.is_empty() && hosts.iter().any(is_able) {
            hosts.retain(is_able);
        }
        let pool: Arc<[HostName]> = hosts.into();
        self.runs.entry(id).and_modify(|run| run.pool = Some(pool.clone()));
        pool
    }

    fn finish(&mut self, id: RunId) {
        let course = &self.runs[&id].course;
        let state = course.verdict();
        let reason = if state == RunState::Succeeded { String::new() } else { course.summary().reason };
        let run = Run { state, reason, finished_at: Some(self.now.wall), ..course.summary() };
        self.note_finish(&run);
        self.update(id, |progress| progress.finished = Some(run));
        self.announce(id, EventKind::RunFinished, "system");
        self.leave_run_lock(id);
        self.timers.clear(Timer::Run(id));
        self.agenda.close(&Flow::Run(id));
        let Some(LiveRun { course, .. }) = self.runs.remove(&id) else { return };
        let next = self.run_locks.release(&run_lock(&course), as_holder(id));
        next.iter().map(|ticket| ticket.run).chain(self.finished.awaiting(id)).for_each(|run| self.agenda.advance(run));
        if let Some(awaited) = course.record.after {
            self.finished.awaited.remove(&(awaited, id));
        }
        if let Some(ticker) = self.schedules.get_mut(&course.record.schedule) {
            ticker.live.remove(&id);
        }
        if self.rules.get_mut(&course.record.rule).is_some_and(|reactor| reactor.live.remove(&id)) {
            self.wake_rule(&course.record.rule);
        }
        self.finished.keep(course.summary(), course.record.request, course.stored_count());
    }
}

impl Stop {
    pub(super) fn after(awaited: RunId, state: RunState) -> Stop {
        Stop { reason: format!("it was to follow run {awaited}, which ended as {state}"), ..Default::default() }
    }
}

/// When the run as a whole runs out of time, and the stop that then applies.
fn time_limit(course: &Course) -> Option<(Moment, Stop)> {
    let Course { record, progress, .. } = course;
    let stop = |reason, cleanup| Stop { kind: StopKind::Timeout, reason, cleanup, request: 0 };
    let unopened = (progress.batch, progress.step, progress.opened) == (0, 0, None) && progress.stop.is_none();
    let expiry = record.workflow.expire.filter(|_| unopened);
    let expiry = expiry
        .map(|after| (record.submitted + after, stop(format!("expired after {}", format_duration(after)), false)));
    // Clean-up steps get as long again, so that they cannot hang the run either.
    let cleaning = !course.is_main(progress.step);
    let timeout = record.workflow.timeout.zip(progress.cleared).filter(|_| course.abort(progress.step).is_none());
    let timeout = timeout.map(|(after, cleared)| {
        let due = if cleaning { progress.opened.unwrap_or(cleared + after) } else { cleared } + after;
        (due, stop(format!("the run timed out after {}{}", format_duration(after), course.during()), cleaning))
    });
    expiry.into_iter().chain(timeout).min_by_key(|(due, _)| *due)
}

fn run_lock(course: &Course) -> Vec<Lock> {
    let name = &course.record.workflow.run_lock;
    if name.is_empty() { Vec::new() } else { vec![Lock { name: name.clone(), limit: 1 }] }
}

/// Locks are held by attempts, so a run holds its run lock as an attempt that no job has.
fn as_holder(run: RunId) -> AttemptId {
    AttemptId { run, ..Default::default() }
}

pub(super) fn run_ticket(course: &Course) -> Ticket {
    let record = &course.record;
    Ticket {
        priority: Reverse(record.workflow.priority),
        since: record.submitted,
        run: record.id,
        job: JobKey::default(),
    }
}
