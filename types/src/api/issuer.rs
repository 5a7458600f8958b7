//! The OpenID Connect providers whose tokens are traded for certificates, as admins write and see them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde_json::{Value, json};

use super::notifier::{check_ca, check_url, without_defaults};
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_CLAIM_BYTES, MAX_DESCRIPTION_BYTES, MAX_GRANTS, MAX_ISSUER_BYTES, MAX_LOGIN_TTL};
use crate::syntax::{check_name, format_duration, format_size};
use crate::{Refusal, Timestamp, User, UserSpec};

/// An issuer's name is the end of its users' names.
const MAX_NAME_BYTES: usize = 40;
/// Every token of an issuer has the same values in these, so they tell no holder from another.
const COMMON_CLAIMS: [&str; 3] = ["iss", "aud", "azp"];

exhaustive! {
    /// An OpenID Connect provider, and the rights that its tokens earn.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Issuer {
        /// Its name, in lower case. Its users are called `NAME@ISSUER`.
        pub name: String,
        /// What it is for.
        pub description: String,
        /// Its tokens' `iss`, exactly.
        pub url: String,
        /// Its tokens' `aud`.
        pub client_id: String,
        /// How long a login lasts, unless its grant says otherwise; 8 hours by default.
        pub ttl: Option<Duration>,
        /// The first that matches a token gives its rights. With none, the login is denied.
        pub grants: Vec<LoginGrant>,
        /// The claim that a new user's name is made from, or empty for `preferred_username`, `email` or `sub`.
        pub name_claim: String,
        /// What a login asks the provider for besides `openid`, or empty for `email` and `profile`.
        pub scopes: Vec<String>,
        /// The port of `http://127.0.0.1:PORT/callback`, for a provider that does not allow any.
        pub redirect_port: Option<u32>,
        /// Its public keys as JSON text. A controller then never calls the provider.
        pub jwks: String,
        /// Where its keys are, if discovery does not find them on the server of `url`.
        pub jwks_url: String,
        /// The only certificate authorities to trust for it, as PEM text, or empty for the system's.
        pub ca: String,
        /// The URL of an HTTP proxy by which controllers reach it, or empty for none.
        pub proxy: String,
        /// `config apply` made it, and so may prune it.
        pub from_config: bool,
    }
}

exhaustive! {
    /// The rights of the tokens that have certain claims.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct LoginGrant {
        /// Each of these claims must fit one of its patterns, in which `*` is any text and `?` any character. A claim that
        /// is a list fits if an item does. One inside another is named with a dot, as in `realm_access.roles`.
        pub claims: BTreeMap<String, Vec<String>>,
        /// The rights. Its `ttl` is that of a login.
        pub spec: UserSpec,
    }
}

exhaustive! {
    /// An issuer, and how to sign in with it.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct IssuerStatus {
        /// The issuer.
        pub issuer: Issuer,
        /// What `leasehand login` takes. It has the controllers' addresses and pins their CA, and is no secret.
        pub link: String,
    }
}

exhaustive! {
    /// Whom the cluster takes a caller for.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Identity {
        /// The user. For a login, its `spec` is the grant that this one matched.
        pub user: User,
        /// When this profile stops working, unless it renews itself.
        pub expires_at: Option<Timestamp>,
    }
}

impl Issuer {
    /// Checks all that can be checked without a cluster, and gives each value the form in which it is stored.
    #[doc(hidden)]
    pub fn admit(&mut self) -> Result<(), Refusal> {
        self.admit_settings()?;
        ensure((1..=MAX_GRANTS).contains(&self.grants.len()), || {
            format!(
                "`grants` must have from 1 to {MAX_GRANTS} entries, as in {{claims: {{groups: sre}}, role: viewer}}"
            )
        })?;
        ensure(self.to_json().to_string().len() <= MAX_ISSUER_BYTES, || {
            format!("the issuer is larger than the limit of {}", format_size(MAX_ISSUER_BYTES as u64))
        })?;
        self.grants.iter_mut().zip(1..).try_for_each(|(grant, number)| {
            grant.admit().map_err(|refusal| Refusal::invalid(format!("grant {number}: {refusal}")))
        })
    }

