//! `leasehand init`: makes a new cluster's keys and its first admin.

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_transport::{Credentials, parse_address};
use serde_json::json;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::words;

/// Where in a controller's directory the admin's profile is.
pub const ADMIN: &str = "admin";

const EXAMPLES: &str = "\
Examples:
  leasehand init --dir /var/lib/leasehand
  leasehand init --dir /var/lib/leasehand --san ctl.example.com --san 10.0.0.5
  leasehand init --dir /var/lib/leasehand --controller ctl.example.com:7500

The profile gets the addresses in --controller, and the controller adds its own when it starts.
A further controller starts from a copy of the freshly initialised directory.";

/// Create a cluster's CA, and an admin profile in DIR/admin
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The controller's directory
    #[arg(long, env = "LEASEHAND_DIR", value_hint = ValueHint::DirPath)]
    dir: PathBuf,
    /// A further name or address for the controllers' certificates; repeat for more
    #[arg(long, value_name = "NAME_OR_IP", value_delimiter = ',')]
    san: Vec<String>,
}

pub fn run(cx: &Context, args: &Args) -> Result<Code, Failure> {
    let controllers: Result<Vec<_>, _> = cx.global.controller.iter().map(|text| parse_address(text)).collect();
    let controllers = controllers.map_err(Failure::invalid)?;
    leasehand_controller::init(&args.dir, &args.san).map_err(Failure::invalid)?;
    if !controllers.is_empty() {
        let mut admin = Credentials::load(&args.dir.join(ADMIN)).map_err(Failure::invalid)?;
        admin.controllers = controllers;
        admin.save(&args.dir.join(ADMIN)).map_err(Failure::invalid)?;
    }
    let dir = std::path::absolute(&args.dir).unwrap_or_else(|_| args.dir.clone());
    let (profile, dir) = (dir.join(ADMIN).display().to_string(), dir.display().to_string());
    cx.answer(&json!({"dir": dir, "profile": profile}), format_args!("initialised {dir}"));
    if !cx.json {
        let note = |text: String| cx.console.note(Tone::Plain, text);
        note(format!("start the controller:  leasehand controller --dir {}", words::quoted(&dir)));
        note(format!("act as its admin:      export LEASEHAND_PROFILE={}", words::quoted(&profile)));
        note("let a host join:       leasehand token create".into());
    }
    Ok(Code::Success)
}
