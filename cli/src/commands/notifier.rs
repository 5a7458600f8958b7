//! `leasehand notifier`.

use crate::context::Context;
use crate::exit::{Code, Failure};

/// Tell people and programs about events
#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: &Context, _: Args) -> Result<Code, Failure> {
    Ok(Code::Success)
}
