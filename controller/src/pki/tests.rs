//! The CA, the listener and the dialer together, over loopback.

use std::fs;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use leasehand_transport::{Credentials, DialError, Dialer, JoinToken, Kind, PrivateKey, Trust, explain};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::InterceptorLayer;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

struct Cluster {
    dir: TempDir,
    authority: Authority,
}

impl Cluster {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        init(dir.path(), &["Ctl.Example ".into(), "[::2]".into()]).unwrap();
        Self { authority: Authority::open(dir.path()).unwrap(), dir }
    }

    fn issue(&self, kind: Kind, name: &str, lifetime: Duration) -> Credentials {
        let key = PrivateKey::generate().unwrap();
        let request = self.authority.inspect(&key.signing_request().unwrap()).unwrap();
        assert_eq!(request.key, key.fingerprint());
        let certificate = self.authority.issue(&request, kind, name, lifetime).unwrap();
        Credentials::new(key, &certificate, self.authority.ca_pem(), Vec::new()).unwrap()
    }

    fn own(&self) -> Credentials {
        self.authority.own_credentials(&[]).unwrap()
    }

    fn token(&self) -> JoinToken {
        JoinToken::generate(self.authority.ca_fingerprint())
    }

    /// Keeps the key and certificate of `holder`, but lists this cluster's CA.
    fn trusted_by(&self, holder: &Credentials) -> Credentials {
        let dir = tempfile::tempdir().unwrap();
        holder.save(dir.path()).unwrap();
        fs::write(dir.path().join("ca.pem"), self.authority.ca_pem()).unwrap();
        Credentials::load(dir.path()).unwrap()
    }
}

/// A health service that reports the peer of each request.
struct Served {
    address: String,
    tls: TlsHandle,
    peers: mpsc::Receiver<Peer>,
    _task: AbortOnDropHandle<()>,
}

impl Served {
    fn start(credentials: &Credentials) -> Self {
        let listener = Listener::bind("127.0.0.1:0", credentials).unwrap();
        let (address, tls) = (listener.local_addr().to_string(), listener.handle());
        let (seen, peers) = mpsc::channel(8);
        let note_peer = InterceptorLayer::new(move |request: tonic::Request<()>| {
            seen.try_send(request.extensions().get::<Peer>().unwrap().clone()).unwrap();
            Ok(request)
        });
        let (_, health) = tonic_health::server::health_reporter();
        let serving = Server::builder().layer(note_peer).add_service(health).serve_with_incoming(listener.incoming());
        Self { address, tls, peers, _task: AbortOnDropHandle::new(tokio::spawn(async { serving.await.unwrap() })) }
    }

    async fn dial(&self, trust: Trust<'_>) -> std::result::Result<Channel, DialError> {
        Dialer::new(trust).unwrap().with_timeout(Duration::from_secs(30)).connect(&self.address).await
    }

    async fn call(&mut self, channel: Channel) -> Peer {
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap();
        self.peers.recv().await.unwrap()
    }
}

#[test]
fn init_writes_an_admin_profile_and_never_overwrites() {
    let cluster = Cluster::new();
    let admin = Credentials::load(&cluster.dir.path().join("admin")).unwrap();
    assert_eq!((admin.identity().kind, admin.identity().name.as_str()), (Kind::User, "admin"));
    assert_eq!(admin.identity().key, cluster.authority.admin_key());
    assert_eq!(admin.identity().expires, admin.identity().issued + 30 * 24 * HOUR);
    assert!(!admin.renewal_due(SystemTime::now()));
    assert!(matches!(init(cluster.dir.path(), &[]), Err(PkiError::AlreadyInitialised(_))));
    assert_eq!(Authority::open(cluster.dir.path()).unwrap().ca_pem(), cluster.authority.ca_pem());
}

#[test]
fn a_bad_name_leaves_the_directory_uninitialised() {
    let dir = tempfile::tempdir().unwrap();
    assert!(matches!(init(dir.path(), &["ctl:7410".into()]), Err(PkiError::BadSan(_))));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    assert!(Authority::open(dir.path()).err().unwrap().to_string().contains("leasehand init --dir"));
}

#[test]
fn a_directory_without_the_admin_profile_is_the_same_authority() {
    let cluster = Cluster::new();
    fs::remove_dir_all(cluster.dir.path().join("admin")).unwrap();
    let second = Authority::open(cluster.dir.path()).unwrap();
    let tag = cluster.authority.sign(b"message");
    assert!(second.verify(b"message", &tag));
    assert!(!second.verify(b"massage", &tag));
    assert!(!Cluster::new().authority.verify(b"message", &tag));
}

#[test]
fn a_request_with_a_bad_signature_is_refused() {
    let mut csr = PrivateKey::generate().unwrap().signing_request().unwrap();
    *csr.last_mut().unwrap() ^= 1;
    assert!(matches!(Cluster::new().authority.inspect(&csr), Err(PkiError::BadRequest(_))));
}

#[tokio::test]
async fn requests_carry_the_identity_of_their_certificate_or_none() {
    let cluster = Cluster::new();
    let mut served = Served::start(&cluster.own());
    let host = cluster.issue(Kind::Host, &"h".repeat(253), HOUR);
    for holder in [&host, &cluster.own()] {
        let channel = served.dial(Trust::Mutual(holder)).await.unwrap();
        assert_eq!(served.call(channel).await.identity.as_deref(), Some(holder.identity()));
    }
    for trust in [Trust::Anonymous(&host), Trust::Pinned(&cluster.token())] {
        let channel = served.dial(trust).await.unwrap();
        assert_eq!(served.call(channel).await.identity, None);
    }
}

