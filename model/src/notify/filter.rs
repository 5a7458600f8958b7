//! Decides whether a notifier wants an event.

use std::cell::OnceCell;
use std::sync::Arc;

use crate::admission::clipped;
use crate::api::rule::Trigger;
use crate::limits::MAX_DEPTH;
use crate::syntax::Candidate;
use crate::template::{Context, Meter};
use crate::{Event, EventKind, Host, Notifier, contain};

/// One read of the log, which all notifiers share.
pub(super) struct Page<'a> {
    pub events: Vec<Offer<'a>>,
    pub meter: &'a Meter,
}

/// An event, with what is worked out once for all the notifiers that look at it.
pub(super) struct Offer<'a> {
    pub event: &'a Arc<Event>,
    /// Its source, if that is an enrolled host.
    host: Option<&'a Host>,
    context: OnceCell<Context>,
}

/// A notifier's `match`, `from` and `when`.
pub(super) struct Filter {
    triggers: Vec<Trigger>,
    when: String,
    /// The tag under which it reports what it gave up.
    own_tag: String,
}

impl<'a> Page<'a> {
    pub fn new(events: &'a [Arc<Event>], hosts: &'a [Host], meter: &'a Meter) -> Page<'a> {
        let offer = |event: &'a Arc<Event>| {
            let name = event.source.strip_prefix("host/");
            let host = name.and_then(|name| hosts.iter().find(|host| host.name.as_str() == name));
            Offer { event, host, context: OnceCell::new() }
        };
        Page { events: events.iter().map(offer).collect(), meter }
    }
}

impl Filter {
    /// None if only a newer version can read the notifier.
    pub fn new(notifier: &Notifier) -> Option<Filter> {
        let own_tag = Event::new(EventKind::NotifierGaveUp, &notifier.name, "").tag;
        Some(Filter { triggers: notifier.triggers().ok()?, when: notifier.when.clone(), own_tag })
    }

    /// Fails if the event fits, and the condition cannot be evaluated for it.
    pub fn wants(&self, offer: &Offer, meter: &Meter) -> Result<bool, String> {
        let Offer { event, host, context } = offer;
        // A notifier that told its dead receiver of what it gave up would go on giving up for ever, and so would two
        // that told of each other.
        if event.kind == EventKind::NotifierGaveUp && (event.tag == self.own_tag || event.depth > MAX_DEPTH) {
            return Ok(false);
        }
        let fits = |trigger: &Trigger| {
            meter.charge(trigger.cost(event));
            let host = host.map(|host| Candidate { name: &host.name, labels: &host.labels, facts: &host.facts });
            trigger.tag.matches(&event.tag) && trigger.accepts(event, host)
        };
        let decide = || {
            let is_fitting = self.triggers.iter().any(fits);
            if !is_fitting || self.when.is_empty() {
                return Ok(is_fitting);
            }
            let context = context.get_or_init(|| Context::new(meter).with_json("event", &event.for_templates()));
            context.renewed(meter).holds(&self.when).map_err(|error| error.to_string())
        };
        let decided = contain::catch(decide).unwrap_or_else(|panic| Err(panic.message));
        decided.map_err(|error| format!("when: {}", clipped(&error, 300)))
    }
}
