//! Asks for a run for each event that a rule wants. The rule's cursor commits with that run, so there is exactly one.
//!
//! A backlog waits in the log, and not here. Each rule has a small buffer, and says when it wants more. The driver then
//! reads the log and delivers the next events, so a slow rule is backpressure on its own reading and on nothing else.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::registry::Resource;
use super::rules::RuleEntry;
use super::{Activity, Rules, Users};
use crate::admission::{clipped, ensure};
use crate::api::rule::Trigger;
use crate::context::{Blame, Culprit, Flow, LeaderContext, Task, Timer, cost};
use crate::fleet::Fleet;
use crate::limits::{DEFAULT_RULE_CONCURRENCY, MAX_DEPTH, MAX_REASON_BYTES};
use crate::records::Record;
use crate::request::Submission;
use crate::rights::Rights;
use crate::template::{Context, Meter};
use crate::{Event, EventKind, Moment, Refusal, Rule, RunId, Timestamp, Workflow};

/// The most events that a rule buffers, and bytes of their data. It asks for more when it is below a quarter of both.
const BUFFER_EVENTS: usize = 256;
const BUFFER_BYTES: usize = 2 << 20;
/// Passing over this many unwanted events is worth a commit, so that a new leader need not read them again.
const SAVE_EVERY: u64 = 2_000;
/// How soon a rule tries again when the cluster takes no more runs.
const FULL_RETRY: Duration = Duration::from_secs(1);

/// Decides who may hear of an event.
#[derive(Clone, Copy)]
pub(crate) struct Audience<'a> {
    pub fleet: &'a Fleet,
    pub users: &'a Users,
}

/// What keeps a rule from starting a run now.
pub(super) struct Obstacle {
    pub what: String,
    /// When to look again, if nothing else will wake the rule.
    until: Option<Moment>,
}

/// How far a rule is behind the log.
pub(crate) struct Lag<'a> {
    pub rule: &'a str,
    pub is_paused: bool,
    /// The events that it has buffered or has yet to read.
    pub events: u64,
    /// The time of the first in its buffer.
    pub oldest: Option<Timestamp>,
}

impl Rules {
    /// The positions in the log after which some rule wants to read.
    pub fn demand(&self, cx: &LeaderContext) -> BTreeSet<u64> {
        if cx.config.safe_mode {
            return BTreeSet::new();
        }
        self.registry.iter().filter(|entry| entry.wants_more(cx)).map(|entry| entry.read).collect()
    }

    /// Gives the rules that want to read after `after` the committed events that come next. Each takes what it can
    /// hold. Once that has cost a round, the other rules go on wanting them, and get them from the next call.
    pub fn deliver(&mut self, cx: &mut LeaderContext, audience: Audience, after: u64, events: &[Arc<Event>]) {
        let waiting = self.registry.iter().filter(|entry| entry.read == after && entry.wants_more(cx));
        let mut spent = 0;
        for name in Vec::from_iter(waiting.map(|entry| entry.name().to_owned())) {
            let Some(entry) = self.registry.get_mut(&name) else { continue };
            spent += cx.on_behalf_of(Culprit::Rule(name), |cx| entry.take_in(cx, audience, events));
            cx.seal();
            if spent >= cost::ROUND {
                break;
            }
        }
    }

    /// The rule may be able to go on.
    pub fn wake(&self, cx: &mut LeaderContext, name: &str) {
        if let Some(entry) = self.registry.get(name) {
            entry.wake(cx);
        }
    }

    /// The event that the rule is to react to now. None if it has none, or must wait. The caller passes it to
    /// [`Rules::submission`], and what comes of that to [`Rules::finish_reaction`], all in one transition.
    pub fn next_event(&self, cx: &mut LeaderContext, name: &str, activity: &Activity) -> Option<Arc<Event>> {
        let entry = self.registry.get(name)?;
        let event = entry.buffer.front()?;
        if let Some(obstacle) = entry.obstacle(cx, activity) {
            cx.timers.set(Timer::Rule(name.to_owned()), obstacle.until);
            return None;
        }
        Some(event.clone())
    }

