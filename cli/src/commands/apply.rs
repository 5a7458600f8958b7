//! `leasehand apply`: submits a workflow file, and follows it.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;
use clap::builder::NonEmptyStringValueParser;
use leasehand_client::files::{Draft, Overrides, load_workflow, read_workflow};
use leasehand_client::{Client, Workflow};
use leasehand_model::syntax::parse_duration;

use super::run::start::Start;
use super::run::submit::SubmitOptions;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;
use crate::{target, trigger};

const EXAMPLES: &str = "\
Examples:
  leasehand apply release.yaml --input version=1.10 --plan
  leasehand apply release.yaml --input version=1.10 --hosts env=staging --poll 30s
  leasehand apply release.yaml --inputs prod.yaml --offline skip --after last
  render-workflow | leasehand apply -

A workflow file:
  hosts: role=web
  batch: [1, 25%]
  inputs: {version: {required: true}}
  steps:
    - run: [/srv/app/install, \"{{ inputs.version }}\"]
    - shell: curl -fsS http://localhost/health | grep ok
      retries: 5

Ctrl-C cancels the run; a client that dies cancels nothing.";

/// Run a workflow file, and follow its output
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The workflow, in YAML or JSON; `-` reads it from standard input
    #[arg(value_hint = ValueHint::FilePath)]
    pub file: PathBuf,
    #[command(flatten)]
    values: InputOptions,
    /// Only those of its hosts that also match this, in every stage; its target, if it names none
    #[arg(long, value_name = "TARGET")]
    hosts: Option<String>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    pub submission: SubmitOptions,
    #[command(flatten)]
    pub view: View,
}

/// The values for a workflow's inputs, which `start` takes too.
#[derive(clap::Args)]
pub struct InputOptions {
    /// Give a value to one of its inputs; repeat for more
    #[arg(long, short, value_name = "K=V", value_parser = input)]
    pub input: Vec<(String, String)>,
    /// Take inputs from a YAML or JSON map; --input wins over it
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub inputs: Option<PathBuf>,
}

/// When a run may begin, which `start` takes too.
#[derive(clap::Args)]
pub struct Timing {
    /// Start no sooner than this
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub delay: Option<Duration>,
    /// Wait for that run to succeed
    #[arg(long, value_name = "RUN", value_parser = NonEmptyStringValueParser::new())]
    pub after: Option<String>,
}

/// Options that replace a key at the top of the file, or that no file has. A stage's own key still holds.
#[derive(clap::Args)]
struct Settings {
    /// Leave out the hosts that are offline now, or let their jobs fail [default: as in the file]
    #[arg(long, value_name = "WHAT", value_parser = ["skip", "fail"])]
    offline: Option<String>,
    /// Keep to this disruption budget, unless a stage names its own
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    budget: Option<String>,
    #[command(flatten)]
    timing: Timing,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let overrides = args.overrides()?;
    let draft = match args.file.as_os_str() == "-" {
        true => read_workflow(io::stdin(), &overrides)?,
        false => load_workflow(&args.file, &overrides)?,
    };
    let preview = args.settings.apply(draft.preview());
    trigger::warn(&cx.console, &preview.warnings());
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    if args.submission.plan {
        return start.prepare(args.submission.show_plan(cx, &client, preview)).await;
    }
    let workflow = start.prepare(args.work(&client, draft)).await?;
    let submitted = args.submission.submit(cx, &client, &mut start, workflow).await?;
    start.follow_or_detach(&client, &submitted, (!args.submission.detach).then_some(&args.view), None).await
}

impl Args {
    pub fn overrides(&self) -> Result<Overrides, Failure> {
        let mut overrides =
            self.values.input.iter().fold(Overrides::default(), |all, (name, value)| all.input(name, value));
        if let Some(path) = &self.values.inputs {
            overrides = overrides.inputs_file(path);
        }
        if let Some(hosts) = &self.hosts {
            overrides = overrides.hosts(target::expand(hosts)?);
        }
        Ok(overrides)
    }

    /// Uploads the draft's files, and gives what to submit.
    pub async fn work(&self, client: &Client, draft: Draft<Workflow>) -> Result<Workflow, Failure> {
        Ok(self.settings.apply(client.freeze(draft).await?))
    }
}

impl Settings {
    fn apply(&self, mut workflow: Workflow) -> Workflow {
        let Settings { offline, budget, timing: Timing { delay, after } } = self;
        workflow.skip_offline = offline.as_ref().map_or(workflow.skip_offline, |offline| offline == "skip");
        workflow.budget = budget.clone().unwrap_or(workflow.budget);
        workflow.delay = delay.unwrap_or_default();
        workflow.after = after.clone().unwrap_or_default();
        workflow
    }
}

fn input(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, as in --input version=1.10")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}
