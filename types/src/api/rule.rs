//! Rules, as users write and see them.

mod reach;

use std::collections::BTreeMap;
use std::time::Duration;

use super::runbook::owner_or;
use crate::admission::ensure;
use crate::limits::{MAX_DURATION, MAX_RATE};
use crate::syntax::{Candidate, TagPattern, Target, check_name, parse_duration};
use crate::template::{Context, Meter, TemplateError};
use crate::{Event, Plan, Refusal, RunId, Timestamp, Workflow};

exhaustive! {
    /// A workflow that runs once for each event that matches.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Rule {
        /// Its name. Adding a rule replaces one of the same name, and keeps its place in the log.
        pub name: String,
        /// The tags that it reacts to: `*` is one segment, and `**` any number.
        pub tag: String,
        /// A condition on `event`, or empty.
        pub when: String,
        /// The sources that it accepts: `users`, `user/NAME`, `system`, `webhooks`, or a target of hosts. By default,
        /// all but hosts.
        pub from: Vec<String>,
        /// How many of its runs may be live at once; 100 by default.
        pub concurrency: Option<u32>,
        /// How many runs it may start in any period, such as `10/1m`, or empty.
        pub rate: String,
        /// The time-out of each run: an hour by default, and none if zero.
        pub timeout: Option<Duration>,
        /// How long its jobs wait for an offline host: the workflow's own if that is not zero, or else an hour.
        pub wait_online: Option<Duration>,
        /// What it runs.
        pub workflow: Workflow,
        /// The runbook that it starts, in place of `workflow`.
        pub runbook: String,
        /// The texts for that runbook's inputs, each a template on `event`.
        pub inputs: BTreeMap<String, String>,
        /// Whose rights its runs have; its author's by default. Only an admin may name another user.
        pub owner: String,
        /// `config apply` made it, and so may prune it.
        pub from_config: bool,
    }
}

exhaustive! {
    /// A rule and what it has done.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct RuleStatus {
        /// The rule.
        pub rule: Rule,
        /// Who added it. Its runs have their rights, unless it has an owner.
        pub author: String,
        /// Whether it is paused. Events wait for it meanwhile.
        pub paused: bool,
        /// It has dealt with every event up to this one.
        pub cursor: u64,
        /// How many later events match its tag and sources.
        pub backlog: u64,
        /// The count stopped at its limit, so the backlog may be longer.
        pub backlog_capped: bool,
        /// What its backlog waits for, or empty.
        pub waiting_for: String,
        /// How many of its runs are live.
        pub live_runs: u32,
        /// How many runs it has started.
        pub started: u64,
        /// How many events it could not make a run for.
        pub failed: u64,
        /// Why it last could not.
        pub last_error: String,
        /// Its latest run.
        pub last_run: Option<RunId>,
        /// When the identity whose rights it has expires, and it stops working.
        pub expires_at: Option<Timestamp>,
        /// Why it cannot start a run, if that identity has expired, was revoked or is no operator.
        pub problem: Option<String>,
        /// The policies that name it in `except` and bind it all the same, because no admin has added it as it is.
        pub lapsed_exceptions: Vec<String>,
    }
}

exhaustive! {
    /// What one rule would do with an event.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Reaction {
        /// The rule's name.
        pub rule: String,
        /// The run that it would start.
        pub plan: Option<Plan>,
        /// Why it would start none.
        pub reason: String,
        /// Whether that is a fault, and not just an event that it does not want.
        pub failed: bool,
    }
}

/// The events that a rule, or a `wait` step, wants.
#[derive(Clone, Debug)]
pub struct Trigger {
    pub tag: TagPattern,
    from: Vec<Origin>,
    pub rate: Option<(usize, Duration)>,
    /// What checking an event's source costs at most.
    origins_cost: u64,
    pattern_bytes: u64,
}

#[derive(Clone, Debug)]
enum Origin {
    /// Sources with this prefix.
    Family(&'static str),
    Exactly(String),
    Hosts(Target),
}

impl RuleStatus {
    /// Whose rights its runs have.
    pub fn owner(&self) -> &str {
        owner_or(&self.rule.owner, &self.author)
    }
}

impl Rule {
    /// What its author should know: that no event can fit it, and the [warnings](Workflow::warnings) of its workflow.
    pub fn warnings(&self) -> Vec<String> {
        let unreachable = self.trigger().ok().and_then(|trigger| trigger.explain_if_unreachable());
        unreachable.into_iter().chain(self.workflow.template_warnings()).collect()
    }

    /// Checks everything but the workflow.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Refusal> {
        self.trigger()?;
        self.check_when().map_err(|error| Refusal::invalid(format!("when: {error}")))
    }

    /// This leaves `when` alone, since a new leader does it for every rule before it can serve a host.
    #[doc(hidden)]
    pub fn trigger(&self) -> Result<Trigger, Refusal> {
        check_name("rule name", &self.name)?;
        ensure(self.concurrency != Some(0), || "concurrency must be at least 1".into())?;
        ensure(self.timeout.max(self.wait_online) <= Some(MAX_DURATION), || {
            "a duration is longer than ten years".into()
        })?;
        let trigger = Trigger::new(&self.tag, &self.from)?;
        Ok(Trigger { rate: (!self.rate.is_empty()).then(|| rate(&self.rate)).transpose()?, ..trigger })
    }

    fn check_when(&self) -> Result<(), TemplateError> {
        if self.when.is_empty() {
            return Ok(());
        }
        let meter = Meter::default();
        meter.check_condition(&self.when, &["event"])?;
        meter.check_methods(&self.when, true)
    }

