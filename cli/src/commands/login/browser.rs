//! Sends a browser to the provider, and waits on loopback for it to come back.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::time::Duration;

use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use leasehand_client::SignedIn;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::console::{Console, Tone};
use crate::exit::{Failure, Kind};
use crate::oidc::{Attempt, CALLBACK, Oidc};
use crate::query::Query;

const SIGN_IN_WITHIN: Duration = Duration::from_secs(600);
const MAX_CONNECTIONS: usize = 64;
/// How long a connection may stay idle before its request.
const HEAD_WITHIN: Duration = Duration::from_secs(10);
/// How long the command stays to tell the browser what came of it.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);

/// What the browser has brought back, and the way to tell it the result.
type Callback = (Query, oneshot::Sender<String>);

pub async fn sign_in(console: &Console, provider: &Oidc, port: Option<u16>, opens: bool) -> Result<SignedIn, Failure> {
    let port = port.or(provider.redirect_port()).unwrap_or(0);
    let unusable =
        |error| Failure::invalid(format_args!("cannot listen on 127.0.0.1:{port}: {error}; --device needs no port"));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(unusable)?;
    let redirect_uri = format!("http://{}{CALLBACK}", listener.local_addr().map_err(unusable)?);
    let attempt = Attempt::new()?;
    let url = provider.authorization_url(&attempt, &redirect_uri)?;
    console.note(Tone::Plain, format_args!("sign in at {url}"));
    console.note(Tone::Dim, "open that in a browser on this machine; --device works from another");
    console.flush().await?;
    if opens {
        open(console, url.as_str());
    }

    let (mut connections, (sender, mut callbacks)) = (JoinSet::new(), mpsc::channel::<Callback>(1));
    let wait = async {
        loop {
            tokio::select! {
                Some(callback) = callbacks.recv() => break callback,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => _ = connections.spawn(serve(stream, attempt.state(), sender.clone())),
                    Err(_) => sleep(ANSWER_WITHIN).await,
                },
            }
        }
    };
    let late = |_| Failure::new(Kind::Denied, "no browser came back within ten minutes; sign in again");
    let (query, reply) = timeout(SIGN_IN_WITHIN, wait).await.map_err(late)?;
    let result = provider.finish(&attempt, &redirect_uri, &query).await;
    _ = reply.send(match &result {
        Ok(login) => {
            format!("You are signed in to Leasehand as {}. You can close this tab.", login.identity().user.name)
        }
        Err(failure) => format!("You are not signed in to Leasehand: {}", failure.message()),
    });
    // A browser keeps spare connections open, so this waits only for the one that was answered.
    _ = timeout(ANSWER_WITHIN, async { while let Some(Ok(false)) = connections.join_next().await {} }).await;
    result
}

/// Serves one request, and returns whether that was the callback. Any page can send the browser here, so a request without
/// the attempt's state changes nothing.
async fn serve(stream: TcpStream, state: String, callbacks: mpsc::Sender<Callback>) -> bool {
    let was_callback = std::sync::OnceLock::new();
    let answer = async |request: Request<Incoming>| {
        let query = Query::parse(request.uri().query().unwrap_or_default()).ok();
        let (reply, replied) = oneshot::channel();
        let text = match query.filter(|query| request.uri().path() == CALLBACK && query.text("state") == state) {
            Some(query) => match callbacks.try_send((query, reply)) {
                Ok(()) => replied.await.ok().inspect(|_| _ = was_callback.set(())),
                Err(_) => None,
            },
            None => None,
        };
        let status = if text.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
        let text = text.unwrap_or_else(|| "This is not the sign-in that `leasehand login` waits for.".into());
        let mut response = Response::new(Full::new(Bytes::from(text)));
        *response.status_mut() = status;
        for (name, value) in [("content-type", "text/plain; charset=utf-8"), ("x-content-type-options", "nosniff")] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        Ok::<_, Infallible>(response)
    };
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).keep_alive(false);
    _ = builder.serve_connection(TokioIo::new(stream), service_fn(&answer)).await;
    was_callback.get().is_some()
}

/// Starts `$BROWSER`, or for a person at a terminal the desktop's. The address is printed too, so a failure needs no word.
fn open(console: &Console, url: &str) {
    let desktop = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let named = std::env::var_os("BROWSER").filter(|program| !program.is_empty());
    if let Some(program) = named.or(console.can_ask().then(|| desktop.into())) {
        let mut command = tokio::process::Command::new(program);
        _ = command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn();
    }
}
