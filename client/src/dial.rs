//! Opens a connection to whichever controller answers first, renewing the user's certificate on the way.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use leasehand_proto::v1;
use leasehand_transport::{DialError, Dialer, Keepalive, Kind, LoginLink, Proxy, Trust, Windows, explain};
use leasehand_types::limits::MAX_LOGIN_TTL;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use crate::error::is_transient;
use crate::profile::Profile;
use crate::stubs;

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one address has to itself before the next is dialled beside it.
const HEAD_START: Duration = Duration::from_millis(200);
const KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(2), timeout: Duration::from_secs(3) };
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The pause between renewals that fail while the certificate still works.
const RENEWAL_PAUSE: Duration = Duration::from_secs(60);

/// How to dial.
#[derive(Clone)]
pub(crate) struct DialSettings {
    pub(crate) proxy: Proxy,
    pub(crate) keepalive: Keepalive,
}

/// An open connection.
#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) address: Arc<str>,
    pub(crate) channel: Channel,
    /// From then on, calls go over a new connection with a new certificate.
    pub(crate) renew_at: SystemTime,
}

/// No connection was made, so nothing was sent.
#[derive(Clone, Debug)]
pub(crate) struct ConnectError {
    pub(crate) cause: String,
    /// Some controller answered, and one end does not trust the other.
    pub(crate) distrusted: bool,
    /// Nothing else went wrong, so trying again will not help.
    pub(crate) permanent: bool,
}

pub(crate) async fn dial(
    profile: Arc<Profile>,
    addresses: Vec<String>,
    settings: DialSettings,
) -> Result<Connection, ConnectError> {
    let first = race(&profile, &addresses, &settings).await;
    let credentials = profile.credentials();
    match &first {
        // A login never renews, so its connection is kept for as long as it is good.
        Ok(connection) if credentials.is_login() => {
            return Ok(Connection { renew_at: SystemTime::now() + MAX_LOGIN_TTL, ..connection.clone() });
        }
        Err(RaceError::Expired(_)) if credentials.is_login() => {
            let (name, is_over) = (&credentials.identity().name, credentials.validity().end <= SystemTime::now());
            let problem = if is_over { "has expired" } else { "is no longer accepted" };
            return Err(ConnectError::refused(format!("this login of {name} {problem}; sign in again")));
        }
        Ok(connection) if credentials.renewal_due(SystemTime::now()) => {
            // The old certificate was accepted, so the call need not fail with the renewal.
            if renew(&profile, &connection.address, &settings).await.is_err() {
                return Ok(Connection { renew_at: SystemTime::now() + RENEWAL_PAUSE, ..connection.clone() });
            }
        }
        Ok(connection) => return Ok(connection.clone()),
        Err(RaceError::Expired(address)) => renew(&profile, address, &settings).await?,
        Err(RaceError::Failed(failure)) => return Err(failure.clone()),
    }
    match race(&profile, &addresses, &settings).await {
        // If this machine's clock is fast, even a new certificate is due for renewal, and every call would renew again.
        // So the next renewal is put off.
        Ok(connection) if connection.renew_at <= SystemTime::now() => {
            Ok(Connection { renew_at: SystemTime::now() + RENEWAL_PAUSE, ..connection })
        }
        Ok(connection) => Ok(connection),
        Err(RaceError::Expired(address)) => Err(ConnectError::refused(DialError::OwnCertificateExpired { address })),
        Err(RaceError::Failed(failure)) => Err(failure),
    }
}

enum RaceError {
    /// The controller at this address is there, but wants a newer certificate.
    Expired(String),
    Failed(ConnectError),
}

/// A connection without a certificate, to a controller of the cluster whose CA a link pins.
pub(crate) async fn dial_linked(link: &LoginLink, settings: &DialSettings) -> Result<Connection, ConnectError> {
    let dialled = race_with(&settings.dialer(Trust::Linked(link))?, &link.controllers, SystemTime::now()).await;
    dialled.map_err(|error| match error {
        RaceError::Expired(address) => ConnectError::refused(DialError::OwnCertificateExpired { address }),
        RaceError::Failed(failure) => failure,
    })
}

