//! Expands a step for one job, or a stage's own texts, and gathers what those templates see.
//!
//! A run may have a million jobs. So whatever grows with the run is gathered only for a text that mentions it, and is
//! remembered for the next job.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use serde_json::{Value as Json, json};

use super::Execution;
use super::results::{JobResult, Late, Sight};
use crate::admission::ensure;
use crate::limits::{MAX_MERGED_OUTPUTS, MAX_RUN_BYTES};
use crate::records::HostRecord;
use crate::template::{self, Context, Guard, Meter, Parsed, Variable};
use crate::{Action, Event, HostName, JobKey, JobState, Phase, Refusal, Source, Step};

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
    /// For each step, the results that stand for many of its jobs.
    results: HashMap<u32, HashMap<Digest, Variable>>,
    failed_hosts: Option<Variable>,
}

/// One way to sum up a step's jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Digest {
    /// None for each host's own result, by its name.
    sight: Option<Sight>,
    sees_late: bool,
}

/// The context of one job, which gains each variable when a text first mentions it.
struct JobScope<'a> {
    execution: &'a Execution,
    key: JobKey,
    /// The text is not the job's but its stage's, and so sees all the jobs of each earlier step.
    is_stage: bool,
    host: Option<&'a HostRecord>,
    meter: &'a Meter,
    context: Context,
}

