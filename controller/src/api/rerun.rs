//! Makes a new run from one that has ended: its retry, or its rollback.

use leasehand_model::request::Submission;
use leasehand_model::run::{Aftermath, Execution, Retry};
use leasehand_model::{RunFilter, RunId};
use leasehand_proto::{Wire, v1};
use tonic::{Response, Status};

use super::auth::Caller;
use super::listing::after_all_runs;
use super::submission::request_hash;
use super::{Answer, Api, refused};

/// The runs that have come of one by resuming and rolling back. Its own rollbacks are read whole, to learn which hosts they
/// reached.
const MAX_DERIVED_RUNS: usize = 100;

/// What the new run is to do.
pub(super) enum Rerun {
    Retry { resume: bool },
    Rollback { stages: Vec<String> },
}

impl Api {
    pub(super) async fn rerun(
        &self,
        caller: &Caller,
        run: &str,
        rerun: Rerun,
        request_id: &str,
        parent: Option<v1::Parent>,
        override_reason: String,
    ) -> Answer<v1::SubmitResponse> {
        let request = request_hash(&caller.name, request_id);
        // A client repeats this call if its answer is lost. By then `last` means the run that the first call made, and
        // resolving it would retry the retry. So the request id is looked up first.
        if let Some(run) = self.made_by(request).await? {
            return Ok(Response::new(v1::SubmitResponse { run: run.to_wire(), existing: false, warnings: Vec::new() }));
        }
        let execution = self.0.execution(self.open_submitted_run(run, caller).await?).await?;
        // The leader holds the repetition of a runbook's run to that runbook's grant.
        if execution.record().mandate.runbook.is_none() {
            caller.rights.check_operator("retry or roll back any run but a runbook's").map_err(refused)?;
            self.authoriser(caller).check_control(execution.record().id).await?;
        } else if !caller.rights.started(execution.record())
            && (matches!(rerun, Rerun::Rollback { .. }) || execution.rollback_origin() != execution.record().id)
        {
            caller.rights.check_operator("roll back another user's run").map_err(refused)?;
        }
        // The new run would be the caller's own, and they could read the event there.
        if !self.authoriser(caller).may_read_trigger(execution.record()) {
            let why = "may not read the event that started this run, and so not retry it or roll it back";
            return Err(refused(caller.rights.denied(why)));
        }
        let aftermath = self.aftermath(&execution).await?;
        let (mut submission, warnings) = match rerun {
            Rerun::Retry { resume } => {
                let Retry { submission, warnings } = execution.retry(resume, &aftermath).map_err(refused)?;
                (submission, warnings)
            }
            Rerun::Rollback { stages } => {
                (execution.rollback(&stages, &aftermath).map_err(refused)?, execution.rollback_warnings())
            }
        };
        submission.workflow.override_reason = override_reason;
        // The same files go to the same places, so the caller need not have them.
        self.check_uploads(&submission.workflow, None).await?;
        self.check_artifacts(&submission).await?;
        let submission = Submission { user: caller.name.clone(), request, ..submission };
        let answer = self.accept(self.with_parent(submission, parent, caller).await?).await?;
        Ok(answer.map(|answer| v1::SubmitResponse { warnings, ..answer }))
    }

    pub(super) async fn made_by(&self, request: u64) -> Result<Option<RunId>, Status> {
        let leader = self.leader()?;
        let (made, batches) =
            leader.read(move |view| (view.made_by(request), view.batches_that_may_have(request))).await?;
        Ok(made.or(self.0.archive.made_by(request, &batches).await?))
    }

    /// What has become of a run's hosts since its own records were closed.
    async fn aftermath(&self, execution: &Execution) -> Result<Aftermath, Status> {
        let mut aftermath = Aftermath::default();
        for run in execution.runs_with_lost_attempts() {
            aftermath.late.extend(self.0.late_results(run).await?);
        }
        if !execution.can_roll_back() {
            return Ok(aftermath);
        }
        let origin = execution.rollback_origin();
        let (mut unvisited, mut count) = (vec![origin], 0);
        while let Some(id) = unvisited.pop() {
            let mut filter = RunFilter::default();
            filter.derived_from = Some(id);
            let derived = self.page_of_runs(&filter, after_all_runs(), MAX_DERIVED_RUNS + 1).await?;
            count += derived.len();
            if count > MAX_DERIVED_RUNS {
                return Err(Status::resource_exhausted(format!(
                    "run {origin} has been resumed and rolled back more than {MAX_DERIVED_RUNS} times; submit a new run"
                )));
            }
            for run in derived.into_iter().rev() {
                if run.rolls_back == Some(origin) {
                    aftermath.rollbacks.push(self.0.execution(run.id).await?);
                } else {
                    unvisited.extend(run.resumes.map(|_| run.id));
                    aftermath.successors.push(run);
                }
            }
        }
        Ok(aftermath)
    }
}
