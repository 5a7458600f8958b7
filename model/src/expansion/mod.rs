//! Which of a workflow's texts are templates, when each is expanded, and what it then sees.
//!
//! Texts that shape the run (targets, locks, loops) are expanded at submission, from `inputs` and `event`. The rest are
//! expanded for each job, and see its `item`, `host`, `run` and `steps` too.

mod job;
mod scope;

pub use scope::Scope;
use serde_json::Value as Json;

use crate::admission::ensure;
use crate::limits::MAX_ITEMS;
use crate::template::{self, Context, Meter, TemplateError};
use crate::{Action, Content, Refusal, Step, Workflow};

impl Workflow {
    /// Tries what is sure to be expanded and needs only `inputs` and `event`, so that a missing field fails before the
    /// first step, and not at the one that reads it.
    pub(crate) fn rehearse(&self, meter: &Meter) -> Result<(), Refusal> {
        const KNOWN: [&str; 2] = ["inputs", "event"];
        let context = Context::new(meter).with_inputs(&self.inputs).with_json("event", &self.event);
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
    pub(crate) fn freeze(&mut self, meter: &Meter) -> Result<(), Refusal> {
        let context = Context::new(meter).with_inputs(&self.inputs).with_json("event", &self.event);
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
        for step in self.all_steps_mut() {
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
        self.rehearse(meter)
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

    fn label(&self, index: usize) -> String {
        if self.id.is_empty() { (index + 1).to_string() } else { self.id.clone() }
    }
}

fn invalid(error: TemplateError) -> Refusal {
    Refusal::invalid(error.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::FileSync;

    /// What submission says of a second step, given the input `v`.
    fn refusal(step: Step, value: Json) -> String {
        let mut workflow = Workflow::new("all", Step::default());
        workflow.steps.push(step);
        workflow.inputs.insert("v".into(), value.to_string());
        workflow.freeze(&Meter::default()).err().map(|refusal| refusal.message).unwrap_or_default()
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
