//! Connections to the other controllers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use leasehand_model::ControllerId;
use leasehand_transport::{Credentials, CredentialsError, DialError, Dialer, Keepalive, Trust};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tonic::transport::Channel;

use crate::node::Node;

const RECONNECT_EVERY: Duration = Duration::from_secs(5);
const DIAL_WITHIN: Duration = Duration::from_secs(1);
/// Giving up on a frozen peer ends the calls that were forwarded to it.
const KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(2), timeout: Duration::from_secs(2) };
const PATIENT_KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(15), timeout: Duration::from_secs(15) };

/// Dials the other controllers with this controller's certificate.
///
/// Use [`shared`](Self::shared) for ordinary calls, and [`forget`](Self::forget) the connection if it fails. Use
/// [`for_link`](Self::for_link) for the link to the leader, which must not queue behind other traffic. After
/// renewing the certificate, call [`replace`](Self::replace).
pub struct Peers {
    inner: Mutex<Inner>,
    /// The one on which this was made.
    runtime: Handle,
}

struct Inner {
    dialer: Dialer,
    shared: HashMap<String, Arc<OnceCell<Channel>>>,
    for_links: HashMap<ControllerId, Arc<OnceCell<Channel>>>,
}

impl Peers {
    pub fn new(credentials: &Credentials) -> Result<Peers, CredentialsError> {
        Ok(Peers { inner: Mutex::new(Inner::new(credentials)?), runtime: Handle::current() })
    }

    pub fn replace(&self, credentials: &Credentials) -> Result<(), CredentialsError> {
        *self.lock() = Inner::new(credentials)?;
        Ok(())
    }

    /// A connection of the caller's own, on which no bulk data can hold up its messages.
    pub async fn dial(&self, address: &str) -> Result<Channel, DialError> {
        let (dialer, address) = (self.lock().dialer.clone(), address.to_owned());
        // A connection stays on the runtime that dials it. If a host's call were the first to need a shared one, users'
        // calls would then wait behind hosts.
        let dialling = self.runtime.spawn({
            let address = address.clone();
            async move { dialer.connect(&address).await }
        });
        dialling.await.unwrap_or_else(|error| Err(DialError::Unreachable { address, cause: error.to_string() }))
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

    /// The connection that carries nothing but the link to this controller, should it lead.
    pub async fn for_link(&self, peer: ControllerId, address: &str) -> Result<Channel, DialError> {
        let cell = self.lock().for_links.entry(peer).or_default().clone();
        cell.get_or_try_init(|| self.dial(address)).await.cloned()
    }

    /// Makes the next use dial afresh, and so learn whether the peer is there before it sends anything.
    pub fn forget(&self, address: &str) {
        self.lock().shared.remove(address);
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Connects to each other controller before it can come to lead. When a leader dies, all its hosts dial the others,
/// and a link that had to wait behind them would come too late to keep this controller registered.
pub async fn stay_connected(node: Arc<Node>) -> anyhow::Result<()> {
    let mut members = node.members.subscribe();
    loop {
        let mut others = members.borrow_and_update().controllers.clone();
        others.retain(|_, other| other.address != node.address);
        node.peers.lock().for_links.retain(|id, _| others.contains_key(id));
        join_all(others.iter().map(|(id, other)| node.peers.for_link(*id, &other.address))).await;
        _ = tokio::time::timeout(RECONNECT_EVERY, members.changed()).await;
    }
}

impl Inner {
    fn new(credentials: &Credentials) -> Result<Inner, CredentialsError> {
        let dialer = Dialer::new(Trust::Mutual(credentials))?.with_timeout(DIAL_WITHIN).with_keepalive(KEEPALIVE);
        Ok(Inner { dialer, shared: HashMap::new(), for_links: HashMap::new() })
    }
}

#[cfg(test)]
mod tests {
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_client::HealthClient;

    use super::*;
    use crate::pki::{self, Authority, Listener};

    #[tokio::test]
    async fn a_shared_connection_does_not_depend_on_the_runtime_that_first_needed_it() {
        let dir = tempfile::tempdir().unwrap();
        pki::init(dir.path(), &[]).unwrap();
        let own = Authority::open(dir.path()).unwrap().own_credentials(&[]).unwrap();
        let listener = Listener::bind("127.0.0.1:0", &own).unwrap();
        let (address, peers) = (listener.local_addr().to_string(), Peers::new(&own).unwrap());
        let health = tonic_health::server::health_reporter().1;
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(health, listener.incoming()));

        let elsewhere = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(peers.shared(&address)).unwrap()
        };
        let channel = tokio::task::spawn_blocking(elsewhere).await.unwrap();
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap();
    }
}
