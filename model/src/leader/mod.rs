//! The leader's state machine: the one place where anything is decided.
//!
//! The rules are in its parts, each of which owns its state: `catalog`, `fleet`, `run` and `scheduler`. This file routes
//! each input, timer and task to them, as `requests` does each request, and carries out what one part asks of another.

mod approvals;
mod definitions;
mod explain;
mod hosts;
mod jobs;
mod loading;
mod metrics;
mod notifiers;
mod plays;
mod preview;
mod quarantine;
mod requests;
mod start_order;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeMap;

use self::jobs::RunJobs;
pub use self::metrics::{MetricsScan, ScheduleHealth, Tally};
pub use self::notifiers::NotifierLag;
pub use self::view::View;
use crate::catalog::Catalog;
pub use crate::catalog::FOUNDER;
use crate::contain::catch;
use crate::context::{Blame, Flow, LeaderContext, Task, Timer};
pub use crate::context::{Config, Culprit, Fault, FinishedSpan, Sample, Tracer, Transition, cost};
use crate::fleet::Fleet;
pub use crate::fleet::Member;
use crate::idempotency::IdempotencyIndex;
use crate::job::JobKind;
use crate::job::Jobs;
use crate::limits::MAX_TASK_COST;
use crate::link::{HostEvent, HostMessage, Report};
use crate::records::{GENERATION_SHIFT, Head, Record, Stop, StopKind};
use crate::request::{Call, Origin, Reply, Request, Requester};
use crate::run::{Effect, RunInput, Runs};
use crate::scheduler::{Dispatcher, Scheduler};
use crate::{ControllerId, Ending, Epoch, EventKind, HostName, Moment, Now, Refusal, RunId, Term};

/// The live state of the cluster. It does no I/O and reads no clock, so the same calls always give the same results.
///
/// A driver begins a term with [`Leader::load`], commits [`Leader::opening_head`], and then works in rounds:
///
/// 1. It passes in what has arrived: [`Leader::handle`] for what gateways and the store say, [`Leader::serve`] for
///    requests, and [`Leader::read`] for questions.
/// 2. It calls [`Leader::work`], which does what has fallen due.
/// 3. It commits what [`Leader::take_transitions`] returns, and only then sends their messages and the round's
///    replies. If a commit fails, it throws the whole machine away.
/// 4. If no work is left, it sleeps until something arrives or [`Leader::next_deadline`].
///
/// Each call is given the driver's time, whose steady part must never go back.
///
/// A leader is deterministic, so a panic would also end each of its successors. No call panics, therefore. Instead the
/// leader gets a [`Leader::fault`], and ignores all further calls. The driver commits the transitions that were whole by
/// then, and passes the store's records to [`Leader::reload`], which quarantines the culprit and goes on.
pub struct Leader {
    cx: LeaderContext,
    fleet: Fleet,
    catalog: Catalog,
    runs: Runs,
    scheduler: Scheduler,
    idempotency: IdempotencyIndex,
    opening_head: Head,
    /// The last round ended early, to commit before a heavy task.
    has_deferred: bool,
    fault: Option<Fault>,
}

/// What the leader is told, and does not answer.
#[derive(Clone, Debug)]
pub enum Input {
    /// These are the registrations that stand.
    Controllers(BTreeMap<ControllerId, Member>),
    /// A controller's gateway has opened a link, in place of any that it had.
    LinkOpened(ControllerId),
    /// Something has arrived from this controller.
    Heard(ControllerId),
    Host(ControllerId, HostMessage),
    /// Until now, this process or its store was not answering, so hosts could not have attached.
    Stall,
    /// The fingerprint of the first admin's key, which `init` made before there was a store.
    Founder(String),
}

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Refused(Refusal),
    Fault(Fault),
}

impl Leader {
    /// Begins a term. `records` are all but events and late results, with each run's own record before its others.
    /// `controllers` are the registrations that stand. The new leader may have a [fault](Leader::fault) already.
    pub fn load(
        config: Config,
        now: Now,
        head: Head,
        records: Vec<Record>,
        controllers: &BTreeMap<ControllerId, Member>,
    ) -> Leader {
        let mut leader = Leader::empty(config, now, Head { term: Term(head.term.0 + 1), ..head });
        leader.take_over(records, controllers);
        leader
    }

