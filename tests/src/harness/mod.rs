//! Runs real controllers, agents and commands on loopback, and leaves nothing of them behind.
//!
//! The programs must be built first (`cargo build --workspace --bins`). They are taken from the target directory of
//! the test, or from `LEASEHAND_TEST_BIN_DIR`. Like an assertion, everything here panics when it cannot do its work,
//! and a test that panics prints the end of every log.

mod clock;
mod cluster;
mod daemon;
mod jobs;
mod launch;
mod network;
mod process;
pub mod procfs;
mod sandbox;
mod wait;

pub use clock::FakeClock;
pub use cluster::{Cluster, ClusterBuilder};
pub use daemon::Daemon;
pub use jobs::{GATE, Transcript};
pub use launch::Launch;
pub use network::{NamespaceGuard, Network};
pub use process::{Output, Process};
pub use sandbox::{Sandbox, binaries, is_root, unused_address};
pub use wait::{PATIENCE, in_time, wait_for, wait_until};

pub use crate::skip;
