//! The latest commits, in a bounded ring that watches read.

use std::collections::VecDeque;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;

use crate::store::{Change, Result, Revision, Span, StoreError};

const MAX_BYTES: usize = 8 << 20;

pub(super) struct History {
    /// Every commit after this revision is in the ring.
    floor: Revision,
    commits: VecDeque<(Revision, Vec<Change>)>,
    bytes: usize,
}

impl History {
    pub fn starting_after(floor: Revision) -> Self {
        Self { floor, commits: VecDeque::new(), bytes: 0 }
    }

    pub fn push(&mut self, revision: Revision, changes: Vec<Change>) {
        self.bytes += weight(&changes);
        self.commits.push_back((revision, changes));
        // The newest commit stays even if it is over the limit alone, so a watch that keeps up never ends.
        while self.bytes > MAX_BYTES && self.commits.len() > 1 {
            self.forget(self.commits[0].0);
        }
    }

    pub fn forget(&mut self, up_to: Revision) {
        self.floor = self.floor.max(up_to);
        while let Some((_, changes)) = self.commits.pop_front_if(|(revision, _)| *revision <= up_to) {
            self.bytes -= weight(&changes);
        }
    }

    /// Moves `cursor` past commits to other keys too, so a quiet watch does not fall off the ring.
    fn read(&self, span: &Span, cursor: &mut Revision) -> Result<Vec<Change>> {
        if *cursor < self.floor {
            return Err(StoreError::Compacted);
        }
        let mut batch = Vec::new();
        for (revision, changes) in self.commits.range(self.commits.partition_point(|(at, _)| at <= cursor)..) {
            batch.extend(changes.iter().filter(|change| span.contains(&change.key)).cloned());
            *cursor = *revision;
        }
        Ok(batch)
    }
}

pub(super) fn follow(
    history: watch::Receiver<History>,
    span: Span,
    after: Revision,
) -> BoxStream<'static, Result<Vec<Change>>> {
    // An empty store is at revision 1, as in etcd, so nothing lies between 0 and 1.
    futures::stream::try_unfold((history, span, after.max(1)), |(mut history, span, mut cursor)| async move {
        loop {
            let batch = history.borrow_and_update().read(&span, &mut cursor)?;
            if !batch.is_empty() {
                return Ok(Some((batch, (history, span, cursor))));
            }
            history.changed().await.map_err(|_| StoreError::Unavailable("it was closed".into()))?;
        }
    })
    .boxed()
}

fn weight(changes: &[Change]) -> usize {
    changes
        .iter()
        .map(|change| size_of::<Change>() + change.key.len() + change.value.as_ref().map_or(0, |v| v.len()))
        .sum()
}
