//! Lets the batches of runs take hosts out of service as far as their budget allows, in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::census::Census;
use super::{Budgets, out_hosts};
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::job::SortKey;
use crate::records::{FailedHost, Key, Record};
use crate::{HostName, RunId};

/// One stage's use of a budget.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub budget: &'a str,
    pub run: RunId,
    pub stage: u32,
}

/// What a batch has made of one of its hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HostOutcome {
    /// No job started for it, so it is as it was.
    Untouched,
    Succeeded,
    /// It failed, or was left half done.
    Failed,
}

/// What live runs do with one budget. None of it is stored, since it follows from their batches.
#[derive(Default)]
pub(super) struct Usage {
    /// The hosts of open batches, each with the runs and stages that have it.
    pub holds: BTreeMap<HostName, BTreeSet<(RunId, u32)>>,
    /// The stages that wait for room, by priority and then in the order in which they came.
    pub waiting: BTreeSet<SortKey>,
    /// After a change the waiting stages look at the budget one after another. This is the next.
    turn: Option<SortKey>,
    pub census: Option<Census>,
}

impl Budgets {
    /// Takes up to `size` of the candidates for a batch, the first ones that fit. If none does, the stage keeps its
    /// position, which `ticket` gives, and its run is advanced when that may have changed.
    pub fn take<'h>(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        (claim, ticket): (Claim, SortKey),
        candidates: impl Iterator<Item = (u32, &'h HostName)>,
        size: usize,
    ) -> Vec<u32> {
        let usage = self.usage.entry(claim.budget.to_owned()).or_default();
        usage.waiting.insert(ticket);
        if usage.turn.is_some_and(|turn| turn < ticket) {
            return Vec::new();
        }
        let taken: Vec<_> = match self.registry.get(claim.budget) {
            // An admin has lifted the limit.
            None => candidates.take(size).collect(),
            Some(entry) => {
                let census = usage.census.get_or_insert_with(|| Census::new(cx, fleet, entry));
                let out = out_hosts(cx, entry, census, &usage.holds);
                let mut used = BTreeMap::<&str, usize>::new();
                for host in out.keys() {
                    *used.entry(&census.groups[*host]).or_default() += 1;
                }
                let fits = |(_, host): &(u32, &HostName)| {
                    cx.meter.charge(cost::HOST);
                    let Some(group) = census.groups.get(*host).filter(|_| !out.contains_key(host)) else { return true };
                    let used = used.entry(group).or_default();
                    let has_room = *used < entry.max_out.of_at_least_one(census.sizes[group]);
                    *used += usize::from(has_room);
                    has_room
                };
                candidates.filter(fits).take(size).collect()
            }
        };
        usage.pass_turn(cx, ticket);
        if !taken.is_empty() {
            usage.waiting.remove(&ticket);
            self.hold(claim, taken.iter().map(|(_, host)| *host));
        }
        taken.into_iter().map(|(index, _)| index).collect()
    }

    /// Counts hosts as out whatever the budget allows: those of a batch that is open already, or is being rolled back.
    pub fn hold<'h>(&mut self, claim: Claim, hosts: impl Iterator<Item = &'h HostName>) {
        for host in hosts {
            let usage = self.usage.entry(claim.budget.to_owned()).or_default();
            usage.holds.entry(host.clone()).or_default().insert((claim.run, claim.stage));
        }
    }

    /// Takes a stage out of the queue.
    pub fn withdraw(&mut self, cx: &mut LeaderContext, budget: &str, ticket: SortKey) {
        if let Some(usage) = self.usage.get_mut(budget) {
            usage.pass_turn(cx, ticket);
            usage.waiting.remove(&ticket);
        }
        self.forget_if_idle(budget);
    }

    /// Ends a batch. This seals a transition for each host whose record changes, and may be repeated after a failover.
    ///
    /// With each outcome goes the fencing token of the host's last attempt. Two runs may have a host at once, and the
    /// success of one mends only a failure that had been recorded before that attempt.
    pub fn settle<'h>(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        claim: Claim,
        outcomes: impl Iterator<Item = (&'h HostName, HostOutcome, u64)>,
    ) {
        let Claim { budget, run, stage } = claim;
        let (mut entry, usage) = (self.registry.get_mut(budget), self.usage.entry(budget.to_owned()).or_default());
        for (host, outcome, fence) in outcomes {
            cx.meter.charge(cost::HOST);
            if let Some(holders) = usage.holds.get_mut(host) {
                holders.remove(&(run, stage));
                if holders.is_empty() {
                    usage.holds.remove(host);
                }
            }
            let Some(entry) = entry.as_deref_mut() else { continue };
            match outcome {
                HostOutcome::Succeeded if entry.failed.get(host).is_some_and(|failed| failed.fence < fence) => {
                    entry.failed.remove(host);
                    cx.delete(Key::FailedHost(budget.to_owned(), host.clone()));
                }
                HostOutcome::Failed if fleet.get(host).is_some_and(|host| entry.group_of(host).is_some()) => {
                    let failed =
                        FailedHost { budget: budget.to_owned(), host: host.clone(), run, fence: cx.head().fence };
                    entry.failed.insert(host.clone(), failed.clone());
                    cx.put(Record::FailedHost(failed));
                }
                HostOutcome::Succeeded | HostOutcome::Failed | HostOutcome::Untouched => continue,
            }
            cx.seal();
        }
        usage.wake(cx);
    }

    /// Lets go of what was worked out for a budget that no run uses any more.
    pub fn forget_if_idle(&mut self, budget: &str) {
        if self.usage.get(budget).is_some_and(|usage| usage.holds.is_empty() && usage.waiting.is_empty()) {
            self.usage.remove(budget);
        }
    }

    /// A host has come, gone or been relabelled.
    pub fn host_changed(&mut self, cx: &mut LeaderContext, fleet: &Fleet, name: &HostName) {
        let host = fleet.get(name);
        for (budget, usage) in &mut self.usage {
            if let Some((entry, census)) = self.registry.get(budget).zip(usage.census.as_mut())
                && census.update(cx, entry, name, host)
            {
                usage.wake(cx);
            }
        }
        if host.is_none() {
            let marked = self.registry.iter().filter(|entry| entry.failed.contains_key(name));
            for budget in Vec::from_iter(marked.map(|entry| entry.budget.name.clone())) {
                self.forgive(cx, &budget, name);
                cx.seal();
            }
        }
    }
}

impl Usage {
    /// There may be room now.
    pub fn wake(&mut self, cx: &mut LeaderContext) {
        self.give_turn(cx, self.waiting.first().copied());
    }

    fn pass_turn(&mut self, cx: &mut LeaderContext, from: SortKey) {
        if self.turn == Some(from) {
            self.give_turn(cx, self.waiting.range((Bound::Excluded(from), Bound::Unbounded)).next().copied());
        }
    }

    fn give_turn(&mut self, cx: &mut LeaderContext, next: Option<SortKey>) {
        self.turn = next;
        if let Some(next) = next {
            cx.ready.advance(next.run);
        }
    }
}
