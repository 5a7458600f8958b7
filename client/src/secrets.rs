//! Manages secrets. A step asks for one through [`Step::secrets`](crate::Step::secrets).

use bytes::Bytes;
use leasehand_proto::{Wire, v1};
use leasehand_types::secret::Plaintext;

use crate::error::decode;
use crate::retry::{Effect, Failed};
use crate::stubs::rpc;
use crate::{Client, Error, Result, Secret, SecretSpec};

impl Client {
    /// Adds a secret, or replaces its value for the attempts that start from now on. A limit that `spec` does not give
    /// stays as it was.
    ///
    /// The value is taken exactly. It has from 4 bytes to 64 KiB, and no NUL.
    pub async fn set_secret(&self, name: &str, value: impl AsRef<[u8]>, spec: SecretSpec) -> Result<Secret> {
        let value = Plaintext(Bytes::copy_from_slice(value.as_ref()));
        value.check().map_err(|refusal| Error::Invalid(refusal.message))?;
        let request = v1::SetSecretRequest { name: name.into(), spec: spec.to_wire(), value: value.0 };
        decode(self.session.unary(Effect::Change, request, rpc!(secrets.set_secret)).await?.secret)
    }

    /// Every secret, by name, without its value.
    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        let pages = self.session.pages(v1::ListSecretsRequest {}, rpc!(secrets.list_secrets)).await?;
        pages.into_iter().flat_map(|page| page.secrets).map(decode).collect()
    }

    /// Forgets a secret. Waiting jobs that need it fail; running ones keep it.
    pub async fn remove_secret(&self, name: &str) -> Result<()> {
        let request = v1::RemoveSecretRequest { name: name.into() };
        match self.session.unary(Effect::Change, request, rpc!(secrets.remove_secret)).await {
            Ok(_) | Err(Failed { error: Error::NotFound(_), repeated: true }) => Ok(()),
            Err(failed) => Err(failed.into()),
        }
    }
}
