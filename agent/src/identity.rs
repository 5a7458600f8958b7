//! Who this host is to the controllers: enrolment, renewal, and what is remembered of them between starts.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::HostName;
use leasehand_proto::v1::enrolment_client::EnrolmentClient;
use leasehand_proto::v1::{EnrolRequest, RenewRequest};
use leasehand_transport::{
    Backoff, Credentials, CredentialsError, DialError, Dialer, JoinToken, PrivateKey, Proxy, Trust, explain, files,
    parse_address,
};
use tokio::sync::watch;
use tonic::{Code, Status};

use crate::address_book::{AddressBook, LearnedAddresses};
use crate::disk;
use crate::error::Fatal;

const RECEIPT_FILE: &str = "receipt";
const CALL_WAIT: Duration = Duration::from_secs(10);
const MAX_LEARNED: usize = 64;
/// Addresses that are kept although the latest list lacks them, since their controllers may only be restarting.
const MAX_FORMER: usize = 8;

/// The host's credentials, the way to the controllers and the receipt of the last attach. Clones share them.
///
/// A change takes effect in memory at once. It reaches the disk only while [`Identity::keep_saved`] is running, and a
/// failure to save is only logged, so a full disk does not detach the host.
#[derive(Clone)]
pub struct Identity {
    saved: watch::Sender<Saved>,
    proxy: Proxy,
}

#[derive(Clone)]
struct Saved {
    credentials: Credentials,
    receipt: Bytes,
    /// How many of the addresses, at the end of their list, are former ones. A restart forgets which are.
    former: usize,
}

impl Identity {
    /// Reads the identity in `dir`, if this host has one.
    pub fn load(dir: &Path, proxy: &Proxy) -> Result<Option<Identity>, Fatal> {
        let credentials = match Credentials::load(dir) {
            Err(CredentialsError::Missing(_)) => return Ok(None),
            other => other?,
        };
        let receipt = files::read(&dir.join(RECEIPT_FILE))?.and_then(|text| hex::decode(text.trim()).ok());
        let identity = Identity::new(credentials, proxy);
        identity.set_receipt(receipt.unwrap_or_default().into());
        Ok(Some(identity))
    }

    pub fn new(credentials: Credentials, proxy: &Proxy) -> Identity {
        let saved = watch::Sender::new(Saved { credentials, receipt: Bytes::new(), former: 0 });
        Identity { saved, proxy: proxy.clone() }
    }

    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    /// A dialer that goes through this host's proxy.
    pub fn dialer(&self, trust: Trust<'_>) -> Result<Dialer, CredentialsError> {
        Ok(Dialer::new(trust)?.with_proxy(self.proxy.clone()))
    }

    pub fn credentials(&self) -> Credentials {
        self.saved.borrow().credentials.clone()
    }

    pub fn receipt(&self) -> Bytes {
        self.saved.borrow().receipt.clone()
    }

    pub fn set_receipt(&self, receipt: Bytes) {
        self.saved.send_modify(|saved| saved.receipt = receipt);
    }

    pub fn replace(&self, credentials: Credentials) {
        self.saved.send_replace(Saved { credentials, receipt: Bytes::new(), former: 0 });
    }

    pub fn addresses(&self) -> LearnedAddresses {
        let saved = self.saved.borrow();
        let mut current = saved.credentials.controllers.clone();
        let former = current.split_off(current.len().saturating_sub(saved.former));
        LearnedAddresses { current, former }
    }

    /// Puts these addresses first, and keeps the most recent of the others behind them.
    pub fn learn(&self, addresses: &[String]) {
        let current = checked(addresses);
        self.saved.send_if_modified(|saved| {
            if current.is_empty() {
                return false;
            }
            let known = &mut saved.credentials.controllers;
            let former = known.iter().filter(|address| !current.contains(address)).take(MAX_FORMER);
            let merged: Vec<_> = current.iter().chain(former).cloned().collect();
            saved.former = merged.len() - current.len();
            let changed = merged != *known;
            *known = merged;
            changed
        });
    }

    /// Saves each change, until it is dropped. A failure costs nothing that the next attach does not bring back.
    pub fn keep_saved(&self, dir: PathBuf) -> impl Future<Output = ()> + use<> {
        let mut changes = self.saved.subscribe();
        async move {
            while changes.changed().await.is_ok() {
                let (saved, dir) = (changes.borrow_and_update().clone(), dir.clone());
                let written = disk::run(move || {
                    saved.credentials.save(&dir)?;
                    files::replace(&dir.join(RECEIPT_FILE), &hex::encode(&saved.receipt))
                });
                if let Err(error) = written.await {
                    tracing::warn!("{error}; carrying on without it");
                }
            }
        }
    }

