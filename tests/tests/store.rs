//! One conformance suite for both stores, and what each must do under its own faults.

#[path = "store/conformance.rs"]
mod conformance;
#[path = "store/embedded.rs"]
mod embedded;
#[path = "store/etcd.rs"]
mod etcd;
#[path = "store/snapshots.rs"]
mod snapshots;

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use leasehand_controller::store::{Change, LeaseId, Op, Outcome, Result, Revision, Span, Store};

const PATIENCE: Duration = Duration::from_secs(60);
const MINUTE: Duration = Duration::from_secs(60);

type Watch = BoxStream<'static, Result<Vec<Change>>>;

fn put(key: &str, value: impl Into<Bytes>) -> Op {
    Op::Put { key: key.into(), value: value.into(), lease: None }
}

fn put_leased(key: &str, lease: LeaseId) -> Op {
    Op::Put { key: key.into(), value: "leased".into(), lease: Some(lease) }
}

async fn write(store: &dyn Store, ops: impl Into<Vec<Op>>) -> Revision {
    match store.commit(Vec::new(), ops.into()).await.unwrap() {
        Outcome::Committed(revision) => revision,
        Outcome::Refused => panic!("a commit without guards was refused"),
    }
}

async fn keys(store: &(dyn Store + 'static), prefix: &str) -> Vec<String> {
    store.list(Span::prefix(prefix)).await.unwrap().0.into_iter().map(|item| item.key).collect()
}

async fn next(watch: &mut Watch) -> Option<Result<Vec<Change>>> {
    tokio::time::timeout(PATIENCE, watch.next()).await.expect("the watch delivers")
}

/// The changes up to and including those of `revision`.
async fn changes_until(watch: &mut Watch, revision: Revision) -> Vec<Change> {
    let mut changes: Vec<Change> = Vec::new();
    while changes.last().is_none_or(|last| last.revision < revision) {
        changes.extend(next(watch).await.unwrap().unwrap());
    }
    changes
}
