//! Retries and rollbacks of finished runs, which a controller works out from the store before it asks the leader.

use std::collections::BTreeSet;
use std::sync::Arc;

use leasehand_model::records::Record;
use leasehand_model::run::Aftermath;
use leasehand_model::{EventKind, Phase, Refusal, RunId};

use super::{Answer, Call, World};

#[derive(Clone, Copy, Debug)]
pub enum Sequel {
    Retry,
    Resume,
    Rollback,
    /// Of one stage.
    RollbackOf(&'static str),
}

impl World {
    /// The call that submits it, under a name of its own.
    pub fn prepare(&self, run: RunId, sequel: Sequel) -> Result<Call, Refusal> {
        let execution = self.store.execution(run).ok_or_else(|| Refusal::not_found("a restore has undone the run"))?;
        let late = self.store.records.values().filter_map(|record| match record {
            Record::Late(late) => Some((late.attempt, late.outcome.clone())),
            _ => None,
        });
        let submitted = self.events(EventKind::RunSubmitted).filter_map(|event| event.run.as_ref());
        let rollbacks = submitted.filter(|other| other.rolls_back == Some(execution.rollback_origin()));
        let rollbacks = rollbacks.filter_map(|other| self.store.execution(other.id)).map(Arc::new).collect();
        let (mut family, mut successors) = (vec![execution.rollback_origin()], Vec::new());
        for other in self.events(EventKind::RunSubmitted).filter_map(|event| event.run.as_ref()) {
            let source = other.resumes.or(other.rolls_back.filter(|id| *id != family[0]));
            if source.is_some_and(|source| family.contains(&source)) {
                family.push(other.id);
                successors.extend(self.store.execution(other.id).map(|other| other.summary()));
            }
        }
        let aftermath = Aftermath { late: late.collect(), rollbacks, successors };
        let mut submission = match sequel {
            Sequel::Retry => execution.retry(false, &aftermath)?.submission,
            Sequel::Resume => execution.retry(true, &aftermath)?.submission,
            Sequel::Rollback => execution.rollback(&[], &aftermath)?,
            Sequel::RollbackOf(stage) => execution.rollback(&[stage.into()], &aftermath)?,
        };
        submission.workflow.name = format!("request-1-{}", self.client_calls.len());
        Ok(Call::SubmitPrepared(Box::new(submission)))
    }

    #[track_caller]
    pub fn follow_up(&mut self, run: RunId, sequel: Sequel) -> RunId {
        let answer = self.call(self.prepare(run, sequel).expect("the run has something left to do"));
        let Answer::Submitted(run) = answer else { panic!("{answer:?}") };
        run
    }

    /// No rollback job starts on a host while a process of the stage that it undoes is alive there.
    pub(super) fn audit_rollbacks(&mut self) {
        let history = &self.ctx.history;
        if !self
            .events(EventKind::JobStarted)
            .any(|event| event.job.as_ref().is_some_and(|job| job.phase == Phase::Rollback))
        {
            return;
        }
        let runs = Vec::from_iter(self.events(EventKind::RunSubmitted).filter_map(|event| event.run.as_ref()));
        let started = self.events(EventKind::JobStarted).filter_map(|event| event.job.as_ref());
        let own = started.filter(|job| job.host.as_ref() == Some(&job.attempts[0].host));
        let own = own.filter(|job| self.is_for_each_host(job.run, job.key.step));
        let process =
            |job: &leasehand_model::Job| history.processes.iter().find(|one| one.fence == job.attempts[0].fence);
        let own = Vec::from_iter(own.filter_map(|job| Some((job, process(job)?))));
        // A clone has another boot, and answers for a machine that it is not.
        let cloned = BTreeSet::from_iter(self.clones.iter().map(|(host, ..)| host));
        let mut problems = Vec::new();
        for (undoing, process) in own.iter().filter(|(job, _)| job.phase == Phase::Rollback) {
            let origin =
                runs.iter().find(|run| run.id == undoing.run).and_then(|run| run.rolls_back).unwrap_or(undoing.run);
            let undone = own
                .iter()
                .filter(|(job, _)| (job.run, &job.stage, &job.host) == (origin, &undoing.stage, &undoing.host));
            for (job, earlier) in undone.filter(|(job, _)| matches!(job.phase, Phase::Steps | Phase::Rescue)) {
                let is_alive = earlier.ended.is_none_or(|ended| ended > process.started);
                if is_alive && history.restores.is_empty() && !cloned.contains(&process.host) {
                    problems
                        .push(format!("{} ran beside {}, which it undoes", undoing.attempts[0].id, job.attempts[0].id));
                }
            }
        }
        self.ctx.problems.extend(problems);
    }

    fn is_for_each_host(&self, run: RunId, step: u32) -> bool {
        let workflow = self.ctx.history.log.iter().find_map(|logged| {
            logged.event.audit.as_ref().filter(|_| logged.event.run_id() == Some(run))?.workflow.as_ref()
        });
        let step = workflow.and_then(|workflow| workflow.all_steps().nth(step as usize));
        step.is_some_and(|step| step.hosts.is_empty() && !step.any)
    }
}
