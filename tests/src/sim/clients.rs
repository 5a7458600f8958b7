//! The cluster's users: clients that repeat their requests, followers of the log, watchers of runs, and the archiver.

use std::collections::BTreeMap;

use leasehand_model::leader::{FOUNDER, Leader};
use leasehand_model::records::Record;
use leasehand_model::{
    ControllerId, HostChange, JobKey, JobState, Moment, Now, Phase, RunFilter, RunId, RunState, WaitKind,
};

use super::calls::{Answer, Call, CallId, LeaderCall};
use super::context::SimEvent;
use super::leader_driver::{Arrival, config};
use super::network::Node;
use super::{Ms, SECOND, World};
use crate::history::{Cancellation, FaultKind, Submission, View};

/// How long a client goes on repeating a request.
const PATIENCE: Ms = 60 * SECOND;
const REPEAT: Ms = SECOND;
/// A removed host stays so for longer than any history.
const EVER: Ms = 1 << 40;

/// One call, over all its repeats.
pub(super) struct ClientCall {
    pub call: Call,
    user: &'static str,
    given_up: Ms,
    /// Its place among the history's submissions.
    submission: usize,
    pub answer: Option<Answer>,
}

impl World {
    /// Sends a request, and repeats it until it is answered. Returns at once.
    pub fn send(&mut self, call: Call) -> usize {
        self.send_as(FOUNDER, call)
    }

    pub fn send_as(&mut self, user: &'static str, call: Call) -> usize {
        let history = &mut self.ctx.history;
        let submission = history.submissions.len();
        match &call {
            Call::Submit(workflow, key) => {
                history.submissions.push(Submission { workflow: (**workflow).clone(), key: key.clone(), run: None });
            }
            Call::SubmitPrepared(prepared) => {
                history.submissions.push(Submission { workflow: prepared.workflow.clone(), ..Default::default() });
            }
            Call::SubmitWithLogin(workflow, _) => {
                history.submissions.push(Submission { workflow: (**workflow).clone(), ..Default::default() });
            }
            Call::Start(invocation) => {
                let mut asked = Submission::default();
                asked.workflow.name = invocation.inputs.get("name").cloned().unwrap_or_default();
                history.submissions.push(asked);
            }
            Call::PutSchedule(schedule) => history.schedules.push((**schedule).clone()),
            Call::PutRule(rule) if !history.rules.contains(rule) => history.rules.push((**rule).clone()),
            Call::PutNotifier(notifier) => self.subscribe(notifier),
            Call::ChangeHost(name, HostChange::Remove | HostChange::Revoke) => {
                self.ctx.fault(FaultKind::Wrecked(name.clone()), EVER);
                self.ctx.fault(FaultKind::Impaired(name.clone()), EVER);
                self.removed_hosts.insert(name.clone());
            }
            _ => {}
        }
        trace!(self.ctx, "call {}: {:.2000}", self.client_calls.len(), terse(&format!("{call:?}")));
        self.client_calls.push(ClientCall { call, user, given_up: self.ctx.now + PATIENCE, submission, answer: None });
        self.ctx.after(0, SimEvent::Try(self.client_calls.len() - 1));
        self.client_calls.len() - 1
    }

    pub(super) fn clients_are_done(&self) -> bool {
        self.client_calls.iter().all(|client_call| client_call.answer.is_some() || self.ctx.now >= client_call.given_up)
    }

    /// The request reaches any controller that believes that it leads, deposed or not.
    pub(super) fn try_call(&mut self, id: CallId) {
        let (now, client_call) = (self.ctx.now, &self.client_calls[id]);
        if client_call.answer.is_some() || now >= client_call.given_up {
            return;
        }
        self.ctx.after(REPEAT, SimEvent::Try(id));
        let leading =
            Vec::from_iter((0..self.controllers.len()).filter(|c| self.controllers[*c].driver(now).is_some()));
        let Some(index) = self.ctx.rng.choice(leading) else { return };
        let after = match &client_call.call {
            Call::Submit(workflow, _) => workflow.after.parse().ok(),
            _ => None,
        };
        let after = after.and_then(|run| Some((run, self.store.execution(run)?.summary().state)));
        let asked = Box::new(LeaderCall {
            call: client_call.call.clone(),
            user: client_call.user,
            request: id as u64 + 1,
            after,
        });
        if let Some(driver) = self.controllers[index].process.as_mut().and_then(|process| process.driver.as_mut()) {
            driver.push(Arrival::Call(id, asked));
            self.ctx.alarm(Node::Controller(index), now);
        }
    }

    pub(super) fn handle_answer(&mut self, id: CallId, answer: Answer) {
        let lost = self.ctx.setup.rough && self.ctx.rng.u8(..8) == 0;
        if lost || self.client_calls[id].answer.is_some() {
            return;
        }
        trace!(self.ctx, "answer {id}: {answer:?}");
        let at = self.ctx.time();
        match &answer {
            Answer::Submitted(_) if matches!(self.client_calls[id].call, Call::RunSchedule(_)) => {}
            Answer::Submitted(run) => self.ctx.history.submissions[self.client_calls[id].submission].run = Some(*run),
            Answer::Cancelled(runs) => {
                self.ctx.history.cancels.extend(runs.iter().map(|run| Cancellation { run: *run, at }));
            }
            Answer::Archivable(runs, through) => self.archive(runs, *through),
            Answer::Done | Answer::Emitted(_) | Answer::Refused(_) | Answer::Faulted(_) => {}
        }
        self.client_calls[id].answer = Some(answer);
    }

