//! The gRPC services. Every call passes [`auth`] first, and handlers trust what it found.

mod agents;
mod approvals;
mod artifacts;
mod audit;
mod auth;
mod budgets;
mod cancel;
mod cluster;
mod config;
mod deletion;
mod emit;
mod enrolment;
mod events;
mod fleet;
mod forward;
mod health;
mod issuers;
mod listing;
mod logins;
mod notifiers;
mod peers;
mod plays;
mod policies;
mod rate_limit;
mod read_authoriser;
mod recording;
mod rendezvous;
mod rerun;
mod response_sink;
mod rules;
mod runbooks;
mod runs;
mod saving;
mod schedules;
mod scope;
mod secrets;
mod ssh;
mod stalls;
mod status;
mod submission;
mod table;
mod trace;
mod users;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

pub use audit::DenialRateLimiter;
pub use emit::{EmitRateLimiter, emit_webhook};
use futures::{StreamExt, TryFutureExt};
use leasehand_model::Refusal;
use leasehand_model::leader::View;
use leasehand_model::limits::{MAX_ID_TOKEN_BYTES, MAX_OUTPUT_CHUNK};
use leasehand_model::request::Call;
use leasehand_proto::v1::*;
use leasehand_proto::{DESCRIPTORS, MAX_MESSAGE_BYTES};
use leasehand_transport::{Keepalive, Kind};
pub use rendezvous::SshRendezvous;
pub use response_sink::ResponseSink;
pub use saving::Saves;
pub use stalls::StallLimits;
pub use status::refused;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;
use tonic::transport::Server;

use crate::leadership::LeaderHandle;
use crate::node::Node;
use crate::pki::{Anonymous, Conn, Listener};

const MAX_ENROLMENT_BYTES: usize = 16 << 10;
/// It admits a token that is just too large, so that its refusal is explained and audited.
const MAX_LOGIN_BYTES: usize = MAX_ID_TOKEN_BYTES + (4 << 10);
/// The most calls at once on one connection. It is high because a follower's connection carries a read for each attempt
/// that clients follow through it.
const MAX_STREAMS: u32 = 100_000;
const MAX_ANONYMOUS_STREAMS: u32 = 4;
/// Frees the connections of clients that vanished. Hosts' leases do not depend on it.
const KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(30), timeout: Duration::from_secs(30) };
/// Connections that may wait for their server. While hosts' threads are busy, others are accepted until this is full.
const HANDOVER: usize = 1024;
/// How much one call on the leader takes on, so that a long listing or a wide cancel yields to everything else.
const SLICE: usize = 500;

type Answer<T> = Result<tonic::Response<T>, tonic::Status>;

/// Implements every service.
#[derive(Clone)]
struct Api(Arc<Node>);

