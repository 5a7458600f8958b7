//! The join token: one word that lets a host enrol, and tells it which CA to believe.

use std::fmt;
use std::str::FromStr;

use crate::fingerprint;

const PREFIX: &str = "lh1";
const ID_DIGITS: usize = 12;
const SECRET_DIGITS: usize = 32;
const CA_DIGITS: usize = 64;
const LENGTH: usize = PREFIX.len() + ID_DIGITS + SECRET_DIGITS + CA_DIGITS + 3;

/// A join token, written `lh1_ID_SECRET_CA`. Its `Debug` form leaves out the secret.
#[derive(Clone, PartialEq, Eq)]
pub struct JoinToken {
    /// The public name under which it is listed and revoked.
    pub id: String,
    /// What proves the right to enrol. Controllers keep only its hash.
    pub secret: String,
    /// The SHA-256 of the CA's certificate in DER, in hex.
    pub ca: String,
}

/// Some text is not a join token. No message repeats the text, which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// It does not begin like one.
    #[error("this is not a join token, which starts with `{PREFIX}_`; make one with `leasehand token create`")]
    NotAToken,
    /// It has a later version's prefix.
    #[error("this join token was made by a newer release; upgrade Leasehand on this machine")]
    Newer,
    /// It has only this many characters.
    #[error("the join token is cut short: it has {0} of its {LENGTH} characters; copy all of it")]
    Truncated(usize),
    /// It has stray characters.
    #[error(
        "the join token is garbled: it should be one word of {LENGTH} letters, digits and underscores; copy it again"
    )]
    Garbled,
}

impl JoinToken {
    /// Makes a token with a 128-bit secret for the CA that has this fingerprint.
    ///
    /// # Panics
    /// If the operating system has no randomness to give.
    pub fn generate(ca: &str) -> Self {
        let mut random = [0; (ID_DIGITS + SECRET_DIGITS) / 2];
        aws_lc_rs::rand::fill(&mut random).expect("the system's random source works");
        let (id, secret) = random.split_at(ID_DIGITS / 2);
        Self { id: hex::encode(id), secret: hex::encode(secret), ca: ca.into() }
    }

    /// What a controller stores in place of the secret: its [`fingerprint`].
    pub fn secret_hash(&self) -> String {
        fingerprint(self.secret.as_bytes())
    }
}

impl FromStr for JoinToken {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let text = text.trim_start_matches('\u{feff}').trim().to_ascii_lowercase();
        let parts: Vec<_> = text.splitn(4, '_').collect();
        if parts[0] != PREFIX {
            let version = parts[0].strip_prefix("lh").and_then(|number| number.parse::<u32>().ok());
            return Err(if version > Some(1) { TokenError::Newer } else { TokenError::NotAToken });
        }
        let is_hex = |part: &str, digits| part.len() == digits && part.bytes().all(|b| b.is_ascii_hexdigit());
        match parts[1..] {
            [id, secret, ca] if is_hex(id, ID_DIGITS) && is_hex(secret, SECRET_DIGITS) && is_hex(ca, CA_DIGITS) => {
                Ok(Self { id: id.into(), secret: secret.into(), ca: ca.into() })
            }
            _ if text.len() < LENGTH => Err(TokenError::Truncated(text.len())),
            _ => Err(TokenError::Garbled),
        }
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}_{}_{}_{}", self.id, self.secret, self.ca)
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinToken").field("id", &self.id).field("ca", &self.ca).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_pasted_and_keeps_its_secret_out_of_logs() {
        let token = JoinToken::generate(&fingerprint(b"ca"));
        assert_eq!(format!("\u{feff} {token}\r\n").parse(), Ok(token.clone()));
        assert!(!format!("{token:?}").contains(&token.secret));
    }

    #[test]
    fn each_way_of_spoiling_a_token_has_its_own_error() {
        let text = JoinToken::generate(&fingerprint(b"ca")).to_string();
        for length in PREFIX.len()..text.len() {
            assert_eq!(text[..length].parse::<JoinToken>(), Err(TokenError::Truncated(length)));
        }
        assert_eq!(format!("{text}.").parse::<JoinToken>(), Err(TokenError::Garbled));
        assert_eq!(text.replace("lh1", "lh2").parse::<JoinToken>(), Err(TokenError::Newer));
        assert_eq!("".parse::<JoinToken>(), Err(TokenError::NotAToken));
    }
}
