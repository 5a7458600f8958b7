//! Counts hosts, waiting work and rules' backlogs for the metrics, and looks at schedules, a slice at a time.
//!
//! Other inputs come between the slices, so the sums are of a short while and not of one instant.

use std::collections::BTreeMap;
use std::time::Duration;

use super::View;
use crate::context::cost;
use crate::scheduler::HostWaits;
use crate::{HostName, HostState, JobKey, RunId, RunState, ScheduleStatus, Timestamp, WaitKind};

/// What looking at a schedule costs besides the trial of its tick: reading its cron line, and finding six times.
const SCHEDULE_COST: u64 = 7 * cost::CALENDAR;

/// The sums so far, and where to go on.
#[derive(Default)]
pub struct MetricsScan {
    pub hosts: BTreeMap<HostState, u64>,
    pub conflicts: u64,
    /// Of the hosts that are online.
    pub slots: u64,
    pub running: u64,
    pub live_runs: u64,
    pub unarchived_runs: u64,
    /// Runs with a pending request for approval, whatever else they wait for.
    pub unapproved_runs: u64,
    pub jobs: BTreeMap<WaitKind, Tally>,
    /// Runs whose next batch may not start. Their jobs are not in the queue.
    pub runs: BTreeMap<WaitKind, Tally>,
    /// Events that rules have yet to deal with, by whether the rule is paused.
    pub rules: BTreeMap<bool, Tally>,
    next: ScanCursor,
    host_waits: HostWaits,
}

/// How many wait, and the longest that any has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    pub oldest: Duration,
}

/// What the metrics say of one schedule.
#[derive(Clone, Copy, Debug)]
pub struct ScheduleHealth {
    pub is_paused: bool,
    pub has_problem: bool,
    pub last_state: Option<RunState>,
    pub last_success_at: Option<Timestamp>,
    /// Its first tick after its last success, or after it was added if that is later.
    pub due_at: Option<Timestamp>,
}

#[derive(Default)]
enum ScanCursor {
    #[default]
    Start,
    HostsFrom(Option<HostName>),
    RunsFrom(RunId),
    JobsFrom((RunId, JobKey)),
    RulesAfter(String),
    End,
}

impl View<'_> {
    /// Adds about `budget` things to the scan. True if there are more.
    pub fn scan(self, scan: &mut MetricsScan, mut budget: usize) -> bool {
        while budget > 0 && !matches!(scan.next, ScanCursor::End) {
            scan.next = match std::mem::take(&mut scan.next) {
                ScanCursor::Start => {
                    scan.live_runs = self.runs.live_count() as u64;
                    scan.unarchived_runs = self.backlog().runs as u64;
                    ScanCursor::HostsFrom(None)
                }
                ScanCursor::HostsFrom(first) => self.scan_hosts(scan, first, &mut budget),
                ScanCursor::RunsFrom(first) => self.scan_runs(scan, first, &mut budget),
                ScanCursor::JobsFrom(first) => {
                    let count = |kind, age| scan.jobs.entry(kind).or_default().add(1, age);
                    let next = self.explainer().scan(first, &mut budget, &mut scan.host_waits, count);
                    next.map_or(ScanCursor::RulesAfter(String::new()), ScanCursor::JobsFrom)
                }
                ScanCursor::RulesAfter(last) => self.scan_rules(scan, &last, &mut budget),
                ScanCursor::End => ScanCursor::End,
            };
        }
        !matches!(scan.next, ScanCursor::End)
    }

    /// The health of the first of these schedules, as many as cost one round of work, and what they have cost.
    /// It is `None` for one that is gone.
    pub fn schedule_health(self, names: &[String]) -> (Vec<Option<ScheduleHealth>>, u64) {
        let start = self.cx.meter.total();
        let spent = || self.cx.meter.total() - start;
        let affordable = names.iter().take_while(|_| spent() < cost::ROUND);
        (affordable.map(|name| self.health_of(name)).collect(), spent())
    }

    fn health_of(self, name: &str) -> Option<ScheduleHealth> {
        self.cx.meter.charge(SCHEDULE_COST);
        let ScheduleStatus { schedule, paused, problem, last_state, last_success_at, .. } = self.schedule(name).ok()?;
        let added = self.catalog.schedules.find(name).ok()?.anchor;
        let since = last_success_at.map_or(added, |success| success.max(added));
        let due_at = schedule.cadence().ok().and_then(|cadence| cadence.next_after(added.0, since.0)).map(Timestamp);
        Some(ScheduleHealth { is_paused: paused, has_problem: problem.is_some(), last_state, last_success_at, due_at })
    }

    fn scan_hosts(self, scan: &mut MetricsScan, first: Option<HostName>, budget: &mut usize) -> ScanCursor {
        for host in self.fleet.starting_at(first.as_ref()) {
            if *budget == 0 {
                return ScanCursor::HostsFrom(Some(host.record().name.clone()));
            }
            *budget -= 1;
            *scan.hosts.entry(host.state()).or_default() += 1;
            scan.conflicts += u64::from(host.record().rival.is_some());
            scan.slots += if host.state() == HostState::Online { host.record().slots.into() } else { 0 };
            scan.running += host.running().len() as u64;
        }
        ScanCursor::RunsFrom(RunId::default())
    }

    fn scan_runs(self, scan: &mut MetricsScan, first: RunId, budget: &mut usize) -> ScanCursor {
        for run in self.runs.live(first..) {
            let execution = run.execution();
            if *budget == 0 {
                return ScanCursor::RunsFrom(execution.record().id);
            }
            *budget -= 1;
            scan.unapproved_runs += u64::from(execution.pending_approvals().next().is_some());
            let Some(kind) = run.gate().map(|(_, gate)| gate.kind()) else { continue };
            let since = execution.progress().cleared.unwrap_or(execution.record().submitted);
            scan.runs.entry(kind).or_default().add(1, self.cx.now().steady.since(since));
        }
        ScanCursor::JobsFrom(Default::default())
    }

    fn scan_rules(self, scan: &mut MetricsScan, last: &str, budget: &mut usize) -> ScanCursor {
        for lag in self.catalog.rules.lags(self.cx.head().event, last) {
            let age = lag.oldest.map(|time| self.cx.now().wall.since(time)).unwrap_or_default();
            scan.rules.entry(lag.is_paused).or_default().add(lag.events, age);
            *budget -= 1;
            if *budget == 0 {
                return ScanCursor::RulesAfter(lag.rule.to_owned());
            }
        }
        ScanCursor::End
    }
}

impl Tally {
    fn add(&mut self, count: u64, age: Duration) {
        self.count += count;
        self.oldest = self.oldest.max(age);
    }
}
