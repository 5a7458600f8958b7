//! Runs: what each has done so far, and what it does next.
//!
//! An [`Execution`] is a run's records and all that follows from them, and is also how history is read. A `RunMachine`
//! moves one live execution on. `Runs` holds every run that is in the store.

mod approvals;
mod batches;
mod counts;
mod execution;
mod finished;
mod kept;
mod listeners;
mod machine;
mod plays;
mod progress;
mod results;
mod retry;
mod sequel;
mod stage;
mod summary;
#[cfg(test)]
mod template_tests;
mod templates;
#[cfg(test)]
mod tests;
mod tracing;
mod write_off;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use self::approvals::{Authority, steps_asking_by_batch};
pub use self::execution::Execution;
pub(crate) use self::execution::StoredRun;
pub use self::finished::Backlog;
use self::finished::Finished;
use self::listeners::Listeners;
use self::machine::Surroundings;
pub(crate) use self::machine::{Effect, Gate, RunInput, RunMachine};
pub(crate) use self::progress::Track;
pub use self::retry::Retry;
pub use self::sequel::Aftermath;
pub(crate) use self::write_off::{hosts_left_half_done, write_off_job, write_off_run};
use crate::catalog::Catalog;
use crate::context::LeaderContext;
use crate::fleet::Fleet;
use crate::job::{JobChange, JobInfo, Jobs};
use crate::limits::{MAX_CALLER_RUNS, MAX_LIVE_RUNS, MAX_PACKED_HOSTS_BYTES};
use crate::plan::ExecutionPlan;
use crate::records::{LastRun, Progress, Record, RunRecord, Stop, StopKind};
use crate::request::Origin;
use crate::syntax::format_size;
use crate::trace::TraceContext;
use crate::{
    Approval, AttemptId, Claimant, Event, EventKind, JobKey, Phase, Refusal, RefusalKind, Run, RunId, RunState, Step,
    audit,
};

/// The runs that are in the store: the live ones, and those that have ended and are not archived yet.
#[derive(Default)]
pub(crate) struct Runs {
    live: BTreeMap<RunId, RunMachine>,
    /// The live runs of each schedule and rule that has any.
    by_origin: BTreeMap<Origin, BTreeSet<RunId>>,
    /// How many live runs of runbooks each user has started by hand.
    by_caller: BTreeMap<String, usize>,
    finished: Finished,
    /// Pairs of a run and a live run that waits for it. The first stays in the store until the second has seen it end.
    awaited: BTreeSet<(RunId, RunId)>,
    /// Pairs of a run and a live child that is cancelled with it.
    bound: BTreeSet<(RunId, RunId)>,
    /// Pairs of a lost attempt and a live run that has kept it from an earlier run, and may have to roll it back.
    heirs: BTreeSet<(AttemptId, RunId)>,
    /// The live runs that have a pending request for approval.
    asking: BTreeSet<RunId>,
    /// The [`RunRecord::packed_bytes`] of each run in the store that has any. A new leader reads finished runs too.
    packed: BTreeMap<RunId, usize>,
    pub listeners: Listeners,
    /// Why nothing more can be stored.
    full: Option<String>,
}

