//! Which of a workflow's texts are templates, when each is expanded, and what it then sees.
//!
//! Texts that shape the run (targets, locks, loops) are expanded at submission, from `inputs` and `event`. The rest are
//! expanded for each job, and see its `item`, `host`, `run` and `steps` too.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::admission::ensure;
use crate::course::Course;
use crate::limits::{MAX_ITEMS, MAX_RUN_BYTES};
use crate::records::HostRecord;
use crate::template::{self, Context, TemplateError};
use crate::{Action, Content, JobKey, JobState, Refusal, Step, Workflow};

const HOST_FIELDS: [&str; 3] = ["name", "labels", "facts"];
const RUN_FIELDS: [&str; 2] = ["id", "failed_hosts"];
const STEP_FIELDS: [&str; 4] = ["state", "exit_code", "changed", "outputs"];

/// Says what a text of one step may refer to. The SDK's file reader uses it to point at the line.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub workflow: &'a Workflow,
    /// The index of the step among all steps, or None for a text that is expanded at submission.
    pub step: Option<usize>,
    /// Whether an event will start it.
    pub event: bool,
}

impl Scope<'_> {
    pub fn check_text(self, text: &str) -> Result<(), Refusal> {
        self.check_paths(template::check(text, &self.names()))
    }

    pub fn check_condition(self, text: &str) -> Result<(), Refusal> {
        self.check_paths(template::check_condition(text, &self.names()))
    }

    pub fn check_shell(text: &str) -> Result<(), Refusal> {
        template::stray_name(text).map_or(Ok(()), |name| {
            Err(Refusal::invalid(format!(
                "`shell` text is never a template, so `{name}` would not be filled in; pass it through `env`, as in \
                 env: {{VALUE: \"{{{{ {name} }}}}\"}}, and write \"$VALUE\""
            )))
        })
    }

    fn names(self) -> Vec<&'static str> {
        let step = self.step.and_then(|index| self.workflow.all_steps().nth(index));
        let looped = step.is_some_and(|step| !step.items.is_empty() || !step.items_from.is_empty());
        let has = |name: &&str| match *name {
            "inputs" => true,
            "event" => self.event,
            "item" => looped,
            _ => step.is_some(),
        };
        template::NAMES.into_iter().filter(has).collect()
    }

    fn check_paths(self, paths: Result<Vec<String>, TemplateError>) -> Result<(), Refusal> {
        for path in paths.map_err(invalid)? {
            let earlier = || {
                self.workflow.all_steps().take(self.step.unwrap_or(0)).map(|step| step.id.as_str()).collect::<Vec<_>>()
            };
            match path.split('.').collect::<Vec<_>>()[..] {
                ["inputs", name, ..] => {
                    one_of("inputs", name, &Vec::from_iter(self.workflow.inputs.keys().map(String::as_str)))?
                }
                ["host", field, ..] => one_of("host", field, &HOST_FIELDS)?,
                ["run", field, ..] => one_of("run", field, &RUN_FIELDS)?,
                ["steps", id] => one_of("steps", id, &earlier())?,
                ["steps", id, field, ..] => {
                    one_of("steps", id, &earlier()).and_then(|()| one_of("a step", field, &STEP_FIELDS))?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Workflow {
    /// Checks every template, without expanding any.
    pub(crate) fn check_templates(&self, event: bool) -> Result<(), Refusal> {
        let early = Scope { workflow: self, step: None, event };
        [&self.name, &self.hosts, &self.run_lock, &self.batch, &self.max_failures]
            .into_iter()
            .try_for_each(|text| early.check_text(text))?;
        self.all_steps().enumerate().try_for_each(|(index, step)| {
            let late = Scope { step: Some(index), ..early };
            let check = || {
                let locks = step.locks.iter().map(|lock| &lock.name);
                locks.chain([&step.hosts, &step.delegate]).try_for_each(|text| early.check_text(text))?;
                (!step.items_from.is_empty()).then(|| early.check_condition(&step.items_from)).transpose()?;
                (!step.when.is_empty()).then(|| late.check_condition(&step.when)).transpose()?;
                if let Action::Shell(text) = &step.action {
                    Scope::check_shell(text)?;
                }
                step.clone().map_texts(|text| late.check_text(text).map(|()| text.to_owned()))
            };
            check().map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.label(index))))
        })
    }

    /// Tries the texts that are sure to be expanded and need only `inputs` and `event`, so that an event that lacks a
    /// field fails before the first step, and not at the one that reads it.
    pub(crate) fn rehearse(&self) -> Result<(), Refusal> {
        let context = Context::default().with_inputs(&self.inputs).with_json("event", &self.event);
        let rehearse = |text: &str| {
            let is_known = template::check(text, &["inputs", "event"]).is_ok();
            if is_known { context.render(text).map_err(invalid) } else { Ok(String::new()) }
        };
        let certain = |(_, step): &(usize, &Step)| step.when.is_empty() && step.items_from.is_empty();
        self.steps.iter().enumerate().filter(certain).try_for_each(|(index, step)| {
            let rehearsed = step.clone().map_texts(rehearse);
            rehearsed.map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.label(index))))
        })
    }

    /// Expands the texts that shape the run. A step whose loop turns out empty is left with a `when` of false.
    pub(crate) fn freeze(&mut self) -> Result<(), Refusal> {
        let context = Context::default().with_inputs(&self.inputs).with_json("event", &self.event);
        let expand = |key: &str, text: &mut String, target: bool| {
            let expanded = if target { context.render_target(text) } else { context.render(text) };
            let expanded = expanded.map_err(|error| Refusal::invalid(format!("{key}: {error}")))?;
            // Empty text means that a setting is not given, which for a target or a lock would be far worse than an error.
            ensure(text.is_empty() || !expanded.trim().is_empty(), || format!("{key}: the template gives no text"))?;
            *text = expanded;
            Ok::<_, Refusal>(())
        };
        expand("hosts", &mut self.hosts, true)?;
        for (key, text) in [
            ("name", &mut self.name),
            ("run_lock", &mut self.run_lock),
            ("batch", &mut self.batch),
            ("max_failures", &mut self.max_failures),
        ] {
            expand(key, text, false)?;
        }
        self.name = crate::admission::clipped(&self.name, 200);
        for step in self.steps.iter_mut().chain(&mut self.on_failure).chain(&mut self.always) {
            expand("hosts", &mut step.hosts, true)?;
            expand("delegate", &mut step.delegate, true)?;
            step.locks.iter_mut().try_for_each(|lock| expand("lock", &mut lock.name, false))?;
            if !step.items_from.is_empty() {
                let value =
                    context.evaluate(&step.items_from).map_err(|error| Refusal::invalid(format!("loop: {error}")))?;
                let Json::Array(items) = value else {
                    return Err(Refusal::invalid("loop: the expression does not give a list"));
                };
                ensure(items.len() <= MAX_ITEMS, || format!("a loop may have {MAX_ITEMS} items"))?;
                step.items = items.iter().map(Json::to_string).collect();
                if items.is_empty() {
                    step.when = "false".to_owned();
                }
            }
        }
        Ok(())
    }
}