    /// Renews the certificate. The connection presents no client certificate, so this works after the old one has
    /// expired.
    pub async fn renew(&self, address: &str) -> Result<(), Status> {
        let local = |error: CredentialsError| Status::internal(error.to_string());
        let own = self.credentials();
        let signing_request = own.signing_request().map_err(local)?.into();
        let request = RenewRequest { name: own.identity().name.clone(), user: false, signing_request };
        let channel = self.dialer(Trust::Anonymous(&own)).map_err(local)?.connect(address).await;
        let mut client = EnrolmentClient::new(channel.map_err(|error| Status::unavailable(error.to_string()))?);
        let issued = with_timeout(client.renew(request)).await?;
        let renewed = self.credentials().with_certificate(&issued.certificate, &issued.authorities).map_err(local)?;
        self.saved.send_modify(|saved| saved.credentials = renewed);
        tracing::info!("renewed the certificate");
        Ok(())
    }

    /// Renews after `wait`, and then at half of each certificate's life, until it is dropped.
    pub async fn keep_renewed(self, address: String, mut wait: Duration) {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(600));
        loop {
            tokio::time::sleep(wait).await;
            wait = match self.renew(&address).await {
                Ok(()) => {
                    backoff.reset();
                    let life = self.credentials().validity();
                    (life.end.duration_since(life.start).unwrap_or_default() / 2).max(Duration::from_millis(500))
                }
                Err(status) => {
                    tracing::warn!("cannot renew the certificate yet: {}", explain(&status));
                    backoff.next_delay()
                }
            };
        }
    }
}

/// Trades the token for a certificate, and saves it. It keeps trying until a controller says yes or no.
pub async fn enrol(
    dir: &Path,
    token: &str,
    name: &HostName,
    address_book: &mut AddressBook,
    proxy: &Proxy,
) -> Result<Credentials, Fatal> {
    let token: JoinToken = token.parse()?;
    // With the key saved first, a request that is repeated after a crash uses the token only once.
    let key = disk::run({
        let dir = dir.to_owned();
        move || PrivateKey::load_or_create(&dir)
    })
    .await?;
    let request = EnrolRequest {
        token_id: token.id.clone(),
        token_secret: token.secret.clone(),
        name: name.to_string(),
        signing_request: key.signing_request()?.into(),
    };
    let dialer = Dialer::new(Trust::Pinned(&token))?.with_proxy(proxy.clone());
    let (mut backoff, mut foreign, known) = (address_book.backoff(), HashSet::new(), address_book.len());
    let (address, issued) = loop {
        let all_foreign = |address: &str, error: &DialError| {
            matches!(error, DialError::WrongCa { .. }) && foreign.insert(address.to_owned()) && foreign.len() == known
        };
        let (address, channel) = address_book.dial(&dialer, all_foreign).await;
        match with_timeout(EnrolmentClient::new(channel?).enrol(request.clone())).await {
            Ok(issued) => break (address, issued),
            Err(status) if is_final(&status) => {
                return Err(Fatal::Refused { address, name: name.to_string(), reason: explain(&status) });
            }
            Err(status) => address_book.warn_once(&address, format!("cannot enrol at {address}: {}", explain(&status))),
        }
        address_book.demote(&address);
        tokio::time::sleep(backoff.next_delay()).await;
    };
    // If the address that answered is not one that the controllers advertise, it may be a relay, and the advertised
    // ones unreachable from here. So the known addresses are kept until the first attach gives the right list.
    let advertised = checked(&issued.controllers);
    let addresses = if advertised.contains(&address) { advertised } else { checked(address_book.all()) };
    let credentials = Credentials::new(key, &issued.certificate, &issued.authorities, addresses)?;
    let (saved, dir) = (credentials.clone(), dir.to_owned());
    disk::run(move || saved.save(&dir)).await?;
    tracing::info!("enrolled as {}", credentials.identity().name);
    Ok(credentials)
}

/// Whether asking again would get the same answer.
fn is_final(status: &Status) -> bool {
    use Code::*;
    !matches!(
        status.code(),
        Unavailable | DeadlineExceeded | Cancelled | Unknown | Internal | Aborted | ResourceExhausted
    )
}

fn checked(addresses: &[String]) -> Vec<String> {
    addresses.iter().filter_map(|address| parse_address(address).ok()).take(MAX_LEARNED).collect()
}

async fn with_timeout<T>(call: impl Future<Output = Result<tonic::Response<T>, Status>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(CALL_WAIT, call).await;
    Ok(answer.map_err(|_| Status::deadline_exceeded("the controller did not answer"))??.into_inner())
}
