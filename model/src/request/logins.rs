//! The requests about issuers and logins, and who makes a request.

use std::net::IpAddr;

use crate::{Issuer, Timestamp, User};

/// What the leader knows of a request's caller, beyond what the request says.
#[derive(Clone, Debug, Default)]
pub struct Requester {
    /// For the audit trail.
    pub address: Option<IpAddr>,
    /// The login with which they call, if they have signed in. A user may have several, with different rights.
    pub login: Option<LoginId>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoginId {
    pub user: String,
    /// The fingerprint of the login's key.
    pub key: String,
}

/// Adds or replaces an issuer.
#[derive(Clone, Debug)]
pub struct PutIssuer {
    pub issuer: Issuer,
    pub user: String,
}

/// Forgets an issuer, which voids its logins.
#[derive(Clone, Debug)]
pub struct RemoveIssuer {
    pub name: String,
    pub user: String,
}

/// Trades a token for a login. The caller must have verified the token's signature, and nothing else.
#[derive(Clone, Debug, Default)]
pub struct LogIn {
    /// The issuer as it was when its keys were used for that.
    pub issuer: Issuer,
    /// The token's claims.
    pub payload: serde_json::Value,
    /// A hash of what was signed. The signature is left out, since some can be rewritten and stay valid.
    pub token: String,
    /// What the token's [nonce](crate::id_token::nonce) must have been made from, or empty.
    pub nonce_secret: String,
    /// The fingerprint of the key that the client has proved it holds.
    pub key: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LoggedIn {
    /// With the rights of this login.
    pub user: User,
    pub expires_at: Timestamp,
}

/// Ends one login. Repeating it changes nothing.
#[derive(Clone, Debug)]
pub struct LogOut(pub LoginId);

/// Lets a revoked user sign in again.
#[derive(Clone, Debug)]
pub struct ReinstateUser {
    pub name: String,
    /// Who asks, as an event's source.
    pub source: String,
}
