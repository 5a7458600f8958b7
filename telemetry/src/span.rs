//! Makes spans, and converts between their contexts and the form that Leasehand stores and sends.

use std::time::{Duration, SystemTime};

use leasehand_model::Timestamp;
use leasehand_model::leader::FinishedSpan;
use leasehand_model::trace::TraceContext;
use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceContextExt, TraceFlags};
use opentelemetry::{Context, ContextGuard, KeyValue, Value};
use opentelemetry_sdk::trace::{SamplingDecision, SpanData};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::export;

pub const TARGET: &str = "leasehand::span";

/// Work that is under way. It ends when this is dropped.
///
/// It is never entered, so no library can hold it open and no line of the log finds its way into it.
pub struct Span {
    inner: tracing::Span,
    context: Option<TraceContext>,
}

impl Span {
    /// Work of the process's own. With no parent it begins a trace.
    pub fn internal(name: &str, parent: Option<TraceContext>) -> Span {
        Span::start(name, "internal", parent)
    }

    /// The answer to another process's request.
    pub fn server(name: &str, parent: TraceContext) -> Span {
        Span::start(name, "server", Some(parent))
    }

    fn start(name: &str, kind: &'static str, parent: Option<TraceContext>) -> Span {
        if !export::is_tracing() {
            return Span { inner: tracing::Span::none(), context: parent };
        }
        let inner = tracing::info_span!(target: TARGET, parent: None, "span", otel.name = name, otel.kind = kind);
        _ = inner.set_parent(remote(parent.as_ref()));
        let started = inner.context();
        let own = started.span().span_context().clone();
        let context = own.is_valid().then(|| TraceContext {
            trace: u128::from_be_bytes(own.trace_id().to_bytes()),
            span: u64::from_be_bytes(own.span_id().to_bytes()),
            sampled: own.is_sampled(),
            state: own.trace_state().header(),
        });
        Span { inner, context: context.or(parent) }
    }

    /// What the next process takes as its parent: this span, or its own parent if tracing is off.
    pub fn context(&self) -> Option<&TraceContext> {
        self.context.as_ref()
    }

    /// Makes it the parent of the SDK's calls on this thread, for as long as the guard lives.
    pub fn attach(&self) -> Option<ContextGuard> {
        self.context().map(|context| remote(Some(context)).attach())
    }

    pub fn set(&self, key: &'static str, value: impl Into<Value>) {
        self.inner.set_attribute(key, value);
    }

    /// `kind` is a fixed word, because a message might quote a command or its output.
    pub fn fail(&self, kind: &'static str) {
        self.inner.set_status(Status::error(kind));
    }
}

/// The span of whatever started this process, from `TRACEPARENT` and `TRACESTATE`.
pub fn inherited() -> Option<TraceContext> {
    TraceContext::parse(&std::env::var("TRACEPARENT").ok()?, &std::env::var("TRACESTATE").unwrap_or_default())
}

/// Samples a run's span and gives it an id, long before it is [reported](report). None if tracing is off.
pub fn child_of(parent: Option<&TraceContext>) -> Option<TraceContext> {
    let config = &export::running()?.config;
    let trace = parent.map_or_else(|| config.id_generator.new_trace_id(), |parent| parent.trace.into());
    let verdict = config.sampler.should_sample(Some(&remote(parent)), trace, "run", &SpanKind::Internal, &[], &[]);
    Some(TraceContext {
        trace: u128::from_be_bytes(trace.to_bytes()),
        span: u64::from_be_bytes(config.id_generator.new_span_id().to_bytes()),
        sampled: verdict.decision == SamplingDecision::RecordAndSample,
        state: parent.map(|parent| parent.state.clone()).unwrap_or_default(),
    })
}

/// Exports a span that has already ended.
pub fn report(FinishedSpan { name, context, parent, start, end, texts, numbers, failure }: FinishedSpan) {
    let Some(export) = export::running() else { return };
    let time = |at: Timestamp| SystemTime::UNIX_EPOCH + Duration::from_millis(at.0.max(0) as u64);
    let texts = texts.into_iter().map(|(key, text)| KeyValue::new(key, text));
    export.enqueue(SpanData {
        span_context: span_context(&context, false),
        parent_span_id: parent.into(),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: name.into(),
        start_time: time(start),
        // Two leaders' clocks may differ by more than the span's length.
        end_time: time(end.max(start)),
        attributes: texts.chain(numbers.into_iter().map(|(key, number)| KeyValue::new(key, number))).collect(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: failure.map_or(Status::Unset, Status::error),
        instrumentation_scope: export.scope.clone(),
    });
}

fn remote(parent: Option<&TraceContext>) -> Context {
    parent.map_or_else(Context::new, |parent| Context::new().with_remote_span_context(span_context(parent, true)))
}

fn span_context(context: &TraceContext, is_remote: bool) -> SpanContext {
    let (flags, state) = (TraceFlags::new(context.sampled.into()), context.state.parse().unwrap_or_default());
    SpanContext::new(context.trace.into(), context.span.into(), flags, is_remote, state)
}
