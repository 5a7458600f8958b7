//! Asks for a run's approvals, and takes in what becomes of each.

use super::{Effect, Gate, Turn};
use crate::admission::ensure;
use crate::limits::{MAX_APPROVALS, MAX_REMARK_BYTES};
use crate::records::{ApprovalRecord, RunPart, Stop, StopKind};
use crate::request::Decide;
use crate::rights::Rights;
use crate::run::Execution;
use crate::run::approvals::{Authority, too_many_requests, verdict};
use crate::run::progress::Track;
use crate::run::summary::event_of;
use crate::{ApprovalState, Approvers, EventKind, JobKey, JobState, Refusal, Run, StageState};

impl Execution {
    /// The indexes of the pending requests that a decision is about. There are none if it has been made already.
    pub(crate) fn requests_to_decide(&self, decide: &Decide, user: &Rights) -> Result<Vec<u32>, Refusal> {
        ensure(decide.reason.len() <= MAX_REMARK_BYTES, || format!("a reason may have {MAX_REMARK_BYTES} bytes"))?;
        ensure(decide.digests.len() <= MAX_APPROVALS, too_many_requests)?;
        let is_open = |record: &&ApprovalRecord| self.may_approve(user, &record.approval);
        if !decide.approve {
            let is_repeat =
                self.approvals().iter().any(|record| record.approval.rejected_by.as_ref() == Some(&user.user));
            return match self.pending_approvals().find(is_open) {
                Some(record) => Ok(vec![record.index]),
                None if is_repeat => Ok(Vec::new()),
                None => Err(self.nothing_to_decide(user)),
            };
        }
        if !self.approvals().iter().any(|record| is_open(&record)) {
            return Err(self.nothing_to_decide(user));
        }
        ensure(!decide.digests.is_empty(), || "an approval must name the digests of what has been reviewed".into())?;
        let mut indexes = Vec::new();
        for digest in &decide.digests {
            let id = self.record.id;
            match self.approvals().iter().filter(is_open).find(|record| record.approval.digest == *digest) {
                Some(record) if record.approval.approved_by.contains(&user.user) => {}
                Some(record) if record.approval.state == ApprovalState::Pending => indexes.push(record.index),
                Some(record) => {
                    return Err(Refusal::conflict(format!(
                        "run {id} no longer waits for that: {}",
                        verdict(&record.approval)
                    )));
                }
                None => return Err(Refusal::conflict(format!("run {id} has made no such request; review it again"))),
            }
        }
        indexes.sort_unstable();
        indexes.dedup();
        Ok(indexes)
    }
}

