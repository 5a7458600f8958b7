//! The `Issuers` service.

use leasehand_model::request::{PutIssuer, RemoveIssuer};
use leasehand_model::{Issuer, IssuerStatus};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, issuers_server::Issuers};
use leasehand_transport::LoginLink;
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};
use crate::oidc;

#[tonic::async_trait]
impl Issuers for Api {
    type ListIssuersStream = Streamed<v1::IssuerStatus>;

    async fn put_issuer(&self, request: Request<v1::PutIssuerRequest>) -> Answer<v1::IssuerStatus> {
        let (user, v1::PutIssuerRequest { issuer, plan }) = (Caller::of(&request)?.name, request.into_inner());
        let issuer = Issuer::from_wire(issuer)?;
        let issuer = self.ask(move |view| view.check_issuer(issuer)).await?;
        oidc::check_settings(&issuer).map_err(Status::invalid_argument)?;
        let issuer = if plan { issuer } else { *self.serve(PutIssuer { issuer, user }).await? };
        Ok(Response::new(self.status_of(issuer)))
    }

    async fn list_issuers(&self, request: Request<v1::ListIssuersRequest>) -> Answer<Self::ListIssuersStream> {
        Caller::of(&request)?.rights.check_unlimited("list issuers").map_err(refused)?;
        let (api, name) = (self.clone(), request.into_inner().name);
        let issuers = self.ask(move |view| {
            let names = if name.is_empty() { view.issuer_names() } else { vec![name] };
            names.iter().map(|name| view.issuer(name)).collect::<Result<Vec<_>, _>>()
        });
        let issuers = issuers.await?;
        self.stream(|sink| async move {
            for issuer in issuers {
                sink.send(api.status_of(issuer)).await?;
            }
            Ok(())
        })
    }

    async fn remove_issuer(&self, request: Request<v1::RemoveIssuerRequest>) -> Answer<v1::RemoveIssuerResponse> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        self.serve(RemoveIssuer { name, user }).await?;
        Ok(Response::new(v1::RemoveIssuerResponse {}))
    }
}

impl Api {
    fn status_of(&self, issuer: Issuer) -> v1::IssuerStatus {
        let (mut controllers, mut status) = (self.0.members.borrow().addresses(), IssuerStatus::default());
        controllers.sort();
        let ca = self.0.authority.ca_fingerprint().to_owned();
        status.link = LoginLink { controllers, issuer: issuer.name.clone(), ca }.to_string();
        status.issuer = issuer;
        status.to_wire()
    }
}
