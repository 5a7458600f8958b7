//! Checks how a workflow's stages fit together, and what each list of steps may hold.

use std::collections::HashMap;

use super::{clipped, ensure};
use crate::limits::{MAX_ARTIFACTS, MAX_NEEDS, MAX_STAGES};
use crate::syntax::{Amount, Batches, Target, check_name};
use crate::template::{is_template, mentions};
use crate::{Action, Phase, Refusal, Stage, Step, Workflow};

/// Where a step stands in its workflow.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub step: &'a Step,
    pub stage: Option<usize>,
    pub phase: Phase,
}

impl Workflow {
    /// Names the stages that have no id, and gives each the workflow's settings where it has none of its own.
    pub(super) fn fill_in_stages(&mut self) {
        for (index, stage) in self.stages.iter_mut().enumerate() {
            if stage.id.is_empty() {
                stage.id = format!("stage-{}", index + 1);
            }
            // With the workflow's hosts would come its batches, and a stage that only waits would wait once for each.
            if stage.hosts.is_empty() && !stage.uses_hosts() {
                continue;
            }
            let is_batchable = !stage.any && !stage.steps.iter().all(|step| step.any);
            let defaults = [
                Some((&mut stage.hosts, &self.hosts)),
                Some((&mut stage.max_failures, &self.max_failures)),
                Some((&mut stage.budget, &self.budget)),
                is_batchable.then_some((&mut stage.batch, &self.batch)),
            ];
            for (own, default) in defaults.into_iter().flatten().filter(|(own, _)| own.is_empty()) {
                own.clone_from(default);
            }
            stage.skip_offline.get_or_insert(self.skip_offline);
        }
    }

    pub(super) fn check_stages(&self) -> Result<(), Refusal> {
        let has_own_steps = [&self.steps, &self.rescue, &self.rollback].iter().any(|steps| !steps.is_empty());
        ensure(self.stages.is_empty() || !has_own_steps, || {
            "a workflow with `stages` has its `steps`, `rescue` and `rollback` inside those".into()
        })?;
        for (index, stage) in self.stages.iter().enumerate() {
            let check = || {
                self.check_stage(index)?;
                ensure(!stage.steps.is_empty(), || "it has no steps".into())?;
                ensure(!stage.hosts.is_empty() || !stage.uses_hosts(), || {
                    "it has no `hosts`, and nor has the workflow".into()
                })?;
                check_batching(&stage.steps, stage.any, &stage.batch, &stage.budget)
            };
            check().map_err(|refusal| Refusal::invalid(format!("stage {}: {refusal}", clipped(&stage.id, 128))))?;
        }
        Ok(())
    }

    /// Checks a stage's own keys against the stages before it. Its steps need not have been read yet.
    #[doc(hidden)]
    pub fn check_stage(&self, index: usize) -> Result<(), Refusal> {
        // Every field is named, so that a new one does not compile until it is decided what its limits are.
        let Stage {
            id,
            needs,
            hosts,
            within,
            any,
            when,
            batch,
            max_failures,
            budget,
            skip_offline: _,
            // These are checked step by step.
            steps: _,
            rescue: _,
            rollback: _,
        } = &self.stages[index];
        ensure(index < MAX_STAGES, || format!("a workflow may have {MAX_STAGES} stages"))?;
        let earlier = &self.stages[..index];
        if !id.is_empty() {
            check_name("stage id", id)?;
            ensure(earlier.iter().all(|other| other.id != *id), || format!("two stages have the id {id}"))?;
        }
        let count: usize = self.stages[..=index].iter().flat_map(|stage| &stage.needs).map(Vec::len).sum();
        ensure(count <= MAX_NEEDS, || format!("the stages may name {MAX_NEEDS} others in `needs`, all together"))?;
        for needed in needs.iter().flatten() {
            let is_earlier = earlier.iter().enumerate().any(|(index, other)| other.is_called(index, needed));
            ensure(is_earlier, || {
                format!("`needs` names `{}`, which is not a stage before this one", clipped(needed, 128))
            })?;
        }
        let is_chosen_late = self.templates && self.stages[index].is_chosen_late();
        ensure(!is_chosen_late || !within.is_empty(), || {
            "`hosts` reads an earlier step's result, so `within` must say which hosts it may name".into()
        })?;
        let ends = [hosts.split('{').next(), hosts.rsplit('}').next()];
        ensure(!is_chosen_late || !ends.iter().flatten().any(|text| text.contains(['=', '&', '!', '*', '('])), || {
            "`hosts` reads an earlier step's result, so it must give plain names; put the rest of the target in `within`".into()
        })?;
        ensure(self.templates || when.is_empty(), || "`when` needs `templates`".into())?;
        ensure(!any || batch.is_empty(), || NOTHING_TO_BATCH.into())?;
        // A template is checked once it has been expanded.
        let given = |text: &String| !(text.is_empty() || self.templates && is_template(text));
        for target in [hosts, within].into_iter().filter(|text| given(text)) {
            target.parse::<Target>()?;
        }
        if given(batch) {
            batch.parse::<Batches>()?;
        }
        if given(max_failures) {
            max_failures.parse::<Amount>()?;
        }
        if given(budget) {
            check_name("budget", budget)?;
        }
        Ok(())
    }

    /// Checks that a step may stand where it does. The steps after it need not have been read yet.
    #[doc(hidden)]
    pub fn check_step_at(&self, index: usize) -> Result<(), Refusal> {
        self.locations().nth(index).map_or(Ok(()), |location| self.check_location(index, location))
    }

