//! Checks a submission against the limits and its user's rights, and freezes its templates and hosts.

use super::ExecutionPlan;
use super::targets::Targets;
use crate::admission::ensure;
use crate::catalog::Catalog;
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::limits::{MAX_HOSTS, MAX_JOBS, MAX_RUN_BYTES};
use crate::records::{Record, RuleRecord, RunRecord, ScheduleRecord, Write};
use crate::request::{Origin, Sequel, Submission};
use crate::rights::Rights;
use crate::syntax::format_size;
use crate::template::is_template;
use crate::{Action, Refusal, RefusalKind, Rule, Schedule, Step, UserState, Workflow};

/// A record's key, id and author, which are not counted as the request's.
const RECORD_OVERHEAD: usize = 512;

/// Compiles workflows against the cluster as it now is. It changes nothing.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'a> {
    pub cx: &'a LeaderContext,
    pub fleet: &'a Fleet,
    pub catalog: &'a Catalog,
}

impl Compiler<'_> {
    /// Returns what is to be stored, and its plan. The run has no id yet.
    pub fn compile(self, submission: Submission) -> Result<(RunRecord, ExecutionPlan), Refusal> {
        let Submission { workflow, user, request, max_hosts, after, hosts, sequel, origin, depth, attended, .. } =
            submission;
        let (parent, with_parent) = (submission.parent, submission.with_parent || attended);
        let rights = self.catalog.users.operator(&user, UserState::Active)?;
        ensure(attended || !workflow.all_steps().any(Step::is_ssh), || {
            "an ssh session needs its client, so it cannot be submitted or retried; use `leasehand ssh`".into()
        })?;
        let is_retry = hosts.is_some() || sequel.is_some();
        let is_new = matches!(origin, Origin::User) && workflow.event.is_empty();
        let workflow = self.admit(workflow, &rights, is_retry, is_new)?;

        let frozen = match sequel.map(|sequel| *sequel) {
            Some(Sequel { hosts, stage_hosts, step_hosts, left_out, kept }) => {
                let kept = Some(Box::new(kept));
                RunRecord { workflow, hosts, stage_hosts, step_hosts, left_out, kept, ..Default::default() }
            }
            None => Targets::new(self, &rights).freeze(workflow, hosts)?,
        };
        ensure(frozen.hosts.len() <= MAX_HOSTS, || {
            format!("the target matches {} hosts, and the limit is {MAX_HOSTS}", frozen.hosts.len())
        })?;
        self.check_size(Record::Run(Box::new(frozen.clone()))).map_err(|refusal| match &frozen.kept {
            Some(kept) => too_much_kept(kept.from),
            None => refusal,
        })?;
        check_max_hosts(&frozen, max_hosts)?;

        let (schedule, rule) = match origin {
            Origin::User => Default::default(),
            Origin::Schedule(name) => (name, String::new()),
            Origin::Rule(name) => (String::new(), name),
        };
        let record = RunRecord {
            user,
            schedule,
            rule,
            depth,
            after: after.map(|(run, _)| run),
            submitted_at: self.cx.now().wall,
            submitted: self.cx.now().steady,
            request,
            parent,
            with_parent: with_parent && parent.is_some(),
            ..frozen
        };
        let plan = ExecutionPlan::new(&record);
        check_job_counts(&record, &plan)?;
        // A run that goes on from another must not be stuck because an admin has lifted its budget since.
        if !is_retry {
            let mut budgets = plan.stages.iter().filter_map(|stage| stage.budget.as_deref());
            budgets.try_for_each(|name| self.catalog.budgets.check_exists(name))?;
        }
        self.catalog.secrets.check_run(self.fleet, &record, &rights)?;
        Ok((record, plan))
    }

    /// Checks a schedule, and returns the workflow that its ticks would submit, for the caller to try.
    pub fn check_schedule(self, schedule: &Schedule) -> Result<Workflow, Refusal> {
        self.cx.check_not_safe_mode()?;
        self.check_size(Record::Schedule(Box::new(ScheduleRecord {
            schedule: schedule.clone(),
            ..Default::default()
        })))?;
        schedule.cadence()?;
        ensure(schedule.workflow.after.is_empty(), || "a schedule's workflow cannot have `after`".into())?;
        Ok(schedule.workflow.triggered(schedule.timeout))
    }

    /// Checks a rule, and returns its workflow without whatever depends on the event, for the caller to try. A mistake
    /// in the rest is then found when the rule is added, and does not fail on every event later.
    pub fn check_rule(self, rule: &Rule, user: &str) -> Result<Workflow, Refusal> {
        self.cx.check_not_safe_mode()?;
        self.check_size(Record::Rule(Box::new(RuleRecord { rule: rule.clone(), ..Default::default() })))?;
        rule.check()?;
        ensure(rule.workflow.after.is_empty(), || "a rule's workflow cannot have `after`".into())?;
        rule.workflow.check_templates(true, &self.cx.meter)?;
        rule.workflow.check_methods(&self.cx.meter)?;
        let rights = self.catalog.users.operator(user, UserState::Active)?;

        let replace_template = |text: &mut String, instead: &str| {
            if is_template(text) {
                *text = instead.to_owned();
            }
        };
        let original = &rule.workflow;
        let mut workflow = Workflow { templates: false, ..original.clone() };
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
            // Whether a secret may go to a host can be told only once the event has named the host.
            if has_unknown_hosts(location.stage) || is_template(&step.hosts) || is_template(&step.delegate) {
                self.catalog.secrets.check_step(step, &rights)?;
                step.secrets.clear();
            }
            for text in [&mut step.hosts, &mut step.delegate, &mut step.user] {
                replace_template(text, "");
            }
            step.locks.retain(|lock| !is_template(&lock.name));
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
            step.action = Action::Exec(vec!["true".to_owned()]);
        }
        Ok(workflow)
    }

    /// Everything that can be checked without the hosts. A retry's workflow was frozen for its first run, and a second
    /// expansion would treat the inserted values as templates. `is_new` is false for a stored schedule's or rule's.
    fn admit(
        self,
        mut workflow: Workflow,
        rights: &Rights,
        is_frozen: bool,
        is_new: bool,
    ) -> Result<Workflow, Refusal> {
        self.cx.check_not_safe_mode()?;
        self.fleet.check_features(self.cx, &workflow.required_features())?;
        self.check_size(Record::Run(Box::new(RunRecord { workflow: workflow.clone(), ..Default::default() })))?;
        if workflow.templates && !is_frozen {
            workflow.check_templates(!workflow.event.is_empty(), &self.cx.meter)?;
            if is_new {
                workflow.check_methods(&self.cx.meter)?;
            }
            workflow.freeze(&self.cx.meter)?;
        }
        workflow.admit(self.cx.now().wall)?;
        let has_templates = workflow.templates;
        for step in workflow.all_steps_mut() {
            if step.user.is_empty() {
                step.user = rights.default_account().to_owned();
            }
            // The account that a template gives is checked as each job starts.
            if !(has_templates && is_template(&step.user)) {
                rights.check_account(&step.user)?;
            }
        }
        Ok(workflow)
    }

    /// Refuses a run, rule or schedule whose encoded record is too large.
    fn check_size(self, record: Record) -> Result<(), Refusal> {
        let bytes = (self.cx.config.measure)(Write::Put(record));
        self.cx.meter.charge(cost::of_bytes(bytes));
        check_bytes(bytes.saturating_sub(RECORD_OVERHEAD))
    }
}

