//! Who a certificate says that its holder is.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest;
use x509_parser::time::ASN1Time;
use x509_parser::x509::AttributeTypeAndValue;

use crate::CredentialsError;

/// How long before its issue a certificate becomes valid, so that a peer with a slow clock accepts it.
pub const BACKDATE: Duration = Duration::from_secs(24 * 60 * 60);

/// What kind of party holds a certificate. It is the subject's organisational unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// An enrolled agent.
    Host,
    /// A person or program that uses the API.
    User,
    /// A controller of the cluster.
    Controller,
    /// A running playbook. Its name is the id of its attempt.
    Play,
}

impl Kind {
    /// The kind that [`as_str`](Self::as_str) gives this word for.
    pub fn from_word(word: &str) -> Option<Kind> {
        [Kind::Host, Kind::User, Kind::Controller, Kind::Play].into_iter().find(|kind| kind.as_str() == word)
    }

    /// The word that stands in the certificate.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::User => "user",
            Self::Controller => "controller",
            Self::Play => "play",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The holder of a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// What kind of party it is.
    pub kind: Kind,
    /// The subject's common name.
    pub name: String,
    /// The fingerprint of the holder's key, which renewals keep.
    pub key: String,
    /// Stands for the list of CAs that came with it. It is the subject's organisation.
    pub trust: String,
    /// When it was really issued: [`BACKDATE`] after it became valid.
    pub issued: SystemTime,
    /// When it stops being valid.
    pub expires: SystemTime,
}

impl Identity {
    /// Reads a DER certificate. This does not verify it; the TLS handshake does.
    pub fn from_der(certificate: &[u8]) -> Result<Self, CredentialsError> {
        let invalid = |why: &str| CredentialsError::Invalid(format!("the certificate {why}"));
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(|_| invalid("is not X.509"))?;
        let unit = only(parsed.subject().iter_organizational_unit());
        let kind = unit.and_then(Kind::from_word);
        Ok(Self {
            kind: kind.ok_or_else(|| invalid("is not that of a Leasehand host, user or controller"))?,
            name: only(parsed.subject().iter_common_name()).ok_or_else(|| invalid("has no single name"))?.into(),
            key: fingerprint(parsed.public_key().raw),
            trust: only(parsed.subject().iter_organization()).unwrap_or_default().into(),
            issued: system_time(parsed.validity().not_before) + BACKDATE,
            expires: system_time(parsed.validity().not_after),
        })
    }
}

/// The SHA-256 of some bytes in lower-case hex: the form in which keys, CAs and token secrets are compared.
pub fn fingerprint(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

fn only<'a>(mut values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> Option<&'a str> {
    values.next().filter(|_| values.next().is_none())?.as_str().ok()
}

fn system_time(time: ASN1Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}
