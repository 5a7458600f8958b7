//! Sends each call to the member that is in use, and moves on when that one fails.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use etcd_client::Client;
use tokio::sync::watch;

use super::fault::Fault;
use crate::store::{Result, StoreError};

pub(super) struct Members {
    pub all: Vec<Member>,
    /// Calls and watches share this, so whichever first notices a bad member moves the others off it.
    current: watch::Sender<usize>,
    ever_answered: AtomicBool,
}

pub(super) struct Member {
    pub endpoint: String,
    pub client: Client,
    /// For asking its status, which `client` is refused while the member has no leader.
    pub probe: Client,
}

/// When a failed call may go to the next member.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeat {
    Always,
    IfUnsent,
}

impl Members {
    pub fn new(all: Vec<Member>) -> Self {
        Self { all, current: watch::Sender::new(0), ever_answered: AtomicBool::new(false) }
    }

    /// Tries each member at most once, each for at most `limit`.
    pub async fn call<T, F>(&self, limit: Duration, repeat: Repeat, mut request: impl FnMut(Client) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, etcd_client::Error>>,
    {
        let (first, mut failures) = (self.current(), Vec::new());
        for index in (first..self.all.len()).chain(0..first) {
            let Member { endpoint, client, .. } = &self.all[index];
            let (why, unsent) = match within(limit, request(client.clone())).await {
                Ok(reply) => {
                    self.ever_answered.store(true, Ordering::Relaxed);
                    return Ok(reply);
                }
                Err(Fault::Answer(error)) => return Err(error),
                Err(Fault::Unsent(why)) => (why, true),
                Err(Fault::Unknown(why)) => (why, false),
            };
            self.leave(index, &why);
            if !unsent && repeat == Repeat::IfUnsent {
                return Err(StoreError::InDoubt(format!("etcd at {endpoint}: {why}")));
            }
            failures.push(format!("etcd at {endpoint}: {why}"));
        }
        // etcd refuses a client certificate after the handshake, which often shows as no more than a broken pipe.
        if !self.ever_answered.load(Ordering::Relaxed) {
            failures.push(
                "it has never answered, so check --etcd, and for TLS --etcd-ca, --etcd-cert and --etcd-key".into(),
            );
        }
        Err(StoreError::Unavailable(failures.join("; ")))
    }

    pub fn current(&self) -> usize {
        *self.current.borrow()
    }

    /// Moves on from a member that has failed, unless another call already has. If each of several failing calls
    /// advanced the index, it could wrap round to the bad member again.
    pub fn leave(&self, index: usize, why: &str) {
        let next = (index + 1) % self.all.len();
        let moved = self.current.send_if_modified(|current| {
            if *current != index || next == index {
                return false;
            }
            *current = next;
            true
        });
        if moved {
            tracing::debug!(endpoint = self.all[index].endpoint, why, "moving to the next etcd member");
        }
    }

    /// Waits until another member than this one is in use.
    pub async fn left(&self, index: usize) {
        let _ = self.current.subscribe().wait_for(|current| *current != index).await;
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = std::result::Result<T, etcd_client::Error>>,
) -> std::result::Result<T, Fault> {
    Ok(tokio::time::timeout(limit, request).await.map_err(|_| Fault::Unknown(format!("no answer in {limit:?}")))??)
}
