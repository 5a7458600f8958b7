//! The Leasehand agent.

mod args;
pub mod daemon;

use std::process::ExitCode;

pub use args::Args;

/// Runs an agent in the foreground until TERM or INT. Jobs carry on after it returns.
pub fn run(args: Args) -> ExitCode {
    daemon::init_logging();
    tracing::error!("this build has no link to a controller, and cannot serve {}", args.dir.display());
    ExitCode::FAILURE
}

/// Call this first in `main`. It returns unless an agent started this process as a job's supervisor.
pub fn dispatch_supervisor() {}
