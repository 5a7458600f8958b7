//! What admins see of users.

mod check;

pub use self::check::parse_host_limit;
use std::time::Duration;

use crate::Timestamp;

words! {
    /// What a user may do. Each role includes those before it.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Role {
        /// Read.
        Viewer = "viewer",
        /// Run and cancel, emit events, and manage rules and schedules.
        Operator = "operator",
        /// Manage hosts, tokens, users, secrets and the cluster.
        Admin = "admin",
    }
}

words! {
    /// Whether a user's identity is accepted.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum UserState {
        /// It is not, and the user's waiting jobs fail instead of starting.
        Revoked = "revoked",
        /// It is not, but the runs that the user had submitted go on.
        Expired = "expired",
        /// It is.
        Active = "active",
    }
}

exhaustive! {
    /// What a user is allowed. An admin can have no limits but `ttl`.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct UserSpec {
        /// What they may do.
        pub role: Role,
        /// A target of names and labels that bounds their fleet, or empty for every host.
        pub hosts: String,
        /// The accounts that their jobs may run as, of which the first is their default; or empty for any.
        pub run_as: Vec<String>,
        /// Patterns of the tags that they may emit and read. Empty means none with `hosts` or `run_as`, and else any.
        pub tags: Vec<String>,
        /// How long the identity lasts. With none it renews itself.
        pub ttl: Option<Duration>,
        /// The groups that they are in, by which runbooks and approvals name them.
        pub groups: Vec<String>,
        /// They are a viewer who sees only the runs that they started, or were asked to approve.
        pub own_runs: bool,
    }
}

exhaustive! {
    /// A person or program that uses the API.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct User {
        /// Their name, in lower case. It is `NAME@ISSUER` for a user who signs in.
        pub name: String,
        /// What they are allowed.
        pub spec: UserSpec,
        /// Whether their identity is accepted.
        pub state: UserState,
        /// Who added them.
        pub created_by: String,
        /// When.
        pub created_at: Timestamp,
        /// The issuer that they last signed in with, or empty for a user whom an admin added.
        pub issuer: String,
        /// What that issuer knows them by.
        pub subject: String,
        /// When they last signed in.
        pub last_login_at: Option<Timestamp>,
    }
}

impl User {
    /// When their identity stops working.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.spec.ttl.map(|ttl| self.created_at + ttl)
    }
}

/// The user whose profile `init` writes. That key works while there is no record of this name, so the record stays.
pub const FOUNDER: &str = "admin";

impl User {
    #[doc(hidden)]
    pub fn founder() -> User {
        let spec = UserSpec { role: Role::Admin, ..Default::default() };
        User { name: FOUNDER.into(), spec, state: UserState::Active, created_by: "init".into(), ..Default::default() }
    }
}
