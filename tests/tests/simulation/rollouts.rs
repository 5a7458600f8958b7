//! Workflows: batches, canaries, failures and clean-up.

use leasehand_model::JobState::{Cancelled, Failed, Skipped, Succeeded, TimedOut};
use leasehand_model::{RunId, RunState, Step, Workflow};
use leasehand_tests::sim::{Call, Program, SECOND, World};

use crate::{cluster, failing_on, seconds, states, work};

#[test]
fn each_batch_passes_through_every_step_before_the_next_begins_even_across_a_failover() {
    let mut world = cluster(5, 2);
    let mut workflow = rolling("1,40%", "", work(2));
    workflow.steps.push(work(1));
    workflow.steps[1].delegate = "h4".into();
    let run = world.submit(workflow);
    world.pass(3 * SECOND);
    world.fail_over();
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    assert_eq!(waves(&world, run), ["h0", "h4", "h1 h2", "h4 h4", "h3 h4", "h4 h4"]);
    world.assert_sound();
}

#[test]
fn a_failed_canary_stops_the_rollout() {
    let mut world = cluster(4, 1);
    let run = world.submit(rolling("1,100%", "", failing_on("h0")));
    assert_eq!(world.until_ended(run).state, RunState::Failed);
    assert_eq!(states(&world, run), [Failed, Skipped, Skipped, Skipped]);
    world.assert_sound();
}

#[test]
fn max_failures_counts_over_the_whole_run() {
    let mut world = cluster(5, 1);
    let run = world.submit(rolling("1", "1", failing_on("h0 h2")));
    assert_eq!(world.until_ended(run).reason, "stopped: 2 of the hosts failed, and max_failures is 1");
    assert_eq!(states(&world, run), [Failed, Succeeded, Failed, Skipped, Skipped]);
    world.assert_sound();
}

#[test]
fn a_cancel_after_the_batch_lets_it_finish_every_step() {
    let mut world = cluster(4, 1);
    let mut workflow = rolling("2", "", work(2));
    workflow.steps.push(work(2));
    let run = world.submit(workflow);
    world.call(Call::CancelAfterBatch(run));
    assert_eq!(world.until_ended(run).state, RunState::Cancelled);
    assert_eq!(states(&world, run), [[Succeeded; 4], [Skipped; 4]].concat());
    world.assert_sound();
}

#[test]
fn clean_up_runs_after_a_cancel_on_the_hosts_that_were_touched() {
    let mut world = cluster(3, 1);
    let mut workflow = rolling("1", "", work(5));
    (workflow.on_failure, workflow.always) = (vec![work(1)], vec![work(1)]);
    let run = world.submit(workflow);
    world.pass(7 * SECOND);
    world.call(Call::Cancel(run));
    world.fail_over();
    assert_eq!(world.until_ended(run).state, RunState::Cancelled);
    assert_eq!(states(&world, run), [Succeeded, Cancelled, Skipped, Succeeded, Succeeded, Succeeded]);
    assert_eq!(waves(&world, run), ["h0", "h1", "h1", "h0 h1"]);
    world.assert_sound();
}

#[test]
fn clean_up_reaches_every_host_that_a_job_was_tried_on_even_across_a_failover() {
    let mut world = cluster(3, 1);
    let mut step = Program { failures: 2, ..Program::lasting(SECOND) }.step();
    (step.any, step.retries) = (true, 2);
    let mut workflow = Workflow::new("all", step);
    workflow.always = vec![work(20)];
    let run = world.submit(workflow);
    world.until("the clean-up", |world| world.processes(run).len() == 6);
    world.fail_over();
    // The host of the first attempt reports last.
    let processes = world.processes(run);
    world.pass(processes[3].started.as_millis() as u64 + 19 * SECOND - world.now());
    world.freeze_agent(processes[0].host.as_str()[1..].parse().unwrap(), 3 * SECOND);
    assert_eq!(world.until_ended(run).counts.get(Succeeded), 4);
    world.assert_sound();
}

