//! `leasehand run`: submits one command, after any plan or question, and follows it.

mod plan;
mod spec;
pub mod start;

use std::io::{self, IsTerminal};
use std::path::Path;

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Client, Content, Stream, Submission, Submitted, Workflow};

use self::spec::Spec;
use self::start::Start;
use super::Context;
use crate::exit::{Code, Failure, Kind};
use crate::follow::View;

/// A person at a terminal is asked before a run on more hosts than this.
const UNASKED_HOSTS: u32 = 50;
const SUBMISSION: &str = "Submission";

const USAGE: &str = "\
leasehand run <TARGET> [OPTIONS] -- <PROGRAM> [ARG]...
       leasehand run <TARGET> [OPTIONS] --shell <TEXT>";

const EXAMPLES: &str = "\
Examples:
  leasehand run all -- uptime
  leasehand run 'web-*&!web-3' --group --shell 'dpkg -l | grep openssl'
  leasehand run role=web --batch 1,25% --timeout 5m -- systemctl restart app
  leasehand run role=worker --any --lock repo --retries 3 --detach -- /usr/local/bin/reindex
  leasehand run @hosts.txt --stdin schema.sql --user postgres -- psql

D is a duration, such as 500ms, 30s or 1h30m. Ctrl-C cancels the run; a client that dies cancels nothing.";

/// Run a command on hosts, and follow its output
#[derive(clap::Args)]
#[command(override_usage = USAGE, after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    spec: Spec,
    /// Print only the run's id, and return
    #[arg(long, conflicts_with_all = ["group", "json_lines"], help_heading = SUBMISSION)]
    detach: bool,
    /// An idempotency key: submissions with one key make one run
    #[arg(long, value_name = "K", value_parser = NonEmptyStringValueParser::new(), help_heading = SUBMISSION)]
    key: Option<String>,
    /// Check the request and show its hosts and batches; run nothing
    #[arg(long, help_heading = SUBMISSION)]
    plan: bool,
    /// Do not ask at a terminal before running on more than 50 hosts
    #[arg(long, short, help_heading = SUBMISSION)]
    yes: bool,
    /// Refuse if the target matches more hosts than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = SUBMISSION)]
    max_hosts: Option<u32>,
    #[command(flatten)]
    pub view: View,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let mut workflow = args.spec.workflow()?;
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    if args.plan {
        start.prepare(plan::show(cx, &client, workflow, args.max_hosts)).await?;
        return Ok(Code::Success);
    }
    if let Some(path) = &args.spec.stdin {
        workflow.steps[0].stdin = Some(start.prepare(input(&client, path)).await?);
    }
    let submitted = submit(cx, &client, &mut start, &args, workflow).await?;
    start.see_through(&client, &submitted, (!args.detach).then_some(&args.view), args.spec.shell_hint()).await
}

async fn submit(
    cx: &Context,
    client: &Client,
    start: &mut Start<'_>,
    args: &Args,
    workflow: Workflow,
) -> Result<Submitted, Failure> {
    let key = args.key.as_deref().unwrap_or_default();
    let call = |cap| client.submit(Submission::new(workflow.clone()).key(key).max_hosts(cap));
    let attended = io::stdin().is_terminal() && cx.console.is_terminal(Stream::Stderr);
    if !attended || args.yes || args.max_hosts.is_some() || args.spec.any {
        return start.submit(call(args.max_hosts.unwrap_or(0))).await;
    }
    // Trying with the cap first spares every small run a second call.
    let refusal = match start.submit(call(UNASKED_HOSTS)).await {
        Err(failure) if failure.kind() == Kind::Full => failure,
        answer => return answer,
    };
    let plan = start.prepare(async { Ok(client.plan(workflow.clone()).await?) }).await?;
    if plan.hosts.len() <= UNASKED_HOSTS as usize {
        return Err(refusal);
    }
    start.prepare(plan::confirm(&cx.console, &plan)).await?;
    // Hosts that joined while the question stood were not agreed to.
    start.submit(call(plan.hosts.len() as u32)).await
}

async fn input(client: &Client, path: &Path) -> Result<Content, Failure> {
    if path != Path::new("-") {
        return Ok(client.content_from_file(path).await?);
    }
    // Opening /dev/stdin would fail on a socket, and rewind a file that is partly read.
    let copy = async {
        let file = tempfile::NamedTempFile::new()?;
        let mut writer = file.as_file().try_clone()?;
        tokio::task::spawn_blocking(move || io::copy(&mut io::stdin(), &mut writer)).await??;
        io::Result::Ok(file)
    };
    let refuse = |error| Failure::invalid(format!("cannot copy standard input to a temporary file: {error}"));
    Ok(client.content_from_file(copy.await.map_err(refuse)?.path()).await?)
}