    /// What the rule submits for an event. None if its `when` is false.
    pub fn submission(
        &self,
        cx: &LeaderContext,
        users: &Users,
        name: &str,
        event: &Arc<Event>,
    ) -> Result<Option<Submission>, Refusal> {
        let record = &self.registry.find(name)?.record;
        cx.meter.charge_json(event.data.len());
        let event = as_heard_by(users.rights(record.owner(), &record.claims).as_deref(), event);
        let Some(mut submission) = reaction_to(&record.rule, &record.author, &event, &cx.meter)? else {
            return Ok(None);
        };
        submission.mandate.claims.clone_from(&record.claims);
        if users.is_by_admin(record.by_admin, &record.author) {
            submission.mandate.exemptions.push(format!("rule/{name}"));
        }
        // Whoever sent the event has started the run as much as anybody, and so may not approve it.
        submission.mandate.barred.extend(event.source.strip_prefix("user/").map(str::to_owned));
        Ok(Some(Submission { depth: event.depth + 1, ..submission }))
    }

    /// Moves the rule past its next event, for which it started a run, or none, or failed.
    pub fn finish_reaction(&mut self, cx: &mut LeaderContext, name: &str, started: Result<Option<RunId>, Refusal>) {
        let Some(entry) = self.registry.get_mut(name) else { return };
        let Some(event) = entry.buffer.pop_front() else { return };
        entry.buffer_bytes -= event.data.len();
        match started {
            Ok(None) => {}
            Ok(Some(run)) => entry.count_start(cx, run),
            Err(refusal) => entry.count_failure(cx, &event, &refusal.message),
        }
        entry.wake(cx);
    }

    /// Stores how far each rule has read, and returns the event after which retention must keep the log for them.
    pub fn save_cursors(&mut self, cx: &mut LeaderContext) -> Option<u64> {
        let unsaved = self.registry.iter().filter(|entry| entry.cursor.through < entry.dealt_with());
        for name in Vec::from_iter(unsaved.map(|entry| entry.name().to_owned())) {
            let Some(entry) = self.registry.get_mut(&name) else { continue };
            entry.save_cursor(cx);
            cx.seal();
        }
        self.registry.iter().map(|entry| entry.cursor.through).min()
    }

    /// Moves every rule to the end of the log. After a restore, the events since the backup may have had their runs.
    pub fn skip_to_end(&mut self, cx: &mut LeaderContext) {
        for name in self.registry.names() {
            let Some(entry) = self.registry.get_mut(&name) else { continue };
            entry.read = cx.head().event;
            entry.save_cursor(cx);
            cx.seal();
        }
    }

    /// How many of these events the rule would buffer.
    pub fn count_matching(&self, audience: Audience, name: &str, events: &[Arc<Event>]) -> usize {
        self.registry.get(name).map_or(0, |entry| events.iter().filter(|event| entry.wants(audience, event)).count())
    }

    /// The lag of each rule whose name comes after `after`.
    pub fn lags(&self, last_event: u64, after: &str) -> impl Iterator<Item = Lag<'_>> {
        self.registry.after(after).map(move |entry| Lag {
            rule: entry.name(),
            is_paused: entry.cursor.paused,
            events: entry.buffer.len() as u64 + last_event.saturating_sub(entry.read),
            oldest: entry.buffer.front().map(|event| event.time),
        })
    }
}

impl RuleEntry {
    /// Every event up to this one has been reacted to or passed over.
    pub fn dealt_with(&self) -> u64 {
        self.buffer.front().map_or(self.read, |event| event.seq - 1)
    }

    pub fn obstacle(&self, cx: &LeaderContext, activity: &Activity) -> Option<Obstacle> {
        let (rule, now) = (&self.record.rule, cx.now().steady);
        let concurrency = rule.concurrency.unwrap_or(DEFAULT_RULE_CONCURRENCY);
        let (what, until) = if cx.config.safe_mode {
            ("the leader to leave safe mode".to_owned(), None)
        } else if self.cursor.paused {
            (format!("`leasehand rule resume {}`", rule.name), None)
        } else if self.trigger.is_none() {
            ("a leader of the version that added it".to_owned(), None)
        } else if activity.live >= concurrency as usize {
            (format!("one of its {concurrency} live runs to end"), None)
        } else if let Some(allowed) = self.rate_allows_at().filter(|allowed| now < *allowed) {
            (format!("its rate of {}", rule.rate), Some(allowed))
        } else {
            (format!("room: {}", activity.full.as_ref()?), Some(now + FULL_RETRY))
        };
        Some(Obstacle { what, until })
    }

