//! Judges the claims of an OpenID Connect ID token whose signature a controller has verified.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::admission::clipped;
use crate::limits::{MAX_CLAIM_BYTES, MAX_ID_TOKEN_AGE};
use crate::records::MatchedClaims;
use crate::syntax::format_duration;
use crate::{Issuer, LoginGrant, Refusal, RefusalKind, Timestamp};

/// Marks the nonces that our own clients choose.
const NONCE_PREFIX: &str = "leasehand-";
/// How far a provider's clock may be ahead of the leader's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);
/// How deep a claim may lie inside others and still be matched.
const MAX_DEPTH: usize = 4;
/// The part of a user's name that comes from a claim.
const MAX_HANDLE_BYTES: usize = 64;

/// The nonce that a client asks a provider for. It shows the secret only to the cluster, so a token that has this nonce
/// is of no use to anybody who sees it on the way.
pub fn nonce(secret: &str) -> String {
    format!("{NONCE_PREFIX}{}", hex::encode(&Sha256::digest(secret)[..16]))
}

/// A token that is meant for this cluster, and for now.
pub(crate) struct IdToken {
    pub subject: String,
    /// From then on it is refused for its times alone, so its use need not be remembered.
    pub usable_until: Timestamp,
    /// Every value of each claim, as text.
    claims: BTreeMap<String, Vec<String>>,
}

impl IdToken {
    /// `nonce_secret` is empty for a token that the client did not ask for with a nonce.
    pub fn check(payload: &Value, issuer: &Issuer, nonce_secret: &str, now: Timestamp) -> Result<IdToken, Refusal> {
        let shown = |claim: &str| clipped(&payload[claim].to_string(), 120);
        let client_id = Value::from(issuer.client_id.as_str());
        let audiences = payload["aud"].as_array().map_or(std::slice::from_ref(&payload["aud"]), Vec::as_slice);
        if payload["iss"] != issuer.url {
            return Err(refused(format!("has the issuer {}, and {} has {:?}", shown("iss"), issuer.name, issuer.url)));
        } else if !audiences.contains(&client_id) {
            return Err(refused(format!("has the audience {}, and the cluster's is {client_id}", shown("aud"))));
        } else if audiences.len() > 1 && payload.get("azp").is_some_and(|party| *party != client_id) {
            return Err(refused(format!(
                "was issued to {}, and has the cluster only among its audience",
                shown("azp")
            )));
        } else if payload.get("events").is_some() {
            return Err(refused("tells of a logout or another event, and is no ID token"));
        }
        let usable_until = check_times(payload, now)?;
        let is_ours = |text: &str| text.starts_with(NONCE_PREFIX);
        if (!nonce_secret.is_empty() || payload["nonce"].as_str().is_some_and(is_ours))
            && (nonce_secret.is_empty() || payload["nonce"] != nonce(nonce_secret))
        {
            return Err(refused("does not have the nonce of this login"));
        }
        let subject = payload["sub"].as_str().filter(|subject| (1..=MAX_CLAIM_BYTES).contains(&subject.len()));
        let subject = subject.ok_or_else(|| refused(format!("has no `sub` of up to {MAX_CLAIM_BYTES} bytes")))?;
        let mut claims = BTreeMap::new();
        flatten("", payload, 0, &mut claims);
        // Some providers let anybody enter any address, and only say that they have not checked it.
        if payload.get("email_verified").is_some_and(|said| said != true && said != "true") {
            claims.remove("email");
        }
        Ok(IdToken { subject: subject.to_owned(), usable_until, claims })
    }

