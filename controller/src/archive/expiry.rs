//! Deletes the segments that are past retention.

use std::collections::HashSet;
use std::time::Duration;

use leasehand_model::{RunId, Timestamp};

use super::{Archive, ArchiveError, RECORDS, Result, Segment, parts_folder};

/// The numbers that some segment may hold.
pub struct Coverage {
    /// Each segment's first number, in order, with the highest number that it or an earlier one reaches.
    prefix_maxima: Vec<(u64, u64)>,
}

impl Archive {
    /// Deletes segments whose last event came before `cutoff`, from the start of the log only, so that it has no hole.
    /// Events after `through` stay, whatever their age, and entries of the audit trail until `audit_cutoff`.
    pub async fn expire_events(&self, cutoff: Timestamp, audit_cutoff: Timestamp, through: u64) -> Result<()> {
        let expired = |segment: &&Segment| segment.newest < cutoff && segment.last <= through;
        for segment in self.events.catalog.current().await?.iter().take_while(expired) {
            self.keep_audit_entries(segment, audit_cutoff).await?;
            self.blobs.delete(&self.events.catalog.name(segment)).await?;
        }
        // A crash, or a controller of the first release, can delete a segment and leave its index. So indexes expire by
        // a listing of their own.
        for index in self.indexes.catalog.current().await?.iter().filter(expired) {
            self.blobs.delete(&self.indexes.catalog.name(index)).await?;
        }
        self.expire_audit_entries(audit_cutoff).await
    }

    /// Deletes segments whose last run ended before `cutoff`, and returns their runs.
    pub async fn expire_runs(&self, cutoff: Timestamp) -> Result<HashSet<RunId>> {
        let mut expired = HashSet::new();
        for segment in self.runs.catalog.current().await?.iter().filter(|segment| segment.newest < cutoff) {
            match self.runs_of(segment).await {
                Ok(runs) => expired.extend(runs.iter().map(|indexed| indexed.run.id)),
                Err(ArchiveError::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
            self.blobs.delete(&self.runs.catalog.name(segment)).await?;
            self.blobs.delete_all(&parts_folder(segment.id)).await?;
        }
        Ok(expired)
    }

    /// Deletes the records that no segment points into, which a writer leaves if it crashes. A live writer also stores
    /// its records before its segment, so those younger than `age` are kept.
    pub async fn expire_loose_records(&self, age: Duration) -> Result<()> {
        let wanted: HashSet<_> = self.runs.catalog.current().await?.iter().map(|segment| segment.id).collect();
        for folder in self.blobs.folders(RECORDS).await? {
            let Some(id) = u64::from_str_radix(&folder, 16).ok().filter(|id| !wanted.contains(id)) else { continue };
            if self.blobs.untouched_for(&parts_folder(id), age).await? {
                self.blobs.delete_all(&parts_folder(id)).await?;
            }
        }
        Ok(())
    }

    pub async fn run_coverage(&self) -> Result<Coverage> {
        Ok(Coverage::of(&self.runs.catalog.current().await?))
    }

    /// This is exact, because a segment of events lacks no number.
    pub async fn event_coverage(&self) -> Result<Coverage> {
        Ok(Coverage::of(&self.events.catalog.current().await?))
    }
}

impl Coverage {
    fn of(segments: &[Segment]) -> Coverage {
        let prefix_maxima = segments.iter().scan(0, |highest, segment| {
            *highest = segment.last.max(*highest);
            Some((segment.first, *highest))
        });
        Coverage { prefix_maxima: prefix_maxima.collect() }
    }

    pub fn covers(&self, number: u64) -> bool {
        let begun = self.prefix_maxima.partition_point(|(first, _)| *first <= number);
        self.prefix_maxima[..begun].last().is_some_and(|(_, highest)| number <= *highest)
    }
}
