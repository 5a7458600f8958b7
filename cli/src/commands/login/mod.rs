//! `leasehand login`, `logout` and `whoami`: a short-lived identity from the company's provider.

mod browser;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueHint;
use leasehand_client::{Client, Identity, SignIn, default_profile, named_profile};
use leasehand_transport::{Credentials, CredentialsError, files};
use serde_json::json;
use tokio::time::timeout;

use super::user::rights;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::oidc::{self, Oidc};
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand login LINK
  leasehand login LINK --device
  leasehand login LINK --token-file /run/secrets/token --out profile
  leasehand login

An admin gets the link from `leasehand issuer show NAME`. The profile remembers it for the next time.";

/// The file of a profile that has the link of its last login.
const LINK_FILE: &str = "link.txt";
/// More than any token that the cluster takes, with the spaces that may surround it.
const MAX_TOKEN_FILE_BYTES: u64 = 1 << 20;
/// How long to try to reach the cluster of a login that is replaced, and then to end that login.
const END_WITHIN: Duration = Duration::from_secs(5);

/// Sign in with your company's identity, and write a profile
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The issuer's link [default: that of the profile's last login]
    link: Option<String>,
    /// Sign in on another device, for a machine that has no browser
    #[arg(long, conflicts_with = "token_file")]
    device: bool,
    /// Trade the ID token in this file, such as a pipeline's own; `-` is standard input
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    token_file: Option<PathBuf>,
    /// Where to write the profile [default: --profile, $LEASEHAND_PROFILE, then ~/.config/leasehand]
    #[arg(long, value_name = "PROFILE_DIR", value_hint = ValueHint::DirPath)]
    out: Option<PathBuf>,
    /// The port on 127.0.0.1 that the browser comes back to [default: the issuer's, or any free one]
    #[arg(long, value_name = "N", conflicts_with_all = ["device", "token_file"])]
    port: Option<u16>,
    /// Only print the address, and start no browser
    #[arg(long, conflicts_with_all = ["device", "token_file"])]
    no_browser: bool,
    #[command(flatten)]
    provider: oidc::Options,
}

/// End this login, and remove its key
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  leasehand logout")]
pub struct Logout;

/// Say whom the cluster takes you for, and what you may do
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  leasehand whoami")]
pub struct Whoami;

pub async fn log_in(cx: &Context, args: Args) -> Result<(), Failure> {
    let dir = args.out.clone().map_or_else(|| own_profile(cx), Ok)?;
    let remembered = || {
        let missing =
            || Failure::new(Kind::Usage, "give the link that `leasehand issuer show NAME` prints for an admin");
        files::read(&dir.join(LINK_FILE)).map_err(Failure::invalid)?.ok_or_else(missing)
    };
    let link = args.link.clone().map_or_else(remembered, Ok)?;
    let (sign_in, token) = (cx.builder().sign_in(&link)?, args.token_file.as_deref().map(read_token).transpose()?);
    SignIn::check_profile(&dir).map_err(|error| Failure::invalid(format_args!("{error}, with --out")))?;
    let login = if let Some(token) = token {
        sign_in.with_token(&token).await?
    } else {
        let provider = Oidc::discover(&sign_in, &args.provider.settings(cx)?).await?;
        if args.device {
            let device = provider.begin_on_device().await?;
            cx.console.note(Tone::Plain, format_args!("on any device, open {}", device.url));
            cx.console.note(Tone::Plain, format_args!("and enter or confirm the code {}", device.user_code));
            cx.console.flush().await?;
            provider.finish_on_device(device).await?
        } else {
            browser::sign_in(&cx.console, &provider, args.port, !args.no_browser).await?
        }
    };
    // Jobs that share a home directory each trade a token, and must not end one another's logins.
    let replaced = if args.token_file.is_none() { connect_as_login(cx, &dir).await } else { None };
    login.save(&dir)?;
    files::replace(&dir.join(LINK_FILE), &format!("{}\n", link.trim())).map_err(Failure::invalid)?;
    if let Some(replaced) = replaced {
        // If this fails, the login expires by itself.
        _ = timeout(END_WITHIN, replaced.log_out()).await;
    }
    let profile = std::path::absolute(&dir).unwrap_or(dir).display().to_string();
    let (identity, mut answer) = (login.identity(), json::identity(login.identity()));
    answer["profile"] = json!(profile);
    cx.answer(
        &answer,
        format_args!("signed in as {}, whose profile is {}", identity.user.name, words::quoted(&profile)),
    );
    describe(cx, identity);
    Ok(())
}

pub async fn log_out(cx: &Context) -> Result<(), Failure> {
    let dir = own_profile(cx)?;
    let credentials = match Credentials::load(&dir) {
        Err(CredentialsError::Missing(_)) => {
            cx.answer(&json!({"name": null}), format_args!("nobody is signed in at {}", dir.display()));
            return Ok(());
        }
        loaded => loaded.map_err(|error| Failure::new(Kind::Profile, error))?,
    };
    let name = &credentials.identity().name;
    if !credentials.is_login() {
        let dir = dir.display();
        return Err(Failure::invalid(format_args!(
            "the profile of {name} in {dir} is no login, and is left as it is; an admin ends it with `user revoke`"
        )));
    }
    let ended = async { cx.builder().profile(&dir).connect().await?.log_out().await }.await;
    // Somebody who leaves a machine must not leave their key there, whether or not the cluster answers.
    Credentials::remove(&dir).map_err(Failure::invalid)?;
    if let Some(failure) = ended.map_err(Failure::from).err().filter(|failure| failure.kind() != Kind::Denied) {
        let problem = "the key is removed, but a copy of it would work until the login expires";
        return Err(Failure::new(failure.kind(), format_args!("{problem}: {}", failure.message())));
    }
    cx.answer(&json!({"name": name}), format_args!("signed {name} out"));
    Ok(())
}

pub async fn whoami(cx: &Context) -> Result<(), Failure> {
    let identity = cx.connect().await?.whoami().await?;
    cx.answer(&json::identity(&identity), &identity.user.name);
    describe(cx, &identity);
    Ok(())
}

/// A client with the login that a profile has now, which it keeps when the profile is overwritten.
async fn connect_as_login(cx: &Context, dir: &Path) -> Option<Client> {
    Credentials::load(dir).ok().filter(Credentials::is_login)?;
    timeout(END_WITHIN, cx.builder().profile(dir).connect()).await.ok()?.ok()
}

fn describe(cx: &Context, Identity { user, expires_at, .. }: &Identity) {
    if !cx.json {
        rights::describe(user, *expires_at).iter().for_each(|line| cx.console.say(line));
    }
}

fn own_profile(cx: &Context) -> Result<PathBuf, Failure> {
    let dir = cx.global.profile.clone().or_else(named_profile).or_else(default_profile);
    dir.ok_or_else(|| Failure::new(Kind::Usage, "you have no home directory; name a profile with --profile"))
}

fn read_token(path: &Path) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().take(MAX_TOKEN_FILE_BYTES).read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|file| file.take(MAX_TOKEN_FILE_BYTES).read_to_end(&mut bytes)),
    };
    // A token that was given in place of its file's name must not be printed.
    let name = path.display().to_string();
    let name = if name.starts_with("eyJ") { "that file; give the token's file, and not the token" } else { &name };
    read.map_err(|error| Failure::invalid(format_args!("--token-file: cannot read {name}: {error}")))?;
    match String::from_utf8_lossy(&bytes).trim() {
        "" => Err(Failure::invalid(format_args!("--token-file: {name} is empty"))),
        token => Ok(token.to_owned()),
    }
}
