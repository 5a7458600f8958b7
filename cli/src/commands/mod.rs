//! One module for each command.

#[cfg(not(server))]
pub mod absent;
#[cfg(server)]
pub mod agent;
pub mod ansible;
mod apply;
mod approval;
mod attach;
mod audit;
mod backup;
pub mod bridge;
mod budget;
#[cfg(server)]
pub mod ca;
mod cancel;
pub mod completions;
pub mod config;
#[cfg(server)]
pub mod controller;
#[cfg(server)]
pub mod dev;
mod emit;
mod events;
mod host;
mod hosts;
#[cfg(server)]
pub mod init;
mod issuer;
mod locks;
mod login;
mod logs;
pub mod manuals;
mod notifier;
mod output;
mod pause;
mod policy;
mod replay;
#[cfg(server)]
pub mod restore;
mod retry;
mod rollback;
mod rule;
mod run;
mod runbook;
mod runs;
mod schedule;
mod secret;
mod show;
pub mod ssh;
mod start;
mod status;
mod token;
mod transfer;
mod ui;
mod user;
mod why;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, TryFutureExt};

#[cfg(not(server))]
pub use self::{absent as agent, absent as ca, absent as controller, absent as dev, absent as init, absent as restore};
use crate::context::{Context, Global};
use crate::exit::{Code, Failure};
use crate::follow::View;

/// The commands that talk to a controller.
#[derive(clap::Subcommand)]
pub enum ClientCommand {
    Run(Box<run::Args>),
    Apply(apply::Args),
    Start(start::Args),
    Sync(Box<transfer::sync::Args>),
    Fetch(Box<transfer::fetch::Args>),
    Artifacts(transfer::artifacts::Args),
    Ssh(ssh::Args),
    Replay(replay::Args),
    /// Run `ansible` over the mesh
    Ansible(ansible::Args),
    /// Run `ansible-playbook` over the mesh
    AnsiblePlaybook(ansible::Args),
    Inventory(ansible::inventory::Args),
    #[cfg(server)]
    #[command(hide = true)]
    RunPlay(ansible::runner::Args),
    Attach(attach::Args),
    Show(show::Args),
    Logs(logs::Args),
    Output(output::Args),
    Why(why::Args),
    Cancel(cancel::Args),
    /// Let a run start no further batch or stage
    Pause(pause::Args),
    /// Let a paused run go on
    Resume(pause::Args),
    Retry(retry::Args),
    Rollback(rollback::Args),
    Approvals(approval::List),
    Approve(approval::Approve),
    Reject(approval::Reject),
    Runs(runs::Args),
    Hosts(hosts::Args),
    Locks(locks::Args),
    Events(events::Args),
    Emit(emit::Args),
    Status(status::Args),
    Ui(ui::Args),
    Login(login::Args),
    Logout(login::Logout),
    Whoami(login::Whoami),
    Host(host::Args),
    Token(token::Args),
    User(user::Args),
    Issuer(issuer::Args),
    Secret(secret::Args),
    Budget(budget::Args),
    Audit(audit::Args),
    Runbook(runbook::Args),
    Policy(policy::Args),
    Rule(rule::Args),
    Schedule(schedule::Args),
    Notifier(notifier::Args),
    Config(config::Args),
    Backup(backup::Args),
}

type Running<'a> = LocalBoxFuture<'a, Result<Code, Failure>>;

/// Gives each command a future and a stack frame of its own. In a shared one, every command would copy as much as the
/// largest needs, and the fresh pages for that are a tenth of a short command's time.
#[inline(never)]
fn boxed<'a, F: Future<Output = Result<Code, Failure>> + 'a>(command: impl FnOnce() -> F) -> Running<'a> {
    Box::pin(command())
}

/// The same for a command that has no exit code of its own.
fn plain<'a, F: Future<Output = Result<(), Failure>> + 'a>(command: impl FnOnce() -> F) -> Running<'a> {
    boxed(|| command().map_ok(|()| Code::Success))
}