    /// The first of the issuer's grants that it matches, and the values by which it does.
    pub fn grant<'a>(&self, issuer: &'a Issuer) -> Option<(&'a LoginGrant, MatchedClaims)> {
        issuer.grants.iter().find_map(|grant| {
            let fitting = |(name, patterns): (&String, &Vec<String>)| {
                Some((
                    name.clone(),
                    self.claims.get(name)?.iter().find(|value| crate::records::fits(patterns, value))?.clone(),
                ))
            };
            let values = grant.claims.iter().map(fitting).collect::<Option<_>>()?;
            Some((grant, MatchedClaims { issuer: issuer.name.clone(), url: issuer.url.clone(), values }))
        })
    }

    /// Tells a holder whom no grant matches what they could ask an admin for. It shows only their own values.
    pub fn explain_denial(&self, issuer: &Issuer) -> Refusal {
        let names = std::collections::BTreeSet::from_iter(issuer.grants.iter().flat_map(|grant| grant.claims.keys()));
        let held = names.into_iter().take(8).map(|name| match self.claims.get(name) {
            Some(values) => format!("`{name}` {}", clipped(&values.join(", "), 150)),
            None => format!("no `{name}`"),
        });
        let who = clipped(self.claimed_name(issuer).unwrap_or(&self.subject), 100);
        let (name, held) = (&issuer.name, Vec::from_iter(held).join("; "));
        let message =
            format!("no grant of issuer {name} matches {who:?}, whose token has {held}; ask an admin for one");
        Refusal::new(RefusalKind::Denied, message)
    }

    /// The names that its holder could get, best first, and whether they follow from the subject alone.
    pub fn user_names(&self, issuer: &Issuer) -> ([String; 3], bool) {
        let claimed = self.claimed_name(issuer).filter(|_| issuer.name_claim != "sub");
        let text = claimed.map_or(&*self.subject, |name| name.split('@').next().unwrap_or(name));
        let plain = |c: char| if c.is_ascii_alphanumeric() || "._".contains(c) { c.to_ascii_lowercase() } else { '-' };
        let handle = String::from_iter(text.chars().map(plain).take(MAX_HANDLE_BYTES));
        let handle = Some(handle.trim_matches(['-', '.'])).filter(|handle| !handle.is_empty()).unwrap_or("user");
        let digest = hex::encode(Sha256::digest(format!("{} {}", issuer.url, self.subject)));
        let [short, long] = [8, 20].map(|digits| format!("{handle}-{}", &digest[..digits]));
        // Two subjects must not come to one name by losing their signs, as `repo:a/b-c` and `repo:a-b/c` would.
        let first = if claimed.is_some() || handle == self.subject { handle.to_owned() } else { short.clone() };
        ([first, short, long].map(|handle| format!("{handle}@{}", issuer.name)), claimed.is_none())
    }

    fn claimed_name(&self, issuer: &Issuer) -> Option<&str> {
        let own = [issuer.name_claim.as_str()];
        let names = if issuer.name_claim.is_empty() { &["preferred_username", "email"][..] } else { &own };
        names.iter().find_map(|name| self.claims.get(*name)?.first()).map(String::as_str)
    }
}

/// Why a token proves nothing. `problem` goes on from "the token".
pub fn refused(problem: impl std::fmt::Display) -> Refusal {
    Refusal::new(RefusalKind::Unauthenticated, format!("the token {problem}"))
}

/// Returns when the token stops being usable.
fn check_times(payload: &Value, now: Timestamp) -> Result<Timestamp, Refusal> {
    let time = |claim: &str| match payload.get(claim).map(Value::as_f64) {
        // This reaches the year 5000, within which no sum overflows.
        Some(Some(seconds @ 0.0..=1e11)) => Ok(Some(Timestamp((seconds * 1000.0) as i64))),
        Some(_) => Err(refused(format!("has an `{claim}` that is no time in seconds"))),
        None => Ok(None),
    };
    let (expiry, issued) = (time("exp")?.ok_or_else(|| refused("has no expiry"))?, time("iat")?);
    let age = format_duration(MAX_ID_TOKEN_AGE);
    match (issued, issued.max(time("nbf")?)) {
        _ if expiry <= now => Err(refused(format!("expired at {expiry}, and the cluster's time is {now}"))),
        (_, Some(start)) if start > now + CLOCK_SKEW => {
            Err(refused(format!("is not valid before {start}, and the cluster's time is {now}")))
        }
        (Some(issued), _) if issued + MAX_ID_TOKEN_AGE <= now => {
            Err(refused(format!("was issued at {issued}, which is more than {age} ago; get a new one")))
        }
        (Some(issued), _) => Ok(expiry.min(issued + MAX_ID_TOKEN_AGE)),
        (None, _) if expiry > now + MAX_ID_TOKEN_AGE => {
            Err(refused(format!("has no `iat`, and lasts more than {age}")))
        }
        (None, _) => Ok(expiry),
    }
}

