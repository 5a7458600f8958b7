//! `leasehand config` and `leasehand validate`: keep the stored definitions in a folder, such as a git checkout.
//!
//! [`folder`] reads the files and [`cluster`] lists what is stored, both as [`item`]s. [`plan`] compares the two in their
//! [`normal`] form, and `diff`, [`apply`] and [`export`] all go by that comparison.

mod apply;
mod cluster;
mod export;
mod folder;
mod item;
mod normal;
mod plan;
pub mod validate;

use std::path::PathBuf;

use clap::ValueHint;

use self::cluster::Cluster;
use self::item::Kind;
use self::plan::{Options, Plan};
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::words;

const EXAMPLES: &str = "\
Examples:
  leasehand config export fleet
  leasehand config diff fleet --prune
  leasehand config apply fleet --prune

The folder has a file for each definition, in runbooks/, schedules/, rules/, notifiers/, policies/, budgets/
and issuers/.";

/// Compare, apply or export a folder of definitions
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show what `config apply` would change, and exit 1 if that is anything
    #[command(after_help = "Examples:\n  leasehand config diff fleet\n  leasehand config diff fleet --prune")]
    Diff(Comparison),
    /// Check the whole folder, and then store the definitions that differ
    #[command(after_help = "Examples:\n  leasehand config apply fleet\n  leasehand config apply fleet --prune")]
    Apply {
        #[command(flatten)]
        comparison: Comparison,
        /// Also store the definitions that do not differ, so that --prune may remove them later
        #[arg(long)]
        adopt: bool,
    },
    /// Write the stored definitions, with their scripts and files, to a folder
    #[command(after_help = "Examples:\n  leasehand config export fleet")]
    Export {
        /// The folder, in which runbooks/, schedules/ and the others must be empty or absent
        #[arg(value_hint = ValueHint::DirPath)]
        dir: PathBuf,
        /// Delete whatever those folders hold, and write the cluster's definitions in its place
        #[arg(long)]
        prune: bool,
    },
}

#[derive(clap::Args)]
struct Comparison {
    /// The folder that holds runbooks/, schedules/ and the others
    #[arg(value_hint = ValueHint::DirPath)]
    dir: PathBuf,
    /// Also remove what `config apply` has stored and the folder no longer has
    #[arg(long)]
    prune: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let (Comparison { dir, prune }, applies, adopt) = match args.verb {
        Verb::Diff(comparison) => (comparison, false, false),
        Verb::Apply { comparison, adopt } => (comparison, true, adopt),
        Verb::Export { dir, prune } => return export::run(cx, &dir, prune).await,
    };
    let files = folder::read(&dir).await?;
    let client = cx.connect().await?;
    let cluster = Cluster::list(&client).await?;
    cluster.check_visible(&client, &files).await?;
    let adopt_from = if adopt { Some(cluster.equals(&client).await?) } else { None };
    let plan = Plan::new(&files, &cluster, Options { prune, adopt_from });
    refuse_all(Kind::ALL.into_iter().filter_map(|kind| plan.check_room(kind).err()).collect())?;
    if applies {
        return apply::run(cx, &client, &plan, &cluster).await.map(|()| Code::Success);
    }
    plan.print_diff(cx, &cluster);
    Ok(if plan.changes.is_empty() { Code::Success } else { Code::Failed })
}

/// Fails with all of the problems at once, so that one run of a pipeline names everything that needs mending.
fn refuse_all(problems: Vec<Failure>) -> Result<(), Failure> {
    let Some(first) = problems.first() else { return Ok(()) };
    let messages = Vec::from_iter(problems.iter().map(Failure::message)).join("\n");
    let count = words::count(problems.len(), "problem");
    Err(Failure::new(first.kind(), format_args!("{messages}\n{count}; nothing was changed")))
}

/// The same failure, behind what it is about.
fn about(subject: impl std::fmt::Display, failure: impl Into<Failure>) -> Failure {
    let failure = failure.into();
    Failure::new(failure.kind(), format_args!("{subject}: {}", failure.message()))
}
