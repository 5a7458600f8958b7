//! The proto forms of secrets, and a `Debug` that hides the value for the two messages that carry one.

use std::fmt;

use bytes::Bytes;
use leasehand_types::records::SecretRecord;
use leasehand_types::secret::{Delivery, Plaintext, Sealed};
use leasehand_types::{Secret, SecretSpec};

use super::{Wire, WireError};
use crate::v1;

message!(sdk Secret => v1::Secret { name, hosts, users, set_by, set_at = set_at_ms, unreadable });
message!(sdk SecretSpec => v1::SecretSpec { hosts, users });
message!(SecretRecord => v1::SecretRecord { secret, sealed });
message!(Sealed => v1::Sealed { key_id, nonce, ciphertext, tag });
message!(Delivery => v1::Delivery { variable, name, sealed, value });

impl Wire<v1::UserNames> for Vec<String> {
    fn to_wire(self) -> v1::UserNames {
        v1::UserNames { names: self }
    }

    fn from_wire(wire: v1::UserNames) -> Result<Self, WireError> {
        Ok(wire.names)
    }
}

impl Wire<Bytes> for Plaintext {
    fn to_wire(self) -> Bytes {
        self.0
    }

    fn from_wire(wire: Bytes) -> Result<Self, WireError> {
        Ok(Plaintext(wire))
    }
}

impl fmt::Debug for v1::Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery").field("variable", &self.variable).field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for v1::SetSecretRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetSecretRequest").field("name", &self.name).field("spec", &self.spec).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use leasehand_types::link::Start;

    use super::*;

    #[test]
    fn debug_output_shows_a_secrets_name_and_never_its_value() {
        let shown = |value: &'static str| {
            let delivery = Delivery { name: "db".into(), value: Plaintext(value.into()), ..Default::default() };
            let start = Start { secrets: vec![delivery], ..Default::default() };
            let request = v1::SetSecretRequest { name: "db".into(), value: value.into(), spec: None };
            [format!("{start:?}"), format!("{:?}", Wire::<v1::Start>::to_wire(start)), format!("{request:?}")]
        };
        assert_eq!(shown("hunter2"), shown("another value"));
        assert!(shown("hunter2").iter().all(|text| text.contains("\"db\"")));
    }
}
