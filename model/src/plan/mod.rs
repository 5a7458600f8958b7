//! Turns the workflow that a user wrote into the typed plan that a run follows.
//!
//! A [`Workflow`] is mostly text, where an empty string means that a setting is absent. [`Compiler`] checks a new one,
//! and freezes its hosts and the templates that shape the run. The store keeps the result. An [`ExecutionPlan`] is made
//! from that, and made again by each leader that loads the run, so moving the run on needs no parsing.

mod compile;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::compile::Compiler;
use crate::job::JobOptions;
use crate::limits::MAX_REPEATED_ITEM_BYTES;
use crate::records::RunRecord;
use crate::request::Origin;
use crate::syntax::{Amount, Batches};
use crate::windows::Windows;
use crate::{HostName, Lock, Step, Workflow};

/// What a run does, where and in what order.
///
/// Its steps are numbered across all stages, as [`JobKey::step`](crate::JobKey::step) counts them. The main stage runs
/// once for each batch of hosts, and each clean-up stage once, after the last batch. A step has *lanes*, one for each
/// host that it is for, which go side by side. A lane has a job for each loop item, and those go one after another.
#[derive(Clone, Debug)]
pub(crate) struct ExecutionPlan {
    steps: Vec<StepPlan>,
    main: Range<u32>,
    on_failure: Range<u32>,
    always: Range<u32>,
    /// Ranges of the run's hosts, by index.
    batches: Vec<Range<u32>>,
    hosts: usize,
    pub failure_limit: FailureLimit,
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// A workflow's `steps`.
    Main,
    OnFailure,
    Always,
}

#[derive(Clone, Debug)]
pub(crate) struct StepPlan {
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
}

/// How many hosts may fail before the run stops, and when they are counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FailureLimit {
    /// With neither `batch` nor `max_failures`, each host goes as far as it can, whatever becomes of the others.
    None,
    AfterEachStep(usize),
    /// Within a batch the other hosts go on, so that none is left half done.
    AfterEachBatch(usize),
}

impl ExecutionPlan {
    /// The plan of a run that was admitted, by this build or an earlier one.
    pub fn new(record: &RunRecord) -> ExecutionPlan {
        // Every field is named, so that a new one does not compile until it is decided what it means for the plan.
        let Workflow {
            steps: main,
            on_failure,
            always,
            batch,
            max_failures,
            run_lock,
            priority,
            delay,
            expire,
            timeout,
            not_during,
            only_during,
            // These were resolved at submission, into the record's hosts and the run that it follows.
            hosts: _,
            after: _,
            // This is one of each step's `JobOptions`.
            wait_online: _,
            // These are for templates, listings and admission.
            templates: _,
            inputs: _,
            event: _,
            name: _,
            requires: _,
        } = &record.workflow;
        let main = 0..main.len() as u32;
        let on_failure = main.end..main.end + on_failure.len() as u32;
        let always = on_failure.end..on_failure.end + always.len() as u32;
        let hosts = record.hosts.len();
        let bounds = match batch.parse::<Batches>() {
            Ok(sizes) => sizes.bounds(hosts),
            Err(_) => std::iter::once(0..hosts).collect(),
        };
        let allowed = max_failures.parse::<Amount>().unwrap_or_default().of(hosts);
        let mut plan = ExecutionPlan {
            steps: (0..)
                .zip(record.workflow.all_steps())
                .map(|(index, step)| StepPlan::new(record, index, step))
                .collect(),
            main,
            on_failure,
            always,
            batches: bounds.into_iter().map(|batch| batch.start as u32..batch.end as u32).collect(),
            hosts,
            failure_limit: match (batch.is_empty(), max_failures.is_empty()) {
                (true, true) => FailureLimit::None,
                (true, false) => FailureLimit::AfterEachStep(allowed),
                (false, _) => FailureLimit::AfterEachBatch(allowed),
            },
            origin: Origin::of(record),
            priority: *priority,
            delay: *delay,
            expire: *expire,
            timeout: *timeout,
            windows: Windows::of_stored_run(only_during, not_during),
            run_lock: (!run_lock.is_empty()).then(|| Lock::new(run_lock, 1)),
            has_bulky_items: false,
        };
        plan.has_bulky_items = plan.repeated_item_bytes(&record.workflow) > MAX_REPEATED_ITEM_BYTES;
        plan
    }

