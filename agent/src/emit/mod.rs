//! Lets programs on a host emit events through its agent: the `emit` command, and the socket that it talks to.
//!
//! The command sends one request and closes its half of the connection. The agent sends one reply.

mod command;
mod socket;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use command::Args;
pub(crate) use command::run;
use leasehand_proto::v1;
use rustix::fs::{Mode, OFlags};
pub(crate) use socket::Socket;

/// Tells a job where its agent's socket is.
pub(crate) const DIR_VARIABLE: &str = "LEASEHAND_AGENT_DIR";

const SOCKET: &str = "emit.sock";
/// The version of the two messages. An upgrade leaves a new command talking to an old agent for a while.
const FORMAT: u32 = 1;
/// The longest that the agent keeps trying, which must be less than the cluster remembers a request id.
const MAX_PATIENCE: Duration = Duration::from_secs(45);

#[derive(prost::Message)]
struct Request {
    #[prost(uint32, tag = "1")]
    format: u32,
    #[prost(message, required, tag = "2")]
    event: v1::EmitRequest,
    #[prost(uint64, tag = "3")]
    patience_ms: u64,
}

#[derive(prost::Message)]
struct Reply {
    /// The event's number, or zero if it failed.
    #[prost(uint64, tag = "1")]
    seq: u64,
    #[prost(enumeration = "Fault", tag = "2")]
    fault: i32,
    #[prost(string, tag = "3")]
    message: String,
    /// An earlier event had the same key.
    #[prost(bool, tag = "4")]
    existing: bool,
}

/// Why there is no event. The numbers are exit codes, and mean what they do for `leasehand`.
#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
enum Fault {
    BadInput = 2,
    Unavailable = 4,
    InDoubt = 5,
}

/// A path to the socket that fits a socket's address, however long that of `dir` is. It holds while the handle does.
fn short_path(dir: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    let handle = rustix::fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", handle.as_raw_fd());
    Ok((handle, path.into()))
}
