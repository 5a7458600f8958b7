//! Answers the shared dashboard's requests: signing in and out, and data for those who have a session.
//!
//! A request for data needs both the session's cookie and the page's secret. No script can steal the first, and no other
//! server on this host is sent the second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::request::Parts;
use http::uri::Authority;
use http::{StatusCode, header};
use hyper::body::Incoming;
use leasehand_controller::pki::Pass;
use serde_json::json;
use tokio::sync::{Mutex, Semaphore};

use super::Settings;
use super::cookies::Cookie;
use super::reads::SharedReads;
use super::sessions::{Session, Sessions};
use crate::commands::ui::page_secret::{check_origin, no_session};
use crate::commands::ui::reply::{Rejection, Reply, only};
use crate::commands::ui::server::{self, Route};
use crate::exit::{Failure, Kind};
use crate::oidc::{Attempt, CALLBACK, Oidc};

const SIGN_IN_WITHIN: Duration = Duration::from_secs(600);
/// How long the page has to ask why signing in failed.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(30);
const MAX_REFUSAL_BYTES: usize = 2_000;
/// Any stranger can have the dashboard call the provider. Its discovery is kept so long, and a failure so long.
const PROVIDER_KEPT: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(1));
/// No more codes are traded at once.
const MAX_TRADES: usize = 8;

pub struct Site {
    pub settings: Settings,
    pub sessions: Sessions,
    reads: SharedReads,
    provider: Mutex<Option<Discovery>>,
    trades: Semaphore,
}

struct Discovery {
    found: Result<Arc<Oidc>, (Kind, String)>,
    good_until: Instant,
}

impl Site {
    pub fn new(settings: Settings) -> Site {
        let (sessions, reads, provider) = Default::default();
        Site { settings, sessions, reads, provider, trades: Semaphore::new(MAX_TRADES) }
    }

    /// `pass` is granted once the connection has shown a session.
    pub async fn answer(self: Arc<Self>, pass: Pass, head: Parts, body: Incoming) -> Result<Reply, Rejection> {
        let origin = self.origin(&head)?;
        check_origin(&head, &origin)?;
        let (route, redirect_uri) = (Route::of(&head, &body)?, format!("{origin}{CALLBACK}"));
        if let Route::Page = route {
            return match head.uri.path() {
                "/login" => Ok(self.begin(&redirect_uri).await.unwrap_or_else(turn_away)),
                CALLBACK => Ok(self.finish(&head, &redirect_uri).await.unwrap_or_else(turn_away)),
                _ => server::asset(&head),
            };
        }
        let cookie = Cookie::Session.find(&head).unwrap_or_default();
        let session = self.sessions.find(cookie).ok_or_else(|| refusal_in(&head).unwrap_or_else(no_session))?;
        if let Route::Change("session") = route {
            return Ok(Reply::json(&json!({"session": session.secret.redeem(&head)?})));
        }
        session.secret.check(&head)?;
        pass.grant();
        if let Route::Change("logout") = route {
            self.sessions.close(cookie).await;
            return Ok(Cookie::Session.clear(Reply::json(&json!({}))));
        }
        check_not_ended(&session)?;
        session.note_use();
        let answer = self.ask(&session, route, &head, body).await;
        if answer.as_ref().is_err_and(|failure| failure.kind() == Kind::Denied) && session.ending().is_none() {
            _ = session.identity().await;
        }
        check_not_ended(&session)?;
        Ok(answer?)
    }

    pub async fn provider(&self) -> Result<Arc<Oidc>, Failure> {
        let mut kept = self.provider.lock().await;
        let discovery = match kept.take().filter(|kept| Instant::now() < kept.good_until) {
            Some(discovery) => discovery,
            None => {
                let found = Oidc::discover(&self.settings.sign_in, &self.settings.provider).await;
                let good_until = Instant::now() + if found.is_ok() { PROVIDER_KEPT.0 } else { PROVIDER_KEPT.1 };
                Discovery {
                    found: found.map(Arc::new).map_err(|failure| (failure.kind(), failure.message().into())),
                    good_until,
                }
            }
        };
        kept.insert(discovery).found.clone().map_err(|(kind, message)| Failure::new(kind, message))
    }

