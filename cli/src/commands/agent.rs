//! `leasehand agent`: the same as `leasehand-agent`.

use std::process::ExitCode;

use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};

const EXAMPLES: &str = "\
Examples:
  leasehand agent --dir /var/lib/leasehand-agent --controller ctl-1,ctl-2 --token $TOKEN
  leasehand agent --config /etc/leasehand/agent.toml

LEASEHAND_LOG sets the log level: error, warn, info, debug or trace.";

/// Run jobs on this host, in the foreground; the same as leasehand-agent
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    agent: leasehand_agent::Args,
    /// Die when this process, which must be the parent, does. It is how `dev` leaves no agent behind.
    #[arg(long, hide = true, value_name = "PID")]
    die_with: Option<i32>,
}

pub fn run(args: Args) -> ExitCode {
    // The parent is checked after the request, in case it died just before.
    if let Some(parent) = args.die_with
        && (set_parent_process_death_signal(Some(Signal::KILL)).is_err()
            || getppid().map(Pid::as_raw_pid) != Some(parent))
    {
        return ExitCode::FAILURE;
    }
    leasehand_agent::run(args.agent)
}
