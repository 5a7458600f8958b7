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

    /// `any` says whether the step runs on any one host.
    pub fn check_when(self, text: &str, any: bool) -> Result<(), Refusal> {
        self.check_condition(text)?;
        let hostless = Vec::from_iter(template::NAMES.into_iter().filter(|name| *name != "host"));
        ensure(!any || template::check_condition(text, &hostless).is_ok(), || {
            "with `any`, `when` is decided before a host is chosen, so it cannot use `host`; narrow `hosts`".into()
        })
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
                let ids = self.workflow.all_steps().take(self.step.unwrap_or(0)).map(|step| step.id.as_str());
                ids.filter(|id| !id.is_empty()).collect::<Vec<_>>()
            };
            // A step that has no id is `step-N`.
            let is_cut = |id: &str| {
                let longer = |known: &&str| known.strip_prefix(id).is_some_and(|rest| rest.starts_with('-'));
                !earlier().contains(&id) && (id == "step" || earlier().iter().any(longer))
            };
            match path.split('.').collect::<Vec<_>>()[..] {
                ["inputs", name, ..] => {
                    one_of("inputs", name, &Vec::from_iter(self.workflow.inputs.keys().map(String::as_str)))?
                }
                ["host", field, ..] => one_of("host", field, &HOST_FIELDS)?,
                ["run", field, ..] => one_of("run", field, &RUN_FIELDS)?,
                ["steps", id, ..] if is_cut(id) => {
                    return Err(Refusal::invalid(format!(
                        "`{id}` is undefined in steps; `-` subtracts here, so write steps['{id}-…'], or give the step an `id` with `_`"
                    )));
                }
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
                (!step.when.is_empty()).then(|| late.check_when(&step.when, step.any)).transpose()?;
                if let Action::Shell(text) = &step.action {
                    Scope::check_shell(text)?;
                }
                step.clone().map_texts(|_, text| late.check_text(text).map(|()| text.to_owned()))
            };
            check().map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.label(index))))
        })
    }

    /// Tries what is sure to be expanded and needs only `inputs` and `event`, so that a missing field fails before the
    /// first step, and not at the one that reads it.
    pub(crate) fn rehearse(&self) -> Result<(), Refusal> {
        const KNOWN: [&str; 2] = ["inputs", "event"];
        let context = Context::default().with_inputs(&self.inputs).with_json("event", &self.event);
        let rehearse = |slot: Slot, text: &str| {
            if template::check(text, &KNOWN).is_ok() {
                return slot.fill(&context, text);
            }
            // With no statement or comment around them, tags stand alone.
            if !text.contains("{%") && !text.contains("{#") {
                let tags = text.split_inclusive("}}").take_while(|tag| template::check(tag, &template::NAMES).is_ok());
                let slot = if let Slot::Pruned = slot { slot } else { Slot::Text };
                for tag in tags.filter(|tag| template::check(tag, &KNOWN).is_ok()) {
                    slot.fill(&context, tag)?;
                }
            }
            Ok(String::new())
        };
        let is_certain = |step: &Step| match step.when.as_str() {
            _ if !step.items_from.is_empty() && step.items.is_empty() => Ok(false),
            "" => Ok(true),
            when if template::check_condition(when, &KNOWN).is_err() => Ok(false),
            when => context.holds(when).map_err(|error| Refusal::invalid(format!("when: {error}"))),
        };
        self.all_steps().enumerate().try_for_each(|(index, step)| {
            let rehearsed =
                is_certain(step).and_then(|certain| if certain { step.clone().map_texts(rehearse) } else { Ok(()) });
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
        self.rehearse()
    }
}

/// What a job's text is for, which decides what it may come to.
#[derive(Clone, Copy)]
enum Slot {
    Text,
    File,
    /// The `dest` of a sync with `delete`.
    Pruned,
    /// A setting for which empty text would mean the default, such as the agent's own user.
    Setting(&'static str),
}

impl Slot {
    fn fill(self, context: &Context, text: &str) -> Result<String, Refusal> {
        match self {
            Slot::Text => context.render(text).map_err(invalid),
            Slot::File => context.render_file(text).map_err(invalid),
            Slot::Pruned => context.render_pruned(text).map_err(invalid),
            Slot::Setting(key) => {
                let filled = context.render(text).map_err(invalid)?;
                ensure(text.is_empty() || !filled.trim().is_empty(), || format!("{key}: the template gives no text"))?;
                Ok(filled)
            }
        }
    }
}

impl Step {
    /// Replaces each text that is expanded for a job.
    fn map_texts(&mut self, mut map: impl FnMut(Slot, &str) -> Result<String, Refusal>) -> Result<(), Refusal> {
        let plain = |text| (Slot::Text, text);
        let of_action: Vec<(Slot, &mut String)> = match &mut self.action {
            Action::Shell(_) | Action::Ssh(_) => Vec::new(),
            Action::Exec(words) | Action::Reboot(words) => words.iter_mut().map(plain).collect(),
            Action::Script(script) => script.args.iter_mut().map(plain).collect(),
            Action::Fetch(fetch) => vec![plain(&mut fetch.src)],
            Action::Sync(sync) => {
                let files = sync.sources.iter_mut().flat_map(|source| source.templates.values_mut());
                let dest = (if sync.delete { Slot::Pruned } else { Slot::Text }, &mut sync.dest);
                let owners = [(Slot::Setting("owner"), &mut sync.owner), (Slot::Setting("group"), &mut sync.group)];
                files.map(|text| (Slot::File, text)).chain([dest]).chain(owners).collect()
            }
        };
        let settings = [(Slot::Setting("cwd"), &mut self.cwd), (Slot::Setting("user"), &mut self.user)];
        for (slot, text) in of_action.into_iter().chain(self.env.values_mut().map(plain)).chain(settings) {
            let mapped = map(slot, text)?;
            *text = mapped;
        }
        if let Some(Content::Inline(bytes)) = &mut self.stdin
            && let Ok(text) = str::from_utf8(bytes)
        {
            *bytes = map(Slot::Text, text)?.into();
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
            step.map_texts(|slot, text| {
                if !template::is_template(text) && !text.contains("{#") {
                    return Ok(text.to_owned());
                }
                let expanded =
                    slot.fill(self.widen(context.get_or_insert_with(|| self.context(key, host)), key, text), text)?;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FileSync;

    /// What submission says of a second step, given the input `v`.
    fn refusal(step: Step, value: Json) -> String {
        let mut workflow = Workflow::new("all", Step::default());
        workflow.steps.push(step);
        workflow.inputs.insert("v".into(), value.to_string());
        workflow.freeze().err().map(|refusal| refusal.message).unwrap_or_default()
    }

    fn sync(sync: FileSync) -> Step {
        Step { action: Action::Sync(sync), ..Default::default() }
    }

    #[test]
    fn an_inserted_value_cannot_turn_delete_on_the_directory_above() {
        for dest in ["/srv/{{ inputs.v }}", "/srv/{{ host.name }}/{{ inputs.v }}"] {
            let step = sync(FileSync { dest: dest.into(), delete: true, ..Default::default() });
            for value in ["", " ", ".", "/", "..", "a/../.."] {
                assert!(refusal(step.clone(), json!(value)).contains("prune"), "{dest} {value:?}");
            }
            assert_eq!(refusal(step, json!("app/v1..2")), "");
        }
    }

    #[test]
    fn a_setting_that_comes_to_nothing_is_not_taken_for_its_default() {
        let text = || "{{ inputs.v }}".to_owned();
        for (key, step) in [
            ("owner", sync(FileSync { owner: text(), ..Default::default() })),
            ("group", sync(FileSync { group: text(), ..Default::default() })),
            ("cwd", Step { cwd: text(), ..Default::default() }),
            ("user", Step { user: text(), ..Default::default() }),
        ] {
            assert_eq!(refusal(step, json!("")), format!("step 2: {key}: the template gives no text"));
        }
    }

    #[test]
    fn a_missing_key_is_found_at_submission_unless_a_condition_guards_it() {
        let step = |when: &str| Step {
            cwd: "{{ host.name }}/{{ inputs.v.b }}".into(),
            when: when.into(),
            ..Default::default()
        };
        for (when, refused) in
            [("", true), ("inputs.v.a", true), ("inputs.v.b", true), ("inputs.v.b is defined", false)]
        {
            assert_eq!(refusal(step(when), json!({"a": 1})).contains("undefined"), refused, "{when}");
        }
    }
}
