//! The agent's flags.

use std::path::PathBuf;

use leasehand_model::HostName;
use leasehand_model::limits::MAX_SLOTS;
use leasehand_model::syntax::parse_size;

const MIN_SPOOL_LIMIT: u64 = 64 << 10;
/// Linux starts no program with a variable of this size.
const TOO_LONG_VARIABLE: usize = 128 << 10;

/// Runs jobs on this host for a Leasehand cluster.
#[derive(clap::Parser)]
#[command(name = "leasehand-agent", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(flatten)]
    pub args: Args,
}

const EXAMPLES: &str = "\
Examples:
  leasehand-agent --dir /var/lib/leasehand-agent --controller ctl-1,ctl-2 --token \"$TOKEN\"
  leasehand-agent --config /etc/leasehand/agent.toml
  leasehand-agent emit disk/full --dir /var/lib/leasehand-agent --data @report.json

LEASEHAND_LOG sets the log level: error, warn, info, debug or trace.";

/// How to run an agent.
#[derive(Clone, clap::Args)]
#[command(subcommand_negates_reqs = true, disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Where the agent keeps its identity, journal and spooled output
    #[arg(long, env = "LEASEHAND_DIR", value_name = "DIR", required = true)]
    pub dir: Option<PathBuf>,

    /// Controllers or relays to dial; the agent learns the other controllers, and remembers them
    #[arg(long, env = "LEASEHAND_CONTROLLER", value_name = "ADDR,...", value_delimiter = ',', value_parser = address)]
    pub controller: Vec<String>,

    /// An HTTP proxy to dial through, or `env` for $HTTPS_PROXY and $NO_PROXY. With a password, prefer the variable
    #[arg(long, env = "LEASEHAND_PROXY", value_name = "URL", hide_env_values = true)]
    pub proxy: Option<String>,

    /// A join token from `leasehand token create`; needed only at the first start. Prefer the variable, which no job can read
    #[arg(long, env = "LEASEHAND_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// The name to enrol under [default: this machine's host name]
    #[arg(long, env = "LEASEHAND_NAME")]
    pub name: Option<HostName>,

    /// How many jobs run at once [default: 4 per CPU, and at least 16]
    #[arg(long, env = "LEASEHAND_SLOTS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SLOTS)))]
    pub slots: Option<u32>,

    /// Listen here, as in 0.0.0.0:7410, and forward other agents' connections towards the controllers
    #[arg(long, env = "LEASEHAND_RELAY", value_name = "ADDR", value_parser = address)]
    pub relay: Option<String>,

    /// How much of a job's output may wait on this host to be uploaded
    #[arg(long, env = "LEASEHAND_SPOOL_LIMIT", value_name = "SIZE", default_value = "256MiB")]
    #[arg(value_parser = spool_limit)]
    pub spool_limit: u64,

    /// Shell text that a reboot step runs, unless it names its own command [default: `reboot`, found on the job's PATH]
    #[arg(long, env = "LEASEHAND_REBOOT_COMMAND", value_name = "TEXT")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub reboot_command: Option<String>,

    /// A variable for every job and session that does not set it itself; repeat it for more
    #[arg(long, env = "LEASEHAND_JOB_ENV", hide_env_values = true, value_name = "NAME=VALUE", value_parser = variable)]
    pub job_env: Vec<(String, String)>,

    /// A directory of files and programs that give this host's `fact.local.*`
    #[arg(long, env = "LEASEHAND_FACTS_DIR", value_name = "DIR")]
    pub facts_dir: Option<PathBuf>,

    /// Let this group's members use `emit` on this host, as well as root and the agent's own user
    #[arg(long, env = "LEASEHAND_EMIT_GROUP", value_name = "GROUP")]
    pub emit_group: Option<String>,

    #[command(flatten)]
    pub log: crate::daemon::LogArgs,

    /// A TOML file that can hold any of these flags, as in `slots = 8`
    #[arg(long, env = "LEASEHAND_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// What the binary can do besides being the agent.
#[derive(Clone, clap::Subcommand)]
pub enum Command {
    Emit(crate::emit::Args),
}

fn address(text: &str) -> Result<String, leasehand_transport::AddressError> {
    leasehand_transport::parse_address(text)
}

fn variable(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("it has no `=`; write NAME=VALUE")?;
    let name = name.trim();
    if name.is_empty() || name.contains(char::is_whitespace) || text.contains('\0') {
        Err("write NAME=VALUE, with no space in the name and no NUL".into())
    } else if name.starts_with("LEASEHAND_") {
        Err("variables that start with LEASEHAND_ are Leasehand's own".into())
    } else if text.len() >= TOO_LONG_VARIABLE {
        Err("a variable must be shorter than 128KiB".into())
    } else {
        Ok((name.into(), value.into()))
    }
}

fn spool_limit(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    if bytes < MIN_SPOOL_LIMIT { Err("the spool needs at least 64KiB".into()) } else { Ok(bytes) }
}
