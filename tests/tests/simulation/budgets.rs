//! Disruption budgets, across runs and leaders.

use leasehand_model::{Budget, HostChange, RunId, RunState, Step, WaitKind, Workflow};
use leasehand_tests::sim::{Answer, Call, SECOND, World};

use crate::{cluster, failing_on, named, seen, stage, staged, starts, wait_of, with_env, work};

fn set(world: &mut World, max_out: &str, per: &str) {
    let mut budget = Budget::new("db", "all", max_out);
    budget.per = per.into();
    assert_eq!(world.call(Call::SetBudget(budget)), Answer::Done);
}

fn within_budget(hosts: &str, step: Step) -> Workflow {
    let mut workflow = Workflow::new(hosts, named("a", step));
    workflow.budget = "db".into();
    workflow
}

/// The greatest number of hosts on which these runs had a process at one time.
fn most_at_once(world: &World, runs: &[RunId]) -> usize {
    let processes = Vec::from_iter(runs.iter().flat_map(|run| world.processes(*run)));
    let hosts_at = |time| {
        let alive = processes.iter().filter(|process| process.started <= time && Some(time) < process.ended);
        std::collections::BTreeSet::from_iter(alive.map(|process| &process.host)).len()
    };
    processes.iter().map(|process| hosts_at(process.started)).max().unwrap_or(0)
}

#[test]
fn two_rollouts_and_a_dead_host_share_a_budget_wherever_the_leader_fails() {
    for fail_at in 0..8 {
        let mut world = cluster(7, 2);
        set(&mut world, "3", "");
        world.kill_agent(6, 600 * SECOND);
        world.pass(60 * SECOND);
        let runs = ["h0,h1,h2", "h3,h4,h5"].map(|hosts| world.submit(within_budget(hosts, work(3))));
        world.pass(fail_at * SECOND);
        world.fail_over_without(6);
        assert_eq!(runs.map(|run| world.until_ended(run).state), [RunState::Succeeded; 2]);
        assert_eq!(most_at_once(&world, &runs), 2);
        world.assert_sound();
    }
}

#[test]
fn a_batch_shrinks_to_the_budget_and_the_rest_make_further_batches() {
    let mut world = cluster(5, 1);
    set(&mut world, "40%", "");
    let mut web = stage("web", "all", [with_env(work(1), "BATCH", "{{ batch.number }}/{{ batch.count }}")]);
    web.budget = "db".into();
    let run = world.submit(staged([web]));
    world.until_ended(run);
    let mut batches = seen(&world, run, "BATCH");
    batches.sort();
    assert_eq!(batches, ["h0=1/2", "h1=1/2", "h2=2/3", "h3=2/3", "h4=3/3"]);
    world.assert_sound();
}

#[test]
fn each_zone_has_its_own_limit() {
    let mut world = cluster(4, 1);
    for (host, zone) in [("h0", "a"), ("h1", "a"), ("h2", "b"), ("h3", "b")] {
        let change = HostChange::Label { set: [("zone".into(), zone.into())].into(), remove: Vec::new() };
        world.call(Call::ChangeHost(host.parse().unwrap(), change));
    }
    set(&mut world, "1", "zone");
    let run = world.submit(within_budget("all", work(2)));
    world.until_ended(run);
    assert_eq!(starts(&world, run), ["a@h0", "a@h2", "a@h1", "a@h3"]);
    world.assert_sound();
}

#[test]
fn a_host_that_failed_stays_out_until_a_run_succeeds_there_or_it_is_released() {
    for is_released in [false, true] {
        let mut world = cluster(2, 1);
        set(&mut world, "1", "");
        let failed = world.submit(within_budget("h0", failing_on("h0")));
        world.until_ended(failed);
        let waiting = world.submit(within_budget("h1", work(1)));
        world.fail_over();
        let wait = wait_of(&world, waiting);
        assert_eq!(wait.kind, WaitKind::Budget);
        assert!(wait.text.contains(&format!("h0 (failed in run {failed})")), "{}", wait.text);
        if is_released {
            world.call(Call::ReleaseHost("db".into(), "h0".parse().unwrap()));
        } else {
            // To take a host that is out already costs nothing.
            world.submit(within_budget("h0", work(1)));
        }
        assert_eq!(world.until_ended(waiting).state, RunState::Succeeded);
        world.assert_sound();
    }
}

#[test]
fn a_rollback_does_not_wait_for_the_budget_and_gives_its_hosts_back() {
    let mut world = cluster(3, 1);
    set(&mut world, "1", "");
    let mut web = crate::rollbacks::web("1", "h1", 1);
    web.budget = "db".into();
    let run = world.submit(staged([web]));
    world.until("the first check", |world| world.processes(run).len() == 4);
    // Now the budget would let nothing out.
    set(&mut world, "0%", "");
    assert_eq!(world.until_ended(run).rollback.unwrap().rolled_back, 2);
    assert_eq!(world.machine().unwrap().budgets("", 1)[0].out_count, 0);
    world.assert_sound();
}

#[test]
fn a_run_that_names_no_budget_that_exists_is_refused() {
    let mut world = cluster(1, 1);
    let answer = world.call(Call::Submit(Box::new(within_budget("h0", work(1))), String::new()));
    assert!(matches!(&answer, Answer::Refused(refusal) if refusal.message.contains("db")), "{answer:?}");
}

#[test]
fn a_healthy_host_is_not_left_out_for_a_wait_that_its_neighbours_failure_cut_short() {
    let mut world = cluster(2, 1);
    set(&mut world, "2", "");
    let mut web = stage("web", "all", [failing_on("h1"), crate::stages::wait(60)]);
    web.budget = "db".into();
    let run = world.submit(staged([web]));
    world.until_ended(run);
    let out = world.machine().unwrap().budgets("", 1).remove(0).out;
    assert_eq!(Vec::from_iter(out.iter().map(|out| out.host.as_str())), ["h1"]);
    world.assert_sound();
}
