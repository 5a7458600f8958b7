//! Reads a span from one view of the file, a page at a time between other calls.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use redb::ReadableTable;

use super::EmbeddedStore;
use super::disk::View;
use super::engine::MAX_PAGE_BYTES;
use crate::store::{Item, MAX_PAGE, Result, SNAPSHOT_IDLE_TIMEOUT, Span, StoreError};

/// The engine holds the views, so that one whose reader has stalled cannot make the file grow without end.
#[derive(Default)]
pub(super) struct Snapshots {
    /// Each with the time of its last use.
    open: HashMap<u64, (Option<View>, Instant)>,
    last_id: u64,
}

pub(super) fn read(store: Arc<EmbeddedStore>, span: Span) -> BoxStream<'static, Result<Vec<Item>>> {
    futures::stream::try_unfold((store, None, span), |(store, id, span)| async move {
        let id = match id {
            Some(id) => id,
            None => store.call(|engine| engine.begin_snapshot()).await?,
        };
        let wanted = span.clone();
        let items = store.call(move |engine| engine.snapshots.page(id, &wanted)).await?;
        let rest = items.last().map(|last| span.after(&last.key));
        Ok(rest.map(|rest| (items, (store, Some(id), rest))))
    })
    .boxed()
}

impl Snapshots {
    pub fn begin(&mut self, view: Option<View>) -> u64 {
        self.last_id += 1;
        self.open.insert(self.last_id, (view, Instant::now()));
        self.last_id
    }

    pub fn expire(&mut self, now: Instant) {
        self.open.retain(|_, (_, used)| now < *used + SNAPSHOT_IDLE_TIMEOUT);
    }

    /// An empty page, or an error, ends the snapshot.
    fn page(&mut self, id: u64, span: &Span) -> Result<Vec<Item>> {
        let (view, _) = self.open.remove(&id).ok_or(StoreError::Compacted)?;
        let Some(view) = view.filter(|_| !span.is_empty()) else { return Ok(Vec::new()) };
        let items = first_items(&view, span).map_err(|error| StoreError::Unavailable(error.to_string()))?;
        if !items.is_empty() {
            self.open.insert(id, (Some(view), Instant::now()));
        }
        Ok(items)
    }
}

fn first_items(view: &View, span: &Span) -> std::result::Result<Vec<Item>, redb::Error> {
    let (mut items, mut bytes) = (Vec::new(), 0);
    for entry in view.range(span.start.as_str()..span.end.as_str())?.take(MAX_PAGE) {
        let (key, value) = entry?;
        let (created, modified, value) = value.value();
        items.push(Item { key: key.value().into(), value: Bytes::copy_from_slice(value), created, modified });
        bytes += value.len();
        if bytes >= MAX_PAGE_BYTES {
            break;
        }
    }
    Ok(items)
}