fn check_job_counts(record: &RunRecord, plan: &ExecutionPlan) -> Result<(), Refusal> {
    let counts = plan.job_counts(record.hosts.len(), true);
    let jobs: usize = counts.iter().sum();
    ensure(jobs <= MAX_JOBS, || format!("the run has {jobs} jobs, and the limit is {MAX_JOBS}"))?;
    record.workflow.all_steps().zip(counts).try_for_each(|(step, jobs)| {
        ensure(jobs == 1 || !matches!(step.action, Action::Save(_)), || {
            format!(
                "step {}: `save` takes an artifact from one host, and this step can run {jobs} times; give its stage \
                 `any: true` or a single host, and no batches",
                step.id
            )
        })
    })
}

fn too_much_kept(from: crate::RunId) -> Refusal {
    let limit = format_size(MAX_RUN_BYTES as u64);
    Refusal::invalid(format!(
        "the workflow, its hosts and the results that its templates read from run {from} take more than the limit of \
         {limit}; apply the workflow again, on fewer hosts"
    ))
}

fn check_max_hosts(RunRecord { workflow, hosts, stage_hosts, .. }: &RunRecord, max_hosts: u32) -> Result<(), Refusal> {
    let of_stages = workflow.stages.iter().zip(stage_hosts).map(|(stage, own)| if stage.any { 1 } else { own.0.len() });
    let touched = match &workflow.stages[..] {
        [] if workflow.all_steps().all(|step| step.any) => 1,
        [] => hosts.len(),
        _ => hosts.len().min(of_stages.sum()),
    };
    if max_hosts != 0 && touched > max_hosts as usize {
        let message = format!("the target matches {touched} hosts, which is more than --max-hosts {max_hosts}");
        return Err(Refusal::new(RefusalKind::Full, message));
    }
    Ok(())
}

pub(super) fn check_bytes(bytes: usize) -> Result<(), Refusal> {
    ensure(bytes <= MAX_RUN_BYTES, || {
        let (size, limit) = (format_size(bytes as u64), format_size(MAX_RUN_BYTES as u64));
        format!(
            "the request is too large: its text and host names take {size}, and the limit is {limit}; pass data on stdin"
        )
    })
}
