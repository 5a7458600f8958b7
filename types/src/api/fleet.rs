//! What users see of hosts, controllers and join tokens.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{HostName, Timestamp};

words! {
    /// Where a host stands.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum HostState {
        /// Its lease has run out, or it has never attached.
        Offline = "offline",
        /// It takes jobs.
        Online = "online",
        /// It finishes its jobs and takes no new ones.
        Draining = "draining",
        /// Its identity is no longer accepted.
        Revoked = "revoked",
    }
}

exhaustive! {
    /// A machine with an enrolled agent.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Host {
        /// Its name, in lower case.
        pub name: HostName,
        /// Where it stands.
        pub state: HostState,
        /// What admins say of it.
        pub labels: BTreeMap<String, String>,
        /// What it says of itself.
        pub facts: BTreeMap<String, String>,
        /// The id of the controller that holds its stream, or empty.
        pub controller: String,
        /// How many attempts it runs at once.
        pub slots: u32,
        /// How many it runs now.
        pub running: u32,
        /// When it last came online, went offline or enrolled.
        pub since: Timestamp,
        /// Describes a second agent that claims its identity, or is empty.
        pub conflict: String,
        /// The relays of its last attach, the one nearest to it first. They name themselves, so this proves nothing.
        pub via: Vec<HostName>,
        /// Its agent last reported an older release than that of the controller which describes it.
        pub behind: bool,
    }
}

exhaustive! {
    /// Something that an admin does to hosts.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum HostChange {
        /// Take jobs again.
        #[default]
        Resume,
        /// Take no new jobs.
        Drain,
        /// Set and remove labels.
        Label {
            /// Labels to add or replace.
            set: BTreeMap<String, String>,
            /// Keys of labels to remove.
            remove: Vec<String>,
        },
        /// Refuse its identity from now on.
        Revoke,
        /// Forget it, which frees its name.
        Remove,
    }
}

exhaustive! {
    /// What a join token allows.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct TokenSpec {
        /// Labels that its hosts get.
        pub labels: BTreeMap<String, String>,
        /// How many hosts may join with it: one by default, and any number if zero.
        pub uses: Option<u32>,
        /// How long it is valid; an hour by default.
        pub ttl: Option<Duration>,
        /// A glob that its hosts' names must match, or empty.
        pub name: String,
        /// Whether a machine may take over the name of an offline host.
        pub replace: bool,
        /// Forget its hosts once they have been offline so long.
        pub ephemeral: Option<Duration>,
    }
}

exhaustive! {
    /// A join token, without its secret.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Token {
        /// Its public id.
        pub id: String,
        /// What it allows.
        pub spec: TokenSpec,
        /// How many hosts have joined with it.
        pub used: u32,
        /// Who made it.
        pub created_by: String,
        /// When it stops working.
        pub expires_at: Timestamp,
    }
}

exhaustive! {
    /// The control plane as one controller sees it.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Status {
        /// The registered controllers.
        pub controllers: Vec<Controller>,
        /// The store's health.
        pub store: StoreStatus,
        /// Why the blob store cannot be used, or empty.
        pub blobs_problem: String,
        /// Enrolled hosts.
        pub hosts: u32,
        /// Those of them that hold a lease.
        pub hosts_online: u32,
    }
}

exhaustive! {
    /// One registered controller.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Controller {
        /// The id of its registration.
        pub id: String,
        /// Where others reach it.
        pub address: String,
        /// Its version.
        pub version: String,
        /// Whether it leads.
        pub leader: bool,
        /// When it registered.
        pub since: Timestamp,
    }
}

exhaustive! {
    /// The store's health.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct StoreStatus {
        /// `embedded` or `etcd`.
        pub kind: String,
        /// Whether it takes reads and writes.
        pub healthy: bool,
        /// Alarms, and members that do not answer.
        pub problems: Vec<String>,
        /// The size of its file.
        pub size_bytes: u64,
        /// How much of that is in use.
        pub used_bytes: u64,
        /// How many times its data has been restored from a backup.
        pub generation: u64,
    }
}
