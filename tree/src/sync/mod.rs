//! The two ends of a sync: listing the source, and making a host's destination match the list.

mod apply;
mod glance;
mod prune;
mod scan;
mod survey;
mod threads;

pub use apply::{Change, Placement, Supply, apply};
pub use scan::{Blob, Scan, scan};
