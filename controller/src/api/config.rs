//! The `Config` service.

use leasehand_model::{Assumed, Definition, Upload};
use leasehand_proto::Wire;
use leasehand_proto::v1::check_definition_request::Definition as Kind;
use leasehand_proto::v1::{self, config_server::Config};
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};

#[tonic::async_trait]
impl Config for Api {
    type ExportUploadStream = Streamed<v1::ReadUploadResponse>;

    async fn export_upload(&self, request: Request<v1::ExportUploadRequest>) -> Answer<Self::ExportUploadStream> {
        Caller::of(&request)?.rights.check_unlimited("export files").map_err(refused)?;
        let upload = Upload::from_wire(request.into_inner().upload)?;
        upload.check().map_err(refused)?;
        self.send_upload(upload).await
    }

    async fn check_definition(
        &self,
        request: Request<v1::CheckDefinitionRequest>,
    ) -> Answer<v1::CheckDefinitionResponse> {
        let author = Caller::of(&request)?.name;
        let v1::CheckDefinitionRequest { definition, assumed_runbook, assumed_budgets } = request.into_inner();
        let definition = match definition
            .ok_or_else(|| Status::invalid_argument("there is no definition that this version knows"))?
        {
            Kind::Runbook(runbook) => Definition::Runbook(Wire::from_wire(runbook)?),
            Kind::Schedule(schedule) => Definition::Schedule(Wire::from_wire(schedule)?),
            Kind::Rule(rule) => Definition::Rule(Wire::from_wire(rule)?),
            Kind::Policy(policy) => Definition::Policy(Wire::from_wire(policy)?),
            Kind::Budget(budget) => Definition::Budget(Wire::from_wire(budget)?),
        };
        let assumed =
            Assumed { runbook: assumed_runbook.map(Wire::from_wire).transpose()?, budgets: assumed_budgets, author };
        self.ask(move |view| view.check_definition(definition, &assumed)).await?;
        Ok(Response::new(v1::CheckDefinitionResponse {}))
    }
}