impl Runs {
    /// Gives a compiled run its id, and stores it. `after` is the run that it follows, as its submitter found it.
    /// The caller must then give it [`RunInput::Resume`].
    pub fn create(
        &mut self,
        cx: &mut LeaderContext,
        (mut record, plan): (RunRecord, ExecutionPlan),
        after: Option<(RunId, RunState)>,
        trace: Option<TraceContext>,
    ) -> RunId {
        let mut stop = None;
        // A run that has left the store cannot be waited for, so its outcome is taken now.
        if let Some((awaited, state)) = after.filter(|(awaited, _)| self.state_of(*awaited).is_none()) {
            record.after = None;
            stop = (state != RunState::Succeeded).then(|| Stop::after(awaited, state));
        }
        // A job that is being killed may submit one more child, which its parent's cancel has missed. A session ends with
        // its client anyway.
        if let Some(parent) = record.parent.filter(|parent| record.with_parent && self.is_cancelled(*parent))
            && !record.workflow.all_steps().any(Step::is_ssh)
        {
            stop = Some(Stop { reason: format!("its parent, run {parent}, was cancelled"), ..Default::default() });
        }
        tracing::begin(cx, &mut record, trace);
        let id = cx.next_run_id();
        record.id = id;
        self.note_packed(&record);
        let (source, details) = (plan.origin.source(&record.user), crate::audit::of_run(&record));
        let is_manual = plan.origin == Origin::User;
        let mut execution = Execution::with_plan(record, plan);
        execution.progress.stop = stop;
        let submitted = audit::with_details(cx, execution.event(EventKind::RunSubmitted, &source), details);
        execution.record.first_event = cx.head().event + 1;

        let run = self.insert(execution);
        let record = run.execution().record();
        if is_manual && record.mandate.play.is_none() {
            let is_session = record.workflow.all_steps().any(Step::is_ssh);
            let user = if is_session { LastRun::sessions_of(&record.user) } else { record.user.clone() };
            cx.put(Record::LastRun(LastRun { user, run: id }));
        }
        cx.put(Record::Run(Box::new(record.clone())));
        run.save_progress(cx);
        cx.event(submitted);
        if !record.workflow.override_reason.is_empty() {
            let data = serde_json::json!({"run": id, "reason": record.workflow.override_reason});
            cx.event(Event::new(EventKind::PolicyOverridden, id, source).data(data));
        }
        id
    }

    /// Takes in a stored run. If it is live, the caller must then give it [`RunInput::Resume`].
    pub fn load(&mut self, mut stored: StoredRun) {
        self.note_packed(&stored.record);
        match stored.progress.finished.take() {
            Some(summary) => self.finished.insert(summary, &stored.record, stored.jobs.len()),
            None => _ = self.insert(stored.into()),
        }
    }

    /// Gives a live run an input, and returns what must follow. Any other run ignores it.
    pub fn handle(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        catalog: &mut Catalog,
        id: RunId,
        input: RunInput,
    ) -> Vec<Effect> {
        let after = self.live.get(&id).and_then(|run| run.execution().record.after);
        let awaited = after.and_then(|awaited| self.state_of(awaited));
        let Some(run) = self.live.get_mut(&id) else { return Vec::new() };
        if let RunInput::JobChanged(record, JobChange::Retrying | JobChange::Finished) = &input
            && run.execution().is_play(record.job.key.step)
        {
            // Its sessions must end with it.
            for child in paired_with(&self.bound, id) {
                cx.meter.charge(1);
                cx.ready.advance(child);
            }
        }
        let effects = run.handle(cx, Surroundings { awaited, fleet, catalog, listeners: &mut self.listeners }, input);
        let Progress { cleared, finished, asking_since, .. } = &run.execution().progress;
        if asking_since.is_some() {
            self.asking.insert(id);
        } else if !run.execution().approvals().is_empty() {
            self.asking.remove(&id);
        }
        if let Some(after) = after.filter(|_| cleared.is_some() || finished.is_some()) {
            self.awaited.remove(&(after, id));
        }
        effects
    }

    /// Follows [`Effect::Finished`]: lets the runs that wait for this one go on, and returns what had started it.
    pub fn retire(&mut self, cx: &mut LeaderContext, id: RunId) -> Option<Origin> {
        let run = self.live.remove(&id)?;
        let execution = run.execution();
        for follower in self.followers(id) {
            cx.ready.advance(follower);
        }
        if let Some(parent) = execution.record.parent {
            self.bound.remove(&(parent, id));
        }
        for attempt in execution.kept_lost_attempts() {
            self.heirs.remove(&(attempt, id));
        }
        let origin = &execution.plan.origin;
        if let Some(runs) = self.by_origin.get_mut(origin) {
            runs.remove(&id);
            if runs.is_empty() {
                self.by_origin.remove(origin);
            }
        }
        if let Some(caller) = execution.record.caller()
            && let Some(count) = self.by_caller.get_mut(caller)
        {
            *count -= 1;
            if *count == 0 {
                self.by_caller.remove(caller);
            }
        }
        self.finished.insert(execution.summary(), &execution.record, execution.stored_count());
        Some(origin.clone())
    }

    /// The wall clock has stepped, so the runs that wait for a window must look at it again.
    pub fn recheck_windows(&self, cx: &mut LeaderContext) {
        for (id, run) in &self.live {
            if run.gates().any(|(_, gate)| matches!(gate, Gate::Window(_))) {
                cx.ready.advance(*id);
            }
        }
    }