impl Step {
    /// Replaces each text that is expanded for a job.
    fn map_texts(&mut self, mut map: impl FnMut(&str) -> Result<String, Refusal>) -> Result<(), Refusal> {
        let of_action: Vec<&mut String> = match &mut self.action {
            Action::Shell(_) | Action::Ssh(_) => Vec::new(),
            Action::Exec(words) | Action::Reboot(words) => words.iter_mut().collect(),
            Action::Script(script) => script.args.iter_mut().collect(),
            Action::Fetch(fetch) => vec![&mut fetch.src],
            Action::Sync(sync) => {
                let files = sync.sources.iter_mut().flat_map(|source| source.templates.values_mut());
                files.chain([&mut sync.dest, &mut sync.owner, &mut sync.group]).collect()
            }
        };
        for text in of_action.into_iter().chain(self.env.values_mut()).chain([&mut self.cwd, &mut self.user]) {
            let mapped = map(text)?;
            *text = mapped;
        }
        if let Some(Content::Inline(bytes)) = &mut self.stdin
            && let Ok(text) = str::from_utf8(bytes)
        {
            *bytes = map(text)?.into();
        }
        Ok(())
    }

    pub(crate) fn label(&self, index: usize) -> String {
        if self.id.is_empty() { (index + 1).to_string() } else { self.id.clone() }
    }
}

