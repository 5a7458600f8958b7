//! Secrets: what admins see of them, and the forms in which a value travels.

use std::fmt;

use bytes::Bytes;

use crate::admission::{clipped, ensure};
use crate::api::user::parse_host_limit;
use crate::limits::{MAX_JOB_SECRETS, MAX_LIMIT_BYTES, MAX_SECRET_BYTES, MAX_SECRET_USERS, MIN_SECRET_BYTES};
use crate::syntax::{MAX_NAME, check_name, format_size};
use crate::{Action, Refusal, Step, Timestamp};

exhaustive! {
    /// A value that jobs can be given. No call returns the value.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Secret {
        /// Its name.
        pub name: String,
        /// A target of names and labels for the hosts that may get it, or empty for every host.
        pub hosts: String,
        /// The users whose runs may have it, or empty for every user who has no limit on hosts or accounts.
        pub users: Vec<String>,
        /// Who last set it.
        pub set_by: String,
        /// When.
        pub set_at: Timestamp,
        /// The leader's key does not decrypt it, so it must be set again.
        pub unreadable: bool,
    }
}

exhaustive! {
    /// Where a secret may go. A limit that is not given stays as it was, and a new secret has none.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct SecretSpec {
        /// Replaces [`Secret::hosts`]. `all` lifts that limit.
        pub hosts: Option<String>,
        /// Replaces [`Secret::users`]. An empty list goes back to the default.
        pub users: Option<Vec<String>>,
    }
}

/// A secret's value in the clear. `Debug` does not show it.
#[derive(Clone, Default, PartialEq)]
pub struct Plaintext(pub Bytes);

/// A secret's value as a controller encrypted it. The model only carries it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sealed {
    pub key_id: String,
    pub nonce: Bytes,
    /// As long as the value.
    pub ciphertext: Bytes,
    pub tag: Bytes,
}

/// A secret on its way to one attempt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delivery {
    pub variable: String,
    pub name: String,
    /// As far as the controller that holds the host's stream.
    pub sealed: Option<Sealed>,
    /// From there on. It stays empty if that controller cannot decrypt it.
    pub value: Plaintext,
}

impl fmt::Debug for Plaintext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Plaintext(..)")
    }
}

impl Plaintext {
    /// Refuses a value that no job could be given, or that could not be masked. No message quotes any of it.
    pub fn check(&self) -> Result<(), Refusal> {
        ensure(self.0.len() <= MAX_SECRET_BYTES, || {
            format!("the value is too large; the limit is {}", format_size(MAX_SECRET_BYTES as u64))
        })?;
        ensure(!self.0.contains(&0), || {
            "the value holds a NUL byte, which no variable can; save text as UTF-8, and anything else as base64".into()
        })?;
        ensure(!self.0.trim_ascii().is_empty(), || "the value is empty".into())?;
        ensure(self.0.trim_ascii().len() >= MIN_SECRET_BYTES, || {
            format!("the value is shorter than {MIN_SECRET_BYTES} bytes, so masking it in output would give it away")
        })
    }
}

impl SecretSpec {
    /// Checks it, and gives it the form to store. Blank text is an error, since taking it as none would lift a limit.
    #[doc(hidden)]
    pub fn checked(mut self) -> Result<SecretSpec, Refusal> {
        if let Some(hosts) = &mut self.hosts {
            let target = parse_host_limit(hosts)?;
            *hosts = if hosts.trim().eq_ignore_ascii_case("all") { String::new() } else { target.to_string() };
            ensure(hosts.len() <= MAX_LIMIT_BYTES, || {
                format!("--hosts is longer than the limit of {}; use a label", format_size(MAX_LIMIT_BYTES as u64))
            })?;
        }
        if let Some(users) = &mut self.users {
            ensure(users.len() <= MAX_SECRET_USERS, || format!("a secret may name {MAX_SECRET_USERS} users"))?;
            for user in users.iter_mut() {
                *user = user.trim().to_ascii_lowercase();
                crate::syntax::check_user_name("user", user)?;
            }
            users.sort();
            users.dedup();
        }
        Ok(self)
    }
}

/// Checks one entry of a step's `secrets`.
pub fn check_entry(variable: &str, name: &str) -> Result<(), Refusal> {
    ensure((1..=MAX_NAME).contains(&variable.len()) && !variable.contains(['=', '\0']), || {
        format!("{:?} cannot name the variable of a secret", clipped(variable, 60))
    })?;
    ensure(!variable.starts_with("LEASEHAND_"), || {
        format!("{variable:?} cannot hold a secret: variables that start with LEASEHAND_ are Leasehand's own")
    })?;
    ensure(!crate::template::is_template(name), || {
        "a secret's name is never a template, so that no input or event can choose one".into()
    })?;
    Ok(check_name("secret", name)?)
}

impl Step {
    pub(crate) fn check_secrets(&self) -> Result<(), Refusal> {
        // Masking would damage the files of a fetch, and a session's streams do not pass through it.
        let runs_program = !matches!(self.action, Action::Sync(_) | Action::Fetch(_) | Action::Ssh(_));
        ensure(runs_program || self.secrets.is_empty(), || "a sync, a fetch or a session takes no secrets".into())?;
        ensure(self.secrets.len() <= MAX_JOB_SECRETS, || format!("a job may have {MAX_JOB_SECRETS} secrets"))?;
        self.secrets.iter().try_for_each(|(variable, name)| {
            check_entry(variable, name)?;
            ensure(!self.env.contains_key(variable), || format!("variable {variable:?} has both a value and a secret"))
        })
    }
}