    pub fn wake(&self, cx: &mut LeaderContext) {
        if !self.buffer.is_empty() {
            cx.ready.push(Flow::Rule(self.name().into()), Task::React);
        }
    }

    pub fn save_cursor(&mut self, cx: &mut LeaderContext) {
        self.cursor.through = self.dealt_with();
        cx.put(Record::RuleCursor(self.cursor.clone()));
    }

    /// Reads events into the buffer, and returns what that cost.
    fn take_in(&mut self, cx: &mut LeaderContext, audience: Audience, events: &[Arc<Event>]) -> u64 {
        // Rules at one position in the log share each read of it. One that stopped early would be left at a position
        // of its own, so only its own cost stops it, and not what the rules before it have spent.
        let mut spent = 0;
        for event in events {
            if self.buffer.len() >= BUFFER_EVENTS || self.buffer_bytes >= BUFFER_BYTES || spent >= cost::ROUND {
                break;
            }
            spent += self.trigger.as_ref().map_or(1, |trigger| trigger.cost(event));
            let expected = self.read + 1;
            self.read = event.seq;
            if self.wants(audience, event) {
                self.buffer_bytes += event.data.len();
                // No template sees the audit trail's details, and the limit on the buffer does not count them.
                let without_details = || Arc::new(Event { audit: None, ..Event::clone(event) });
                self.buffer.push_back(if event.audit.is_some() { without_details() } else { event.clone() });
            }
            // Retention spares what a rule waits for, so only damage to the blob store leaves a hole.
            if event.seq > expected {
                let reason = format!("it and the events up to {} are missing from the log", event.seq - 1);
                self.count_failure(cx, &Event { seq: expected, ..Default::default() }, &reason);
            }
        }
        if self.dealt_with() - self.cursor.through >= SAVE_EVERY {
            self.save_cursor(cx);
        }
        self.wake(cx);
        spent
    }

    fn wants(&self, audience: Audience, event: &Event) -> bool {
        // Past the limit on depth, even the report of having reached it starts nothing.
        event.depth <= MAX_DEPTH
            && !self.cursor.suspended
            && self
                .trigger
                .as_ref()
                .is_some_and(|trigger| trigger.tag.matches(&event.tag) && audience.accepts(trigger, event))
            && audience.may_hear(audience.users.rights(self.record.owner(), &self.record.claims).as_deref(), event)
    }

    fn wants_more(&self, cx: &LeaderContext) -> bool {
        let has_room = self.buffer.len() < BUFFER_EVENTS / 4 && self.buffer_bytes < BUFFER_BYTES / 4;
        self.read < cx.head().event && has_room && self.trigger.is_some()
    }

    /// When its rate limit lets it start another run, if it has used its allowance.
    fn rate_allows_at(&self) -> Option<Moment> {
        let (allowance, period) = self.trigger.as_ref()?.rate?;
        self.starts.front().filter(|_| self.starts.len() >= allowance).map(|oldest| *oldest + period)
    }

    fn count_start(&mut self, cx: &mut LeaderContext, run: RunId) {
        let (now, allowance) = (cx.now().steady, self.trigger.as_ref().map_or(0, Trigger::allowance));
        self.starts.push_back(now);
        self.starts.drain(..self.starts.len().saturating_sub(allowance));
        self.cursor.started += 1;
        self.cursor.last_run = Some(run);
        self.cursor.last_start = Some(now);
        self.save_cursor(cx);
    }

