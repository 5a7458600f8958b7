//! Tells which artifacts a run cannot do without, when it resumes or rolls back another.

use super::Submission;
use crate::{Artifact, Phase, Step};

impl Submission {
    /// The artifacts of an earlier run that some step of the new one may need.
    pub fn needed_artifacts(&self) -> Vec<&Artifact> {
        let Some(kept) = self.sequel.as_ref().map(|sequel| &sequel.kept) else { return Vec::new() };
        let may_run = |stage: Option<usize>, phase| match kept.rolls_back {
            true => phase == Phase::Rollback,
            false => !stage.and_then(|stage| kept.stages.get(stage)).is_some_and(|stage| stage.is_done),
        };
        let lists = self.workflow.step_lists().filter(|(stage, phase, _)| may_run(*stage, *phase));
        let steps: Vec<_> = lists.flat_map(|(.., steps)| steps).collect();
        let needs = |step: &Step, name: &str| step.action.artifact() == Some(name);
        kept.artifacts.iter().filter(|artifact| steps.iter().any(|step| needs(step, &artifact.name))).collect()
    }
}
