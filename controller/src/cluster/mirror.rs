//! Keeps a copy of one span of the store up to date.

use futures::StreamExt;
use tracing::debug;

use crate::store::{Change, Item, Span, Store, StoreError};

/// Feeds `apply` the span's contents, flagged as whole, and then its changes. It begins again whenever the watch is
/// compacted away, and ends only if `apply` fails.
pub async fn mirror(
    store: &(dyn Store + 'static),
    span: Span,
    mut apply: impl FnMut(bool, Vec<Change>) -> Result<(), StoreError>,
) -> anyhow::Result<()> {
    let mut backoff = super::backoff();
    loop {
        match store.list(span.clone()).await {
            Ok((items, revision)) => {
                let change = |Item { key, value, created, modified }| Change {
                    key,
                    value: Some(value),
                    created,
                    revision: modified,
                };
                apply(true, items.into_iter().map(change).collect())?;
                let mut watch = store.watch(span.clone(), revision);
                while let Some(Ok(changes)) = watch.next().await {
                    backoff.reset();
                    apply(false, changes)?;
                }
            }
            Err(error) => debug!("cannot list {}: {error}", span.start),
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}
