//! `leasehand dev`: a whole cluster on loopback, for one command or until it is stopped.

mod agents;
mod cluster;
mod symlink;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueHint;
use leasehand_model::syntax::parse_duration;
use serde_json::json;
use tokio::signal::unix::SignalKind;

use self::cluster::Cluster;
use self::symlink::ProfileSymlink;
use super::ClientCommand;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::signals::{self, StopSignals};
use crate::words;

const EXAMPLES: &str = "\
Examples:
  leasehand dev --hosts 3 run all -- uname -a
  leasehand dev --dir /tmp/cluster --lease 2s

With a COMMAND, it runs that, stops everything and exits with the command's code. Without one it stays up, and
commands in other terminals find it with no settings. Jobs run on this machine, as you.";

/// Start a controller and agents on this machine, to try things out
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How many agents to start, named dev-1, dev-2 and so on
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(0..=1000))]
    hosts: u32,
    /// Keep the cluster here, to start it again later [default: a temporary directory]
    #[arg(long, value_hint = ValueHint::DirPath)]
    dir: Option<PathBuf>,
    /// How long a host may be silent before its jobs are lost [default: 10s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    lease: Option<Duration>,
    #[command(subcommand)]
    pub command: Option<ClientCommand>,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    // Listening comes first, so that no signal can leave the temporary directory behind.
    let (mut stops, mut hangups) = (StopSignals::new()?, signals::listen(SignalKind::hangup())?);
    let mut stop = async |on_interrupt| {
        tokio::select! {
            () = stops.next(on_interrupt) => {}
            _ = hangups.recv() => {}
        }
    };
    let unusable = |error| Failure::invalid(format_args!("cannot make the cluster's directory: {error}"));
    let (dir, _temporary) = match &args.dir {
        Some(dir) => (std::path::absolute(dir).map_err(unusable)?, None),
        None => {
            let temporary = tempfile::Builder::new().prefix("leasehand-dev-").tempdir().map_err(unusable)?;
            (temporary.path().to_owned(), Some(temporary))
        }
    };

    let mut cluster = Cluster::start(&dir, args.lease).await?;
    let started = tokio::select! {
        started = cluster.add_hosts(args.hosts) => started,
        () = stop(true) => Err(Failure::new(Kind::Interrupted, "interrupted; nothing ran")),
    };
    let result = match (started, args.command) {
        (Err(failure), _) => Err(failure),
        (Ok(()), Some(command)) => {
            cx.local.get_or_init(|| cluster.client.clone());
            cx.local_profile.get_or_init(|| dir.join(super::init::ADMIN));
            let on_interrupt = command.view().is_none();
            // The dashboard stays up until it is stopped, and shows the work that other terminals submit.
            let stays = matches!(command, ClientCommand::Ui(_));
            let _link = if stays { announce(cx, &cluster, &dir, args.hosts).await } else { None };
            tokio::select! {
                result = command.run(cx) => result,
                () = stop(on_interrupt) => Ok(if stays { Code::Success } else { Code::Failed }),
                failure = cluster.failed() => Err(failure),
            }
        }
        (Ok(()), None) => {
            let _link = announce(cx, &cluster, &dir, args.hosts).await;
            tokio::select! {
                () = stop(true) => Ok(Code::Success),
                failure = cluster.failed() => Err(failure),
            }
        }
    };
    // Only a signal from now on cuts the wait short, so this listens afresh.
    let mut impatience = StopSignals::new()?;
    cluster.stop(impatience.next(true)).await;
    result
}

async fn announce(cx: &Context, cluster: &Cluster, dir: &Path, hosts: u32) -> Option<ProfileSymlink> {
    let (console, profile) = (&cx.console, dir.join(super::init::ADMIN));
    let link = ProfileSymlink::new(&profile);
    let (address, profile) = (&cluster.address, profile.display().to_string());
    let text = format!("ready: a controller at {address} and {}", words::count(hosts, "host"));
    cx.answer(&json!({"controller": address, "profile": profile, "hosts": hosts}), text);
    console.note(Tone::Plain, "in another terminal, try:");
    if link.as_ref().is_none_or(ProfileSymlink::is_shadowed) {
        console.note(Tone::Strong, format_args!("  export LEASEHAND_PROFILE={}", words::quoted(&profile)));
    }
    for example in ["hosts", "run all -- uname -a", "events --follow"] {
        console.note(Tone::Strong, format_args!("  leasehand {example}"));
    }
    console.note(Tone::Dim, format_args!("state and logs are in {}; Ctrl-C stops everything", dir.display()));
    // The cluster is of use even if nobody reads this.
    _ = console.flush().await;
    link
}
