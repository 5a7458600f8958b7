//! Works out what a run that resumes or rolls back a finished one must [keep](Kept) of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Execution;
use super::results::{JobResult, Sight};
use crate::catalog::HostOutcome;
use crate::records::{Kept, KeptAttempt, KeptBatch, KeptResult, KeptStage, Lanes, ResumePoint};
use crate::template::mentions_field;
use crate::{Artifact, AttemptId, JobKey, Outcome, Phase, Run, RunId};

/// What has happened since a run ended, and is not among its own records.
#[derive(Default)]
pub struct Aftermath {
    /// The late results of the runs that [`Execution::runs_with_lost_attempts`] names.
    pub late: BTreeMap<AttemptId, Outcome>,
    /// The runs that roll back the one that [`Execution::rollback_origin`] names.
    pub rollbacks: Vec<Arc<Execution>>,
    /// The runs that resume that one, and all that resume or roll back those in turn.
    pub successors: Vec<Run>,
}

/// What the new run is to do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Each host that has not finished a stage starts it again.
    Retry,
    /// Each goes on from its first job that did not go well.
    Resume,
    Rollback,
}

/// A finished run, as it stands after every rollback of it.
pub(super) struct Legacy<'a> {
    run: &'a Execution,
    rollbacks: Vec<&'a Execution>,
    late: BTreeMap<AttemptId, Outcome>,
    /// The steps whose results some template reads. No other result is kept.
    read_steps: Vec<u32>,
    can_roll_back: bool,
    purpose: Purpose,
}

/// What rollbacks have done to one stage.
#[derive(Default)]
struct Undone {
    /// The lanes that went through every rollback step.
    wholly: BTreeSet<u32>,
    /// Those, and the lanes for which any rollback job has started.
    partly: BTreeSet<u32>,
    /// Whether a step for a whole batch has run, in a batch that had no lanes.
    bare_batch: bool,
    /// Whether one rollback has left nothing over.
    is_complete: bool,
}

impl Execution {
    /// Whether any stage has `rollback` steps.
    pub fn can_roll_back(&self) -> bool {
        self.plan.can_roll_back()
    }

    /// The run that a rollback of this one would undo: itself, or the one that it is a rollback of.
    pub fn rollback_origin(&self) -> RunId {
        self.record.kept.as_ref().filter(|kept| kept.rolls_back).map_or(self.record.id, |kept| kept.from)
    }

    /// The runs of the lost attempts that it has or has kept.
    pub fn runs_with_lost_attempts(&self) -> BTreeSet<RunId> {
        let own = self.stages.iter().flat_map(|stage| &stage.lost).map(|(.., attempt)| *attempt);
        own.chain(self.kept_lost_attempts()).map(|attempt| attempt.run).collect()
    }

    /// The lost attempts of earlier runs that it has kept.
    pub(super) fn kept_lost_attempts(&self) -> impl Iterator<Item = AttemptId> {
        let batches = self.record.kept.iter().flat_map(|kept| &kept.stages).flat_map(|stage| &stage.batches);
        batches.flat_map(|batch| &batch.lost).map(|lost| lost.attempt)
    }

    /// A lane's first job in a batch that did not go well, by its step and item. None if they all did.
    pub(super) fn first_unfinished(
        &self,
        stage: u32,
        batch: u32,
        lane: u32,
        of_batch: Option<(u32, u32)>,
    ) -> Option<(u32, u32)> {
        let mut steps = self.main_steps(stage).filter(|step| self.is_per_host(*step));
        let own = steps.find_map(|step| self.first_unfinished_item(batch, step, lane).map(|item| (step, item)));
        let is_unplayed = |step: &u32| {
            self.is_play(*step) && !self.has_played(stage, JobKey { batch, step: *step, lane: 0, item: 0 }, lane)
        };
        let play = self.main_steps(stage).find(is_unplayed).map(|step| (step, 0));
        own.into_iter().chain(play).chain(of_batch).min()
    }

    /// The same among a batch's steps for all its hosts together. Such a step is done again from its first item.
    pub(super) fn first_unfinished_of_batch(&self, stage: u32, batch: u32) -> Option<(u32, u32)> {
        self.main_steps(stage).filter(|step| !self.is_play(*step)).find_map(|step| {
            let mut lanes = self.plan.step(step).placement.batch_lanes()?;
            lanes.any(|lane| self.first_unfinished_item(batch, step, lane).is_some()).then_some((step, 0))
        })
    }

