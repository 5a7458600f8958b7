//! `leasehand token`: makes, lists and revokes join tokens.

mod enrol;

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Token, TokenSpec};
use leasehand_model::syntax::{format_duration, parse_duration, parse_label};
use leasehand_transport::JoinToken;
use serde_json::json;

use crate::console::{Cell, Table};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand token create --label role=web
  leasehand token create --uses unlimited --ttl 30d --name 'ci-*' --ephemeral 10m
  leasehand token create --print cloud-init --package https://files.example.com/leasehand-agent.deb";

/// Create, list or revoke the tokens that agents join with
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Make a token, and print it; it cannot be shown again
    #[command(after_help = EXAMPLES)]
    Create(Box<Create>),
    /// List the tokens that have not expired
    #[command(after_help = "Examples:\n  leasehand token list")]
    List,
    /// End a token; hosts that joined with it stay
    #[command(after_help = "Examples:\n  leasehand token revoke 3f9a1c2b7d04")]
    Revoke {
        /// The token's id from `token list`, or the token itself
        id: String,
    },
}

#[derive(clap::Args)]
struct Create {
    /// A label that its hosts get; repeat for more
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// How many hosts may join with it [default: 1]
    #[arg(long, value_name = "N|unlimited", value_parser = uses)]
    uses: Option<u32>,
    /// How long it is valid [default: 1h]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Admit only hosts whose names match
    #[arg(long, value_name = "GLOB", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Let a re-imaged machine take over the name of an offline host
    #[arg(long)]
    replace: bool,
    /// Forget its hosts once they have been offline this long
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    ephemeral: Option<Duration>,
    #[command(flatten)]
    lines: enrol::Args,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    match args.verb {
        Verb::Create(given) => {
            let mut spec = TokenSpec::default();
            spec.labels = given.label.into_iter().collect();
            spec.name = given.name.unwrap_or_default();
            (spec.uses, spec.ttl, spec.replace, spec.ephemeral) =
                (given.uses, given.ttl, given.replace, given.ephemeral);
            let recipe = given.lines.recipe(cx, &client).await?;
            let (token, text) = client.create_token(spec).await?;
            let mut view = json::token(&token);
            view["token"] = text.as_str().into();
            match recipe.map(|recipe| recipe.lines(&text)) {
                None => cx.answer(&view, text),
                Some(lines) if cx.json => {
                    view["enrol"] = lines.into();
                    json::print(&cx.console, &view);
                }
                Some(lines) => lines.lines().for_each(|line| cx.console.say(line)),
            }
        }
        Verb::List => cx.list(&client.tokens().await?, json::token, table, "no tokens"),
        Verb::Revoke { id } => {
            let id = id.parse::<JoinToken>().map_or(id, |token| token.id);
            client.revoke_token(&id).await?;
            cx.answer(&json!({"id": id}), format_args!("revoked token {id}"));
        }
    }
    Ok(())
}

fn table(tokens: &[Token]) -> Table {
    let mut table = Table::new(&["ID", "USED", "EXPIRES", "BY", "NAME", "REPLACE", "EPHEMERAL", "LABELS"]);
    for token in tokens {
        let spec = &token.spec;
        let uses = if spec.uses == Some(0) { "unlimited".to_owned() } else { spec.uses.unwrap_or(1).to_string() };
        table.row([
            Cell::plain(&token.id),
            Cell::plain(format_args!("{}/{uses}", token.used)),
            Cell::plain(words::relative(token.expires_at)),
            Cell::plain(&token.created_by),
            Cell::plain(&spec.name),
            Cell::optional(spec.replace.then_some("yes")),
            Cell::optional(spec.ephemeral.map(format_duration)),
            Cell::plain(words::labels(&spec.labels)),
        ]);
    }
    table
}

/// Zero means "unlimited" to the controller, so it must not be reachable by a number.
fn uses(text: &str) -> Result<u32, &'static str> {
    match text.trim().parse() {
        Ok(count @ 1..) => Ok(count),
        _ if text.trim().eq_ignore_ascii_case("unlimited") => Ok(0),
        _ => Err("write a number from 1, or `unlimited`"),
    }
}
