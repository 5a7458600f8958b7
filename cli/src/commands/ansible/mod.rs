//! `leasehand ansible` and `ansible-playbook`: run Ansible's own programs with the mesh in the place of ssh.

pub mod addresses;
pub mod inventory;
mod mesh;
#[cfg(server)]
pub mod runner;
mod settings;
pub mod warm;

use std::env;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use tokio::process::Command;

use self::mesh::Mesh;
use self::settings::Settings;
use self::warm::Broker;
use super::run::work::Override;
use super::ssh::OVERRIDE_VARIABLE;
use crate::context::Context;
use crate::exit::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  leasehand ansible-playbook site.yml --limit role_web
  leasehand ansible-playbook -i staging.ini site.yml
  leasehand ansible all -m ping

The arguments and the exit code are Ansible's. Hosts are reached by their names, through `leasehand ssh`.
If you give Ansible no inventory, it gets that of `leasehand inventory`.
Under a policy, each session waits for an approval of its own. --override and --cold go before Ansible's arguments.";

/// The name of the link by which Ansible calls `leasehand ssh`.
const SSH: &str = "leasehand-ssh";
/// Names the private folder of the command that started Ansible, for the programs that Ansible starts in turn.
const DIR_VARIABLE: &str = "LEASEHAND_ANSIBLE_DIR";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    policies: Override,
    #[command(flatten)]
    warmth: warm::Switch,
    /// Ansible's own arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub async fn run(cx: &Context, program: &str, args: Args) -> Result<Code, Failure> {
    // Without a controller, Ansible would report each host as unreachable, or find none.
    let client = cx.connect().await?;
    let settings = Settings::read(Path::new("."));
    let mesh = Mesh::new(&env::temp_dir())?;
    let mut command = mesh.command(program, &settings)?;
    hand_on_identity(cx, &mut command).map_err(Failure::internal)?;
    // Adding the fleet to the user's own inventory would widen `hosts: all`. Their `-i` overrides the variable.
    if !settings.name_an_inventory() {
        command.env("ANSIBLE_INVENTORY", mesh.inventory());
        mesh::set_default(&mut command, "ANSIBLE_INVENTORY_UNPARSED_FAILED", "true");
    }
    // `ansible` loads callbacks only if told to. That must not set off the user's own, which may post to a chat.
    if !settings.name_callbacks() {
        mesh::set_default(&mut command, "ANSIBLE_LOAD_CALLBACK_PLUGINS", "true");
    }
    let reason = args.policies.reason();
    command.env(OVERRIDE_VARIABLE, reason).args(args.arguments);
    Ok(mesh.run(cx, command, &Broker::new(client, args.warmth, reason.to_string())).await?.code)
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
