//! Opens gRPC channels to controllers, and says why when it cannot.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_util::rt::TokioIo;
use leasehand_types::HostName;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};

use crate::relay::{self, Refusal};
use crate::{
    AddressError, CONTROLLER_NAME, CredentialsError, FRAME_BYTES, Keepalive, Proxy, Socket, TLS_BUFFER_BYTES, Trust,
    parse_address, race,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);
/// A proxy takes data at once and passes it on at the pace of the slow link behind it, where we cannot see it move.
const PROXY_BACKLOG: Duration = Duration::from_secs(20);

/// How much a controller may send ahead of the reader, which is also the most that a stream carries in a round trip. It
/// takes the reader's memory, and only while that lags. A stalled stream leaves room for the others.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    stream: u32,
    connection: u32,
}

impl Windows {
    const DEFAULT: Windows = Windows { stream: 2 << 20, connection: 32 << 20 };
    /// For a few large downloads, which should fill a long link.
    pub const BULK: Windows = Windows { stream: 16 << 20, connection: 96 << 20 };
    /// For a program that may leave many streams unread, and still makes calls.
    pub const MANY_STREAMS: Windows = Windows { stream: 2 << 20, connection: 1 << 30 };
}

/// Connects to controllers with one identity.
///
/// It copies the credentials when it is made, and so do its channels. After a renewal, make a new dialer and connect
/// again. It races the addresses of one name, once: retries and failover are the caller's. An error from [`Dialer::connect`] always
/// means that no request was sent.
#[derive(Clone, Debug)]
pub struct Dialer {
    tls: Arc<ClientConfig>,
    timeout: Duration,
    keepalive: Option<Keepalive>,
    proxy: Proxy,
    preamble: String,
    windows: Windows,
}

impl Dialer {
    /// A dialer that gives up after 3 s and sends no keepalives.
    pub fn new(trust: Trust<'_>) -> Result<Self, CredentialsError> {
        let tls = trust.client_config().map_err(|e| CredentialsError::Invalid(format!("cannot set up TLS: {e}")))?;
        Ok(Self {
            tls: Arc::new(tls),
            timeout: DEFAULT_TIMEOUT,
            keepalive: None,
            proxy: Proxy::default(),
            preamble: String::new(),
            windows: Windows::DEFAULT,
        })
    }

    /// Limits TCP and TLS together. The look-up of a name comes before, and has a limit of its own.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Pings a silent controller, and drops the connection if it shows no sign of life.
    pub fn with_keepalive(self, keepalive: Keepalive) -> Self {
        Self { keepalive: Some(keepalive), ..self }
    }

    /// Sets the windows of flow control.
    pub fn with_windows(self, windows: Windows) -> Self {
        Self { windows, ..self }
    }

    /// Dials through this proxy.
    pub fn with_proxy(self, proxy: Proxy) -> Self {
        Self { proxy, ..self }
    }

    /// Names the caller as a relay, so that a path which leads back through it is refused as a loop.
    pub fn with_hop(self, name: HostName) -> Self {
        Self { preamble: relay::preamble(&[name]), ..self }
    }

    /// Connects now. If the connection later breaks, the channel dials the same address again on its next call.
    pub async fn connect(&self, address: &str) -> Result<Channel, DialError> {
        let address = parse_address(address)?;
        // With `https` here tonic would add TLS of its own. Requests carry the origin's scheme.
        let mut endpoint = Endpoint::from_static("http://controller.leasehand.internal")
            .origin(Uri::from_static("https://controller.leasehand.internal"))
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(self.windows.stream)
            .initial_connection_window_size(self.windows.connection);
        if let Some(keepalive) = self.keepalive {
            endpoint = endpoint
                .http2_keep_alive_interval(keepalive.interval)
                .keep_alive_while_idle(true)
                .keep_alive_timeout(Keepalive::PING_TIMEOUT);
        }
        let (dialer, target) = (self.clone(), address.clone());
        let connector = tower::service_fn(move |_: Uri| {
            let (dialer, address) = (dialer.clone(), target.clone());
            async move {
                let handshake = |tcp| dialer.handshake(&address, tcp);
                race::connect(&address, &dialer.proxy, dialer.timeout, handshake).await.map(TokioIo::new)
            }
        });
        endpoint.connect_with_connector(connector).await.map_err(|error| match DialError::behind(&error) {
            Some(cause) => cause.clone(),
            None => DialError::Handshake { address, cause: explain(&error) },
        })
    }

