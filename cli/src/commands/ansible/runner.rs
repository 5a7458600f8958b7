//! `leasehand run-play`: the job of a `playbook` step, on its runner. Only an agent starts it; see
//! [`leasehand_agent::play`].

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use leasehand_agent::play::{self, Order};
use leasehand_client::{Client, Playbook};
use leasehand_transport::{Credentials, PrivateKey};
use serde_json::{Map, Value, json};
use tokio::process::Command;

use super::mesh::{self, Mesh};
use super::settings::Settings;
use super::warm::{self, Broker};
use crate::commands::ssh::OVERRIDE_VARIABLE;
use crate::context::Context;
use crate::exit::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  leasehand run-play JOB_FOLDER/play";

const IDENTITY: [&str; 4] =
    [play::KEY_VARIABLE, play::CERTIFICATE_VARIABLE, play::AUTHORITIES_VARIABLE, play::CONTROLLERS_VARIABLE];

/// Run the job of a `playbook` step; only an agent does this
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    warmth: warm::Switch,
    /// The job's private folder
    dir: PathBuf,
}

pub async fn run(cx: &Context, Args { warmth, dir }: Args) -> Result<Code, Failure> {
    let order = read_order(&dir)?;
    let (profile, project) = (dir.join("profile"), dir.join(play::PROJECT_FOLDER));
    let controllers = save_identity(&profile).map_err(|cause| unprepared(&cause))?;
    let client = Client::builder().profile(&profile).controllers([controllers]).connect().await?;
    for (key, path) in [("file", &order.file), ("inventory", &order.inventory)] {
        if !project.join(path).exists() {
            return Err(Failure::invalid(format_args!("{key}: the project has no {path:?}")));
        }
    }

    let (settings, mesh) = (Settings::read(&project), Mesh::new(&dir)?);
    let mut command = mesh.command("ansible-playbook", &settings)?;
    for name in IDENTITY.into_iter().chain(["LEASEHAND_CONTROLLER", OVERRIDE_VARIABLE]) {
        command.env_remove(name);
    }
    command.current_dir(&project).env("LEASEHAND_PROFILE", profile);
    command.env("ANSIBLE_STDOUT_CALLBACK", mesh::RESULTS_CALLBACK).env("ANSIBLE_NOCOLOR", "true");
    // Ansible would otherwise warn, find no host, and succeed.
    command.env("ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "true");
    // Its own temporary files hold what it has decrypted, and so must go with the job's folder even after a kill.
    command.env("ANSIBLE_LOCAL_TEMP", dir.join("tmp")).env("ANSIBLE_SSH_CONTROL_PATH_DIR", dir.join("tmp"));
    let own = if order.inventory.is_empty() { settings.inventories() } else { vec![project.join(&order.inventory)] };
    for inventory in own.into_iter().chain([mesh.inventory()]) {
        command.arg("--inventory").arg(inventory);
    }
    add_order(&mut command, order, &dir, &project).map_err(|cause| unprepared(&cause))?;

    let broker = Broker::new(client, warmth, String::new());
    let ended = mesh.run(cx, command, &broker).await?;
    if ended.was_terminated {
        broker.stop_async_tasks(&cx.console).await;
    }
    // The agent removes what is left, but only up to a depth and a count.
    _ = fs::remove_dir_all(&dir);
    Ok(ended.code)
}

fn read_order(dir: &Path) -> Result<Order, Failure> {
    let read = || anyhow::Ok(serde_json::from_slice::<Order>(&fs::read(dir.join(play::ORDER_FILE))?)?);
    let order = read().map_err(|cause| unprepared(&cause))?;
    if order.format > play::FORMAT {
        return Err(Failure::invalid(
            "this host's agent is newer than the `leasehand` on the job's PATH; upgrade that",
        ));
    }
    Ok(order)
}

/// Returns the controllers' addresses.
fn save_identity(profile: &Path) -> anyhow::Result<String> {
    let [key, certificate, authorities, controllers] = IDENTITY.map(env::var);
    let controllers = controllers?;
    let addresses = controllers.split(',').map(str::to_owned).collect();
    Credentials::new(PrivateKey::from_pem(&key?)?, &certificate?, &authorities?, addresses)?.save(profile)?;
    Ok(controllers)
}

/// Whatever may be private or long goes in a file, since any user can read a command line.
fn add_order(command: &mut Command, order: Order, dir: &Path, project: &Path) -> anyhow::Result<()> {
    let Order { file, vars, tags, check, diff, hosts, inventory: _, format: _ } = order;
    let mut pass = |flag: &str, name: &str, content: &[u8]| {
        let mut argument = OsString::from(flag);
        argument.push(dir.join(name));
        command.arg(argument);
        fs::write(dir.join(name), content)
    };
    // A limit holds for plays on the runner's own `localhost` too.
    pass("--limit=@", "limit", (hosts.join("\n") + "\nlocalhost\n").as_bytes())?;
    let parse = |(name, text): (String, String)| Ok((name, as_data(serde_json::from_str(&text)?)));
    let vars = vars.into_iter().map(parse).collect::<anyhow::Result<Map<_, _>>>()?;
    pass("--extra-vars=@", "vars.json", &serde_json::to_vec(&vars)?)?;
    if let Some(password) = env::var_os(Playbook::VAULT_PASSWORD) {
        pass("--vault-password-file=", "vault", password.as_bytes())?;
        // A project's own setting names a file of somebody's laptop, whose absence is an error.
        command.env("ANSIBLE_VAULT_PASSWORD_FILE", dir.join("vault")).env_remove(Playbook::VAULT_PASSWORD);
    }
    command.args(tags.iter().map(|tag| format!("--tags={tag}")));
    command.args(check.then_some("--check")).args(diff.then_some("--diff")).arg(project.join(file));
    Ok(())
}

/// Ansible expands every text of an extra variable as a template, unless it is marked as unsafe.
fn as_data(value: Value) -> Value {
    match value {
        Value::String(text) => json!({"__ansible_unsafe": text}),
        Value::Array(items) => items.into_iter().map(as_data).collect(),
        Value::Object(entries) => entries.into_iter().map(|(key, value)| (key, as_data(value))).collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) => value,
    }
}

fn unprepared(cause: &anyhow::Error) -> Failure {
    Failure::internal(format_args!("cannot set up the playbook on its runner: {cause}"))
}
