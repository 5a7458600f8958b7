//! The part of the workload that has stages, rollbacks, budgets, and the commands that steer them.

use leasehand_model::{Action, Budget, FileSync, Save, Stage, Step, WaitFor, Workflow};

use super::{Generator, make_templates};
use crate::sim::program::HOSTILE;
use crate::sim::sequels::Sequel;
use crate::sim::{Call, Program, SECOND, World};

const BUDGET: &str = "fleet";

impl Generator {
    pub(super) fn release(&mut self, world: &mut World, serial: usize, is_first: bool) {
        let host = self.host().parse().expect("the name is valid");
        let call = match self.rng.u8(..24) {
            _ if is_first => Some(Call::SetBudget(self.budget())),
            0 => Some(if self.rng.bool() { Call::SetBudget(self.budget()) } else { Call::RemoveBudget(BUDGET.into()) }),
            1 => Some(Call::ReleaseHost(BUDGET.into(), host)),
            2 => self.recent(world).map(|run| Call::Pause(run, true)),
            3 => self.recent(world).map(|run| Call::Pause(run, false)),
            4 => self.recent(world).map(Call::Cancel),
            5 => self.recent(world).map(|parent| {
                let mut workflow = Workflow::new(self.host(), self.step(serial));
                workflow.name = format!("request-{serial}");
                Call::child_of(parent, workflow)
            }),
            6 | 7 => Some(Call::Emit("sim/go".into(), format!("{{\"serial\": {serial}}}"), String::new())),
            8..=13 => {
                let ended =
                    world.events(leasehand_model::EventKind::RunFinished).filter_map(|event| event.run.as_ref());
                let ended = Vec::from_iter(ended.filter(|run| run.name.starts_with("request-1")).map(|run| run.id));
                let sequel = [Sequel::Retry, Sequel::Resume, Sequel::Resume, Sequel::Rollback][self.rng.usize(..4)];
                self.rng.choice(ended).and_then(|run| world.prepare(run, sequel).ok())
            }
            _ => Some(Call::Submit(Box::new(self.staged(serial)), String::new())),
        };
        call.map(|call| world.send(call));
    }

    fn budget(&mut self) -> Budget {
        Budget::new(BUDGET, "all", ["1", "2", "2", "50%"][self.rng.usize(..4)])
    }

    pub(super) fn staged(&mut self, serial: usize) -> Workflow {
        let mut workflow = Workflow::default();
        workflow.name = format!("request-{serial}");
        workflow.hosts = "all".into();
        workflow.inputs.insert("text".into(), serde_json::json!(format!("{serial} {HOSTILE}")).to_string());
        workflow.stages = Vec::from_iter((0..self.rng.usize(1..=3)).map(|index| self.stage(serial, index)));
        workflow.on_failure.extend(self.favours(42).then(|| self.quick(serial)));
        workflow.always.extend(self.favours(43).then(|| self.quick(serial)));
        workflow.timeout = self.favours(9).then(|| self.seconds(3..30));
        workflow.wait_online = if self.rng.bool() { self.seconds(1..30) } else { Default::default() };
        workflow.run_lock = if self.favours(11) { "release".into() } else { String::new() };
        workflow.not_during.extend(self.favours(12).then(|| "23:00-00:00".into()));
        make_templates(&mut workflow, "{{ inputs.text }}");
        if self.favours(44) {
            self.pass_artifact(&mut workflow);
        }
        // The same without stages.
        if workflow.stages.len() == 1 && !workflow.stages[0].any && self.rng.bool() {
            let stage = workflow.stages.remove(0);
            (workflow.steps, workflow.rescue, workflow.rollback) = (stage.steps, stage.rescue, stage.rollback);
            (workflow.batch, workflow.max_failures, workflow.budget) = (stage.batch, stage.max_failures, stage.budget);
        }
        workflow
    }

