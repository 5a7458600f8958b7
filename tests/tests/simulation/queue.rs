//! Who goes next: priorities, slots and locks, and what a waiting job says of itself.

use leasehand_model::{HostChange, JobState, RunId, RunState, Step, WaitKind, Workflow};
use leasehand_tests::sim::{Call, SECOND, World};

use crate::{cluster, locking, seconds, states, wait_of, work};

#[test]
fn higher_priorities_go_first_and_equal_ones_in_order_even_across_a_failover() {
    for (locks, fail_over) in [(&[][..], false), (&[], true), (&["db"], false), (&["db"], true)] {
        let mut world = cluster(3, 1);
        world.run("h0", locking(work(20), locks));
        let runs = Vec::from_iter([0, 5, 0, -1, 5, 0].into_iter().enumerate().map(|(index, priority)| {
            let host = if locks.is_empty() { 0 } else { 1 + index % 2 };
            let mut workflow = Workflow::new(format!("h{host}"), locking(work(1), locks));
            workflow.priority = priority;
            world.submit(workflow)
        }));
        if fail_over {
            world.fail_over();
        }
        assert_eq!(order_of_starts(&mut world, &runs), [1, 4, 0, 2, 5, 3], "locks {locks:?}, failover {fail_over}");
        world.assert_sound();
    }
}

#[test]
fn a_job_for_any_host_goes_to_the_least_loaded() {
    let mut world = cluster(3, 4);
    for target in ["h0", "h0", "h2", "h0"] {
        world.run(target, work(60));
    }
    let runs = [(); 5].map(|()| world.run("all", anywhere(work(60))));
    let mut hosts = runs.map(|run| world.processes(run)[0].host.to_string());
    assert_eq!(hosts[0], "h1");
    hosts.sort();
    assert_eq!(hosts, ["h1", "h1", "h1", "h2", "h2"]);
    world.assert_sound();
}

#[test]
fn a_blocked_job_never_holds_up_an_unrelated_one() {
    let mut world = cluster(3, 1);
    world.run("h0", locking(work(60), &["db"]));
    world.call(Call::ChangeHost("h2".parse().unwrap(), HostChange::Drain));
    let mut delayed = Workflow::new("h1", locking(work(1), &["repo"]));
    (delayed.delay, delayed.priority) = (seconds(30), 9);
    let blocked = [
        world.run("h1", locking(work(1), &["db"])),
        world.run("h0", locking(work(1), &["repo"])),
        world.run("h2", locking(work(1), &["repo"])),
        world.submit(delayed),
    ];
    let kinds = blocked.map(|run| wait_of(&world, run).kind);
    assert_eq!(kinds, [WaitKind::Lock, WaitKind::Slot, WaitKind::Drain, WaitKind::Delay]);

    let free = world.run("h1", locking(work(1), &["repo"]));
    assert_eq!(states(&world, free), [JobState::Running]);
    world.assert_sound();
}

#[test]
fn a_job_that_needs_several_locks_does_not_starve() {
    let mut world = cluster(3, 2);
    let mut both = None;
    // The two locks are never free together unless the queue holds one back.
    for round in 0..20 {
        world.run("h0", locking(work(3), &["a"]));
        world.pass(SECOND);
        world.run("h1", locking(work(3), &["b"]));
        world.pass(SECOND);
        if round == 0 {
            both = Some(world.run("h2", locking(work(1), &["a", "b"])));
        } else if round == 2 {
            assert_eq!(states(&world, both.unwrap()), [JobState::Succeeded]);
        }
    }
    world.assert_sound();
}

#[test]
fn a_busy_lock_and_a_busy_host_do_not_starve_a_job_between_them() {
    let mut world = cluster(2, 1);
    world.run("h1", locking(work(2), &["db"]));
    world.pass(SECOND);
    world.run("h0", work(2));
    let both = world.run("h0", locking(work(1), &["db"]));
    for _ in 0..20 {
        world.run("h0", work(2));
        world.run("h1", locking(work(2), &["db"]));
    }
    world.pass(15 * SECOND);
    assert_eq!(states(&world, both), [JobState::Succeeded]);
    world.assert_sound();
}

