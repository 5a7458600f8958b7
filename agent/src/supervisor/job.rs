//! One job under its supervisor, from setting it up to its last status.

use std::io;
use std::os::fd::OwnedFd;

use leasehand_model::link::{Start, Task};
use leasehand_model::{Ending, limits};
use leasehand_proto::Wire;
use rustix::process::{Resource, Rlimit};

use super::child::Child;
use super::guard::{Guard, Verdict};
use super::line::Line;
use super::mask::Mask;
use super::outputs::OutputFile;
use super::pump::Pumps;
use super::script::{ScriptFile, ScriptPath};
use crate::journal::Entry;
use crate::messages::{Plan, Status};
use crate::wiring::Leftovers;
use crate::{clock, wiring};

pub struct Job {
    guard: Guard,
    child: Child,
    drains: Drains,
    output: OutputFile,
    mask: Mask,
    script: Option<ScriptPath>,
}

/// What reads the job's output.
pub struct Drains {
    pumps: Pumps,
    /// For an ssh job, whose output the agent reads instead of the pumps.
    leftovers: Option<Leftovers>,
}

impl Job {
    /// Fails with the result of a job that never ran.
    ///
    /// # Safety
    ///
    /// The process must have no other thread, because this forks.
    #[allow(unsafe_code)]
    pub unsafe fn begin(plan: &Plan, entry: &Entry, line: &Line, stdin: OwnedFd) -> Result<Job, Box<Status>> {
        if clock::now() >= plan.terms.expiry(plan.lease.into()) {
            return Err(
                Status::ended(Ending::LeaseExpired, false, "the lease ran out before the job could start").into()
            );
        }
        // SAFETY: the caller has no other thread.
        unsafe { Job::set_up(plan, entry, line, stdin) }
            .map_err(|error| Status::ended(Ending::NotStarted, false, &no_process(&error)).into())
    }

    /// # Safety
    ///
    /// As for [`Job::begin`].
    #[allow(unsafe_code)]
    unsafe fn set_up(plan: &Plan, entry: &Entry, line: &Line, stdin: OwnedFd) -> io::Result<Job> {
        let start = Start::from_wire(plan.start.clone()).map_err(io::Error::other)?;
        if let Some(current) = plan.open_files {
            let limit = Rlimit { current: Some(current), ..rustix::process::getrlimit(Resource::Nofile) };
            rustix::process::setrlimit(Resource::Nofile, limit)?;
        }
        let mask = Mask::of(start.secrets.iter().map(|secret| &secret.value.0[..]));
        let guard = Guard::new(plan.terms.clone(), plan.lease.into())?;
        let mut pumps = Pumps::new(plan.terms.spool_limit, start.max_output)?;
        let output = OutputFile::create(&plan.terms.marker, &entry.home)?;
        let is_script = matches!(start.task, Some(Task::Script(_)));
        let (file, script) =
            is_script.then(|| ScriptFile::create(&plan.terms.marker, &entry.home)).transpose()?.unzip();
        let (stdio, leftovers) = if plan.terms.ssh {
            let (stdio, leftovers) = wiring::receive(stdin)?;
            (stdio, Some(leftovers))
        } else {
            let (stdout, stderr) = (io::pipe()?, io::pipe()?);
            pumps.connect(entry, [stdout.0, stderr.0], &mask);
            ([stdin, stdout.1.into(), stderr.1.into()], None)
        };
        // SAFETY: the caller has no other thread, and the pumps start theirs only once the job is watched.
        let child = unsafe { Child::fork(&start, entry, line.agent(), stdio, &output, file) }?;
        Ok(Job { guard, child, drains: Drains { pumps, leftovers }, output, mask, script })
    }

    pub fn see_through(self, line: &mut Line) -> io::Result<(Status, Drains)> {
        let Job { mut guard, child, mut drains, output, mask, script } = self;
        let started = clock::now();
        let Verdict { mut ending, mut detail, exit, lease } = guard.watch(child.pid, line, &mut drains.pumps)?;
        let failure = child.failure();
        let runtime = clock::now().since(started);
        drop(script);
        if let Err(error) = drains.pumps.drain()
            && ending == Ending::Exited
        {
            (ending, detail) = (Ending::Unknown, error.to_string());
        }
        let ran = failure.is_none();
        if let Some(cause) = failure.filter(|_| ending == Ending::Exited) {
            (ending, detail) = (Ending::NotStarted, cause);
        }
        let (outputs, complaint) = output.collect(limits::MAX_OUTPUTS_BYTES, &mask);
        if detail.is_empty() {
            detail = complaint;
        }
        let detail = String::from_utf8_lossy(&mask.apply(detail.as_bytes())).into_owned();
        let streams = drains.pumps.progress();
        let mut status = Status { lease: lease.into(), streams, ..Status::ended(ending, ran, &detail) };
        if let Some(outcome) = status.outcome.as_mut().filter(|_| ran) {
            (outcome.exit_code, outcome.signal) = (exit.exit_status(), exit.terminating_signal());
            (outcome.runtime_ms, outcome.outputs) = (runtime.to_wire(), outputs);
        }
        Ok((status, drains))
    }
}

impl Drains {
    /// A daemon that the job left may hold its pipes, and would get SIGPIPE if nobody read them.
    pub fn run_dry(self) {
        self.pumps.join();
        self.leftovers.into_iter().for_each(Leftovers::discard);
    }
}

fn no_process(error: &io::Error) -> String {
    format!("the host cannot set up a process: {error}")
}
