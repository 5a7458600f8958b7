//! Replaces a store's contents with a backup's, as a new generation in which nothing unfinished runs again.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use leasehand_model::leader::Leader;
use leasehand_model::records::{GENERATION_SHIFT, Head, Key, Record};
use leasehand_model::{ControllerId, Event, RunId};
use leasehand_proto::v1::backup_entry::Kind;
use leasehand_proto::v1::{self, Marker};
use prost::Message;

use super::file;
use crate::archive::Archive;
use crate::pki::Authority;
use crate::store::{MAX_COMMIT_BYTES, MAX_OPS, Op, Outcome, Pages, Precondition, Revision, Span, Store, StoreError};
use crate::upkeep::{BATCH_EVENTS, compact_history};
use crate::{Settings, clock, layout, marker};

/// What [`restore`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// The store's new generation.
    pub generation: u64,
    /// How many records the backup held.
    pub records: usize,
    /// How many unfinished runs were ended.
    pub ended_runs: usize,
    /// The cluster has never used this blob store, so archived runs, output and uploads are not there.
    pub blobs_missing: bool,
}

struct Backup {
    marker: Marker,
    head: Head,
    events: Vec<Event>,
    /// All others, in the order of their keys.
    records: Vec<Record>,
}

/// Loads a backup file into the store of `settings`, which no controller may be using.
///
/// Nothing changes until the file and the stores have been checked. From then on controllers refuse the store until a
/// restore has finished, so one that was cut short is simply run again.
///
/// Blobs that belong to a store in etcd go to an embedded store only with `leave_etcd`. That store cannot show whether
/// controllers are still running on the other, and they could never start again.
pub async fn restore(settings: &Settings, file: &Path, leave_etcd: bool) -> anyhow::Result<Restored> {
    let cluster = Authority::open(&settings.dir)?.cluster_id().to_owned();
    let (path, owner) = (file.to_owned(), cluster.clone());
    let backup = tokio::task::spawn_blocking(move || load(&path, &owner)).await?;
    let mut backup = backup.with_context(|| format!("cannot restore {}", file.display()))?;
    let records = backup.events.len() + backup.records.len();

    let (blobs, etcd) = (settings.open_blobs()?, settings.etcd.is_some());
    let of_blobs = marker::of_blobs(&blobs, &cluster).await?;
    ensure!(
        etcd || leave_etcd || of_blobs.as_ref().is_none_or(|marker| !marker.etcd),
        "the blob store {} belongs to a cluster on etcd, but with no --etcd this would restore into {}; give --etcd, or \
         to move the cluster to that store, stop every controller and give --leave-etcd",
        blobs.location(),
        settings.store_name()
    );
    let store = settings.open_store().await?;
    // A restore compacts after it has deleted the old contents, which is too late to learn that it may not.
    store.check_rights().await?;
    let archive = Archive::new(blobs.clone());
    let present = [marker::of_store(&*store, &cluster).await?, of_blobs];
    ensure!(
        store.list(Span::prefix(layout::MEMBERS)).await?.0.iter().all(|item| item.key == layout::HALTED),
        "a controller is registered in this store; stop every controller, allow a few seconds for the registration of \
         one that was killed to lapse, and restore again"
    );
    let blobs_missing = blobs.size(marker::IN_USE_BLOB).await?.is_none();
    let archived = archive.extent().await?;
    let generations = present.iter().flatten().chain([&backup.marker]).map(|marker| marker.generation);
    let generation = generations.fold(archived.last_event >> GENERATION_SHIFT, u64::max) + 1;
    // A damaged head is a reason to restore, not an obstacle.
    let replaced = store.get(layout::HEAD).await?.and_then(|head| layout::head(&head).ok()).unwrap_or_default();
    backup.head.run = backup.head.run.max(replaced.run).max(archived.last_run);
    drop_archived_runs(&mut backup.records, &archive).await?;
    let ended_runs = backup.records.iter().filter(|record| is_unfinished(record)).count();
    let contents = renew(settings, backup.head, backup.records, generation)?;

    // The records may use features, so the store must go on refusing the controllers that lack them.
    let marker = Marker { format: backup.marker.format, ..marker::fresh(&cluster, generation, etcd) };
    let target = Target::claim(&*store, &marker).await?;
    let replace = async {
        let of_blobs = Marker { format: layout::FORMAT, ..marker.clone() };
        blobs.put(marker::BLOB, of_blobs.encode_to_vec().into()).await?;
        archive_events(backup.events, &archive).await?;
        target.clear().await?;
        target.fill(contents).await?;
        target.commit(vec![marker::put(&marker)]).await
    };
    replace.await.context("the restore was cut short, and controllers refuse this store until it is run again")?;
    Ok(Restored { generation, records, ended_runs, blobs_missing })
}

fn load(path: &Path, cluster: &str) -> anyhow::Result<Backup> {
    let mut entries = file::read(BufReader::new(File::open(path)?))?.into_iter();
    let Some(Kind::Marker(marker)) = entries.next() else { bail!("it does not say whose store it holds") };
    let marker = marker::decode("the backup", &marker, cluster)?;
    let mut backup = Backup { marker, head: Head::default(), events: Vec::new(), records: Vec::new() };
    for (index, entry) in (2..).zip(entries) {
        let place = format!("entry {index}");
        match entry {
            Kind::Marker(_) => bail!("it has two markers"),
            Kind::Head(head) => backup.head = layout::decode::<v1::Head, _>(&place, &head)?,
            Kind::Record(record) => match layout::decode::<v1::Record, _>(&place, &record)? {
                Record::Event(event) => backup.events.push(*event),
                other => backup.records.push(other),
            },
        }
    }
    Ok(backup)
}