    /// The same for everything but its grants.
    #[doc(hidden)]
    pub fn admit_settings(&mut self) -> Result<(), Refusal> {
        self.name.make_ascii_lowercase();
        check_name("issuer", &self.name)?;
        ensure(self.name.len() <= MAX_NAME_BYTES, || format!("an issuer's name may have {MAX_NAME_BYTES} characters"))?;
        ensure(self.description.len() <= MAX_DESCRIPTION_BYTES, || {
            format!("a description may have {MAX_DESCRIPTION_BYTES} bytes")
        })?;
        let words = [&self.url, &self.client_id, &self.name_claim, &self.jwks_url].into_iter().chain(&self.scopes);
        ensure(words.clone().all(|word| word.len() <= MAX_CLAIM_BYTES), || {
            format!("an address, a `client_id`, a claim's name and a scope may each have {MAX_CLAIM_BYTES} bytes")
        })?;
        ensure(!self.url.is_empty() && !self.client_id.is_empty(), || "an issuer needs `url` and `client_id`".into())?;
        // With keys at hand the URL is only a name, such as Kubernetes' own, and nothing is fetched from it.
        if self.jwks.is_empty() && self.jwks_url.is_empty() {
            check_secure_url("url", &self.url)?;
        }
        if !self.jwks_url.is_empty() {
            ensure(self.jwks.is_empty(), || "give `jwks` or `jwks_url`, not both".into())?;
            check_secure_url("jwks_url", &self.jwks_url)?;
        }
        if !self.jwks.is_empty() {
            check_public_keys(&self.jwks)?;
        }
        if !self.proxy.is_empty() {
            check_url("proxy", &self.proxy)?;
        }
        ensure(self.scopes.iter().all(|scope| !scope.is_empty() && !scope.contains(char::is_whitespace)), || {
            "each of `scopes` is one word, as in [email, profile, groups]".into()
        })?;
        ensure(self.redirect_port.is_none_or(|port| (1..=65_535).contains(&port)), || {
            "`redirect_port` must be from 1 to 65535".into()
        })?;
        check_ca(&self.ca)?;
        check_ttl(self.ttl)
    }

    /// A file that reads back as this issuer. No file has `from_config`.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let Issuer {
            name,
            description,
            url,
            client_id,
            ttl,
            grants,
            name_claim,
            scopes,
            redirect_port,
            jwks,
            jwks_url,
            ca,
            proxy,
            from_config: _,
        } = self;
        without_defaults(json!({
            "name": name, "description": description, "url": url, "client_id": client_id,
            "ttl": ttl.map(format_duration), "grants": Value::from_iter(grants.iter().map(LoginGrant::to_json)),
            "name_claim": name_claim, "scopes": scopes, "redirect_port": redirect_port, "jwks": jwks,
            "jwks_url": jwks_url, "ca": ca, "proxy": proxy,
        }))
    }
}

impl LoginGrant {
    /// Its `spec` as a user has it, who does not expire with their login.
    #[doc(hidden)]
    pub fn rights(&self) -> UserSpec {
        UserSpec { ttl: None, ..self.spec.clone() }
    }

    /// Checks it, and gives its rights the form in which they are stored.
    #[doc(hidden)]
    pub fn admit(&mut self) -> Result<(), Refusal> {
        for (name, patterns) in &self.claims {
            let fits = |text: &String| (1..=MAX_CLAIM_BYTES).contains(&text.len());
            ensure(fits(name) && !patterns.is_empty() && patterns.iter().all(fits), || {
                format!("the claim {:?} needs a value, of up to {MAX_CLAIM_BYTES} bytes", clipped(name, 60))
            })?;
        }
        let is_telling = |(name, patterns): (&String, &Vec<String>)| {
            !COMMON_CLAIMS.contains(&name.as_str())
                && patterns.iter().all(|pattern| pattern.contains(|c| !"*?".contains(c)))
        };
        ensure(self.claims.iter().any(is_telling), || {
            "a grant needs a claim to match, as in claims: {groups: sre}; this one would let in everybody who has a \
             token of the provider's"
                .into()
        })?;
        check_ttl(self.spec.ttl)?;
        self.spec = self.spec.clone().checked().map_err(|refusal| as_keys(&refusal.message))?;
        Ok(())
    }