async fn race(profile: &Profile, addresses: &[String], settings: &DialSettings) -> Result<Connection, RaceError> {
    let credentials = profile.credentials();
    let dialer = settings.dialer(Trust::Mutual(&credentials)).map_err(RaceError::Failed)?;
    race_with(&dialer, addresses, credentials.renewal_time()).await
}

/// Dials the addresses in order, each as soon as the one before has failed or had its head start.
async fn race_with(dialer: &Dialer, addresses: &[String], renew_at: SystemTime) -> Result<Connection, RaceError> {
    let mut waiting = addresses.iter();
    let mut dialling = FuturesUnordered::new();
    let mut errors = Vec::new();
    while errors.len() < addresses.len() {
        if let Some(address) = waiting.next() {
            dialling.push(async move { (address, dialer.connect(address).await) });
        }
        tokio::select! {
            Some((address, dialled)) = dialling.next() => match dialled {
                Ok(channel) => return Ok(Connection { address: address.as_str().into(), channel, renew_at }),
                Err(DialError::OwnCertificateExpired { address } | DialError::OwnCertificateRefused { address, .. }) => {
                    return Err(RaceError::Expired(address));
                }
                Err(error) => errors.push(error),
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
    Err(RaceError::Failed(ConnectError::from_errors(&errors)))
}

pub(crate) async fn renew(profile: &Profile, address: &str, settings: &DialSettings) -> Result<(), ConnectError> {
    let credentials = profile.credentials();
    let request = v1::RenewRequest {
        name: credentials.identity().name.clone(),
        user: credentials.identity().kind == Kind::User,
        signing_request: credentials.signing_request().map_err(ConnectError::refused)?.into(),
    };
    let dialled = settings.dialer(Trust::Anonymous(&credentials))?.connect(address).await;
    let mut enrolment = stubs::enrolment(dialled.map_err(|error| ConnectError::from_errors(&[error]))?);
    let answer = timeout(RENEWAL_TIMEOUT, enrolment.renew(request)).await;
    let issued = answer.unwrap_or_else(|_| Err(tonic::Status::unavailable("no answer came"))).map_err(|status| {
        let (dir, cause, permanent) = (profile.place(), explain(&status), !is_transient(&status));
        let cause = format!(
            "the certificate in {dir} has expired or is no longer trusted, and {address} did not renew it: {cause}"
        );
        ConnectError { cause, distrusted: permanent, permanent }
    })?;
    let v1::Certificate { certificate, authorities, .. } = issued.into_inner();
    profile.keep_certificate(certificate, authorities).await.map_err(ConnectError::refused)
}

impl DialSettings {
    pub(crate) fn new(proxy: Proxy) -> DialSettings {
        DialSettings { proxy, keepalive: KEEPALIVE }
    }

    fn dialer(&self, trust: Trust<'_>) -> Result<Dialer, ConnectError> {
        let dialer = Dialer::new(trust).map_err(ConnectError::refused)?;
        Ok(dialer
            .with_timeout(DIAL_TIMEOUT)
            .with_keepalive(self.keepalive)
            .with_proxy(self.proxy.clone())
            .with_windows(Windows::MANY_STREAMS))
    }
}

impl ConnectError {
    fn refused(cause: impl ToString) -> ConnectError {
        ConnectError { cause: cause.to_string(), distrusted: true, permanent: true }
    }

    fn from_errors(errors: &[DialError]) -> ConnectError {
        let distrust = |error: &DialError| {
            matches!(
                error,
                DialError::WrongCa { .. }
                    | DialError::NotValidYet { .. }
                    | DialError::Expired { .. }
                    | DialError::OwnCertificateRefused { .. }
            )
        };
        ConnectError {
            cause: errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "),
            distrusted: errors.iter().any(distrust),
            permanent: errors.iter().all(distrust),
        }
    }
}
