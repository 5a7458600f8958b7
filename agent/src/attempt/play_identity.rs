//! Gets the identity with which a playbook reaches its hosts. Its key is made here, and the agent stores it nowhere.

use std::time::Duration;

use leasehand_model::link::Start;
use leasehand_model::secret::{Delivery, Plaintext};
use leasehand_proto::{Wire, v1};
use leasehand_transport::{Backoff, PrivateKey, explain};

use super::Attempt;
use super::download::is_refusal;
use crate::play::{AUTHORITIES_VARIABLE, CERTIFICATE_VARIABLE, CONTROLLERS_VARIABLE, KEY_VARIABLE};

impl Attempt {
    /// Adds the identity to the job's variables, with the key as a secret, so that it is masked. Transient failures are
    /// retried without limit, so the caller must bound the wait by dropping the future.
    pub(super) async fn add_play_identity(&self, start: &mut Start) -> Result<(), String> {
        let key = PrivateKey::generate().map_err(|error| error.to_string())?;
        let signing_request = key.signing_request().map_err(|error| error.to_string())?.into();
        let request = v1::CertifyPlayRequest { attempt: self.id.to_wire(), signing_request };
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let (issued, controllers) = loop {
            let (route, request) = (self.context.bulk.route().await, request.clone());
            match route.call(|mut client| async move { client.certify_play(request).await }).await {
                Ok(issued) => break (issued.into_inner(), route.controllers()),
                Err(status) if is_refusal(&status) => return Err(explain(&status)),
                Err(status) => tracing::debug!(attempt = %self.id, "no identity yet: {}", explain(&status)),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        };
        start.env.extend([
            (CERTIFICATE_VARIABLE.into(), issued.certificate),
            (AUTHORITIES_VARIABLE.into(), issued.authorities),
            (CONTROLLERS_VARIABLE.into(), controllers.join(",")),
        ]);
        let value = Plaintext(key.to_pem().into());
        start.secrets.push(Delivery { variable: KEY_VARIABLE.into(), value, ..Delivery::default() });
        Ok(())
    }
}
