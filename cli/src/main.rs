//! The `leasehand` binary: it parses the command line, gives the command a runtime, and turns its end into an exit code.

// Helpers that only the servers' commands use stay beside their kin.
#![cfg_attr(not(server), allow(dead_code))]

mod args;
mod commands;
mod console;
mod context;
mod definition;
mod exit;
mod explain;
mod follow;
mod json;
mod oidc;
mod output;
mod play;
mod query;
mod signals;
mod target;
mod trace;
mod trigger;
mod words;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use tokio::runtime::Builder;

use crate::args::{Cli, Command};
use crate::console::Console;
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};

#[allow(unsafe_code)]
fn main() -> ExitCode {
    #[cfg(server)]
    // SAFETY: nothing has started a thread or opened a file yet.
    unsafe {
        leasehand_agent::dispatch_supervisor()
    };
    let (Cli { global, command }, name) = match parse() {
        Ok(cli) => cli,
        Err(code) => return code.into(),
    };
    let cx = Context::new(global, command.streams_json());
    let trace = trace::Trace::begin(&command, &name);
    let result = match command {
        #[cfg(server)]
        Command::Agent(args) => return commands::agent::run(args),
        Command::Completions(args) => commands::completions::run(&cx, &args, Cli::command()),
        Command::Manuals(args) => commands::manuals::run(&args, Cli::command()),
        Command::Validate(args) => commands::config::validate::run(&cx, &args),
        #[cfg(server)]
        Command::Ca(args) => commands::ca::run(&cx, &args),
        #[cfg(server)]
        Command::Init(args) => commands::init::run(&cx, &args),
        #[cfg(server)]
        Command::Controller(args) => block_on(Builder::new_multi_thread(), commands::controller::run(args)),
        #[cfg(server)]
        Command::Restore(args) => block_on(Builder::new_multi_thread(), commands::restore::run(&cx, args)),
        #[cfg(server)]
        Command::Dev(args) => block_on(Builder::new_multi_thread(), commands::dev::run(&cx, args)),
        #[cfg(not(server))]
        Command::Dev(_)
        | Command::Init(_)
        | Command::Controller(_)
        | Command::Agent(_)
        | Command::Restore(_)
        | Command::Ca(_) => Err(commands::absent::refusal(&format!("`{name}`"))),
        Command::Bridge(_) => block_on(Builder::new_current_thread(), commands::bridge::run(&cx)),
        Command::Client(command) => block_on(Builder::new_current_thread(), command.run(&cx)),
    };
    let is_terminated = result.as_ref().is_err_and(|failure| failure.kind() == Kind::Terminated);
    let code = match result {
        Err(failure) if leasehand_telemetry::log_fatal(failure.message()) => failure.code(),
        result => conclude(&cx.console, cx.json, result),
    };
    trace.end(code);
    if is_terminated {
        signals::die_of_termination();
    }
    code.into()
}

/// Also returns the command's name, as in `host drain`.
fn parse() -> Result<(Cli, String), Code> {
    let mut given: Vec<_> = std::env::args_os().collect();
    commands::ansible::inventory::spell_out(&mut given);
    if let Some(args) = commands::ssh::Args::direct(&given) {
        let command = Command::Client(commands::ClientCommand::Ssh(args));
        return Ok((Cli { command, global: Default::default() }, "ssh".into()));
    }
    if let Some((command, global)) = commands::ClientCommand::frequent(&given) {
        return Ok((Cli { command: Command::Client(command), global }, given[1].display().to_string()));
    }
    let json = given.iter().take_while(|arg| *arg != "--").any(|arg| arg == "--json" || arg == "--json-lines");
    let refuse = |message: &str| conclude(&Console::detect(), json, Err(Failure::new(Kind::Usage, message)));
    #[cfg(server)]
    let given =
        leasehand_agent::daemon::with_config(Cli::command(), given).map_err(|error| refuse(&error.to_string()))?;
    let parsed = Cli::command().try_get_matches_from(given).and_then(|mut matches| {
        let names = std::iter::successors(matches.subcommand(), |&(_, inner)| inner.subcommand());
        let name = names.map(|(name, _)| name).collect::<Vec<_>>().join(" ");
        Ok((Cli::from_arg_matches_mut(&mut matches)?, name))
    });
    parsed.map_err(|error| match error.to_string().strip_prefix("error: ") {
        Some(message) => refuse(message),
        // Help and the version. A reader that has gone needs neither.
        None => {
            _ = error.print();
            if error.use_stderr() { Code::BadInput } else { Code::Success }
        }
    })
}

/// Not inlined, or the stack would grow at the start for the largest of the servers' futures.
#[inline(never)]
fn block_on(mut builder: Builder, command: impl Future<Output = Result<Code, Failure>>) -> Result<Code, Failure> {
    let runtime = builder.enable_all().build().map_err(|error| Failure::internal(format!("cannot start: {error}")))?;
    let result = runtime.block_on(command);
    // A thread may be blocked for good, on a stalled reader or an unanswered question.
    runtime.shutdown_background();
    result
}

fn conclude(console: &Console, json: bool, result: Result<Code, Failure>) -> Code {
    let failure = match result {
        Err(failure) => failure,
        Ok(code) => match console.finish().map_err(Failure::from) {
            Err(failure) if failure.kind() != Kind::PipeClosed => failure,
            _ => return code,
        },
    };
    failure.report(console, json);
    // There is nowhere left to report a failure to print.
    _ = if matches!(failure.kind(), Kind::Interrupted | Kind::Terminated) {
        console.abandon()
    } else {
        console.finish()
    };
    failure.code()
}
