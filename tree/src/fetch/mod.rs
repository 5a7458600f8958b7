//! The two ends of a fetch: a host writes its files as a stream of frames, and the client unpacks it.

mod host_dir;
mod receive;
mod send;

pub(crate) use receive::write_frames;
pub use receive::{Received, receive};
pub use send::{Selection, send};

/// What is kept of a mode that a host gives: no set-id or sticky bit, and no writing by others.
pub(crate) const KEPT_MODE: u32 = 0o755;
const MAGIC: &[u8; 7] = b"LHFETCH";
const VERSION: u8 = 1;
/// The holes in one stream. They cost the sender nothing, but fill a file system that cannot keep them.
const MAX_HOLE_BYTES: u64 = 16 << 40;
