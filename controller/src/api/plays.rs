//! Gives a running playbook its identity. What that may do is decided by the leader, at each call.

use std::time::Duration;

use leasehand_model::{AttemptId, HostName};
use leasehand_proto::{Wire, v1};
use leasehand_transport::Kind;
use tonic::{Response, Status};

use super::{Answer, Api};

/// The identity ends with its attempt, so this only has to outlast every playbook.
const LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);

impl Api {
    pub(super) async fn certify_play_for(
        &self,
        runner: HostName,
        request: v1::CertifyPlayRequest,
    ) -> Answer<v1::Certificate> {
        let (attempt, authority) = (AttemptId::from_wire(request.attempt)?, &self.0.authority);
        let proof =
            authority.inspect(&request.signing_request).map_err(|error| Status::invalid_argument(error.to_string()))?;
        self.ask(move |view| view.check_runner(attempt, &runner)).await?;
        let issued = authority.issue(&proof, Kind::Play, &attempt.to_string(), LIFETIME);
        Ok(Response::new(v1::Certificate {
            certificate: issued.map_err(|error| Status::internal(error.to_string()))?,
            authorities: authority.ca_pem().to_owned(),
            // The runner knows best how it reaches them, which may be through a relay.
            controllers: Vec::new(),
        }))
    }
}
