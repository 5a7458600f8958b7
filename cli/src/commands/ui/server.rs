//! HTTP for both kinds of dashboard: the limits on a connection and its requests, and what each address is.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use http::request::Parts;
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::api::Api;
use super::assets;
use super::reply::{Rejection, Reply, no_such_page};
use crate::exit::{Failure, Kind};
use crate::query::Query;

/// A browser also sends the cookies of every other server on this host.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// A runbook's inputs. JSON takes more room for them than the largest run has.
const MAX_BODY_BYTES: usize = 2 << 20;
/// How long a connection may take over a request's head, or stay idle before one.
const HEAD_WITHIN: Duration = Duration::from_secs(10);
/// How long a read, or a body, may take. A change is left to the SDK's own limit, which knows whether it was applied.
const READ_WITHIN: Duration = Duration::from_secs(30);
/// A connection is then closed, and given time to finish its request. This frees one whose client never reads.
const LIFETIME: Duration = Duration::from_secs(300);
const FINISH_WITHIN: Duration = Duration::from_secs(60);
/// The only changes that have a body.
const WITH_BODY: [&str; 2] = ["plan", "start"];

#[derive(Clone, Copy)]
pub enum Route<'a> {
    /// A GET of anything but data. It needs no session.
    Page,
    Read(&'a str),
    Change(&'a str),
}

/// Serves one connection.
pub async fn converse<F: Future<Output = Result<Reply, Rejection>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Parts, Incoming) -> F,
) {
    let service = service_fn(move |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let answering = answer(head, body);
        async move { Ok::<_, Infallible>(answering.await.unwrap_or_else(Reply::from).0) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(LIFETIME, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        _ = timeout(FINISH_WITHIN, connection).await;
    }
}

impl<'a> Route<'a> {
    pub fn of(head: &'a Parts, body: &Incoming) -> Result<Route<'a>, Rejection> {
        let name = head.uri.path().strip_prefix("/api/");
        let may_have_body = head.method == Method::POST && name.is_some_and(|name| WITH_BODY.contains(&name));
        if !may_have_body && !body.is_end_stream() {
            return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", "this request may have no body"));
        }
        match (&head.method, name) {
            (&Method::GET | &Method::HEAD, name) => Ok(name.map_or(Route::Page, Route::Read)),
            (&Method::POST, name) => Ok(Route::Change(name.ok_or_else(no_such_page)?)),
            _ => Err(Rejection::new(StatusCode::NOT_IMPLEMENTED, "invalid", "use GET or POST")),
        }
    }
}

pub fn asset(head: &Parts) -> Result<Reply, Rejection> {
    let (content_type, text) = assets::find(head.uri.path()).ok_or_else(no_such_page)?;
    Ok(Reply::new(StatusCode::OK, content_type, Bytes::from_static(text.as_bytes())))
}

/// Puts a request to the API. Its session must have been checked, so that no stranger's body is read.
pub async fn ask(api: &Api, route: Route<'_>, head: &Parts, body: Incoming) -> Result<Value, Failure> {
    let query = query(head)?;
    match route {
        Route::Page => Err(no_such_page()),
        Route::Read(name) => in_time(api.read(name, &query)).await,
        Route::Change(name) => {
            let unread = || Failure::invalid("the inputs are larger than the limit of 2 MiB, or did not arrive");
            let body = timeout(READ_WITHIN, Limited::new(body, MAX_BODY_BYTES).collect()).await;
            api.change(name, &query, &body.ok().and_then(Result::ok).ok_or_else(unread)?.to_bytes()).await
        }
    }
}

pub fn query(head: &Parts) -> Result<Query, Failure> {
    Query::parse(head.uri.query().unwrap_or_default())
}

/// Gives a read its time limit.
pub async fn in_time<T>(read: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let late = |_| Failure::new(Kind::Unavailable, format_args!("the cluster took over {READ_WITHIN:?} to answer"));
    timeout(READ_WITHIN, read).await.map_err(late)?
}
