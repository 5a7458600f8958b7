//! Passes a call to the leader as it is, and the leader's answer back.

use std::net::IpAddr;
use std::time::Duration;

use http::HeaderValue;
use leasehand_transport::{DialError, Kind, explain};
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Channel;
use tower::ServiceExt;

use super::auth::Caller;
use super::status::not_applied;
use crate::cluster;
use crate::node::Node;
use crate::pki::Peer;

/// Holds the kind, name and key of the user or host whose call this is, or nothing for an anonymous one.
pub const FORWARDED_FOR: &str = "leasehand-forwarded-for";

/// Holds the IP address of that caller.
const FORWARDED_FROM: &str = "leasehand-forwarded-from";

/// How long a call waits for a leader. That is enough for an election, and in an outage the client soon learns of it.
const LEADER_WITHIN: Duration = Duration::from_secs(4);

pub enum Route {
    Here,
    Leader(Remote),
}

pub struct Remote {
    pub address: String,
    pub channel: Channel,
}

/// A call that was forwarded once is never forwarded again, so none can go round in circles.
pub async fn find_leader(node: &Node, forwarded: bool) -> Result<Route, Status> {
    let (mut members, mut leading) = (node.members.subscribe(), node.leading.subscribe());
    let mut obstacle = "no controller leads; the store may be unreachable, see `leasehand status`".to_owned();
    let find = async {
        let mut backoff = cluster::backoff();
        loop {
            if leading.borrow_and_update().is_some() {
                return Ok(Route::Here);
            }
            let cluster::Members { leader, halted, .. } = members.borrow_and_update().clone();
            match leader.filter(|elected| elected.address != node.address) {
                _ if halted.is_some() => return Err(not_applied(halted.unwrap_or_default())),
                Some(_) if forwarded => return Err(not_applied("the leader has changed")),
                Some(elected) => match node.peers.shared(&elected.address).await {
                    Ok(channel) => return Ok(Route::Leader(Remote { address: elected.address, channel })),
                    Err(error) => obstacle = format!("the leader cannot be reached: {error}"),
                },
                None => {}
            }
            tokio::select! {
                _ = members.changed() => {}
                _ = leading.changed() => {}
                () = tokio::time::sleep(backoff.next_delay()) => {}
            }
        }
    };
    match tokio::time::timeout(LEADER_WITHIN, find).await {
        Ok(found) => found,
        Err(_) => Err(not_applied(node.disks.store_problem().await.unwrap_or(obstacle))),
    }
}

pub fn caller_in(header: &HeaderValue) -> Option<Caller> {
    let (kind, rest) = header.to_str().ok()?.split_once(' ')?;
    let (name, key) = rest.split_once(' ')?;
    let kind = Kind::from_word(kind)?;
    Some(Caller::new(kind, name, key))
}

/// The address of the user or host behind a call. Anybody could set the header, so it is believed only from a controller.
pub fn take_address(peer: &Peer, head: &mut http::request::Parts) -> Option<IpAddr> {
    let claimed = head.headers.remove(FORWARDED_FROM).and_then(|value| value.to_str().ok()?.parse().ok());
    let is_controller = peer.identity.as_ref().is_some_and(|who| who.kind == Kind::Controller);
    let is_for_another =
        head.headers.contains_key(FORWARDED_FOR) || head.uri.path().starts_with("/leasehand.v1.Peers/");
    if is_controller && is_for_another { claimed } else { Some(peer.address.ip().to_canonical()) }
}

/// A request to the leader on behalf of this task's caller.
pub fn request<T>(message: T) -> tonic::Request<T> {
    let mut request = super::trace::request(message);
    if let Some(value) = super::scope::address().and_then(|address| address.to_string().parse().ok()) {
        request.metadata_mut().insert(FORWARDED_FROM, value);
    }
    request
}

impl Remote {
    /// Makes a call of this controller's own. After a failure of the connection, the next one dials afresh.
    pub async fn call<T, F: Future<Output = Result<T, Status>>>(
        self,
        node: &Node,
        call: impl FnOnce(Channel) -> F,
    ) -> Result<T, Status> {
        call(self.channel).await.map_err(|status| {
            if std::error::Error::source(&status).is_none() {
                return status;
            }
            node.peers.forget(&self.address);
            Status::unavailable(format!("the leader did not answer: {}", explain(&status)))
        })
    }

    pub async fn forward(
        self,
        node: &Node,
        mut head: http::request::Parts,
        body: Body,
        address: Option<IpAddr>,
    ) -> Result<http::Response<Body>, Status> {
        let caller = head
            .extensions
            .get()
            .map(|Caller { kind, name, key, .. }| format!("{kind} {name} {key}"))
            .unwrap_or_default();
        head.headers
            .insert(FORWARDED_FOR, caller.parse().map_err(|_| Status::internal("the caller's name is not text"))?);
        if let Some(value) = address.and_then(|address| address.to_string().parse().ok()) {
            head.headers.insert(FORWARDED_FROM, value);
        }
        head.extensions.clear();
        let mut members = node.members.subscribe();
        let replaced =
            members.wait_for(|members| members.leader.as_ref().is_none_or(|elected| elected.address != self.address));
        let failure = tokio::select! {
            answer = self.channel.oneshot(http::Request::from_parts(head, body)) => match answer {
                Ok(response) => return Ok(response),
                Err(error) if DialError::behind(&error).is_some() => not_applied(explain(&error)),
                Err(error) => Status::unavailable(format!("the leader did not answer: {}", explain(&error))),
            },
            _ = replaced => Status::unavailable("the leader changed during the call"),
        };
        node.peers.forget(&self.address);
        Err(failure)
    }
}
