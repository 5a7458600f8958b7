//! Finds runs and events in the archive.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use leasehand_model::records::Record;
use leasehand_model::run::Execution;
use leasehand_model::{Event, HostName, Run, RunFilter, RunId};
use leasehand_proto::{Wire, v1};
use prost::Message;

use super::{
    Archive, ArchiveError, Extent, IndexedRun, MAX_CACHED_EXECUTION_BYTES, Result, Segment, damaged, part_name,
};
use crate::layout::FORMAT;

/// Few records are larger, and the rest of one takes further reads.
const BYTES_READ_FOR_A_RECORD: u64 = 128 << 10;

/// A run's segment, that segment's runs, and which of them it is.
type Found = (Segment, Arc<Vec<IndexedRun>>, usize);

impl Archive {
    /// The run with this serial number, with all its jobs. Late results stay in the store.
    pub async fn run(&self, number: u64) -> Result<Option<Arc<Execution>>> {
        let Some((segment, runs, index)) = self.find(&[number]).await?.remove(&number) else { return Ok(None) };
        let indexed = &runs[index];
        if let Some(execution) = self.executions.get(number).filter(|execution| execution.record().id == indexed.run.id)
        {
            return Ok(Some(execution));
        }
        let share = |execution| match indexed.bytes.end - indexed.bytes.start {
            ..=MAX_CACHED_EXECUTION_BYTES => self.executions.keep(number, execution),
            _ => Arc::new(execution),
        };
        match self.records(&segment, indexed, usize::MAX).await? {
            Some(records) => Ok(Execution::gather(records).pop().map(share)),
            // The records are missing. Retention deletes a segment before its records, so if the segment has gone too,
            // the run has just expired and nothing is damaged.
            None if !self.runs.catalog.current().await?.contains(&segment) => Ok(None),
            None => Err(damaged(&self.runs.catalog.name(&segment), "the blobs with its runs' records are missing")),
        }
    }

    /// Those of the runs with these serial numbers that are archived, in the order given.
    pub async fn summaries(&self, numbers: &[u64]) -> Result<Vec<Run>> {
        let found = self.find(numbers).await?;
        Ok(numbers.iter().filter_map(|number| found.get(number)).map(|(_, runs, at)| runs[*at].run.clone()).collect())
    }

    /// Whether the targets of the run with this serial number matched a host. None if it is not archived.
    pub async fn has_host(&self, number: u64, host: &HostName) -> Result<Option<bool>> {
        let Some((segment, runs, index)) = self.find(&[number]).await?.remove(&number) else { return Ok(None) };
        if let Some(listed) = runs[index].lists_host(host) {
            return Ok(Some(listed));
        }
        Ok(match self.records(&segment, &runs[index], 1).await?.as_deref() {
            Some([Record::Run(run)]) => Some(run.has_host(host)),
            _ => None,
        })
    }

    /// The runs with ids in `among` that match, newest first. A run whose hosts its segment does not list is taken to
    /// have the filter's host, and [`has_host`](Self::has_host) must confirm that.
    pub async fn runs(&self, filter: &RunFilter, among: Range<RunId>, limit: usize) -> Result<Vec<Run>> {
        if limit == 0 || !filter.states.is_empty() && !filter.states.iter().any(|state| state.is_final()) {
            return Ok(Vec::new());
        }
        // A run comes after its parent, and after the run that it resumes or rolls back.
        let lowest = [filter.parent, filter.derived_from].into_iter().flatten().fold(among.start, RunId::max);
        let mut segments = self.runs.catalog.current().await?.to_vec();
        segments.retain(|segment| segment.first <= among.end.number() && segment.last >= lowest.number());
        segments.retain(|segment| filter.since.is_none_or(|since| segment.newest >= since));
        segments.sort_unstable_by_key(|segment| Reverse(segment.last));
        let mut found = BTreeMap::<RunId, Run>::new();
        for segment in segments {
            if found.len() == limit && found.keys().next().is_some_and(|lowest| lowest.number() > segment.last) {
                break;
            }
            // Segments that are cached would otherwise be searched without a break.
            tokio::task::yield_now().await;
            for indexed @ IndexedRun { run, .. } in self.runs_of(&segment).await?.iter() {
                let may_have_host = filter.host.as_ref().and_then(|host| indexed.lists_host(host)) != Some(false);
                if among.contains(&run.id) && may_have_host && filter.matches(run) {
                    found.entry(run.id).or_insert_with(|| run.clone());
                }
            }
            while found.len() > limit {
                found.pop_first();
            }
        }
        Ok(found.into_values().rev().collect())
    }