    fn to_json(&self) -> Value {
        let UserSpec { role, hosts, run_as, tags, ttl, groups, own_runs } = &self.spec;
        without_defaults(json!({
            "claims": self.claims, "role": role, "groups": groups, "hosts": hosts, "run_as": run_as, "tags": tags,
            "own_runs": own_runs, "ttl": ttl.map(format_duration),
        }))
    }
}

/// A refusal that names the flags of `user add`, with the keys of a grant in their place.
fn as_keys(message: &str) -> Refusal {
    let flags = ["--hosts", "--run-as", "--tags", "--own-runs", "--role"];
    let keys = ["`hosts`", "`run_as`", "`tags`", "`own_runs`", "role:"];
    Refusal::invalid(flags.iter().zip(keys).fold(message.to_owned(), |text, (flag, key)| text.replace(flag, key)))
}

fn check_ttl(ttl: Option<Duration>) -> Result<(), Refusal> {
    ensure(ttl.is_none_or(|ttl| (Duration::from_secs(1)..=MAX_LOGIN_TTL).contains(&ttl)), || {
        format!("`ttl` must be from 1s to {}", format_duration(MAX_LOGIN_TTL))
    })
}

/// Whoever could change an answer from this address could sign in as anybody.
#[doc(hidden)]
pub fn check_secure_url(key: &str, url: &str) -> Result<(), Refusal> {
    check_url(key, url)?;
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let host = match authority.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => authority.split(':').next(),
    };
    let is_loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    ensure(scheme.eq_ignore_ascii_case("https") || host.is_some_and(is_loopback), || {
        format!("`{key}` must start with https://; plain HTTP is only for 127.0.0.1")
    })
}

fn check_public_keys(jwks: &str) -> Result<(), Refusal> {
    let set: Value = serde_json::from_str(jwks).map_err(|error| Refusal::invalid(format!("jwks: {error}")))?;
    let keys = set["keys"].as_array().map_or(&[][..], Vec::as_slice);
    ensure(!keys.is_empty(), || "`jwks` holds no key; it is JSON of the form {\"keys\": [...]}".into())?;
    ensure(keys.iter().all(|key| key.get("d").or(key.get("k")).is_none()), || {
        "`jwks` holds a private or shared key, which every viewer could read; give only public keys".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(claims: &[(&str, &str)]) -> LoginGrant {
        let claims = claims.iter().map(|(name, pattern)| (name.to_string(), vec![pattern.to_string()])).collect();
        LoginGrant { claims, ..Default::default() }
    }

    #[test]
    fn a_grant_that_every_token_would_match_is_refused() {
        for claims in [&[][..], &[("sub", "*")], &[("sub", "?*")], &[("aud", "leasehand"), ("iss", "https://a")]] {
            assert!(grant(claims).admit().unwrap_err().message.contains("needs a claim to match"), "{claims:?}");
        }
        assert_eq!(grant(&[("sub", "repo:acme/*"), ("ref", "*")]).admit(), Ok(()));
    }

    #[test]
    fn plain_http_is_only_for_loopback() {
        for url in ["https://id.example.com", "http://127.0.0.1:8/a", "http://[::1]:8", "http://localhost"] {
            assert_eq!(check_secure_url("url", url), Ok(()));
        }
        for url in ["http://id.example.com", "http://127.0.0.1.example.com", "http://localhost:8@example.com", "id"] {
            assert!(check_secure_url("url", url).is_err(), "{url}");
        }
    }
}
