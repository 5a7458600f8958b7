//! `sync`, `fetch` and `artifacts`, and the options that the first two share.

pub mod artifacts;
mod bar;
pub mod fetch;
pub mod sync;

use std::time::Duration;

use leasehand_client::{Action, Step, Workflow};
use leasehand_model::syntax::target::split_at_colon;
use leasehand_model::syntax::{Amount, Batches, parse_duration};
use leasehand_tree::Excludes;

use super::run::availability::Availability;
use super::run::spec::{checked, given};
use crate::exit::{Failure, Kind};
use crate::target;

#[derive(clap::Args)]
#[command(next_help_heading = "Hosts and jobs")]
struct Jobs {
    /// Leave out paths that match, such as '*.log', cache/ or /etc/local.conf; repeat for more
    #[arg(long, value_name = "PATTERN", help_heading = None::<&str>)]
    exclude: Vec<String>,
    /// Follow even a link of one user's that leads to something of another's
    #[arg(long, help_heading = None::<&str>)]
    follow_unsafe_links: bool,
    /// The user whose rights the transfer has on each host [default: the agent's]
    #[arg(long)]
    user: Option<String>,
    /// End each host's transfer after this long [default: never]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Try this many more times after a failure or time-out
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Go through the hosts in batches: a count, 25%, or a list such as 1,10%
    #[arg(long, value_name = "N", value_parser = checked::<Batches>)]
    batch: Option<String>,
    /// Stop once more than this many hosts, or this share, have failed [default: 0 when batched]
    #[arg(long, value_name = "N", value_parser = checked::<Amount>)]
    max_failures: Option<String>,
    /// Wait this long for an offline host [default: it is unreachable at once]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    wait_online: Option<Duration>,
    #[command(flatten)]
    availability: Availability,
}

impl Jobs {
    fn workflow(&self, id: &str, target: &str, action: Action) -> Result<Workflow, Failure> {
        Excludes::new(&self.exclude).map_err(Failure::invalid)?;
        let mut step = Step::default();
        step.id = id.to_owned();
        step.action = action;
        step.user = given("--user", &self.user)?;
        step.timeout = self.timeout;
        step.retries = self.retries.unwrap_or(0);
        let mut workflow = Workflow::new(target::expand(target)?, step);
        workflow.batch = self.batch.clone().unwrap_or_default();
        workflow.max_failures = self.max_failures.clone().unwrap_or_default();
        workflow.wait_online = self.wait_online.unwrap_or_default();
        self.availability.apply(&mut workflow)?;
        Ok(workflow)
    }
}

/// Splits `TARGET:PATH`. `form` is the whole command, for a message.
fn place<'a>(text: &'a str, form: &str) -> Result<(&'a str, &'a str), Failure> {
    let problem = match split_at_colon(text) {
        None => "has no colon",
        Some(("", _)) => "has no target",
        Some((_, "")) => "has no path",
        // A label's value may hold a colon, and a guess could choose other hosts.
        Some((_, path)) if path.contains(':') && !path.starts_with(['/', '~', '.']) => {
            "has two colons; begin the path with / or ./, and match a colon in a target with ?"
        }
        Some(parts) => return Ok(parts),
    };
    Err(Failure::new(Kind::Usage, format_args!("{text:?} {problem}; write `leasehand {form}`")))
}