#[test]
fn a_run_that_is_stopped_before_it_begins_cleans_nothing_up() {
    for cancel in [Call::Cancel, Call::CancelAfterBatch] {
        let mut world = cluster(1, 2);
        let mut workflow = Workflow::new("h0", work(10));
        (workflow.run_lock, workflow.always) = ("release".into(), vec![work(1)]);
        workflow.always[0].hosts = "h0".into();
        let [_, second] = [(); 2].map(|()| world.submit(workflow.clone()));
        world.call(cancel(second));
        assert_eq!(world.until_ended(second).state, RunState::Cancelled);
        assert!(world.processes(second).is_empty());
        world.assert_sound();
    }
}

#[test]
fn a_second_cancel_ends_a_clean_up_that_hangs() {
    let mut world = cluster(1, 1);
    let mut workflow = Workflow::new("h0", work(500));
    workflow.always = vec![work(500), work(500)];
    let run = world.submit(workflow);
    for _ in 0..2 {
        world.call(Call::Cancel(run));
        world.pass(SECOND);
    }
    assert_eq!(states(&world, run), [Cancelled, Cancelled]);
    world.assert_sound();
}

#[test]
fn always_has_its_turn_after_on_failure_is_cancelled_or_times_out_even_across_a_failover() {
    for (timeout, ending) in [(None, Cancelled), (Some(seconds(10)), TimedOut)] {
        let mut world = cluster(1, 1);
        let mut workflow = Workflow::new("h0", failing_on("h0"));
        (workflow.on_failure, workflow.always) = (vec![work(500), work(500)], vec![work(1)]);
        workflow.timeout = timeout;
        let run = world.submit(workflow);
        world.pass(5 * SECOND);
        if timeout.is_none() {
            world.call(Call::Cancel(run));
        }
        world.fail_over();
        assert!(world.until_ended(run).reason.contains("during `on_failure`"));
        assert_eq!(states(&world, run), [Failed, ending, Succeeded]);
        world.assert_sound();
    }
}

#[test]
fn a_failed_step_with_its_own_hosts_rolls_back_the_hosts_that_it_left_half_done() {
    let mut world = cluster(4, 1);
    let mut workflow = rolling("2", "", work(1));
    workflow.steps.push(failing_on("h3"));
    (workflow.steps[1].hosts, workflow.on_failure) = ("h3".into(), vec![work(1)]);
    let run = world.submit(workflow);
    assert_eq!(world.until_ended(run).state, RunState::Failed);
    assert_eq!(waves(&world, run), ["h0 h1", "h3", "h0 h1"]);
    world.assert_sound();
}

#[test]
fn a_host_takes_loop_items_in_turn_and_drops_out_at_its_first_failure() {
    let mut world = cluster(2, 3);
    let mut step = failing_on("h1");
    step.items = vec!["1".into(), "2".into(), "3".into()];
    let run = world.run("all", step);
    world.until_ended(run);
    assert_eq!(states(&world, run), [Succeeded, Succeeded, Succeeded, Failed, Skipped, Skipped]);
    assert_eq!(waves(&world, run), ["h0 h1", "h0", "h0"]);
    world.assert_sound();
}

fn rolling(batch: &str, max_failures: &str, step: Step) -> Workflow {
    let mut workflow = Workflow::new("all", step);
    (workflow.batch, workflow.max_failures) = (batch.into(), max_failures.into());
    workflow
}

/// The hosts of each group of the run's processes that were alive together.
fn waves(world: &World, run: RunId) -> Vec<String> {
    let processes = world.processes(run);
    let waves = processes.chunk_by(|one, next| Some(next.started) < one.ended).map(|wave| {
        let mut hosts = Vec::from_iter(wave.iter().map(|process| process.host.as_str()));
        hosts.sort();
        hosts.join(" ")
    });
    waves.collect()
}
