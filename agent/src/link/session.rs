//! One control stream: it feeds the agent's state machine, and sends what that decides.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, PollNext};
use futures::{StreamExt, TryStreamExt};
use leasehand_model::link::{FromAgent, ToAgent, Welcome};
use leasehand_model::{Moment, Timestamp};
use leasehand_proto::v1::agent_message::Body as Up;
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::v1::gateway_message::Body as Down;
use leasehand_proto::{Build, MAX_MESSAGE_BYTES, Wire, WireError, v1};
use leasehand_transport::explain;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::bulk::BulkRoute;
use crate::clock::{self, NEVER};
use crate::error::Fatal;
use crate::facts::{FactFeed, Facts};
use crate::identity::Identity;
use crate::manager::AttemptManager;

/// Reports and answers that wait to be sent. One that does not fit is repeated, or asked for again.
const MAX_QUEUED: usize = 8192;
/// Reads that wait for output: both streams of every slot. One more goes unanswered.
const MAX_READS: usize = 2 * leasehand_model::limits::MAX_SLOTS as usize;

/// One control stream, from its attach to its end.
///
/// [`Session::open`] queues the attach, and nothing is sent until [`Session::run`]. The session never waits to send: a
/// message that does not fit its queue is dropped, and the protocol repeats it. Its tasks (renewal, changes of
/// facts, and reads of live output) are aborted when it ends.
pub struct Session<'a> {
    manager: &'a mut AttemptManager,
    identity: &'a Identity,
    /// The addresses in `--controller`.
    given: &'a [String],
    address: &'a str,
    inbound: BoxStream<'static, Result<v1::GatewayMessage, Status>>,
    /// The attach and the heartbeats, which overtake the queue.
    urgent: mpsc::Sender<v1::AgentMessage>,
    queue: mpsc::Sender<v1::AgentMessage>,
    route: Arc<BulkRoute>,
    /// The lease's length, once the attach has been answered.
    lease: Option<Duration>,
    /// The span over which the controller last asked that the next dial be spread.
    redial: Duration,
    tasks: JoinSet<()>,
    facts: &'a Facts,
    /// When the attach was made, and the facts that it carried, until it has been answered.
    attaching: Option<(Moment, FactFeed)>,
}

/// How a session ended.
pub struct Ended {
    pub disconnect: Disconnect,
    /// The lease's length, if one was granted.
    pub lease: Option<Duration>,
    /// The longest pause before the next dial.
    pub redial_within: Duration,
}

/// Why a session ended.
pub enum Disconnect {
    Broken(String),
    /// Attaching again at once would not help.
    Refused(Status),
}

