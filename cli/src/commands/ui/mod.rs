//! `leasehand ui`: the dashboard, on loopback with the caller's own identity, or for a team with each viewer's.

mod api;
mod approvals;
mod assets;
mod audit;
mod events;
mod loopback;
mod memo;
mod output;
mod page_secret;
mod reply;
mod runbooks;
mod runs;
mod seek;
mod server;
#[cfg(server)]
mod shared;

use crate::context::Context;
use crate::exit::Failure;

const EXAMPLES: &str = "\
Examples:
  leasehand ui
  leasehand ui --port 7480
  leasehand dev --hosts 3 ui
  leasehand ui --listen 0.0.0.0:7480 --login LINK --cert ui.pem --key ui.key

It prints a link that lets one browser in, once. That browser then acts as you until the command ends.
From another machine, forward the same port: ssh -L 7480:127.0.0.1:7480 HOST

With --listen the full build serves a team, and needs no profile: each viewer signs in, and has their own rights.
Allow https://NAME:PORT/callback as a redirect address at the provider.";

/// Serve a dashboard, to a browser on this machine or to a team
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long, value_name = "N")]
    #[cfg_attr(server, arg(conflicts_with = "listen"))]
    port: Option<u16>,
    #[cfg(server)]
    #[command(flatten)]
    shared: shared::Args,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    #[cfg(server)]
    if let Some(settings) = args.shared.settings(cx)? {
        return shared::run(cx, settings).await;
    }
    loopback::run(cx, args.port.unwrap_or(0)).await
}
