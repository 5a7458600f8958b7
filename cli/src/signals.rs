//! The signals that commands listen for. Until one is asked for here, it has its default effect.

use leasehand_client::RunId;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::context::Context;
use crate::exit::{Code, Failure, Kind};

/// Ctrl-C.
pub fn interrupts() -> Result<Signal, Failure> {
    listen(SignalKind::interrupt())
}

pub fn listen(kind: SignalKind) -> Result<Signal, Failure> {
    signal(kind).map_err(|error| Failure::internal(format_args!("cannot listen for signals: {error}")))
}

/// Follows a run until TERM comes, as from a pipeline's time limit, so that the command can say that the run goes on. `dev`
/// answers TERM itself, and ends its runs.
pub async fn until_terminated(
    cx: &Context,
    run: RunId,
    following: impl Future<Output = Result<Code, Failure>>,
) -> Result<Code, Failure> {
    if cx.local.get().is_some() {
        return following.await;
    }
    let mut terminate = listen(SignalKind::terminate()).map_err(|failure| failure.while_following(run))?;
    tokio::select! {
        result = following => result,
        _ = terminate.recv() => Err(Failure::new(Kind::Terminated, "terminated").while_following(run)),
    }
}

/// Ends the process as TERM would have if nobody had listened, which is what its parent expects to see.
pub fn die_of_termination() {
    _ = signal_hook::low_level::emulate_default_handler(SignalKind::terminate().as_raw_value());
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
