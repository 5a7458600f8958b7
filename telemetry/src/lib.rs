//! Sets up logs and traces, the same way in every binary.
//!
//! Without an OTLP endpoint in the environment, tracing starts no thread and reads no file. A [`Span`] then only
//! carries its parent's context on.

mod collector;
mod export;
mod logs;
mod settings;
mod span;

use std::io::Write;

use tracing_subscriber::prelude::*;

pub use export::{dropped_spans, flush, is_tracing};
pub use logs::{LogFormat, log_fatal};
pub use span::{Span, child_of, inherited, report};

use crate::settings::Settings;

/// Starts the log if it is given a format, and tracing if the environment asks for it. Call [`flush`] before exiting.
///
/// A mistake in a variable costs a warning, and never the work itself.
pub fn start(service: &'static str, format: Option<LogFormat>) {
    let mut problems = Vec::new();
    let spans = Settings::read(|name| std::env::var(name).ok())
        .and_then(|settings| settings.map(|settings| export::start(service, settings)).transpose())
        .unwrap_or_else(|problem| {
            problems.push(format!("tracing is off: {problem}"));
            None
        });
    let lines = format.map(|format| logs::layer(format, &mut problems));
    let layers: Vec<_> = lines.into_iter().chain(spans).collect();
    if !layers.is_empty() {
        _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layers));
    }
    for problem in problems {
        match format {
            Some(_) => tracing::warn!("{problem}"),
            None => _ = writeln!(std::io::stderr(), "warning: {problem}"),
        }
    }
}

type BoxedLayer = Box<dyn tracing_subscriber::Layer<tracing_subscriber::Registry> + Send + Sync>;
