//! `leasehand user`: adds, lists, rekeys, revokes and reinstates users.

pub mod rights;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueHint;
use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Client, Role, User, UserSpec, UserState};
use leasehand_model::syntax::parse_duration;
use serde_json::json;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand user add ann --role operator --hosts role=web --run-as deploy --out ann
  leasehand user add ci --role operator --hosts role=web --tags 'build/**' --ttl 1h --replace --out ci
  leasehand user add bob --role viewer --groups on-call --own-runs --out bob
  leasehand user add deployer --role operator --hosts role=web --no-profile";

/// Add, list, rekey, revoke or reinstate users
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a user, and write their profile
    #[command(after_help = EXAMPLES)]
    Add(Box<Add>),
    /// List users and their limits
    #[command(after_help = "Examples:\n  leasehand user list")]
    List,
    /// Give a user a new key with the same rights; their old profile stops working
    #[command(after_help = "Examples:\n  leasehand user rekey ann --out ann")]
    Rekey {
        /// The user
        name: String,
        /// Where to write their profile
        #[arg(long, value_name = "PROFILE_DIR", value_hint = ValueHint::DirPath)]
        out: PathBuf,
        #[command(flatten)]
        issue: Issue,
    },
    /// Shut a user out; their streams close, their waiting work ends, and their rules and schedules pause
    #[command(after_help = "Examples:\n  leasehand user revoke ann")]
    Revoke {
        /// The user
        name: String,
    },
    /// Let a revoked user sign in with an issuer again
    #[command(after_help = "Examples:\n  leasehand user reinstate ann@corp")]
    Reinstate {
        /// The user
        name: String,
    },
}

#[derive(clap::Args)]
struct Add {
    /// Letters, digits and -_.
    name: String,
    /// A viewer reads, an operator also runs, and an admin also manages the cluster
    #[arg(long, value_name = "admin|operator|viewer")]
    role: Role,
    /// Allow only these hosts, by name and label
    #[arg(long, value_name = "TARGET", value_parser = NonEmptyStringValueParser::new())]
    hosts: Option<String>,
    /// Allow only these accounts; the first is their default
    #[arg(long, value_name = "USER,...", value_delimiter = ',')]
    run_as: Vec<String>,
    /// The event tags that they may emit and read [default: none with --hosts or --run-as, and else any]
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    tags: Vec<String>,
    /// Their groups, by which runbooks and approvals name them
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',')]
    groups: Vec<String>,
    /// For a viewer: see only the runs that they started, or are asked to approve
    #[arg(long)]
    own_runs: bool,
    /// End the identity after this long; it does not renew
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Give a name that is on record a new key and these rights; its old profile stops working
    #[arg(long)]
    replace: bool,
    /// Where to write their profile
    #[arg(long, value_name = "PROFILE_DIR", value_hint = ValueHint::DirPath, required_unless_present = "no_profile")]
    out: Option<PathBuf>,
    /// Write none: a service account, to be the `owner` of runbooks, schedules and rules
    #[arg(long, conflicts_with = "out")]
    no_profile: bool,
    #[command(flatten)]
    issue: Issue,
}

/// How a new key is issued.
#[derive(clap::Args)]
struct Issue {
    /// Act with the keys in a controller's directory, when every admin's profile is lost
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    controller_dir: Option<PathBuf>,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    match args.verb {
        Verb::Add(given) => add(cx, *given).await?,
        Verb::List => cx.list(&cx.connect().await?.users().await?, json::user, table, "no users"),
        Verb::Rekey { name, out, issue } => {
            let user = issue.connect(cx).await?.rekey_user(&name, &out).await?;
            report(cx, "gave a new key to", &user, Some(&out));
        }
        Verb::Revoke { name } => revoke(cx, &name.trim().to_ascii_lowercase()).await?,
        Verb::Reinstate { name } => {
            cx.connect().await?.reinstate_user(&name).await?;
            cx.answer(&json!({"name": name}), format_args!("user {name} may sign in again"));
        }
    }
    Ok(())
}

async fn revoke(cx: &Context, name: &str) -> Result<(), Failure> {
    let (rules, schedules) = cx.connect().await?.revoke_user_and_list(name).await?;
    let answer = json!({"name": name, "paused_rules": rules, "paused_schedules": schedules});
    cx.answer(&answer, format_args!("revoked user {name}"));
    for (kind, names) in [("rule", rules), ("schedule", schedules)].iter().filter(|(_, names)| !names.is_empty()) {
        let (count, names) = (words::count(names.len(), kind), words::some_of(names, 10, names.len()));
        cx.console.note(
            Tone::Warning,
            format_args!("paused {count} of theirs: {names}; remove each, or read it before you add it as your own"),
        );
    }
    Ok(())
}

