//! Approvals, and the policies that ask for them, as users write and see them.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::admission::{clipped, ensure};
use crate::limits::{
    DEFAULT_APPROVAL_TIMEOUT, MAX_APPROVERS, MAX_DESCRIPTION_BYTES, MAX_DURATION, MAX_EXCEPTIONS, MAX_LIMIT_BYTES,
};
use crate::syntax::{Target, check_name, check_user_name};
use crate::{HostName, Plan, Refusal, Run, RunId, Timestamp, Workflow};

words! {
    /// What asks for an approval.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum ApprovalKind {
        /// An `approve` step.
        Step = "step",
        /// A runbook's `approve`.
        Runbook = "runbook",
        /// A policy on hosts.
        Policy = "policy",
    }
}

words! {
    /// Where a request for approval stands.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum ApprovalState {
        /// It waits for approvers.
        Pending = "pending",
        /// Enough of them have approved.
        Approved = "approved",
        /// One of them has rejected it.
        Rejected = "rejected",
        /// Its time ran out.
        Expired = "expired",
        /// It is no longer needed: the run was stopped, or the policy has changed.
        Withdrawn = "withdrawn",
    }
}

exhaustive! {
    /// Who must approve, and how soon.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Approvers {
        /// Who may, each as `user/NAME` or `group/NAME`.
        pub by: Vec<String>,
        /// How many different users must; one by default.
        pub count: Option<u32>,
        /// How long they have; 24 hours by default.
        pub timeout: Option<Duration>,
    }
}

exhaustive! {
    /// One request for approval, of one run.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Approval {
        /// What asks for it.
        pub kind: ApprovalKind,
        /// The name of that step, runbook or policy.
        pub name: String,
        /// Who may approve.
        pub approvers: Approvers,
        /// Where it stands.
        pub state: ApprovalState,
        /// Names this request, with the run's steps, inputs, files and hosts.
        pub digest: String,
        /// How many hosts it is about.
        pub hosts: u32,
        /// When it was made.
        pub requested_at: Timestamp,
        /// When it expires, if it is still pending.
        pub expires_at: Timestamp,
        /// Who has approved.
        pub approved_by: Vec<String>,
        /// Who has rejected it.
        pub rejected_by: Option<String>,
        /// The reason that they gave.
        pub reason: String,
    }
}

exhaustive! {
    /// All that an approver needs to see of a run.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Review {
        /// The run.
        pub run: Run,
        /// The requests that wait for this user.
        pub approvals: Vec<Approval>,
        /// The hosts that those are about.
        pub hosts: Vec<HostName>,
        /// What the run's targets matched, with those of its steps.
        pub all_hosts: Vec<HostName>,
        /// Its steps, inputs and files.
        pub workflow: Workflow,
        /// Its hosts and batches, and each command as it will run, where that is the same for every job.
        pub plan: Plan,
        /// The last approved run of the same runbook, unless that is past retention.
        pub previous: Option<ApprovedRun>,
    }
}

exhaustive! {
    /// An earlier run, to compare a new one with.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct ApprovedRun {
        /// Its id.
        pub id: RunId,
        /// Its steps, inputs and files.
        pub workflow: Workflow,
        /// What its targets matched, with those of its steps.
        pub hosts: Vec<HostName>,
    }
}

exhaustive! {
    /// Asks for approval of everything that is to run on some hosts, or has their sessions recorded, or both.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Policy {
        /// Its name. Adding a policy replaces one of the same name.
        pub name: String,
        /// What it is for.
        pub description: String,
        /// The hosts that it covers, by their names and labels.
        pub hosts: String,
        /// Who must approve.
        pub approve: Option<Approvers>,
        /// What needs no approval, as long as an admin added it: `runbook/NAME`, `schedule/NAME` or `rule/NAME`.
        pub except: Vec<String>,
        /// The output of every session on its hosts is kept, whatever `except` or an override says.
        pub record_sessions: bool,
        /// `config apply` made it, and so may prune it.
        pub from_config: bool,
    }
}

impl Approvers {
    /// How many must approve, with the default filled in.
    pub fn required(&self) -> u32 {
        self.count.unwrap_or(1)
    }