    async fn ask(&self, session: &Session, route: Route<'_>, head: &Parts, body: Incoming) -> Result<Reply, Failure> {
        if let Route::Read(name) = route {
            let (address, query) = (head.uri.to_string(), server::query(head)?);
            if let Some(shared) = server::in_time(self.reads.get(session, name, &address, &query)).await? {
                return Ok(Reply::tagged(head, &shared.tag, &shared.json));
            }
        }
        Ok(Reply::json(&server::ask(&session.api, route, head, body).await?))
    }

    /// The dashboard's own address as this request has it. A foreign `Host` is refused, since a redirect address is made
    /// from it.
    fn origin(&self, head: &Parts) -> Result<String, Rejection> {
        let host = only(head, header::HOST).filter(|host| head.uri.authority().is_none() && !host.contains('@'));
        let origin = host.and_then(|host| {
            let (authority, origin) =
                (host.parse::<Authority>().ok()?, format!("https://{}", host.to_ascii_lowercase()));
            let is_own = match &self.settings.origin {
                Some(own) => origin == *own,
                None => self.settings.certificate.is_for(authority.host()),
            };
            is_own.then_some(origin)
        });
        origin.ok_or_else(|| {
            let own = self
                .settings
                .origin
                .as_deref()
                .unwrap_or("the names and addresses in its certificate, or as its --url");
            Rejection::new(
                StatusCode::MISDIRECTED_REQUEST,
                "host",
                format_args!("this dashboard answers only as {own}"),
            )
        })
    }

    async fn begin(&self, redirect_uri: &str) -> Result<Reply, Failure> {
        let attempt = Attempt::new()?;
        let reply = Reply::redirect(self.provider().await?.authorization_url(&attempt, redirect_uri)?.as_str());
        Ok(Cookie::Attempt(&attempt.state()).set(Cookie::Refusal.clear(reply), &attempt.0, SIGN_IN_WITHIN))
    }

    /// Only the browser that began an attempt has its cookie, so nobody can sign another's browser in as themselves.
    async fn finish(&self, head: &Parts, redirect_uri: &str) -> Result<Reply, Failure> {
        let query = server::query(head)?;
        let cookie = Cookie::Attempt(query.text("state"));
        let attempt = cookie.find(head).map(|secret| Attempt(secret.to_owned()));
        let attempt = attempt.filter(|attempt| attempt.state() == query.text("state"));
        let stray =
            || Failure::new(Kind::Denied, "this sign-in was not begun in this browser, or took over ten minutes");
        let attempt = attempt.ok_or_else(stray)?;
        let trade = async {
            let _turn = self.trades.acquire().await;
            self.sessions.open(&self.provider().await?.finish(&attempt, redirect_uri, &query).await?).await
        };
        Ok(cookie.clear(match server::in_time(trade).await {
            Ok((session, value)) => {
                let reply = Cookie::Refusal.clear(Reply::redirect(&format!("/#token={}", session.secret.token)));
                Cookie::Session.set(reply, &value, session.time_left() + REFUSAL_LIFETIME)
            }
            // Whoever was signed in here before must not seem to be the one who has just tried.
            Err(failure) => Cookie::Session.clear(turn_away(failure)),
        }))
    }
}

fn check_not_ended(session: &Session) -> Result<(), Rejection> {
    session.ending().map_or(Ok(()), |why| Err(Rejection::signed_out(why)))
}

/// Sends the browser to the first page, which learns why from its first request.
fn turn_away(failure: Failure) -> Reply {
    let message = &failure.message()[..failure.message().floor_char_boundary(MAX_REFUSAL_BYTES)];
    Cookie::Refusal.set(Reply::redirect("/"), &BASE64_URL_SAFE_NO_PAD.encode(message), REFUSAL_LIFETIME)
}

fn refusal_in(head: &Parts) -> Option<Rejection> {
    let message = BASE64_URL_SAFE_NO_PAD.decode(Cookie::Refusal.find(head)?).ok()?;
    Some(Rejection::signed_out(String::from_utf8_lossy(&message)))
}
