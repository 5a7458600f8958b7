//! `leasehand ui`: the dashboard, served on loopback with the caller's own identity.

mod api;
mod assets;
mod auth;
mod events;
mod output;
mod query;
mod runs;
mod seek;
mod server;

use std::io::ErrorKind;
use std::net::Ipv4Addr;

use serde_json::json;
use tokio::net::TcpListener;

use self::api::Api;
use self::auth::Authenticator;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  leasehand ui
  leasehand ui --port 7480
  leasehand dev --hosts 3 ui

It prints a link that lets one browser in, once. That browser then acts as you until the command ends.
From another machine, forward the same port: ssh -L 7480:127.0.0.1:7480 HOST";

/// Serve a dashboard to a browser on this machine
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (client, wanted) = (cx.connect().await?, args.port.unwrap_or(0));
    let unusable = |error: std::io::Error| match error.kind() {
        ErrorKind::AddrInUse => Failure::invalid(format_args!("--port: {wanted} is already in use; choose another")),
        _ => Failure::invalid(format_args!("cannot listen on 127.0.0.1:{wanted}: {error}")),
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted)).await.map_err(unusable)?;
    let port = listener.local_addr().map_err(unusable)?.port();
    let (authenticator, token) = Authenticator::new(port)?;
    let mut stops = StopSignals::new()?;

    // No browser is started, because every user of this machine could read the token among its arguments.
    let (url, user) = (format!("http://127.0.0.1:{port}/#token={token}"), client.user_name());
    cx.answer(&json!({"url": url, "user": user}), format_args!("dashboard: {url}"));
    cx.console.note(Tone::Dim, format_args!("the link works once, and acts as {user}; Ctrl-C ends the session"));
    cx.console.flush().await?;
    tokio::select! {
        never = server::serve(listener, authenticator, Api::new(client)) => match never {},
        () = stops.next(true) => Ok(()),
    }
}
