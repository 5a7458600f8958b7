//! Answers questions about stored definitions: whether each can start its runs, and whether a new one could be stored.

use super::View;
use crate::admission::{clipped, ensure};
use crate::catalog::{Activity, Catalog};
use crate::fleet::HostEntry;
use crate::limits::MAX_REASON_BYTES;
use crate::plan::Compiler;
use crate::records::RunRecord;
use crate::request::Origin;
use crate::rights::Rights;
use crate::run::{Authority, Execution};
use crate::{
    Approval, Assumed, Definition, HostState, Issuer, Policy, Refusal, Role, RuleStatus, RunbookStatus, Schedule,
    ScheduleStatus, Step,
};

impl View<'_> {
    /// The names of the runbooks that a user may read.
    pub fn runbook_names(self, rights: &Rights) -> Vec<String> {
        self.catalog.runbooks.names(self.cx, rights)
    }

    pub fn runbook(self, rights: &Rights, name: &str, version: Option<u32>) -> Result<RunbookStatus, Refusal> {
        let status = self.catalog.runbooks.status(&self.catalog.users, rights, name, version)?;
        Ok(RunbookStatus {
            lapsed_exceptions: self.lapsed_exceptions(format!("runbook/{name}"), false, name),
            ..status
        })
    }

    /// Its backlog is left for the caller to count, by reading the log through [`View::count_matching`].
    pub fn rule(self, name: &str) -> Result<RuleStatus, Refusal> {
        let Catalog { users, rules, .. } = self.catalog;
        let status = rules.status(self.cx, users, name, &self.activity(&Origin::Rule(name.to_owned())))?;
        let is_by_admin = rules.get(name).is_some_and(|record| users.is_by_admin(record.by_admin, &record.author));
        let lapsed_exceptions = self.lapsed_exceptions(format!("rule/{name}"), is_by_admin, &status.rule.runbook);
        Ok(RuleStatus { lapsed_exceptions, ..status })
    }

    /// Every policy, or only the one with this name.
    pub fn policies(self, name: Option<&str>) -> Result<Vec<Policy>, Refusal> {
        name.map_or_else(|| Ok(self.catalog.policies.list()), |name| Ok(vec![self.catalog.policies.find(name)?]))
    }

    pub fn issuer_names(self) -> Vec<String> {
        self.catalog.users.issuers.names()
    }

    pub fn issuer(self, name: &str) -> Result<Issuer, Refusal> {
        Ok(self.catalog.users.issuers.find(name)?.issuer.clone())
    }

    /// Fails as storing the issuer would, and returns it as it would be stored.
    pub fn check_issuer(self, issuer: Issuer) -> Result<Issuer, Refusal> {
        self.catalog.users.issuers.prepare(self.cx, self.fleet, issuer)
    }

    /// This costs as much as one of its ticks, because it tries one.
    pub fn schedule(self, name: &str) -> Result<ScheduleStatus, Refusal> {
        let activity = self.activity(&Origin::Schedule(name.to_owned()));
        let status = self.catalog.schedules.status(&self.catalog.users, name, &activity)?;
        let problem = self.try_tick(&status, activity).err().map(|refusal| clipped(&refusal.message, MAX_REASON_BYTES));
        let record = self.catalog.schedules.find(name)?;
        let is_by_admin = self.catalog.users.is_by_admin(record.by_admin, &record.author);
        Ok(self.with_lapsed_exceptions(ScheduleStatus { problem, ..status }, is_by_admin))
    }

    pub(super) fn with_lapsed_exceptions(self, status: ScheduleStatus, is_by_admin: bool) -> ScheduleStatus {
        let Schedule { name, runbook, .. } = &status.schedule;
        ScheduleStatus {
            lapsed_exceptions: self.lapsed_exceptions(format!("schedule/{name}"), is_by_admin, runbook),
            ..status
        }
    }

    /// The policies whose `except` has the entry `named` to no effect. `runbook` is the one that its runs are of, if any.
    fn lapsed_exceptions(self, named: String, is_by_admin: bool, runbook: &str) -> Vec<String> {
        let mut exemptions = Vec::from_iter(is_by_admin.then(|| named.clone()));
        if let Ok((newest, _)) = self.catalog.runbooks.find(runbook, None) {
            newest.amend_exemptions(newest.stamp, &mut exemptions);
        }
        self.catalog.policies.naming_in_vain(&named, &exemptions)
    }

    /// Fails as storing the definition would.
    pub fn check_definition(self, definition: Definition, assumed: &Assumed) -> Result<(), Refusal> {
        let Catalog { users, runbooks, schedules, rules, policies, budgets, .. } = self.catalog;
        let (compiler, user) = (Compiler { assumed, ..self.compiler() }, assumed.author.as_str());
        let author = users.operator(self.cx, user)?;
        match definition {
            Definition::Policy(_) | Definition::Budget(_) if author.role < Role::Admin => {
                Err(author.denied("is no admin, and may not change policies or budgets"))
            }
            Definition::Policy(policy) => policies.prepare(self.cx, self.fleet, policy).map(drop),
            Definition::Budget(budget) => budgets.check(self.cx, self.fleet, budget),
            Definition::Runbook(mut runbook) => {
                compiler.check_runbook(&mut runbook, user)?;
                runbooks.prepare(self.cx, runbook, &author).map(drop)
            }
            Definition::Schedule(mut schedule) => {
                compiler.check_schedule(&mut schedule, user)?;
                schedules.prepare(self.cx, schedule, &author).map(drop)
            }
            Definition::Rule(mut rule) => {
                compiler.check_rule(&mut rule, user)?;
                rules.check_put(&rule.name, &author)
            }
        }
    }

    /// Fails if a run would be accepted, and could then do nothing.
    fn check_prospects(self, execution: &Execution) -> Result<(), Refusal> {
        let RunRecord { hosts, workflow, .. } = execution.record();
        let mut states = hosts.iter().filter_map(|name| self.fleet.get(name)).map(HostEntry::state);
        let is_usable =
            |state| state == HostState::Online || (state == HostState::Offline && !workflow.wait_online.is_zero());
        ensure(hosts.is_empty() || states.any(is_usable), || "every one of its hosts is offline or draining".into())?;
        let authority = Authority { cx: self.cx, fleet: self.fleet, policies: &self.catalog.policies };
        let of_step = |step: &Step| {
            let approvers = step.approvers().filter(|_| step.when.is_empty())?.clone();
            Some(Approval { name: step.id.clone(), approvers, ..Default::default() })
        };
        let at_start = execution.missing_at_start(authority).into_iter().map(|request| request.approval);
        at_start.chain(workflow.all_steps().filter_map(of_step)).try_for_each(|approval| {
            let (required, by) = (approval.approvers.required() as usize, approval.approvers.by.join(" or "));
            ensure(self.possible_approvers(execution, &approval, required).len() >= required, || {
                format!("{} needs approval by {by}, and too few users could give it", approval.subject())
            })
        })
    }

    /// Fails as the schedule's next tick would, as far as that can be told now.
    fn try_tick(self, status: &ScheduleStatus, activity: Activity) -> Result<(), Refusal> {
        let (Catalog { users, schedules, .. }, name) = (self.catalog, &status.schedule.name);
        // A run is often live for a while after its tick. It is in the way only once it has outlasted another.
        let newest = activity.newest.and_then(|id| self.runs.get(id));
        let is_overdue =
            newest.is_some_and(|run| schedules.has_ticked_since(name, run.execution().record().submitted_at));
        let activity = if is_overdue { activity } else { Activity::default() };
        let (record, plan) = self.compiler().compile(schedules.submission(users, name, &activity)?)?;
        self.check_prospects(&Execution::with_plan(record, plan))?;
        self.runs.check_room()?;
        match (status.next.first(), status.expires_at) {
            (None, _) if !status.paused => {
                Err(status.schedule.cadence().err().unwrap_or_else(|| Refusal::invalid("it has no further tick")))
            }
            (Some(next), Some(end)) if end <= *next => Err(Refusal::invalid(format!(
                "user {} expires at {end}, before its next tick",
                schedules.find(name)?.owner()
            ))),
            _ => Ok(()),
        }
    }
}
