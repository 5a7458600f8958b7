//! Starts a stage, takes it through its batches, and ends it.

use super::{Gate, MAX_PASSES, Turn};
use crate::admission::{clipped, ensure};
use crate::catalog::Claim;
use crate::context::cost;
use crate::fleet::{Connection, HostEntry};
use crate::records::{FixedBatch, Lanes, Roster, RunPart, Stop, StopKind};
use crate::run::Execution;
use crate::run::progress::Cursor;
use crate::syntax::Target;
use crate::{EventKind, HostName, JobKey, Phase, Refusal, StageState};

/// A stage's reason. The progress of a run holds one for each of its stages.
pub(super) const MAX_STAGE_REASON_BYTES: usize = 300;

impl Turn<'_> {
    /// Takes up what an earlier leader has left under way.
    pub(super) fn resume_stage(&mut self, stage: u32) {
        let execution = &self.run.execution;
        let (progress, state) = (execution.stage_progress(stage), execution.stage(stage));
        if progress.is_over() || progress.state == StageState::Pending {
            return;
        }
        let Cursor { batch, opened, .. } = execution.cursor(Some(stage));
        if progress.is_rolling_back() {
            self.hold(stage, Phase::Rollback, batch);
        } else {
            let dropped = state.steps.dropped.iter().filter(|lane| state.batch_of.get(lane) == Some(&batch));
            let (dropped, is_fixed) = (Vec::from_iter(dropped.copied()), state.batching.is_fixed(batch));
            dropped.into_iter().for_each(|lane| self.start_rescue(stage, batch, lane));
            if is_fixed {
                self.hold(stage, Phase::Steps, batch);
            }
        }
        if opened.is_some() {
            self.open_lanes(Some(stage));
        }
    }

    /// Moves a stage on as far as it can go.
    pub(super) fn advance_stage(&mut self, stage: u32) {
        self.cx.meter.charge(1);
        self.run.track_mut(Some(stage)).gate = None;
        loop {
            let progress = self.run.execution.stage_progress(stage);
            let has_moved = match progress.state {
                _ if progress.is_rolling_back() => self.advance_rollback(stage),
                StageState::Pending => self.start_stage(stage),
                StageState::Running => self.advance_batch(stage),
                _ => false,
            };
            if !has_moved {
                return;
            }
        }
    }

    /// A stage that can no longer succeed finishes its batch first, which may take long. No other may start meanwhile.
    pub(super) fn stop_if_a_stage_is_doomed(&mut self) {
        let execution = &self.run.execution;
        let is_doomed =
            |stage: &u32| execution.stage_progress(*stage).state == StageState::Running && execution.is_doomed(*stage);
        if let Some(stage) = execution.plan.stage_indexes().find(is_doomed).filter(|_| !execution.plan.is_plain) {
            self.stop_for(stage, &execution.failure_of(stage));
        }
    }

    /// Ends a stage's steps. If they did not succeed, its rollback begins.
    pub(super) fn end_stage(&mut self, stage: u32, state: StageState, reason: &str) {
        self.leave_budget_queue(stage);
        if state == StageState::Failed {
            self.stop_for(stage, reason);
        }
        let progress = &mut self.run.execution.progress.stages[stage as usize];
        progress.state = state;
        progress.reason = clipped(reason, MAX_STAGE_REASON_BYTES);
        progress.finished_at = Some(self.cx.now().wall);
        if matches!(state, StageState::Failed | StageState::Cancelled) && !self.run.execution.plan.is_rollback {
            self.begin_rollback(stage);
        }
        self.announce_stage(EventKind::StageFinished, stage);
    }

    pub(super) fn announce_stage(&mut self, kind: EventKind, stage: u32) {
        self.is_dirty = true;
        if self.run.execution.has_stages() || kind == EventKind::RollbackFinished {
            self.cx.event(self.run.execution.stage_event(kind, stage));
            self.seal();
        }
    }

    /// Counts the hosts of a batch against the stage's budget, whatever room that has.
    pub(super) fn hold(&mut self, stage: u32, phase: Phase, batch: u32) {
        let execution = &self.run.execution;
        if let Some(claim) = execution.claim(stage) {
            self.surroundings
                .catalog
                .budgets
                .hold(claim, execution.held_hosts(stage, phase, batch).map(|(_, host)| host));
        }
    }

    /// Tells the stage's budget what has become of the hosts of a batch.
    pub(super) fn settle(&mut self, stage: u32, phase: Phase, batch: u32) {
        if self.run.execution.claim(stage).is_none() {
            return;
        }
        // This may seal transitions.
        self.save();
        let execution = &self.run.execution;
        let Some(claim) = execution.claim(stage) else { return };
        let hosts = execution.held_hosts(stage, phase, batch);
        let fence = |lane| match phase {
            Phase::Rollback => u64::MAX,
            _ => execution.stage(stage).last_fence.get(&lane).copied().unwrap_or(0),
        };
        let outcomes = hosts.map(|(lane, host)| (host, execution.outcome_of(stage, phase, batch, lane), fence(lane)));
        self.surroundings.catalog.budgets.settle(self.cx, self.surroundings.fleet, claim, outcomes);
    }

    pub(super) fn leave_budget_queue(&mut self, stage: u32) {
        let ticket = self.run.track_mut(Some(stage)).ticket.take();
        let (Some(claim), budgets) = (self.run.execution.claim(stage), &mut self.surroundings.catalog.budgets) else {
            return;
        };
        match ticket {
            Some(ticket) => budgets.withdraw(self.cx, claim.budget, ticket),
            None => budgets.forget_if_idle(claim.budget),
        }
    }

    /// True unless the stage must stay pending.
    fn start_stage(&mut self, stage: u32) -> bool {
        let execution = &mut self.run.execution;
        if let Some(stop) = &execution.progress.stop {
            let reason = clipped(&format!("not reached: {}", stop.reason), MAX_STAGE_REASON_BYTES);
            let progress = &mut execution.progress.stages[stage as usize];
            (progress.state, progress.reason) = (StageState::Skipped, reason);
            self.announce_stage(EventKind::StageFinished, stage);
            return true;
        }
        let is_due =
            execution.plan.needs(stage).into_iter().all(|needed| execution.stage_progress(needed).is_satisfied());
        if !is_due || self.cx.config.safe_mode || self.passes >= MAX_PASSES {
            return false;
        }
        self.passes += 1;
        if let Some(kept) = execution.record.kept.as_ref().filter(|kept| kept.stages[stage as usize].is_done) {
            let (state, reason) = match kept.rolls_back {
                true => (StageState::Skipped, "this run rolls nothing of it back".to_owned()),
                false => (StageState::Succeeded, format!("done in run {}", kept.from)),
            };
            self.end_stage(stage, state, &reason);
            return true;
        }
        if let Some(gate) = self.check_pause_and_windows() {
            self.run.track_mut(Some(stage)).gate = Some(gate);
            return false;
        }
        match self.call_roll(stage) {
            Ok(true) => self.begin_stage(stage),
            Ok(false) => self.end_stage(stage, StageState::Skipped, "its `when` is false"),
            Err(refusal) => self.end_stage(stage, StageState::Failed, &refusal.message),
        }
        true
    }

    fn begin_stage(&mut self, stage: u32) {
        let progress = &mut self.run.execution.progress.stages[stage as usize];
        progress.state = StageState::Running;
        progress.started_at = Some(self.cx.now().wall);
        progress.last_event = self.cx.head().event;
        if self.run.execution.plan.is_rollback {
            self.begin_rollback(stage);
        }
        self.announce_stage(EventKind::StageStarted, stage);
    }

    /// Decides whether a stage runs, and which hosts take part in it.
    fn call_roll(&mut self, stage: u32) -> Result<bool, Refusal> {
        let (execution, meter) = (&self.run.execution, &self.cx.meter);
        let plan = execution.plan.stage(stage);
        if !execution.has_stages() || execution.plan.is_rollback {
            return Ok(true);
        }
        if !execution.is_stage_wanted(stage, meter)? {
            return Ok(false);
        }
        let dropped = execution.dropped_out();
        if plan.is_hostless || execution.stage(stage).host.is_some() || (dropped.is_empty() && !plan.is_chosen_late) {
            return Ok(true);
        }
        meter.charge(cost::HOST * (dropped.len() + plan.hosts.len()) as u64);
        let mut hosts = match plan.is_chosen_late {
            true => self.choose_hosts(stage).map_err(|refusal| Refusal::invalid(format!("hosts: {refusal}")))?,
            false => plan.hosts.clone(),
        };
        let done = execution.kept_stage(stage).filter(|_| !plan.any).map_or(&[][..], |kept| &kept.done.0);
        hosts.retain(|host| done.binary_search(host).is_err());
        let wanted = hosts.len();
        hosts.retain(|host| !dropped.contains(host));
        // To succeed on no host at all would let the stages that need this one go on without it.
        ensure(wanted == 0 || !hosts.is_empty(), || {
            "every one of its hosts has dropped out of an earlier stage".into()
        })?;
        let dropped_earlier = (wanted - hosts.len()) as u32;
        self.store_part(RunPart::Roster(Roster { stage, hosts: Lanes(hosts), dropped_earlier }));
        Ok(true)
    }

    /// The hosts that a stage's template names. It reads what hosts have said, so it may name only those that `within`
    /// matched at submission.
    fn choose_hosts(&self, stage: u32) -> Result<Vec<u32>, Refusal> {
        let Execution { record, plan, .. } = &self.run.execution;
        let within = &record.workflow.stages[stage as usize].within;
        let narrowed = within.parse::<Target>().ok().filter(|_| !record.workflow.limit.is_empty());
        let was_left_out = |name: &HostName| {
            let host = self.surroundings.fleet.get(name);
            record.left_out.binary_search(name).is_ok()
                || narrowed.as_ref().zip(host).is_some_and(|(within, host)| within.matches(&host.candidate()))
        };
        let mut hosts = Vec::new();
        for name in self.run.execution.chosen_hosts(stage, &self.cx.meter)? {
            self.cx.meter.charge(cost::HOST);
            let index = record.hosts.binary_search(&name).ok().map(|index| index as u32);
            match index.filter(|index| plan.stage(stage).hosts.binary_search(index).is_ok()) {
                Some(index) => hosts.push(index),
                None => ensure(was_left_out(&name), || format!("{name} is not within `{}`", clipped(within, 100)))?,
            }
        }
        ensure(!hosts.is_empty(), || "the template names no host, or only ones that were left out".into())?;
        hosts.sort_unstable();
        hosts.dedup();
        Ok(hosts)
    }

    /// True if the stage has moved on.
    fn advance_batch(&mut self, stage: u32) -> bool {
        let execution = &self.run.execution;
        let (track, steps) = (Some(stage), execution.plan.stage(stage).steps.clone());
        let cursor = execution.cursor(track);
        if cursor.step == steps.end {
            return self.close_batch(stage);
        }
        let is_taken = execution.stage(stage).batching.is_fixed(cursor.batch);
        if (cursor.step, cursor.opened) == (steps.start, None) && !is_taken {
            if execution.progress.stop.is_some() || cursor.batch == execution.stage(stage).batching.count() {
                self.conclude(stage);
                return true;
            }
            if self.cx.config.safe_mode || self.passes >= MAX_PASSES {
                return false;
            }
            if let Some(gate) = self.check_batch_gates(stage, cursor.batch) {
                self.run.track_mut(track).gate = Some(gate);
                return false;
            }
        }
        if !self.advance_step(track) {
            return false;
        }
        let (execution, cursor) = (&self.run.execution, self.run.execution.cursor(track));
        let is_halted = !execution.stage(stage).steps.halted.is_empty();
        let has_too_many = execution.plan.stage(stage).counts_after_each_step && execution.is_doomed(stage);
        if cursor.step < steps.end && (is_halted || has_too_many || execution.abort().is_some()) {
            if execution.progress.stop.is_none() {
                self.stop_for(stage, &execution.failure_of(stage));
            }
            self.set_cursor(track, Cursor { step: steps.end, ..cursor });
        }
        true
    }

    /// What keeps the next batch from starting. If nothing does, it has its hosts.
    fn check_batch_gates(&mut self, stage: u32, batch: u32) -> Option<Gate> {
        if let Some(gate) = self.check_pause_and_windows() {
            self.leave_budget_queue(stage);
            return Some(gate);
        }
        self.run.execution.claim(stage)?;
        let job = JobKey { batch, step: self.run.execution.plan.stage(stage).steps.start, ..Default::default() };
        let ticket = self.run.track(Some(stage)).ticket.unwrap_or(self.run.sort_key(self.cx.now().steady, job));
        let (execution, fleet) = (&self.run.execution, self.surroundings.fleet);
        let (claim, size) = (execution.claim(stage)?, execution.stage(stage).batching.lanes(batch).len());
        let mut candidates = execution.candidates(stage, batch);
        if execution.plan.stage(stage).any {
            let state = |host: &HostEntry| (!host.is_free(), host.connection() == Connection::Offline, host.load());
            candidates.sort_by_cached_key(|(_, name)| fleet.get(name).map_or((true, true, usize::MAX), state));
            // An offline host costs the budget nothing, but would only fail the stage.
            let is_online =
                |name: &HostName| fleet.get(name).is_some_and(|host| host.connection() != Connection::Offline);
            if candidates.first().is_some_and(|(_, name)| is_online(name)) {
                candidates.retain(|(_, name)| is_online(name));
            }
        }
        self.cx.meter.charge(candidates.len() as u64);
        let taken =
            self.surroundings.catalog.budgets.take(self.cx, fleet, (claim, ticket), candidates.into_iter(), size);
        self.run.track_mut(Some(stage)).ticket = taken.is_empty().then_some(ticket);
        if taken.is_empty() {
            return Some(Gate::Budget);
        }
        self.store_part(RunPart::Batch(FixedBatch { stage, batch, hosts: Lanes(taken) }));
        self.seal();
        None
    }

    /// Every step of the batch is over. True once its rescues are too.
    fn close_batch(&mut self, stage: u32) -> bool {
        if self.run.track(Some(stage)).rescuing > 0 {
            return false;
        }
        let batch = self.run.execution.cursor(Some(stage)).batch;
        self.settle(stage, Phase::Steps, batch);
        let step = self.run.execution.plan.stage(stage).steps.start;
        self.set_cursor(Some(stage), Cursor { batch: batch + 1, step, opened: None });
        if self.run.execution.is_doomed(stage) {
            self.conclude(stage);
        }
        true
    }

    /// The stage has no further batch, or may not start it.
    fn conclude(&mut self, stage: u32) {
        let execution = &self.run.execution;
        let is_through = execution.cursor(Some(stage)).batch >= execution.stage(stage).batching.count();
        let is_doomed = execution.is_doomed(stage);
        let has_failed = |other: u32| {
            other != stage
                && (execution.is_doomed(other) || execution.stage_progress(other).state == StageState::Failed)
        };
        let stop = execution.progress.stop.as_ref();
        let reason = stop.map(|stop| stop.reason.clone()).unwrap_or_default();
        let (state, reason) = match stop.map(|stop| stop.kind) {
            // The jobs of a plain run say how it went, and it gives a reason only for what it has left undone.
            _ if execution.plan.is_plain && is_through => (StageState::Succeeded, String::new()),
            None | Some(StopKind::AfterBatch | StopKind::Failures) if is_doomed => {
                (StageState::Failed, execution.failure_of(stage))
            }
            Some(StopKind::Failures) if execution.plan.stage_indexes().any(has_failed) => {
                (StageState::Cancelled, reason)
            }
            None | Some(StopKind::AfterBatch) if is_through => (StageState::Succeeded, String::new()),
            // The stop came too late to prevent anything.
            Some(_) if is_through && execution.went_well(stage) => (StageState::Succeeded, String::new()),
            None | Some(StopKind::Cancel | StopKind::AfterBatch) => (StageState::Cancelled, reason),
            Some(StopKind::Timeout | StopKind::Restore | StopKind::Failures) => (StageState::Failed, reason),
        };
        self.end_stage(stage, state, &reason);
    }

    /// Lets no further stage or batch start, unless the run has been stopped already.
    fn stop_for(&mut self, stage: u32, reason: &str) {
        let execution = &mut self.run.execution;
        let reason = match execution.stage_id(stage) {
            "" => format!("stopped: {reason}"),
            id => format!("stage {id} failed: {}", clipped(reason, MAX_STAGE_REASON_BYTES)),
        };
        execution.progress.stop.get_or_insert(Stop { kind: StopKind::Failures, reason, ..Default::default() });
        self.is_dirty = true;
    }
}

