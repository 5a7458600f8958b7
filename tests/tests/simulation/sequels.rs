//! Runs that retry, resume or roll back a finished one.

use leasehand_model::{RunState, StageState, Step};
use leasehand_tests::sim::{Answer, Call, Program, SECOND, Sequel, World};

use crate::rollbacks::{tally, web};
use crate::stages::wait_for_event;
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

#[test]
fn a_wait_that_a_failure_cut_short_is_not_taken_for_done() {
    for sequel in [Sequel::Retry, Sequel::Resume] {
        let mut world = cluster(1, 1);
        let gate = stage("gate", "", [wait_for_event("change/approved", "", 300)]);
        let (mut prepare, mut deploy) = (stage("prepare", "h0", [slow("prepare")]), stage("deploy", "h0", [work(1)]));
        (prepare.needs, deploy.needs) = (Some(Vec::new()), Some(vec!["gate".into(), "prepare".into()]));
        let first = world.submit(staged([gate, prepare, deploy]));
        world.kill_supervisor(0);
        let ended = world.until_ended(first);
        assert_eq!(stage_states(&ended), [StageState::Cancelled, StageState::Failed, StageState::Skipped]);
        let second = world.follow_up(first, sequel);
        assert_eq!(world.until_ended(second).state, RunState::Failed);
        assert_eq!(starts(&world, second), ["prepare@h0"]);
        world.assert_sound();
    }
}

#[test]
fn a_retry_warns_of_each_step_and_stage_that_it_might_skip() {
    let mut world = cluster(1, 1);
    let changed = |id| {
        let mut step = named(id, work(1));
        step.when = "steps.conf.changed".into();
        step
    };
    let conf = stage("conf", "h0", [named("conf", work(1)), changed("done"), failing_on("h0"), changed("reload")]);
    let mut restart = stage("restart", "h0", [changed("later")]);
    restart.when = "steps.conf.changed".into();
    let run = world.submit(staged([conf, restart]));
    world.until_ended(run);
    let warnings = world.execution(run).retry(false, &Default::default()).unwrap().warnings;
    let named = Vec::from_iter(warnings.iter().filter_map(|text| text.split(" has not").next()));
    assert_eq!(named, ["step `reload`", "stage `restart`", "step `later`"]);
}

#[test]
fn a_run_that_has_been_resumed_is_not_rolled_back_from_under_the_later_one_nor_built_on_after_its_rollback() {
    let mut world = cluster(1, 1);
    let mut migrate = stage("migrate", "h0", [work(1)]);
    migrate.rollback = vec![work(1)];
    let first = world.submit(staged([migrate, stage("deploy", "h0", [failing_on("h0")])]));
    world.until_ended(first);
    let second = world.follow_up(first, Sequel::Resume);
    let is_refused = |world: &World, sequel| {
        world.prepare(first, sequel).is_err_and(|refusal| refusal.message.contains(&second.to_string()))
    };
    assert!(is_refused(&world, Sequel::Rollback) && is_refused(&world, Sequel::Resume));
    world.until_ended(second);
    assert!(is_refused(&world, Sequel::Rollback) && is_refused(&world, Sequel::Resume));
    let rollback = world.follow_up(second, Sequel::Rollback);
    world.until_ended(rollback);
    assert!(is_refused(&world, Sequel::Rollback) && is_refused(&world, Sequel::Resume));
    world.assert_sound();
}

#[test]
fn a_resumed_run_starts_nothing_beside_a_lost_attempt_of_the_first() {
    let mut world = cluster(1, 2);
    let mut workflow = staged([web("", "h0", 200)]);
    workflow.wait_online = crate::seconds(10);
    let first = world.submit(workflow);
    world.freeze_agent(0, 60 * SECOND);
    world.until_ended(first);
    world.pass(60 * SECOND);
    let second = world.follow_up(first, Sequel::Resume);
    assert_eq!(world.until_ended(second).state, RunState::Failed);
    assert!(world.processes(second).is_empty());
    world.until("the step's end", |world| world.processes(first)[0].ended.is_some());
    let third = world.follow_up(second, Sequel::Resume);
    world.until_ended(third);
    assert_eq!(starts(&world, third), ["switch@h0", "check@h0", "undo@h0"]);
    world.assert_sound();
}

