//! One job under its supervisor, from setting it up to its last status.

use std::io;
use std::os::fd::OwnedFd;

use leasehand_model::link::{Start, Task};
use leasehand_model::{Ending, limits};
use leasehand_proto::Wire;
use rustix::process::{Resource, Rlimit};

use super::account::Account;
use super::child::Child;
use super::guard::{Guard, Verdict};
use super::line::Line;
use super::mask::Mask;
use super::outputs::OutputFile;
use super::pump::Pumps;
use super::quick::QuickChild;
use super::script::{ScriptFile, ScriptPath};
use crate::journal::Entry;
use crate::messages::{Plan, Status};
use crate::tree::Process;
use crate::wiring::Leftovers;
use crate::{clock, wiring};

/// What a supervisor has found out before the job came.
pub struct Known {
    pub supervisor: Option<Process>,
    /// That of the agent's own user.
    pub account: Option<Account>,
}

pub struct Job<'a> {
    start: Start,
    entry: &'a Entry,
    known: &'a Known,
    guard: Guard,
    main: Main,
    drains: Drains,
    output: OutputFile,
    mask: Mask,
    script: Option<ScriptPath>,
}

enum Main {
    Forked(Child),
    /// With the job's descriptors, for a fork if it gives up.
    Quick(QuickChild, [OwnedFd; 3]),
}

/// What reads the job's output.
pub struct Drains {
    pumps: Pumps,
    /// For an ssh job, whose output the agent reads instead of the pumps.
    leftovers: Option<Leftovers>,
}

impl<'a> Job<'a> {
    /// Fails with the result of a job that never ran.
    pub fn begin(
        plan: &Plan,
        entry: &'a Entry,
        known: &'a Known,
        line: &Line,
        stdin: OwnedFd,
    ) -> Result<Job<'a>, Box<Status>> {
        if clock::now() >= plan.terms.expiry(plan.lease.into()) {
            return Err(
                Status::ended(Ending::LeaseExpired, false, "the lease ran out before the job could start").into()
            );
        }
        Job::set_up(plan, entry, known, line, stdin)
            .map_err(|error| Status::ended(Ending::NotStarted, false, &no_process(&error)).into())
    }

    fn set_up(plan: &Plan, entry: &'a Entry, known: &'a Known, line: &Line, stdin: OwnedFd) -> io::Result<Job<'a>> {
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
        let quick = known.account.as_ref().zip(known.supervisor).filter(|_| start.user.is_empty());
        let main = match quick.and_then(|(account, me)| {
            QuickChild::start(&start, account, entry, me, line.agent(), &stdio, output.path())
        }) {
            Some(child) => Main::Quick(child, stdio),
            None => Main::Forked(Child::fork(&start, entry, known.supervisor, line.agent(), stdio, &output, file)?),
        };
        Ok(Job { start, entry, known, guard, main, drains: Drains { pumps, leftovers }, output, mask, script })
    }

    pub fn see_through(self, line: &mut Line) -> io::Result<(Status, Drains)> {
        let Job { start, entry, known, mut guard, mut main, mut drains, output, mask, script } = self;
        let started = clock::now();
        let (Verdict { mut ending, mut detail, exit, lease }, failure) = loop {
            match main {
                Main::Forked(child) => break (guard.watch(child.pid, line, &mut drains.pumps)?, child.failure()),
                Main::Quick(child, stdio) => {
                    let verdict = guard.watch(child.pid, line, &mut drains.pumps)?;
                    if !child.gave_up() {
                        break (verdict, None);
                    } else if verdict.ending != Ending::Exited || guard.is_overdue() {
                        break (verdict, Some("the job was stopped before its program could run".to_owned()));
                    }
                    match Child::fork(&start, entry, known.supervisor, line.agent(), stdio, &output, None) {
                        Ok(child) => main = Main::Forked(child),
                        Err(error) => break (verdict, Some(no_process(&error))),
                    }
                }
            }
        };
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
