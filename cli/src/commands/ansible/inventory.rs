//! `leasehand inventory`: the fleet, as an Ansible inventory script prints it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use leasehand_client::{Host, HostState};
use serde_json::{Map, Value, json};

use super::settings::Settings;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Failure, Kind};

const EXAMPLES: &str = "\
Examples:
  leasehand inventory
  leasehand inventory --host web-1

It is also what the binary does when called through a link named `leasehand-inventory`, which Ansible's -i takes.
The label role=web makes the group role_web.";

pub const LINK: &str = "leasehand-inventory";
/// The group of all our hosts. A label's group always has a `_`, so none can take this name.
const FLEET: &str = "leasehand";
/// A host chooses its own name, and under one of these it would be given the tasks meant for Ansible's own machine.
const LOCAL_NAMES: [&str; 2] = ["localhost", "127.0.0.1"];

/// Print the hosts as an Ansible inventory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print every group and host, which is the default
    #[arg(long, conflicts_with = "host")]
    list: bool,
    /// Print one host's variables
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
}

/// Turns a call through the link into the command that it stands for.
pub fn spell_out(given: &mut Vec<OsString>) {
    if given.first().and_then(|program| Path::new(program).file_name()).is_some_and(|name| name == LINK) {
        given.splice(..1, ["leasehand".into(), "inventory".into()]);
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let mut hosts = cx.connect().await?.hosts("").await?;
    hosts.retain(|host| host.state != HostState::Revoked);
    for host in hosts.extract_if(.., |host| LOCAL_NAMES.contains(&host.name.as_str())) {
        let why = "to Ansible that name means its own machine";
        cx.console.note(Tone::Warning, format_args!("the host {} is left out, because {why}", host.name));
    }
    // Ansible takes a name for the host if there is one, so such a host would get the plays of that group.
    let of_labels = hosts.iter().flat_map(|host| &host.labels).map(|(key, value)| group_name(key, value));
    let groups = BTreeSet::from_iter(of_labels.chain([FLEET, "ungrouped"].map(String::from)));
    for host in hosts.extract_if(.., |host| groups.contains(host.name.as_str())) {
        let why = "to Ansible that name would stand in for the group";
        cx.console.note(Tone::Warning, format_args!("the host {} is left out, because {why}", host.name));
    }
    let answer = match args.host {
        None => inventory(&hosts)?,
        Some(name) => {
            let host = hosts.iter().find(|host| host.name.as_str().eq_ignore_ascii_case(name.trim()));
            let unknown = || format!("the inventory has no host {name:?}; `leasehand hosts` lists them");
            variables(host.ok_or_else(|| Failure::new(Kind::NotFound, unknown()))?)
        }
    };
    crate::json::print(&cx.console, &answer);
    Ok(())
}

fn inventory(hosts: &[Host]) -> Result<Value, Failure> {
    let mut groups = BTreeMap::new();
    for host in hosts {
        for label @ (key, value) in &host.labels {
            let name = group_name(key, value);
            let (first, members) = groups.entry(name.clone()).or_insert((label, Vec::new()));
            // To merge the two, or to drop either, would change which hosts a play takes.
            if *first != label {
                return Err(Failure::invalid(format_args!(
                    "the labels {}={} and {key}={value} would both be the Ansible group {name}; \
                     change one with `leasehand host label`",
                    first.0, first.1
                )));
            }
            members.push(&host.name);
        }
    }
    let mut all: Map<_, _> = groups.into_iter().map(|(name, (_, members))| (name, json!({"hosts": members}))).collect();
    // A variable outranks a play's keywords, so `ansible_user` and `ansible_connection` must stay unset.
    let mut connection = json!({"ansible_ssh_executable": super::SSH, "ansible_ssh_transfer_method": "piped"});
    // It outranks the environment and ansible.cfg too.
    if !Settings::read(Path::new(".")).turn_off_pipelining() {
        connection["ansible_pipelining"] = true.into();
    }
    let names: Vec<_> = hosts.iter().map(|host| &host.name).collect();
    all.insert(FLEET.into(), json!({"hosts": names, "vars": connection}));
    let variables: Map<_, _> = hosts.iter().map(|host| (host.name.to_string(), variables(host))).collect();
    all.insert("_meta".into(), json!({"hostvars": variables}));
    Ok(all.into())
}

/// A group's name must be fit for a variable.
fn group_name(key: &str, value: &str) -> String {
    let lead = if key.starts_with(|c: char| c.is_ascii_digit()) { "_" } else { "" };
    format!("{lead}{key}_{value}").replace(|c: char| !c.is_alphanumeric(), "_")
}

fn variables(host: &Host) -> Value {
    json!({
        // It outranks an `ansible_host` in the user's own inventory, and leaves that for templates to read.
        "ansible_ssh_host": host.name,
        "leasehand_labels": as_data(&host.labels),
        "leasehand_facts": as_data(&host.facts),
    })
}

/// Ansible expands an inventory's text as a template, on the user's machine, unless it is marked as unsafe.
/// Keys cannot be marked, and some that start with `_` are orders to its JSON reader, so only plain ones pass.
fn as_data(pairs: &BTreeMap<String, String>) -> Map<String, Value> {
    let is_plain =
        |key: &str| !key.starts_with('_') && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let plain = pairs.iter().filter(|(key, _)| is_plain(key));
    plain.map(|(key, value)| (key.clone(), json!({"__ansible_unsafe": value}))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_ansible_would_act_on_is_left_out() {
        let facts = ["os", "__ansible_vault", "{{ 1 }}"].map(|key| (key.to_owned(), "x".to_owned()));
        assert_eq!(Value::from(as_data(&facts.into())), json!({"os": {"__ansible_unsafe": "x"}}));
    }
}
