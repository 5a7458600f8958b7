//! Takes over the attempts that an earlier agent process left in the journal.

use std::time::Duration;

use leasehand_model::agent::Lease;
use leasehand_model::{AttemptId, Ending};
use rustix::process::Signal;

use super::Attempt;
use super::supervisor_socket::SupervisorSocket;
use crate::error::Fatal;
use crate::journal::{Entry, Journal};
use crate::messages::{AttemptSpec, AttemptStatus, Record, STREAMS};
use crate::spool;

/// How long the supervisors of guarded jobs get, together, to say what lease they hold.
const FIRST_STATUS_WAIT: Duration = Duration::from_secs(2);

/// An attempt that was found in the journal, with a connection to its supervisor if that is still running.
pub struct Recovered {
    pub id: AttemptId,
    pub spec: AttemptSpec,
    entry: Entry,
    record: Record,
    /// For each stream, an offset below which everything is stored.
    stored: [u64; 2],
    connection: Option<SupervisorSocket>,
    first_status: Option<AttemptStatus>,
}

/// Returns the attempts in the journal, and the oldest lease that a running guarded supervisor reports. The state
/// machine starts from that lease, so that it never believes in a later one than a supervisor holds.
///
/// It reads the disk on this thread, since there is no heartbeat to delay yet.
pub async fn recover(journal: &Journal) -> Result<(Vec<Recovered>, Lease), Fatal> {
    let mut all = Vec::new();
    for (id, entry) in journal.entries()? {
        let home = entry.home.clone();
        all.extend(Recovered::read(journal, id, entry).map_err(Fatal::file("read", &home))?);
    }
    let deadline = tokio::time::Instant::now() + FIRST_STATUS_WAIT;
    for recovered in all.iter_mut().filter(|recovered| recovered.spec.guarded) {
        if let Some(connection) = &recovered.connection {
            // A supervisor that someone has stopped could not answer.
            if let Some(processes) = recovered.record.processes {
                processes.supervisor.signal(Signal::CONT);
            }
            recovered.first_status = tokio::time::timeout_at(deadline, connection.receive()).await.ok().flatten();
        }
    }
    let running = all.iter().filter_map(|recovered| recovered.first_status.as_ref()).filter(|it| it.outcome.is_none());
    let lease = running.map(|status| Lease::from(status.lease)).min_by_key(|lease| lease.from);
    Ok((all, lease.unwrap_or_default()))
}

impl Recovered {
    fn read(journal: &Journal, id: AttemptId, entry: Entry) -> std::io::Result<Option<Recovered>> {
        let record = entry.record()?;
        if record.spec.as_ref().is_some_and(|spec| spec.directory != journal.instance.directory) {
            tracing::info!(attempt = %id, "dropping an entry that was copied from another state directory");
            entry.remove();
            return Ok(None);
        }
        if record.spec.as_ref().is_some_and(|spec| spec.attempt != id.to_string()) {
            tracing::info!(attempt = %id, "dropping an entry that a crash left with another attempt's record");
            entry.remove();
            return Ok(None);
        }
        let spec = record.spec.clone().unwrap_or_default();
        let socket = if spec.boot == journal.instance.boot && record.end.is_none() { entry.connect()? } else { None };
        let connection = socket.map(SupervisorSocket::new).transpose()?;
        let stored = [spool::span(&entry, STREAMS[0])?.start, spool::span(&entry, STREAMS[1])?.start];
        Ok(Some(Recovered { id, spec, entry, record, stored, connection, first_status: None }))
    }
}

impl Attempt {
    /// Waits for an adopted attempt to end, and returns its final status. It never starts a job, so none runs twice.
    pub(super) async fn resume(&self, recovered: Recovered) -> AttemptStatus {
        let Recovered { spec, entry, record, stored, connection, first_status, .. } = recovered;
        self.entry.get_or_init(|| entry);
        self.state.send_modify(|state| {
            for (output, stored) in state.outputs.iter_mut().zip(stored) {
                output.stored = stored;
                output.chunk = spool::chunk_size(spec.spool_limit);
                // With the supervisor gone, the earlier agent may already have reported a result without the tail. A
                // second report would not replace it, so the tail has to be uploaded.
                output.upload_tail = connection.is_none();
            }
        });
        match (record.end, first_status) {
            (Some(end), _) => end,
            (None, Some(end)) if end.outcome.is_some() => end,
            (None, _) if spec.boot != self.context.journal.instance.boot => {
                // A crash of the host can take the whole record with it, as can the agent's death while writing it.
                let detail =
                    if record.spec.is_some() { "the host rebooted" } else { "the host rebooted, or its agent died" };
                self.add_spooled_output(AttemptStatus::ended(Ending::Unknown, true, detail)).await
            }
            (None, first_status) => {
                // The session's streams ended with the earlier agent process, so nobody can use the job.
                if spec.ssh {
                    self.kill(Ending::Cancelled);
                }
                self.record_progress(first_status.unwrap_or_default(), false);
                self.supervise(&spec, connection, record.processes.map(|processes| processes.supervisor)).await
            }
        }
    }
}
