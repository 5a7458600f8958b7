//! Looks at the controller, its store and, if it leads, the cluster, and writes the page of metrics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use leasehand_model::leader::{MetricsScan, NotifierLag, Tally};
use leasehand_model::{HostState, WaitKind};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use tokio::time::timeout;

use super::schedules::Schedules;
use super::{By, Meters, notifiers};
use crate::node::Node;
use crate::store::Health;
use crate::upkeep::{Failures, Task};

/// Hosts, runs, jobs or rules in one call on the leader.
const SLICE: usize = 1_000;
/// The page then goes out without that part, well within Prometheus's own 10 s.
const STORE_WITHIN: Duration = Duration::from_secs(2);
const SCAN_WITHIN: Duration = Duration::from_secs(5);
const SCHEDULES_WITHIN: Duration = Duration::from_secs(2);

const JOB_WAITS: [WaitKind; 9] = {
    use WaitKind::*;
    [Dispatch, Host, Drain, Slot, Lock, Retry, LostAttempt, Window, Approval]
};
const RUN_WAITS: [WaitKind; 8] = {
    use WaitKind::*;
    [RunLock, Delay, Run, Window, Pause, Budget, Event, Approval]
};

/// Why this controller cannot serve calls just now, if it cannot. `node` is None until it has joined its cluster.
pub fn readiness(node: Option<&Node>) -> Result<(), &'static str> {
    let node = node.ok_or("it is waiting to join its cluster; see its log")?;
    let in_touch = node.registration.borrow().in_touch;
    let members = node.members.borrow();
    match &members.leader {
        _ if members.halted.is_some() => Err("the cluster is halted; see `leasehand status`"),
        _ if !in_touch => Err("it is out of touch with the store"),
        None => Err("no controller leads"),
        Some(elected) if elected.address == node.address && node.leading.borrow().is_none() => {
            Err("it is taking the lead")
        }
        Some(_) => Ok(()),
    }
}

