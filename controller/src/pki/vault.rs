//! Encrypts and decrypts secrets, under a key that is derived from the cluster key.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use bytes::Bytes;
use leasehand_model::link::{Command, Order, Task};
use leasehand_model::secret::{Plaintext, Sealed};
use leasehand_tree::sync::digest_secrets;

/// The version of the scheme. Another one would give another key, and so another key id.
const SALT: &[u8] = b"leasehand secrets 1";

/// Encrypts secrets with AES-256-GCM. Every controller of a cluster derives the same key, so any can open what another
/// sealed. A value opens only under the name that it was sealed with.
pub struct Vault {
    key: LessSafeKey,
    key_id: String,
}

/// Why a sealed value stays sealed.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it was set under the key {theirs:?}, and this controller's cluster.key gives {ours:?}")]
    OtherKey { theirs: String, ours: String },
    #[error("its record is damaged")]
    Damaged,
}

impl Vault {
    pub(super) fn new(cluster_key: &[u8; 32]) -> Result<Vault, Unspecified> {
        let (root, mut id) = (Salt::new(HKDF_SHA256, SALT).extract(cluster_key), [0; 32]);
        root.expand(&[b"id".as_slice()], HKDF_SHA256)?.fill(&mut id)?;
        let key = UnboundKey::from(root.expand(&[b"key".as_slice()], &AES_256_GCM)?);
        Ok(Vault { key: LessSafeKey::new(key), key_id: hex::encode(&id[..8]) })
    }

    /// Encrypts a value under a random nonce. A repeated nonce would break GCM, but only an admin's `secret set` calls
    /// this, which is far too rare for a collision.
    pub fn seal(&self, name: &str, value: &Plaintext) -> Result<Sealed, Unspecified> {
        let (mut nonce, mut data) = ([0; NONCE_LEN], value.0.to_vec());
        aws_lc_rs::rand::fill(&mut nonce)?;
        let tag = self.key.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key(nonce),
            self.associated_data(name),
            &mut data,
        )?;
        let (nonce, tag) = (Bytes::copy_from_slice(&nonce), Bytes::copy_from_slice(tag.as_ref()));
        Ok(Sealed { key_id: self.key_id.clone(), nonce, ciphertext: data.into(), tag })
    }

    pub fn open(&self, name: &str, sealed: &Sealed) -> Result<Plaintext, Unreadable> {
        if sealed.key_id != self.key_id {
            return Err(Unreadable::OtherKey { theirs: sealed.key_id.clone(), ours: self.key_id.clone() });
        }
        let mut data = [&sealed.ciphertext[..], &sealed.tag[..]].concat();
        let nonce = Nonce::try_assume_unique_for_key(&sealed.nonce).map_err(|_| Unreadable::Damaged)?;
        let length = self
            .key
            .open_in_place(nonce, self.associated_data(name), &mut data)
            .map_err(|_| Unreadable::Damaged)?
            .len();
        data.truncate(length);
        Ok(Plaintext(data.into()))
    }

    /// Readies an order for its host. A secret that cannot be opened goes with no value, and the agent fails the attempt.
    pub fn open_order(&self, mut order: Order) -> Order {
        let Command::Start(start) = &mut order.command else { return order };
        for secret in &mut start.secrets {
            match self.open(&secret.name, &secret.sealed.take().unwrap_or_default()) {
                Ok(value) => secret.value = value,
                Err(why) => tracing::error!(attempt = %start.attempt, "cannot decrypt secret {}: {why}", secret.name),
            }
        }
        // A sync's secrets are only for its diff to mask, so their values go no further than this.
        if let Some(Task::Sync(sync)) = &mut start.task
            && sync.diff
        {
            let values = start.secrets.iter().map(|secret| &secret.value.0[..]);
            sync.secret_digests = digest_secrets(values, &fastrand::u128(..).to_be_bytes());
            start.secrets.retain(|secret| secret.value.0.is_empty());
        }
        order
    }

    /// Binds a ciphertext to its secret's name. Otherwise someone who can write to the store could copy it under
    /// another name, whose limits may be wider.
    fn associated_data(&self, name: &str) -> Aad<String> {
        Aad::from(format!("{}/{name}", self.key_id))
    }
}

