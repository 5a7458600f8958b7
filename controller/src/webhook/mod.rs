//! The HTTPS endpoint that turns posts into events: its port, and the limits on its connections.

mod body;
mod post;
mod secret;
mod settings;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::{FutureExt, StreamExt};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
pub use settings::WebhookSettings;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::post::PostHandler;
use crate::node::Node;
use crate::pki::{Conn, Listener, Lobby, Pass, PkiError, TlsHandle};

/// The most connections whose senders have shown the secret. Further ones wait their turn.
const MAX_SENDERS: usize = 256;
/// The most that have not. Past this the oldest is closed, so that idle connections keep no sender waiting.
const MAX_STRANGERS: usize = 1_024;
const MAX_HEAD_BYTES: usize = 32 << 10;
/// How long a connection may take over a request's head, or stay idle before one.
const HEAD_WITHIN: Duration = Duration::from_secs(10);
/// A connection is then closed, and given time to finish its request. This frees one whose client never reads.
const LIFETIME: Duration = Duration::from_secs(300);
const FINISH_WITHIN: Duration = Duration::from_secs(30);

/// The webhook's port. [`bind`](Self::bind) reports bad settings at start-up, and [`serve`](Self::serve) then owns
/// every connection until its future is dropped.
pub struct Webhook {
    listener: Listener,
    handler: Arc<PostHandler>,
}

impl Webhook {
    /// Checks the settings and binds the port. `own` has the controller's certificate.
    pub fn bind(settings: &WebhookSettings, own: TlsHandle) -> Result<Webhook> {
        let handler = Arc::new(PostHandler::new(&settings.token()?, settings.template()?));
        let listener = Listener::bind_with(settings.address()?, settings.tls(own)?).map_err(|error| match error {
            PkiError::PortBusy(address) => anyhow!("--webhook: {address} is already in use; choose another port"),
            other => anyhow!("--webhook: {other}"),
        })?;
        Ok(Webhook { listener, handler })
    }

    pub async fn serve(self, node: Arc<Node>) -> Result<()> {
        tracing::info!("taking events at https://{}", self.listener.local_addr());
        let (mut incoming, mut connections) = (pin!(self.listener.incoming()), JoinSet::new());
        let mut strangers = Lobby::new(MAX_STRANGERS);
        loop {
            let (crowded, senders) = (strangers.is_full(), connections.len() - strangers.count());
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => {}
                Some(accepted) = incoming.next(), if !crowded && senders < MAX_SENDERS => {
                    let pass = Pass::default();
                    let served = serve_connection(node.clone(), self.handler.clone(), accepted?, pass.clone());
                    strangers.enter(connections.spawn(served), pass);
                }
                () = strangers.make_room(), if crowded => {}
            }
        }
    }
}

async fn serve_connection(node: Arc<Node>, handler: Arc<PostHandler>, connection: Conn, pass: Pass) {
    let service = service_fn(|request| handler.answer(&node, &pass, request).map(Ok::<_, Infallible>));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(connection), service));
    if timeout(LIFETIME, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        _ = timeout(FINISH_WITHIN, connection).await;
    }
}