fn flatten(name: &str, value: &Value, depth: usize, claims: &mut BTreeMap<String, Vec<String>>) {
    let text = match value {
        _ if depth > MAX_DEPTH || name.len() > MAX_CLAIM_BYTES => return,
        Value::Null => return,
        Value::Array(items) => return items.iter().for_each(|item| flatten(name, item, depth + 1, claims)),
        Value::Object(entries) => {
            for (key, inner) in entries {
                flatten(&if name.is_empty() { key.clone() } else { format!("{name}.{key}") }, inner, depth + 1, claims);
            }
            return;
        }
        Value::String(text) => text.clone(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    };
    if (1..=MAX_CLAIM_BYTES).contains(&text.len()) {
        claims.entry(name.to_owned()).or_default().push(text);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOW: i64 = 1_000_000;

    fn issuer(grants: &[&[(&str, &str)]]) -> Issuer {
        let grant = |claims: &&[(&str, &str)]| LoginGrant {
            claims: claims.iter().map(|(name, pattern)| (name.to_string(), vec![pattern.to_string()])).collect(),
            ..Default::default()
        };
        let grants = grants.iter().map(grant).collect();
        Issuer { name: "corp".into(), url: "https://id".into(), client_id: "lh".into(), grants, ..Default::default() }
    }

    /// A good token with these claims changed. A null takes the claim away.
    fn check(changes: Value, nonce_secret: &str) -> Result<IdToken, Refusal> {
        let mut payload = json!({"iss": "https://id", "aud": "lh", "sub": "s1", "iat": NOW, "exp": NOW + 300});
        let claims = payload.as_object_mut().unwrap();
        claims.extend(changes.as_object().unwrap().clone());
        claims.retain(|_, value| !value.is_null());
        IdToken::check(&payload, &issuer(&[]), nonce_secret, Timestamp(NOW * 1000))
    }

    #[test]
    fn a_token_for_another_place_time_or_login_is_refused_with_its_cause() {
        for (changes, secret, cause) in [
            (json!({"iss": "https://id/"}), "", "has the issuer"),
            (json!({"aud": ["other"]}), "", "has the audience"),
            (json!({"aud": null}), "", "has the audience"),
            (json!({"aud": ["lh", "other"], "azp": "other"}), "", "was issued to"),
            (json!({"events": {}}), "", "is no ID token"),
            (json!({"exp": NOW}), "", "expired at"),
            (json!({"exp": null}), "", "has no expiry"),
            (json!({"exp": 1e300}), "", "no time in seconds"),
            (json!({"nbf": "soon"}), "", "no time in seconds"),
            (json!({"nbf": NOW + 61}), "", "not valid before"),
            (json!({"iat": NOW + 61}), "", "not valid before"),
            (json!({"iat": NOW - 86_400}), "", "get a new one"),
            (json!({"iat": null, "exp": NOW + 86_401}), "", "has no `iat`"),
            (json!({"sub": 7}), "", "has no `sub`"),
            (json!({}), "mine", "nonce"),
            (json!({"nonce": nonce("theirs")}), "mine", "nonce"),
            (json!({"nonce": nonce("theirs")}), "", "nonce"),
        ] {
            let refusal = check(changes.clone(), secret).err().unwrap_or_else(|| panic!("{changes} passed"));
            assert!(refusal.message.contains(cause), "{changes}: {refusal}");
        }
        assert!(check(json!({"nonce": nonce("mine"), "aud": ["other", "lh"], "nbf": NOW + 60}), "mine").is_ok());
        assert_eq!(check(json!({"exp": NOW + 999_999}), "").unwrap().usable_until, Timestamp((NOW + 86_400) * 1000));
    }

    #[test]
    fn the_first_grant_whose_every_claim_fits_is_taken_and_found_again_from_the_matched_values() {
        let issuer = issuer(&[&[("groups", "sre"), ("k.io.ns", "prod")], &[("email", "*@a.b")], &[("groups", "d?v")]]);
        let position = |changes| Some(check(changes, "").unwrap().grant(&issuer)?.1.position_in(&issuer).unwrap());
        assert_eq!(position(json!({"groups": ["dev", "sre"], "k.io": {"ns": "prod"}})), Some(0));
        assert_eq!(position(json!({"groups": ["dev", "sre"]})), Some(2));
        assert_eq!(position(json!({"email": "x@a.b", "email_verified": true})), Some(1));
        assert_eq!(position(json!({"email": "x@a.b", "email_verified": "false", "groups": "SRE"})), None);
        for said in [json!(false), json!(""), json!([]), json!({})] {
            assert_eq!(position(json!({"email": "x@a.b", "email_verified": said})), None);
        }
    }

    #[test]
    fn subjects_that_differ_only_in_their_signs_get_different_names() {
        let name = |changes| check(changes, "").unwrap().user_names(&issuer(&[])).0[0].clone();
        assert_eq!(name(json!({"email": "Ann.Lee@example.com"})), "ann.lee@corp");
        assert_eq!(name(json!({"preferred_username": "../\u{1b}[2J"})), "2j@corp");
        assert_eq!(name(json!({})), "s1@corp");
        let [one, other] = ["repo:a/b-c", "repo:a-b/c"].map(|subject| name(json!({"sub": subject})));
        assert!(one != other && one.starts_with("repo-a-b-c-"), "{one} {other}");
    }
}