#[test]
fn the_smallest_limit_among_a_locks_holders_applies() {
    let mut world = cluster(1, 8);
    let runs = ["pool:5", "pool:2", "pool:5"].map(|lock| world.run("h0", locking(work(10), &[lock])));
    assert_eq!(runs.map(|run| states(&world, run)[0]), [JobState::Running, JobState::Running, JobState::Pending]);

    world.call(Call::Cancel(runs[1]));
    let more = ["pool:5", "pool:3"].map(|lock| world.run("h0", locking(work(10), &[lock])));
    assert_eq!(states(&world, runs[2]), [JobState::Running]);
    assert_eq!(more.map(|run| states(&world, run)[0]), [JobState::Running, JobState::Pending]);
    world.assert_sound();
}

#[test]
fn why_follows_the_chain_to_its_root_and_names_the_remedy() {
    let mut world = cluster(2, 2);
    let root = world.run("h0", locking(work(600), &["repo"]));
    let mut second = Workflow::new("h1", locking(work(1), &["repo"]));
    second.run_lock = "release".into();
    world.submit(second);
    let mut third = Workflow::new("h1", work(1));
    third.run_lock = "release".into();
    let mut last = Workflow::new("h1", work(1));
    last.after = world.submit(third).to_string();
    let last = world.submit(last);
    world.fail_over();

    let chain = world.why(last).remove(0).chain;
    assert_eq!(Vec::from_iter(chain.iter().map(|wait| wait.kind)), [WaitKind::Run, WaitKind::RunLock, WaitKind::Lock]);
    assert!(chain[2].text.starts_with(&format!("lock `repo`, held by run {root} on h0 for ")), "{}", chain[2].text);
    assert_eq!(chain[2].remedy, format!("leasehand cancel {root}"));

    world.call(Call::Cancel(root));
    assert_eq!(world.until_ended(last).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_job_expires_with_the_reason_for_its_wait_and_what_follows_it_never_runs() {
    let mut world = cluster(1, 1);
    world.run("h0", work(60));
    let (mut first, mut second) = (Workflow::new("h0", work(1)), Workflow::new("h0", work(1)));
    first.expire = Some(seconds(5));
    let first = world.submit(first);
    second.after = first.to_string();
    let second = world.submit(second);

    assert_eq!(world.until_ended(second).reason, format!("it was to follow run {first}, which ended as failed"));
    let job = world.jobs(first).remove(0);
    assert_eq!(job.state, JobState::TimedOut);
    assert!(job.reason.starts_with("expired after 5s, waiting for a free slot on host h0"), "{}", job.reason);
    assert_eq!(states(&world, second), [JobState::Cancelled]);
    world.assert_sound();
}

#[test]
fn an_offline_host_is_unreachable_at_once_unless_the_run_waits_for_it() {
    let mut world = cluster(1, 1);
    world.kill_agent(0, 30 * SECOND);
    world.pass(11 * SECOND);
    let [hasty, brief, patient] = [0, 5, 60].map(|patience| {
        let mut workflow = Workflow::new("h0", work(1));
        workflow.wait_online = seconds(patience);
        world.submit(workflow)
    });
    assert_eq!([hasty, brief].map(|run| states(&world, run)[0]), [JobState::Unreachable, JobState::Pending]);
    assert_eq!(world.until_ended(patient).state, RunState::Succeeded);
    assert_eq!(states(&world, brief), [JobState::Unreachable]);
    world.assert_sound();
}

fn anywhere(mut step: Step) -> Step {
    step.any = true;
    step
}

/// Waits for the runs, and returns their indexes in the order in which they started.
fn order_of_starts(world: &mut World, runs: &[RunId]) -> Vec<usize> {
    runs.iter().for_each(|run| assert_eq!(world.until_ended(*run).state, RunState::Succeeded));
    let mut order = Vec::from_iter(0..runs.len());
    order.sort_by_key(|index| world.processes(runs[*index])[0].started);
    order
}
