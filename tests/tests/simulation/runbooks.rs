//! Runbooks, owners, and the health of schedules.

use leasehand_model::limits::{MAX_CALLER_RUNS, MAX_RUNBOOK_VERSIONS};
use leasehand_model::rights::Rights;
use leasehand_model::{EventKind, JobState, Role, Rule, RunState, Schedule, User, UserSpec, WaitKind, Workflow};
use leasehand_tests::sim::{Call, SECOND, Sequel, World};

use crate::team::{by_sre, done, label, policy, refused, runbook, start, submitted, team};
use crate::{failing_on, named, seconds, starts, states, wait_of, work};

fn put(hosts: &str, step: &str, is_gated: bool) -> Call {
    Call::PutRunbook(Box::new(runbook(Workflow::new(hosts, named(step, failing_on("h1"))), is_gated.then(by_sre))))
}

fn add_operator(world: &mut World, name: &str, hosts: &str, ttl: Option<u64>) {
    let mut spec = UserSpec::default();
    (spec.role, spec.hosts, spec.ttl) = (Role::Operator, hosts.into(), ttl.map(seconds));
    done(world, "admin", Call::AddUser(name.into(), spec));
}

fn every_minute(hosts: &str) -> Schedule {
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every) = ("backup".into(), Some(seconds(60)));
    schedule.workflow = if hosts.is_empty() { Workflow::default() } else { Workflow::new(hosts, work(1)) };
    schedule
}

#[test]
fn an_edit_between_approval_and_start_changes_nothing_of_the_run() {
    let mut world = team(3);
    done(&mut world, "admin", put("h0", "old", true));
    let Call::Start(mut invocation) = start(&world, None) else { unreachable!() };
    invocation.delay = seconds(20);
    let run = submitted(&mut world, "cal", Call::Start(invocation));
    done(&mut world, "ann", Call::Approve(run));
    done(&mut world, "admin", put("h2", "new", false));
    world.fail_over();
    let ended = world.until_ended(run);
    assert_eq!((ended.user.as_str(), ended.owner.as_deref(), ended.runbook_version), ("cal", Some("admin"), Some(1)));
    assert_eq!(starts(&world, run), ["old@h0"]);
    world.assert_sound();
}

#[test]
fn a_caller_may_run_only_the_newest_version_even_of_a_runbook_that_was_removed_and_added_again() {
    let mut world = team(2);
    done(&mut world, "admin", put("h1", "old", false));
    let (newest, first) = (start(&world, None), start(&world, Some(1)));
    refused(&mut world, "ann", newest.clone(), "not among the callers");
    refused(&mut world, "opa", newest.clone(), "not among the callers");
    let run = submitted(&mut world, "cal", newest);
    world.until_ended(run);
    let retry = world.prepare(run, Sequel::Retry).unwrap();
    let retried = submitted(&mut world, "cal", retry);
    assert_eq!(world.until_ended(retried).owner.as_deref(), Some("admin"));

    done(&mut world, "admin", Call::RemoveRunbook("restart".into()));
    done(&mut world, "admin", put("h0", "mended", false));
    let retry = world.prepare(run, Sequel::Retry).unwrap();
    refused(&mut world, "cal", retry, "only the newest version");
    done(&mut world, "admin", put("h0", "gated", true));
    refused(&mut world, "cal", first, "only the newest version");
    // The gate comes from the newest version, whichever runs.
    let first = start(&world, Some(1));
    let old = submitted(&mut world, "admin", first);
    assert_eq!(wait_of(&world, old).kind, WaitKind::Approval);
    world.assert_sound();
}

#[test]
fn the_same_file_makes_no_version_and_only_so_many_are_kept() {
    let mut world = team(1);
    for number in 0..=MAX_RUNBOOK_VERSIONS {
        (0..2).for_each(|_| done(&mut world, "admin", put("h0", &format!("s{number}"), false)));
    }
    world.fail_over();
    let status = world.machine().unwrap().runbook(&Rights::of(&User::founder()), "restart", None).unwrap();
    let numbers = Vec::from_iter(status.versions.iter().map(|version| version.number as usize));
    assert_eq!(numbers, Vec::from_iter(2..=MAX_RUNBOOK_VERSIONS + 1));
    world.assert_sound();
}

