//! One stage of a plan. A workflow with plain `steps` has a single stage, which users never see.

use std::ops::Range;

use crate::admission::visible_from;
use crate::records::RunRecord;
use crate::syntax::{Amount, Batches};
use crate::{Phase, Workflow};

#[derive(Clone, Debug)]
pub(crate) struct StagePlan {
    pub steps: Range<u32>,
    pub rescue: Range<u32>,
    pub rollback: Range<u32>,
    /// The stages that it follows directly.
    pub needs: Vec<u32>,
    /// For each stage up to this one, whether its templates may read that one's results.
    pub sees: Vec<bool>,
    /// Its hosts, or those among which they are chosen, by their indexes among the run's.
    pub hosts: Vec<u32>,
    /// It runs on one of its hosts.
    pub any: bool,
    /// None of its steps is for its own hosts, so it has none.
    pub is_hostless: bool,
    /// A template chooses among its hosts when it starts.
    pub is_chosen_late: bool,
    /// None for one batch of all its hosts.
    pub sizes: Option<Batches>,
    /// How many of its hosts may drop out.
    pub max_failures: Amount,
    /// Those are counted after each step, and not only after each batch. Within a batch the other hosts otherwise go
    /// on, so that none is left half done.
    pub counts_after_each_step: bool,
    pub budget: Option<String>,
}

impl StagePlan {
    /// The plans of all of a run's stages.
    pub(super) fn all(record: &RunRecord) -> Vec<StagePlan> {
        let Workflow { stages, steps, rescue, rollback, batch, max_failures, budget, .. } = &record.workflow;
        let mut next = 0;
        let mut plan = |lists: [usize; 3], batch: &str, max_failures: &str, budget: &str| {
            let [steps, rescue, rollback] = lists.map(|length| {
                next += length as u32;
                next - length as u32..next
            });
            StagePlan {
                steps,
                rescue,
                rollback,
                needs: Vec::new(),
                sees: Vec::new(),
                hosts: Vec::new(),
                any: false,
                is_hostless: false,
                is_chosen_late: false,
                sizes: batch.parse().ok(),
                max_failures: max_failures.parse().unwrap_or_default(),
                counts_after_each_step: batch.is_empty() && budget.is_empty() && !max_failures.is_empty(),
                budget: (!budget.is_empty()).then(|| budget.to_owned()),
            }
        };
        if stages.is_empty() {
            let only = plan([steps, rescue, rollback].map(Vec::len), batch, max_failures, budget);
            return vec![StagePlan { hosts: (0..record.hosts.len() as u32).collect(), ..only }];
        }
        let needs = record.workflow.needs(stages.len());
        let of_stage = |(index, stage): (usize, &crate::Stage)| {
            let lists = [&stage.steps, &stage.rescue, &stage.rollback].map(Vec::len);
            StagePlan {
                needs: needs[index].clone(),
                sees: visible_from(&needs, index),
                hosts: record.stage_hosts.get(index).map(|hosts| hosts.0.clone()).unwrap_or_default(),
                any: stage.any && !stage.hosts.is_empty(),
                is_hostless: stage.hosts.is_empty(),
                is_chosen_late: record.workflow.templates && stage.is_chosen_late(),
                ..plan(lists, &stage.batch, &stage.max_failures, &stage.budget)
            }
        };
        stages.iter().enumerate().map(of_stage).collect()
    }

    /// Whether it has the one lane 0, in place of a lane for each of its hosts.
    pub fn has_one_lane(&self) -> bool {
        self.any || self.is_hostless
    }

    /// How many lanes it has at most.
    pub fn max_lanes(&self) -> usize {
        if self.has_one_lane() { 1 } else { self.hosts.len() }
    }

    /// How many batches it has if all its hosts take part, and no budget makes them smaller.
    pub fn planned_batches(&self) -> Vec<Range<usize>> {
        let lanes = self.max_lanes();
        self.sizes.as_ref().map_or_else(|| std::iter::once(0..lanes).collect(), |sizes| sizes.bounds(lanes))
    }

    pub fn list(&self, phase: Phase) -> Range<u32> {
        match phase {
            Phase::Steps => self.steps.clone(),
            Phase::Rescue => self.rescue.clone(),
            Phase::Rollback => self.rollback.clone(),
            Phase::OnFailure | Phase::Always => 0..0,
        }
    }
}
