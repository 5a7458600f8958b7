//! What the kernel knows of a TCP connection's sending side.
//!
//! A sandbox that only imitates Linux may answer with zeros or an error. Both read as "nothing is waiting", which turns
//! pacing off and leaves the connection working.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

const TCP_CLOSE: u8 = 7;

/// The bytes that were written and that the other end has not acknowledged, whether they have been sent or not.
pub fn backlog(tcp: BorrowedFd<'_>) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket this request writes one int, and the descriptor is borrowed.
    unsafe { libc::ioctl(tcp.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    u64::try_from(bytes).unwrap_or(0)
}

/// The smoothed round-trip time, and the size of a segment. None once the connection has been reset, when its backlog
/// stays as it was for ever.
pub fn path(tcp: BorrowedFd<'_>) -> Option<(Duration, u64)> {
    // SAFETY: the struct holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, and the descriptor is borrowed.
    unsafe {
        libc::getsockopt(tcp.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut length)
    };
    (info.tcpi_state != TCP_CLOSE).then(|| (Duration::from_micros(info.tcpi_rtt.into()), info.tcpi_snd_mss.into()))
}
