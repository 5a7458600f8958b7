//! `leasehand secret`: sets, lists and removes secrets.

mod input;

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Client, Notifier, Secret, SecretSpec, UserState};
use leasehand_model::syntax::check_name;
use serde_json::json;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand secret set db-password --hosts role=db
  leasehand secret set deploy-key --users ann,ci < deploy_key
  leasehand run role=db --secret PGPASSWORD=db-password -- psql -c 'select 1'";

/// Set, list or remove secrets; for admins
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a secret or replace its value, which comes on standard input
    #[command(after_help = EXAMPLES)]
    Set(Set),
    /// List secrets and their limits, without their values
    #[command(after_help = "Examples:\n  leasehand secret list")]
    List,
    /// Forget a secret; waiting jobs that need it fail
    #[command(after_help = "Examples:\n  leasehand secret remove db-password")]
    Remove {
        /// The secret
        name: String,
    },
}

#[derive(clap::Args)]
struct Set {
    /// Letters, digits and -_.
    name: String,
    /// A value, which is taken only to refuse it without repeating it.
    #[arg(hide = true)]
    stray: Vec<std::ffi::OsString>,
    /// Send it only to these hosts, by name and label [default: as before, or all]
    #[arg(long, value_name = "TARGET", value_parser = NonEmptyStringValueParser::new())]
    hosts: Option<String>,
    /// Only for these users' runs [default: as before, or every user without --hosts and --run-as]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    users: Option<Vec<String>>,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    match args.verb {
        Verb::Set(given) => set(cx, given).await?,
        Verb::List => cx.list(&cx.connect().await?.secrets().await?, json::secret, table, "no secrets"),
        Verb::Remove { name } => {
            let (client, name) = (cx.connect().await?, name.trim());
            client.remove_secret(name).await?;
            cx.answer(&json!({"name": name}), format_args!("removed secret {name}"));
            warn_of_notifiers(cx, &client, name).await;
        }
    }
    Ok(())
}

/// A notifier that has lost a credential fails quietly. The secret is gone whatever this finds, so it cannot fail.
async fn warn_of_notifiers(cx: &Context, client: &Client, removed: &str) {
    for status in client.notifiers().await.unwrap_or_default() {
        let Notifier { name, receiver, .. } = status.notifier;
        if receiver.secrets().any(|secret| secret == removed) {
            let warning = format_args!("warning: notifier {name} needs it, and sends nothing until it is set again");
            cx.console.note(Tone::Warning, warning);
        }
    }
}

async fn set(cx: &Context, given: Set) -> Result<(), Failure> {
    if !given.stray.is_empty() || given.name.contains('=') {
        let remedy = "type it at the prompt of `leasehand secret set NAME`, or pipe it in";
        let problem = "the value comes on standard input, because other users can see arguments";
        return Err(Failure::new(Kind::Usage, format_args!("{problem}; {remedy}")));
    }
    let (name, mut spec) = (given.name.trim().to_owned(), SecretSpec::default());
    spec.hosts = given.hosts.as_deref().map(crate::target::expand).transpose()?;
    spec.users = given.users;
    // Whatever can be refused is, before anybody types the value.
    check_name("secret", &name).map_err(Failure::invalid)?;
    spec.clone().checked().map_err(Failure::invalid)?;
    let client = cx.connect().await?;
    let prompt = format!("Value of {name}: ");
    let value = tokio::task::spawn_blocking(move || input::read(&prompt)).await.map_err(Failure::internal)??;
    let secret = client.set_secret(&name, value, spec).await?;
    let hosts = if secret.hosts.is_empty() { "every host".into() } else { format!("the hosts `{}`", secret.hosts) };
    let users = if secret.users.is_empty() { "users without limits".into() } else { secret.users.join(", ") };
    cx.answer(&json::secret(&secret), format_args!("set secret {name}, for {users} on {hosts}"));
    warn_of_typos(cx, &client, &secret).await;
    Ok(())
}

/// These are no errors, since a host or a pipeline's user may be added later.
async fn warn_of_typos(cx: &Context, client: &Client, secret: &Secret) {
    if !secret.hosts.is_empty()
        && let Err(error) = client.hosts(&secret.hosts).await
    {
        cx.console.note(Tone::Warning, format_args!("check its --hosts: {error}"));
    }
    if !secret.users.is_empty()
        && let Ok(users) = client.users().await
    {
        let is_known = |name: &String| users.iter().any(|user| user.name == *name && user.state != UserState::Revoked);
        for name in secret.users.iter().filter(|name| !is_known(name)) {
            cx.console.note(Tone::Warning, format_args!("check its --users: {name} is unknown or revoked"));
        }
    }
}

fn table(secrets: &[Secret]) -> Table {
    let mut table = Table::new(&["NAME", "STATE", "HOSTS", "USERS", "SET", "BY"]);
    for secret in secrets {
        table.row([
            Cell::plain(&secret.name),
            if secret.unreadable { Cell::toned(Tone::Warning, "unreadable") } else { Cell::plain("ready") },
            Cell::plain(if secret.hosts.is_empty() { "all" } else { secret.hosts.as_str() }),
            Cell::plain(if secret.users.is_empty() { "(without limits)".into() } else { secret.users.join(",") }),
            Cell::plain(words::relative(secret.set_at)),
            Cell::plain(&secret.set_by),
        ]);
    }
    table
}