    /// Each follower reads a few more events from where it stopped.
    pub(super) fn follow_events(&mut self, most: usize) {
        for follower in &mut self.ctx.history.event_readers {
            for _ in 0..most {
                let last = follower.events.last().map_or(follower.after, |event| event.seq);
                let Some(event) = self.store.event_after(last) else { break };
                follower.events.push(event.clone());
            }
        }
    }

    /// Looks at every live run, if the leader has nothing left to do. A new leader would have to find the same work.
    pub(super) fn sample(&mut self) {
        let (now, Some(index)) = (self.ctx.now, self.leader()) else { return };
        let controller = &self.controllers[index];
        let Some(driver) = controller.driver(now).filter(|driver| driver.is_idle(now, controller.clock)) else {
            return;
        };
        for id in driver.leader.view().live_matching(&RunFilter::default()) {
            let (run, jobs) =
                (driver.leader.view().run(id), driver.leader.view().jobs(id, JobKey::default(), usize::MAX));
            let (run, jobs) = run.zip(jobs).expect("a live run can be shown");
            let pending = jobs.iter().filter(|job| job.state == JobState::Pending).count();
            let mut waits = jobs.iter().filter_map(|job| job.waiting_for.as_ref());
            let problem = if waits.any(|wait| wait.kind == WaitKind::Dispatch) {
                Some("has a job that could start")
            } else if run.state == RunState::Pending && run.waiting_for.is_none() {
                Some("is pending for no reason")
            } else if run.counts != jobs.iter().map(|job| (job.state, 1)).collect() {
                Some("has counts that differ from its jobs")
            } else {
                let explained: u32 = driver.leader.view().explain(id).iter().map(|explanation| explanation.jobs).sum();
                // Jobs of rescue, rollback and clean-up steps wait in the queue before they are listed.
                let has_unlisted = self.store.execution(id).is_some_and(|execution| {
                    let mut lists = execution.record().workflow.step_lists();
                    let is_in_stages = |(_, phase, steps): (_, _, &[_])| {
                        matches!(phase, Phase::Rescue | Phase::Rollback) && !steps.is_empty()
                    };
                    execution.progress().step > 0 || lists.any(is_in_stages)
                });
                let is_right = explained as usize == pending || (has_unlisted && explained as usize > pending);
                (!is_right).then_some("has pending jobs that `why` counts wrongly")
            };
            self.ctx
                .problems
                .extend(problem.map(|what| format!("at {now} ms the leader is idle, and run {id} {what}")));
            self.ctx.history.samples.push(View { at: self.ctx.time(), run, jobs });
        }
        // A job in line for a lock finds its host offline only at its turn, and under a new leader at once.
        let online = |record: &&Record| matches!(record, Record::Host(host) if host.online);
        let all_online =
            self.store.records.values().take(self.machines.len()).filter(online).count() == self.ctx.setup.hosts;
        if self.ctx.rng.u8(..3) == 0 && all_online && !self.ctx.setup.safe_mode {
            let now = Now { steady: Moment(0), wall: self.store.head.wall };
            let config = config(&mut self.ctx, ControllerId(0));
            let mut successor = Leader::load(config, now, self.store.head, self.store.load(), &BTreeMap::new());
            while successor.work(now, u64::MAX) && successor.fault().is_none() {}
            let (known, inherited) = (outstanding(&driver.leader), outstanding(&successor));
            if known != inherited {
                let at = self.ctx.now;
                self.ctx.problems.push(format!("at {at} ms the leader has {known:?}, and an heir {inherited:?}"));
            }
        }
    }

    fn archive(&mut self, runs: &[RunId], mut through: u64) {
        let mut executions = Vec::from_iter(runs.iter().filter_map(|run| self.store.execution(*run)));
        // A restore may have come between the answer and this reading.
        executions.retain(|execution| execution.progress().finished.is_some());
        let copied = executions.iter().map(|execution| execution.record().id).collect();
        self.store.archived_runs.extend(executions.into_iter().map(|execution| (execution.record().id, execution)));
        let mut last = self.store.archived_events.keys().next_back().copied().unwrap_or(0);
        while let Some(event) = self.store.event_after(last).filter(|event| event.seq <= through).cloned() {
            last = event.seq;
            self.store.archived_events.insert(last, event);
        }
        through = through.min(last);
        self.send(Call::Forget(copied, through));
    }
}

/// What is left to do, which must follow from the store alone.
fn outstanding(leader: &Leader) -> Vec<(&'static str, usize)> {
    let kinds = ["live runs", "waiting jobs", "taken slots", "lost attempts", "remembered requests"];
    leader.view().index_sizes().into_iter().filter(|(kind, _)| kinds.contains(kind)).collect()
}

/// A value's debug text without the fields that are not set.
fn terse(text: &str) -> String {
    let unset = [": \"\"", ": []", ": None", ": 0", ": 0ns", ": false"];
    Vec::from_iter(text.split(", ").filter(|field| !unset.iter().any(|end| field.ends_with(end)))).join(", ")
}