    /// The run that a request made, if it is in one of the batches that begin and end with these runs.
    pub async fn made_by(&self, request: u64, batches: &[(RunId, RunId)]) -> Result<Option<RunId>> {
        let ends: Vec<_> = batches.iter().flat_map(|(first, last)| [first.number(), last.number()]).collect();
        if ends.is_empty() {
            return Ok(None);
        }
        for segment in self.runs.catalog.current().await?.iter() {
            if ends.iter().any(|number| segment.covers(*number))
                && let Some(indexed) = self.runs_of(segment).await?.iter().find(|indexed| indexed.request == request)
            {
                return Ok(Some(indexed.run.id));
            }
        }
        Ok(None)
    }

    /// The next events after `seq`, as far as one segment has them. Their numbers are consecutive, but the first is
    /// above `seq + 1` across a restore, or where retention has deleted what came between.
    pub async fn events_after(&self, seq: u64) -> Result<Vec<Event>> {
        let next = seq.saturating_add(1);
        let known = self.events.catalog.known().await?;
        if let Some(segment) = known.iter().find(|segment| segment.covers(next))
            && let Some(events) = self.events_of(segment, seq).await?
        {
            return Ok(events);
        }
        for segment in self.events.catalog.current().await?.iter().filter(|segment| segment.last > seq) {
            if let Some(events) = self.events_of(segment, seq).await? {
                return Ok(events);
            }
        }
        Ok(Vec::new())
    }

    pub async fn extent(&self) -> Result<Extent> {
        let last = |segments: Arc<[Segment]>| segments.iter().map(|segment| segment.last).max().unwrap_or(0);
        let last_run = last(self.runs.catalog.current().await?);
        Ok(Extent { last_run, last_event: last(self.events.catalog.current().await?) })
    }

    async fn find(&self, numbers: &[u64]) -> Result<BTreeMap<u64, Found>> {
        let (mut wanted, mut found) = (BTreeSet::from_iter(numbers.iter().copied()), BTreeMap::new());
        let mut searched = BTreeSet::new();
        for relist in [false, true] {
            if wanted.is_empty() {
                break;
            }
            let listed = if relist { self.runs.catalog.current().await? } else { self.runs.catalog.known().await? };
            let covers =
                |segment: &Segment, wanted: &BTreeSet<u64>| wanted.range(segment.first..=segment.last).next().is_some();
            let mut segments: Vec<_> = listed.iter().filter(|segment| covers(segment, &wanted)).collect();
            // One long-lived run widens its segment's range over many numbers that the segment does not hold. The
            // narrowest segments are the likeliest to hold a run, so they are read first.
            segments.sort_unstable_by_key(|segment| (segment.last - segment.first, segment.id));
            for segment in segments {
                if !covers(segment, &wanted) || !searched.insert(segment.id) {
                    continue;
                }
                let runs = self.runs_of(segment).await?;
                for (index, IndexedRun { run, .. }) in runs.iter().enumerate() {
                    if wanted.remove(&run.id.number()) {
                        found.insert(run.id.number(), (*segment, runs.clone(), index));
                    }
                }
            }
        }
        Ok(found)
    }

