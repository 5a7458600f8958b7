//! Chooses the work of a random history: a mix of everything that the leader does.

mod approvals;
pub(super) mod logins;
mod releases;

use std::time::Duration;

use fastrand::Rng;
use leasehand_model::{
    Action, Change, FileSync, HostChange, Overlap, Rule, RunFilter, RunId, RunState, Schedule, Step, Workflow,
};
use serde_json::json;

use super::context::span;
use super::program::HOSTILE;
use super::reactions::EVEN;
use super::{Answer, Call, Ms, Program, SECOND, World};

/// Makes choices, with its own leaning towards each feature, so that histories differ in kind.
struct Generator {
    rng: Rng,
    biases: u64,
    hosts: usize,
    lease: Ms,
}

pub(super) fn plan(world: &mut World, rng: &mut Rng, within: Ms) {
    let (biases, hosts, lease) = (rng.u64(..), world.ctx.setup.hosts, world.ctx.setup.lease);
    for serial in 0..rng.usize(10..24) {
        let mut generator = Generator { rng: rng.fork(), biases, hosts, lease };
        world.later(rng.u64(..within), move |world| generator.act(world, serial));
    }
    // Half of the histories have rules. The first few acts add them, and come early.
    for serial in 0..rng.usize(4..16) * rng.usize(..2) {
        let mut generator = Generator { rng: rng.fork(), biases, hosts, lease };
        world.later(rng.u64(..if serial < 2 { within / 5 } else { within }), move |world| {
            generator.react(world, serial)
        });
    }
    // Half of them have releases. The first act sets the budget, and comes early.
    for serial in 0..rng.usize(6..20) * rng.usize(..2) {
        let mut generator = Generator { rng: rng.fork(), biases, hosts, lease };
        let latest = if serial == 0 { within / 20 } else { within };
        world.later(rng.u64(..latest), move |world| generator.release(world, 100 + serial, serial == 0));
    }
    if rng.u8(..3) == 0 {
        approvals::plan(world, Generator { rng: rng.fork(), biases, hosts, lease }, within);
    }
}

impl Generator {
    fn act(&mut self, world: &mut World, serial: usize) {
        let host = self.host().parse().expect("the name is valid");
        let call = match self.rng.u8(..40) {
            0..=4 => self.recent(world).map(Call::Cancel),
            5 => self.recent(world).map(Call::CancelAfterBatch),
            6 => {
                let mut filter = RunFilter::default();
                filter.states.extend(self.rng.bool().then_some(RunState::Pending));
                Some(Call::CancelMatching(filter))
            }
            7 => Some(Call::ChangeHost(host, HostChange::Drain)),
            8 if self.rng.bool() => Some(Call::ChangeHost(host, HostChange::Resume)),
            8 => Some(Call::ChangeHost(host, if self.rng.bool() { HostChange::Remove } else { HostChange::Revoke })),
            9 | 10 => Some(Call::PutSchedule(Box::new(self.schedule(serial)))),
            11 => {
                let change = if self.rng.bool() { Change::Pause } else { Change::Resume };
                world.ctx.history.schedules.last().map(|last| Call::ChangeSchedule(last.name.clone(), change))
            }
            12..=15 => Some(Call::Archivable(self.rng.usize(1..8))),
            _ => return self.submit(world, serial),
        };
        call.map(|call| world.send(call));
    }

    fn react(&mut self, world: &mut World, serial: usize) {
        let known = self.rng.choice(&world.ctx.history.rules).cloned();
        match (self.rng.u8(..8), known) {
            _ if serial < 2 => _ = world.send(Call::PutRule(Box::new(self.rule(serial)))),
            (0, Some(rule)) => _ = world.send(Call::PutRule(Box::new(rule))),
            (1, Some(rule)) => _ = world.send(Call::ChangeRule(rule.name, Change::Pause)),
            (2, Some(rule)) => _ = world.send(Call::ChangeRule(rule.name, Change::Resume)),
            _ => (0..self.rng.usize(1..4)).for_each(|place| self.emit(world, serial * 10 + place)),
        }
    }

    fn emit(&mut self, world: &mut World, serial: usize) {
        let field = if self.rng.u8(..8) == 0 { "misspelt" } else { "text" };
        let data = json!({"serial": serial, field: format!("{serial} {HOSTILE}")}).to_string();
        let key = if self.rng.bool() { format!("event-{serial}") } else { String::new() };
        let call = Call::Emit(["sim/a", "sim/b"][self.rng.usize(..2)].into(), data, key.clone());
        world.send(call.clone());
        if !key.is_empty() {
            world.later(self.rng.u64(..5 * SECOND), move |world| _ = world.send(call));
        }
    }

