//! Verifies the signatures of ID tokens. What a token says is judged by the leader, in `leasehand_model::id_token`.

mod fetch;
mod keys;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use leasehand_model::id_token::refused;
use leasehand_model::limits::{MAX_ID_TOKEN_BYTES, MAX_ISSUERS};
use leasehand_model::syntax::format_size;
use leasehand_model::{Issuer, Refusal};
use leasehand_transport::fingerprint;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use self::keys::{KeySet, Signed};

/// Keys are fetched again after this long, so that one which the provider has withdrawn stops working.
const FRESH_FOR: Duration = Duration::from_secs(300);
/// While the provider cannot be reached, its last keys are used for this long.
const STALE_FOR: Duration = Duration::from_secs(3600);
/// Any stranger can name an unknown key, and so have the keys fetched. The provider is asked no more often than this.
const FETCH_EVERY: Duration = Duration::from_secs(1);

/// Holds each issuer's keys, by its name.
#[derive(Default)]
pub struct Verifier(Mutex<HashMap<String, Arc<Source>>>);

pub struct Verified {
    /// The token's claims.
    pub payload: Value,
    /// A hash of what was signed.
    pub hash: String,
}

pub enum VerifyError {
    Refused(Refusal),
    /// The provider did not give its keys, for this cause. The token may be good.
    NoKeys(String),
}

/// The keys of one version of one issuer.
struct Source {
    issuer: Issuer,
    /// The last that were had, and when.
    keys: Mutex<Option<(Arc<KeySet>, Instant)>>,
    /// When the latest fetch began, and why it failed. The lock is held during a fetch, so there is one at a time.
    latest: tokio::sync::Mutex<Option<(Instant, Option<String>)>>,
}

/// Refuses keys, certificates or a proxy that cannot be used. It calls nobody.
pub fn check_settings(issuer: &Issuer) -> Result<(), String> {
    if !issuer.jwks.is_empty() {
        KeySet::parse(issuer.jwks.as_bytes()).map_err(|problem| format!("jwks: {problem}"))?;
    }
    fetch::route(issuer, false).client().map(drop)
}

impl Verifier {
    pub async fn verify(&self, issuer: &Issuer, token: &str) -> Result<Verified, VerifyError> {
        let arrived = Instant::now();
        if token.len() > MAX_ID_TOKEN_BYTES {
            let limit = format_size(MAX_ID_TOKEN_BYTES as u64);
            return Err(refused(format_args!("is larger than the limit of {limit}; have it list fewer groups")).into());
        }
        let (signed, source) = (Signed::parse(token)?, self.source(issuer));
        if !source.keys_within(FRESH_FOR).is_some_and(|keys| keys.have_signed(&signed)) {
            let fetched = source.refresh(arrived).await;
            if !source.keys_within(STALE_FOR).is_some_and(|keys| keys.have_signed(&signed)) {
                fetched.map_err(VerifyError::NoKeys)?;
                return Err(refused(format_args!("is not signed by any key of issuer {}", issuer.name)).into());
            }
        }
        let payload = json_part(signed.payload).ok_or_else(|| refused("has claims that are no JSON object"))?;
        Ok(Verified { payload, hash: fingerprint(signed.message.as_bytes()) })
    }

    fn source(&self, issuer: &Issuer) -> Arc<Source> {
        let mut sources = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(source) = sources.get(&issuer.name).filter(|source| source.issuer == *issuer) {
            return source.clone();
        }
        // Nothing tells this of a removal, so those of removed issuers go here.
        if sources.len() >= 2 * MAX_ISSUERS {
            sources.clear();
        }
        let source = Arc::new(Source { issuer: issuer.clone(), keys: Mutex::default(), latest: Default::default() });
        sources.insert(issuer.name.clone(), source.clone());
        source
    }
}

impl Source {
    fn keys_within(&self, age: Duration) -> Option<Arc<KeySet>> {
        let keys = self.keys.lock().unwrap_or_else(PoisonError::into_inner);
        keys.as_ref().filter(|(_, fetched)| fetched.elapsed() < age).map(|(keys, _)| keys.clone())
    }

    /// Returns once the keys are those of a fetch that began after `arrived`. A token that is signed by a key which the
    /// provider has only just published therefore works at once, and many such callers share one fetch.
    async fn refresh(&self, arrived: Instant) -> Result<(), String> {
        let mut latest = self.latest.lock().await;
        match &*latest {
            Some((began, failure)) if *began >= arrived => return failure.clone().map_or(Ok(()), Err),
            Some((began, _)) if self.issuer.jwks.is_empty() => sleep_until(*began + FETCH_EVERY).await,
            _ => {}
        }
        let began = Instant::now();
        // This stands if the caller hangs up, so that hanging up is no way past the pause.
        *latest = Some((began, Some("the last request for them was broken off".to_owned())));
        let failure = match fetch::keys(&self.issuer).await {
            Ok(keys) => {
                *self.keys.lock().unwrap_or_else(PoisonError::into_inner) = Some((Arc::new(keys), began));
                None
            }
            Err(cause) => {
                tracing::warn!("cannot get the keys of issuer {}: {cause:?}", self.issuer.name);
                Some(cause)
            }
        };
        *latest = Some((began, failure.clone()));
        failure.map_or(Ok(()), Err)
    }
}

impl From<Refusal> for VerifyError {
    fn from(refusal: Refusal) -> VerifyError {
        VerifyError::Refused(refusal)
    }
}

/// A token's header or claims.
fn json_part(part: &str) -> Option<Value> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok().filter(Value::is_object)
}
