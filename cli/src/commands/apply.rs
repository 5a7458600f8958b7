//! `leasehand apply`: submits a workflow file, and follows it.

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_client::files::{Overrides, load_workflow};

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
    /// The workflow, in YAML or JSON
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,
    /// Give a value to one of its inputs; repeat for more
    #[arg(long, short, value_name = "K=V", value_parser = input)]
    input: Vec<(String, String)>,
    /// Only those of its hosts that also match this; its target, if it names none
    #[arg(long, value_name = "TARGET")]
    hosts: Option<String>,
    #[command(flatten)]
    submission: SubmitOptions,
    #[command(flatten)]
    pub view: View,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let mut overrides = args.input.iter().fold(Overrides::default(), |all, (name, value)| all.input(name, value));
    if let Some(hosts) = &args.hosts {
        overrides = overrides.hosts(target::expand(hosts)?);
    }
    let draft = load_workflow(&args.file, &overrides)?;
    trigger::warn(&cx.console, &draft.preview().warnings());
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    if args.submission.plan {
        return start.prepare(args.submission.show_plan(cx, &client, draft.preview())).await;
    }
    let workflow = start.prepare(async { Ok(client.freeze(draft).await?) }).await?;
    let submitted = args.submission.submit(cx, &client, &mut start, workflow).await?;
    start.follow_or_detach(&client, &submitted, (!args.submission.detach).then_some(&args.view), None).await
}

fn input(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, as in --input version=1.10")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}
