//! The two ends of a sync: listing the source, and making a host's destination match the list.

#[cfg(target_os = "linux")]
mod adjust;
#[cfg(target_os = "linux")]
mod apply;
#[cfg(target_os = "linux")]
mod attributes;
mod cache_dir;
mod delta;
#[cfg(target_os = "linux")]
mod diff;
mod digest_cache;
mod hash;
mod pack;
mod parallel;
mod placement;
#[cfg(target_os = "linux")]
mod preview;
#[cfg(target_os = "linux")]
mod prune;
mod redact;
mod scan;
#[cfg(all(test, target_os = "linux"))]
mod tests;
#[cfg(target_os = "linux")]
mod text_diff;
#[cfg(target_os = "linux")]
mod write;

#[cfg(target_os = "linux")]
pub use apply::{Change, Supply, apply};
pub use cache_dir::CacheFile;
pub use delta::{Basis, Delta, Matcher};
pub use digest_cache::{DigestCache, MAX_DIGEST_CACHE_BYTES};
pub use placement::Placement;
pub(crate) use placement::place_of_lone_file;
pub use redact::digest_secrets;
pub use scan::{Blob, Scan, scan};
