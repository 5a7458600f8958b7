//! Kinds of work that an older build would silently get wrong.
//!
//! Protobuf drops the fields that it does not know. An old leader would therefore skip a new gate, and an old agent would
//! run a step without its new option. So each such addition is a named feature: builds state the ones that they know,
//! work states the ones that it requires, and nothing that lacks one is given that work.

use std::collections::BTreeSet;

use crate::admission::{clipped, ensure};
use crate::records::RunRecord;
use crate::{Action, Fetch, FileSync, Policy, Refusal, Rule, Runbook, Schedule, Step, UserSpec, Workflow};

/// The store's format until a feature is first used.
pub const BASE_FORMAT: u32 = 1;
/// The names in one list of features.
pub const MAX_FEATURES: usize = 256;
const MAX_NAME_BYTES: usize = 64;

/// Something that the first release does not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Feature {
    pub name: &'static str,
    /// The store's format from the feature's first use on. It is above that of every feature of an earlier release.
    pub format: u32,
}

const SYNC_DRY_RUN: Feature = Feature { name: "sync-dry-run", format: 2 };
const SYNC_DIFF: Feature = Feature { name: "sync-diff", format: 2 };
const SYNC_KEEP_MODES: Feature = Feature { name: "sync-keep-modes", format: 2 };
const SYNC_IN_PLACE: Feature = Feature { name: "sync-in-place", format: 2 };
pub const NOTIFIERS: Feature = Feature { name: "notifiers", format: 2 };
const TEMPLATE_LIBRARY: Feature = Feature { name: crate::expansion::TEMPLATE_LIBRARY, format: 2 };
/// Stages and all that steers them: rescue, rollback, waits, pauses, resuming, parents, and the newer filters of runs.
pub const STAGES: Feature = Feature { name: "stages", format: 2 };
pub const BUDGETS: Feature = Feature { name: "budgets", format: 2 };
/// Of agents, only one that saves an artifact must know this. One that receives it sees an ordinary sync.
pub const ARTIFACTS: Feature = Feature { name: "artifacts", format: 2 };
/// Runbooks, owners, groups, and inputs that a controller checks.
pub const RUNBOOKS: Feature = Feature { name: "runbooks", format: 2 };
/// `approve` steps and policies.
pub const APPROVALS: Feature = Feature { name: "approvals", format: 2 };
/// Issuers, and the users who sign in with them.
pub const LOGINS: Feature = Feature { name: "logins", format: 2 };
/// Sessions that forward connections. An older controller or agent would give them a shell.
pub const TUNNELS: Feature = Feature { name: "tunnels", format: 2 };
/// Policies that record sessions.
pub const RECORDINGS: Feature = Feature { name: "recordings", format: 2 };
/// Of agents, only a runner must know this. The hosts of its plays see ordinary sessions.
pub const PLAYBOOKS: Feature = Feature { name: "playbooks", format: 2 };
/// A run whose host names fit its record only when compressed. An older controller would see no hosts in it.
const PACKED_HOSTS: Feature = Feature { name: "packed-hosts", format: 2 };

/// What this build knows. The first release's own abilities have no names, because every build has them.
pub const KNOWN: &[Feature] = &[
    SYNC_DRY_RUN,
    SYNC_DIFF,
    SYNC_KEEP_MODES,
    SYNC_IN_PLACE,
    TEMPLATE_LIBRARY,
    STAGES,
    BUDGETS,
    ARTIFACTS,
    NOTIFIERS,
    RUNBOOKS,
    APPROVALS,
    LOGINS,
    TUNNELS,
    RECORDINGS,
    PLAYBOOKS,
    PACKED_HOSTS,
];

pub fn names(features: &[Feature]) -> Vec<String> {
    features.iter().map(|feature| feature.name.to_owned()).collect()
}

/// The format of a store in which all of these are in use.
pub fn format<'a>(features: impl IntoIterator<Item = &'a Feature>) -> u32 {
    features.into_iter().map(|feature| feature.format).fold(BASE_FORMAT, u32::max)
}

/// The first of the required features that is not among the known ones.
pub fn first_missing<'a>(required: &'a [String], known: &[String]) -> Option<&'a str> {
    required.iter().find(|name| !known.contains(name)).map(String::as_str)
}

/// Says that `who`, such as `the agent of web-1`, lacks a feature.
pub fn upgrade_advice(who: &str, feature: &str) -> String {
    format!(
        "{who} does not know the feature {:?}, which this work requires; upgrade it",
        clipped(feature, MAX_NAME_BYTES)
    )
}

pub fn check(names: &[String]) -> Result<(), Refusal> {
    ensure(names.len() <= MAX_FEATURES && names.iter().all(|name| name.len() <= MAX_NAME_BYTES), || {
        format!("a list of features may have {MAX_FEATURES} names of {MAX_NAME_BYTES} bytes")
    })
}

