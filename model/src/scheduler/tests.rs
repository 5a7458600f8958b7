//! The scheduler alone, with jobs that come from no workflow.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::*;
use crate::context::Timer;
use crate::job::JobOptions;
use crate::limits::MARGIN;
use crate::link::Report;
use crate::records::{Record, Write};
use crate::windows::Windows;
use crate::{Claimant, Ending, HostName, Job, JobState, Lock, Outcome, Step, Workflow};

/// Runs of one job each.
#[derive(Default)]
struct Owner {
    jobs: BTreeMap<RunId, (JobOptions, JobRecord)>,
    windows: Windows,
}

struct Bench {
    cx: LeaderContext,
    fleet: Fleet,
    scheduler: Scheduler,
    owner: Owner,
}

impl Jobs for &mut Owner {
    fn approval(&self, _: RunId, _: u32) -> Option<&crate::Approval> {
        None
    }

    fn job(&self, run: RunId, _: JobKey) -> Option<JobInfo<'_>> {
        let (options, record) = self.jobs.get(&run)?;
        Some(JobInfo {
            options,
            record: Some(record),
            abort: None,
            quarantine: None,
            windows: &self.windows,
            heeds_windows: true,
            saved_by: None,
        })
    }

    fn claimant(&self, _: RunId) -> Option<Claimant> {
        None
    }
}

impl JobOwner for &mut Owner {
    fn clear_for(&mut self, _: &mut LeaderContext, _: &Fleet, _: RunId, _: JobKey, _: &HostName) -> Clearance {
        Clearance::Granted
    }

    fn record_of(&self, run: RunId, _: JobKey) -> JobRecord {
        self.jobs[&run].1.clone()
    }

    fn check_run(&self, _: RunId) -> Result<(), Refusal> {
        Ok(())
    }

    fn record_denial(&mut self, _: &mut LeaderContext, _: RunId, _: JobKey, _: Option<&HostName>, _: &str) {}

    fn attempts_to_undo(&self, _: &LeaderContext, _: RunId, _: JobKey) -> Vec<AttemptId> {
        Vec::new()
    }

    fn late_result(&mut self, _: &mut LeaderContext, _: &Fleet, _: &LateResult) {}

    fn is_wanted(&self, _: &LeaderContext, _: &Fleet, _: RunId, _: JobKey) -> Result<bool, Refusal> {
        Ok(true)
    }

    fn start_order(&self, _: &LeaderContext, _: &Fleet, _: &Attempt) -> Result<Box<Start>, Refusal> {
        Ok(Box::default())
    }

    fn job_changed(&mut self, _: &mut LeaderContext, _: &Fleet, record: JobRecord, _: JobChange) -> Option<QueuedJob> {
        let (_, stored) = self.jobs.get_mut(&record.job.run).unwrap();
        *stored = record;
        None
    }
}

impl Bench {
    fn new(hosts: usize, slots: u32) -> Bench {
        let mut cx = LeaderContext::for_tests();
        let fleet = Fleet::for_tests(&mut cx, hosts, slots);
        Bench { cx, fleet, scheduler: Scheduler::default(), owner: Owner::default() }
    }

    /// Queues a job for any of these hosts, and places it.
    fn add(&mut self, hosts: &[HostName], locks: &[Lock], priority: i32) -> RunId {
        let run = RunId::new(self.owner.jobs.len() as u64 + 1, 0);
        let options = JobOptions::new(
            &Step { locks: locks.to_vec(), ..Default::default() },
            crate::Phase::Steps,
            &Workflow::default(),
        );
        let job = Job { run, state: JobState::Pending, ..Default::default() };
        self.owner.jobs.insert(run, (options, JobRecord { job, ..Default::default() }));
        let now = self.cx.now().steady;
        let key = SortKey { priority: Reverse(priority), since: now, run, job: JobKey::default() };
        self.scheduler.enqueue(QueuedJob { key, hosts: hosts.into(), queued: now, expires: None });
        self.then(|_| {});
        run
    }

    /// Makes a change, and then places every job that it wakes.
    fn then(&mut self, change: impl FnOnce(&mut Dispatcher<&mut Owner>)) {
        let mut dispatcher = self.scheduler.dispatcher(&mut self.cx, &mut self.fleet, &mut self.owner);
        change(&mut dispatcher);
        while let woken @ [_, ..] = &dispatcher.state.take_woken()[..] {
            for key in woken {
                dispatcher.place(*key);
                dispatcher.cx.seal();
            }
        }
    }

