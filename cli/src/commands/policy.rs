//! `leasehand policy`: adds, shows and removes the policies that ask for approvals on some hosts, or record their sessions.

use std::path::{Path, PathBuf};

use clap::ValueHint;
use leasehand_client::files::load_policy;
use leasehand_client::{Error, Policy};
use serde_json::json;

use crate::console::{Cell, Table};
use crate::context::Context;
use crate::exit::Failure;
use crate::{definition, json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand policy add prod.yaml
  leasehand policy show prod

A policy file:
  name: prod
  hosts: env=prod
  approve: {by: [group/sre], count: 1, timeout: 24h}
  except: [runbook/restart, schedule/backup]    # as long as an admin added those
  record_sessions: true                         # for `leasehand replay`

It binds every command that runs something, `ssh` included. An admin gets past it with --override REASON.";

/// Add, list, show or remove the policies that ask for approvals or record sessions
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a policy from a file, or replace the one of its name; for admins
    #[command(after_help = EXAMPLES)]
    Add {
        /// The policy's YAML file
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// List policies
    #[command(after_help = "Examples:\n  leasehand policy list")]
    List,
    /// Show a policy's whole definition
    #[command(after_help = "Examples:\n  leasehand policy show prod")]
    Show(Named),
    /// Forget a policy; the runs that wait for it go on
    #[command(after_help = "Examples:\n  leasehand policy remove prod")]
    Remove(Named),
}

#[derive(clap::Args)]
struct Named {
    /// The policy's name
    name: String,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    match args.verb {
        Verb::Add { file } => add(cx, &file).await?,
        Verb::List => cx.list(&cx.connect().await?.policies().await?, json::policy, table, "no policies"),
        Verb::Show(Named { name }) => match cx.connect().await?.policy(&name).await? {
            policy if cx.json => json::print(&cx.console, &json::policy(&policy)),
            policy => definition::say(&cx.console, &definition::policy(policy)),
        },
        Verb::Remove(Named { name }) => {
            cx.connect().await?.remove_policy(&name).await?;
            cx.answer(&json!({"name": name, "change": "remove"}), format_args!("removed policy {name}"));
        }
    }
    Ok(())
}

async fn add(cx: &Context, file: &Path) -> Result<(), Failure> {
    let (policy, client) = (load_policy(file)?, cx.connect().await?);
    let policy = client.put_policy(policy).await?;
    // The policy is stored, so that is said whatever becomes of this question.
    let (covers, warning) = match client.hosts(&policy.hosts).await {
        Ok(hosts) if !hosts.is_empty() => (format!(", and covers {}", words::count(hosts.len(), "host")), None),
        Ok(_) => (String::new(), Some(format!("it covers no host yet; check `hosts: {}`", policy.hosts))),
        Err(error @ (Error::NotFound(_) | Error::Invalid(_))) => {
            (String::new(), Some(format!("it covers no host yet, or not all that it names: {error}")))
        }
        Err(error) => (String::new(), Some(format!("cannot tell which hosts it covers: {error}"))),
    };
    cx.answer(&json::policy(&policy), format_args!("policy {} is saved{covers}", policy.name));
    trigger::warn(&cx.console, warning.as_slice());
    Ok(())
}

fn table(policies: &[Policy]) -> Table {
    let mut table = Table::new(&["NAME", "HOSTS", "APPROVERS", "COUNT", "EXCEPT", "SESSIONS"]);
    for policy in policies {
        let approvers = policy.approve.clone().unwrap_or_default();
        table.row([
            Cell::plain(&policy.name),
            Cell::plain(&policy.hosts),
            Cell::plain(approvers.by.join(",")),
            Cell::optional(policy.approve.as_ref().map(|_| approvers.required())),
            Cell::plain(policy.except.join(",")),
            Cell::plain(if policy.record_sessions { "recorded" } else { "" }),
        ]);
    }
    table
}
