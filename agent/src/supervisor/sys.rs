//! The supervisor's few calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::unistd::ForkResult;
use rustix::process::{Pid, WaitOptions};

/// What [`signal_next_write`] asks for. Its default action is none, so one that comes after the job's end is harmless.
pub const WRITE_SIGNAL: Signal = Signal::SIGURG;

/// Closes every descriptor from 3 up: those that the agent's own parent leaked, or those that an exec would close.
///
/// # Safety
///
/// Nothing in this process may afterwards use or close a descriptor above 2 that is open now.
pub unsafe fn close_inherited() {
    // SAFETY: the caller gives these descriptors up.
    if unsafe { libc::syscall(libc::SYS_close_range, 3u32, u32::MAX, 0u32) } == 0 {
        return;
    }
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: as above. The listing's own descriptor is closed already, which makes this call fail harmlessly.
        unsafe { libc::close(descriptor) };
    }
}

/// Returns the child's pid, or `None` in the child.
///
/// # Safety
///
/// The process must have no other thread. One could hold a lock, such as the allocator's, that the child then needs.
pub unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with no other thread the child inherits no held lock, and may run any code.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(Pid::from_raw(child.as_raw())),
        ForkResult::Child => Ok(None),
    }
}

/// Gives every signal its default action, and unblocks them all.
pub fn reset_signals() -> io::Result<()> {
    // The C library refuses to touch its own two signals, which its posix_spawn leaves ignored.
    let default_action = [0u64; 8];
    let last = libc::SIGRTMAX();
    for signal in (1..=last).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: zeroes are the kernel's `sigaction` for SIG_DFL on every architecture, and the array is larger than it.
        unsafe {
            let set_size = (last as usize).div_ceil(8);
            libc::syscall(libc::SYS_rt_sigaction, signal, default_action.as_ptr(), ptr::null_mut::<u8>(), set_size);
        }
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Leaves it to the kernel to reap children from now on.
pub fn reap_automatically() {
    // SAFETY: ignoring a signal installs no handler.
    let _ = unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigIgn) };
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
}

/// Undoes what a job's supervision did to this process's signals. Returns false if a descendant is left.
pub fn reset_for_reuse() -> bool {
    // SAFETY: the default action installs no handler.
    let restored = unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) };
    restored.is_ok()
        && rustix::process::wait(WaitOptions::NOHANG).err() == Some(rustix::io::Errno::CHILD)
        && SigSet::empty().thread_set_mask().is_ok()
}

/// Has the kernel signal this process once, when a file in `dir` is next written or moved there.
///
/// This is dnotify. inotify allows a user only 128 instances, where a host can have thousands of supervisors, and takes
/// milliseconds to close one.
pub fn signal_next_write(dir: BorrowedFd<'_>) {
    // From <fcntl.h>, which the libc crate does not have in full.
    const F_SETSIG: libc::c_int = 10;
    const DN_MODIFY: libc::c_int = 0x2;
    const DN_CREATE: libc::c_int = 0x4;
    // SAFETY: both commands take an integer, and the descriptor is open.
    unsafe {
        // Without the first call the signal would be SIGIO, which kills.
        if libc::fcntl(dir.as_raw_fd(), F_SETSIG, WRITE_SIGNAL as libc::c_int) == 0 {
            libc::fcntl(dir.as_raw_fd(), libc::F_NOTIFY, DN_MODIFY | DN_CREATE);
        }
    }
}
