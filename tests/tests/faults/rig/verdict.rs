//! Completes the history, has it checked, and prints the figures.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};
use std::{fs, mem};

use futures::{StreamExt, stream};
use leasehand_client::{Error, Event, EventKind, JobState, Stream};
use leasehand_tests::check::{Guarantee, check};
use leasehand_tests::harness::wait_until;
use leasehand_tests::history::{FaultKind, Inspection, Logged, Reading, Time};

use super::job::Truth;
use super::record::{Followed, Notes};
use super::{Rig, SIZE, SLACK, host, notifier};

/// How long an agent may take to clear away an ended attempt: the longest pause between two uploads, twice over.
const CLEARED_WITHIN: Duration = Duration::from_secs(10);

/// What a test expects besides the guarantees.
#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    /// No attempt is lost, and no host goes offline.
    NoLoss,
    /// Only hosts that were silenced or wrecked lose attempts or go offline, and some silence put NoOrphans to the test.
    Orphans,
    /// No host goes offline, and only guarded attempts are lost.
    GuardedLosses,
    /// Runs may vanish, and every host is offline until it attaches again.
    Restored,
}

impl Rig {
    /// Reports the time since `from`, and asserts a stated deadline, with the slack that the checkers allow.
    pub fn deadline(&self, what: &str, from: Time, bound: Duration) {
        let taken = self.now() - from;
        let verdict = if taken <= bound { "within" } else { "OVER" };
        self.say(format!("{what}: {:.2} s, {verdict} {:.1} s", taken.as_secs_f64(), bound.as_secs_f64()));
        assert!(taken <= bound + SLACK, "{what} took {taken:?}, and is promised within {bound:?}");
    }

    /// Reports the time since `from`, of which nothing is promised.
    pub fn speed(&self, what: &str, from: Time) {
        self.say(format!("{what}: {:.2} s", (self.now() - from).as_secs_f64()));
    }

    /// Writes past the test runner, which hides what passing tests print.
    pub fn say(&self, text: impl AsRef<str>) {
        text.as_ref().lines().for_each(|line| _ = writeln!(std::io::stderr(), "    {line}"));
    }

    /// Adds the log as it stands to the history, so that a restore cannot take it away.
    pub async fn keep_log(&mut self) {
        self.log.extend(self.cluster.events("").await.into_iter().map(|event| (event.seq, event)));
    }

    pub async fn finish(mut self, expect: Expect) {
        self.settle().await;
        self.traffic.take().expect("there was traffic").stop().await;
        let inspections = self.inspect().await;
        self.keep_log().await;
        let last = self.log.keys().next_back().copied();
        wait_until("every reader of the log to reach its end", || {
            self.record.notes().history.event_readers.iter().all(|one| one.events.last().map(|event| event.seq) >= last)
        })
        .await;
        self.readers.shutdown().await;

        let Notes { mut history, followed, mut errors } = mem::take(&mut *self.record.notes());
        if expect == Expect::Restored {
            let read = history.event_readers.iter().flat_map(|follower| &follower.events);
            read.for_each(|event| _ = self.log.entry(event.seq).or_insert_with(|| event.clone()));
        }
        let runs = self.log.values().filter(|event| event.kind == EventKind::RunSubmitted).filter_map(Event::run_id);
        let views = stream::iter(runs).map(|run| self.record.view(&self.cluster.client, run)).buffered(8);
        for view in views.collect::<Vec<_>>().await {
            match view {
                Ok(view) => history.finals.push(view),
                Err(error) => errors.push(error),
            }
        }
        let logged = |event: &Event| Logged { at: self.record.time_of(event.time), event: event.clone() };
        let truths = self.record.truths();
        history.log = self.log.values().map(logged).collect();
        history.readings = followed.iter().flat_map(|seen| readings(seen, &truths)).collect();
        history.processes = truths.into_iter().map(|truth| truth.process).collect();
        history.samples.sort_by_key(|view| view.at);
        history.subscribers.extend([notifier::outcome(&self.cluster.client, &self.receiver, last.unwrap_or(0)).await]);
        history.inspections = inspections;
        history.breakdowns = self.breakdowns();

        let struck = |name: &str| {
            history.faults.iter().any(|fault| {
                matches!(&fault.kind, FaultKind::Silent(host) | FaultKind::Wrecked(host) if host.as_str() == name)
            })
        };
        let ends = self.log.values().filter(|event| event.kind != EventKind::JobLateResult);
        let attempts = ends.filter_map(|event| event.job.as_ref()?.attempts.last());
        let lost: Vec<_> = attempts.filter(|attempt| attempt.state == JobState::Lost).collect();
        let offline = self.log.values().filter(|event| event.kind == EventKind::HostOffline);
        let offline: Vec<_> = offline.filter_map(|event| event.tag.split('/').nth(1)).collect();
        let report = check(&history);
        let (runs, starts, lines) = (history.finals.len(), history.processes.len(), self.heard.iter().sum::<usize>());
        self.say(format!("{runs} runs, {starts} starts, {} lost; hosts that went offline: {offline:?}", lost.len()));
        if !self.heard.is_empty() {
            let clients = self.heard.len();
            self.say(format!(
                "attached clients that saw each line once and the true exit code: {clients} ({lines} lines)"
            ));
        }
        self.say(report.to_string());

        let least = |guarantee| match guarantee {
            Guarantee::NoOrphans => u64::from(expect == Expect::Orphans),
            Guarantee::Cancellable | Guarantee::NoFalseLoss | Guarantee::Explained => 2,
            Guarantee::Contained | Guarantee::KilledForCause | Guarantee::NothingIgnored => 2,
            Guarantee::WithinBudget | Guarantee::Approved | Guarantee::Notified => 2,
            _ => 10,
        };
        report.verdict(least).unwrap_or_else(|problem| panic!("{problem}\nfaults: {:#?}", history.faults));
        errors.retain(|error| !(expect == Expect::Restored && matches!(error, Error::NotFound(_))));
        assert!(errors.is_empty(), "requests failed: {errors:#?}");
        match expect {
            Expect::NoLoss => assert!(lost.is_empty() && offline.is_empty(), "lost: {lost:#?}"),
            Expect::Orphans => {
                assert!(lost.iter().all(|attempt| struck(attempt.host.as_str())), "a healthy host lost: {lost:#?}");
                assert!(offline.iter().all(|name| struck(name)), "a healthy host went offline");
            }
            Expect::GuardedLosses => assert!(offline.is_empty(), "a healthy host went offline"),
            Expect::Restored => {}
        }
    }

