//! Particular failures, each told from start to end.

use leasehand_model::{Ending, EventKind, JobState, RunState, WaitKind};
use leasehand_tests::sim::{Call, Node, Program, SECOND};

use crate::{cluster, locking, seconds, states, wait_of, work};

#[test]
fn a_lock_held_on_a_frozen_agent_frees_itself_once_its_holder_is_dead() {
    let mut world = cluster(2, 1);
    let holder =
        world.run("h0", locking(Program { stubborn: true, ..Program::lasting(500 * SECOND) }.step(), &["repo"]));
    let waiter = world.run("h1", locking(work(1), &["repo"]));
    world.freeze_agent(0, 60 * SECOND);
    let wait = wait_of(&world, waiter);
    assert_eq!((wait.kind, wait.blockers[0].run), (WaitKind::Lock, holder));

    world.pass(12 * SECOND);
    assert_eq!(states(&world, holder), [JobState::Lost]);
    let wait = wait_of(&world, waiter);
    assert!(wait.text.contains("lost, and not yet certainly dead") && wait.until.is_some(), "{wait:?}");

    assert_eq!(world.until_ended(waiter).state, RunState::Succeeded);
    let (dead, started) = (world.processes(holder)[0].ended.unwrap(), world.processes(waiter)[0].started);
    assert!(dead < started && started < dead + seconds(2), "dead at {dead:?}, next started at {started:?}");
    world.assert_sound();
}

#[test]
fn a_cancel_that_races_a_start_tells_the_truth() {
    let mut world = cluster(1, 1);
    let delivered = world.run("h0", work(60));
    let queued = world.run("h0", work(60));
    [queued, delivered].iter().for_each(|run| _ = world.call(Call::Cancel(*run)));
    world.until_ended(delivered);
    world.break_stream(Node::Host(0), true);
    let undelivered = world.run("h0", work(60));
    world.call(Call::Cancel(undelivered));
    world.until_ended(undelivered);

    let told = [queued, undelivered, delivered].map(|run| {
        let job = world.jobs(run).remove(0);
        assert_eq!(job.state, JobState::Cancelled);
        (job.attempts.len(), world.processes(run).len(), job.reason)
    });
    let unstarted = "cancelled by admin before it started";
    assert_eq!(told, [(0, 0, unstarted.into()), (1, 0, unstarted.into()), (1, 1, "cancelled by admin".into())]);
    world.assert_sound();
}

#[test]
fn a_cancel_that_comes_after_the_exit_does_not_hide_the_success() {
    let mut world = cluster(1, 1);
    let run = world.run("h0", work(1));
    world.freeze_agent(0, 3 * SECOND);
    world.pass(2 * SECOND);
    world.call(Call::Cancel(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn no_single_failure_of_a_controller_or_link_loses_a_guarded_job() {
    for failure in 0..6 {
        let mut world = cluster(3, 1);
        (0..3).for_each(|host| world.move_host(host, host));
        let run = world.run("all", locking(work(40), &["pool:3"]));
        let (leader, long) = (world.leader().unwrap(), 30 * SECOND);
        let follower = Node::Controller((leader + 1) % 3);
        match failure {
            0 => world.kill_controller(leader, long, false),
            1 => world.kill_controller(leader, long, true),
            2 => world.freeze_controller(leader, long),
            3 => world.cut(follower, Some(Node::Controller(leader)), long),
            4 => world.cut(Node::Controller(leader), Some(Node::Store), long),
            _ => world.cut(Node::Host(leader), Some(Node::Controller(leader)), long),
        }
        assert_eq!(world.until_ended(run).state, RunState::Succeeded, "failure {failure}");
        world.assert_sound();
    }
}

#[test]
fn a_long_outage_of_the_store_ends_guarded_jobs_only_and_as_lost() {
    let mut world = cluster(1, 2);
    let runs = [work(50), locking(work(50), &["db"])].map(|step| world.run("h0", step));
    world.stop_store(30 * SECOND);
    world.until_ended(runs[0]);
    assert_eq!(runs.map(|run| states(&world, run)[0]), [JobState::Succeeded, JobState::Lost]);
    assert_eq!(world.events(EventKind::HostOffline).count(), 0);
    world.assert_sound();
}

#[test]
fn a_cancel_reaches_a_host_that_returns_after_its_clone_stood_in_for_it() {
    let mut world = cluster(1, 1);
    let run = world.run("h0", work(500));
    world.cut(Node::Host(0), None, 40 * SECOND);
    world.clone_host(0, 20 * SECOND);
    world.pass(30 * SECOND);
    world.call(Call::Cancel(run));
    world.pass(15 * SECOND);
    assert!(world.processes(run)[0].ended.is_some());
    let last = world.events(EventKind::JobLateResult).last().and_then(|event| event.job.as_ref()).unwrap();
    assert_eq!(last.attempts[0].late_result.as_ref().unwrap().ending, Ending::Cancelled);
    world.assert_sound();
}

#[test]
fn a_restore_reruns_nothing() {
    let mut world = cluster(1, 1);
    let runs = [(); 3].map(|()| world.run("h0", work(2)));
    world.back_up_and_restore(10 * SECOND);
    world.pass(20 * SECOND);
    assert_eq!(runs.map(|run| (states(&world, run)[0], world.processes(run).len())), [(JobState::Lost, 1); 3]);
    let next = world.run("h0", work(1));
    assert_eq!(world.until_ended(next).state, RunState::Succeeded);
    world.assert_sound();
}
