//! Checks that a store and a blob store belong to this cluster and to each other, and marks fresh ones.

use bytes::Bytes;
use leasehand_model::features;
use leasehand_proto::v1::{Marker, Versioned};
use prost::Message;

use crate::archive::{Archive, ArchiveError, Extent};
use crate::blobs::{BlobError, Blobs};
use crate::cluster;
use crate::layout::{self, FORMAT};
use crate::store::{Op, Outcome, Precondition, Store, StoreError};

pub(crate) const BLOB: &str = "marker";
/// Written once a store holds the marker too. Until then, an empty store is one whose first start was cut short.
pub(crate) const IN_USE_BLOB: &str = "in-use";

const RESTORE: &str = "stop every controller and run `leasehand restore` with your latest backup";

/// A controller cannot use its store and blob store.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MarkerError {
    /// Trying again later may work.
    #[error("{0}")]
    Unavailable(String),
    /// An operator must act.
    #[error("{0}")]
    Refused(String),
}

/// Returns the store's generation. It changes nothing in a store or blob store that it refuses.
pub async fn join(
    store: &(dyn Store + 'static),
    blobs: &Blobs,
    cluster_id: &str,
    etcd: bool,
) -> Result<u64, MarkerError> {
    let ours = match of_store(store, cluster_id).await? {
        Some(marker) => marker,
        None => initialise(store, blobs, cluster_id, etcd).await?,
    };
    if ours.restoring {
        return refuse("a restore of this store did not finish; run `leasehand restore` again".into());
    }
    let theirs = of_blobs(blobs, cluster_id).await?;
    if let Some(theirs) = theirs.as_ref().filter(|theirs| theirs.generation > ours.generation) {
        return refuse(format!(
            "the store is behind the blob store: it is of generation {}, and a restore has since begun generation {}; \
             point this controller at the restored store, or {RESTORE}",
            ours.generation, theirs.generation
        ));
    }
    if theirs.is_none_or(|theirs| theirs.pairing != ours.pairing) {
        return refuse(format!(
            "the blob store {} lacks the marker of this store, so it is not the one that the cluster shares; give \
             every controller the same --blobs (a shared directory or s3://BUCKET/PREFIX), or if it is lost, {RESTORE}",
            blobs.location()
        ));
    }
    halt_if_rolled_back(store, blobs).await?;
    if blobs.size(IN_USE_BLOB).await?.is_none() {
        blobs.put(IN_USE_BLOB, Bytes::new()).await?;
    }
    Ok(ours.generation)
}

/// The blob store is marked first, so a marked store whose blob store is not can only mean that they are not shared.
async fn initialise(
    store: &(dyn Store + 'static),
    blobs: &Blobs,
    cluster_id: &str,
    etcd: bool,
) -> Result<Marker, MarkerError> {
    let found = of_blobs(blobs, cluster_id).await?;
    let used = found.as_ref().is_some_and(|marker| marker.generation > 0)
        || blobs.size(IN_USE_BLOB).await?.is_some()
        || Archive::new(blobs.clone()).extent().await? != Extent::default();
    if !used {
        if found.is_none() {
            blobs.create(BLOB, fresh(cluster_id, 0, etcd).encode_to_vec().into()).await?;
        }
        // Whoever won the race to create it, that is the one to copy.
        let marker = of_blobs(blobs, cluster_id).await?;
        let marker = marker.ok_or_else(|| MarkerError::Unavailable("the blob store lost its new marker".into()))?;
        let _either_way = store.commit(vec![Precondition::Absent(layout::MARKER.into())], vec![put(&marker)]).await?;
    }
    // Another controller may have marked the store, and begun to use the blobs, since the store was first read.
    match of_store(store, cluster_id).await? {
        Some(marker) => Ok(marker),
        None => refuse(format!(
            "the store is empty, but the blob store {} holds this cluster's history; check --etcd, or {RESTORE}, or \
             start afresh with an empty --blobs",
            blobs.location()
        )),
    }
}

/// A store that was put back from a copy of its files keeps its generation, but not up with the archive. The controller
/// starts all the same, because the remedy begins with a backup.
async fn halt_if_rolled_back(store: &(dyn Store + 'static), blobs: &Blobs) -> Result<(), MarkerError> {
    // In this order, because both grow meanwhile.
    let archived = Archive::new(blobs.clone()).extent().await?;
    let head = store.get(layout::HEAD).await?.as_ref().map(layout::head).transpose()?.unwrap_or_default();
    if archived.last_run <= head.run && archived.last_event <= head.event {
        return Ok(());
    }
    cluster::halt(store, "the blob store holds later history").await;
    let halted = store.get(layout::HALTED).await?;
    halted.map(drop).ok_or_else(|| MarkerError::Unavailable("the store was rolled back, and cannot be halted".into()))
}

/// Raises the store's format, so that a controller that reads only older ones refuses to join.
pub(crate) async fn raise_format(store: &(dyn Store + 'static), format: u32) -> Result<(), StoreError> {
    loop {
        let item = store.get(layout::MARKER).await?.ok_or_else(|| StoreError::Broken("the marker is gone".into()))?;
        let marker = layout::message::<Marker>(layout::MARKER, &item.value)?;
        if marker.format >= format {
            return Ok(());
        }
        let precondition = Precondition::Modified(layout::MARKER.into(), item.modified);
        if store.commit(vec![precondition], vec![put(&Marker { format, ..marker })]).await? != Outcome::Refused {
            return Ok(());
        }
    }
}

/// What is wrong with the blob store of a controller that joined at `generation`, if anything.
pub(crate) async fn problem(blobs: &Blobs, cluster_id: &str, generation: u64) -> Option<String> {
    match of_blobs(blobs, cluster_id).await {
        Ok(Some(marker)) if marker.generation > generation => Some(format!(
            "a restore into another store has marked the blob store with generation {}, ahead of this store's \
             {generation}, so no controller can start; to keep this store, take a `leasehand backup`, stop every \
             controller, and restore it here",
            marker.generation
        )),
        Ok(Some(_)) => None,
        Ok(None) => Some("the blob store has lost its marker; is it mounted?".to_owned()),
        Err(error) => Some(error.to_string()),
    }
}

pub(crate) async fn of_store(store: &(dyn Store + 'static), cluster_id: &str) -> Result<Option<Marker>, MarkerError> {
    store.get(layout::MARKER).await?.map(|item| decode("the store", &item.value, cluster_id)).transpose()
}

pub(crate) async fn of_blobs(blobs: &Blobs, cluster_id: &str) -> Result<Option<Marker>, MarkerError> {
    let place = format!("the blob store {}", blobs.location());
    blobs.get(BLOB).await?.map(|bytes| decode(&place, &bytes, cluster_id)).transpose()
}

pub(crate) fn fresh(cluster_id: &str, generation: u64, etcd: bool) -> Marker {
    Marker {
        format: FORMAT,
        cluster: cluster_id.into(),
        generation,
        pairing: fastrand::u64(..),
        restoring: false,
        etcd,
    }
}

pub(crate) fn put(marker: &Marker) -> Op {
    Op::Put { key: layout::MARKER.into(), value: marker.encode_to_vec().into(), lease: None }
}

pub(crate) fn decode(place: &str, bytes: &[u8], cluster_id: &str) -> Result<Marker, MarkerError> {
    let newest = features::format(features::KNOWN);
    match (Versioned::decode(bytes), Marker::decode(bytes)) {
        (Ok(Versioned { format }), _) if format > newest => refuse(format!(
            "{place} has format {format}, which is newer than this version's {newest}; upgrade leasehand here"
        )),
        (_, Ok(marker)) if marker.format > 0 && marker.cluster == cluster_id => Ok(marker),
        (_, Ok(marker)) if marker.format > 0 => refuse(format!(
            "{place} belongs to cluster {:?}, but this controller's directory is that of cluster {cluster_id:?}; \
             use a copy of that cluster's directory, or give this cluster a store and a blob store of its own",
            String::from_iter(marker.cluster.chars().take(64))
        )),
        _ => refuse(format!("{place} has a marker that Leasehand did not write; check that it is the right one")),
    }
}

fn refuse<T>(reason: String) -> Result<T, MarkerError> {
    Err(MarkerError::Refused(reason))
}

impl From<StoreError> for MarkerError {
    fn from(error: StoreError) -> MarkerError {
        match error {
            StoreError::Broken(reason) => MarkerError::Refused(reason),
            passing => MarkerError::Unavailable(passing.to_string()),
        }
    }
}

impl From<BlobError> for MarkerError {
    fn from(error: BlobError) -> MarkerError {
        MarkerError::Unavailable(error.to_string())
    }
}

impl From<ArchiveError> for MarkerError {
    fn from(error: ArchiveError) -> MarkerError {
        MarkerError::Unavailable(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;
    use crate::store::{EmbeddedStore, Span};

    struct Scratch(tempfile::TempDir);

    impl Scratch {
        fn new() -> Scratch {
            Scratch(tempfile::tempdir().unwrap())
        }

        fn store(&self, name: &str) -> EmbeddedStore {
            EmbeddedStore::open(&self.0.path().join(name)).unwrap()
        }

        fn blobs(&self, name: &str) -> Blobs {
            Blobs::open(self.0.path().join(name).to_str().unwrap()).unwrap()
        }
    }

    async fn assert_refused_untouched(store: &(dyn Store + 'static), blobs: &Blobs, cluster: &str, why: &str) {
        let contents = async || (store.list(Span::prefix("/")).await.unwrap(), blobs.list("").await.unwrap());
        let before = contents().await;
        let joined = join(store, blobs, cluster, false).await;
        assert!(matches!(&joined, Err(MarkerError::Refused(reason)) if reason.contains(why)), "{joined:?}");
        assert_eq!(contents().await, before);
    }

    #[tokio::test]
    async fn controllers_that_start_together_all_join_if_they_share_blobs_and_else_one_does() {
        for (folders, joining) in [(["a", "a", "a"], 3), (["a", "b", "c"], 1)] {
            let scratch = Scratch::new();
            let (store, blobs) = (scratch.store("store"), folders.map(|name| scratch.blobs(name)));
            let joined = join_all(blobs.iter().map(|blobs| join(&store, blobs, "ours", false))).await;
            assert_eq!(joined.iter().filter(|joined| **joined == Ok(0)).count(), joining, "{joined:?}");
        }
    }

    #[tokio::test]
    async fn a_first_start_that_was_cut_short_is_finished() {
        let scratch = Scratch::new();
        let blobs = scratch.blobs("blobs");
        blobs.put(BLOB, fresh("ours", 0, false).encode_to_vec().into()).await.unwrap();
        assert_eq!(join(&scratch.store("store"), &blobs, "ours", false).await, Ok(0));
    }

    #[tokio::test]
    async fn what_does_not_belong_together_is_refused_untouched() {
        let scratch = Scratch::new();
        let (store, blobs) = (scratch.store("store"), scratch.blobs("blobs"));
        let (empty_store, empty_blobs) = (scratch.store("empty-store"), scratch.blobs("empty-blobs"));
        join(&store, &blobs, "ours", false).await.unwrap();
        assert_refused_untouched(&store, &empty_blobs, "theirs", "the store belongs to cluster").await;
        assert_refused_untouched(&empty_store, &blobs, "theirs", "blobs belongs to cluster").await;
        assert_refused_untouched(&store, &empty_blobs, "ours", "lacks the marker").await;
        assert_refused_untouched(&empty_store, &blobs, "ours", "the store is empty").await;
        blobs.put(BLOB, fresh("ours", 1, false).encode_to_vec().into()).await.unwrap();
        assert_refused_untouched(&store, &blobs, "ours", "the store is behind").await;
        let restoring = Marker { restoring: true, ..fresh("ours", 1, false) };
        let _ = store.commit(Vec::new(), vec![put(&restoring)]).await.unwrap();
        assert_refused_untouched(&store, &blobs, "ours", "did not finish").await;
    }
}
