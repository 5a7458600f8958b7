//! Establishes who makes each call, and holds it to the [table](super::table).

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use leasehand_model::request::LoginId;
use leasehand_model::rights::Rights;
use leasehand_model::syntax::is_login_name;
use leasehand_model::{AttemptId, HostName, Role};
use leasehand_proto::{CONTROLLERS_HEADER, RENEW_HEADER};
use leasehand_transport::{Identity, Kind};
use tonic::Status;
use tonic::body::Body;
use tower::Service;

use super::forward::{self, FORWARDED_FOR, Route};
use super::status::not_applied;
use super::table::{self, Answerer, Callers};
use super::trace::Call;
use super::{audit, scope};
use crate::cluster::Enrolled;
use crate::node::Node;
use crate::pki::Peer;

/// Who makes a call. It comes from the connection, never from the request's body.
#[derive(Clone, Debug)]
pub struct Caller {
    pub kind: Kind,
    pub name: String,
    /// The fingerprint of its key.
    pub key: String,
    /// A user's, once the call is admitted. The default allows nothing.
    pub rights: Arc<Rights>,
}

#[derive(Clone)]
pub struct AuthService<S> {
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

    pub fn new(kind: Kind, name: &str, key: &str) -> Caller {
        Caller { kind, name: name.to_owned(), key: key.to_owned(), rights: Arc::default() }
    }

    /// Who it is, as the source of an event.
    pub fn source(&self) -> String {
        if self.kind == Kind::Controller { "controller".into() } else { format!("{}/{}", self.kind, self.name) }
    }

    /// The account under which its calls take turns at the leader. All hosts share one, because with one each a large
    /// fleet could crowd out every user.
    fn account(&self) -> Arc<str> {
        if self.kind == Kind::User { self.source().into() } else { self.kind.as_str().into() }
    }

    /// Its login, if it is a user who has signed in.
    pub fn login(&self) -> Option<LoginId> {
        (self.kind == Kind::User && is_login_name(&self.name))
            .then(|| LoginId { user: self.name.clone(), key: self.key.clone() })
    }

    /// The attempt whose identity it is, if it is a playbook.
    pub fn play(&self) -> Result<Option<AttemptId>, Status> {
        let attempt = (self.kind == Kind::Play).then(|| self.name.parse()).transpose();
        attempt.map_err(|_| Status::unauthenticated("the certificate does not name an attempt"))
    }

    pub fn host(&self) -> Result<HostName, Status> {
        self.name.parse().map_err(|_| Status::unauthenticated("the certificate does not name a host"))
    }
}

impl<S> AuthService<S> {
    pub fn new(node: Arc<Node>, inner: S) -> AuthService<S> {
        AuthService { node, inner }
    }
}