    fn rule(&mut self, serial: usize) -> Rule {
        let mut rule = Rule::default();
        rule.name = format!("rule-{serial}");
        rule.tag = ["sim/*", "sim/*", "sim/a"][self.rng.usize(..3)].into();
        rule.when = ["", "", EVEN][self.rng.usize(..3)].into();
        rule.rate = ["", "", "2/3s"][self.rng.usize(..3)].into();
        rule.concurrency = self.rng.bool().then(|| self.rng.u32(1..3));
        rule.wait_online = Some(self.seconds(0..30));
        rule.workflow = Workflow::new(self.host(), self.step(serial));
        rule.workflow.name = "{{ event.seq }}".into();
        make_templates(&mut rule.workflow, "{{ event.data.text }}");
        rule
    }

    fn submit(&mut self, world: &mut World, serial: usize) {
        let mut workflow = self.workflow(serial);
        if let Some(run) = self.recent(world).filter(|_| self.favours(0)) {
            workflow.after = run.to_string();
        }
        let key = if self.favours(1) { workflow.name.clone() } else { String::new() };
        let call = Call::Submit(Box::new(workflow), key.clone());
        let client_call = world.send(call.clone());
        if !key.is_empty() {
            world.later(self.rng.u64(..20 * SECOND) * self.rng.u64(..2), move |world| _ = world.send(call));
        }
        if self.favours(2) {
            let soon = self.rng.u64(..60) + self.rng.u64(..4 * SECOND) * self.rng.u64(..2);
            world.later(soon, move |world| {
                if let Some(Answer::Submitted(run)) = world.client_calls[client_call].answer {
                    world.send(Call::Cancel(run));
                }
            });
        }
    }

    fn schedule(&mut self, serial: usize) -> Schedule {
        let mut schedule = Schedule::default();
        schedule.name = format!("schedule-{serial}");
        schedule.every = Some(self.seconds(5..15));
        schedule.overlap = Overlap::ALL[self.rng.usize(..Overlap::ALL.len())];
        schedule.timeout = self.favours(3).then(|| self.seconds(3..20));
        schedule.workflow = Workflow::new(self.host(), self.step(serial));
        schedule
    }

    fn workflow(&mut self, serial: usize) -> Workflow {
        let target = if self.rng.bool() { "all".into() } else { self.host() };
        let mut workflow = Workflow::new(target, self.step(serial));
        workflow.name = format!("request-{serial}");
        if self.favours(4) || self.favours(5) {
            self.elaborate(&mut workflow, serial);
        }
        if self.favours(26) && self.rng.bool() {
            let mut step =
                Program { failures: self.rng.u32(..4) / 3, ..Program::lasting(self.rng.u64(..SECOND)) }.step();
            if let Action::Exec(argv) = step.action {
                step.action = Action::Reboot(argv);
                step.timeout = Some(self.seconds(5..60));
            }
            if self.rng.u8(..4) > 0 {
                workflow.hosts = self.host();
            }
            workflow.steps.insert(self.rng.usize(..=workflow.steps.len()), step);
        }
        if self.favours(25) {
            self.add_conditions(&mut workflow, serial);
        }
        workflow.priority = if self.favours(6) { self.rng.i32(-1..3) } else { 0 };
        workflow.delay = if self.favours(7) { self.seconds(0..8) } else { Duration::ZERO };
        workflow.expire = self.favours(8).then(|| workflow.delay + self.seconds(1..15));
        workflow.timeout = self.favours(9).then(|| self.seconds(1..20));
        workflow.wait_online = if self.favours(10) { self.seconds(1..30) } else { Duration::ZERO };
        workflow.run_lock = if self.favours(11) { "release".into() } else { String::new() };
        workflow.not_during.extend(self.favours(12).then(|| "23:00-00:00".into()));
        workflow.only_during.extend(self.favours(13).then(|| "00:00-12:00 UTC".into()));
        if self.favours(40) {
            let index = self.rng.usize(..workflow.steps.len());
            Program::as_sync(&mut workflow.steps[index], self.sync_options());
        }
        if workflow.hosts == "all" && self.favours(41) {
            workflow.hosts = format!("h[0:{}]", self.hosts - 1);
        }
        workflow
    }

