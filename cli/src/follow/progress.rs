//! Counts the jobs of a run, or of one of its stages, by state as their events arrive.

use std::collections::{BTreeMap, HashSet};

use leasehand_client::{Event, EventKind, Job, JobCounts, JobKey, JobState, Phase, Timestamp};

use crate::words;

#[derive(Default)]
pub struct JobTally {
    total: u32,
    batches: u32,
    batch: u32,
    /// That of the job that started last.
    phase: Phase,
    /// The step that last started a job, unless the run is one command.
    step: Option<String>,
    since: Option<Timestamp>,
    running: HashSet<JobKey>,
    ended: BTreeMap<JobState, u32>,
}

impl JobTally {
    pub fn observe(&mut self, event: &Event) {
        if let Some(run) = &event.run {
            self.expect(&run.counts, run.hosts, run.batches, Some(run.submitted_at));
            // Jobs that a run has kept from another, or that a stage passes over, end with no event of their own.
            if event.kind == EventKind::RunSubmitted || event.is_of_stage() {
                self.take_ended(&run.counts);
            }
        }
        if let Some(job) = &event.job {
            self.observe_job(event.kind, job);
        }
    }

    pub fn expect(&mut self, counts: &JobCounts, hosts: u32, batches: u32, since: Option<Timestamp>) {
        let jobs: u32 = counts.iter().map(|(_, count)| count).sum();
        self.total = if jobs > 0 { jobs } else { hosts };
        self.batches = batches;
        self.since = since;
    }

    pub fn take_ended(&mut self, counts: &JobCounts) {
        self.ended = counts.iter().filter(|(state, _)| state.is_final()).collect();
    }

    pub fn observe_job(&mut self, kind: EventKind, job: &Job) {
        match kind {
            EventKind::JobStarted => {
                self.running.insert(job.key);
                self.phase = job.phase;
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

    /// Whether a job may be waiting. After a failure there may be rescue and rollback jobs, which no count has yet.
    pub fn may_be_waiting(&self) -> bool {
        self.pending() > 0 || self.ended.keys().any(|state| !matches!(state, JobState::Succeeded | JobState::Skipped))
    }

    fn pending(&self) -> u32 {
        self.total.saturating_sub(self.done() + self.running.len() as u32)
    }

    fn done(&self) -> u32 {
        self.ended.values().sum()
    }

    /// `[2/5] batch 1/3, step conf: 1 pending, 2 running, 2 succeeded (4.2s)`.
    pub fn line(&self) -> String {
        let batch = match (self.phase, self.batches) {
            (Phase::Rescue | Phase::Rollback, _) => Some(self.phase.to_string()),
            (Phase::OnFailure | Phase::Always, _) => Some("clean-up".to_owned()),
            (_, 0 | 1) if self.batch == 0 => None,
            // A budget makes further batches as it goes.
            (_, batches) => Some(format!("batch {}/{}", self.batch + 1, batches.max(self.batch + 1))),
        };
        let place: Vec<_> = batch.into_iter().chain(self.step.iter().map(|step| format!("step {step}"))).collect();
        self.line_at(&if place.is_empty() { String::new() } else { place.join(", ") + ": " })
    }

    /// The same with other words in place of the batch and step.
    pub fn line_at(&self, place: &str) -> String {
        let live = [(JobState::Pending, self.pending()), (JobState::Running, self.running.len() as u32)];
        let counts: JobCounts = self.ended.iter().map(|(state, count)| (*state, *count)).chain(live).collect();
        // Clean-up jobs are not known beforehand.
        let total = self.total.max(self.done() + self.running.len() as u32);
        let age = self.since.map(|time| format!(" ({})", words::age(time))).unwrap_or_default();
        format!("[{}/{total}] {place}{}{age}", self.done(), words::tally(&counts))
    }
}

#[cfg(test)]
mod tests {
    use leasehand_client::Run;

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
