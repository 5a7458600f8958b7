//! Does the leader's due work within a budget: what leases depend on first, and the rest in fair shares.

use super::agenda::{Flow, Task};
use super::quarantine::Culprit;
use super::timers::Timer;
use super::{Leader, cost};
use crate::limits::MAX_TASK_COST;
use crate::{Moment, RunId};

impl Leader {
    /// Does due work until it has cost `budget`, so that a wide change yields to inputs. True if more is due.
    pub fn work(&mut self, budget: u64) -> bool {
        let (now, mut spent) = (self.now.steady, 0);
        // What inputs have decided must not wait behind a heavy task for its commit.
        // It is put off only once, or a stream of inputs would stop the whole agenda.
        let has_deferred = std::mem::take(&mut self.has_deferred);
        let mut has_news = self.take_cost() > 0;
        while spent < budget {
            self.list_woken_jobs();
            if let Some(timer) = self.timers.pop_due(now) {
                self.fire(timer);
                self.seal();
                spent += cost::TASK + self.take_cost();
            } else if self.relink_next_host() {
                self.seal();
                spent += cost::TASK + self.take_cost();
            } else {
                match self.agenda.next_is_heavy(now) {
                    None => return false,
                    Some(true) if has_news && !has_deferred => {
                        self.has_deferred = true;
                        return true;
                    }
                    Some(_) => spent += self.do_next_task(),
                }
            }
            has_news = true;
        }
        true
    }

    /// When `work` is next due, on the driver's clock.
    pub fn next_deadline(&self) -> Option<Moment> {
        let due = self.timers.earliest().into_iter().chain(self.agenda.next_deadline()).min();
        due.map(|due| Moment(due.0.saturating_add_signed(-self.offset)))
    }

    /// What has been spent since the last call.
    pub(super) fn take_cost(&mut self) -> u64 {
        self.meter.take() + self.out.take_cost()
    }

    /// Whether safe mode keeps this run where it is. A run that was stopped may still end.
    pub(super) fn is_frozen(&self, id: RunId) -> bool {
        let is_stopped = || self.runs.get(&id).is_some_and(|run| run.course.abort(run.course.progress.step).is_some());
        self.config.safe_mode && !is_stopped()
    }

    /// Returns its cost.
    fn do_next_task(&mut self) -> u64 {
        let Some(turn) = self.agenda.pop() else { return cost::TASK };
        let rule = match &turn.flow {
            Flow::Run(run) => self.runs.get(run).map(|run| &run.course.record.rule).filter(|name| !name.is_empty()),
            _ => None,
        };
        let rule = rule.map(|name| Flow::Rule(name.as_str().into()));
        self.meter.allow(Some(MAX_TASK_COST));
        match (&turn.flow, turn.task) {
            (Flow::Run(run), _) if self.is_frozen(*run) => {}
            (Flow::Run(run), task) => self.on_behalf_of(Culprit::Run(*run), |leader| match task {
                Task::Resend(attempt) => leader.resend_start(attempt),
                Task::Place(ticket) | Task::End(ticket) => leader.place_and_offer(ticket),
                Task::Advance | Task::Tick | Task::React => leader.advance(*run),
            }),
            (Flow::Rule(name), _) => self.react(name),
            (Flow::Schedule(name), _) => {
                self.on_behalf_of(Culprit::Schedule(name.to_string()), |leader| leader.tick(name))
            }
        }
        self.meter.allow(None);
        self.seal();
        self.list_woken_jobs();
        let cost = cost::TASK + self.take_cost();
        // A rule rests with its run, or it would bring a new heavy one, which has never rested, for each event.
        if let Some((until, rule)) = self.agenda.charge(turn, cost, self.now.steady).zip(rule) {
            self.agenda.rest(&rule, until);
        }
        cost
    }

    fn list_woken_jobs(&mut self) {
        for ticket in self.queue.take_woken() {
            self.meter.charge(cost::WAKE);
            let is_stopped = self.runs.get(&ticket.run).is_some_and(|run| run.course.abort(ticket.job.step).is_some());
            self.agenda.push(Flow::Run(ticket.run), if is_stopped { Task::End(ticket) } else { Task::Place(ticket) });
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Peer(peer) => self.evict(peer),
            Timer::Verdict(host) => self.declare_offline(&host),
            Timer::Rival(host) => self.forget_rival(&host),
            Timer::Ephemeral(host) => self.remove_host(&host, "system"),
            Timer::Lose(attempt) => self.lose_to_silence(attempt),
            Timer::Stray(attempt) => self.release_stray(attempt),
            Timer::Run(run) => self.hurry(run),
            Timer::Job(run, job) => self.queue.wake_job(run, job),
            Timer::Schedule(name) => self.agenda.push(Flow::Schedule(name.into()), Task::Tick),
            Timer::Rule(name) => self.wake_rule(&name),
            Timer::Reboot(attempt) => {
                self.on_behalf_of(Culprit::Run(attempt.run), |leader| leader.give_up_reboot(attempt))
            }
            Timer::Token(id) => self.drop_token(&id),
            Timer::User(name) => self.age_user(&name),
            Timer::Key(key) => self.drop_key(&key),
            Timer::Requests(first) => self.drop_requests(first),
        }
    }
}
