//! Saves the store to a file, and puts such a file back. Blobs are not part of it.

mod file;
mod restore;

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use leasehand_proto::v1::backup_entry::Kind;
pub use restore::{Restored, restore};

use crate::layout;
use crate::store::{Item, Span, Store, StoreError};

const MAX_PIECE: usize = 1 << 20;

/// A backup file of the store as it stands when the first piece is asked for.
pub fn stream(store: Arc<dyn Store>) -> impl Stream<Item = Result<Bytes, StoreError>> + Send + 'static {
    let pages = store.snapshot(Span { start: layout::MARKER.into(), end: Span::prefix(layout::ROOT).end });
    futures::stream::try_unfold(Some((pages, file::Writer::new())), next_bytes)
        .map_ok(|bytes| futures::stream::iter(pieces(bytes)).map(Ok))
        .try_flatten()
}

type StreamState = Option<(BoxStream<'static, Result<Vec<Item>, StoreError>>, file::Writer)>;

async fn next_bytes(state: StreamState) -> Result<Option<(Bytes, StreamState)>, StoreError> {
    let Some((mut pages, mut writer)) = state else { return Ok(None) };
    let Some(items) = pages.try_next().await? else { return Ok(Some((writer.finish(), None))) };
    items.into_iter().filter_map(entry).for_each(|entry| writer.add(entry));
    Ok(Some((writer.take(), Some((pages, writer)))))
}

fn entry(Item { key, value, .. }: Item) -> Option<Kind> {
    match key.as_str() {
        layout::MARKER => Some(Kind::Marker(value)),
        layout::HEAD => Some(Kind::Head(value)),
        key => (key.starts_with(layout::ROOT) && !key.starts_with(layout::MEMBERS)).then_some(Kind::Record(value)),
    }
}

fn pieces(mut bytes: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || (!bytes.is_empty()).then(|| bytes.split_to(bytes.len().min(MAX_PIECE))))
}
