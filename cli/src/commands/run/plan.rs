//! Shows what a submission would do, and asks before a wide one.

use std::collections::BTreeSet;

use leasehand_client::{Action, Client, HostName, Phase, Plan, PlannedStage, PlannedStep, Step, Workflow};
use leasehand_model::syntax::format_duration;

use super::work::Work;
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::{json, words};

const HOSTS_IN_QUESTION: usize = 10;

pub async fn show(cx: &Context, client: &Client, work: Work, max_hosts: Option<u32>) -> Result<(), Failure> {
    let (console, plan, workflow) = (&cx.console, work.clone().plan(client).await?, work.workflow(client).await?);
    let notes = describe_steps(&plan, &workflow);
    let (deletes, budget) = (Vec::from_iter(workflow.all_steps().map(deletes)), workflow.budget.clone());
    let hosts = words::count(plan.hosts.len(), "host");
    if let Some(cap) = max_hosts.filter(|cap| plan.hosts.len() > *cap as usize) {
        return Err(Failure::new(Kind::Full, format_args!("the target matches {hosts}, more than --max-hosts {cap}")));
    }
    if cx.json {
        let mut document = json::plan(&plan);
        for (step, deletes) in document["steps"].as_array_mut().into_iter().flatten().zip(deletes) {
            step["delete"] = deletes.into();
        }
        json::print(console, &document);
        return Ok(());
    }
    let print_steps = |stage: &str, indent: &str| {
        for (step, notes) in plan.steps.iter().zip(&notes).filter(|(step, _)| step.stage == stage) {
            console.say(format_args!("{indent}step {}: {}", step.id, step.command));
            notes.iter().for_each(|line| console.say(format_args!("{indent}  {line}")));
        }
    };
    for stage in &plan.stages {
        print_stage(console, stage);
        print_steps(&stage.id, "  ");
    }
    print_steps("", "");
    if plan.stages.is_empty() {
        print_batches(console, "", &plan.hosts, &plan.batches, &budget);
    }
    let absent =
        [("offline now", &plan.offline), ("draining now", &plan.draining), ("left out, being offline", &plan.left_out)];
    for (what, names) in absent.into_iter().filter(|(_, names)| !names.is_empty()) {
        console.say(format_args!("{what}: {}", words::list(names)));
    }
    for approval in &plan.approvals {
        let hosts = words::count(approval.hosts, "host");
        console.say(format_args!("needs approval of {}, for {hosts}", words::request(approval)));
    }
    let of_steps = plan.steps.iter().flat_map(|step| &step.hosts);
    let others = match BTreeSet::from_iter(of_steps.filter(|host| plan.hosts.binary_search(host).is_err())).len() {
        0 => String::new(),
        count => format!(", and {count} more that steps name for themselves"),
    };
    console.note(Tone::Dim, format_args!("a plan for {hosts}{others}; nothing ran"));
    Ok(())
}

/// For each step, the lines that say whether, where and how often it runs.
pub fn describe_steps(plan: &Plan, workflow: &Workflow) -> Vec<Vec<String>> {
    let describe = |(planned, step): (&PlannedStep, &Step)| {
        notes(step).into_iter().chain(placement(planned, !step.when.is_empty(), plan, &workflow.budget)).collect()
    };
    plan.steps.iter().zip(workflow.all_steps()).map(describe).collect()
}

fn print_stage(console: &Console, stage: &PlannedStage) {
    let needs =
        if stage.needs.is_empty() { "starts at once".into() } else { format!("needs {}", words::list(&stage.needs)) };
    console.say(format_args!("stage {} ({needs})", stage.id));
    if !stage.when.is_empty() {
        console.say(format_args!("  when {}", stage.when));
    }
    let hosts = words::list(&stage.hosts);
    if !stage.chosen_by.is_empty() {
        console.say(format_args!("  on what {} chooses among {hosts}", stage.chosen_by));
    } else if stage.any {
        console.say(format_args!("  on one of {hosts}"));
    }
    let are_known = stage.chosen_by.is_empty() && !stage.any && !stage.hosts.is_empty();
    print_batches(console, "  ", &stage.hosts, if are_known { &stage.batches } else { &[] }, &stage.budget);
}

