//! This controller's place among the others: its registration, the election, and what it knows of everyone.

mod directory;
mod election;
mod log_throttle;
mod logins;
mod members;
mod mirror;
mod peers;
mod reachability;
mod registration;

pub use directory::{Directory, Enrolled, watch_directory};
pub use election::halt;
pub use log_throttle::LogThrottle;
pub use members::{ElectedLeader, Members, watch_members};
pub use peers::{Peers, stay_connected};
pub use reachability::Reachability;
pub use registration::{Registered, RegistrationStatus, stay_registered};

/// Paces the loops that try the store or a peer again.
pub fn backoff() -> leasehand_transport::Backoff {
    leasehand_transport::Backoff::new(std::time::Duration::from_millis(50), std::time::Duration::from_millis(500))
}
