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

impl ClientCommand {
    pub async fn run(self, cx: &Context) -> Result<Code, Failure> {
        let done = match self {
            ClientCommand::Run(args) => return run::run(cx, *args).await,
            ClientCommand::Apply(args) => return apply::run(cx, args).await,
            ClientCommand::Start(args) => return start::run(cx, args).await,
            ClientCommand::Sync(args) => return transfer::sync::run(cx, *args).await,
            ClientCommand::Fetch(args) => return transfer::fetch::run(cx, *args).await,
            ClientCommand::Attach(args) => return attach::run(cx, args).await,
            ClientCommand::Retry(args) => return retry::run(cx, args).await,
            ClientCommand::Rollback(args) => return rollback::run(cx, args).await,
            ClientCommand::Ssh(args) => return Ok(ssh::run(cx, args).await),
            ClientCommand::Ansible(args) => return ansible::run(cx, "ansible", args).await,
            ClientCommand::AnsiblePlaybook(args) => return ansible::run(cx, "ansible-playbook", args).await,
            #[cfg(server)]
            ClientCommand::RunPlay(args) => return ansible::runner::run(cx, args).await,
            ClientCommand::Schedule(args) => return schedule::run(cx, args).await,
            ClientCommand::Rule(args) => return rule::run(cx, args).await,
            ClientCommand::Notifier(args) => return notifier::run(cx, args).await,
            ClientCommand::Config(args) => return config::run(cx, args).await,
            ClientCommand::Show(args) => show::run(cx, args).await,
            ClientCommand::Logs(args) => logs::run(cx, args).await,
            ClientCommand::Artifacts(args) => transfer::artifacts::run(cx, args).await,
            ClientCommand::Output(args) => output::run(cx, args).await,
            ClientCommand::Why(args) => why::run(cx, args).await,
            ClientCommand::Cancel(args) => cancel::run(cx, args).await,
            ClientCommand::Pause(args) => pause::pause(cx, args).await,
            ClientCommand::Resume(args) => pause::resume(cx, args).await,
            ClientCommand::Approvals(_) => approval::list(cx).await,
            ClientCommand::Approve(args) => approval::approve(cx, args).await,
            ClientCommand::Reject(args) => approval::reject(cx, args).await,
            ClientCommand::Runs(args) => runs::run(cx, args).await,
            ClientCommand::Hosts(args) => hosts::run(cx, args).await,
            ClientCommand::Inventory(args) => ansible::inventory::run(cx, args).await,
            ClientCommand::Locks(_) => locks::run(cx).await,
            ClientCommand::Events(args) => events::run(cx, args).await,
            ClientCommand::Emit(args) => emit::run(cx, args).await,
            ClientCommand::Status(_) => status::run(cx).await,
            ClientCommand::Ui(args) => ui::run(cx, args).await,
            ClientCommand::Login(args) => login::log_in(cx, args).await,
            ClientCommand::Logout(_) => login::log_out(cx).await,
            ClientCommand::Whoami(_) => login::whoami(cx).await,
            ClientCommand::Issuer(args) => issuer::run(cx, args).await,
            ClientCommand::Replay(args) => replay::run(cx, args).await,
            ClientCommand::Host(args) => host::run(cx, args).await,
            ClientCommand::Token(args) => token::run(cx, args).await,
            ClientCommand::User(args) => user::run(cx, args).await,
            ClientCommand::Secret(args) => secret::run(cx, args).await,
            ClientCommand::Budget(args) => budget::run(cx, args).await,
            ClientCommand::Audit(args) => audit::run(cx, args).await,
            ClientCommand::Runbook(args) => runbook::run(cx, args).await,
            ClientCommand::Policy(args) => policy::run(cx, args).await,
            ClientCommand::Backup(args) => backup::run(cx, args).await,
        };
        done.map(|()| Code::Success)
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