    /// Whether its `when` holds for an event, given as templates see it.
    #[doc(hidden)]
    pub fn wants(&self, event: &str, meter: &Meter) -> Result<bool, Refusal> {
        if self.when.is_empty() {
            return Ok(true);
        }
        Context::new(meter)
            .with_json("event", event)
            .holds(&self.when)
            .map_err(|error| Refusal::invalid(format!("when: {error}")))
    }
}

impl Trigger {
    /// One for these tags and sources, with no rate.
    pub fn new(tag: &str, from: &[String]) -> Result<Trigger, Refusal> {
        ensure(from.len() <= 64, || "`from` may have 64 entries".into())?;
        let defaults = ["users", "system", "webhooks"].into_iter().filter(|_| from.is_empty());
        let from = from.iter().map(String::as_str).chain(defaults).map(origin).collect::<Result<Vec<_>, _>>()?.concat();
        let cost = |origin: &Origin| if let Origin::Hosts(target) = origin { target.cost() } else { 1 };
        let origins_cost = from.iter().map(cost).sum();
        Ok(Trigger { tag: tag.parse()?, origins_cost, pattern_bytes: tag.len() as u64, from, rate: None })
    }

    /// The starts in one period of its rate; zero if it has none.
    pub fn allowance(&self) -> usize {
        self.rate.map_or(0, |(count, _)| count)
    }

    /// About what matching an event costs, in a [`Meter`]'s units. A pattern may be tried at each byte of the tag.
    pub fn cost(&self, event: &Event) -> u64 {
        self.origins_cost + self.pattern_bytes * event.tag.len() as u64 / 256
    }

    /// `host` describes the source, if that is an enrolled host.
    pub fn accepts(&self, event: &Event, host: Option<Candidate<'_>>) -> bool {
        // A playbook's sessions are parts of its run, and to react to each would be to react to that run many times.
        let is_life_of_run = matches!(
            event.kind,
            crate::EventKind::RunSubmitted
                | crate::EventKind::RunStarted
                | crate::EventKind::RunStopping
                | crate::EventKind::RunFinished
        );
        if is_life_of_run && event.run.as_ref().is_some_and(|run| run.in_playbook) {
            return false;
        }
        self.from.iter().any(|origin| match origin {
            Origin::Family(prefix) => event.source.starts_with(prefix),
            Origin::Exactly(source) => event.source == *source,
            Origin::Hosts(target) => host.as_ref().is_some_and(|host| target.matches(host)),
        })
    }
}

fn origin(text: &str) -> Result<Vec<Origin>, Refusal> {
    let text = text.trim();
    Ok(match text.to_ascii_lowercase().as_str() {
        "users" => vec![Origin::Family("user/")],
        "webhook" | "webhooks" => vec![Origin::Family("webhook")],
        "system" => ["system", "schedule/", "rule/"].map(Origin::Family).into(),
        word if word.starts_with("user/") => {
            let name = &text["user/".len()..];
            crate::syntax::check_user_name("user name", name)
                .map_err(|error| Refusal::invalid(format!("from: {error}; `users` means all")))?;
            vec![Origin::Exactly(format!("user/{name}"))]
        }
        word => {
            let is_marked = word.starts_with("host/");
            let target: Target = if is_marked { &text["host/".len()..] } else { text }.parse()?;
            let names = target.plain_names().filter(|_| !is_marked).unwrap_or_default();
            names.iter().try_for_each(|name| check_bare_host(name.as_str()))?;
            // A host reports its own facts, so it could make itself match.
            ensure(!target.uses_facts(), || "`from` decides access, so it takes names and labels, not facts".into())?;
            vec![Origin::Hosts(target)]
        }
    })
}

/// A slip in one of our words would otherwise name a host that never speaks.
fn check_bare_host(name: &str) -> Result<(), Refusal> {
    let is_near = |word: &&str| strsim::damerau_levenshtein(word, name) <= 2;
    let near = ["users", "system", "webhooks"].into_iter().find(is_near);
    ensure(near.is_none() && !name.bytes().all(|c| c.is_ascii_alphabetic()), || {
        let hint = near.map(|near| format!("did you mean `{near}`? ")).unwrap_or_default();
        format!(
            "from: `{name}` is not a source; {hint}Each entry is `users`, `user/NAME`, `system`, `webhooks` or a \
             target, such as `all` for every host or `host/{name}` for one of that name"
        )
    })
}

fn rate(text: &str) -> Result<(usize, Duration), Refusal> {
    let parsed = text.split_once('/').and_then(|(count, period)| {
        let period = parse_duration(period).or_else(|_| parse_duration(&format!("1{}", period.trim())));
        Some((count.trim().parse().ok()?, period.ok()?))
    });
    parsed.filter(|(count, period)| (1..=MAX_RATE).contains(count) && !period.is_zero()).ok_or_else(|| {
        Refusal::invalid(format!("the rate must be from 1 to {MAX_RATE} runs in a period, such as 10/1m"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_in_from_is_refused() {
        for slip in ["webhok", "web-hooks", "hosts", "user", "user/*", "user/", "users,system", "schedules"] {
            assert!(origin(slip).is_err(), "{slip}");
        }
        for source in ["Webhooks", "all", "web-1", "web-*", "role=db", "Host/bastion", "user/admin"] {
            assert!(origin(source).is_ok(), "{source}");
        }
        assert!(matches!(&origin("User/ann").unwrap()[..], [Origin::Exactly(source)] if source == "user/ann"));
    }
}
