//! Takes events from users, hosts and the webhook to the leader. The source comes from the way in, never the request.

use std::error::Error as _;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use leasehand_model::HostName;
use leasehand_model::request::{Emission, Emitted};
use leasehand_proto::v1::{self, peers_client::PeersClient};
use leasehand_transport::explain;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

use super::Api;
use super::forward::{self, Route};
use super::rate_limit::KeyedRateLimiter;
use super::submission::{key_hashes, request_hash};
use crate::cluster;
use crate::node::Node;

pub const WEBHOOK: &str = "webhook";

/// How long a post waits for a leader. That is enough for a failover, and in an outage the sender soon learns that it
/// must retry.
const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(10);

/// A host may emit this many events, and bytes of data, in a second.
const HOST_RATE: (u32, u32) = (100, 1 << 20);
/// It may save up its rate for this long, and be delayed for as long before it is refused.
const HOST_BURST: Duration = Duration::from_secs(5);

/// Holds each host to its rate, so that one host cannot fill the store or crowd out the others.
#[derive(Default)]
pub struct EmitRateLimiter(Mutex<KeyedRateLimiter>);

impl Api {
    pub(super) async fn emit_from(&self, source: String, request: v1::EmitRequest) -> Result<v1::EmitResponse, Status> {
        let v1::EmitRequest { tag, data, key, request_id, cause } = request;
        // Keys of runs and of events share one index. No user's name has a colon, so this prefix keeps an event's key
        // from ever meeting a run's.
        let owner = format!("event:{source}");
        let key = key_hashes(&owner, &key, || format!("{}\n{}", tag.trim(), data.trim()).into_bytes())?;
        let (request, cause) = (request_hash(&owner, &request_id), cause.parse().ok());
        let emission = Emission { tag, data, source, key, request, cause };
        let Emitted { seq, existing } = self.serve(emission).await?;
        Ok(v1::EmitResponse { seq, existing })
    }
}

/// Takes a post's event to whichever controller leads. Its request id makes it safe to repeat across a failover.
pub async fn emit_webhook(node: &Arc<Node>, request: v1::EmitRequest) -> Result<v1::EmitResponse, Status> {
    let request = v1::EmitRequest { request_id: format!("{:032x}", fastrand::u128(..)), ..request };
    let mut obstacle = "the leader did not answer".to_owned();
    let persist = async {
        let mut backoff = cluster::backoff();
        loop {
            match offer(node, request.clone()).await {
                Err(status) if is_transient(&status) => obstacle = explain(&status),
                answer => return answer,
            }
            sleep(backoff.next_delay()).await;
        }
    };
    let answer = timeout(WEBHOOK_TIMEOUT, persist).await;
    answer.unwrap_or_else(|_| Err(Status::unavailable(obstacle)))
}

async fn offer(node: &Arc<Node>, request: v1::EmitRequest) -> Result<v1::EmitResponse, Status> {
    match forward::find_leader(node, false).await? {
        Route::Here => Api(node.clone()).emit_from(WEBHOOK.to_owned(), request).await,
        Route::Leader(leader) => {
            let emit = |channel| async { PeersClient::new(channel).emit_webhook(request).await };
            Ok(leader.call(node, emit).await?.into_inner())
        }
    }
}

fn is_transient(status: &Status) -> bool {
    status.source().is_some() || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
}

impl EmitRateLimiter {
    /// Returns when it is this event's turn.
    pub async fn admit(&self, host: &HostName, bytes: usize) -> Result<(), Status> {
        let delay = self.reserve(host, bytes, Instant::now()).ok_or_else(|| {
            let (events, mebibytes) = (HOST_RATE.0, HOST_RATE.1 >> 20);
            Status::resource_exhausted(format!(
                "{host} is over a host's limit of {events} events or {mebibytes} MiB a second; try again later"
            ))
        })?;
        if !delay.is_zero() {
            sleep(delay).await;
        }
        Ok(())
    }

    fn reserve(&self, host: &HostName, bytes: usize, now: Instant) -> Option<Duration> {
        let second = Duration::from_secs(1);
        let cost = (second / HOST_RATE.0).max(second * u32::try_from(bytes).ok()? / HOST_RATE.1);
        let mut limiters = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (limiter, ()) = limiters.of(host.as_str(), now);
        Some(limiter.spend(cost, 2 * HOST_BURST, now)?.saturating_sub(HOST_BURST))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_let_through_then_slowed_then_refused_and_no_other_is() {
        let (emit_limiter, now) = (EmitRateLimiter::default(), Instant::now());
        let [loud, quiet]: [HostName; 2] = ["loud", "quiet"].map(|name| name.parse().unwrap());
        let delays: Vec<_> = (0..1_100).map_while(|_| emit_limiter.reserve(&loud, 10, now)).collect();
        assert_eq!((delays.len(), delays[499], delays[599]), (1_000, Duration::ZERO, Duration::from_secs(1)));
        assert_eq!(emit_limiter.reserve(&quiet, 10, now), Some(Duration::ZERO));
        assert_eq!(emit_limiter.reserve(&loud, 10, now + 2 * HOST_BURST), Some(Duration::ZERO));
    }

    #[test]
    fn large_events_count_by_their_size() {
        let (emit_limiter, now, host) = (EmitRateLimiter::default(), Instant::now(), "h".parse().unwrap());
        assert_eq!((0..100).map_while(|_| emit_limiter.reserve(&host, 512 << 10, now)).count(), 20);
    }
}