    /// Checks it, and puts the names in lower case.
    #[doc(hidden)]
    pub fn admit(&mut self) -> Result<(), Refusal> {
        ensure(!self.by.is_empty(), || "`approve` needs `by`, as in by: [group/sre]".into())?;
        check_principals("by", &mut self.by, MAX_APPROVERS)?;
        ensure((1..=MAX_APPROVERS).contains(&(self.required() as usize)), || {
            format!("`count` must be from 1 to {MAX_APPROVERS}")
        })?;
        let has_group = self.by.iter().any(|principal| principal.starts_with("group/"));
        ensure(has_group || self.required() as usize <= self.by.len(), || {
            format!("`count` is {}, and `by` names fewer users than that", self.required())
        })?;
        ensure(!self.time_allowed().is_zero() && self.time_allowed() <= MAX_DURATION, || {
            "an approval's `timeout` must be more than zero and at most ten years, such as 4h".into()
        })
    }

    #[doc(hidden)]
    pub fn time_allowed(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_APPROVAL_TIMEOUT)
    }

    /// Whether an approval by these people would satisfy `other` too.
    #[doc(hidden)]
    pub fn satisfies(&self, other: &Approvers) -> bool {
        self.required() >= other.required() && self.by.iter().all(|principal| other.by.contains(principal))
    }
}

impl Approval {
    /// What asks for it, such as ``policy `prod` ``.
    #[doc(hidden)]
    pub fn subject(&self) -> String {
        format!("{} `{}`", self.kind, self.name)
    }
}

impl Policy {
    /// Checks it, puts the names of users and groups in lower case, and returns its hosts.
    #[doc(hidden)]
    pub fn admit(&mut self) -> Result<Target, Refusal> {
        check_name("policy name", &self.name)?;
        ensure(self.description.len() <= MAX_DESCRIPTION_BYTES, || {
            format!("a description may have {MAX_DESCRIPTION_BYTES} bytes")
        })?;
        ensure(self.hosts.len() <= MAX_LIMIT_BYTES, || format!("a policy's `hosts` may have {MAX_LIMIT_BYTES} bytes"))?;
        let target: Target = self.hosts.parse()?;
        ensure(!target.uses_facts(), || {
            "a policy's `hosts` cannot use a fact, because a host reports those itself; use names and labels".into()
        })?;
        ensure(self.approve.is_some() || self.record_sessions, || {
            "a policy needs `approve`, as in approve: {by: [group/sre]}, or record_sessions: true".into()
        })?;
        self.approve.as_mut().map_or(Ok(()), Approvers::admit)?;
        ensure(self.approve.is_some() || self.except.is_empty(), || "`except` goes with `approve`".into())?;
        ensure(self.except.len() <= MAX_EXCEPTIONS, || format!("`except` may have {MAX_EXCEPTIONS} entries"))?;
        for entry in &mut self.except {
            let (kind, name) = entry.trim().split_once('/').unwrap_or_default();
            let kind = kind.to_ascii_lowercase();
            ensure(["runbook", "schedule", "rule"].contains(&kind.as_str()), || {
                format!("except: {:?} is not runbook/NAME, schedule/NAME or rule/NAME", clipped(entry, 60))
            })?;
            check_name(&format!("{kind} name"), name)?;
            *entry = format!("{kind}/{name}");
        }
        Ok(target)
    }
}

/// Checks a list of users and groups, and puts them in lower case, as their names are stored.
pub(super) fn check_principals(key: &str, principals: &mut [String], limit: usize) -> Result<(), Refusal> {
    ensure(principals.len() <= limit, || format!("`{key}` may have {limit} entries; use a group"))?;
    let mut seen = BTreeSet::new();
    for principal in principals {
        *principal = principal.trim().to_ascii_lowercase();
        let (kind, name) = principal.split_once('/').unwrap_or_default();
        ensure(["user", "group"].contains(&kind), || {
            format!("{key}: {:?} is not user/NAME or group/NAME", clipped(principal, 60))
        })?;
        if kind == "user" { check_user_name(kind, name) } else { check_name(kind, name) }?;
        ensure(seen.insert(principal.clone()), || format!("{key}: {principal} is named twice"))?;
    }
    Ok(())
}