    /// Replaces a leader that has a fault, within its term. The arguments are as for [`Leader::load`], and must
    /// include all of its transitions. Each controller's link must then be reported again.
    ///
    /// Fails if there is no culprit, or it is as isolated as it can be, so that another try would end the same way.
    pub fn reload(
        self,
        now: Now,
        head: Head,
        mut records: Vec<Record>,
        controllers: &BTreeMap<ControllerId, Member>,
    ) -> Result<Leader, Fault> {
        let fault = self.fault.expect("only a leader with a fault is reloaded");
        let mut heir = Leader::empty(self.cx.config, now, head);
        heir.cx.inherit(&self.cx);
        heir.fleet = Fleet::new(self.fleet.available_since());
        heir.runs.set_full(self.runs.full().map(str::to_owned));
        if !quarantine::mark(&mut heir.cx, &fault, &mut records) {
            return Err(fault);
        }
        heir.take_over(records, controllers);
        // The hosts have not changed their leader, so no lease may end later because of the reload.
        heir.cx.timers.keep_earlier_leases(&self.cx.timers);
        if let Some(Culprit::Run(id)) = fault.culprit {
            _ = heir.catch_fault(|heir| {
                let Some(run) = heir.runs.get(id) else { return };
                heir.cx.on_behalf_of(Culprit::Run(id), |cx| run.announce(cx, EventKind::RunStopping, "system"));
            });
        }
        Ok(heir)
    }

    /// Turns a backup into a new generation, in which nothing unfinished can run again. Returns the new head, and the
    /// changes to `backup`. `head.run` must be at least the highest run number in the archive.
    ///
    /// The backup may hold whatever brought the cluster down. So no template is rendered, and after a fault the
    /// restore begins again with the culprit in quarantine. It fails only if quarantine cannot help.
    pub fn restore(
        config: Config,
        now: Now,
        head: Head,
        backup: &[Record],
        generation: u64,
    ) -> Result<(Head, Vec<Transition>), Fault> {
        let base = generation << GENERATION_SHIFT;
        let head = Head { term: Term(base + 1), event: base, fence: base, epoch: Epoch(base), ..head };
        let reason = "the store was restored from a backup that was made before this ended";
        let stop = Stop { kind: StopKind::Restore, reason: reason.into(), cleanup: true, request: 0 };
        let mut faults: Vec<Fault> = Vec::new();
        loop {
            let mut leader = Leader::empty(Config { safe_mode: true, ..config }, now, head);
            let mut records = backup.to_vec();
            for fault in &faults {
                if !quarantine::mark(&mut leader.cx, fault, &mut records) {
                    return Err(fault.clone());
                }
            }
            quarantine::stop_written_off(&mut records, &stop);
            leader.take_over(records, &BTreeMap::new());
            match leader.catch_fault(|leader| leader.end_unfinished_work(&stop)) {
                Ok(()) => return Ok((*leader.cx.head(), leader.take_transitions())),
                Err(fault) => faults.push(fault),
            }
        }
    }

    /// The head that begins the term. It counts none of the events of the transitions that follow it.
    pub fn opening_head(&self) -> Head {
        self.opening_head
    }

    /// Gives new runs spans of their own. Without this, a submitter's context is only passed on to the hosts.
    pub fn trace_with(&mut self, tracer: Tracer) {
        self.cx.tracer = Some(tracer);
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        _ = self.contain(now, |leader| match input {
            Input::Controllers(standing) => {
                leader.fleet.set_controllers(&mut leader.cx, &standing);
                leader.runs.recheck_sessions(&mut leader.cx);
            }
            Input::LinkOpened(id) => leader.fleet.begin_relink(&mut leader.cx, id),
            Input::Heard(id) => leader.fleet.note_heard(&mut leader.cx, id),
            Input::Host(from, message) => {
                leader.on_behalf_of(Culprit::Host(message.host.clone()), |leader| leader.hear_host(from, message));
            }
            Input::Stall => leader.fleet.note_stall(leader.cx.now().steady),
            Input::Founder(key) => leader.catalog.users.seed_founder(&mut leader.cx, key),
        });
    }

