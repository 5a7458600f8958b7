//! The part of `leasehand ssh` that offers a command to the broker, if Ansible was started by one.

use std::env;
use std::io;
use std::path::Path;

use leasehand_client::Stream;
use tokio::net::UnixStream;

use super::command::Command;
use super::protocol::{self, Login, MAX_INPUT, Message, receive, send};
use crate::commands::ansible::{DIR_VARIABLE, SSH};
use crate::commands::ssh::options::{Options, Tty};
use crate::commands::ssh::stdio::{self, Printer};
use crate::exit::{Code, Failure, Kind};

pub enum Outcome {
    Done(Code),
    /// Nothing has been run. This much of standard input has been read.
    Declined(Vec<u8>),
}

pub async fn offer(options: &Options) -> Result<Outcome, Failure> {
    let Some(mut broker) = connect(options).await else { return Ok(Outcome::Declined(Vec::new())) };
    let has_pipes = !matches!(options.tty, Tty::Yes | Tty::Force) && !options.no_stdin;
    let fits = |command: &Command| has_pipes || matches!(command, Command::Async { .. });
    let command = Command::recognise(&options.command).filter(fits).unwrap_or(Command::Other);
    let (marker, has_input) = match &command {
        Command::Async { .. } | Command::Other => (None, false),
        Command::Module { marker, .. } => (marker.clone(), true),
        Command::Helper { has_input, .. } => (None, *has_input),
    };
    let (host, user) = (options.host.to_ascii_lowercase(), options.user.clone());
    let login = Login { host, user, environment: options.environment(), wait: options.connect_timeout };
    send(&mut broker, &Message::Offer(login, command), &[]).await.map_err(broken)?;

    let (mut printer, mut input) = (Printer::default(), Vec::new());
    let outcome = loop {
        match receive(&mut broker).await.map_err(broken)? {
            (Message::Ready, _) => {
                if let Some(marker) = &marker {
                    printer.print(Stream::Stdout, format!("{marker}\n").into()).await?;
                }
                if has_input {
                    input = stdio::read_up_to(MAX_INPUT)?;
                }
                if input.len() > MAX_INPUT {
                    break Ok(Outcome::Declined(input));
                }
                send(&mut broker, &Message::Input, &input).await.map_err(broken)?;
            }
            (Message::Stdout, data) => printer.print(Stream::Stdout, data.into()).await?,
            (Message::Stderr, data) => printer.print(Stream::Stderr, data.into()).await?,
            (Message::Exit(code), _) => break Ok(Outcome::Done(Code::Foreign(code))),
            (Message::Declined, _) => break Ok(Outcome::Declined(input)),
            (Message::Fault(reason), _) => break Err(Failure::new(Kind::Unavailable, reason)),
            (Message::Offer(..) | Message::Reset(_) | Message::Input, _) => {
                break Err(broken(io::ErrorKind::InvalidData.into()));
            }
        }
    };
    printer.finish().await?;
    outcome
}

/// Returns once the host's next task is sure to get a fresh login.
pub async fn reset(options: &Options) -> Result<(), Failure> {
    let Some(mut broker) = connect(options).await else { return Ok(()) };
    send(&mut broker, &Message::Reset(options.host.to_ascii_lowercase()), &[]).await.map_err(broken)?;
    receive(&mut broker).await.map(drop).map_err(broken)
}

/// Returns only if this is Ansible's own connection, and Ansible has ended. Before release 2.19, one that is terminated
/// leaves its workers running.
pub async fn end_of_ansible() -> Failure {
    let is_its_own = env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(SSH));
    if let Some(dir) = env::var_os(DIR_VARIABLE).filter(|_| is_its_own)
        && let Ok(mut broker) = protocol::connect(dir.as_ref()).await
    {
        // The broker waits for an offer, and so says nothing until it goes.
        while receive(&mut broker).await.is_ok() {}
        return Failure::new(Kind::Disconnected, "the Ansible that opened this session has ended");
    }
    std::future::pending().await
}

/// The broker's sessions have its own identity and no tunnels, so a call that asks for more is not for it.
async fn connect(options: &Options) -> Option<UnixStream> {
    let own = [&options.profile, &options.controllers, &options.proxy, &options.override_reason];
    let is_plain = own.iter().all(|option| option.is_none()) && options.forwards.is_empty();
    protocol::connect(env::var_os(DIR_VARIABLE).filter(|_| is_plain)?.as_ref()).await.ok()
}

fn broken(error: io::Error) -> Failure {
    Failure::new(Kind::Disconnected, format_args!("the command that started Ansible has gone: {error}"))
}
