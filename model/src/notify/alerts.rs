//! Ties failures to their recoveries, for a receiver that keeps an alert open until it is resolved.

use sha2::{Digest, Sha256};

use crate::admission::clipped;
use crate::records::{NotifierCursor, OpenAlert};
use crate::{Approval, ApprovalState, Event, EventKind, Run, RunState};

/// The open alerts that a notifier remembers, and their subjects together. A forgotten one is not resolved.
const MAX_ALERTS: usize = 500;
const MAX_SUBJECTS: usize = 20_000;
/// PagerDuty takes no longer key.
const MAX_KEY_BYTES: usize = 255;

/// What an alert is about, such as `host/web-1`. Events of one subject share an alert.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Subject {
    pub name: String,
    pub hash: u64,
    /// Whether some later event can show that it is well again.
    pub can_recover: bool,
}

impl Subject {
    /// What the event would raise an alert for. None if it is good news.
    pub fn failing_in(event: &Event) -> Option<Subject> {
        Some(match (event.kind, &event.run, &event.job) {
            (EventKind::HostOnline, ..) => return None,
            (EventKind::RunFinished, Some(run), _) if run.state == RunState::Succeeded => return None,
            (EventKind::RunFinished, Some(run), _) => Subject::new(origin(run), true),
            (EventKind::ApprovalRequested, Some(run), _) => Subject::new(request(run, event.approval()?), true),
            (_, Some(run), _) => Subject::new(format!("run/{}", run.id), false),
            (_, _, Some(job)) => Subject::new(format!("run/{}", job.run), false),
            (EventKind::HostOffline | EventKind::ScheduleSkipped | EventKind::ScheduleMissed, ..) => {
                Subject::new(named_in(event), true)
            }
            (EventKind::RuleFailed, ..) => Subject::new(named_in(event), true),
            _ => Subject::new(format!("event/{}", event.tag), false),
        })
    }

    /// The hashes of the subjects that the event shows to be well again.
    pub fn recovering_in(event: &Event) -> Vec<u64> {
        let names = match (event.kind, &event.run) {
            (EventKind::HostOnline | EventKind::HostRemoved, _) => vec![named_in(event)],
            (EventKind::ScheduleChanged | EventKind::RuleChanged, _) if is_removal(event) => vec![named_in(event)],
            (EventKind::RunFinished, Some(run)) => {
                // A rollback that succeeds has the name of the run that failed, and has not done that run's work.
                let is_well = run.state == RunState::Succeeded && run.rolls_back.is_none();
                run.approvals
                    .iter()
                    .map(|approval| request(run, approval))
                    .chain(is_well.then(|| origin(run)))
                    .collect()
            }
            (_, Some(run)) => {
                let decided = event.approval().filter(|approval| approval.state != ApprovalState::Pending);
                Vec::from_iter(decided.map(|approval| request(run, approval)))
            }
            _ => Vec::new(),
        };
        names.iter().map(|name| hash(name)).collect()
    }

    fn new(name: String, can_recover: bool) -> Subject {
        Subject { hash: hash(&name), name, can_recover }
    }
}

/// The receiver has taken a trigger, or is about to get it.
pub(super) fn open_alert(cursor: &mut NotifierCursor, dedup_key: &str, subjects: impl Iterator<Item = u64>) {
    let earlier = cursor.alerts.iter().position(|alert| alert.dedup_key == dedup_key);
    let mut all = earlier.map(|index| cursor.alerts.remove(index).subjects).unwrap_or_default();
    all.extend(subjects);
    all.sort_unstable();
    all.dedup();
    if !all.is_empty() {
        cursor.alerts.push(OpenAlert { dedup_key: dedup_key.to_owned(), subjects: all });
    }
    while cursor.alerts.len() > MAX_ALERTS
        || cursor.alerts.iter().map(|alert| alert.subjects.len()).sum::<usize>() > MAX_SUBJECTS
    {
        cursor.alerts.remove(0);
    }
}

/// Takes a subject out of each alert that has others too. Returns the key of one that has no other, and is to be
/// resolved.
pub(super) fn recover(cursor: &mut NotifierCursor, subject: u64) -> Option<String> {
    for alert in cursor.alerts.iter_mut().filter(|alert| alert.subjects.len() > 1) {
        if let Ok(index) = alert.subjects.binary_search(&subject) {
            alert.subjects.remove(index);
        }
    }
    cursor.alerts.iter().find(|alert| alert.subjects == [subject]).map(|alert| alert.dedup_key.clone())
}

pub(super) fn dedup_key(notifier: &str, subject: &str) -> String {
    let key = format!("leasehand/{notifier}/{subject}");
    if key.len() <= MAX_KEY_BYTES { key } else { format!("{}{:016x}", clipped(&key, MAX_KEY_BYTES - 16), hash(&key)) }
}

/// The schedule, the rule and the runbook that a run is of, as far as it has those.
pub(super) fn starters(run: &Run) -> impl Iterator<Item = (&'static str, &str)> {
    let runbook = run.runbook.as_deref().unwrap_or_default();
    [("schedule", &*run.schedule), ("rule", &run.rule), ("runbook", runbook)]
        .into_iter()
        .filter(|(_, name)| !name.is_empty())
}

/// The event's tag without its verb, such as `host/web-1`.
fn named_in(event: &Event) -> String {
    event.tag.rsplit_once('/').map_or(&*event.tag, |(subject, _)| subject).to_owned()
}

fn is_removal(event: &Event) -> bool {
    serde_json::from_str::<serde_json::Value>(&event.data).is_ok_and(|data| data["change"] == "remove")
}

/// What a later run must have in common with this one to count as the same work.
fn origin(run: &Run) -> String {
    let (kind, name) = starters(run).next().unwrap_or(("workflow", &run.name));
    format!("{kind}/{name}")
}

fn request(run: &Run, approval: &Approval) -> String {
    format!("approval/{}/{}/{}", run.id, approval.kind, approval.name)
}

/// Hashes are stored, so this must never change.
fn hash(text: &str) -> u64 {
    Sha256::digest(text).iter().take(8).fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}
