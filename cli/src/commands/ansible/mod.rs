//! `leasehand ansible` and `ansible-playbook`: run Ansible's own programs with the mesh in the place of ssh.

pub mod inventory;
mod settings;

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::signal::unix::SignalKind;

use super::run::work::Override;
use super::ssh::OVERRIDE_VARIABLE;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::signals;

const EXAMPLES: &str = "\
Examples:
  leasehand ansible-playbook site.yml --limit role_web
  leasehand ansible-playbook -i staging.ini site.yml
  leasehand ansible all -m ping

The arguments and the exit code are Ansible's. Hosts are reached by their names, through `leasehand ssh`.
If you give Ansible no inventory, it gets that of `leasehand inventory`.
Under a policy, each session waits for an approval of its own. An admin's --override goes before Ansible's arguments.";

/// The name of the link by which Ansible calls `leasehand ssh`.
const SSH: &str = "leasehand-ssh";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    policies: Override,
    /// Ansible's own arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub async fn run(cx: &Context, program: &str, args: Args) -> Result<Code, Failure> {
    // Without a controller, Ansible would report each host as unreachable, or find none.
    cx.connect().await?;
    // Listening comes first, so that no signal can leave the links behind. A terminal sends Ctrl-C to Ansible itself.
    let _interrupts = signals::interrupts()?;
    let mut terminations = signals::listen(SignalKind::terminate())?;
    let mut hangups = signals::listen(SignalKind::hangup())?;

    let unprepared = |error| Failure::internal(format_args!("cannot make the links for Ansible: {error}"));
    let links = tempfile::Builder::new().prefix("leasehand-ansible-").tempdir().map_err(unprepared)?;
    let mut command = Command::new(program);
    offer_links(&mut command, links.path()).and_then(|()| hand_on_identity(cx, &mut command)).map_err(unprepared)?;
    command.env(OVERRIDE_VARIABLE, args.policies.reason());
    let mut child = command.args(args.arguments).kill_on_drop(true).spawn().map_err(|error| {
        Failure::invalid(format_args!("cannot start {program}: {error}; install ansible-core, and put it on the PATH"))
    })?;
    let status = loop {
        let signal = tokio::select! {
            status = child.wait() => break status.map_err(Failure::internal)?,
            _ = terminations.recv() => Signal::TERM,
            _ = hangups.recv() => Signal::HUP,
        };
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            // It may have just ended, which the next turn finds.
            _ = kill_process(pid, signal);
        }
    };
    Ok(Code::Foreign(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8))
}

fn offer_links(command: &mut Command, dir: &Path) -> io::Result<()> {
    // `synchronize` takes whatever is named `ssh` on the PATH.
    for name in ["ssh", SSH, inventory::LINK] {
        std::os::unix::fs::symlink(env::current_exe()?, dir.join(name))?;
    }
    let path = env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    let path = env::join_paths([dir.to_owned()].into_iter().chain(env::split_paths(&path)));
    command.env("PATH", path.map_err(io::Error::other)?);

    // The inventory says the same, but only of the hosts that it lists.
    let mut defaults = vec![("ANSIBLE_SSH_EXECUTABLE", SSH), ("ANSIBLE_SSH_TRANSFER_METHOD", "piped")];
    if !settings::turn_off_pipelining() {
        defaults.push(("ANSIBLE_PIPELINING", "true"));
    }
    // Adding the fleet to the user's own inventory would widen `hosts: all`. Their `-i` overrides the variable.
    if !settings::name_an_inventory() {
        command.env("ANSIBLE_INVENTORY", dir.join(inventory::LINK));
        defaults.push(("ANSIBLE_INVENTORY_UNPARSED_FAILED", "true"));
    }
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    Ok(())
}

fn hand_on_identity(cx: &Context, command: &mut Command) -> io::Result<()> {
    if let Some(profile) = cx.local_profile.get() {
        command.env("LEASEHAND_PROFILE", profile).env_remove("LEASEHAND_CONTROLLER").env_remove("LEASEHAND_PROXY");
        return Ok(());
    }
    let inherited = env::var_os("LEASEHAND_PROFILE").filter(|dir| !dir.is_empty()).map(Into::into);
    if let Some(profile) = cx.global.profile.clone().or(inherited) {
        // Modules run in the playbook's directory.
        command.env("LEASEHAND_PROFILE", std::path::absolute(profile)?);
    }
    if let Some(proxy) = &cx.global.proxy {
        command.env("LEASEHAND_PROXY", proxy);
    }
    if !cx.global.controller.is_empty() {
        command.env("LEASEHAND_CONTROLLER", cx.global.controller.join(","));
    }
    Ok(())
}
