//! Adds, changes, shows and tests rules. `reactions` runs them.

use serde_json::json;

use super::agenda::Flow;
use super::reactions::{Reactor, workflow_for};
use super::{Culprit, Leader};
use crate::admission::{clipped, ensure};
use crate::limits::MAX_RULES;
use crate::records::{Key, Record, RuleCursor, RuleRecord};
use crate::template::is_template;
use crate::{Change, Event, EventKind, Reaction, Refusal, RefusalKind, Rule, RuleStatus, UserState, Workflow};

impl Leader {
    pub fn put_rule(&mut self, rule: Rule, user: &str) -> Result<RuleStatus, Refusal> {
        self.check_rule(&rule, user)?;
        self.check_rules_author(&rule.name, user)?;
        let (name, earlier) = (rule.name.clone(), self.rules.get(&rule.name).map(|reactor| reactor.cursor.clone()));
        if earlier.is_none() && self.rules.len() >= MAX_RULES {
            return Err(Refusal::new(RefusalKind::Full, format!("there are {MAX_RULES} rules, which is the limit")));
        }
        self.enable_features(&rule.workflow.required_features(), user)?;
        self.isolated.remove(&Culprit::Rule(name.clone()));
        // What the old version passed over is not offered to the new one.
        let through = self.rules.get(&name).map(Reactor::dealt_with);
        self.note_rule(&name, if earlier.is_some() { "replace" } else { "add" }, user);
        let cursor = RuleCursor {
            name: name.clone(),
            through: through.unwrap_or(self.out.head.event),
            ..earlier.unwrap_or_default()
        };
        let record = RuleRecord { rule, author: user.to_owned() };
        self.out.put(Record::Rule(Box::new(record.clone())));
        self.out.put(Record::RuleCursor(cursor.clone()));
        self.keep_rule(record, cursor);
        self.rule(&name)
    }

    pub fn change_rule(&mut self, name: &str, change: Change, user: &str) -> Result<(), Refusal> {
        self.rule(name)?;
        self.check_rules_author(name, user)?;
        if change == Change::Remove {
            self.rules.remove(name);
            self.agenda.close(&Flow::Rule(name.into()));
            self.out.delete(Key::Rule(name.to_owned()));
            self.out.delete(Key::RuleCursor(name.to_owned()));
        } else {
            self.save_rule(name, |cursor| cursor.paused = change == Change::Pause);
            if change == Change::Resume && self.isolated.remove(&Culprit::Rule(name.to_owned())) {
                let Reactor { record, cursor, .. } = &self.rules[name];
                self.keep_rule(record.clone(), cursor.clone());
            }
            self.wake_rule(name);
        }
        self.note_rule(name, change.as_str(), user);
        Ok(())
    }

    /// Its backlog is left for the caller to count, by reading the log through [`Leader::count_matching`].
    pub fn rule(&self, name: &str) -> Result<RuleStatus, Refusal> {
        let missing = || {
            Refusal::not_found(format!("there is no rule {:?}; `leasehand rule list` shows them", clipped(name, 130)))
        };
        let reactor = self.rules.get(name).ok_or_else(missing)?;
        let RuleCursor { paused, started, failed, last_error, last_run, .. } = reactor.cursor.clone();
        let (rule, author) = (reactor.record.rule.clone(), reactor.record.author.clone());
        let waiting_for = self.obstacle(reactor).map(|(what, _)| what).unwrap_or_default();
        let (cursor, live_runs) = (reactor.dealt_with(), reactor.live.len() as u32);
        Ok(RuleStatus {
            rule,
            author,
            paused,
            cursor,
            backlog: 0,
            backlog_capped: false,
            waiting_for,
            live_runs,
            started,
            failed,
            last_error,
            last_run,
        })
    }

    pub fn rule_names(&self) -> Vec<String> {
        self.rules.keys().cloned().collect()
    }

