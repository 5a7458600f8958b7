//! The viewers who are signed in. Each has a login whose key exists only in this process's memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use futures::future::join_all;
use leasehand_client::{Error, Identity, SignedIn, Timestamp};

use crate::commands::ui::api::Api;
use crate::commands::ui::page_secret::PageSecret;
use crate::commands::ui::runs::Jobs;
use crate::exit::{Failure, Kind};
use crate::oidc::{hashed, random_secret};
use crate::words;

/// Each holds a connection to a controller.
const MAX_SESSIONS: usize = 2_000;
/// Past this, a user's least recently used session makes way, so that nobody can take all the places.
const MAX_USER_SESSIONS: usize = 20;
const MAX_IDLE: Duration = Duration::from_secs(2 * 3600);
/// How long a session that is over stays, to tell its browser why.
const EXPLAINED_FOR: Duration = Duration::from_secs(60);
/// A login that could not be ended in this time is left to expire. Its key is gone anyway.
const LOG_OUT_WITHIN: Duration = Duration::from_secs(2);

/// By the hash of their cookies, so that the time of a look-up tells nothing of those.
#[derive(Default)]
pub struct Sessions {
    all: Mutex<HashMap<String, Arc<Session>>>,
    jobs: Arc<Jobs>,
}

pub struct Session {
    pub api: Api,
    pub secret: PageSecret,
    user: String,
    expires_at: Timestamp,
    used: Mutex<Instant>,
    /// Why it is over, and since when.
    ended: OnceLock<(String, Instant)>,
}

impl Sessions {
    /// Also returns its cookie's value.
    pub async fn open(&self, login: &SignedIn) -> Result<(Arc<Session>, String), Failure> {
        let (identity, cookie) = (login.identity(), random_secret()?);
        let session = Arc::new(Session {
            api: Api::new(login.client(), Some(identity.clone()), self.jobs.clone()),
            secret: PageSecret::new()?,
            user: identity.user.name.clone(),
            expires_at: identity.expires_at.unwrap_or_default(),
            used: Mutex::new(Instant::now()),
            ended: OnceLock::new(),
        });
        let displaced = {
            let mut all = self.lock();
            let theirs = all.iter().filter(|(_, other)| other.user == session.user);
            let stalest =
                theirs.clone().min_by_key(|(_, other)| *other.used()).filter(|_| theirs.count() >= MAX_USER_SESSIONS);
            let displaced = stalest.map(|(key, _)| key.clone()).and_then(|key| all.remove(&key));
            if all.len() >= MAX_SESSIONS {
                return Err(Failure::new(
                    Kind::Full,
                    format_args!("the dashboard has {MAX_SESSIONS} sessions, which is its limit"),
                ));
            }
            all.insert(hashed(&cookie), session.clone());
            displaced
        };
        join_all(displaced.iter().map(|session| session.log_out())).await;
        Ok((session, cookie))
    }

    pub fn find(&self, cookie: &str) -> Option<Arc<Session>> {
        self.lock().get(&hashed(cookie)).cloned()
    }

    pub async fn close(&self, cookie: &str) {
        let closed = self.lock().remove(&hashed(cookie));
        join_all(closed.iter().map(|session| session.log_out())).await;
    }

    /// Lets go of the sessions that are over, or that nobody has used for long.
    pub async fn end_idle(&self) {
        let is_stale = |session: &Session| match session.ending() {
            Some(_) => session.ended.get().is_some_and(|(_, since)| since.elapsed() > EXPLAINED_FOR),
            None => session.used().elapsed() > MAX_IDLE,
        };
        let stale = Vec::from_iter(self.lock().extract_if(|_, session| is_stale(session)).map(|(_, session)| session));
        join_all(stale.iter().map(|session| session.log_out())).await;
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<Session>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Session {
    /// Why it is over, if it is.
    pub fn ending(&self) -> Option<&str> {
        if self.expires_at <= words::now() {
            self.end("your login has expired".to_owned());
        }
        self.ended.get().map(|(why, _)| why.as_str())
    }

    pub fn note_use(&self) {
        *self.used() = Instant::now();
    }

    pub fn time_left(&self) -> Duration {
        self.expires_at.since(words::now())
    }

    /// The viewer's rights as they are now. Any user may ask for those, so a denial means that the login is void, and ends
    /// the session.
    pub async fn identity(&self) -> Result<Identity, Failure> {
        let identity = self.api.client.whoami().await;
        if let Err(Error::Denied(why)) = &identity {
            self.end(why.clone());
        }
        Ok(identity?)
    }

    fn end(&self, why: String) {
        _ = self.ended.set((why, Instant::now()));
    }

    async fn log_out(&self) {
        if self.ending().is_none() {
            _ = tokio::time::timeout(LOG_OUT_WITHIN, self.api.client.log_out()).await;
        }
    }

    fn used(&self) -> MutexGuard<'_, Instant> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
