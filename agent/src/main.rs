//! The `leasehand-agent` binary.

use std::process::ExitCode;

/// Runs jobs on this host for a Leasehand cluster.
#[derive(clap::Parser)]
#[command(name = "leasehand-agent", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    args: leasehand_agent::Args,
}

const EXAMPLES: &str = "\
Examples:
  leasehand-agent --dir /var/lib/leasehand-agent --controller ctl-1,ctl-2 --token \"$TOKEN\"
  leasehand-agent --config /etc/leasehand/agent.toml
  leasehand-agent emit disk/full --dir /var/lib/leasehand-agent --data @report.json

LEASEHAND_LOG sets the log level: error, warn, info, debug or trace.";

fn main() -> ExitCode {
    leasehand_agent::dispatch_supervisor();
    leasehand_agent::run(leasehand_agent::daemon::parse::<Cli>().args)
}
