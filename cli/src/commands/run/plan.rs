//! Shows what a submission would do, and asks before a wide one.

use leasehand_client::{Action, Client, Plan, Step, Workflow};

use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::{json, words};

const HOSTS_IN_QUESTION: usize = 10;

pub async fn show(cx: &Context, client: &Client, workflow: Workflow, max_hosts: Option<u32>) -> Result<(), Failure> {
    let (notes, deletes) = (notes(&workflow), Vec::from_iter(workflow.all_steps().map(deletes)));
    let (console, plan) = (&cx.console, client.plan(workflow).await?);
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
    for (step, notes) in plan.steps.iter().zip(notes) {
        console.say(format_args!("step {}: {}", step.id, step.command));
        notes.iter().for_each(|note| console.say(format_args!("  {note}")));
        if !step.hosts.is_empty() {
            console.say(format_args!("  executed on {}", words::list(&step.hosts)));
        }
        if step.any {
            console.say("  on one of the hosts only");
        }
        if step.guarded {
            console.say("  guarded: a host ends the job when its lease runs out");
        }
    }
    let mut rest = plan.hosts.iter();
    for (size, number) in plan.batches.iter().zip(1..) {
        let names: Vec<_> = rest.by_ref().take(*size as usize).collect();
        let (size, names) = (words::count(size, "host"), words::list(&names));
        console.say(format_args!("batch {number} of {} ({size}): {names}", plan.batches.len()));
    }
    if !plan.offline.is_empty() {
        console.say(format_args!("offline now: {}", words::list(&plan.offline)));
    }
    console.note(Tone::Dim, format_args!("a plan for {hosts}; nothing ran"));
    Ok(())
}

/// For each step, what decides whether and how often it runs, and whether it deletes.
fn notes(workflow: &Workflow) -> Vec<Vec<String>> {
    let (main, failure) = (workflow.steps.len(), workflow.on_failure.len());
    let of_step = |(index, step): (usize, &Step)| {
        let end = if index < main + failure { "at the end, if anything failed" } else { "at the end, in any case" };
        let notes = [
            (index >= main).then(|| end.to_owned()),
            (!step.items.is_empty()).then(|| format!("for each of {}", words::count(step.items.len(), "item"))),
            (!step.when.is_empty()).then(|| format!("when {}", step.when)),
            deletes(step)
                .then(|| "deletes whatever is in the destination, not in the source, and not excluded".to_owned()),
        ];
        notes.into_iter().flatten().collect()
    };
    workflow.all_steps().enumerate().map(of_step).collect()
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
    console.prompt(&format!("{question} [y/N] "));
    console.flush().await?;
    let line = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await;
    match line {
        Ok(Some(Ok(line))) if ["y", "yes"].contains(&line.trim().to_lowercase().as_str()) => Ok(()),
        _ => Err(Failure::new(Kind::Interrupted, "nothing ran; --yes skips this question")),
    }
}
