//! Finds and kills the orphaned processes of a job whose supervisor died without a result.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::time::Duration;

use leasehand_model::limits::MAX_INLINE_OUTPUT;
use leasehand_model::{Ending, Moment};
use rustix::io::Errno;
use rustix::process::Signal;
use tokio::net::unix::pipe::Receiver;

use super::Attempt;
use super::supervisor_socket::SupervisorSocket;
use crate::messages::{AttemptSpec, AttemptStatus, JobProcesses, Record, STREAMS, StreamProgress};
use crate::process_tree::{self, Process, ProcessInfo};
use crate::supervisor::JobDir;
use crate::{clock, disk, spool};

/// How much of a process's environment is searched for the marker.
const MAX_ENVIRONMENT_BYTES: u64 = 4 << 20;
/// The search normally repeats when a process exits. This is the fallback for one that cannot be signalled.
const RESCAN_INTERVAL: Duration = Duration::from_secs(1);
/// How often a process is looked for where it cannot be watched, as before Linux 5.3, which has no pidfds.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The search for one job's processes after its supervisor, which was their subreaper, has died.
///
/// They have been reparented, so ancestry alone no longer identifies them, and the agent may be root, so a wrong guess
/// would kill a stranger. A process counts as the job's only if the journal names it, its environment has the job's
/// marker, it is in a session known to be the job's, or it descends from such a process.
struct OrphanSearch {
    processes: JobProcesses,
    marker: String,
    /// The supervisor's session, where its number is known not to have been reused.
    session: Option<i32>,
    /// The processes found by the last scan. They stay the job's even if the parent that identified them has since
    /// exited.
    known: HashSet<Process>,
}

impl Attempt {
    /// Returns the result that the supervisor recorded. If there is none, it kills what it can find of the job and
    /// returns an unknown ending.
    ///
    /// `just_died` means that the supervisor was connected a moment ago, so that its session id cannot have been
    /// reused.
    pub(super) async fn clean_up_orphans(&self, spec: &AttemptSpec, just_died: bool) -> AttemptStatus {
        self.lock_listener().take();
        let processes = match self.final_record().await {
            Some(record) if record.end.is_some() => return record.end.unwrap_or_default(),
            Some(record) => record.processes,
            // The record is unreadable, so the job may have run. Only the marker can identify its processes.
            None => Some(JobProcesses::default()),
        };
        if let Some(processes) = processes {
            tracing::warn!(attempt = %self.id, "its supervisor died; ending what is left of the job");
            let session = Some(processes.supervisor.pid).filter(|pid| just_died && *pid > 1);
            let search = OrphanSearch { processes, marker: spec.marker.clone(), session, known: HashSet::new() };
            let kill_at = spec.end_of_grace(clock::now(), *self.context.lease.borrow());
            search.end_all(kill_at).await;
        }
        let marker = spec.marker.clone();
        disk::run(move || JobDir::discard(&marker)).await;
        let detail = match processes {
            Some(_) => "the job's supervisor was killed",
            None => "the agent or the job's supervisor died before the job started",
        };
        self.add_spooled_output(AttemptStatus::ended(Ending::Unknown, processes.is_some(), detail)).await
    }

    /// Reads the journal record once it can no longer change.
    ///
    /// A supervisor can die just after its fork, before the child has written its pid to the record. The job would then
    /// seem never to have started, and yet run. The child holds the listening socket until it has written, so a record
    /// without a pid is believed only once that socket is closed.
    async fn final_record(&self) -> Option<Record> {
        loop {
            let entry = self.entry.get().cloned()?;
            let (socket, record) = disk::run(move || (entry.connect(), entry.record())).await;
            let record = record.ok().filter(|record| record.spec.is_some())?;
            match socket {
                _ if record.processes.is_some() || record.end.is_some() => return Some(record),
                Ok(Some(socket)) => drop(SupervisorSocket::new(socket).ok()?.receive().await),
                Ok(None) => return Some(record),
                Err(_) => return None,
            }
        }
    }

