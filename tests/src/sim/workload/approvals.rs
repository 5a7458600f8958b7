//! The part of the workload that has runbooks, policies, and people who approve, or try to.

use leasehand_model::leader::FOUNDER;
use leasehand_model::{
    Action, Approvers, EventKind, HostChange, Input, Invocation, Policy, Role, Runbook, Schedule, Step, UserSpec,
    Workflow,
};

use super::Generator;
use crate::sim::{Call, Ms, SECOND, World};

/// Each with a role and groups. The founder, who submits most of the work, is in none.
const PEOPLE: [(&str, Role, &[&str]); 4] = [
    ("ann", Role::Viewer, &["sre", "on-call"]),
    ("bob", Role::Operator, &["sre"]),
    ("cat", Role::Viewer, &["sre"]),
    ("dan", Role::Viewer, &["on-call"]),
];
const RUNBOOK: &str = "restart";
const POLICY: &str = "prod";

pub(super) fn plan(world: &mut World, mut generator: Generator, within: Ms) {
    for (name, role, groups) in PEOPLE {
        let mut spec = UserSpec::default();
        (spec.role, spec.groups) = (role, groups.iter().map(|group| group.to_string()).collect());
        world.send(Call::AddUser(name.into(), spec));
    }
    world.send(Call::PutRunbook(Box::new(generator.runbook(0))));
    for serial in 0..generator.rng.usize(10..25) {
        let mut own = Generator { rng: generator.rng.fork(), ..generator };
        world.later(generator.rng.u64(..within), move |world| own.gate(world, 150 + serial));
    }
    for turn in 0..within / (SECOND / 2) {
        let mut own = Generator { rng: generator.rng.fork(), ..generator };
        world.later(turn * SECOND / 2, move |world| own.decide(world));
    }
}

impl Generator {
    fn gate(&mut self, world: &mut World, serial: usize) {
        let (host, person) = (self.host().parse().expect("the name is valid"), self.person());
        let (user, call) = match self.rng.u8(..24) {
            0..=2 => (FOUNDER, Call::PutPolicy(Box::new(self.policy()))),
            3 => (FOUNDER, Call::RemovePolicy(POLICY.into())),
            4..=7 => {
                let set = [("env".to_owned(), ["prod", "prod", "dev"][self.rng.usize(..3)].to_owned())].into();
                (FOUNDER, Call::ChangeHost(host, HostChange::Label { set, remove: Vec::new() }))
            }
            8 | 9 => ([FOUNDER, "bob"][self.rng.usize(..2)], Call::PutRunbook(Box::new(self.runbook(serial)))),
            10 => {
                let mut schedule = Schedule::default();
                (schedule.name, schedule.every) = (format!("schedule-{serial}"), Some(self.seconds(8..15)));
                (schedule.runbook, schedule.owner) = (RUNBOOK.into(), ["", "bob"][self.rng.usize(..2)].into());
                (FOUNDER, Call::PutSchedule(Box::new(schedule)))
            }
            11 => match world.ctx.history.schedules.last() {
                Some(last) => ([FOUNDER, "bob"][self.rng.usize(..2)], Call::RunSchedule(last.name.clone())),
                None => (FOUNDER, Call::RevokeUser("cat".into())),
            },
            12..=16 => {
                let mut workflow = self.staged(serial);
                let stage = self.rng.usize(..workflow.stages.len().max(1));
                let steps = workflow.stages.get_mut(stage).map_or(&mut workflow.steps, |stage| &mut stage.steps);
                let mut step = Step::default();
                (step.id, step.action) = ("gate".into(), Action::Approve(self.approvers()));
                steps.insert(self.rng.usize(..=steps.len()), step);
                workflow.override_reason = if self.rng.u8(..6) == 0 { "an outage".into() } else { String::new() };
                ([FOUNDER, "bob"][self.rng.usize(..2)], Call::Submit(Box::new(workflow), String::new()))
            }
            _ => {
                let mut invocation = Invocation::new(RUNBOOK);
                invocation.inputs.insert("name".into(), format!("request-{serial}"));
                invocation.delay = self.seconds(0..8) * self.rng.u32(..2);
                invocation.version = (self.rng.u8(..6) == 0).then_some(1);
                (person, Call::Start(Box::new(invocation)))
            }
        };
        world.send_as(user, call);
    }

    /// Somebody answers one of the latest requests, whether or not it is theirs to answer.
    fn decide(&mut self, world: &mut World) {
        let asked = Vec::from_iter(world.events(EventKind::ApprovalRequested).filter_map(|event| event.run_id()));
        let Some(run) = self.rng.choice(asked.into_iter().rev().take(3)) else { return };
        world.send_as(self.person(), if self.rng.u8(..15) == 0 { Call::Reject(run) } else { Call::Approve(run) });
    }

    fn runbook(&mut self, serial: usize) -> Runbook {
        let (mut runbook, mut name) = (Runbook::default(), Input::default());
        (name.name, name.default) = ("name".into(), Some("\"scheduled\"".into()));
        runbook.name = RUNBOOK.into();
        runbook.callers = vec!["group/on-call".into(), "user/bob".into()];
        runbook.approve = self.rng.bool().then(|| self.approvers());
        runbook.workflow = Workflow::new(if self.rng.bool() { "all".into() } else { self.host() }, self.quick(serial));
        runbook.workflow.always.extend(self.rng.bool().then(|| self.quick(serial)));
        // The text tells the versions apart, so that Isolated notices a process of the wrong one.
        super::make_templates(&mut runbook.workflow, &format!("version of {serial}"));
        runbook.workflow.name = "{{ inputs.name }}".into();
        runbook.workflow.declared_inputs = vec![name];
        runbook.workflow.run_lock = if self.rng.bool() { "release".into() } else { String::new() };
        runbook
    }

    fn policy(&mut self) -> Policy {
        let mut policy = Policy::default();
        (policy.name, policy.approve) = (POLICY.into(), Some(self.approvers()));
        policy.hosts = ["env=prod", "env=prod", "all"][self.rng.usize(..3)].into();
        policy.except.extend(self.rng.bool().then(|| format!("runbook/{RUNBOOK}")));
        policy
    }

    fn approvers(&mut self) -> Approvers {
        let mut approvers = Approvers::default();
        approvers.by = vec![["group/sre", "group/sre", "group/on-call"][self.rng.usize(..3)].into()];
        approvers.count = (self.rng.u8(..4) == 0).then_some(2);
        approvers.timeout = Some(self.seconds(3..25));
        approvers
    }

    fn person(&mut self) -> &'static str {
        PEOPLE[self.rng.usize(..PEOPLE.len())].0
    }
}
