//! The `Logins` service, whose callers prove themselves with an ID token instead of a certificate.

use std::sync::Arc;
use std::time::Duration;

use leasehand_model::Identity;
use leasehand_model::records::IssuerRecord;
use leasehand_model::request::{LogIn, LoggedIn};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, logins_server::Logins};
use leasehand_transport::Kind;
use tonic::{Request, Response, Status};

use super::status::not_applied;
use super::{Answer, Api, refused};
use crate::oidc::{Verified, VerifyError};

const DEFAULT_SCOPES: [&str; 2] = ["email", "profile"];
/// A certificate's times are whole seconds. It must not end before its login, which is checked at every call anyway.
const ROUNDING: Duration = Duration::from_secs(1);

#[tonic::async_trait]
impl Logins for Api {
    async fn get_provider(&self, request: Request<v1::GetProviderRequest>) -> Answer<v1::Provider> {
        let issuer = &self.issuer(&request.get_ref().issuer).await?.issuer;
        let asked =
            if issuer.scopes.is_empty() { DEFAULT_SCOPES.map(String::from).into() } else { issuer.scopes.clone() };
        Ok(Response::new(v1::Provider {
            url: issuer.url.clone(),
            client_id: issuer.client_id.clone(),
            scopes: ["openid".to_owned()]
                .into_iter()
                .chain(asked.into_iter().filter(|scope| scope != "openid"))
                .collect(),
            redirect_port: issuer.redirect_port,
            ca: issuer.ca.clone(),
        }))
    }

    /// The leader's thread sees a request only once its token has a good signature, so strangers cannot load it.
    async fn log_in(&self, request: Request<v1::LogInRequest>) -> Answer<v1::LogInResponse> {
        let (node, v1::LogInRequest { issuer, token, signing_request, nonce_secret }) = (&self.0, request.into_inner());
        let (issuer, proof) = (self.issuer(&issuer).await?.issuer.clone(), self.new_key(&signing_request)?);
        let Verified { payload, hash } = node.verifier.verify(&issuer, &token).await.map_err(|error| match error {
            VerifyError::Refused(refusal) => refused(refusal),
            VerifyError::NoKeys(cause) => {
                not_applied(format!("cannot get the keys of issuer {}: {cause}", issuer.name))
            }
        })?;
        let request = LogIn { issuer, payload, token: hash, nonce_secret, key: proof.key.clone() };
        let LoggedIn { user, expires_at } = *self.serve(request).await?;
        let lifetime = expires_at.since(crate::clock::now().wall) + ROUNDING;
        let issued = node.authority.issue(&proof, Kind::User, &user.name, lifetime);
        let mut identity = Identity::default();
        (identity.user, identity.expires_at) = (user, Some(expires_at));
        Ok(Response::new(v1::LogInResponse {
            identity: identity.to_wire(),
            certificate: issued.map_err(|error| Status::internal(error.to_string()))?,
            authorities: node.authority.ca_pem().to_owned(),
        }))
    }
}

impl Api {
    /// It is read from the store, because this controller's copy may lag a change that an admin has just seen confirmed.
    async fn issuer(&self, name: &str) -> Result<Arc<IssuerRecord>, Status> {
        leasehand_model::syntax::check_name("issuer", name).map_err(|error| refused(error.into()))?;
        let missing = || Status::not_found(format!("the cluster has no issuer {name}; ask an admin for a new link"));
        self.0.issuer_now(name).await?.ok_or_else(missing)
    }
}
