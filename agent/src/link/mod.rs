//! Keeps the agent attached to some controller, whatever happens to the last one.

mod session;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use leasehand_model::HostName;
use leasehand_transport::{Backoff, Credentials, DialError, Proxy, Trust, explain, files, jitter};
use tonic::transport::Channel;
use tonic::{Code, Status};

use self::session::{Disconnect, Ended, Session};
use crate::address_book::AddressBook;
use crate::bulk::BulkRouter;
use crate::error::Fatal;
use crate::facts::{self, Facts};
use crate::identity::{self, Identity};
use crate::manager::AttemptManager;
use crate::relay::Relay;
use crate::{Args, clock};

/// The wait after a refusal that only an admin, or the end of another agent's epoch, can lift.
const REFUSED_WAIT: Duration = Duration::from_secs(2);
/// A link that lasted this long was a success, and the next one is tried at once.
const STABLE_AFTER: Duration = Duration::from_millis(500);

/// The reconnect loop: it dials a controller, runs one [`Session`] until that ends, and dials again.
///
/// Call [`ControlLink::prepare`] and then [`ControlLink::serve`], which returns only on a fatal error. Unreachable
/// controllers and refused attaches are retried for ever. It drives the attempt manager throughout, so results are
/// collected between sessions too.
pub struct ControlLink {
    dir: PathBuf,
    token: Option<String>,
    identity: Identity,
    address_book: AddressBook,
    backoff: Backoff,
    relay: Option<Relay>,
    /// The last refusal that was logged and, where that could help, answered with a renewal. A repeat needs neither.
    refusal: Option<String>,
}

impl ControlLink {
    /// Enrols, unless this host has.
    pub async fn prepare(dir: PathBuf, args: &Args, proxy: Proxy, relay: Option<Relay>) -> Result<ControlLink, Fatal> {
        let token = args.token.clone().filter(|token| !token.trim().is_empty());
        let holds_token = |file: &&PathBuf| {
            token
                .as_ref()
                .is_some_and(|token| std::fs::read_to_string(file).is_ok_and(|text| text.contains(token.trim())))
        };
        let config = args.config.as_ref().filter(holds_token).and_then(|file| files::exposure(file));
        for warning in config.into_iter().chain(Credentials::exposure(&dir)) {
            tracing::warn!("{warning}");
        }
        let mut address_book = AddressBook::new(args.controller.clone());
        let identity = match Identity::load(&dir, &proxy)? {
            Some(identity) => identity,
            None if address_book.len() == 0 => return Err(Fatal::NoController),
            None => {
                let name = args.name.clone().map_or_else(|| facts::host_name().parse(), Ok).map_err(Fatal::BadName)?;
                let token = token.as_ref().ok_or(Fatal::NoToken)?;
                Identity::new(identity::enrol(&dir, token, &name, &mut address_book, &proxy).await?, &proxy)
            }
        };
        let own = identity.credentials();
        if let Some(name) = args.name.as_ref().filter(|name| name.as_str() != own.identity().name) {
            tracing::warn!("ignoring --name {name}: {} is enrolled as {}", dir.display(), own.identity().name);
        }
        address_book.learn(identity.addresses());
        if address_book.len() == 0 {
            return Err(Fatal::NoController);
        }
        Ok(ControlLink { dir, token, identity, backoff: address_book.backoff(), address_book, relay, refusal: None })
    }

    pub async fn serve(mut self, manager: &mut AttemptManager, slots: u32, facts: &Facts) -> Result<Infallible, Fatal> {
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(self.identity.keep_saved(self.dir.clone()));
        let mut refused = false;
        loop {
            let (address, channel) = manager.run_until(self.connect()).await??;
            let began = clock::now();
            let (bulk, name) = (manager.context.bulk.clone(), self.name()?);
            let session =
                Session::open(manager, &self.identity, self.address_book.given(), &address, channel, slots, facts);
            let Ended { disconnect, lease, redial_within } = tokio::select! {
                ended = session.run() => ended?,
                never = self.update_relay(&address, name, refused.then_some(&bulk)) => match never {},
            };
            refused = matches!(disconnect, Disconnect::Refused(_)) || (refused && lease.is_none());
            if let Some(relay) = self.relay.as_ref().filter(|_| refused) {
                relay.halt();
            }
            if let Some(lease) = lease {
                self.address_book.record_attach(lease);
                self.refusal = None;
                if clock::now().since(began) >= STABLE_AFTER {
                    self.backoff = self.address_book.backoff();
                }
            }
            self.address_book.learn(self.identity.addresses());
            self.address_book.demote(&address);
            manager.run_until(self.recover(&address, disconnect)).await??;
            // A relay's pause would come out of the leases of the hosts behind it, which pause by themselves.
            if self.relay.is_none() && !redial_within.is_zero() {
                manager.run_until(tokio::time::sleep(jitter(redial_within))).await?;
            }
        }
    }

