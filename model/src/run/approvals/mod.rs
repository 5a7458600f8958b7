//! A run's requests for approval, and who may answer them. `demands` says which requests it must make.

mod demands;

use std::sync::{Arc, OnceLock};

pub(crate) use self::demands::{Authority, steps_asking_by_batch};
use super::Execution;
use crate::limits::MAX_APPROVALS;
use crate::records::ApprovalRecord;
use crate::rights::Rights;
use crate::{Approval, ApprovalKind, ApprovalState, HostName, Moment, Refusal};

/// The requests that a run's summary shows.
const MAX_SHOWN: usize = 10;

/// A run's requests for approval.
#[derive(Clone, Debug, Default)]
pub(super) struct Approvals {
    /// Each is at its index.
    records: Vec<ApprovalRecord>,
    /// Every host of the run and of its steps, in the order of their names.
    hosts: OnceLock<Arc<[HostName]>>,
    /// A hash of the run's workflow and hosts.
    work: OnceLock<[u8; 32]>,
}

impl Approvals {
    /// A run's records must come in their order.
    pub fn keep(&mut self, record: ApprovalRecord) {
        match self.records.get_mut(record.index as usize) {
            Some(earlier) => *earlier = record,
            None => self.records.push(record),
        }
    }
}

impl Execution {
    pub(crate) fn approvals(&self) -> &[ApprovalRecord] {
        &self.approvals.records
    }

    pub(crate) fn pending_approvals(&self) -> impl Iterator<Item = &ApprovalRecord> {
        let records = if self.progress.asking_since.is_some() { self.approvals() } else { &[] };
        records.iter().filter(|record| record.approval.state == ApprovalState::Pending)
    }

    /// The pending requests that this user could approve, and has not yet.
    pub(crate) fn approvals_awaiting(&self, user: &Rights) -> impl Iterator<Item = &ApprovalRecord> {
        self.pending_approvals().filter(|ApprovalRecord { approval, .. }| {
            self.may_approve(user, approval) && !approval.approved_by.contains(&user.user)
        })
    }

    pub(crate) fn may_approve(&self, user: &Rights, approval: &Approval) -> bool {
        user.is_among(&approval.approvers.by) && !self.is_barred_from(approval.kind, &user.user)
    }

    /// The author of a runbook may answer its own `approve`, which they could as well have left out.
    pub(crate) fn is_barred_from(&self, kind: ApprovalKind, user: &str) -> bool {
        let author = self.record.mandate.runbook.as_ref().and_then(|of| of.author.as_deref());
        self.is_barred(user) || (kind == ApprovalKind::Policy && author == Some(user))
    }

    /// Whether a user had a hand in starting the run, or one that it repeats.
    fn is_barred(&self, user: &str) -> bool {
        self.record.user == user || self.record.mandate.barred.iter().any(|barred| barred == user)
    }

    /// Why a user has nothing to approve or reject.
    pub(crate) fn nothing_to_decide(&self, user: &Rights) -> Refusal {
        let id = self.record.id;
        match self.pending_approvals().next() {
            _ if self.is_barred(&user.user) => {
                user.denied(format_args!("started run {id}, so somebody else must approve it"))
            }
            _ if self.pending_approvals().any(|record| self.may_approve(user, &record.approval)) => Refusal::conflict(
                format!("user {} has approved run {id} already; it waits for somebody else", user.user),
            ),
            Some(ApprovalRecord { approval, .. }) if self.is_barred_from(approval.kind, &user.user) => user
                .denied(format_args!("wrote the runbook of run {id}, so somebody else must approve it for a policy")),
            Some(ApprovalRecord { approval, .. }) if !user.is_limited() || user.is_among(&self.progress.approvers) => {
                user.denied(format_args!(
                    "may not approve run {id}, which waits for {}",
                    approval.approvers.by.join(" or ")
                ))
            }
            _ if user.is_limited() && !user.is_among(&self.progress.approvers) => {
                user.denied(format_args!("may not approve run {id}"))
            }
            _ => Refusal::conflict(format!("run {id} waits for no approval")),
        }
    }

    pub(crate) fn hosts_of_approval<'a>(&'a self, record: &'a ApprovalRecord) -> impl Iterator<Item = &'a HostName> {
        record.hosts.0.iter().map(|index| &self.all_hosts()[*index as usize])
    }

    /// What its summary shows: the pending ones, and then the latest.
    pub(super) fn shown_approvals(&self) -> Vec<Approval> {
        let settled = self.approvals().iter().rev().filter(|record| record.approval.state != ApprovalState::Pending);
        self.pending_approvals().chain(settled).take(MAX_SHOWN).map(|record| record.approval.clone()).collect()
    }

    /// When a time limit that began to count at `began` runs out. It stands still while an approval is awaited.
    pub(super) fn time_out_at(&self, began: Moment, limit: std::time::Duration) -> Option<Moment> {
        self.progress.asking_since.is_none().then(|| began + limit + self.progress.excused)
    }

    pub(crate) fn all_hosts(&self) -> &[HostName] {
        if self.record.step_hosts.is_empty() {
            return &self.record.hosts;
        }
        self.approvals.hosts.get_or_init(|| self.record.all_hosts().into())
    }
}

/// What has become of a request, for the reason of a run or a job.
pub(super) fn verdict(approval: &Approval) -> String {
    let subject = approval.subject();
    match (approval.state, &approval.rejected_by) {
        (ApprovalState::Approved, _) => format!("approved by {}", approval.approved_by.join(" and ")),
        (_, Some(user)) if approval.reason.is_empty() => format!("rejected by {user}"),
        (_, Some(user)) => format!("rejected by {user}: {}", approval.reason),
        (ApprovalState::Expired, _) => {
            let allowed = crate::syntax::format_duration(approval.approvers.time_allowed());
            format!("the approval for {subject} expired after {allowed}")
        }
        (state, None) => format!("the approval for {subject} is {state}"),
    }
}

pub(super) fn too_many_requests() -> String {
    format!("a run may ask for approval {MAX_APPROVALS} times")
}
