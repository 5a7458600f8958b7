//! Simulated agents: each has its own key, its own mutual TLS connection and the real agent's state machine and dialling.
//!
//! Only the processes are missing. A job whose program is `hold` runs until it is released, and any other ends at once.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use leasehand_agent::AddressBook;
use leasehand_client::{AttemptId, Ending, Outcome, TokenSpec};
use leasehand_model::Moment;
use leasehand_model::agent::{AgentAction, AgentState};
use leasehand_model::link::{FromAgent, Instance, ToAgent, Welcome};
use leasehand_proto::v1::agent_message::Body as Up;
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::v1::enrolment_client::EnrolmentClient;
use leasehand_proto::v1::gateway_message::Body as Down;
use leasehand_proto::{PROTOCOL, Wire, v1};
use leasehand_tests::harness::Cluster;
use leasehand_transport::{Credentials, Dialer, JoinToken, PrivateKey, Trust, jitter};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

pub const HOLD: &str = "hold";
const SLOTS: u32 = 16;
const ENROLLING_AT_ONCE: usize = 64;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Dropping it closes every connection.
#[derive(Default)]
pub struct Fleet {
    cues: Vec<watch::Sender<Cue>>,
    agents: JoinSet<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Cue {
    /// Held jobs end.
    Release,
    /// The agent stops dead with its connection open, until the next cue.
    Freeze,
}

impl Fleet {
    /// Enrols and starts more hosts, named `sim-N`, with the label `group`.
    pub async fn grow(&mut self, cluster: &Cluster, count: usize, group: &str) {
        let names = (self.cues.len()..self.cues.len() + count).map(|number| format!("sim-{number}"));
        self.enrol(names, token(cluster, group).await.parse().unwrap(), &cluster.addresses).await;
    }

    pub async fn enrol(&mut self, names: impl Iterator<Item = String>, token: JoinToken, controllers: &[String]) {
        let enrol = |(number, name): (usize, String)| {
            let mut addresses = controllers.to_vec();
            addresses.rotate_left(number % controllers.len());
            tokio::spawn(enrol(name, token.clone(), addresses))
        };
        let mut enrolled = stream::iter(names.enumerate()).map(enrol).buffered(ENROLLING_AT_ONCE);
        while let Some(credentials) = enrolled.next().await {
            let (cue, cues) = watch::channel(Cue::Release);
            self.cues.push(cue);
            self.agents.spawn(Agent::new(credentials.unwrap(), cues).live());
        }
    }

    pub fn cue(&self, hosts: Range<usize>, cue: Cue) {
        self.cues[hosts].iter().for_each(|sender| _ = sender.send_replace(cue));
    }
}

/// A join token for any number of hosts, which get the label `group`.
pub async fn token(cluster: &Cluster, group: &str) -> String {
    let mut spec = TokenSpec::default();
    (spec.uses, spec.labels) = (Some(0), [("group".into(), group.into())].into());
    cluster.client.create_token(spec).await.unwrap().1
}

async fn enrol(name: String, token: JoinToken, addresses: Vec<String>) -> Credentials {
    let (key, dialer) = (PrivateKey::generate().unwrap(), Dialer::new(Trust::Pinned(&token)).unwrap());
    let signing_request = key.signing_request().unwrap().into();
    let request = v1::EnrolRequest { token_id: token.id, token_secret: token.secret, name, signing_request };
    let channel = dialer.with_timeout(Duration::from_secs(30)).connect(&addresses[0]).await.unwrap();
    let issued = EnrolmentClient::new(channel).enrol(request).await.unwrap().into_inner();
    Credentials::new(key, &issued.certificate, &issued.authorities, addresses).unwrap()
}

struct Agent {
    credentials: Credentials,
    state: AgentState,
    held: BTreeSet<AttemptId>,
    cues: watch::Receiver<Cue>,
    receipt: leasehand_client::Bytes,
    /// The span over which the last controller asked that the next dial be spread.
    redial: Duration,
}

impl Agent {
    fn new(credentials: Credentials, cues: watch::Receiver<Cue>) -> Agent {
        let instance = Instance { boot: "boot".into(), directory: credentials.identity().key.clone() };
        let (held, receipt, lease, redial) = Default::default();
        Agent { credentials, state: AgentState::new(instance, lease), held, cues, receipt, redial }
    }

