//! Stands in for the servers' commands in a build that has only the client, so that each says why it is missing.

use crate::exit::{Failure, Kind};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<std::ffi::OsString>,
}

pub fn refusal(what: &str) -> Failure {
    Failure::new(Kind::Usage, format_args!("this build has only the client; {what} needs the full one, on Linux"))
}
