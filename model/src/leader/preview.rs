//! Says what a workflow or a rule would do, without doing it.

use super::View;
use super::start_order::host_in_scope;
use crate::admission::clipped;
use crate::api::runbook::owner_or;
use crate::catalog::reaction_to;
use crate::fleet::Connection;
use crate::limits::MAX_TEMPLATE_WORK;
use crate::request::Submission;
use crate::run::{Authority, Execution};
use crate::{
    Approval, Event, EventKind, HostName, HostState, JobKey, Plan, PlannedStage, PlannedStep, Reaction, Refusal, Rule,
    Stage, Step, Workflow,
};

impl View<'_> {
    /// What `--plan` shows. It is refused for whatever the submission would be, except a lack of room.
    pub fn plan(self, workflow: Workflow, user: &str) -> Result<Plan, Refusal> {
        self.plan_submission(Submission { workflow, user: user.to_owned(), ..Default::default() })
    }

    /// The same for any submission, such as the start of a runbook.
    pub fn plan_submission(self, submission: Submission) -> Result<Plan, Refusal> {
        let (record, plan) = self.compiler().compile(submission)?;
        let execution = Execution::with_plan(record, plan);
        let authority = Authority { cx: self.cx, fleet: self.fleet, policies: &self.catalog.policies };
        let requests = execution.missing_at_start(authority).into_iter();
        let approvals = requests.map(|request| Approval { digest: String::new(), ..request.approval }).collect();
        Ok(Plan { approvals, ..self.plan_of(&execution) })
    }

    pub(super) fn plan_of(self, execution: &Execution) -> Plan {
        let record = execution.record();
        // Each of 2,000 steps may cost as much as a job, so past a limit the rest are shown as they are written.
        let limit = self.cx.meter.total() + MAX_TEMPLATE_WORK;
        let (plan, workflow) = (execution.plan(), &record.workflow);
        let planned = |((index, step), jobs): ((u32, &Step), usize)| PlannedStep {
            id: step.id.clone(),
            command: self.expand_if_uniform(execution, index, limit).as_ref().unwrap_or(step).action.summary(),
            guarded: step.is_guarded(),
            any: step.any || step.is_playbook(),
            hosts: record.step_hosts.get(&index).cloned().unwrap_or_default(),
            stage: plan.step(index).stage.map_or("", |stage| execution.stage_id(stage)).to_owned(),
            phase: plan.step(index).phase,
            jobs: jobs as u32,
            per_batch: plan.step(index).stage.is_some() && !plan.step(index).placement.is_per_host(),
        };
        let sizes = |stage: u32| match plan.stage(stage) {
            stage if stage.is_hostless => Vec::new(),
            stage => stage.planned_batches().iter().map(|batch| batch.len() as u32).collect(),
        };
        let planned_stage = |(index, stage): (u32, &Stage)| PlannedStage {
            id: stage.id.clone(),
            needs: plan.needs(index).into_iter().map(|needed| execution.stage_id(needed).to_owned()).collect(),
            hosts: record.hosts_of(Some(index as usize)).into_iter().cloned().collect(),
            any: plan.stage(index).any,
            chosen_by: if plan.stage(index).is_chosen_late { clipped(&stage.hosts, 200) } else { String::new() },
            batches: sizes(index),
            when: clipped(&stage.when, 200),
            budget: stage.budget.clone(),
        };
        let all = record.all_hosts();
        let in_state = |state| {
            let is_in_state = |name: &&HostName| self.fleet.get(name).is_some_and(|host| host.state() == state);
            all.iter().filter(is_in_state).cloned().collect()
        };
        let is_offline =
            |name: &&HostName| self.fleet.get(name).is_some_and(|host| host.connection() == Connection::Offline);
        Plan {
            approvals: Vec::new(),
            offline: record.hosts.iter().filter(is_offline).cloned().collect(),
            draining: in_state(HostState::Draining),
            left_out: record.left_out.clone(),
            hosts: record.hosts.clone(),
            batches: if workflow.stages.is_empty() { sizes(0) } else { Vec::new() },
            steps: (0..)
                .zip(workflow.all_steps())
                .zip(plan.job_counts(record.hosts.len(), false))
                .map(planned)
                .collect(),
            stages: (0..).zip(&workflow.stages).map(planned_stage).collect(),
        }
    }

    /// What a rule would do with an event if this user added it.
    pub fn test_rule(self, rule: &Rule, event: &Event, user: &str) -> Result<Reaction, Refusal> {
        self.catalog.users.operator(self.cx, user)?;
        let mut rule = rule.clone();
        self.compiler().check_rule(&mut rule, user)?;
        self.reaction(&rule, user, event)
    }

    /// What a stored rule would do with an event. None if there is no such rule among those that the user manages.
    pub fn test_stored_rule(self, name: &str, event: &Event, user: &str) -> Result<Option<Reaction>, Refusal> {
        self.cx.check_not_safe_mode()?;
        let rights = self.catalog.users.operator(self.cx, user)?;
        let stored = self.catalog.rules.get(name).filter(|stored| rights.manages(stored.owner()));
        stored.map(|stored| self.reaction(&stored.rule, &stored.author, event)).transpose()
    }

    /// The step as it would run, if its command is the same for every job, and the meter is still below `limit`.
    fn expand_if_uniform(self, execution: &Execution, step: u32, limit: u64) -> Option<Step> {
        let meter = &self.cx.meter;
        let words = execution.definition(step).action.words();
        let is_uniform = words.iter().all(|word| meter.check(word, &["inputs", "event"]).is_ok());
        if !is_uniform || meter.total() >= limit {
            return None;
        }
        let key = JobKey { step, ..Default::default() };
        execution.expand(key, host_in_scope(self.fleet, execution, key, execution.record().hosts.first()), meter).ok()
    }

    fn reaction(self, rule: &Rule, author: &str, event: &Event) -> Result<Reaction, Refusal> {
        let (trigger, owner) = (rule.trigger()?, owner_or(&rule.owner, author));
        let no_run = |reason, failed| Reaction { rule: rule.name.clone(), plan: None, reason, failed };
        if !trigger.tag.matches(&event.tag) {
            return Ok(no_run(format!("the tag does not match {}", rule.tag), false));
        }
        // The answer must not depend on the labels of a host that is closed to the author, or they could probe those.
        let sender =
            event.source.strip_prefix("host/").and_then(|name| self.fleet.named(name)).map(|host| host.candidate());
        let users = &self.catalog.users;
        let rights = users.lent(self.cx, owner, &[]).ok().or_else(|| users.rights(owner, &[]));
        let rights = rights.as_deref();
        let sender = sender.filter(|host| rights.is_none_or(|rights| rights.reaches(host.name, host.labels)));
        let is_emitted = !Event::is_reserved(event.tag.split('/').next().unwrap_or_default());
        if is_emitted && !self.audience().may_hear(rights, &Event { kind: EventKind::Emitted, ..event.clone() }) {
            return Ok(no_run(
                format!("its {}, {owner}, may not read that event", if owner == author { "author" } else { "owner" }),
                false,
            ));
        }
        if !trigger.accepts(event, sender) {
            return Ok(no_run(format!("its `from` does not accept {}", event.source), false));
        }
        let try_out = |submission: Submission| {
            submission.workflow.rehearse_jobs(&self.cx.meter).and_then(|()| self.plan_submission(submission))
        };
        let plan = reaction_to(rule, author, event, &self.cx.meter).and_then(|found| found.map(try_out).transpose());
        Ok(match plan {
            Ok(Some(plan)) => Reaction { plan: Some(plan), ..no_run(String::new(), false) },
            Ok(None) => no_run("its `when` is false".to_owned(), false),
            Err(refusal) => no_run(refusal.message, true),
        })
    }
}
