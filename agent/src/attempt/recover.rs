//! Takes over the attempts that an earlier agent process left in the journal.

use std::time::Duration;

use leasehand_model::agent::Lease;
use leasehand_model::{AttemptId, Ending};
use rustix::process::Signal;

use super::Attempt;
use super::tether::Tether;
use crate::error::Fatal;
use crate::journal::{Entry, Journal};
use crate::messages::{Record, STREAMS, Status, Terms};
use crate::spool;

/// How long the supervisors of guarded jobs get, together, to say what lease they hold.
const GREETING_WAIT: Duration = Duration::from_secs(2);

pub struct Recovered {
    pub id: AttemptId,
    pub terms: Terms,
    entry: Entry,
    record: Record,
    /// For each stream, an offset below which everything is stored.
    stored: [u64; 2],
    tether: Option<Tether>,
    greeting: Option<Status>,
}

/// Returns the attempts, and a lease that none of their supervisors holds less of.
///
/// It reads the disk on this thread, since there is no heartbeat to delay yet.
pub async fn recover(journal: &Journal) -> Result<(Vec<Recovered>, Lease), Fatal> {
    let mut all = Vec::new();
    for (id, entry) in journal.entries()? {
        let home = entry.home.clone();
        all.extend(Recovered::read(journal, id, entry).map_err(Fatal::file("read", &home))?);
    }
    let deadline = tokio::time::Instant::now() + GREETING_WAIT;
    for recovered in all.iter_mut().filter(|recovered| recovered.terms.guarded) {
        if let Some(tether) = &recovered.tether {
            recovered.record.family.inspect(|family| family.supervisor.signal(Signal::CONT));
            recovered.greeting = tokio::time::timeout_at(deadline, tether.receive()).await.ok().flatten();
        }
    }
    let running = all.iter().filter_map(|recovered| recovered.greeting.as_ref()).filter(|it| it.outcome.is_none());
    let lease = running.map(|status| Lease::from(status.lease)).min_by_key(|lease| lease.from);
    Ok((all, lease.unwrap_or_default()))
}

impl Recovered {
    fn read(journal: &Journal, id: AttemptId, entry: Entry) -> std::io::Result<Option<Recovered>> {
        let record = entry.record()?;
        if record.terms.as_ref().is_some_and(|terms| terms.directory != journal.instance.directory) {
            tracing::info!(attempt = %id, "dropping an entry that was copied from another state directory");
            entry.remove();
            return Ok(None);
        }
        if record.terms.as_ref().is_some_and(|terms| terms.attempt != id.to_string()) {
            tracing::info!(attempt = %id, "dropping an entry that a crash left with another attempt's record");
            entry.remove();
            return Ok(None);
        }
        let terms = record.terms.clone().unwrap_or_default();
        let socket = if terms.boot == journal.instance.boot && record.end.is_none() { entry.connect()? } else { None };
        let tether = socket.map(Tether::new).transpose()?;
        let stored = [spool::span(&entry, STREAMS[0])?.start, spool::span(&entry, STREAMS[1])?.start];
        Ok(Some(Recovered { id, terms, entry, record, stored, tether, greeting: None }))
    }
}

impl Attempt {
    /// Returns the attempt's last status. It never starts anything.
    pub(super) async fn resume(&self, recovered: Recovered) -> Status {
        let Recovered { terms, entry, record, stored, tether, greeting, .. } = recovered;
        self.entry.get_or_init(|| entry);
        self.view.send_modify(|view| {
            for (flow, stored) in view.flows.iter_mut().zip(stored) {
                (flow.stored, flow.chunk) = (stored, spool::chunk_size(terms.spool_limit));
                // The earlier process may have reported the result, and promised the rest of the output.
                flow.upload_tail = tether.is_none();
            }
        });
        match (record.end, greeting) {
            (Some(end), _) => end,
            (None, Some(end)) if end.outcome.is_some() => end,
            (None, _) if terms.boot != self.host.journal.instance.boot => {
                // A crash of the host can take the whole record with it, as can the agent's death while writing it.
                let detail =
                    if record.terms.is_some() { "the host rebooted" } else { "the host rebooted, or its agent died" };
                self.with_spooled(Status::ended(Ending::Unknown, true, detail)).await
            }
            (None, greeting) => {
                if terms.ssh {
                    self.kill(Ending::Cancelled);
                }
                self.take_progress(greeting.unwrap_or_default(), false);
                self.supervise(&terms, tether, record.family.map(|family| family.supervisor)).await
            }
        }
    }
}
