//! Adds, changes and shows rules. `reactions` has what they do with events.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::json;

use super::features::check_client;
use super::registry::{Registry, Resource};
use super::{Activity, Users};
use crate::api::rule::Trigger;
use crate::context::{Culprit, Flow, LeaderContext};
use crate::limits::MAX_RULES;
use crate::records::{Record, RuleCursor, RuleRecord};
use crate::rights::Rights;
use crate::{Change, Event, EventKind, Moment, Refusal, Role, Rule, RuleStatus, Workflow, audit};

#[derive(Default)]
pub(crate) struct Rules {
    pub(super) registry: Registry<RuleEntry>,
}

/// A rule, as a consumer of the event log.
pub(super) struct RuleEntry {
    pub record: RuleRecord,
    pub cursor: RuleCursor,
    /// None in quarantine, or if this version cannot read it. It then reads no events.
    pub trigger: Option<Trigger>,
    /// The log has been read up to here, and what matched is in `buffer`.
    pub read: u64,
    pub buffer: VecDeque<Arc<Event>>,
    pub buffer_bytes: usize,
    /// Its latest starts, as many as its rate limit allows in one period.
    pub starts: VecDeque<Moment>,
}

impl Resource for RuleEntry {
    const NOUN: &str = "rule";
    const LIMIT: usize = MAX_RULES;

    fn name(&self) -> &str {
        &self.record.rule.name
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Rule(Box::new(self.record.clone())), Record::RuleCursor(self.cursor.clone())]
    }
}

impl Rules {
    pub fn load(&mut self, cx: &mut LeaderContext, record: RuleRecord, cursor: RuleCursor) {
        self.registry.load(RuleEntry::activate(cx, record, cursor));
    }

    pub fn names(&self) -> Vec<String> {
        self.registry.names()
    }

    pub fn get(&self, name: &str) -> Option<&RuleRecord> {
        self.registry.get(name).map(|entry| &entry.record)
    }

    /// Its backlog is left at zero, because counting that means reading the log. What policies make of it is left out too.
    pub fn status(
        &self,
        cx: &LeaderContext,
        users: &Users,
        name: &str,
        activity: &Activity,
    ) -> Result<RuleStatus, Refusal> {
        let entry = self.registry.find(name)?;
        let RuleCursor { paused, started, failed, last_error, last_run, .. } = entry.cursor.clone();
        Ok(RuleStatus {
            rule: entry.record.rule.clone(),
            author: entry.record.author.clone(),
            paused,
            cursor: entry.dealt_with(),
            backlog: 0,
            backlog_capped: false,
            waiting_for: entry.obstacle(cx, activity).map(|obstacle| obstacle.what).unwrap_or_default(),
            live_runs: activity.live as u32,
            started,
            failed,
            last_error,
            last_run,
            expires_at: users.expires_at(entry.record.owner()),
            problem: users.problem_of_owner(entry.record.owner(), &entry.record.claims),
            lapsed_exceptions: Vec::new(),
        })
    }

    /// Refuses a client that would replace a rule whose definition it cannot have read whole.
    pub fn check_client(&self, name: &str, known: &[String]) -> Result<(), Refusal> {
        self.get(name).map_or(Ok(()), |stored| check_client("rule", &stored.rule.required_features(), known))
    }

