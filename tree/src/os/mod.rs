//! The calls that differ between Linux and other Unix systems, where only a client's part of this crate is built.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "posix.rs")]
mod system;

use rustix::fs::{Mode, RawMode};

pub use self::system::*;

/// Permission bits have 16 bits on some systems.
pub fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as RawMode)
}
