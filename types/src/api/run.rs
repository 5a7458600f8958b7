//! What users see of runs, jobs and attempts.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::{Approval, AttemptId, HostName, JobKey, Phase, PlannedStage, Rollback, RunId, RunStage, Timestamp, Wait};

words! {
    /// Where a run stands.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum RunState {
        /// No job has started.
        Pending = "pending",
        /// A job has started, and the run has not ended.
        Running = "running",
        /// Every job succeeded, or was skipped by its own condition.
        Succeeded = "succeeded",
        /// Some job did not succeed.
        Failed = "failed",
        /// It was cancelled.
        Cancelled = "cancelled",
    }
}

words! {
    /// Where a job or an attempt stands.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum JobState {
        /// It waits; see [`Job::waiting_for`].
        Pending = "pending",
        /// Its host has been told to run it.
        Running = "running",
        /// It exited with 0.
        Succeeded = "succeeded",
        /// It exited otherwise, died of a signal, or could not be started.
        Failed = "failed",
        /// It ran, or waited, for too long.
        TimedOut = "timed_out",
        /// Its run was cancelled.
        Cancelled = "cancelled",
        /// Its host went silent or rebooted. It may or may not have finished.
        Lost = "lost",
        /// Its host was offline. It did not start.
        Unreachable = "unreachable",
        /// It was not reached, or its condition was false.
        Skipped = "skipped",
    }
}

words! {
    /// How an attempt ended, as its host saw it.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Ending {
        /// The main process ended by itself, or by someone else's signal.
        Exited = "exited",
        /// It could not be started.
        NotStarted = "not_started",
        /// The host ended it at its time-out.
        TimedOut = "timed_out",
        /// The host ended it, or never began it, because it was told to.
        Cancelled = "cancelled",
        /// The host ended it because it was guarded and the host's lease ran out.
        LeaseExpired = "lease_expired",
        /// The host no longer knows: it rebooted, or the supervisor was killed.
        Unknown = "unknown",
    }
}

words! {
    /// One of a job's two output streams.
    pub enum Stream {
        /// Standard output.
        Stdout = "stdout",
        /// Standard error.
        Stderr = "stderr",
    }
}

exhaustive! {
    /// A run, without its jobs.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Run {
        /// Its id.
        pub id: RunId,
        /// The workflow's name, or the start of its only command.
        pub name: String,
        /// The start of its target's text.
        pub target: String,
        /// The start of the first few targets that its steps have of their own, as `hosts` or `delegate`.
        pub step_targets: Vec<String>,
        /// Who submitted it, or wrote the schedule or rule that did.
        pub user: String,
        /// The schedule that started it, if one did.
        pub schedule: String,
        /// The rule that started it, if one did.
        pub rule: String,
        /// How many runs, itself included, rules have started in the chain that led to it.
        pub depth: u32,
        /// Where it stands.
        pub state: RunState,
        /// Why it was stopped, if it was.
        pub reason: String,
        /// When it was submitted.
        pub submitted_at: Timestamp,
        /// When its first job started.
        pub started_at: Option<Timestamp>,
        /// When it ended.
        pub finished_at: Option<Timestamp>,
        /// How many hosts its target matched.
        pub hosts: u32,
        /// How many batches it has.
        pub batches: u32,
        /// How many of its jobs are in each state.
        pub counts: JobCounts,
        /// What a pending run waits for.
        pub waiting_for: Option<Wait>,
        /// Its stages, if its workflow has any. In the event of a stage, only the one that the event is about.
        pub stages: Vec<RunStage>,
        /// The rollbacks of all its stages together, if any has begun.
        pub rollback: Option<Rollback>,
        /// No batch or stage starts until it is resumed.
        pub paused: bool,
        /// How many hosts were left out, because they were offline at submission.
        pub left_out: u32,
        /// The first 100 of those.
        pub left_out_hosts: Vec<HostName>,
        /// The run whose job submitted it, as its submitter claims.
        pub parent: Option<RunId>,
        /// The run from which it has kept finished stages, outputs and artifacts.
        pub resumes: Option<RunId>,
        /// The run that it rolls back.
        pub rolls_back: Option<RunId>,
        /// Whose rights it has, if it is a runbook's, or a schedule's or rule's that has an owner.
        pub owner: Option<String>,
        /// The runbook that it is a run of.
        pub runbook: Option<String>,
        /// That runbook's version.
        pub runbook_version: Option<u32>,
        /// Ten of its requests for approval: the pending ones, and then the latest. In the event of an approval, only
        /// the one that the event is about.
        pub approvals: Vec<Approval>,
        /// It is a session whose output a policy has recorded.
        pub recorded: bool,
        /// It is a session that the playbook of its parent has opened. Only a filter by that parent lists it.
        pub in_playbook: bool,
    }
}

/// How many jobs are in each state.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct JobCounts(BTreeMap<JobState, u32>);

