//! The `Approvals` service.

use futures::{StreamExt, TryStreamExt};
use leasehand_model::request::Decide;
use leasehand_model::{ApprovedRun, Review, RunId, Upload};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, approvals_server::Approvals};
use tonic::{Code, Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, SLICE};
use crate::uploads;

#[tonic::async_trait]
impl Approvals for Api {
    type ListApprovalsStream = Streamed<v1::ListApprovalsResponse>;
    type ReadUploadStream = Streamed<v1::ReadUploadResponse>;

    async fn list_approvals(&self, request: Request<v1::ListApprovalsRequest>) -> Answer<Self::ListApprovalsStream> {
        let (leader, rights) = (self.leader()?, Caller::of(&request)?.rights);
        self.stream(|sink| async move {
            let mut next = Some(RunId::default());
            while let Some(after) = next {
                let rights = rights.clone();
                let (runs, last) = leader.read(move |view| view.awaiting(&rights, after, SLICE)).await?;
                sink.send_pages(runs.to_wire(), |runs| v1::ListApprovalsResponse { runs }).await?;
                next = last;
            }
            Ok(())
        })
    }

    async fn review_run(&self, request: Request<v1::ReviewRunRequest>) -> Answer<v1::Review> {
        Ok(Response::new(self.review(&request.get_ref().run, &Caller::of(&request)?).await?.to_wire()))
    }

    async fn read_upload(&self, request: Request<v1::ReadUploadRequest>) -> Answer<Self::ReadUploadStream> {
        let (caller, v1::ReadUploadRequest { run, upload }) = (Caller::of(&request)?, request.into_inner());
        let (review, upload, blobs) = (self.review(&run, &caller).await?, Upload::from_wire(upload)?, &self.0.blobs);
        let mut workflows = std::iter::once(&review.workflow).chain(review.previous.as_ref().map(|run| &run.workflow));
        let mut is_used = workflows.clone().any(|workflow| workflow.uploads().any(|used| *used == upload));
        while let Some(workflow) = workflows.next().filter(|_| !is_used) {
            is_used = self.0.manifests.contents(blobs, workflow.trees().cloned().collect()).await?.contains(&upload);
        }
        if !is_used {
            return Err(Status::permission_denied(format!("run {} does not use that upload", review.run.id)));
        }
        self.send_upload(upload).await
    }

    async fn decide(&self, request: Request<v1::DecideRequest>) -> Answer<v1::Run> {
        let caller = Caller::of(&request)?;
        let v1::DecideRequest { run, digests, approve, reason } = request.into_inner();
        let run = self.open_run(&run, &caller).await?;
        // A run that never was gets another answer than one that has ended.
        self.summary(run).await?;
        self.serve(Decide { run, user: caller.name, approve, digests, reason }).await?;
        Ok(Response::new(self.summary(run).await?.to_wire()))
    }
}

impl Api {
    pub(super) async fn send_upload(&self, upload: Upload) -> Answer<Streamed<v1::ReadUploadResponse>> {
        let pieces = uploads::in_pieces(uploads::read(self.0.blobs.clone(), upload, 0..u64::MAX).await?);
        Ok(Response::new(pieces.map_ok(|data| v1::ReadUploadResponse { data }).boxed()))
    }

    async fn review(&self, run: &str, caller: &Caller) -> Result<Review, Status> {
        let (id, rights) = (self.open_run(run, caller).await?, caller.rights.clone());
        self.summary(id).await?;
        let (mut review, previous) = self.ask(move |view| view.review(&rights, id)).await?;
        if let Some(previous) = previous {
            match self.0.outline(previous).await {
                Ok((record, _)) => {
                    let mut run = ApprovedRun::default();
                    (run.id, run.hosts, run.workflow) = (record.id, record.all_hosts(), record.workflow);
                    review.previous = Some(run);
                }
                Err(status) if status.code() == Code::NotFound => {}
                Err(status) => return Err(status),
            }
        }
        Ok(review)
    }
}
