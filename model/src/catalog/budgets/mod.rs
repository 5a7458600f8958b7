//! Keeps the disruption budgets, and knows which hosts count against each.
//!
//! A host is out while it is offline, while a batch of a run with the budget has it, and after such a run has failed
//! there. Only the last of those is stored here.

mod census;
mod usage;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use self::census::Census;
use self::usage::Usage;
pub(crate) use self::usage::{Claim, HostOutcome};
use super::registry::{Registry, Resource};
use crate::admission::ensure;
use crate::api::user::parse_host_limit;
use crate::context::{LeaderContext, cost};
use crate::fleet::{Fleet, HostEntry};
use crate::limits::{MAX_BUDGETS, MAX_LIMIT_BYTES};
use crate::records::{FailedHost, Key, Record};
use crate::request::{ReleaseHost, RemoveBudget};
use crate::syntax::{Amount, Target, check_label, check_name};
use crate::{Budget, BudgetStatus, Event, EventKind, HostName, OutCause, OutHost, Refusal, RunId};

/// The hosts that a status names.
const MAX_LISTED_HOSTS: usize = 100;

#[derive(Default)]
pub(crate) struct Budgets {
    registry: Registry<BudgetEntry>,
    /// It is kept apart, since runs may go on while their budget is replaced, or removed and set again.
    usage: BTreeMap<String, Usage>,
}

pub(crate) struct BudgetEntry {
    budget: Budget,
    /// None if only a newer version can read it. It then covers every host.
    hosts: Option<Target>,
    max_out: Amount,
    /// The hosts on which a run has failed.
    failed: BTreeMap<HostName, FailedHost>,
}

impl Resource for BudgetEntry {
    const NOUN: &str = "budget";
    const LIMIT: usize = MAX_BUDGETS;

    fn name(&self) -> &str {
        &self.budget.name
    }

    /// The failed hosts may be too many for one transition, so they are stored and deleted one by one.
    fn records(&self) -> Vec<Record> {
        vec![Record::Budget(self.budget.clone())]
    }
}

impl Budgets {
    pub fn load(&mut self, budget: Budget) {
        self.registry.load(BudgetEntry::new(budget));
    }

    /// Its budget must have been loaded.
    pub fn load_failed(&mut self, failed: FailedHost) {
        if let Some(entry) = self.registry.get_mut(&failed.budget) {
            entry.failed.insert(failed.host.clone(), failed);
        }
    }

    pub fn check_exists(&self, name: &str) -> Result<(), Refusal> {
        self.registry.find(name).map(drop)
    }

    /// Checks a budget, and changes nothing.
    pub fn check(&self, cx: &LeaderContext, fleet: &Fleet, budget: Budget) -> Result<(), Refusal> {
        self.prepare(cx, fleet, budget).map(drop)
    }

    pub(super) fn prepare(&self, cx: &LeaderContext, fleet: &Fleet, budget: Budget) -> Result<BudgetEntry, Refusal> {
        let Budget { name, hosts, max_out, per, from_config } = budget;
        check_name("budget", &name)?;
        ensure(hosts.len() <= MAX_LIMIT_BYTES, || format!("a budget's --hosts may have {MAX_LIMIT_BYTES} bytes"))?;
        let (hosts, max_out) = (parse_host_limit(&hosts)?.to_string(), max_out.parse::<Amount>()?.to_string());
        // A mistyped target would cover nothing, and so protect nothing.
        let covered = fleet.select(cx, &hosts)?;
        let per = if per.is_empty() { per } else { check_label(&per, "any")?.0 };
        let has_label = |name| fleet.get(name).is_some_and(|host| host.record().labels.contains_key(&per));
        ensure(per.is_empty() || covered.iter().any(has_label), || {
            format!("none of the budget's hosts has the label `{per}`")
        })?;
        self.registry.check_room(&name)?;
        Ok(BudgetEntry::new(Budget { name, hosts, max_out, per, from_config }))
    }

    /// The hosts that had failed under a budget of the same name stay out.
    pub(super) fn put(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        mut entry: BudgetEntry,
        user: &str,
    ) -> BudgetStatus {
        let Budget { name, hosts, max_out, per, from_config: _ } = entry.budget.clone();
        if let Some(earlier) = self.registry.get_mut(&name) {
            entry.failed = std::mem::take(&mut earlier.failed);
        }
        self.recount(cx, &name);
        let status = self.status(cx, fleet, &entry);
        self.registry.put(cx, entry);
        announce(cx, &name, user, json!({"change": "set", "hosts": hosts, "max_out": max_out, "per": per}));
        status
    }

    /// The runs that wait for it go on without a limit.
    pub fn remove(&mut self, cx: &mut LeaderContext, RemoveBudget { name, user }: RemoveBudget) -> Result<(), Refusal> {
        for host in Vec::from_iter(self.registry.find(&name)?.failed.keys().cloned()) {
            self.forgive(cx, &name, &host);
            cx.seal();
        }
        self.registry.remove(cx, &name)?;
        self.recount(cx, &name);
        announce(cx, &name, &user, json!({"change": "remove"}));
        Ok(())
    }

    /// Releasing a host that has not failed changes nothing, so that a client may repeat the request.
    pub fn release(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: ReleaseHost) -> Result<(), Refusal> {
        let ReleaseHost { budget, host, user } = request;
        let entry = self.registry.find(&budget)?;
        if !entry.failed.contains_key(&host) {
            let is_covered = fleet.get(&host).is_some_and(|host| entry.group_of(host).is_some());
            return ensure(is_covered, || format!("budget {budget} has no host {host}"));
        }
        self.forgive(cx, &budget, &host);
        announce(cx, &budget, &user, json!({"change": "release", "host": host}));
        Ok(())
    }

