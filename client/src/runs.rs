//! Submits, inspects and cancels runs.

use std::fmt::Display;

use leasehand_proto::v1::cancel_request::Which;
use leasehand_proto::{Wire, v1};
use leasehand_types::limits::MAX_RUN_BYTES;
use prost::Message;

use crate::error::decode;
use crate::retry::{Effect, check_size};
use crate::stubs::rpc;
use crate::{
    Client, Error, Explanation, Invocation, Job, LockStatus, Plan, Result, Run, RunFilter, RunId, Timestamp, Workflow,
};

/// A workflow, or the start of a runbook, with the conditions under which to accept it. A bare [`Workflow`] or
/// [`Invocation`] converts into one.
///
/// ```
/// use leasehand_client::{Step, Submission, Workflow};
///
/// let workflow = Workflow::new("role=db", Step::shell("backup-now"));
/// let submission = Submission::new(workflow).key("backup-2031-01-05").max_hosts(3);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Submission<Work = Workflow> {
    pub(crate) work: Work,
    pub(crate) key: String,
    pub(crate) max_hosts: u32,
    pub(crate) with_parent: bool,
}

/// A run that the cluster has accepted, and will not forget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Submitted {
    /// Its id.
    pub run: RunId,
    /// An earlier submission with the same key made it.
    pub existing: bool,
}

/// What [`Client::delete_output`] deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeletedOutput {
    /// The run.
    pub run: RunId,
    /// How much. It leaves out what an earlier try deleted, whose answer was lost.
    pub bytes: u64,
}

/// A cancel that the cluster has accepted. The jobs end soon after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cancelled {
    /// The run, if one was named.
    pub run: Option<RunId>,
    /// How many live runs were told to stop.
    pub count: u64,
    /// How many more were, because they are sessions of those or were submitted [with](Submission::with_parent) them.
    pub dependants: u64,
}

/// What [`Client::find_runs`] found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FoundRuns {
    /// The runs, newest first.
    pub runs: Vec<Run>,
    /// The search reached its limit of work here. Runs that were submitted earlier may match too.
    pub cut_short_at: Option<Timestamp>,
}

impl Submission {
    /// A submission with no key and no cap.
    pub fn new(workflow: Workflow) -> Submission {
        Submission::of(workflow)
    }
}

impl Submission<Invocation> {
    /// The start of a runbook, with no key and no cap.
    pub fn of_runbook(invocation: Invocation) -> Self {
        Submission::of(invocation)
    }
}

impl<Work> Submission<Work> {
    fn of(work: Work) -> Self {
        Submission { work, key: String::new(), max_hosts: 0, with_parent: false }
    }

    /// Submissions with one key make one run. The same key with other content is an [`Error::Conflict`].
    pub fn key(self, key: impl Into<String>) -> Self {
        Submission { key: key.into(), ..self }
    }

    /// Refuses the run if its target matches more hosts than this. Zero sets no cap.
    pub fn max_hosts(self, max_hosts: u32) -> Self {
        Submission { max_hosts, ..self }
    }

    /// Whether cancelling its [parent](crate#parents) cancels it too. Outside a job this has no effect.
    pub fn with_parent(self, with_parent: bool) -> Self {
        Submission { with_parent, ..self }
    }
}

impl From<Workflow> for Submission {
    fn from(workflow: Workflow) -> Submission {
        Submission::new(workflow)
    }
}

impl From<Invocation> for Submission<Invocation> {
    fn from(invocation: Invocation) -> Self {
        Submission::of_runbook(invocation)
    }
}

impl Client {
    /// Starts a run. With a [key](Submission::key), it is safe to call again even after [`Error::InDoubt`].
    pub async fn submit(&self, submission: impl Into<Submission>) -> Result<Submitted> {
        let Submission { work: workflow, key, max_hosts, with_parent } = submission.into();
        self.require_features(&workflow, Effect::Change).await?;
        let (workflow, parent) = (checked(workflow)?, self.parent_claim(with_parent).await?);
        let request = v1::SubmitRequest { workflow, key, request_id: request_id(), max_hosts, parent };
        submitted(&self.session.unary(Effect::Change, request, rpc!(runs.submit)).await?)
    }

