//! What workflows compile to.

use super::*;
use crate::catalog::{Catalog, FOUNDER};
use crate::context::LeaderContext;
use crate::fleet::{Fleet, Member};
use crate::limits::MAX_TASK_COST;
use crate::request::Submission;
use crate::{Action, Approvers, Input, Refusal, Runbook, features};

/// Compiles a workflow for five hosts, and says what that cost.
fn compile(workflow: Workflow) -> (Result<ExecutionPlan, Refusal>, u64) {
    let (mut cx, mut catalog) = (LeaderContext::for_tests(), Catalog::default());
    let fleet = Fleet::for_tests(&mut cx, 5, 1);
    catalog.users.seed_founder(&mut cx, "key".into());
    cx.meter.allow(Some(MAX_TASK_COST));
    let submission = Submission { workflow, user: FOUNDER.into(), ..Default::default() };
    let compiled =
        Compiler { cx: &cx, fleet: &fleet, catalog: &catalog, assumed: crate::Assumed::NOTHING }.compile(submission);
    (compiled.map(|(_, plan)| plan), cx.meter.total())
}

fn step() -> Step {
    Step::exec(["true"])
}

#[test]
fn each_way_to_place_a_step_has_its_lanes_and_its_count_of_jobs() {
    let mut workflow =
        Workflow { batch: "2".into(), ..Workflow::new("all", Step { items: vec!["1".into(); 3], ..step() }) };
    workflow.steps.extend([
        Step { delegate: "h4".into(), ..step() },
        Step { any: true, ..step() },
        Step { hosts: "h0,h1".into(), ..step() },
        Step { hosts: "h0,h1".into(), any: true, ..step() },
    ]);
    workflow.always.push(Step { hosts: "h0,h1".into(), ..step() });
    let plan = compile(workflow).0.unwrap();

    let hosts = |names: &[&str]| names.iter().map(|name| name.parse::<HostName>().unwrap()).collect();
    let expected = [
        (Placement::EachHost, None, 15),
        (Placement::Delegate(hosts(&["h4"])), None, 5),
        (Placement::AnyOfBatch, Some(0..1), 3),
        (Placement::OwnHosts(hosts(&["h0", "h1"])), Some(0..2), 6),
        (Placement::AnyOf(hosts(&["h0", "h1"])), Some(0..1), 3),
        (Placement::OwnHosts(hosts(&["h0", "h1"])), Some(0..2), 2),
    ];
    for (index, expected) in (0..).zip(expected) {
        assert_eq!(
            (
                plan.step(index).placement.clone(),
                plan.step(index).placement.batch_lanes(),
                plan.job_counts(5, false)[index as usize]
            ),
            expected
        );
    }
    assert_eq!([4, 5].map(|step| plan.step(step).phase), [Phase::Steps, Phase::Always]);
}

#[test]
fn failures_are_counted_after_each_batch_if_there_are_batches() {
    for (batch, max_failures, expected) in [("", "", (false, 0)), ("", "40%", (true, 2)), ("2", "", (false, 0))] {
        let workflow =
            Workflow { batch: batch.into(), max_failures: max_failures.into(), ..Workflow::new("all", step()) };
        let stage = compile(workflow).0.unwrap().stages.remove(0);
        assert_eq!((stage.counts_after_each_step, stage.max_failures.of(5)), expected);
    }
}

#[test]
fn many_templates_that_are_each_within_the_limits_are_refused_together() {
    let mut workflow = Workflow { templates: true, ..Workflow::new("h0", step()) };
    workflow.steps = (0..1_990).map(|number| Step { id: format!("s{number}"), ..step() }).collect();
    let all_steps: String = (0..1_990).map(|number| format!("{{{{steps.s{number}}}}}")).collect();
    workflow.steps.push(Step::exec(vec![all_steps; 28]));
    let (compiled, cost) = compile(workflow);
    let refusal = compiled.unwrap_err();
    assert!(refusal.message.contains("the templates together pass the limit"), "{refusal}");
    assert!(cost < MAX_TASK_COST * 11 / 10);
}

#[test]
fn a_runbook_with_inputs_may_have_a_conditional_approve_step_in_more_batches_than_a_run_may_ask_in() {
    let (mut cx, mut catalog) = (LeaderContext::for_tests(), Catalog::default());
    let mut fleet = Fleet::for_tests(&mut cx, 1_001, 1);
    // The controller comes back as a build that knows `approve`.
    cx.config.features = features::KNOWN;
    fleet.set_controllers(&mut cx, &[].into());
    let member = Member { ttl: std::time::Duration::from_secs(3), features: features::names(features::KNOWN) };
    let controllers = [(cx.config.me, member)].into();
    fleet.set_controllers(&mut cx, &controllers);
    catalog.users.seed_founder(&mut cx, "key".into());
    let check = |when: &str, by: &str| {
        let action = Action::Approve(Approvers { by: vec![by.into()], ..Default::default() });
        let mut workflow = Workflow { templates: true, batch: "1".into(), ..Workflow::new("all", step()) };
        workflow.steps.push(Step { action, when: when.into(), ..Default::default() });
        workflow.declared_inputs.push(Input { name: "version".into(), required: true, ..Default::default() });
        let mut runbook = Runbook { name: "release".into(), workflow, ..Default::default() };
        let compiler = Compiler { cx: &cx, fleet: &fleet, catalog: &catalog, assumed: crate::Assumed::NOTHING };
        compiler.check_runbook(&mut runbook, FOUNDER).map_err(|refusal| refusal.message)
    };
    assert_eq!(check("batch.number == 1", "group/sre"), Ok(()));
    assert!(check("", "group/sre").unwrap_err().contains("a run may ask 1000 times"));
    assert!(check("batch.number == 1", "team/sre").unwrap_err().contains("team/sre"));
}