    /// Empty if retention has deleted the segment.
    pub(super) async fn runs_of(&self, segment: &Segment) -> Result<Arc<Vec<IndexedRun>>> {
        if let Some(runs) = self.runs.cache.get(segment.id) {
            return Ok(runs);
        }
        let name = self.runs.catalog.name(segment);
        let Some(v1::RunSegment { part_bytes, runs, .. }) = self.read(&name).await? else { return Ok(Arc::default()) };
        let indexed = |v1::ArchivedRun { run, offset, length, request, hosts }| {
            let run = Run::from_wire(run).map_err(|error| damaged(&name, error))?;
            let bytes = offset..offset.saturating_add(length);
            Ok(IndexedRun { run, request, hosts, bytes, part_bytes: part_bytes.max(1) })
        };
        Ok(self.runs.cache.keep(segment.id, runs.into_iter().map(indexed).collect::<Result<_>>()?))
    }

    /// A run's first records, up to `limit`. It decodes a part at a time, so that a wide run is never in memory both
    /// encoded and decoded.
    async fn records(&self, segment: &Segment, indexed: &IndexedRun, limit: usize) -> Result<Option<Vec<Record>>> {
        let (mut records, mut pending, mut at) = (Vec::new(), Vec::new(), indexed.bytes.start);
        while at < indexed.bytes.end {
            let (name, start) = (part_name(segment.id, at / indexed.part_bytes), at % indexed.part_bytes);
            let length = (indexed.part_bytes - start).min(indexed.bytes.end - at);
            let length = length.min((limit as u64).saturating_mul(BYTES_READ_FOR_A_RECORD));
            let Some(bytes) = self.blobs.get_range(&name, start..start + length).await? else { return Ok(None) };
            at += length;
            pending.extend_from_slice(&bytes);
            let mut rest = pending.as_slice();
            while let Some(encoded) = delimited(&mut rest) {
                let record = v1::Record::decode(encoded).map_err(|error| damaged(&name, error))?;
                records.push(Record::from_wire(record).map_err(|error| damaged(&name, error))?);
                if records.len() == limit {
                    return Ok(Some(records));
                }
            }
            if bytes.len() as u64 != length || at == indexed.bytes.end && !rest.is_empty() {
                return Err(damaged(&name, "it ends too soon"));
            }
            pending.drain(..pending.len() - rest.len());
        }
        Ok(Some(records))
    }

    pub(super) async fn events_of(&self, segment: &Segment, after: u64) -> Result<Option<Vec<Event>>> {
        let events = match self.events.cache.get(segment.id) {
            Some(events) => events,
            None => {
                let name = self.events.catalog.name(segment);
                let Some(v1::EventSegment { events, .. }) = self.read(&name).await? else { return Ok(None) };
                let events = Vec::<Event>::from_wire(events).map_err(|error| damaged(&name, error))?;
                if !events.iter().map(|event| event.seq).eq(segment.first..=segment.last) {
                    return Err(damaged(&name, "it lacks events that its name promises"));
                }
                self.events.cache.keep(segment.id, events)
            }
        };
        Ok(Some(events.iter().filter(|event| event.seq > after).cloned().collect()))
    }

    pub(super) async fn read<M: Message + Default>(&self, name: &str) -> Result<Option<M>> {
        let decode = |bytes: Bytes| match v1::Versioned::decode(&*bytes).map_err(|error| damaged(name, error))?.format {
            0 => Err(damaged(name, "it names no format")),
            format if format > FORMAT => Err(ArchiveError::Newer { name: name.into(), format }),
            _ => M::decode(&*bytes).map_err(|error| damaged(name, error)),
        };
        self.blobs.get(name).await?.map(decode).transpose()
    }
}

impl IndexedRun {
    /// Whether it has a host, if its segment says.
    fn lists_host(&self, host: &HostName) -> Option<bool> {
        (!self.hosts.is_empty()).then(|| self.hosts.iter().any(|name| name == host.as_str()))
    }
}

/// Takes one length-delimited message off the front, if all of it is there.
fn delimited<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut rest = *bytes;
    let length = prost::decode_length_delimiter(&mut rest).ok()?;
    let message = rest.get(..length)?;
    rest.advance(length);
    *bytes = rest;
    Some(message)
}
