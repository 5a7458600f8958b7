//! Runbooks, as users write, see and start them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::approval::check_principals;
use crate::admission::ensure;
use crate::limits::{MAX_CALLERS, MAX_DESCRIPTION_BYTES};
use crate::syntax::{check_name, check_user_name};
use crate::{Approvers, Refusal, Timestamp, Workflow};

exhaustive! {
    /// A stored workflow that its callers may start, and that runs with its owner's rights.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Runbook {
        /// Its name. Adding a runbook makes a new version of one of the same name.
        pub name: String,
        /// What it is for.
        pub description: String,
        /// Who may start it, each as `user/NAME` or `group/NAME`. Its owner and admins always may.
        pub callers: Vec<String>,
        /// Who must approve each of its runs.
        pub approve: Option<Approvers>,
        /// Whose rights it has; its author's by default. Only an admin may name another user.
        pub owner: String,
        /// What it runs. Callers give values to its [`declared_inputs`](Workflow::declared_inputs).
        pub workflow: Workflow,
        /// `config apply` made it, and so may prune it.
        pub from_config: bool,
    }
}

exhaustive! {
    /// One version of a runbook, and its history.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct RunbookStatus {
        /// The runbook, as that version has it.
        pub runbook: Runbook,
        /// That version's number.
        pub version: u32,
        /// Whose rights its runs have now.
        pub owner: String,
        /// When that user's identity expires, and the runbook stops working.
        pub expires_at: Option<Timestamp>,
        /// The versions that are kept, oldest first.
        pub versions: Vec<RunbookVersion>,
        /// Why nobody can start it, if its owner has expired, was revoked or is no operator.
        pub problem: Option<String>,
        /// The policies that name it in `except` and bind it all the same, because no admin has added it as it is.
        pub lapsed_exceptions: Vec<String>,
    }
}

exhaustive! {
    /// Who added a version of a runbook, and when.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct RunbookVersion {
        /// Its number, from 1.
        pub number: u32,
        /// Who added it.
        pub author: String,
        /// When.
        pub added_at: Timestamp,
    }
}

exhaustive! {
    /// A request to start a runbook. Nothing in it can widen what the runbook does.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Invocation {
        /// The runbook's name.
        pub runbook: String,
        /// The newest by default. Only its owner or an admin may start another.
        pub version: Option<u32>,
        /// Texts, each of which is read as its input's type. A map is JSON, and a list is JSON or has commas.
        pub inputs: BTreeMap<String, String>,
        /// As [`Workflow::limit`].
        pub limit: String,
        /// As [`Workflow::skip_offline`].
        pub skip_offline: bool,
        /// As [`Workflow::delay`].
        pub delay: Duration,
        /// As [`Workflow::after`].
        pub after: String,
        /// As [`Workflow::override_reason`].
        pub override_reason: String,
    }
}

impl Runbook {
    /// Checks everything but the workflow, and puts the names of users and groups in lower case.
    #[doc(hidden)]
    pub fn admit(&mut self) -> Result<(), Refusal> {
        check_name("runbook name", &self.name)?;
        ensure(self.description.len() <= MAX_DESCRIPTION_BYTES, || {
            format!("a description may have {MAX_DESCRIPTION_BYTES} bytes")
        })?;
        check_principals("callers", &mut self.callers, MAX_CALLERS)?;
        admit_owner(&mut self.owner)?;
        self.approve.as_mut().map_or(Ok(()), Approvers::admit)
    }
}

impl Invocation {
    /// The newest version of a runbook, with no inputs yet.
    pub fn new(runbook: impl Into<String>) -> Invocation {
        Invocation { runbook: runbook.into(), ..Default::default() }
    }
}

/// Checks the `owner` of a runbook, schedule or rule, and gives it the form in which users' names are stored.
pub fn admit_owner(owner: &mut String) -> Result<(), Refusal> {
    let name = owner.trim().to_ascii_lowercase();
    *owner = name.strip_prefix("user/").unwrap_or(&name).to_owned();
    if name.is_empty() { Ok(()) } else { Ok(check_user_name("owner", owner)?) }
}

/// Whose rights a stored definition has.
pub fn owner_or<'a>(owner: &'a str, author: &'a str) -> &'a str {
    if owner.is_empty() { author } else { owner }
}
