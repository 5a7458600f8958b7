//! What is expanded for each job, and what that costs.

use serde_json::{Value as Json, json};

use super::Execution;
use crate::records::{JobRecord, RunRecord};
use crate::template::Meter;
use crate::{Job, JobKey, JobState, Step, Workflow};

fn execution(workflow: Workflow, hosts: usize) -> Execution {
    let hosts = (0..hosts).map(|number| format!("h{number:06}").parse().unwrap()).collect();
    Execution::new(RunRecord { workflow: Workflow { templates: true, ..workflow }, hosts, ..Default::default() })
}

fn end(execution: &mut Execution, key: JobKey, state: JobState) {
    let job = Job { state, attempts: vec![Default::default()], ..execution.job(key) };
    execution.keep(JobRecord { job, ..Default::default() });
}

fn words(execution: &Execution, key: JobKey, meter: &Meter) -> String {
    execution.expand(key, None, meter).unwrap().action.words().join(" ")
}

/// The cost of submitting a workflow, and of deciding, expanding and ending each of its jobs.
fn cost(mut workflow: Workflow, hosts: usize) -> u64 {
    let meter = Meter::default();
    workflow.check_templates(!workflow.event.is_empty(), &meter).unwrap();
    workflow.freeze(&meter).unwrap();
    let mut execution = execution(workflow, hosts);
    for key in Vec::from_iter(execution.keys(JobKey::default())) {
        assert!(execution.is_wanted(key, None, &meter).unwrap());
        execution.expand(key, None, &meter).unwrap();
        end(&mut execution, key, JobState::Succeeded);
    }
    meter.take()
}

fn assert_linear(cost: impl Fn(usize) -> u64) {
    let (small, large) = (cost(200), cost(2_000));
    assert!(small < large && large <= 12 * small, "{small} and then {large}");
}

#[test]
fn ten_times_the_items_and_inputs_cost_at_most_twelve_times_as_much() {
    assert_linear(|count| {
        let names = Json::from_iter((0..count).map(|number| format!("package-{number}")));
        let looped = |id: &str, when: &str, word: &str| Step {
            id: id.into(),
            when: when.into(),
            items_from: "inputs.p".into(),
            ..Step::exec(["echo", word])
        };
        let mut workflow = Workflow::new("all", looped("first", "inputs.p", "{{ item }} {{ inputs.p[0] }}"));
        workflow.steps.push(looped(
            "second",
            "not steps.first.changed",
            "{{ event.data | length }} {{ inputs.p[:2] }}",
        ));
        workflow.inputs.insert("p".into(), names.to_string());
        workflow.event = json!({"data": names}).to_string();
        cost(workflow, 1)
    });
}

#[test]
fn ten_times_the_hosts_cost_at_most_twelve_times_as_much() {
    assert_linear(|hosts| {
        let mut workflow = Workflow::new("all", Step { id: "each".into(), hosts: "all".into(), ..Step::exec(["id"]) });
        workflow.steps.push(Step::exec(["echo", "{{ steps.each.state }} {{ run.failed_hosts | length }}"]));
        cost(workflow, hosts)
    });
}

#[test]
fn a_job_costs_the_same_however_many_steps_came_before() {
    let cost = |before: u32| {
        let steps = (0..before).map(|number| Step { id: format!("s{number}_"), ..Step::exec(["id"]) });
        let steps = steps.chain([Step::exec(["echo", "{{ steps.s0_.state }}"])]).collect();
        let (execution, meter) = (execution(Workflow { steps, ..Default::default() }, 2), Meter::default());
        words(&execution, JobKey { step: before, ..Default::default() }, &meter);
        meter.take();
        assert_eq!(words(&execution, JobKey { step: before, lane: 1, ..Default::default() }, &meter), "echo skipped");
        meter.take()
    };
    assert_eq!(cost(20), cost(1_999));
}

#[test]
fn what_is_remembered_of_earlier_jobs_follows_their_records_and_their_hosts() {
    let first = Step { id: "a".into(), items: vec!["0".into(); 20], ..Step::exec(["id"]) };
    let mut workflow = Workflow::new("all", first);
    workflow.steps.push(Step::exec(["{{ steps.a.state }}", "{{ run.failed_hosts }}"]));
    let (mut execution, meter) = (execution(workflow, 2), Meter::default());
    for key in Vec::from_iter(execution.keys(JobKey::default()).filter(|key| key.step == 0)) {
        end(&mut execution, key, JobState::Succeeded);
    }
    let seen = |execution: &Execution| {
        [0, 1].map(|lane| words(execution, JobKey { step: 1, lane, ..Default::default() }, &meter))
    };
    assert_eq!(seen(&execution), ["succeeded []", "succeeded []"]);
    end(&mut execution, JobKey { lane: 1, item: 19, ..Default::default() }, JobState::Failed);
    assert_eq!(seen(&execution), [r#"succeeded ["h000001"]"#, r#"failed ["h000001"]"#]);
}

#[test]
fn the_inputs_of_waiting_runs_give_way_and_are_parsed_again() {
    let meter = Meter::default();
    let waiting = |number: usize| {
        let mut workflow = Workflow::new("all", Step::exec(["{{ inputs.n }}"]));
        // The estimate of its memory takes each brace for a map, so that few runs fill the cache.
        let filler = json!("{".repeat(50_000)).to_string();
        workflow.inputs = [("n".into(), number.to_string()), ("filler".into(), filler)].into();
        execution(workflow, 1)
    };
    let runs = Vec::from_iter((0..6).map(waiting));
    let cost = |number: usize| {
        assert_eq!(words(&runs[number], JobKey::default(), &meter), number.to_string());
        meter.take()
    };
    let parsed = (0..6).map(cost).min().unwrap();
    assert!(cost(5) < parsed / 100);
    assert_eq!(cost(0), parsed);
}

#[test]
fn outputs_that_are_too_many_to_merge_fail_only_the_text_that_reads_them() {
    let items = vec!["0".to_owned(); 300];
    let mut workflow = Workflow::new("all", Step { id: "wide".into(), items, ..Step::exec(["true"]) });
    workflow.steps.extend(["{{ steps.wide.changed }}", "{{ steps.wide.outputs }}"].map(|text| Step::exec([text])));
    let mut execution = execution(workflow, 1);
    for item in 0..300 {
        let outputs = (0..1_000).map(|key| (format!("{item}-{key}"), String::new())).collect();
        let result = Some(crate::Outcome { ran: true, outputs, ..Default::default() });
        let attempts = vec![crate::Attempt { result, ..Default::default() }];
        let job = Job { state: JobState::Succeeded, attempts, ..execution.job(JobKey { item, ..Default::default() }) };
        execution.keep(JobRecord { job, ..Default::default() });
    }
    let (meter, key) = (Meter::default(), |step| JobKey { step, ..Default::default() });
    assert_eq!(words(&execution, key(1), &meter), "true");
    assert!(execution.expand(key(2), None, &meter).unwrap_err().message.contains("undefined"));
}
