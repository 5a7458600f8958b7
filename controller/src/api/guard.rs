//! Establishes who makes each call, and holds it to the [table](super::table).

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use leasehand_model::HostName;
use leasehand_proto::CONTROLLERS_HEADER;
use leasehand_transport::Kind;
use tonic::Status;
use tonic::body::Body;
use tower::Service;

use super::forward::{self, FORWARDED_FOR, Route};
use super::status::not_applied;
use super::table::{self, Answerer, Callers};
use crate::node::Node;
use crate::pki::Peer;

/// Who makes a call. It comes from the connection, never from the request's body.
#[derive(Clone, Debug)]
pub struct Caller {
    pub kind: Kind,
    pub name: String,
    /// The fingerprint of its key.
    pub key: String,
}

#[derive(Clone)]
pub struct Guard<S> {
    node: Arc<Node>,
    inner: S,
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Caller, Status> {
        request
            .extensions()
            .get()
            .cloned()
            .ok_or_else(|| Status::unauthenticated("this call needs a client certificate"))
    }

    pub fn host(&self) -> Result<HostName, Status> {
        self.name.parse().map_err(|_| Status::unauthenticated("the certificate does not name a host"))
    }
}

impl<S> Guard<S> {
    pub fn new(node: Arc<Node>, inner: S) -> Guard<S> {
        Guard { node, inner }
    }
}

impl<S> Service<http::Request<Body>> for Guard<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
{
    type Response = http::Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let fresh = self.inner.clone();
        let (node, mut inner) = (self.node.clone(), std::mem::replace(&mut self.inner, fresh));
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let direct = head.extensions.get::<Peer>().is_some_and(|peer| peer.via.is_empty());
            let mut response = match admit(&node, &mut head).await {
                Ok(Route::Here) => inner.call(http::Request::from_parts(head, body)).await?,
                Ok(Route::Leader(leader)) => leader.forward(&node, head, body).await.unwrap_or_else(Status::into_http),
                Err(status) => status.into_http(),
            };
            // The leader has added its own to an answer that was forwarded.
            response.headers_mut().remove(CONTROLLERS_HEADER);
            if direct && let Ok(addresses) = node.members.borrow().addresses().join(",").parse() {
                response.headers_mut().insert(CONTROLLERS_HEADER, addresses);
            }
            Ok(response)
        })
    }
}

async fn admit(node: &Node, head: &mut http::request::Parts) -> Result<Route, Status> {
    let (callers, answerer) = table::rule(head.uri.path())
        .ok_or_else(|| Status::unimplemented("this controller has no such call; it may be older than the caller"))?;
    let peer = head.extensions.get::<Peer>().cloned().ok_or_else(|| Status::internal("the connection is unknown"))?;
    let connected =
        peer.identity.as_ref().map(|who| Caller { kind: who.kind, name: who.name.clone(), key: who.key.clone() });
    if let Some(Caller { kind, name, key }) = connected.as_ref().filter(|who| who.kind != Kind::Controller) {
        node.directory.track(*kind, name, key, &peer);
    }
    // Only a controller is believed about whose call it passes on, and only for calls that are passed on.
    let passed_on = answerer == Answerer::Leader && connected.as_ref().is_some_and(|who| who.kind == Kind::Controller);
    let forwarded = head.headers.remove(FORWARDED_FOR).filter(|_| passed_on);
    let caller = forwarded.as_ref().map_or(connected, forward::caller_in);
    if callers != Callers::Anonymous {
        let caller = caller.ok_or_else(|| Status::unauthenticated("this call needs a client certificate"))?;
        authorise(node, callers, &caller).await?;
        head.extensions.insert(caller);
    }
    match answerer {
        Answerer::Any => Ok(Route::Here),
        Answerer::Leader => forward::find_leader(node, forwarded.is_some()).await,
    }
}

async fn authorise(node: &Node, callers: Callers, Caller { kind, name, key }: &Caller) -> Result<(), Status> {
    let who = format!("{} {name}", kind.as_str());
    match (callers, kind) {
        (Callers::Controllers | Callers::Certified, Kind::Controller) => return Ok(()),
        (Callers::Certified, _) | (Callers::Hosts, Kind::Host) | (Callers::Users(_), Kind::User) => {}
        _ => return Err(Status::permission_denied(format!("{who} may not make this call"))),
    }
    let enrolled = node.enrolled(*kind, name, key).await.map_err(not_applied)?.filter(|enrolled| enrolled.key == *key);
    match (enrolled, callers) {
        (None, _) => Err(unknown(&who)),
        (Some(enrolled), _) if enrolled.revoked => Err(Status::permission_denied(format!("{who} is revoked"))),
        (Some(enrolled), Callers::Users(role)) if enrolled.role < role => {
            Err(Status::permission_denied(format!("{who} has the role {}, and this needs {role}", enrolled.role)))
        }
        _ => Ok(()),
    }
}

pub fn unknown(who: &str) -> Status {
    Status::unauthenticated(format!("{who} is unknown: it was removed, or its name now belongs to another key"))
}