    fn stage(&mut self, serial: usize, index: usize) -> Stage {
        let mut stage = Stage::default();
        stage.id = format!("s{index}");
        stage.any = self.rng.u8(..5) == 0;
        stage.hosts = if self.rng.u8(..4) == 0 { self.host() } else { String::new() };
        stage.batch = if stage.any { "" } else { ["", "1", "2", "1,50%"][self.rng.usize(..4)] }.into();
        stage.max_failures = ["", "", "1", "100%"][self.rng.usize(..4)].into();
        stage.budget = if self.rng.bool() { BUDGET.into() } else { String::new() };
        stage.skip_offline = self.favours(45).then_some(true);
        stage.when = if self.favours(46) { "not inputs.text".into() } else { String::new() };
        if index > 0 && self.rng.u8(..3) == 0 {
            stage.needs = Some(Vec::from_iter((index > 1).then(|| "s0".to_owned())));
        } else if index > 0 && self.favours(47) {
            stage.hosts = format!("{{{{ steps.first{}.hosts | list }}}}", index - 1);
            stage.within = "all".into();
        }
        let mut first = self.quick(serial);
        first.id = format!("first{index}");
        stage.steps = vec![first];
        for _ in 0..self.rng.usize(..3) {
            let step = self.any_kind(serial);
            stage.steps.push(step);
        }
        if !stage.any && self.favours(61) {
            let (step, place) = (self.playbook(serial), self.rng.usize(1..=stage.steps.len()));
            stage.steps.insert(place, step);
            stage.rollback.extend((self.rng.u8(..4) == 0).then(|| self.playbook(serial)));
        }
        for _ in 0..self.rng.usize(..3) * usize::from(self.favours(48)) {
            let mut step = self.quick(serial);
            step.delegate = if self.rng.u8(..4) == 0 { self.host() } else { String::new() };
            stage.rescue.push(step);
        }
        for _ in 0..self.rng.usize(..3) {
            let mut step = if self.rng.bool() { self.quick(serial) } else { self.any_kind(serial) };
            step.when = if self.rng.bool() { format!("steps.first{index}.changed") } else { String::new() };
            stage.rollback.push(step);
        }
        stage
    }

    /// A step for each host that takes no long time, and sometimes fails.
    pub(super) fn quick(&mut self, serial: usize) -> Step {
        let mut step = self.step(serial);
        let fails_on = if self.rng.u8(..6) == 0 { self.host() } else { String::new() };
        step.action = Program { fails_on, ..Program::lasting(self.rng.u64(..3 * SECOND)) }.step().action;
        step.any = false;
        step
    }

    /// It often fails on one of its hosts, and sometimes as a whole.
    fn playbook(&mut self, serial: usize) -> Step {
        let mut step = self.quick(serial);
        if self.rng.bool() {
            step.action = Program { fails_on: self.host(), ..Program::lasting(SECOND) }.step().action;
        }
        step.continue_on_error = self.rng.u8(..8) == 0;
        Program::as_playbook(&mut step, if self.rng.bool() { "all".into() } else { self.host() });
        step
    }

    fn any_kind(&mut self, serial: usize) -> Step {
        let mut step = self.step(serial);
        match self.rng.u8(..10) {
            0 => step.items = vec!["1".into(), "\"two\"".into()],
            1 if !step.any => step.delegate = self.host(),
            2 => step.hosts = self.host(),
            3 => step.continue_on_error = true,
            4 => step.ignore_errors = true,
            5 => {
                step.action = Program { failures: self.rng.u32(..5), ..Program::lasting(100) }.step().action;
                step.until = Some(self.seconds(1..8));
                step.timeout = step.until;
            }
            6 | 7 => {
                let mut wait = WaitFor::default();
                wait.duration = self.seconds(1..8);
                if self.rng.bool() {
                    (wait.event, wait.when) = ("sim/*".into(), "event.data.serial is odd".into());
                }
                step = Step::default();
                step.action = Action::Wait(wait);
                step.ignore_errors = self.rng.bool();
                step.when = ["", "batch.number == 1"][self.rng.usize(..2)].into();
            }
            _ => {}
        }
        step
    }

    /// Puts a stage in front that saves an artifact, which the stage after it syncs.
    fn pass_artifact(&mut self, workflow: &mut Workflow) {
        let (mut build, mut save, mut sync) = (Stage::default(), Program::lasting(SECOND).step(), FileSync::default());
        let mut saved = Save::default();
        (saved.name, saved.src, sync.artifact) = ("app".into(), "dist".into(), "app".into());
        Program::as_save(&mut save, saved);
        (build.id, build.any, build.steps) = ("build".into(), true, vec![save]);
        let mut receive = Program::lasting(SECOND).step();
        Program::as_sync(&mut receive, sync);
        workflow.stages[0].steps.push(receive);
        workflow.stages.insert(0, build);
    }
}
