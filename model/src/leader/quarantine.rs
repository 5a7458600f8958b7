//! After a fault, changes the records of the one run, rule or schedule that the leader was working for, so that the
//! next load keeps away from it.

use serde_json::json;

use crate::admission::clipped;
use crate::contain::Panic;
use crate::context::{Culprit, Fault, LeaderContext};
use crate::limits::MAX_DETAIL_BYTES;
use crate::records::{Progress, Quarantine, Record, Stop, StopKind};
use crate::{Event, EventKind, RunId};

pub(super) fn fault_of(panic: Panic, culprit: Option<Culprit>) -> Fault {
    Fault { culprit, message: clipped(&panic.message, MAX_DETAIL_BYTES), location: panic.location }
}

/// Changes the culprit's records, in `records` and in the store. False if nothing more can be done about it.
pub(super) fn mark(cx: &mut LeaderContext, fault: &Fault, records: &mut [Record]) -> bool {
    let Some(culprit) = &fault.culprit else { return false };
    let reason = format!("quarantined after a fault in the controller: {}", fault.message);
    // A second fault for a definition or a host that is in quarantine already shows that quarantine does not help.
    let is_definition_or_host = matches!(culprit, Culprit::Rule(_) | Culprit::Schedule(_) | Culprit::Host(_));
    if is_definition_or_host && !cx.quarantined.insert(culprit.clone()) {
        return false;
    }
    match culprit {
        Culprit::Run(id) => return mark_run(cx, *id, reason, records),
        Culprit::Rule(name) => pause_rule(cx, name, None, reason, records),
        Culprit::Reaction(name, event) => pause_rule(cx, name, Some(*event), reason, records),
        Culprit::Schedule(name) => pause_schedule(cx, name, reason, records),
        Culprit::Host(_) | Culprit::Request => {}
    }
    cx.seal();
    true
}

/// A run that is written off ends while it is loaded. In a restore, its jobs may have started after the backup was
/// made. This gives it the restore's stop, so that they show as lost, as in any other restored run, and not as skipped.
pub(super) fn stop_written_off(records: &mut [Record], stop: &Stop) {
    for (_, progress) in unfinished(records).filter(|(_, progress)| progress.quarantine == Quarantine::WrittenOff) {
        progress.stop = Some(stop.clone());
    }
}

/// Each fault for a run takes its quarantine one level further.
fn mark_run(cx: &mut LeaderContext, id: RunId, reason: String, records: &mut [Record]) -> bool {
    let Some((_, progress)) = unfinished(records).find(|(run, _)| *run == id) else { return false };
    progress.quarantine = match progress.quarantine {
        Quarantine::None => Quarantine::Steps,
        Quarantine::Steps => Quarantine::Cleanup,
        Quarantine::Cleanup => Quarantine::WrittenOff,
        Quarantine::WrittenOff => return false,
    };
    progress.stop.get_or_insert(Stop { kind: StopKind::Failures, reason, ..Default::default() });
    cx.put(Record::Progress(id, Box::new(progress.clone())));
    cx.seal();
    true
}

/// `event` is the one that the rule was reacting to. It is passed over, or resuming the rule would meet it again.
fn pause_rule(cx: &mut LeaderContext, name: &str, event: Option<u64>, reason: String, records: &mut [Record]) {
    let author = records.iter().find_map(|record| match record {
        Record::Rule(stored) if stored.rule.name == name => Some(stored.author.clone()),
        _ => None,
    });
    let cursor = records.iter_mut().find_map(|record| match record {
        Record::RuleCursor(cursor) if cursor.name == name => Some(cursor),
        _ => None,
    });
    let Some(cursor) = cursor else { return };
    let data = json!({"rule": name, "author": author, "event": event, "reason": reason});
    cursor.through = cursor.through.max(event.unwrap_or(0));
    cursor.paused = true;
    cursor.failed += 1;
    cursor.last_error = reason;
    cx.put(Record::RuleCursor(cursor.clone()));
    cx.event(Event::new(EventKind::RuleFailed, name, "system").data(data));
}

fn pause_schedule(cx: &mut LeaderContext, name: &str, reason: String, records: &mut [Record]) {
    let author = records.iter().find_map(|record| match record {
        Record::Schedule(stored) if stored.schedule.name == name => Some(stored.author.clone()),
        _ => None,
    });
    let cursor = records.iter_mut().find_map(|record| match record {
        Record::Cursor(cursor) if cursor.name == name => Some(cursor),
        _ => None,
    });
    let Some(cursor) = cursor else { return };
    cursor.paused = true;
    cursor.skipped += 1;
    cx.put(Record::Cursor(cursor.clone()));
    let data = json!({"schedule": name, "author": author, "tick": cx.now().wall, "reason": reason});
    cx.event(Event::new(EventKind::ScheduleSkipped, name, "system").data(data));
}

fn unfinished(records: &mut [Record]) -> impl Iterator<Item = (RunId, &mut Progress)> {
    records.iter_mut().filter_map(|record| match record {
        Record::Progress(run, progress) if progress.finished.is_none() => Some((*run, &mut **progress)),
        _ => None,
    })
}
