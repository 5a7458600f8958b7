//! What a run keeps of the one that it resumes or rolls back. It is frozen at submission, so the new run does not
//! depend on the earlier one staying in the store.

use std::collections::BTreeMap;

use super::Lanes;
use crate::{Artifact, AttemptId, HostName, JobState, RunId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kept {
    /// The run that is resumed or rolled back.
    pub from: RunId,
    /// The first run of the chain, which templates see as `run.id`, since steps may have put that in paths.
    pub first: RunId,
    /// The new run has only the `rollback` steps.
    pub rolls_back: bool,
    pub stages: Vec<KeptStage>,
    pub artifacts: Vec<Artifact>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeptStage {
    /// The new run has nothing to do in it.
    pub is_done: bool,
    /// The host of a stage that runs on any one, if it must go on there.
    pub host: Option<u32>,
    /// The lanes that have been through all its steps.
    pub done: Lanes,
    /// The lanes that go on from the middle.
    pub resume_points: Vec<ResumePoint>,
    /// What has been started and not rolled back, oldest first.
    pub batches: Vec<KeptBatch>,
    /// The results of its steps that have a job for each host, if a template reads them. Those of its other steps are
    /// here, with no lanes, once all its batches have been rolled back.
    pub results: Vec<KeptResult>,
}

/// The first job that some lanes have yet to do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResumePoint {
    pub step: u32,
    pub item: u32,
    pub lanes: Lanes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeptBatch {
    /// The lanes for which a job started. There are none if only a step for the whole batch did.
    pub lanes: Lanes,
    /// The results of its steps for the whole batch, if a template reads them.
    pub results: Vec<KeptResult>,
    pub lost: Vec<KeptAttempt>,
}

/// What a job came to in each of some lanes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeptResult {
    pub step: u32,
    /// Its place among the step's results for one lane.
    pub order: u32,
    /// `skipped` if the job has been done again since, which leaves only `changed` and the outputs of use.
    pub state: JobState,
    pub exit_code: Option<i32>,
    pub changed: bool,
    pub outputs: BTreeMap<String, String>,
    /// The host, for a step that runs once for the whole batch.
    pub host: Option<HostName>,
    /// Its attempt, if nobody knows how that ended.
    pub unknown: Option<AttemptId>,
    /// Its host has started the stage again without being rolled back, so only `rollback` steps see it.
    pub is_for_rollback: bool,
    pub lanes: Lanes,
}

/// An attempt that ended without its host's word, and may still be running.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeptAttempt {
    pub attempt: AttemptId,
    /// None if its step runs once for the whole batch.
    pub lane: Option<u32>,
}
