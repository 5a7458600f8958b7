//! The `Users` service.

use leasehand_model::request::{AddUser, LogOut, ReinstateUser, RekeyUser, RevokeUser, Revoked};
use leasehand_model::{Identity, User, UserSpec};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, users_server::Users};
use leasehand_transport::Kind;
use tonic::{Request, Response, Status};

use super::auth::{Caller, check_enrolled};
use super::response_sink::Streamed;
use super::{Answer, Api, SLICE};
use crate::pki;

#[tonic::async_trait]
impl Users for Api {
    type ListUsersStream = Streamed<v1::ListUsersResponse>;

    async fn add_user(&self, request: Request<v1::AddUserRequest>) -> Answer<v1::AddUserResponse> {
        let source = Caller::of(&request)?.source();
        let v1::AddUserRequest { name, spec, signing_request, replace } = request.into_inner();
        let (proof, spec) = (self.new_key(&signing_request)?, UserSpec::from_wire(spec.unwrap_or_default())?);
        let user = self.serve(AddUser { name, spec, key: proof.key.clone(), replace, source }).await?;
        self.certify_user(&proof, user)
    }

    async fn rekey_user(&self, request: Request<v1::RekeyUserRequest>) -> Answer<v1::AddUserResponse> {
        let source = Caller::of(&request)?.source();
        let v1::RekeyUserRequest { name, signing_request } = request.into_inner();
        let proof = self.new_key(&signing_request)?;
        let user = self.serve(RekeyUser { name, key: proof.key.clone(), source }).await?;
        self.certify_user(&proof, user)
    }

    async fn list_users(&self, _: Request<v1::ListUsersRequest>) -> Answer<Self::ListUsersStream> {
        let leader = self.leader()?;
        self.stream(|sink| async move {
            let mut after = String::new();
            loop {
                let users = leader.read(move |view| view.users(&after, SLICE)).await?;
                let Some(last) = users.last() else { return Ok(()) };
                after = last.name.clone();
                sink.send_pages(users.to_wire(), |users| v1::ListUsersResponse { users }).await?;
            }
        })
    }

    async fn revoke_user(&self, request: Request<v1::RevokeUserRequest>) -> Answer<v1::RevokeUserResponse> {
        let (source, name) = (Caller::of(&request)?.source(), request.into_inner().name);
        let Revoked { rules, schedules } = self.serve(RevokeUser { name, source }).await?;
        Ok(Response::new(v1::RevokeUserResponse { rules, schedules }))
    }

    async fn reinstate_user(&self, request: Request<v1::ReinstateUserRequest>) -> Answer<v1::ReinstateUserResponse> {
        let (source, name) = (Caller::of(&request)?.source(), request.into_inner().name);
        self.serve(ReinstateUser { name, source }).await?;
        Ok(Response::new(v1::ReinstateUserResponse {}))
    }

    async fn who_am_i(&self, request: Request<v1::WhoAmIRequest>) -> Answer<v1::Identity> {
        let (enrolled, mut identity) = (check_enrolled(&self.0, &Caller::of(&request)?).await?, Identity::default());
        identity.user = enrolled.user.as_deref().cloned().unwrap_or_default();
        identity.expires_at = enrolled.expires_at;
        Ok(Response::new(identity.to_wire()))
    }

    async fn log_out(&self, request: Request<v1::LogOutRequest>) -> Answer<v1::LogOutResponse> {
        let not_a_login =
            || Status::failed_precondition("this profile is no login; an admin ends it with `user revoke`");
        self.serve(LogOut(Caller::of(&request)?.login().ok_or_else(not_a_login)?)).await?;
        Ok(Response::new(v1::LogOutResponse {}))
    }
}

impl Api {
    pub(super) fn new_key(&self, signing_request: &[u8]) -> Result<pki::Request, Status> {
        self.0.authority.inspect(signing_request).map_err(|error| Status::invalid_argument(error.to_string()))
    }

    fn certify_user(&self, proof: &pki::Request, user: User) -> Answer<v1::AddUserResponse> {
        let node = &self.0;
        let lifetime = user.spec.ttl.unwrap_or(node.settings.certificate_lifetime);
        let issued = node.authority.issue(proof, Kind::User, &user.name, lifetime);
        Ok(Response::new(v1::AddUserResponse {
            certificate: issued.map_err(|error| Status::internal(error.to_string()))?,
            authorities: node.authority.ca_pem().to_owned(),
            user: user.to_wire(),
        }))
    }
}