    pub fn step(&self, index: u32) -> &StepPlan {
        &self.steps[index as usize]
    }

    pub fn step_count(&self) -> u32 {
        self.always.end
    }

    pub fn steps_of(&self, stage: Stage) -> Range<u32> {
        match stage {
            Stage::Main => self.main.clone(),
            Stage::OnFailure => self.on_failure.clone(),
            Stage::Always => self.always.clone(),
        }
    }

    /// A position past the last step counts as in the last stage.
    pub fn stage_of(&self, step: u32) -> Stage {
        if self.main.contains(&step) {
            Stage::Main
        } else if self.on_failure.contains(&step) {
            Stage::OnFailure
        } else {
            Stage::Always
        }
    }

    pub fn is_main(&self, step: u32) -> bool {
        self.stage_of(step) == Stage::Main
    }

    pub fn batches(&self) -> &[Range<u32>] {
        &self.batches
    }

    /// The batch number in the keys of clean-up jobs, which is one past the last real batch.
    pub fn cleanup_batch(&self) -> u32 {
        self.batches.len() as u32
    }

    /// The lanes of a step in one batch. Where the step is for each of the run's hosts, a lane is that host's index.
    pub fn lanes(&self, batch: u32, step: u32) -> Range<u32> {
        match &self.step(step).placement {
            Placement::EachHost | Placement::Delegate(_) => self.batches[batch as usize].clone(),
            Placement::AnyOfBatch | Placement::AnyOf(_) => 0..1,
            Placement::OwnHosts(hosts) => 0..hosts.len() as u32,
        }
    }

    /// How many jobs these steps have in all, if every one of them runs.
    pub fn job_count(&self, steps: Range<u32>) -> usize {
        steps.map(|step| self.lane_count(step) * self.step(step).jobs_per_lane as usize).sum()
    }

    /// How many lanes a step has in all batches together.
    fn lane_count(&self, step: u32) -> usize {
        if self.step(step).placement.is_per_host() {
            return self.hosts;
        }
        let repeats = if self.is_main(step) { self.batches.len() } else { 1 };
        self.lanes(0, step).len() * repeats
    }

    /// The bytes of loop items in all the attempts that its jobs may have.
    fn repeated_item_bytes(&self, workflow: &Workflow) -> usize {
        let of_step = |(index, step): (u32, &Step)| {
            let bytes: usize = step.items.iter().map(String::len).sum();
            self.lane_count(index) * (step.retries as usize + 1) * bytes
        };
        (0..).zip(workflow.all_steps()).map(of_step).sum()
    }
}

impl StepPlan {
    fn new(record: &RunRecord, index: u32, step: &Step) -> StepPlan {
        let own_hosts = || Arc::from(&record.step_hosts.get(&index).unwrap_or(&record.hosts)[..]);
        let placement = match (step.any, step.hosts.is_empty()) {
            (true, true) => Placement::AnyOfBatch,
            (true, false) => Placement::AnyOf(own_hosts()),
            (false, false) => Placement::OwnHosts(own_hosts()),
            (false, true) if step.delegate.is_empty() => Placement::EachHost,
            (false, true) => Placement::Delegate(own_hosts()),
        };
        StepPlan {
            placement,
            jobs_per_lane: step.items.len().max(1) as u32,
            continues_on_error: step.continue_on_error,
            options: JobOptions::new(step, &record.workflow),
        }
    }
}

impl Placement {
    /// Whether the step has a lane for each host of the batch. If not, it runs for the batch as a whole, and its
    /// failure stops them all.
    pub fn is_per_host(&self) -> bool {
        match self {
            Placement::EachHost | Placement::Delegate(_) => true,
            Placement::AnyOfBatch | Placement::OwnHosts(_) | Placement::AnyOf(_) => false,
        }
    }

    /// Whether the step has a target of its own, and so does nothing on or for the run's hosts.
    pub fn has_own_hosts(&self) -> bool {
        match self {
            Placement::OwnHosts(_) | Placement::AnyOf(_) => true,
            Placement::EachHost | Placement::Delegate(_) | Placement::AnyOfBatch => false,
        }
    }
}
