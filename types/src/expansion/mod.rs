//! Which of a workflow's texts are templates, when each is expanded, and what it then sees.
//!
//! Texts that shape the run (targets, locks, loops) are expanded at submission, from `inputs` and `event`. The rest are
//! expanded for each job, and see its `item`, `host`, `run`, `batch` and `steps` too. A stage's `when`, and its `hosts`
//! if that reads `steps`, are expanded when the stage starts.

#[cfg(test)]
mod caller_tests;
mod callers;
mod escape;
mod scope;
mod survey;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod trust_tests;

pub use escape::escape;
pub use scope::Scope;
use serde_json::Value as Json;
pub use survey::TEMPLATE_LIBRARY;

use crate::admission::{Location, ensure};
use crate::limits::{MAX_ITEMS, MAX_RUN_BYTES};
use crate::syntax::format_size;
use crate::template::{self, CallerText, CommandLine, Context, Exposure, Guard, Meter, Role, TemplateError};
use crate::{Action, Content, Playbook, Refusal, Step, Workflow};

impl Workflow {
    /// Tries what is sure to be expanded and needs only `inputs` and `event`, so that a missing field fails before the
    /// first step, and not at the one that reads it.
    #[doc(hidden)]
    pub fn rehearse(&self, meter: &Meter) -> Result<(), Refusal> {
        self.rehearse_in(&self.early_context(meter), |slot, context, text| slot.expand(context, text))
    }

    /// The same, but it also fails where the event's text would fail a job by breaking out of its place.
    #[doc(hidden)]
    pub fn rehearse_jobs(&self, meter: &Meter) -> Result<(), Refusal> {
        self.rehearse_in(&self.early_context(meter), |slot, context, text| slot.fill(context, text))
    }

    fn early_context(&self, meter: &Meter) -> Context {
        Context::new(meter)
            .with_inputs(&self.inputs)
            .with_json("event", &self.event)
            .with_caller(self.caller_text(), "")
    }

