//! Starts a run for each event that a rule wants. The rule's cursor commits with that run, so there is exactly one.
//!
//! A backlog waits in the log, not here: the driver reads it, and feeds each rule only a little at a time.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use serde_json::json;

use super::agenda::{Flow, Task};
use super::timers::Timer;
use super::{Culprit, Leader, Submission, cost};
use crate::admission::{clipped, ensure};
use crate::limits::{DEFAULT_RULE_CONCURRENCY, DEFAULT_TRIGGERED_TIMEOUT, MAX_DEPTH, MAX_REASON_BYTES};
use crate::records::{Record, RuleCursor, RuleRecord};
use crate::rule::Trigger;
use crate::template::Meter;
use crate::{Event, EventKind, Moment, Refusal, Rule, RunId, Workflow};

/// The most events, and bytes of their data, that a rule takes in hand. It is fed again at a quarter of both.
const HAND: (usize, usize) = (256, 2 << 20);
/// Passing over this many unwanted events is worth a commit, so that a new leader need not read them again.
const SAVE_EVERY: u64 = 2_000;
/// How soon a rule tries again when the cluster takes no more runs.
const FULL_RETRY: std::time::Duration = std::time::Duration::from_secs(1);

pub(super) struct Reactor {
    pub record: RuleRecord,
    pub cursor: RuleCursor,
    /// None in quarantine, or if this version cannot read it, which no event gets past.
    trigger: Option<Trigger>,
    /// The log has been read up to here, and what matched is in `pending`.
    read: u64,
    pending: VecDeque<Arc<Event>>,
    pending_bytes: usize,
    /// Its latest starts, as many as its rate allows in one period.
    starts: VecDeque<Moment>,
    pub live: BTreeSet<RunId>,
}

impl Leader {
    pub fn count_matching(&self, name: &str, events: &[Arc<Event>]) -> usize {
        self.rules.get(name).map_or(0, |reactor| events.iter().filter(|event| self.wants(reactor, event)).count())
    }

    /// The places in the log after which some rule wants to read.
    pub fn hungry_rules(&self) -> BTreeSet<u64> {
        if self.config.safe_mode {
            return BTreeSet::new();
        }
        let hungry = self.rules.values().filter(|reactor| reactor.is_hungry(self.out.head.event));
        hungry.map(|reactor| reactor.read).collect()
    }

