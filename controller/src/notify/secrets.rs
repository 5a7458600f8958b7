//! Decrypts a notifier's secrets for one attempt, and keeps them out of what is said about that attempt.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use leasehand_model::notify::SendError;
use leasehand_model::records::{NotifierRecord, SecretRecord};

use crate::leadership::LeaderHandle;
use crate::node::Node;

/// Any piece of a secret of this length is masked, since a receiver may quote only a part, such as a URL's path.
const PIECE_BYTES: usize = 8;

/// Values by the names of their secrets.
pub struct Secrets(BTreeMap<String, String>);

impl Secrets {
    /// The leader is asked each time, so that a retry has the value that was set since the last.
    pub async fn open(node: &Node, leader: &LeaderHandle, record: Arc<NotifierRecord>) -> Result<Secrets, SendError> {
        let mut values = BTreeMap::new();
        if record.notifier.receiver.secrets().next().is_none() {
            return Ok(Secrets(values));
        }
        let stored = leader.read(move |view| view.secrets_of_notifier(&record)).await.map_err(SendError::failed)?;
        for SecretRecord { secret, sealed } in stored.map_err(SendError::failed)? {
            let opened = node.authority.vault().open(&secret.name, &sealed);
            let value =
                opened.map_err(|why| SendError::failed(format!("cannot decrypt secret {}: {why}", secret.name)))?;
            // A value that came from a file may have a byte order mark and a line end.
            let text = String::from_utf8_lossy(&value.0);
            values.insert(secret.name, text.trim_start_matches('\u{feff}').trim().to_owned());
        }
        Ok(Secrets(values))
    }

    /// Empty for the empty name.
    pub fn value(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// The text on one line, with `***` for whatever it shares with a secret.
    pub fn mask(&self, text: &str) -> String {
        let mut is_secret = vec![false; text.len()];
        for value in self.0.values().filter(|value| !value.is_empty()) {
            let length = PIECE_BYTES.min(value.len());
            let pieces = HashSet::<_>::from_iter(value.as_bytes().windows(length));
            for (at, _) in text.as_bytes().windows(length).enumerate().filter(|(_, piece)| pieces.contains(piece)) {
                is_secret[at..at + length].fill(true);
            }
        }
        let mut masked = String::new();
        for (at, c) in text.char_indices() {
            if !is_secret[at] {
                masked.push(if c.is_control() { ' ' } else { c });
            } else if !masked.ends_with("***") {
                masked += "***";
            }
        }
        masked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_secret_is_masked_too() {
        let secrets = [("url", "http://127.0.0.1:9/services/T01/hunter2x"), ("pin", "4711")];
        let secrets = Secrets(secrets.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
        assert_eq!(secrets.mask("404: no /services/T01/hunter2x\nfor 4711, é"), "404: no *** for ***, é");
    }
}
