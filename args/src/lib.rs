//! The options of `emit`, which both `leasehand` and `leasehand-agent` have.

use std::fs::File;
use std::io::{self, Read};

use clap::builder::NonEmptyStringValueParser;
use leasehand_types::RunId;
use leasehand_types::limits::MAX_EVENT_BYTES;
use leasehand_types::syntax::format_size;

/// An event, as a command line gives it.
#[derive(Clone, clap::Args)]
pub struct EventArgs {
    /// Segments joined by /, such as deploy/web/done
    pub tag: String,
    /// The event's data: JSON text, a file of it, or - for standard input [default: {}]
    #[arg(long, value_name = "JSON|@FILE|-", allow_hyphen_values = true)]
    pub data: Option<String>,
    /// An idempotency key: for a day, the same key makes no second event
    #[arg(long, value_name = "K", value_parser = NonEmptyStringValueParser::new())]
    pub key: Option<String>,
}

/// The run whose job this process is part of.
pub fn cause() -> Option<RunId> {
    std::env::var("LEASEHAND_RUN").ok()?.parse().ok()
}

impl EventArgs {
    /// The text that a `--data` stands for, or why it cannot be had.
    pub fn read_data(given: Option<&str>) -> Result<String, String> {
        let Some(given) = given else { return Ok(String::new()) };
        let (place, source): (&str, io::Result<Box<dyn Read>>) = match given.strip_prefix('@') {
            _ if given == "-" || given == "@-" => ("standard input", Ok(Box::new(io::stdin()))),
            Some(path) => (path, File::open(path).map(|file| Box::new(file) as _)),
            None => ("the text", Ok(Box::new(given.as_bytes()))),
        };
        let mut bytes = Vec::new();
        source
            .and_then(|source| source.take(MAX_EVENT_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("--data: cannot read {place}: {error}"))?;
        if bytes.len() > MAX_EVENT_BYTES {
            return Err(format!("--data: {place} is too large; the limit is {}", format_size(MAX_EVENT_BYTES as u64)));
        }
        // A pipe from a command that failed must not pass for an event with no data.
        if bytes.trim_ascii().is_empty() {
            return Err(format!("--data: {place} is empty; write {{}} for no data"));
        }
        String::from_utf8(bytes).map_err(|_| format!("--data: {place} is not UTF-8; save it as UTF-8"))
    }
}
