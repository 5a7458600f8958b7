//! The run machine alone. The tests play the scheduler's part.

use std::time::Duration;

use super::*;
use crate::context::Timer;
use crate::job::JobChange;
use crate::{Attempt, HostName, JobState, Step, Workflow};

struct Bench {
    cx: LeaderContext,
    run: RunMachine,
}

impl Bench {
    fn new(mut workflow: Workflow, hosts: usize) -> Bench {
        let cx = LeaderContext::for_tests();
        workflow.admit(cx.now().wall).unwrap();
        let hosts = (0..hosts).map(|number| format!("h{number}").parse().unwrap()).collect();
        let record = RunRecord { workflow, hosts, submitted: cx.now().steady, ..Default::default() };
        let mut bench = Bench { cx, run: RunMachine::new(Execution::new(record)) };
        assert_eq!(bench.handle(RunInput::Resume), []);
        bench
    }

    fn handle(&mut self, input: RunInput) -> Vec<Effect> {
        self.cx.seal();
        let (fleet, catalog) = (&Fleet::new(self.cx.now().steady), &mut Catalog::default());
        let surroundings = Surroundings { awaited: None, fleet, catalog, listeners: &mut Listeners::default() };
        self.run.handle(&mut self.cx, surroundings, input)
    }

    /// Advances the run, and returns the jobs that it queues.
    fn advance(&mut self) -> Vec<JobKey> {
        queued(self.handle(RunInput::Advance))
    }

    fn set(&mut self, key: JobKey, state: JobState, change: JobChange) -> Vec<Effect> {
        let mut record = self.run.execution().record_of(key);
        let host: HostName = record.job.host.clone().unwrap();
        record.job.state = state;
        record.job.attempts = vec![Attempt { state, host, ..Default::default() }];
        self.handle(RunInput::JobChanged(Box::new(record), change))
    }

    fn start(&mut self, key: JobKey) {
        assert_eq!(
            self.set(key, JobState::Running, JobChange::Started { waited: Duration::ZERO, blocked_by: None }),
            []
        );
    }

    /// Starts and ends a job, and returns what that queues.
    fn complete(&mut self, key: JobKey, state: JobState) -> Vec<JobKey> {
        self.start(key);
        queued(self.set(key, state, JobChange::Finished))
    }

    fn finish(&mut self) -> RunState {
        assert!(matches!(self.handle(RunInput::Advance)[..], [Effect::Finished(_)]));
        self.run.execution().summary().state
    }
}

fn queued(effects: Vec<Effect>) -> Vec<JobKey> {
    let key = |effect| if let Effect::Enqueue(job) = effect { job.key.job } else { panic!("{effect:?}") };
    effects.into_iter().map(key).collect()
}

fn key(batch: u32, step: u32, lane: u32) -> JobKey {
    JobKey { batch, step, lane, item: 0 }
}

fn step() -> Step {
    Step::exec(["true"])
}

#[test]
fn a_failed_batch_stops_the_rollout_and_each_clean_up_stage_gets_its_own_hosts() {
    let workflow =
        Workflow { batch: "2".into(), on_failure: vec![step()], always: vec![step()], ..Workflow::new("all", step()) };
    let mut bench = Bench::new(workflow, 4);
    assert_eq!(bench.advance(), [key(0, 0, 0), key(0, 0, 1)]);
    bench.complete(key(0, 0, 0), JobState::Succeeded);
    assert_eq!(bench.advance(), []);
    bench.complete(key(0, 0, 1), JobState::Failed);

    assert_eq!(bench.advance(), [key(2, 1, 1)]);
    bench.complete(key(2, 1, 1), JobState::Succeeded);
    assert_eq!(bench.advance(), [key(2, 2, 0), key(2, 2, 1)]);
    bench.complete(key(2, 2, 0), JobState::Succeeded);
    bench.complete(key(2, 2, 1), JobState::Succeeded);
    assert_eq!(bench.finish(), RunState::Failed);
    assert_eq!(bench.run.execution().state_of(key(1, 0, 3)), JobState::Skipped);
}

#[test]
fn a_lane_takes_its_loop_items_one_after_another() {
    let mut bench = Bench::new(Workflow::new("all", Step { items: vec!["1".into(); 2], ..step() }), 1);
    let second = JobKey { item: 1, ..key(0, 0, 0) };
    assert_eq!(bench.advance(), [key(0, 0, 0)]);
    assert_eq!(bench.complete(key(0, 0, 0), JobState::Succeeded), [second]);
    assert_eq!(bench.complete(second, JobState::Succeeded), []);
    assert_eq!(bench.finish(), RunState::Succeeded);
}

#[test]
fn a_run_asks_for_its_lock_only_after_its_delay() {
    let delay = Duration::from_secs(60);
    let mut bench = Bench::new(Workflow { delay, run_lock: "release".into(), ..Workflow::new("all", step()) }, 1);
    let lock = bench.run.run_lock().unwrap();
    assert_eq!(bench.handle(RunInput::Advance), [Effect::WithdrawRunLock(lock.clone())]);
    assert_eq!(bench.cx.timers.get(&Timer::Run(RunId::default())), Some(bench.cx.now().steady + delay));

    bench.cx.pass(delay);
    assert_eq!(bench.handle(RunInput::Advance), [Effect::RequestRunLock(lock)]);
    assert_eq!(bench.run.gate(), Some((None, Gate::RunLock)));
    assert_eq!(queued(bench.handle(RunInput::RunLockGranted)), [key(0, 0, 0)]);
    assert_eq!(bench.run.gate(), None);
}

#[test]
fn a_repeat_of_a_cancel_spares_the_clean_up_and_a_second_cancel_ends_it() {
    let mut bench = Bench::new(Workflow { always: vec![step()], ..Workflow::new("all", step()) }, 1);
    let cancel = |request| RunInput::Cancel { user: "ann".into(), after_batch: false, request };
    bench.advance();
    bench.start(key(0, 0, 0));
    assert!(matches!(&bench.handle(cancel(1))[..], [Effect::Abort(running)] if running.len() == 1));
    bench.set(key(0, 0, 0), JobState::Cancelled, JobChange::Finished);

    assert_eq!(bench.advance(), [key(1, 1, 0)]);
    assert_eq!(bench.handle(cancel(1)), []);
    assert_eq!(bench.handle(cancel(2)), [Effect::Abort(Vec::new())]);
}
