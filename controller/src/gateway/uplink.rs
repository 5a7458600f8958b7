//! Keeps the gateway linked to whichever controller leads.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{Stream, StreamExt, stream};
use leasehand_model::link::{HostMessage, LeaderMessage};
use leasehand_proto::v1::peers_client::PeersClient;
use leasehand_proto::{MAX_MESSAGE_BYTES, Wire, v1};
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::transport::Channel;
use tonic::{Response, Streaming};
use tracing::{debug, warn};

use crate::clock;
use crate::cluster::{self, ElectedLeader, LogThrottle, Registered};
use crate::node::Node;

/// A batch on a link is closed once it is this large.
const BATCH_BYTES: usize = 512 << 10;
const BATCH_LENGTH: usize = 512;

/// Links to the current leader, and links again whenever the link fails, the leader changes or this controller
/// registers anew.
pub async fn stay_linked(node: Arc<Node>) -> anyhow::Result<()> {
    let (mut registration, mut members) = (node.registration.subscribe(), node.members.subscribe());
    let (mut backoff, log_throttle) = (cluster::backoff(), LogThrottle::default());
    loop {
        let (me, elected) = (registration.borrow_and_update().registered, members.borrow_and_update().leader.clone());
        let mut here = JoinSet::new();
        let linked = async {
            let (Some(me), Some(elected)) = (me, &elected) else { return std::future::pending().await };
            let ended = if elected.id == me.id {
                // Nothing is evicted for this link's delays, and there it spares each message a change of threads.
                here.spawn_on(link_here(node.clone(), me), &node.host_runtime);
                here.join_next().await.map_or(Ok(()), |ended| ended?)
            } else {
                link_to(&node, me, elected).await
            };
            match ended {
                Err(error) if elected.id != me.id && log_throttle.allows(&elected.address, clock::steady()) => {
                    warn!("no link to the leader at {}, so agents cannot attach here: {error:#}", elected.address);
                }
                ended => debug!(leader = elected.address, "the link has ended: {ended:?}"),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        };
        let moved = tokio::select! {
            () = linked => false,
            _ = registration.wait_for(|registration| registration.registered != me) => true,
            _ = members.wait_for(|members| members.leader != elected) => true,
        };
        // The next link must not begin while this one can still deliver.
        here.shutdown().await;
        if moved {
            backoff.reset();
        }
    }
}

/// Batches what is ready. An empty batch comes first, and after each `idle` in which nothing else did.
pub fn in_batches<P: Message, T: Wire<P>>(items: mpsc::Receiver<T>, idle: Duration) -> impl Stream<Item = Vec<P>> {
    stream::iter([Vec::new()]).chain(stream::unfold(items, move |mut items| async move {
        let Ok(first) = tokio::time::timeout(idle, items.recv()).await else { return Some((Vec::new(), items)) };
        let mut batch = vec![first?.to_wire()];
        let mut bytes = batch[0].encoded_len();
        while bytes < BATCH_BYTES
            && batch.len() < BATCH_LENGTH
            && let Ok(item) = items.try_recv()
        {
            bytes += batch.push_mut(item.to_wire()).encoded_len();
        }
        Some((batch, items))
    }))
}

async fn link_here(node: Arc<Node>, me: Registered) -> anyhow::Result<()> {
    let leading = node.leading.subscribe().wait_for(Option::is_some).await?.clone();
    let Some(leader) = leading else { return Ok(()) };
    let mut leader_messages = leader.link(me.id).await?;
    let mut host_messages = node.sessions.link();
    let up = async {
        let mut batch = Vec::new();
        while host_messages.recv_many(&mut batch, BATCH_LENGTH).await > 0 {
            leader.notify(me.id, std::mem::take(&mut batch)).await?;
        }
        Ok(())
    };
    let down = async {
        let mut batch = Vec::new();
        while leader_messages.recv_many(&mut batch, BATCH_LENGTH).await > 0 {
            node.sessions.handle_leader_messages(batch.drain(..));
        }
    };
    tokio::select! {
        ended = up => ended,
        () = down => Ok(()),
    }
}

async fn link_to(node: &Node, me: Registered, elected: &ElectedLeader) -> anyhow::Result<()> {
    let channel = node.peers.for_link(elected.id, &elected.address).await?;
    let mut leader = PeersClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut leader_messages = open(&mut leader, me, node.sessions.link()).await?.into_inner();
    while let Some(batch) = leader_messages.message().await? {
        node.sessions.handle_leader_messages(Vec::<LeaderMessage>::from_wire(batch.directives)?);
    }
    Ok(())
}

/// Boxed, because the compiler cannot see that this future is `Send` from inside another.
fn open(
    leader: &mut PeersClient<Channel>,
    me: Registered,
    host_messages: mpsc::Receiver<HostMessage>,
) -> BoxFuture<'_, tonic::Result<Response<Streaming<v1::Directives>>>> {
    let batches = in_batches::<v1::Notice, HostMessage>(host_messages, me.ttl / 4);
    Box::pin(leader.link(batches.map(move |batch| {
        let is_ignorable = |notice: &v1::Notice| matches!(notice.news, Some(v1::notice::News::Facts(_)));
        let (ignorable, notices) = batch.into_iter().partition(is_ignorable);
        v1::Notices { controller: me.id.0, notices, ignorable }
    })))
}