    /// Feeds the rules that are hungry at `after` with the committed events that come next. Each takes what it can hold.
    /// Once that has cost a round, the other rules stay hungry for the next call.
    pub fn feed_rules(&mut self, after: u64, events: &[Arc<Event>]) {
        let last_event = self.out.head.event;
        let hungry = self.rules.iter().filter(|(_, reactor)| reactor.read == after && reactor.is_hungry(last_event));
        let mut budget = cost::ROUND;
        for name in hungry.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.on_behalf_of(Culprit::Rule(name.clone()), |leader| leader.feed_rule(&name, events, &mut budget));
            self.seal();
            if budget == 0 {
                break;
            }
        }
    }

    /// Stores how far each rule has read, and returns the event after which retention must keep the log for them.
    pub fn oldest_rule_cursor(&mut self) -> Option<u64> {
        let unsaved = self.rules.iter().filter(|(_, reactor)| reactor.cursor.through < reactor.dealt_with());
        for name in unsaved.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.save_rule(&name, |_| {});
            self.seal();
        }
        self.rules.values().map(|reactor| reactor.cursor.through).min()
    }

    fn feed_rule(&mut self, name: &str, events: &[Arc<Event>], budget: &mut u64) {
        // A rule that the budget cut short would be left at a place of its own, so only its own cost stops it.
        let mut spent = 0;
        for event in events {
            let Some(reactor) = self.rules.get(name) else { return };
            if reactor.pending.len() >= HAND.0 || reactor.pending_bytes >= HAND.1 || spent >= cost::ROUND {
                break;
            }
            spent += reactor.trigger.as_ref().map_or(1, |trigger| trigger.cost(event));
            let (wanted, next) = (self.wants(reactor, event), reactor.read + 1);
            let Some(reactor) = self.rules.get_mut(name) else { return };
            reactor.read = event.seq;
            if wanted {
                reactor.pending_bytes += event.data.len();
                reactor.pending.push_back(event.clone());
            }
            // Retention spares what a rule waits for, so only damage to the blob store leaves a hole.
            if event.seq > next {
                let reason = format!("it and the events up to {} are missing from the log", event.seq - 1);
                self.fail_reaction(name, &Event { seq: next, ..Default::default() }, &reason);
            }
        }
        *budget = budget.saturating_sub(spent);
        if self.rules.get(name).is_some_and(|reactor| reactor.dealt_with() - reactor.cursor.through >= SAVE_EVERY) {
            self.save_rule(name, |_| {});
        }
        self.wake_rule(name);
    }

    pub(super) fn keep_rule(&mut self, record: RuleRecord, cursor: RuleCursor) {
        let name = record.rule.name.clone();
        let is_read = !self.isolated.contains(&Culprit::Rule(name.clone()));
        let trigger = is_read.then(|| record.rule.trigger().ok()).flatten();
        self.agenda.open(Flow::Rule(name.as_str().into()), &record.author);
        let live = self.runs.iter().filter(|(_, run)| run.course.record.rule == name).map(|(id, _)| *id).collect();
        // Only the latest start is stored, so a new leader takes the whole allowance to have been used then.
        let allowance = trigger.as_ref().map_or(0, Trigger::allowance);
        let starts = cursor.last_start.into_iter().flat_map(|at| std::iter::repeat_n(at, allowance)).collect();
        let (read, pending) = (cursor.through, VecDeque::new());
        self.rules.insert(name, Reactor { read, record, cursor, trigger, pending, pending_bytes: 0, starts, live });
    }

    /// After a restore, events since the backup may already have had their runs.
    pub(super) fn pass_over_events(&mut self) {
        for name in self.rule_names() {
            self.rules.entry(name.clone()).and_modify(|reactor| reactor.read = self.out.head.event);
            self.save_rule(&name, |_| {});
            self.seal();
        }
    }

    pub(super) fn wake_rule(&mut self, name: &str) {
        if self.rules.get(name).is_some_and(|reactor| !reactor.pending.is_empty()) {
            self.agenda.push(Flow::Rule(name.into()), Task::React);
        }
    }

    /// Deals with the rule's next event, if it may.
    pub(super) fn react(&mut self, name: &str) {
        let Some(reactor) = self.rules.get(name) else { return };
        let Some(event) = reactor.pending.front().cloned() else { return };
        if let Some((_, until)) = self.obstacle(reactor) {
            return self.timers.set(Timer::Rule(name.to_owned()), until);
        }
        self.on_behalf_of(Culprit::Reaction(name.to_owned(), event.seq), |leader| leader.react_to(name, &event));
    }

    fn react_to(&mut self, name: &str, event: &Arc<Event>) {
        let reactor = &self.rules[name];
        self.meter.charge_json(event.data.len());
        let (user, depth) = (reactor.record.author.clone(), event.depth + 1);
        let outcome =
            workflow_for(&reactor.record.rule, &self.as_told_to(&user, event), &self.meter).and_then(|workflow| {
                let submit = |workflow| {
                    self.submit(Submission { workflow, user, rule: name.to_owned(), depth, ..Default::default() })
                };
                workflow.map(submit).transpose()
            });
        let now = self.now.steady;
        let Some(reactor) = self.rules.get_mut(name) else { return };
        reactor.pending.pop_front();
        reactor.pending_bytes -= event.data.len();
        match outcome {
            Ok(None) => {}
            Ok(Some(submitted)) => {
                reactor.starts.push_back(now);
                let allowance = reactor.trigger.as_ref().map_or(0, Trigger::allowance);
                reactor.starts.drain(..reactor.starts.len().saturating_sub(allowance));
                self.save_rule(name, |cursor| {
                    (cursor.started, cursor.last_run, cursor.last_start) =
                        (cursor.started + 1, Some(submitted.run), Some(now));
                });
            }
            Err(refusal) => self.fail_reaction(name, event, &refusal.message),
        }
        self.wake_rule(name);
    }

    fn fail_reaction(&mut self, name: &str, event: &Event, reason: &str) {
        let author = self.rules.get(name).map(|reactor| &reactor.record.author);
        let reason = &clipped(reason, MAX_REASON_BYTES);
        let data = json!({"rule": name, "author": author, "event": event.seq, "tag": event.tag, "reason": reason});
        let report = Event::new(EventKind::RuleFailed, name, "system").data(data);
        self.out.event(self.now, Event { depth: event.depth + 1, ..report });
        let error = format!("event {}: {}", event.seq, clipped(reason, 500));
        self.save_rule(name, |cursor| (cursor.failed, cursor.last_error) = (cursor.failed + 1, error));
    }

    /// What keeps the rule from starting a run now, and when to look again if nothing else will say.
    pub(super) fn obstacle(&self, reactor: &Reactor) -> Option<(String, Option<Moment>)> {
        let rule = &reactor.record.rule;
        let concurrency = rule.concurrency.unwrap_or(DEFAULT_RULE_CONCURRENCY);
        let rate = reactor
            .trigger
            .as_ref()
            .and_then(|trigger| trigger.rate)
            .filter(|(count, _)| reactor.starts.len() >= *count);
        let allowed_at =
            rate.and_then(|(_, period)| Some(*reactor.starts.front()? + period)).filter(|at| self.now.steady < *at);
        if self.config.safe_mode {
            Some(("the leader to leave safe mode".to_owned(), None))
        } else if reactor.cursor.paused {
            Some((format!("`leasehand rule resume {}`", rule.name), None))
        } else if reactor.trigger.is_none() {
            Some(("a leader of the version that added it".to_owned(), None))
        } else if reactor.live.len() >= concurrency as usize {
            Some((format!("one of its {concurrency} live runs to end"), None))
        } else if allowed_at.is_some() {
            Some((format!("its rate of {}", rule.rate), allowed_at))
        } else {
            self.check_room().err().map(|full| (format!("room: {full}"), Some(self.now.steady + FULL_RETRY)))
        }
    }

    fn wants(&self, reactor: &Reactor, event: &Event) -> bool {
        self.matches(reactor.trigger.as_ref(), event) && self.hears(&reactor.record.author, event)
    }

    pub(super) fn matches(&self, trigger: Option<&Trigger>, event: &Event) -> bool {
        let host =
            || event.source.strip_prefix("host/").and_then(|name| self.hosts.get(name)).map(|host| host.candidate());
        // Past the limit, even the report of having reached it starts nothing.
        event.depth <= MAX_DEPTH
            && trigger.is_some_and(|trigger| trigger.tag.matches(&event.tag) && trigger.accepts(event, host()))
    }

    pub(super) fn save_rule(&mut self, name: &str, change: impl FnOnce(&mut RuleCursor)) {
        if let Some(reactor) = self.rules.get_mut(name) {
            reactor.cursor.through = reactor.dealt_with();
            change(&mut reactor.cursor);
            self.out.put(Record::RuleCursor(reactor.cursor.clone()));
        }
    }
}

