//! One job under its supervisor, from setting it up to its last status.

use std::io;
use std::os::fd::OwnedFd;

use leasehand_model::link::{Start, Task};
use leasehand_model::{Content, Ending, limits};
use leasehand_proto::Wire;
use rustix::process::{Resource, Rlimit};

use super::agent_socket::AgentSocket;
use super::child::Child;
use super::job_dir::JobDir;
use super::mask::Mask;
use super::outputs::OutputFile;
use super::pump::Pumps;
use super::script::ScriptFile;
use super::watchdog::{JobEnd, Watchdog};
use crate::journal::Entry;
use crate::messages::{Assignment, AttemptStatus};
use crate::ssh_stdio::HeldPipes;
use crate::{clock, ssh_stdio};

/// A job that has been forked. [`Job::begin`] makes one, and [`Job::wait`] must follow at once, because nothing
/// enforces the time-out or the lease in between.
pub struct Job {
    watchdog: Watchdog,
    child: Child,
    drains: Drains,
    output: OutputFile,
    mask: Mask,
}

/// What reads the job's output.
pub struct Drains {
    pumps: Pumps,
    /// For an ssh job, whose output the agent reads instead of the pumps.
    held: Option<HeldPipes>,
}

impl Job {
    /// Fails with the result of a job that never ran.
    ///
    /// # Safety
    ///
    /// The process must have no other thread, because this forks.
    #[allow(unsafe_code)]
    pub unsafe fn begin(
        assignment: &Assignment,
        entry: &Entry,
        socket: &AgentSocket,
        stdin: OwnedFd,
    ) -> Result<Job, Box<AttemptStatus>> {
        if clock::now() >= assignment.spec.expiry(assignment.lease.into()) {
            return Err(AttemptStatus::ended(
                Ending::LeaseExpired,
                false,
                "the lease ran out before the job could start",
            )
            .into());
        }
        // SAFETY: the caller has no other thread.
        unsafe { Job::set_up(assignment, entry, socket, stdin) }
            .map_err(|error| AttemptStatus::ended(Ending::NotStarted, false, &no_process(&error)).into())
    }

    /// # Safety
    ///
    /// As for [`Job::begin`].
    #[allow(unsafe_code)]
    unsafe fn set_up(assignment: &Assignment, entry: &Entry, socket: &AgentSocket, stdin: OwnedFd) -> io::Result<Job> {
        let start = Start::from_wire(assignment.start.clone()).map_err(io::Error::other)?;
        if let Some(current) = assignment.open_files {
            let limit = Rlimit { current: Some(current), ..rustix::process::getrlimit(Resource::Nofile) };
            rustix::process::setrlimit(Resource::Nofile, limit)?;
        }
        let (is_play, secrets) =
            (matches!(start.task, Some(Task::Play(_))), start.secrets.iter().map(|secret| &secret.value.0[..]));
        let escaped = Vec::from_iter(secrets.clone().filter(|_| is_play).flat_map(super::play::escaped_forms));
        let mask = Mask::of(secrets.chain(escaped.iter().map(Vec::as_slice)));
        let watchdog = Watchdog::new(assignment.spec.clone(), assignment.lease.into())?;
        let mut pumps = Pumps::new(assignment.spec.spool_limit, start.max_output)?;
        let script_bytes =
            if let Some(Task::Script(Content::Inline(text))) = &start.task { Some(text.len()) } else { None };
        let marker = &assignment.spec.marker;
        // Root's directory is in memory, where a project of any size does not belong.
        let dir =
            JobDir::create(marker, super::is_root(&start.user) && !is_play, script_bytes.unwrap_or(0), &entry.home)?;
        let file = script_bytes.map(|_| ScriptFile::create(&dir)).transpose()?;
        let output = OutputFile::create(dir, marker)?;
        let (stdio, held) = if assignment.spec.ssh {
            let is_tunnel = matches!(&start.task, Some(Task::Ssh(login)) if login.tunnel.is_some());
            let (stdio, held) = ssh_stdio::receive(stdin, is_tunnel)?;
            (stdio, Some(held))
        } else {
            let (stdout, stderr) = (io::pipe()?, io::pipe()?);
            pumps.connect(entry, [stdout.0, stderr.0], &mask);
            ([stdin, stdout.1.into(), stderr.1.into()], None)
        };
        // SAFETY: the caller has no other thread, and the pumps start theirs only once the job is watched.
        let child = unsafe { Child::fork(&start, entry, socket.agent(), stdio, &output, file) }?;
        Ok(Job { watchdog, child, drains: Drains { pumps, held }, output, mask })
    }

    /// Supervises the job to its end. Returns its final status, with secrets masked, the readers of its pipes, and its
    /// emptied directory.
    pub fn wait(self, socket: &mut AgentSocket) -> io::Result<(AttemptStatus, Drains, JobDir)> {
        let Job { mut watchdog, child, mut drains, output, mask } = self;
        let started = clock::now();
        let JobEnd { mut ending, mut detail, exit, lease } =
            watchdog.watch(child.pid, socket, &mut drains.pumps, drains.held.as_mut(), &output)?;
        let failure = child.failure();
        let runtime = clock::now().since(started);
        if let Err(error) = drains.pumps.drain()
            && ending == Ending::Exited
        {
            ending = Ending::Unknown;
            detail = error.to_string();
        }
        let ran = failure.is_none();
        if let Some(cause) = failure.filter(|_| ending == Ending::Exited) {
            ending = Ending::NotStarted;
            detail = cause;
        }
        let (outputs, warning) = output.collect(limits::MAX_OUTPUTS_BYTES, &mask);
        if detail.is_empty() {
            detail = warning;
        }
        let detail = String::from_utf8_lossy(&mask.apply(detail.as_bytes())).into_owned();
        let streams = drains.pumps.progress();
        let mut status = AttemptStatus { lease: lease.into(), streams, ..AttemptStatus::ended(ending, ran, &detail) };
        if let Some(outcome) = status.outcome.as_mut().filter(|_| ran) {
            outcome.exit_code = exit.exit_status();
            outcome.signal = exit.terminating_signal();
            outcome.runtime_ms = runtime.to_wire();
            outcome.outputs = outputs;
        }
        Ok((status, drains, output.remove()))
    }
}

impl Drains {
    /// Discards output until every writer has closed the pipes. A daemon that the job left may still hold them, and
    /// would get SIGPIPE if nobody read them.
    pub fn discard_until_closed(self) {
        self.pumps.join();
        if let Some(held) = self.held {
            held.discard();
        }
    }
}

fn no_process(error: &io::Error) -> String {
    format!("the host cannot set up a process: {error}")
}
