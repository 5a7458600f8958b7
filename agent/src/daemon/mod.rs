//! What every Leasehand daemon shares: its log, its limit on open files, and flags that can come from a file.

mod config;

use clap::Parser;
use clap::error::ErrorKind;
use rustix::process::{Resource, Rlimit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use config::{ConfigError, with_config};

/// Like [`Parser::parse`], with the settings of a `--config` file added as [`with_config`] describes.
pub fn parse<P: Parser>() -> P {
    match with_config(P::command(), std::env::args_os().collect()) {
        Ok(args) => P::parse_from(args),
        Err(error) => clap::Error::raw(ErrorKind::InvalidValue, format!("{error}\n")).exit(),
    }
}

/// Logs to stderr at the level in `LEASEHAND_LOG`, or `info`. Libraries log only warnings, except at `trace`.
pub fn init_logging() {
    let wanted = std::env::var("LEASEHAND_LOG").unwrap_or_default();
    let parsed = Some(wanted.trim()).filter(|text| !text.is_empty()).map(str::parse::<LevelFilter>);
    let level = parsed.clone().and_then(Result::ok).unwrap_or(LevelFilter::INFO);
    let libraries = if level == LevelFilter::TRACE { level } else { level.min(LevelFilter::WARN) };
    // Complaining on stderr that stderr is on a full disk would panic.
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let filter = Targets::new().with_default(libraries).with_target("leasehand", level);
    let installed = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(filter));
    if installed.is_ok() && matches!(parsed, Some(Err(_))) {
        tracing::warn!("LEASEHAND_LOG={wanted:?} is not one of off, error, warn, info, debug and trace; using info");
    }
}

/// Raises the soft limit on open files to the hard one, as each host or slot takes sockets. Returns the limit as it
/// was, for jobs: programs that use `select` break above 1,024.
pub fn raise_open_files() -> Option<u64> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let shown = |limit: Option<u64>| limit.map_or_else(|| "unlimited".to_owned(), |count| count.to_string());
    match rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        Ok(()) => tracing::info!("the limit on open files is {}", shown(limit.maximum)),
        Err(error) => tracing::warn!("cannot raise the limit on open files from {}: {error}", shown(limit.current)),
    }
    limit.current
}
