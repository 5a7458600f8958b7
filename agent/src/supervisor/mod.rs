//! The supervisor: one small process for each attempt, which outlives the agent and needs nothing from it.
//!
//! The [`Pool`] gives it the job's standard input, the entry's listening socket and its [`Plan`].
//! The main thread only keeps time, signals and reaps. Output is written by other threads, and whatever can hang on
//! the way to the job's program is done in the child, so that neither a disk nor a directory service delays a kill.

mod account;
mod child;
mod guard;
mod intake;
mod line;
mod mask;
pub mod outputs;
mod pool;
mod pump;
mod script;
mod sys;
mod transfer;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use leasehand_model::link::{Start, Task};
use leasehand_model::{Ending, limits};
use leasehand_proto::Wire;
use prost::Message;
use rustix::process::{Resource, Rlimit};

use self::child::Child;
use self::guard::{Guard, Verdict};
use self::intake::Intake;
use self::line::Line;
use self::mask::Mask;
use self::outputs::OutputFile;
pub use self::pool::{Pool, Supervisor};
use self::pump::Pumps;
use self::script::{ScriptFile, ScriptPath};
use crate::journal::Entry;
use crate::messages::{Plan, Record, Status};
use crate::tree::Process;
use crate::wiring::Leftovers;
use crate::{clock, wiring};

/// The `argv[0]` that makes either binary a supervisor.
pub const NAME: &str = "leasehand-supervisor";

pub fn main() -> io::Result<()> {
    rustix::process::setsid()?;
    sys::close_inherited();
    let (intake, me) = (Intake::new(), Process::own());
    while let Some([stdin, listener, plan]) = intake.next()? {
        let plan = read_plan(plan.into())?;
        supervise(&plan, me, stdin, listener)?;
        // No later job may be forked from memory that has held a secret, or be taken for a daemon's kin.
        if !plan.start.secrets.is_empty() || !sys::begin_afresh() || !intake.ask_for_more() {
            break;
        }
    }
    Ok(())
}

fn supervise(plan: &Plan, me: Option<Process>, stdin: OwnedFd, listener: OwnedFd) -> io::Result<()> {
    let path = |bytes: &[u8]| PathBuf::from(OsString::from_vec(bytes.into()));
    let entry = Entry { home: path(&plan.home), reserve: (!plan.reserve.is_empty()).then(|| path(&plan.reserve)) };
    let mut line = Line::new(listener);
    let (status, drains) = match begin(plan, &entry, me, stdin) {
        Ok(job) => job.see_through(&mut line).map(|(status, drains)| (status, Some(drains)))?,
        Err(status) => (*status, None),
    };
    // An agent that finds the socket closed looks in the record, so the record comes first.
    let recorded = entry.append(&Record { end: Some(status.clone()), ..Record::default() });
    line.send(&status);
    drop(line);
    if let Some((pumps, leftovers)) = drains {
        // A daemon that the job left may hold its pipes, and would get SIGPIPE if nobody read them.
        sys::reap_automatically();
        pumps.join();
        leftovers.into_iter().for_each(Leftovers::discard);
    }
    recorded
}

fn read_plan(mut file: File) -> io::Result<Plan> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(Plan::decode(bytes.as_slice())?)
}

struct Job {
    guard: Guard,
    child: Child,
    pumps: Pumps,
    /// For an ssh job, whose output the agent reads instead of the pumps.
    leftovers: Option<Leftovers>,
    output: OutputFile,
    mask: Mask,
    script: Option<ScriptPath>,
}

/// Fails with the result of a job that never ran.
fn begin(plan: &Plan, entry: &Entry, me: Option<Process>, stdin: OwnedFd) -> Result<Job, Box<Status>> {
    if clock::now() >= plan.terms.expiry(plan.lease.into()) {
        return Err(Status::ended(Ending::LeaseExpired, false, "the lease ran out before the job could start").into());
    }
    let set_up = || {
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
        let (stdio, pipes, leftovers) = if plan.terms.ssh {
            let (stdio, leftovers) = wiring::receive(stdin)?;
            (stdio, None, Some(leftovers))
        } else {
            let (stdout, stderr) = (io::pipe()?, io::pipe()?);
            ([stdin, stdout.1.into(), stderr.1.into()], Some([stdout.0, stderr.0]), None)
        };
        let child = Child::fork(&start, entry, me, stdio, &output, file)?;
        pipes.into_iter().for_each(|pipes| pumps.connect(entry, pipes, &mask));
        Ok(Job { guard, child, pumps, leftovers, output, mask, script })
    };
    set_up().map_err(|error: io::Error| {
        Status::ended(Ending::NotStarted, false, &format!("the host cannot set up a process: {error}")).into()
    })
}

impl Job {
    fn see_through(self, line: &mut Line) -> io::Result<(Status, (Pumps, Option<Leftovers>))> {
        let Job { guard, child, mut pumps, leftovers, output, mask, script } = self;
        let started = clock::now();
        let Verdict { mut ending, mut detail, exit, lease } = guard.watch(child.pid, line, &mut pumps)?;
        let runtime = clock::now().since(started);
        drop(script);
        if let Err(error) = pumps.drain()
            && ending == Ending::Exited
        {
            (ending, detail) = (Ending::Unknown, error.to_string());
        }
        let failure = child.failure();
        let ran = failure.is_none();
        if let Some(cause) = failure.filter(|_| ending == Ending::Exited) {
            (ending, detail) = (Ending::NotStarted, cause);
        }
        let (outputs, complaint) = output.collect(limits::MAX_OUTPUTS_BYTES, &mask);
        if detail.is_empty() {
            detail = complaint;
        }
        let detail = String::from_utf8_lossy(&mask.apply(detail.as_bytes())).into_owned();
        let mut status =
            Status { lease: lease.into(), streams: pumps.progress(), ..Status::ended(ending, ran, &detail) };
        if let Some(outcome) = status.outcome.as_mut().filter(|_| ran) {
            (outcome.exit_code, outcome.signal) = (exit.exit_status(), exit.terminating_signal());
            (outcome.runtime_ms, outcome.outputs) = (runtime.to_wire(), outputs);
        }
        Ok((status, (pumps, leftovers)))
    }
}