impl Execution {
    /// The hosts that a stage's next batch could have, by their indexes among the run's.
    pub(crate) fn candidates(&self, stage: u32, batch: u32) -> Vec<(u32, &HostName)> {
        let state = self.stage(stage);
        let hosts = match (self.plan.stage(stage).any, &state.host) {
            (true, Some(host)) => std::slice::from_ref(host),
            (true, None) => self.pool(stage),
            (false, _) => state.batching.lanes_from(batch),
        };
        hosts.iter().map(|host| (*host, &self.record.hosts[*host as usize])).collect()
    }

    fn claim(&self, stage: u32) -> Option<Claim<'_>> {
        let plan = self.plan.stage(stage);
        Some(Claim { budget: plan.budget.as_deref().filter(|_| !plan.is_hostless)?, run: self.record.id, stage })
    }

    /// The lanes and hosts that a batch takes out of service, with its `steps` or with its `rollback`.
    fn held_hosts(&self, stage: u32, phase: Phase, batch: u32) -> impl Iterator<Item = (u32, &HostName)> {
        let state = self.stage(stage);
        let lanes = state.batching.lanes(batch).iter();
        let lanes = lanes.filter(move |lane| phase == Phase::Steps || state.steps.started.contains(lane));
        lanes.filter_map(move |lane| Some((*lane, self.host_of_lane(stage, *lane)?)))
    }

    /// Why a stage can no longer succeed.
    fn failure_of(&self, stage: u32) -> String {
        let steps = &self.stage(stage).steps;
        if !steps.halted.is_empty() {
            return "a step that runs once for the whole batch failed".to_owned();
        }
        format!("{} of the hosts failed, and max_failures is {}", steps.dropped.len(), self.allowed_failures(stage))
    }
}