    /// Adds the output that the spool holds, which can be more than a dead supervisor announced.
    pub(super) async fn add_spooled_output(&self, mut status: AttemptStatus) -> AttemptStatus {
        for (index, stream) in STREAMS.into_iter().enumerate() {
            let (entry, announced) = (self.entry.get().cloned(), self.output(index).progress);
            let found = disk::run(move || {
                let size = spool::span(entry.as_ref()?, stream).ok()?.end;
                let last = size.saturating_sub(MAX_INLINE_OUTPUT as u64)..size;
                let (start, tail) = spool::read(entry.as_ref()?, stream, last, MAX_INLINE_OUTPUT).ok()?;
                Some((size, Some(tail).filter(|tail| start + tail.len() as u64 == size).unwrap_or_default()))
            });
            status.streams.push(match found.await {
                Some((size, tail)) if size > announced.size => {
                    StreamProgress { size, spooled: size, tail, ..announced }
                }
                _ => announced,
            });
        }
        status
    }
}

impl OrphanSearch {
    async fn end_all(mut self, kill_at: Moment) {
        let mut signals: &[Signal] = &[Signal::TERM, Signal::CONT];
        loop {
            let past_grace = clock::now() >= kill_at;
            let survivor;
            (self, survivor) = disk::run(move || {
                let rows = self.find();
                for signal in signals.iter().chain(past_grace.then_some(&Signal::KILL)) {
                    process_tree::signal_all(&rows, self.session, *signal);
                }
                (self, rows.last().map(|row| row.process))
            })
            .await;
            signals = &[];
            let Some(survivor) = survivor else { return };
            let wake_at = if past_grace { clock::now() + RESCAN_INTERVAL } else { kill_at };
            tokio::select! {
                () = exit_of(survivor) => {}
                () = clock::sleep_until(wake_at) => {}
            }
        }
    }

    fn find(&mut self) -> Vec<ProcessInfo> {
        let JobProcesses { supervisor, main } = self.processes;
        let me = rustix::process::getpid().as_raw_pid();
        // If the job started this agent, the agent has the marker too. It is left out, or it would kill itself and the
        // supervisors of other jobs.
        let table: Vec<ProcessInfo> =
            process_tree::table().into_iter().filter(|row| row.process.pid != me && !row.dead).collect();
        let is_ours =
            |row: &&ProcessInfo| [supervisor, main].contains(&row.process) || is_marked(row.process, &self.marker);
        for row in table.iter().filter(is_ours) {
            self.known.insert(row.process);
            // The kernel does not reuse a session id while the session has a member. So if one of the job's processes
            // is in the supervisor's session, every other member is the job's too.
            if row.session == supervisor.pid && row.session > 1 {
                self.session = Some(row.session);
            }
        }
        // Only its descendants can be in a session that one of the job's processes leads.
        let leaders: HashSet<i32> =
            table.iter().filter(|row| self.known.contains(&row.process)).map(|row| row.process.pid).collect();
        let found = process_tree::with_descendants(&table, |row| {
            self.known.contains(&row.process) || Some(row.session) == self.session || leaders.contains(&row.session)
        });
        self.known = found.iter().map(|row| row.process).collect();
        // Once the session is empty its id can go to an unrelated process, so it must no longer be matched.
        self.session = self.session.filter(|session| found.iter().any(|row| row.session == *session));
        found
    }
}

fn is_marked(process: Process, marker: &str) -> bool {
    let mut environment = Vec::new();
    let _ = File::open(format!("/proc/{}/environ", process.pid))
        .and_then(|file| file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut environment));
    let mut values = environment.split(|byte| *byte == 0).filter_map(|pair| pair.strip_prefix(b"LEASEHAND_OUTPUT="));
    !marker.is_empty() && values.any(|path| path.ends_with(marker.as_bytes()))
}

async fn exit_of(process: Process) {
    // The pipe type only tells when the descriptor is readable.
    match process.open().map(Receiver::from_owned_fd_unchecked) {
        Ok(Ok(pidfd)) => drop(pidfd.readable().await),
        Err(Errno::SRCH) => {}
        _ => {
            while process.is_alive() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }
}
