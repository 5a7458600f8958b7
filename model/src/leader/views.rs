//! Answers questions about the runs and locks that are in the store, and the uploads that are in use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::Leader;
use super::hosts::HostEntry;
use super::locks::LockState;
use crate::{Job, JobKey, JobState, LockStatus, Run, RunFilter, RunId, Upload, Workflow};

const MAX_CLAIMANTS: usize = 100;

impl Leader {
    /// A run that is in the store, live or not.
    pub fn run(&self, id: RunId) -> Option<Run> {
        match self.runs.get(&id) {
            Some(run) => Some(Run { waiting_for: self.wait_of_run(id), ..run.course.summary() }),
            None => self.finished.get(id).cloned(),
        }
    }

    /// A [page](crate::course::Course::page) of a live run's jobs, from `from` on. None if the run is not live.
    pub fn jobs(&self, id: RunId, from: JobKey, limit: usize) -> Option<Vec<Job>> {
        let course = &self.runs.get(&id)?.course;
        let behind = self.wait_behind(id);
        let explained = |job: Job| {
            let wait =
                || if self.queue.get(id, job.key).is_some() { self.wait_of_job(id, job.key) } else { behind.clone() };
            Job { waiting_for: (job.state == JobState::Pending).then(wait), ..job }
        };
        Some(course.page(from, limit).into_iter().map(explained).collect())
    }

    /// The runs in the store that match, with lower ids than `before`, newest first.
    pub fn runs(&self, filter: &RunFilter, before: RunId, limit: usize) -> Vec<Run> {
        let live = self.runs.range(..before).rev().map(|(_, run)| &run.course);
        let live = live.filter(|course| course.matches(filter));
        let ended =
            self.finished.before(before).filter(|run| filter.matches(run.state, &run.schedule, &run.rule, &run.user));
        let mut ids: Vec<_> =
            live.map(|course| course.record.id).take(limit).chain(ended.map(|run| run.id).take(limit)).collect();
        ids.sort_unstable_by(|one, other| other.cmp(one));
        ids.into_iter().take(limit).filter_map(|id| self.run(id)).collect()
    }

    /// How many of each passing thing it holds. All fall to zero once every run is archived and time has passed.
    pub fn census(&self) -> [(&'static str, usize); 11] {
        [
            ("live runs", self.runs.len()),
            ("finished runs", self.backlog().runs + self.finished.awaited.len()),
            ("waiting jobs", self.queue.len()),
            ("lines for hosts", self.queue.line_count()),
            ("taken slots", self.hosts.values().map(HostEntry::load).sum()),
            ("locks", self.locks.all.len() + self.run_locks.all.len()),
            ("lost attempts", self.strays.len()),
            ("remembered requests", self.intake.len()),
            ("timers", self.timers.len()),
            ("due tasks", self.agenda.task_count()),
            ("flows on the agenda", self.agenda.len()),
        ]
    }

    /// A page of the locks or run locks whose names come after `after`.
    pub fn locks(&self, run_lock: bool, after: &str, limit: usize) -> Vec<LockStatus> {
        let status = |(name, state): (&String, &LockState)| LockStatus {
            name: name.clone(),
            run_lock,
            limit: state.limit(),
            holders: self.holders(state).take(MAX_CLAIMANTS).collect(),
            waiters: state.waiters.keys().take(MAX_CLAIMANTS).map(|ticket| self.claimant_of_ticket(ticket)).collect(),
            holder_count: state.holders.len() as u32,
            waiter_count: state.waiters.len() as u32,
        };
        let locks = if run_lock { &self.run_locks } else { &self.locks };
        page(&locks.all, after, limit).map(status).collect()
    }

    /// The uploads that live runs, schedules and rules may still read.
    pub fn uploads_in_use(&self) -> BTreeSet<Upload> {
        self.workflows().flat_map(Workflow::uploads).cloned().collect()
    }

    /// Those of them that are manifests, and so name further uploads.
    pub fn trees_in_use(&self) -> BTreeSet<Upload> {
        self.workflows().flat_map(Workflow::trees).cloned().collect()
    }

    fn workflows(&self) -> impl Iterator<Item = &Workflow> {
        let scheduled = self.schedules.values().map(|ticker| &ticker.record.schedule.workflow);
        self.runs
            .values()
            .map(|run| &run.course.record.workflow)
            .chain(scheduled)
            .chain(self.rules.values().map(|reactor| &reactor.record.rule.workflow))
    }
}

/// The first `limit` entries whose names come after `after`.
pub(super) fn page<'a, T>(
    all: &'a BTreeMap<String, T>,
    after: &str,
    limit: usize,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    all.range::<str, _>((Bound::Excluded(after), Bound::Unbounded)).take(limit)
}