    async fn live(mut self) {
        let dialer = Dialer::new(Trust::Mutual(&self.credentials)).unwrap();
        let mut addresses = AddressBook::new(self.credentials.controllers.clone());
        let mut backoff = addresses.backoff();
        loop {
            sleep(backoff.next_delay()).await;
            let (address, channel) = addresses.dial(&dialer, |_, _| false).await;
            if let Some(lease) = self.attach(channel.unwrap()).await {
                addresses.record_attach(lease);
                backoff = addresses.backoff();
            }
            addresses.demote(&address);
            sleep(jitter(self.state.redial_within(now(), std::mem::take(&mut self.redial)))).await;
        }
    }

    /// Returns the lease, if one was granted.
    async fn attach(&mut self, channel: Channel) -> Option<Duration> {
        let facts = [("os", "debian"), ("os_version", "12"), ("arch", "x86_64"), ("kernel", "6.1.0"), ("cpus", "4")];
        let hello = self.state.attach(now(), 0, SLOTS, facts.map(|(key, value)| (key.into(), value.into())).into());
        let (outbox, outbound) = mpsc::channel(1024);
        let post = |body| _ = outbox.try_send(v1::AgentMessage { body: Some(body) });
        let (hello, receipt) = (hello.to_wire(), self.receipt.clone());
        post(Up::Attach(v1::Attach {
            protocol: PROTOCOL,
            oldest_protocol: PROTOCOL,
            hello,
            receipt,
            version: "simulated".into(),
        }));
        let call = async {
            AgentsClient::new(channel).link(ReceiverStream::new(outbound)).await.map(tonic::Response::into_inner)
        };
        let (mut inbound, mut lease) = (stream::once(call).try_flatten().boxed(), None);
        'linked: while let Some(deadline) = self.state.next_deadline() {
            tokio::select! {
                biased;
                message = inbound.next() => match message.and_then(Result::ok).and_then(|message| self.open(message)) {
                    Some(Down::Attached(attached)) => {
                        let welcome = Welcome::from_wire(attached.welcome).unwrap();
                        (lease, self.receipt) = (Some(welcome.lease), attached.receipt);
                        self.state.handle_message(now(), ToAgent::Welcome(welcome));
                    }
                    Some(Down::Ack(echo)) => self.state.handle_message(now(), ToAgent::Ack(echo)),
                    Some(Down::Order(order)) => self.state.handle_message(now(), ToAgent::Order(Wire::from_wire(order).unwrap())),
                    // There is never any output, so a read is held as a real agent holds it.
                    Some(Down::Read(_) | Down::Learn(_)) => {}
                    None => break,
                },
                () = sleep(deadline.since(now())) => self.state.handle_timeout(now()),
                Ok(()) = self.cues.changed() => {
                    _ = self.cues.wait_for(|cue| *cue == Cue::Release).await.map(drop);
                    std::mem::take(&mut self.held).into_iter().for_each(|attempt| self.end(attempt, Ending::Exited));
                }
            }
            while let actions @ [_, ..] = &self.state.take_actions()[..] {
                for action in actions.iter().cloned() {
                    match action {
                        AgentAction::Send(FromAgent::Heartbeat(beat)) => post(Up::Heartbeat(beat)),
                        AgentAction::Send(FromAgent::Report(report)) => post(Up::Report(report.to_wire())),
                        AgentAction::Spawn(start) if start.argv[0] == HOLD => _ = self.held.insert(start.attempt),
                        AgentAction::Spawn(start) => self.end(start.attempt, Ending::Exited),
                        AgentAction::Kill(attempt, ending) => self.end(attempt, ending),
                        AgentAction::Abandon(_) => break 'linked,
                        AgentAction::Send(FromAgent::Hello(_) | FromAgent::Facts(_))
                        | AgentAction::Extend(_)
                        | AgentAction::Forget(_) => {}
                    }
                }
            }
        }
        self.state.handle_closed();
        lease
    }

    fn open(&mut self, message: v1::GatewayMessage) -> Option<Down> {
        self.redial = Duration::from_millis(message.redial_ms.into());
        message.body
    }

    fn end(&mut self, attempt: AttemptId, ending: Ending) {
        let mut outcome = Outcome::default();
        (outcome.ending, outcome.ran, outcome.exit_code) = (ending, true, (ending == Ending::Exited).then_some(0));
        self.held.remove(&attempt);
        self.state.handle_finished(now(), attempt, outcome);
    }
}

fn now() -> Moment {
    Moment(1) + START.elapsed()
}