#[tokio::test]
async fn another_clusters_controller_is_the_wrong_ca_even_if_it_sends_ours() {
    let (ours, theirs) = (Cluster::new(), Cluster::new());
    for server in [theirs.own(), ours.trusted_by(&theirs.own())] {
        let served = Served::start(&server);
        for trust in [Trust::Mutual(&ours.own()), Trust::Pinned(&ours.token())] {
            assert!(matches!(served.dial(trust).await, Err(DialError::WrongCa { .. })));
        }
    }
}

#[tokio::test]
async fn a_host_cannot_serve_as_a_controller() {
    let cluster = Cluster::new();
    let served = Served::start(&cluster.issue(Kind::Host, leasehand_transport::CONTROLLER_NAME, HOUR));
    for trust in [Trust::Mutual(&cluster.own()), Trust::Pinned(&cluster.token())] {
        assert!(matches!(served.dial(trust).await, Err(DialError::Handshake { .. })));
    }
}

#[tokio::test]
async fn a_refused_certificate_is_reported_before_any_request() {
    let cluster = Cluster::new();
    let served = Served::start(&cluster.own());
    let foreign = cluster.trusted_by(&Cluster::new().issue(Kind::User, "admin", HOUR));
    assert!(matches!(served.dial(Trust::Mutual(&foreign)).await, Err(DialError::OwnCertificateRefused { .. })));

    let expired = cluster.issue(Kind::Host, "web-1", Duration::ZERO);
    // Validity counts in whole seconds, and includes the last one.
    let over = expired.identity().expires + Duration::from_secs(1);
    tokio::time::sleep(over.duration_since(SystemTime::now()).unwrap_or_default()).await;
    assert!(matches!(served.dial(Trust::Mutual(&expired)).await, Err(DialError::OwnCertificateExpired { .. })));
    served.dial(Trust::Anonymous(&expired)).await.unwrap();
}

#[tokio::test]
async fn cancelling_the_closer_ends_an_idle_stream_and_hanging_up_cancels_it() {
    let cluster = Cluster::new();
    let mut served = Served::start(&cluster.own());
    let mut client = HealthClient::new(served.dial(Trust::Mutual(&cluster.own())).await.unwrap());
    let mut stream = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    stream.message().await.unwrap();
    served.peers.recv().await.unwrap().closer.cancel();
    assert_eq!(explain(&stream.message().await.unwrap_err()), "the connection was closed");

    let channel = served.dial(Trust::Mutual(&cluster.own())).await.unwrap();
    let closer = served.call(channel).await.closer;
    tokio::time::timeout(Duration::from_secs(30), closer.cancelled()).await.unwrap();
}

#[tokio::test]
async fn replaced_credentials_serve_new_connections_and_spare_open_ones() {
    let (old, new) = (Cluster::new(), Cluster::new());
    let mut served = Served::start(&old.own());
    let open = served.dial(Trust::Mutual(&old.own())).await.unwrap();
    served.tls.replace(&new.own()).unwrap();
    served.dial(Trust::Mutual(&new.own())).await.unwrap();
    assert!(served.call(open).await.identity.is_some());
}

#[tokio::test]
async fn busy_silent_and_closed_ports_are_each_named() {
    let own = Cluster::new().own();
    let silent = Listener::bind("127.0.0.1:0", &own).unwrap();
    let address = silent.local_addr().to_string();
    assert!(matches!(Listener::bind(&address, &own), Err(PkiError::PortBusy(_))));
    let dialer = Dialer::new(Trust::Mutual(&own)).unwrap();
    let impatient = dialer.clone().with_timeout(Duration::from_millis(50));
    assert!(matches!(impatient.connect(&address).await, Err(DialError::TimedOut { .. })));

    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let refused = dialer.connect(&closed.local_addr().unwrap().to_string()).await;
    assert!(matches!(refused, Err(DialError::Unreachable { .. })));
}

/// Both ends of a connection that shows no certificate.
async fn anonymous_pair(cluster: &Cluster) -> (Channel, Conn) {
    let listener = Listener::bind("127.0.0.1:0", &cluster.own()).unwrap();
    let (address, mut incoming) = (listener.local_addr().to_string(), Box::pin(listener.incoming()));
    let dialer = Dialer::new(Trust::Pinned(&cluster.token())).unwrap().with_timeout(Duration::from_secs(30));
    let (channel, accepted) = tokio::join!(dialer.connect(&address), incoming.next());
    (channel.unwrap(), accepted.unwrap().unwrap())
}

#[tokio::test]
async fn anonymous_connections_end_in_time_and_displace_only_those_that_have_had_their_turn() {
    let (cluster, lifetime) = (Cluster::new(), Duration::from_millis(1500));
    let pair = || anonymous_pair(&cluster);
    let ((_a, first), (_b, second), (_c, third)) = tokio::join!(pair(), pair(), pair());
    let is_closed = |connection: &Conn| connection.peer().closer.is_cancelled();
    let mut limits = Anonymous::new(1, lifetime);
    let (first, second) = (limits.admit(first), limits.admit(second));
    assert_eq!([&first, &second].map(is_closed), [false, true]);

    tokio::time::sleep(lifetime / 3).await;
    let began = std::time::Instant::now();
    let mut third = limits.admit(third);
    assert_eq!([&first, &third].map(is_closed), [true, false]);
    let ended = tokio::time::timeout(Duration::from_secs(30), third.read_to_end(&mut Vec::new())).await;
    assert_eq!(ended.unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
    assert!(began.elapsed() >= lifetime);
}