    /// Points the relay at the controller that this agent is connected to.
    ///
    /// An agent that is being refused goes from one controller to the next, and each move would cut off the hosts
    /// behind its relay. Such an agent passes `until_attached`, and the relay moves only once an attach has succeeded.
    async fn update_relay(&self, address: &str, name: HostName, until_attached: Option<&BulkRouter>) -> Infallible {
        if let Some(relay) = &self.relay {
            if let Some(bulk) = until_attached {
                bulk.route().await;
            }
            relay.follow(address, name);
        }
        std::future::pending().await
    }

    async fn connect(&mut self) -> Result<(String, Channel), Fatal> {
        let is_ours = |_: &str, error: &DialError| {
            matches!(error, DialError::OwnCertificateExpired { .. } | DialError::OwnCertificateRefused { .. })
        };
        loop {
            tokio::time::sleep(self.backoff.next_delay()).await;
            let mut dialer = self.identity.dialer(Trust::Mutual(&self.identity.credentials()))?;
            if self.relay.is_some() {
                dialer = dialer.with_hop(self.name()?);
            }
            match self.address_book.dial(&dialer, is_ours).await {
                (address, Ok(channel)) => return Ok((address, channel)),
                (address, Err(error)) => {
                    self.address_book.demote(&address);
                    if let Err(status) = self.restore_identity(&address).await? {
                        self.address_book
                            .warn_once(&address, format!("{error}, and renewing it failed: {}", explain(&status)));
                        tokio::time::sleep(REFUSED_WAIT).await;
                    }
                }
            }
        }
    }

    async fn recover(&mut self, address: &str, disconnect: Disconnect) -> Result<(), Fatal> {
        let status = match disconnect {
            Disconnect::Refused(status) => status,
            Disconnect::Broken(why) => {
                self.address_book.warn_once(address, format!("lost the link to {address}: {why}"));
                return Ok(());
            }
        };
        let reason = explain(&status);
        if self.refusal.as_ref() != Some(&reason) || status.code() != Code::PermissionDenied {
            if self.refusal.as_ref() != Some(&reason) {
                tracing::warn!("{address} refuses this agent: {reason}; still trying");
            }
            // A refusal does not say whether the host was removed, revoked or is in conflict. The answer to a renewal
            // does, and a removed host with a token then enrols again. If no controller could answer, the refusal is
            // not remembered, so that the next one is examined again.
            let inconclusive = (status.code() != Code::PermissionDenied || self.token.is_some())
                && self.restore_identity(address).await?.is_err_and(|status| status.code() == Code::Unavailable);
            self.refusal = if inconclusive { None } else { Some(reason) };
        }
        // The backoff adds its jitter to this.
        tokio::time::sleep(REFUSED_WAIT / 2).await;
        Ok(())
    }

    /// Renews the certificate, or enrols again if the controllers no longer know this host and there is a token.
    async fn restore_identity(&mut self, address: &str) -> Result<Result<(), Status>, Fatal> {
        match (self.identity.renew(address).await, &self.token) {
            (Err(status), Some(token)) if matches!(status.code(), Code::NotFound | Code::Unauthenticated) => {
                tracing::warn!("{}; enrolling again", explain(&status));
                let name = self.name()?;
                let proxy = self.identity.proxy();
                self.identity.replace(identity::enrol(&self.dir, token, &name, &mut self.address_book, proxy).await?);
                Ok(Ok(()))
            }
            (renewed, _) => Ok(renewed),
        }
    }

    fn name(&self) -> Result<HostName, Fatal> {
        self.identity.credentials().identity().name.parse().map_err(Fatal::BadName)
    }
}
