//! `leasehand start`: starts a runbook, and follows its run.

mod prompt;

use leasehand_client::Invocation;
use leasehand_client::files::load_input_texts;

use self::prompt::Prompter;
use super::apply::{InputOptions, Timing};
use super::run::start::Start;
use super::run::submit::SubmitOptions;
use super::run::work::Work;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;
use crate::target;

const EXAMPLES: &str = "\
Examples:
  leasehand start restart --input host=web-1 --input service=nginx
  leasehand start release --inputs prod.yaml --plan
  leasehand start release --input version=1.10 --hosts env=staging --delay 2h --detach

It runs with the rights of the runbook's owner, and no option can widen it. On a terminal, it asks for missing inputs.
Ctrl-C cancels the run; a client that dies cancels nothing.";

/// Run a runbook, and follow its output
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The runbook; `leasehand runbook list` has those that there are
    name: String,
    #[command(flatten)]
    values: InputOptions,
    /// An earlier version, for the runbook's owner and admins [default: the newest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    version: Option<u32>,
    /// Only those of its hosts that also match this, in every stage
    #[arg(long, value_name = "TARGET")]
    hosts: Option<String>,
    /// Leave out the hosts that are offline now [default: as in the runbook]
    #[arg(long, value_name = "WHAT", value_parser = ["skip"])]
    offline: Option<String>,
    #[command(flatten)]
    timing: Timing,
    #[command(flatten)]
    pub submission: SubmitOptions,
    #[command(flatten)]
    pub view: View,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let (mut invocation, options) = (args.invocation()?, &args.submission);
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    let mut prompter = Prompter::new(&cx.console, &client);
    // Only a refusal leads to questions, so a start that has its inputs takes one call.
    let submitted = loop {
        let work = Work::Runbook(invocation.clone());
        let refusal = if options.plan {
            match start.prepare(options.show_plan(cx, &client, work)).await {
                Ok(code) => return Ok(code),
                Err(refusal) => refusal,
            }
        } else {
            match options.submit(cx, &client, &mut start, work).await {
                Ok(submitted) => break submitted,
                Err(refusal) => refusal,
            }
        };
        if !options.may_ask(&cx.console) || !Prompter::may_mend(&refusal) {
            return Err(refusal);
        }
        start.prepare(prompter.mend(&mut invocation, refusal)).await?;
    };
    start.follow_or_detach(&client, &submitted, (!options.detach).then_some(&args.view), None).await
}

impl Args {
    pub fn invocation(&self) -> Result<Invocation, Failure> {
        let mut invocation = Invocation::new(self.name.trim());
        invocation.version = self.version;
        invocation.inputs = self.values.inputs.as_ref().map(load_input_texts).transpose()?.unwrap_or_default();
        invocation.inputs.extend(self.values.input.iter().cloned());
        invocation.limit = self.hosts.as_deref().map(target::expand).transpose()?.unwrap_or_default();
        invocation.skip_offline = self.offline.is_some();
        invocation.delay = self.timing.delay.unwrap_or_default();
        invocation.after = self.timing.after.clone().unwrap_or_default();
        Ok(invocation)
    }
}