pub async fn serve(node: Arc<Node>, listener: Listener) -> anyhow::Result<()> {
    let api = Api(node.clone());
    let (health, reporting) = health::service(node.clone()).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let auth_layer = tower::layer::layer_fn(move |inner| auth::AuthService::new(node.clone(), inner));
    let enrolment = enrolment_server::EnrolmentServer::new(api.clone()).max_decoding_message_size(MAX_ENROLMENT_BYTES);
    let logins = logins_server::LoginsServer::new(api.clone()).max_decoding_message_size(MAX_LOGIN_BYTES);
    let [(to_hosts, hosts), (to_others, others), (to_anonymous, anonymous)] = [(); 3].map(|()| mpsc::channel(HANDOVER));
    // HTTP/2's limits belong to a server, so callers without a certificate get one of their own.
    let anonymous = Server::builder()
        .initial_stream_window_size(64 << 10)
        .initial_connection_window_size(64 << 10)
        .max_concurrent_streams(MAX_ANONYMOUS_STREAMS)
        .layer(auth_layer.clone())
        .add_service(enrolment.clone())
        .add_service(logins.clone())
        .serve_with_incoming(ReceiverStream::new(anonymous).map(anyhow::Ok));
    let routes = Routes::default()
        .add_service(runs_server::RunsServer::new(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(events_server::EventsServer::new(api.clone()))
        .add_service(artifacts_server::ArtifactsServer::new(api.clone()))
        .add_service(ssh_server::SshServer::new(api.clone()))
        .add_service(fleet_server::FleetServer::new(api.clone()))
        .add_service(tokens_server::TokensServer::new(api.clone()))
        .add_service(users_server::UsersServer::new(api.clone()))
        .add_service(secrets_server::SecretsServer::new(api.clone()))
        .add_service(notifiers_server::NotifiersServer::new(api.clone()))
        .add_service(budgets_server::BudgetsServer::new(api.clone()))
        .add_service(runbooks_server::RunbooksServer::new(api.clone()))
        .add_service(approvals_server::ApprovalsServer::new(api.clone()))
        .add_service(policies_server::PoliciesServer::new(api.clone()))
        .add_service(config_server::ConfigServer::new(api.clone()))
        .add_service(schedules_server::SchedulesServer::new(api.clone()))
        .add_service(rules_server::RulesServer::new(api.clone()))
        .add_service(cluster_server::ClusterServer::new(api.clone()))
        .add_service(enrolment)
        .add_service(logins)
        .add_service(issuers_server::IssuersServer::new(api.clone()))
        .add_service(
            agents_server::AgentsServer::new(api.clone()).max_decoding_message_size(MAX_OUTPUT_CHUNK + (64 << 10)),
        )
        .add_service(peers_server::PeersServer::new(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let mut server = Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(4 << 20)
        // An ssh session that nobody reads keeps its stream's window full, and must not fill the connection's.
        .initial_connection_window_size(512 << 20)
        .max_frame_size(leasehand_transport::FRAME_BYTES)
        .http2_keepalive_interval(Some(KEEPALIVE.interval))
        .http2_keepalive_timeout(Some(Keepalive::PING_TIMEOUT))
        // h2 takes many resets in a short time for an attack, and closes the connection. A follower ends the long reads
        // of thousands of attempts at once, so that limit must not apply.
        .http2_max_pending_accept_reset_streams(Some(100_000))
        .layer(auth_layer);
    let hosts = ReceiverStream::new(hosts).map(|connection: Conn| anyhow::Ok(connection.adopted().watched(KEEPALIVE)));
    let hosts = api.0.host_runtime.spawn(server.add_routes(routes.clone()).serve_with_incoming(hosts));
    let hosts = async { Ok(AbortOnDropHandle::new(hosts).await??) };
    let others = ReceiverStream::new(others).map(|connection: Conn| anyhow::Ok(connection.watched(KEEPALIVE)));
    let others = server.add_routes(routes).serve_with_incoming(others);
    let sorting = sort(listener, [to_hosts, to_others, to_anonymous]);
    tokio::try_join!(sorting, reporting, hosts, others.err_into(), anonymous.err_into())?;
    Ok(())
}

/// Hands each connection to its server.
async fn sort(listener: Listener, [hosts, others, anonymous]: [mpsc::Sender<Conn>; 3]) -> anyhow::Result<()> {
    let (mut incoming, mut limits) = (pin!(listener.incoming()), Anonymous::default());
    while let Some(connection) = incoming.next().await.transpose()? {
        let sent = match connection.peer().identity.as_ref().map(|identity| identity.kind) {
            Some(Kind::Host) => hosts.send(connection),
            Some(_) => others.send(connection),
            None => anonymous.send(limits.admit(connection)),
        };
        anyhow::ensure!(sent.await.is_ok(), "a gRPC server has stopped");
    }
    Ok(())
}

impl Api {
    /// The auth layer sends a call here only while this controller leads, but that may have just ended.
    fn leader(&self) -> Result<LeaderHandle, tonic::Status> {
        let leader = self.0.leading.borrow().clone();
        let leader = leader.ok_or_else(|| status::not_applied("this controller no longer leads"))?;
        Ok(leader.on_account_of(scope::account(), scope::requester()))
    }

    /// Puts a request to the leader, which may refuse it.
    async fn serve<C: Call>(&self, call: C) -> Result<C::Reply, tonic::Status> {
        Ok(self.leader()?.serve(call).await?)
    }

    /// Puts a question to the leader, which may refuse it.
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(View) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, tonic::Status> {
        self.leader()?.read(question).await?.map_err(refused)
    }
}
