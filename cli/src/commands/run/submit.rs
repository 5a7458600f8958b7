//! The options that say how a workflow is submitted, and the question before a wide run.

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Client, Submitted};

use super::plan;
use super::start::Start;
use super::work::{Override, Terms, Work};
use crate::console::Console;
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};

/// A person at a terminal is asked before a run on more hosts than this.
const UNASKED_HOSTS: u32 = 50;

#[derive(clap::Args)]
#[command(next_help_heading = "Submission")]
pub struct SubmitOptions {
    /// Print only the run's id, and return
    #[arg(long, conflicts_with_all = ["group", "json_lines", "poll"])]
    pub detach: bool,
    /// An idempotency key: submissions with one key make one run
    #[arg(long, value_name = "K", value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Check the request and show its hosts, batches and steps; run nothing
    #[arg(long)]
    pub plan: bool,
    /// Ask nothing at a terminal, such as before running on more than 50 hosts
    #[arg(long, short)]
    yes: bool,
    /// Refuse if the target matches more hosts than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_hosts: Option<u32>,
    /// In a job: cancel this run too if that job's run is cancelled
    #[arg(long)]
    with_parent: bool,
    #[command(flatten)]
    policies: Override,
}

impl SubmitOptions {
    pub async fn show_plan(&self, cx: &Context, client: &Client, work: impl Into<Work>) -> Result<Code, Failure> {
        plan::show(cx, client, work.into().with_override(&self.policies), self.max_hosts).await.map(|()| Code::Success)
    }

    /// Fails if there is a person to ask, and they do not say yes.
    pub async fn confirm(&self, console: &Console, question: &str) -> Result<(), Failure> {
        if self.may_ask(console) { plan::ask(console, question).await } else { Ok(()) }
    }

    /// Whether a person is at a terminal, and has not said `--yes`.
    pub fn may_ask(&self, console: &Console) -> bool {
        !self.yes && console.can_ask()
    }

    /// Submits with no question, however many hosts match.
    pub async fn submit_unasked(&self, client: &Client, work: impl Into<Work>) -> Result<Submitted, Failure> {
        let (key, max_hosts) = (self.key.as_deref().unwrap_or_default(), self.max_hosts.unwrap_or(0));
        let terms = Terms { key, max_hosts, with_parent: self.with_parent };
        Ok(work.into().with_override(&self.policies).submit(client, terms).await?)
    }

    pub async fn submit(
        &self,
        cx: &Context,
        client: &Client,
        start: &mut Start<'_>,
        work: impl Into<Work>,
    ) -> Result<Submitted, Failure> {
        let (work, key) = (work.into().with_override(&self.policies), self.key.as_deref().unwrap_or_default());
        let call = |max_hosts| work.clone().submit(client, Terms { key, max_hosts, with_parent: self.with_parent });
        if work.skips_offline() {
            start.expect_left_out_hosts();
        }
        if !self.may_ask(&cx.console) || self.max_hosts.is_some() || work.is_narrow() {
            return start.submit(call(self.max_hosts.unwrap_or(0))).await;
        }
        // Trying with the cap first spares every small run a second call.
        let refusal = match start.submit(call(UNASKED_HOSTS)).await {
            Err(failure) if failure.kind() == Kind::Full => failure,
            answer => return answer,
        };
        let plan = start.prepare(async { Ok(work.clone().plan(client).await?) }).await?;
        if plan.hosts.len() <= UNASKED_HOSTS as usize {
            return Err(refusal);
        }
        if !plan.steps.iter().all(|step| step.any) {
            start.prepare(plan::confirm(&cx.console, &plan)).await?;
        }
        // Hosts that joined while the question stood were not agreed to.
        start.submit(call(plan.hosts.len() as u32)).await
    }
}