/// A run that was live in the backup may have ended and been archived since. The archive knows how it really ended, so
/// it must not be ended again as lost.
async fn drop_archived_runs(records: &mut Vec<Record>, archive: &Archive) -> anyhow::Result<()> {
    let mut numbers: Vec<_> = records.iter().filter_map(run_of).map(RunId::number).collect();
    numbers.dedup();
    let archived: HashSet<_> = archive.summaries(&numbers).await?.into_iter().map(|run| run.id).collect();
    records.retain(|record| run_of(record).is_none_or(|run| !archived.contains(&run)));
    Ok(())
}

fn run_of(record: &Record) -> Option<RunId> {
    match record.key() {
        Key::Run(run) | Key::Progress(run) | Key::Job(run, _) | Key::RunPart(run, _) => Some(run),
        _ => None,
    }
}

fn is_unfinished(record: &Record) -> bool {
    matches!(record, Record::Progress(_, progress) if progress.finished.is_none())
}

/// What the store is to hold, but for its marker.
fn renew(
    settings: &Settings,
    head: Head,
    records: Vec<Record>,
    generation: u64,
) -> anyhow::Result<BTreeMap<String, Bytes>> {
    let encoded = records.iter().map(|record| (layout::key(&record.key()), layout::encode(record.clone())));
    let mut contents: BTreeMap<_, _> = encoded.collect();
    let config = settings.leader_config(ControllerId::default());
    let (head, transitions) = Leader::restore(config, clock::now(), head, &records, generation)
        .map_err(|fault| anyhow!("the backup cannot be restored: {fault}"))?;
    let writes = transitions.into_iter().flat_map(|transition| transition.writes);
    for op in writes.map(layout::op).chain([layout::put_head(head)]) {
        match op {
            Op::Put { key, value, .. } => drop(contents.insert(key, value)),
            Op::Delete(key) => drop(contents.remove(&key)),
            Op::DeleteSpan(span) => contents.retain(|key, _| !span.contains(key)),
        }
    }
    Ok(contents)
}

/// The archive may go on past the backup's last event, so if those stayed in the store, the log would not be the
/// archive followed by the store.
async fn archive_events(mut events: Vec<Event>, archive: &Archive) -> anyhow::Result<()> {
    let archived = archive.event_coverage().await?;
    events.retain(|event| !archived.covers(event.seq));
    for batch in events.chunks(BATCH_EVENTS as usize) {
        archive.write_events(batch).await?;
    }
    Ok(())
}

/// A store that is marked as being restored, by this restore.
struct Target<'a> {
    store: &'a dyn Store,
    claimed: Revision,
}

impl<'a> Target<'a> {
    async fn claim(store: &'a dyn Store, marker: &Marker) -> anyhow::Result<Target<'a>> {
        let mark = || {
            let restoring = Marker { restoring: true, ..marker.clone() };
            store.commit(vec![Precondition::Absent(layout::LEADER.into())], vec![marker::put(&restoring)])
        };
        let mut outcome = mark().await;
        if outcome == Err(StoreError::NoSpace) {
            compact_history(store).await?;
            store.reclaim().await?;
            outcome = mark().await;
        }
        match outcome? {
            Outcome::Committed(claimed) => Ok(Target { store, claimed }),
            Outcome::Refused => bail!("a controller has just begun to lead this store; stop it, and restore again"),
        }
    }

    async fn clear(&self) -> anyhow::Result<()> {
        let mut pages = Pages::new(self.store, Span::prefix(layout::ROOT));
        while let Some(items) = pages.next().await? {
            let span = Span { start: items[0].key.clone(), end: Span::key(&items[items.len() - 1].key).end };
            self.commit(vec![Op::DeleteSpan(span)]).await?;
        }
        // The deleted keys take room until they are compacted, and etcd may not have enough for both the old contents
        // and the new.
        Ok(compact_history(self.store).await?)
    }

    async fn fill(&self, contents: BTreeMap<String, Bytes>) -> anyhow::Result<()> {
        let room = MAX_COMMIT_BYTES - layout::MARKER.len() - layout::LEADER.len();
        let (mut ops, mut bytes) = (Vec::new(), 0);
        for op in contents.into_iter().map(|(key, value)| Op::Put { key, value, lease: None }) {
            if ops.len() == MAX_OPS || bytes + op.size() > room {
                self.commit(std::mem::take(&mut ops)).await?;
                bytes = 0;
            }
            bytes += op.size();
            ops.push(op);
        }
        self.commit(ops).await
    }

    /// The guards also stop a write that timed out from landing in the midst of a later restore.
    async fn commit(&self, ops: Vec<Op>) -> anyhow::Result<()> {
        let preconditions = vec![
            Precondition::Modified(layout::MARKER.into(), self.claimed),
            Precondition::Absent(layout::LEADER.into()),
        ];
        let outcome = self.store.commit(preconditions, ops).await?;
        ensure!(outcome != Outcome::Refused, "a controller or another restore is using the store");
        Ok(())
    }
}
