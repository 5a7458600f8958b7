//! Writes the log to stderr, as text or as JSON.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;

use crate::BoxedLayer;

/// The target of a daemon's last words, which no level hides.
const FATAL: &str = "leasehand::fatal";

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// How each line of the log is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    /// One object on each line.
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<LogFormat, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "text" => Ok(LogFormat::Text),
            "json" => Ok(LogFormat::Json),
            _ => Err("the formats are text and json"),
        }
    }
}

/// Logs why the process stops, if the log is JSON. False if it is not, and the caller must say so in its own way.
pub fn log_fatal(why: &str) -> bool {
    let is_json = IS_JSON.load(Ordering::Relaxed);
    if is_json {
        tracing::error!(target: FATAL, "{why}");
    }
    is_json
}

/// Logs at the level in `LEASEHAND_LOG`, or `info`. Libraries log only warnings, except at `trace`.
pub fn layer(format: LogFormat, problems: &mut Vec<String>) -> BoxedLayer {
    let wanted = std::env::var("LEASEHAND_LOG").unwrap_or_default();
    let level = Some(wanted.trim()).filter(|text| !text.is_empty()).unwrap_or("info").parse().unwrap_or_else(|_| {
        let levels = "off, error, warn, info, debug and trace";
        problems.push(format!("LEASEHAND_LOG={wanted:?} is not one of {levels}; using info"));
        LevelFilter::INFO
    });
    let libraries = if level == LevelFilter::TRACE { level } else { level.min(LevelFilter::WARN) };
    let filter = Targets::new()
        .with_default(libraries)
        .with_target("leasehand", level)
        .with_target(crate::span::TARGET, LevelFilter::OFF)
        .with_target(FATAL, LevelFilter::ERROR);
    // Complaining on stderr that stderr is on a full disk would panic.
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => lines.with_filter(filter).boxed(),
        LogFormat::Json => {
            IS_JSON.store(true, Ordering::Relaxed);
            std::panic::set_hook(Box::new(|panic| _ = log_fatal(&panic.to_string())));
            lines.json().flatten_event(true).with_current_span(false).with_span_list(false).with_filter(filter).boxed()
        }
    }
}
