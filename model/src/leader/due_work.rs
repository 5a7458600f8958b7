//! Does what has fallen due: timers, and the tasks of runs, rules and schedules.

use super::{Leader, hosts};
use crate::RunId;
use crate::context::{Blame, Culprit, Flow, Task, Timer, cost};
use crate::job::Jobs;
use crate::limits::MAX_TASK_COST;
use crate::request::Origin;

impl Leader {
    /// What leases depend on goes first, and the rest in fair shares. True if more is due.
    pub(super) fn do_due_work(&mut self, budget: u64) -> bool {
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
}
