//! The signals that commands listen for. Until one is asked for here, it has its default effect.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::exit::Failure;

/// Ctrl-C.
pub fn interrupts() -> Result<Signal, Failure> {
    listen(SignalKind::interrupt())
}

pub fn listen(kind: SignalKind) -> Result<Signal, Failure> {
    signal(kind).map_err(|error| Failure::internal(format_args!("cannot listen for signals: {error}")))
}

/// Requests to stop a process that stays in the foreground.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn new() -> Result<StopSignals, Failure> {
        Ok(StopSignals { terminate: listen(SignalKind::terminate())?, interrupt: interrupts()? })
    }

    /// Waits for TERM, or for Ctrl-C unless something else is answering that.
    pub async fn next(&mut self, on_interrupt: bool) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv(), if on_interrupt => {}
        }
    }
}
