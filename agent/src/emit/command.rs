//! `leasehand-agent emit`: hands an event to this host's agent, and waits until the cluster has stored it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use leasehand_args::{EventArgs, cause};
use leasehand_model::syntax::parse_duration;
use leasehand_proto::{Wire, v1};
use prost::Message;

use super::{DIR_VARIABLE, FORMAT, Fault, MAX_PATIENCE, Reply, Request, short_path};

const EXAMPLES: &str = "\
Examples:
  leasehand agent emit backup/done --data '{\"bytes\": 1024}'
  leasehand agent emit disk/full --dir /var/lib/leasehand-agent --data @report.json --key disk-full-0105

It prints the event's number once the cluster has stored it. The event's source is host/NAME, and a rule takes such
events only if its `from` names the host.

Exit codes:
  0  the event is stored
  2  bad input; nothing was emitted
  4  no agent, no link to a controller, or no permission; nothing was emitted
  5  contact was lost; the event may be stored";

/// What is added to the agent's own patience, for a wait behind other callers.
const QUEUE_WAIT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: u64 = 64 << 10;

/// Add an event to the cluster's log, as this host
#[derive(Clone, clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    event: EventArgs,
    /// The agent's directory [default: $LEASEHAND_DIR, then $LEASEHAND_AGENT_DIR, which jobs have]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// How long to wait for a link to a controller; 45s at most
    #[arg(long, env = "LEASEHAND_PATIENCE", value_name = "D", default_value = "15s", value_parser = parse_duration)]
    patience: Duration,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, agents_dir: Option<PathBuf>) -> ExitCode {
    let json = args.json;
    match emit(args, agents_dir) {
        Ok(Reply { seq, existing, .. }) => {
            let answer = if json { format!(r#"{{"existing":{existing},"seq":{seq}}}"#) } else { seq.to_string() };
            // The event is stored, whether or not anyone reads this.
            let _ = writeln!(io::stdout(), "{answer}");
            ExitCode::SUCCESS
        }
        Err((fault, message)) => {
            let _ = writeln!(io::stderr(), "error: {message}");
            ExitCode::from(fault as u8)
        }
    }
}

fn emit(args: Args, agents_dir: Option<PathBuf>) -> Result<Reply, (Fault, String)> {
    let Args { event: EventArgs { tag, data, key }, dir, patience, .. } = args;
    let dir = dir.or(agents_dir).or_else(|| std::env::var_os(DIR_VARIABLE).map(PathBuf::from));
    let dir = dir.ok_or((Fault::BadInput, "name the agent's directory with --dir or LEASEHAND_DIR".to_owned()))?;
    let data = EventArgs::read_data(data.as_deref()).map_err(|problem| (Fault::BadInput, problem))?;
    let cause = cause().map(Wire::to_wire).unwrap_or_default();
    let event = v1::EmitRequest { tag, data, key: key.unwrap_or_default(), cause, request_id: String::new() };
    let patience = patience.min(MAX_PATIENCE);

    let mut stream = connect(&dir).map_err(|problem| (Fault::Unavailable, problem))?;
    let request = Request { format: FORMAT, event, patience_ms: patience.to_wire() };
    let reply = exchange(&mut stream, &request, patience + QUEUE_WAIT).map_err(|error| {
        (Fault::InDoubt, format!("the agent did not answer ({error}); the event may be stored, so repeat it by --key"))
    })?;
    match Fault::try_from(reply.fault) {
        _ if reply.seq != 0 => Ok(reply),
        fault => Err((fault.unwrap_or(Fault::InDoubt), reply.message)),
    }
}

fn connect(dir: &Path) -> Result<UnixStream, String> {
    let connected = short_path(dir).and_then(|(_handle, path)| UnixStream::connect(path));
    let dir = dir.display();
    connected.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            format!("no agent is running in {dir}; start it, or name its directory with --dir")
        }
        ErrorKind::PermissionDenied => format!(
            "permission denied: only root, the agent's own user and the agent's --emit-group may emit through {dir}"
        ),
        _ => format!("cannot reach the agent in {dir}: {error}"),
    })
}

fn exchange(stream: &mut UnixStream, request: &Request, patience: Duration) -> io::Result<Reply> {
    stream.set_write_timeout(Some(patience))?;
    stream.set_read_timeout(Some(patience))?;
    // With its length in front, a request that was cut short cannot pass for a whole one.
    stream.write_all(&request.encode_length_delimited_to_vec())?;
    stream.shutdown(Shutdown::Write)?;
    let mut reply = Vec::new();
    stream.take(MAX_REPLY_BYTES).read_to_end(&mut reply)?;
    Reply::decode_length_delimited(&*reply).map_err(|_| io::Error::other("it closed the connection"))
}
