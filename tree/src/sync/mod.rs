//! The two ends of a sync: listing the source, and making a host's destination match the list.

mod adjust;
mod apply;
mod attributes;
mod diff;
mod hash;
mod parallel;
mod placement;
mod preview;
mod prune;
mod redact;
mod scan;
#[cfg(test)]
mod tests;
mod text_diff;
mod write;

pub use apply::{Change, Supply, apply};
pub use placement::Placement;
pub(crate) use placement::place_of_lone_file;
pub use redact::digest_secrets;
pub use scan::{Blob, Scan, scan};
