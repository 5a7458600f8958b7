//! The `Enrolment` service, whose callers prove themselves with a token or a key instead of a certificate.

use leasehand_model::HostName;
use leasehand_model::request::Enrolment as Joining;
use leasehand_model::syntax::check_user_name;
use leasehand_proto::v1::{self, enrolment_server::Enrolment};
use leasehand_transport::{Kind, fingerprint};
use tonic::{Request, Response, Status};

use super::auth::{Caller, check_enrolled};
use super::{Answer, Api, refused};
use crate::pki;

#[tonic::async_trait]
impl Enrolment for Api {
    async fn enrol(&self, request: Request<v1::EnrolRequest>) -> Answer<v1::Certificate> {
        let v1::EnrolRequest { token_id, token_secret, name, signing_request } = request.into_inner();
        let proof = self.proof(&signing_request)?;
        let name: HostName = name.parse().map_err(|error| refused(From::from(error)))?;
        let joining = Joining {
            token_id,
            secret_hash: fingerprint(token_secret.as_bytes()),
            name: name.clone(),
            key: proof.key.clone(),
        };
        self.serve(joining).await?;
        self.certify(&proof, Kind::Host, name.as_str())
    }

    /// Anyone may replay a signing request, but the certificate is of use only to the holder of the key.
    async fn renew(&self, request: Request<v1::RenewRequest>) -> Answer<v1::Certificate> {
        let v1::RenewRequest { name, user, signing_request } = request.into_inner();
        let proof = self.proof(&signing_request)?;
        let (kind, valid) = if user {
            (Kind::User, check_user_name("user", &name))
        } else {
            (Kind::Host, name.parse::<HostName>().map(drop))
        };
        valid.map_err(|error| Status::unauthenticated(error.to_string()))?;
        match check_enrolled(&self.0, &Caller::new(kind, &name, &proof.key)).await?.expires_at {
            // A client cannot tell from its certificate that it will get no further one, so it asks in good faith. That
            // is no denial for the audit trail.
            Some(end) => Err(Status::failed_precondition(format!("user {name} lasts until {end}, and does not renew"))),
            None => self.certify(&proof, kind, &name),
        }
    }
}

impl Api {
    fn proof(&self, signing_request: &[u8]) -> Result<pki::Request, Status> {
        self.0.authority.inspect(signing_request).map_err(|error| Status::unauthenticated(error.to_string()))
    }

    fn certify(&self, proof: &pki::Request, kind: Kind, name: &str) -> Answer<v1::Certificate> {
        let node = &self.0;
        let issued = node.authority.issue(proof, kind, name, node.settings.certificate_lifetime);
        Ok(Response::new(v1::Certificate {
            certificate: issued.map_err(|error| Status::internal(error.to_string()))?,
            authorities: node.authority.ca_pem().to_owned(),
            controllers: node.members.borrow().addresses(),
        }))
    }
}
