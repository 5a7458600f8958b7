//! The settings of a connection, and their defaults.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::syntax::parse_duration;
use leasehand_transport::{DEFAULT_PORT, parse_address};

use crate::profile::Profile;
use crate::session::{Patience, Session};
use crate::{Client, Error, Result, Ssh, SshInput, SshOutput};

const DEFAULT_PATIENCE: Patience = Patience { calls: Duration::from_secs(15), streams: Duration::from_secs(60) };

/// Describes a connection. [`Client::builder`] makes one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientBuilder {
    profile: Option<PathBuf>,
    controllers: Vec<String>,
    patience: Option<Duration>,
}

impl ClientBuilder {
    /// The directory that holds the user's key and certificate.
    ///
    /// The default is `LEASEHAND_PROFILE`, then [`default_profile`](crate::default_profile) if that holds a profile,
    /// then [`dev_profile`](crate::dev_profile). The certificate renews itself, and is saved there if it can be.
    pub fn profile(mut self, dir: impl Into<PathBuf>) -> Self {
        self.profile = Some(dir.into());
        self
    }

    /// The controllers to try first, each as `HOST` or `HOST:PORT`.
    ///
    /// The default is `LEASEHAND_CONTROLLER`, a list with commas, and then the profile's own list. Only in the last
    /// case are the other controllers that the client learns of remembered in the profile.
    pub fn controllers(mut self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.controllers = addresses.into_iter().map(Into::into).collect();
        self
    }

    /// How long to keep trying while no controller serves.
    ///
    /// The default is `LEASEHAND_PATIENCE`, such as `2m`, and then 15 s for a call and 60 s for a stream.
    /// A change that may have been applied is repeated for 45 s at most, while the cluster still knows it as a repeat.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Reads the profile and connects. If no controller can be dialled, this fails in about 2 s.
    pub async fn connect(self) -> Result<Client> {
        let session = self.session()?;
        session.first_contact().await?;
        Ok(Client { session: Arc::new(session) })
    }

    /// Does what [`Client::ssh`] does, without first making a connection that the session would not use.
    pub async fn ssh(self, ssh: Ssh) -> Result<(SshInput, SshOutput)> {
        ssh.open(&self.session()?).await
    }

    fn session(self) -> Result<Session> {
        let named = env::var_os("LEASEHAND_PROFILE").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let profile = Profile::open(self.profile.or(named))?;
        let mut addresses = parse_addresses(&self.controllers).map_err(Error::Invalid)?;
        if addresses.is_empty() {
            addresses = parse_addresses(env::var("LEASEHAND_CONTROLLER").ok().as_slice())
                .map_err(|problem| Error::Invalid(format!("LEASEHAND_CONTROLLER: {problem}")))?;
        }
        let remember = addresses.is_empty();
        if remember {
            addresses = parse_addresses(&profile.credentials().controllers)
                .map_err(|problem| Error::Profile(format!("in the profile {}: {problem}", profile.dir().display())))?;
        }
        if addresses.is_empty() {
            addresses.push(format!("127.0.0.1:{DEFAULT_PORT}"));
        }
        let patience = self.patience.map(Ok).or_else(patience_from_environment).transpose()?;
        let patience = patience.map_or(DEFAULT_PATIENCE, |limit| Patience { calls: limit, streams: limit });
        Ok(Session::new(profile, addresses, remember, patience))
    }
}

fn patience_from_environment() -> Option<Result<Duration>> {
    let text = env::var("LEASEHAND_PATIENCE").ok().filter(|text| !text.is_empty())?;
    Some(parse_duration(&text).map_err(|problem| Error::Invalid(format!("LEASEHAND_PATIENCE: {problem}"))))
}

fn parse_addresses(lists: &[String]) -> Result<Vec<String>, String> {
    let given = lists.iter().flat_map(|list| list.split(',')).filter(|text| !text.trim().is_empty());
    given.map(|text| parse_address(text).map_err(|error| error.to_string())).collect()
}
