//! The two ends of a fetch: a host writes its files as a stream of frames, and the client unpacks it.

mod receive;
mod send;

pub use receive::{Received, receive};
pub use send::send;

const MAGIC: &[u8; 7] = b"LHFETCH";
const VERSION: u8 = 1;
