//! What needs all the parts together, and no store or driver. The simulator has the rest.

use std::time::Duration;

use super::*;
use crate::RunId;
use crate::records::{Grant, HostRecord};
use crate::request::Submission;
use crate::{HostState, Step, Timestamp, WaitKind, Workflow};

const HOUR: Duration = Duration::from_secs(3_600);

fn at(ms: u64) -> Now {
    Now { steady: Moment(ms), wall: Timestamp(ms as i64) }
}

/// A leader of so many hosts, from `h0` on.
fn leader(hosts: usize, online: bool) -> Leader {
    let config = Config::for_tests();
    let host = |number| {
        let (name, grant) =
            (format!("h{number}").parse().unwrap(), Grant { controller: config.me, ..Default::default() });
        Record::Host(Box::new(HostRecord { name, grant, slots: 1, online, ..Default::default() }))
    };
    let controllers = [(config.me, Member { ttl: HOUR, features: Vec::new() })].into();
    let mut leader = Leader::load(config, at(1), Head::default(), (0..hosts).map(host).collect(), &controllers);
    leader.handle(at(1), Input::Founder("key".into()));
    leader
}

/// Submits a workflow, and does all the work that is then due.
fn submit(leader: &mut Leader, workflow: Workflow) -> RunId {
    let run = leader.serve(at(1), Submission { workflow, user: FOUNDER.into(), ..Default::default() }).unwrap().run;
    while leader.work(at(1), u64::MAX) {
        assert_eq!(leader.fault(), None);
    }
    run
}

#[test]
fn a_job_that_waits_for_its_own_earlier_step_is_offered_no_cancel() {
    let (mut leader, mut workflow) = (leader(1, true), Workflow::new("h0", Step::exec(["true"])));
    workflow.steps.push(Step::exec(["true"]));
    let run = submit(&mut leader, workflow);
    let chain = leader.view().explain(run).remove(0).chain;
    assert_eq!((chain.len(), chain[0].kind, chain[0].remedy.as_str()), (1, WaitKind::Step, ""));
}

#[test]
fn a_panic_in_a_question_fails_only_that_question() {
    let mut leader = leader(1, true);
    let fault = leader.read::<()>(at(1), |_| panic!("a bug")).unwrap_err();
    assert_eq!((fault.culprit, leader.fault()), (Some(Culprit::Request), None));
}

#[test]
fn a_large_cluster_is_counted_exactly_and_no_slice_does_more_than_its_share() {
    let mut leader = leader(10_000, false);
    for (runs, any, delay) in [(10, false, Duration::ZERO), (5, true, Duration::ZERO), (3, false, HOUR)] {
        let workflow =
            Workflow { wait_online: HOUR, delay, ..Workflow::new("all", Step { any, ..Step::exec(["true"]) }) };
        for _ in 0..runs {
            submit(&mut leader, workflow.clone());
        }
    }

    let (mut scan, mut counted, mut more) = (MetricsScan::default(), 0, true);
    while more {
        more = leader.read(at(5_001), |view| view.scan(&mut scan, 1_000)).unwrap();
        let total: u64 = scan.hosts.values().copied().chain(scan.jobs.values().map(|jobs| jobs.count)).sum();
        assert!(total - counted <= 1_000);
        counted = total;
    }
    let tally = |count| Tally { count, oldest: Duration::from_secs(5) };
    assert_eq!(scan.hosts, [(HostState::Offline, 10_000)].into());
    assert_eq!(scan.jobs, [(WaitKind::Host, tally(100_005))].into());
    assert_eq!(scan.runs, [(WaitKind::Delay, tally(3))].into());
}
