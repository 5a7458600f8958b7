//! The verbs of directed tests: each does what a user would, and waits for the answer.

use leasehand_model::leader::{FOUNDER, View};
use leasehand_model::{Event, EventKind, Explanation, Job, JobKey, Run, RunId, Step, Timestamp, Workflow};

use super::context::millis;
use super::{Answer, Call, Ms, Node, SECOND, World};
use crate::history::{History, Process};

/// Long enough for a request's effects to reach the hosts and come back.
const MOMENT: Ms = 100;

impl World {
    #[track_caller]
    pub fn call(&mut self, call: Call) -> Answer {
        self.call_as(FOUNDER, call)
    }

    #[track_caller]
    pub fn call_as(&mut self, user: &'static str, call: Call) -> Answer {
        let client_call = self.send_as(user, call);
        self.until("an answer", |world| world.client_calls[client_call].answer.is_some());
        self.client_calls[client_call].answer.clone().expect("it has been answered")
    }

    /// Submits a workflow under a name of its own, and lets it start if it can.
    #[track_caller]
    pub fn submit(&mut self, mut workflow: Workflow) -> RunId {
        workflow.name = format!("request-{}", self.client_calls.len());
        let answer = self.call(Call::Submit(Box::new(workflow), String::new()));
        let Answer::Submitted(run) = answer else { panic!("{answer:?}") };
        self.pass(MOMENT);
        run
    }

    #[track_caller]
    pub fn run(&mut self, target: &str, step: Step) -> RunId {
        self.submit(Workflow::new(target, step))
    }

    #[track_caller]
    pub fn until_ended(&mut self, run: RunId) -> Run {
        let ended = |world: &World| world.events(EventKind::RunFinished).any(|event| event.run_id() == Some(run));
        self.until("a run's end", ended);
        self.pass(MOMENT);
        self.execution(run).summary()
    }

    /// Kills the leader for a moment, and waits for the next and for every host to be attached.
    pub fn fail_over(&mut self) {
        self.fail_over_without(usize::MAX);
    }

    /// The same while one host is away.
    pub fn fail_over_without(&mut self, away: usize) {
        self.kill_controller(self.leader().expect("a controller leads"), 5 * SECOND, false);
        self.until("a leader", |world| world.leader().is_some());
        let is_attached = |world: &World, host| host == away || world.controller_of(host).is_some();
        self.until("every host", |world| (0..world.ctx.setup.hosts).all(|host| is_attached(world, host)));
        self.pass(5 * MOMENT);
    }

    /// Has a host attach at this controller.
    pub fn move_host(&mut self, host: usize, controller: usize) {
        while self.controller_of(host) != Some(controller) {
            self.break_stream(Node::Host(host), false);
            self.pass(3 * MOMENT);
        }
        self.ctx.history.faults.retain(|fault| fault.from != fault.until);
    }

    /// Whether a host's agent has sent a hello that is not yet answered.
    pub fn is_attaching(&self, host: usize) -> bool {
        self.machines[host].agent.as_ref().is_some_and(|agent| !agent.welcomed && agent.redial.is_none())
    }

    /// A run's jobs, with what the pending ones wait for.
    pub fn jobs(&self, run: RunId) -> Vec<Job> {
        let stored = || self.execution(run).jobs(JobKey::default()).collect();
        self.shown_jobs(run).unwrap_or_else(stored)
    }

    #[track_caller]
    pub fn execution(&self, run: RunId) -> leasehand_model::run::Execution {
        self.store.execution(run).expect("the run exists")
    }

    pub fn why(&self, run: RunId) -> Vec<Explanation> {
        self.machine().expect("a controller leads").explain(run)
    }

    pub fn events(&self, kind: EventKind) -> impl Iterator<Item = &Event> {
        self.ctx.history.log.iter().map(|logged| &logged.event).filter(move |event| event.kind == kind)
    }

    /// A run's processes, in the order of their starts.
    pub fn processes(&self, run: RunId) -> Vec<Process> {
        let (processes, run) = (self.ctx.history.processes.iter(), run.to_string());
        processes.filter(|process| process.env["LEASEHAND_RUN"] == run).cloned().collect()
    }

    /// What a true wall clock showed when a process started.
    pub fn wall_at_start(&self, process: &Process) -> Timestamp {
        Timestamp(self.ctx.setup.wall.0 + millis(process.started) as i64)
    }

    /// Says that the workflow, rule or schedule of this name is meant to do harm.
    pub fn declare_hostile(&mut self, name: &str) {
        self.ctx.history.hostile.insert(name.to_owned());
    }

    pub fn term(&self) -> u64 {
        self.store.head.term.0
    }

    pub fn history(&self) -> &History {
        &self.ctx.history
    }

    /// Finishes the history, and requires that it kept every guarantee.
    #[track_caller]
    pub fn assert_sound(self) {
        self.finish().verdict().unwrap_or_else(|problems| panic!("{problems}"));
    }

    pub(super) fn shown_jobs(&self, run: RunId) -> Option<Vec<Job>> {
        self.machine()?.jobs(run, JobKey::default(), usize::MAX)
    }

    pub fn machine(&self) -> Option<View<'_>> {
        Some(self.controllers[self.leader()?].driver(self.now())?.leader.view())
    }
}