impl<'a> Session<'a> {
    pub fn open(
        manager: &'a mut AttemptManager,
        identity: &'a Identity,
        given: &'a [String],
        address: &'a str,
        channel: Channel,
        slots: u32,
        facts: &'a Facts,
    ) -> Session<'a> {
        let ((urgent, first), (queue, second)) = (mpsc::channel(4), mpsc::channel(MAX_QUEUED));
        let (now, mut feed) = (clock::now(), facts.feed());
        let hello = manager.state.attach(now, clock::micros(), slots, feed.current());
        let attach = v1::Attach {
            protocol: Build::OURS.newest,
            oldest_protocol: Build::OURS.oldest,
            version: Build::OURS.release.into(),
            hello: hello.to_wire(),
            receipt: identity.receipt(),
        };
        post(&urgent, Up::Attach(attach));
        let (first, second) = (ReceiverStream::new(first), ReceiverStream::new(second));
        let outbound = stream::select_with_strategy(first, second, urgent_first);
        let mut client = AgentsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let call = async move { client.link(outbound).await.map(tonic::Response::into_inner) };
        let inbound = stream::once(call).try_flatten().boxed();
        let route = BulkRoute::new(address.into(), identity.clone());
        Session {
            manager,
            identity,
            given,
            address,
            inbound,
            urgent,
            queue,
            route,
            lease: None,
            redial: Duration::ZERO,
            tasks: JoinSet::new(),
            facts,
            attaching: Some((now, feed)),
        }
    }

    pub async fn run(mut self) -> Result<Ended, Fatal> {
        let disconnect = loop {
            let deadline = self.manager.state.next_deadline().unwrap_or(NEVER);
            tokio::select! {
                message = self.inbound.next() => match message {
                    Some(Ok(message)) => {
                        if let Err(error) = self.handle(message) {
                            tracing::warn!("ignoring a message from {}: {error}", self.address);
                        }
                    }
                    Some(Err(status)) => break disconnect(status),
                    None => break Disconnect::Broken("the controller closed it".into()),
                },
                () = clock::sleep_until(deadline) => self.manager.state.handle_timeout(clock::now()),
                handled = self.manager.handle_next_event() => handled?,
                Some(finished) = self.tasks.join_next() => finished?,
            }
            let send = |message| match message {
                FromAgent::Heartbeat(beat) => post(&self.urgent, Up::Heartbeat(beat)),
                FromAgent::Report(report) => post(&self.queue, Up::Report(report.to_wire())),
                // `open` has sent the only hello, and facts do not come from the state machine.
                FromAgent::Hello(_) | FromAgent::Facts(_) => {}
            };
            if let Some(why) = self.manager.apply_actions(send) {
                break Disconnect::Broken(why.into());
            }
        };
        self.manager.state.handle_closed();
        self.manager.context.bulk.switch(None);
        let redial_within = self.manager.state.redial_within(clock::now(), self.redial);
        Ok(Ended { disconnect, lease: self.lease, redial_within })
    }

    fn handle(&mut self, message: v1::GatewayMessage) -> Result<(), WireError> {
        self.redial = Duration::from_millis(message.redial_ms.into());
        let asked = match message.body {
            Some(Down::Attached(_)) => self.attaching.as_ref().map(|(sent, _)| *sent),
            Some(Down::Ack(echo)) => Some(Moment(echo)),
            _ => None,
        };
        if let Some((asked, wall_ms)) = asked.zip(message.wall_ms) {
            self.facts.compare_clock(asked, Timestamp(wall_ms));
        }
        match message.body {
            Some(Down::Attached(attached)) if self.lease.is_none() => self.handle_attached(attached)?,
            Some(Down::Ack(echo)) => self.manager.state.handle_message(clock::now(), ToAgent::Ack(echo)),
            Some(Down::Order(order)) => {
                self.manager.state.handle_message(clock::now(), ToAgent::Order(Wire::from_wire(order)?))
            }
            Some(Down::Read(read)) => self.handle_read(read),
            Some(Down::Learn(addresses)) => self.identity.learn(&addresses.controllers),
            Some(Down::Attached(_)) | None => {}
        }
        Ok(())
    }

    fn handle_attached(&mut self, attached: v1::Attached) -> Result<(), WireError> {
        let welcome = Welcome::from_wire(attached.welcome)?;
        tracing::info!(
            protocol = attached.protocol,
            "attached to {} as {}",
            self.address,
            self.identity.credentials().identity().name
        );
        self.lease = Some(welcome.lease);
        self.manager.state.handle_message(clock::now(), ToAgent::Welcome(welcome));
        if attached.pipes_output {
            self.route.pace.allow_pipelining();
        }
        self.manager.context.bulk.switch(Some(self.route.clone()));
        // A host behind a relay is told of no controllers, and remembers its relays instead.
        self.identity.learn(if attached.controllers.is_empty() { self.given } else { &attached.controllers });
        self.identity.set_receipt(attached.receipt);
        let renew_in = Duration::from_millis(attached.renew_in_ms);
        self.tasks.spawn(self.identity.clone().keep_renewed(self.address.into(), renew_in));
        self.tasks.spawn(self.route.clone().close_when_idle());
        if let Some((_, feed)) = self.attaching.take() {
            self.tasks.spawn(feed.send_changes(self.queue.clone()));
        }
        Ok(())
    }

    fn handle_read(&mut self, read: v1::SpoolRead) {
        match read.attempt.parse().ok().and_then(|attempt| self.manager.attempt(attempt)) {
            None => post(&self.queue, Up::Answer(v1::SpoolAnswer { id: read.id, unknown: true, ..Default::default() })),
            Some(_) if self.tasks.len() >= MAX_READS => tracing::debug!("too many reads are waiting; ignoring one"),
            Some(attempt) => drop(self.tasks.spawn(attempt.answer(read, self.queue.clone(), self.route.clone()))),
        }
    }
}

fn disconnect(status: Status) -> Disconnect {
    match status.code() {
        Code::PermissionDenied | Code::Unauthenticated | Code::NotFound => Disconnect::Refused(status),
        _ => Disconnect::Broken(explain(&status)),
    }
}

fn post(channel: &mpsc::Sender<v1::AgentMessage>, body: Up) {
    let _ = channel.try_send(v1::AgentMessage { body: Some(body) });
}

fn urgent_first((): &mut ()) -> PollNext {
    PollNext::Left
}
