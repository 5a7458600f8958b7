//! Builds a new leader's state from the store's records.

use std::collections::BTreeMap;
use std::time::Duration;

use super::outbox::Outbox;
use super::{Config, Culprit, Leader, Member};
use crate::course::Course;
use crate::records::{Head, Progress, Quarantine, Record};
use crate::{ControllerId, Moment, Now, Term};

impl Leader {
    /// Begins a term. `records` are all but events and late results, with each run's own record before its others.
    /// `controllers` are the registrations that stand.
    ///
    /// The driver must commit [`Leader::opening_head`] before it does anything else, and may find a
    /// [fault](Leader::fault) already.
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

    /// Continues the cluster's clock and counters from `head`, and holds nothing else yet.
    pub(super) fn empty(config: Config, now: Now, head: Head) -> Leader {
        // Only the time between two leaders is taken from the wall clock, and no lease depends on it.
        let idle = if head.steady == Moment(0) { Duration::from_millis(1) } else { now.wall.since(head.wall) };
        let steady = head.steady + idle;
        let opening = Head { steady, wall: now.wall, ..head };
        Leader {
            config,
            now: Now { steady, wall: now.wall },
            offset: steady.0 as i64 - now.steady.0 as i64,
            skew: now.wall.0 - steady.0 as i64,
            calm_since: steady,
            rng: fastrand::Rng::with_seed(config.seed),
            out: Outbox::new(opening, config.measure),
            timers: Default::default(),
            peers: Default::default(),
            relinks: Default::default(),
            hosts: Default::default(),
            runs: Default::default(),
            agenda: Default::default(),
            has_deferred: false,
            queue: Default::default(),
            locks: Default::default(),
            run_locks: Default::default(),
            strays: Default::default(),
            finished: Default::default(),
            intake: Default::default(),
            access: Default::default(),
            users: Default::default(),
            secrets: Default::default(),
            schedules: Default::default(),
            rules: Default::default(),
            tracer: None,
            meter: Default::default(),
            enabled: Default::default(),
            opening,
            working_for: None,
            fault: None,
            isolated: Default::default(),
        }
    }

    pub(super) fn take_over(&mut self, records: Vec<Record>, controllers: &BTreeMap<ControllerId, Member>) {
        _ = self.catch_fault(|leader| {
            leader.handle_controllers(controllers);
            leader.load_records(records);
            leader.retire_orphaned_keys();
        });
    }

    /// The head that begins the term. It counts none of the events of the transitions that follow it.
    pub fn opening_head(&self) -> Head {
        self.opening
    }

    pub fn head(&self) -> Head {
        self.out.head
    }

    fn load_records(&mut self, records: Vec<Record>) {
        let (mut of_runs, mut schedules, mut cursors) = (Vec::<Vec<_>>::new(), Vec::new(), BTreeMap::new());
        let (mut rules, mut rule_cursors) = (Vec::new(), BTreeMap::new());
        for record in records {
            match record {
                Record::Host(host) => self.load_host(*host),
                Record::Stray(stray) => self.keep_stray(*stray),
                Record::Token(token) => self.keep_token(*token),
                Record::User(user) => self.keep_user(*user),
                Record::Secret(secret) => self.keep_secret(*secret),
                Record::Key(key) => self.keep_key(key),
                Record::Requests(requests) => self.keep_requests(requests),
                Record::Prints(prints) => self.keep_prints(prints),
                Record::Schedule(schedule) => schedules.push(*schedule),
                Record::Cursor(cursor) => drop(cursors.insert(cursor.name.clone(), cursor)),
                Record::Rule(rule) => rules.push(*rule),
                Record::RuleCursor(cursor) => drop(rule_cursors.insert(cursor.name.clone(), cursor)),
                Record::Features(enabled) => self.enabled = enabled,
                Record::Run(_) => of_runs.push(vec![record]),
                Record::Progress(..) | Record::Job(_) => of_runs.last_mut().map_or((), |last| last.push(record)),
                Record::Event(_) | Record::Late(_) | Record::LastRun(_) => {}
            }
        }
        for schedule in schedules {
            let cursor = cursors.remove(&schedule.schedule.name).unwrap_or_default();
            self.on_behalf_of(Culprit::Schedule(schedule.schedule.name.clone()), |leader| {
                leader.keep_schedule(schedule, cursor)
            });
        }
        for rule in rules {
            let cursor = rule_cursors.remove(&rule.rule.name).unwrap_or_default();
            self.on_behalf_of(Culprit::Rule(rule.rule.name.clone()), |leader| leader.keep_rule(rule, cursor));
        }
        of_runs.into_iter().for_each(|records| self.load_run(records));
    }

    /// `records` begin with the run's own.
    fn load_run(&mut self, records: Vec<Record>) {
        let mut records = records.into_iter();
        let Some(Record::Run(run)) = records.next() else { return };
        let (mut progress, mut jobs) = (Progress::default(), Vec::new());
        for record in records {
            match record {
                Record::Progress(id, stored) if id == run.id => progress = *stored,
                Record::Job(job) if job.job.run == run.id => jobs.push(*job),
                _ => {}
            }
        }
        self.intake.keep_request(run.request, run.id);
        self.on_behalf_of(Culprit::Run(run.id), |leader| {
            if progress.quarantine == Quarantine::WrittenOff && progress.finished.is_none() {
                leader.write_off(&run, &mut progress, &mut jobs);
            }
            if let Some(summary) = progress.finished {
                return leader.finished.keep(summary, run.request, jobs.len());
            }
            let mut course = Course::new(*run);
            course.progress = progress;
            jobs.into_iter().for_each(|job| course.keep(job));
            leader.keep_run(course);
        });
    }
}
