//! Every controller's copy of who is enrolled: for checking callers, closing revoked ones and finding a host's stream.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use leasehand_model::interner::Interner;
use leasehand_model::leader::FOUNDER;
use leasehand_model::records::{Key, Record};
use leasehand_model::rights::{Labels, Rights};
use leasehand_model::syntax::is_login_name;
use leasehand_model::{ControllerId, Epoch, HostName, Timestamp, User, UserState};
use leasehand_proto::v1;
use leasehand_transport::Kind;
use tokio_util::sync::CancellationToken;

use super::logins::Logins;
use super::mirror::mirror;
use crate::layout;
use crate::node::Node;
use crate::pki::Peer;
use crate::store::{Change, Span, StoreError};

/// A host or a user.
#[derive(Clone, Debug, Default)]
pub struct Enrolled {
    /// The fingerprint of its key.
    pub key: String,
    pub revoked: bool,
    /// What a user may do. `None` for a host.
    pub rights: Option<Arc<Rights>>,
    pub user: Option<Arc<User>>,
    pub expires_at: Option<Timestamp>,
    /// For a user who signs in, the number of the event that last revoked them.
    pub revoked_at: u64,
    /// A host's labels. Empty for a user.
    pub labels: Arc<Labels>,
    /// The holder of a host's stream, while it is online.
    pub controller: Option<ControllerId>,
    pub epoch: Epoch,
}

/// This controller's cache of the enrolled hosts and users, and of their open connections. Both are indexed by the
/// record's key in the store.
///
/// [`watch_directory`] keeps it up to date, so it can lag the store. To authenticate a caller, call
/// [`track`](Self::track) and then [`Node::enrolled`], which falls back to the store. A tracked connection is closed
/// when its identity is revoked, removed or given another key.
#[derive(Default)]
pub struct Directory {
    entries: Mutex<Entries>,
    pub(super) logins: Logins,
}

#[derive(Default)]
struct Entries {
    enrolled: HashMap<String, Enrolled>,
    connections: HashMap<String, Vec<Connection>>,
    labels: Interner<Labels>,
}

struct Connection {
    address: SocketAddr,
    key: String,
    closer: CancellationToken,
}

impl Entries {
    fn insert(&mut self, key: String, mut enrolled: Enrolled) -> Option<Enrolled> {
        self.labels.intern(&mut enrolled.labels);
        self.enrolled.insert(key, enrolled)
    }
}

impl Directory {
    pub fn host(&self, name: &HostName) -> Option<Enrolled> {
        self.lock().enrolled.get(&layout::key(&Key::Host(name.clone()))).cloned()
    }

    pub(super) fn user(&self, name: &str) -> Option<Enrolled> {
        self.lock().enrolled.get(&store_key(Kind::User, name)).cloned()
    }

    /// Whether a user with these rights may use the host. `None` if there is no such host.
    pub fn reaches(&self, rights: &Rights, name: &HostName) -> Option<bool> {
        self.host(name).map(|host| rights.reaches(name, &host.labels))
    }

    /// How many hosts are enrolled, and how many of them are online.
    pub fn count_hosts(&self) -> (u32, u32) {
        let entries = self.lock();
        let hosts = entries.enrolled.iter().filter(|(key, _)| key.starts_with(layout::HOSTS));
        hosts.fold((0, 0), |(all, online), (_, host)| (all + 1, online + u32::from(host.controller.is_some())))
    }

    /// Arranges for a connection to be closed once its identity is no longer good. Called before that identity is
    /// checked, so that no revocation can fall between the two.
    pub fn track(&self, kind: Kind, name: &str, key: &str, peer: &Peer) {
        if kind == Kind::User && is_login_name(name) {
            return self.logins.track(name, key, peer);
        }
        let mut entries = self.lock();
        let connections = entries.connections.entry(store_key(kind, name)).or_default();
        connections.retain(|connection| !connection.closer.is_cancelled() && connection.address != peer.address);
        connections.reserve_exact(1);
        connections.push(Connection { address: peer.address, key: key.to_owned(), closer: peer.closer.clone() });
    }

