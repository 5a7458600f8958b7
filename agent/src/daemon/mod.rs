//! What every Leasehand daemon shares: its log, its limit on open files, and flags that can come from a file.

mod config;

use clap::Parser;
use clap::error::ErrorKind;
use leasehand_telemetry::LogFormat;
use rustix::process::{Resource, Rlimit};

pub use config::{ConfigError, with_config};

/// The flags of a daemon's log.
#[derive(Clone, clap::Args)]
pub struct LogArgs {
    /// Write the log as text, or as json with one object on each line
    #[arg(long, env = "LEASEHAND_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

/// Like [`Parser::parse`], with the settings of a `--config` file added as [`with_config`] describes.
pub fn parse<P: Parser>() -> P {
    match with_config(P::command(), std::env::args_os().collect()) {
        Ok(args) => P::parse_from(args),
        Err(error) => clap::Error::raw(ErrorKind::InvalidValue, format!("{error}\n")).exit(),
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
