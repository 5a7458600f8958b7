//! Chooses which controller to dial, and gets through to one however the others fail.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use leasehand_transport::{Backoff, DialError, Dialer};
use tonic::transport::Channel;

/// The least time that one dial has to itself before the next address is tried beside it. A long lease gives more.
const STAGGER: Duration = Duration::from_millis(200);
/// The lease that is assumed until a controller has granted one.
const USUAL_LEASE: Duration = Duration::from_secs(10);

/// The addresses that an agent remembers.
#[derive(Default)]
pub struct LearnedAddresses {
    pub current: Vec<String>,
    /// Those that the latest list lacked.
    pub former: Vec<String>,
}

/// The controllers' addresses, in the order in which to dial them: those from `--controller` and those learned.
///
/// [`AddressBook::dial`] races them and returns the first connection. When that later fails, the caller should
/// [`demote`](AddressBook::demote) its address, so that the next dial tries the others first.
pub struct AddressBook {
    given: Vec<String>,
    order: Vec<String>,
    /// Those in `order` that are likely to be gone for good.
    former: Vec<String>,
    /// A fifth of the lease.
    heartbeat_interval: Duration,
    /// The last warning about each address, so that an outage is logged once.
    logged: HashMap<String, String>,
}

impl AddressBook {
    pub fn new(given: Vec<String>) -> AddressBook {
        let mut address_book = AddressBook {
            given,
            order: Vec::new(),
            former: Vec::new(),
            heartbeat_interval: USUAL_LEASE / 5,
            logged: HashMap::new(),
        };
        address_book.learn(LearnedAddresses::default());
        address_book
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub fn given(&self) -> &[String] {
        &self.given
    }

    pub fn all(&self) -> &[String] {
        &self.order
    }

    /// Replaces the learned addresses. The order is random, so that a fleet spreads over the controllers, but former
    /// ones come last.
    pub fn learn(&mut self, LearnedAddresses { current, former }: LearnedAddresses) {
        let shuffle = RandomState::new();
        self.former = former.into_iter().filter(|address| !self.given.contains(address)).collect();
        self.order = self.given.iter().cloned().chain(current).collect();
        self.order.sort_by_key(|address| shuffle.hash_one(address));
        self.order.dedup();
        self.order.extend_from_slice(&self.former);
        self.logged.retain(|address, _| self.order.contains(address));
    }

    /// Notes that a controller has granted this lease.
    pub fn record_attach(&mut self, lease: Duration) {
        self.heartbeat_interval = lease / 5;
        self.logged.clear();
    }

    /// Tries `address` last from now on.
    pub fn demote(&mut self, address: &str) {
        self.order.sort_by_key(|other| other == address);
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::new(
            Duration::from_millis(50),
            self.heartbeat_interval.clamp(Duration::from_millis(200), Duration::from_secs(2)),
        )
    }

    /// Logs a problem, unless it is the one that was last logged for this address.
    pub fn warn_once(&mut self, address: &str, problem: String) {
        if self.logged.get(address) != Some(&problem) {
            tracing::warn!("{problem}; still trying");
            self.logged.insert(address.into(), problem);
        }
    }

    /// Dials until a controller answers, or `give_up` accepts an error.
    ///
    /// Each address is retried on its own schedule, so one that accepts and never answers delays no other.
    pub async fn dial(
        &mut self,
        dialer: &Dialer,
        mut give_up: impl FnMut(&str, &DialError) -> bool,
    ) -> (String, Result<Channel, DialError>) {
        let dial_timeout = self.heartbeat_interval.max(Duration::from_secs(1));
        let dial = |address: String, mut backoff: Backoff, failures: u32| async move {
            if failures > 0 {
                tokio::time::sleep(backoff.next_delay()).await;
            }
            // Now and then a slow line, or a controller that a whole fleet is dialling, is given longer.
            let limit = if failures % 3 == 2 { dial_timeout * 4 } else { dial_timeout };
            let result = dialer.clone().with_timeout(limit).connect(&address).await;
            (address, backoff, failures, result)
        };
        let mut untried = self.order.clone().into_iter();
        let mut dials = FuturesUnordered::new();
        loop {
            // Former addresses are probably dead, and staggering several of them could outlast the lease. So each is
            // dialled together with the address after it.
            for address in untried.by_ref() {
                let is_former = self.former.contains(&address);
                dials.push(dial(address, self.backoff(), 0));
                if !is_former {
                    break;
                }
            }
            tokio::select! {
                () = tokio::time::sleep(STAGGER.max(self.heartbeat_interval / 10)), if untried.len() > 0 => {}
                (address, backoff, failures, result) = dials.select_next_some() => match result {
                    Err(error) if !give_up(&address, &error) => {
                        self.warn_once(&address, error.to_string());
                        dials.push(dial(address, backoff, failures + 1));
                    }
                    result => return (address, result),
                },
            }
        }
    }
}
