//! Gives up the newest output when the store has no room left on the disk that they share.
//!
//! Output alone cannot bring that about any more, but an earlier release let it, and so can any other program. Without
//! room there is no leader and no cancel. If another program goes on filling the disk, evicting again and again would
//! destroy all output and gain nothing, so it is done once, and not again until the disk has recovered.

use std::cmp::Reverse;
use std::time::Duration;

use leasehand_model::syntax::format_size;

use crate::blobs::{Blobs, Result};
use crate::chunks::{self, Cause};
use crate::disk::Disks;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// It runs without a leader, and needs nothing of the store.
pub struct Eviction {
    blobs: Blobs,
    disks: Disks,
    /// The disk has not recovered since the last eviction.
    spent: bool,
}

impl Eviction {
    pub fn new(blobs: Blobs, disks: Disks) -> Eviction {
        Eviction { blobs, disks, spent: false }
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            self.check().await;
        }
    }

    /// Evicts if that is due.
    pub async fn check(&mut self) {
        let Some(space) = self.disks.shared_space().await else { return };
        if space.usable >= space.reserve {
            self.spent = false;
        } else if space.usable < space.reserve / 16 && !self.spent {
            self.spent = true;
            match self.evict(space.reserve / 2 - space.usable).await {
                Ok(bytes) => tracing::warn!("the disk is full; dropped the newest {} of output", format_size(bytes)),
                Err(error) => tracing::warn!(%error, "the disk is full, and output cannot be dropped to make room"),
            }
        }
    }

    /// Returns how many bytes it freed.
    async fn evict(&self, wanted: u64) -> Result<u64> {
        let mut newest = chunks::list_chunks(&self.blobs, None).await?;
        newest.sort_by_key(|chunk| Reverse((chunk.entry.modified, chunk.span.start)));
        let (mut doomed, mut bytes) = (Vec::new(), 0);
        for chunk in newest {
            if bytes >= wanted {
                break;
            }
            bytes += chunk.entry.size;
            doomed.push(chunk);
        }
        chunks::delete(&self.blobs, doomed, Cause::Full).await.map(|()| bytes)
    }
}
