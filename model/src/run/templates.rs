//! Expands a step for one job, and gathers what that job's templates see.
//!
//! A run may have a million jobs. So whatever grows with the run is gathered only for a text that mentions it, and is
//! remembered for the next job.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use serde_json::json;

use super::Execution;
use crate::admission::ensure;
use crate::limits::{MAX_MERGED_OUTPUTS, MAX_RUN_BYTES};
use crate::records::HostRecord;
use crate::template::{self, Context, Meter, Parsed, Variable};
use crate::{JobKey, JobState, Refusal, Step};

/// Up to this many steps, jobs or hosts are gone through for each job, which saves remembering them for small runs.
const FEW: usize = 8;

/// What a run's templates have needed so far. All of it can be made again from the run's records.
#[derive(Debug, Default)]
pub(super) struct Memo {
    inputs: Parsed,
    event: Parsed,
    summaries: OnceLock<Box<Mutex<Summaries>>>,
}

#[derive(Debug, Default)]
struct Summaries {
    /// For each step and each of its texts, the earlier steps that the text names.
    named: HashMap<u32, HashMap<String, Arc<[u32]>>>,
    /// The batch and step whose jobs see `results`.
    viewer: (u32, u32),
    /// Results that stand for many jobs, each under the first of those.
    results: HashMap<JobKey, Variable>,
    failed_hosts: Option<Variable>,
}

/// The context of one job, which gains each variable when a text first mentions it.
struct JobScope<'a> {
    execution: &'a Execution,
    key: JobKey,
    host: Option<&'a HostRecord>,
    meter: &'a Meter,
    context: Context,
}

