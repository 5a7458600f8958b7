//! Counts a run's jobs by state as its events arrive.

use std::collections::{BTreeMap, HashSet};

use leasehand_client::{Event, EventKind, JobCounts, JobKey, JobState, Timestamp};

use crate::words;

#[derive(Default)]
pub struct JobTally {
    total: u32,
    batches: u32,
    batch: u32,
    /// The step that last started a job, unless the run is one command.
    step: Option<String>,
    submitted_at: Option<Timestamp>,
    running: HashSet<JobKey>,
    ended: BTreeMap<JobState, u32>,
}

impl JobTally {
    pub fn observe(&mut self, event: &Event) {
        if let Some(run) = &event.run {
            let jobs: u32 = run.counts.iter().map(|(_, count)| count).sum();
            self.total = if jobs > 0 { jobs } else { run.hosts };
            self.batches = run.batches;
            self.submitted_at = Some(run.submitted_at);
        }
        let Some(job) = &event.job else { return };
        match event.kind {
            EventKind::JobStarted => {
                self.running.insert(job.key);
                self.batch = self.batch.max(job.key.batch);
                self.step = (!words::is_lone(job)).then(|| job.step.clone());
            }
            EventKind::JobRetrying => _ = self.running.remove(&job.key),
            EventKind::JobFinished => {
                self.running.remove(&job.key);
                *self.ended.entry(job.state).or_default() += 1;
            }
            _ => {}
        }
    }

    pub fn pending(&self) -> u32 {
        self.total.saturating_sub(self.done() + self.running.len() as u32)
    }

    fn done(&self) -> u32 {
        self.ended.values().sum()
    }

    /// `[2/5] batch 1/3, step conf: 1 pending, 2 running, 2 succeeded (4.2s)`.
    pub fn line(&self) -> String {
        let live = [(JobState::Pending, self.pending()), (JobState::Running, self.running.len() as u32)];
        let counts: JobCounts = self.ended.iter().map(|(state, count)| (*state, *count)).chain(live).collect();
        let batch = match self.batches {
            batches @ 1.. if self.batch >= batches => Some("clean-up".to_owned()),
            0 | 1 => None,
            batches => Some(format!("batch {}/{batches}", self.batch + 1)),
        };
        let place: Vec<_> = batch.into_iter().chain(self.step.iter().map(|step| format!("step {step}"))).collect();
        let place = if place.is_empty() { String::new() } else { place.join(", ") + ": " };
        // Clean-up jobs are not known beforehand.
        let total = self.total.max(self.done() + self.running.len() as u32);
        let age = self.submitted_at.map(|time| format!(" ({})", words::age(time))).unwrap_or_default();
        format!("[{}/{total}] {place}{}{age}", self.done(), words::tally(&counts))
    }
}

#[cfg(test)]
mod tests {
    use leasehand_client::{Job, Run};

    use super::*;

    #[test]
    fn a_job_is_pending_until_it_starts_and_again_while_it_awaits_a_retry() {
        let (mut progress, mut event, mut run) = (JobTally::default(), Event::default(), Run::default());
        run.counts = [(JobState::Pending, 2)].into_iter().collect();
        event.run = Some(run);
        progress.observe(&event);
        let mut step = |kind, lane, state| {
            let (mut event, mut job) = (Event::default(), Job::default());
            (job.key.lane, job.state) = (lane, state);
            (event.kind, event.job) = (kind, Some(job));
            progress.observe(&event);
            progress.pending()
        };
        assert_eq!(step(EventKind::JobStarted, 0, JobState::Running), 1);
        assert_eq!(step(EventKind::JobFinished, 1, JobState::Unreachable), 0);
        assert_eq!(step(EventKind::JobRetrying, 0, JobState::Pending), 1);
        assert!(progress.line().starts_with("[1/2] 1 pending, 1 unreachable ("), "{}", progress.line());
    }
}
