//! Rescues and rollbacks: their order, and what they wait for.

use leasehand_model::{Phase, Run, RunId, RunState, Stage, StageState, WaitKind};
use leasehand_tests::sim::{Call, SECOND, World};

use crate::{
    cluster, failing_on, named, seconds, seen, stage, stage_states, staged, starts, with_env, without_last_word, work,
};

/// It switches each host, says what was there before, and checks the host. The check fails on the hosts in `bad`.
pub fn web(batch: &str, bad: &str, switch_seconds: u64) -> Stage {
    let switch = named("switch", with_env(work(switch_seconds), "OUTPUT_PREVIOUS", "old-{{ host.name }}"));
    let mut web = stage("web", "all", [switch, named("check", failing_on(bad))]);
    let mut undo = named("undo", with_env(work(1), "BACK_TO", "{{ steps.switch.outputs.previous }}"));
    undo.when = "steps.switch.changed".into();
    (web.batch, web.rollback) = (batch.into(), vec![undo]);
    web
}

/// How many hosts were rolled back, and which were not.
pub fn tally(run: &Run) -> (u32, Vec<&str>) {
    let rollback = run.rollback.as_ref().expect("a rollback has begun");
    assert!(!rollback.running);
    (rollback.rolled_back, rollback.not_rolled_back_hosts.iter().map(|host| host.as_str()).collect())
}

fn starts_of(world: &World, run: RunId, step: &str) -> String {
    let starts = starts(world, run);
    Vec::from_iter(starts.iter().filter_map(|start| start.strip_prefix(step)?.strip_prefix('@'))).join(" ")
}

#[test]
fn a_bad_batch_is_rescued_and_every_started_host_rolled_back_last_batch_first_wherever_the_leader_fails() {
    for fail_at in 1..=19 {
        let mut world = cluster(7, 1);
        let mut web = web("1,2", "h4", 1);
        web.rescue = vec![named("logs", work(1))];
        let mut workflow = staged([web]);
        workflow.on_failure = vec![named("alert", without_last_word(work(1)))];
        workflow.on_failure[0].hosts = "h6".into();
        let run = world.submit(workflow);
        world.pass(fail_at * SECOND * 6 / 10);
        world.fail_over();
        let ended = world.until_ended(run);
        assert_eq!((ended.state, tally(&ended)), (RunState::Failed, (5, vec![])));
        let mut after = starts(&world, run).split_off(10);
        // The hosts of one batch start in either order.
        after[1..3].sort();
        after[3..5].sort();
        assert_eq!(after, ["logs@h4", "undo@h3", "undo@h4", "undo@h1", "undo@h2", "undo@h0", "alert@h6"]);
        assert!(seen(&world, run, "BACK_TO").contains(&"h0=old-h0".to_owned()));
        world.assert_sound();
    }
}

#[test]
fn the_rollback_of_a_frozen_host_waits_for_its_step_and_reads_the_late_result() {
    let mut world = cluster(2, 2);
    let run = world.submit(staged([web("1", "", 100)]));
    world.until("the second host", |world| world.processes(run).len() == 3);
    world.freeze_agent(1, 70 * SECOND);
    world.pass(60 * SECOND);
    world.fail_over_without(1);
    // The host is back, and its step is still running.
    world.pass(20 * SECOND);
    assert_eq!(starts_of(&world, run, "undo"), "");
    assert!(world.why(run).iter().any(|why| why.chain[0].kind == WaitKind::LostAttempt), "{:#?}", world.why(run));
    assert_eq!(tally(&world.until_ended(run)), (2, vec![]));
    assert_eq!(seen(&world, run, "BACK_TO"), ["h1=old-h1", "h0=old-h0"]);
    world.assert_sound();
}

#[test]
fn a_host_that_stays_away_is_reported_as_not_rolled_back_and_the_others_still_are() {
    let mut world = cluster(2, 1);
    let mut workflow = staged([web("1", "", 10)]);
    workflow.wait_online = seconds(30);
    let run = world.submit(workflow);
    world.until("the second host", |world| world.processes(run).len() == 3);
    world.pause_host(1, 200 * SECOND);
    assert_eq!(tally(&world.until_ended(run)), (1, vec!["h1"]));
    let jobs = world.jobs(run);
    let missed = jobs.iter().find(|job| job.phase == Phase::Rollback && job.attempts.is_empty()).unwrap();
    assert!(missed.has_failed(), "{missed:?}");
    world.assert_sound();
}

#[test]
fn a_host_whose_result_a_reboot_has_lost_is_not_passed_over_as_unchanged() {
    let mut world = cluster(1, 1);
    let run = world.submit(staged([web("", "", 10)]));
    world.pass(SECOND);
    world.reboot(0, 5 * SECOND, true);
    assert_eq!(tally(&world.until_ended(run)), (0, vec!["h0"]));
    assert_eq!(starts(&world, run), ["switch@h0"]);
    world.assert_sound();
}

#[test]
fn a_rollback_that_reads_nothing_runs_once_a_reboot_has_ended_the_attempt() {
    let mut world = cluster(1, 1);
    let mut web = web("", "", 100);
    web.rollback = vec![named("undo", work(1))];
    let run = world.submit(staged([web]));
    world.pass(SECOND);
    world.reboot(0, 60 * SECOND, true);
    assert_eq!(tally(&world.until_ended(run)), (1, vec![]));
    world.assert_sound();
}

