//! The runs that have ended and are still in the store, until the archiver has moved them.

use std::collections::BTreeMap;

use super::Runs;
use crate::context::LeaderContext;
use crate::records::{RunRecord, Write};
use crate::{Run, RunId, Timestamp};

/// Compressed lists of hosts count as a job for each so many bytes, so that their runs are soon archived.
const JOB_BYTES: usize = 200;

#[derive(Default)]
pub(super) struct Finished {
    runs: BTreeMap<RunId, Entry>,
    /// How many records of jobs they have together.
    jobs: usize,
}

struct Entry {
    run: Run,
    request: u64,
    jobs: usize,
}

/// What the store holds that could move to the archive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    pub runs: usize,
    pub jobs: usize,
    /// When the run with the lowest id ended.
    pub oldest: Option<Timestamp>,
    pub last_event: u64,
}

impl Finished {
    /// `jobs` is how many of its jobs have records.
    pub fn insert(&mut self, run: Run, record: &RunRecord, jobs: usize) {
        let (request, jobs) = (record.request, jobs + record.packed_bytes() / JOB_BYTES);
        self.jobs += jobs;
        self.runs.insert(run.id, Entry { run, request, jobs });
    }

    pub fn get(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id).map(|entry| &entry.run)
    }
}

impl Runs {
    /// The finished runs with lower ids than `before`, newest first.
    pub fn finished_before(&self, before: RunId) -> impl Iterator<Item = &Run> {
        self.finished.runs.range(..before).rev().map(|(_, entry)| &entry.run)
    }

    pub fn backlog(&self, cx: &LeaderContext) -> Backlog {
        let Finished { runs, jobs } = &self.finished;
        let oldest = runs.values().next().and_then(|entry| entry.run.finished_at);
        Backlog { runs: runs.len(), jobs: *jobs, oldest, last_event: cx.head().event }
    }

    /// The oldest runs that may be archived: up to `max_runs`, and no more once they have `max_jobs` stored jobs.
    pub fn archivable(&self, max_runs: usize, max_jobs: usize) -> Vec<RunId> {
        let (mut ids, mut jobs) = (Vec::new(), 0);
        for (id, entry) in self.finished.runs.iter().filter(|(id, _)| !self.is_awaited(**id)) {
            if ids.len() == max_runs || jobs >= max_jobs {
                break;
            }
            ids.push(*id);
            jobs += entry.jobs;
        }
        ids
    }

    /// Forgets runs that are safely in the archive, and returns each with its request id. Their records stay until
    /// [`Runs::delete_records`], so that the request ids can be stored first.
    pub fn take_archived(&mut self, ids: &[RunId]) -> Vec<(RunId, u64)> {
        let mut taken = Vec::new();
        for id in ids {
            // A run may have come to wait for this one since it was chosen.
            if !self.is_awaited(*id)
                && let Some(entry) = self.finished.runs.remove(id)
            {
                self.finished.jobs -= entry.jobs;
                self.packed.remove(id);
                taken.push((*id, entry.request));
            }
        }
        taken
    }

    /// Deletes the records of runs, which are in order, with one write for each stretch that has no other run in it.
    pub fn delete_records(&self, cx: &mut LeaderContext, taken: &[(RunId, u64)]) {
        let are_adjacent = |(one, _): &(RunId, u64), (other, _): &(RunId, u64)| {
            self.live.range(one..other).next().is_none() && self.finished.runs.range(one..other).next().is_none()
        };
        for stretch in taken.chunk_by(are_adjacent) {
            cx.write(Write::DeleteRuns(stretch[0].0, stretch[stretch.len() - 1].0));
            cx.seal();
        }
    }

    fn is_awaited(&self, id: RunId) -> bool {
        self.followers(id).next().is_some()
    }
}
