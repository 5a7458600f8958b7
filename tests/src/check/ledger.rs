//! Joins a history's log, requests and processes by run and by attempt.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_model::limits::DEFAULT_GRACE;
use leasehand_model::{Action, Attempt, AttemptId, EventKind, HostName, Phase, RunId, Step, Workflow};

use crate::history::{Bounds, History, Logged, Process, Time};

/// An index of one [`History`] by run and by attempt, which all the checkers share.
///
/// It judges nothing: where the log repeats an event, the first is kept, and events of unknown runs are left out. A
/// restore can undo acknowledged work, so a checker asks [`undone`](Self::undone) before it holds a run to what was
/// said of it.
pub struct Ledger<'a> {
    pub history: &'a History,
    /// The runs in the log whose workflows are known.
    pub runs: BTreeMap<RunId, RunFacts<'a>>,
    pub attempts: BTreeMap<AttemptId, AttemptFacts<'a>>,
    pub by_fence: BTreeMap<u64, AttemptId>,
}

pub struct RunFacts<'a> {
    pub workflow: &'a Workflow,
    pub submitted: &'a Logged,
    pub started: Option<&'a Logged>,
    pub finished: Option<&'a Logged>,
}

pub struct AttemptFacts<'a> {
    pub id: AttemptId,
    pub host: &'a HostName,
    pub fence: u64,
    pub step: &'a Step,
    pub phase: Phase,
    pub started: &'a Logged,
    /// The first event that gave it a final state, and the attempt as that shows it.
    pub ended: Option<(&'a Logged, &'a Attempt)>,
    pub processes: Vec<&'a Process>,
}

impl<'a> Ledger<'a> {
    pub fn new(history: &'a History) -> Ledger<'a> {
        let named: BTreeMap<_, _> = history.submissions.iter().map(|s| (&s.workflow.name, &s.workflow)).collect();
        let scheduled: BTreeMap<_, _> = history.schedules.iter().map(|s| (&s.name, &s.workflow)).collect();
        let ruled: BTreeMap<_, _> = history.rules.iter().map(|rule| (&rule.name, &rule.workflow)).collect();
        let mut ledger =
            Ledger { history, runs: BTreeMap::new(), attempts: BTreeMap::new(), by_fence: BTreeMap::new() };
        let mut versions = BTreeMap::new();
        for logged in &history.log {
            if let Some(runbook) = logged.event.audit.as_ref().and_then(|details| details.runbook.as_ref()) {
                let data: serde_json::Value = serde_json::from_str(&logged.event.data).unwrap_or_default();
                versions.insert((Some(&runbook.name), data["version"].as_u64()), &runbook.workflow);
            }
            match &logged.event.run {
                Some(run) if logged.event.kind == EventKind::RunSubmitted => {
                    let asked = scheduled.get(&run.schedule).or(ruled.get(&run.rule)).or(named.get(&run.name));
                    // Whoever starts a runbook gives no steps. They are those of the version that the run is said to be of.
                    let stored = versions.get(&(run.runbook.as_ref(), run.runbook_version.map(u64::from)));
                    let is_whole = |workflow: &&&Workflow| workflow.all_steps().next().is_some();
                    if let Some(workflow) = asked.and_then(|asked| Some(asked).filter(is_whole).or(stored)) {
                        let facts = RunFacts { workflow, submitted: logged, started: None, finished: None };
                        ledger.runs.entry(run.id).or_insert(facts);
                    }
                }
                _ => _ = ledger.enter(logged),
            }
        }
        for process in &history.processes {
            if let Some(attempt) = ledger.by_fence.get(&process.fence).and_then(|id| ledger.attempts.get_mut(id)) {
                attempt.processes.push(process);
            }
        }
        ledger
    }

    /// Whether a restore undid part of the run, so that the store need not agree with what was said before.
    pub fn undone(&self, run: RunId) -> bool {
        let slack = self.history.bounds.slack;
        self.history.restores.iter().any(|restore| {
            self.runs.get(&run).is_none_or(|run| {
                run.submitted.at <= restore.at && run.finished.is_none_or(|end| end.at + slack >= restore.backup)
            })
        })
    }

    /// Whether a restore undid what happened at this time.
    pub fn undone_at(&self, at: Time) -> bool {
        let slack = self.history.bounds.slack;
        self.history.restores.iter().any(|restore| restore.backup <= at + slack && at <= restore.at)
    }

    /// The attempts of the runs that no restore touched.
    pub fn intact_attempts(&self) -> impl Iterator<Item = &AttemptFacts<'a>> {
        self.attempts.values().filter(|attempt| !self.undone(attempt.id.run))
    }

    fn enter(&mut self, logged: &'a Logged) -> Option<()> {
        let run = self.runs.get_mut(&logged.event.run_id()?)?;
        let attempt = logged.event.job.as_ref().and_then(|job| job.attempts.last());
        match logged.event.kind {
            EventKind::RunStarted => _ = run.started.get_or_insert(logged),
            EventKind::RunFinished => _ = run.finished.get_or_insert(logged),
            EventKind::JobStarted => {
                let Attempt { id, host, fence, .. } = attempt?;
                let (_, phase, step) = run.step(id.job.step)?;
                let facts = AttemptFacts {
                    id: *id,
                    host,
                    fence: *fence,
                    step,
                    phase,
                    started: logged,
                    ended: None,
                    processes: vec![],
                };
                self.attempts.entry(*id).or_insert(facts);
                self.by_fence.insert(*fence, *id);
            }
            EventKind::JobRetrying | EventKind::JobFinished => {
                self.attempts.get_mut(&attempt?.id)?.ended.get_or_insert((logged, attempt?));
            }
            _ => {}
        }
        Some(())
    }
}

impl<'a> RunFacts<'a> {
    /// A step by its index, with the index of its stage and its list.
    pub fn step(&self, index: u32) -> Option<(Option<usize>, Phase, &'a Step)> {
        let lists = self.workflow.step_lists();
        lists.flat_map(|(stage, phase, steps)| steps.iter().map(move |step| (stage, phase, step))).nth(index as usize)
    }
}

impl AttemptFacts<'_> {
    /// When it was given a final state, or never.
    pub fn end(&self) -> Time {
        self.ended.map_or(Time::MAX, |(logged, _)| logged.at)
    }

    /// How long its host may be silent before the attempt is lost.
    pub fn silence_limit(&self, bounds: &Bounds) -> Duration {
        bounds.lease.max(self.step.lost_after.unwrap_or_default())
    }

    /// Whether it ends with its host's next boot, whatever its process does and however long the host is silent.
    pub fn is_reboot(&self) -> bool {
        matches!(self.step.action, Action::Reboot(_))
    }

    pub fn grace(&self) -> Duration {
        self.step.grace.unwrap_or(DEFAULT_GRACE)
    }
}

impl Process {
    /// When it ended, or never.
    pub(super) fn end(&self) -> Time {
        self.ended.unwrap_or(Time::MAX)
    }
}