    /// What a rule would do with an event if this user added it.
    pub fn test_rule(&self, rule: &Rule, event: &Event, user: &str) -> Result<Reaction, Refusal> {
        self.operator(user, UserState::Active)?;
        self.check_rule(rule, user)?;
        self.reaction(rule, user, event)
    }

    /// What a stored rule would do with an event. None if there is no such rule among those that the user manages.
    pub fn test_stored_rule(&self, name: &str, event: &Event, user: &str) -> Result<Option<Reaction>, Refusal> {
        self.check_not_safe_mode()?;
        let rights = self.operator(user, UserState::Active)?;
        let stored =
            self.rules.get(name).map(|reactor| &reactor.record).filter(|stored| rights.manages(&stored.author));
        stored.map(|stored| self.reaction(&stored.rule, &stored.author, event)).transpose()
    }

    fn reaction(&self, rule: &Rule, author: &str, event: &Event) -> Result<Reaction, Refusal> {
        let trigger = rule.trigger()?;
        let outcome = if !trigger.tag.matches(&event.tag) {
            Ok(Err(format!("the tag does not match {}", rule.tag)))
        } else if !self.matches(Some(&trigger), &Event { depth: 0, ..event.clone() }) {
            Ok(Err(format!("its `from` does not accept {}", event.source)))
        } else {
            workflow_for(rule, event, &self.meter).and_then(|workflow| match workflow {
                Some(workflow) => self.plan(workflow, author).map(Ok),
                None => Ok(Err("its `when` is false".to_owned())),
            })
        };
        let failed = outcome.is_err();
        let (plan, reason) = match outcome.unwrap_or_else(|refusal| Err(refusal.message)) {
            Ok(plan) => (Some(plan), String::new()),
            Err(reason) => (None, reason),
        };
        Ok(Reaction { rule: rule.name.clone(), plan, reason, failed })
    }

    /// Whatever does not depend on the event is checked now, so that it does not fail on every event later.
    fn check_rule(&self, rule: &Rule, user: &str) -> Result<(), Refusal> {
        self.check_not_safe_mode()?;
        self.check_size(Record::Rule(Box::new(RuleRecord { rule: rule.clone(), ..Default::default() })))?;
        rule.check()?;
        ensure(rule.workflow.after.is_empty(), || "a rule's workflow cannot have `after`".into())?;
        rule.workflow.check_templates(true, &self.meter)?;
        let mut blank = Workflow { templates: false, ..rule.workflow.clone() };
        let open = |text: &mut String, instead: &str| {
            if is_template(text) {
                *text = instead.to_owned();
            }
        };
        [&mut blank.run_lock, &mut blank.batch, &mut blank.max_failures].into_iter().for_each(|text| open(text, ""));
        let (rights, hosts_unknown) = (self.operator(user, UserState::Active)?, is_template(&blank.hosts));
        open(&mut blank.hosts, "all");
        for step in blank.all_steps_mut() {
            // Whether a secret may go to a host can be told only once the event has named the host.
            if hosts_unknown || is_template(&step.hosts) || is_template(&step.delegate) {
                self.secrets_of(step, &rights)?;
                step.secrets.clear();
            }
            [&mut step.hosts, &mut step.delegate, &mut step.user].into_iter().for_each(|text| open(text, ""));
            step.locks.retain(|lock| !is_template(&lock.name));
            (step.when, step.items_from) = Default::default();
        }
        self.plan(blank, user).map(drop)
    }

    fn check_rules_author(&self, name: &str, user: &str) -> Result<(), Refusal> {
        let rights = self.operator(user, UserState::Active)?;
        self.rules.get(name).map_or(Ok(()), |reactor| rights.check_author("rule", name, &reactor.record.author))
    }

    fn note_rule(&mut self, name: &str, change: &str, user: &str) {
        let data = json!({"rule": name, "change": change});
        self.out.event(self.now, Event::new(EventKind::RuleChanged, name, format!("user/{user}")).data(data));
    }
}