impl Execution {
    /// The step as one job runs it: expanded, and with only its own item's source. `host` is the one that it is for.
    pub(crate) fn expand(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Result<Step, Refusal> {
        let mut step = self.definition(key.step).for_item(key.item as usize);
        if self.record.workflow.templates {
            let context = Context::new(meter).with_exposure(self.definition(key.step).exposure());
            let (mut scope, mut bytes) = (JobScope { execution: self, key, host, meter, context }, 0);
            step.map_texts(|slot, text| {
                meter.charge_text(text.len());
                if !template::is_template(text) && !text.contains("{#") {
                    return Ok(text.to_owned());
                }
                let expanded = slot.fill(scope.context_for(text), text)?;
                bytes += expanded.len();
                ensure(bytes <= MAX_RUN_BYTES, || {
                    format!("its templates give more than the limit of {MAX_RUN_BYTES} bytes")
                })?;
                Ok(expanded)
            })?;
            crate::admission::check_launch(&step)?;
        }
        Ok(step)
    }

    /// Whether the job's `when` holds.
    pub(crate) fn is_wanted(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Result<bool, Refusal> {
        let when = &self.definition(key.step).when;
        if when.is_empty() {
            return Ok(true);
        }
        let mut scope = JobScope { execution: self, key, host, meter, context: Context::new(meter) };
        scope.context_for(when).holds(when).map_err(|error| Refusal::invalid(format!("when: {error}")))
    }
}

impl JobScope<'_> {
    fn context_for(&mut self, text: &str) -> &Context {
        let JobScope { execution, key, meter, .. } = *self;
        let workflow = &execution.record.workflow;
        let lacks = |scope: &Self, name| text.contains(name) && !scope.context.has(name);
        if lacks(self, "inputs") {
            let parse = || Variable::of_inputs(&workflow.inputs, meter);
            self.context.set("inputs", execution.memo.inputs.get(meter, workflow.inputs.values(), parse));
        }
        if lacks(self, "event") {
            let parse = || Variable::parse(&workflow.event, meter);
            self.context.set("event", execution.memo.event.get(meter, std::iter::once(&workflow.event), parse));
        }
        if let Some(item) = execution.definition(key.step).items.get(key.item as usize).filter(|_| lacks(self, "item"))
        {
            self.context.set("item", Variable::parse(item, meter));
        }
        if let Some(host) = self.host.filter(|_| lacks(self, "host")) {
            let host = json!({"name": host.name, "labels": host.labels, "facts": host.facts});
            self.context.set("host", Variable::of(&host, meter));
        }
        if text.contains("run") {
            let failed =
                if text.contains("failed_hosts") { self.failed_hosts() } else { Variable::of(&json!([]), meter) };
            let id = Variable::of(&json!(execution.record.id), meter);
            self.context.set("run", Variable::map([("id", id), ("failed_hosts", failed)]));
        }
        if text.contains("steps") {
            let named = self.named_steps(text);
            let results = named.iter().map(|step| (execution.definition(*step).id.as_str(), self.result_of(*step)));
            self.context.set("steps", Variable::map(results));
        }
        &self.context
    }

    fn failed_hosts(&self) -> Variable {
        let list = || Variable::of(&json!(self.execution.failed_hosts()), self.meter);
        if self.execution.stored_count() <= FEW {
            return list();
        }
        self.execution.memo.summaries().failed_hosts.get_or_insert_with(list).clone()
    }

    /// The earlier steps whose ids are in the text.
    fn named_steps(&self, text: &str) -> Arc<[u32]> {
        let JobScope { execution, key, meter, .. } = *self;
        let search = || {
            meter.charge(u64::from(key.step) * (1 + text.len() as u64 / 256));
            (0..key.step).filter(|step| text.contains(&execution.definition(*step).id)).collect()
        };
        if key.step as usize <= FEW {
            return search();
        }
        let mut summaries = execution.memo.summaries();
        summaries.named.entry(key.step).or_default().entry(text.to_owned()).or_insert_with(search).clone()
    }

    /// What an earlier step came to, as this job sees it. Loop items and hosts are folded into one result.
    fn result_of(&self, step: u32) -> Variable {
        let JobScope { execution, key, .. } = *self;
        let mut jobs = execution.jobs_seen_by(step, key);
        let Some(first) = jobs.next().filter(|_| jobs.nth(FEW).is_some()) else { return self.fold(step) };
        let mut summaries = execution.memo.summaries();
        if summaries.viewer != (key.batch, key.step) {
            summaries.viewer = (key.batch, key.step);
            summaries.results = HashMap::new();
        }
        summaries.results.entry(first.key).or_insert_with(|| self.fold(step)).clone()
    }

    fn fold(&self, step: u32) -> Variable {
        let (mut state, mut exit_code, mut changed, mut outputs) = (JobState::Skipped, None, false, BTreeMap::new());
        let (mut merged, mut is_whole) = (0, true);
        for job in self.execution.jobs_seen_by(step, self.key) {
            self.meter.charge(1);
            if job.state == JobState::Skipped {
                continue;
            }
            if !state.is_failure() {
                state = job.state;
                exit_code = job.exit_code();
            }
            changed |= job.changed();
            if let Some(result) = job.result().filter(|_| is_whole) {
                self.meter.charge(result.outputs.len() as u64);
                merged += result.outputs.len();
                outputs.extend(&result.outputs);
                is_whole = merged <= MAX_MERGED_OUTPUTS.0 && outputs.len() <= MAX_MERGED_OUTPUTS.1;
            }
        }
        let mut result = json!({"state": state, "exit_code": exit_code, "changed": changed});
        // Past the limit they are undefined, which fails only a template that reads them.
        if is_whole {
            result["outputs"] = json!(outputs);
        }
        Variable::of(&result, self.meter)
    }
}

impl Memo {
    /// Forgets what a new record of a job of this step outdates.
    pub fn job_changed(&mut self, step: u32, changes_failed_hosts: bool) {
        let Some(summaries) = self.summaries.get_mut() else { return };
        let summaries = summaries.get_mut().unwrap_or_else(PoisonError::into_inner);
        if step < summaries.viewer.1 {
            summaries.results = HashMap::new();
        }
        if changes_failed_hosts {
            summaries.failed_hosts = None;
        }
    }

    fn summaries(&self) -> MutexGuard<'_, Summaries> {
        self.summaries.get_or_init(Default::default).lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A copy of a run may be changed, so it starts with nothing remembered.
impl Clone for Memo {
    fn clone(&self) -> Memo {
        Memo::default()
    }
}
