//! Manages disruption budgets. A run keeps to one through [`Workflow::budget`](crate::Workflow::budget).

use leasehand_proto::{Wire, v1};

use crate::error::decode;
use crate::retry::{Effect, Failed};
use crate::stubs::rpc;
use crate::{Budget, BudgetStatus, Client, Error, HostName, Result};

impl Client {
    /// Adds a disruption budget, or replaces the one of its name. For admins, as are the other calls on budgets.
    pub async fn set_budget(&self, budget: Budget) -> Result<BudgetStatus> {
        let request = v1::SetBudgetRequest { budget: budget.to_wire() };
        decode(self.session.unary(Effect::Change, request, rpc!(budgets.set_budget)).await?)
    }

    /// Every budget, by name, with the hosts that are out.
    pub async fn budgets(&self) -> Result<Vec<BudgetStatus>> {
        let pages = self.session.pages(v1::ListBudgetsRequest {}, rpc!(budgets.list_budgets)).await?;
        pages.into_iter().flat_map(|page| page.budgets).map(decode).collect()
    }

    /// Forgets a budget. The runs that wait for it go on without a limit.
    pub async fn remove_budget(&self, name: &str) -> Result<()> {
        let request = v1::RemoveBudgetRequest { name: name.into() };
        match self.session.unary(Effect::Change, request, rpc!(budgets.remove_budget)).await {
            Ok(_) | Err(Failed { error: Error::NotFound(_), repeated: true }) => Ok(()),
            Err(failed) => Err(failed.into()),
        }
    }

    /// Stops counting a host against a budget for having failed. It still counts while it is offline.
    pub async fn release_host(&self, budget: &str, host: &HostName) -> Result<()> {
        let request = v1::ReleaseHostRequest { budget: budget.into(), host: host.to_string() };
        self.session.unary(Effect::Change, request, rpc!(budgets.release_host)).await?;
        Ok(())
    }
}