    /// What the controllers logged of panics, faults and commits that the store refused for their size.
    fn breakdowns(&self) -> Vec<String> {
        let files = fs::read_dir(self.cluster.sandbox.path("logs")).unwrap().flatten();
        let ours = files.filter(|file| file.file_name().to_string_lossy().contains("-controller-"));
        let logs: String = ours.map(|file| fs::read_to_string(file.path()).unwrap()).collect();
        let signs = ["panicked at", "overflowed its stack", "met a fault", "a commit has"];
        logs.lines().filter(|line| signs.iter().any(|sign| line.contains(sign))).map(str::to_owned).collect()
    }

    async fn inspect(&self) -> Vec<Inspection> {
        let began = Instant::now();
        loop {
            let mut inspections: Vec<_> = (0..SIZE).map(|index| self.inspect_host(index)).collect();
            let locks = self.cluster.client.locks().await.unwrap().into_iter().map(|lock| format!("{lock:?}"));
            inspections.push(Inspection { place: "the leader".into(), leftovers: locks.collect() });
            if inspections.iter().all(|found| found.leftovers.is_empty()) || began.elapsed() > CLEARED_WITHIN {
                return inspections;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    fn inspect_host(&self, index: usize) -> Inspection {
        let agent = &self.cluster.agents[index];
        let journal = fs::read_dir(format!("{}/journal", agent.dir)).unwrap().flatten();
        let entries = journal.filter(|entry| entry.path().is_dir()).map(|entry| entry.path().display().to_string());
        let processes = agent.descendants().into_iter().map(|pid| format!("process {pid}"));
        Inspection { place: format!("the agent of {}", host(index)), leftovers: entries.chain(processes).collect() }
    }
}

fn readings(seen: &Followed, truths: &[Truth]) -> Vec<Reading> {
    let latest: BTreeMap<_, _> = seen.attempts().map(|attempt| (attempt.id, attempt)).collect();
    let reading = |attempt: &leasehand_client::Attempt| {
        let truth = truths.iter().find(|truth| truth.process.fence == attempt.fence);
        let own = seen.chunks.iter().filter(|chunk| (chunk.attempt, chunk.stream) == (attempt.id, Stream::Stdout));
        Reading {
            attempt: attempt.id,
            stream: Stream::Stdout,
            written: truth.map(Truth::written).unwrap_or_default(),
            from: 0,
            chunks: own.cloned().collect(),
            whole: matches!(attempt.state, JobState::Succeeded | JobState::Failed),
        }
    };
    latest.into_values().map(reading).collect()
}