    async fn handshake(&self, address: &str, mut tcp: TcpStream) -> Result<TlsStream<Socket>, DialError> {
        let unreachable = |e: io::Error| DialError::Unreachable { address: address.into(), cause: e.to_string() };
        tcp.write_all(self.preamble.as_bytes()).await.map_err(unreachable)?;
        let name = ServerName::try_from(CONTROLLER_NAME).expect("the constant is a DNS name");
        let refused = |e| DialError::from_handshake(address.into(), &e);
        let mut stream =
            TlsConnector::from(self.tls.clone()).connect(name, Socket::from(tcp)).await.map_err(refused)?;
        stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        // In TLS 1.3 our side finishes before the server has judged our certificate. Its verdict is either an alert or
        // its HTTP/2 settings. Waiting for that tells a refusal from a request that broke off and may have been served.
        if self.tls.client_auth_cert_resolver.has_certs() && stream.fill_buf().await.map_err(refused)?.is_empty() {
            return Err(refused(io::ErrorKind::UnexpectedEof.into()));
        }
        if let Some(mut keepalive) = self.keepalive {
            if self.proxy.tunnel_to(address).is_some() {
                keepalive.timeout += PROXY_BACKLOG;
            }
            stream.get_mut().0.watch(keepalive);
        }
        Ok(stream)
    }
}

/// No connection was made, so no request was sent.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DialError {
    /// The address is misspelt.
    #[error(transparent)]
    Address(#[from] AddressError),
    /// The name has no address, or nothing listens there.
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: String, cause: String },
    /// Nothing answered in time.
    #[error("{address} did not answer within {after:?}")]
    TimedOut { address: String, after: Duration },
    /// The server's certificate is not from a CA that we trust.
    #[error(
        "wrong CA: {address} has a certificate from another cluster's CA; check the address, and the profile or token"
    )]
    WrongCa { address: String },
    /// By our clock, the server's certificate is not valid yet.
    #[error(
        "the certificate of {address} is not valid yet; this machine's clock is over a day slow, or the controller's is fast"
    )]
    NotValidYet { address: String },
    /// By our clock, the server's certificate has expired.
    #[error("the certificate of {address} has expired; check this machine's clock and the controller's")]
    Expired { address: String },
    /// By the server's clock, our certificate is out of date. Renew it over [`Trust::Anonymous`].
    #[error("{address} refused our certificate because it has expired, or the controller's clock is wrong")]
    OwnCertificateExpired { address: String },
    /// The server does not accept our certificate.
    #[error("{address} refused our certificate ({cause}); it was not issued by that cluster's CA")]
    OwnCertificateRefused { address: String, cause: String },
    /// A relay on the way would not pass the connection on.
    #[error("cannot get through {address}: {refusal}")]
    Relay { address: String, refusal: Refusal },
    /// Something answered, but not as a controller does.
    #[error("the TLS handshake with {address} failed ({cause}); check that a Leasehand controller listens there")]
    Handshake { address: String, cause: String },
}

impl DialError {
    /// The failure to connect that caused `error`, if one did. A channel that dials again reports it inside a status.
    pub fn behind<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }

    fn from_handshake(address: String, error: &io::Error) -> Self {
        use {AlertDescription as Alert, CertificateError as Fault};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(fault)) => match fault {
                Fault::UnknownIssuer | Fault::BadSignature => Self::WrongCa { address },
                Fault::NotValidYet | Fault::NotValidYetContext { .. } => Self::NotValidYet { address },
                Fault::Expired | Fault::ExpiredContext { .. } => Self::Expired { address },
                _ => Self::Handshake { address, cause: error.to_string() },
            },
            Some(rustls::Error::AlertReceived(Alert::CertificateExpired)) => Self::OwnCertificateExpired { address },
            Some(rustls::Error::AlertReceived(
                alert
                @ (Alert::UnknownCA | Alert::BadCertificate | Alert::UnsupportedCertificate | Alert::DecryptError),
            )) => Self::OwnCertificateRefused { address, cause: format!("{alert:?}") },
            Some(rustls::Error::AlertReceived(alert)) if let Some(refusal) = Refusal::from_alert(u8::from(*alert)) => {
                Self::Relay { address, refusal }
            }
            Some(_) => Self::Handshake { address, cause: error.to_string() },
            None => Self::Unreachable {
                address,
                cause: format!("the connection closed during the handshake ({})", error.kind()),
            },
        }
    }
}

/// Words a `tonic::Status` or a transport error by its root cause, where tonic would say only "transport error".
pub fn explain(error: &(dyn Error + 'static)) -> String {
    if let Some(cause) = DialError::behind(error) {
        return cause.to_string();
    }
    let root = causes(error).last().unwrap_or(error);
    let io = root.downcast_ref::<io::Error>().or_else(|| root.downcast_ref::<h2::Error>()?.get_io());
    match (root.downcast_ref::<tonic::Status>(), io) {
        (Some(status), _) if status.message().is_empty() => status.code().description().into(),
        (Some(status), _) => status.message().into(),
        (_, Some(io)) if io.kind() == io::ErrorKind::UnexpectedEof => "the connection was closed".into(),
        _ => root.to_string(),
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
