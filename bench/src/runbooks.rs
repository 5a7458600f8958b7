//! Measures what runbooks, waiting approvals and notifiers cost, each against the same work without them.

use std::time::Duration;

use clap::ValueEnum;
use futures::{StreamExt, stream};
use leasehand_client::{Step, WaitKind};
use leasehand_tests::harness::{Cluster, unused_address};

use crate::measure::Target::AtMost;
use crate::measure::{Side, take_turns};

const NOTIFIERS: usize = 100;
const WAITING: usize = 10_000;
const PAUSE: Duration = Duration::from_millis(20);
const WORKFLOW: &str = r#"{hosts: "{{ inputs.host }}", steps: [{run: [/bin/echo, "ran-{{ inputs.service }}"]}],
  inputs: {host: {pattern: 'h[0-9]'}, service: {choices: [nginx, app]}}}"#;

#[derive(clap::Args)]
pub struct Args {
    /// Only these rows
    rows: Vec<Row>,
    /// Divide the numbers of rounds, notifiers and waiting runs by this, to try the benchmark itself
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=100))]
    shrink: u8,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    /// `start` of a runbook, against `apply` of its workflow
    Start,
    /// A command beside 100 notifiers and 10,000 runs that wait for approval, against one on an idle cluster
    Waiting,
}

pub async fn run(Args { rows, shrink }: Args) {
    let shrunk = |full: usize| full.div_ceil(shrink.into());
    for row in if rows.is_empty() { Row::value_variants() } else { &rows } {
        match row {
            Row::Start => start(shrunk(200)).await,
            Row::Waiting => waiting(shrunk(400), shrunk(NOTIFIERS), shrunk(WAITING)).await,
        }
    }
}

async fn start(rounds: usize) {
    let cluster = Cluster::start(1).await;
    add(&cluster, "runbook", format!("name: restart\nworkflow: {WORKFLOW}\n")).await;
    let (file, inputs) = (cluster.sandbox.write("workflow.yaml", WORKFLOW), ["--input=host=h1", "--input=service=app"]);
    let side = |verb, what: &str| Side::printing(verb, cluster.cli([verb, what]).args(inputs), "ran-app\n", 1);
    let sides = vec![side("start", "restart"), side("apply", &file)];
    take_turns("one step with two inputs", rounds, PAUSE, sides).await.ratio("start", "apply", AtMost(1.2));
}

/// Every notifier puts its condition to the end of each command. Every tenth also has all the requests for approval
/// to deliver, to a receiver that is down.
async fn waiting(rounds: usize, notifiers: usize, runs: usize) {
    let (idle, busy, nobody) = (Cluster::start(2).await, Cluster::start(2).await, unused_address());
    add(&busy, "policy", "{name: prod, hosts: h2, approve: {by: [group/sre]}}".into()).await;
    for number in 0..notifiers {
        let more = if number % 10 == 0 { ", run/*/approval_requested" } else { "" };
        let notifier = format!(
            "name: n{number}\nmatch: [run/*/finished, host/*/offline{more}]\n\
             when: event.data.state | default('') != 'succeeded'\nwebhook: {{url: 'http://{nobody}/'}}\n"
        );
        add(&busy, "notifier", notifier).await;
    }
    let submit = |_| busy.submit("h2", Step::exec(["/bin/true"]));
    let waiting: Vec<_> = stream::iter(0..runs).map(submit).buffered(256).collect().await;
    let sides = [("busy", &busy), ("idle", &idle)];
    let sides = sides
        .map(|(name, cluster)| Side::printing(name, cluster.cli(["run", "h1", "--", "/bin/echo", "ran"]), "ran\n", 1));
    take_turns("one command", rounds, PAUSE, sides.into()).await.ratio("busy", "idle", AtMost(1.1));
    for run in [waiting[0], waiting[runs - 1]] {
        let wait = busy.client.run(&run.to_string()).await.unwrap().waiting_for;
        assert_eq!(wait.map(|wait| wait.kind), Some(WaitKind::Approval));
    }
}

async fn add(cluster: &Cluster, noun: &str, definition: String) {
    cluster.cli([noun, "add", &cluster.sandbox.write("definition.yaml", definition)]).run().await.exits(0);
}