impl<S> Service<http::Request<Body>> for AuthService<S>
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
            let (peer, uri) = (head.extensions.get::<Peer>().cloned(), head.uri.clone());
            let direct = head.extensions.get::<Peer>().is_some_and(|peer| peer.via.is_empty());
            let address = peer.as_ref().and_then(|peer| forward::take_address(peer, &mut head));
            let call = Call::begin(&mut head);
            let mut response = match admit(&node, &mut head).await {
                Ok(Route::Here) => {
                    let account = head.extensions.get().map_or_else(|| "anonymous".into(), Caller::account);
                    let login = head.extensions.get().and_then(Caller::login);
                    let answer =
                        scope::with_login(login, call.answer(inner.call(http::Request::from_parts(head, body))));
                    scope::from(address, scope::serve(account, answer))
                        .await
                        .unwrap_or_else(|fault| Ok(fault.into_http()))?
                }
                Ok(Route::Leader(leader)) => {
                    call.note_forwarded(&leader.address);
                    leader.forward(&node, head, body, address).await.unwrap_or_else(Status::into_http)
                }
                Err(status) => status.into_http(),
            };
            call.end(&node.address, response.headers());
            if let Some(peer) = peer {
                audit::watch(&node, &peer, uri.path(), response.headers()).await;
                let renews = |who: &Identity| who.kind == Kind::User && !is_login_name(&who.name);
                if peer.identity.is_some_and(|who| renews(&who) && node.authority.outdates(&who)) {
                    response.headers_mut().insert(RENEW_HEADER, http::HeaderValue::from_static("1"));
                }
            }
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
    let connected = peer.identity.as_ref().map(|who| Caller::new(who.kind, &who.name, &who.key));
    if let Some(Caller { kind, name, key, .. }) =
        connected.as_ref().filter(|who| matches!(who.kind, Kind::User | Kind::Host))
    {
        node.directory.track(*kind, name, key, &peer);
    }
    // A header names the caller of a forwarded call, and anybody could set it. So it is believed only if it comes from
    // a controller, and only for a call that followers do forward.
    let passed_on = answerer == Answerer::Leader && connected.as_ref().is_some_and(|who| who.kind == Kind::Controller);
    let forwarded = head.headers.remove(FORWARDED_FOR).filter(|_| passed_on);
    let caller = forwarded.as_ref().map_or(connected, forward::caller_in);
    if callers != Callers::Anonymous {
        let mut caller = caller.ok_or_else(|| Status::unauthenticated("this call needs a client certificate"))?;
        authorise(node, callers, &mut caller).await?;
        // The copy of the users may lack a revocation while the store is out of reach. The status is still given, since
        // it is how people find that out.
        if matches!((callers, answerer), (Callers::Users(_) | Callers::UsersAndPlays(_), Answerer::Any))
            && caller.kind == Kind::User
            && head.uri.path() != "/leasehand.v1.Cluster/GetStatus"
            && !node.registration.borrow().in_touch
        {
            node.enrolled_now(caller.kind, &caller.name).await.map_err(not_applied)?;
        }
        head.extensions.insert(caller);
    }
    match answerer {
        Answerer::Any => Ok(Route::Here),
        Answerer::Leader => forward::find_leader(node, forwarded.is_some()).await,
    }
}

async fn authorise(node: &Node, callers: Callers, caller: &mut Caller) -> Result<(), Status> {
    let who = format!("{} {}", caller.kind, caller.name);
    let needed = match (callers, caller.kind) {
        (Callers::Controllers | Callers::Certified | Callers::Keepers | Callers::Clients, Kind::Controller) => {
            return Ok(());
        }
        (Callers::UsersAndPlays(_), Kind::Play) => return Ok(()),
        (Callers::Certified, Kind::Host | Kind::User)
        | (Callers::Hosts, Kind::Host)
        | (Callers::Clients, Kind::User) => Role::Viewer,
        (Callers::Users(role) | Callers::UsersAndPlays(role), Kind::User) => role,
        (Callers::Keepers, Kind::User) => Role::Admin,
        _ => return Err(Status::permission_denied(format!("{who} may not make this call"))),
    };
    if let Some(rights) = check_enrolled(node, caller).await?.rights {
        caller.rights = rights;
    }
    match caller.rights.role {
        role if role < needed => {
            Err(Status::permission_denied(format!("{who} has the role {role}, and this needs {needed}")))
        }
        _ => Ok(()),
    }
}

/// The record of a host or user whose key is accepted just now.
pub async fn check_enrolled(node: &Node, Caller { kind, name, key, .. }: &Caller) -> Result<Enrolled, Status> {
    if *kind == Kind::User && is_login_name(name) {
        return node.logged_in(name, key).await.map_err(not_applied)?.map_err(super::refused);
    }
    match node.enrolled(*kind, name, key).await.map_err(not_applied)?.filter(|enrolled| enrolled.key == *key) {
        None => Err(Status::unauthenticated(format!(
            "{kind} {name} is unknown: it was removed, or its name now belongs to another key"
        ))),
        Some(Enrolled { expires_at: Some(end), .. }) if end <= crate::clock::now().wall => {
            Err(Status::permission_denied(format!("{kind} {name} expired at {end}")))
        }
        Some(enrolled) if enrolled.revoked => Err(Status::permission_denied(format!("{kind} {name} is revoked"))),
        Some(enrolled) => Ok(enrolled),
    }
}
