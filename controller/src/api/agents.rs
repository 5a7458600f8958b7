//! The `Agents` service. A host can speak only of the attempts that it was given.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use leasehand_model::limits::MAX_OUTPUT_CHUNK;
use leasehand_model::link::{FromAgent, Hello, Report, ToAgent};
use leasehand_model::{Attempt, AttemptId, Chunk, HostName, Outcome, SessionId, Stream, Upload};
use leasehand_proto::v1::{self, agent_message, agents_server::Agents, gateway_message::Body};
use leasehand_proto::{Build, Wire};
use tokio::sync::oneshot;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api};
use crate::gateway::{Outbound, check_receipt, receipt};
use crate::node::Node;
use crate::pki::Peer;
use crate::{reading, uploads};

const ATTACH_WITHIN: Duration = Duration::from_secs(10);
/// How long an agent waits for a controller that has only just started.
const REGISTERED_WITHIN: Duration = Duration::from_millis(500);

#[tonic::async_trait]
impl Agents for Api {
    type LinkStream = Streamed<v1::GatewayMessage>;
    type ConverseStream = Streamed<v1::SshRequest>;
    type DownloadStream = Streamed<v1::DownloadResponse>;
    type SaveArtifactStream = Streamed<v1::SaveArtifactResponse>;

    async fn link(&self, request: Request<Streaming<v1::AgentMessage>>) -> Answer<Self::LinkStream> {
        let (caller, node) = (Caller::of(&request)?, self.0.clone());
        let (host, renew_at) = (caller.host()?, renewal_time(&node, &request));
        let via = request.extensions().get::<Peer>().map(|peer| peer.via.to_vec()).unwrap_or_default();
        let relayed = !via.is_empty();
        let mut inbound = request.into_inner();
        let first = tokio::time::timeout(ATTACH_WITHIN, inbound.message()).await.unwrap_or(Ok(None))?;
        let Some(agent_message::Body::Attach(attach)) = first.and_then(|message| message.body) else {
            return Err(Status::invalid_argument("a link must begin with an attach"));
        };
        let agent = Build { release: &attach.version, oldest: attach.oldest_protocol, newest: attach.protocol };
        let protocol = agent.agree("the agent", Build::OURS, "the controller").map_err(Status::permission_denied)?;
        let mut registration = node.registration.subscribe();
        if tokio::time::timeout(REGISTERED_WITHIN, registration.wait_for(|registration| registration.in_touch))
            .await
            .is_err()
        {
            return Err(Status::unavailable("the controller cannot reach its store"));
        }
        check_receipt(&node, &host, &attach.receipt).await?;

        let hello = Box::new(Hello { via, ..Wire::from_wire(attach.hello)? });
        let (session, outbound) = node.sessions.open(host.clone(), caller.key, hello);
        let (alive, ended) = oneshot::channel::<()>();
        node.spawn(listen(node.clone(), host.clone(), session, Box::new(inbound), ended));
        let messages = ReceiverStream::new(outbound).map(move |message| {
            // The listener ends when the response does.
            let _ = &alive;
            let body = Some(encode(&node, &host, renew_at, relayed, protocol, *message)?);
            let wall_ms = Some(crate::clock::timestamp(SystemTime::now()).0);
            Ok(v1::GatewayMessage { body, wall_ms, redial_ms: node.sessions.redial_spread().as_millis() as u32 })
        });
        Ok(Response::new(messages.boxed()))
    }

    async fn emit(&self, request: Request<v1::EmitRequest>) -> Answer<v1::EmitResponse> {
        let host = Caller::of(&request)?.host()?;
        self.0.emit_limiter.admit(&host, request.get_ref().data.len()).await?;
        self.emit_from(format!("host/{host}"), request.into_inner()).await.map(Response::new)
    }

    async fn put_output(&self, request: Request<v1::Chunk>) -> Answer<v1::PutOutputResponse> {
        let (host, chunk) = (Caller::of(&request)?.host()?, Chunk::from_wire(request.into_inner())?);
        let attempt = self.check_owner(&host, chunk.attempt).await?;
        reading::accept_chunk(&self.0, &attempt, chunk).await?;
        Ok(Response::new(v1::PutOutputResponse {}))
    }