impl ClientCommand {
    pub fn run(self, cx: &Context) -> Running<'_> {
        match self {
            ClientCommand::Run(args) => boxed(|| run::run(cx, *args)),
            ClientCommand::Apply(args) => boxed(|| apply::run(cx, args)),
            ClientCommand::Start(args) => boxed(|| start::run(cx, args)),
            ClientCommand::Sync(args) => boxed(|| transfer::sync::run(cx, *args)),
            ClientCommand::Fetch(args) => boxed(|| transfer::fetch::run(cx, *args)),
            ClientCommand::Attach(args) => boxed(|| attach::run(cx, args)),
            ClientCommand::Retry(args) => boxed(|| retry::run(cx, args)),
            ClientCommand::Rollback(args) => boxed(|| rollback::run(cx, args)),
            ClientCommand::Ssh(args) => boxed(|| ssh::run(cx, args).map(Ok)),
            ClientCommand::Ansible(args) => boxed(|| ansible::run(cx, "ansible", args)),
            ClientCommand::AnsiblePlaybook(args) => boxed(|| ansible::run(cx, "ansible-playbook", args)),
            #[cfg(server)]
            ClientCommand::RunPlay(args) => boxed(|| ansible::runner::run(cx, args)),
            ClientCommand::Schedule(args) => boxed(|| schedule::run(cx, args)),
            ClientCommand::Rule(args) => boxed(|| rule::run(cx, args)),
            ClientCommand::Notifier(args) => boxed(|| notifier::run(cx, args)),
            ClientCommand::Config(args) => boxed(|| config::run(cx, args)),
            ClientCommand::Show(args) => plain(|| show::run(cx, args)),
            ClientCommand::Logs(args) => plain(|| logs::run(cx, args)),
            ClientCommand::Artifacts(args) => plain(|| transfer::artifacts::run(cx, args)),
            ClientCommand::Output(args) => plain(|| output::run(cx, args)),
            ClientCommand::Why(args) => plain(|| why::run(cx, args)),
            ClientCommand::Cancel(args) => plain(|| cancel::run(cx, args)),
            ClientCommand::Pause(args) => plain(|| pause::pause(cx, args)),
            ClientCommand::Resume(args) => plain(|| pause::resume(cx, args)),
            ClientCommand::Approvals(_) => plain(|| approval::list(cx)),
            ClientCommand::Approve(args) => plain(|| approval::approve(cx, args)),
            ClientCommand::Reject(args) => plain(|| approval::reject(cx, args)),
            ClientCommand::Runs(args) => plain(|| runs::run(cx, args)),
            ClientCommand::Hosts(args) => plain(|| hosts::run(cx, args)),
            ClientCommand::Inventory(args) => plain(|| ansible::inventory::run(cx, args)),
            ClientCommand::Locks(_) => plain(|| locks::run(cx)),
            ClientCommand::Events(args) => plain(|| events::run(cx, args)),
            ClientCommand::Emit(args) => plain(|| emit::run(cx, args)),
            ClientCommand::Status(_) => plain(|| status::run(cx)),
            ClientCommand::Ui(args) => plain(|| ui::run(cx, args)),
            ClientCommand::Login(args) => plain(|| login::log_in(cx, args)),
            ClientCommand::Logout(_) => plain(|| login::log_out(cx)),
            ClientCommand::Whoami(_) => plain(|| login::whoami(cx)),
            ClientCommand::Issuer(args) => plain(|| issuer::run(cx, args)),
            ClientCommand::Replay(args) => plain(|| replay::run(cx, args)),
            ClientCommand::Host(args) => plain(|| host::run(cx, args)),
            ClientCommand::Token(args) => plain(|| token::run(cx, args)),
            ClientCommand::User(args) => plain(|| user::run(cx, args)),
            ClientCommand::Secret(args) => plain(|| secret::run(cx, args)),
            ClientCommand::Budget(args) => plain(|| budget::run(cx, args)),
            ClientCommand::Audit(args) => plain(|| audit::run(cx, args)),
            ClientCommand::Runbook(args) => plain(|| runbook::run(cx, args)),
            ClientCommand::Policy(args) => plain(|| policy::run(cx, args)),
            ClientCommand::Backup(args) => plain(|| backup::run(cx, args)),
        }
    }

    /// Parses the commands that scripts call in loops, without building every other command's options.
    /// For help or an error it gives none, and leaves that to the full parser.
    ///
    /// clap's own `defer` would put the global options ahead of each command's own in its help and manual.
    pub fn frequent(given: &[std::ffi::OsString]) -> Option<(ClientCommand, Global)> {
        fn alone<A: clap::Args>(
            words: &[std::ffi::OsString],
            wrap: fn(A) -> ClientCommand,
        ) -> Option<(ClientCommand, Global)> {
            let command = <Global as clap::Args>::augment_args(A::augment_args(clap::Command::new("leasehand")));
            let mut matches = command.try_get_matches_from(words).ok()?;
            Some((
                wrap(A::from_arg_matches_mut(&mut matches).ok()?),
                clap::FromArgMatches::from_arg_matches_mut(&mut matches).ok()?,
            ))
        }
        match given.get(1)?.to_str()? {
            "run" => alone(&given[1..], ClientCommand::Run),
            "apply" => alone(&given[1..], ClientCommand::Apply),
            "start" => alone(&given[1..], ClientCommand::Start),
            "sync" => alone(&given[1..], ClientCommand::Sync),
            "emit" => alone(&given[1..], ClientCommand::Emit),
            _ => None,
        }
    }

    /// How the command prints a run, if it follows one. Those that do also answer Ctrl-C themselves.
    pub fn view(&self) -> Option<&View> {
        match self {
            ClientCommand::Run(args) => Some(&args.view),
            ClientCommand::Apply(args) => Some(&args.view),
            ClientCommand::Start(args) => Some(&args.view),
            ClientCommand::Sync(args) => Some(&args.view),
            ClientCommand::Fetch(args) => Some(&args.view),
            ClientCommand::Attach(args) => Some(&args.view),
            ClientCommand::Retry(args) => Some(&args.options.view),
            ClientCommand::Rollback(args) => Some(&args.options.view),
            ClientCommand::Schedule(args) => args.view(),
            _ => None,
        }
    }
}
