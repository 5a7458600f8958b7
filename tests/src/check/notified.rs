//! Notified: each matching event reaches a notifier's receiver at least once, or is recorded as given up.
//! A case is an event that a notifier had to send.

use leasehand_model::syntax::TagPattern;
use leasehand_model::{Event, EventKind};
use serde_json::Value;

use super::{Finding, Ledger};
use crate::history::Subscriber;

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    for (name, subscriber) in &ledger.history.subscribers {
        let (log, own) = (&ledger.history.log, |verb: &str| format!("cluster/{name}/notifier_{verb}"));
        let (changed, gave_up) = (own("changed"), own("gave_up"));
        let losses = Vec::from_iter(log.iter().filter(|logged| logged.event.tag == gave_up).map(|logged| {
            let data: Value = serde_json::from_str(&logged.event.data).unwrap_or_default();
            data["first"].as_u64().unwrap_or(u64::MAX)..=data["last"].as_u64().unwrap_or(0)
        }));
        let patterns = Vec::from_iter(subscriber.tags.iter().filter_map(|tag| tag.parse::<TagPattern>().ok()));
        // A notifier that a restore took away owes nothing until it is added again.
        let since_added = log.iter().skip_while(|logged| logged.event.tag != changed || ledger.undone_at(logged.at));
        for event in since_added.skip(1).map(|logged| &logged.event).filter(|event| event.seq <= subscriber.through) {
            let Event { seq, tag, .. } = event;
            let is_wanted = is_wanted(subscriber, &patterns, event) && *tag != gave_up;
            let is_received = subscriber.received.contains(seq);
            finding.examined += u64::from(is_wanted);
            finding.require(!is_wanted || is_received || losses.iter().any(|loss| loss.contains(seq)), || {
                format!("notifier {name} neither delivered nor gave up event {seq}, {tag}")
            });
            finding.require(is_wanted || !is_received, || format!("notifier {name} sent event {seq}, {tag}, unasked"));
        }
    }
}

fn is_wanted(subscriber: &Subscriber, patterns: &[TagPattern], event: &Event) -> bool {
    let ends_a_loop = event.kind == EventKind::NotifierGaveUp && event.depth > leasehand_model::limits::MAX_DEPTH;
    patterns.iter().any(|pattern| pattern.matches(&event.tag))
        && !event.source.starts_with("host/")
        && (!subscriber.wants_only_even || event.seq.is_multiple_of(2))
        && !ends_a_loop
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Notified;
    use super::super::example::*;
    use crate::history::{History, Subscriber};

    fn pager(history: &mut History) -> &mut Subscriber {
        history.subscribers.get_mut("pager").unwrap()
    }

    #[test]
    fn an_event_that_is_dropped_in_silence_is_caught() {
        assert_caught(Notified, "neither delivered nor gave up", |history| pager(history).received.clear());
        assert_caught(Notified, "neither delivered nor gave up", |history| {
            history.log.retain(|logged| !logged.event.tag.ends_with("gave_up"));
        });
    }

    #[test]
    fn an_event_that_does_not_match_is_caught() {
        assert_caught(Notified, "unasked", |history| pager(history).tags = vec!["other".into()]);
    }
}
