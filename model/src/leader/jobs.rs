//! Presents the runs to the scheduler as the owner of its jobs.

use serde_json::json;

use super::start_order::{host_in_scope, start_order};
use crate::catalog::Catalog;
use crate::context::{Blame, Culprit, LeaderContext};
use crate::fleet::Fleet;
use crate::job::{Clearance, JobChange, JobInfo, Jobs, QueuedJob};
use crate::limits::MAX_RECORDED_DENIALS;
use crate::link::Start;
use crate::records::{JobRecord, LateResult, RunPart};
use crate::run::{Authority, Effect, Execution, RunInput, Runs};
use crate::scheduler::JobOwner;
use crate::{Approval, Attempt, AttemptId, Claimant, Event, EventKind, HostName, JobKey, Refusal, RunId};

pub(super) struct RunJobs<'a> {
    pub runs: &'a mut Runs,
    pub catalog: &'a mut Catalog,
}

impl RunJobs<'_> {
    fn execution(&self, run: RunId) -> &Execution {
        self.runs.get(run).expect("a run outlives its jobs").execution()
    }
}

impl Jobs for RunJobs<'_> {
    fn job(&self, run: RunId, key: JobKey) -> Option<JobInfo<'_>> {
        self.runs.job(run, key)
    }

    fn claimant(&self, run: RunId) -> Option<Claimant> {
        self.runs.claimant(run)
    }

    fn approval(&self, run: RunId, index: u32) -> Option<&Approval> {
        self.runs.approval(run, index)
    }
}

impl JobOwner for RunJobs<'_> {
    fn record_of(&self, run: RunId, key: JobKey) -> JobRecord {
        self.execution(run).record_of(key)
    }

    fn check_run(&self, run: RunId) -> Result<(), Refusal> {
        self.catalog.users.check_not_revoked(self.execution(run).record())
    }

    fn record_denial(
        &mut self,
        cx: &mut LeaderContext,
        run: RunId,
        key: JobKey,
        host: Option<&HostName>,
        reason: &str,
    ) {
        if self.runs.count_denial(run) > MAX_RECORDED_DENIALS {
            return;
        }
        let execution = self.execution(run);
        let (record, step, host) =
            (execution.record(), &execution.definition(key.step).id, host.or(execution.host_of(key)));
        let data = json!({"call": "start", "reason": reason, "run": run, "step": step, "host": host});
        let event = Event::new(EventKind::AuditDenied, &record.user, format!("user/{}", record.user)).data(data);
        // The depth ends the loop of a rule that reacts to denials, and whose own jobs are denied.
        cx.event(Event { depth: record.depth, ..event });
    }

    fn attempts_to_undo(&self, cx: &LeaderContext, run: RunId, key: JobKey) -> Vec<AttemptId> {
        self.execution(run).attempts_to_undo(key, &cx.meter)
    }

    /// Any number of runs may have kept the attempt, so each stores the result in a transition of its own.
    fn late_result(&mut self, cx: &mut LeaderContext, fleet: &Fleet, late: &LateResult) {
        for run in self.runs.awaiting_result(late.attempt) {
            let input = RunInput::Learned(Box::new(RunPart::Late(late.clone())));
            cx.on_behalf_of(Culprit::Run(run), |cx| self.runs.handle(cx, fleet, self.catalog, run, input));
            cx.seal();
        }
    }

    fn is_wanted(&self, cx: &LeaderContext, fleet: &Fleet, run: RunId, key: JobKey) -> Result<bool, Refusal> {
        let execution = self.execution(run);
        execution.is_wanted(key, host_in_scope(fleet, execution, key, None), &cx.meter)
    }

    fn clear_for(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        run: RunId,
        key: JobKey,
        host: &HostName,
    ) -> Clearance {
        let authority = Authority { cx, fleet, policies: &self.catalog.policies };
        self.execution(run).clearance(authority, key, host).unwrap_or_else(|requests| {
            let first = requests[0].index;
            self.runs.handle(cx, fleet, self.catalog, run, RunInput::Ask(requests));
            Clearance::Pending(first)
        })
    }

    fn start_order(&self, cx: &LeaderContext, fleet: &Fleet, attempt: &Attempt) -> Result<Box<Start>, Refusal> {
        start_order(cx, fleet, self.catalog, self.execution(attempt.id.run), attempt)
    }

    fn job_changed(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        record: JobRecord,
        change: JobChange,
    ) -> Option<QueuedJob> {
        let mut effects =
            self.runs.handle(cx, fleet, self.catalog, record.job.run, RunInput::JobChanged(Box::new(record), change));
        match (effects.pop(), effects.is_empty()) {
            (None, _) => None,
            (Some(Effect::Enqueue(next)), true) => Some(next),
            (other, _) => unreachable!("a job's change queues at most its lane's next job, but gave {other:?}"),
        }
    }
}