    /// The live runs after this one that have a pending request for approval, oldest first.
    pub fn asking_after(&self, id: RunId) -> impl Iterator<Item = &RunMachine> {
        self.asking.range((std::ops::Bound::Excluded(id), std::ops::Bound::Unbounded)).filter_map(|id| self.get(*id))
    }

    /// A policy or a host has changed, so the runs that wait for a policy's approval must look at it again.
    pub fn recheck_policies(&self, cx: &mut LeaderContext) {
        cx.meter.charge(self.asking.len() as u64);
        for execution in self.asking_after(RunId::default()).map(RunMachine::execution) {
            if execution.pending_approvals().any(|record| record.approval.kind == crate::ApprovalKind::Policy) {
                cx.ready.advance(execution.record.id);
            }
        }
    }

    /// A controller may have gone, so the sessions that wait for approval must look for theirs.
    pub fn recheck_sessions(&self, cx: &mut LeaderContext) {
        cx.meter.charge(self.asking.len() as u64);
        let records = self.asking_after(RunId::default()).map(|run| run.execution().record());
        records.filter(|record| record.attendant.is_some()).for_each(|record| cx.ready.advance(record.id));
    }

    /// The live runs that a cancel of this one cancels too, each before its own children.
    pub fn dependants(&self, id: RunId) -> Vec<RunId> {
        let (mut all, mut next) = (vec![id], 0);
        while let Some(parent) = all.get(next).copied() {
            // A child is always the later run, unless a restore has given out a number again.
            all.extend(paired_with(&self.bound, parent).filter(|child| *child > parent));
            next += 1;
        }
        all.split_off(1)
    }

    /// The live runs that need to know how a lost attempt has ended.
    pub fn awaiting_result(&self, attempt: AttemptId) -> Vec<RunId> {
        let runs = std::iter::once(attempt.run).chain(paired_with(&self.heirs, attempt));
        runs.filter(|run| self.get(*run).is_some_and(|run| run.execution().may_undo(attempt))).collect()
    }

    /// Counts a job that was denied at its start, and returns how many of this run's have been.
    pub fn count_denial(&mut self, id: RunId) -> u32 {
        let Some(run) = self.live.get_mut(&id) else { return 0 };
        run.denials += 1;
        run.denials
    }

    pub fn set_full(&mut self, reason: Option<String>) {
        self.full = reason;
    }

    pub fn full(&self) -> Option<&str> {
        self.full.as_deref()
    }

    /// Refuses new runs and events while the store is full, or too many runs are live.
    pub fn check_room(&self) -> Result<(), Refusal> {
        let reason = match &self.full {
            Some(reason) => reason.clone(),
            None if self.live.len() < MAX_LIVE_RUNS => return Ok(()),
            None => format!("{MAX_LIVE_RUNS} runs are unfinished, which is the limit"),
        };
        Err(Refusal::new(RefusalKind::Full, reason))
    }

    /// Refuses a run whose compressed hosts would take the leader's memory far past what the store's size suggests.
    pub fn check_room_for_hosts(&self, record: &RunRecord) -> Result<(), Refusal> {
        if !record.packs_hosts || self.packed.values().sum::<usize>() + record.packed_bytes() <= MAX_PACKED_HOSTS_BYTES
        {
            return Ok(());
        }
        let (count, limit) = (self.packed.len(), format_size(MAX_PACKED_HOSTS_BYTES as u64));
        let reason = format!(
            "{count} runs with very long lists of hosts take all {limit} that such lists may have; wait for some, or \
             cancel them"
        );
        Err(Refusal::new(RefusalKind::Full, reason))
    }

    /// Refuses a viewer one more run of a runbook. They were trusted with that procedure, and not with the whole store.
    pub fn check_room_for_caller(&self, caller: &str) -> Result<(), Refusal> {
        if self.by_caller.get(caller).is_none_or(|count| *count < MAX_CALLER_RUNS) {
            return Ok(());
        }
        let reason = format!(
            "user {caller} has {MAX_CALLER_RUNS} unfinished runs, which is the limit for a viewer; wait for some, or cancel them"
        );
        Err(Refusal::new(RefusalKind::Full, reason))
    }

    /// A live run.
    pub fn get(&self, id: RunId) -> Option<&RunMachine> {
        self.live.get(&id)
    }