impl Execution {
    /// The step as one job runs it: expanded, and with only its own item's source. `host` is the one that it is for.
    pub(crate) fn expand(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Result<Step, Refusal> {
        let mut step = self.definition(key.step).for_item(key.item as usize);
        if self.record.workflow.templates {
            let context = self.record.workflow.job_context(self.definition(key.step), meter);
            let (mut scope, mut bytes) = (JobScope { context, ..self.scope(key, host, meter) }, 0);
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

    /// Gives a step that needs an artifact that artifact as its source, which is all that its host needs to know.
    pub(crate) fn attach_artifact(&self, step: &mut Step) -> Result<(), Refusal> {
        let Some(name) = step.action.artifact() else { return Ok(()) };
        let missing = || Refusal::invalid(format!("the artifact {name} has not been saved"));
        let tree = self.artifact(name).ok_or_else(missing)?.tree.clone();
        if let Action::Playbook(playbook) = &mut step.action {
            playbook.project = Some(tree);
        } else if let Action::Sync(sync) = &mut step.action {
            sync.artifact.clear();
            sync.sources = vec![Source { tree, templates: BTreeMap::new() }];
        }
        Ok(())
    }

    /// Whether the job is still to be done, and its `when` holds.
    pub(crate) fn is_wanted(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Result<bool, Refusal> {
        if self.was_done_earlier(key) {
            return Ok(false);
        }
        self.check_results_known(key, meter)?;
        self.scope(key, host, meter).holds(&self.definition(key.step).when)
    }

    /// The pattern of tags that a `wait` job is for.
    pub(super) fn awaited_tags(&self, key: JobKey, pattern: &str, meter: &Meter) -> Result<String, Refusal> {
        if !self.record.workflow.templates {
            return Ok(pattern.to_owned());
        }
        let tags = self.scope(key, None, meter).context_for(pattern).render_tag(pattern);
        tags.map_err(|error| Refusal::invalid(format!("event: {error}")))
    }

    /// Whether the condition of a `wait` job holds for an event.
    pub(super) fn is_awaited(&self, key: JobKey, when: &str, event: &Event, meter: &Meter) -> Result<bool, Refusal> {
        let mut scope = self.scope(key, None, meter);
        if !when.is_empty() {
            scope.context.set("event", Variable::parse(&event.for_templates(), meter));
        }
        scope.holds(when)
    }

    /// Whether a stage's `when` holds.
    pub(super) fn is_stage_wanted(&self, stage: u32, meter: &Meter) -> Result<bool, Refusal> {
        let when = self.record.workflow.stages.get(stage as usize).map_or("", |stage| &stage.when);
        self.stage_scope(stage, meter).holds(when)
    }

    /// The names that the `hosts` of a stage come to, when it starts.
    pub(super) fn chosen_hosts(&self, stage: u32, meter: &Meter) -> Result<Vec<HostName>, Refusal> {
        let source = &self.record.workflow.stages[stage as usize].hosts;
        let context = Context::new(meter).with_caller(self.record.workflow.caller_text(), "");
        let mut scope = JobScope { context, ..self.stage_scope(stage, meter) };
        let context = scope.context_for(source);
        let text = context.check_untrusted(source, Guard::Target).and_then(|()| context.render_names(source));
        let text = text.map_err(|error| Refusal::invalid(error.to_string()))?;
        let words = text.split(|c: char| c.is_whitespace() || ",()".contains(c)).filter(|word| !word.is_empty());
        let plain = |word: &str| {
            let refusal = || Refusal::invalid(format!("{:?} is not a plain name", crate::admission::clipped(word, 60)));
            word.parse::<HostName>().map_err(|_| refusal())
        };
        words.map(plain).collect()
    }

    /// The earlier steps of its own stage whose results a job's templates read.
    pub(super) fn steps_read_by(&self, step: u32, meter: &Meter) -> Vec<u32> {
        let Some(stage) = self.plan.step(step).stage.filter(|_| self.record.workflow.templates) else {
            return Vec::new();
        };
        let texts = self.definition(step).texts_that_read_steps();
        let earlier = self.plan.stage(stage).steps.start..step;
        meter.charge(earlier.len() as u64 * texts.iter().map(|text| 1 + text.len() as u64 / 256).sum::<u64>());
        earlier
            .filter(|step| texts.iter().any(|text| template::mentions_field(text, &self.definition(*step).id)))
            .collect()
    }

    /// A rollback job that read the result of an attempt that nobody knows could take that for "nothing changed", and
    /// be skipped. So it fails.
    fn check_results_known(&self, key: JobKey, meter: &Meter) -> Result<(), Refusal> {
        if self.plan.step(key.step).phase != Phase::Rollback {
            return Ok(());
        }
        self.steps_read_by(key.step, meter).into_iter().try_for_each(|step| {
            let mut results = self.results(step, self.sight(step, key), Some(&self.late)).inspect(|_| meter.charge(1));
            ensure(results.all(|result| result.unknown.is_none()), || {
                format!("it reads the result of step `{}`, and nobody knows how that ended", self.definition(step).id)
            })
        })
    }

    fn scope<'a>(&'a self, key: JobKey, host: Option<&'a HostRecord>, meter: &'a Meter) -> JobScope<'a> {
        JobScope { execution: self, key, is_stage: false, host, meter, context: Context::new(meter) }
    }

    fn stage_scope<'a>(&'a self, stage: u32, meter: &'a Meter) -> JobScope<'a> {
        let key = JobKey { step: self.plan.stage(stage).steps.start, ..Default::default() };
        JobScope { is_stage: true, ..self.scope(key, None, meter) }
    }
}

impl JobScope<'_> {
    /// An empty condition holds.
    fn holds(&mut self, when: &str) -> Result<bool, Refusal> {
        if when.is_empty() {
            return Ok(true);
        }
        self.context_for(when).holds(when).map_err(|error| Refusal::invalid(format!("when: {error}")))
    }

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
        if let Some(stage) = execution.plan.step(key.step).stage.filter(|_| lacks(self, "batch")) {
            let batch = json!({"number": key.batch + 1, "count": execution.stage(stage).batching.count()});
            self.context.set("batch", Variable::of(&batch, meter));
        }
        if text.contains("run") {
            let failed =
                if text.contains("failed_hosts") { self.failed_hosts() } else { Variable::of(&json!([]), meter) };
            let id = execution.record.kept.as_ref().map_or(execution.record.id, |kept| kept.first);
            self.context.set("run", Variable::map([("id", Variable::of(&json!(id), meter)), ("failed_hosts", failed)]));
        }
        if text.contains("steps") {
            let (named, with_hosts) = (self.named_steps(text), template::mentions_field(text, "hosts"));
            let results =
                named.iter().map(|step| (execution.definition(*step).id.as_str(), self.result_of(*step, with_hosts)));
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

    /// The earlier steps that it may read, and whose ids are in the text.
    fn named_steps(&self, text: &str) -> Arc<[u32]> {
        let JobScope { execution, key, meter, .. } = *self;
        let search = || {
            meter.charge(u64::from(key.step) * (1 + text.len() as u64 / 256));
            let visible = (0..key.step).filter(|step| execution.plan.is_visible(*step, key.step));
            visible.filter(|step| text.contains(&execution.definition(*step).id)).collect()
        };
        if key.step as usize <= FEW {
            return search();
        }
        let mut summaries = execution.memo.summaries();
        summaries.named.entry(key.step).or_default().entry(text.to_owned()).or_insert_with(search).clone()
    }

    /// What an earlier step came to, as this job sees it. Loop items and hosts are folded into one result.
    fn result_of(&self, step: u32, with_hosts: bool) -> Variable {
        let sight = if self.is_stage { Sight::All } else { self.execution.sight(step, self.key) };
        let result = self.digest(step, Some(sight));
        if with_hosts { result.with("hosts", self.digest(step, None)) } else { result }
    }

    fn digest(&self, step: u32, sight: Option<Sight>) -> Variable {
        let JobScope { execution, key, meter, .. } = *self;
        let late: Late = execution.late_for(key.step);
        let results = || execution.results(step, sight.unwrap_or(Sight::All), late);
        let is_undoing = late.is_some();
        let make = || match sight {
            Some(_) => Variable::of(&fold(results(), is_undoing, meter), meter),
            None => Variable::of(&by_host(results(), is_undoing, meter), meter),
        };
        let digest = Digest { sight, sees_late: is_undoing };
        if let Some(known) = execution.memo.result(step, digest) {
            return known;
        }
        let made = make();
        // Even a few results of all batches may have taken a look at each of those.
        if matches!(sight, None | Some(Sight::All)) || results().nth(FEW).is_some() {
            execution.memo.summaries().results.entry(step).or_default().insert(digest, made.clone());
        }
        made
    }
}

/// Later outputs replace earlier ones. But where a job has been done again, a rollback needs what the first one found,
/// such as the version that it replaced.
fn fold<'a>(results: impl Iterator<Item = JobResult<'a>>, is_undoing: bool, meter: &Meter) -> Json {
    let (mut state, mut exit_code, mut changed, mut outputs) = (JobState::Skipped, None, false, BTreeMap::new());
    let (mut merged, mut is_whole, mut first) = (0, true, BTreeMap::new());
    for result in results {
        meter.charge(1);
        if !state.is_failure() && result.state != JobState::Skipped {
            state = result.state;
            exit_code = result.exit_code;
        }
        changed |= result.changed;
        if is_whole {
            meter.charge(result.outputs.len() as u64);
            merged += result.outputs.len();
            outputs.extend(result.outputs);
            for (name, value) in result.outputs.iter().filter(|_| is_undoing && result.state == JobState::Skipped) {
                first.entry(name).or_insert(value);
            }
            is_whole = merged <= MAX_MERGED_OUTPUTS.0 && outputs.len() <= MAX_MERGED_OUTPUTS.1;
        }
    }
    let mut result = json!({"state": state, "exit_code": exit_code, "changed": changed});
    // Past the limit they are undefined, which fails only a template that reads them.
    if is_whole {
        outputs.extend(first);
        result["outputs"] = json!(outputs);
    }
    result
}

/// Each host's own result. Past the limit none has its outputs, which fails only a template that reads them.
fn by_host<'a>(results: impl Iterator<Item = JobResult<'a>>, is_undoing: bool, meter: &Meter) -> Json {
    let (mut hosts, mut outputs, mut bytes) = (BTreeMap::<&HostName, Vec<JobResult>>::new(), 0, 0);
    for result in results {
        meter.charge(1);
        if outputs <= MAX_MERGED_OUTPUTS.1 {
            outputs += result.outputs.len();
            bytes += result.outputs.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        }
        if let Some(host) = result.host {
            hosts.entry(host).or_default().push(result);
        }
    }
    let is_whole = outputs <= MAX_MERGED_OUTPUTS.1 && bytes <= crate::limits::MAX_TEMPLATE_OPERAND_BYTES;
    let none = BTreeMap::new();
    let of_host = |(host, results): (&HostName, Vec<JobResult>)| {
        let results = results.into_iter().map(|one| if is_whole { one } else { JobResult { outputs: &none, ..one } });
        let mut result = fold(results, is_undoing, meter);
        if let Some(fields) = result.as_object_mut().filter(|_| !is_whole) {
            fields.remove("outputs");
        }
        (host.to_string(), result)
    };
    Json::Object(hosts.into_iter().map(of_host).collect())
}

impl Memo {
    /// A job of this step has a new record or a late result.
    pub fn forget_results(&mut self, step: u32) {
        if let Some(summaries) = self.summaries_mut() {
            summaries.results.remove(&step);
        }
    }

    pub fn forget_failed_hosts_if(&mut self, have_changed: bool) {
        if let Some(summaries) = self.summaries_mut().filter(|_| have_changed) {
            summaries.failed_hosts = None;
        }
    }

    fn result(&self, step: u32, digest: Digest) -> Option<Variable> {
        self.summaries.get()?;
        self.summaries().results.get(&step)?.get(&digest).cloned()
    }

    fn summaries(&self) -> MutexGuard<'_, Summaries> {
        self.summaries.get_or_init(Default::default).lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn summaries_mut(&mut self) -> Option<&mut Summaries> {
        Some(self.summaries.get_mut()?.get_mut().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A copy of a run may be changed, so it starts with nothing remembered.
impl Clone for Memo {
    fn clone(&self) -> Memo {
        Memo::default()
    }
}
