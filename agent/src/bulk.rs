//! The second connection, which carries output, artifacts and downloads so that they never queue ahead of a heartbeat.

use std::sync::Arc;
use std::time::{Duration, Instant};

use leasehand_proto::MAX_MESSAGE_BYTES;
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_transport::{Keepalive, Trust, Windows};
use tokio::sync::{Mutex, Notify, watch};
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::identity::Identity;
use crate::upload_pace::UploadPace;

/// How long an unused connection stays open.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
/// The longest wait for one message, which lets four chunks at once through a line of 256 kbit/s.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(300);
/// A dead controller is noticed on the control stream, which ends this route. So both of these can be patient.
const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
const KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(15), timeout: Duration::from_secs(60) };
/// How long a route counts as slow after it has shown itself to be.
const SLOW_FOR: Duration = Duration::from_secs(60);

/// Hands out the route to whichever controller has the control stream. Clones share the route.
///
/// Only the control stream's session sets it. A user asks for the route again before each retry, so that its retries
/// follow a failover.
#[derive(Clone, Default)]
pub struct BulkRouter(watch::Sender<Option<Arc<BulkRoute>>>);

/// A connection to one controller, opened on first use and closed when idle.
///
/// It is valid for one control stream. When that ends, every call on the route fails with `Unavailable`.
pub struct BulkRoute {
    address: String,
    identity: Identity,
    channel: Mutex<Option<Channel>>,
    used: Notify,
    closed: watch::Sender<bool>,
    slow_until: watch::Sender<Instant>,
    /// How output is sent to this controller.
    pub pace: UploadPace,
}

impl BulkRouter {
    /// Waits until the agent is attached.
    pub async fn route(&self) -> Arc<BulkRoute> {
        let mut current = self.0.subscribe();
        loop {
            if let Some(route) = current.borrow_and_update().clone() {
                return route;
            }
            let _ = current.changed().await;
        }
    }

    /// How many chunks of a stream may be unanswered on the present route.
    pub fn window(&self) -> usize {
        self.0.borrow().as_ref().map_or(0, |route| route.pace.window())
    }

    /// Replaces the route. The old controller may be frozen and never answer, so calls in flight to it are failed at
    /// once.
    pub fn switch(&self, route: Option<Arc<BulkRoute>>) {
        if let Some(old) = self.0.send_replace(route) {
            old.closed.send_replace(true);
        }
    }
}

impl BulkRoute {
    pub fn new(address: String, identity: Identity) -> Arc<BulkRoute> {
        Arc::new(BulkRoute {
            address,
            identity,
            channel: Mutex::default(),
            used: Notify::new(),
            closed: Default::default(),
            slow_until: watch::Sender::new(Instant::now()),
            pace: UploadPace::default(),
        })
    }

    /// The addresses by which this host reaches controllers, with the one that serves it now first.
    pub fn controllers(&self) -> Vec<String> {
        let others = self.identity.credentials().controllers.into_iter().filter(|other| *other != self.address);
        [self.address.clone()].into_iter().chain(others).collect()
    }

    /// Whether a large message has lately failed to get through in the time that its receiver waits.
    pub fn is_slow(&self) -> bool {
        Instant::now() < *self.slow_until.borrow()
    }

    pub fn mark_slow(&self) {
        self.slow_until.send_replace(Instant::now() + SLOW_FOR);
    }

    /// Makes one call, connecting first if need be.
    pub async fn call<T, F>(&self, call: impl FnOnce(AgentsClient<Channel>) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let client =
            AgentsClient::new(self.wait_for(self.connect()).await?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let answer = self.wait_for(call(client)).await;
        if answer.as_ref().is_err_and(|status| !matches!(status.code(), Code::NotFound | Code::ResourceExhausted)) {
            // After a failure the channel would reconnect by itself, but with the certificate that it was made with,
            // which may have expired. So it is dropped, and the next call dials with the current one.
            *self.channel.lock().await = None;
        }
        answer
    }

    /// Gives up on `answer` when the link moves, or it takes too long.
    pub async fn wait_for<T>(&self, answer: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        self.used.notify_one();
        let mut closed = self.closed.subscribe();
        tokio::select! {
            biased;
            _ = closed.wait_for(|closed| *closed) => Err(Status::unavailable(format!("the link to {} ended", self.address))),
            answer = tokio::time::timeout(MESSAGE_TIMEOUT, answer) => {
                answer.unwrap_or_else(|_| Err(Status::deadline_exceeded(format!("{} did not answer", self.address))))
            }
        }
    }

    /// Runs until it is dropped. Calls in flight keep their connection until they end.
    pub async fn close_when_idle(self: Arc<Self>) {
        loop {
            self.used.notified().await;
            while tokio::time::timeout(IDLE_TIMEOUT, self.used.notified()).await.is_ok() {}
            *self.channel.lock().await = None;
        }
    }

    async fn connect(&self) -> Result<Channel, Status> {
        let mut slot = self.channel.lock().await;
        if let Some(channel) = &*slot {
            return Ok(channel.clone());
        }
        let dialer = self.identity.dialer(Trust::Mutual(&self.identity.credentials()));
        let dialer = dialer.map_err(|error| Status::internal(error.to_string()))?;
        let dialer = dialer.with_timeout(DIAL_TIMEOUT).with_keepalive(KEEPALIVE).with_windows(Windows::BULK);
        let channel = dialer.connect(&self.address).await.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(slot.insert(channel).clone())
    }
}
