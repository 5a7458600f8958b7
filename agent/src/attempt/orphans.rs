//! Clears up after a supervisor that went without handing over a result.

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
use crate::supervisor::outputs;
use crate::{clock, disk, spool};

/// How much of a process's environment is searched for the marker.
const MAX_ENVIRONMENT_BYTES: u64 = 4 << 20;
/// An exit brings on the next round. This one is for a process that could not be signalled or watched.
const RESCAN_INTERVAL: Duration = Duration::from_secs(1);

/// The search for one job's processes, once no subreaper holds them together.
struct OrphanSearch {
    processes: JobProcesses,
    marker: String,
    /// The supervisor's session, where its number is known not to have been reused.
    session: Option<i32>,
    /// Whoever was found once stays found, even after losing the parent that gave it away.
    known: HashSet<Process>,
}

impl Attempt {
    /// Returns the recorded result. If there is none, it first kills what it can find of the job.
    pub(super) async fn clean_up_orphans(&self, spec: &AttemptSpec, just_died: bool) -> AttemptStatus {
        self.lock_listener().take();
        let processes = match self.final_record().await {
            Some(record) if record.end.is_some() => return record.end.unwrap_or_default(),
            Some(record) => record.processes,
            // With the record gone the job may have run, and only its marker leads to it.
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
        disk::run(move || outputs::discard(&marker)).await;
        let detail = match processes {
            Some(_) => "the job's supervisor was killed",
            None => "the agent or the job's supervisor died before the job started",
        };
        self.add_spooled_output(AttemptStatus::ended(Ending::Unknown, processes.is_some(), detail)).await
    }

    /// A child that its supervisor forked just before dying may not have signed the record yet. It holds the listening
    /// socket until it has, so the record is believed only once that is closed.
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
        // A job may have started this agent, which then bears the marker. Its supervisors are not the job's.
        let table: Vec<ProcessInfo> =
            process_tree::table().into_iter().filter(|row| row.process.pid != me && !row.dead).collect();
        let is_ours =
            |row: &&ProcessInfo| [supervisor, main].contains(&row.process) || is_marked(row.process, &self.marker);
        for row in table.iter().filter(is_ours) {
            self.known.insert(row.process);
            // A number is not reused while its session has a member, so one of ours vouches for the others.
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
        // An empty session's number is free to be reused.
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
        _ => tokio::time::sleep(RESCAN_INTERVAL).await,
    }
}
