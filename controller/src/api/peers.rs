//! The `Peers` service: the leader's end of a gateway's link, and the relay of output, webhooks and ssh sessions.

use std::time::Duration;

use futures::StreamExt;
use leasehand_model::link::LeaderMessage;
use leasehand_model::request::RecordArtifact;
use leasehand_model::{ControllerId, HostName};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, peers_server::Peers};
use tonic::{Request, Response, Status, Streaming};

use super::response_sink::Streamed;
use super::{Answer, Api};
use crate::gateway::in_batches;

/// How long a link waits for this controller to finish loading, and to see the caller's registration.
const READY_WITHIN: Duration = Duration::from_secs(2);
const IDLE: Duration = Duration::from_secs(60);

#[tonic::async_trait]
impl Peers for Api {
    type LinkStream = Streamed<v1::Directives>;
    type ConverseStream = Streamed<v1::SshRequest>;

    async fn link(&self, request: Request<Streaming<v1::Notices>>) -> Answer<Self::LinkStream> {
        let mut inbound = request.into_inner();
        let ready = async {
            let first = inbound.message().await.ok()??;
            let gateway = ControllerId(first.controller);
            self.0.members.subscribe().wait_for(|members| members.controllers.contains_key(&gateway)).await.ok()?;
            let leader = self.0.leading.subscribe().wait_for(Option::is_some).await.ok()?.clone()?;
            Some((gateway, first, leader))
        };
        let ready = tokio::time::timeout(READY_WITHIN, ready).await.ok().flatten();
        let (gateway, first, leader) =
            ready.ok_or_else(|| Status::unavailable("this controller does not lead, or does not know the caller"))?;
        let leader_messages = leader.link(gateway).await?;
        self.stream(|sink| async move {
            let up = async {
                let mut next = Some(first);
                while let Some(mut batch) = next {
                    batch.notices.append(&mut batch.ignorable);
                    leader.notify(gateway, Wire::from_wire(batch.notices)?).await?;
                    next = inbound.message().await?;
                }
                Ok(())
            };
            let down = async {
                let mut batches = in_batches::<v1::Directive, LeaderMessage>(leader_messages, IDLE).boxed();
                while let Some(leader_messages) = batches.next().await {
                    sink.send(v1::Directives { directives: leader_messages }).await?;
                }
                Ok(())
            };
            tokio::select! {
                ended = up => ended,
                ended = down => ended,
            }
        })
    }

    async fn emit_webhook(&self, request: Request<v1::EmitRequest>) -> Answer<v1::EmitResponse> {
        self.emit_from(super::emit::WEBHOOK.to_owned(), request.into_inner()).await.map(Response::new)
    }

    async fn audit(&self, request: Request<v1::AuditRequest>) -> Answer<v1::Nothing> {
        self.audit_here(request.into_inner()).await.map(|()| Response::new(v1::Nothing {}))
    }

    async fn record_artifact(&self, request: Request<v1::Artifact>) -> Answer<v1::Nothing> {
        self.serve(RecordArtifact(Wire::from_wire(request.into_inner())?)).await?;
        Ok(Response::new(v1::Nothing {}))
    }

    async fn submit_ssh(&self, request: Request<v1::SubmitSshRequest>) -> Answer<v1::SubmitResponse> {
        self.submit_ssh_here(request.into_inner()).await
    }

    async fn abandon_ssh(&self, request: Request<v1::AbandonSshRequest>) -> Answer<v1::Nothing> {
        self.abandon_ssh_here(request.into_inner()).await
    }

    async fn converse(&self, request: Request<Streaming<v1::SshOutput>>) -> Answer<Self::ConverseStream> {
        self.join_rendezvous(None, request.into_inner()).await
    }

    async fn read_spool(&self, request: Request<v1::ReadSpoolRequest>) -> Answer<v1::SpoolAnswer> {
        let v1::ReadSpoolRequest { host, read } = request.into_inner();
        let answer = self.0.sessions.read_spool(&HostName::from_wire(host)?, read.unwrap_or_default()).await;
        answer.map(Response::new).ok_or_else(|| Status::unavailable("the host's stream is not here"))
    }
}
