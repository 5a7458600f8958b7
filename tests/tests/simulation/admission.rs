//! Whatever is admitted can be committed: seeded workflows near every limit, through the real encoding and packing.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use leasehand_controller::store::{Op, check_commit};
use leasehand_controller::{Transaction, layout};
use leasehand_model::features::{self, Feature};
use leasehand_model::leader::{Config, FOUNDER, Input, Leader, Member};
use leasehand_model::limits::*;
use leasehand_model::link::{Command, HostEvent, HostMessage, Report, SessionAction};
use leasehand_model::records::{Grant, Head, HostRecord, Record};
use leasehand_model::request::{Cancel, ForgetRuns, Submission};
use leasehand_model::{Action, Content, ControllerId, Lock, Moment, Now, Outcome, Script, Step, Upload, Workflow};
use serde_json::json;

const SEEDS: u64 = 120;
const ME: ControllerId = ControllerId(1);
/// A run that has had so many attempts is cancelled, which keeps the test short.
const MAX_STARTS: usize = 8;

/// A leader of two hosts with the longest names, whose agents fail every attempt with the largest result.
struct Bench {
    leader: Leader,
    now: Now,
    starts: usize,
    /// The bytes of all the events that have been committed.
    logged: usize,
}

#[test]
fn whatever_is_admitted_can_be_committed() {
    let admitted = (0..SEEDS).filter(|seed| {
        let (mut bench, workflow) = (Bench::new(), workflow(&mut Rng::with_seed(*seed)));
        let outcome = bench.carry_out(workflow, MAX_STARTS);
        outcome.unwrap_or_else(|problem| panic!("seed {seed}: {problem}"))
    });
    let admitted = admitted.count() as u64;
    assert!((SEEDS / 4..SEEDS * 9 / 10).contains(&admitted), "{admitted} were admitted, so the limits were not met");
}

#[test]
fn the_largest_item_can_be_committed_with_the_most_attempts() {
    let mut step = Step::exec(["true"]);
    step.items = vec![json!("x".repeat(MAX_RUN_BYTES - 1_000)).to_string()];
    (step.retries, step.any, step.retry_delay) = (MAX_RETRIES, true, Some(Duration::ZERO));
    let mut bench = Bench::new();
    assert_eq!(bench.carry_out(Workflow::new("all", step), usize::MAX), Ok(true));
    assert_eq!(bench.starts, MAX_RETRIES as usize + 1);
    assert!(bench.logged < MAX_REPEATED_ITEM_BYTES, "its events take {} bytes", bench.logged);
}

#[test]
fn the_most_hosts_can_be_committed_with_long_names() {
    let name = |number| format!("web-{number:06}.rack-{:02}.eu-west.example.net", number % 97);
    let mut step = Step::exec(["true"]);
    step.any = true;
    let mut bench = Bench::of((0..MAX_HOSTS).map(name), features::KNOWN);
    assert_eq!(bench.carry_out(Workflow::new("all", step), MAX_STARTS), Ok(true));
    assert_eq!(bench.starts, 1);
}

#[test]
fn compressed_lists_have_a_limit_together_and_give_their_room_back_when_archived() {
    let Bench { mut leader, now, .. } = Bench::of((0..1_000).map(|number| format!("{number:0250}")), features::KNOWN);
    let submit = |leader: &mut Leader, steps| {
        let mut workflow = Workflow::new("all", Step::exec(["true"]));
        workflow.steps[0].hosts = "all".into();
        (workflow.steps, workflow.delay) = (vec![workflow.steps[0].clone(); steps], Duration::from_secs(60));
        let submitted = leader.serve(now, Submission { workflow, user: FOUNDER.into(), ..Default::default() });
        leader.take_transitions();
        submitted.map(|submitted| submitted.run).map_err(|refusal| format!("{refusal:?}"))
    };
    let runs = Vec::from_iter((0..100).map_while(|_| submit(&mut leader, 32).ok()));
    assert_eq!(runs.len(), MAX_PACKED_HOSTS_BYTES / (33 * 1_000 * (250 + 48)));
    assert!(submit(&mut leader, 32).unwrap_err().contains("very long lists of hosts"));
    submit(&mut leader, 1).unwrap();

    leader.serve(now, Cancel { runs: runs[..1].to_vec(), ..Default::default() }).unwrap();
    leader.work(now, u64::MAX);
    assert!(submit(&mut leader, 32).is_err());
    assert!(leader.view().backlog().jobs >= 5_000, "the archiver is to take it at once");
    leader.serve(now, ForgetRuns(runs[..1].to_vec())).unwrap();
    submit(&mut leader, 32).unwrap();
}

