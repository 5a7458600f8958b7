//! The `Runs` service.

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use leasehand_model::request::{Cancel, Submission};
use leasehand_model::run::Execution;
use leasehand_model::{AttemptId, Explanation, Job, JobKey, JobState, Run, RunFilter, RunId, Upload, Workflow};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, cancel_request::Which, runs_server::Runs};
use prost::Message;
use tonic::{Code, Request, Response, Status, Streaming};

use super::auth::Caller;
use super::response_sink::{ResponseSink, Streamed};
use super::submission::{key_hashes, request_hash};
use super::{Answer, Api, SLICE, refused, scope};
use crate::leadership::CallError;
use crate::{reading, uploads};

const DEFAULT_LIMIT: u32 = 50;
const MAX_LIMIT: u32 = 1_000_000;
/// A limited user's listing looks past this many runs of others, and no further.
const MAX_PASSED_OVER: usize = 20_000;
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
        let v1::SubmitRequest { workflow, key, request_id, max_hosts } = request.into_inner();
        let key = key_hashes(&user, &key, || workflow.as_ref().map(Message::encode_to_vec).unwrap_or_default())?;
        let (workflow, request) = (Workflow::from_wire(workflow)?, request_hash(&user, &request_id));
        let after = self.awaited(&workflow, &caller).await?.map(|run| (run.id, run.state));
        self.check_uploads(&workflow, Some(&caller.rights)).await?;
        self.accept(Submission { workflow, user, key, request, max_hosts, after, ..Default::default() }).await
    }

    async fn plan(&self, request: Request<v1::PlanRequest>) -> Answer<v1::PlanResponse> {
        let caller = Caller::of(&request)?;
        let workflow = Workflow::from_wire(request.into_inner().workflow)?;
        self.awaited(&workflow, &caller).await?;
        let plan = self.ask(move |view| view.plan(workflow, &caller.name)).await?;
        Ok(Response::new(plan.to_wire()))
    }

    async fn retry(&self, request: Request<v1::RetryRequest>) -> Answer<v1::SubmitResponse> {
        let caller = Caller::of(&request)?;
        let (user, v1::RetryRequest { run, request_id }) = (caller.name.clone(), request.into_inner());
        let request = request_hash(&user, &request_id);
        // A client repeats this call if its answer is lost. By then `last` means the run that the first call made, and
        // resolving it would retry the retry. So the request id is looked up first.
        let leader = self.leader()?;
        let (made, batches) =
            leader.read(move |view| (view.made_by(request), view.batches_that_may_have(request))).await?;
        if let Some(run) = made.or(self.0.archive.made_by(request, &batches).await?) {
            return Ok(Response::new(v1::SubmitResponse { run: run.to_wire(), existing: false }));
        }
        let execution = self.0.execution(self.open_submitted_run(&run, &caller).await?).await?;
        // The new run would be the caller's own, and they could read the event there.
        if !self.authoriser(&caller).may_read_trigger(execution.record()) {
            return Err(refused(
                caller.rights.denied("may not read the event that started this run, and so not retry it"),
            ));
        }
        let submission = execution.retry(false, &Default::default()).map_err(refused)?.submission;
        // The same files go to the same places, so the caller need not have them.
        self.check_uploads(&submission.workflow, None).await?;
        self.accept(Submission { user, request, ..submission }).await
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
        let caller = Caller::of(&request)?;
        let (mut authoriser, limited) = (self.authoriser(&caller), caller.rights.is_limited());
        let v1::ListRunsRequest { filter, limit } = request.into_inner();
        if limit > MAX_LIMIT {
            return Err(Status::invalid_argument(format!("a listing may have {MAX_LIMIT} runs")));
        }
        let (filter, mut left) =
            (RunFilter::from_wire(filter)?, if limit == 0 { DEFAULT_LIMIT } else { limit } as usize);
        let api = self.clone();
        self.stream(|sink| async move {
            let (mut before, mut passed_over) = (RunId::new(u64::MAX, u32::MAX), 0);
            while left > 0 && passed_over < MAX_PASSED_OVER {
                let wanted = if limited { SLICE } else { left.min(SLICE) };
                let (page, mut runs) = (api.page_of_runs(&filter, before, wanted).await?, Vec::new());
                let ended = page.len() < wanted;
                for run in page {
                    before = run.id;
                    if runs.len() == left {
                        break;
                    } else if authoriser.may_read_run(run.id).await? {
                        runs.push(run);
                    } else {
                        passed_over += 1;
                    }
                }
                left = if ended { 0 } else { left - runs.len() };
                sink.send_pages(runs.to_wire(), |runs| v1::ListRunsResponse { runs }).await?;
            }
            Ok(())
        })
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Answer<v1::CancelResponse> {
        let caller = Caller::of(&request)?;
        let (user, rights) = (caller.name.clone(), caller.rights.clone());
        let v1::CancelRequest { which, after_batch, request_id } = request.into_inner();
        let leader = self.leader()?;
        let (ids, named) = match which {
            Some(Which::Run(run)) => {
                let Run { id, user: owner, .. } = self.summary(self.resolve(&run, &caller).await?).await?;
                // An owner can stop a run even if one of its hosts has left their fleet.
                if owner != user {
                    self.authoriser(&caller).check(id).await?;
                }
                (vec![id], id.to_wire())
            }
            Some(Which::Filter(filter)) if filter != v1::RunFilter::default() => {
                let filter = RunFilter::from_wire(filter)?;
                let matching = leader.read(move |view| {
                    let mut ids = view.live_matching(&filter);
                    ids.retain(|id| !rights.is_limited() || view.may_cancel(&rights, *id));
                    ids
                });
                (matching.await?, String::new())
            }
            _ => {
                return Err(Status::invalid_argument("name a run to cancel, or give a filter such as --state pending"));
            }
        };
        let request = request_hash(&user, &request_id);
        // In a task of its own, so that a client that goes does not leave a wide cancel half done.
        let cancelling = tokio::spawn(async move {
            let mut cancelled = 0;
            for slice in ids.chunks(SLICE / 4) {
                let cancel = Cancel { runs: slice.to_vec(), user: user.clone(), after_batch, request };
                cancelled += leader.serve(cancel).await?.len();
            }
            Ok::<_, CallError>(cancelled as u64)
        });
        let cancelled = match cancelling.await {
            Ok(Ok(cancelled)) => cancelled,
            Ok(Err(fault @ CallError::Fault(_))) => return Err(fault.into()),
            // Earlier slices may have been cancelled, so the client must not be told that the call had no effect.
            _ => return Err(Status::unavailable("the leader has stepped down")),
        };
        Ok(Response::new(v1::CancelResponse { cancelled, run: named }))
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

    async fn list_locks(&self, _: Request<v1::ListLocksRequest>) -> Answer<Self::ListLocksStream> {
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
        let bytes = futures::stream::iter([Ok(first.data)]).chain(messages.map_ok(|message| message.data));
        uploads::store_for(&self.0.blobs, &self.0.disks, &rights, &Upload::from_wire(first.upload)?, bytes).await?;
        Ok(Response::new(v1::UploadResponse {}))
    }

    async fn find_missing(&self, request: Request<v1::FindMissingRequest>) -> Answer<v1::FindMissingResponse> {
        let rights = Caller::of(&request)?.rights;
        let asked: Vec<Upload> = Wire::from_wire(request.into_inner().uploads)?;
        if asked.len() > MAX_ASKED_UPLOADS {
            return Err(Status::invalid_argument(format!("ask about at most {MAX_ASKED_UPLOADS} uploads at once")));
        }
        let missing = uploads::touch_all_for(&self.0.blobs, &rights, asked.into_iter().collect()).await?;
        Ok(Response::new(v1::FindMissingResponse { missing: missing.to_wire() }))
    }
}

impl Api {
    async fn awaited(&self, workflow: &Workflow, caller: &Caller) -> Result<Option<Run>, Status> {
        if workflow.after.is_empty() {
            return Ok(None);
        }
        let run = match self.open_submitted_run(&workflow.after, caller).await {
            // A limited user gets one answer for a run that is closed and for none.
            Err(status)
                if caller.rights.is_limited() && matches!(status.code(), Code::NotFound | Code::PermissionDenied) =>
            {
                return Err(refused(caller.rights.denied(format_args!("has no run {:.40} to follow", workflow.after))));
            }
            other => other?,
        };
        Ok(Some(self.summary(run).await?))
    }

    async fn summary(&self, id: RunId) -> Result<Run, Status> {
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

    async fn page_of_runs(&self, filter: &RunFilter, before: RunId, limit: usize) -> Result<Vec<Run>, Status> {
        let asked = filter.clone();
        let mut runs = self.leader()?.read(move |view| view.runs(&asked, before, limit)).await?;
        // The archive can add nothing between runs whose numbers are consecutive.
        let unbroken = runs.len() == limit
            && runs.windows(2).all(|pair| pair[0].id.number() == pair[1].id.number() + 1)
            && runs[0].id.number() >= before.number().saturating_sub(1).min(self.0.head().await?.run);
        if !unbroken {
            runs.extend(self.0.archive.runs(filter, before, limit).await?);
            runs.sort_by_key(|run| std::cmp::Reverse(run.id));
            runs.dedup_by_key(|run| run.id);
            runs.truncate(limit);
        }
        Ok(runs)
    }
}