/// The metrics, as OpenMetrics text.
pub async fn page(meters: &Meters, schedules: &mut Schedules, node: Option<&Node>) -> String {
    let (store, cluster, failures) = match node {
        Some(node) => {
            let (store, cluster, failures, _) = tokio::join!(
                timeout(STORE_WITHIN, node.store.health()),
                timeout(SCAN_WITHIN, scan(node)),
                timeout(STORE_WITHIN, Failures::read(node)),
                timeout(SCHEDULES_WITHIN, schedules.refresh(node))
            );
            (store.ok().and_then(Result::ok), cluster.ok().flatten(), failures.ok().and_then(Result::ok))
        }
        None => (None, None, None),
    };
    let mut page = Page(Registry::with_prefix("leasehand"));
    meters.register(&mut page.0);
    page.add_controller(node);
    page.gauge("store_up", "Whether the store answers", store.is_some().into());
    if let Some((node, store)) = node.zip(store) {
        page.add_store(&store, node.settings.high_water);
    }
    if let Some((cluster, lags)) = cluster {
        page.add_hosts(&cluster);
        page.add_work(&cluster);
        schedules.register(&mut page.0);
        notifiers::register(&lags, &mut page.0);
        if let Some(failures) = failures {
            let failing = Task::ALL.map(|task| (task.name(), f64::from(failures.problem(task).is_some())));
            page.gauges("upkeep_failing", "Whether a task of upkeep keeps failing", "task", failing.into_iter());
        }
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = prometheus_client::encoding::text::encode(&mut text, &page.0);
    text
}

/// Each slice is an input like any other, so the leader's own work goes on between them.
async fn scan(node: &Node) -> Option<(MetricsScan, Vec<NotifierLag>)> {
    let leader = node.leading.borrow().clone()?;
    let (mut scan, mut more) = (MetricsScan::default(), true);
    while more {
        (more, scan) = leader.read(move |view| (view.scan(&mut scan, SLICE), scan)).await.ok()?;
    }
    Some((scan, leader.read(|view| view.notifier_lags()).await.ok()?))
}

struct Page(Registry);

impl Page {
    fn add_controller(&mut self, node: Option<&Node>) {
        self.0.register("build", "The controller's version", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
        self.gauge("ready", "Whether /readyz says so", readiness(node).is_ok().into());
        let leads = node.is_some_and(|node| node.leading.borrow().is_some());
        self.gauge("leader", "Whether this controller leads", leads.into());
        let registered = node.map_or(0, |node| node.members.borrow().controllers.len());
        self.gauge("controllers", "Registered controllers", registered as u64);
        let dropped = ConstCounter::new(leasehand_telemetry::dropped_spans());
        self.0.register("spans_dropped", "Spans that did not reach the collector", dropped);
    }

    fn add_store(&mut self, store: &Health, high_water: u64) {
        self.gauge("store_size_bytes", "The size of the store's file, which etcd's quota counts", store.size);
        self.gauge("store_used_bytes", "How much of the store's file is in use", store.used);
        self.gauge("store_high_water_bytes", "The use above which no runs are taken", high_water);
        self.gauge("store_alarms", "Alarms that the store has raised", store.alarms.len() as u64);
        let down = store.members.iter().filter(|member| !member.healthy).count();
        self.gauge("store_members_down", "Members of the store that do not answer, or have no leader", down as u64);
    }

    fn add_hosts(&mut self, cluster: &MetricsScan) {
        let count = |state: &HostState| (state.as_str(), cluster.hosts.get(state).copied().unwrap_or(0) as f64);
        self.gauges("hosts", "Enrolled hosts", "state", HostState::ALL.iter().map(count));
        self.gauge("host_conflicts", "Hosts whose identity a second agent claims", cluster.conflicts);
        self.gauge("slots", "Slots of the hosts that are online", cluster.slots);
        self.gauge("attempts_running", "Attempts that hosts have been given", cluster.running);
    }

    fn add_work(&mut self, cluster: &MetricsScan) {
        self.gauge("runs_live", "Runs that have not ended", cluster.live_runs);
        self.gauge("runs_unarchived", "Runs that have ended and are still in the store", cluster.unarchived_runs);
        self.gauge("runs_awaiting_approval", "Runs with a pending request for approval", cluster.unapproved_runs);
        let by_reason = |kinds: &[WaitKind], tallies: &BTreeMap<WaitKind, Tally>| -> Vec<(&'static str, Tally)> {
            kinds.iter().map(|kind| (kind.as_str(), tallies.get(kind).copied().unwrap_or_default())).collect()
        };
        let count = |&(label, tally): &(&'static str, Tally)| (label, tally.count as f64);
        let oldest = |&(label, tally): &(&'static str, Tally)| (label, tally.oldest.as_secs_f64());
        let (jobs, runs) = (by_reason(&JOB_WAITS, &cluster.jobs), by_reason(&RUN_WAITS, &cluster.runs));
        self.gauges("queue_jobs", "Jobs in the queue", "reason", jobs.iter().map(count));
        self.gauges("queue_runs", "Runs whose next batch may not start", "reason", runs.iter().map(count));
        let waits = jobs.iter().chain(&runs).map(oldest);
        self.gauges("queue_oldest_wait_seconds", "The longest that one of them has waited", "reason", waits);
        let rules = [("active", false), ("paused", true)]
            .map(|(state, paused)| (state, cluster.rules.get(&paused).copied().unwrap_or_default()));
        self.gauges("rule_backlog_events", "Events that rules have yet to deal with", "state", rules.iter().map(count));
        let waits = rules.iter().map(oldest);
        self.gauges("rule_oldest_wait_seconds", "The age of the oldest event that a rule holds", "state", waits);
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value as i64));
    }

    fn gauges(&mut self, name: &str, help: &str, label: &'static str, all: impl Iterator<Item = (&'static str, f64)>) {
        let family = By::<Gauge<f64, AtomicU64>>::default();
        for (word, value) in all {
            // Both jobs and runs wait for windows, and the longer wait counts.
            let gauge = family.get_or_create_owned(&[(label, word)]);
            gauge.set(gauge.get().max(value));
        }
        self.0.register(name, help, family);
    }
}
