//! Approvals as steps and as policies, across leaders.

use leasehand_model::{Action, ApprovalState, Budget, JobState, RunId, RunState, Step, WaitKind, Workflow};
use leasehand_tests::sim::{Call, SECOND, Sequel, World};

use crate::team::{by_sre, done, label, policy, refused, runbook, start, submitted, team};
use crate::{failing_on, named, seconds, stage, staged, starts, wait_of, work};

/// `h0` is under the policy.
fn guarded(hosts: usize) -> World {
    let mut world = team(hosts);
    label(&mut world, "h0", "prod");
    done(&mut world, "admin", policy(by_sre(), &[]));
    world
}

fn gate() -> Step {
    let mut step = named("gate", Step::default());
    step.action = Action::Approve(by_sre());
    step
}

fn requests(world: &World, run: RunId) -> Vec<(ApprovalState, u32)> {
    world.execution(run).summary().approvals.iter().map(|approval| (approval.state, approval.hosts)).collect()
}

#[test]
fn nobody_approves_their_own_run_or_one_that_does_not_name_them() {
    let mut world = guarded(2);
    let mut workflow = Workflow::new("all", named("a", work(1)));
    workflow.name = "own".into();
    let run = submitted(&mut world, "opa", Call::Submit(Box::new(workflow), String::new()));
    refused(&mut world, "opa", Call::Approve(run), "somebody else must approve");
    refused(&mut world, "cal", Call::Approve(run), "waits for group/sre");
    refused(&mut world, "admin", Call::Reject(run), "waits for group/sre");
    world.fail_over();
    let wait = world.why(run).remove(0).chain.remove(0);
    assert!(wait.kind == WaitKind::Approval && wait.text.ends_with("; ann, bob can give it"), "{wait:?}");
    assert_eq!(starts(&world, run), [""; 0]);
    done(&mut world, "ann", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn two_approvers_are_two_users_who_are_both_still_in_the_group() {
    let mut world = guarded(1);
    let mut approvers = by_sre();
    approvers.count = Some(2);
    done(&mut world, "admin", policy(approvers, &[]));
    let run = world.run("h0", work(1));
    done(&mut world, "ann", Call::Approve(run));
    done(&mut world, "ann", Call::Approve(run));
    done(&mut world, "admin", Call::RevokeUser("ann".into()));
    done(&mut world, "bob", Call::Approve(run));
    world.fail_over();
    assert!(wait_of(&world, run).text.contains("2 of them (so far bob)"));
    done(&mut world, "opa", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_run_that_waits_holds_no_lock_and_its_time_out_stands_still() {
    let mut world = guarded(2);
    let locked = |hosts: &str| {
        let mut workflow = Workflow::new(hosts, crate::locking(work(2), &["db"]));
        (workflow.run_lock, workflow.timeout) = ("release".into(), Some(seconds(10)));
        workflow
    };
    let (gated, free) = (world.submit(locked("h0")), world.submit(locked("h1")));
    assert_eq!(world.until_ended(free).state, RunState::Succeeded);
    world.pass(100 * SECOND);
    world.fail_over();
    done(&mut world, "ann", Call::Approve(gated));
    assert_eq!(world.until_ended(gated).state, RunState::Succeeded);

    let mut workflow = Workflow::new("h1", work(4));
    workflow.steps.extend([gate(), work(60)]);
    workflow.timeout = Some(seconds(10));
    let run = world.submit(workflow);
    world.pass(100 * SECOND);
    done(&mut world, "ann", Call::Approve(run));
    let approved = world.now();
    assert!(world.until_ended(run).reason.contains("timed out after 10s"));
    assert!((5 * SECOND..7 * SECOND).contains(&(world.now() - approved)), "{}", world.now() - approved);
    world.assert_sound();
}

#[test]
fn a_step_that_comes_before_all_work_asks_at_the_start_and_holds_no_lock_or_budget() {
    let steps = || [gate(), named("a", work(1))];
    let mut plain = Workflow::new("h0,h1", gate());
    plain.steps = steps().into();
    let mut budgeted = plain.clone();
    budgeted.budget = "db".into();
    let mut first_batch = stage("first", "h0,h1", steps());
    (first_batch.batch, first_batch.steps[0].when) = ("1".into(), "batch.number == 1".into());
    let in_stages = staged([first_batch, stage("second", "h1", [named("b", work(1))])]);
    for (mut workflow, hosts) in [(plain, 2), (budgeted, 2), (in_stages, 1)] {
        let mut world = team(2);
        done(&mut world, "admin", Call::SetBudget(Budget::new("db", "all", "2")));
        let mut other = Workflow::new("all", work(1));
        (other.run_lock, other.budget) = ("release".into(), "db".into());
        workflow.run_lock = "release".into();
        let (gated, free) = (world.submit(workflow.clone()), world.submit(other));
        assert_eq!(world.until_ended(free).state, RunState::Succeeded);
        world.fail_over();
        assert_eq!(requests(&world, gated), [(ApprovalState::Pending, hosts)]);
        done(&mut world, "ann", Call::Approve(gated));
        assert_eq!(world.until_ended(gated).state, RunState::Succeeded);
        assert_eq!(requests(&world, gated), [(ApprovalState::Approved, hosts)]);

        workflow.delay = seconds(30);
        let delayed = world.submit(workflow);
        done(&mut world, "ann", Call::Approve(delayed));
        assert_eq!(wait_of(&world, delayed).kind, WaitKind::Delay);
        assert_eq!(world.until_ended(delayed).state, RunState::Succeeded);
        world.assert_sound();
    }
}

#[test]
fn a_step_that_opens_one_stage_does_not_hold_up_another_that_needs_nothing() {
    let mut world = team(2);
    let mut free = stage("free", "h1", [named("b", work(1))]);
    free.needs = Some(Vec::new());
    let run = world.submit(staged([stage("gated", "h0", [gate(), named("a", work(1))]), free]));
    world.pass(10 * SECOND);
    assert_eq!(starts(&world, run), ["b@h1"]);
    done(&mut world, "ann", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_rejection_or_an_expiry_cancels_the_run_and_its_clean_up_does_not_slip_through() {
    for is_rejected in [true, false] {
        let mut world = guarded(2);
        let (mut workflow, mut cleanup) = (Workflow::new("h1", work(1)), work(1));
        cleanup.hosts = "h0".into();
        workflow.always.push(cleanup);
        let run = world.submit(workflow);
        world.fail_over();
        if is_rejected {
            done(&mut world, "bob", Call::Reject(run));
        }
        let ended = world.until_ended(run);
        let reason = if is_rejected { "rejected by bob" } else { "the approval for policy `prod` expired after 5m" };
        assert_eq!((ended.state, ended.reason.as_str()), (RunState::Cancelled, reason));
        assert_eq!(starts(&world, run), [""; 0]);
        refused(&mut world, "ann", Call::Approve(run), "has ended");
        world.assert_sound();
    }
}

#[test]
fn an_approval_given_during_a_delay_does_not_cover_a_host_that_comes_under_the_policy_later() {
    let mut world = guarded(2);
    let mut workflow = Workflow::new("all", named("a", work(1)));
    workflow.delay = seconds(30);
    let run = world.submit(workflow);
    let reviewed = vec![world.execution(run).summary().approvals[0].digest.clone()];
    done(&mut world, "ann", Call::Approve(run));
    assert_eq!(wait_of(&world, run).kind, WaitKind::Delay);
    label(&mut world, "h1", "prod");
    world.pass(40 * SECOND);
    assert_eq!(requests(&world, run), [(ApprovalState::Pending, 1), (ApprovalState::Approved, 1)]);
    refused(&mut world, "bob", Call::ApproveReviewed(run, reviewed), "no longer waits for that");
    assert_eq!(starts(&world, run), [""; 0]);
    done(&mut world, "bob", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn a_job_is_checked_again_as_it_starts() {
    for answer in [Call::Approve, Call::Reject, |_| Call::RemovePolicy("prod".into())] {
        let mut world = guarded(2);
        let mut workflow = Workflow::new("h1", named("a", work(5)));
        workflow.steps.push(named("b", work(1)));
        workflow.always.push(named("c", work(1)));
        let run = world.submit(workflow);
        label(&mut world, "h1", "prod");
        world.pass(10 * SECOND);
        world.fail_over();
        assert_eq!(world.machine().unwrap().run(run).unwrap().waiting_for.unwrap().kind, WaitKind::Approval);
        let (call, is_rejected) = (answer(run), matches!(answer(run), Call::Reject(_)));
        done(&mut world, if matches!(call, Call::RemovePolicy(_)) { "admin" } else { "ann" }, call);
        world.until_ended(run);
        assert_eq!(starts(&world, run), ["a@h1", "b@h1", "c@h1"][..if is_rejected { 1 } else { 3 }]);
        world.assert_sound();
    }
}

#[test]
fn a_policy_with_other_approvers_asks_again_and_a_host_that_leaves_it_is_free() {
    let mut world = guarded(1);
    let (run, mut approvers) = (world.run("h0", work(1)), by_sre());
    approvers.by = vec!["user/cal".into()];
    done(&mut world, "admin", policy(approvers, &[]));
    assert_eq!(requests(&world, run), [(ApprovalState::Pending, 1), (ApprovalState::Withdrawn, 1)]);
    refused(&mut world, "ann", Call::Approve(run), "no such request");
    label(&mut world, "h0", "dev");
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn hosts_that_a_stage_chooses_late_are_asked_about_then() {
    let mut world = guarded(2);
    let mut late = stage("late", "{{ steps.a.hosts | list }}", [named("b", work(1))]);
    late.within = "all".into();
    let run = world.submit(staged([stage("first", "h0", [named("a", work(1))]), late]));
    done(&mut world, "ann", Call::Approve(run));
    world.pass(10 * SECOND);
    assert_eq!((starts(&world, run), requests(&world, run)[0]), (vec!["a@h0".into()], (ApprovalState::Pending, 1)));
    done(&mut world, "ann", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn only_an_admin_overrides_a_policy_and_a_retry_does_not_inherit_that() {
    let mut world = guarded(1);
    let mut workflow = Workflow::new("h0", failing_on("h0"));
    workflow.override_reason = "an outage".into();
    refused(&mut world, "opa", Call::Submit(Box::new(workflow.clone()), String::new()), "may not override");
    let run = world.submit(workflow);
    assert_eq!(world.until_ended(run).state, RunState::Failed);
    let retry = world.follow_up(run, Sequel::Retry);
    world.pass(SECOND);
    assert_eq!(wait_of(&world, retry).kind, WaitKind::Approval);
    world.assert_sound();
}

#[test]
fn a_step_asks_in_each_batch_and_its_rejection_rolls_back() {
    let mut world = team(2);
    let mut web = stage("web", "all", [gate(), named("a", work(1))]);
    (web.batch, web.rollback) = ("1".into(), vec![named("undo", work(1))]);
    let run = world.submit(staged([web]));
    done(&mut world, "ann", Call::Approve(run));
    world.pass(5 * SECOND);
    world.fail_over();
    done(&mut world, "bob", Call::Reject(run));
    assert_eq!(world.until_ended(run).state, RunState::Cancelled);
    assert_eq!(starts(&world, run), ["a@h0", "undo@h0"]);
    let gates = world.jobs(run).into_iter().filter(|job| job.step == "gate").map(|job| (job.state, job.reason));
    let expected = [(JobState::Succeeded, "approved by ann".into()), (JobState::Cancelled, "rejected by bob".into())];
    assert_eq!(Vec::from_iter(gates), expected);
    world.assert_sound();
}

#[test]
fn every_retry_asks_again_even_for_a_step_that_it_skips() {
    for (sequel, is_in_own_stage) in
        [(Sequel::Retry, true), (Sequel::Resume, true), (Sequel::Resume, false), (Sequel::Retry, false)]
    {
        let mut world = team(1);
        let stages = match is_in_own_stage {
            true => vec![stage("ask", "", [gate()]), stage("do", "h0", [named("a", failing_on("h0"))])],
            false => vec![stage("do", "h0", [gate(), named("a", failing_on("h0"))])],
        };
        let mut run = world.submit(staged(stages));
        // A retry that was rejected must pass the gate on to its own retry.
        for call in [Call::Approve, Call::Reject, Call::Approve] {
            world.pass(10 * SECOND);
            assert_eq!((starts(&world, run).len(), requests(&world, run).len()), (0, 1), "{sequel:?}");
            done(&mut world, "ann", call(run));
            world.until_ended(run);
            assert_eq!(starts(&world, run).len(), usize::from(matches!(call(run), Call::Approve(_))));
            run = world.follow_up(run, sequel);
        }
        world.assert_sound();
    }
}

#[test]
fn a_run_that_must_ask_just_as_its_window_opens_leaves_the_leader_idle() {
    let mut world = guarded(2);
    let mut workflow = Workflow::new("h1", work(1));
    workflow.not_during.push("23:00-00:00".into());
    let run = world.submit(workflow);
    assert_eq!(wait_of(&world, run).kind, WaitKind::Window);
    label(&mut world, "h1", "prod");
    world.until("the request", |world| !requests(world, run).is_empty());
    done(&mut world, "ann", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.assert_sound();
}

#[test]
fn an_approval_covers_the_rollback_of_a_host_whose_own_request_is_rejected() {
    let mut world = guarded(2);
    let mut web = stage("web", "all", [named("a", work(5)), named("b", work(1))]);
    web.rollback = vec![named("undo", work(1))];
    let run = world.submit(staged([web]));
    done(&mut world, "ann", Call::Approve(run));
    label(&mut world, "h1", "prod");
    world.pass(10 * SECOND);
    done(&mut world, "bob", Call::Reject(run));
    assert_eq!(world.until_ended(run).rollback.unwrap().rolled_back, 2);
    assert!(!starts(&world, run).contains(&"b@h1".into()));
    world.assert_sound();
}

#[test]
fn a_gate_of_the_first_batch_asks_even_if_that_batch_has_dropped_out() {
    let (mut world, mut once) = (team(2), gate());
    once.when = "batch.number == 1".into();
    let mut web = stage("web", "all", [named("check", failing_on("h0")), once, named("a", work(1))]);
    (web.batch, web.max_failures) = ("1".into(), "1".into());
    let run = world.submit(staged([web]));
    world.pass(10 * SECOND);
    world.fail_over();
    assert_eq!(starts(&world, run), ["check@h0"]);
    done(&mut world, "ann", Call::Approve(run));
    world.until_ended(run);
    assert_eq!(starts(&world, run), ["check@h0", "check@h1", "a@h1"]);
    world.assert_sound();
}

#[test]
fn a_retry_asks_for_a_step_whose_condition_may_no_longer_hold_and_not_of_whoever_began_the_work() {
    let (mut world, mut conditional) = (team(1), gate());
    conditional.when = "steps.a.changed".into();
    let mut workflow = staged([stage("", "", [named("a", work(1)), conditional, named("b", work(1))])]);
    (workflow.steps, workflow.hosts, workflow.name) = (workflow.stages.remove(0).steps, "h0".into(), "own".into());
    let run = submitted(&mut world, "opa", Call::Submit(Box::new(workflow), String::new()));
    world.pass(5 * SECOND);
    done(&mut world, "ann", Call::Reject(run));
    world.until_ended(run);
    let retry = world.follow_up(run, Sequel::Retry);
    world.pass(5 * SECOND);
    assert_eq!((starts(&world, retry).len(), requests(&world, retry).len()), (0, 1));
    refused(&mut world, "opa", Call::Approve(retry), "somebody else must approve");
    world.assert_sound();
}

#[test]
fn an_approval_does_not_cover_the_clean_up_of_a_host_that_was_rejected_before_anything_started_there() {
    let mut world = guarded(2);
    label(&mut world, "h1", "prod");
    let mut late = stage("late", "{{ 'h1' if steps.a.changed else 'h0' }}", [named("b", work(1))]);
    late.within = "all".into();
    let mut workflow = staged([stage("first", "h0", [named("a", work(1))]), late]);
    workflow.on_failure.push(crate::without_last_word(named("c", work(1))));
    let run = world.submit(workflow);
    done(&mut world, "ann", Call::Approve(run));
    world.pass(10 * SECOND);
    done(&mut world, "ann", Call::Reject(run));
    world.until_ended(run);
    assert_eq!(starts(&world, run), ["a@h0"]);
    world.assert_sound();
}

fn gate_when(id: &str, when: &str) -> Step {
    let mut step = named(id, gate());
    step.when = when.into();
    step
}

fn with_conditions(mut workflow: Workflow) -> Workflow {
    workflow.all_steps_mut().for_each(|step| *step = crate::without_last_word(step.clone()));
    workflow.templates = true;
    workflow
}

#[test]
fn several_steps_before_all_work_ask_in_turn_and_hold_no_lock() {
    let mut world = team(1);
    let mut workflow = Workflow::new("h0", gate());
    workflow.steps = vec![gate_when("never", "false"), gate_when("lead", "true"), gate(), named("a", work(1))];
    workflow.run_lock = "release".into();
    let mut other = Workflow::new("h0", work(1));
    other.run_lock = "release".into();
    let run = world.submit(with_conditions(workflow));
    for asked in [1, 2] {
        let free = world.submit(other.clone());
        assert_eq!(world.until_ended(free).state, RunState::Succeeded);
        assert_eq!((requests(&world, run).len(), starts(&world, run).len()), (asked, 0));
        done(&mut world, "ann", Call::Approve(run));
    }
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    assert_eq!(requests(&world, run).len(), 2);
    world.assert_sound();
}

#[test]
fn an_opening_step_whose_condition_fails_lets_no_clean_up_run() {
    let mut world = team(2);
    let mut workflow = Workflow::new("h0", gate());
    workflow.steps = vec![gate_when("gate", "batch.number + 'a' > 1"), named("a", work(1))];
    workflow.always = vec![named("tidy", work(1))];
    workflow.always[0].hosts = "h1".into();
    let run = world.submit(with_conditions(workflow));
    let ended = world.until_ended(run);
    assert!(ended.state == RunState::Cancelled && ended.reason.starts_with("step gate: when:"), "{ended:?}");
    assert_eq!(starts(&world, run), [""; 0]);
    world.assert_sound();
}

#[test]
fn a_retry_asks_once_before_it_starts_for_each_step_that_a_condition_could_hide() {
    let mut by_batch = Workflow::new("all", gate());
    by_batch.steps = vec![gate_when("gate", "batch.number == 3"), named("a", failing_on("h1"))];
    by_batch.batch = "1".into();
    let mut opening = Workflow::new("all", gate());
    opening.steps = vec![gate_when("gate", "true"), named("a", work(1))];
    let mut gated = stage("gated", "h0", [gate(), named("b", work(1))]);
    gated.when = "true".into();
    let in_stages = staged([stage("first", "h0", [named("a", work(1))]), gated]);
    for workflow in [with_conditions(by_batch), with_conditions(opening), in_stages] {
        let mut world = team(3);
        let run = world.submit(workflow);
        world.pass(10 * SECOND);
        if !requests(&world, run).is_empty() {
            done(&mut world, "ann", Call::Reject(run));
        }
        world.until_ended(run);
        let retry = world.follow_up(run, Sequel::Retry);
        world.pass(10 * SECOND);
        let asked = world.execution(retry).summary();
        assert_eq!((asked.approvals.len(), starts(&world, retry).len()), (1, 0));
        assert_eq!(asked.started_at, None);
        world.assert_sound();
    }
}

#[test]
fn a_caller_cannot_make_each_host_the_canary() {
    let mut world = team(3);
    let mut workflow = Workflow::new("all", gate());
    workflow.steps = vec![named("a", work(1)), gate_when("gate", "batch.number == 1")];
    workflow.steps.push(gate_when("other", "inputs.name == 'prod' and batch.number == 1"));
    workflow.batch = "1,100%".into();
    done(&mut world, "admin", Call::PutRunbook(Box::new(runbook(workflow, None))));
    for (user, limit, started) in [("cal", "", 1), ("cal", "h2", 0), ("admin", "h1", 1)] {
        let Call::Start(mut invocation) = start(&world, None) else { unreachable!() };
        invocation.limit = limit.into();
        let run = submitted(&mut world, user, Call::Start(invocation));
        world.pass(10 * SECOND);
        assert_eq!((starts(&world, run).len(), requests(&world, run).len()), (started, 1), "{user} {limit}");
    }
    world.assert_sound();
}
