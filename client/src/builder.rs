//! The settings of a connection, and their defaults.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use leasehand_transport::{DEFAULT_PORT, LoginLink, Proxy, ProxyError, parse_address};
use leasehand_types::syntax::parse_duration;

use crate::profile::Profile;
use crate::session::{Patience, Session};
use crate::{Client, Error, Result, SignIn, Ssh, SshInput, SshOutput, Tunnel, TunnelSession};

const DEFAULT_PATIENCE: Patience = Patience { calls: Duration::from_secs(15), streams: Duration::from_secs(60) };

/// Describes a connection. [`Client::builder`] makes one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientBuilder {
    profile: Option<PathBuf>,
    controllers: Vec<String>,
    /// Whether `controllers` stand in for the profile's list, which is then neither read nor written.
    exact: bool,
    patience: Option<Duration>,
    proxy: Option<Result<Proxy, ProxyError>>,
}

impl ClientBuilder {
    /// The directory that holds the user's key and certificate.
    ///
    /// The default is `LEASEHAND_PROFILE`, then `leasehand` in `$XDG_CONFIG_HOME` or `~/.config`, then the profile of
    /// a running `leasehand dev`. The certificate renews itself, and is saved there if it can be.
    pub fn profile(mut self, dir: impl Into<PathBuf>) -> Self {
        self.profile = Some(dir.into());
        self
    }

    /// The controllers to begin with, each as `HOST` or `HOST:PORT`. The profile's list is neither read nor written.
    ///
    /// The default is those in `LEASEHAND_CONTROLLER`, a list with commas, and then the profile's, unless that list
    /// names none of them. The controllers that are learnt of are then remembered in the profile.
    pub fn controllers(self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let preferred = self.prefer(addresses);
        Self { exact: !preferred.controllers.is_empty(), ..preferred }
    }

    /// The controllers to try first. The one that answers, and those that it names, are remembered in the profile.
    ///
    /// The profile's others are tried next, but only if it lists one of these: an unknown address may be another
    /// cluster's, and work that was meant for that one must not land here.
    #[doc(hidden)]
    pub fn prefer(self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { controllers: addresses.into_iter().map(Into::into).collect(), exact: false, ..self }
    }

    /// How long to keep trying while no controller serves.
    ///
    /// The default is `LEASEHAND_PATIENCE`, such as `2m`, and then 15 s for a call and 60 s for a stream.
    /// A change that may have been applied is repeated for 45 s at most, while the cluster still knows it as a repeat.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// An HTTP proxy to dial through: `http://[USER:PASSWORD@]HOST:PORT`, `env` for `HTTPS_PROXY` and `NO_PROXY`, or `none`.
    ///
    /// The default is `LEASEHAND_PROXY`, and then none.
    pub fn proxy(mut self, proxy: impl AsRef<str>) -> Self {
        self.proxy = Some(Proxy::parse(proxy.as_ref()));
        self
    }

    /// Reads the profile and connects. If no controller can be dialled, this fails about 2 s after their names are resolved.
    pub async fn connect(self) -> Result<Client> {
        let session = self.session()?;
        session.first_contact().await?;
        Ok(Client { session: Arc::new(session) })
    }

    /// Does what [`Client::ssh`] does, without first making a connection that the session would not use.
    #[doc(hidden)]
    pub async fn ssh(self, ssh: Ssh) -> Result<(SshInput, SshOutput)> {
        ssh.open(&self.session()?).await
    }

    /// The same for [`Client::tunnel`].
    #[doc(hidden)]
    pub async fn tunnel(self, ssh: Ssh, destinations: Vec<String>) -> Result<(Tunnel, TunnelSession)> {
        crate::tunnel::open(&self.session()?, ssh, destinations).await
    }

    /// Prepares to sign in with the issuer of a [link](crate::IssuerStatus::link), which takes the place of a profile. The
    /// controllers that are named here are tried before the link's.
    pub fn sign_in(self, link: &str) -> Result<SignIn> {
        let mut link = link.parse::<LoginLink>().map_err(|problem| Error::Invalid(problem.to_string()))?;
        let named = self.addresses()?;
        link.controllers.retain(|address| !self.exact && !named.contains(address));
        link.controllers.splice(..0, named);
        let (patience, proxy) = self.dialling()?;
        Ok(SignIn::new(link, patience, proxy))
    }

    fn session(self) -> Result<Session> {
        let profile = Profile::open(self.profile.clone().or_else(crate::profile::named_profile))?;
        let mut addresses = self.addresses()?;
        let remember = !self.exact || addresses.is_empty();
        match parse_addresses(&profile.credentials().controllers) {
            Ok(mut known) if remember && (addresses.is_empty() || addresses.iter().any(|one| known.contains(one))) => {
                known.retain(|address| !addresses.contains(address));
                addresses.extend(known);
            }
            Err(problem) if addresses.is_empty() => {
                return Err(Error::Profile(format!("in the profile {}: {problem}", profile.place())));
            }
            _ => {}
        }
        if addresses.is_empty() {
            addresses.push(format!("127.0.0.1:{DEFAULT_PORT}"));
        }
        let (patience, proxy) = self.dialling()?;
        Ok(Session::new(profile, addresses, remember, patience, proxy))
    }

    fn addresses(&self) -> Result<Vec<String>> {
        match parse_addresses(&self.controllers).map_err(Error::Invalid)? {
            given if !given.is_empty() => Ok(given),
            _ => parse_addresses(env::var("LEASEHAND_CONTROLLER").ok().as_slice())
                .map_err(|problem| Error::Invalid(format!("LEASEHAND_CONTROLLER: {problem}"))),
        }
    }

    fn dialling(self) -> Result<(Patience, Proxy)> {
        let patience = self.patience.map(Ok).or_else(patience_from_environment).transpose()?;
        let patience = patience.map_or(DEFAULT_PATIENCE, |limit| Patience { calls: limit, streams: limit });
        let proxy = match self.proxy {
            Some(given) => given.map_err(|problem| Error::Invalid(problem.to_string()))?,
            None => Proxy::parse(&env::var("LEASEHAND_PROXY").unwrap_or_default())
                .map_err(|problem| Error::Invalid(format!("LEASEHAND_PROXY: {problem}")))?,
        };
        Ok((patience, proxy))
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
