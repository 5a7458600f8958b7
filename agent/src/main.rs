//! The `leasehand-agent` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    leasehand_agent::dispatch_supervisor();
    leasehand_agent::run(leasehand_agent::daemon::parse::<leasehand_agent::Cli>().args)
}