    fn first_unfinished_item(&self, batch: u32, step: u32, lane: u32) -> Option<u32> {
        (0..self.plan.step(step).jobs_per_lane).find(|item| {
            let key = JobKey { batch, step, lane, item: *item };
            !self.was_done_earlier(key) && self.stored(key).is_none_or(|record| record.job.has_failed())
        })
    }
}

impl<'a> Legacy<'a> {
    pub fn new(run: &'a Execution, aftermath: &'a Aftermath, purpose: Purpose) -> Legacy<'a> {
        let workflow = &run.record.workflow;
        let of_stages = workflow.stages.iter().flat_map(|stage| [stage.hosts.clone(), stage.when.clone()]);
        let texts = of_stages.chain(workflow.all_steps().flat_map(|step| step.texts_that_read_steps()));
        let text = Vec::from_iter(texts.filter(|_| workflow.templates)).join("\n");
        let is_read = |step: &u32| {
            matches!(run.plan.step(*step).phase, Phase::Steps | Phase::Rescue)
                && mentions_field(&text, &run.definition(*step).id)
        };
        let mut late = run.late.clone();
        late.extend(aftermath.late.clone());
        let others = aftermath.rollbacks.iter().map(|other| &**other).filter(|other| other.record.id != run.record.id);
        let rollbacks = std::iter::once(run).chain(others).collect();
        let read_steps = (0..run.plan.step_count()).filter(is_read).collect();
        Legacy { run, rollbacks, late, read_steps, can_roll_back: run.can_roll_back(), purpose }
    }

    pub fn kept(&self) -> Kept {
        let run = self.run;
        let stages = Vec::from_iter(run.plan.stage_indexes().map(|stage| self.kept_stage(stage)));
        // A `save` that runs again may fail or be skipped, and later steps must not then get the earlier artifact.
        let is_kept = |artifact: &&Artifact| {
            let step = artifact.attempt.job.step;
            let kept = run.plan.find_step(step).and_then(|step| stages.get(step.stage? as usize));
            let is_past = |kept: &KeptStage| {
                kept.is_done || !kept.done.0.is_empty() || kept.resume_points.iter().any(|point| point.step > step)
            };
            self.purpose == Purpose::Rollback || kept.is_some_and(is_past)
        };
        Kept {
            from: run.rollback_origin(),
            first: run.record.kept.as_ref().map_or(run.record.id, |kept| kept.first),
            rolls_back: self.purpose == Purpose::Rollback,
            artifacts: run.artifacts().filter(is_kept).cloned().collect(),
            stages,
        }
    }

    fn kept_stage(&self, stage: u32) -> KeptStage {
        let (run, undone) = (self.run, self.undone(stage));
        let mut kept =
            if self.purpose == Purpose::Rollback { KeptStage::default() } else { self.work_left(stage, &undone) };
        // What a host that starts over did before must not show through in what it does then, but for its rollback.
        let goes_on = BTreeSet::from_iter(
            kept.resume_points.iter().flat_map(|point| &point.lanes.0).chain(&kept.done.0).copied(),
        );
        let has_results = |lane: &u32| self.purpose == Purpose::Rollback || goes_on.contains(lane);
        let batches = self.batches(stage, &undone, &has_results);
        let mut lanes = BTreeSet::from_iter(batches.iter().flat_map(|batch| &batch.lanes.0).copied());
        // Another stage's rollback may read this one's results, even where this one has been rolled back.
        if self.purpose == Purpose::Rollback {
            let earlier = run.kept_stage(stage).into_iter().flat_map(|kept| &kept.results);
            lanes.extend(earlier.flat_map(|result| &result.lanes.0).chain(&run.stage(stage).steps.started));
        }
        // A stage that starts over on any host is not tied to the one that it had, unless it has that to roll back.
        let plan = run.plan.stage(stage);
        if !plan.any || has_results(&0) || !(plan.rollback.is_empty() || lanes.is_empty()) {
            (kept.host, kept.batches) = (run.stage(stage).host, batches);
            kept.results = self.results_of_lanes(stage, &lanes, &has_results);
        }
        if self.purpose == Purpose::Rollback {
            kept.is_done = kept.batches.is_empty() || plan.rollback.is_empty();
            let steps = self.read_steps_of(stage).filter(|step| kept.batches.is_empty() && !run.is_per_host(*step));
            let results = Vec::from_iter(steps.flat_map(|step| self.results_of_batch(step, Sight::All, true)));
            kept.results.extend(results);
        }
        kept
    }

    /// Which lanes of a stage are done, and where the others go on.
    fn work_left(&self, stage: u32, undone: &Undone) -> KeptStage {
        let (run, earlier) = (self.run, self.run.kept_stage(stage));
        let (plan, state) = (run.plan.stage(stage), run.stage(stage));
        let mut done = BTreeSet::from_iter(earlier.iter().flat_map(|kept| &kept.done.0).copied());
        // A lane that this run left out, or never came to, goes on where it would have.
        let earlier_points = earlier.iter().flat_map(|kept| &kept.resume_points);
        let mut next = BTreeMap::from_iter(
            earlier_points.flat_map(|point| point.lanes.0.iter().map(|lane| (*lane, (point.step, point.item)))),
        );
        for batch in 0..state.batching.count() {
            let of_batch = run.first_unfinished_of_batch(stage, batch);
            for lane in state.batching.lanes(batch) {
                match run.first_unfinished(stage, batch, *lane, of_batch) {
                    Some(point) => _ = next.insert(*lane, point.max(next.get(lane).copied().unwrap_or_default())),
                    None => {
                        next.remove(lane);
                        done.insert(*lane);
                    }
                }
            }
        }
        let starts_over =
            |lane: &u32| undone.partly.contains(lane) || (undone.bare_batch && !state.steps.started.contains(lane));
        done.retain(|lane| !starts_over(lane));
        next.retain(|lane, _| !starts_over(lane) && self.purpose == Purpose::Resume);
        let is_done = match &state.roster {
            _ if plan.has_one_lane() => done.contains(&0),
            _ if !plan.is_chosen_late => plan.hosts.iter().all(|host| done.contains(host)),
            Some(roster) => {
                roster.dropped_earlier == 0
                    && roster.hosts.0.iter().all(|host| done.contains(host))
                    && undone.partly.is_empty()
            }
            None => earlier.is_some_and(|kept| kept.is_done) && undone.partly.is_empty(),
        };
        let mut points = BTreeMap::<_, Vec<u32>>::new();
        for (lane, point) in next {
            // A lane that is to do its first job again has the results of that job to keep, if it had started.
            if point > (plan.steps.start, 0) || state.steps.started.contains(&lane) {
                points.entry(point).or_default().push(lane);
            }
        }
        let resume_points =
            points.into_iter().map(|((step, item), lanes)| ResumePoint { step, item, lanes: Lanes(lanes) });
        KeptStage {
            is_done,
            done: Lanes(done.into_iter().collect()),
            resume_points: resume_points.collect(),
            ..Default::default()
        }
    }

    fn undone(&self, stage: u32) -> Undone {
        let mut undone = Undone::default();
        for run in self.rollbacks.iter().filter(|run| run.stage_progress(stage).rollback.is_some()) {
            let state = run.stage(stage);
            undone.is_complete |= run.is_rolled_back(stage);
            for batch in &state.steps.begun {
                let mut steps = run.plan.stage(stage).rollback.clone().filter(|step| !run.is_per_host(*step));
                let has_run_for_all =
                    steps.any(|step| run.records_of(*batch, step, 0..u32::MAX).any(|job| !job.attempts.is_empty()));
                undone.bare_batch |= has_run_for_all && run.touched_lanes(stage, *batch).next().is_none();
                for lane in run.touched_lanes(stage, *batch) {
                    let outcome = run.outcome_of(stage, Phase::Rollback, *batch, lane);
                    undone.wholly.extend((outcome == HostOutcome::Succeeded).then_some(lane));
                    undone.partly.extend((has_run_for_all || outcome != HostOutcome::Untouched).then_some(lane));
                }
            }
        }
        undone
    }

    /// The batches that have begun and not been rolled back, in this run and in those before it.
    fn batches(&self, stage: u32, undone: &Undone, has_results: &impl Fn(&u32) -> bool) -> Vec<KeptBatch> {
        let (run, state) = (self.run, self.run.stage(stage));
        // A run that rolls back has the earlier batches as its own, unless it passed the stage over.
        let has_taken_over = run.plan.is_rollback && state.batching.count() > 0;
        let earlier = run.kept_stage(stage).filter(|_| !has_taken_over).map_or(&[][..], |kept| &kept.batches);
        let earlier = earlier.iter().enumerate().map(|(place, batch)| {
            let is_left = |lane: &u32| !state.steps.started.contains(lane);
            let lost = batch.lost.iter().filter(|lost| lost.lane.is_none_or(|lane| is_left(&lane))).cloned().collect();
            let lanes = Vec::from_iter(batch.lanes.0.iter().copied().filter(is_left));
            let is_bare = batch.lanes.0.is_empty() && state.steps.begun.is_empty();
            (lanes, is_bare, Sight::Batch { batch: None, kept: Some(place) }, lost)
        });
        let own = state.steps.begun.iter().map(|batch| {
            let start = |batch| (batch, None, AttemptId::default());
            let lost = state.lost.range(start(*batch)..start(batch + 1));
            let lost = Vec::from_iter(lost.map(|(_, lane, attempt)| KeptAttempt { attempt: *attempt, lane: *lane }));
            let lanes = Vec::from_iter(run.touched_lanes(stage, *batch));
            let is_bare = lanes.is_empty();
            (lanes, is_bare, run.sight_of_batch(stage, Some(*batch), None), lost)
        });
        let keep = |(mut lanes, is_bare, sight, mut lost): (Vec<u32>, bool, Sight, Vec<KeptAttempt>)| {
            lanes.retain(|lane| !undone.wholly.contains(lane));
            if lanes.is_empty() && (!is_bare || undone.is_complete) {
                return None;
            }
            lost.retain(|lost| lost.lane.is_none_or(|lane| lanes.binary_search(&lane).is_ok()));
            let is_of_use = if is_bare {
                self.purpose == Purpose::Rollback || !undone.bare_batch
            } else {
                lanes.iter().any(has_results)
            };
            let steps =
                self.read_steps_of(stage).filter(|step| (is_of_use || self.can_roll_back) && !run.is_per_host(*step));
            let results = steps.flat_map(|step| self.results_of_batch(step, sight, is_of_use)).collect();
            Some(KeptBatch { results, lanes: Lanes(lanes), lost })
        };
        earlier.chain(own).filter_map(keep).collect()
    }

    /// The results of a step that runs once for a whole batch.
    fn results_of_batch(&self, step: u32, sight: Sight, goes_on: bool) -> impl Iterator<Item = KeptResult> {
        let results = (0..).zip(self.run.results(step, sight, Some(&self.late)));
        results.map(move |(order, result)| KeptResult {
            host: result.host.cloned(),
            ..kept_result(step, order, result, goes_on)
        })
    }

    /// Most hosts have the same result, which is then kept once.
    fn results_of_lanes(
        &self,
        stage: u32,
        lanes: &BTreeSet<u32>,
        has_results: &impl Fn(&u32) -> bool,
    ) -> Vec<KeptResult> {
        let mut alike = BTreeMap::<KeptResult, Vec<u32>>::new();
        for step in self.read_steps_of(stage).filter(|step| self.run.is_per_host(*step)) {
            for lane in lanes.iter().filter(|lane| self.can_roll_back || has_results(lane)) {
                let sight = Sight::Lane { batch: self.run.stage(stage).batch_of.get(lane).copied(), lane: *lane };
                for (order, result) in (0..).zip(self.run.results(step, sight, Some(&self.late))) {
                    alike.entry(kept_result(step, order, result, has_results(lane))).or_default().push(*lane);
                }
            }
        }
        alike.into_iter().map(|(result, lanes)| KeptResult { lanes: Lanes(lanes), ..result }).collect()
    }

    fn read_steps_of(&self, stage: u32) -> impl Iterator<Item = u32> {
        self.read_steps.iter().copied().filter(move |step| self.run.plan.step(*step).stage == Some(stage))
    }
}

fn kept_result(step: u32, order: u32, result: JobResult, goes_on: bool) -> KeptResult {
    let JobResult { state, exit_code, changed, outputs, unknown, is_for_rollback, host: _ } = result;
    let (outputs, is_for_rollback) = (outputs.clone(), is_for_rollback || !goes_on);
    KeptResult { step, order, state, exit_code, changed, outputs, unknown, is_for_rollback, ..Default::default() }
}
