//! `leasehand config`.

use crate::context::Context;
use crate::exit::{Code, Failure};

/// Compare, apply or export a folder of definitions
#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: &Context, _: Args) -> Result<Code, Failure> {
    Ok(Code::Success)
}
