//! Stages: their order, their hosts, what they pass on, and the steps that wait.

use leasehand_model::JobState::{Skipped, Succeeded, TimedOut};
use leasehand_model::{Action, RunState, StageState, Step, WaitFor, WaitKind, Workflow};
use leasehand_tests::sim::{Answer, Call, Program, SECOND, World};

use crate::{cluster, failing_on, named, seconds, seen, stage, stage_states, staged, starts, states, with_env, work};

pub fn wait(count: u64) -> Step {
    let (mut wait, mut step) = (WaitFor::default(), Step::default());
    wait.duration = seconds(count);
    step.action = Action::Wait(wait);
    step
}

pub fn wait_for_event(tags: &str, when: &str, timeout: u64) -> Step {
    let mut step = wait(timeout);
    if let Action::Wait(wait) = &mut step.action {
        (wait.event, wait.when) = (tags.into(), when.into());
    }
    step
}

fn emit(world: &mut World, tag: &str, data: &str) {
    assert!(matches!(world.call(Call::Emit(tag.into(), data.into(), String::new())), Answer::Emitted(_)));
}

#[test]
fn a_stage_runs_once_however_many_batches_the_next_has_and_however_often_the_leader_changes() {
    let mut world = cluster(4, 1);
    let mut build = stage("build", "all", [named("make", work(3)), named("pack", work(3))]);
    let mut web = stage("web", "all", [named("switch", work(3))]);
    (build.any, web.batch) = (true, "1".into());
    let run = world.submit(staged([build, web]));
    for count in 1..=4 {
        world.until("a start", |world| world.processes(run).len() >= count);
        world.fail_over();
    }
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    assert_eq!(starts(&world, run), ["make@h0", "pack@h0", "switch@h0", "switch@h1", "switch@h2", "switch@h3"]);
    world.assert_sound();
}

