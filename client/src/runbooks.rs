//! Manages and starts runbooks.

use leasehand_proto::{Wire, v1};
use leasehand_types::limits::MAX_RUN_BYTES;
use prost::Message;

use crate::admin::settle;
use crate::error::decode;
use crate::parent::enclosing_run;
use crate::retry::{Effect, check_size};
use crate::runs::{request_id, submitted};
use crate::stubs::rpc;
use crate::{Client, Error, Invocation, Plan, Result, Runbook, RunbookStatus, Submission, Submitted};

impl Client {
    /// Adds a version of a runbook, unless its newest is the same.
    pub async fn put_runbook(&self, runbook: Runbook) -> Result<RunbookStatus> {
        let required = [runbook.required_features(), runbook.workflow.template_features()].concat();
        self.require(required, Effect::Change).await?;
        let request = v1::PutRunbookRequest { runbook: runbook.to_wire(), features: crate::features::known() };
        check_size("runbook", request.encoded_len(), MAX_RUN_BYTES)?;
        decode(self.session.unary(Effect::Change, request, rpc!(runbooks.put_runbook)).await?)
    }

    /// The newest version of every runbook, by name. A user with limits gets those that they may start or change.
    pub async fn runbooks(&self) -> Result<Vec<RunbookStatus>> {
        decode(self.session.pages(v1::ListRunbooksRequest::default(), rpc!(runbooks.list_runbooks)).await?)
    }

    /// The newest version of one runbook.
    pub async fn runbook(&self, name: &str) -> Result<RunbookStatus> {
        self.find_runbook(name, None).await
    }

    /// One of the versions that are kept of a runbook.
    pub async fn runbook_version(&self, name: &str, version: u32) -> Result<RunbookStatus> {
        self.find_runbook(name, Some(version)).await
    }

    /// Forgets a runbook and all its versions. Its live runs go on.
    pub async fn remove_runbook(&self, name: &str) -> Result<()> {
        let request = v1::RemoveRunbookRequest { name: name.into() };
        settle(self.session.unary(Effect::Change, request, rpc!(runbooks.remove_runbook)).await, true).map(drop)
    }

    /// Starts a run of a runbook, which any of its callers may. Repeats are as safe as those of [`submit`](Self::submit).
    ///
    /// ```no_run
    /// use leasehand_client::{Client, Invocation, Submission};
    ///
    /// # async fn example(client: Client) -> leasehand_client::Result<()> {
    /// let mut restart = Invocation::new("restart");
    /// restart.inputs.insert("host".into(), "web-1".into());
    /// let submitted = client.start(Submission::of_runbook(restart).key("alert-4711")).await?;
    /// client.wait(submitted.run).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn start(&self, submission: impl Into<Submission<Invocation>>) -> Result<Submitted> {
        let Submission { work, key, max_hosts, with_parent } = submission.into();
        // A viewer may not ask for a feature, and need not: a controller that knows this call knows parents too.
        let parent = enclosing_run().map(|run| v1::Parent { run: run.to_wire(), cancels_child: with_parent });
        let invocation = checked(work)?;
        let request = v1::StartRunbookRequest { invocation, key, request_id: request_id(), max_hosts, parent };
        submitted(&self.session.unary(Effect::Change, request, rpc!(runbooks.start_runbook)).await?)
    }

    /// Checks the start of a runbook, and says what it would do. Nothing runs.
    pub async fn plan_runbook(&self, invocation: Invocation) -> Result<Plan> {
        let request = v1::PlanRunbookRequest { invocation: checked(invocation)? };
        decode(self.session.unary(Effect::None, request, rpc!(runbooks.plan_runbook)).await?)
    }

    async fn find_runbook(&self, name: &str, version: Option<u32>) -> Result<RunbookStatus> {
        if name.is_empty() {
            return Err(Error::Invalid("a runbook's name cannot be empty".into()));
        }
        let request = v1::ListRunbooksRequest { name: name.into(), version };
        let mut found = self.session.pages(request, rpc!(runbooks.list_runbooks)).await?;
        decode(found.pop().ok_or_else(|| Error::malformed("it holds no runbook"))?)
    }
}

fn checked(invocation: Invocation) -> Result<Option<v1::Invocation>> {
    let wire: v1::Invocation = invocation.to_wire();
    check_size("request", wire.encoded_len(), MAX_RUN_BYTES)?;
    Ok(Some(wire))
}
