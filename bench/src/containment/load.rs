//! The heaviest work that the limits admit, kept up for as long as something is measured beside it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use leasehand_client::{Client, Emission, Error, Rule, Run, RunState, Step, Workflow};
use leasehand_model::limits::{MAX_ITEMS, MAX_JOBS, MAX_RULES, MAX_TEMPLATE_FUEL, MAX_TEMPLATES_FUEL};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Scale;

/// The label `group` of the hosts on which the load runs.
pub const GROUP: &str = "load";
/// On this many hosts, the longest loop makes the largest run.
pub const HOSTS: usize = MAX_JOBS / MAX_ITEMS;
/// The first of them. They are the first simulated hosts of their cluster.
const ONE_HOST: &str = "sim-0";
/// How many runs of each of the three kinds [`Shape::Many`] keeps live.
const COPIES: usize = 10;
/// The events that come at once, and the pause before each further one. With every rule wanting every event, those
/// that follow are more than a controller deals with, so the backlog lasts.
const BURST: (usize, Duration) = (300, Duration::from_millis(50));
/// How often the load as a whole asks after a run.
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Shape {
    Inputs,
    Fuel,
    Skipped,
    Many,
    Rules,
}

/// Work that is ready to begin.
pub enum Load {
    /// Each is submitted again whenever its run has ended.
    Workflows(Vec<Workflow>),
    /// The rules have been added, and wait for events.
    Rules { rules: usize, events: usize },
}

/// Dropping it stops the supply of work.
pub struct Running {
    tasks: JoinSet<Result<(), Error>>,
    /// Jobs that have ended, or reactions that have been asked for.
    count: Arc<AtomicU64>,
    rules: usize,
}

impl Load {
    /// Also returns the load in words.
    pub async fn prepare(shape: Shape, client: &Client, scale: Scale) -> (Load, String) {
        let (items, jobs) = (scale.of(MAX_ITEMS), scale.of(MAX_ITEMS) * scale.of(HOSTS));
        let on_all = |mut workflow: Workflow| {
            workflow.hosts = format!("group={GROUP}");
            workflow
        };
        match shape {
            Shape::Inputs => {
                (Load::Workflows(vec![over_inputs(items)]), format!("a loop of {items} items over {items} inputs"))
            }
            Shape::Fuel => {
                let turns = most_turns(client, scale).await;
                let words = format!("{jobs} jobs whose templates each loop {turns} times");
                (Load::Workflows(vec![on_all(burning(items, turns))]), words)
            }
            Shape::Skipped => (Load::Workflows(vec![on_all(skipping(items))]), format!("a run of {jobs} skipped jobs")),
            Shape::Many => {
                let kinds = [over_inputs(items), burning(items, most_turns(client, scale).await), skipping(items)];
                let runs = Vec::from_iter(kinds.map(on_all).iter().cycle().take(3 * scale.of(COPIES)).cloned());
                let words = format!("{} runs at once, of {jobs} jobs each", runs.len());
                (Load::Workflows(runs), words)
            }
            Shape::Rules => {
                let (rules, events) = (scale.of(MAX_RULES), scale.of(BURST.0));
                add_rules(client, rules).await;
                (Load::Rules { rules, events }, format!("{rules} rules with a backlog of {events} events"))
            }
        }
    }

    pub fn start(self, client: &Client) -> Running {
        let mut running = Running { tasks: JoinSet::new(), count: Arc::default(), rules: 0 };
        match self {
            Load::Workflows(workflows) => {
                let pause = POLL * workflows.len() as u32;
                for workflow in workflows {
                    running.tasks.spawn(keep_running(client.clone(), workflow, pause, running.count.clone()));
                }
            }
            Load::Rules { rules, events } => {
                running.rules = rules;
                running.tasks.spawn(keep_emitting(client.clone(), events, running.count.clone()));
            }
        }
        running
    }
}

impl Running {
    /// Prints how much the controller did, so that a load that was refused or never began cannot pass for a harmless one.
    /// Returns how many of the load's clients gave up.
    pub async fn stop(mut self, client: &Client) -> usize {
        let errors = Vec::from_iter(std::iter::from_fn(|| self.tasks.try_join_next()?.unwrap().err()));
        self.tasks.shutdown().await;
        errors.iter().take(1).for_each(|error| println!("  the load was cut short: {error}"));
        let count = self.count.load(Ordering::Relaxed);
        if self.rules == 0 {
            println!("  {count} of its jobs ended meanwhile");
        } else {
            // Listing them all would count each one's backlog, which takes long.
            for name in [rule_name(0), rule_name(self.rules - 1)] {
                let status = client.rule(&name).await.unwrap();
                assert_eq!(status.failed, 0, "{}", status.last_error);
                println!("  {name} has reacted to {} of {count} events", status.started);
            }
        }
        errors.len()
    }
}