    async fn pipe_output(&self, request: Request<v1::PipeOutputRequest>) -> Answer<v1::PipeOutputResponse> {
        let (host, node) = (Caller::of(&request)?.host()?, &self.0);
        let v1::PipeOutputRequest { chunk, compressed, after, outcome, other_stored } = request.into_inner();
        let mut chunk = Chunk::from_wire(chunk.unwrap_or_default())?;
        let (id, stream, outcome) = (chunk.attempt, chunk.stream, outcome.map(Outcome::from_wire).transpose()?);
        let _room = after.map(|_| node.pipelines.admit_early()).transpose()?;
        let attempt = self.check_owner(&host, id).await?;
        // A chunk stays compressed while it waits, which takes less memory.
        if let Some(after) = after {
            node.output_quotas.await_turn(&attempt, stream, after).await?;
        }
        if let Some(compressed) = compressed {
            let expanded = compressed.expand(MAX_OUTPUT_CHUNK);
            chunk.data = expanded.map_err(|error| Status::invalid_argument(error.to_string()))?;
        }
        reading::accept_chunk(node, &attempt, chunk).await?;
        let other = if stream == Stream::Stdout { Stream::Stderr } else { Stream::Stdout };
        if let Some(outcome) = outcome.filter(|_| node.output_quotas.stored(id, other) >= other_stored) {
            node.sessions.handle_report(&host, Report { attempt: id, outcome }).await;
        }
        Ok(Response::new(v1::PipeOutputResponse { window: node.pipelines.window(id, stream) }))
    }

    async fn answer_read(&self, request: Request<v1::SpoolAnswer>) -> Answer<v1::AnswerReadResponse> {
        self.0.sessions.handle_answer(&Caller::of(&request)?.host()?, request.into_inner());
        Ok(Response::new(v1::AnswerReadResponse {}))
    }

    async fn converse(&self, request: Request<Streaming<v1::SshOutput>>) -> Answer<Self::ConverseStream> {
        self.join_rendezvous(Some(Caller::of(&request)?.host()?), request.into_inner()).await
    }

    async fn certify_play(&self, request: Request<v1::CertifyPlayRequest>) -> Answer<v1::Certificate> {
        self.certify_play_for(Caller::of(&request)?.host()?, request.into_inner()).await
    }

    async fn download(&self, request: Request<v1::DownloadRequest>) -> Answer<Self::DownloadStream> {
        let host = Caller::of(&request)?.host()?;
        let v1::DownloadRequest { attempt, upload, offset, entries, takes_compressed, signature } =
            request.into_inner();
        let (attempt, upload) = (AttemptId::from_wire(attempt)?, Upload::from_wire(upload)?);
        self.check_owner(&host, attempt).await?;
        let record = self.0.run_of(attempt).await?;
        let step = record.workflow.all_steps().nth(attempt.job.step as usize);
        let step = step.map(|step| step.for_item(attempt.job.item as usize));
        let is_used = match step.as_ref().map(|step| (step, step.action.artifact())) {
            Some((_, Some(artifact))) => self.is_artifact(&record, artifact, &upload).await?,
            Some((step, None)) => {
                let is_tree = step.trees().contains(&&upload);
                step.uploads().any(|needed| *needed == upload) && (entries.is_empty() || is_tree)
            }
            None => false,
        };
        if !is_used {
            return Err(Status::permission_denied(format!("attempt {attempt} does not use that upload")));
        }
        let blobs = self.0.blobs.clone();
        let parts = if entries.is_empty() {
            uploads::read(blobs, upload, offset..u64::MAX).await?.boxed()
        } else {
            let manifest = self.0.manifests.get(&blobs, &upload).await?;
            uploads::read_entries(blobs, &manifest, &entries, offset)?.boxed()
        };
        Ok(Response::new(uploads::download(parts, takes_compressed, signature, offset)?.boxed()))
    }