    pub(super) fn owner(&self, name: &str) -> Result<&str, Refusal> {
        Ok(self.registry.find(name)?.record.owner())
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &str> {
        self.registry.iter().map(|entry| entry.record.owner())
    }

    pub(super) fn workflows(&self) -> impl Iterator<Item = &Workflow> {
        self.registry.iter().map(|entry| &entry.record.rule.workflow)
    }

    /// Whether this user may add or replace a rule of this name.
    pub fn check_put(&self, name: &str, rights: &Rights) -> Result<(), Refusal> {
        if let Some(earlier) = self.get(name) {
            rights.check_change("rule", name, earlier.owner(), &earlier.claims)?;
        }
        self.registry.check_room(name)
    }

    pub(super) fn put(&mut self, cx: &mut LeaderContext, rule: Rule, rights: &Rights, owner: &Rights) {
        let author = rights.user.clone();
        let name = rule.name.clone();
        cx.quarantined.remove(&Culprit::Rule(name.clone()));
        let earlier = self.registry.get(&name);
        let event = changed(&name, if earlier.is_some() { "replace" } else { "add" }, format!("user/{author}"));
        let event = audit::with_details(cx, event, crate::audit::of_rule(&rule, owner));
        cx.event(event);
        // A new rule begins at the end of the log. A new version goes on where the old one was, so it is offered
        // neither the events that the old one reacted to, nor those that it passed over.
        let cursor = match earlier {
            Some(earlier) => RuleCursor { through: earlier.dealt_with(), ..earlier.cursor.clone() },
            None => RuleCursor { through: cx.head().event, ..Default::default() },
        };
        let record = RuleRecord {
            claims: rights.claims_for(&rule.owner),
            rule,
            author,
            by_admin: Some(rights.role == Role::Admin),
        };
        let entry = RuleEntry::activate(cx, record, RuleCursor { name, ..cursor });
        self.registry.put(cx, entry);
    }

    pub(super) fn change(
        &mut self,
        cx: &mut LeaderContext,
        name: &str,
        change: Change,
        rights: &Rights,
    ) -> Result<(), Refusal> {
        rights.check_change("rule", name, self.owner(name)?, &self.registry.find(name)?.record.claims)?;
        if change == Change::Remove {
            self.registry.remove(cx, name)?;
            cx.ready.close(&Flow::Rule(name.into()));
        } else if let Some(entry) = self.registry.get_mut(name) {
            entry.cursor.paused = change == Change::Pause;
            if change == Change::Resume && std::mem::take(&mut entry.cursor.suspended) {
                entry.drop_backlog(cx);
            }
            entry.save_cursor(cx);
            if change == Change::Resume && cx.quarantined.remove(&Culprit::Rule(name.to_owned())) {
                *entry = RuleEntry::activate(cx, entry.record.clone(), entry.cursor.clone());
            }
            entry.wake(cx);
        }
        cx.event(changed(name, change.as_str(), format!("user/{}", rights.user)));
        Ok(())
    }

    /// Suspends every rule that has this user's rights, each in a transition of its own, and returns their names.
    pub(super) fn pause_all_of(&mut self, cx: &mut LeaderContext, owner: &str, source: &str) -> Vec<String> {
        let theirs = self.registry.iter().filter(|entry| entry.record.owner() == owner);
        let names = Vec::from_iter(theirs.map(|entry| entry.name().to_owned()));
        for name in &names {
            let Some(entry) = self.registry.get_mut(name).filter(|entry| !entry.cursor.suspended) else { continue };
            entry.cursor.paused = true;
            entry.cursor.suspended = true;
            entry.drop_backlog(cx);
            entry.save_cursor(cx);
            cx.event(changed(name, Change::Pause.as_str(), source.to_owned()));
            cx.seal();
        }
        names
    }
}

impl RuleEntry {
    fn drop_backlog(&mut self, cx: &LeaderContext) {
        self.buffer.clear();
        self.buffer_bytes = 0;
        self.read = cx.head().event;
    }

    fn activate(cx: &mut LeaderContext, record: RuleRecord, cursor: RuleCursor) -> RuleEntry {
        let name = &record.rule.name;
        let is_quarantined = cx.quarantined.contains(&Culprit::Rule(name.clone()));
        let trigger = if is_quarantined { None } else { record.rule.trigger().ok() };
        cx.ready.open(Flow::Rule(name.as_str().into()), record.owner());
        // Only the latest start is stored. So that a failover cannot break the rate limit, the whole allowance is taken
        // to have been used then.
        let allowance = trigger.as_ref().map_or(0, Trigger::allowance);
        let starts = cursor.last_start.into_iter().flat_map(|at| std::iter::repeat_n(at, allowance)).collect();
        RuleEntry { read: cursor.through, record, cursor, trigger, buffer: VecDeque::new(), buffer_bytes: 0, starts }
    }
}

fn changed(name: &str, change: &str, source: String) -> Event {
    Event::new(EventKind::RuleChanged, name, source).data(json!({"rule": name, "change": change}))
}
