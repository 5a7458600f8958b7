//! This controller's place among the others: its registration, the election, and what it knows of everyone.

mod directory;
mod election;
mod hush;
mod members;
mod mirror;
mod peers;
mod reach;
mod registration;

pub use directory::{Directory, Enrolled, watch_directory};
pub use election::halt;
pub use hush::Hush;
pub use members::{Members, watch_members};
pub use peers::Peers;
pub use reach::Reach;
pub use registration::{Registered, Standing, stay_registered};

/// Paces the loops that try the store or a peer again.
pub fn backoff() -> leasehand_transport::Backoff {
    leasehand_transport::Backoff::new(std::time::Duration::from_millis(50), std::time::Duration::from_millis(500))
}