fn print_batches(console: &Console, indent: &str, hosts: &[HostName], batches: &[u32], budget: &str) {
    let mut rest = hosts.iter();
    for (size, number) in batches.iter().zip(1..) {
        let names: Vec<_> = rest.by_ref().take(*size as usize).collect();
        let (size, names) = (words::count(size, "host"), words::list(&names));
        console.say(format_args!("{indent}batch {number} of {} ({size}): {names}", batches.len()));
    }
    if !budget.is_empty() {
        console.say(format_args!("{indent}budget {budget} may make the batches smaller, and so more"));
    }
}

/// What the step's own settings say of whether it runs, and of what it does.
fn notes(step: &Step) -> Vec<String> {
    let artifact = match &step.action {
        Action::Save(save) => Some(format!("as the artifact {}", save.name)),
        action => action.artifact().map(|name| format!("from the artifact {name}")),
    };
    let notes = [
        artifact,
        (!step.items.is_empty()).then(|| format!("for each of {}", words::count(step.items.len(), "item"))),
        (!step.when.is_empty()).then(|| format!("when {}", step.when)),
        step.until.map(|limit| format!("repeated until it succeeds, for up to {}", format_duration(limit))),
        step.ignore_errors.then(|| "its failure is ignored".to_owned()),
        deletes(step).then(|| "deletes whatever is in the destination, not in the source, and not excluded".to_owned()),
    ];
    notes.into_iter().flatten().collect()
}

/// When, where and how often a step runs. `budget` is that of a workflow with no stages.
fn placement(step: &PlannedStep, has_condition: bool, plan: &Plan, budget: &str) -> impl Iterator<Item = String> {
    let occasion = match step.phase {
        Phase::Rescue => Some("rescue: at once, on a host that fails"),
        Phase::Rollback => Some("rollback: after a failure or a cancel, on each host that was started"),
        Phase::OnFailure => Some("at the end, if anything failed"),
        Phase::Always => Some("at the end, in any case"),
        _ => None,
    };
    let stage = plan.stages.iter().find(|stage| stage.id == step.stage);
    let batches = stage.map_or(&plan.batches, |stage| &stage.batches).len();
    let has_budget = !stage.map_or(budget, |stage| &stage.budget).is_empty();
    let is_certain = step.phase == Phase::Steps
        && !has_condition
        && stage.is_none_or(|stage| stage.chosen_by.is_empty() && stage.when.is_empty());
    let times = match (step.jobs, is_certain) {
        (1, true) => "runs once".to_owned(),
        (1, false) => "runs at most once".to_owned(),
        (jobs, true) => format!("runs {jobs} times"),
        (jobs, false) => format!("runs at most {jobs} times"),
    };
    let repeats = step.per_batch && step.phase == Phase::Steps && stage.is_none_or(|stage| !stage.any);
    let times = match (repeats && batches > 1, repeats && batches > 0 && has_budget) {
        (false, false) => times,
        (true, false) => format!("{times}: AGAIN FOR EACH of the {batches} batches"),
        (_, true) => format!("{times} as planned: AGAIN FOR EACH batch, and the budget may make more"),
    };
    let lines = [
        occasion.map(str::to_owned),
        Some(times),
        (!step.hosts.is_empty()).then(|| format!("executed on {}", words::list(&step.hosts))),
        step.any.then(|| "on one of the hosts only".to_owned()),
        step.guarded.then(|| "guarded: a host ends the job when its lease runs out".to_owned()),
    ];
    lines.into_iter().flatten()
}

fn deletes(step: &Step) -> bool {
    matches!(&step.action, Action::Sync(sync) if sync.delete && !sync.dry_run)
}

pub async fn confirm(console: &Console, plan: &Plan) -> Result<(), Failure> {
    let total = plan.hosts.len();
    console.note(
        Tone::Plain,
        format_args!("the target matches {}", words::some_of(&plan.hosts, HOSTS_IN_QUESTION, total)),
    );
    ask(console, &format!("run on {total} hosts?")).await
}

/// Fails unless the person at the terminal says yes.
pub async fn ask(console: &Console, question: &str) -> Result<(), Failure> {
    let refusal = || Failure::new(Kind::Interrupted, "nothing ran; --yes skips this question");
    console.agrees(question).await?.then_some(()).ok_or_else(refusal)
}
