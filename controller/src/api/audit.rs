//! Puts denials, backups and deletions of output in the event log. What changes the store writes its own event.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use leasehand_model::EventKind;
use leasehand_model::request::Audit;
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, peers_client::PeersClient};
use leasehand_transport::Kind;
use serde_json::json;
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};

use super::Api;
use super::forward::{self, Route};
use super::rate_limit::{KeyedRateLimiter, RateLimiter};
use crate::node::Node;
use crate::pki::Peer;

/// A denial is answered only once it is in the audit trail. If the leader cannot record it in this time, it is answered
/// all the same, so that an outage does not look like a hang.
const RECORD_WITHIN: Duration = Duration::from_secs(1);
/// How many denials are recorded at once, and how often after that. Each user has an allowance of their own, so that
/// nobody else can use it up. Refused agents keep trying, so they get less, and share a second one.
const EACH_USER: (u32, Duration) = (100, Duration::from_secs(1));
const EACH_OTHER: (u32, Duration) = (5, Duration::from_secs(60));
const ALL_OTHERS: (u32, Duration) = (200, Duration::from_millis(200));
/// Refused logins go by their addresses, one of which may be a dashboard's for a whole team, and share a third.
const EACH_LOGIN_ADDRESS: (u32, Duration) = (100, Duration::from_secs(5));
const ALL_LOGINS: (u32, Duration) = (500, Duration::from_secs(1));
const LOG_IN: &str = "/leasehand.v1.Logins/LogIn";

/// Which allowances a denial is recorded under.
#[derive(Clone, Copy)]
enum Denied {
    User,
    Login,
    Other,
}

/// Keeps a caller who is denied over and over from filling the store.
#[derive(Default)]
pub struct DenialRateLimiter(Mutex<Limiters>);

#[derive(Default)]
struct Limiters {
    /// With the number of denials that were only counted.
    each: KeyedRateLimiter<u64>,
    others: RateLimiter,
    logins: RateLimiter,
}

/// Records a call if these headers deny it. A forwarded call is left to the controller that its caller reached.
pub async fn watch(node: &Arc<Node>, peer: &Peer, path: &str, headers: &http::HeaderMap) {
    let kind = peer.identity.as_ref().map(|who| who.kind);
    let Some(status) = Status::from_header_map(headers).filter(|_| kind != Some(Kind::Controller)) else { return };
    if !matches!(status.code(), Code::PermissionDenied | Code::Unauthenticated) {
        return;
    }
    node.meters.count_denial(kind.map_or("anonymous", Kind::as_str));
    let source = peer.identity.as_ref().map_or("anonymous".into(), |who| format!("{}/{}", who.kind, who.name));
    let (account, denied) = match kind {
        Some(Kind::User) => (source.clone(), Denied::User),
        None if path == LOG_IN => (peer.address.ip().to_string(), Denied::Login),
        _ => (source.clone(), Denied::Other),
    };
    let Some(unrecorded) = node.denial_limiter.admit(&account, denied, Instant::now()) else { return };
    let (call, reason) = (path.rsplit('.').next().unwrap_or_default(), format!("{:.500}", status.message()));
    tracing::warn!(from = %peer.address, "denied {call} to {source}: {reason:?}");
    let data = json!({"call": call, "reason": reason, "from": peer.address.ip(), "unrecorded": unrecorded});
    let node = node.clone();
    // In a task of its own, so that a caller cannot avoid the record by hanging up.
    let recording = async move { record(&node, EventKind::AuditDenied, source, &data).await };
    let recording = tokio::spawn(super::scope::from(Some(peer.address.ip().to_canonical()), recording));
    _ = timeout(RECORD_WITHIN, recording).await;
}

pub async fn record(node: &Arc<Node>, kind: EventKind, source: String, data: &serde_json::Value) -> Result<(), Status> {
    let request = v1::AuditRequest { kind: kind.to_wire(), source, data: data.to_string() };
    match forward::find_leader(node, false).await? {
        Route::Here => Api(node.clone()).audit_here(request).await,
        Route::Leader(leader) => leader
            .call(node, |channel| async { PeersClient::new(channel).audit(forward::request(request)).await })
            .await
            .map(drop),
    }
}

impl Api {
    pub(super) async fn audit_here(
        &self,
        v1::AuditRequest { kind, source, data }: v1::AuditRequest,
    ) -> Result<(), Status> {
        let kind = EventKind::from_wire(kind)?;
        if !matches!(kind, EventKind::AuditDenied | EventKind::AuditBackup | EventKind::AuditOutputDeleted) {
            return Err(Status::invalid_argument("that kind of event is not for the audit trail"));
        }
        self.serve(Audit { kind, source, data }).await
    }
}

impl DenialRateLimiter {
    /// None if this denial is only counted. Otherwise, how many were only counted since the caller's last record.
    fn admit(&self, source: &str, denied: Denied, now: Instant) -> Option<u64> {
        let Limiters { each, others, logins } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (own, unrecorded) = each.of(source, now);
        let spend = |limiter: &mut RateLimiter, (burst, period): (u32, Duration)| {
            limiter.spend(period, period * burst, now).is_some()
        };
        let recorded = match denied {
            Denied::User => spend(own, EACH_USER),
            Denied::Login => spend(own, EACH_LOGIN_ADDRESS) && spend(logins, ALL_LOGINS),
            Denied::Other => spend(own, EACH_OTHER) && spend(others, ALL_OTHERS),
        };
        if recorded {
            return Some(std::mem::take(unrecorded));
        }
        *unrecorded += 1;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_denials_is_counted_and_hides_nobody_elses() {
        let (denial_limiter, now) = (DenialRateLimiter::default(), Instant::now());
        assert_eq!((0..1_000).filter_map(|_| denial_limiter.admit("user/loud", Denied::User, now)).count(), 100);
        assert_eq!(
            (0..1_000).filter_map(|n| denial_limiter.admit(&format!("host/h{n}"), Denied::Other, now)).count(),
            200
        );
        assert_eq!((0..1_000).filter_map(|_| denial_limiter.admit("::1", Denied::Login, now)).count(), 100);
        assert_eq!(denial_limiter.admit("user/quiet", Denied::User, now), Some(0));
        assert_eq!(denial_limiter.admit("user/loud", Denied::User, now + Duration::from_secs(1)), Some(900));
    }
}
