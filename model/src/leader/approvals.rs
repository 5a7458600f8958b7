//! Answers questions about approvals: what waits for a user, what they are to approve, and who else could.

use std::collections::BTreeSet;

use super::View;
use crate::rights::Rights;
use crate::run::Execution;
use crate::{Approval, Refusal, Review, Run, RunId, Wait, WaitKind};

/// How many of the users who could approve a run `why` names.
const NAMED_APPROVERS: usize = 10;

impl<'a> View<'a> {
    /// Looks at `limit` of the runs after `after` that wait for approval. Returns those that wait for this user, and
    /// the last that it looked at if there may be more.
    pub fn awaiting(self, user: &Rights, after: RunId, limit: usize) -> (Vec<Run>, Option<RunId>) {
        let page = Vec::from_iter(self.runs.asking_after(after).take(limit).map(|run| run.execution()));
        let last = page.last().filter(|_| page.len() == limit).map(|execution| execution.record().id);
        let listed = |execution: &Execution| {
            let approvals = Vec::from_iter(awaiting(execution, user).take(10));
            let run = if approvals.is_empty() { None } else { self.run(execution.record().id) };
            Some(Run { approvals, ..run? })
        };
        (page.into_iter().filter_map(listed).collect(), last)
    }

    /// What a user is to approve. The run to compare it with is returned by its id, since it may be in the archive.
    pub fn review(self, user: &Rights, id: RunId) -> Result<(Review, Option<RunId>), Refusal> {
        let execution = self.asking_run(id)?;
        let approvals = Vec::from_iter(awaiting(execution, user));
        if approvals.is_empty() {
            return Err(execution.nothing_to_decide(user));
        }
        let hosts = execution.approvals_awaiting(user).flat_map(|record| execution.hosts_of_approval(record));
        let review = Review {
            run: self.run(id).unwrap_or_default(),
            approvals,
            hosts: BTreeSet::from_iter(hosts.inspect(|_| self.cx.meter.charge(1))).into_iter().cloned().collect(),
            all_hosts: execution.all_hosts().to_vec(),
            workflow: execution.workflow_with_projects(),
            plan: self.plan_of(execution),
            previous: None,
        };
        let runbook = execution.record().mandate.runbook.as_ref();
        Ok((review, runbook.and_then(|of| self.catalog.runbooks.approved_before(&of.name, id))))
    }

    pub(super) fn asking_run(self, id: RunId) -> Result<&'a Execution, Refusal> {
        let ended = || Refusal::conflict(format!("run {id} has ended, and waits for no approval"));
        Ok(self.runs.get(id).ok_or_else(ended)?.execution())
    }

    /// The users who could approve a request and have not yet. Of each group it looks for no more than `enough`.
    pub(super) fn possible_approvers<'b>(
        self,
        execution: &Execution,
        approval: &'b Approval,
        enough: usize,
    ) -> BTreeSet<&'b str>
    where
        'a: 'b,
    {
        let can = |user: &&str| {
            !execution.is_barred_from(approval.kind, user) && !approval.approved_by.iter().any(|other| other == user)
        };
        let of_each = approval.approvers.by.iter().map(|principal| self.catalog.users.named_by(principal).filter(can));
        of_each.flat_map(|users| users.take(enough)).collect()
    }

    /// Adds to a run's wait for an approval who could give it now.
    pub(super) fn name_approvers(self, execution: &Execution, wait: &mut Wait) {
        let mut pending = execution.pending_approvals().map(|record| &record.approval);
        let is_meant = |approval: &&Approval| wait.kind == WaitKind::Approval && approval.name == wait.name;
        let Some(approval) = pending.find(is_meant) else { return };
        let users = self.possible_approvers(execution, approval, NAMED_APPROVERS + 1);
        let named = Vec::from_iter(users.iter().copied().take(NAMED_APPROVERS)).join(", ");
        wait.text += &match users.len() {
            0 => "; nobody can give it now, and whoever started the run never can".to_owned(),
            1..=NAMED_APPROVERS => format!("; {named} can give it"),
            _ => format!("; {named} and others can give it"),
        };
    }
}

fn awaiting<'a>(execution: &'a Execution, user: &'a Rights) -> impl Iterator<Item = Approval> {
    execution.approvals_awaiting(user).map(|record| record.approval.clone())
}
