//! Reads a span at one revision, which a leased key keeps every controller from compacting.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;

use super::EtcdStore;
use crate::store::{
    Item, LeaseId, MAX_PAGE, Op, Outcome, Result, Revision, SNAPSHOT_IDLE_TIMEOUT, Span, Store, StoreError,
};

/// Each key here pins the revision that created it.
const PINS: &str = "/leasehand/pins/";

struct Reader {
    store: Arc<EtcdStore>,
    /// What is left to read.
    span: Option<Span>,
    limit: usize,
    at: Option<Revision>,
    /// The pin's lease, and when it was last renewed.
    pin: Option<(LeaseId, Instant)>,
}

pub(super) fn read(store: Arc<EtcdStore>, span: Span) -> BoxStream<'static, Result<Vec<Item>>> {
    let reader = Reader { store, span: Some(span), limit: MAX_PAGE, at: None, pin: None };
    futures::stream::try_unfold(reader, |mut reader| async { Ok(reader.next().await?.map(|items| (items, reader))) })
        .boxed()
}

/// The oldest revision that a snapshot still needs. A pin may be placed just after this read, but it is then newer than
/// any revision that the caller already knew, so compacting to such a revision is safe.
pub(super) async fn oldest_pin(store: &EtcdStore) -> Result<Option<Revision>> {
    Ok(store.range(&Span::prefix(PINS), MAX_PAGE, None).await?.items.iter().map(|pin| pin.created).min())
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Vec<Item>>> {
        let Some(span) = self.span.take() else {
            if let Some((lease, _)) = self.pin {
                // If this fails, the lease runs out by itself.
                let _ = self.store.revoke(lease).await;
            }
            return Ok(None);
        };
        match &mut self.pin {
            None if self.at.is_none() => match self.place_pin().await {
                // A full store refuses the pin, but a backup of it must still work. Little is compacted while nothing
                // can be written, so the read goes on unpinned.
                Ok(()) | Err(StoreError::NoSpace) => {}
                Err(error) => return Err(error),
            },
            Some((lease, renewed)) if renewed.elapsed() > SNAPSHOT_IDLE_TIMEOUT / 10 => {
                *renewed = Instant::now();
                // A failed renewal is ignored. If the pin is lost and its revision compacted, the read below fails.
                let _ = self.store.renew(*lease).await;
            }
            _ => {}
        }
        let page = self.store.range(&span, self.limit, self.at).await?;
        self.at = Some(page.revision);
        self.limit = page.items.len() * 2;
        self.span = page.items.last().filter(|_| page.more).map(|last| span.after(&last.key));
        Ok(Some(page.items))
    }

    async fn place_pin(&mut self) -> Result<()> {
        let (asked, lease) = (Instant::now(), self.store.grant(SNAPSHOT_IDLE_TIMEOUT).await?.id);
        let pin = Op::Put { key: format!("{PINS}{:016x}", lease.0), value: Bytes::new(), lease: Some(lease) };
        if let Outcome::Committed(revision) = self.store.commit(Vec::new(), vec![pin]).await? {
            self.at = Some(revision);
            self.pin = Some((lease, asked));
        }
        Ok(())
    }
}