    /// The run of an attempt, if that is running a playbook.
    pub fn running_play(&self, attempt: AttemptId) -> Option<&Execution> {
        self.get(attempt.run).map(RunMachine::execution).filter(|run| run.running_play(attempt).is_some())
    }

    /// The live runs with these ids, oldest first.
    pub fn live(&self, ids: impl std::ops::RangeBounds<RunId>) -> impl DoubleEndedIterator<Item = &RunMachine> {
        self.live.range(ids).map(|(_, run)| run)
    }

    pub fn live_count(&self) -> usize {
        self.live.len()
    }

    /// The live runs of a schedule or a rule, if it has any.
    pub fn started_by(&self, origin: &Origin) -> Option<&BTreeSet<RunId>> {
        self.by_origin.get(origin)
    }

    /// A run that has ended, and is still in the store.
    pub fn finished(&self, id: RunId) -> Option<&Run> {
        self.finished.get(id)
    }

    /// The state of a run that is in the store.
    pub fn state_of(&self, id: RunId) -> Option<RunState> {
        self.get(id).map(|run| run.execution().state()).or_else(|| Some(self.finished(id)?.state))
    }

    /// How many rules led to a run that is in the store.
    pub fn depth_of(&self, id: RunId) -> Option<u32> {
        self.get(id).map(|run| run.execution().record.depth).or_else(|| Some(self.finished(id)?.depth))
    }

    /// The size of its indexes that are not counts of runs.
    pub fn index_len(&self) -> usize {
        self.awaited.len()
            + self.by_origin.len()
            + self.by_caller.len()
            + self.bound.len()
            + self.heirs.len()
            + self.listeners.len()
            + self.asking.len()
            + self.packed.len()
    }

    fn note_packed(&mut self, record: &RunRecord) {
        self.packed.extend(record.packs_hosts.then(|| (record.id, record.packed_bytes())));
    }

    fn insert(&mut self, execution: Execution) -> &RunMachine {
        let id = execution.record.id;
        if let Some(awaited) = execution.record.after.filter(|_| execution.progress.cleared.is_none()) {
            self.awaited.insert((awaited, id));
        }
        if let Some(parent) = execution.record.parent.filter(|_| execution.record.with_parent) {
            self.bound.insert((parent, id));
        }
        self.heirs.extend(execution.kept_lost_attempts().map(|attempt| (attempt, id)));
        if execution.plan.origin != Origin::User {
            self.by_origin.entry(execution.plan.origin.clone()).or_default().insert(id);
        }
        if let Some(caller) = execution.record.caller() {
            *self.by_caller.entry(caller.to_owned()).or_default() += 1;
        }
        self.live.entry(id).insert_entry(RunMachine::new(execution)).into_mut()
    }

    /// The live runs that wait for this one.
    fn followers(&self, id: RunId) -> impl Iterator<Item = RunId> {
        paired_with(&self.awaited, id)
    }

    /// Whether a run has been cancelled, and has no job that would run in spite of that.
    fn is_cancelled(&self, id: RunId) -> bool {
        let Some(run) = self.get(id).map(RunMachine::execution) else {
            return self.finished(id).is_some_and(|run| run.state == RunState::Cancelled);
        };
        run.abort().is_some_and(|stop| stop.kind == StopKind::Cancel)
            && run.live_parts().all(|(phase, _)| phase == Phase::Steps)
    }
}

/// The runs that a set pairs with `first`.
fn paired_with<T: Copy + Ord>(pairs: &BTreeSet<(T, RunId)>, first: T) -> impl Iterator<Item = RunId> {
    pairs.range((first, RunId::default())..).take_while(move |(other, _)| *other == first).map(|(_, run)| *run)
}

impl Jobs for Runs {
    fn job(&self, run: RunId, key: JobKey) -> Option<JobInfo<'_>> {
        Some(self.get(run)?.execution().job_info(key))
    }

    fn approval(&self, run: RunId, index: u32) -> Option<&Approval> {
        Some(&self.get(run)?.execution().approvals().get(index as usize)?.approval)
    }

    fn claimant(&self, run: RunId) -> Option<Claimant> {
        let execution = self.get(run)?.execution();
        Some(match execution.running().next() {
            Some(attempt) => crate::waits::claimant(attempt),
            None => Claimant { run, since: execution.record.submitted_at, ..Default::default() },
        })
    }
}
