//! An OTLP receiver on loopback. One port takes both http/protobuf and gRPC.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use prost::Message;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::harness::wait_for;

/// The flag and length before a gRPC message. Five zeroes are a whole empty one.
const GRPC_PREFIX: usize = 5;

/// Keeps all that it is sent. Dropping it closes its port and connections.
pub struct Collector {
    endpoint: String,
    exports: Arc<Mutex<Vec<Export>>>,
    _server: JoinSet<()>,
}

/// One request.
#[derive(Clone, Debug)]
pub struct Export {
    /// Its path.
    pub path: String,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its message, as it came.
    pub bytes: Bytes,
}

/// A span, with its ids in hex.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its name.
    pub name: String,
    /// Its trace's id.
    pub trace: String,
    /// Its own id.
    pub id: String,
    /// Its parent's id, or empty.
    pub parent: String,
    /// Its attributes and those of its resource.
    pub attributes: BTreeMap<String, String>,
    /// Whether its status is an error.
    pub failed: bool,
}

impl Collector {
    /// Starts it on a free port.
    pub async fn start() -> Collector {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (endpoint, exports) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<_>>::default());
        let (mut server, kept) = (JoinSet::new(), exports.clone());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(converse(stream, kept.clone()));
            }
        });
        Collector { endpoint, exports, _server: server }
    }

    /// Variables that make a process export here promptly, and wait at its exit however loaded the machine is.
    pub fn variables(&self) -> [(&'static str, &str); 3] {
        [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &self.endpoint),
            ("OTEL_BSP_SCHEDULE_DELAY", "10"),
            ("LEASEHAND_TRACE_FLUSH", "30s"),
        ]
    }

    /// Every request so far.
    pub fn exports(&self) -> Vec<Export> {
        self.exports.lock().unwrap().clone()
    }

    /// The messages of every request so far, end to end and undecoded.
    pub fn raw(&self) -> Vec<u8> {
        self.exports().into_iter().flat_map(|export| export.bytes).collect()
    }

    /// Every span so far.
    pub fn spans(&self) -> Vec<Span> {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let decoded = self.exports().into_iter().map(|export| ExportTraceServiceRequest::decode(export.bytes).unwrap());
        let mut spans = Vec::new();
        for group in decoded.flat_map(|request| request.resource_spans) {
            let resource = group.resource.unwrap_or_default().attributes;
            spans.extend(group.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
                trace: hex(&span.trace_id),
                id: hex(&span.span_id),
                parent: hex(&span.parent_span_id),
                attributes: resource.iter().chain(&span.attributes).map(attribute).collect(),
                failed: span.status.is_some_and(|status| status.code == 2),
                name: span.name,
            }));
        }
        spans
    }

    /// Waits for a span that meets a condition.
    pub async fn span(&self, what: &str, condition: impl Fn(&Span) -> bool) -> Span {
        wait_for(what, async || self.spans().into_iter().find(&condition)).await
    }
}

async fn converse(stream: TcpStream, exports: Arc<Mutex<Vec<Export>>>) {
    // HTTP/2 begins with `PRI`, and a post with `POST`.
    let mut start = [0; 2];
    _ = stream.peek(&mut start).await;
    let service = service_fn(move |request: Request<Incoming>| {
        let exports = exports.clone();
        async move {
            let (head, body) = request.into_parts();
            let prefix = if head.version == Version::HTTP_2 { GRPC_PREFIX } else { 0 };
            let bytes = body.collect().await?.to_bytes().slice(prefix..);
            let kind = head.headers["content-type"].clone();
            exports.lock().unwrap().push(Export { path: head.uri.path().into(), headers: head.headers, bytes });
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), http::HeaderValue::from(0))]);
            let trailers = std::future::ready((prefix > 0).then_some(Ok::<_, Infallible>(trailers)));
            let body = Full::new(Bytes::from(vec![0; prefix])).with_trailers(trailers);
            Ok::<_, hyper::Error>(Response::builder().header("content-type", kind).body(body).unwrap())
        }
    });
    _ = match &start {
        b"PR" => http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await,
        _ => http1::Builder::new().serve_connection(TokioIo::new(stream), service).await,
    };
}

fn attribute(pair: &KeyValue) -> (String, String) {
    let text = match pair.value.clone().and_then(|value| value.value) {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        other => format!("{other:?}"),
    };
    (pair.key.clone(), text)
}