    async fn save_artifact(
        &self,
        request: Request<Streaming<v1::SaveArtifactRequest>>,
    ) -> Answer<Self::SaveArtifactStream> {
        self.take_artifact(Caller::of(&request)?.host()?, request.into_inner()).await
    }
}

impl Api {
    pub(super) async fn check_owner(&self, host: &HostName, attempt: AttemptId) -> Result<Attempt, Status> {
        let found = self.0.attempt(attempt).await?;
        if found.host != *host {
            return Err(Status::permission_denied(format!("attempt {attempt} was not given to host {host}")));
        }
        Ok(found)
    }
}

/// Feeds what an agent sends to the gateway, until either end closes the stream.
async fn listen(
    node: Arc<Node>,
    host: HostName,
    session: SessionId,
    mut inbound: Box<Streaming<v1::AgentMessage>>,
    ended: oneshot::Receiver<()>,
) {
    let feed = async {
        loop {
            // Each host has such a task, so none keeps a message in its large proto form while it waits.
            let for_gateway = match inbound.message().await {
                Ok(Some(message)) => decode(&node, &host, message),
                _ => break,
            };
            if let Some(message) = for_gateway {
                node.sessions.handle_message(session, message).await;
            }
        }
    };
    tokio::select! {
        () = feed => {}
        _ = ended => {}
    }
    node.sessions.handle_closed(session);
}

/// None for a message that is not the gateway's. An answer goes straight to its reader.
fn decode(node: &Node, host: &HostName, message: v1::AgentMessage) -> Option<FromAgent> {
    match message.body? {
        agent_message::Body::Heartbeat(beat) => Some(FromAgent::Heartbeat(beat)),
        agent_message::Body::Report(report) => {
            let report = Wire::from_wire(report);
            report
                .inspect_err(|error| tracing::warn!(%host, "a report cannot be read: {error}"))
                .ok()
                .map(FromAgent::Report)
        }
        agent_message::Body::Facts(changed) => Some(FromAgent::Facts(changed.facts)),
        agent_message::Body::Answer(answer) => {
            node.sessions.handle_answer(host, answer);
            None
        }
        agent_message::Body::Attach(_) => None,
    }
}

fn encode(
    node: &Node,
    host: &HostName,
    renew_at: SystemTime,
    relayed: bool,
    protocol: u32,
    message: Outbound,
) -> Result<Body, Status> {
    // A host behind a relay would waste its lease on addresses that it cannot reach.
    let reachable = |controllers| if relayed { Vec::new() } else { controllers };
    Ok(match message {
        Outbound::Control(ToAgent::Welcome(welcome)) => Body::Attached(v1::Attached {
            receipt: receipt(node, host, welcome.epoch),
            welcome: welcome.to_wire(),
            pipes_output: true,
            protocol,
            renew_in_ms: renew_at.duration_since(SystemTime::now()).unwrap_or_default().to_wire(),
            controllers: reachable(node.members.borrow().addresses()),
        }),
        Outbound::Control(ToAgent::Ack(beat)) => Body::Ack(beat),
        Outbound::Control(ToAgent::Order(order)) => Body::Order(node.authority.vault().open_order(order).to_wire()),
        Outbound::Read(read) => Body::Read(read),
        Outbound::Learn(controllers) => Body::Learn(v1::Addresses { controllers: reachable(controllers) }),
        Outbound::Close(closing) if closing.refused => return Err(Status::permission_denied(closing.reason)),
        Outbound::Close(closing) => return Err(Status::unavailable(closing.reason)),
    })
}

/// Halfway through the life of the certificate that the caller connected with, or now if the CAs have changed.
fn renewal_time<T>(node: &Node, request: &Request<T>) -> SystemTime {
    let identity = request.extensions().get::<Peer>().and_then(|peer| peer.identity.as_ref());
    identity.filter(|who| !node.authority.outdates(who)).map_or(SystemTime::UNIX_EPOCH, |who| {
        who.issued + who.expires.duration_since(who.issued).unwrap_or_default() / 2
    })
}
