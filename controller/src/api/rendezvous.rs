//! The ssh rendezvous: brings a host's end of an ssh session to the controller at which the client waits.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::{StreamExt, future, stream};
use leasehand_model::{AttemptId, HostName};
use leasehand_proto::v1::peers_client::PeersClient;
use leasehand_proto::v1::{self, ssh_output::Body};
use leasehand_proto::{SSH_CLIENT_HEADER, Wire};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Response, Status, Streaming};

use super::Api;
use super::response_sink::Streamed;

const ARRIVAL_WITHIN: Duration = Duration::from_secs(10);
const BACKLOG: usize = 4;

/// The clients that wait here for their hosts, by ticket.
#[derive(Default)]
pub struct SshRendezvous(Arc<Waiting>);

#[derive(Default)]
struct Waiting(Mutex<HashMap<u64, WaitingClient>>);

struct WaitingClient {
    host: HostName,
    address: Option<SocketAddr>,
    arrive: oneshot::Sender<HostEnd>,
}

/// One waiting client's entry in the rendezvous. Dropping it withdraws the entry.
pub struct Reservation {
    waiting: Arc<Waiting>,
    ticket: u64,
    arrival: oneshot::Receiver<HostEnd>,
}

pub struct HostEnd {
    pub attempt: AttemptId,
    /// Dropping it tells the host that the session is over.
    pub input: mpsc::Sender<Result<v1::SshRequest, Status>>,
    pub output: Streaming<v1::SshOutput>,
}

impl SshRendezvous {
    /// A client that repeats its request takes the place of its earlier self.
    pub fn reserve(&self, ticket: u64, host: HostName, address: Option<SocketAddr>) -> Reservation {
        let (arrive, arrival) = oneshot::channel();
        self.0.lock().insert(ticket, WaitingClient { host, address, arrive });
        Reservation { waiting: self.0.clone(), ticket, arrival }
    }

    /// Returns the client's address.
    fn join(&self, ticket: u64, host: &str, end: HostEnd) -> Result<Option<SocketAddr>, Status> {
        let mut waiting = self.0.lock();
        waiting.get(&ticket).filter(|client| client.host.as_str() == host).ok_or_else(gone)?;
        let client = waiting.remove(&ticket).ok_or_else(gone)?;
        client.arrive.send(end).map(|()| client.address).map_err(|_| gone())
    }
}

impl Waiting {
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, WaitingClient>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation {
    pub async fn wait_for_host(mut self) -> Option<HostEnd> {
        (&mut self.arrival).await.ok()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.arrival.close();
        let mut waiting = self.waiting.lock();
        if waiting.get(&self.ticket).is_some_and(|client| client.arrive.is_closed()) {
            waiting.remove(&self.ticket);
        }
    }
}

impl Api {
    /// `caller` is the host if it calls itself. Otherwise a controller relays for it, and has said which it is.
    pub(super) async fn join_rendezvous(
        &self,
        caller: Option<HostName>,
        mut output: Streaming<v1::SshOutput>,
    ) -> Result<Response<Streamed<v1::SshRequest>>, Status> {
        let first = tokio::time::timeout(ARRIVAL_WITHIN, output.message()).await.unwrap_or(Ok(None))?;
        let Some(Body::Arrival(mut arrival)) = first.and_then(|message| message.body) else {
            return Err(Status::invalid_argument("a conversation must begin with an arrival"));
        };
        if let Some(host) = caller {
            arrival.host = host.to_wire();
            if arrival.controller != self.0.address {
                return self.relay(arrival, output).await;
            }
        }
        let (input, inputs) = mpsc::channel(BACKLOG);
        let end = HostEnd { attempt: Wire::from_wire(arrival.attempt)?, input, output };
        let client = self.0.rendezvous.join(arrival.ticket, &arrival.host, end)?;
        Ok(respond(ReceiverStream::new(inputs).boxed(), client.and_then(|address| address.to_string().parse().ok())))
    }

    async fn relay(
        &self,
        arrival: v1::Arrival,
        output: Streaming<v1::SshOutput>,
    ) -> Result<Response<Streamed<v1::SshRequest>>, Status> {
        // The address comes from the host, so only a registered controller's is dialled.
        if !self.0.members.borrow().addresses().contains(&arrival.controller) {
            return Err(gone());
        }
        // On a connection of its own, a session whose client does not read holds up nothing else.
        let channel = self.0.peers.dial_patiently(&arrival.controller).await;
        let channel = channel.map_err(|error| Status::unavailable(error.to_string()))?;
        let rest = output
            .take_while(|message| future::ready(message.is_ok()))
            .filter_map(|message| future::ready(message.ok()));
        let relayed = stream::iter([v1::SshOutput { body: Some(Body::Arrival(arrival)) }]).chain(rest);
        let input = PeersClient::new(channel).converse(relayed).await?;
        let client = input.metadata().get(SSH_CLIENT_HEADER).cloned();
        Ok(respond(input.into_inner().take_until(self.0.stopping.clone().cancelled_owned()).boxed(), client))
    }
}

/// The client's address goes to the host in a header, and so stays out of the run's record, which other users can read.
fn respond(input: Streamed<v1::SshRequest>, client: Option<AsciiMetadataValue>) -> Response<Streamed<v1::SshRequest>> {
    let mut response = Response::new(input);
    if let Some(address) = client {
        response.metadata_mut().insert(SSH_CLIENT_HEADER, address);
    }
    response
}

fn gone() -> Status {
    Status::not_found("no client waits for this session")
}