#[test]
fn a_run_has_its_owners_rights_and_ends_with_either_its_caller_or_its_owner() {
    for revoked in ["cal", "svc"] {
        let mut world = team(2);
        add_operator(&mut world, "svc", "h0", None);
        let mut owned = runbook(Workflow::new("all", named("a", work(5))), None);
        owned.workflow.steps.push(crate::without_last_word(named("b", work(1))));
        owned.owner = "svc".into();
        refused(&mut world, "opa", Call::PutRunbook(Box::new(owned.clone())), "may not name another user");
        done(&mut world, "admin", Call::PutRunbook(Box::new(owned)));
        let call = start(&world, None);
        let run = submitted(&mut world, "cal", call);
        done(&mut world, "admin", Call::RevokeUser(revoked.into()));
        world.until_ended(run);
        assert_eq!(
            (starts(&world, run), states(&world, run)),
            (vec!["a@h0".into()], vec![JobState::Succeeded, JobState::Failed])
        );
        world.assert_sound();
    }
}

#[test]
fn an_exception_holds_only_for_what_an_admin_added() {
    let mut world = team(1);
    label(&mut world, "h0", "prod");
    done(&mut world, "admin", policy(by_sre(), &["runbook/restart", "schedule/backup"]));
    let mut schedule = every_minute("");
    (schedule.runbook, schedule.every) = ("restart".into(), Some(seconds(86_400)));
    let is_gated = |world: &mut World, user, call| {
        let run = submitted(world, user, call);
        let is_gated = !world.execution(run).summary().approvals.is_empty();
        world.call(Call::Cancel(run));
        world.until_ended(run);
        is_gated
    };
    for (author, expected) in [("admin", false), ("opa", true), ("admin", false)] {
        done(&mut world, author, put("h0", "a", false));
        done(&mut world, "admin", Call::PutSchedule(Box::new(schedule.clone())));
        let (newest, tick) = (start(&world, None), Call::RunSchedule("backup".into()));
        assert_eq!([is_gated(&mut world, "cal", newest), is_gated(&mut world, "admin", tick)], [expected; 2]);
    }
    let first = start(&world, Some(1));
    assert!(is_gated(&mut world, "admin", first));
    world.assert_sound();
}

#[test]
fn whoever_wrote_the_rule_or_sent_its_event_cannot_approve() {
    let mut world = team(1);
    done(&mut world, "admin", put("h0", "a", true));
    let mut rule = Rule::default();
    (rule.name, rule.tag, rule.runbook) = ("react".into(), "go".into(), "restart".into());
    rule.inputs.insert("name".into(), "{{ event.seq }}".into());
    refused(&mut world, "opa", Call::PutRule(Box::new(rule.clone())), "not among the callers");
    done(&mut world, "admin", Call::PutRule(Box::new(rule)));
    world.call_as("opa", Call::Emit("go".into(), "{}".into(), String::new()));
    world.pass(SECOND);
    let run = world.events(EventKind::ApprovalRequested).next().unwrap().run_id().unwrap();
    refused(&mut world, "opa", Call::Approve(run), "somebody else must approve");
    done(&mut world, "ann", Call::Approve(run));
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
}