impl Course {
    /// The step as one job runs it: expanded, and with only its own item's source. `host` is the one that it is for.
    pub(crate) fn expand(&self, key: JobKey, host: Option<&HostRecord>) -> Result<Step, Refusal> {
        let mut step = self.step(key.step).for_item(key.item as usize);
        if self.record.workflow.templates {
            let (mut context, mut bytes) = (None, 0);
            let user = step.user.clone();
            step.map_texts(|text| {
                if !template::is_template(text) {
                    return Ok(text.to_owned());
                }
                let expanded = self
                    .widen(context.get_or_insert_with(|| self.context(key, host)), key, text)
                    .render(text)
                    .map_err(invalid)?;
                bytes += expanded.len();
                ensure(bytes <= MAX_RUN_BYTES, || {
                    format!("its templates give more than the limit of {MAX_RUN_BYTES} bytes")
                })?;
                Ok(expanded)
            })?;
            // Empty text means the agent's own user, which is usually root.
            ensure(user.is_empty() || !step.user.is_empty(), || "user: the template gives no text".into())?;
            crate::admission::check_launch(&step)?;
        }
        Ok(step)
    }

    /// Whether the job's `when` holds.
    pub(crate) fn is_wanted(&self, key: JobKey, host: Option<&HostRecord>) -> Result<bool, Refusal> {
        let when = &self.step(key.step).when;
        if when.is_empty() {
            return Ok(true);
        }
        self.widen(&mut self.context(key, host), key, when)
            .holds(when)
            .map_err(|error| Refusal::invalid(format!("when: {error}")))
    }

    fn context(&self, key: JobKey, host: Option<&HostRecord>) -> Context {
        let workflow = &self.record.workflow;
        let item = self.step(key.step).items.get(key.item as usize).map_or("", String::as_str);
        let context = Context::default()
            .with_inputs(&workflow.inputs)
            .with_json("event", &workflow.event)
            .with_json("item", item);
        host.into_iter().fold(context, |context, host| {
            context.with("host", &json!({"name": host.name, "labels": host.labels, "facts": host.facts}))
        })
    }

    /// Adds what grows with the run, but only as far as the text mentions it.
    fn widen<'a>(&self, context: &'a mut Context, key: JobKey, text: &str) -> &'a Context {
        let failed = if text.contains("failed_hosts") { self.failed_hosts() } else { Vec::new() };
        let named =
            (0..key.step).filter(|_| text.contains("steps")).filter(|index| text.contains(&self.step(*index).id));
        let steps = named.map(|index| (self.step(index).id.clone(), self.result_of(index, key))).collect();
        let run = json!({"id": self.record.id, "failed_hosts": failed});
        *context = std::mem::take(context).with("run", &run).with("steps", &Json::Object(steps));
        context
    }

    /// What an earlier step came to, as the job `seer` sees it. Loop items and hosts are folded into one result.
    fn result_of(&self, step: u32, seer: JobKey) -> Json {
        let (mut state, mut exit_code, mut changed, mut outputs) = (JobState::Skipped, None, false, BTreeMap::new());
        for job in self.jobs_seen_by(step, seer).filter(|job| job.state != JobState::Skipped) {
            if !state.is_failure() {
                (state, exit_code) = (job.state, job.exit_code());
            }
            changed |= job.changed();
            outputs.extend(
                job.attempts
                    .last()
                    .and_then(|attempt| attempt.result.as_ref())
                    .into_iter()
                    .flat_map(|result| &result.outputs),
            );
        }
        json!({"state": state, "exit_code": exit_code, "changed": changed, "outputs": outputs})
    }
}

fn one_of(owner: &str, name: &str, known: &[&str]) -> Result<(), Refusal> {
    ensure(known.contains(&name), || {
        let nearest = known.iter().min_by_key(|known| strsim::damerau_levenshtein(known, name));
        let hint = nearest.map(|nearest| format!("; did you mean `{nearest}`?")).unwrap_or_default();
        format!(
            "`{name}` is undefined in {owner}{}{hint}",
            if owner == "steps" { ", which has the steps before this one" } else { "" }
        )
    })
}

fn invalid(error: TemplateError) -> Refusal {
    Refusal::invalid(error.to_string())
}
