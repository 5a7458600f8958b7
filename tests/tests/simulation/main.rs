//! The real state machines in a simulated world: random histories, broken lease rules, and scripted stories.

mod admission;
mod approvals;
mod budgets;
mod containment;
mod lease_rules;
mod logins;
mod notifiers;
mod queue;
mod retries;
mod revocation;
mod rollbacks;
mod rollouts;
mod runbooks;
mod seeds;
mod sequels;
mod stages;
mod stories;
mod team;
mod timetable;
mod versions;

use std::time::Duration;

use leasehand_model::{JobState, RunId, Stage, StageState, Step, Wait, Workflow};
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

/// A step of a second that fails on the hosts that are named.
fn failing_on(hosts: &str) -> Step {
    Program { fails_on: hosts.into(), ..Program::lasting(SECOND) }.step()
}

fn named(id: &str, mut step: Step) -> Step {
    step.id = id.into();
    step
}

fn with_env(mut step: Step, name: &str, value: &str) -> Step {
    step.env.insert(name.into(), value.into());
    step
}

fn stage(id: &str, hosts: &str, steps: impl Into<Vec<Step>>) -> Stage {
    let mut stage = Stage::default();
    (stage.id, stage.hosts, stage.steps) = (id.into(), hosts.into(), steps.into());
    stage
}

/// A program's last word would be a template in a workflow that has them.
fn without_last_word(mut step: Step) -> Step {
    if let leasehand_model::Action::Exec(words) = &mut step.action {
        words.pop();
    }
    step
}

/// A workflow with templates.
fn staged(stages: impl Into<Vec<Stage>>) -> Workflow {
    let mut workflow = Workflow::default();
    (workflow.stages, workflow.templates) = (stages.into(), true);
    workflow.all_steps_mut().for_each(|step| *step = without_last_word(step.clone()));
    workflow
}

fn stage_states(run: &leasehand_model::Run) -> Vec<StageState> {
    run.stages.iter().map(|stage| stage.state).collect()
}

/// Each start of a run's jobs, as `STEP@HOST`, in order.
fn starts(world: &World, run: RunId) -> Vec<String> {
    let jobs = world.events(leasehand_model::EventKind::JobStarted).filter_map(|event| event.job.as_ref());
    jobs.filter(|job| job.run == run).map(|job| format!("{}@{}", job.step, job.attempts[0].host)).collect()
}

/// What each process of a run that had the variable saw in it, as `HOST=VALUE`, in order.
fn seen(world: &World, run: RunId, name: &str) -> Vec<String> {
    world
        .processes(run)
        .iter()
        .filter_map(|process| Some(format!("{}={}", process.host, process.env.get(name)?)))
        .collect()
}
