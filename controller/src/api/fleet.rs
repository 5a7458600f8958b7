//! The `Fleet` service, and the `Tokens` with which hosts join it.

use leasehand_model::request::{ChangeHosts, CreateToken, RevokeToken};
use leasehand_model::{HostChange, TokenSpec};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, fleet_server::Fleet, tokens_server::Tokens};
use leasehand_transport::JoinToken;
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, SLICE};

#[tonic::async_trait]
impl Fleet for Api {
    type ListHostsStream = Streamed<v1::ListHostsResponse>;

    async fn list_hosts(&self, request: Request<v1::ListHostsRequest>) -> Answer<Self::ListHostsStream> {
        let (leader, caller, target) = (self.leader()?, Caller::of(&request)?, request.into_inner().target);
        let names = match caller.play()? {
            None => self.ask(move |view| view.select_for(&target, &caller.rights)).await?,
            Some(play) if target.is_empty() => self.ask(move |view| view.hosts_of_play(play)).await?,
            Some(_) => {
                return Err(Status::invalid_argument("a playbook lists all the hosts of its run, with no target"));
            }
        };
        self.stream(|sink| async move {
            for slice in names.chunks(SLICE).map(<[_]>::to_vec) {
                let hosts = leader.read(move |view| view.hosts(&slice)).await?;
                sink.send_pages(hosts.to_wire(), |hosts| v1::ListHostsResponse { hosts }).await?;
            }
            Ok(())
        })
    }

    async fn change_hosts(&self, request: Request<v1::ChangeHostsRequest>) -> Answer<v1::ChangeHostsResponse> {
        let user = Caller::of(&request)?.name;
        let v1::ChangeHostsRequest { target, change } = request.into_inner();
        let change = HostChange::from_wire(change)?;
        if target.trim().is_empty() {
            return Err(Status::invalid_argument("the target is empty; write `all` for every host"));
        }
        let changed = self.serve(ChangeHosts { target, change, user });
        Ok(Response::new(v1::ChangeHostsResponse { hosts: changed.await?.to_wire() }))
    }
}

#[tonic::async_trait]
impl Tokens for Api {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Answer<v1::CreateTokenResponse> {
        let user = Caller::of(&request)?.name;
        let spec = TokenSpec::from_wire(request.into_inner().spec)?;
        let join = JoinToken::generate(self.0.authority.ca_fingerprint());
        let (id, secret_hash) = (join.id.clone(), join.secret_hash());
        let token = self.serve(CreateToken { id, secret_hash, spec, user }).await?;
        Ok(Response::new(v1::CreateTokenResponse { token: token.to_wire(), text: join.to_string() }))
    }

    async fn list_tokens(&self, _: Request<v1::ListTokensRequest>) -> Answer<v1::ListTokensResponse> {
        Ok(Response::new(v1::ListTokensResponse { tokens: self.leader()?.read(|view| view.tokens()).await?.to_wire() }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Answer<v1::RevokeTokenResponse> {
        let (user, text) = (Caller::of(&request)?.name, request.into_inner().id);
        // Somebody who revokes a leaked token has its whole text at hand, and not its id, so either will do.
        let id = text.parse::<JoinToken>().map_or_else(|_| text.trim().to_owned(), |token| token.id);
        self.serve(RevokeToken { id, user }).await?;
        Ok(Response::new(v1::RevokeTokenResponse {}))
    }
}
