//! The stages of a workflow, as users write them and as they see them in a run or a plan.

use crate::{AttemptId, HostName, JobCounts, Step, Timestamp, Upload};

exhaustive! {
    /// Steps with hosts and batches of their own. Where `hosts`, `batch`, `max_failures`, `budget` or `skip_offline` is
    /// not given, the workflow's applies.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Stage {
        /// A name that is unique among the stages; `stage-N` by default.
        pub id: String,
        /// The earlier stages that must succeed first. None means the one just before it.
        pub needs: Option<Vec<String>>,
        /// The target. If it is a template that reads `steps`, it is expanded when the stage starts, and must then give
        /// plain names.
        pub hosts: String,
        /// A target that holds every host that `hosts` may come to. It is required if that reads `steps`.
        pub within: String,
        /// Run all its steps on one of its hosts, the first with a free slot.
        pub any: bool,
        /// A condition without which it is skipped.
        pub when: String,
        /// Batch sizes, such as `5` or `1,25%`.
        pub batch: String,
        /// How many hosts may drop out before it fails; none by default.
        pub max_failures: String,
        /// Whether to leave out the hosts that are offline at submission.
        pub skip_offline: Option<bool>,
        /// The disruption budget that its batches keep to.
        pub budget: String,
        /// The steps, in order.
        pub steps: Vec<Step>,
        /// Steps that run at once for a host that fails.
        pub rescue: Vec<Step>,
        /// Steps that undo it, on each host where it started a job.
        pub rollback: Vec<Step>,
    }
}

words! {
    /// The list of steps that a step is in.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Phase {
        /// The `steps` of a stage, or of a workflow that has no stages.
        Steps = "steps",
        /// Their `rescue`.
        Rescue = "rescue",
        /// Their `rollback`.
        Rollback = "rollback",
        /// The workflow's `on_failure`.
        OnFailure = "on_failure",
        /// The workflow's `always`.
        Always = "always",
    }
}

words! {
    /// Where a stage stands. A rollback does not change it.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum StageState {
        /// It has not begun.
        Pending = "pending",
        /// It has begun.
        Running = "running",
        /// It has ended, and no more of its hosts dropped out than it allows.
        Succeeded = "succeeded",
        /// Too many hosts dropped out, a step for a whole batch failed, or time ran out.
        Failed = "failed",
        /// A cancel or another stage's failure stopped it.
        Cancelled = "cancelled",
        /// Its condition was false, or it was not reached.
        Skipped = "skipped",
    }
}

exhaustive! {
    /// One stage of a [`Run`](crate::Run).
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct RunStage {
        /// Its id.
        pub id: String,
        /// The stages that it follows.
        pub needs: Vec<String>,
        /// Where it stands.
        pub state: StageState,
        /// Why, where the state does not say it all.
        pub reason: String,
        /// How many hosts take part. That is zero for as long as they depend on an earlier stage's outputs.
        pub hosts: u32,
        /// How many batches it has.
        pub batches: u32,
        /// How many of its jobs are in each state.
        pub counts: JobCounts,
        /// When it began.
        pub started_at: Option<Timestamp>,
        /// When its steps ended.
        pub finished_at: Option<Timestamp>,
        /// Its rollback, if one has begun.
        pub rollback: Option<Rollback>,
    }
}

exhaustive! {
    /// How far a rollback has come.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Rollback {
        /// It has not ended, so the counts may still grow.
        pub running: bool,
        /// How many hosts went through all its steps.
        pub rolled_back: u32,
        /// How many did not.
        pub not_rolled_back: u32,
        /// The first few of those.
        pub not_rolled_back_hosts: Vec<HostName>,
    }
}

exhaustive! {
    /// One stage of a [`Plan`](crate::Plan).
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct PlannedStage {
        /// Its id.
        pub id: String,
        /// The stages that it follows.
        pub needs: Vec<String>,
        /// Its hosts, or those among which they will be chosen.
        pub hosts: Vec<HostName>,
        /// It runs on one of them.
        pub any: bool,
        /// The template that will choose among them, or empty.
        pub chosen_by: String,
        /// The size of each batch. A budget may make them smaller.
        pub batches: Vec<u32>,
        /// Its condition, or empty.
        pub when: String,
        /// Its disruption budget, or empty.
        pub budget: String,
    }
}

exhaustive! {
    /// A file or tree that a `save` step has put in the blob store.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Artifact {
        /// The name that the step gave it.
        pub name: String,
        /// The attempt that saved it. That belongs to an earlier run if this one resumes or rolls back that run.
        pub attempt: AttemptId,
        /// The host that it came from.
        pub host: HostName,
        /// How many files, directories and links it has.
        pub entries: u64,
        /// The size of its files together.
        pub bytes: u64,
        /// Its manifest.
        pub tree: Upload,
    }
}

impl StageState {
    /// Whether the stage's steps have ended. It may still be rolling back.
    pub fn is_final(self) -> bool {
        !matches!(self, StageState::Pending | StageState::Running)
    }
}