    fn succeed(&mut self, run: RunId) {
        let Attempt { id, host, .. } = self.owner.jobs[&run].1.job.attempts[0].clone();
        let outcome = Outcome { ran: true, exit_code: Some(0), ..Default::default() };
        self.then(|dispatcher| dispatcher.report(&host, Report { attempt: id, outcome }));
    }

    fn state(&self, run: RunId) -> JobState {
        self.owner.jobs[&run].1.job.state
    }

    fn wait(&mut self, run: RunId) -> crate::Wait {
        self.scheduler.explainer(&self.cx, &self.fleet, &&mut self.owner).wait_of_job(run, JobKey::default()).unwrap()
    }
}

#[test]
fn a_free_slot_goes_to_the_highest_priority() {
    let mut bench = Bench::new(1, 1);
    let host = bench.fleet.names();
    let [first, low, high] = [0, 0, 5].map(|priority| bench.add(&host, &[], priority));
    bench.succeed(first);
    assert_eq!([low, high].map(|run| bench.state(run)), [JobState::Pending, JobState::Running]);
}

#[test]
fn jobs_for_any_of_many_hosts_spread_evenly_and_fill_every_slot() {
    let mut bench = Bench::new(300, 4);
    let pool = bench.fleet.names();
    let mut add = |jobs| {
        for _ in 0..jobs {
            bench.add(&pool, &[], 0);
        }
        let loads = || bench.fleet.starting_at(None).map(|host| host.load());
        (loads().min().unwrap(), loads().max().unwrap(), bench.scheduler.queue.len())
    };
    assert_eq!(add(200), (0, 1, 0));
    assert_eq!(add(1_001), (4, 4, 1));
}

#[test]
fn a_lock_names_its_first_holder_and_counts_the_others() {
    for (limit, others) in [(1, ""), (2, ", and by 1 other"), (3, ", and by 2 others")] {
        let mut bench = Bench::new(1, 4);
        let (host, locks) = (bench.fleet.names(), [Lock::new("db", limit)]);
        let runs = Vec::from_iter((0..=limit).map(|_| bench.add(&host, &locks, 0)));
        let (holder, wait) = (runs[0], bench.wait(runs[limit as usize]));
        let age = crate::syntax::format_age(Duration::ZERO);
        assert_eq!(wait.text, format!("lock `db`, held by run {holder} on h0 for {age}{others}"));
        assert_eq!(wait.remedy, format!("leasehand cancel {holder}"));
    }
}

#[test]
fn a_lost_attempt_keeps_its_lock_until_it_is_surely_dead() {
    let mut bench = Bench::new(2, 1);
    let (hosts, locks) = (bench.fleet.names(), [Lock::new("db", 1)]);
    let (holder, waiter) = (bench.add(&hosts[..1], &locks, 0), bench.add(&hosts[1..], &locks, 0));
    bench.then(|dispatcher| dispatcher.lose_all(&hosts[0], "the host was revoked"));
    assert_eq!([holder, waiter].map(|run| bench.state(run)), [JobState::Lost, JobState::Pending]);

    let id = AttemptId { run: holder, job: JobKey::default(), number: 1 };
    let grant = &bench.fleet.get(&hosts[0]).unwrap().record().grant;
    let hold = grant.ttl + grant.lease + Step::default().grace_or_default() + MARGIN;
    assert_eq!(bench.cx.timers.get(&Timer::LostAttempt(id)), Some(bench.cx.now().steady + hold));
    bench.cx.pass(hold);
    bench.then(|dispatcher| dispatcher.state.release_lost(dispatcher.cx, id));
    assert_eq!(bench.state(waiter), JobState::Running);
}

#[test]
fn a_rebooted_host_that_repeats_its_report_makes_one_late_result() {
    let mut bench = Bench::new(1, 1);
    let hosts = bench.fleet.names();
    let run = bench.add(&hosts, &[], 0);
    bench.owner.jobs.get_mut(&run).unwrap().1.instance.boot = "earlier".into();
    bench.then(|dispatcher| dispatcher.lose_all(&hosts[0], "silence"));
    let attempt = AttemptId { run, job: JobKey::default(), number: 1 };
    let results_stored = [Ending::Unknown, Ending::Unknown, Ending::Exited, Ending::Exited].map(|ending| {
        let outcome = Outcome { ending, ran: true, ..Default::default() };
        bench.then(|dispatcher| dispatcher.report(&hosts[0], Report { attempt, outcome }));
        bench.cx.take_writes().iter().filter(|write| matches!(write, Write::Put(Record::Late(_)))).count()
    });
    assert_eq!(results_stored, [1, 0, 1, 0]);
}
