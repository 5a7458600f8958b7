//! The supervisor: a small process that runs one attempt at a time, outlives the agent and needs nothing from it.
//!
//! The [`Pool`] gives it the job's standard input, the entry's listening socket, a socket to the agent and its
//! [`Assignment`].
//!
//! The main thread only keeps time, signals and reaps. Output is written by other threads, and whatever can hang on the
//! way to the job's program is done in the child, so that neither a disk nor a directory service delays a kill.

mod account;
mod agent_socket;
mod child;
mod environment;
mod etc_environment;
mod host_file;
mod inbox;
mod job;
mod job_dir;
mod limits_conf;
mod mask;
mod outputs;
mod play;
mod pool;
mod pump;
mod save;
mod script;
mod supply;
mod sys;
mod transfer;
mod tunnel;
mod watchdog;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use prost::Message;

use self::agent_socket::AgentSocket;
use self::inbox::Inbox;
use self::job::Job;
pub use self::job_dir::JobDir;
pub use self::pool::{Pool, Supervisor, inherited_variables};
use crate::journal::Entry;
use crate::messages::{Assignment, Record};

/// The `argv[0]` that makes either binary a supervisor.
pub const NAME: &str = "leasehand-supervisor";

/// Sees to attempts until the agent has no more, or one leaves this process unfit for another.
///
/// # Safety
///
/// The process must have no other thread, and nothing in it may own a descriptor above 2.
#[allow(unsafe_code)]
pub unsafe fn main() -> io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: nothing owns these descriptors.
    unsafe { sys::close_inherited() };
    let inbox = Inbox::new();
    while let Some([stdin, listener, agent, assignment]) = inbox.next()? {
        let assignment = read_assignment(assignment.into())?;
        // SAFETY: the process began with one thread, and each earlier call that succeeded has joined those it started.
        unsafe { supervise(&assignment, stdin, AgentSocket::new(listener, agent)) }?;
        // The supervisor exits instead of taking another job in three cases: the job's user could leave sudo
        // credentials to the next (see `may_share`); this memory has held a secret, which the next fork would copy; or
        // the job left a daemon, which would be killed as part of the next job's tree.
        if !may_share(&assignment.start.user) || !assignment.start.secrets.is_empty() || !sys::reset_for_reuse() {
            break;
        }
        inbox.announce_ready();
    }
    Ok(())
}

/// Whether jobs of this user may run one after another under the same supervisor.
///
/// Such jobs have the same parent and session, which is what sudo keys its cached credentials on. A job could then use
/// sudo on the strength of the password that the job before it gave. So only root, which has nothing to gain, may
/// share.
fn may_share(user: &str) -> bool {
    is_root(user)
}

fn is_root(user: &str) -> bool {
    matches!(user, "" | "root") && rustix::process::geteuid().is_root()
}

/// Logs the lines of limits.conf and /etc/environment that jobs cannot use.
pub fn warn_of_mistakes_in_login_files() {
    limits_conf::warn_of_mistakes();
    etc_environment::warn_of_mistakes();
}

/// Runs one job and records its end. If that succeeds, every thread that it started has been joined.
///
/// # Safety
///
/// The process must have no other thread.
#[allow(unsafe_code)]
unsafe fn supervise(assignment: &Assignment, stdin: OwnedFd, mut socket: AgentSocket) -> io::Result<()> {
    let path = |bytes: &[u8]| PathBuf::from(OsString::from_vec(bytes.into()));
    let entry = Entry {
        home: path(&assignment.home),
        reserve: (!assignment.reserve.is_empty()).then(|| path(&assignment.reserve)),
    };

    // SAFETY: the caller has no other thread.
    let (status, remains) = match unsafe { Job::begin(assignment, &entry, &socket, stdin) } {
        Ok(job) => job.wait(&mut socket).map(|(status, drains, dir)| (status, Some((drains, dir))))?,
        Err(status) => (*status, None),
    };
    // An agent that finds the socket closed looks for the result in the record, and takes its absence for a crash. So
    // the record is written before the socket is closed.
    let recorded = entry.append(&Record { end: Some(status.clone()), ..Record::default() });
    socket.close_with(&status);
    if let Some((drains, dir)) = remains {
        // On a disk, removing a directory is slow enough to show in a tiny job's time, so the result goes first.
        drop(dir);
        sys::reap_automatically();
        drains.discard_until_closed();
    }
    recorded
}

fn read_assignment(mut file: File) -> io::Result<Assignment> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(Assignment::decode(bytes.as_slice())?)
}
