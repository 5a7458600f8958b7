//! The dashboard for one person: on loopback, with their own profile, for the one browser that opens its link.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{StatusCode, header};
use hyper::body::Incoming;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::api::Api;
use super::page_secret::{PageSecret, check_origin};
use super::reply::{Rejection, Reply, only};
use super::server::{self, Route};
use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;
use crate::signals::StopSignals;

/// Further connections wait their turn. A browser opens six.
const MAX_CONNECTIONS: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Any local user, and any web page, can reach the port.
struct Site {
    port: u16,
    secret: PageSecret,
    api: Api,
}

pub async fn run(cx: &Context, wanted: u16) -> Result<(), Failure> {
    let client = cx.connect().await?;
    let unusable = |error: std::io::Error| match error.kind() {
        ErrorKind::AddrInUse => Failure::invalid(format_args!("--port: {wanted} is already in use; choose another")),
        _ => Failure::invalid(format_args!("cannot listen on 127.0.0.1:{wanted}: {error}")),
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted)).await.map_err(unusable)?;
    let (port, user) = (listener.local_addr().map_err(unusable)?.port(), client.user_name());
    // A controller of the first release cannot say, and the page then offers everything.
    let identity = client.whoami().await.ok();
    let site = Arc::new(Site { port, secret: PageSecret::new()?, api: Api::new(client, identity, Arc::default()) });
    let (mut stops, mut connections) = (StopSignals::new()?, JoinSet::new());

    // No browser is started, because every user of this machine could read the token among its arguments.
    let url = format!("http://127.0.0.1:{port}/#token={}", site.secret.token);
    cx.answer(&json!({"url": url, "user": user}), format_args!("dashboard: {url}"));
    cx.console.note(Tone::Dim, format_args!("the link works once, and acts as {user}; Ctrl-C ends the session"));
    cx.console.flush().await?;
    loop {
        tokio::select! {
            () = stops.next(true) => return Ok(()),
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => {
                    _ = stream.set_nodelay(true);
                    let site = site.clone();
                    connections.spawn(server::converse(stream, move |head, body| site.clone().answer(head, body)));
                }
                // The caller has gone already, or descriptors are short for now.
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

impl Site {
    async fn answer(self: Arc<Self>, head: Parts, body: Incoming) -> Result<Reply, Rejection> {
        check_origin(&head, &format!("http://{}", self.host(&head)?))?;
        match Route::of(&head, &body)? {
            Route::Page => server::asset(&head),
            Route::Change("session") => Ok(Reply::json(&json!({"session": self.secret.redeem(&head)?}))),
            route => {
                self.secret.check(&head)?;
                Ok(Reply::json(&server::ask(&self.api, route, &head, body).await?))
            }
        }
    }

    /// Refuses a foreign `Host`, which is how DNS rebinding shows.
    fn host<'a>(&self, head: &'a Parts) -> Result<&'a str, Rejection> {
        let is_own = |host: &&str| {
            let (name, port) = host.split_once(':').unwrap_or((host, "80"));
            (name == "127.0.0.1" || name.eq_ignore_ascii_case("localhost")) && port == self.port.to_string()
        };
        only(head, header::HOST).filter(is_own).filter(|_| head.uri.authority().is_none()).ok_or_else(|| {
            let message = format!("this dashboard answers only as 127.0.0.1:{0} or localhost:{0}", self.port);
            Rejection::new(StatusCode::MISDIRECTED_REQUEST, "host", message)
        })
    }
}