impl Reactor {
    /// Whether it is paused, the events that it holds or has yet to read, and the time of the first that it holds.
    pub fn arrears(&self, last_event: u64) -> (bool, u64, Option<crate::Timestamp>) {
        let events = self.pending.len() as u64 + last_event.saturating_sub(self.read);
        (self.cursor.paused, events, self.pending.front().map(|event| event.time))
    }

    fn is_hungry(&self, last_event: u64) -> bool {
        let has_room = self.pending.len() < HAND.0 / 4 && self.pending_bytes < HAND.1 / 4;
        self.read < last_event && has_room && self.trigger.is_some()
    }

    pub fn dealt_with(&self) -> u64 {
        self.pending.front().map_or(self.read, |event| event.seq - 1)
    }
}

/// The workflow with the event frozen into it, unless the rule's `when` is false.
pub(super) fn workflow_for(rule: &Rule, event: &Event, meter: &Meter) -> Result<Option<Workflow>, Refusal> {
    let (depth, event) = (event.depth, event.for_templates());
    if !rule.wants(&event, meter)? {
        return Ok(None);
    }
    ensure(depth < MAX_DEPTH, || {
        format!("rules have triggered each other to the depth limit of {MAX_DEPTH}; does this one trigger itself?")
    })?;
    let own_wait = Some(rule.workflow.wait_online).filter(|wait| !wait.is_zero());
    let wait_online = rule.wait_online.or(own_wait).unwrap_or(DEFAULT_TRIGGERED_TIMEOUT);
    let workflow = Workflow { event, wait_online, templates: true, ..rule.workflow.triggered(rule.timeout) };
    workflow.rehearse(meter)?;
    Ok(Some(workflow))
}