#[test]
fn names_that_do_not_fit_are_refused_with_the_cause() {
    let mut rng = Rng::with_seed(1);
    let alike = |count| Vec::from_iter((0..count).map(|number| format!("{number:0250}")));
    let random = Vec::from_iter((0..8_000).map(|_| String::from_iter((0..250).map(|_| rng.alphanumeric()))));
    for (names, known, cause) in [
        (alike(4_000), &[][..], "\"packed-hosts\""),
        (alike(MAX_HOST_LIST_BYTES / 250 + 1), features::KNOWN, "take more than 8MiB"),
        (random, features::KNOWN, "the limit is 900KiB"),
    ] {
        let Bench { mut leader, now, .. } = Bench::of(names, known);
        let workflow = Workflow::new("all", Step::exec(["true"]));
        let refusal = leader.serve(now, Submission { workflow, user: FOUNDER.into(), ..Default::default() });
        assert!(format!("{refusal:?}").contains(&cause.escape_debug().to_string()), "{refusal:?}");
    }
}

/// One or two parts of the workflow take nearly all the room that a run has, or a little more.
fn workflow(rng: &mut Rng) -> Workflow {
    let mut workflow = Workflow::new("all", Step::exec(["true"]));
    workflow.steps[0].retries = rng.u32(..3);
    let parts = rng.usize(1..=2);
    for _ in 0..parts {
        let bytes = (MAX_RUN_BYTES + 8_000 - rng.usize(..30_000)) / parts;
        let (step, text) = (&mut workflow.steps[0], |bytes| "x".repeat(bytes));
        match rng.u8(..12) {
            0 => step.items = vec![json!(text(bytes)).to_string()],
            1 => step.items = vec![json!(text(bytes / 100 - 6)).to_string(); 100],
            2 => step.env.extend((0..8).map(|number| (format!("V{number}"), text(bytes / 8)))),
            3 => {
                let (mut script, count) = (Script::default(), (bytes / 78).min(MAX_ITEMS));
                script.per_item = vec![Content::Uploaded(Upload::new("a".repeat(64), 1 << 20)); count];
                (step.action, step.items) = (Action::Script(script), vec!["1".into(); count]);
            }
            4 => step.locks = (0..MAX_LOCKS).map(|number| Lock::new(format!("{number}{}", text(120)), 1)).collect(),
            5 => workflow.always = vec![Step::exec([text(bytes / (MAX_STEPS - 1) - 20)]); MAX_STEPS - 1],
            6 => workflow.hosts = format!("all|{}", "x*".repeat(bytes / 2)),
            7 => {
                // The reason for its expiry quotes the window.
                workflow.only_during = vec![format!("Mon{}03:00-04:00", " ".repeat(bytes))];
                workflow.expire = Some(Duration::from_secs(1));
            }
            8 => {
                (workflow.templates, step.items_from) = (true, "inputs.list".into());
                workflow.inputs.insert("list".into(), json!([text(bytes / 2)]).to_string());
            }
            9 => {
                // The refusal of each job quotes what it expanded to.
                (workflow.templates, step.user) = (true, format!("{{{{ host.name[:1] * {bytes} }}}}"));
            }
            10 => (workflow.templates, step.when) = (true, format!("host.facts['{}']", text(bytes))),
            _ => (workflow.templates, step.stdin) = (true, Some(Content::Inline(text(bytes).into()))),
        }
    }
    workflow
}

impl Bench {
    fn new() -> Bench {
        Bench::of(["a", "b"].map(|letter| letter.repeat(253)), &[])
    }

