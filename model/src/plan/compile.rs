//! Checks a submission against the limits and its user's rights, and freezes its templates and hosts.

use std::collections::{BTreeMap, HashMap};

use super::ExecutionPlan;
use crate::admission::ensure;
use crate::catalog::Catalog;
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::limits::{MAX_HOSTS, MAX_JOBS, MAX_RUN_BYTES};
use crate::records::{Record, RuleRecord, RunRecord, ScheduleRecord, Write};
use crate::request::{Origin, Submission};
use crate::rights::Rights;
use crate::syntax::format_size;
use crate::template::is_template;
use crate::{HostName, Refusal, RefusalKind, Rule, Schedule, Step, UserState, Workflow};

/// A record's key, id and author, which are not counted as the request's.
const RECORD_OVERHEAD: usize = 512;

/// Compiles workflows against the cluster as it now is. It changes nothing.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'a> {
    pub cx: &'a LeaderContext,
    pub fleet: &'a Fleet,
    pub catalog: &'a Catalog,
}

/// Resolves the targets of one submission. Many steps may have the same one, which is then matched only once.
struct Targets<'a> {
    compiler: Compiler<'a>,
    rights: &'a Rights,
    resolved: HashMap<String, Vec<HostName>>,
    cost: u64,
}

impl Compiler<'_> {
    /// Returns what is to be stored, and its plan. The run has no id yet.
    pub fn compile(self, submission: Submission) -> Result<(RunRecord, ExecutionPlan), Refusal> {
        let Submission { workflow, user, request, max_hosts, after, hosts, origin, depth, attended, .. } = submission;
        let rights = self.catalog.users.operator(&user, UserState::Active)?;
        ensure(attended || !workflow.all_steps().any(Step::is_ssh), || {
            "an ssh session needs its client, so it cannot be submitted or retried; use `leasehand ssh`".into()
        })?;
        let is_retry = hosts.is_some();
        let is_new = matches!(origin, Origin::User) && workflow.event.is_empty();
        let workflow = self.admit(workflow, &rights, is_retry, is_new)?;

        let mut targets = Targets { compiler: self, rights: &rights, resolved: HashMap::new(), cost: 0 };
        let hosts = match hosts {
            Some(hosts) => hosts,
            None => targets.resolve(&workflow.hosts)?,
        };
        let step_hosts = targets.resolve_steps(&workflow)?;
        ensure(hosts.len() <= MAX_HOSTS, || {
            format!("the target matches {} hosts, and the limit is {MAX_HOSTS}", hosts.len())
        })?;
        let frozen = RunRecord { workflow, hosts, step_hosts, ..Default::default() };
        self.check_size(Record::Run(Box::new(frozen.clone())))?;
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
            ..frozen
        };
        let plan = ExecutionPlan::new(&record);
        let jobs = plan.job_count(0..plan.step_count());
        ensure(jobs <= MAX_JOBS, || format!("the run has {jobs} jobs, and the limit is {MAX_JOBS}"))?;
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
        let mut workflow = Workflow { templates: false, ..rule.workflow.clone() };
        let hosts_are_unknown = is_template(&workflow.hosts);
        replace_template(&mut workflow.hosts, "all");
        for text in [&mut workflow.run_lock, &mut workflow.batch, &mut workflow.max_failures] {
            replace_template(text, "");
        }
        for step in workflow.all_steps_mut() {
            // Whether a secret may go to a host can be told only once the event has named the host.
            if hosts_are_unknown || is_template(&step.hosts) || is_template(&step.delegate) {
                self.catalog.secrets.check_step(step, &rights)?;
                step.secrets.clear();
            }
            for text in [&mut step.hosts, &mut step.delegate, &mut step.user] {
                replace_template(text, "");
            }
            step.locks.retain(|lock| !is_template(&lock.name));
            step.when.clear();
            step.items_from.clear();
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

impl Targets<'_> {
    fn resolve(&mut self, target: &str) -> Result<Vec<HostName>, Refusal> {
        if !self.resolved.contains_key(target) {
            let Compiler { cx, fleet, .. } = self.compiler;
            self.cost += fleet.selection_cost(&target.parse()?, self.cost)?;
            self.resolved.insert(target.to_owned(), fleet.select_runnable(cx, target, self.rights)?);
        }
        Ok(self.resolved[target].clone())
    }

    /// The own hosts or the delegate of each step that has either, by step index.
    fn resolve_steps(&mut self, workflow: &Workflow) -> Result<BTreeMap<u32, Vec<HostName>>, Refusal> {
        let (mut step_hosts, mut name_bytes) = (BTreeMap::new(), 0);
        for (index, step) in (0..).zip(workflow.all_steps()) {
            let Some(target) = [&step.hosts, &step.delegate].into_iter().find(|target| !target.is_empty()) else {
                continue;
            };
            let hosts =
                self.resolve(target).map_err(|error| Refusal::new(error.kind, format!("step {}: {error}", step.id)))?;
            // Two thousand long lists would fill the memory before the finished record could be measured, so their
            // size is checked as they grow.
            name_bytes += hosts.iter().map(|name| name.as_str().len()).sum::<usize>();
            check_bytes(name_bytes)?;
            step_hosts.insert(index, hosts);
        }
        Ok(step_hosts)
    }
}

fn check_max_hosts(RunRecord { workflow, hosts, .. }: &RunRecord, max_hosts: u32) -> Result<(), Refusal> {
    let touched = if workflow.all_steps().all(|step| step.any) { 1 } else { hosts.len() };
    if max_hosts != 0 && touched > max_hosts as usize {
        let message = format!("the target matches {touched} hosts, which is more than --max-hosts {max_hosts}");
        return Err(Refusal::new(RefusalKind::Full, message));
    }
    Ok(())
}

fn check_bytes(bytes: usize) -> Result<(), Refusal> {
    ensure(bytes <= MAX_RUN_BYTES, || {
        let (size, limit) = (format_size(bytes as u64), format_size(MAX_RUN_BYTES as u64));
        format!(
            "the request is too large: its text and host names take {size}, and the limit is {limit}; pass data on stdin"
        )
    })
}
