//! An HTTP server on loopback for notifiers to post to. A test decides how it answers, and may take it down.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::harness::{unused_address, wait_for};

type Responder = Box<dyn FnMut(&Post) -> Response<String> + Send>;

/// Keeps all that it is sent. Dropping it closes its port and connections.
pub struct HttpReceiver {
    address: String,
    shared: Arc<Mutex<Shared>>,
    server: JoinSet<()>,
}

struct Shared {
    posts: Vec<Post>,
    responder: Responder,
}

/// One request.
#[derive(Clone, Debug)]
pub struct Post {
    pub at: Instant,
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    /// Whether it was answered with a success.
    pub is_accepted: bool,
}

impl HttpReceiver {
    /// It answers 200 until it is told otherwise.
    pub async fn start() -> HttpReceiver {
        let shared = Shared { posts: Vec::new(), responder: Box::new(|_| Response::default()) };
        let shared = Arc::new(Mutex::new(shared));
        let mut receiver = HttpReceiver { address: unused_address(), shared, server: JoinSet::new() };
        receiver.come_up().await;
        receiver
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn respond(&self, responder: impl FnMut(&Post) -> Response<String> + Send + 'static) {
        self.shared.lock().unwrap().responder = Box::new(responder);
    }

    /// Refuses connections, and breaks those that it has.
    pub async fn go_down(&mut self) {
        self.server.shutdown().await;
    }

    pub async fn come_up(&mut self) {
        let (listener, shared) = (TcpListener::bind(&self.address).await.unwrap(), self.shared.clone());
        self.server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let shared = shared.clone();
                let service = service_fn(move |request| answer(request, shared.clone()));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
    }

    /// What was posted to this path so far, in order.
    pub fn posts(&self, path: &str) -> Vec<Post> {
        self.shared.lock().unwrap().posts.iter().filter(|post| post.path == path).cloned().collect()
    }

    /// Waits until this path has had at least so many posts.
    pub async fn wait_for_posts(&self, path: &str, count: usize) -> Vec<Post> {
        wait_for(&format!("{count} posts to {path}"), async || Some(self.posts(path)).filter(|all| all.len() >= count))
            .await
    }

    /// The events in the default bodies that it accepted at this path.
    pub fn events(&self, path: &str) -> Vec<Value> {
        let accepted = self.posts(path).into_iter().filter(|post| post.is_accepted);
        accepted.flat_map(|post| post.json()["events"].as_array().unwrap().clone()).collect()
    }

    /// The numbers of those.
    pub fn seqs(&self, path: &str) -> BTreeSet<u64> {
        self.events(path).iter().map(|event| event["seq"].as_u64().unwrap()).collect()
    }
}

impl Post {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {}", self.body))
    }

    /// Empty if it has none of that name.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

async fn answer(request: Request<Incoming>, shared: Arc<Mutex<Shared>>) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    // A sender that was killed leaves its request unfinished.
    let Ok(body) = body.collect().await else { return Ok(Response::default()) };
    let body = String::from_utf8_lossy(&body.to_bytes()).into_owned();
    let post =
        Post { at: Instant::now(), path: head.uri.path().into(), headers: head.headers, body, is_accepted: false };
    let mut shared = shared.lock().unwrap();
    let response = (shared.responder)(&post);
    shared.posts.push(Post { is_accepted: response.status().is_success(), ..post });
    Ok(response.map(Full::from))
}
