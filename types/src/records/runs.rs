//! The records of a run and of its jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Kept, Lanes, Mandate, StageProgress};
use crate::link::Instance;
use crate::trace::TraceContext;
use crate::{
    AttemptId, ControllerId, HostName, Job, JobState, Lock, Moment, Outcome, Phase, Run, RunId, Timestamp, Workflow,
};

/// What is frozen when a run is submitted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunRecord {
    pub id: RunId,
    pub workflow: Workflow,
    /// What its target matched, or those of all its stages, in the order of their names.
    pub hosts: Vec<HostName>,
    /// The hosts of each stage, if the workflow has stages.
    pub stage_hosts: Vec<Lanes>,
    /// The hosts that were left out because they were offline, in the order of their names.
    pub left_out: Vec<HostName>,
    /// The own hosts or the delegate of each step that has either, by step index.
    pub step_hosts: BTreeMap<u32, Vec<HostName>>,
    pub user: String,
    pub schedule: String,
    pub rule: String,
    pub depth: u32,
    /// The run that it waits for: to succeed, or only to end if a schedule queued this one.
    pub after: Option<RunId>,
    pub submitted_at: Timestamp,
    pub submitted: Moment,
    pub first_event: u64,
    /// The run's own span if it has one, or else its submitter's.
    pub trace: Option<TraceContext>,
    /// Set if the run has a span of its own: the id of that span's parent, or zero for none.
    pub trace_parent: Option<u64>,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
    /// The run whose job submitted it.
    pub parent: Option<RunId>,
    /// Cancelling that run cancels this one too.
    pub with_parent: bool,
    pub kept: Option<Box<Kept>>,
    pub mandate: Mandate,
    /// For a session, the registration of the controller that holds its client's stream.
    pub attendant: Option<ControllerId>,
    /// Its lists of hosts are stored compressed, because the record would otherwise be too large.
    pub packs_hosts: bool,
}

impl RunRecord {
    /// Whose rights its jobs have.
    pub fn owner(&self) -> &str {
        self.mandate.owner.as_deref().unwrap_or(&self.user)
    }

    /// The policy that has it recorded, if it is such a session.
    pub fn recorded_by(&self) -> Option<&str> {
        match &self.workflow.all_steps().next()?.action {
            crate::Action::Ssh(login) => login.recorded_by.as_deref(),
            _ => None,
        }
    }

    /// Who started it, if it is a run of a runbook that no schedule or rule has started.
    pub fn caller(&self) -> Option<&str> {
        (self.mandate.runbook.is_some() && self.schedule.is_empty() && self.rule.is_empty()).then_some(&self.user)
    }

    /// The users whose revocation ends it. A schedule or rule that has an owner outlives its author.
    pub fn sponsors(&self) -> impl Iterator<Item = &str> {
        let caller = self.mandate.runbook.as_ref().map(|_| self.user.as_str());
        caller.into_iter().chain([self.owner()])
    }

    /// What its targets matched, with those of its steps, in the order of their names.
    pub fn all_hosts(&self) -> Vec<HostName> {
        if self.step_hosts.is_empty() {
            return self.hosts.clone();
        }
        let all = std::collections::BTreeSet::from_iter(self.hosts.iter().chain(self.step_hosts.values().flatten()));
        all.into_iter().cloned().collect()
    }

    /// The bytes of the names in all its lists of hosts.
    pub fn name_bytes(&self) -> usize {
        self.host_lists().map(name_bytes).sum()
    }

    fn host_lists(&self) -> impl Iterator<Item = &[HostName]> {
        self.step_hosts.values().chain([&self.hosts, &self.left_out]).map(Vec::as_slice)
    }

    /// About the memory that its lists of hosts take, if they are stored compressed, and otherwise zero.
    pub fn packed_bytes(&self) -> usize {
        /// A name's pointer, its counts and its allocation.
        const OVERHEAD: usize = 48;
        let of_list = |hosts: &[HostName]| name_bytes(hosts) + OVERHEAD * hosts.len();
        if self.packs_hosts { self.host_lists().map(of_list).sum() } else { 0 }
    }

    /// Whether one of its targets matched this host.
    pub fn has_host(&self, host: &HostName) -> bool {
        self.step_hosts.values().chain([&self.hosts]).any(|hosts| hosts.binary_search(host).is_ok())
    }

