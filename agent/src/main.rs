//! The `leasehand-agent` binary.

use std::process::ExitCode;

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // SAFETY: nothing has started a thread or opened a file yet.
    unsafe { leasehand_agent::dispatch_supervisor() };
    leasehand_agent::run(leasehand_agent::daemon::parse::<leasehand_agent::Cli>().args)
}
