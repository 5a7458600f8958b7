//! Checks what a workflow's templates refer to, without expanding any.

use super::invalid;
use crate::admission::{clipped, ensure};
use crate::limits::MAX_STEPS;
use crate::template::{self, Meter, TemplateError};
use crate::{Action, Refusal, Workflow};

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
    /// Whether it is being read from its file, and so is not a stored one that must stay accepted.
    pub is_new: bool,
    pub meter: &'a Meter,
}

impl Scope<'_> {
    pub fn check_text(self, text: &str) -> Result<(), Refusal> {
        self.meter.charge_text(text.len());
        self.check_paths(self.meter.check(text, &self.names()))?;
        self.check_methods(text, false)
    }

    pub fn check_condition(self, text: &str) -> Result<(), Refusal> {
        self.check_paths(self.meter.check_condition(text, &self.names()))?;
        self.check_methods(text, true)
    }

    /// `any` says whether the step runs on any one host.
    pub fn check_when(self, text: &str, any: bool) -> Result<(), Refusal> {
        self.check_condition(text)?;
        let hostless = Vec::from_iter(template::NAMES.into_iter().filter(|name| *name != "host"));
        ensure(!any || self.meter.check_condition(text, &hostless).is_ok(), || {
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

    fn check_methods(self, text: &str, is_expression: bool) -> Result<(), Refusal> {
        if self.is_new { self.meter.check_methods(text, is_expression).map_err(invalid) } else { Ok(()) }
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
        // Paths are in order, so those of one step come together, and it is looked for once.
        let mut found = String::new();
        for path in paths.map_err(invalid)? {
            self.meter.check_allowance().map_err(invalid)?;
            let earlier = || {
                self.meter.charge(self.step.unwrap_or(0) as u64 / 8);
                let ids = self.workflow.all_steps().take(self.step.unwrap_or(0)).map(|step| step.id.as_str());
                ids.filter(|id| !id.is_empty()).collect::<Vec<_>>()
            };
            // A step that has no id is `step-N`.
            let is_cut = |id: &str| {
                let longer = |known: &&str| known.strip_prefix(id).is_some_and(|rest| rest.starts_with('-'));
                !earlier().contains(&id) && (id == "step" || earlier().iter().any(longer))
            };
            match path.split('.').collect::<Vec<_>>()[..] {
                ["inputs", name, ..] if !self.workflow.inputs.contains_key(name) => {
                    one_of("inputs", name, &Vec::from_iter(self.workflow.inputs.keys().map(String::as_str)))?
                }
                ["host", field, ..] => one_of("host", field, &HOST_FIELDS)?,
                ["run", field, ..] => one_of("run", field, &RUN_FIELDS)?,
                ["steps", id, field, ..] if id == found => one_of("a step", field, &STEP_FIELDS)?,
                ["steps", id, ..] if is_cut(id) => {
                    return Err(Refusal::invalid(format!(
                        "`{id}` is undefined in steps; `-` subtracts here, so write steps['{id}-…'], or give the step an `id` with `_`"
                    )));
                }
                ["steps", id] => one_of("steps", id, &earlier())?,
                ["steps", id, field, ..] => {
                    one_of("steps", id, &earlier()).and_then(|()| one_of("a step", field, &STEP_FIELDS))?;
                    found = id.to_owned();
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Workflow {
    /// Refuses a method that does not exist. It is only for what a user is adding or submitting, since a stored
    /// definition may have one in a branch that is never taken.
    pub(crate) fn check_methods(&self, meter: &Meter) -> Result<(), Refusal> {
        let mut fault = None;
        self.visit_templates(|text, is_expression| {
            fault = fault.take().or_else(|| meter.check_methods(text, is_expression).err())
        });
        fault.map(invalid).map_or(Ok(()), Err)
    }

    pub(crate) fn check_templates(&self, event: bool, meter: &Meter) -> Result<(), Refusal> {
        meter.charge(self.all_steps().count() as u64);
        let early = Scope { workflow: self, step: None, event, is_new: false, meter };
        [&self.name, &self.hosts, &self.run_lock, &self.batch, &self.max_failures]
            .into_iter()
            .try_for_each(|text| early.check_text(text))?;
        self.all_steps().enumerate().try_for_each(|(index, step)| {
            let late = Scope { step: Some(index), ..early };
            let check = || {
                let locks = step.locks.iter().map(|lock| &lock.name);
                locks.chain([&step.hosts, &step.delegate]).try_for_each(|text| early.check_text(text))?;
                if !step.items_from.is_empty() {
                    early.check_condition(&step.items_from)?;
                }
                if !step.when.is_empty() {
                    late.check_when(&step.when, step.any)?;
                }
                if let Action::Shell(text) = &step.action {
                    Scope::check_shell(text)?;
                }
                step.texts_only().map_texts(|_, text| late.check_text(text).map(|()| text.to_owned()))
            };
            check().map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.label(index))))
        })
    }
}

fn one_of(owner: &str, name: &str, known: &[&str]) -> Result<(), Refusal> {
    ensure(known.contains(&name), || {
        // The distance between two names takes the product of their lengths in time and memory.
        let name = clipped(name, 64);
        let known = known.iter().take(MAX_STEPS).map(|known| clipped(known, 64));
        let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(known, &name));
        let hint = nearest.map(|nearest| format!("; did you mean `{nearest}`?")).unwrap_or_default();
        format!(
            "`{name}` is undefined in {owner}{}{hint}",
            if owner == "steps" { ", which has the steps before this one" } else { "" }
        )
    })
}
