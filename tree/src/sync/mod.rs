//! The two ends of a sync: listing the source, and making a host's destination match the list.

mod apply;
mod diff;
mod hash;
mod parallel;
mod prune;
mod scan;

pub use apply::{Change, Placement, Supply, apply};
pub use scan::{Blob, Scan, scan};
