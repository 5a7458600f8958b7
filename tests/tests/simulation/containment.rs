//! What one user's input, or a fault in the leader, does to everybody else.

use leasehand_model::leader::Culprit;
use leasehand_model::{Change, EventKind, JobState, Rule, RunState, Schedule, Step, WaitKind, Workflow};
use leasehand_tests::check::Guarantee;
use leasehand_tests::sim::poison::{OVERSIZED, PANICS, UNSETTLED};
use leasehand_tests::sim::{Answer, Call, Node, SECOND, World};

use crate::{cluster, locking, seconds, states, wait_of, work};

fn named(id: &str, mut step: Step) -> Step {
    step.id = id.into();
    step
}

fn submit_hostile(world: &mut World, workflow: Workflow) -> leasehand_model::RunId {
    let run = world.submit(workflow);
    let name = world.history().submissions.last().unwrap().workflow.name.clone();
    world.declare_hostile(&name);
    run
}

fn with_secret(world: &mut World, mut step: Step) -> Step {
    assert_eq!(world.call(Call::SetSecret("key".into(), Vec::new())), Answer::Done);
    step.secrets.insert("VALUE".into(), "key".into());
    step
}

/// A rule whose runs are named for their events, as the checkers expect.
fn rule(name: &str, tag: &str) -> Call {
    let mut rule = Rule::default();
    (rule.name, rule.tag) = (name.into(), tag.into());
    rule.workflow = Workflow::new("h0", Step::exec(["work", "10", "0", "0", "", "false"]));
    (rule.workflow.name, rule.workflow.templates) = ("{{ event.seq }}".into(), true);
    Call::PutRule(Box::new(rule))
}

