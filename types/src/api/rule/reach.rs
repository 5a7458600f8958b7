//! Tells whether any event could fit both a rule's `match` and its `from`.

use super::{Origin, Trigger};
use crate::Event;
use crate::EventKind;

/// A kind of source, as `from` tells them apart.
#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Users,
    System,
    Webhooks,
    Hosts,
}

/// The first segment under which the system has events that are of no [`EventKind`].
const OPEN_FAMILY: &str = "cluster";

impl Trigger {
    /// Says why the rule can match nothing, if so.
    pub(crate) fn explain_if_unreachable(&self) -> Option<String> {
        let (tag, senders) = (&self.tag, self.possible_senders());
        if senders.iter().any(|sender| self.from.iter().any(|origin| origin.sender() == Some(*sender))) {
            return None;
        }
        let Some(first) = senders.first() else {
            return Some(format!(
                "the rule can match nothing: no event has a tag that fits `{tag}`, whose first segment is reserved for \
                 the system's own events"
            ));
        };
        let (who, entry) = match first {
            Sender::Users => ("users", "users"),
            Sender::System => ("the system", "system"),
            Sender::Webhooks => ("the webhook", "webhooks"),
            Sender::Hosts => ("hosts", "all"),
        };
        Some(format!(
            "the rule can match nothing: events that fit `{tag}` come from {who}, and its `from` does not accept \
             those; write `from: {entry}`"
        ))
    }

    fn possible_senders(&self) -> Vec<Sender> {
        let pattern = self.tag.to_string();
        let family = pattern.split('/').next().unwrap_or_default();
        let mut senders = match family {
            OPEN_FAMILY => vec![Sender::Users, Sender::System],
            _ if Event::is_reserved(family) => Vec::new(),
            _ => vec![Sender::Users, Sender::Webhooks, Sender::Hosts],
        };
        for kind in EventKind::ALL {
            let Some((family, verb)) = kind.as_str().split_once('/') else { continue };
            // A job is named by its run and its host, and anything else by one segment.
            let subject = if family == "job" { &[None, None][..] } else { &[None] };
            if self.tag.could_match(&[&[Some(family)], subject, &[Some(verb)]].concat()) {
                senders.extend(senders_of(*kind));
            }
        }
        senders
    }
}

impl Origin {
    fn sender(&self) -> Option<Sender> {
        match self {
            Origin::Family("user/") | Origin::Exactly(_) => Some(Sender::Users),
            Origin::Family("webhook") => Some(Sender::Webhooks),
            Origin::Family("system") => Some(Sender::System),
            // The sources that `system` brings along.
            Origin::Family(_) => None,
            Origin::Hosts(_) => Some(Sender::Hosts),
        }
    }
}

/// Who can be the source of the system's own events. Listing too many costs only a warning.
fn senders_of(kind: EventKind) -> &'static [Sender] {
    use EventKind as K;

    match kind {
        K::HostEnrolled => &[Sender::Hosts],
        K::RunStarted
        | K::RunFinished
        | K::StageStarted
        | K::StageFinished
        | K::RollbackFinished
        | K::JobStarted
        | K::JobRetrying
        | K::JobFinished
        | K::JobLateResult
        | K::HostOnline
        | K::HostOffline
        | K::HostConflict
        | K::ScheduleSkipped
        | K::ScheduleMissed
        | K::RuleFailed
        | K::ApprovalRequested
        | K::ApprovalExpired
        | K::NotifierGaveUp
        | K::UserExpired => &[Sender::System],
        K::HostChanged
        | K::RunPaused
        | K::RunResumed
        | K::BudgetChanged
        | K::RunbookChanged
        | K::PolicyChanged
        | K::IssuerChanged
        | K::UserLoggedIn
        | K::UserLoggedOut
        | K::UserReinstated
        | K::RunApproved
        | K::RunRejected
        | K::PolicyOverridden
        | K::NotifierChanged
        | K::TokenCreated
        | K::TokenRevoked
        | K::SecretSet
        | K::SecretRemoved
        | K::AuditBackup
        | K::AuditOutputDeleted => &[Sender::Users],
        K::RunSubmitted
        | K::RunStopping
        | K::HostRemoved
        | K::ScheduleChanged
        | K::RuleChanged
        | K::AuditDefinition
        | K::UserAdded
        | K::UserRekeyed
        | K::UserRevoked => &[Sender::Users, Sender::System],
        K::AuditDenied => &[Sender::Users, Sender::Hosts],
        K::Other | K::Emitted => &[],
    }
}

#[cfg(test)]
mod tests {
    use crate::Rule;

    fn warning(tag: &str, from: &[&str]) -> String {
        let from = from.iter().map(ToString::to_string).collect();
        Rule { name: "r".into(), tag: tag.into(), from, ..Default::default() }.warnings().concat()
    }

    #[test]
    fn a_rule_that_can_match_nothing_is_told_why() {
        for (tag, from, words) in [
            ("host/*/enrolled", &[][..], "write `from: all`"),
            ("host/web-1/enrolled", &["users"], "write `from: all`"),
            ("host/*/offline", &["role=db"], "write `from: system`"),
            ("job/**", &["users", "webhooks"], "write `from: system`"),
            ("deploy/**", &["system"], "write `from: users`"),
            ("host/*/enroled", &["all"], "no event has a tag"),
            ("job/*/finished", &[], "no event has a tag"),
            ("Run/*/finished", &[], "no event has a tag"),
        ] {
            assert!(warning(tag, from).contains(words), "{tag}: {}", warning(tag, from));
        }
    }

    #[test]
    fn a_rule_that_can_match_something_gets_no_warning() {
        for (tag, from) in [
            ("host/*/enrolled", &["all"][..]),
            ("host/*/enrolled", &["role=web"]),
            ("host/**", &[]),
            ("**", &["system"]),
            ("*/*/finished", &["system"]),
            ("job/*/db-?/fini*", &[]),
            ("job/**/finished", &[]),
            ("cluster/features/enabled", &[]),
            ("run/*/submitted", &["user/ann"]),
            ("disk/full", &["host/db"]),
            ("napalm/**", &["webhooks"]),
        ] {
            assert_eq!(warning(tag, from), "", "{tag}");
        }
    }
}