impl Turn<'_> {
    /// The approval that keeps the run from beginning. This is asked anew until a stage starts, because a host may come
    /// under a policy while the run waits for its delay, its window or its lock.
    pub(super) fn check_start_approvals(&mut self) -> Option<Gate> {
        let execution = &self.run.execution;
        if execution.progress.stop.is_some()
            || execution.progress.stages.iter().any(|stage| stage.state != StageState::Pending)
        {
            return None;
        }
        let missing = match execution.opening_steps(self.cx) {
            Ok(opening) => execution.missing_with(self.authority(), opening),
            // Failing the step instead would set off `on_failure` steps that nobody has approved.
            Err(refusal) => {
                self.stop(Stop { reason: refusal.message, ..Default::default() }, "system");
                return None;
            }
        };
        if !missing.is_empty() && execution.approvals().len() + missing.len() > MAX_APPROVALS {
            self.stop(Stop { reason: too_many_requests(), ..Default::default() }, "system");
            return None;
        }
        self.ask(missing);
        self.run.execution.pending_approvals().next().map(|record| Gate::Approval(record.index))
    }

    /// Makes requests, each in a transition of its own.
    pub(super) fn ask(&mut self, requests: Vec<ApprovalRecord>) {
        for request in requests {
            // The open transition may hold the run's own record, beside which a long list of hosts would not fit.
            self.seal();
            let progress = &mut self.run.execution.progress;
            progress.asking_since.get_or_insert(self.cx.now().steady);
            for principal in &request.approval.approvers.by {
                if let Err(position) = progress.approvers.binary_search(principal) {
                    progress.approvers.insert(position, principal.clone());
                }
            }
            self.store_approval(request, Some((EventKind::ApprovalRequested, "system")));
            self.seal();
        }
    }

    /// Ends the requests whose time is up, and those that have lost their reason.
    pub(super) fn review_approvals(&mut self) {
        self.end_if_unattended();
        for index in self.pending_indexes() {
            let mut record = self.run.execution.approvals()[index as usize].clone();
            if record.approval.state != ApprovalState::Pending || self.cx.config.safe_mode {
                continue;
            } else if self.run.execution.is_outdated(self.authority(), &record) {
                self.withdraw(index);
            } else if self.cx.now().steady >= record.deadline {
                record.approval.state = ApprovalState::Expired;
                self.refuse(record, EventKind::ApprovalExpired, "system");
            } else if self.drop_revoked_approvers(&mut record) {
                self.store_approval(record, None);
                self.seal();
            }
        }
    }

    /// Forgets those who have been revoked since they approved, even if they are back. Returns whether there were any.
    fn drop_revoked_approvers(&self, ApprovalRecord { approval, revocations, .. }: &mut ApprovalRecord) -> bool {
        let (users, before) = (&self.surroundings.catalog.users, approval.approved_by.len());
        approval.approved_by.retain(|name| users.revocations(name) == revocations.get(name).copied().unwrap_or(0));
        approval.approved_by.len() < before
    }

    /// A session ends with its client's controller. One that waits for approval has no host that would notice, and its
    /// approvers would be asked about work that can no longer run.
    fn end_if_unattended(&mut self) {
        let execution = &self.run.execution;
        if execution.record.attendant.is_some_and(|controller| !self.surroundings.fleet.has_controller(controller))
            && execution.pending_approvals().next().is_some()
            && execution.progress.stop.is_none()
        {
            let reason = "the controller that held its session has gone".to_owned();
            self.stop(Stop { kind: StopKind::Cancel, reason, cleanup: false, request: 0 }, "system");
        }
    }

    /// Takes in a decision that [has been checked](Execution::requests_to_decide).
    pub(super) fn decide(&mut self, Decide { user, approve, reason, .. }: Decide, indexes: Vec<u32>) {
        let source = format!("user/{user}");
        for index in indexes {
            let mut record = self.run.execution.approvals()[index as usize].clone();
            self.drop_revoked_approvers(&mut record);
            let approval = &mut record.approval;
            if !approve {
                approval.state = ApprovalState::Rejected;
                approval.rejected_by = Some(user);
                approval.reason = reason;
                return self.refuse(record, EventKind::RunRejected, &source);
            }
            // The word of somebody who has since expired, or has left the group, no longer counts.
            let users = &self.surroundings.catalog.users;
            let by = &approval.approvers.by;
            approval.approved_by.retain(|earlier| users.active(earlier).is_ok_and(|rights| rights.is_among(by)));
            approval.approved_by.push(user.clone());
            record.revocations.extend(Some((user.clone(), users.revocations(&user))).filter(|(_, count)| *count > 0));
            if approval.approved_by.len() >= approval.approvers.required() as usize {
                approval.state = ApprovalState::Approved;
            }
            self.store_approval(record, Some((EventKind::RunApproved, &source)));
            if self.run.execution.progress.asking_since.is_none() {
                self.note_verdict(true);
            }
            self.seal();
        }
    }

    /// How the job of an `approve` step ends, if it does. Otherwise its request becomes the track's gate.
    pub(super) fn poll_approval(
        &mut self,
        track: Track,
        key: JobKey,
        approvers: &Approvers,
    ) -> Result<Option<(JobState, String)>, Refusal> {
        if self.run.execution.request_for(key).is_none() && !self.cx.config.safe_mode {
            let execution = &self.run.execution;
            if !execution.is_wanted(key, None, &self.cx.meter)? {
                return Ok(Some((JobState::Skipped, "its `when` is false".to_owned())));
            }
            ensure(execution.approvals().len() < MAX_APPROVALS, too_many_requests)?;
            self.ask(vec![execution.request_of_step(self.cx, key, approvers, 0)]);
        }
        let Some(ApprovalRecord { approval, index, .. }) = self.run.execution.request_for(key) else { return Ok(None) };
        Ok(match approval.state {
            ApprovalState::Pending => {
                let gate = Gate::Approval(*index);
                self.run.track_mut(track).gate = Some(gate);
                None
            }
            ApprovalState::Approved => Some((JobState::Succeeded, verdict(approval))),
            _ => Some((JobState::Cancelled, verdict(approval))),
        })
    }

    /// The job of a step has ended, or is not needed.
    pub(super) fn withdraw_request_of(&mut self, key: JobKey) {
        let pending = self.run.execution.pending_approvals().find(|record| record.job == Some(key));
        if let Some(index) = pending.map(|record| record.index) {
            self.withdraw(index);
        }
    }

    pub(super) fn withdraw_all(&mut self) {
        self.pending_indexes().into_iter().for_each(|index| self.withdraw(index));
    }

    fn withdraw(&mut self, index: u32) {
        let mut record = self.run.execution.approvals()[index as usize].clone();
        record.approval.state = ApprovalState::Withdrawn;
        self.store_approval(record, None);
        self.seal();
    }

    /// A request has been rejected or has expired, which cancels the run. If that has been stopped already, only the
    /// jobs that need an approval end.
    fn refuse(&mut self, record: ApprovalRecord, kind: EventKind, source: &str) {
        let reason = verdict(&record.approval);
        self.store_approval(record, Some((kind, source)));
        self.note_verdict(false);
        if self.run.execution.progress.stop.is_none() {
            self.stop(Stop { kind: StopKind::Cancel, reason, cleanup: false, request: 0 }, source);
        }
        self.withdraw_all();
        self.seal();
    }

    /// A runbook's next runs are compared with this one only while everybody who was asked has approved it.
    fn note_verdict(&mut self, is_approved: bool) {
        if let Some(runbook) = &self.run.execution.record.mandate.runbook {
            self.surroundings.catalog.runbooks.note_verdict(self.cx, &runbook.name, self.run.id(), is_approved);
        }
    }

    fn store_approval(&mut self, record: ApprovalRecord, event: Option<(EventKind, &str)>) {
        let approval = record.approval.clone();
        self.store_part(RunPart::Approval(record));
        self.is_dirty = true;
        if approval.state != ApprovalState::Pending {
            self.stop_asking_if_settled();
            self.effects.push(Effect::WakeJobs);
            self.cx.ready.advance_now(self.run.id());
        }
        if let Some((kind, source)) = event {
            let run = Run { approvals: vec![approval], ..self.run.execution.summary() };
            self.cx.event(event_of(run, kind, source));
        }
    }

    /// Lets the run's time-out count again once nothing is pending.
    fn stop_asking_if_settled(&mut self) {
        if self.run.execution.pending_approvals().next().is_some() {
            return;
        }
        let progress = &mut self.run.execution.progress;
        if let Some((since, cleared)) = progress.asking_since.take().zip(progress.cleared) {
            progress.excused += self.cx.now().steady.since(since.max(cleared));
        }
    }

    fn pending_indexes(&self) -> Vec<u32> {
        self.run.execution.pending_approvals().map(|record| record.index).collect()
    }

    fn authority(&self) -> Authority<'_> {
        Authority { cx: self.cx, fleet: self.surroundings.fleet, policies: &self.surroundings.catalog.policies }
    }
}
