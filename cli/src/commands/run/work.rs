//! What a command submits: a workflow of its own, or the start of a runbook.

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Client, Error, Invocation, Plan, Submission, Submitted, Workflow};

#[derive(Clone)]
pub enum Work {
    Workflow(Box<Workflow>),
    Runbook(Invocation),
}

/// The conditions under which the cluster is to accept it.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub key: &'a str,
    pub max_hosts: u32,
    pub with_parent: bool,
}

#[derive(clap::Args)]
pub struct Override {
    /// For admins: do without the approvals that policies ask for; the reason goes into the audit trail
    #[arg(id = "override", long = "override", value_name = "REASON", value_parser = NonEmptyStringValueParser::new())]
    reason: Option<String>,
}

impl Override {
    /// Empty if there is no override.
    pub fn reason(&self) -> &str {
        self.reason.as_deref().unwrap_or_default()
    }
}

impl From<Workflow> for Work {
    fn from(workflow: Workflow) -> Work {
        Work::Workflow(workflow.into())
    }
}

impl Work {
    pub fn with_override(mut self, given: &Override) -> Work {
        given.reason().clone_into(match &mut self {
            Work::Workflow(workflow) => &mut workflow.override_reason,
            Work::Runbook(invocation) => &mut invocation.override_reason,
        });
        self
    }

    /// Whether it is known here to leave out the hosts that are offline.
    pub fn skips_offline(&self) -> bool {
        match self {
            Work::Workflow(workflow) => {
                workflow.skip_offline || workflow.stages.iter().any(|stage| stage.skip_offline == Some(true))
            }
            Work::Runbook(invocation) => invocation.skip_offline,
        }
    }

    /// Whether it is known here that each step runs on one host only.
    pub fn is_narrow(&self) -> bool {
        matches!(self, Work::Workflow(workflow) if workflow.all_steps().all(|step| step.any))
    }

    pub async fn submit(self, client: &Client, terms: Terms<'_>) -> Result<Submitted, Error> {
        match self {
            Work::Workflow(workflow) => client.submit(terms.apply(Submission::new(*workflow))).await,
            Work::Runbook(invocation) => client.start(terms.apply(Submission::of_runbook(invocation))).await,
        }
    }

    pub async fn plan(self, client: &Client) -> Result<Plan, Error> {
        match self {
            Work::Workflow(workflow) => client.plan(*workflow).await,
            Work::Runbook(invocation) => client.plan_runbook(invocation).await,
        }
    }

    pub async fn workflow(self, client: &Client) -> Result<Workflow, Error> {
        Ok(match self {
            Work::Workflow(workflow) => *workflow,
            Work::Runbook(Invocation { runbook, version: Some(version), .. }) => {
                client.runbook_version(&runbook, version).await?.runbook.workflow
            }
            Work::Runbook(Invocation { runbook, .. }) => client.runbook(&runbook).await?.runbook.workflow,
        })
    }
}

impl Terms<'_> {
    fn apply<W>(self, submission: Submission<W>) -> Submission<W> {
        submission.key(self.key).max_hosts(self.max_hosts).with_parent(self.with_parent)
    }
}