    fn of(names: impl IntoIterator<Item = String>, known: &'static [Feature]) -> Bench {
        let hour = Duration::from_secs(3_600);
        let config = Config {
            me: ME,
            lease: hour,
            retain: hour,
            seed: 0,
            measure: layout::size,
            features: known,
            safe_mode: false,
        };
        let host = |name: String| {
            let (name, grant) = (name.parse().unwrap(), Grant { controller: ME, ..Default::default() });
            Record::Host(Box::new(HostRecord { name, grant, slots: 1, online: true, ..Default::default() }))
        };
        let (now, controllers) =
            (Now::default(), BTreeMap::from([(ME, Member { ttl: hour, features: features::names(known) })]));
        let mut leader =
            Leader::load(config, now, Head::default(), names.into_iter().map(host).collect(), &controllers);
        leader.handle(now, Input::Founder("key".into()));
        Bench { leader, now, starts: 0, logged: 0 }
    }

    /// Whether the workflow was admitted. If so, it has run to its end.
    fn carry_out(&mut self, workflow: Workflow, max_starts: usize) -> Result<bool, String> {
        let submission = Submission { workflow, user: FOUNDER.into(), ..Default::default() };
        let Ok(submitted) = self.step(|leader, now| leader.serve(now, submission))? else { return Ok(false) };
        for _ in 0..100_000 {
            if self.leader.view().run(submitted.run).is_some_and(|run| run.state.is_final()) {
                return Ok(true);
            }
            if self.starts >= max_starts {
                let cancel = Cancel { runs: vec![submitted.run], ..Default::default() };
                self.step(|leader, now| leader.serve(now, cancel))?.map_err(|failure| format!("{failure:?}"))?;
            }
            let later = Duration::from_secs(1);
            self.now = Now { steady: Moment(self.now.steady.0) + later, wall: self.now.wall + later };
            self.step(|leader, now| leader.work(now, u64::MAX))?;
        }
        Err("the run never ended".into())
    }

    /// Makes a call, commits what comes of it, and answers each start order.
    fn step<T>(&mut self, call: impl FnOnce(&mut Leader, Now) -> T) -> Result<T, String> {
        let result = call(&mut self.leader, self.now);
        if let Some(fault) = self.leader.fault() {
            return Err(fault.to_string());
        }
        self.commit().map(|()| result)
    }

    fn commit(&mut self) -> Result<(), String> {
        for mut transaction in Transaction::pack(self.leader.take_transitions()) {
            let leader_messages = std::mem::take(&mut transaction.leader_messages);
            let ops = transaction.into_ops();
            check_commit(&[], &ops).map_err(|error| error.to_string())?;
            let events = ops.iter().filter(|op| matches!(op, Op::Put { key, .. } if key.starts_with(layout::EVENTS)));
            self.logged += events.map(Op::size).sum::<usize>();
            for (_, message) in leader_messages {
                let SessionAction::Order(order) = message.action else { continue };
                let Command::Start(start) = order.command else { continue };
                self.starts += 1;
                let event = HostEvent::Report(Box::new(Report { attempt: start.attempt, outcome: largest_failure() }));
                let message = HostMessage { host: message.host, session: message.session, event };
                self.step(|leader, now| leader.handle(now, Input::Host(ME, message)))?;
            }
        }
        Ok(())
    }
}

fn largest_failure() -> Outcome {
    let mut outcome = Outcome::default();
    (outcome.ran, outcome.exit_code, outcome.signal) = (true, Some(i32::MIN), Some(i32::MIN));
    (outcome.detail, outcome.runtime) = ("x".repeat(2 * MAX_DETAIL_BYTES), Duration::MAX);
    for extent in [&mut outcome.stdout, &mut outcome.stderr] {
        (extent.size, extent.dropped, extent.unsent) = (u64::MAX, u64::MAX, true);
        extent.tail = vec![0; 2 * MAX_INLINE_OUTPUT].into();
    }
    outcome.outputs = (0..MAX_OUTPUTS_BYTES / 256).map(|key| (format!("{key:03}"), "x".repeat(253))).collect();
    outcome
}
