//! How a supervisor gets its attempts: over the socket that is its standard input, one at a time.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::net::SendFlags;

use super::NAME;
use crate::fd_passing;

/// The room in a supervisor's command line for its attempt's id.
pub const TITLE_BYTES: usize = 64;

/// Receives attempts from the agent's [`Pool`](super::Pool), and shows the current one in the process's title.
pub struct Inbox {
    title_at: Option<u64>,
}

impl Inbox {
    pub fn new() -> Inbox {
        let _ = rustix::thread::set_name(c"leasehand-job");
        Inbox { title_at: title_address() }
    }

    /// Waits for the next attempt's descriptors. Returns `None` once the agent has closed the socket.
    pub fn next(&self) -> io::Result<Option<[OwnedFd; 4]>> {
        let mut title = [0; TITLE_BYTES];
        let passed = fd_passing::receive(io::stdin(), &mut title)?;
        self.show(&title);
        Ok(passed.try_into().ok())
    }

    /// Tells the pool that this supervisor can take another attempt.
    pub fn announce_ready(&self) {
        self.show(&[0; TITLE_BYTES]);
        let _ = rustix::net::send(io::stdin(), &[1], SendFlags::NOSIGNAL);
    }

    /// This is only for `ps`, so a kernel that forbids it does no harm.
    fn show(&self, title: &[u8; TITLE_BYTES]) {
        if let (Some(address), Ok(memory)) = (self.title_at, File::options().write(true).open("/proc/self/mem")) {
            let _ = memory.write_all_at(title, address);
        }
    }
}

/// Where the argument after the program's name is, if it has the room that the agent gives it.
fn title_address() -> Option<u64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = stat.rsplit_once(')')?.1.split_ascii_whitespace().skip(45).map(str::parse::<u64>);
    let (start, end) = (bounds.next()?.ok()? + NAME.len() as u64 + 1, bounds.next()?.ok()?);
    (start + TITLE_BYTES as u64 + 1 == end).then_some(start)
}
