//! Counts hosts, waiting work and rules' backlogs for the metrics, a slice at a time.
//!
//! Other inputs come between the slices, so the sums are of a short while and not of one instant.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::Leader;
use super::queue::{Blocked, LineId, Waiter};
use super::runs::Gate;
use crate::{HostName, HostState, JobKey, Moment, RunId, WaitKind};

/// The sums so far, and where to go on.
#[derive(Default)]
pub struct Survey {
    pub hosts: BTreeMap<HostState, u64>,
    pub conflicts: u64,
    /// Of the hosts that are online.
    pub slots: u64,
    pub running: u64,
    pub live_runs: u64,
    pub unarchived_runs: u64,
    pub jobs: BTreeMap<WaitKind, Tally>,
    /// Runs whose next batch may not start. Their jobs are not in the queue.
    pub runs: BTreeMap<WaitKind, Tally>,
    /// Events that rules have yet to deal with, by whether the rule is paused.
    pub rules: BTreeMap<bool, Tally>,
    next: Place,
    /// What each line waits for, so that its hosts are looked at once and not once for each job.
    lines: HashMap<LineId, Blocked>,
}

/// How many wait, and the longest that any has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    pub oldest: Duration,
}

#[derive(Default)]
enum Place {
    #[default]
    Start,
    Host(HostName),
    Run(RunId),
    Job(RunId, JobKey),
    Rule(String),
    End,
}

impl Leader {
    /// Adds about `budget` things to the survey. True if there are more.
    pub fn survey(&self, survey: &mut Survey, mut budget: usize) -> bool {
        while budget > 0 && !matches!(survey.next, Place::End) {
            survey.next = match std::mem::take(&mut survey.next) {
                Place::Start => {
                    (survey.live_runs, survey.unarchived_runs) = (self.runs.len() as u64, self.backlog().runs as u64);
                    self.hosts.keys().next().cloned().map_or(Place::Run(RunId::default()), Place::Host)
                }
                Place::Host(first) => self.survey_hosts(survey, first, &mut budget),
                Place::Run(first) => self.survey_runs(survey, first, &mut budget),
                Place::Job(run, job) => self.survey_jobs(survey, (run, job), &mut budget),
                Place::Rule(first) => self.survey_rules(survey, first, &mut budget),
                Place::End => Place::End,
            };
        }
        !matches!(survey.next, Place::End)
    }

    fn survey_hosts(&self, survey: &mut Survey, first: HostName, budget: &mut usize) -> Place {
        for (name, host) in self.hosts.range(first..) {
            if !spend(budget, 1) {
                return Place::Host(name.clone());
            }
            *survey.hosts.entry(host.state()).or_default() += 1;
            survey.conflicts += u64::from(host.record.rival.is_some());
            survey.slots += if host.state() == HostState::Online { host.record.slots.into() } else { 0 };
            survey.running += host.running.len() as u64;
        }
        Place::Run(RunId::default())
    }

    fn survey_runs(&self, survey: &mut Survey, first: RunId, budget: &mut usize) -> Place {
        for (id, run) in self.runs.range(first..) {
            if !spend(budget, 1) {
                return Place::Run(*id);
            }
            let kind = match run.gate {
                None => continue,
                Some(Gate::After(_)) => WaitKind::Run,
                Some(Gate::Delay(_)) => WaitKind::Delay,
                Some(Gate::Window(_)) => WaitKind::Window,
                Some(Gate::RunLock) => WaitKind::RunLock,
            };
            let since = run.course.progress.cleared.unwrap_or(run.course.record.submitted);
            survey.runs.entry(kind).or_default().add(1, self.now.steady.since(since));
        }
        Place::Job(RunId::default(), JobKey::default())
    }

    fn survey_jobs(&self, survey: &mut Survey, first: (RunId, JobKey), budget: &mut usize) -> Place {
        for waiter in self.queue.from(first) {
            let known = waiter.line.is_none_or(|line| survey.lines.contains_key(&line));
            if !spend(budget, if known { 1 } else { waiter.hosts.len().max(1) }) {
                return Place::Job(waiter.ticket.run, waiter.ticket.job);
            }
            let kind = self.blocked_now(waiter, &mut survey.lines).kind(waiter.ticket.since);
            survey.jobs.entry(kind).or_default().add(1, self.now.steady.since(waiter.queued));
        }
        Place::Rule(String::new())
    }

