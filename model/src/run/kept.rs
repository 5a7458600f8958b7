//! Looks things up in what a run has [kept](Kept) of the one that it resumes or rolls back.

use std::collections::BTreeMap;

use super::Execution;
use crate::records::{Kept, KeptResult, KeptStage};
use crate::{AttemptId, JobKey, Phase};

#[derive(Clone, Debug, Default)]
pub(super) struct KeptIndex {
    /// The place of each result among its stage's, by step, lane and order.
    results: BTreeMap<(u32, u32, u32), usize>,
    /// By stage and lane, the kept batch that has the lane.
    batches: BTreeMap<(u32, u32), usize>,
    /// By stage and lane, the step and item with which the lane goes on.
    resume_points: BTreeMap<(u32, u32), (u32, u32)>,
    /// The lost attempts, by stage and by lane if their step has one for each host.
    lost: BTreeMap<(u32, Option<u32>), Vec<AttemptId>>,
}

impl KeptIndex {
    pub fn new(kept: Option<&Kept>) -> KeptIndex {
        let mut index = KeptIndex::default();
        for (number, stage) in (0..).zip(kept.iter().flat_map(|kept| &kept.stages)) {
            for (place, KeptResult { step, order, lanes, .. }) in stage.results.iter().enumerate() {
                index.results.extend(lanes.0.iter().map(|lane| ((*step, *lane, *order), place)));
            }
            for (place, batch) in stage.batches.iter().enumerate() {
                index.batches.extend(batch.lanes.0.iter().map(|lane| ((number, *lane), place)));
                for lost in &batch.lost {
                    index.lost.entry((number, lost.lane)).or_default().push(lost.attempt);
                }
            }
            for point in &stage.resume_points {
                index
                    .resume_points
                    .extend(point.lanes.0.iter().map(|lane| ((number, *lane), (point.step, point.item))));
            }
        }
        index
    }

    pub fn batch_of(&self, stage: u32, lane: u32) -> Option<usize> {
        self.batches.get(&(stage, lane)).copied()
    }

    pub fn lost(&self, stage: u32, lane: Option<u32>) -> &[AttemptId] {
        self.lost.get(&(stage, lane)).map_or(&[], Vec::as_slice)
    }

    pub fn resume_point(&self, stage: u32, lane: u32) -> Option<(u32, u32)> {
        self.resume_points.get(&(stage, lane)).copied()
    }
}

impl Execution {
    pub(super) fn kept_stage(&self, stage: u32) -> Option<&KeptStage> {
        self.record.kept.as_ref()?.stages.get(stage as usize)
    }

    /// The kept results of some lanes of a step that has one for each host, each with its lane.
    pub(super) fn kept_results(
        &self,
        step: u32,
        lanes: std::ops::Range<u32>,
    ) -> impl Iterator<Item = (u32, &KeptResult)> {
        let results = self.plan.step(step).stage.and_then(|stage| self.kept_stage(stage)).map(|kept| &kept.results);
        let places = self.kept_index.results.range((step, lanes.start, 0)..(step, lanes.end, 0));
        places.filter_map(move |((_, lane, _), place)| Some((*lane, results?.get(*place)?)))
    }

    /// Whether the run that this one resumes has done the job. One for a whole batch is done if it is for every lane.
    pub(super) fn was_done_earlier(&self, key: JobKey) -> bool {
        let step = self.plan.step(key.step);
        let Some(stage) = step.stage.filter(|_| step.phase == Phase::Steps && self.record.kept.is_some()) else {
            return false;
        };
        if step.placement.is_per_host() {
            self.has_done_earlier(key, key.lane)
        } else {
            self.stage(stage).batching.lanes(key.batch).iter().all(|lane| self.has_done_earlier(key, *lane))
        }
    }

    /// Whether one lane got past a job's step and item in that run.
    pub(super) fn has_done_earlier(&self, key: JobKey, lane: u32) -> bool {
        let step = self.plan.step(key.step);
        let point = step
            .stage
            .filter(|_| step.phase == Phase::Steps)
            .and_then(|stage| self.kept_index.resume_point(stage, lane));
        point.is_some_and(|next| (key.step, key.item) < next)
    }
}