    /// The hosts of a stage, or all of the run's for a step that is in none.
    pub fn hosts_of(&self, stage: Option<usize>) -> Vec<&HostName> {
        match stage.and_then(|stage| self.stage_hosts.get(stage)) {
            Some(hosts) => hosts.0.iter().map(|index| &self.hosts[*index as usize]).collect(),
            None => self.hosts.iter().collect(),
        }
    }
}

/// The bytes of these hosts' names together.
pub fn name_bytes(hosts: &[HostName]) -> usize {
    hosts.iter().map(|name| name.as_str().len()).sum()
}

/// How far a run has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// The position of each stage. A plain run stores none, and has its position in `batch`, `step` and `opened`
    /// throughout. In any other run those are only for the clean-up steps.
    pub stages: Vec<StageProgress>,
    /// Who has paused it.
    pub paused_by: Option<String>,
    pub batch: u32,
    pub step: u32,
    /// When the run stopped waiting for its delay and for another run. Its time-out counts from here.
    pub cleared: Option<Moment>,
    pub holds_run_lock: bool,
    /// When the current step's jobs began to wait. None while the batch may not start.
    pub opened: Option<Moment>,
    pub started_at: Option<Timestamp>,
    pub stop: Option<Stop>,
    /// The run as it ended.
    pub finished: Option<Run>,
    pub quarantine: Quarantine,
    /// Since when some request for approval has been pending.
    pub asking_since: Option<Moment>,
    /// How long it has waited for approvals before that, which its time-out does not count.
    pub excused: Duration,
    /// Every user and group that has been asked to approve it, and so may read it.
    pub approvers: Vec<String>,
}

words! {
    /// How much of a run the leader keeps away from, because working for it ended in a fault. Each fault is one more.
    pub enum Quarantine {
        /// None of it.
        None = "none",
        /// No further job of its main steps starts. Those that run go on, and so does its clean-up.
        Steps = "steps",
        /// No clean-up job starts either.
        Cleanup = "cleanup",
        /// It has ended at once, and its running attempts are lost.
        WrittenOff = "written_off",
    }
}

words! {
    /// What stops a run early.
    pub enum StopKind {
        /// A cancel, which ends its live jobs.
        Cancel = "cancel",
        /// A cancel that lets the current batch finish.
        AfterBatch = "after_batch",
        /// Its time-out or expiry, which ends its live jobs.
        Timeout = "timeout",
        /// Too many failures.
        Failures = "failures",
        /// A restore, after which nobody knows what the run went on to do.
        Restore = "restore",
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stop {
    pub kind: StopKind,
    pub reason: String,
    /// Whether it ends the `on_failure` and `always` steps too.
    pub cleanup: bool,
    /// The cancel request, so that a repeat of it is not taken for a second cancel.
    pub request: u64,
}

impl Stop {
    /// The state of the jobs that it ends or prevents.
    pub fn job_state(&self) -> JobState {
        match self.kind {
            StopKind::Cancel => JobState::Cancelled,
            StopKind::Timeout => JobState::TimedOut,
            StopKind::Restore => JobState::Lost,
            StopKind::AfterBatch | StopKind::Failures => JobState::Skipped,
        }
    }
}

/// A job that has started or ended. Other jobs are derived from their run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    pub job: Job,
    /// Where its latest attempt was sent.
    pub instance: Instance,
    /// When its next attempt may start.
    pub not_before: Moment,
    /// How many attempts ended by putting the job back in the queue.
    pub requeues: u32,
    /// When its first attempt started, if its step has `until`.
    pub first_try: Moment,
}

/// A lost attempt whose host has not yet said what became of it. It outlives its run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LostAttempt {
    pub attempt: AttemptId,
    pub host: HostName,
    pub instance: Instance,
    pub step: String,
    pub stage: String,
    pub phase: Phase,
    pub fence: u64,
    pub started_at: Timestamp,
    pub lost_at: Option<Timestamp>,
    pub reason: String,
    /// The locks that it keeps while it is held.
    pub locks: Vec<Lock>,
    /// How long a guarded attempt may yet live; zero once that has passed. A new leader waits it all again.
    pub hold: Duration,
    /// Whether the host must end it on return.
    pub kill: bool,
    /// It is a reboot's, which ended without being lost, so what its command reports is no late result.
    pub reboot: bool,
    /// When to stop expecting the host.
    pub forget: Moment,
    /// The last other instance, a later boot or a clone, to report that it does not know how the attempt ended.
    pub reported_by: Option<Instance>,
}

/// A result that arrived after its attempt was lost.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LateResult {
    pub attempt: AttemptId,
    pub outcome: Outcome,
    pub reported_at: Timestamp,
}
