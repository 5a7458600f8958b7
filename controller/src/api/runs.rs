//! The `Runs` service.

use futures::StreamExt;
use futures::future::join_all;
use leasehand_model::request::{Pause, Submission};
use leasehand_model::run::Execution;
use leasehand_model::{AttemptId, Explanation, Job, JobKey, JobState, Run, RunId, Upload, Workflow};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, runs_server::Runs};
use prost::Message;
use tonic::{Code, Request, Response, Status, Streaming};

use super::auth::Caller;
use super::rerun::Rerun;
use super::response_sink::{ResponseSink, Streamed};
use super::submission::{key_hashes, request_hash};
use super::{Answer, Api, SLICE, refused, scope};
use crate::{reading, uploads};

const MAX_ASKED_UPLOADS: usize = 1_000;

#[tonic::async_trait]
impl Runs for Api {
    type GetRunStream = Streamed<v1::GetRunResponse>;
    type ListRunsStream = Streamed<v1::ListRunsResponse>;
    type ListLocksStream = Streamed<v1::ListLocksResponse>;
    type FollowStream = Streamed<v1::FollowResponse>;
    type ReadOutputStream = Streamed<v1::Chunk>;

    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Answer<v1::SubmitResponse> {
        let caller = Caller::of(&request)?;
        let user = caller.name.clone();
        let v1::SubmitRequest { workflow, key, request_id, max_hosts, parent } = request.into_inner();
        let key = key_hashes(&user, &key, || workflow.as_ref().map(Message::encode_to_vec).unwrap_or_default())?;
        let (workflow, request) = (Workflow::from_wire(workflow)?, request_hash(&user, &request_id));
        let after = self.awaited(&workflow.after, &caller).await?.map(|run| (run.id, run.state));
        self.check_uploads(&workflow, Some(&caller.rights)).await?;
        let submission = Submission { workflow, user, key, request, max_hosts, after, ..Default::default() };
        self.accept(self.with_parent(submission, parent, &caller).await?).await
    }