    fn rehearse_in(
        &self,
        context: &Context,
        fill: fn(Slot, &Context, &str) -> Result<String, Refusal>,
    ) -> Result<(), Refusal> {
        const KNOWN: [&str; 2] = ["inputs", "event"];
        let meter = context.meter();
        let rehearse = |slot: Slot, text: &str| {
            if meter.check(text, &KNOWN).is_ok() {
                return fill(slot, context, text);
            }
            // With no statement or comment around them, tags stand alone.
            if !text.contains("{%") && !text.contains("{#") {
                let tags = text.split_inclusive("}}").take_while(|tag| meter.check(tag, &template::NAMES).is_ok());
                let slot = if let Slot::Pruned = slot { slot } else { Slot::Text };
                for tag in tags.filter(|tag| meter.check(tag, &KNOWN).is_ok()) {
                    slot.expand(context, tag)?;
                }
            }
            Ok(if let Slot::Variable = slot { text.to_owned() } else { String::new() })
        };
        let is_certain = |step: &Step| match step.when.as_str() {
            _ if !step.items_from.is_empty() && step.items.is_empty() => Ok(false),
            "" => Ok(true),
            when if meter.check_condition(when, &KNOWN).is_err() => Ok(false),
            when => context.holds(when).map_err(|error| Refusal::invalid(format!("when: {error}"))),
        };
        self.locations().enumerate().try_for_each(|(index, Location { step, stage, .. })| {
            if stage.is_some_and(|stage| !self.stages[stage].when.is_empty()) {
                return Ok(());
            }
            let rehearsed = is_certain(step)
                .and_then(|certain| if certain { step.texts_only().map_texts(rehearse) } else { Ok(()) });
            rehearsed.map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.label(index))))
        })
    }

    /// Expands the texts that shape the run. A step whose loop turns out empty is left with a `when` of false.
    #[doc(hidden)]
    pub fn freeze(&mut self, meter: &Meter) -> Result<(), Refusal> {
        let context = self.early_context(meter);
        let mut growth = Growth::default();
        let expand = |key: &str, text: &mut String, target: bool| {
            let expanded = if target { context.render_target(text) } else { context.render(text) };
            let guarded = || if target { context.check_untrusted(text, Guard::Target) } else { Ok(()) };
            let expanded = expanded.and_then(|expanded| guarded().map(|()| expanded));
            let expanded = expanded.map_err(|error| Refusal::invalid(format!("{key}: {error}")))?;
            // Empty text means that a setting is not given, which for a target or a lock would be far worse than an error.
            ensure(text.is_empty() || !expanded.trim().is_empty(), || format!("{key}: the template gives no text"))?;
            *text = expanded;
            Ok::<_, Refusal>(text.len())
        };
        expand("hosts", &mut self.hosts, true)?;
        for (key, text) in [
            ("name", &mut self.name),
            ("run_lock", &mut self.run_lock),
            ("batch", &mut self.batch),
            ("max_failures", &mut self.max_failures),
            ("budget", &mut self.budget),
        ] {
            expand(key, text, false)?;
        }
        let defaults = [&self.hosts, &self.batch, &self.max_failures, &self.budget];
        let mut shaping = Vec::from_iter(defaults.into_iter().filter(|_| !self.stages.is_empty()));
        for stage in &mut self.stages {
            let hosts = (!stage.is_chosen_late()).then_some(("hosts", &mut stage.hosts, true));
            let others = [
                ("within", &mut stage.within, true),
                ("batch", &mut stage.batch, false),
                ("max_failures", &mut stage.max_failures, false),
                ("budget", &mut stage.budget, false),
            ];
            for (key, text, is_target) in hosts.into_iter().chain(others) {
                growth.add(expand(key, text, is_target)?)?;
                shaping.push(text);
            }
        }
        // A stage's text that still looked like a template would be taken for one, and an input would be expanded.
        ensure(!shaping.iter().any(|text| template::is_template(text)), || {
            "a value with `{{` or `{%` cannot be a stage's hosts, batch, max_failures or budget".into()
        })?;
        self.name = crate::admission::clipped(&self.name, 200);
        for step in self.all_steps_mut() {
            growth.add(expand("hosts", &mut step.hosts, true)?)?;
            growth.add(expand("delegate", &mut step.delegate, true)?)?;
            step.locks.iter_mut().try_for_each(|lock| growth.add(expand("lock", &mut lock.name, false)?))?;
            if !step.items_from.is_empty() {
                let value =
                    context.evaluate(&step.items_from).map_err(|error| Refusal::invalid(format!("loop: {error}")))?;
                let Json::Array(items) = value else {
                    return Err(Refusal::invalid("loop: the expression does not give a list"));
                };
                ensure(items.len() <= MAX_ITEMS, || format!("a loop may have {MAX_ITEMS} items"))?;
                step.items = growth.items(&items)?;
                if items.is_empty() {
                    step.when = "false".to_owned();
                }
            }
        }
        self.rehearse_in(&context.renewed(meter), |slot, context, text| slot.expand(context, text))?;
        self.rehearse_caller(&context.renewed(meter))
    }
}

/// A running total of the text in a run's steps.
///
/// Each of 2,000 steps can copy one large input, so a check of the finished workflow would come after it has filled the
/// memory. The total is never more than the run's record takes, so it refuses nothing that would fit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    bytes: usize,
}

impl Growth {
    pub fn add(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.bytes += bytes;
        ensure(self.bytes <= MAX_RUN_BYTES, || {
            let limit = format_size(MAX_RUN_BYTES as u64);
            format!(
                "the request is too large: its steps and loops take more than the limit of {limit}; pass data on stdin"
            )
        })
    }

    /// A loop's items as JSON text, counted one by one.
    pub fn items(&mut self, items: &[Json]) -> Result<Vec<String>, Refusal> {
        // Each item has a tag and a length in the record.
        items.iter().map(Json::to_string).map(|item| self.add(item.len() + 2).map(|()| item)).collect()
    }
}

