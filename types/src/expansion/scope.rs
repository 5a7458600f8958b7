//! Checks what a workflow's templates refer to, without expanding any.

use super::invalid;
use crate::admission::{Location, clipped, ensure};
use crate::limits::{MAX_STAGES, MAX_STEPS};
use crate::template::{self, Meter, TemplateError};
use crate::{Action, Phase, Refusal, Workflow};

const HOST_FIELDS: [&str; 3] = ["name", "labels", "facts"];
const RUN_FIELDS: [&str; 2] = ["id", "failed_hosts"];
const STEP_FIELDS: [&str; 5] = ["state", "exit_code", "changed", "outputs", "hosts"];
const BATCH_FIELDS: [&str; 2] = ["number", "count"];

/// Says what a text of one step may refer to. The SDK's file reader uses it to point at the line.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub workflow: &'a Workflow,
    /// The index of the step among all steps, or None for a text that is no step's.
    pub step: Option<usize>,
    /// With no step, the index of the stage at whose start the text is expanded. None for one that is expanded at
    /// submission.
    pub stage: Option<usize>,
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

    /// Checks the condition that a `wait` step puts to each event.
    pub fn check_wait_when(self, text: &str) -> Result<(), Refusal> {
        Scope { event: true, ..self }.check_condition(text)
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

    fn location(&self) -> Option<Location<'_>> {
        self.workflow.locations().nth(self.step?)
    }

    fn names(self) -> Vec<&'static str> {
        let location = self.location();
        let step = location.map(|location| location.step);
        let has = |name: &&str| match *name {
            "inputs" => true,
            "event" => self.event,
            "item" => step.is_some_and(|step| !step.items.is_empty() || !step.items_from.is_empty()),
            "host" => step.is_some_and(|step| !step.is_wait()),
            "batch" => location.is_some_and(|location| !matches!(location.phase, Phase::OnFailure | Phase::Always)),
            _ => step.is_some() || self.stage.is_some(),
        };
        template::NAMES.into_iter().filter(has).collect()
    }

    /// The ids of the earlier steps. With each goes its stage, if the text may not read that one.
    fn earlier_steps(&self) -> Vec<(&str, Option<usize>)> {
        let stage = self.location().map_or(self.stage, |location| location.stage);
        let visible = stage.map(|stage| self.workflow.visible_stages(stage));
        let is_earlier = |(index, location): &(usize, Location)| match self.step {
            Some(step) => *index < step,
            None => location.stage < stage,
        };
        let is_hidden = |other: &usize| visible.as_ref().is_some_and(|visible| !visible[*other]);
        let earlier = self.workflow.locations().enumerate().take_while(is_earlier);
        let earlier = Vec::from_iter(earlier.map(|(_, other)| (other.step.id.as_str(), other.stage.filter(is_hidden))));
        self.meter.charge(earlier.len() as u64 / 4 + 4 * stage.unwrap_or(0) as u64);
        earlier.into_iter().filter(|(id, _)| !id.is_empty()).collect()
    }

    /// Checks that the text may read the step with this id.
    pub fn check_step_id(self, id: &str) -> Result<(), Refusal> {
        let earlier = self.earlier_steps();
        match earlier.iter().find(|(known, _)| *known == id) {
            Some((_, None)) => return Ok(()),
            Some((_, Some(stage))) => {
                let stage = self.workflow.stages[*stage].label(*stage);
                return Err(Refusal::invalid(format!(
                    "step `{id}` is in stage `{stage}`, which this stage does not need; add it to `needs`"
                )));
            }
            None => {}
        }
        // A step that has no id is `step-N`.
        let is_longer = |(known, _): &(&str, _)| known.strip_prefix(id).is_some_and(|rest| rest.starts_with('-'));
        ensure(id != "step" && !earlier.iter().any(is_longer), || {
            format!(
                "`{id}` is undefined in steps; `-` subtracts here, so write steps['{id}-…'], or give the step an `id` with `_`"
            )
        })?;
        one_of("steps", id, &Vec::from_iter(earlier.iter().filter(|(_, hidden)| hidden.is_none()).map(|(id, _)| *id)))
    }

    fn check_paths(self, paths: Result<Vec<String>, TemplateError>) -> Result<(), Refusal> {
        // Paths are in order, so those of one step come together, and it is looked for once.
        let mut found = String::new();
        for path in paths.map_err(invalid)? {
            self.meter.check_allowance().map_err(invalid)?;
            match path.split('.').collect::<Vec<_>>()[..] {
                ["inputs", name, ..] if !self.workflow.inputs.contains_key(name) => {
                    one_of("inputs", name, &Vec::from_iter(self.workflow.inputs.keys().map(String::as_str)))?
                }
                ["host", field, ..] => one_of("host", field, &HOST_FIELDS)?,
                ["run", field, ..] => one_of("run", field, &RUN_FIELDS)?,
                ["steps", id, field, ..] if id == found => one_of("a step", field, &STEP_FIELDS)?,
                ["batch", field, ..] => one_of("batch", field, &BATCH_FIELDS)?,
                ["steps", id] => self.check_step_id(id)?,
                ["steps", id, field, ..] => {
                    self.check_step_id(id).and_then(|()| one_of("a step", field, &STEP_FIELDS))?;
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
    #[doc(hidden)]
    pub fn check_methods(&self, meter: &Meter) -> Result<(), Refusal> {
        let mut fault = None;
        self.visit_templates(|text, is_expression| {
            fault = fault.take().or_else(|| meter.check_methods(text, is_expression).err())
        });
        fault.map(invalid).map_or(Ok(()), Err)
    }

    #[doc(hidden)]
    pub fn check_templates(&self, event: bool, meter: &Meter) -> Result<(), Refusal> {
        meter.charge(self.all_steps().count() as u64);
        let early = Scope { workflow: self, step: None, stage: None, event, is_new: false, meter };
        [&self.name, &self.hosts, &self.run_lock, &self.batch, &self.max_failures, &self.budget]
            .into_iter()
            .try_for_each(|text| early.check_text(text))?;
        ensure(self.stages.len() <= MAX_STAGES, || format!("a workflow may have {MAX_STAGES} stages"))?;
        for (index, stage) in self.stages.iter().enumerate() {
            let at_start = Scope { stage: Some(index), ..early };
            let check = || {
                self.check_stage(index)?;
                if stage.is_chosen_late() { at_start } else { early }.check_text(&stage.hosts)?;
                let texts = [&stage.within, &stage.batch, &stage.max_failures, &stage.budget];
                texts.into_iter().try_for_each(|text| early.check_text(text))?;
                if stage.when.is_empty() { Ok(()) } else { at_start.check_condition(&stage.when) }
            };
            let label = clipped(&stage.label(index), 128);
            check().map_err(|refusal| Refusal::invalid(format!("stage {label}: {refusal}")))?;
        }
        self.locations().enumerate().try_for_each(|(index, Location { step, stage, .. })| {
            // The first job of a stage with `any` chooses its host.
            let chooses_host = stage.map(|stage| &self.stages[stage]).filter(|stage| stage.any).is_some_and(|stage| {
                stage.steps.iter().find(|step| step.uses_stage_hosts()).is_some_and(|first| std::ptr::eq(first, step))
            });
            let late = Scope { step: Some(index), ..early };
            let check = || {
                let locks = step.locks.iter().map(|lock| &lock.name);
                locks.chain([&step.hosts, &step.delegate]).try_for_each(|text| early.check_text(text))?;
                if !step.items_from.is_empty() {
                    early.check_condition(&step.items_from)?;
                }
                if !step.when.is_empty() {
                    late.check_when(&step.when, step.any || step.is_playbook() || chooses_host)?;
                }
                if step.approvers().is_some() {
                    return Ok(());
                }
                if let Action::Wait(wait) = &step.action {
                    late.check_text(&wait.event)?;
                    // A wait starts no process, so any settings for one are never expanded.
                    return if wait.when.is_empty() { Ok(()) } else { late.check_wait_when(&wait.when) };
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
