//! The real state machines in a simulated world: random histories, broken lease rules, and scripted stories.

mod admission;
mod containment;
mod lease_rules;
mod queue;
mod retries;
mod revocation;
mod rollouts;
mod seeds;
mod stories;
mod timetable;
mod versions;

use std::time::Duration;

use leasehand_model::{JobState, RunId, Step, Wait};
use leasehand_tests::sim::{Ms, Program, SECOND, Setup, World};

/// A calm cluster of three controllers.
fn cluster(hosts: usize, slots: u32) -> World {
    World::new(Setup { hosts, slots, ..Setup::default() })
}

/// A step that succeeds after so many seconds.
fn work(seconds: Ms) -> Step {
    Program::lasting(seconds * SECOND).step()
}

fn locking(mut step: Step, locks: &[&str]) -> Step {
    step.locks = locks.iter().map(|lock| lock.parse().unwrap()).collect();
    step
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn states(world: &World, run: RunId) -> Vec<JobState> {
    world.jobs(run).iter().map(|job| job.state).collect()
}

/// What a run's first job waits for.
#[track_caller]
fn wait_of(world: &World, run: RunId) -> Wait {
    world.jobs(run).remove(0).waiting_for.expect("the job waits")
}
