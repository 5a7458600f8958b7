//! A run and its stages as listings and events show them.

use std::collections::BTreeSet;

use super::Execution;
use crate::admission::clipped;
use crate::records::RunRecord;
use crate::{Event, EventKind, Rollback, Run, RunFilter, RunStage, RunState};

/// The hosts that a summary names, of those that were left out.
const MAX_LEFT_OUT: usize = 100;
/// The same of those that were not rolled back.
pub(super) const MAX_NOT_ROLLED_BACK: usize = 20;

impl Execution {
    pub fn summary(&self) -> Run {
        match &self.progress.finished {
            Some(run) => run.clone(),
            None => self.summary_with(self.plan.stage_indexes()),
        }
    }

    /// The state of a run that has not ended.
    pub(crate) fn state(&self) -> RunState {
        if self.progress.started_at.is_some() { RunState::Running } else { RunState::Pending }
    }

    pub(crate) fn matches(&self, filter: &RunFilter) -> bool {
        // Every live run may be asked, so only a filter by name has the name worked out.
        let name = if filter.name.is_empty() { String::new() } else { self.name() };
        filter.matches(&Run { state: self.state(), name, ..self.record.identity() })
            && filter.host.as_ref().is_none_or(|host| self.record.has_host(host))
    }

    /// An event that shows the run as it now is.
    pub(super) fn event(&self, kind: EventKind, source: &str) -> Event {
        event_of(self.summary(), kind, source)
    }

    /// The same with only one of its stages, since each of 200 has several events.
    pub(super) fn stage_event(&self, kind: EventKind, stage: u32) -> Event {
        event_of(self.summary_with(stage..stage + 1), kind, "system")
    }

    /// Empty for the only stage of a workflow that has none.
    pub(crate) fn stage_id(&self, stage: u32) -> &str {
        self.record.workflow.stages.get(stage as usize).map_or("", |stage| &stage.id)
    }

    pub(super) fn has_stages(&self) -> bool {
        !self.record.workflow.stages.is_empty()
    }

    fn summary_with(&self, stages: std::ops::Range<u32>) -> Run {
        let RunRecord { workflow, step_hosts, left_out, .. } = &self.record;
        let own = step_hosts.keys().map(|index| self.definition(*index)).flat_map(|step| [&step.hosts, &step.delegate]);
        let own = BTreeSet::from_iter(own.filter(|target| !target.is_empty()));
        Run {
            step_targets: own.into_iter().take(8).map(|target| clipped(target, 100)).collect(),
            name: self.name(),
            target: clipped(&workflow.target_summary(), 200),
            state: self.state(),
            reason: self.progress.stop.as_ref().map(|stop| stop.reason.clone()).unwrap_or_default(),
            started_at: self.progress.started_at,
            batches: self.stages.iter().map(|stage| stage.batching.count()).max().unwrap_or(0),
            counts: self.counts(),
            stages: stages.filter(|_| self.has_stages()).map(|stage| self.stage_summary(stage)).collect(),
            rollback: self.progress.stages.iter().filter_map(|stage| stage.rollback.clone()).reduce(add),
            approvals: self.shown_approvals(),
            recorded: self.record.recorded_by().is_some(),
            paused: self.progress.paused_by.is_some(),
            left_out: left_out.len() as u32,
            left_out_hosts: left_out.iter().take(MAX_LEFT_OUT).cloned().collect(),
            ..self.record.identity()
        }
    }

    fn stage_summary(&self, stage: u32) -> RunStage {
        let progress = self.stage_progress(stage);
        RunStage {
            id: self.stage_id(stage).to_owned(),
            needs: self.plan.needs(stage).into_iter().map(|needed| self.stage_id(needed).to_owned()).collect(),
            state: progress.state,
            reason: progress.reason.clone(),
            hosts: self.host_count(stage) as u32,
            batches: self.stage(stage).batching.count(),
            counts: self.stage_counts(stage),
            started_at: progress.started_at,
            finished_at: progress.finished_at,
            rollback: progress.rollback.clone(),
        }
    }

    fn name(&self) -> String {
        let RunRecord { workflow, schedule, rule, mandate, .. } = &self.record;
        let mut names = [&workflow.name, schedule, rule].into_iter().chain(mandate.runbook.as_ref().map(|of| &of.name));
        names.find(|name| !name.is_empty()).cloned().unwrap_or_else(|| self.definition(0).action.summary())
    }
}

pub(super) fn event_of(run: Run, kind: EventKind, source: &str) -> Event {
    let event = Event::new(kind, run.id, source);
    Event { depth: run.depth, run: Some(run), ..event }
}

fn add(mut sum: Rollback, other: Rollback) -> Rollback {
    sum.running |= other.running;
    sum.rolled_back += other.rolled_back;
    sum.not_rolled_back += other.not_rolled_back;
    for host in other.not_rolled_back_hosts {
        if sum.not_rolled_back_hosts.len() < MAX_NOT_ROLLED_BACK && !sum.not_rolled_back_hosts.contains(&host) {
            sum.not_rolled_back_hosts.push(host);
        }
    }
    sum
}
