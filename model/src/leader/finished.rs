//! The runs that have ended and are still in the store, until the archiver has moved them.

use std::collections::{BTreeMap, BTreeSet};

use super::Leader;
use super::repeats::Repeats;
use crate::records::{Key, Write};
use crate::{AttemptId, Run, RunId, RunState, Timestamp};

#[derive(Default)]
pub(super) struct Finished {
    runs: BTreeMap<RunId, Entry>,
    jobs: usize,
    /// Pairs of a run and a live run that waits for it. The first stays in the store until the second has seen it end.
    pub awaited: BTreeSet<(RunId, RunId)>,
    pub repeats: Repeats,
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
    pub fn keep(&mut self, run: Run, request: u64, jobs: usize) {
        self.jobs += jobs;
        self.runs.insert(run.id, Entry { run, request, jobs });
    }

    pub fn get(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id).map(|entry| &entry.run)
    }

    /// Those with lower ids than `before`, newest first.
    pub fn before(&self, before: RunId) -> impl Iterator<Item = &Run> {
        self.runs.range(..before).rev().map(|(_, entry)| &entry.run)
    }

    pub fn awaiting(&self, id: RunId) -> impl Iterator<Item = RunId> {
        self.awaited.range((id, RunId::default())..).take_while(move |(awaited, _)| *awaited == id).map(|(_, run)| *run)
    }
}

impl Leader {
    pub fn backlog(&self) -> Backlog {
        let Finished { runs, jobs, .. } = &self.finished;
        let oldest = runs.values().next().and_then(|entry| entry.run.finished_at);
        Backlog { runs: runs.len(), jobs: *jobs, oldest, last_event: self.out.head.event }
    }

    /// The oldest runs that may be archived: up to `max_runs`, and no more once they have `max_jobs` stored jobs.
    pub fn archivable(&self, max_runs: usize, max_jobs: usize) -> Vec<RunId> {
        let mut jobs = 0;
        let free = self.finished.runs.iter().filter(|(id, _)| self.finished.awaiting(**id).next().is_none());
        let fitting = free.take_while(|(_, entry)| {
            jobs += entry.jobs;
            jobs - entry.jobs < max_jobs
        });
        fitting.take(max_runs).map(|(id, _)| *id).collect()
    }

    /// These runs, in order, are safely in the archive.
    pub fn forget_runs(&mut self, ids: &[RunId]) {
        let mut gone = Vec::new();
        // A run may have come to wait for one of them since they were chosen.
        for id in ids.iter().filter(|id| self.finished.awaiting(**id).next().is_none()).copied().collect::<Vec<_>>() {
            if let Some(entry) = self.finished.runs.remove(&id) {
                self.finished.jobs -= entry.jobs;
                gone.push((id, entry.request));
            }
        }
        self.retire_batch(&gone);
        let adjacent = |(one, _): &(RunId, u64), (other, _): &(RunId, u64)| {
            self.runs.range(one..other).next().is_none() && self.finished.runs.range(one..other).next().is_none()
        };
        let spans: Vec<_> = gone.chunk_by(adjacent).map(|span| (span[0].0, span[span.len() - 1].0)).collect();
        for (first, last) in spans {
            self.out.write(Write::DeleteRuns(first, last));
            self.seal();
        }
    }

    /// Events up to this one are safely in the archive.
    pub fn forget_events(&mut self, through: u64) {
        self.out.write(Write::DeleteEvents(through));
    }

    /// This late result is past retention.
    pub fn forget_late_result(&mut self, attempt: AttemptId) {
        self.out.delete(Key::Late(attempt));
        self.seal();
    }

    /// Whether a host may still report on, or send output of, one of the run's lost attempts.
    pub fn expects_more_of(&self, run: RunId) -> bool {
        self.strays.any_of(run)
    }

    /// The state of a run that is in the store.
    pub(super) fn state_of(&self, id: RunId) -> Option<RunState> {
        self.runs.get(&id).map(|run| run.course.state()).or_else(|| self.finished.get(id).map(|run| run.state))
    }
}