    /// A job deep in a line is not woken each time that its hosts change, so they are looked at afresh.
    fn blocked_now(&self, waiter: &Waiter, lines: &mut HashMap<LineId, Blocked>) -> Blocked {
        let look = || self.choose(&waiter.hosts).err().unwrap_or(Blocked::No);
        waiter.line.map_or(waiter.blocked, |line| *lines.entry(line).or_insert_with(look))
    }

    fn survey_rules(&self, survey: &mut Survey, first: String, budget: &mut usize) -> Place {
        for (name, reactor) in self.rules.range(first..) {
            if !spend(budget, 1) {
                return Place::Rule(name.clone());
            }
            let (paused, events, oldest) = reactor.arrears(self.out.head.event);
            let age = oldest.map(|time| self.now.wall.since(time)).unwrap_or_default();
            survey.rules.entry(paused).or_default().add(events, age);
        }
        Place::End
    }
}

impl Tally {
    fn add(&mut self, count: u64, age: Duration) {
        (self.count, self.oldest) = (self.count + count, self.oldest.max(age));
    }
}

impl Blocked {
    /// The kind that `why` gives it. `since` is the job's ticket's.
    pub(super) fn kind(self, since: Moment) -> WaitKind {
        match self {
            Blocked::No => WaitKind::Dispatch,
            Blocked::Until(until) if until == since => WaitKind::Retry,
            Blocked::Until(_) | Blocked::Stray => WaitKind::LostAttempt,
            Blocked::Offline | Blocked::Reconnecting => WaitKind::Host,
            Blocked::Draining => WaitKind::Drain,
            Blocked::Slot => WaitKind::Slot,
            Blocked::Window(_) => WaitKind::Window,
            Blocked::Lock => WaitKind::Lock,
        }
    }
}

/// False if nothing is left. The last thing may cost more than that, so that every slice gets somewhere.
fn spend(budget: &mut usize, cost: usize) -> bool {
    let left = *budget;
    *budget = left.saturating_sub(cost);
    left > 0
}

#[cfg(test)]
mod tests {
    use super::super::{Config, FOUNDER, Submission};
    use super::*;
    use crate::records::{Head, HostRecord, Record};
    use crate::{Now, Step, Timestamp, Workflow};

    #[test]
    fn a_large_cluster_is_counted_exactly_and_no_slice_does_more_than_its_share() {
        let host = |number| HostRecord { name: format!("h{number}").parse().unwrap(), slots: 1, ..Default::default() };
        let hosts = (0..10_000).map(|number| Record::Host(Box::new(host(number)))).collect();
        let (hour, at) = (Duration::from_secs(3_600), |ms: u64| Now { steady: Moment(ms), wall: Timestamp(ms as i64) });
        let config = Config::for_tests();
        let mut leader = Leader::load(config, at(1), Head::default(), hosts, &BTreeMap::new());
        leader.seed_founder("key");
        for (runs, any, delay) in [(10, false, Duration::ZERO), (5, true, Duration::ZERO), (3, false, hour)] {
            let step = Step { any, ..Step::exec(["true"]) };
            let workflow = Workflow { wait_online: hour, delay, ..Workflow::new("all", step) };
            let submission = Submission { workflow, user: FOUNDER.into(), ..Default::default() };
            (0..runs).for_each(|_| _ = leader.submit(submission.clone()).unwrap());
        }
        leader.work(u64::MAX);
        leader.at(at(5_001));

        let (mut survey, mut counted, mut more) = (Survey::default(), 0, true);
        while more {
            more = leader.survey(&mut survey, 1_000);
            let total: u64 = survey.hosts.values().copied().chain(survey.jobs.values().map(|jobs| jobs.count)).sum();
            assert!(total - counted <= 1_000);
            counted = total;
        }
        let tally = |count| Tally { count, oldest: Duration::from_secs(5) };
        assert_eq!(survey.hosts, [(HostState::Offline, 10_000)].into());
        assert_eq!(survey.jobs, [(WaitKind::Host, tally(100_005))].into());
        assert_eq!(survey.runs, [(WaitKind::Delay, tally(3))].into());
    }
}
