//! Stands in for `kernel.rs` off Linux. "Nothing is waiting" turns pacing off, and leaves the connection working.

use std::os::fd::BorrowedFd;
use std::time::Duration;

pub fn backlog(_: BorrowedFd<'_>) -> u64 {
    0
}

pub fn path(_: BorrowedFd<'_>) -> Option<(Duration, u64)> {
    Some((Duration::ZERO, 0))
}