#[test]
fn the_rollback_of_a_host_that_started_over_sees_what_its_first_try_found() {
    for processes in [1, 3] {
        let mut world = cluster(2, 1);
        let mut web = web("1", "h1", 1);
        web.steps.insert(0, slow("fetch"));
        web.steps[1].env.insert("OUTPUT_PREVIOUS".into(), "{{ batch.number }}".into());
        web.max_failures = "1".into();
        let first = world.submit(staged([web]));
        world.until_ended(first);
        // The retry is stopped before its own switch, or after.
        let second = world.follow_up(first, Sequel::Retry);
        world.until("a step", |world| world.processes(second).len() == processes);
        world.call(Call::Cancel(second));
        assert_eq!(tally(&world.until_ended(second)), (1, vec!["h0"]));
        assert_eq!(seen(&world, second, "BACK_TO"), ["h1=2"]);
        let rollback = world.follow_up(second, Sequel::Rollback);
        world.until_ended(rollback);
        assert_eq!(seen(&world, rollback, "BACK_TO"), ["h0=1"]);
        world.assert_sound();
    }
}

#[test]
fn of_two_rollbacks_that_were_worked_out_at_once_only_one_is_accepted() {
    let mut world = cluster(1, 2);
    let run = world.submit(staged([web("", "", 1)]));
    world.until_ended(run);
    let [one, other] = [(); 2].map(|()| world.prepare(run, Sequel::Rollback).unwrap());
    assert!(matches!(world.call(one), Answer::Submitted(_)));
    assert!(matches!(world.call(other), Answer::Refused(refusal) if refusal.message.contains("already")));
}

#[test]
fn a_stages_rollback_still_reads_the_results_of_one_that_was_rolled_back_before_it() {
    for own_hosts in ["", "h0"] {
        let mut world = cluster(2, 1);
        let mut db = stage("db", "h0", [named("up", with_env(work(1), "OUTPUT_FROM", "7"))]);
        let mut web = stage("web", "h1", [work(1)]);
        (db.steps[0].hosts, db.rollback) = (own_hosts.into(), vec![work(1)]);
        db.rollback[0].hosts = own_hosts.into();
        web.rollback = vec![with_env(work(1), "BACK_TO", "{{ steps.up.outputs.from }}")];
        let run = world.submit(staged([db, web]));
        world.until_ended(run);
        let only_db = world.follow_up(run, Sequel::RollbackOf("db"));
        assert_eq!(world.until_ended(only_db).state, RunState::Succeeded);
        let rest = world.follow_up(run, Sequel::Rollback);
        world.until_ended(rest);
        assert_eq!((world.processes(rest).len(), seen(&world, rest, "BACK_TO")), (1, vec!["h1=7".to_owned()]));
        world.assert_sound();
    }
}

#[test]
fn each_step_of_a_later_rollback_has_the_runs_time_out() {
    let mut world = cluster(2, 1);
    let mut web = web("1", "", 1);
    web.rollback = vec![work(15), work(15), work(500)];
    let mut workflow = staged([web]);
    workflow.timeout = Some(crate::seconds(20));
    let run = world.submit(workflow);
    world.until_ended(run);
    let rollback = world.follow_up(run, Sequel::Rollback);
    assert_eq!(tally(&world.until_ended(rollback)), (0, vec!["h1", "h0"]));
    let exits = Vec::from_iter(world.processes(rollback).iter().map(|process| process.exit_code));
    assert_eq!(exits, [Some(0), Some(0), None]);
    world.assert_sound();
}

#[test]
fn an_artifact_is_kept_only_if_its_step_does_not_run_again() {
    for (sequel, count) in [(Sequel::Resume, 1), (Sequel::Retry, 0)] {
        let mut world = cluster(1, 1);
        let (mut save, mut saved) = (slow("save"), leasehand_model::Save::default());
        (saved.name, saved.src) = ("app".into(), "dist".into());
        Program::as_save(&mut save, saved);
        let mut workflow = leasehand_model::Workflow::default();
        workflow.stages = vec![stage("build", "h0", [save, failing_on("h0")])];
        let first = world.submit(workflow);
        world.until_ended(first);
        let second = world.follow_up(first, sequel);
        assert_eq!(world.execution(second).artifacts().count(), count);
    }
}