    fn apply(&self, prefix: &str, whole: bool, changes: Vec<Change>) -> Result<(), StoreError> {
        let mut entries = self.lock();
        let mut touched = Vec::new();
        if whole {
            touched.extend(entries.enrolled.extract_if(|key, _| key.starts_with(prefix)));
        }
        for Change { key, value, .. } in changes {
            let before = match value {
                Some(value) => entries.insert(key.clone(), enrolled(&key, &value)?),
                None => entries.enrolled.remove(&key),
            };
            if let Some(before) = before {
                touched.push((key, before));
            }
        }
        for (store_key, before) in touched {
            if let Some(user) = before.user.as_ref().filter(|user| is_login_name(&user.name))
                && entries.enrolled.get(&store_key).is_none_or(|now| now.revoked_at != before.revoked_at)
            {
                self.logins.close_all_of(&user.name);
            }
            if entries.enrolled.get(&store_key).is_none_or(|now| now.revoked || now.key != before.key) {
                let connections = entries.connections.remove(&store_key).unwrap_or_default();
                let (ended, kept): (Vec<_>, Vec<_>) = connections.into_iter().partition(|open| open.key == before.key);
                for connection in &ended {
                    connection.closer.cancel();
                }
                if !kept.is_empty() {
                    entries.connections.insert(store_key, kept);
                }
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Node {
    /// The record for a name. The copy is trusted only where it agrees with `key`, since it may lag an enrolment.
    pub async fn enrolled(&self, kind: Kind, name: &str, key: &str) -> Result<Option<Enrolled>, StoreError> {
        let copy = self.directory.lock().enrolled.get(&store_key(kind, name)).filter(|entry| entry.key == key).cloned();
        let entry = if copy.is_some() { copy } else { self.enrolled_now(kind, name).await? };
        // The first admin's record is written by the first leader. Until there has been one, that admin must still be
        // able to ask why nobody leads, so the key that `init` made is accepted without a record.
        let founder = kind == Kind::User && name == FOUNDER && key == self.authority.admin_key();
        Ok(entry.or_else(|| founder.then(|| of_user(&User::founder(), key.to_owned()))))
    }

    /// The record for a name, read from the store and not from the cache.
    pub async fn enrolled_now(&self, kind: Kind, name: &str) -> Result<Option<Enrolled>, StoreError> {
        self.store.get(&store_key(kind, name)).await?.map(|item| enrolled(&item.key, &item.value)).transpose()
    }
}

pub async fn watch_directory(node: Arc<Node>) -> anyhow::Result<()> {
    let node = &node;
    let watch = |prefix| {
        mirror(&*node.store, Span::prefix(prefix), move |whole, changes| node.directory.apply(prefix, whole, changes))
    };
    tokio::try_join!(watch(layout::HOSTS), watch(layout::USERS), node.directory.logins.watch(&*node.store)).map(drop)
}

fn store_key(kind: Kind, name: &str) -> String {
    format!("{}{name}", if kind == Kind::Host { layout::HOSTS } else { layout::USERS })
}

fn enrolled(store_key: &str, value: &[u8]) -> Result<Enrolled, StoreError> {
    match layout::decode::<v1::Record, Record>(store_key, value)? {
        Record::User(record) => Ok(Enrolled {
            revoked_at: record.sign_in.map_or(0, |sign_in| sign_in.revoked_at),
            ..of_user(&record.user, record.key)
        }),
        Record::Host(host) => Ok(Enrolled {
            controller: host.online.then_some(host.grant.controller),
            epoch: host.grant.epoch,
            revoked: host.revoked,
            key: host.key,
            labels: host.labels,
            ..Default::default()
        }),
        _ => Err(StoreError::Broken(format!("the record at {store_key} is neither a host nor a user"))),
    }
}

pub(super) fn of_user(user: &User, key: String) -> Enrolled {
    let (revoked, rights) = (user.state != UserState::Active, Some(Arc::new(Rights::of(user))));
    Enrolled {
        key,
        revoked,
        rights,
        user: Some(Arc::new(user.clone())),
        expires_at: user.expires_at(),
        ..Default::default()
    }
}