    /// A page of the budgets whose names come after `after`. Each may take a look at the whole fleet, so a page that is
    /// not the last may be shorter than `limit`.
    pub fn page(&self, cx: &LeaderContext, fleet: &Fleet, after: &str, limit: usize) -> Vec<BudgetStatus> {
        let enough = cx.meter.total() + cost::HEAVY;
        let affordable = self.registry.after(after).take(limit).take_while(|_| cx.meter.total() < enough);
        affordable.map(|entry| self.status(cx, fleet, entry)).collect()
    }

    /// The budget with those of its hosts that are out, in the groups of `wanted` alone.
    pub fn obstacles<'h>(
        &self,
        cx: &LeaderContext,
        fleet: &Fleet,
        name: &str,
        wanted: impl Iterator<Item = &'h HostName>,
    ) -> Option<(&Budget, Vec<OutHost>)> {
        let entry = self.registry.get(name)?;
        let census = self.census(cx, fleet, entry);
        let groups = BTreeSet::from_iter(wanted.filter_map(|host| census.groups.get(host)).map(|group| &**group));
        let mut out = self.out(cx, entry, &census);
        out.retain(|host| groups.contains(host.group.as_str()));
        Some((&entry.budget, out))
    }

    /// How many budgets are in use by live runs.
    pub fn in_use(&self) -> usize {
        self.usage.len()
    }

    fn status(&self, cx: &LeaderContext, fleet: &Fleet, entry: &BudgetEntry) -> BudgetStatus {
        let census = self.census(cx, fleet, entry);
        let mut out = self.out(cx, entry, &census);
        let out_count = out.len() as u32;
        out.truncate(MAX_LISTED_HOSTS);
        let waiting = self.usage.get(entry.name()).map_or(0, |usage| usage.waiting.len() as u32);
        BudgetStatus { budget: entry.budget.clone(), hosts: census.groups.len() as u32, out_count, out, waiting }
    }

    fn census(&self, cx: &LeaderContext, fleet: &Fleet, entry: &BudgetEntry) -> Cow<'_, Census> {
        let kept = self.usage.get(entry.name()).and_then(|usage| usage.census.as_ref());
        kept.map_or_else(|| Cow::Owned(Census::new(cx, fleet, entry)), Cow::Borrowed)
    }

    fn out(&self, cx: &LeaderContext, entry: &BudgetEntry, census: &Census) -> Vec<OutHost> {
        let no_holds = BTreeMap::new();
        let holds = self.usage.get(entry.name()).map_or(&no_holds, |usage| &usage.holds);
        let describe = |(host, (cause, run)): (&HostName, _)| OutHost {
            host: host.clone(),
            group: census.groups[host].to_string(),
            cause,
            run,
        };
        out_hosts(cx, entry, census, holds).into_iter().map(describe).collect()
    }

    fn forgive(&mut self, cx: &mut LeaderContext, budget: &str, host: &HostName) {
        if self.registry.get_mut(budget).is_some_and(|entry| entry.failed.remove(host).is_some()) {
            cx.delete(Key::FailedHost(budget.to_owned(), host.clone()));
        }
        if let Some(usage) = self.usage.get_mut(budget) {
            usage.wake(cx);
        }
    }

    /// The budget's definition has changed.
    fn recount(&mut self, cx: &mut LeaderContext, budget: &str) {
        if let Some(usage) = self.usage.get_mut(budget) {
            usage.census = None;
            usage.wake(cx);
        }
    }
}

impl BudgetEntry {
    fn new(budget: Budget) -> BudgetEntry {
        let (hosts, max_out) = (budget.hosts.parse().ok(), budget.max_out.parse().unwrap_or_default());
        BudgetEntry { budget, hosts, max_out, failed: BTreeMap::new() }
    }

    /// None if the budget does not cover the host. A revoked host will never be back, so it is covered by none.
    fn group_of<'h>(&self, host: &'h HostEntry) -> Option<&'h str> {
        let record = host.record();
        let is_covered = !record.revoked && self.hosts.as_ref().is_none_or(|target| target.matches(&host.candidate()));
        is_covered.then(|| record.labels.get(&self.budget.per).map_or("", String::as_str))
    }

    /// What looking at one host costs.
    fn cost(&self) -> u64 {
        self.hosts.as_ref().map_or(0, Target::cost)
    }
}

/// The covered hosts that are out. Of several causes it gives `offline`, or else `working`.
fn out_hosts<'a>(
    cx: &LeaderContext,
    entry: &'a BudgetEntry,
    census: &'a Census,
    holds: &'a BTreeMap<HostName, BTreeSet<(RunId, u32)>>,
) -> BTreeMap<&'a HostName, (OutCause, Option<RunId>)> {
    cx.meter.charge(cost::HOST * (holds.len() + entry.failed.len() + census.offline.len()) as u64);
    let working = holds.iter().map(|(host, runs)| (host, (OutCause::Working, runs.first().map(|(run, _)| *run))));
    let failed = entry.failed.iter().filter(|(host, _)| !holds.contains_key(*host));
    let failed = failed.map(|(host, failed)| (host, (OutCause::Failed, Some(failed.run))));
    let offline = census.offline.iter().map(|host| (host, (OutCause::Offline, None)));
    working.chain(failed).chain(offline).filter(|(host, _)| census.groups.contains_key(*host)).collect()
}

fn announce(cx: &mut LeaderContext, budget: &str, user: &str, mut data: serde_json::Value) {
    data["budget"] = budget.into();
    cx.event(Event::new(EventKind::BudgetChanged, budget, format!("user/{user}")).data(data));
}
