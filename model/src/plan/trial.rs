//! Checks a schedule, a rule or a runbook as it is added, so that a mistake in it does not fail every run later.

use super::Compiler;
use crate::admission::{clipped, ensure};
use crate::records::{Record, RuleRecord, RunbookRecord, ScheduleRecord};
use crate::request::{Origin, Submission};
use crate::rights::Rights;
use crate::template::is_template;
use crate::{Action, Refusal, Rule, Runbook, Schedule, Upload, WaitFor, Workflow, admit_owner};

impl Compiler<'_> {
    pub fn check_schedule(self, schedule: &mut Schedule, user: &str) -> Result<(), Refusal> {
        let record = ScheduleRecord { schedule: schedule.clone(), ..Default::default() };
        self.check_stored("schedule", Record::Schedule(Box::new(record)), &schedule.workflow)?;
        schedule.cadence()?;
        self.owner_of(&mut schedule.owner, user)?;
        check_one_of_two(&schedule.runbook, &schedule.workflow, schedule.inputs.len())?;
        // It is tried as a user's own submission, which is held to more than a stored definition is.
        self.compile(Submission { origin: Origin::User, ..Submission::of_schedule(schedule, user) }).map(drop)
    }

    pub fn check_rule(self, rule: &mut Rule, user: &str) -> Result<(), Refusal> {
        let record = RuleRecord { rule: rule.clone(), ..Default::default() };
        self.check_stored("rule", Record::Rule(Box::new(record)), &rule.workflow)?;
        rule.check()?;
        let owner = self.owner_of(&mut rule.owner, user)?;
        check_one_of_two(&rule.runbook, &rule.workflow, rule.inputs.len())?;
        if rule.runbook.is_empty() {
            rule.workflow.check_templates(true, &self.cx.meter)?;
            return self.try_without_templates(&rule.workflow, &owner);
        } else if !rule.inputs.values().any(|text| is_template(text)) {
            return self.compile(Submission::of_rule(rule, user)).map(drop);
        }
        let declared = &self.granted(&owner, &rule.runbook, None)?.0.runbook.workflow.declared_inputs;
        for (name, text) in &rule.inputs {
            let (name, meter) = (clipped(name, 64), &self.cx.meter);
            ensure(declared.iter().any(|input| input.name == name), || {
                format!("runbook {} has no input {name:?}", rule.runbook)
            })?;
            let checked = meter.check(text, &["event"]).and_then(|_| meter.check_methods(text, false));
            checked.map_err(|error| Refusal::invalid(format!("input {name}: {error}")))?;
        }
        declared.iter().filter(|input| input.required).try_for_each(|input| {
            ensure(rule.inputs.contains_key(&input.name), || {
                format!("runbook {} requires the input `{}`; give it in `inputs`", rule.runbook, input.name)
            })
        })
    }

    pub fn check_runbook(self, runbook: &mut Runbook, user: &str) -> Result<(), Refusal> {
        let record = RunbookRecord { runbook: runbook.clone(), ..Default::default() };
        self.check_stored("runbook", Record::Runbook(Box::new(record)), &runbook.workflow)?;
        runbook.admit()?;
        let owner = self.owner_of(&mut runbook.owner, user)?;
        let mut workflow = runbook.workflow.clone();
        ensure(workflow.event.is_empty(), || "a runbook's workflow cannot have an event".into())?;
        if workflow.declared_inputs.is_empty() {
            return self.compile(Submission { workflow, user: owner.user.clone(), ..Default::default() }).map(drop);
        }
        ensure(workflow.templates, || "a runbook's inputs need `templates`".into())?;
        workflow.check_declared_inputs(&self.cx.meter)?;
        workflow.inputs.extend(workflow.declared_inputs.iter().map(|input| (input.name.clone(), "null".to_owned())));
        workflow.check_templates(false, &self.cx.meter)?;
        for input in workflow.declared_inputs.iter().filter(|input| !input.within.is_empty()) {
            let within = self.fleet.select_for(self.cx, &input.within, &owner);
            within.map_err(|refusal| Refusal::new(refusal.kind, format!("input {}: within: {refusal}", input.name)))?;
        }
        self.try_without_templates(&workflow, &owner)
    }

    fn check_stored(self, noun: &str, record: Record, workflow: &Workflow) -> Result<(), Refusal> {
        self.cx.check_not_safe_mode()?;
        self.check_size(record)?;
        ensure(workflow.after.is_empty(), || format!("a {noun}'s workflow cannot have `after`"))?;
        ensure(workflow.override_reason.is_empty(), || {
            format!("a {noun} cannot override policies; an admin can name it in a policy's `except`")
        })
    }

    fn owner_of(self, owner: &mut String, author: &str) -> Result<std::sync::Arc<Rights>, Refusal> {
        admit_owner(owner)?;
        self.catalog.users.owner_for(&self.catalog.users.operator(self.cx, author)?, owner)
    }

    fn try_without_templates(self, workflow: &Workflow, owner: &Rights) -> Result<(), Refusal> {
        workflow.check_methods(&self.cx.meter)?;
        let workflow = self.without_templates(workflow, owner)?;
        self.compile(Submission { workflow, user: owner.user.clone(), ..Default::default() }).map(drop)
    }

    /// The workflow without whatever depends on an event or on a caller's inputs.
    fn without_templates(self, original: &Workflow, rights: &Rights) -> Result<Workflow, Refusal> {
        let replace_template = |text: &mut String, instead: &str| {
            if is_template(text) {
                *text = instead.to_owned();
            }
        };
        let mut workflow = Workflow { templates: false, declared_inputs: Vec::new(), ..original.clone() };
        let has_unknown_hosts = |stage: Option<usize>| match stage.map(|stage| &original.stages[stage].hosts) {
            Some(own) if !own.is_empty() => is_template(own),
            Some(_) => is_template(&original.hosts),
            None => is_template(&original.hosts) || original.stages.iter().any(|stage| is_template(&stage.hosts)),
        };
        let has_templated_steps = original.all_steps().any(|step| is_template(&step.hosts));
        if is_template(&workflow.hosts) || (workflow.hosts.is_empty() && has_templated_steps) {
            workflow.hosts = "all".to_owned();
        }
        for text in [&mut workflow.run_lock, &mut workflow.batch, &mut workflow.max_failures, &mut workflow.budget] {
            replace_template(text, "");
        }
        for stage in &mut workflow.stages {
            for text in [&mut stage.within, &mut stage.batch, &mut stage.max_failures, &mut stage.budget] {
                replace_template(text, "");
            }
            let within = std::mem::take(&mut stage.within);
            replace_template(&mut stage.hosts, if within.is_empty() { "all" } else { &within });
            stage.when.clear();
        }
        for (step, location) in workflow.all_steps_mut().zip(original.locations()) {
            // Whether a secret may go to a host can be told only once the event or an input has named the host.
            if has_unknown_hosts(location.stage) || is_template(&step.hosts) || is_template(&step.delegate) {
                self.catalog.secrets.check_step(step, rights)?;
                step.secrets.clear();
            }
            if step.is_playbook() {
                replace_template(&mut step.hosts, "all");
            }
            for text in [&mut step.hosts, &mut step.delegate, &mut step.user] {
                replace_template(text, "");
            }
            step.locks.retain(|lock| !is_template(&lock.name));
            // Without its condition an `approve` step would count as asking in every batch, so a wait stands in for it.
            if let Action::Approve(approvers) = &mut step.action
                && !step.when.is_empty()
            {
                approvers.admit()?;
                step.action = Action::Wait(WaitFor { duration: approvers.time_allowed(), ..Default::default() });
            }
            step.when.clear();
            step.items_from.clear();
            if let Action::Wait(wait) = &mut step.action {
                replace_template(&mut wait.event, "*");
                wait.when.clear();
            }
        }
        // Nor can it be told yet on how many hosts a `save` would run, so artifacts are left out of the trial.
        for (index, _) in original.all_steps().enumerate() {
            original.check_step_at(index)?;
        }
        for step in workflow.all_steps_mut().filter(|step| step.uses_artifact()) {
            match &mut step.action {
                Action::Playbook(playbook) => {
                    playbook.artifact.clear();
                    playbook.project = Some(Upload::new("0".repeat(64), 0));
                }
                action => *action = Action::Exec(vec!["true".to_owned()]),
            }
        }
        Ok(workflow)
    }
}

fn check_one_of_two(runbook: &str, workflow: &Workflow, inputs: usize) -> Result<(), Refusal> {
    ensure(runbook.is_empty() || *workflow == Workflow::default(), || "give `runbook` or `workflow`, not both".into())?;
    ensure(!runbook.is_empty() || inputs == 0, || "these `inputs` are for a `runbook`; a workflow has its own".into())
}
