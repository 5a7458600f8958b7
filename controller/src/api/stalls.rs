//! Sheds followers that have stopped reading, so that together they hold a bounded part of the controller's memory.
//!
//! A follower stalls when its user leaves it in a pager, say. It can resume from where it was, so nothing is lost by
//! ending its response, and the SDK does resume by itself. There are three steps, each with a limited number of places:
//!
//! 1. The response stays open, with whatever waits to be sent.
//! 2. What waits is thrown away, and the response ends as UNAVAILABLE when the client gets that far.
//! 3. The connection is closed, which is the only way to free the few messages that HTTP/2 has already taken.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::StreamExt;
use futures::task::AtomicWaker;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::Api;
use super::response_sink::{ResponseSink, Streamed};
use crate::node::Node;
use crate::pki::Peer;
use crate::reading::{FOLLOWER_BYTES, TOTAL_BYTES};

/// A follower is stalled when its connection has taken no message for this long.
const STALL: Duration = Duration::from_millis(500);
/// These can hold half of the memory for output at most, so followers that read always find room.
const MAX_KEPT: usize = TOTAL_BYTES / FOLLOWER_BYTES / 2;
/// Each of these holds about 1 MiB.
const MAX_SHED: usize = 128;

/// The places for stalled followers.
pub struct StallLimits {
    kept: Semaphore,
    shed: Semaphore,
}

/// A response that can be taken away from its connection. Dropping it ends its producer, and frees its messages.
struct Sheddable<T>(Mutex<Option<Streamed<T>>>);

/// Stands between a response and its connection's task, to learn when a message is waiting for that task.
struct Demand {
    /// True while the connection has taken all that there is. It changes whenever the connection asks for more.
    caught_up: watch::Sender<bool>,
    connection: AtomicWaker,
}

impl Default for StallLimits {
    fn default() -> StallLimits {
        StallLimits { kept: Semaphore::new(MAX_KEPT), shed: Semaphore::new(MAX_SHED) }
    }
}

impl Api {
    /// Like [`Api::stream`], for a response that its client can resume, and that may therefore be shed.
    pub(super) fn resumable_stream<Q, T, F>(
        &self,
        request: Request<Q>,
        produce: impl FnOnce(Q, ResponseSink<T>) -> F,
    ) -> Result<Response<Streamed<T>>, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let connection = request.extensions().get::<Peer>().map(|peer| peer.closer.clone()).unwrap_or_default();
        let messages = self.stream(|sink| produce(request.into_inner(), sink))?.into_inner();
        let response = Arc::new(Sheddable(Mutex::new(Some(messages))));
        let demand = Arc::new(Demand { caught_up: watch::Sender::new(true), connection: AtomicWaker::new() });
        let caught_up = demand.caught_up.subscribe();
        self.0.spawn(watch_for_stalls(self.0.clone(), Arc::downgrade(&response), caught_up, connection));
        Ok(Response::new(futures::stream::poll_fn(move |context| response.poll_next(context, &demand)).boxed()))
    }
}

/// Returns when the response has been dropped, or its connection closed.
async fn watch_for_stalls<T>(
    node: Arc<Node>,
    response: Weak<Sheddable<T>>,
    mut caught_up: watch::Receiver<bool>,
    connection: CancellationToken,
) {
    loop {
        if caught_up.wait_for(|caught_up| !caught_up).await.is_err() {
            return;
        }
        // The timer is not reset for each message, which keeps a fast follower cheap.
        tokio::time::sleep(STALL).await;
        if caught_up.has_changed().unwrap_or(true) {
            continue;
        }
        let Ok(_place) = node.stall_limits.kept.try_acquire() else { break };
        _ = caught_up.changed().await;
    }
    node.meters.count_shed_follower();
    drop(response.upgrade().and_then(|response| response.lock().take()));
    match node.stall_limits.shed.try_acquire() {
        Ok(_place) => while caught_up.changed().await.is_ok() {},
        Err(_) => connection.cancel(),
    }
}

impl<T> Sheddable<T> {
    fn poll_next(&self, context: &mut Context<'_>, demand: &Arc<Demand>) -> Poll<Option<Result<T, Status>>> {
        demand.connection.register(context.waker());
        // This comes first, because a message may arrive as soon as the poll has found none.
        demand.caught_up.send_replace(true);
        let waker = Waker::from(demand.clone());
        let next = match &mut *self.lock() {
            Some(messages) => messages.poll_next_unpin(&mut Context::from_waker(&waker)),
            None => Poll::Ready(Some(Err(Status::unavailable("the client read too slowly; resume from here")))),
        };
        if next.is_ready() {
            demand.caught_up.send_replace(false);
        }
        next
    }

    fn lock(&self) -> MutexGuard<'_, Option<Streamed<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Demand {
    fn wake(self: Arc<Self>) {
        self.caught_up.send_replace(false);
        self.connection.wake();
    }
}
