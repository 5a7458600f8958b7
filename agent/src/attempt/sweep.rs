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
use super::tether::Tether;
use crate::messages::{Family, Progress, Record, STREAMS, Status, Terms};
use crate::supervisor::outputs;
use crate::tree::{self, Process, Row};
use crate::{clock, disk, spool};

/// How much of a process's environment is searched for the marker.
const MAX_ENVIRONMENT_BYTES: u64 = 4 << 20;
/// An exit brings on the next round. This one is for a process that could not be signalled or watched.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// The search for one job's processes, once no subreaper holds them together.
struct Hunt {
    family: Family,
    marker: String,
    /// The supervisor's session, where its number is known not to have been reused.
    session: Option<i32>,
    /// Whoever was found once stays found, even after losing the parent that gave it away.
    known: HashSet<Process>,
}

impl Attempt {
    /// Returns the recorded result. If there is none, it first kills what it can find of the job.
    pub(super) async fn salvage(&self, terms: &Terms, just_died: bool) -> Status {
        self.listener().take();
        let family = match self.final_record().await {
            Some(record) if record.end.is_some() => return record.end.unwrap_or_default(),
            Some(record) => record.family,
            // With the record gone the job may have run, and only its marker leads to it.
            None => Some(Family::default()),
        };
        if let Some(family) = family {
            tracing::warn!(attempt = %self.id, "its supervisor died; ending what is left of the job");
            let session = Some(family.supervisor.pid).filter(|pid| just_died && *pid > 1);
            let hunt = Hunt { family, marker: terms.marker.clone(), session, known: HashSet::new() };
            let kill_at = terms.end_of_grace(clock::now(), *self.host.lease.borrow());
            hunt.end_all(kill_at).await;
        }
        let marker = terms.marker.clone();
        disk::run(move || outputs::discard(&marker)).await;
        let detail = match family {
            Some(_) => "the job's supervisor was killed",
            None => "the agent or the job's supervisor died before the job started",
        };
        self.with_spooled(Status::ended(Ending::Unknown, family.is_some(), detail)).await
    }

    /// A child that its supervisor forked just before dying may not have signed the record yet. It holds the listening
    /// socket until it has, so the record is believed only once that is closed.
    async fn final_record(&self) -> Option<Record> {
        loop {
            let entry = self.entry.get().cloned()?;
            let (socket, record) = disk::run(move || (entry.connect(), entry.record())).await;
            let record = record.ok().filter(|record| record.terms.is_some())?;
            match socket {
                _ if record.family.is_some() || record.end.is_some() => return Some(record),
                Ok(Some(socket)) => drop(Tether::new(socket).ok()?.receive().await),
                Ok(None) => return Some(record),
                Err(_) => return None,
            }
        }
    }

    /// Adds the output that the spool holds, which can be more than a dead supervisor announced.
    pub(super) async fn with_spooled(&self, mut status: Status) -> Status {
        for (index, stream) in STREAMS.into_iter().enumerate() {
            let (entry, announced) = (self.entry.get().cloned(), self.flow(index).progress);
            let found = disk::run(move || {
                let size = spool::span(entry.as_ref()?, stream).ok()?.end;
                let last = size.saturating_sub(MAX_INLINE_OUTPUT as u64)..size;
                let (start, tail) = spool::read(entry.as_ref()?, stream, last, MAX_INLINE_OUTPUT).ok()?;
                Some((size, Some(tail).filter(|tail| start + tail.len() as u64 == size).unwrap_or_default()))
            });
            status.streams.push(match found.await {
                Some((size, tail)) if size > announced.size => Progress { size, spooled: size, tail, ..announced },
                _ => announced,
            });
        }
        status
    }
}

impl Hunt {
    async fn end_all(mut self, kill_at: Moment) {
        let mut signals: &[Signal] = &[Signal::TERM, Signal::CONT];
        loop {
            let past_grace = clock::now() >= kill_at;
            let survivor;
            (self, survivor) = disk::run(move || {
                let rows = self.find();
                for signal in signals.iter().chain(past_grace.then_some(&Signal::KILL)) {
                    tree::signal_all(&rows, self.session, *signal);
                }
                (self, rows.last().map(|row| row.process))
            })
            .await;
            signals = &[];
            let Some(survivor) = survivor else { return };
            let wake_at = if past_grace { clock::now() + LOOK_AGAIN } else { kill_at };
            tokio::select! {
                () = exit_of(survivor) => {}
                () = clock::sleep_until(wake_at) => {}
            }
        }
    }

    fn find(&mut self) -> Vec<Row> {
        let Family { supervisor, main } = self.family;
        let me = rustix::process::getpid().as_raw_pid();
        // A job may have started this agent, which then bears the marker. Its supervisors are not the job's.
        let table: Vec<Row> = tree::table().into_iter().filter(|row| row.process.pid != me && !row.dead).collect();
        let is_ours = |row: &&Row| [supervisor, main].contains(&row.process) || is_marked(row.process, &self.marker);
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
        let found = tree::with_descendants(&table, |row| {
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
        _ => tokio::time::sleep(LOOK_AGAIN).await,
    }
}