exhaustive! {
    /// One step, or one loop item of it, on one host.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Job {
        /// Its run.
        pub run: RunId,
        /// Its place in the run.
        pub key: JobKey,
        /// The host that it is for. A job for any host has none until its first attempt.
        pub host: Option<HostName>,
        /// Its step's id.
        pub step: String,
        /// Its loop item as JSON text, or empty.
        pub item: String,
        /// Where it stands.
        pub state: JobState,
        /// Why, where the state and exit code do not say it all.
        pub reason: String,
        /// The time-out of each attempt.
        pub timeout: Option<Duration>,
        /// Its attempts, oldest first. In an event, only the one that the event is about.
        pub attempts: Vec<Attempt>,
        /// What a pending job waits for.
        pub waiting_for: Option<Wait>,
        /// Its stage's id, or empty.
        pub stage: String,
        /// The list of steps that it is from.
        pub phase: Phase,
        /// It failed, and its step has `ignore_errors`.
        pub ignored: bool,
        /// Its step has `until`, so attempts that fail are expected, and only the last is worth showing.
        pub quiet: bool,
        /// Its step is a playbook, so its standard output is results by host and task, as lines of JSON.
        pub playbook: bool,
    }
}

exhaustive! {
    /// One try of a job.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Attempt {
        /// Its id, which holds its number.
        pub id: AttemptId,
        /// The host that executes it.
        pub host: HostName,
        /// Where it stands. A final state never changes.
        pub state: JobState,
        /// Why, where the state and exit code do not say it all.
        pub reason: String,
        /// Its fencing token, which is higher than that of every earlier attempt in the cluster.
        pub fence: u64,
        /// When it was given to its host.
        pub started_at: Timestamp,
        /// When its end was recorded.
        pub finished_at: Option<Timestamp>,
        /// What the host reported in time.
        pub result: Option<Outcome>,
        /// What the host reported after the attempt was lost. It decides nothing.
        pub late_result: Option<Outcome>,
    }
}

exhaustive! {
    /// A host's report of how an attempt ended.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Outcome {
        /// How it ended.
        pub ending: Ending,
        /// False only if the job's program certainly never ran.
        pub ran: bool,
        /// The main process's exit code, unless a signal ended it.
        pub exit_code: Option<i32>,
        /// The signal that ended the main process.
        pub signal: Option<i32>,
        /// The host's explanation, such as why the program could not be started.
        pub detail: String,
        /// How long it ran, by the host's steady clock.
        pub runtime: Duration,
        /// The extent of its standard output.
        pub stdout: Extent,
        /// The extent of its standard error.
        pub stderr: Extent,
        /// The `key=value` lines that it wrote to `LEASEHAND_OUTPUT`.
        pub outputs: BTreeMap<String, String>,
    }
}

exhaustive! {
    /// How much a stream of an ended attempt holds.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Extent {
        /// Bytes that the job wrote, dropped ones included.
        pub size: u64,
        /// Bytes that a limit dropped.
        pub dropped: u64,
        /// The last bytes, where they ride in the record. Often that is all of them.
        pub tail: Bytes,
        /// Some bytes were still only on the host when it reported.
        pub unsent: bool,
    }
}

exhaustive! {
    /// A piece of one stream of one attempt.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Chunk {
        /// The attempt.
        pub attempt: AttemptId,
        /// The stream.
        pub stream: Stream,
        /// Where `data` begins in the stream.
        pub offset: u64,
        /// Bytes just before `offset` that are missing: a limit dropped them, or they went with their host.
        pub dropped: u64,
        /// The bytes.
        pub data: Bytes,
        /// The stream stops here only because the blob store did not answer, and the news that the attempt is lost
        /// could not wait. More may be stored.
        pub cut: bool,
        /// Why the `dropped` bytes are missing, in words, if the controller knows: a full disk, damage or a deletion.
        pub cause: String,
    }
}

exhaustive! {
    /// Picks runs. Every part that is given must match.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct RunFilter {
        /// Any of these states.
        pub states: Vec<RunState>,
        /// Started by this schedule.
        pub schedule: String,
        /// Started by this rule.
        pub rule: String,
        /// Submitted by this user.
        pub user: String,
        /// With this host among those that its targets matched.
        pub host: Option<HostName>,
        /// Submitted at this time or later.
        pub since: Option<Timestamp>,
        /// With a name that fits this pattern, in which `*` is any text and `?` any character.
        pub name: String,
        /// Submitted by a job of this run.
        pub parent: Option<RunId>,
        /// Resuming or rolling back this run.
        pub derived_from: Option<RunId>,
    }
}

exhaustive! {
    /// What a submission would do.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Plan {
        /// The hosts, in the order in which batches take them.
        pub hosts: Vec<HostName>,
        /// Those of them that are offline now.
        pub offline: Vec<HostName>,
        /// The size of each batch.
        pub batches: Vec<u32>,
        /// The steps.
        pub steps: Vec<PlannedStep>,
        /// The stages, if the workflow has any. `hosts` is then all of theirs, and `batches` is empty.
        pub stages: Vec<PlannedStage>,
        /// Those of its hosts, or of its steps' own, that are draining now.
        pub draining: Vec<HostName>,
        /// The hosts that would be left out, because they are offline.
        pub left_out: Vec<HostName>,
        /// The approvals that it would wait for before it starts.
        pub approvals: Vec<Approval>,
    }
}

