//! `leasehand run`: submits one command, after any plan or question, and follows it.

pub mod availability;
pub mod plan;
pub mod spec;
pub mod start;
pub mod submit;
pub mod work;

use std::io;
use std::path::Path;

use leasehand_client::{Client, Content, Workflow};

use self::spec::Spec;
use self::start::Start;
use self::submit::SubmitOptions;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;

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
    #[command(flatten)]
    pub submission: SubmitOptions,
    #[command(flatten)]
    pub view: View,
}

impl Args {
    /// What it submits, with its input uploaded.
    pub async fn work(&self, client: &Client) -> Result<Workflow, Failure> {
        let mut workflow = self.spec.workflow()?;
        if let Some(path) = &self.spec.stdin {
            workflow.steps[0].stdin = Some(input(client, path).await?);
        }
        Ok(workflow)
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let mut workflow = args.spec.workflow()?;
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    if args.submission.plan {
        return start.prepare(args.submission.show_plan(cx, &client, workflow)).await;
    }
    if let Some(path) = &args.spec.stdin {
        workflow.steps[0].stdin = Some(start.prepare(input(&client, path)).await?);
    }
    let submitted = args.submission.submit(cx, &client, &mut start, workflow).await?;
    start
        .follow_or_detach(&client, &submitted, (!args.submission.detach).then_some(&args.view), args.spec.shell_hint())
        .await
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
