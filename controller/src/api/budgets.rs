//! The `Budgets` service.

use leasehand_model::request::{ReleaseHost, RemoveBudget, SetBudget};
use leasehand_model::{Budget, HostName};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, budgets_server::Budgets};
use tonic::{Request, Response};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, SLICE, refused};

#[tonic::async_trait]
impl Budgets for Api {
    type ListBudgetsStream = Streamed<v1::ListBudgetsResponse>;

    async fn set_budget(&self, request: Request<v1::SetBudgetRequest>) -> Answer<v1::BudgetStatus> {
        let (user, budget) = (Caller::of(&request)?.name, Budget::from_wire(request.into_inner().budget)?);
        Ok(Response::new(self.serve(SetBudget { budget, user }).await?.to_wire()))
    }

    async fn list_budgets(&self, request: Request<v1::ListBudgetsRequest>) -> Answer<Self::ListBudgetsStream> {
        Caller::of(&request)?.rights.check_unlimited("list budgets").map_err(refused)?;
        let leader = self.leader()?;
        self.stream(|sink| async move {
            let mut after = String::new();
            loop {
                let budgets = leader.read(move |view| view.budgets(&after, SLICE)).await?;
                let Some(last) = budgets.last() else { return Ok(()) };
                after = last.budget.name.clone();
                sink.send_pages(budgets.to_wire(), |budgets| v1::ListBudgetsResponse { budgets }).await?;
            }
        })
    }

    async fn remove_budget(&self, request: Request<v1::RemoveBudgetRequest>) -> Answer<v1::RemoveBudgetResponse> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        self.serve(RemoveBudget { name: name.trim().to_owned(), user }).await?;
        Ok(Response::new(v1::RemoveBudgetResponse {}))
    }

    async fn release_host(&self, request: Request<v1::ReleaseHostRequest>) -> Answer<v1::ReleaseHostResponse> {
        let (user, v1::ReleaseHostRequest { budget, host }) = (Caller::of(&request)?.name, request.into_inner());
        self.serve(ReleaseHost { budget: budget.trim().to_owned(), host: HostName::from_wire(host)?, user }).await?;
        Ok(Response::new(v1::ReleaseHostResponse {}))
    }
}