    /// Checks a workflow and says what it would do. Nothing runs.
    pub async fn plan(&self, workflow: Workflow) -> Result<Plan> {
        self.require_features(&workflow, Effect::None).await?;
        let request = v1::PlanRequest { workflow: checked(workflow)? };
        decode(self.session.unary(Effect::None, request, rpc!(runs.plan)).await?)
    }

    /// A run as it stands.
    pub async fn run(&self, run: impl Display) -> Result<Run> {
        Ok(self.get_run(v1::GetRunRequest { run: run.to_string(), without_jobs: true }).await?.0)
    }

    /// A run as it stands, with all of its jobs.
    pub async fn run_with_jobs(&self, run: impl Display) -> Result<(Run, Vec<Job>)> {
        self.get_run(v1::GetRunRequest { run: run.to_string(), without_jobs: false }).await
    }

    /// What a run was submitted with. Its templates are as written, except those that shape the run.
    pub async fn workflow(&self, run: impl Display) -> Result<Workflow> {
        decode(
            self.session
                .unary(Effect::None, v1::GetWorkflowRequest { run: run.to_string() }, rpc!(runs.get_workflow))
                .await?,
        )
    }

    /// The newest runs that match, newest first: at most `limit`, or 50 if that is zero.
    pub async fn runs(&self, filter: RunFilter, limit: u32) -> Result<Vec<Run>> {
        Ok(self.find_runs(filter, limit).await?.runs)
    }

    /// The same, and says if the search was cut short. That takes a search by host or name, or a user with limits, to
    /// pass over 20,000 runs.
    pub async fn find_runs(&self, filter: RunFilter, limit: u32) -> Result<FoundRuns> {
        let needs_stages = needs_stages(&filter);
        let request = v1::ListRunsRequest { filter: filter.to_wire(), limit };
        let pages = self.session.pages(request, rpc!(runs.list_runs)).await?;
        // A viewer may not ask for a feature, so the answer itself shows whether the whole filter was understood.
        let end = pages.last().and_then(|page| page.end);
        if needs_stages && end.is_none() {
            return Err(Error::Protocol("the controller does not know this filter; upgrade it".into()));
        }
        let runs = pages.into_iter().flat_map(|page| page.runs).map(decode).collect::<Result<_>>()?;
        Ok(FoundRuns { runs, cut_short_at: end.and_then(|end| end.cut_short_at_ms).map(Timestamp) })
    }

    /// Lets a live run start no further batch or stage until it is [resumed](Client::resume), and gives its id.
    pub async fn pause(&self, run: impl Display) -> Result<RunId> {
        self.set_paused(&run.to_string(), true).await
    }

    /// Lets a paused run go on, and gives its id. For a run that has ended, see [`Rerun::resume`](crate::Rerun::resume).
    pub async fn resume(&self, run: impl Display) -> Result<RunId> {
        self.set_paused(&run.to_string(), false).await
    }

    /// Stops a run and kills its jobs. Its clean-up steps still run, unless it is cancelled a second time.
    pub async fn cancel(&self, run: impl Display) -> Result<Cancelled> {
        self.send_cancel(Which::Run(run.to_string()), false).await
    }

    /// Stops a run once its current batch has finished.
    pub async fn cancel_after_batch(&self, run: impl Display) -> Result<Cancelled> {
        self.send_cancel(Which::Run(run.to_string()), true).await
    }

    /// Stops every live run that matches. An empty filter is refused.
    pub async fn cancel_matching(&self, filter: RunFilter, after_batch: bool) -> Result<Cancelled> {
        if !needs_stages(&filter) {
            return self.send_cancel(Which::Filter(filter.to_wire()), after_batch).await;
        }
        // An older controller would drop a part of the filter, and cancel more than was meant. It refuses a search
        // too, but without saying why.
        self.require_stages(Effect::None).await?;
        self.send_cancel(Which::Search(filter.to_wire()), after_batch).await
    }

