//! Checks a submission against the limits and its user's rights, and freezes its templates and hosts.

use super::ExecutionPlan;
use super::targets::Targets;
use crate::admission::ensure;
use crate::catalog::Catalog;
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::limits::{MAX_APPROVALS, MAX_HOST_LIST_BYTES, MAX_HOSTS, MAX_JOBS, MAX_RUN_BYTES};
use crate::records::{Record, RunRecord, Write};
use crate::request::{Origin, Sequel, Submission};
use crate::rights::Rights;
use crate::syntax::format_size;
use crate::template::is_template;
use crate::{Action, Assumed, Refusal, RefusalKind, Step, Workflow};

/// A record's key, id and author, which are not counted as the request's.
const RECORD_OVERHEAD: usize = 512;

/// Compiles workflows against the cluster as it now is. It changes nothing.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'a> {
    pub cx: &'a LeaderContext,
    pub fleet: &'a Fleet,
    pub catalog: &'a Catalog,
    pub assumed: &'a Assumed,
}

impl Compiler<'_> {
    /// Returns what is to be stored, and its plan. The run has no id yet.
    pub fn compile(self, mut submission: Submission) -> Result<(RunRecord, ExecutionPlan), Refusal> {
        let rights = self.authorise(&mut submission)?;
        let Submission {
            workflow,
            user,
            request,
            max_hosts,
            after,
            hosts,
            sequel,
            origin,
            depth,
            attended,
            mandate,
            ..
        } = submission;
        let (parent, with_parent) = (submission.parent, submission.with_parent || attended);
        ensure(attended || !workflow.all_steps().any(Step::is_ssh), || {
            "an ssh session needs its client, so it cannot be submitted or retried; use `leasehand ssh`".into()
        })?;
        let is_retry = hosts.is_some() || sequel.is_some();
        let is_new = matches!(origin, Origin::User) && workflow.event.is_empty() && mandate.runbook.is_none();
        let workflow = self.admit(workflow, &rights, is_retry, is_new)?;

        let frozen = match sequel.map(|sequel| *sequel) {
            Some(Sequel { hosts, stage_hosts, step_hosts, left_out, kept }) => {
                let kept = Some(Box::new(kept));
                RunRecord { workflow, hosts, stage_hosts, step_hosts, left_out, kept, ..Default::default() }
            }
            None => {
                let frozen = Targets::new(self, &rights).freeze(workflow, hosts);
                frozen.map_err(|refusal| self.as_told_to(&user, &mandate, refusal))?
            }
        };
        let mut frozen = RunRecord { mandate, ..frozen };
        self.mark_recording(&mut frozen);
        ensure(frozen.hosts.len() <= MAX_HOSTS, || {
            format!("the target matches {} hosts, and the limit is {MAX_HOSTS}", frozen.hosts.len())
        })?;
        self.fit(&mut frozen).map_err(|refusal| match &frozen.kept {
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
            // A registration that is so new that this leader has not seen it must not be taken for one that has gone.
            attendant: submission.attendant.filter(|controller| self.fleet.has_controller(*controller)),
            ..frozen
        };
        let plan = ExecutionPlan::new(&record);
        check_job_counts(&record, &plan)?;
        // A run that goes on from another must not be stuck because an admin has lifted its budget since.
        if !is_retry {
            let budgets = plan.stages.iter().filter_map(|stage| stage.budget.as_ref());
            let mut budgets = budgets.filter(|name| !self.assumed.budgets.contains(name));
            budgets.try_for_each(|name| self.catalog.budgets.check_exists(name))?;
        }
        self.catalog.secrets.check_run(self.fleet, &record, &rights)?;
        Ok((record, plan))
    }

    /// Says in a session's step whether the controller of its client must record it. A tunnel has no output to play.
    fn mark_recording(self, RunRecord { workflow, hosts, .. }: &mut RunRecord) {
        for step in workflow.all_steps_mut() {
            if let Action::Ssh(login) = &mut step.action {
                let mut hosts = hosts.iter().filter_map(|host| self.fleet.get(host)).filter(|_| login.tunnel.is_none());
                login.recorded_by =
                    hosts.find_map(|host| self.catalog.policies.recording(self.cx, host)).map(Into::into);
            }
        }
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
        self.check_inputs(&workflow, rights)?;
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

    /// Has a run's host names compressed if its record is too large without that.
    fn fit(self, run: &mut RunRecord) -> Result<(), Refusal> {
        let names = run.name_bytes();
        check_name_bytes(names)?;
        if names <= MAX_RUN_BYTES && self.check_size(Record::Run(Box::new(run.clone()))).is_ok() {
            return Ok(());
        }
        run.packs_hosts = true;
        self.cx.meter.charge(cost::of_bytes(names));
        self.check_size(Record::Run(Box::new(run.clone())))
    }

    /// Refuses a run, rule or schedule whose encoded record is too large.
    pub(super) fn check_size(self, record: Record) -> Result<(), Refusal> {
        let bytes = (self.cx.config.measure)(Write::Put(record));
        self.cx.meter.charge(cost::of_bytes(bytes));
        check_bytes(bytes.saturating_sub(RECORD_OVERHEAD))
    }
}

fn check_job_counts(record: &RunRecord, plan: &ExecutionPlan) -> Result<(), Refusal> {
    let counts = plan.job_counts(record.hosts.len(), true);
    let jobs: usize = counts.iter().sum();
    ensure(jobs <= MAX_JOBS, || format!("the run has {jobs} jobs, and the limit is {MAX_JOBS}"))?;
    let asked =
        record.workflow.all_steps().zip(&counts).filter(|(step, _)| step.approvers().is_some() && step.when.is_empty());
    ensure(asked.map(|(_, jobs)| jobs).sum::<usize>() <= MAX_APPROVALS, || {
        format!("`approve` asks in each batch, and a run may ask {MAX_APPROVALS} times; add when: batch.number == 1")
    })?;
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

pub(super) fn check_name_bytes(bytes: usize) -> Result<(), Refusal> {
    ensure(bytes <= MAX_HOST_LIST_BYTES, || {
        let limit = format_size(MAX_HOST_LIST_BYTES as u64);
        format!("the request is too large: the names of its hosts and its steps' hosts take more than {limit}")
    })
}

fn check_bytes(bytes: usize) -> Result<(), Refusal> {
    ensure(bytes <= MAX_RUN_BYTES, || {
        let (size, limit) = (format_size(bytes as u64), format_size(MAX_RUN_BYTES as u64));
        format!(
            "the request is too large: its text and host names take {size}, and the limit is {limit}; pass data on \
             stdin, or use fewer hosts"
        )
    })
}
