//! Connections to the other controllers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use leasehand_model::ControllerId;
use leasehand_transport::{Credentials, CredentialsError, DialError, Dialer, Keepalive, Trust};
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
pub struct Peers(Mutex<Inner>);

struct Inner {
    dialer: Dialer,
    shared: HashMap<String, Arc<OnceCell<Channel>>>,
    for_links: HashMap<ControllerId, Arc<OnceCell<Channel>>>,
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
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Connects to each other controller before it can come to lead. When a leader dies, all its hosts dial the others at
/// once, and a link that had to wait behind them would come too late to keep this controller registered.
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