    pub(super) fn check_location(&self, index: usize, location: Location) -> Result<(), Refusal> {
        let Location { step, stage, phase } = location;
        ensure(phase == Phase::Steps || step.approvers().is_none(), || {
            format!("`approve` cannot be in `{phase}`; an approval of the run covers its rescue, rollback and clean-up")
        })?;
        let is_for_batch = step.any || !step.hosts.is_empty() || step.is_wait();
        ensure(phase != Phase::Rescue || !is_for_batch, || {
            "a `rescue` step is for the one host that failed, so it cannot have `hosts`, `any`, `wait` or `playbook`"
                .into()
        })?;
        ensure(!step.is_playbook() || !stage.is_some_and(|stage| self.stages[stage].any), || {
            "a playbook is for all the hosts of a batch, so it cannot be in a stage with `any`".into()
        })?;
        if let Some(stage) = stage.map(|stage| &self.stages[stage]).filter(|stage| stage.any)
            && !step.delegate.is_empty()
        {
            // Other lists run only for a host that the stage has.
            let earlier = stage.steps.iter().take_while(|other| !std::ptr::eq(*other, step));
            let has_host = earlier
                .filter(|other| other.uses_stage_hosts() && other.delegate.is_empty())
                .any(|other| phase != Phase::Steps || other.when.is_empty() && other.items_from.is_empty());
            ensure(has_host, || {
                "a stage with `any` has no host until a step has run there, so `delegate` must come after one that has no `when`"
                    .into()
            })?;
        }
        let saved = || {
            self.locations().take(index).filter_map(|earlier| match &earlier.step.action {
                Action::Save(save) => Some((save.name.as_str(), earlier.stage)),
                _ => None,
            })
        };
        match (&step.action, step.action.artifact()) {
            (Action::Save(save), _) => {
                ensure(phase == Phase::Steps, || format!("`save` belongs in `steps`, and not in `{phase}`"))?;
                ensure(saved().all(|(name, _)| name != save.name), || {
                    format!("two steps save the artifact {}", clipped(&save.name, 128))
                })?;
                ensure(saved().count() < MAX_ARTIFACTS, || format!("a workflow may save {MAX_ARTIFACTS} artifacts"))
            }
            (_, Some(artifact)) => {
                let name = clipped(artifact, 128);
                let Some((_, source)) = saved().find(|(saved, _)| *saved == artifact) else {
                    return Err(Refusal::invalid(format!("no step before this one saves the artifact {name}")));
                };
                let Some((source, own)) = source.zip(stage) else { return Ok(()) };
                ensure(self.visible_stages(own)[source], || {
                    format!(
                        "the artifact {name} is from stage {}, which this stage does not need",
                        self.stages[source].id
                    )
                })
            }
            _ => Ok(()),
        }
    }

    /// Every step with its place, in the order of [`Workflow::all_steps`].
    #[doc(hidden)]
    pub fn locations(&self) -> impl Iterator<Item = Location<'_>> + Clone {
        self.step_lists()
            .flat_map(|(stage, phase, steps)| steps.iter().map(move |step| Location { step, stage, phase }))
    }

    /// For each of the first `count` stages, the indexes of those that it follows directly.
    #[doc(hidden)]
    pub fn needs(&self, count: usize) -> Vec<Vec<u32>> {
        let (mut indexes, mut all) = (HashMap::new(), Vec::new());
        for (index, stage) in self.stages.iter().take(count).enumerate() {
            let mut needs: Vec<u32> = match &stage.needs {
                Some(names) => names.iter().filter_map(|name| indexes.get(name)).copied().collect(),
                None => (index as u32).checked_sub(1).into_iter().collect(),
            };
            needs.sort_unstable();
            needs.dedup();
            all.push(needs);
            indexes.insert(stage.label(index), index as u32);
        }
        all
    }

    /// For each stage up to this one, whether it is this one or is needed by it, directly or not.
    pub(crate) fn visible_stages(&self, stage: usize) -> Vec<bool> {
        visible_from(&self.needs(stage + 1), stage)
    }
}

impl Stage {
    /// Whether its hosts depend on earlier steps' results, and so are chosen when it starts.
    #[doc(hidden)]
    pub fn is_chosen_late(&self) -> bool {
        is_template(&self.hosts) && mentions(&self.hosts, "steps")
    }

    /// Its id, or the one that it will be given.
    pub(crate) fn label(&self, index: usize) -> String {
        if self.id.is_empty() { format!("stage-{}", index + 1) } else { self.id.clone() }
    }

    fn is_called(&self, index: usize, name: &str) -> bool {
        if self.id.is_empty() { self.label(index) == name } else { self.id == name }
    }

    fn uses_hosts(&self) -> bool {
        self.steps.iter().chain(&self.rescue).chain(&self.rollback).any(Step::uses_stage_hosts)
    }
}

const NOTHING_TO_BATCH: &str = "`any` runs on one host, so there is nothing to batch; give one of `any` and `batch`";

/// Refuses batches for steps that each run on any one host, since those would run again for every batch.
pub(super) fn check_batching(steps: &[Step], is_on_one_host: bool, batch: &str, budget: &str) -> Result<(), Refusal> {
    if is_on_one_host || !steps.iter().all(|step| step.any) {
        return Ok(());
    }
    ensure(batch.is_empty(), || NOTHING_TO_BATCH.into())?;
    ensure(budget.is_empty(), || {
        "a budget makes batches, and a step with `any` would run again for each; leave one out, or use a stage with `any`".into()
    })
}

/// `Workflow::visible_stages`, from what [`Workflow::needs`] has found.
pub fn visible_from(needs: &[Vec<u32>], stage: usize) -> Vec<bool> {
    let mut visible = vec![false; stage + 1];
    visible[stage] = true;
    for index in (0..=stage).rev() {
        if visible[index] {
            needs[index].iter().for_each(|needed| visible[*needed as usize] = true);
        }
    }
    visible
}