#[test]
fn a_schedule_says_why_it_cannot_run_and_with_an_owner_outlives_its_author() {
    let mut world = team(1);
    label(&mut world, "h0", "db");
    add_operator(&mut world, "ci", "", Some(100));
    done(&mut world, "ci", Call::PutSchedule(Box::new(every_minute("env=db"))));
    let status = |world: &World| world.machine().unwrap().schedule("backup").unwrap();
    assert_eq!((status(&world).problem, status(&world).last_state), (None, None));
    world.pass(70 * SECOND);
    world.fail_over();
    let healthy = status(&world);
    assert_eq!((healthy.last_state, healthy.last_success_at.is_some()), (Some(RunState::Succeeded), true));
    assert_eq!(world.execution(healthy.last_run.unwrap()).summary().name, "backup");
    assert!(healthy.problem.unwrap().contains("before its next tick"));
    world.pass(30 * SECOND);
    assert!(status(&world).problem.unwrap().contains("its author's rights, and user ci is expired"));

    let mut spec = UserSpec::default();
    spec.role = Role::Admin;
    done(&mut world, "admin", Call::AddUser("leaver".into(), spec));
    let mut owned = every_minute("env=db");
    owned.owner = "opa".into();
    done(&mut world, "leaver", Call::PutSchedule(Box::new(owned)));
    done(&mut world, "admin", Call::RevokeUser("leaver".into()));
    world.pass(60 * SECOND);
    assert!(status(&world).last_success_at > healthy.last_success_at && status(&world).problem.is_none());
    done(&mut world, "admin", Call::ChangeHost("h0".parse().unwrap(), leasehand_model::HostChange::Drain));
    assert!(status(&world).problem.unwrap().contains("offline or draining"));
    done(&mut world, "admin", Call::ChangeHost("h0".parse().unwrap(), leasehand_model::HostChange::Resume));
    let (mut nobody, mut gated) = (by_sre(), every_minute("h0"));
    nobody.by = vec!["group/nobody".into()];
    gated.workflow.steps[0].action = leasehand_model::Action::Approve(nobody);
    done(&mut world, "admin", Call::PutSchedule(Box::new(gated)));
    assert!(status(&world).problem.unwrap().contains("too few users"));
    done(&mut world, "admin", Call::PutSchedule(Box::new(every_minute("env=db"))));
    label(&mut world, "h0", "other");
    assert!(status(&world).problem.unwrap().contains("env=db"));
    world.assert_sound();
}

#[test]
fn the_author_of_a_runbook_cannot_answer_a_policy_for_it_and_a_rejected_run_is_no_baseline() {
    let mut world = team(1);
    label(&mut world, "h0", "prod");
    done(&mut world, "admin", policy(by_sre(), &[]));
    done(&mut world, "opa", put("h0", "a", true));
    let runs = [Call::Approve, Call::Reject].map(|verdict| {
        let call = start(&world, None);
        let run = submitted(&mut world, "cal", call);
        let [own, of_policy] = [0, 1].map(|index| vec![world.execution(run).summary().approvals[index].digest.clone()]);
        done(&mut world, "opa", Call::ApproveReviewed(run, own));
        refused(&mut world, "opa", Call::ApproveReviewed(run, of_policy), "no such request");
        refused(&mut world, "opa", Call::Reject(run), "wrote the runbook");
        done(&mut world, "ann", verdict(run));
        world.until_ended(run).id
    });
    let call = start(&world, None);
    let (run, mut ann) = (submitted(&mut world, "cal", call), User::default());
    assert_eq!(world.why(run).len(), 2);
    ann.spec.groups.push("sre".into());
    assert_eq!(world.machine().unwrap().review(&Rights::of(&ann), run).unwrap().1, Some(runs[0]));
    world.assert_sound();
}

#[test]
fn a_refused_target_tells_a_limited_caller_nothing_of_the_fleet() {
    let mut world = team(1);
    let mut spec = UserSpec::default();
    (spec.groups, spec.own_runs) = (vec!["on-call".into()], true);
    done(&mut world, "admin", Call::AddUser("eve".into(), spec));
    label(&mut world, "h0", "prod");
    done(&mut world, "admin", put("h0", "a", false));
    let Call::Start(mut invocation) = start(&world, None) else { unreachable!() };
    invocation.limit = "env=pord".into();
    refused(&mut world, "cal", Call::Start(invocation.clone()), "env=prod");
    refused(&mut world, "eve", Call::Start(invocation), "its owner is told more");
}

#[test]
fn a_viewer_may_have_only_so_many_unfinished_runs_and_others_are_not_held_to_that() {
    let mut world = team(1);
    done(&mut world, "admin", put("h0", "a", true));
    let runs = Vec::from_iter((0..MAX_CALLER_RUNS).map(|_| {
        let call = start(&world, None);
        submitted(&mut world, "cal", call)
    }));
    world.fail_over();
    let call = start(&world, None);
    refused(&mut world, "cal", call.clone(), "user cal has 500 unfinished runs");
    submitted(&mut world, "admin", call);
    done(&mut world, "ann", Call::Reject(runs[0]));
    let call = start(&world, None);
    submitted(&mut world, "cal", call);
    let call = start(&world, None);
    refused(&mut world, "cal", call, "the limit for a viewer");
}
