//! A snapshot is one moment of the store, whatever happens while it is read.

use std::sync::Arc;

use futures::TryStreamExt;
use leasehand_controller::store::{EmbeddedStore, MAX_OPS, MAX_PAGE, StoreError};
use leasehand_tests::etcd::EtcdCluster;

use super::*;

#[tokio::test]
async fn a_snapshot_of_redb_outlasts_writes_and_compaction() {
    let dir = tempfile::tempdir().unwrap();
    assert_outlasts_writes(Arc::new(EmbeddedStore::open(&dir.path().join("store")).unwrap())).await;
}

#[tokio::test]
async fn a_snapshot_of_etcd_outlasts_writes_and_holds_compaction_back_only_until_its_end() {
    let cluster = EtcdCluster::start(1).await;
    let store = Arc::new(cluster.store(&[0]).await);
    let revision = assert_outlasts_writes(store.clone()).await;
    store.compact(revision).await.unwrap();
    assert_eq!(store.range(&Span::prefix("k/"), 1, Some(revision - 1)).await, Err(StoreError::Compacted));
}

async fn assert_outlasts_writes(store: Arc<dyn Store>) -> Revision {
    let snapshot = || store.clone().snapshot(Span::prefix("k/"));
    assert_eq!(snapshot().try_concat().await, Ok(Vec::new()));
    let names: Vec<_> = (0..MAX_PAGE * 5 / 2).map(|n| format!("k/{n:05}")).collect();
    for names in names.chunks(MAX_OPS) {
        write(&*store, names.iter().map(|name| put(name, "old")).collect::<Vec<_>>()).await;
    }
    let mut pages = snapshot();
    let mut items = pages.try_next().await.unwrap().unwrap();
    assert!(items.len() < names.len());
    write(&*store, [Op::DeleteSpan(Span::prefix("k/01")), put("k/02000", "new"), put("k/later", "new")]).await;
    let revision = write(&*store, [put("other", "")]).await;
    store.compact(revision).await.unwrap();
    items.extend(pages.try_concat().await.unwrap());
    assert!(items.iter().map(|item| &item.key).eq(&names) && items.iter().all(|item| item.value == "old"));
    revision
}