    async fn plan(&self, request: Request<v1::PlanRequest>) -> Answer<v1::PlanResponse> {
        let caller = Caller::of(&request)?;
        let workflow = Workflow::from_wire(request.into_inner().workflow)?;
        self.awaited(&workflow.after, &caller).await?;
        let plan = self.ask(move |view| view.plan(workflow, &caller.name)).await?;
        Ok(Response::new(plan.to_wire()))
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Answer<v1::SubmitResponse> {
        let caller = Caller::of(&request)?;
        let v1::RetryRequest { run, request_id, resume, parent, override_reason } = request.into_inner();
        self.rerun(&caller, &run, Rerun::Retry { resume }, &request_id, parent, override_reason).await
    }

    async fn roll_back(&self, request: Request<v1::RollBackRequest>) -> Answer<v1::SubmitResponse> {
        let caller = Caller::of(&request)?;
        let v1::RollBackRequest { run, request_id, stages, parent, override_reason } = request.into_inner();
        self.rerun(&caller, &run, Rerun::Rollback { stages }, &request_id, parent, override_reason).await
    }

    async fn set_paused(&self, request: Request<v1::SetPausedRequest>) -> Answer<v1::SetPausedResponse> {
        let (caller, v1::SetPausedRequest { run, paused }) = (Caller::of(&request)?, request.into_inner());
        let id = self.run_to_stop(&run, &caller).await?.id;
        self.serve(Pause { run: id, paused, user: caller.name }).await?;
        Ok(Response::new(v1::SetPausedResponse { run: id.to_wire() }))
    }

    async fn get_run(&self, request: Request<v1::GetRunRequest>) -> Answer<Self::GetRunStream> {
        let id = self.open_run(&request.get_ref().run, &Caller::of(&request)?).await?;
        let api = self.clone();
        self.stream(|sink| async move {
            if request.get_ref().without_jobs {
                return sink.send(v1::GetRunResponse { run: api.summary(id).await?.to_wire(), jobs: Vec::new() }).await;
            }
            api.send_run(id, sink).await
        })
    }

    async fn get_workflow(&self, request: Request<v1::GetWorkflowRequest>) -> Answer<v1::Workflow> {
        let caller = Caller::of(&request)?;
        let (mut run, _) = self.0.outline(self.open_run(&request.get_ref().run, &caller).await?).await?;
        if !self.authoriser(&caller).may_read_trigger(&run) {
            run.workflow.event.clear();
        }
        Ok(Response::new(run.workflow.to_wire()))
    }

    async fn list_runs(&self, request: Request<v1::ListRunsRequest>) -> Answer<Self::ListRunsStream> {
        self.list_runs_for(&Caller::of(&request)?, request.into_inner())
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Answer<v1::CancelResponse> {
        self.cancel_for(&Caller::of(&request)?, request.into_inner()).await.map(Response::new)
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Answer<v1::ExplainResponse> {
        let id = self.open_run(&request.get_ref().run, &Caller::of(&request)?).await?;
        let mut explanations = self.leader()?.read(move |view| view.explain(id)).await?;
        let (mut authoriser, mut roots) = (self.authoriser(&Caller::of(&request)?), Vec::new());
        for Explanation { chain, .. } in &mut explanations {
            // A lock's holder is named to everybody. What a closed run waits for in turn, or has printed, is not.
            let mut closed = None;
            for (index, wait) in chain.iter().enumerate() {
                if let Some(blocker) = wait.blockers.first()
                    && !authoriser.may_read_run(blocker.run).await?
                {
                    closed = Some(index);
                    break;
                }
            }
            match closed {
                Some(index) => {
                    chain.truncate(index + 1);
                    // It would be to cancel that run, which they may not.
                    chain[index].remedy.clear();
                }
                None => roots.extend(chain.last_mut().and_then(|wait| wait.blockers.first_mut())),
            }
        }
        join_all(roots.into_iter().map(|root| reading::add_last_line(&self.0, root))).await;
        Ok(Response::new(v1::ExplainResponse {
            run: self.summary(id).await?.to_wire(),
            explanations: explanations.to_wire(),
        }))
    }

    async fn list_locks(&self, request: Request<v1::ListLocksRequest>) -> Answer<Self::ListLocksStream> {
        let rights = Caller::of(&request)?.rights;
        if rights.sees_only_own_runs() {
            return Err(refused(rights.denied("sees only their own runs, and may not list locks")));
        }
        let leader = self.leader()?;
        self.stream(|sink| async move {
            for run_locks in [false, true] {
                let mut after = String::new();
                loop {
                    let locks = leader.read(move |view| view.locks(run_locks, &after, SLICE)).await?;
                    let Some(last) = locks.last() else { break };
                    after = last.name.clone();
                    sink.send_pages(locks.to_wire(), |locks| v1::ListLocksResponse { locks }).await?;
                }
            }
            Ok(())
        })
    }

    async fn follow(&self, request: Request<v1::FollowRequest>) -> Answer<Self::FollowStream> {
        let run = self.open_run(&request.get_ref().run, &Caller::of(&request)?).await?;
        self.resumable_stream(request, |request, sink| reading::follow_run(self.0.clone(), run, request, sink))
    }

    async fn read_output(&self, request: Request<v1::ReadOutputRequest>) -> Answer<Self::ReadOutputStream> {
        let authoriser = self.authoriser(&Caller::of(&request)?);
        let from = request.get_ref().from.clone().unwrap_or_default();
        authoriser.check(AttemptId::from_wire(from.attempt.clone())?.run).await?;
        self.resumable_stream(request, |request, sink| {
            reading::follow_output(self.0.clone(), from, request.follow, sink)
        })
    }

    async fn delete_output(&self, request: Request<v1::DeleteOutputRequest>) -> Answer<v1::DeleteOutputResponse> {
        let caller = Caller::of(&request)?;
        let run = self.open_run(&request.get_ref().run, &caller).await?;
        // In a task of its own, so that a client that goes does not leave a recorded deletion half done.
        let deleting = super::deletion::delete_output(self.0.clone(), run, caller.source());
        let deleting = tokio::spawn(scope::from(scope::address(), deleting));
        let bytes = deleting.await.map_err(|error| Status::internal(error.to_string()))??;
        Ok(Response::new(v1::DeleteOutputResponse { run: run.to_wire(), bytes }))
    }

    async fn upload(&self, request: Request<Streaming<v1::UploadRequest>>) -> Answer<v1::UploadResponse> {
        let (rights, mut messages) = (Caller::of(&request)?.rights, request.into_inner());
        let first = messages.message().await?.unwrap_or_default();
        let upload = Upload::from_wire(first.upload.clone())?;
        let bytes = futures::stream::iter([Ok(first)]).chain(messages).map(|message| uploads::bytes_of(message?));
        uploads::store_for(&self.0.blobs, &self.0.disks, &rights, &upload, bytes).await?;
        Ok(Response::new(v1::UploadResponse {}))
    }

    async fn find_missing(&self, request: Request<v1::FindMissingRequest>) -> Answer<v1::FindMissingResponse> {
        let rights = Caller::of(&request)?.rights;
        let asked: Vec<Upload> = Wire::from_wire(request.into_inner().uploads)?;
        if asked.len() > MAX_ASKED_UPLOADS {
            return Err(Status::invalid_argument(format!("ask about at most {MAX_ASKED_UPLOADS} uploads at once")));
        }
        let missing = uploads::touch_all_for(&self.0.blobs, &rights, asked.into_iter().collect()).await?;
        Ok(Response::new(v1::FindMissingResponse { missing: missing.to_wire(), takes_compressed: true }))
    }
}

impl Api {
    /// The run that a new one is to follow, if `after` names one.
    pub(super) async fn awaited(&self, after: &str, caller: &Caller) -> Result<Option<Run>, Status> {
        if after.is_empty() {
            return Ok(None);
        }
        let run = match self.open_submitted_run(after, caller).await {
            // A limited user gets one answer for a run that is closed and for none.
            Err(status)
                if caller.rights.is_limited() && matches!(status.code(), Code::NotFound | Code::PermissionDenied) =>
            {
                return Err(refused(caller.rights.denied(format_args!("has no run {after:.40} to follow"))));
            }
            other => other?,
        };
        Ok(Some(self.summary(run).await?))
    }

    pub(super) async fn summary(&self, id: RunId) -> Result<Run, Status> {
        match self.leader()?.read(move |view| view.run(id)).await? {
            Some(run) => Ok(run),
            None => self.0.archived_summary(id).await,
        }
    }

    /// A live run comes from the leader, which alone knows what its jobs wait for. It may end between two pages.
    async fn send_run(&self, id: RunId, sink: ResponseSink<v1::GetRunResponse>) -> Result<(), Status> {
        let (leader, mut from, mut first) = (self.leader()?, JobKey::default(), true);
        loop {
            let live =
                leader.read(move |view| Some((view.jobs(id, from, SLICE)?, first.then(|| view.run(id)).flatten())));
            let Some((jobs, run)) = live.await? else { break };
            let last = jobs.last().map(|job| job.key).filter(|_| Execution::is_full_page(&jobs, SLICE));
            self.send_jobs(&sink, run, jobs).await?;
            let Some(last) = last else { return Ok(()) };
            from = JobKey { item: last.item + 1, ..last };
            first = false;
        }
        let execution = self.0.execution(id).await?;
        loop {
            let jobs = execution.page(from, SLICE);
            let last = jobs.last().map(|job| job.key).filter(|_| Execution::is_full_page(&jobs, SLICE));
            self.send_jobs(&sink, first.then(|| execution.summary()), jobs).await?;
            let Some(last) = last else { return Ok(()) };
            from = JobKey { item: last.item + 1, ..last };
            first = false;
        }
    }

    async fn send_jobs(
        &self,
        sink: &ResponseSink<v1::GetRunResponse>,
        run: Option<Run>,
        mut jobs: Vec<Job>,
    ) -> Result<(), Status> {
        let mut lost: Vec<_> =
            jobs.iter_mut().flat_map(|job| &mut job.attempts).filter(|one| one.state == JobState::Lost).collect();
        if let Some(first) = lost.first() {
            let mut late = self.0.late_results(first.id.run).await?;
            lost.iter_mut().for_each(|attempt| attempt.late_result = late.remove(&attempt.id));
        }
        if run.is_some() {
            sink.send(v1::GetRunResponse { run: run.to_wire(), jobs: Vec::new() }).await?;
        }
        sink.send_pages(jobs.to_wire(), |jobs| v1::GetRunResponse { run: None, jobs }).await
    }
}
