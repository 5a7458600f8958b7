//! A controller that decides nothing: it enrols, acknowledges and stores, and hands the rest to the test.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use leasehand_proto::v1::agent_message::Body as Up;
use leasehand_proto::v1::agents_server::{Agents, AgentsServer};
use leasehand_proto::v1::enrolment_server::{Enrolment, EnrolmentServer};
use leasehand_proto::v1::gateway_message::Body as Down;
use leasehand_proto::v1::*;
use leasehand_transport::{CONTROLLER_NAME, JoinToken, crypto_provider, fingerprint, relay};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, CertifiedIssuer, DnType, IsCa, KeyPair,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

type Reply<T> = Result<Response<T>, Status>;

pub struct Gateway {
    pub address: String,
    pub token: JoinToken,
    authority: CertifiedIssuer<'static, KeyPair>,
    state: Mutex<State>,
    changed: watch::Sender<()>,
}

/// What the gateway has seen, and how it is to behave.
#[derive(Default)]
pub struct State {
    pub lease: Duration,
    pub refuse_output: bool,
    /// The host's name is not on record, until it enrols again.
    pub removed: bool,
    pub renew_in_ms: Option<u64>,
    /// Each download breaks off after 64 KiB of this.
    pub upload: Bytes,

    pub connections: usize,
    pub enrolments: usize,
    pub renewals: usize,
    pub last_certificate: String,
    pub downloads: usize,
    pub attaches: Vec<Attach>,
    pub reports: BTreeMap<String, Outcome>,
    pub chunks: Vec<Chunk>,
    pub answers: BTreeMap<u64, SpoolAnswer>,
    pub link: Option<mpsc::Sender<Result<GatewayMessage, Status>>>,
}

struct Service(Arc<Gateway>);

impl Gateway {
    /// It serves until the test's runtime ends.
    pub async fn start() -> Arc<Gateway> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test CA");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let own = CertificateParams::new([CONTROLLER_NAME.into()]).unwrap().signed_by(&key, &authority).unwrap();
        let tls = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![own.der().clone(), authority.der().clone()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            );
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let gateway = Arc::new(Gateway {
            address: listener.local_addr().unwrap().to_string(),
            token: JoinToken::generate(&fingerprint(authority.der())),
            authority,
            state: Mutex::new(State { lease: Duration::from_secs(60), ..State::default() }),
            changed: Default::default(),
        });
        tokio::spawn(gateway.clone().serve(listener, Arc::new(tls.unwrap()).into()));
        gateway
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.changed.send_replace(());
        self.state.lock().unwrap()
    }

    pub async fn until<T>(&self, what: &str, find: impl Fn(&State) -> Option<T>) -> T {
        let (mut changes, deadline) = (self.changed.subscribe(), tokio::time::Instant::now() + crate::rig::PATIENCE);
        loop {
            if let Some(found) = find(&self.state.lock().unwrap()) {
                return found;
            }
            let changed = tokio::time::timeout_at(deadline, changes.changed()).await;
            assert!(changed.is_ok(), "gave up waiting for {what}");
        }
    }

    pub async fn send(&self, body: Down) {
        let link = self.until("a link", |state| state.link.clone()).await;
        link.send(Ok(GatewayMessage { body: Some(body), ..Default::default() })).await.unwrap();
    }

    pub async fn order(&self, command: order::Command) {
        self.send(Down::Order(Order { epoch: 1, term: 1, command: Some(command) })).await;
    }

    async fn serve(self: Arc<Self>, listener: TcpListener, tls: tokio_rustls::TlsAcceptor) {
        let (accepted, incoming) = mpsc::channel::<std::io::Result<_>>(16);
        let server = tonic::transport::Server::builder()
            .add_service(EnrolmentServer::new(Service(self.clone())))
            .add_service(AgentsServer::new(Service(self.clone())));
        let mut tasks = JoinSet::new();
        tasks.spawn(async { server.serve_with_incoming(ReceiverStream::new(incoming)).await.unwrap() });
        while let Ok((mut tcp, _)) = listener.accept().await {
            self.state().connections += 1;
            tcp.set_nodelay(true).unwrap();
            let (tls, accepted) = (tls.clone(), accepted.clone());
            tasks.spawn(async move {
                let Ok(_) = relay::read_path(&mut tcp).await else { return };
                let Ok(mut secure) = tls.accept(tcp).await else { return };
                let (mut near, far) = tokio::io::duplex(1 << 20);
                accepted.send(Ok(far)).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut secure, &mut near).await;
            });
        }
    }

    fn certify(&self, name: &str, request: &[u8]) -> Reply<Certificate> {
        let mut request = CertificateSigningRequestParams::from_der(&request.into()).unwrap();
        request.params.distinguished_name.push(DnType::CommonName, name);
        request.params.distinguished_name.push(DnType::OrganizationalUnitName, "host");
        let certificate = request.signed_by(&self.authority).unwrap().pem();
        self.state().last_certificate = certificate.clone();
        Ok(Response::new(Certificate {
            certificate,
            authorities: self.authority.pem(),
            controllers: vec![self.address.clone()],
        }))
    }

    fn hear(&self, message: Up) -> Option<Down> {
        let mut state = self.state();
        match message {
            Up::Attach(attach) => {
                state.attaches.push(attach);
                return Some(Down::Attached(Attached {
                    protocol: leasehand_proto::PROTOCOL,
                    welcome: Some(Welcome { epoch: 1, term: 1, lease_ms: state.lease.as_millis() as u64 }),
                    pipes_output: false,
                    receipt: "receipt".into(),
                    renew_in_ms: state.renew_in_ms.unwrap_or(3_600_000),
                    controllers: vec![self.address.clone()],
                }));
            }
            Up::Heartbeat(beat) => return Some(Down::Ack(beat)),
            Up::Report(report) => drop(state.reports.insert(report.attempt, report.outcome.unwrap())),
            Up::Facts(_) => {}
            Up::Answer(answer) => drop(state.answers.insert(answer.id, answer)),
        }
        None
    }
}

