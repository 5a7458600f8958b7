//! What is stored of runbooks, of the authority on which a run goes ahead, and of its approvals.

use std::collections::BTreeMap;

use super::Lanes;
use crate::api::runbook::owner_or;
use crate::{Approval, ApprovalKind, Approvers, AttemptId, JobKey, Moment, RunId, Runbook, RunbookVersion};

/// One version of a runbook. It is never rewritten.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunbookRecord {
    pub runbook: Runbook,
    pub version: RunbookVersion,
    /// The number of the event that added it. A runbook that is removed and added again counts its versions from 1
    /// again, and this tells the two apart.
    pub stamp: u64,
    /// Its author was an admin then, so a policy's `except` covers it.
    pub by_admin: bool,
    /// Those of the login that added it, if it has its author's rights. It never has more than they earn.
    pub claims: Vec<super::MatchedClaims>,
}

/// The part of a runbook that an approval rewrites.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunbookCursor {
    pub name: String,
    /// Its last two approved runs, the later first. A run that asks a second time is compared with the other.
    pub approved: Vec<RunId>,
}

/// The version of a runbook that a run is of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunbookRef {
    pub name: String,
    pub version: u32,
    /// As [`RunbookRecord::stamp`].
    pub stamp: u64,
    /// Who wrote that version, unless they were an admin. A schedule or a pipeline may be its only caller, so a policy
    /// would otherwise let them approve their own work.
    pub author: Option<String>,
}

/// Whose rights a run has, and what it may do without further approval. The default is that of a user's own run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mandate {
    /// Whose rights it has, where a runbook, schedule or rule has said so.
    pub owner: Option<String>,
    pub runbook: Option<RunbookRef>,
    /// What must be approved before it starts, besides what policies ask.
    pub gates: Vec<StartGate>,
    /// Who had a hand in starting it besides its user, and so may not approve it either.
    pub barred: Vec<String>,
    /// What a policy's `except` may know it by, such as `runbook/restart`.
    pub exemptions: Vec<String>,
    /// If its owner signs in, it has only the rights that each of these earns.
    pub claims: Vec<super::MatchedClaims>,
    /// Those of a runbook's caller, if they sign in.
    pub caller_claims: Vec<super::MatchedClaims>,
    /// Set for a session that a playbook has opened.
    pub play: Option<PlaySession>,
}

/// What ties a session to the playbook that opened it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PlaySession {
    /// The session is cancelled when this ends.
    pub attempt: AttemptId,
    /// The playbook's run has every approval that the host needs.
    pub is_approved: bool,
}

/// A runbook's `approve`, or an `approve` step that an earlier run had passed and that its retry would skip.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StartGate {
    pub kind: ApprovalKind,
    pub name: String,
    pub approvers: Approvers,
}

/// One request for approval.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApprovalRecord {
    /// Its position among the requests of its run.
    pub index: u32,
    pub approval: Approval,
    /// The hosts that it is about, by their indexes among all of the run's, with those of its steps.
    pub hosts: Lanes,
    /// The stage that chose those hosts as it started, if one did.
    pub stage: Option<u32>,
    /// The job of the `approve` step that waits for it.
    pub job: Option<JobKey>,
    pub deadline: Moment,
    /// How often each approver had been revoked when they approved, if ever. One more revocation voids their approval.
    pub revocations: BTreeMap<String, u32>,
    /// The artifacts that are the projects of playbooks, and had been saved by then, so that its approvers saw them.
    pub projects: Vec<String>,
}

impl RunbookRecord {
    pub fn owner(&self) -> &str {
        owner_or(&self.runbook.owner, &self.version.author)
    }
}