    /// Most of them are features, which older builds lack. None is named in `requires`: that is the leader's job.
    fn sync_options(&mut self) -> FileSync {
        let mut sync = FileSync::default();
        let FileSync { dry_run, diff, keep_modes, in_place, follow_unsafe_links, checksum, .. } = &mut sync;
        for option in [dry_run, diff, keep_modes, in_place, follow_unsafe_links, checksum] {
            *option = self.rng.u8(..3) == 0;
        }
        sync
    }

    fn add_conditions(&mut self, workflow: &mut Workflow, serial: usize) {
        workflow.inputs.insert("text".into(), json!(format!("{serial} {HOSTILE}")).to_string());
        make_templates(workflow, "{{ inputs.text }}");
        workflow.steps[0].id = "first".into();
        for step in workflow.steps.iter_mut().chain(&mut workflow.always) {
            let is_plain = !step.any && step.hosts.is_empty() && step.delegate.is_empty();
            step.when = match self.rng.u8(..6) {
                0 => "not inputs.text".into(),
                1 | 2 if is_plain => format!("host.name != '{}'", self.host()),
                3 if step.id.is_empty() => "steps.first.state == 'succeeded'".into(),
                _ => String::new(),
            };
        }
    }

    fn elaborate(&mut self, workflow: &mut Workflow, serial: usize) {
        workflow.hosts = "all".into();
        workflow.batch = ["", "1", "2", "1,50%"][self.rng.usize(..4)].into();
        workflow.max_failures = ["", "1", "100%"][self.rng.usize(..3)].into();
        for (steps, most) in [(&mut workflow.steps, 2), (&mut workflow.on_failure, 1), (&mut workflow.always, 1)] {
            for _ in 0..self.rng.usize(..=most) {
                let mut step = self.step(serial);
                match self.rng.u8(..6) {
                    0 => step.items = vec!["1".into(), "\"two\"".into()],
                    1 if !step.any => step.delegate = self.host(),
                    2 => step.hosts = self.host(),
                    3 => step.continue_on_error = true,
                    _ => {}
                }
                steps.push(step);
            }
        }
    }

    fn step(&mut self, serial: usize) -> Step {
        let longest = [50, 2 * SECOND, 2 * SECOND, 6 * SECOND, 3 * self.lease][self.rng.usize(..5)];
        let program = Program {
            runtime: self.rng.u64(..longest),
            requeues: if self.favours(14) { self.rng.u32(..3) } else { 0 },
            failures: if self.favours(15) { self.rng.u32(..3) } else { 0 },
            fails_on: if self.favours(16) { self.host() } else { String::new() },
            stubborn: self.rng.bool(),
        };
        let mut step = program.step();
        step.env.insert(format!("INPUT_{}", serial % 3), format!("{serial} {HOSTILE}"));
        step.any = self.favours(17);
        step.timeout = self.favours(18).then(|| self.seconds(1..8));
        step.grace = self.rng.bool().then(|| self.seconds(0..3));
        step.retries = if self.favours(19) { self.rng.u32(1..3) } else { 0 };
        step.retry_lost = self.favours(20);
        step.lost_after = self.favours(21).then(|| span(self.rng.u64(self.lease..2 * self.lease)));
        for (feature, name, most) in [(22, "repo", 1), (23, "db", 1), (24, "pool", 3)] {
            let lock = self.favours(feature).then(|| format!("{name}:{}", self.rng.u32(1..=most)));
            step.locks.extend(lock.map(|lock| lock.parse().expect("the lock is valid")));
        }
        step
    }

    /// One of the last few runs that were acknowledged.
    fn recent(&mut self, world: &World) -> Option<RunId> {
        let runs = world.ctx.history.submissions.iter().rev().filter_map(|submission| submission.run);
        self.rng.choice(Vec::from_iter(runs.take(4)))
    }

    fn favours(&mut self, feature: u32) -> bool {
        self.rng.u8(..20) < if self.biases >> feature & 1 == 1 { 7 } else { 1 }
    }

    fn host(&mut self) -> String {
        format!("h{}", self.rng.usize(..self.hosts))
    }

    fn seconds(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_secs(self.rng.u64(range))
    }
}

/// Has the hostile text of each step come through a template, since a workflow with templates cannot hold it as it is.
fn make_templates(workflow: &mut Workflow, source: &str) {
    workflow.templates = true;
    for step in workflow.all_steps_mut() {
        let words =
            if let Action::Exec(argv) | Action::Reboot(argv) = &mut step.action { argv.last_mut() } else { None };
        words.into_iter().chain(step.env.values_mut()).for_each(|text| *text = source.into());
        step.env.insert("OWN_RUN".into(), "{{ run.id }}".into());
    }
}
