//! The cluster's users: clients that repeat their requests, followers of the log, watchers of runs, and the archiver.

use std::collections::BTreeMap;

use leasehand_model::leader::{FOUNDER, Leader};
use leasehand_model::records::Record;
use leasehand_model::{ControllerId, HostChange, JobKey, JobState, Moment, Now, RunFilter, RunId, RunState, WaitKind};

use super::calls::{Answer, Asked, Call, CallId};
use super::network::Node;
use super::reign::{Input, config};
use super::stage::Happening;
use super::{Ms, SECOND, World};
use crate::history::{Cancellation, FaultKind, Submission, View};

/// How long a client goes on repeating a request.
const PATIENCE: Ms = 60 * SECOND;
const REPEAT: Ms = SECOND;
/// A removed host stays so for longer than any history.
const EVER: Ms = 1 << 40;

/// One call, over all its repeats.
pub(super) struct Errand {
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
        let history = &mut self.stage.history;
        let submission = history.submissions.len();
        match &call {
            Call::Submit(workflow, key) => {
                history.submissions.push(Submission { workflow: (**workflow).clone(), key: key.clone(), run: None });
            }
            Call::PutSchedule(schedule) => history.schedules.push((**schedule).clone()),
            Call::PutRule(rule) if !history.rules.contains(rule) => history.rules.push((**rule).clone()),
            Call::ChangeHost(name, HostChange::Remove | HostChange::Revoke) => {
                self.stage.fault(FaultKind::Wrecked(name.clone()), EVER);
                self.stage.fault(FaultKind::Impaired(name.clone()), EVER);
                self.banished.insert(name.clone());
            }
            _ => {}
        }
        trace!(self.stage, "call {}: {:.2000}", self.errands.len(), terse(&format!("{call:?}")));
        self.errands.push(Errand { call, user, given_up: self.stage.now + PATIENCE, submission, answer: None });
        self.stage.after(0, Happening::Try(self.errands.len() - 1));
        self.errands.len() - 1
    }

    pub(super) fn clients_are_done(&self) -> bool {
        self.errands.iter().all(|errand| errand.answer.is_some() || self.stage.now >= errand.given_up)
    }

    /// The request reaches any controller that believes that it leads, deposed or not.
    pub(super) fn try_call(&mut self, id: CallId) {
        let (now, errand) = (self.stage.now, &self.errands[id]);
        if errand.answer.is_some() || now >= errand.given_up {
            return;
        }
        self.stage.after(REPEAT, Happening::Try(id));
        let leading = Vec::from_iter((0..self.controllers.len()).filter(|c| self.controllers[*c].reign(now).is_some()));
        let Some(index) = self.stage.rng.choice(leading) else { return };
        let after = match &errand.call {
            Call::Submit(workflow, _) => workflow.after.parse().ok(),
            _ => None,
        };
        let after = after.and_then(|run| Some((run, self.store.course(run)?.summary().state)));
        let asked = Box::new(Asked { call: errand.call.clone(), user: errand.user, request: id as u64 + 1, after });
        if let Some(reign) = self.controllers[index].process.as_mut().and_then(|process| process.reign.as_mut()) {
            reign.push(Input::Call(id, asked));
            self.stage.alarm(Node::Controller(index), now);
        }
    }

    pub(super) fn handle_answer(&mut self, id: CallId, answer: Answer) {
        let lost = self.stage.setup.rough && self.stage.rng.u8(..8) == 0;
        if lost || self.errands[id].answer.is_some() {
            return;
        }
        trace!(self.stage, "answer {id}: {answer:?}");
        let at = self.stage.time();
        match &answer {
            Answer::Submitted(run) => self.stage.history.submissions[self.errands[id].submission].run = Some(*run),
            Answer::Cancelled(runs) => {
                self.stage.history.cancels.extend(runs.iter().map(|run| Cancellation { run: *run, at }));
            }
            Answer::Archivable(runs, through) => self.archive(runs, *through),
            Answer::Done | Answer::Emitted(_) | Answer::Refused(_) | Answer::Faulted(_) => {}
        }
        self.errands[id].answer = Some(answer);
    }

    /// Each follower reads a few more events from where it stopped.
    pub(super) fn follow_events(&mut self, most: usize) {
        for follower in &mut self.stage.history.followers {
            for _ in 0..most {
                let last = follower.events.last().map_or(follower.after, |event| event.seq);
                let Some(event) = self.store.event_after(last) else { break };
                follower.events.push(event.clone());
            }
        }
    }

    /// Looks at every live run, if the leader has nothing left to do. A new leader would have to find the same work.
    pub(super) fn sample(&mut self) {
        let (now, Some(index)) = (self.stage.now, self.leader()) else { return };
        let controller = &self.controllers[index];
        let Some(reign) = controller.reign(now).filter(|reign| reign.is_idle(now, controller.clock)) else { return };
        for id in reign.leader.live_matching(&RunFilter::default()) {
            let (run, jobs) = (reign.leader.run(id), reign.leader.jobs(id, JobKey::default(), usize::MAX));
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
                let explained: u32 = reign.leader.explain(id).iter().map(|explanation| explanation.jobs).sum();
                // Clean-up jobs wait in the queue before they are listed.
                let is_cleaning_up = self.store.course(id).is_some_and(|course| course.progress.batch == run.batches);
                let is_right = explained as usize == pending || (is_cleaning_up && explained as usize > pending);
                (!is_right).then_some("has pending jobs that `why` counts wrongly")
            };
            self.stage
                .problems
                .extend(problem.map(|what| format!("at {now} ms the leader is idle, and run {id} {what}")));
            self.stage.history.samples.push(View { at: self.stage.time(), run, jobs });
        }
        // A job in line for a lock finds its host offline only at its turn, and under a new leader at once.
        let online = |record: &&Record| matches!(record, Record::Host(host) if host.online);
        let all_online =
            self.store.records.values().take(self.machines.len()).filter(online).count() == self.stage.setup.hosts;
        if self.stage.rng.u8(..3) == 0 && all_online && !self.stage.setup.safe_mode {
            let now = Now { steady: Moment(0), wall: self.store.head.wall };
            let config = config(&mut self.stage, ControllerId(0));
            let mut heir = Leader::load(config, now, self.store.head, self.store.load(), &BTreeMap::new());
            while heir.work(u64::MAX) {}
            let (known, inherited) = (outstanding(&reign.leader), outstanding(&heir));
            if known != inherited {
                let at = self.stage.now;
                self.stage.problems.push(format!("at {at} ms the leader has {known:?}, and an heir {inherited:?}"));
            }
        }
    }

    fn archive(&mut self, runs: &[RunId], mut through: u64) {
        let mut courses = Vec::from_iter(runs.iter().filter_map(|run| self.store.course(*run)));
        // A restore may have come between the answer and this reading.
        courses.retain(|course| course.progress.finished.is_some());
        let copied = courses.iter().map(|course| course.record.id).collect();
        self.store.archived_runs.extend(courses.into_iter().map(|course| (course.record.id, course)));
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
    leader.census().into_iter().filter(|(kind, _)| kinds.contains(kind)).collect()
}

/// A value's debug text without the fields that are not set.
fn terse(text: &str) -> String {
    let unset = [": \"\"", ": []", ": None", ": 0", ": 0ns", ": false"];
    Vec::from_iter(text.split(", ").filter(|field| !unset.iter().any(|end| field.ends_with(end)))).join(", ")
}
