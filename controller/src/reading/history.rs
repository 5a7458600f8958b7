//! Finds a run, wherever it is by now: in the store, or in the archive.
//!
//! Runs only ever move from the first to the second, so the store is always asked first.

use std::collections::BTreeMap;
use std::sync::Arc;

use leasehand_model::records::{Head, Key, LastRun, Record, RunRecord};
use leasehand_model::run::Execution;
use leasehand_model::{Attempt, AttemptId, HostName, JobState, Outcome, Run, RunId};
use tonic::Status;

use crate::layout;
use crate::node::Node;

/// A prefix too short to fix a run's number is looked for among this many of the latest runs,
const PREFIX_REACH: u64 = 1_000_000;
/// and in this many of their numbers that fit it.
const PREFIX_CANDIDATES: usize = 32;

impl Node {
    /// A user's latest manual submission, and their latest ssh session.
    pub async fn last_runs(&self, user: &str) -> Result<[Option<RunId>; 2], Status> {
        let last = async |name: String| match self.record(Key::LastRun(name)).await? {
            Some(Record::LastRun(last)) => Ok::<_, Status>(Some(last.run)),
            _ => Ok(None),
        };
        let (run, session) = tokio::try_join!(last(user.to_owned()), last(LastRun::sessions_of(user)))?;
        Ok([run, session])
    }

    /// The serial numbers of the latest runs whose ids may begin with `prefix`, newest first.
    pub async fn numbers_with_prefix(&self, prefix: &str) -> Result<Vec<u64>, Status> {
        let head = self.head().await?;
        let numbers =
            head.latest_runs(PREFIX_REACH).into_iter().flat_map(|among| RunId::numbers_with_prefix(prefix, among));
        let mut numbers = Vec::from_iter(numbers.filter(|number| *number <= head.run).take(PREFIX_CANDIDATES));
        numbers.dedup();
        Ok(numbers)
    }

    /// All of a run. Only a finished run is certain to be read consistently.
    pub async fn execution(&self, id: RunId) -> Result<Arc<Execution>, Status> {
        let (items, _) = self.store.list(layout::runs(id, id)).await?;
        let records = items.iter().map(layout::record).collect::<Result<Vec<_>, _>>()?;
        match Execution::gather(records).pop() {
            // A listing takes several reads, and the run may have been archived between them. Its progress record sorts
            // last, so the listing is trusted only if it ends with that.
            Some(execution) if items.last().is_some_and(|item| item.key == layout::key(&Key::Progress(id))) => {
                Ok(execution.into())
            }
            _ => self.archived(id).await,
        }
    }

    /// What was submitted, and whether the run has ended.
    pub async fn outline(&self, id: RunId) -> Result<(RunRecord, bool), Status> {
        match tokio::try_join!(self.record(Key::Run(id)), self.record(Key::Progress(id)))? {
            (Some(Record::Run(run)), Some(Record::Progress(_, progress))) => Ok((*run, progress.finished.is_some())),
            _ => Ok((self.archived(id).await?.record().clone(), true)),
        }
    }

    /// What was submitted, for an attempt that is known to exist. Each host of a wide run asks, and the record names
    /// them all, so it is not read for each.
    pub async fn run_of(&self, attempt: AttemptId) -> Result<Arc<RunRecord>, Status> {
        self.recent_runs.get_or_read(attempt.run, async { Ok(self.outline(attempt.run).await?.0) }).await
    }

    /// The users and groups that have been asked to approve a run.
    pub async fn approvers(&self, id: RunId) -> Result<Vec<String>, Status> {
        match self.record(Key::Progress(id)).await? {
            Some(Record::Progress(_, progress)) => Ok(progress.approvers),
            _ => Ok(self.archived(id).await?.progress().approvers.clone()),
        }
    }

    /// Whether a run's targets matched a host. It is false for a run that is past retention.
    pub async fn has_host(&self, id: RunId, host: &HostName) -> Result<bool, Status> {
        match self.record(Key::Run(id)).await? {
            Some(Record::Run(run)) => Ok(run.has_host(host)),
            _ => Ok(self.archive.has_host(id.number(), host).await?.unwrap_or(false)),
        }
    }

    pub async fn attempt(&self, id: AttemptId) -> Result<Attempt, Status> {
        let attempts = match self.record(Key::Job(id.run, id.job)).await? {
            Some(Record::Job(record)) => record.job.attempts,
            _ => self.archived(id.run).await?.attempts(id.job).to_vec(),
        };
        let found = attempts.into_iter().find(|attempt| attempt.id == id);
        let mut attempt = found.ok_or_else(|| Status::not_found(format!("there is no attempt {id}")))?;
        if attempt.state == JobState::Lost
            && let Some(Record::Late(late)) = self.record(Key::Late(id)).await?
        {
            attempt.late_result = Some(late.outcome);
        }
        Ok(attempt)
    }

    /// The results that arrived after their attempts were declared lost. The run may have been archived by then, so
    /// they are stored apart from it.
    pub async fn late_results(&self, run: RunId) -> Result<BTreeMap<AttemptId, Outcome>, Status> {
        let (items, _) = self.store.list(layout::late_results(run)).await?;
        let records = items.iter().map(layout::record).collect::<Result<Vec<_>, _>>()?;
        let late = |record| if let Record::Late(late) = record { Some((late.attempt, late.outcome)) } else { None };
        Ok(records.into_iter().filter_map(late).collect())
    }

    pub async fn head(&self) -> Result<Head, Status> {
        Ok(self.store.get(layout::HEAD).await?.as_ref().map(layout::head).transpose()?.unwrap_or_default())
    }

    /// A run that has left the store, without reading its jobs.
    pub async fn archived_summary(&self, id: RunId) -> Result<Run, Status> {
        self.archive.summaries(&[id.number()]).await?.pop().filter(|run| run.id == id).ok_or_else(|| no_such_run(id))
    }

    pub async fn run_numbered(&self, number: u64) -> Result<Option<RunId>, Status> {
        let first = self.store.range(&layout::run_numbered(number), 1, None).await?.items.pop();
        match first.as_ref().map(layout::record).transpose()? {
            Some(Record::Run(run)) => Ok(Some(run.id)),
            _ => Ok(self.archive.summaries(&[number]).await?.pop().map(|run| run.id)),
        }
    }

    async fn archived(&self, id: RunId) -> Result<Arc<Execution>, Status> {
        self.archive
            .run(id.number())
            .await?
            .filter(|execution| execution.record().id == id)
            .ok_or_else(|| no_such_run(id))
    }

    pub async fn record(&self, key: Key) -> Result<Option<Record>, Status> {
        Ok(self.store.get(&layout::key(&key)).await?.as_ref().map(layout::record).transpose()?)
    }
}

pub fn no_such_run(name: impl std::fmt::Display) -> Status {
    Status::not_found(format!("there is no run {name}, or it is past retention; `leasehand runs` lists them"))
}
