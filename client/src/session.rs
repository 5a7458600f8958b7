//! What the clones of a client share: the controllers that they know of, and the connection in use.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use leasehand_proto::{CONTROLLERS_HEADER, RENEW_HEADER};
use leasehand_transport::{Keepalive, Proxy, parse_address};
use tonic::metadata::MetadataMap;

use crate::dial::{ConnectError, Connection, DialSettings, dial, renew};
use crate::profile::Profile;
use crate::retry_budget::RetryBudget;
use crate::{Error, Result};

/// For how long a first contact starts new rounds of dialling, which lets a controller finish starting.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// How many addresses are kept. Those that the cluster has not named for longest go first.
const MAX_ADDRESSES: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub(crate) calls: Duration,
    pub(crate) streams: Duration,
}

/// The state that all clones of a client share: the controllers' addresses, and at most one current connection.
///
/// A caller takes the connection from [`Session::connection`], passes the headers of each answer to [`Session::learn`],
/// and calls [`Session::abandon`] after a transient failure, so that the next caller dials another controller. `retry`
/// wraps those steps in the loop that calls use. The session has no task of its own, and holds no lock across an await.
pub(crate) struct Session {
    pub(crate) patience: Patience,
    profile: Arc<Profile>,
    /// Whether learned addresses are written to the profile.
    remember: bool,
    dialling: DialSettings,
    state: Mutex<State>,
}

struct State {
    addresses: Vec<String>,
    /// The current connection, or the dial that will make it. It is a shared future, which any waiting caller drives.
    /// Under a lock, a stream whose owner stopped polling it in mid-dial would block every other call.
    connection: Option<Shared<BoxFuture<'static, Result<Connection, ConnectError>>>>,
}

impl Session {
    pub(crate) fn new(
        profile: Profile,
        addresses: Vec<String>,
        remember: bool,
        patience: Patience,
        proxy: Proxy,
    ) -> Session {
        Session {
            patience,
            profile: Arc::new(profile),
            remember,
            dialling: DialSettings::new(proxy),
            state: Mutex::new(State { addresses, connection: None }),
        }
    }

    /// A session of the same user that shares no connection with this one.
    pub(crate) fn with_own_connection(&self, keepalive: Keepalive) -> Session {
        let state = Mutex::new(State { addresses: self.addresses(), connection: None });
        let dialling = DialSettings { keepalive, ..self.dialling.clone() };
        Session { profile: self.profile.clone(), dialling, state, ..*self }
    }

    pub(crate) async fn first_contact(&self) -> Result<()> {
        let mut budget = RetryBudget::from_now(self.patience.calls.min(FIRST_CONTACT));
        loop {
            let Err(failure) = self.connection().await else { return Ok(()) };
            if !failure.permanent && budget.pause().await {
                continue;
            }
            return Err(match failure {
                ConnectError { distrusted: true, cause, .. } => Error::Denied(cause),
                ConnectError { cause, .. } => Error::Unavailable(format!(
                    "no controller answered: {cause}; check that one is running, \
                     or name another with --controller or LEASEHAND_CONTROLLER"
                )),
            });
        }
    }

    /// The connection in use, or a new one.
    pub(crate) async fn connection(&self) -> Result<Connection, ConnectError> {
        let dialling = {
            let State { addresses, connection } = &mut *self.state();
            connection.take_if(|connection| match connection.peek() {
                Some(Ok(connection)) => connection.renew_at <= SystemTime::now(),
                Some(Err(_)) => true,
                None => false,
            });
            connection
                .get_or_insert_with(|| {
                    dial(self.profile.clone(), addresses.clone(), self.dialling.clone()).boxed().shared()
                })
                .clone()
        };
        dialling.await
    }

    /// Sends later calls elsewhere. Streams that are open on the link keep it.
    pub(crate) fn abandon(&self, failed: &Connection) {
        let mut state = self.state();
        // Many calls fail together when a connection breaks, and a late one must not discard the replacement. So this
        // acts only if the failed connection is still the current one.
        let is_failed = |current: &Connection| Arc::ptr_eq(&current.address, &failed.address);
        let in_use = state.connection.take_if(|dial| matches!(dial.peek(), Some(Ok(current)) if is_failed(current)));
        if in_use.is_some()
            && let Some(index) = state.addresses.iter().position(|address| **address == *failed.address)
        {
            state.addresses.rotate_left(index + 1);
        }
    }

    /// Takes note of the controllers that an answer lists, and of a change of CAs.
    pub(crate) async fn learn(&self, connection: &Connection, headers: &MetadataMap) {
        if headers.contains_key(RENEW_HEADER) && self.profile.is_first_reminder() {
            // The old certificate was accepted, so nothing need fail with the renewal.
            _ = renew(&self.profile, &connection.address, &self.dialling).await;
        }
        let Some(listed) = headers.get(CONTROLLERS_HEADER).and_then(|value| value.to_str().ok()) else { return };
        {
            let mut state = self.state();
            if let Some(merged) = merge(&connection.address, listed, &state.addresses) {
                state.addresses = merged;
            }
        }
        if self.remember {
            // The merge starts from the profile's list and not from this session's, which may have a mistyped address
            // from the user that should not be saved.
            let (working, listed) = (connection.address.clone(), listed.to_owned());
            self.profile.keep_controllers(move |stored| merge(&working, &listed, stored)).await;
        }
    }

    pub(crate) fn profile_dir(&self) -> Option<&std::path::Path> {
        self.profile.dir()
    }

    /// When the certificate expires, if it is a login's.
    pub(crate) fn login_end(&self) -> Option<SystemTime> {
        let credentials = self.profile.credentials();
        credentials.is_login().then(|| credentials.validity().end)
    }

    pub(crate) fn user_name(&self) -> String {
        self.profile.credentials().identity().name.clone()
    }

    pub(crate) fn addresses(&self) -> Vec<String> {
        self.state().addresses.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The addresses to keep, if `working` or one of `listed` is new.
///
/// Known ones stay although they are not listed: a controller may be restarting, and the one that works from here
/// may be a load balancer's.
fn merge(working: &str, listed: &str, known: &[String]) -> Option<Vec<String>> {
    let listed: Vec<_> =
        listed.split(',').filter_map(|text| parse_address(text).ok()).take(MAX_ADDRESSES - 1).collect();
    if known.iter().any(|address| address == working) && listed.iter().all(|address| known.contains(address)) {
        return None;
    }
    let mut merged = vec![working.to_owned()];
    for address in listed.iter().chain(known) {
        if merged.len() < MAX_ADDRESSES && !merged.contains(address) {
            merged.push(address.clone());
        }
    }
    Some(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn learning_keeps_the_address_that_works_first_and_ignores_nonsense() {
        let known = ["old:1".to_owned(), "balancer:1".to_owned()];
        assert_eq!(merge("balancer:1", "a:1, b:1,,x y", &known).unwrap(), ["balancer:1", "a:1", "b:1", "old:1"]);
        assert_eq!(merge("balancer:1", "old:1", &known), None);
    }

    #[test]
    fn controllers_that_come_and_go_do_not_pile_up() {
        let mut known = vec!["balancer:1".to_owned()];
        for port in 1..100 {
            known = merge("balancer:1", &format!("a:{port}"), &known).unwrap();
        }
        assert_eq!((known.len(), &known[..2]), (MAX_ADDRESSES, &["balancer:1".to_owned(), "a:99".to_owned()][..]));
    }
}
