//! Runs that retry, resume or roll back a finished one.

use leasehand_model::{RunState, StageState, Step};
use leasehand_tests::sim::{Call, Program, SECOND, Sequel};

use crate::rollbacks::web;
use crate::{cluster, failing_on, named, seen, stage, stage_states, staged, starts, with_env, work};

/// A step that leaves time to interrupt it.
fn slow(id: &str) -> Step {
    named(id, Program::lasting(20 * SECOND).step())
}

#[test]
fn a_resumed_run_keeps_finished_stages_and_what_had_changed() {
    let mut world = cluster(2, 1);
    let build = stage("build", "h0", [named("make", with_env(work(1), "OUTPUT_SUM", "abc"))]);
    let mut restart = with_env(slow("restart"), "SUM", "{{ steps.make.outputs.sum }}");
    restart.when = "steps.copy.changed".into();
    let mut web = stage("web", "all", [named("copy", work(1)), restart]);
    web.batch = "1".into();
    let first = world.submit(staged([build, web]));
    world.until("the second restart", |world| world.processes(first).len() == 5);
    world.call(Call::Cancel(first));
    world.until_ended(first);

    let resumed = world.follow_up(first, Sequel::Resume);
    world.fail_over();
    let ended = world.until_ended(resumed);
    assert_eq!((ended.state, stage_states(&ended)), (RunState::Succeeded, vec![StageState::Succeeded; 2]));
    assert_eq!(starts(&world, resumed), ["restart@h1"]);
    assert_eq!(seen(&world, resumed, "SUM"), ["h1=abc"]);
    assert!(world.prepare(resumed, Sequel::Resume).is_err());

    let retried = world.follow_up(first, Sequel::Retry);
    world.until_ended(retried);
    assert_eq!(starts(&world, retried), ["copy@h1", "restart@h1"]);
    world.assert_sound();
}

#[test]
fn a_host_that_was_rolled_back_starts_its_stage_again() {
    let mut world = cluster(3, 1);
    let first = world.submit(staged([web("1", "h1", 1)]));
    world.until_ended(first);
    let resumed = world.follow_up(first, Sequel::Resume);
    world.until_ended(resumed);
    assert_eq!(starts(&world, resumed), starts(&world, first));
    world.assert_sound();
}

#[test]
fn a_finished_run_is_rolled_back_last_stage_first_with_its_outputs_and_only_once() {
    let mut world = cluster(3, 1);
    let mut migrate = stage("migrate", "all", [named("up", with_env(work(1), "OUTPUT_FROM", "7"))]);
    (migrate.any, migrate.rollback) = (true, vec![with_env(work(1), "BACK_TO", "{{ steps.up.outputs.from }}")]);
    let run = world.submit(staged([migrate, stage("plain", "all", [work(1)]), web("1", "", 1)]));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    let rollback = world.follow_up(run, Sequel::Rollback);
    world.pass(SECOND);
    world.fail_over();
    assert_eq!(world.until_ended(rollback).state, RunState::Succeeded);
    assert_eq!(seen(&world, rollback, "BACK_TO"), ["h2=old-h2", "h1=old-h1", "h0=old-h0", "h0=7"]);
    assert!(world.prepare(run, Sequel::Rollback).is_err());
    world.assert_sound();
}

#[test]
fn a_later_rollback_takes_the_hosts_that_the_first_did_not_reach_and_waits_for_their_attempts() {
    let mut world = cluster(2, 2);
    let mut workflow = staged([web("1", "", 200)]);
    workflow.wait_online = crate::seconds(10);
    let run = world.submit(workflow);
    world.until("the second host", |world| world.processes(run).len() == 3);
    world.freeze_agent(1, 120 * SECOND);
    world.until_ended(run);
    assert_eq!(seen(&world, run, "BACK_TO"), ["h0=old-h0"]);

    // The host is back, and its step has seconds to go.
    let step_ends = world.processes(run)[2].started.as_millis() as u64 + 200 * SECOND;
    world.pass(step_ends - 5 * SECOND - world.now());
    let rollback = world.follow_up(run, Sequel::Rollback);
    assert_eq!(world.until_ended(rollback).state, RunState::Succeeded);
    assert_eq!(seen(&world, rollback, "BACK_TO"), ["h1=old-h1"]);
    world.assert_sound();
}

#[test]
fn a_rollback_of_a_resumed_run_covers_the_hosts_of_both() {
    let mut world = cluster(2, 1);
    let mut web = web("1", "", 1);
    (web.steps[1], web.max_failures) = (slow("check"), "1".into());
    let first = world.submit(staged([web]));
    world.until("the second check", |world| world.processes(first).len() == 4);
    world.kill_supervisor(1);
    assert_eq!(stage_states(&world.until_ended(first)), [StageState::Succeeded]);
    let resumed = world.follow_up(first, Sequel::Resume);
    world.until_ended(resumed);
    assert_eq!(starts(&world, resumed), ["check@h1"]);
    let rollback = world.follow_up(resumed, Sequel::Rollback);
    world.until_ended(rollback);
    assert_eq!(seen(&world, rollback, "BACK_TO"), ["h1=old-h1", "h0=old-h0"]);
    world.assert_sound();
}

#[test]
fn a_rollback_does_not_go_on_to_an_earlier_stage_past_one_that_is_still_in_place() {
    let mut world = cluster(1, 1);
    let mut stages = ["db", "app"].map(|id| stage(id, "h0", [work(1)]));
    (stages[0].rollback, stages[1].rollback) = (vec![named("down", work(1))], vec![named("undo", failing_on("h0"))]);
    let run = world.submit(staged(stages));
    world.until_ended(run);
    let rollback = world.follow_up(run, Sequel::Rollback);
    assert_eq!(world.until_ended(rollback).state, RunState::Failed);
    assert_eq!(starts(&world, rollback), ["undo@h0"]);
    world.assert_sound();
}
