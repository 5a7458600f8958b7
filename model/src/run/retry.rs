//! What a retry or a rollback of a finished run submits.

use std::collections::BTreeSet;

use super::Execution;
use super::sequel::{Aftermath, Legacy, Purpose};
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_RUN_BYTES, MAX_WARNINGS};
use crate::records::{Kept, Mandate, RunRecord, StopKind, name_bytes};
use crate::request::{Sequel, Submission};
use crate::template::mentions_field;
use crate::{HostName, Refusal, Run, RunState, Step, Workflow};

/// A submission that lacks only its user and request id.
#[derive(Debug)]
pub struct Retry {
    pub submission: Submission,
    /// What its user should know.
    pub warnings: Vec<String>,
}

impl Execution {
    /// The same steps, at once, on the hosts that failed or were not reached. With `resume` each goes on from its first
    /// job that did not go well, and otherwise from the first step of its stage.
    pub fn retry(&self, resume: bool, aftermath: &Aftermath) -> Result<Retry, Refusal> {
        if self.plan.is_rollback {
            return Ok(Retry { submission: self.rollback(&[], aftermath)?, warnings: Vec::new() });
        }
        self.check_ended(aftermath)?;
        self.check_not_overtaken(aftermath, |run| run.rollback.is_some() || run.state != RunState::Succeeded)?;
        let RunRecord { id, after, workflow, schedule, .. } = &self.record;
        let nothing_left = || format!("run {id} has no host that failed or was not reached");
        let kept = Legacy::new(self, aftermath, if resume { Purpose::Resume } else { Purpose::Retry }).kept();
        // A stage that its condition skipped is tried again only along with others.
        let is_skipped = |stage| {
            self.stage_progress(stage).state == crate::StageState::Skipped && self.stage_progress(stage).is_satisfied()
        };
        ensure((0..).zip(&kept.stages).any(|(stage, kept)| !kept.is_done && !is_skipped(stage)), nothing_left)?;
        let gated = (after.is_some() || !workflow.after.is_empty()) && schedule.is_empty();
        ensure(!gated || self.progress.cleared.is_some(), || {
            let awaited = after.map_or_else(|| workflow.after.clone(), |run| run.to_string());
            format!(
                "run {id} ended before it was cleared to follow run {awaited}, and a retry would not wait; submit it again"
            )
        })?;
        let warnings = if resume { Vec::new() } else { self.retry_warnings(&kept) };
        let gates = self.gates_for_retry(&kept, resume);
        let done = &kept.stages[0].done.0;
        let left = (0..).zip(&self.record.hosts).filter(|(index, _)| done.binary_search(index).is_err());
        let hosts = Vec::from_iter(left.map(|(_, host)| host.clone()));
        // The names of the hosts that are left become the target below, and a target is never stored compressed.
        let is_too_wide = hosts.len() < self.record.hosts.len()
            && (self.record.packs_hosts || name_bytes(&hosts) + hosts.len() > MAX_RUN_BYTES / 2);
        // A playbook keeps all the run's hosts in its inventory, or a template that lists a group would get only a part.
        if resume
            || is_too_wide
            || self.has_stages()
            || self.can_roll_back()
            || workflow.all_steps().any(Step::is_playbook)
        {
            let mut submission = self.sequel(kept);
            submission.mandate.gates = gates;
            return Ok(Retry { submission, warnings });
        }
        // This needs nothing of the earlier run, so a controller of the first release could carry it on.
        let mut workflow = self.workflow_to_repeat();
        if hosts.len() < self.record.hosts.len() {
            workflow.hosts = hosts.iter().map(HostName::as_str).collect::<Vec<_>>().join(",");
        }
        let mut submission = Submission { workflow, hosts: Some(hosts), ..self.repetition() };
        submission.mandate.gates = gates;
        Ok(Retry { submission, warnings })
    }

