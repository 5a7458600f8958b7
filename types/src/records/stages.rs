//! What is stored of a run's stages, beside the run's own record and its jobs.

use super::{ApprovalRecord, LateResult, Stop};
use crate::{Artifact, Moment, Rollback, StageState, Timestamp};

/// Indexes into a run's hosts, in ascending order. They are stored as differences, which take about a byte each.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lanes(pub Vec<u32>);

/// How far one stage has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StageProgress {
    pub state: StageState,
    pub reason: String,
    /// The current batch. It counts down during a rollback.
    pub batch: u32,
    /// The current step. One past its list means that the batch is being closed.
    pub step: u32,
    /// When the current step's jobs began to wait. None while no step is open.
    pub opened: Option<Moment>,
    /// The last event before it began. Its `wait` steps see the ones after that.
    pub last_event: u64,
    pub started_at: Option<Timestamp>,
    /// None for a stage that was never reached.
    pub finished_at: Option<Timestamp>,
    pub rollback: Option<Rollback>,
    /// What has ended its rollback early.
    pub rollback_stop: Option<Stop>,
}

/// Something that a run has learned or decided on its way. These may be large, so they are kept out of its progress,
/// which is rewritten at every step.
#[derive(Clone, Debug, PartialEq)]
pub enum RunPart {
    Roster(Roster),
    Batch(FixedBatch),
    /// The late result of an attempt that the run may have to roll back.
    Late(LateResult),
    Artifact(Artifact),
    Approval(ApprovalRecord),
}

/// The hosts that take part in a stage, where those are not the ones that it had at submission.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    pub stage: u32,
    pub hosts: Lanes,
    /// How many more would, if they had not dropped out of earlier stages.
    pub dropped_earlier: u32,
}

/// The hosts that a budget allowed for one batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FixedBatch {
    pub stage: u32,
    pub batch: u32,
    pub hosts: Lanes,
}

impl RunPart {
    /// Its name among the run's parts. A stage's batches sort in their order.
    pub fn key(&self) -> String {
        match self {
            RunPart::Roster(roster) => format!("roster/{}", roster.stage),
            RunPart::Batch(FixedBatch { stage, batch, .. }) => format!("batch/{stage}.{batch:06}"),
            RunPart::Late(late) => format!("late/{}", late.attempt),
            RunPart::Artifact(artifact) => RunPart::artifact_key(&artifact.name),
            RunPart::Approval(record) => format!("approval/{:06}", record.index),
        }
    }

    pub fn artifact_key(name: &str) -> String {
        format!("artifact/{name}")
    }
}

impl StageProgress {
    pub fn is_rolling_back(&self) -> bool {
        self.rollback.as_ref().is_some_and(|rollback| rollback.running)
    }

    /// Whether nothing more of it will run.
    pub fn is_over(&self) -> bool {
        self.state.is_final() && !self.is_rolling_back()
    }

    /// Whether the stages that need it may start.
    pub fn is_satisfied(&self) -> bool {
        self.state == StageState::Succeeded || (self.state == StageState::Skipped && self.finished_at.is_some())
    }
}