exhaustive! {
    /// One step of a [`Plan`].
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct PlannedStep {
        /// The step's id.
        pub id: String,
        /// The start of its command.
        pub command: String,
        /// Whether a host ends its jobs when the lease runs out.
        pub guarded: bool,
        /// Whether it runs on one host only.
        pub any: bool,
        /// Its own hosts or its delegate, if it has either.
        pub hosts: Vec<HostName>,
        /// Its stage's id, or empty.
        pub stage: String,
        /// The list of steps that it is in.
        pub phase: Phase,
        /// How many jobs it has at most, as its batches are planned.
        pub jobs: u32,
        /// Whether it runs again for each batch, instead of for each of its stage's hosts.
        pub per_batch: bool,
    }
}

impl RunState {
    /// Whether the run has ended.
    pub fn is_final(self) -> bool {
        !matches!(self, RunState::Pending | RunState::Running)
    }
}

impl JobState {
    /// Whether the job or attempt has ended.
    pub fn is_final(self) -> bool {
        !matches!(self, JobState::Pending | JobState::Running)
    }

    #[doc(hidden)]
    pub fn is_failure(self) -> bool {
        self.is_final() && !matches!(self, JobState::Succeeded | JobState::Skipped)
    }
}

impl JobCounts {
    /// How many jobs are in `state`.
    pub fn get(&self, state: JobState) -> u32 {
        self.0.get(&state).copied().unwrap_or(0)
    }

    /// The states that have jobs, each with its count.
    pub fn iter(&self) -> impl Iterator<Item = (JobState, u32)> {
        self.0.iter().map(|(state, count)| (*state, *count))
    }
}

impl FromIterator<(JobState, u32)> for JobCounts {
    fn from_iter<I: IntoIterator<Item = (JobState, u32)>>(counts: I) -> JobCounts {
        let mut sum = BTreeMap::<_, u32>::new();
        for (state, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            let total = sum.entry(state).or_default();
            *total = total.saturating_add(count);
        }
        JobCounts(sum)
    }
}

impl Job {
    /// Whether it changed anything. A job says so with the output `changed`; one that ran and does not say, did.
    pub fn changed(&self) -> bool {
        self.result().is_some_and(Outcome::changed)
    }

    /// The exit code of its latest attempt, if the host reported one in time.
    pub fn exit_code(&self) -> Option<i32> {
        self.result()?.exit_code
    }

    /// Whether it has ended badly, in a way that counts against its host and its run.
    pub fn has_failed(&self) -> bool {
        self.state.is_failure() && !self.ignored
    }

    /// The result of its last attempt.
    #[doc(hidden)]
    pub fn result(&self) -> Option<&Outcome> {
        self.attempts.last()?.result.as_ref()
    }
}

impl Outcome {
    /// The state that this report stands for.
    pub fn state(&self) -> JobState {
        match self.ending {
            Ending::Exited if self.exit_code == Some(0) => JobState::Succeeded,
            Ending::Exited | Ending::NotStarted => JobState::Failed,
            Ending::TimedOut => JobState::TimedOut,
            Ending::Cancelled => JobState::Cancelled,
            Ending::LeaseExpired | Ending::Unknown => JobState::Lost,
        }
    }

    #[doc(hidden)]
    pub fn changed(&self) -> bool {
        self.outputs.get("changed").map_or(self.ran, |said| said.trim().eq_ignore_ascii_case("true"))
    }

    /// The extent of one stream.
    pub fn extent(&self, stream: Stream) -> &Extent {
        match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        }
    }
}

impl Chunk {
    /// The offset just past this piece, from which a reader resumes.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.data.len() as u64)
    }

    #[doc(hidden)]
    pub fn new(attempt: AttemptId, stream: Stream, offset: u64, data: Bytes) -> Chunk {
        Chunk { attempt, stream, offset, dropped: 0, data, cut: false, cause: String::new() }
    }
}

impl RunFilter {
    /// Whether a run fits every part but `host`, since a summary does not list its hosts.
    #[doc(hidden)]
    pub fn matches(&self, run: &Run) -> bool {
        let RunFilter { states, schedule, rule, user, since, name, parent, derived_from, host: _ } = self;
        if run.in_playbook && parent.is_none() {
            return false;
        }
        (states.is_empty() || states.contains(&run.state))
            && (schedule.is_empty() || *schedule == run.schedule)
            && (rule.is_empty() || *rule == run.rule)
            && (user.is_empty() || *user == run.user)
            && since.is_none_or(|since| run.submitted_at >= since)
            && (name.is_empty() || crate::syntax::glob::matches(name, &run.name))
            && (parent.is_none() || *parent == run.parent)
            && (derived_from.is_none() || *derived_from == run.resumes.or(run.rolls_back))
    }
}