#[tonic::async_trait]
impl Enrolment for Service {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Reply<Certificate> {
        let request = request.into_inner();
        if request.token_secret != self.0.token.secret {
            return Err(Status::unauthenticated("the token is spent"));
        }
        self.0.state().removed = false;
        self.0.state().enrolments += 1;
        self.0.certify(&request.name, &request.signing_request)
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<Certificate> {
        if self.0.state().removed {
            return Err(Status::not_found("no such host"));
        }
        self.0.state().renewals += 1;
        self.0.certify(&request.get_ref().name, &request.get_ref().signing_request)
    }
}

#[tonic::async_trait]
impl Agents for Service {
    type LinkStream = ReceiverStream<Result<GatewayMessage, Status>>;
    type ConverseStream = BoxStream<'static, Result<leasehand_proto::v1::SshRequest, Status>>;
    type DownloadStream = BoxStream<'static, Result<DownloadResponse, Status>>;
    type SaveArtifactStream = BoxStream<'static, Result<leasehand_proto::v1::SaveArtifactResponse, Status>>;

    async fn save_artifact(
        &self,
        _: Request<Streaming<leasehand_proto::v1::SaveArtifactRequest>>,
    ) -> Reply<Self::SaveArtifactStream> {
        Err(Status::unimplemented("this gateway keeps no artifacts"))
    }

    async fn converse(&self, _: Request<Streaming<leasehand_proto::v1::SshOutput>>) -> Reply<Self::ConverseStream> {
        Err(Status::not_found("this gateway has no clients"))
    }

    async fn certify_play(&self, _: Request<leasehand_proto::v1::CertifyPlayRequest>) -> Reply<Certificate> {
        Err(Status::unimplemented("this gateway runs no playbooks"))
    }

    async fn emit(&self, _: Request<leasehand_proto::v1::EmitRequest>) -> Reply<leasehand_proto::v1::EmitResponse> {
        Err(Status::unimplemented("this gateway keeps no log"))
    }

    async fn link(&self, request: Request<Streaming<AgentMessage>>) -> Reply<Self::LinkStream> {
        if self.0.state().removed {
            return Err(Status::permission_denied("no such host"));
        }
        let (gateway, mut inbound, (link, outbound)) = (self.0.clone(), request.into_inner(), mpsc::channel(64));
        tokio::spawn(async move {
            while let Ok(Some(AgentMessage { body: Some(message) })) = inbound.message().await {
                let attaching = matches!(message, Up::Attach(_));
                if let Some(reply) = gateway.hear(message) {
                    let _ = link.send(Ok(GatewayMessage { body: Some(reply), ..Default::default() })).await;
                }
                if attaching {
                    gateway.state().link = Some(link.clone());
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(outbound)))
    }

    async fn put_output(&self, request: Request<Chunk>) -> Reply<PutOutputResponse> {
        let mut state = self.0.state();
        if state.refuse_output {
            return Err(Status::unavailable("the blob store is down"));
        }
        state.chunks.push(request.into_inner());
        Ok(Response::new(PutOutputResponse {}))
    }

    /// This controller does not announce it, as one of the first release would not.
    async fn pipe_output(&self, _: Request<PipeOutputRequest>) -> Reply<PipeOutputResponse> {
        Err(Status::unimplemented(""))
    }

    async fn answer_read(&self, request: Request<SpoolAnswer>) -> Reply<AnswerReadResponse> {
        self.0.hear(Up::Answer(request.into_inner()));
        Ok(Response::new(AnswerReadResponse {}))
    }

    async fn download(&self, request: Request<DownloadRequest>) -> Reply<Self::DownloadStream> {
        let mut state = self.0.state();
        state.downloads += 1;
        let mut data = state.upload.slice(request.get_ref().offset as usize..);
        data.truncate(64 << 10);
        if data.is_empty() {
            return Ok(Response::new(stream::pending().boxed()));
        }
        // The pause lets the data leave before the failure resets the stream.
        let cut = stream::once(async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Err(Status::unavailable("cut"))
        });
        Ok(Response::new(stream::iter([Ok(DownloadResponse { data, ..Default::default() })]).chain(cut).boxed()))
    }
}
