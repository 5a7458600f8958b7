//! The `Secrets` service. A value is sealed here, before the leader's machine or the store sees it.

use leasehand_model::records::SecretRecord;
use leasehand_model::request::{RemoveSecret, SetSecret};
use leasehand_model::secret::Plaintext;
use leasehand_model::{Secret, SecretSpec};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, secrets_server::Secrets};
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};

/// Each secret of a page is decrypted to see whether it can be read, without yielding to other tasks. So a page is
/// short.
const PAGE: usize = 64;

#[tonic::async_trait]
impl Secrets for Api {
    type ListSecretsStream = Streamed<v1::ListSecretsResponse>;

    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Answer<v1::SetSecretResponse> {
        let user = Caller::of(&request)?.name;
        let v1::SetSecretRequest { name, spec, value } = request.into_inner();
        let (name, spec, value) = (name.trim().to_owned(), SecretSpec::from_wire(spec)?, Plaintext(value));
        value.check().map_err(refused)?;
        let sealed = self.0.authority.vault().seal(&name, &value).map_err(|_| Status::internal("cannot encrypt"))?;
        let secret = self.serve(SetSecret { name, spec, sealed, user }).await?;
        Ok(Response::new(v1::SetSecretResponse { secret: secret.to_wire() }))
    }

    async fn list_secrets(&self, _: Request<v1::ListSecretsRequest>) -> Answer<Self::ListSecretsStream> {
        let (leader, node) = (self.leader()?, self.0.clone());
        self.stream(|sink| async move {
            let mut after = String::new();
            loop {
                let records = leader.read(move |view| view.secrets(&after, PAGE)).await?;
                let Some(last) = records.last() else { return Ok(()) };
                after = last.secret.name.clone();
                let mut secrets = Vec::<Secret>::new();
                for SecretRecord { mut secret, sealed } in records {
                    secret.unreadable = node.authority.vault().open(&secret.name, &sealed).is_err();
                    secrets.push(secret);
                }
                sink.send_pages(secrets.to_wire(), |secrets| v1::ListSecretsResponse { secrets }).await?;
            }
        })
    }

    async fn remove_secret(&self, request: Request<v1::RemoveSecretRequest>) -> Answer<v1::RemoveSecretResponse> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        self.serve(RemoveSecret { name: name.trim().to_owned(), user }).await?;
        Ok(Response::new(v1::RemoveSecretResponse {}))
    }
}
