//! The `Runbooks` service.

use leasehand_model::request::{PutRunbook, RemoveRunbook, Submission};
use leasehand_model::{Invocation, Runbook};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, runbooks_server::Runbooks};
use prost::Message;
use tonic::{Request, Response};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::submission::{key_hashes, request_hash};
use super::{Answer, Api};

#[tonic::async_trait]
impl Runbooks for Api {
    type ListRunbooksStream = Streamed<v1::RunbookStatus>;

    async fn put_runbook(&self, request: Request<v1::PutRunbookRequest>) -> Answer<v1::RunbookStatus> {
        let Caller { name: user, rights, .. } = Caller::of(&request)?;
        let v1::PutRunbookRequest { runbook, features } = request.into_inner();
        let runbook = Runbook::from_wire(runbook)?;
        self.check_uploads(&runbook.workflow, Some(&rights)).await?;
        let status = *self.serve(PutRunbook { runbook, user, client_features: features }).await?;
        Ok(Response::new(status.to_wire()))
    }

    async fn list_runbooks(&self, request: Request<v1::ListRunbooksRequest>) -> Answer<Self::ListRunbooksStream> {
        let (leader, rights) = (self.leader()?, Caller::of(&request)?.rights);
        let v1::ListRunbooksRequest { name, version } = request.into_inner();
        if !name.is_empty() {
            // The audit trail sees only a call's headers, so a denial must come before the stream begins.
            let status = self.ask(move |view| view.runbook(&rights, &name, version)).await?;
            return self.stream(|sink| async move { sink.send(status.to_wire()).await });
        }
        let reader = rights.clone();
        let names = leader.read(move |view| view.runbook_names(&reader)).await?;
        self.stream(|sink| async move {
            for name in names {
                let rights = rights.clone();
                if let Ok(status) = leader.read(move |view| view.runbook(&rights, &name, None)).await? {
                    sink.send(status.to_wire()).await?;
                }
            }
            Ok(())
        })
    }

    async fn remove_runbook(&self, request: Request<v1::RemoveRunbookRequest>) -> Answer<v1::RemoveRunbookResponse> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        self.serve(RemoveRunbook { name, user }).await?;
        Ok(Response::new(v1::RemoveRunbookResponse {}))
    }

    async fn start_runbook(&self, request: Request<v1::StartRunbookRequest>) -> Answer<v1::SubmitResponse> {
        let caller = Caller::of(&request)?;
        let v1::StartRunbookRequest { invocation, key, request_id, max_hosts, parent } = request.into_inner();
        // The prefix keeps the content apart from every workflow's.
        let content =
            || [b"runbook ".to_vec(), invocation.as_ref().map(Message::encode_to_vec).unwrap_or_default()].concat();
        let (key, request) = (key_hashes(&caller.name, &key, content)?, request_hash(&caller.name, &request_id));
        let submission = Submission { key, request, max_hosts, ..self.invoked(invocation, &caller).await? };
        self.accept(self.with_parent(submission, parent, &caller).await?).await
    }

    async fn plan_runbook(&self, request: Request<v1::PlanRunbookRequest>) -> Answer<v1::PlanResponse> {
        let caller = Caller::of(&request)?;
        let submission = self.invoked(request.into_inner().invocation, &caller).await?;
        Ok(Response::new(self.ask(move |view| view.plan_submission(submission)).await?.to_wire()))
    }
}

impl Api {
    async fn invoked(&self, invocation: Option<v1::Invocation>, caller: &Caller) -> Result<Submission, tonic::Status> {
        let invocation = Invocation::from_wire(invocation)?;
        let after = self.awaited(&invocation.after, caller).await?.map(|run| (run.id, run.state));
        Ok(Submission { after, ..Submission::of_invocation(invocation, caller.name.clone()) })
    }
}
