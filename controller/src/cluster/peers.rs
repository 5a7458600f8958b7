//! Connections to the other controllers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use leasehand_transport::{Credentials, CredentialsError, DialError, Dialer, Keepalive, Trust};
use tokio::sync::OnceCell;
use tonic::transport::Channel;

const DIAL_WITHIN: Duration = Duration::from_secs(1);
/// Giving up on a frozen peer ends the calls that were forwarded to it.
const KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(2), timeout: Duration::from_secs(2) };
const PATIENT_KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(15), timeout: Duration::from_secs(15) };

/// Dials the other controllers with this controller's certificate.
///
/// Use [`shared`](Self::shared) for ordinary calls, and [`forget`](Self::forget) the connection if it fails. Use
/// [`dial`](Self::dial) for a stream that must not queue behind other traffic. After renewing the certificate, call
/// [`replace`](Self::replace).
pub struct Peers(Mutex<Inner>);

struct Inner {
    dialer: Dialer,
    shared: HashMap<String, Arc<OnceCell<Channel>>>,
}

impl Peers {
    pub fn new(credentials: &Credentials) -> Result<Peers, CredentialsError> {
        Ok(Peers(Mutex::new(Inner::new(credentials)?)))
    }

    pub fn replace(&self, credentials: &Credentials) -> Result<(), CredentialsError> {
        *self.lock() = Inner::new(credentials)?;
        Ok(())
    }

    /// A connection of the caller's own, on which no bulk data can hold up its messages.
    pub async fn dial(&self, address: &str) -> Result<Channel, DialError> {
        let dialer = self.lock().dialer.clone();
        dialer.connect(address).await
    }

    /// The same, for a stream that cannot be resumed, and so should outlast a short stall.
    pub async fn dial_patiently(&self, address: &str) -> Result<Channel, DialError> {
        let dialer = self.lock().dialer.clone().with_keepalive(PATIENT_KEEPALIVE);
        dialer.connect(address).await
    }

    /// The connection that forwarded calls and relayed output share.
    pub async fn shared(&self, address: &str) -> Result<Channel, DialError> {
        let cell = self.lock().shared.entry(address.to_owned()).or_default().clone();
        cell.get_or_try_init(|| self.dial(address)).await.cloned()
    }

    /// Makes the next use dial afresh, and so learn whether the peer is there before it sends anything.
    pub fn forget(&self, address: &str) {
        self.lock().shared.remove(address);
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    fn new(credentials: &Credentials) -> Result<Inner, CredentialsError> {
        let dialer = Dialer::new(Trust::Mutual(credentials))?.with_timeout(DIAL_WITHIN).with_keepalive(KEEPALIVE);
        Ok(Inner { dialer, shared: HashMap::new() })
    }
}
