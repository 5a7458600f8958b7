//! The one program that simulated jobs run. Its command line says how it behaves.

use leasehand_model::link::{Start, Task};
use leasehand_model::{Action, FileSync, Outcome, Playbook, Save, Source, Step, Upload};

use super::Ms;

/// Text that must arrive as it is.
pub(super) const HOSTILE: &str = "$(id) {{ inputs.x }} ${HOME} '\"";

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub runtime: Ms,
    /// Its first so many attempts ask to go back in the queue.
    pub requeues: u32,
    /// So many attempts after those fail.
    pub failures: u32,
    /// It always fails on the hosts named here.
    pub fails_on: String,
    /// It ignores TERM.
    pub stubborn: bool,
}

impl Program {
    /// A program that succeeds after this long.
    pub fn lasting(runtime: Ms) -> Program {
        Program { runtime, ..Default::default() }
    }

    pub fn step(&self) -> Step {
        let Program { runtime, requeues, failures, fails_on, stubborn } = self;
        let numbers = [runtime.to_string(), requeues.to_string(), failures.to_string()];
        Step::exec(["work".into()].into_iter().chain(numbers).chain([
            fails_on.clone(),
            stubborn.to_string(),
            HOSTILE.into(),
        ]))
    }

    /// Makes a program's step a sync with these options. A sync has no command line, so its excludes hold the words.
    pub fn as_sync(step: &mut Step, mut sync: FileSync) {
        if let Action::Exec(words) = &step.action {
            let mut source = Source::default();
            source.tree = Upload::new("0".repeat(64), 1);
            sync.sources.extend(sync.artifact.is_empty().then_some(source));
            sync.dest = "/srv".into();
            sync.excludes = words.clone();
            step.action = Action::Sync(sync);
        }
    }

    /// The same for a step that saves an artifact.
    pub fn as_save(step: &mut Step, mut save: Save) {
        if let Action::Exec(words) = &step.action {
            save.excludes = words.clone();
            step.action = Action::Save(save);
        }
    }

    /// The same for a playbook on a runner, whose variable `words` holds them.
    pub fn as_playbook(step: &mut Step, runner: String) {
        if let Action::Exec(words) = &step.action {
            let mut playbook = Playbook::default();
            playbook.project = Some(Upload::new("0".repeat(64), 1));
            playbook.file = "site.yml".into();
            playbook.vars.insert("words".into(), serde_json::json!(words[..6]).to_string());
            (step.action, step.hosts) = (Action::Playbook(Box::new(playbook)), runner);
        }
    }

    pub(super) fn of(start: &Start) -> Program {
        let words: &Vec<String> = match &start.task {
            Some(Task::Play(play)) => &serde_json::from_str(&play.playbook.vars["words"]).expect("they are a list"),
            Some(Task::Sync(sync)) => &sync.excludes,
            Some(Task::Save(save)) => &save.excludes,
            _ => &start.argv,
        };
        let number = |index: usize| words[index].parse::<u32>().expect("the command line is a program's");
        let (fails_on, stubborn) = (words[4].clone(), words[5] == "true");
        Program { runtime: number(1).into(), requeues: number(2), failures: number(3), fails_on, stubborn }
    }

    /// How it ends if it is left alone.
    pub(super) fn outcome(&self, start: &Start) -> Outcome {
        let (number, mut outcome) = (start.attempt.number, Outcome::default());
        // A step says what it is to output in variables, since its command line is full.
        let outputs = start
            .env
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix("OUTPUT_")?.to_lowercase(), value.clone())));
        outcome.outputs.extend(outputs);
        if let Some(Task::Play(play)) = &start.task
            && play.hosts.iter().any(|host| host.as_str() == self.fails_on)
        {
            outcome.outputs.insert("failed_hosts".into(), self.fails_on.clone());
            outcome.exit_code = Some(2);
            return outcome;
        }
        outcome.exit_code = Some(if number <= self.requeues {
            outcome.outputs.insert("retry_after".into(), "200ms".into());
            75
        } else {
            i32::from(number - self.requeues <= self.failures || self.fails_on.contains(&start.env["LEASEHAND_HOST"]))
        });
        outcome
    }
}