async fn add(cx: &Context, given: Add) -> Result<(), Failure> {
    let mut spec = UserSpec::default();
    spec.hosts = given.hosts.as_deref().map(crate::target::expand).transpose()?.unwrap_or_default();
    spec.role = given.role;
    spec.run_as = given.run_as;
    spec.tags = given.tags;
    spec.groups = given.groups;
    spec.own_runs = given.own_runs;
    spec.ttl = given.ttl;
    let client = given.issue.connect(cx).await?;
    // These are read first, because admins who replace themselves can read nothing afterwards.
    let (mut earlier, mut fleet) = (None, Vec::new());
    if given.replace && given.issue.controller_dir.is_none() {
        earlier = client.users().await?.into_iter().find(|user| user.name.eq_ignore_ascii_case(given.name.trim()));
        if earlier.as_ref().is_some_and(|earlier| earlier.spec.hosts != spec.hosts) {
            fleet = client.hosts("").await?;
        }
    }
    let user = match &given.out {
        Some(out) if given.replace => client.replace_user(&given.name, spec, out).await?,
        Some(out) => client.add_user(&given.name, spec, out).await?,
        None => client.add_service_account(&given.name, spec, given.replace).await?,
    };
    report(cx, "added", &user, given.out.as_deref());
    let wider = earlier.map(|earlier| rights::widenings(&earlier, &user, &fleet)).unwrap_or_default();
    if !wider.is_empty() {
        let (name, wider) = (&user.name, wider.join("; "));
        cx.console.note(Tone::Warning, format_args!("this widens the rights of {name}: {wider}"));
        cx.console.note(Tone::Plain, "--replace keeps no earlier limit; `leasehand user rekey` changes only the key");
    }
    if rights::tags_leave_root(&user.spec) {
        let limit = "--tags limits only events; give --hosts and --run-as too";
        cx.console.note(Tone::Warning, format_args!("{} can run anything as root on every host: {limit}", user.name));
    }
    if !user.spec.hosts.is_empty()
        && let Err(error) = client.hosts(&user.spec.hosts).await
    {
        cx.console.note(Tone::Warning, format_args!("check their --hosts: {error}"));
    }
    Ok(())
}

impl Issue {
    async fn connect(&self, cx: &Context) -> Result<Client, Failure> {
        match &self.controller_dir {
            #[cfg(server)]
            Some(dir) => as_controller(cx, dir).await,
            #[cfg(not(server))]
            Some(_) => Err(super::absent::refusal("--controller-dir")),
            None => cx.connect().await,
        }
    }
}

fn report(cx: &Context, verb: &str, user: &User, out: Option<&Path>) {
    let profile = out.map(|out| std::path::absolute(out).unwrap_or_else(|_| out.into()).display().to_string());
    let mut answer = json::user(user);
    answer["profile"] = json!(profile);
    let profile =
        profile.map_or("who has no profile".into(), |dir| format!("whose profile is {}", words::quoted(&dir)));
    cx.answer(&answer, format_args!("{verb} user {}, {profile}", user.name));
    if !cx.json {
        rights::describe(user, user.expires_at()).iter().for_each(|line| cx.console.say(line));
    }
}

#[cfg(server)]
async fn as_controller(cx: &Context, dir: &Path) -> Result<Client, Failure> {
    let credentials = leasehand_controller::pki::Authority::open(dir).and_then(|own| own.own_credentials(&[]));
    let (credentials, profile) = (credentials.map_err(Failure::invalid)?, tempfile::tempdir_in(dir));
    let profile = profile.map_err(|error| Failure::invalid(format!("cannot write in {}: {error}", dir.display())))?;
    credentials.save(profile.path()).map_err(Failure::invalid)?;
    Ok(cx.builder().profile(profile.path()).connect().await?)
}

fn table(users: &[User]) -> Table {
    let mut table =
        Table::new(&["NAME", "ROLE", "STATE", "HOSTS", "RUN AS", "TAGS", "EXPIRES", "BY", "GROUPS", "SEES"]);
    for user in users {
        let spec = &user.spec;
        table.row([
            Cell::plain(&user.name),
            Cell::plain(spec.role),
            Cell::toned(if user.state == UserState::Active { Tone::Plain } else { Tone::Warning }, user.state),
            Cell::plain(&spec.hosts),
            Cell::plain(spec.run_as.join(",")),
            Cell::plain(spec.tags.join(",")),
            Cell::optional(user.expires_at().map(words::relative)),
            Cell::plain(&user.created_by),
            Cell::plain(spec.groups.join(",")),
            Cell::plain(if spec.own_runs { "own-runs" } else { "" }),
        ]);
    }
    table
}
