//! Adds segments to the archive.

use std::collections::BTreeSet;

use leasehand_model::records::Record;
use leasehand_model::{Event, Run, RunId, Timestamp, Upload};
use leasehand_proto::{Wire, v1};
use prost::Message;

use super::{Archive, Result, Segment, part_name};
use crate::layout::FORMAT;

const PART_BYTES: usize = 8 << 20;
/// A segment lists the hosts of a run that has no more than this, so that a search by host need not read its record.
const MAX_LISTED_HOSTS: usize = 100;

/// Builds one segment of runs.
///
/// For each run, call [`add`](Self::add) with each of its records and then [`end_run`](Self::end_run). Readers see
/// nothing until [`finish`](Self::finish) succeeds. A writer that is dropped leaves only loose records, which
/// [`Archive::expire_loose_records`] deletes.
pub struct RunWriter<'a> {
    archive: &'a Archive,
    id: u64,
    /// The parts that are written, and the bytes that follow them.
    parts: u64,
    pending: Vec<u8>,
    /// Where the current run's records begin, the request that made it, and its hosts if they are few.
    offset: u64,
    request: u64,
    hosts: Vec<String>,
    ids: Vec<RunId>,
    newest: Timestamp,
    runs: Vec<v1::ArchivedRun>,
    artifact_trees: BTreeSet<Upload>,
}

impl Archive {
    pub fn write_runs(&self) -> RunWriter<'_> {
        RunWriter {
            archive: self,
            id: fastrand::u64(..),
            parts: 0,
            pending: Vec::new(),
            offset: 0,
            request: 0,
            hosts: Vec::new(),
            ids: Vec::new(),
            newest: Timestamp::default(),
            runs: Vec::new(),
            artifact_trees: BTreeSet::new(),
        }
    }

    /// Archives events, which are in order, as one segment for each stretch of consecutive numbers.
    pub async fn write_events(&self, events: &[Event]) -> Result<()> {
        for events in events.chunk_by(|one, next| one.seq + 1 == next.seq) {
            let newest = events.iter().map(|event| event.time).max().unwrap_or_default();
            let segment =
                Segment { first: events[0].seq, last: events[events.len() - 1].seq, newest, id: fastrand::u64(..) };
            let contents = v1::EventSegment { format: FORMAT, events: events.to_vec().to_wire() };
            // The index is written first. If the segment then fails, the index is never read, and expires like any
            // other.
            self.write_index(&segment, events).await?;
            self.blobs.put(&self.events.catalog.name(&segment), contents.encode_to_vec().into()).await?;
        }
        Ok(())
    }
}

impl RunWriter<'_> {
    /// Adds a record of the current run. The run's own record comes first.
    pub async fn add(&mut self, record: Record) -> Result<()> {
        if let Record::Run(run) = &record {
            self.request = run.request;
            let hosts = BTreeSet::from_iter(run.hosts.iter().chain(run.step_hosts.values().flatten()));
            let listed = hosts.iter().filter(|_| hosts.len() <= MAX_LISTED_HOSTS);
            self.hosts = listed.map(ToString::to_string).collect();
        }
        self.artifact_trees.extend(record.artifacts().iter().map(|artifact| artifact.tree.clone()));
        self.pending.extend(Wire::<v1::Record>::to_wire(record).encode_length_delimited_to_vec());
        while self.pending.len() >= PART_BYTES {
            self.write_part().await?;
        }
        Ok(())
    }

    /// Ends the current run. Without its summary, the records that were added for it are passed over.
    pub fn end_run(&mut self, summary: Option<Run>) {
        let end = self.parts * PART_BYTES as u64 + self.pending.len() as u64;
        let offset = std::mem::replace(&mut self.offset, end);
        if let Some(run) = summary {
            self.ids.push(run.id);
            self.newest = self.newest.max(run.finished_at.unwrap_or_default());
            let (request, hosts) = (self.request, std::mem::take(&mut self.hosts));
            self.runs.push(v1::ArchivedRun { run: run.to_wire(), offset, length: end - offset, request, hosts });
        }
    }

    pub async fn finish(mut self) -> Result<()> {
        let (Some(first), Some(last)) = (self.ids.iter().min(), self.ids.iter().max()) else { return Ok(()) };
        let segment = Segment { first: first.number(), last: last.number(), newest: self.newest, id: self.id };
        if !self.pending.is_empty() {
            self.write_part().await?;
        }
        self.archive.write_artifact_trees(self.id, self.artifact_trees).await?;
        let contents = v1::RunSegment { format: FORMAT, part_bytes: PART_BYTES as u64, runs: self.runs };
        Ok(self.archive.blobs.put(&self.archive.runs.catalog.name(&segment), contents.encode_to_vec().into()).await?)
    }

    async fn write_part(&mut self) -> Result<()> {
        let rest = self.pending.split_off(PART_BYTES.min(self.pending.len()));
        let part = std::mem::replace(&mut self.pending, rest);
        self.archive.blobs.put(&part_name(self.id, self.parts), part.into()).await?;
        self.parts += 1;
        Ok(())
    }
}
