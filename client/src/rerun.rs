//! Starts a new run from one that has ended: its retry, or its rollback.

use std::fmt::Display;

use leasehand_proto::v1;

use crate::retry::Effect;
use crate::runs::{request_id, submitted};
use crate::stubs::rpc;
use crate::{Client, Result, Submitted};

/// Describes a new run that carries on from an ended one, or undoes it.
///
/// ```no_run
/// use leasehand_client::{Client, Rerun};
///
/// # async fn example(client: Client) -> leasehand_client::Result<()> {
/// let (submitted, _warnings) = client.rerun(Rerun::resume("last")).await?;
/// client.wait(submitted.run).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rerun {
    run: String,
    kind: Kind,
    with_parent: bool,
    override_reason: String,
}

#[derive(Clone, Debug)]
enum Kind {
    Retry { resume: bool },
    Rollback { stages: Vec<String> },
}

impl Rerun {
    /// Each host that failed or was not reached starts its stage again. Stages that succeeded are kept.
    pub fn retry(run: impl Into<String>) -> Rerun {
        Rerun {
            run: run.into(),
            kind: Kind::Retry { resume: false },
            with_parent: false,
            override_reason: String::new(),
        }
    }

    /// Each such host goes on from its failed step, with the outputs and artifacts of the steps before. One that was
    /// rolled back starts its stage again.
    pub fn resume(run: impl Into<String>) -> Rerun {
        Rerun { kind: Kind::Retry { resume: true }, ..Rerun::retry(run) }
    }

    /// Runs the `rollback` steps of these stages, or of all if none is given, last stage first.
    pub fn rollback(run: impl Into<String>, stages: &[String]) -> Rerun {
        Rerun { kind: Kind::Rollback { stages: stages.to_vec() }, ..Rerun::retry(run) }
    }

    /// As [`Submission::with_parent`](crate::Submission::with_parent).
    pub fn with_parent(self, with_parent: bool) -> Rerun {
        Rerun { with_parent, ..self }
    }

    /// As [`Workflow::override_reason`](crate::Workflow::override_reason). That of the earlier run is never kept.
    pub fn override_reason(self, reason: impl Into<String>) -> Rerun {
        Rerun { override_reason: reason.into(), ..self }
    }
}

impl Client {
    /// Starts a new run over the hosts on which an ended run failed, or that it did not reach.
    pub async fn retry(&self, run: impl Display) -> Result<Submitted> {
        Ok(self.rerun(Rerun::retry(run.to_string())).await?.0)
    }

    /// Starts a retry or a rollback. It also gives warnings, such as of a failed step that a retry may now skip.
    pub async fn rerun(&self, rerun: Rerun) -> Result<(Submitted, Vec<String>)> {
        let Rerun { run, kind, with_parent, override_reason } = rerun;
        let (request_id, parent) = (request_id(), self.parent_claim(with_parent).await?);
        let answer = match kind {
            Kind::Retry { resume } => {
                // An older controller would make a plain retry of it, and repeat steps that had succeeded.
                if resume {
                    self.require_stages(Effect::Change).await?;
                }
                let request = v1::RetryRequest { override_reason, run, request_id, resume, parent };
                self.session.unary(Effect::Change, request, rpc!(runs.retry)).await?
            }
            Kind::Rollback { stages } => {
                let request = v1::RollBackRequest { override_reason, run, request_id, stages, parent };
                self.session.unary(Effect::Change, request, rpc!(runs.roll_back)).await?
            }
        };
        Ok((submitted(&answer)?, answer.warnings))
    }
}
