//! The options of `run`, `sync` and `fetch` that concern hosts which are out of service.

use leasehand_client::Workflow;

use super::spec::given;
use crate::exit::Failure;

#[derive(clap::Args)]
pub struct Availability {
    /// What becomes of hosts that are offline at submission [default: fail]
    #[arg(long, value_name = "WHAT")]
    offline: Option<Offline>,
    /// Take no more hosts at once than this disruption budget allows
    #[arg(long, value_name = "NAME")]
    budget: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Offline {
    Fail,
    Skip,
}

impl Availability {
    pub fn apply(&self, workflow: &mut Workflow) -> Result<(), Failure> {
        workflow.skip_offline = self.offline == Some(Offline::Skip);
        workflow.budget = given("--budget", &self.budget)?;
        Ok(())
    }
}
