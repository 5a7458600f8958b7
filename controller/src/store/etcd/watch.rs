//! A watch that follows the member in use, and resumes where it was.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{EventType, WatchOptions, WatchResponse, WatchStream};
use futures::StreamExt;
use futures::stream::BoxStream;
use leasehand_transport::Backoff;

use super::fault::Fault;
use super::members::{Members, within};
use super::{READ_TIMEOUT, bounds, item};
use crate::store::{Change, Result, Revision, Span, StoreError};

/// A watch that is catching up gets as many as 1,000 commits in one message.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub(super) fn follow(members: Arc<Members>, span: Span, after: Revision) -> BoxStream<'static, Result<Vec<Change>>> {
    if span.is_empty() {
        return futures::stream::pending().boxed();
    }
    let backoff = Backoff::new(Duration::from_millis(25), Duration::from_millis(500));
    let watch = Watch { members, span, seen: after, backoff, open: None };
    futures::stream::try_unfold(watch, |mut watch| async move { Ok(Some((watch.next().await?, watch))) }).boxed()
}

struct Watch {
    members: Arc<Members>,
    span: Span,
    /// Every change up to this revision has been delivered.
    seen: Revision,
    backoff: Backoff,
    /// A member, and the stream from it.
    open: Option<(usize, WatchStream)>,
}

impl Watch {
    async fn next(&mut self) -> Result<Vec<Change>> {
        let members = self.members.clone();
        loop {
            let member = self.open.as_ref().map_or_else(|| members.current(), |(member, _)| *member);
            let received = tokio::select! {
                biased;
                received = self.receive(member) => received,
                () = members.left(member) => continue,
            };
            match received {
                Ok(changes) if changes.is_empty() => {}
                Ok(changes) => return Ok(changes),
                // The backlog is too large to receive, and would be at every try. It is reported as compacted, which
                // makes the caller list the span again.
                Err(Fault::Answer(StoreError::TooLarge(_))) => return Err(StoreError::Compacted),
                Err(Fault::Answer(error)) => return Err(error),
                Err(Fault::Unsent(why) | Fault::Unknown(why)) => {
                    members.leave(member, &why);
                    tokio::time::sleep(self.backoff.next_delay()).await;
                }
            }
        }
    }

    /// The stream is put back only after a good message, so a failure or a cancellation closes it.
    async fn receive(&mut self, member: usize) -> std::result::Result<Vec<Change>, Fault> {
        let (mut stream, fresh) = match self.open.take() {
            Some((_, stream)) => (stream, false),
            None => (self.start(member).await?, true),
        };
        let message = if fresh { within(READ_TIMEOUT, stream.message()).await? } else { stream.message().await? };
        let message = message.ok_or_else(|| Fault::Unknown("it ended the watch".into()))?;
        if message.compact_revision() != 0 {
            return Err(Fault::Answer(StoreError::Compacted));
        }
        if message.canceled() {
            return Err(Fault::Unknown(format!("it cancelled the watch: {}", message.cancel_reason())));
        }
        let changes = self.unseen(&message).map_err(Fault::Answer)?;
        self.seen = changes.last().map_or(self.seen, |last| last.revision);
        self.backoff.reset();
        self.open = Some((member, stream));
        Ok(changes)
    }

    fn start(&self, member: usize) -> impl Future<Output = std::result::Result<WatchStream, Fault>> + use<> {
        let (start, end) = bounds(&self.span);
        // It starts one revision early, because in older etcd a watch that starts at the very revision of a compaction
        // silently misses that revision's deletes. Zero would mean "from now".
        let options = WatchOptions::new().with_range(end).with_start_revision(self.seen.max(1));
        let mut client = self.members.all[member].client.watch_client().max_decoding_message_size(MAX_MESSAGE_BYTES);
        let start = start.to_owned();
        within(READ_TIMEOUT, async move { client.watch(start, Some(options)).await })
    }

    fn unseen(&self, message: &WatchResponse) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for event in message.events() {
            let Some(pair) = event.kv().filter(|pair| pair.mod_revision() > self.seen) else { continue };
            let item = item(pair.clone())?;
            let value = (event.event_type() == EventType::Put).then_some(item.value);
            changes.push(Change { key: item.key, value, created: item.created, revision: item.modified });
        }
        Ok(changes)
    }
}