    fn count_failure(&mut self, cx: &mut LeaderContext, event: &Event, reason: &str) {
        let (name, author, reason) = (self.name(), self.record.owner(), clipped(reason, MAX_REASON_BYTES));
        let data = json!({"rule": name, "author": author, "event": event.seq, "tag": event.tag, "reason": reason});
        cx.event(Event { depth: event.depth + 1, ..Event::new(EventKind::RuleFailed, name, "system").data(data) });
        self.cursor.failed += 1;
        self.cursor.last_error = format!("event {}: {}", event.seq, clipped(&reason, 500));
        self.save_cursor(cx);
    }
}

impl Audience<'_> {
    /// Whether a rule's `from` accepts the event's source.
    pub fn accepts(self, trigger: &Trigger, event: &Event) -> bool {
        let host = event.source.strip_prefix("host/").and_then(|name| self.fleet.named(name));
        trigger.accepts(event, host.map(|host| host.candidate()))
    }

    /// The rule of a user who is gone hears everything. Its submissions are then refused, which everybody can see,
    /// where a rule that heard nothing would fail in silence.
    pub fn may_hear(self, rights: Option<&Rights>, event: &Event) -> bool {
        rights.is_none_or(|rights| rights.hears(event, |host| self.fleet.is_within(rights, host)))
    }
}

/// A limited user hears of every job on their hosts. A job's reason can quote another user's command, so it is left out.
pub(crate) fn as_heard_by(rights: Option<&Rights>, event: &Arc<Event>) -> Arc<Event> {
    let mut event = event.clone();
    if event.job.is_some()
        && rights.is_none_or(Rights::is_limited)
        && let Some(job) = &mut Arc::make_mut(&mut event).job
    {
        job.reason.clear();
    }
    event
}

/// What a rule submits, with the event frozen into it, unless its `when` is false.
pub(crate) fn reaction_to(
    rule: &Rule,
    author: &str,
    event: &Event,
    meter: &Meter,
) -> Result<Option<Submission>, Refusal> {
    let (depth, event) = (event.depth, event.for_templates());
    if !rule.wants(&event, meter)? {
        return Ok(None);
    }
    ensure(depth < MAX_DEPTH, || {
        format!("rules have triggered each other to the depth limit of {MAX_DEPTH}; does this one trigger itself?")
    })?;
    let mut submission = Submission::of_rule(rule, author);
    match &mut submission.start {
        Some(start) => {
            let context = Context::new(meter).with_json("event", &event);
            for (name, text) in &mut start.invocation.inputs {
                let failed = |error| Refusal::invalid(format!("input {}: {error}", clipped(name, 64)));
                *text = context.render(text).map_err(failed)?;
            }
        }
        None => {
            submission.workflow = Workflow { event, templates: true, ..submission.workflow };
            submission.workflow.rehearse(meter)?;
        }
    }
    Ok(Some(submission))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_buffers_only_so_much_and_keeps_to_its_rate() {
        let (mut cx, mut rules, users) = (LeaderContext::for_tests(), Rules::default(), Users::default());
        let fleet = Fleet::for_tests(&mut cx, 0, 1);
        rules.put(
            &mut cx,
            Rule { name: "r".into(), tag: "t".into(), rate: "2/1m".into(), ..Default::default() },
            &crate::rights::Rights::of(&crate::User::founder()),
            &crate::rights::Rights::of(&crate::User::founder()),
        );
        let event = |seq| Arc::new(Event { seq, tag: "t".into(), source: "user/ann".into(), ..Default::default() });
        cx.head_mut().event = 1_000;
        assert_eq!(rules.demand(&cx), [1].into());
        rules.deliver(&mut cx, Audience { fleet: &fleet, users: &users }, 1, &Vec::from_iter((2..=1_000).map(event)));
        assert_eq!((rules.demand(&cx), rules.registry.get("r").unwrap().buffer.len()), ([].into(), BUFFER_EVENTS));

        let mut react = |cx: &mut LeaderContext| {
            let event = rules.next_event(cx, "r", &Activity::default())?;
            rules.finish_reaction(cx, "r", Ok(Some(RunId::default())));
            Some(event.seq)
        };
        assert_eq!([(); 3].map(|()| react(&mut cx)), [Some(2), Some(3), None]);
        cx.pass(Duration::from_secs(60));
        assert_eq!(react(&mut cx), Some(4));
    }
}
