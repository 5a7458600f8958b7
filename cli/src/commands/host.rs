//! `leasehand host`: labels, drains, resumes, revokes and removes hosts.

use std::collections::BTreeMap;

use leasehand_client::{HostChange, HostName, Token};
use leasehand_model::syntax::{glob, parse_label};
use serde_json::json;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;
use crate::{target, words};

const SHOWN_HOSTS: usize = 20;

const EXAMPLES: &str = "\
Examples:
  leasehand host label 'web-*' role=web env=prod
  leasehand host drain web-3";

const LABEL_EXAMPLES: &str = "\
Examples:
  leasehand host label 'web-*' role=web env=prod
  leasehand host label web-3 --remove canary
  leasehand host label web-3 canary-";

/// Label, drain, resume, revoke or remove hosts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Set and remove labels
    #[command(after_help = LABEL_EXAMPLES)]
    Label {
        #[command(flatten)]
        hosts: Hosts,
        /// K=V sets a label, and K- removes one
        #[arg(value_name = "K=V", required_unless_present = "remove")]
        changes: Vec<String>,
        /// Remove this label; repeat for more
        #[arg(long, value_name = "K")]
        remove: Vec<String>,
    },
    /// Let hosts finish their jobs, and give them no new ones
    #[command(after_help = "Examples:\n  leasehand host drain web-3")]
    Drain(Hosts),
    /// Give drained hosts jobs again
    #[command(after_help = "Examples:\n  leasehand host resume web-3")]
    Resume(Hosts),
    /// Refuse hosts' identities from now on, and close their links
    #[command(after_help = "Examples:\n  leasehand host revoke web-3")]
    Revoke(Hosts),
    /// Forget hosts, which frees their names
    #[command(after_help = "Examples:\n  leasehand host remove @retired.txt")]
    Remove(Hosts),
}

#[derive(clap::Args)]
struct Hosts {
    /// Which hosts, as for `run`
    target: String,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (hosts, change, done) = match args.verb {
        Verb::Label { hosts, changes, remove } => (hosts, label_change(&changes, remove)?, "labelled"),
        Verb::Drain(hosts) => (hosts, HostChange::Drain, "draining"),
        Verb::Resume(hosts) => (hosts, HostChange::Resume, "resumed"),
        Verb::Revoke(hosts) => (hosts, HostChange::Revoke, "revoked"),
        Verb::Remove(hosts) => (hosts, HostChange::Remove, "removed"),
    };
    let target = target::expand(&hosts.target)?;
    let (client, shuts_out) = (cx.connect().await?, matches!(change, HostChange::Revoke | HostChange::Remove));
    let names = client.change_hosts(&target, change).await?;
    // The change is made, so a failure to look must not fail the command.
    if shuts_out && let Ok(tokens) = client.tokens().await {
        warn_of_tokens(cx, &tokens, &names);
    }
    let shown = if names.is_empty() { hosts.target } else { words::some_of(&names, SHOWN_HOSTS, names.len()) };
    cx.answer(&json!({"hosts": names}), format_args!("{done} {shown}"));
    Ok(())
}

/// An agent keeps its token, and enrols again with it once its name is free.
fn warn_of_tokens(cx: &Context, tokens: &[Token], names: &[HostName]) {
    let readmits = |Token { spec, used, .. }: &&Token| {
        let fits = |name: &HostName| spec.name.is_empty() || glob::matches(&spec.name, name.as_str());
        *used > 0 && spec.uses.is_some_and(|uses| uses == 0 || *used < uses) && names.iter().any(fits)
    };
    let ids: Vec<_> = tokens.iter().filter(readmits).map(|token| &token.id).collect();
    if !ids.is_empty() {
        let ids = words::some_of(&ids, SHOWN_HOSTS, ids.len());
        let text = format!(
            "warning: a machine that holds a live join token can enrol again, and a removed host's agent does so by \
             itself; to keep it out, run `leasehand token revoke` for: {ids}"
        );
        cx.console.note(Tone::Warning, text);
    }
}

fn label_change(changes: &[String], mut remove: Vec<String>) -> Result<HostChange, Failure> {
    let mut set = BTreeMap::new();
    for change in changes {
        match change.strip_suffix('-').filter(|key| !key.contains('=')) {
            Some(key) => remove.push(key.to_owned()),
            None => set.extend([parse_label(change)?]),
        }
    }
    let remove: Vec<_> = remove.iter().map(|key| key.trim().to_ascii_lowercase()).collect();
    match remove.iter().find(|key| key.contains('=') || set.contains_key(*key)) {
        Some(key) if key.contains('=') => Err(Failure::invalid(format!("--remove takes a key alone, not {key:?}"))),
        Some(key) => Err(Failure::invalid(format!("label {key} is both set and removed; keep one"))),
        None => Ok(HostChange::Label { set, remove }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trailing_dash_removes_a_label_unless_it_ends_a_value() {
        let change = label_change(&["Old-".into(), "tier=a-".into()], vec!["canary".into()]).unwrap();
        let set = BTreeMap::from([("tier".into(), "a-".into())]);
        assert_eq!(change, HostChange::Label { set, remove: vec!["canary".into(), "old".into()] });
        assert!(label_change(&["a=1".into(), "a-".into()], Vec::new()).is_err());
    }
}
