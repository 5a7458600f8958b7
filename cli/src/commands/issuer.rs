//! `leasehand issuer`: adds, shows and removes the OpenID Connect providers with which users sign in.

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_client::IssuerStatus;
use leasehand_client::files::load_issuer;
use leasehand_model::limits::DEFAULT_LOGIN_TTL;
use leasehand_model::syntax::format_duration;
use serde_json::json;

use crate::console::{Cell, Table};
use crate::context::Context;
use crate::exit::Failure;
use crate::{definition, json};

const EXAMPLES: &str = "\
Examples:
  leasehand issuer add corp.yaml
  leasehand issuer show corp

An issuer file:
  name: corp
  url: https://id.example.com     # its tokens' `iss`
  client_id: leasehand            # their `aud`
  grants:                         # the first that matches; with none, the login is denied
    - {claims: {groups: sre}, role: operator, groups: [sre], hosts: env=prod}

`show` gives the link that `leasehand login` and `leasehand ui --login` take.";

/// Add, list, show or remove the providers that users sign in with
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add an issuer from a file, or replace the one of its name; for admins
    #[command(after_help = EXAMPLES)]
    Add {
        /// The issuer's YAML file
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// List issuers
    #[command(after_help = "Examples:\n  leasehand issuer list")]
    List,
    /// Show an issuer's link and its whole definition
    #[command(after_help = "Examples:\n  leasehand issuer show corp")]
    Show(Named),
    /// Forget an issuer; its logins end, and what has its users' rights starts no more jobs
    #[command(after_help = "Examples:\n  leasehand issuer remove corp")]
    Remove(Named),
}

#[derive(clap::Args)]
struct Named {
    /// The issuer's name
    name: String,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    match args.verb {
        Verb::Add { file } => {
            let issuer = load_issuer(file)?;
            let status = cx.connect().await?.put_issuer(issuer).await?;
            let (name, link) = (&status.issuer.name, &status.link);
            cx.answer(
                &json::issuer(&status),
                format_args!("issuer {name} is saved; sign in with: leasehand login {link}"),
            );
        }
        Verb::List => cx.list(&cx.connect().await?.issuers().await?, json::issuer, table, "no issuers"),
        Verb::Show(Named { name }) => {
            let status = cx.connect().await?.issuer(&name).await?;
            cx.answer(&json::issuer(&status), format_args!("link: {}", status.link));
            if !cx.json {
                definition::say(&cx.console, &definition::issuer(&status.issuer));
            }
        }
        Verb::Remove(Named { name }) => {
            cx.connect().await?.remove_issuer(&name).await?;
            cx.answer(&json!({"name": name, "change": "remove"}), format_args!("removed issuer {name}"));
        }
    }
    Ok(())
}

fn table(issuers: &[IssuerStatus]) -> Table {
    let mut table = Table::new(&["NAME", "URL", "CLIENT ID", "TTL", "GRANTS"]);
    for IssuerStatus { issuer, .. } in issuers {
        table.row([
            Cell::plain(&issuer.name),
            Cell::plain(&issuer.url),
            Cell::plain(&issuer.client_id),
            Cell::plain(format_duration(issuer.ttl.unwrap_or(DEFAULT_LOGIN_TTL))),
            Cell::plain(issuer.grants.len()),
        ]);
    }
    table
}