    /// Carries out a request. Its reply must not be sent before the transitions so far are committed.
    pub fn serve<C: Call>(&mut self, now: Now, call: C) -> Result<C::Reply, Failure> {
        self.serve_request(now, call.into(), Requester::default()).map(C::unwrap_reply)
    }

    /// The same, for a driver that queues requests of all kinds together, and knows who makes them.
    pub fn serve_request(&mut self, now: Now, request: Request, requester: Requester) -> Result<Reply, Failure> {
        self.cx.requester = requester;
        self.cx.meter.allow(Some(MAX_TASK_COST));
        let result = self.contain(now, |leader| leader.on_behalf_of(Culprit::Request, |leader| leader.route(request)));
        self.cx.meter.allow(None);
        self.cx.requester = Requester::default();
        result.map_err(Failure::Fault)?.map_err(Failure::Refused)
    }

    /// Answers a question. The answer too must wait for the commit, since it may show what is only decided so far.
    /// A question changes nothing, so a panic in one fails only that question.
    pub fn read<T>(&mut self, now: Now, question: impl FnOnce(View) -> T) -> Result<T, Fault> {
        self.read_for(now, Requester::default(), question)
    }

    /// The same, for a driver that knows who asks.
    pub fn read_for<T>(
        &mut self,
        now: Now,
        requester: Requester,
        question: impl FnOnce(View) -> T,
    ) -> Result<T, Fault> {
        self.contain(now, |_| {})?;
        self.cx.meter.allow(Some(MAX_TASK_COST));
        self.cx.requester = requester;
        let answer = catch(|| question(self.view()));
        self.cx.requester = Requester::default();
        self.cx.meter.allow(None);
        answer.map_err(|panic| quarantine::fault_of(panic, Some(Culprit::Request)))
    }

