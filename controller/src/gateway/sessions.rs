//! Joins the gateway's state machine to the open streams. Nothing here waits while it holds the lock.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use leasehand_model::gateway::{Gateway, GatewayAction};
use leasehand_model::link::{Closing, FromAgent, Hello, HostMessage, LeaderMessage, Report, ToAgent};
use leasehand_model::{HostName, Moment, SessionId};
use leasehand_proto::v1::{SpoolAnswer, SpoolRead};
use tokio::sync::{mpsc, oneshot};

use crate::clock;

/// Messages that may wait for one agent: a start and a kill for each of its slots, and more.
const STREAM_BACKLOG: usize = 16_384;
/// Host messages that may wait for the leader. Reports wait for half of it to be free.
const UPLINK_BACKLOG: usize = 65_536;
/// About the CPU time that one attach takes from the controller that gets it, and from the leader and the store.
const ATTACH_COST: Duration = Duration::from_millis(1);

/// What goes out on an agent's stream. It is sent boxed, because every channel keeps room for 32 messages or more.
pub enum Outbound {
    Control(ToAgent),
    Read(SpoolRead),
    Learn(Vec<String>),
    Close(Closing),
}

/// The driver of the [`Gateway`] state machine: it owns the channels to the agents' streams and to the leader.
///
/// A stream's task calls [`open`](Self::open), then [`handle_message`](Self::handle_message) for each message, and
/// [`handle_closed`](Self::handle_closed) at the end. Any task may call any method. Each input and the actions that
/// result from it are handled under one lock, so messages keep their order. Sends never block: a stream or link whose
/// bounded channel is full is ended.
#[derive(Default)]
pub struct Sessions(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    gateway: Gateway,
    streams: HashMap<SessionId, Stream>,
    /// The stream that holds each host's epoch.
    welcomed: HashMap<HostName, SessionId>,
    uplink: Option<mpsc::Sender<HostMessage>>,
    last_read: u64,
    addresses: Vec<String>,
}

struct Stream {
    host: HostName,
    outbound: mpsc::Sender<Box<Outbound>>,
    reads: HashMap<u64, oneshot::Sender<SpoolAnswer>>,
    /// A controller has left since the agent was last told where they are.
    has_old_addresses: bool,
}

impl Sessions {
    pub fn open(&self, host: HostName, key: String, hello: Box<Hello>) -> (SessionId, mpsc::Receiver<Box<Outbound>>) {
        let (outbound, receiver) = mpsc::channel(STREAM_BACKLOG);
        let id = self.drive(|inner| {
            let id = inner.gateway.handle_hello(host.clone(), key, hello);
            inner.streams.insert(id, Stream { host, outbound, reads: HashMap::new(), has_old_addresses: false });
            id
        });
        (id, receiver)
    }