/// What a job's text is for, which decides what it may come to.
#[derive(Clone, Copy)]
pub enum Slot<'a> {
    Text,
    File,
    /// Shell code, a path or the like, in which untrusted text is confined.
    Guarded(Guard<'a>),
    /// The `dest` of a sync with `delete`.
    Pruned,
    /// The pattern of tags that a `wait` is for.
    Tag,
    /// A setting for which empty text would mean the default, such as the agent's own user.
    Setting(&'static str),
    /// A text in a playbook's variable. It is expanded to JSON, so that a lone `{{ }}` keeps the type of its value.
    Variable,
}

impl<'a> Slot<'a> {
    /// Expands a text for a job.
    pub fn fill(self, context: &Context, text: &str) -> Result<String, Refusal> {
        let filled = self.expand(context, text)?;
        self.guard().map_or(Ok(()), |guard| context.check_untrusted(text, guard)).map_err(invalid)?;
        Ok(filled)
    }

    /// The slot of the word at `index`, which is the next for `command`.
    fn of_word(command: &CommandLine, words: &'a [String], index: usize) -> Slot<'a> {
        let (before, word, after) = (&words[..index], &words[index], &words[index + 1..]);
        Slot::Guarded(match command.role(word) {
            Role::Argument => Guard::Argument(command.argument(word)),
            Role::Program => Guard::Program,
            Role::Script(text) => Guard::Shell(text),
            Role::Destination => Guard::Destination,
            Role::Remote(earlier) => Guard::Remote { before: &before[before.len() - earlier..], after },
        })
    }

    fn guard(self) -> Option<Guard<'a>> {
        match self {
            Slot::Guarded(guard) => Some(guard),
            Slot::Pruned | Slot::Setting("cwd" | "inventory") => Some(Guard::Path),
            Slot::Setting(key @ ("user" | "owner" | "group")) => Some(Guard::Account(key)),
            Slot::Text | Slot::File | Slot::Tag | Slot::Setting(_) | Slot::Variable => None,
        }
    }

    fn expand(self, context: &Context, text: &str) -> Result<String, Refusal> {
        match self {
            Slot::Text | Slot::Guarded(_) => context.render(text).map_err(invalid),
            Slot::File => context.render_file(text).map_err(invalid),
            Slot::Pruned => context.render_pruned(text).map_err(invalid),
            Slot::Tag => context.render_tag(text).map_err(invalid),
            Slot::Variable => {
                let inner = text.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
                let is_lone = inner.is_some_and(|inner| !inner.contains("{{") && !inner.contains("}}"));
                let value = if is_lone { context.evaluate(text) } else { context.render(text).map(Json::from) };
                Ok(value.map_err(invalid)?.to_string())
            }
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
    #[doc(hidden)]
    pub fn map_texts(&mut self, mut map: impl FnMut(Slot, &str) -> Result<String, Refusal>) -> Result<(), Refusal> {
        // Every field is named, so that a new one does not compile until it is decided whether it is a template. One
        // that is must be copied by `texts_only` too.
        let Step {
            action,
            env,
            cwd,
            user,
            stdin,
            // These are expanded at submission, or are conditions.
            hosts: _,
            delegate: _,
            locks: _,
            items_from: _,
            when: _,
            // These are never templates.
            id: _,
            secrets: _,
            timeout: _,
            grace: _,
            max_output: _,
            any: _,
            retries: _,
            retry_delay: _,
            retry_max_delay: _,
            retry_lost: _,
            lost_after: _,
            items: _,
            continue_on_error: _,
            ignore_errors: _,
            until: _,
            requires: _,
        } = self;
        let plain = |text| (Slot::Text, text);
        let mut command = CommandLine::default();
        let mut map_words = |command: &mut CommandLine, words: &mut [String]| {
            for index in 0..words.len() {
                words[index] = map(Slot::of_word(command, words, index), &words[index])?;
                command.push(&words[index]);
            }
            Ok::<_, Refusal>(Vec::new())
        };
        let of_action: Vec<(Slot, &mut String)> = match action {
            Action::Ssh(_) | Action::Approve(_) => Vec::new(),
            // The text is no template, but it may start a shell that reads the job's standard input.
            Action::Shell(text) => {
                if stdin.is_some() {
                    command = CommandLine::of_script(text);
                }
                Vec::new()
            }
            Action::Exec(words) | Action::Reboot(words) => map_words(&mut command, words)?,
            Action::Script(script) => map_words(&mut CommandLine::of_script(""), &mut script.args)?,
            Action::Fetch(fetch) => vec![(Slot::Guarded(Guard::Path), &mut fetch.src)],
            Action::Save(save) => vec![(Slot::Guarded(Guard::Path), &mut save.src)],
            Action::Wait(wait) => vec![(Slot::Tag, &mut wait.event)],
            Action::Playbook(playbook) => {
                let Playbook { file, inventory, vars, tags, project: _, artifact: _, check: _, diff: _ } =
                    &mut **playbook;
                for text in vars.values_mut().filter(|text| text.contains('{')) {
                    // Admission refuses what is not JSON.
                    if let Ok(mut value) = serde_json::from_str(text) {
                        map_variable(&mut value, &mut map)?;
                        *text = value.to_string();
                    }
                }
                let paths = [(Slot::Guarded(Guard::Path), file), (Slot::Setting("inventory"), inventory)];
                paths.into_iter().chain(tags.iter_mut().map(plain)).collect()
            }
            Action::Sync(sync) => {
                let files = sync.sources.iter_mut().flat_map(|source| source.templates.values_mut());
                let dest = (if sync.delete { Slot::Pruned } else { Slot::Guarded(Guard::Path) }, &mut sync.dest);
                let owners = [(Slot::Setting("owner"), &mut sync.owner), (Slot::Setting("group"), &mut sync.group)];
                files.map(|text| (Slot::File, text)).chain([dest]).chain(owners).collect()
            }
        };
        let settings = [(Slot::Setting("cwd"), cwd), (Slot::Setting("user"), user)];
        for (slot, text) in of_action.into_iter().chain(env.values_mut().map(plain)).chain(settings) {
            let mapped = map(slot, text)?;
            *text = mapped;
        }
        if let Some(Content::Inline(bytes)) = stdin
            && let Ok(text) = str::from_utf8(bytes)
        {
            *bytes = map(Slot::Guarded(Guard::Input(&command)), text)?.into();
        }
        Ok(())
    }

    /// A context with no values yet, which knows what is untrusted in this step's texts.
    pub(crate) fn context(&self, caller: CallerText, meter: &Meter) -> Context {
        let exposure = Exposure {
            item_is_from_event: self.loops_over_event(),
            is_delegated: !self.delegate.is_empty(),
            echoes: Default::default(),
        };
        Context::new(meter).with_exposure(exposure).with_caller(caller, &self.items_from)
    }

    /// Whether its loop items may be parts of an event.
    fn loops_over_event(&self) -> bool {
        self.items_from
            .split(|c: char| !c.is_alphanumeric() && !"._".contains(c))
            .any(|path| path.split('.').next() == Some("event"))
    }

    /// Visits each text that is expanded for a job.
    fn visit_texts(&self, mut visit: impl FnMut(Slot, &str)) {
        // The mapping fails only if its function does.
        _ = self.texts_only().map_texts(|slot, text| {
            visit(slot, text);
            Ok(text.to_owned())
        });
    }

    /// Its texts and conditions that may read the results of other steps.
    #[doc(hidden)]
    pub fn texts_that_read_steps(&self) -> Vec<String> {
        let mut texts = vec![self.when.clone()];
        if let Action::Wait(wait) = &self.action {
            texts.push(wait.when.clone());
        }
        self.visit_texts(|_, text| texts.extend(template::is_template(text).then(|| text.to_owned())));
        texts.retain(|text| text.contains("steps"));
        texts
    }

    /// A copy of what `map_texts` goes through.
    fn texts_only(&self) -> Step {
        let Step { action, env, cwd, user, stdin, .. } = self;
        let (env, cwd, user, stdin) = (env.clone(), cwd.clone(), user.clone(), stdin.clone());
        Step { action: action.clone(), env, cwd, user, stdin, ..Default::default() }
    }

    fn label(&self, index: usize) -> String {
        if self.id.is_empty() { (index + 1).to_string() } else { self.id.clone() }
    }
}

/// Replaces each text in a variable's value. `map` gives JSON for a text that it has expanded.
fn map_variable(value: &mut Json, map: &mut impl FnMut(Slot, &str) -> Result<String, Refusal>) -> Result<(), Refusal> {
    match value {
        Json::String(text) => {
            let mapped = map(Slot::Variable, text)?;
            if mapped != *text {
                *value = serde_json::from_str(&mapped)
                    .map_err(|error| Refusal::invalid(format!("vars: the value cannot be passed on: {error}")))?;
            }
            Ok(())
        }
        Json::Array(items) => items.iter_mut().try_for_each(|item| map_variable(item, map)),
        Json::Object(entries) => entries.values_mut().try_for_each(|entry| map_variable(entry, map)),
        Json::Null | Json::Bool(_) | Json::Number(_) => Ok(()),
    }
}

fn invalid(error: TemplateError) -> Refusal {
    Refusal::invalid(error.to_string())
}