impl Workflow {
    /// What every controller must know: the workflow's own features, and those of its steps.
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        let all = self.requires.iter().cloned().chain(self.all_steps().flat_map(Step::required_features));
        BTreeSet::from_iter(all.chain(names(&self.leader_features()))).into_iter().collect()
    }

    /// The features that concern the leader alone, and no agent.
    fn leader_features(&self) -> Vec<Feature> {
        let has_stages = !self.stages.is_empty()
            || !self.rescue.is_empty()
            || !self.rollback.is_empty()
            || self.skip_offline
            || !self.limit.is_empty()
            || self.all_steps().any(|step| step.is_wait() || step.ignore_errors || step.until.is_some());
        let has_budget = !self.budget.is_empty() || self.stages.iter().any(|stage| !stage.budget.is_empty());
        let used = [
            (has_stages, STAGES),
            (has_budget, BUDGETS),
            (!self.declared_inputs.is_empty(), RUNBOOKS),
            (self.all_steps().any(|step| step.approvers().is_some()), APPROVALS),
        ];
        used.into_iter().filter_map(|(is_used, feature)| is_used.then_some(feature)).collect()
    }
}

impl Runbook {
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        [self.workflow.required_features(), names(&[RUNBOOKS, APPROVALS])].concat()
    }
}

impl Schedule {
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        [self.workflow.required_features(), runbooks_if(!self.runbook.is_empty() || !self.owner.is_empty())].concat()
    }
}

impl Rule {
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        [self.workflow.required_features(), runbooks_if(!self.runbook.is_empty() || !self.owner.is_empty())].concat()
    }
}

impl Policy {
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        names(if self.record_sessions { &[APPROVALS, RECORDINGS] } else { &[APPROVALS] })
    }
}

impl UserSpec {
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        runbooks_if(!self.groups.is_empty() || self.own_runs)
    }
}

fn runbooks_if(is_used: bool) -> Vec<String> {
    Vec::from_iter(is_used.then(|| RUNBOOKS.name.to_owned()))
}

impl RunRecord {
    /// Its workflow's features, and those of the way in which it was submitted. An older leader that left a session
    /// running after its parent's cancel would do no harm, so any may carry one on. A run has an owner only through a
    /// stored definition, which has enabled that feature.
    pub fn required_features(&self) -> Vec<String> {
        let is_bound = self.with_parent && !self.workflow.all_steps().any(Step::is_ssh);
        let own = (self.kept.is_some() || is_bound).then(|| STAGES.name.to_owned());
        let packed = self.packs_hosts.then(|| PACKED_HOSTS.name.to_owned());
        self.workflow.required_features().into_iter().chain(own).chain(packed).collect()
    }
}

impl Step {
    /// What its agent must know: the features that it names, and then those of the options that it uses.
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        let mut all = self.requires.clone();
        all.extend(names(&self.action.features()).into_iter().filter(|name| !self.requires.contains(name)));
        all
    }
}

impl Action {
    /// Every field of a transfer is named, so that a new one does not compile until it is decided whether an older
    /// build may ignore it.
    fn features(&self) -> Vec<Feature> {
        match self {
            Action::Sync(FileSync {
                dry_run,
                diff,
                keep_modes,
                in_place,
                // The first release does both anyway.
                follow_unsafe_links: _,
                checksum: _,
                // This comes only with a `save`, and never reaches an agent.
                artifact: _,
                // This comes only with `diff`.
                secret_digests: _,
                // The first release knows these.
                sources: _,
                dest: _,
                owner: _,
                group: _,
                mode: _,
                delete: _,
                excludes: _,
            }) => {
                let options = [
                    (dry_run, SYNC_DRY_RUN),
                    (diff, SYNC_DIFF),
                    (keep_modes, SYNC_KEEP_MODES),
                    (in_place, SYNC_IN_PLACE),
                ];
                options.into_iter().filter(|(is_used, _)| **is_used).map(|(_, feature)| feature).collect()
            }
            // The first release follows every link anyway, and the zeros that it sends for a hole make the same file.
            Action::Fetch(Fetch { src: _, excludes: _, follow_unsafe_links: _, sparse: _ }) => Vec::new(),
            Action::Save(_) => vec![ARTIFACTS],
            Action::Playbook(_) => vec![PLAYBOOKS],
            Action::Exec(_) | Action::Shell(_) | Action::Script(_) | Action::Reboot(_) => Vec::new(),
            Action::Ssh(login) => Vec::from_iter(login.tunnel.as_ref().map(|_| TUNNELS)),
            Action::Wait(_) | Action::Approve(_) => Vec::new(),
        }
    }
}