    /// The state as of the last call, for questions that do not depend on a user's input.
    pub fn view(&self) -> View<'_> {
        let Leader { cx, fleet, catalog, runs, scheduler, idempotency, .. } = self;
        View { cx, fleet, catalog, runs, scheduler, idempotency }
    }

    /// Does due work until it has cost `budget`, so that a wide change yields to inputs. False if no more is due.
    pub fn work(&mut self, now: Now, budget: u64) -> bool {
        self.contain(now, |leader| leader.do_due_work(budget)).unwrap_or(true)
    }

    /// When `work` is next due, on the driver's clock.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.cx.next_deadline()
    }

    /// What has been decided, in order. Any prefix leaves the store consistent.
    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.cx.take_transitions()
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    // Inputs.

    fn hear_host(&mut self, from: ControllerId, HostMessage { host, session, event }: HostMessage) {
        match event {
            HostEvent::Attach { key, hello } => {
                hosts::attach(&mut self.dispatcher(), (from, session), &host, &key, &hello)
            }
            _ if !self.fleet.holds_epoch(from, session, &host) => {
                hosts::close_stale(&mut self.cx, (from, session), host)
            }
            HostEvent::Detached => self.fleet.detach(&host),
            HostEvent::Facts(facts) => self.fleet.update_facts(&mut self.cx, &host, facts),
            HostEvent::Silent => hosts::silence(&mut self.dispatcher(), &host),
            HostEvent::Report(report) => {
                // A gateway of the first release passes a report on as it came.
                let report = report.bounded();
                self.stop_abandoned_session(&host, &report);
                self.dispatcher().report(&host, report);
            }
        }
    }

    /// A host ends an ssh session as cancelled when its client goes away. If nobody ordered that, the run is stopped
    /// here, so that it shows why.
    fn stop_abandoned_session(&mut self, host: &HostName, Report { attempt, outcome }: &Report) {
        if outcome.ending == Ending::Cancelled
            && self.fleet.get(host).is_some_and(|host| host.running().contains(attempt))
            && self.runs.job(attempt.run, attempt.job).is_some_and(|job| job.options.kind == JobKind::Session)
            && self.runs.get(attempt.run).is_some_and(|run| run.execution().progress().stop.is_none())
        {
            let stop = Stop { kind: StopKind::Cancel, reason: "its client went away".into(), ..Default::default() };
            self.on_behalf_of(Culprit::Run(attempt.run), |leader| leader.tell_run(attempt.run, RunInput::Stop(stop)));
        }
    }

    // Runs.

    /// Gives a run an input, and carries out its effects.
    fn tell_run(&mut self, id: RunId, input: RunInput) {
        for effect in self.runs.handle(&mut self.cx, &self.fleet, &mut self.catalog, id, input) {
            match effect {
                Effect::Enqueue(job) => self.scheduler.enqueue(job),
                Effect::Adopt(attempt) => self.dispatcher().adopt(&attempt),
                Effect::Abort(running) => self.dispatcher().abort(id, running),
                Effect::WakeJobs => self.scheduler.wake_run(id),
                Effect::RequestRunLock(lock) => {
                    if self.scheduler.request_run_lock(&mut self.cx, &lock) {
                        self.tell_run(id, RunInput::RunLockGranted);
                    }
                }
                Effect::WithdrawRunLock(lock) => self.scheduler.withdraw_run_lock(&mut self.cx, &lock),
                Effect::KeepRunLock(lock, since) => self.scheduler.keep_run_lock(&lock, since),
                Effect::Finished(lock) => {
                    if let Some(lock) = lock {
                        self.scheduler.release_run_lock(&mut self.cx, &lock);
                    }
                    if let Some(Origin::Rule(name)) = self.runs.retire(&mut self.cx, id) {
                        self.catalog.rules.wake(&mut self.cx, &name);
                    }
                }
            }
        }
    }

    /// A run that has run out of time says what it was waiting for, which it cannot know itself.
    fn advance_run(&mut self, id: RunId) {
        if let Some(mut stop) = self.runs.get(id).and_then(|run| run.overdue(self.cx.now().steady)) {
            if let Some(wait) = self.view().wait_of_run(id) {
                stop.reason += &format!(", waiting for {}", wait.text);
            }
            self.tell_run(id, RunInput::Stop(stop));
        }
        self.end_if_playbook_is_over(id);
        self.tell_run(id, RunInput::Advance);
        self.end_waits_if_revoked(id);
    }

    /// A runner that is cut off may go on, and so the leader itself ends its sessions. A new leader advances every run,
    /// so this outlasts a failover.
    fn end_if_playbook_is_over(&mut self, id: RunId) {
        let execution = self.runs.get(id).map(|run| run.execution()).filter(|run| run.progress().stop.is_none());
        let play = execution.and_then(|run| run.record().mandate.play);
        if play.is_some_and(|play| self.runs.running_play(play.attempt).is_none()) {
            let stop = Stop { kind: StopKind::Cancel, reason: "its playbook has ended".into(), ..Default::default() };
            self.tell_run(id, RunInput::Stop(stop));
        }
    }

    /// A revoked user's running jobs go on, and nothing else of theirs does. A new leader advances every run, so this
    /// outlasts a failover.
    fn end_waits_if_revoked(&mut self, id: RunId) {
        let Some(run) = self.runs.get(id) else { return };
        let Err(refusal) = self.catalog.users.check_not_revoked(run.execution().record()) else { return };
        if run.gate().is_some() && run.execution().progress().stop.is_none() {
            let stop = Stop { kind: StopKind::Failures, reason: refusal.message, ..Default::default() };
            self.tell_run(id, RunInput::Stop(stop));
        }
        self.dispatcher().abort(id, Vec::new());
    }

    fn dispatcher(&mut self) -> Dispatcher<'_, RunJobs<'_>> {
        let jobs = RunJobs { runs: &mut self.runs, catalog: &mut self.catalog };
        self.scheduler.dispatcher(&mut self.cx, &mut self.fleet, jobs)
    }

    // Due work.

    /// What leases depend on goes first, and the rest in fair shares. True if more is due.
    fn do_due_work(&mut self, budget: u64) -> bool {
        let (now, mut spent) = (self.cx.now().steady, 0);
        // What has been decided must not wait behind a heavy task for its commit, so the round ends before such a
        // task. That happens only once in a row, or a stream of inputs would keep the task from ever being done.
        let may_defer = !std::mem::take(&mut self.has_deferred);
        let mut has_news = self.cx.take_cost() > 0;
        while spent < budget {
            self.queue_woken_jobs();
            if let Some(timer) = self.cx.timers.pop_due(now) {
                self.fire(timer);
                spent += self.end_task();
            } else if let Some(host) = self.fleet.next_changed() {
                // This comes before every run's turn, so that no batch goes by an outdated count of offline hosts.
                self.catalog.budgets.host_changed(&mut self.cx, &self.fleet, &host);
                spent += self.end_task();
            } else if self.fleet.is_relinking() {
                hosts::relink_next(&mut self.dispatcher());
                spent += self.end_task();
            } else {
                let Some(is_heavy) = self.cx.ready.next_is_heavy(now) else { return false };
                if is_heavy && has_news && may_defer {
                    self.has_deferred = true;
                    return true;
                }
                spent += self.do_next_task();
            }
            has_news = true;
        }
        true
    }

    fn fire(&mut self, timer: Timer) {
        let Leader { cx, fleet, catalog, runs, scheduler, idempotency, .. } = self;
        match timer {
            Timer::SilentController(id) => fleet.evict(cx, id),
            Timer::HostOffline(host) => hosts::expire_lease(&mut self.dispatcher(), &host),
            Timer::DuplicateAgent(host) => fleet.forget_duplicate(cx, &host),
            Timer::EphemeralHost(host) => hosts::remove(&mut self.dispatcher(), &host, "system"),
            Timer::LoseAttempt(id) => self.dispatcher().lose_to_silence(id),
            Timer::LostAttempt(id) => scheduler.release_lost(cx, id),
            Timer::Reboot(id) => {
                self.on_behalf_of(Culprit::Run(id.run), |leader| leader.dispatcher().give_up_reboot(id))
            }
            Timer::Rule(name) => catalog.rules.wake(cx, &name),
            Timer::Run(run) => cx.ready.advance_now(run),
            Timer::Job(run, job) => scheduler.wake_job(run, job),
            Timer::Schedule(name) => cx.ready.push(Flow::Schedule(name.into()), Task::Tick),
            Timer::Token(id) => catalog.tokens.forget(cx, &id),
            Timer::User(name) => {
                cx.meter.charge(runs.live_count() as u64);
                let has_runs = runs.live(..).any(|run| run.execution().record().sponsors().any(|user| user == name));
                catalog.age_user(cx, &name, has_runs);
            }
            Timer::Login(key) => catalog.users.logins.age(cx, &key),
            Timer::IdempotencyKey(key) => idempotency.forget_key(cx, key),
            Timer::Requests(first) => idempotency.forget_requests(cx, first),
        }
    }

    /// Returns its cost.
    fn do_next_task(&mut self) -> u64 {
        let Some(turn) = self.cx.ready.pop() else { return cost::TASK };
        let mut rule = None;
        self.cx.meter.allow(Some(MAX_TASK_COST));
        match &turn.flow {
            Flow::Run(id) => {
                if let Some(Origin::Rule(name)) = self.runs.get(*id).map(|run| &run.execution().plan().origin) {
                    rule = Some(Flow::Rule(name.as_str().into()));
                }
                self.on_behalf_of(Culprit::Run(*id), |leader| leader.do_task_of_run(*id, turn.task));
            }
            Flow::Rule(name) => self.react(name),
            Flow::Schedule(name) => self.on_behalf_of(Culprit::Schedule(name.to_string()), |leader| leader.tick(name)),
        }
        self.cx.meter.allow(None);
        self.queue_woken_jobs();
        let cost = self.end_task();
        // A rule rests with its run. Otherwise each event would bring a new heavy run that has never rested.
        if let Some((until, rule)) = self.cx.ready.charge(turn, cost, self.cx.now().steady).zip(rule) {
            self.cx.ready.rest(&rule, until);
        }
        cost
    }

    fn do_task_of_run(&mut self, id: RunId, task: Task) {
        // In safe mode, a run that has been stopped may end its jobs, but not start those of a rollback.
        let job = match task {
            Task::Place(key) | Task::End(key) => self.runs.job(id, key.job),
            Task::Resend(attempt) => self.runs.job(id, attempt.job),
            Task::Advance | Task::Tick | Task::React => None,
        };
        if self.view().is_frozen(id) || (self.cx.config.safe_mode && job.is_some_and(|job| job.abort.is_none())) {
            return;
        }
        match task {
            Task::Resend(attempt) => self.dispatcher().resend_start(attempt),
            Task::Place(key) | Task::End(key) => self.dispatcher().place(key),
            Task::Advance | Task::Tick | Task::React => self.advance_run(id),
        }
    }

    /// Deals with a rule's next event, if it may.
    fn react(&mut self, name: &str) {
        let activity = self.view().activity(&Origin::Rule(name.to_owned()));
        let Some(event) = self.catalog.rules.next_event(&mut self.cx, name, &activity) else { return };
        self.on_behalf_of(Culprit::Reaction(name.to_owned(), event.seq), |leader| {
            let started = match leader.catalog.rules.submission(&leader.cx, &leader.catalog.users, name, &event) {
                Ok(Some(submission)) => leader.submit(submission).map(|submitted| Some(submitted.run)),
                Ok(None) => Ok(None),
                Err(refusal) => Err(refusal),
            };
            leader.catalog.rules.finish_reaction(&mut leader.cx, name, started);
        });
    }

    /// Deals with a schedule's due ticks.
    fn tick(&mut self, name: &str) {
        let Some(due) = self.catalog.schedules.take_due_ticks(&mut self.cx, name) else { return };
        let started = due.is_on_time.then(|| {
            let activity = self.view().activity(&Origin::Schedule(name.to_owned()));
            Ok(self.submit(self.catalog.schedules.submission(&self.catalog.users, name, &activity)?)?.run)
        });
        self.catalog.schedules.finish_ticks(&mut self.cx, name, due, started);
    }

    fn queue_woken_jobs(&mut self) {
        for key in self.scheduler.take_woken() {
            self.cx.meter.charge(cost::WAKE);
            let is_aborted = self.runs.job(key.run, key.job).is_some_and(|job| job.abort.is_some());
            self.cx.ready.push(Flow::Run(key.run), if is_aborted { Task::End(key) } else { Task::Place(key) });
        }
    }

    /// Closes the transition of a task or a timer, and returns what it cost.
    fn end_task(&mut self) -> u64 {
        self.cx.seal();
        cost::TASK + self.cx.take_cost()
    }

    // Faults.

    /// Sets the time, and does `work` behind the boundary that turns a panic into a fault.
    fn contain<T>(&mut self, now: Now, work: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        self.catch_fault(|leader| {
            let has_wall_clock_stepped = leader.cx.set_time(now);
            if has_wall_clock_stepped {
                leader.runs.recheck_windows(&mut leader.cx);
                leader.scheduler.recheck_windows();
                leader.catalog.schedules.rearm(&mut leader.cx);
            }
            work(leader)
        })
    }

    fn catch_fault<T>(&mut self, work: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        match catch(|| work(self)) {
            Ok(result) => {
                self.cx.seal();
                Ok(result)
            }
            Err(panic) => {
                let fault = quarantine::fault_of(panic, self.cx.abandon_work());
                self.fault = Some(fault.clone());
                Err(fault)
            }
        }
    }
}

impl Blame for Leader {
    fn context(&mut self) -> &mut LeaderContext {
        &mut self.cx
    }
}