#[cfg(test)]
mod tests {
    use leasehand_model::FileSync;
    use leasehand_model::link::Start;
    use leasehand_model::secret::Delivery;
    use leasehand_proto::{Wire, v1};
    use prost::Message;

    use super::*;

    #[test]
    fn the_order_for_a_diff_has_digests_and_no_value() {
        let (vault, mut sync) = (Vault::new(&[1; 32]).unwrap(), FileSync::default());
        sync.diff = true;
        let sealed = Some(vault.seal("db", &Plaintext("hunter2".into())).unwrap());
        let secrets = ["db", "unreadable"].map(|name| Delivery {
            name: name.into(),
            sealed: sealed.clone(),
            ..Default::default()
        });
        let start = Start { task: Some(Task::Sync(sync)), secrets: secrets.into(), ..Default::default() };
        let order =
            Order { epoch: Default::default(), term: Default::default(), command: Command::Start(start.into()) };
        let Command::Start(start) = vault.open_order(order).command else { panic!("it is no longer a start") };
        let Some(Task::Sync(sync)) = &start.task else { panic!("it is no longer a sync") };
        assert_eq!(v1::SecretDigests::decode(&sync.secret_digests[..]).unwrap().lines.len(), 1);
        // The agent fails a job for a secret with no value, so no diff is shown unmasked.
        assert_eq!(Vec::from_iter(start.secrets.iter().map(|secret| secret.name.as_str())), ["unreadable"]);
        let wire: v1::Start = (*start).to_wire();
        assert!(!wire.encode_to_vec().windows(7).any(|part| part == b"hunter2"));
    }

    #[test]
    fn a_value_opens_only_under_its_own_key_and_name_and_undamaged() {
        let (vault, value) = (Vault::new(&[1; 32]).unwrap(), Plaintext("hunter2".into()));
        let sealed = vault.seal("db", &value).unwrap();
        assert_eq!(vault.open("db", &sealed), Ok(value.clone()));
        assert_ne!(vault.seal("db", &value).unwrap().ciphertext, sealed.ciphertext);

        let other = Vault::new(&[2; 32]).unwrap();
        assert!(matches!(other.open("db", &sealed), Err(Unreadable::OtherKey { .. })));
        let relabelled = Sealed { key_id: other.key_id.clone(), ..sealed.clone() };
        assert_eq!(other.open("db", &relabelled), Err(Unreadable::Damaged));
        assert_eq!(vault.open("api", &sealed), Err(Unreadable::Damaged));
        for damaged in [
            Sealed { ciphertext: sealed.ciphertext.slice(1..), ..sealed.clone() },
            Sealed { nonce: Bytes::new(), ..sealed.clone() },
            Sealed { tag: Bytes::new(), ..sealed.clone() },
        ] {
            assert_eq!(vault.open("db", &damaged), Err(Unreadable::Damaged));
        }
    }

    /// Stored secrets depend on every detail of the scheme. These figures come from Python's `cryptography`.
    #[test]
    fn a_value_that_another_implementation_sealed_opens() {
        let bytes = |text| Bytes::from(hex::decode(text).unwrap());
        let sealed = Sealed {
            key_id: "7804b0a88b4bf2ef".into(),
            nonce: vec![7; NONCE_LEN].into(),
            ciphertext: bytes("1333f4fc3ae37b"),
            tag: bytes("ac7e1694dae59b8bcdf15e4bf0bd2a99"),
        };
        assert_eq!(Vault::new(&[1; 32]).unwrap().open("db", &sealed), Ok(Plaintext("hunter2".into())));
    }
}
