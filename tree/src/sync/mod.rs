//! The two ends of a sync: listing the source, and making a host's destination match the list.

mod adjust;
mod apply;
mod attributes;
mod cache_dir;
mod delta;
mod diff;
mod digest_cache;
mod hash;
mod pack;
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
pub use cache_dir::CacheFile;
pub use delta::{Basis, Delta, Matcher};
pub use digest_cache::{DigestCache, MAX_DIGEST_CACHE_BYTES};
pub use placement::Placement;
pub(crate) use placement::place_of_lone_file;
pub use redact::digest_secrets;
pub use scan::{Blob, Scan, scan};
