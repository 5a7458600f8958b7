//! Retries, their backoff, and jobs that put themselves back in the queue.

use leasehand_model::{JobState, RunState, Step};
use leasehand_tests::sim::{Node, Program, SECOND};

use crate::{cluster, seconds, work};

#[test]
fn backoff_doubles_up_to_its_cap() {
    let mut world = cluster(1, 1);
    let mut step = flaky(0, 99, 7);
    (step.retry_delay, step.retry_max_delay) = (Some(seconds(1)), Some(seconds(8)));
    let run = world.run("h0", step);
    assert_eq!(world.until_ended(run).state, RunState::Failed);

    let processes = world.processes(run);
    let pauses = Vec::from_iter(processes.windows(2).map(|pair| (pair[1].started - pair[0].started).as_millis()));
    let ranges = [1_000..1_350, 2_000..2_600, 4_000..5_100, 6_000..8_100, 6_000..8_100, 6_000..8_100, 6_000..8_100];
    assert_eq!(pauses.len(), ranges.len());
    assert!(ranges.iter().zip(&pauses).all(|(range, pause)| range.contains(pause)), "{pauses:?}");
    assert!(pauses[3..].iter().max().unwrap() - pauses[3..].iter().min().unwrap() > 100, "no jitter in {pauses:?}");
    world.assert_sound();
}

#[test]
fn retry_after_uses_up_no_retries_even_across_a_failover() {
    let mut world = cluster(1, 2);
    let [enough, too_few] = [2, 1].map(|retries| world.run("h0", flaky(20, 2, retries)));
    world.pass(2 * SECOND);
    world.fail_over();
    assert_eq!([enough, too_few].map(|run| world.until_ended(run).state), [RunState::Succeeded, RunState::Failed]);
    assert_eq!([enough, too_few].map(|run| world.processes(run).len()), [23, 22]);
    world.assert_sound();
}

#[test]
fn retry_after_stops_at_a_hundred() {
    let mut world = cluster(1, 1);
    let run = world.run("h0", flaky(500, 0, 0));
    assert_eq!(world.until_ended(run).state, RunState::Failed);
    assert_eq!(world.processes(run).len(), 101);
    assert_eq!(world.jobs(run)[0].reason, "it asked to be retried more than 100 times");
    world.assert_sound();
}

#[test]
fn a_lost_job_is_retried_only_on_request_and_lost_after_outlasts_a_silence() {
    let mut world = cluster(1, 3);
    let [mut plain, mut retried, mut patient] = [(); 3].map(|()| work(30));
    (plain.retries, retried.retry_lost, patient.lost_after) = (3, true, Some(seconds(40)));
    retried.retry_delay = Some(seconds(20));
    let runs = [plain, retried, patient].map(|step| world.run("h0", step));
    world.cut(Node::Host(0), None, 20 * SECOND);
    runs.iter().for_each(|run| _ = world.until_ended(*run));

    let attempts = runs.map(|run| Vec::from_iter(world.jobs(run)[0].attempts.iter().map(|attempt| attempt.state)));
    assert_eq!(attempts, [vec![JobState::Lost], vec![JobState::Lost, JobState::Succeeded], vec![JobState::Succeeded]]);
    world.assert_sound();
}

fn flaky(requeues: u32, failures: u32, retries: u32) -> Step {
    let mut step = Program { requeues, failures, ..Program::lasting(10) }.step();
    step.retries = retries;
    step
}
