//! Turns the workflow that a user wrote into the typed plan that a run follows.
//!
//! A [`Workflow`] is mostly text, where an empty string means that a setting is absent. [`Compiler`] checks a new one,
//! and freezes its hosts and the templates that shape the run. The store keeps the result. An [`ExecutionPlan`] is made
//! from that, and made again by each leader that loads the run, so moving the run on needs no parsing.

mod compile;
mod inputs;
mod mandate;
mod stage;
mod targets;
#[cfg(test)]
mod tests;
mod trial;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::compile::Compiler;
pub(crate) use self::stage::StagePlan;
use crate::admission::Location;
use crate::job::JobOptions;
use crate::limits::MAX_REPEATED_ITEM_BYTES;
use crate::records::RunRecord;
use crate::request::Origin;
use crate::windows::Windows;
use crate::{HostName, Lock, Phase, Step, Workflow};

/// What a run does, where and in what order.
///
/// Its steps are numbered across all its lists of steps, as [`JobKey::step`](crate::JobKey::step) counts them. A stage's
/// steps run once for each batch of its hosts, and the clean-up steps once, after every stage. A step has *lanes*, one
/// for each host that it is for, which go side by side. A lane has a job for each loop item, and those go one after
/// another.
#[derive(Clone, Debug)]
pub(crate) struct ExecutionPlan {
    steps: Vec<StepPlan>,
    pub stages: Vec<StagePlan>,
    pub on_failure: Range<u32>,
    pub always: Range<u32>,
    /// Its whole position is one batch and step, as in the first release, and is stored in that form.
    pub is_plain: bool,
    /// It has only its stages' `rollback` steps, last stage first, to undo an earlier run.
    pub is_rollback: bool,
    /// The batch number in the keys of clean-up jobs. In a plain run it is one past the last real batch.
    pub cleanup_batch: u32,
    pub origin: Origin,
    pub priority: i32,
    pub delay: Duration,
    /// How long after submission the run may still begin.
    pub expire: Option<Duration>,
    pub timeout: Option<Duration>,
    pub windows: Windows,
    pub run_lock: Option<Lock>,
    /// Its loop items are too much to repeat in the record and the events of every attempt.
    pub has_bulky_items: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct StepPlan {
    /// None for a clean-up step.
    pub stage: Option<u32>,
    pub phase: Phase,
    /// The first step of its list.
    pub first: u32,
    pub placement: Placement,
    /// How many jobs each lane has: one for each loop item, or just one.
    pub jobs_per_lane: u32,
    /// A host that fails this step stays in the run.
    pub continues_on_error: bool,
    pub options: JobOptions,
}

/// Which hosts a step is for, and which execute it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Placement {
    /// Each host of the batch runs it.
    EachHost,
    /// This host runs it on behalf of each host of the batch.
    Delegate(Arc<[HostName]>),
    /// Any one host of the batch runs it.
    AnyOfBatch,
    /// Each of the step's own hosts runs it, once for each batch.
    OwnHosts(Arc<[HostName]>),
    /// Any one of the step's own hosts runs it, once for each batch.
    AnyOf(Arc<[HostName]>),
    /// Any one of the step's own hosts runs its playbook, once for each batch, and that works on the batch's hosts.
    Runner(Arc<[HostName]>),
    /// The run does it itself, once for each batch.
    Nowhere,
}

impl ExecutionPlan {
    /// The plan of a run that was admitted, by this build or an earlier one.
    pub fn new(record: &RunRecord) -> ExecutionPlan {
        // Every field is named, so that a new one does not compile until it is decided what it means for the plan.
        let Workflow {
            stages: written_stages,
            rescue,
            rollback,
            on_failure,
            always,
            budget,
            run_lock,
            priority,
            delay,
            expire,
            timeout,
            not_during,
            only_during,
            // These go into the plan of its only stage.
            steps: _,
            batch: _,
            max_failures: _,
            // These were resolved at submission, into the record's hosts and the run that it follows.
            hosts: _,
            limit: _,
            skip_offline: _,
            after: _,
            // This is one of each step's `JobOptions`.
            wait_online: _,
            // These are for templates, listings and admission.
            templates: _,
            inputs: _,
            declared_inputs: _,
            override_reason: _,
            event: _,
            name: _,
            requires: _,
        } = &record.workflow;
        let stages = StagePlan::all(record);
        let first_cleanup = stages.last().map_or(0, |stage| stage.rollback.end);
        let on_failure = first_cleanup..first_cleanup + on_failure.len() as u32;
        let always = on_failure.end..on_failure.end + always.len() as u32;
        let is_plain = written_stages.is_empty()
            && rescue.is_empty()
            && rollback.is_empty()
            && budget.is_empty()
            && record.kept.is_none();
        let mut plan = ExecutionPlan {
            steps: Vec::new(),
            cleanup_batch: if is_plain { stages[0].planned_batches().len() as u32 } else { 0 },
            stages,
            on_failure,
            always,
            is_plain,
            is_rollback: record.kept.as_ref().is_some_and(|kept| kept.rolls_back),
            origin: Origin::of(record),
            priority: *priority,
            delay: *delay,
            expire: *expire,
            timeout: *timeout,
            windows: Windows::of_stored_run(only_during, not_during),
            run_lock: (!run_lock.is_empty()).then(|| Lock::new(run_lock, 1)),
            has_bulky_items: false,
        };
        let located = (0..).zip(record.workflow.locations());
        plan.steps = located.map(|(index, location)| plan.plan_step(record, index, location)).collect();
        plan.has_bulky_items = plan.repeated_item_bytes(record) > MAX_REPEATED_ITEM_BYTES;
        plan
    }