#[test]
fn stages_run_side_by_side_where_their_needs_allow() {
    let mut world = cluster(3, 1);
    let mut stages = [("a", "h0", 2), ("b", "h1", 20), ("c", "h2", 5), ("d", "h0", 1)]
        .map(|(id, host, time)| stage(id, host, [named(id, work(time))]));
    (stages[2].needs, stages[3].needs) = (Some(vec!["a".into()]), Some(vec!["b".into(), "c".into()]));
    let run = world.submit(staged(stages));
    world.pass(4 * SECOND);
    assert_eq!(starts(&world, run), ["a@h0", "b@h1", "c@h2"]);
    world.pass(10 * SECOND);
    let last = world.jobs(run).pop().unwrap().waiting_for.unwrap();
    assert_eq!((last.kind, last.name.as_str()), (WaitKind::Stage, "b"));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_stage_that_its_condition_skips_satisfies_those_that_need_it() {
    let mut world = cluster(1, 1);
    let mut stages = ["a", "b", "c"].map(|id| stage(id, "h0", [named(id, work(1))]));
    stages[1].when = "not steps.a.changed".into();
    let run = world.submit(staged(stages));
    let ended = world.until_ended(run);
    assert_eq!(ended.state, RunState::Succeeded);
    assert_eq!(stage_states(&ended), [StageState::Succeeded, StageState::Skipped, StageState::Succeeded]);
    assert_eq!(starts(&world, run), ["a@h0", "c@h0"]);
    world.assert_sound();
}

#[test]
fn a_stage_takes_its_hosts_from_an_output_but_only_plain_names_within_its_bounds() {
    let cases = [
        ("h1", Ok("migrate@h1")),
        ("h2, h1", Ok("migrate@h1 migrate@h2")),
        ("h3", Err("h3 is not within")),
        ("nobody", Err("nobody is not within")),
        ("h*", Err("hosts: ")),
        ("all", Err("hosts: ")),
        ("", Err("hosts: ")),
    ];
    for (said, expected) in cases {
        let mut world = cluster(4, 1);
        let find = stage("find", "h0", [named("ask", with_env(work(1), "OUTPUT_PRIMARY", said))]);
        let mut migrate = stage("migrate", "{{ steps.ask.outputs.primary }}", [named("migrate", work(9))]);
        migrate.within = "h1,h2".into();
        let run = world.submit(staged([find, migrate]));
        world.pass(2 * SECOND);
        world.fail_over();
        let (ended, started) = (world.until_ended(run), starts(&world, run)[1..].join(" "));
        match expected {
            Ok(hosts) => assert_eq!((ended.state, started.as_str()), (RunState::Succeeded, hosts)),
            Err(cause) => {
                assert_eq!((ended.state, started.as_str()), (RunState::Failed, ""), "{said}");
                assert!(ended.stages[1].reason.contains(cause), "{said}: {}", ended.stages[1].reason);
            }
        }
        world.assert_sound();
    }
}

#[test]
fn a_later_stage_sees_its_own_hosts_result_and_that_of_every_other() {
    let mut world = cluster(2, 1);
    let mut ask = stage("ask", "all", [named("ask", with_env(work(1), "OUTPUT_NAME", "I am {{ host.name }}"))]);
    ask.batch = "1".into();
    let text =
        "{{ steps.ask.outputs.name }}, {{ steps.ask.hosts.h1.outputs.name }}, {{ batch.number }}/{{ batch.count }}";
    let mut tell = stage("tell", "all", [with_env(work(1), "SAW", text)]);
    tell.batch = "1".into();
    let run = world.submit(staged([ask, tell]));
    world.until_ended(run);
    assert_eq!(seen(&world, run, "SAW"), ["h0=I am h0, I am h1, 1/2", "h1=I am h1, I am h1, 2/2"]);
    world.assert_sound();
}

#[test]
fn a_host_that_drops_out_is_left_out_of_later_stages() {
    let mut world = cluster(3, 1);
    let mut stages = [stage("a", "all", [named("a", failing_on("h1"))]), stage("b", "all", [named("b", work(1))])];
    stages[0].max_failures = "1".into();
    let run = world.submit(staged(stages));
    let ended = world.until_ended(run);
    assert_eq!((ended.state, stage_states(&ended)), (RunState::Failed, vec![StageState::Succeeded; 2]));
    assert_eq!(starts(&world, run)[3..], ["b@h0", "b@h2"]);
    world.assert_sound();
}

#[test]
fn a_pause_holds_the_next_batch_and_stage_even_across_a_failover() {
    let mut world = cluster(2, 1);
    let mut stages = [stage("a", "all", [named("one", work(2)), named("two", work(2))]), stage("b", "h0", [work(1)])];
    stages[0].batch = "1".into();
    let run = world.submit(staged(stages));
    for started in [2, 4] {
        world.call(Call::Pause(run, true));
        world.fail_over();
        world.pass(20 * SECOND);
        assert_eq!(starts(&world, run).len(), started);
        assert_eq!(world.jobs(run)[started].waiting_for.as_ref().unwrap().kind, WaitKind::Pause);
        world.call(Call::Pause(run, false));
        world.pass(SECOND / 10);
    }
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_wait_takes_no_slot_and_is_not_begun_again_by_a_new_leader() {
    let mut world = cluster(2, 1);
    let mut soak = wait(60);
    soak.when = "batch.number == 1".into();
    let mut web = stage("web", "all", [work(1), soak]);
    web.batch = "1".into();
    let run = world.submit(staged([web]));
    world.pass(30 * SECOND);
    let other = world.run("h0", work(1));
    assert_eq!(world.until_ended(other).state, RunState::Succeeded);
    world.fail_over();
    world.until_ended(run);
    assert_eq!(states(&world, run), [Succeeded, Succeeded, Succeeded, Skipped]);
    let processes = world.processes(run);
    let gap = processes[1].started - processes[0].ended.unwrap();
    assert!((seconds(59)..seconds(75)).contains(&gap), "{gap:?}");
    world.assert_sound();
}

#[test]
fn a_wait_sees_the_events_since_its_stage_began_and_no_others() {
    for (delay, ending) in [(1, TimedOut), (8, Succeeded), (40, Succeeded)] {
        let mut world = cluster(1, 1);
        let awaited = wait_for_event("ci/*", "event.data.green", 60);
        let run = world.submit(staged([stage("a", "h0", [work(5)]), stage("b", "h0", [work(20), awaited])]));
        world.pass(delay * SECOND);
        // None of these ends the wait, nor fails it.
        for (tag, data) in [("ci/build", r#"{"green": false}"#), ("ci/build", "{}"), ("other", r#"{"green": 1}"#)] {
            emit(&mut world, tag, data);
        }
        emit(&mut world, "ci/build", r#"{"green": true}"#);
        world.fail_over();
        world.until_ended(run);
        assert_eq!(states(&world, run), [Succeeded, Succeeded, ending], "after {delay} s");
        world.assert_sound();
    }
}

#[test]
fn until_repeats_a_job_and_gives_up_with_its_last_failure() {
    for (failures, ending) in [(3, RunState::Succeeded), (1_000, RunState::Failed)] {
        let mut world = cluster(1, 1);
        let mut step = Program { failures, ..Program::lasting(100) }.step();
        step.until = Some(seconds(30));
        let (began, run) = (world.now(), world.run("h0", step));
        world.pass(2 * SECOND);
        world.fail_over();
        assert_eq!(world.until_ended(run).state, ending);
        assert!(world.processes(run).len() >= 4);
        assert!(world.now() - began < 45 * SECOND);
        world.assert_sound();
    }
}

#[test]
fn a_probe_may_fail_without_failing_the_run() {
    let mut world = cluster(2, 1);
    let (mut probe, mut mend) = (named("probe", failing_on("h1")), named("mend", work(1)));
    (probe.ignore_errors, mend.when) = (true, "steps.probe.exit_code != 0".into());
    let run = world.submit(staged([stage("a", "all", [probe, mend])]));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    assert_eq!(starts(&world, run), ["probe@h0", "probe@h1", "mend@h1"]);
    world.assert_sound();
}

#[test]
fn offline_hosts_are_left_out_on_request() {
    let mut world = cluster(3, 1);
    world.kill_agent(1, 300 * SECOND);
    world.pass(60 * SECOND);
    let mut workflow = Workflow::new("all", named("a", work(1)));
    workflow.skip_offline = true;
    let run = world.submit(workflow);
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    assert_eq!(starts(&world, run), ["a@h0", "a@h2"]);
    world.assert_sound();
}

#[test]
fn a_cancel_takes_only_the_children_that_are_bound_to_the_run() {
    let mut world = cluster(1, 4);
    let mut runs = vec![world.run("h0", work(100))];
    for (parent, is_bound) in [(0, true), (1, true), (0, false)] {
        let mut workflow = Workflow::new("h0", work(100));
        workflow.name = format!("request-child-{}", runs.len());
        let Call::SubmitPrepared(mut submission) = Call::child_of(runs[parent], workflow) else { unreachable!() };
        submission.with_parent = is_bound;
        let Answer::Submitted(child) = world.call(Call::SubmitPrepared(submission)) else { panic!("it was refused") };
        runs.push(child);
    }
    world.fail_over();
    world.call(Call::Cancel(runs[0]));
    let endings = Vec::from_iter(runs.iter().map(|run| world.until_ended(*run).state));
    assert_eq!(endings, [RunState::Cancelled, RunState::Cancelled, RunState::Cancelled, RunState::Succeeded]);
    world.assert_sound();
}