    /// A run of the `rollback` steps of these stages, or of all, wherever they have not been through yet.
    pub fn rollback(&self, stages: &[String], aftermath: &Aftermath) -> Result<Submission, Refusal> {
        self.check_ended(aftermath)?;
        self.check_not_overtaken(aftermath, |_| true)?;
        let id = self.rollback_origin();
        ensure(self.can_roll_back(), || format!("the workflow of run {id} has no `rollback` steps"))?;
        let mut kept = Legacy::new(self, aftermath, Purpose::Rollback).kept();
        for name in stages {
            let stage = self.plan.stage_indexes().find(|stage| self.stage_id(*stage) == name);
            ensure(stage.is_some_and(|stage| !self.plan.stage(stage).rollback.is_empty()), || {
                format!("run {id} has no stage {:?} with `rollback` steps", clipped(name, 128))
            })?;
        }
        for (stage, kept) in (0..).zip(&mut kept.stages) {
            let was_passed_over =
                self.plan.is_rollback && self.kept_stage(stage).is_some_and(|earlier| earlier.is_done);
            let is_named = stages.iter().any(|name| name == self.stage_id(stage));
            kept.is_done |= if stages.is_empty() { was_passed_over } else { !is_named };
        }
        ensure(kept.stages.iter().any(|stage| !stage.is_done), || {
            format!("run {id} has nothing to roll back: it started nothing there, or has been rolled back already")
        })?;
        let mut submission = self.sequel(kept);
        // A rollback that is held up must not be dropped for it.
        submission.workflow.expire = None;
        Ok(submission)
    }

    /// What the user of a [rollback](Self::rollback) should know.
    pub fn rollback_warnings(&self) -> Vec<String> {
        let restore = self.progress.stop.as_ref().filter(|stop| stop.kind == StopKind::Restore);
        Vec::from_iter(restore.map(|_| {
            format!(
                "run {} was ended by a restore, and may have reached more hosts after the backup; those whose jobs are \
                 `lost` with no attempt are not rolled back",
                self.record.id
            )
        }))
    }

    fn check_ended(&self, aftermath: &Aftermath) -> Result<(), Refusal> {
        let mut runs = std::iter::once(self).chain(aftermath.rollbacks.iter().map(|run| &**run));
        let Some(live) = runs.find(|run| run.progress.finished.is_none()) else { return Ok(()) };
        let what = if live.record.id == self.record.id { "" } else { ", which rolls it back," };
        Err(Refusal::invalid(format!("run {}{what} has not ended; wait for it, or cancel it first", live.record.id)))
    }

    /// This run's records no longer say how its hosts stand if a run that resumes it has not ended, or has done what
    /// `matters`.
    fn check_not_overtaken(&self, aftermath: &Aftermath, matters: impl Fn(&Run) -> bool) -> Result<(), Refusal> {
        let resumed = aftermath.successors.iter().filter(|run| run.resumes.is_some()).map(|run| run.id).max();
        let is_outdated = aftermath.successors.iter().any(|run| !run.state.is_final() || matters(run));
        let Some(latest) = resumed.filter(|_| is_outdated) else { return Ok(()) };
        let id = self.rollback_origin();
        Err(Refusal::invalid(format!("run {latest} has gone on from run {id}; name that one, which covers both")))
    }

    fn workflow_to_repeat(&self) -> Workflow {
        let (after, delay, override_reason) = Default::default();
        Workflow { after, delay, override_reason, ..self.record.workflow.clone() }
    }

    /// Of its mandate, a repetition keeps which runbook it is of, and who may not approve that work. The rest is decided
    /// anew, for whoever asks.
    fn repetition(&self) -> Submission {
        let RunRecord { user, mandate: Mandate { runbook, barred, .. }, .. } = &self.record;
        let barred = BTreeSet::from_iter(barred.iter().chain([user])).into_iter().cloned().collect();
        let mandate = Mandate { runbook: runbook.clone(), barred, ..Default::default() };
        Submission { mandate, ..Default::default() }
    }

    fn sequel(&self, kept: Kept) -> Submission {
        let RunRecord { hosts, stage_hosts, step_hosts, left_out, .. } = &self.record;
        let (hosts, stage_hosts, step_hosts, left_out) =
            (hosts.clone(), stage_hosts.clone(), step_hosts.clone(), left_out.clone());
        let sequel = Some(Box::new(Sequel { hosts, stage_hosts, step_hosts, left_out, kept }));
        Submission { workflow: self.workflow_to_repeat(), sequel, ..self.repetition() }
    }

