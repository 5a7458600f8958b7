//! The suite's jobs, and their own account of what they did.

use std::fs;
use std::time::Duration;

use bytes::Bytes;
use leasehand_client::Step;
use leasehand_tests::harness::{Sandbox, procfs};
use leasehand_tests::history::Process;

use super::record::Record;

pub const GRACE: Duration = Duration::from_millis(500);

/// What a job is to do.
#[derive(Clone, Debug, Default)]
pub struct Task {
    /// How long it runs, in twentieths of a second.
    pub beats: u32,
    /// What it prints on each beat.
    pub lines: u32,
    /// How many of its attempts exit with 1.
    pub failures: u32,
    /// What the others exit with.
    pub code: i32,
    pub temper: Temper,
    /// It goes on until there is a file of this name.
    pub gate: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Temper {
    #[default]
    Meek,
    /// It ignores TERM.
    Stubborn,
    /// So does a child of it, in a process session of its own.
    Forking,
}

/// One start of a job's program.
pub struct Truth {
    pub process: Process,
    /// Its own id, then its child's.
    pub pids: Vec<u32>,
    lines: u64,
}

/// Puts what the jobs need in the working directory.
pub async fn install(sandbox: &Sandbox) {
    sandbox.write("job.sh", include_str!("job.sh"));
    fs::create_dir(sandbox.work("truth")).unwrap();
    sandbox.program("mkfifo").args(["never"]).run().await.exits(0);
}

/// Makes a step take this lock.
pub fn guard(lock: &str) -> impl FnOnce(&mut Step) {
    move |step| step.locks = vec![lock.parse().unwrap()]
}

impl Record {
    /// Each step carries text of its own, which would change if anything expanded it.
    pub fn step(&self, Task { beats, lines, failures, code, temper, gate }: Task) -> Step {
        let number = self.number();
        let numbers = [beats.to_string(), lines.to_string(), failures.to_string(), code.to_string()];
        let text = format!("{number} $HOME `id` {{{{ host.name }}}} '\" *");
        let words = [format!("{temper:?}").to_lowercase(), gate, text.clone()];
        let mut step = Step::exec(["bash".into(), "job.sh".into()].into_iter().chain(numbers).chain(words));
        step.env.insert(format!("FAULTS_{}", number % 3), text);
        (step.cwd, step.grace) = (self.sandbox.work(""), Some(GRACE));
        step
    }

    /// Every start so far.
    pub fn truths(&self) -> Vec<Truth> {
        let (files, ours) = (fs::read_dir(self.sandbox.work("truth")).unwrap(), self.sandbox.processes());
        let mut truths =
            Vec::from_iter(files.filter_map(|file| self.parse(&fs::read_to_string(file.ok()?.path()).ok()?)));
        for Truth { process, pids, .. } in &mut truths {
            process.ended.take_if(|_| pids.iter().any(|pid| ours.contains(pid) && is_job(*pid)));
        }
        truths
    }

    /// None for a job that was killed before it could write.
    fn parse(&self, text: &str) -> Option<Truth> {
        let mut truth = Truth { process: Process::default(), pids: Vec::new(), lines: 0 };
        let process = &mut truth.process;
        for (kind, rest) in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.split_once(' ')) {
            match kind {
                "arg" => process.args.push(rest.into()),
                "env" => process.env.extend(rest.split_once('=').map(|(name, value)| (name.into(), value.into()))),
                "child" => truth.pids.push(rest.parse().unwrap()),
                _ => {
                    let (time, number) = rest.split_once(' ').unwrap_or((rest, "0"));
                    let at = self.since_origin(Duration::from_micros(time.replace('.', "").parse().unwrap()));
                    process.ended = process.ended.max(Some(at));
                    match kind {
                        "start" => (process.started, truth.pids) = (at, vec![number.parse().unwrap()]),
                        "exit" => process.exit_code = number.parse().ok(),
                        _ => truth.lines = truth.lines.max(number.parse().unwrap()),
                    }
                }
            }
        }
        process.host = process.env.get("LEASEHAND_HOST")?.parse().unwrap();
        process.fence = process.env.get("LEASEHAND_FENCE")?.parse().unwrap();
        Some(truth)
    }
}

impl Truth {
    /// All that it printed, or was about to.
    pub fn written(&self) -> Bytes {
        (1..=self.lines).map(|line| format!("line {line} of fence {}\n", self.process.fence)).collect::<String>().into()
    }

    pub fn supervisor(&self) -> u32 {
        procfs::parent(self.pids[0]).expect("the job is alive")
    }
}

/// The id of an ended job may have gone to a daemon.
fn is_job(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "bash\n")
}