#[test]
fn a_stage_beside_the_one_that_fails_finishes_its_batch_and_is_rolled_back_too() {
    let mut world = cluster(4, 2);
    let mut workers = stage("workers", "h3", [work(7), failing_on("h3")]);
    workers.needs = Some(Vec::new());
    let run = world.submit(staged([web("1", "", 5), workers, stage("later", "h0", [work(1)])]));
    let ended = world.until_ended(run);
    assert_eq!(stage_states(&ended), [StageState::Cancelled, StageState::Failed, StageState::Skipped]);
    assert_eq!([starts_of(&world, run, "check"), starts_of(&world, run, "undo")], ["h0 h1", "h1 h0"]);
    assert_eq!(ended.state, RunState::Failed);
    world.assert_sound();
}

#[test]
fn a_cancel_rolls_back_and_a_second_one_ends_the_rollback() {
    let mut world = cluster(3, 1);
    let mut web = web("1", "", 5);
    web.rollback = vec![named("undo", work(10))];
    let run = world.submit(staged([web]));
    world.pass(14 * SECOND);
    world.call(Call::Cancel(run));
    world.until("the second rollback job", |world| starts_of(world, run, "undo") == "h2 h1");
    world.call(Call::Cancel(run));
    let ended = world.until_ended(run);
    assert_eq!((ended.state, tally(&ended)), (RunState::Cancelled, (1, vec!["h1", "h0"])));
    world.assert_sound();
}

#[test]
fn a_run_that_times_out_is_rolled_back_and_a_rollback_that_hangs_times_out_too() {
    for (undo_seconds, expected) in [(1, (1, vec![])), (500, (0, vec!["h0"]))] {
        let mut world = cluster(1, 1);
        let mut web = web("", "", 500);
        web.rollback = vec![work(undo_seconds)];
        let mut workflow = staged([web]);
        workflow.timeout = Some(seconds(10));
        let run = world.submit(workflow);
        assert_eq!(tally(&world.until_ended(run)), expected);
        world.assert_sound();
    }
}

#[test]
fn a_failed_rollback_step_with_its_own_hosts_is_reported() {
    let on_h1 = |mut step: leasehand_model::Step| {
        step.hosts = "h1".into();
        step
    };
    let cases = [("", "h1", (0, vec!["h1"])), ("", "", (1, vec![])), ("h0", "h1", (0, vec!["h0"]))];
    for (hosts, bad, expected) in cases {
        let mut world = cluster(2, 1);
        let step = if hosts.is_empty() { on_h1(failing_on("h1")) } else { failing_on("h0") };
        let mut only = stage("a", hosts, [step]);
        only.rollback = vec![on_h1(failing_on(bad)), on_h1(work(1))];
        only.rollback[0].continue_on_error = true;
        let run = world.submit(staged([only]));
        assert_eq!(tally(&world.until_ended(run)), expected);
        assert_eq!(world.prepare(run, leasehand_tests::sim::Sequel::Rollback).is_ok(), !bad.is_empty());
        world.assert_sound();
    }
}

#[test]
fn a_hosts_rollback_waits_for_a_lost_step_that_ran_elsewhere_for_its_whole_batch() {
    let mut world = cluster(2, 2);
    let (mut switch, mut undo) = (work(100), named("undo", work(1)));
    (switch.hosts, undo.delegate) = ("h1".into(), "h1".into());
    let mut only = stage("a", "h0", [work(1), switch]);
    only.rollback = vec![undo];
    let run = world.submit(staged([only]));
    world.pass(3 * SECOND);
    world.freeze_agent(1, 40 * SECOND);
    assert_eq!(tally(&world.until_ended(run)), (1, vec![]));
    let processes = world.processes(run);
    assert!(processes[1].ended.unwrap() <= processes[2].started);
    world.assert_sound();
}

#[test]
fn a_draining_host_does_not_hold_up_the_rollback_of_the_others_for_ever() {
    let mut world = cluster(2, 1);
    let mut workflow = staged([web("1", "h1", 1)]);
    workflow.wait_online = seconds(20);
    let run = world.submit(workflow);
    world.until("the second check", |world| world.processes(run).len() == 4);
    world.call(Call::ChangeHost("h1".parse().unwrap(), leasehand_model::HostChange::Drain));
    assert_eq!(tally(&world.until_ended(run)), (1, vec!["h1"]));
    world.assert_sound();
}

#[test]
fn a_dead_host_is_given_up_before_the_runs_time_out_would_end_the_rollback_of_the_others() {
    let mut world = cluster(3, 1);
    let mut workflow = staged([web("1", "", 3)]);
    workflow.timeout = Some(seconds(40));
    let run = world.submit(workflow);
    world.until("the third host", |world| world.processes(run).len() == 5);
    (1..3).for_each(|host| world.pause_host(host, 500 * SECOND));
    assert_eq!(tally(&world.until_ended(run)), (1, vec!["h2", "h1"]));
    world.assert_sound();
}
