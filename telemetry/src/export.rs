//! Sends spans in batches from a thread of its own, so that a slow collector costs spans and never time.
//!
//! The SDK's batch processors would do neither of two things: take the leader's spans, whose ids are already fixed,
//! and give up at exit within a bound while they run an asynchronous client.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, mpsc as blocking};
use std::time::Duration;

use opentelemetry::trace::TracerProvider as _;
use opentelemetry::{Context, InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{Config, SdkTracerProvider, Span, SpanData, SpanExporter as _, SpanProcessor};
use tokio::sync::{mpsc, watch};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;

use crate::settings::Settings;
use crate::{BoxedLayer, collector};

static EXPORT: OnceLock<Export> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

pub struct Export {
    /// For its sampler and its source of ids.
    pub config: Config,
    pub scope: InstrumentationScope,
    spans: mpsc::Sender<SpanData>,
    stop: watch::Sender<bool>,
    /// Its sender goes when the thread ends.
    ended: Mutex<blocking::Receiver<()>>,
    flush: Duration,
}

/// Whether spans are exported.
pub fn is_tracing() -> bool {
    running().is_some()
}

/// How many spans were lost to a full queue or a failed export.
pub fn dropped_spans() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// Sends the spans that have ended, and stops. It waits for the collector only for a moment.
pub fn flush() {
    if let Some(export) = running() {
        export.stop.send_replace(true);
        _ = export.ended.lock().map(|ended| ended.recv_timeout(export.flush));
    }
}

pub fn running() -> Option<&'static Export> {
    EXPORT.get()
}

/// Returns the layer that feeds the thread. It takes only [our own spans](crate::Span), and no line of the log.
pub fn start(service: &'static str, settings: Settings) -> Result<BoxedLayer, String> {
    let ((spans, queue), (stop, stopped)) = (mpsc::channel(settings.queue), watch::channel(false));
    let ((alive, ended), flush) = (blocking::channel(), settings.flush);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build();
    let runtime = runtime.map_err(|error| format!("cannot start a runtime: {error}"))?;
    let thread = std::thread::Builder::new().name("otlp".into()).spawn(move || {
        runtime.block_on(send_batches(service, settings, queue, stopped));
        drop(alive);
    });
    thread.map_err(|error| format!("cannot start a thread: {error}"))?;
    let scope = InstrumentationScope::builder("leasehand").with_version(env!("CARGO_PKG_VERSION")).build();
    let tracer = SdkTracerProvider::builder().with_span_processor(Enqueue).build().tracer_with_scope(scope.clone());
    _ = EXPORT.set(Export { config: Config::default(), scope, spans, stop, ended: Mutex::new(ended), flush });
    let layer = tracing_opentelemetry::layer().with_tracer(tracer);
    let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
    Ok(layer.with_filter(Targets::new().with_target(crate::span::TARGET, LevelFilter::INFO)).boxed())
}

impl Export {
    pub fn enqueue(&self, span: SpanData) {
        if self.spans.try_send(span).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }
}

async fn send_batches(
    service: &'static str,
    settings: Settings,
    mut queue: mpsc::Receiver<SpanData>,
    mut stopped: watch::Receiver<bool>,
) {
    let mut exporter = collector::exporter(&settings).map_err(|error| error.to_string());
    if let Ok(exporter) = &mut exporter {
        exporter.set_resource(&resource(service));
    }
    let mut failing = false;
    loop {
        let mut batch = Vec::new();
        // An idle process is never woken.
        tokio::select! {
            biased;
            _ = queue.recv_many(&mut batch, settings.batch) => {}
            _ = stopped.wait_for(|stopped| *stopped) => return,
        }
        let mut due = std::pin::pin!(tokio::time::sleep(settings.delay));
        while let room @ 1.. = settings.batch - batch.len() {
            tokio::select! {
                biased;
                1.. = queue.recv_many(&mut batch, room) => {}
                _ = stopped.wait_for(|stopped| *stopped) => break,
                () = &mut due => break,
            }
        }
        let count = batch.len() as u64;
        let sent = match &exporter {
            Ok(exporter) => match tokio::time::timeout(settings.timeout, exporter.export(batch)).await {
                Ok(sent) => sent.map_err(|error| error.to_string()),
                Err(_) => Err(format!("no answer within {:?}", settings.timeout)),
            },
            Err(problem) => Err(problem.clone()),
        };
        match (&sent, failing) {
            (Err(problem), false) => tracing::warn!("spans are dropped until the collector takes them: {problem}"),
            (Ok(()), true) => tracing::info!("the collector takes spans again"),
            _ => {}
        }
        failing = sent.is_err();
        DROPPED.fetch_add(if failing { count } else { 0 }, Ordering::Relaxed);
    }
}

/// Each source wins over those before it.
fn resource(service: &'static str) -> Resource {
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    let name = std::env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.trim().is_empty());
    Resource::builder_empty()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("process.pid", i64::from(std::process::id())))
        .with_attributes(machine.map(|name| KeyValue::new("host.name", name.trim().to_owned())))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(name.map(|name| KeyValue::new("service.name", name.trim().to_owned())))
        .build()
}

#[derive(Debug)]
struct Enqueue;

impl SpanProcessor for Enqueue {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if let Some(export) = running().filter(|_| span.span_context.is_sampled()) {
            export.enqueue(span);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}
