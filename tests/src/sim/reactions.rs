//! Rules in a history: the log consumer that reads the log for them, and the check of one run for each event and rule.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use leasehand_model::limits::DEFAULT_RULE_CONCURRENCY;
use leasehand_model::{Change, Event, EventKind, Rule};
use serde_json::Value;

use super::leader_driver::Arrival;
use super::{Answer, Call, World};

/// The one condition that simulated rules have, if they have any.
pub(super) const EVEN: &str = "event.data.serial is even";

impl World {
    /// Reads a little of the log for the leader driver that has this key, if it still lasts.
    pub(super) fn feed(&mut self, index: usize, key: u64, after: u64) {
        let first = self.store.event_after(after);
        let events = std::iter::successors(first, |event| self.store.event_after(event.seq));
        let events = events.take(self.ctx.rng.usize(1..40)).cloned().map(Arc::new).collect();
        let driver = self.controllers[index].process.as_mut().and_then(|process| process.driver.as_mut());
        if let Some(driver) = driver.filter(|driver| driver.key == key) {
            driver.push(Arrival::Events(after, events));
            self.ctx.alarm(super::Node::Controller(index), self.ctx.now);
        }
    }

    pub(super) fn change_rules(&mut self, change: Change) {
        for Rule { name, .. } in self.ctx.history.rules.clone() {
            self.send(Call::ChangeRule(name, change));
        }
    }

    pub(super) fn rules_have_caught_up(&self) -> bool {
        self.machine().is_some_and(|leader| {
            let is_done = |name: &String| leader.rule(name).is_ok_and(|status| status.cursor == leader.head().event);
            leader.rule_names().iter().all(is_done)
        })
    }

    /// A restore forgets events and passes over others, but even then none is dealt with twice.
    pub(super) fn audit_reactions(&mut self) {
        let history = &self.ctx.history;
        let (log, mut problems) = (Vec::from_iter(history.log.iter().map(|logged| &logged.event)), Vec::new());
        let emitted = Vec::from_iter(log.iter().copied().filter(|event| event.kind == EventKind::Emitted));
        let whole = history.restores.is_empty();
        for client_call in self.client_calls.iter().filter(|_| whole) {
            if let (Call::Emit(_, data, _), Some(Answer::Emitted(seq))) = (&client_call.call, &client_call.answer) {
                let found = Vec::from_iter(emitted.iter().filter(|event| event.data == *data).map(|event| event.seq));
                problems
                    .extend((found != [*seq]).then(|| format!("event {seq} was acknowledged, and is at {found:?}")));
            }
        }
        for rule @ Rule { name, .. } in &history.rules {
            let (reactions, most_live) = reactions_of(rule, &log);
            let added = log.iter().find(|event| event.tag == format!("rule/{name}/changed")).map(|event| event.seq);
            for event in &emitted {
                let (data, seq) = (data(event), event.seq);
                let wanted = added.is_some_and(|added| added < seq)
                    && (rule.tag == "sim/*" || rule.tag == event.tag)
                    && (rule.when.is_empty() || data["serial"].as_u64().is_some_and(|serial| serial % 2 == 0));
                let right = match reactions.get(&seq).map_or(&[][..], Vec::as_slice) {
                    [] => !wanted || !whole,
                    [Ok(())] => wanted && data["text"].is_string(),
                    [Err(why)] if data["text"].is_null() => wanted && why.contains("event.data.text"),
                    [Err(_)] => wanted && !self.removed_hosts.is_empty() || !whole,
                    _ => false,
                };
                problems.extend((!right).then(|| format!("{name} met event {seq} with {:?}", reactions.get(&seq))));
            }
            let allowed = rule.concurrency.unwrap_or(DEFAULT_RULE_CONCURRENCY) as usize;
            problems.extend((whole && most_live > allowed).then(|| format!("{name} had {most_live} live runs")));
        }
        self.ctx.problems.extend(problems);
    }
}

/// What a rule did about each event, and how many of its runs were ever live at once.
fn reactions_of(rule: &Rule, log: &[&Event]) -> (BTreeMap<u64, Vec<Result<(), String>>>, usize) {
    let (mut reactions, mut live, mut most) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new(), 0);
    for event in log {
        match (event.kind, event.run.as_ref().filter(|run| run.rule == rule.name)) {
            (EventKind::RunSubmitted, Some(run)) => {
                reactions.entry(run.name.parse().expect("it is named for its event")).or_default().push(Ok(()));
                live.insert(run.id);
            }
            (EventKind::RunFinished, Some(run)) => _ = live.remove(&run.id),
            (EventKind::RuleFailed, _) if data(event)["rule"] == *rule.name => {
                let seq = data(event)["event"].as_u64().expect("a failure names its event");
                reactions.entry(seq).or_default().push(Err(data(event)["reason"].to_string()));
            }
            _ => {}
        }
        most = most.max(live.len());
    }
    (reactions, most)
}

fn data(event: &Event) -> Value {
    serde_json::from_str(&event.data).expect("an event's data is JSON")
}