    /// Deletes what the blob store holds of a run's output, which readers then find marked as dropped. For admins.
    ///
    /// The last 2 KiB of a stream stay if they are in the job's record. A live run goes on, and may store more.
    pub async fn delete_output(&self, run: impl Display) -> Result<DeletedOutput> {
        let request = v1::DeleteOutputRequest { run: run.to_string() };
        let answer = self.session.unary(Effect::LengthyChange, request, rpc!(runs.delete_output)).await?;
        Ok(DeletedOutput { run: decode(answer.run)?, bytes: answer.bytes })
    }

    /// Says why a run's jobs wait, with one explanation for each distinct reason.
    pub async fn why(&self, run: impl Display) -> Result<(Run, Vec<Explanation>)> {
        let request = v1::ExplainRequest { run: run.to_string() };
        let answer = self.session.unary(Effect::None, request, rpc!(runs.explain)).await?;
        Ok((required(answer.run)?, decode(answer.explanations)?))
    }

    /// The locks that are held or wanted, by name.
    pub async fn locks(&self) -> Result<Vec<LockStatus>> {
        let pages = self.session.pages(v1::ListLocksRequest {}, rpc!(runs.list_locks)).await?;
        pages.into_iter().flat_map(|page| page.locks).map(decode).collect()
    }

    async fn get_run(&self, request: v1::GetRunRequest) -> Result<(Run, Vec<Job>)> {
        let mut pages = self.session.pages(request, rpc!(runs.get_run)).await?;
        let run = required(pages.first_mut().and_then(|page| page.run.take()))?;
        Ok((run, pages.into_iter().flat_map(|page| page.jobs).map(decode).collect::<Result<_>>()?))
    }

    async fn set_paused(&self, run: &str, paused: bool) -> Result<RunId> {
        let request = v1::SetPausedRequest { run: run.into(), paused };
        decode(self.session.unary(Effect::Change, request, rpc!(runs.set_paused)).await?.run)
    }

    async fn send_cancel(&self, which: Which, after_batch: bool) -> Result<Cancelled> {
        let effect = if matches!(which, Which::Run(_)) { Effect::Change } else { Effect::LengthyChange };
        let request = v1::CancelRequest { which: Some(which), after_batch, request_id: request_id() };
        let answer = self.session.unary(effect, request, rpc!(runs.cancel)).await?;
        let run = decode(Some(answer.run).filter(|run| !run.is_empty()))?;
        Ok(Cancelled { run, count: answer.cancelled, dependants: answer.dependants })
    }
}

/// Whether a filter has a part that the first release would ignore.
fn needs_stages(filter: &RunFilter) -> bool {
    let v1::RunFilter { host, since_ms, name, parent, derived_from, states: _, schedule: _, rule: _, user: _ } =
        filter.clone().to_wire();
    host.is_some() || since_ms.is_some() || !name.is_empty() || parent.is_some() || derived_from.is_some()
}

fn checked(workflow: Workflow) -> Result<Option<v1::Workflow>> {
    let wire: v1::Workflow = workflow.to_wire();
    check_size("workflow", wire.encoded_len(), MAX_RUN_BYTES)?;
    Ok(Some(wire))
}

pub(crate) fn submitted(answer: &v1::SubmitResponse) -> Result<Submitted> {
    Ok(Submitted { run: decode(answer.run.clone())?, existing: answer.existing })
}

fn required(run: Option<v1::Run>) -> Result<Run> {
    decode(run.ok_or_else(|| Error::malformed("it holds no run"))?)
}

/// Every try of one call carries the same id, by which the cluster knows a repeat.
pub(crate) fn request_id() -> String {
    let mut random = [0; 16];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut random)
        .expect("the system's random source works");
    hex::encode(random)
}
