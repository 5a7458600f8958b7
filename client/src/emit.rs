//! Adds events to the cluster's log.

use leasehand_proto::{Wire, v1};

use crate::retry::Effect;
use crate::runs::request_id;
use crate::stubs::rpc;
use crate::{Client, Error, Result, RunId};

/// An event to add. A bare tag converts into one.
///
/// ```
/// use leasehand_client::Emission;
///
/// let emission = Emission::new("deploy/web/done").data(r#"{"version": "1.4"}"#).key("deploy-1.4");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Emission(v1::EmitRequest);

/// An event that the cluster has stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Emitted {
    /// Its place in the log.
    pub seq: u64,
    /// An earlier emission with the same key made it.
    pub existing: bool,
}

impl Emission {
    /// An event whose data is `{}`. The tag is segments joined by `/`, and cannot begin as the system's own do.
    pub fn new(tag: impl Into<String>) -> Emission {
        Emission(v1::EmitRequest { tag: tag.into(), ..Default::default() })
    }

    /// Its data, as JSON text of at most 512 KiB. A `serde_json::Value` will do.
    pub fn data(self, json: impl ToString) -> Emission {
        Emission(v1::EmitRequest { data: json.to_string(), ..self.0 })
    }

    /// For a day, a user's emissions with one key make one event. Other content is an [`Error::Conflict`].
    pub fn key(self, key: impl Into<String>) -> Emission {
        Emission(v1::EmitRequest { key: key.into(), ..self.0 })
    }

    /// The run whose job emits it, from `LEASEHAND_RUN`. That lets the cluster stop a rule that triggers itself.
    pub fn cause(self, run: RunId) -> Emission {
        Emission(v1::EmitRequest { cause: run.to_wire(), ..self.0 })
    }
}

impl From<&str> for Emission {
    fn from(tag: &str) -> Emission {
        Emission::new(tag)
    }
}

impl Client {
    /// Adds an event. With a [key](Emission::key), it is safe to call again even after [`Error::InDoubt`].
    pub async fn emit(&self, emission: impl Into<Emission>) -> Result<Emitted> {
        let request = v1::EmitRequest { request_id: request_id(), ..emission.into().0 };
        leasehand_types::Event::checked_data(&request.data).map_err(|refusal| Error::Invalid(refusal.message))?;
        let v1::EmitResponse { seq, existing } = self.session.unary(Effect::Change, request, rpc!(events.emit)).await?;
        Ok(Emitted { seq, existing })
    }
}
