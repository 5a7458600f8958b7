//! Gives a command its span, below the one in its own `TRACEPARENT`.

use std::any::Any;

use leasehand_telemetry::{LogFormat, Span};

use crate::args::Command;
use crate::commands::ClientCommand;
use crate::exit::Code;

/// The span, and the guard that makes it the parent of the main thread's calls.
pub struct Trace(Option<(Span, Box<dyn Any>)>);

impl Trace {
    /// Daemons start their own telemetry, and commands that call no controller have none.
    pub fn begin(command: &Command, name: &str) -> Trace {
        if !matches!(command, Command::Client(_) | Command::Dev(_)) {
            return Trace(None);
        }
        // The dashboard would put every poll of a day in one trace.
        let is_one_piece_of_work = command.client().is_some_and(|command| !matches!(command, ClientCommand::Ui(_)));
        // A client has nothing to log but the exporter's troubles, and its stderr may be a job's.
        let is_set = |name: &str| std::env::var_os(name).is_some();
        let exports = is_set("OTEL_EXPORTER_OTLP_ENDPOINT") || is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT");
        let logs = is_set("LEASEHAND_LOG") && (exports || matches!(command, Command::Dev(_)));
        leasehand_telemetry::start("leasehand", logs.then_some(LogFormat::Text));
        Trace(is_one_piece_of_work.then(|| {
            let span = Span::internal(&format!("leasehand {name}"), leasehand_telemetry::inherited());
            let guard: Box<dyn Any> = Box::new(span.attach());
            (span, guard)
        }))
    }

    pub fn end(self, code: Code) {
        if let Some((span, _guard)) = self.0 {
            span.set("process.exit.code", i64::from(code.number()));
            if code.number() != 0 {
                span.fail("failed");
            }
        }
        leasehand_telemetry::flush();
    }
}