fn emit(world: &mut World, tag: &str, serial: u32) {
    world.call(Call::Emit(tag.into(), format!(r#"{{"serial": {serial}, "text": ""}}"#), String::new()));
}

fn schedule(name: &str) -> Call {
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every) = (name.into(), Some(seconds(5)));
    schedule.workflow = Workflow::new("h0", work(1));
    Call::PutSchedule(Box::new(schedule))
}

#[test]
fn a_run_that_faults_the_leader_fails_alone_and_is_cleaned_up() {
    for poison in [PANICS, OVERSIZED] {
        let mut world = cluster(2, 2);
        let (term, bystander) = (world.term(), world.run("h1", locking(work(20), &["db"])));
        let mut workflow = Workflow::new("all", work(1));
        workflow.steps.extend([named(poison, work(1)), work(1)]);
        workflow.always.push(work(1));
        workflow.run_lock = "release".into();
        let poisoned = submit_hostile(&mut world, workflow);
        let mut next = Workflow::new("h0", work(1));
        next.run_lock = "release".into();
        let next = world.submit(next);

        let ended = world.until_ended(poisoned);
        assert!(ended.state == RunState::Failed && ended.reason.starts_with("quarantined"), "{ended:?}");
        let (done, skipped) = (JobState::Succeeded, JobState::Skipped);
        assert_eq!(states(&world, poisoned), [done, done, skipped, skipped, skipped, skipped, done, done]);
        assert_eq!([next, bystander].map(|run| world.until_ended(run).state), [RunState::Succeeded; 2]);
        assert_eq!(world.term(), term);
        world.assert_sound();
    }
}

#[test]
fn a_fault_in_the_clean_up_ends_that_too() {
    let mut world = cluster(1, 1);
    let mut workflow = Workflow::new("h0", work(1));
    workflow.always.push(named(PANICS, work(1)));
    let run = submit_hostile(&mut world, workflow);
    assert_eq!(world.until_ended(run).state, RunState::Failed);
    world.assert_sound();
}

#[test]
fn a_quarantine_does_not_put_off_the_loss_of_a_silent_hosts_job() {
    let mut world = cluster(2, 1);
    let mut step = work(500);
    step.lost_after = Some(seconds(20));
    let doomed = world.run("h1", step);
    world.freeze_agent(1, 60 * SECOND);
    for _ in 0..3 {
        world.pass(6 * SECOND);
        submit_hostile(&mut world, Workflow::new("h0", named(PANICS, work(1))));
    }
    world.pass(2_700);
    assert_eq!(states(&world, doomed), [JobState::Lost]);
    world.assert_sound();
}

#[test]
fn a_run_whose_results_fault_the_leader_is_written_off_and_its_lock_is_freed_safely() {
    let mut world = cluster(2, 2);
    let mut workflow = Workflow::new("all", named(UNSETTLED, locking(work(1), &["db"])));
    workflow.steps.push(work(1));
    let poisoned = submit_hostile(&mut world, workflow);
    let waiter = world.run("h1", locking(work(1), &["db"]));
    assert_eq!(world.until_ended(poisoned).state, RunState::Failed);
    assert_eq!(states(&world, poisoned), [JobState::Lost, JobState::Skipped, JobState::Skipped, JobState::Skipped]);
    assert_eq!(world.until_ended(waiter).state, RunState::Succeeded);

    // This is the one loss that no silence explains.
    let ending = world.finish();
    let violated = Guarantee::ALL.into_iter().filter(|guarantee| !ending.report.violations(*guarantee).is_empty());
    assert_eq!((Vec::from_iter(violated), ending.problems), (vec![Guarantee::NoFalseLoss], vec![]));
}

#[test]
fn a_backup_with_runs_that_fault_the_leader_can_be_restored() {
    let mut world = cluster(1, 1);
    let busy = world.run("h0", work(5));
    // They wait for the host's one slot, so the restore is the first to write a record of their jobs.
    let poisoned = [PANICS, OVERSIZED].map(|id| submit_hostile(&mut world, Workflow::new("h0", named(id, work(1)))));
    world.back_up_and_restore(SECOND);
    world.pass(20 * SECOND);
    for run in [busy, poisoned[0], poisoned[1]] {
        assert_eq!((world.until_ended(run).state, states(&world, run)), (RunState::Failed, vec![JobState::Lost]));
    }
    let next = world.run("h0", work(1));
    assert_eq!(world.until_ended(next).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_request_that_faults_the_leader_gets_an_error_and_nothing_else_changes() {
    let mut world = cluster(1, 1);
    let (term, running) = (world.term(), world.run("h0", work(5)));
    let mut workflow = Workflow::new("h0", work(1));
    workflow.name = PANICS.into();
    let answer = world.call(Call::Submit(Box::new(workflow), String::new()));
    assert!(matches!(&answer, Answer::Faulted(fault) if fault.culprit == Some(Culprit::Request)), "{answer:?}");
    assert_eq!((world.until_ended(running).state, world.term()), (RunState::Succeeded, term));
    world.assert_sound();
}

#[test]
fn a_rule_or_schedule_that_faults_the_leader_is_paused_and_stays_so_under_the_next() {
    let mut world = cluster(1, 4);
    for call in [rule(PANICS, "sim/a"), rule("sound", "sim/a"), schedule(PANICS)] {
        assert_eq!(world.call(call), Answer::Done);
    }
    (0..3).for_each(|serial| emit(&mut world, "sim/a", serial));
    world.pass(12 * SECOND);
    world.fail_over();
    world.pass(12 * SECOND);

    let leader = world.machine().unwrap();
    let (poisoned, sound) = (leader.rule(PANICS).unwrap(), leader.rule("sound").unwrap());
    assert_eq!((poisoned.paused, poisoned.failed, sound.paused, sound.started), (true, 1, false, 3));
    assert!(poisoned.last_error.starts_with("quarantined") && leader.schedule(PANICS).unwrap().paused);
    assert_eq!(world.events(EventKind::ScheduleSkipped).count(), 1);

    // The event that was at fault is passed over, and the rule meets the next.
    world.call(Call::ChangeRule(PANICS.into(), Change::Resume));
    world.pass(SECOND);
    let failed = Vec::from_iter(world.events(EventKind::RuleFailed).map(|event| &event.data));
    assert!(failed.len() == 2 && failed[0] != failed[1], "{failed:?}");
}

#[test]
fn the_largest_loop_item_runs_with_every_retry() {
    let mut world = cluster(1, 1);
    let item = format!("\"{}\"", "x".repeat(900_000));
    let mut step = leasehand_tests::sim::Program { failures: 2, ..Default::default() }.step();
    (step.items, step.retries) = (vec![item.clone()], 2);
    let run = world.run("h0", step);
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    assert!(world.jobs(run)[0].item == item);
    assert!(world.events(EventKind::JobFinished).all(|event| event.job.as_ref().unwrap().item == item));
    world.assert_sound();
}

#[test]
fn a_failover_kills_no_job_whose_order_could_not_be_made_again() {
    let mut world = cluster(3, 1);
    let step = with_secret(&mut world, work(30));
    let run = world.run("all", step);
    world.call(Call::RemoveSecret("key".into()));
    world.fail_over();
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn such_a_job_fails_with_the_reason_if_its_order_never_arrived() {
    let mut world = cluster(1, 1);
    let step = with_secret(&mut world, work(30));
    world.break_stream(Node::Host(0), true);
    let run = world.run("h0", step);
    world.call(Call::RemoveSecret("key".into()));
    world.until_ended(run);
    let job = world.jobs(run).remove(0);
    assert_eq!((job.state, job.attempts.len(), world.processes(run).len()), (JobState::Failed, 1, 0));
    assert!(job.reason.starts_with("there is no secret"), "{}", job.reason);
    world.assert_sound();
}

#[test]
fn safe_mode_keeps_leases_and_serves_cancels_and_removals_but_advances_nothing() {
    let mut world = cluster(3, 1);
    let mut two_steps = Workflow::new("h0", work(20));
    two_steps.steps.push(work(1));
    let (halfway, silent, cancelled) =
        (world.submit(two_steps), world.run("h1", work(500)), world.run("h2", work(500)));
    let queued = world.run("h2", work(1));
    for call in [rule("kept", "sim/a"), rule("removed", "sim/b"), schedule("ticking")] {
        world.call(call);
    }
    world.restart_controllers(true);
    world.pass(10 * SECOND);
    let starts = world.history().processes.len();

    emit(&mut world, "sim/a", 0);
    world.freeze_agent(1, 30 * SECOND);
    world.call(Call::Cancel(cancelled));
    assert_eq!(world.call(Call::ChangeRule("removed".into(), Change::Remove)), Answer::Done);
    let refused = world.call(Call::Submit(Box::new(Workflow::new("h0", work(1))), String::new()));
    assert!(matches!(&refused, Answer::Refused(why) if why.message.contains("safe mode")), "{refused:?}");
    assert_eq!(world.until_ended(cancelled).state, RunState::Cancelled);
    world.pass(30 * SECOND);
    assert_eq!(states(&world, halfway), [JobState::Succeeded, JobState::Pending]);
    assert_eq!((states(&world, silent), world.history().processes.len()), (vec![JobState::Lost], starts));
    let wait = wait_of(&world, queued);
    assert!(wait.kind == WaitKind::Dispatch && wait.text.contains("safe mode"), "{wait:?}");

    world.restart_controllers(false);
    assert_eq!([halfway, queued].map(|run| world.until_ended(run).state), [RunState::Succeeded; 2]);
    world.pass(5 * SECOND);
    assert_eq!(world.machine().unwrap().rule("kept").unwrap().started, 1);
}