    pub fn step(&self, index: u32) -> &StepPlan {
        &self.steps[index as usize]
    }

    /// The same for an index that came from outside.
    pub fn find_step(&self, index: u32) -> Option<&StepPlan> {
        self.steps.get(index as usize)
    }

    pub fn step_count(&self) -> u32 {
        self.always.end
    }

    pub fn stage(&self, index: u32) -> &StagePlan {
        &self.stages[index as usize]
    }

    pub fn stage_indexes(&self) -> Range<u32> {
        0..self.stages.len() as u32
    }

    /// The stages that must be over before this one starts. A rollback takes them one at a time, from the last.
    pub fn needs(&self, stage: u32) -> Vec<u32> {
        if self.is_rollback {
            return Vec::from_iter(Some(stage + 1).filter(|next| self.stage_indexes().contains(next)));
        }
        self.stage(stage).needs.clone()
    }

    /// Whether the templates of step `viewer` may read the results of an earlier step.
    pub fn is_visible(&self, step: u32, viewer: u32) -> bool {
        match (self.step(step).stage, self.step(viewer).stage) {
            (Some(stage), Some(own)) if stage != own => self.stage(own).sees[stage as usize],
            _ => true,
        }
    }

    /// How many jobs each step has if every one of them runs. `shrunk` is for the most that a budget could make of it.
    pub fn job_counts(&self, hosts: usize, shrunk: bool) -> Vec<usize> {
        let sizes = |stage: &StagePlan| match stage.max_lanes() {
            lanes if shrunk && stage.budget.is_some() => (lanes, lanes),
            lanes => (lanes, stage.planned_batches().len()),
        };
        let sizes = Vec::from_iter(self.stages.iter().map(sizes));
        let count = |step: &StepPlan| {
            let (lanes, batches) = step.stage.map_or((hosts, 1), |stage| sizes[stage as usize]);
            step.job_count(lanes, batches)
        };
        self.steps.iter().map(count).collect()
    }

    fn plan_step(&self, record: &RunRecord, index: u32, location: Location) -> StepPlan {
        let Location { step, phase, .. } = location;
        let (stage, first) = match phase {
            Phase::OnFailure => (None, self.on_failure.start),
            Phase::Always => (None, self.always.start),
            Phase::Steps | Phase::Rescue | Phase::Rollback => {
                let stage = location.stage.unwrap_or(0) as u32;
                (Some(stage), self.stage(stage).list(phase).start)
            }
        };
        let is_on_one_host = stage.is_some_and(|stage| self.stage(stage).any);
        let own_hosts = || Arc::from(&record.step_hosts.get(&index).unwrap_or(&record.hosts)[..]);
        let placement = match (step.any, step.hosts.is_empty()) {
            _ if step.is_wait() => Placement::Nowhere,
            _ if step.is_playbook() => Placement::Runner(own_hosts()),
            (true, true) if !is_on_one_host => Placement::AnyOfBatch,
            (true, false) => Placement::AnyOf(own_hosts()),
            (false, false) => Placement::OwnHosts(own_hosts()),
            (_, true) if step.delegate.is_empty() => Placement::EachHost,
            (_, true) => Placement::Delegate(own_hosts()),
        };
        let mut options = JobOptions::new(step, phase, &record.workflow);
        options.any_host |= is_on_one_host && placement == Placement::EachHost;
        StepPlan {
            stage,
            phase,
            first,
            placement,
            jobs_per_lane: step.items.len().max(1) as u32,
            continues_on_error: step.continue_on_error,
            options,
        }
    }

    /// The bytes of loop items in all the attempts that its jobs may have.
    fn repeated_item_bytes(&self, record: &RunRecord) -> usize {
        if record.workflow.all_steps().all(|step| step.items.is_empty()) {
            return 0;
        }
        let of_step = |((step, plan), jobs): ((&Step, &StepPlan), usize)| {
            let bytes: usize = step.items.iter().map(String::len).sum();
            jobs / plan.jobs_per_lane as usize * (plan.options.retry.after_failure as usize + 1) * bytes
        };
        record.workflow.all_steps().zip(&self.steps).zip(self.job_counts(record.hosts.len(), true)).map(of_step).sum()
    }

    /// Whether any stage has `rollback` steps.
    pub fn can_roll_back(&self) -> bool {
        self.stages.iter().any(|stage| !stage.rollback.is_empty())
    }
}

impl StepPlan {
    /// How many jobs it has for so many lanes of hosts, in so many batches.
    pub fn job_count(&self, lanes: usize, batches: usize) -> usize {
        self.placement.batch_lanes().map_or(lanes, |own| own.len() * batches) * self.jobs_per_lane as usize
    }
}

impl Placement {
    /// Whether the step has a lane for each host of the batch. If not, it runs for the batch as a whole, and its
    /// failure stops them all.
    pub fn is_per_host(&self) -> bool {
        self.batch_lanes().is_none()
    }

    /// The lanes that the step has in each batch, unless it has one for each host of the batch.
    pub fn batch_lanes(&self) -> Option<Range<u32>> {
        match self {
            Placement::EachHost | Placement::Delegate(_) => None,
            Placement::AnyOfBatch | Placement::AnyOf(_) | Placement::Runner(_) | Placement::Nowhere => Some(0..1),
            Placement::OwnHosts(hosts) => Some(0..hosts.len() as u32),
        }
    }

    /// Whether the step does nothing on or for its stage's hosts.
    pub fn is_elsewhere(&self) -> bool {
        match self {
            Placement::OwnHosts(_) | Placement::AnyOf(_) | Placement::Nowhere => true,
            Placement::EachHost | Placement::Delegate(_) | Placement::AnyOfBatch | Placement::Runner(_) => false,
        }
    }
}
