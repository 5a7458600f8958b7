//! Every controller's copy of the live logins and their issuers: for checking callers, and closing the connections of a
//! login that has ended or whose rights have changed.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use leasehand_model::records::{IssuerRecord, Key, LoginRecord, Record};
use leasehand_model::rights::Rights;
use leasehand_model::{Refusal, RefusalKind, User, UserSpec};
use leasehand_proto::v1;
use leasehand_transport::Kind;
use tokio_util::sync::CancellationToken;

use super::directory::{Enrolled, of_user};
use super::mirror::mirror;
use crate::layout;
use crate::node::Node;
use crate::pki::Peer;
use crate::store::{Change, Span, Store, StoreError};

/// It can lag the store, and each of its folders the others. So it is believed when it admits a caller, and the store is
/// asked before one is refused.
#[derive(Default)]
pub(super) struct Logins(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// By their keys' fingerprints.
    live: HashMap<String, Arc<LoginRecord>>,
    /// By their names.
    issuers: HashMap<String, Arc<IssuerRecord>>,
    connections: HashMap<SocketAddr, Connection>,
    prune_at: usize,
}

struct Connection {
    user: String,
    key: String,
    closer: CancellationToken,
}

impl Logins {
    pub async fn watch(&self, store: &(dyn Store + 'static)) -> anyhow::Result<()> {
        let logins = mirror(store, Span::prefix(layout::LOGINS), |whole, changes| self.apply_logins(whole, changes));
        let issuers = mirror(store, Span::prefix(layout::ISSUERS), |whole, changes| self.apply_issuers(whole, changes));
        tokio::try_join!(logins, issuers).map(drop)
    }

    pub fn track(&self, user: &str, key: &str, peer: &Peer) {
        let mut entries = self.lock();
        if entries.connections.len() >= entries.prune_at {
            entries.connections.retain(|_, connection| !connection.closer.is_cancelled());
            entries.prune_at = 2 * entries.connections.len() + 1024;
        }
        let connection = Connection { user: user.to_owned(), key: key.to_owned(), closer: peer.closer.clone() };
        entries.connections.insert(peer.address, connection);
    }

    pub fn close_all_of(&self, user: &str) {
        self.lock().close(|connection, _| connection.user == user);
    }

    fn apply_logins(&self, whole: bool, changes: Vec<Change>) -> Result<(), StoreError> {
        let mut entries = self.lock();
        let mut ended = if whole { entries.live.drain().map(|(key, _)| key).collect() } else { HashSet::new() };
        for change in changes {
            let key = change.key.trim_start_matches(layout::LOGINS).to_owned();
            match record(&change)? {
                Some(Record::Login(login)) if !login.has_ended => {
                    ended.remove(&key);
                    entries.live.insert(key, login.into());
                }
                _ => {
                    entries.live.remove(&key);
                    ended.insert(key);
                }
            }
        }
        if !ended.is_empty() {
            entries.close(|connection, _| ended.contains(&connection.key));
        }
        Ok(())
    }

    fn apply_issuers(&self, whole: bool, changes: Vec<Change>) -> Result<(), StoreError> {
        let mut entries = self.lock();
        let before = entries.issuers.clone();
        let mut after = if whole { HashMap::new() } else { before.clone() };
        for change in changes {
            let name = change.key.trim_start_matches(layout::ISSUERS).to_owned();
            match record(&change)? {
                Some(Record::Issuer(issuer)) => after.insert(name, issuer.into()),
                _ => after.remove(&name),
            };
        }
        // A stream keeps the rights that it was opened with. A login that this copy lacks so far may be affected too.
        entries.close(|_, login| match login {
            Some(login) => grant_of(login, &before).is_some_and(|had| Some(had) != grant_of(login, &after)),
            None => before != after,
        });
        entries.issuers = after;
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    fn close(&mut self, is_void: impl Fn(&Connection, Option<&LoginRecord>) -> bool) {
        let Entries { live, connections, .. } = self;
        for (_, void) in connections.extract_if(|_, open| is_void(open, live.get(&open.key).map(Arc::as_ref))) {
            void.closer.cancel();
        }
    }
}

impl Node {
    /// The user who holds this key, with the rights of that login, or why it is void.
    pub async fn logged_in(&self, name: &str, key: &str) -> Result<Result<Enrolled, Refusal>, StoreError> {
        let (login, issuer) = {
            let entries = self.directory.logins.lock();
            let login = entries.live.get(key).cloned();
            let issuer = login.as_ref().and_then(|login| entries.issuers.get(&login.claims.issuer).cloned());
            (login, issuer)
        };
        if let Ok(enrolled) = admit(name, login.as_deref(), self.directory.user(name), issuer) {
            return Ok(Ok(enrolled));
        }
        let stored = self.store.get(&layout::key(&Key::Login(key.to_owned()))).await?;
        let Some(Record::Login(login)) = stored.as_ref().map(layout::record).transpose()? else {
            return Ok(admit(name, None, None, None));
        };
        let (user, issuer) =
            tokio::try_join!(self.enrolled_now(Kind::User, name), self.issuer_now(&login.claims.issuer))?;
        Ok(admit(name, Some(&login), user, issuer))
    }

    /// An issuer, read from the store and not from the copy.
    pub async fn issuer_now(&self, name: &str) -> Result<Option<Arc<IssuerRecord>>, StoreError> {
        let stored = self.store.get(&layout::key(&Key::Issuer(name.to_owned()))).await?;
        Ok(match stored.as_ref().map(layout::record).transpose()? {
            Some(Record::Issuer(issuer)) => Some(issuer.into()),
            _ => None,
        })
    }
}

fn admit(
    name: &str,
    login: Option<&LoginRecord>,
    enrolled: Option<Enrolled>,
    issuer: Option<Arc<IssuerRecord>>,
) -> Result<Enrolled, Refusal> {
    let (Some(login), Some(Enrolled { user: Some(user), revoked_at, .. })) =
        (login.filter(|login| login.user == name), enrolled)
    else {
        return Err(Refusal::new(RefusalKind::Denied, format!("this login of {name} has ended; sign in again")));
    };
    let grant = login.check((user.state, revoked_at), issuer.as_deref(), crate::clock::now().wall)?;
    let mut user = User::clone(&user);
    user.issuer.clone_from(&login.claims.issuer);
    user.spec = grant.rights();
    let rights = issuer.map(|issuer| Arc::new(Rights::of_login(&user, login.claims.clone(), issuer)));
    Ok(Enrolled { expires_at: Some(login.expires_at), rights, ..of_user(&user, login.key.clone()) })
}

fn grant_of(login: &LoginRecord, issuers: &HashMap<String, Arc<IssuerRecord>>) -> Option<UserSpec> {
    login.grant_in(issuers.get(&login.claims.issuer)?).map(|grant| grant.rights())
}

fn record(Change { key, value, .. }: &Change) -> Result<Option<Record>, StoreError> {
    value.as_ref().map(|value| layout::decode::<v1::Record, Record>(key, value)).transpose()
}