    pub async fn handle_message(&self, id: SessionId, message: FromAgent) {
        // All hosts share the link to the leader, and it is dropped if it overflows. So once it is half full, a report
        // waits here, which applies backpressure to the stream that sent it.
        let uplink = match message {
            FromAgent::Report(_) => self.lock().uplink.clone(),
            _ => None,
        };
        if let Some(uplink) = uplink.filter(|uplink| uplink.capacity() < UPLINK_BACKLOG / 2) {
            _ = uplink.reserve().await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.drive(|inner| inner.gateway.handle_message(clock::steady(), id, message));
    }

    /// Takes a report that came on a host's second connection, as if its stream had brought it. If that is not here, the
    /// agent's own report will do.
    pub async fn handle_report(&self, host: &HostName, report: Report) {
        let id = self.lock().welcomed.get(host).copied();
        if let Some(id) = id {
            self.handle_message(id, FromAgent::Report(Box::new(report))).await;
        }
    }

    pub fn handle_closed(&self, id: SessionId) {
        self.drive(|inner| {
            inner.remove(id);
            inner.gateway.handle_closed(id);
        });
    }

    pub fn handle_leader_messages(&self, leader_messages: impl IntoIterator<Item = LeaderMessage>) {
        let now = clock::steady();
        self.drive(|inner| {
            for message in leader_messages {
                inner.gateway.handle_leader_message(now, message);
            }
        });
    }

    pub fn handle_confirmed(&self, sent: Moment, ttl: Duration) {
        self.drive(|inner| inner.gateway.handle_confirmed(clock::steady(), sent, ttl));
    }

    pub fn handle_unregistered(&self) {
        self.drive(|inner| {
            inner.uplink = None;
            inner.gateway.handle_unregistered();
        });
    }

    /// Reports the hosts that have gone silent, and returns the next deadline. `stalled` says that this process has
    /// just been paused.
    pub fn handle_timeout(&self, now: Moment, stalled: bool) -> Option<Moment> {
        self.drive(|inner| {
            if stalled {
                inner.gateway.handle_stall(now);
            }
            inner.gateway.handle_timeout(now);
            inner.gateway.next_deadline()
        })
    }

    /// A link to the leader is up. It ends when the receiver is dropped, or if the receiver falls too far behind.
    pub fn link(&self) -> mpsc::Receiver<HostMessage> {
        let (uplink, host_messages) = mpsc::channel(UPLINK_BACKLOG);
        self.drive(|inner| {
            inner.uplink = Some(uplink);
            inner.gateway.handle_link(true);
        });
        host_messages
    }

    /// Tells every agent where the controllers are. A new address is told at once, since it may soon be the only one.
    /// That one has gone waits for each agent's next heartbeat, because the cluster is then busy with a failover.
    pub fn broadcast_addresses(&self, addresses: Vec<String>) {
        let inner = &mut *self.lock();
        let is_urgent = addresses.iter().any(|address| !inner.addresses.contains(address));
        for stream in inner.welcomed.values() {
            let Some(stream) = inner.streams.get_mut(stream) else { continue };
            stream.has_old_addresses =
                !is_urgent || stream.outbound.try_send(Outbound::Learn(addresses.clone()).into()).is_err();
        }
        inner.addresses = addresses;
    }

    /// How long the other controllers would need to take over this one's hosts.
    pub fn redial_spread(&self) -> Duration {
        ATTACH_COST * self.lock().welcomed.len() as u32
    }

    /// Asks a host whose stream is here for output. None if it is not here, or goes, or does not answer in time.
    pub async fn read_spool(&self, host: &HostName, read: SpoolRead) -> Option<SpoolAnswer> {
        let within = Duration::from_millis(read.wait_ms) + Duration::from_secs(5);
        let (answer, answered) = oneshot::channel();
        {
            let inner = &mut *self.lock();
            inner.last_read += 1;
            let stream = inner.streams.get_mut(inner.welcomed.get(host)?)?;
            stream.reads.retain(|_, reader| !reader.is_closed());
            stream.reads.insert(inner.last_read, answer);
            stream.outbound.try_send(Outbound::Read(SpoolRead { id: inner.last_read, ..read }).into()).ok()?;
        }
        tokio::time::timeout(within, answered).await.ok()?.ok()
    }

    /// Hands an answer to its reader. It is looked up among the reads of that host's own stream, so a host cannot
    /// answer for another.
    pub fn handle_answer(&self, host: &HostName, answer: SpoolAnswer) {
        let inner = &mut *self.lock();
        let stream = inner.welcomed.get(host).and_then(|id| inner.streams.get_mut(id));
        if let Some(reader) = stream.and_then(|stream| stream.reads.remove(&answer.id)) {
            _ = reader.send(answer);
        }
    }

    fn drive<R>(&self, input: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.lock();
        let result = input(&mut inner);
        loop {
            let actions = inner.gateway.take_actions();
            if actions.is_empty() {
                return result;
            }
            for action in actions {
                inner.act(action);
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    /// Carries out one action. Skipping a message would leave the two ends disagreeing unawares, so a stream or link
    /// that cannot take one is ended instead, and its successor reconciles.
    fn act(&mut self, action: GatewayAction) {
        match action {
            GatewayAction::Send(id, message) => {
                let Some(stream) = self.streams.get_mut(&id) else { return };
                if std::mem::take(&mut stream.has_old_addresses) {
                    _ = stream.outbound.try_send(Outbound::Learn(self.addresses.clone()).into());
                }
                if let ToAgent::Welcome(_) = message {
                    self.welcomed.insert(stream.host.clone(), id);
                }
                if stream.outbound.try_send(Outbound::Control(message).into()).is_err() {
                    self.remove(id);
                    self.gateway.handle_closed(id);
                }
            }
            GatewayAction::Close(id, closing) => {
                if let Some(stream) = self.remove(id) {
                    _ = stream.outbound.try_send(Outbound::Close(closing).into());
                }
            }
            GatewayAction::Notify(message) => {
                if let Some(uplink) = &self.uplink
                    && uplink.try_send(message).is_err()
                {
                    self.uplink = None;
                    self.gateway.handle_link(false);
                }
            }
        }
    }

    fn remove(&mut self, id: SessionId) -> Option<Stream> {
        let stream = self.streams.remove(&id)?;
        if self.welcomed.get(&stream.host) == Some(&id) {
            self.welcomed.remove(&stream.host);
        }
        Some(stream)
    }
}

#[cfg(test)]
mod tests {
    use leasehand_model::link::{SessionAction, Welcome};

    use super::*;

    #[tokio::test]
    async fn a_new_controller_is_told_at_once_and_one_that_has_gone_with_the_next_heartbeat() {
        let (sessions, host) = (Sessions::default(), "h".parse::<HostName>().unwrap());
        sessions.handle_confirmed(clock::steady(), Duration::from_secs(3600));
        let (session, mut outbound) = sessions.open(host.clone(), String::new(), Box::default());
        let action = SessionAction::Welcome(Welcome::default());
        sessions.handle_leader_messages([LeaderMessage { host, session, action }]);
        assert_eq!(sessions.redial_spread(), ATTACH_COST);
        let mut told = || {
            let list = |message: Box<Outbound>| if let Outbound::Learn(list) = *message { Some(list) } else { None };
            Vec::from_iter(std::iter::from_fn(|| outbound.try_recv().ok()).filter_map(list))
        };

        sessions.broadcast_addresses(vec!["a".into(), "b".into()]);
        assert_eq!(told(), [["a", "b"]]);
        sessions.broadcast_addresses(vec!["b".into()]);
        assert!(told().is_empty());
        for beat in [1, 2] {
            sessions.handle_message(session, FromAgent::Heartbeat(beat)).await;
        }
        assert_eq!(told(), [["b"]]);
    }
}