    /// A step that is still to be done may depend on whether an earlier one changed something. That one will change
    /// nothing the second time, so the step would be skipped, and the retry would succeed without it.
    fn retry_warnings(&self, kept: &Kept) -> Vec<String> {
        // The steps that have succeeded somewhere and will run there again, as far as the stages have been gone through.
        let (mut repeated, mut warnings) = (Vec::new(), Vec::new());
        let mut check = |reader: String, when: &str, repeated: &mut dyn Iterator<Item = u32>| {
            if warnings.len() == MAX_WARNINGS || !when.contains("steps") {
                return;
            }
            let read = repeated.map(|step| &self.definition(step).id).find(|id| mentions_field(when, id));
            warnings.extend(read.map(|earlier| {
                format!(
                    "{reader} has not succeeded everywhere, and this retry may skip it: its `when` reads step \
                     `{earlier}`, which runs again and may change nothing; `leasehand retry {} --resume` keeps that result",
                    self.record.id
                )
            }));
        };
        for stage in self.plan.stage_indexes().filter(|stage| !kept.stages[*stage as usize].is_done) {
            if let Some(written) = self.record.workflow.stages.get(stage as usize) {
                check(format!("stage `{}`", written.id), &written.when, &mut repeated.iter().copied());
            }
            let (steps, stopped_at) = (self.main_steps(stage), self.steps_stopped_at(stage));
            for step in steps.clone() {
                // The furthest that a host has come without getting past this step.
                let reached = stopped_at.range(..=step).next_back().copied().unwrap_or(steps.start);
                let Step { id, when, .. } = self.definition(step);
                check(format!("step `{id}`"), when, &mut repeated.iter().copied().chain(steps.start..reached));
            }
            repeated.extend(steps.start..stopped_at.last().copied().unwrap_or(steps.start));
        }
        warnings
    }

    /// The steps that some host of a stage has not got past.
    fn steps_stopped_at(&self, stage: u32) -> BTreeSet<u32> {
        let batching = &self.stage(stage).batching;
        let of_batch = |batch| {
            let of_batch = self.first_unfinished_of_batch(stage, batch);
            batching.lanes(batch).iter().filter_map(move |lane| self.first_unfinished(stage, batch, *lane, of_batch))
        };
        (0..batching.count()).flat_map(of_batch).map(|(step, _)| step).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_names_the_hosts_that_are_left_only_if_they_fit() {
        for (count, is_named) in [(100, true), (30_000, false)] {
            let hosts = Vec::from_iter((0..count).map(|number| format!("{number:040}").parse::<HostName>().unwrap()));
            let job =
                crate::Job { host: hosts.first().cloned(), state: crate::JobState::Succeeded, ..Default::default() };
            let workflow = Workflow::new("all", Step::default());
            let mut execution = Execution::new(RunRecord { workflow, hosts, ..Default::default() });
            execution.keep(crate::records::JobRecord { job, ..Default::default() });
            execution.progress.finished = Some(Run::default());
            let Submission { workflow, sequel, .. } = execution.retry(false, &Aftermath::default()).unwrap().submission;
            assert_eq!(workflow.hosts.split(',').count(), if is_named { count - 1 } else { 1 });
            assert_eq!(sequel.map(|sequel| sequel.kept.stages[0].done.0.clone()), (!is_named).then(|| vec![0]));
        }
    }

    #[test]
    fn a_retry_does_not_bypass_the_run_that_was_to_come_first() {
        let workflow = Workflow { after: "first".into(), ..Workflow::new("a", Step::default()) };
        let mut execution =
            Execution::new(RunRecord { workflow, hosts: vec!["a".parse().unwrap()], ..Default::default() });
        execution.progress.finished = Some(Run::default());
        let retry = |execution: &Execution| execution.retry(false, &Aftermath::default());
        assert!(retry(&execution).unwrap_err().message.contains("to follow run first"));
        execution.progress.cleared = Some(Default::default());
        assert_eq!(retry(&execution).unwrap().submission.workflow.after, "");
    }
}
