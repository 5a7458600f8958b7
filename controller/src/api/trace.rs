//! Gives a span to each call that is part of a trace, and hands its context to the leader or the handler.

use http::HeaderMap;
use leasehand_model::trace::TraceContext;
use leasehand_telemetry::Span;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use super::table;
use crate::pki::Peer;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

tokio::task_local! {
    static CURRENT: Option<TraceContext>;
}

/// A call, until its answer begins. For a stream that is its opening.
pub struct Call(Option<Span>);

/// The context of the call that this task answers.
pub fn current() -> Option<TraceContext> {
    CURRENT.try_with(Clone::clone).ok().flatten()
}

/// A request of this controller's own, made for the call that this task answers.
pub fn request<T>(message: T) -> tonic::Request<T> {
    let mut headers = HeaderMap::new();
    write(current().as_ref(), &mut headers);
    tonic::Request::from_parts(MetadataMap::from_headers(headers), Default::default(), message)
}

impl Call {
    /// Puts its own context in place of the caller's, for the leader. A stranger can make no span, nor can anybody
    /// choose a span's name.
    pub fn begin(head: &mut http::request::Parts) -> Call {
        let text = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let Some(parent) = text(PARENT) else { return Call(None) };
        let parent = TraceContext::parse(parent, text(STATE).unwrap_or_default());
        let is_known = head.extensions.get::<Peer>().is_some_and(|peer| peer.identity.is_some());
        let path = head.uri.path();
        let span = parent.filter(|_| is_known && table::rule(path).is_some());
        let span = span.map(|parent| Span::server(path.trim_start_matches('/'), parent));
        write(span.as_ref().and_then(Span::context), &mut head.headers);
        Call(span)
    }

    pub fn answer<F: Future>(&self, handler: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.0.as_ref().and_then(Span::context).cloned(), handler)
    }

    pub fn note_forwarded(&self, leader: &str) {
        if let Some(span) = &self.0 {
            span.set("leasehand.forwarded_to", leader.to_owned());
        }
    }

    pub fn end(self, controller: &str, headers: &HeaderMap) {
        let Some(span) = self.0 else { return };
        let code = Status::from_header_map(headers).map_or(Code::Ok, |status| status.code());
        span.set("rpc.system", "grpc");
        span.set("rpc.grpc.status_code", code as i64);
        span.set("leasehand.controller", controller.to_owned());
        if code != Code::Ok {
            span.fail(code.description());
        }
    }
}

fn write(context: Option<&TraceContext>, headers: &mut HeaderMap) {
    let texts = context.map(|context| [context.traceparent(), context.state.clone()]).unwrap_or_default();
    for (name, text) in [PARENT, STATE].into_iter().zip(texts) {
        match text.parse() {
            Ok(value) if !text.is_empty() => headers.insert(name, value),
            _ => headers.remove(name),
        };
    }
}
