//! `leasehand ca`: replaces the cluster's CA, in a controller's directory.

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_controller::pki;
use serde_json::json;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  leasehand ca rotate --dir /var/lib/leasehand
  leasehand ca retire --dir /var/lib/leasehand

Hosts and users renew by themselves, even those that were offline throughout.";

/// Replace the cluster's CA, without enrolling anything again
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Make a new CA, and go on trusting the old one
    #[command(after_help = EXAMPLES)]
    Rotate(DirArgs),
    /// Stop trusting the old CA, once every controller has the new one
    #[command(after_help = EXAMPLES)]
    Retire(DirArgs),
}

#[derive(clap::Args)]
struct DirArgs {
    /// One controller's directory
    #[arg(long, env = "LEASEHAND_DIR", value_hint = ValueHint::DirPath)]
    dir: PathBuf,
}

pub fn run(cx: &Context, args: &Args) -> Result<Code, Failure> {
    let (ca, done, changed): (_, _, &[&str]) = match &args.verb {
        Verb::Rotate(DirArgs { dir }) => (pki::rotate(dir), "made CA", &["ca.pem", "cross.pem", "ca.key"]),
        Verb::Retire(DirArgs { dir }) => (pki::retire(dir), "trusting only CA", &["ca.pem"]),
    };
    let ca = ca.map_err(Failure::invalid)?;
    cx.answer(&json!({"ca": ca, "files": changed}), format_args!("{done} {ca}"));
    if let Verb::Rotate(DirArgs { dir }) = &args.verb
        && dir.join(super::init::ADMIN).exists()
    {
        let warning = "warning: the admin's profile is in that directory, and outlasts a rotation; if it may have leaked, \
        run `leasehand user add admin --role admin --replace`";
        cx.console.note(Tone::Warning, warning);
    }
    if !cx.json {
        let files = changed.join(", ");
        cx.console.note(Tone::Plain, format_args!("copy {files} to any other controllers, and restart each in turn"));
    }
    Ok(Code::Success)
}
