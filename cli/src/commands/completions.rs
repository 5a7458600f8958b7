//! `leasehand completions`: prints a completion script for a shell.

use clap_complete::Shell;
use serde_json::json;

use crate::context::Context;
use crate::exit::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  leasehand completions bash > ~/.local/share/bash-completion/completions/leasehand
  leasehand completions zsh > ~/.zfunc/_leasehand
  leasehand completions fish > ~/.config/fish/completions/leasehand.fish";

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(cx: &Context, args: &Args, mut cli: clap::Command) -> Result<Code, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "leasehand", &mut script);
    if cx.json {
        crate::json::print(&cx.console, &json!({"script": String::from_utf8_lossy(&script)}));
    } else {
        cx.console.raw(&script);
    }
    Ok(Code::Success)
}