/// A loop over an input that lists `items` names. Each job's condition reads that input, and skips the job.
pub fn over_inputs(items: usize) -> Workflow {
    let mut workflow = beside_inputs(0, items);
    workflow.steps[0].items_from = "inputs.names".into();
    workflow
}

/// The same with a loop of its own, so that the items and the input's entries can vary apart.
pub fn beside_inputs(items: usize, entries: usize) -> Workflow {
    let mut workflow = looping(items);
    let names = Vec::from_iter((0..entries).map(|number| format!("package-name-{number}")));
    workflow.inputs.insert("names".into(), json!(names).to_string());
    workflow.steps[0].when = "item == inputs.names[0] ~ '-doc'".into();
    workflow
}

/// A loop whose condition skips every job.
pub fn skipping(items: usize) -> Workflow {
    let mut workflow = looping(items);
    workflow.steps[0].when = "item < 0".into();
    workflow
}

/// A loop whose jobs all run.
pub fn looping(items: usize) -> Workflow {
    let mut workflow = Workflow::new(ONE_HOST, Step::exec(["true", "{{ item }}"]));
    workflow.steps[0].items = (0..items).map(|item| item.to_string()).collect();
    // A controller that stalls may take the load's hosts for offline. That is reported, and must not end the load.
    (workflow.templates, workflow.wait_online) = (true, Duration::from_secs(3600));
    workflow
}

/// A loop whose jobs have as many templates as it takes to use a job's fuel. Each template reads the item and the
/// host, so that no job can use another's result.
fn burning(items: usize, turns: usize) -> Workflow {
    let template = format!("{{% for _ in range({turns}) %}}{{% if item == host.name %}}x{{% endif %}}{{% endfor %}}");
    let templates = std::iter::repeat_n(&*template, (MAX_TEMPLATES_FUEL / MAX_TEMPLATE_FUEL) as usize);
    let mut workflow = looping(items);
    workflow.steps[0].action = Step::exec(["true"].into_iter().chain(templates)).action;
    workflow
}

/// The most turns with which a job of [`burning`] succeeds, to within 1%. The engine decides what a turn costs.
async fn most_turns(client: &Client, scale: Scale) -> usize {
    let (mut fits, mut too_many) = (0, scale.of(MAX_TEMPLATE_FUEL as usize));
    while too_many - fits > (fits / 100).max(1) {
        let turns = fits.midpoint(too_many);
        match run_to_end(client, burning(1, turns), POLL, |_| {}).await {
            Ok(run) if run.state == RunState::Succeeded => fits = turns,
            _ => too_many = turns,
        }
    }
    assert!(fits > 0, "no job with these templates succeeds");
    fits
}

/// Asks after the run with `pause` in between, because following it would be a load of its own.
pub async fn run_to_end(
    client: &Client,
    workflow: Workflow,
    pause: Duration,
    mut seen: impl FnMut(&Run),
) -> Result<Run, Error> {
    let id = client.submit(workflow).await?.run.to_string();
    loop {
        sleep(pause).await;
        let run = client.run(&id).await?;
        seen(&run);
        if run.state.is_final() {
            return Ok(run);
        }
    }
}

async fn keep_running(client: Client, workflow: Workflow, pause: Duration, jobs: Arc<AtomicU64>) -> Result<(), Error> {
    loop {
        let mut counted = 0;
        let count = |run: &Run| {
            let ended =
                run.counts.iter().filter(|(state, _)| state.is_final()).map(|(_, count)| u64::from(count)).sum();
            jobs.fetch_add(ended - std::mem::replace(&mut counted, ended), Ordering::Relaxed);
        };
        let run = run_to_end(&client, workflow.clone(), pause, count).await?;
        assert_eq!(run.state, RunState::Succeeded, "{run:?}");
    }
}

async fn add_rules(client: &Client, rules: usize) {
    let add = |number| {
        let mut rule = Rule::default();
        (rule.name, rule.tag, rule.workflow) = (rule_name(number), "load".into(), skipping(1));
        client.put_rule(rule)
    };
    stream::iter(0..rules).map(add).buffer_unordered(32).try_collect::<Vec<_>>().await.unwrap();
}

fn rule_name(number: usize) -> String {
    format!("rule-{number}")
}

async fn keep_emitting(client: Client, burst: usize, events: Arc<AtomicU64>) -> Result<(), Error> {
    futures::future::try_join_all((0..burst).map(|_| client.emit(Emission::new("load")))).await?;
    events.store(burst as u64, Ordering::Relaxed);
    loop {
        sleep(BURST.1).await;
        client.emit(Emission::new("load")).await?;
        events.fetch_add(1, Ordering::Relaxed);
    }
}
