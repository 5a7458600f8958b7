//! Survives a fault in the leader's own work, by failing the one run, rule or schedule that it was working for.
//!
//! A leader is deterministic, so a panic, or a transition that the store must refuse, would also end each successor.
//! The driver therefore makes every call inside [`Leader::contain`]. After a fault it commits the transitions that were
//! whole by then, and passes the store's records to [`Leader::reload`], which marks the culprit and goes on.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::json;

use super::{Leader, Member};
use crate::admission::clipped;
use crate::contain::catch;
use crate::limits::{MAX_DETAIL_BYTES, MAX_TASK_COST};
use crate::records::{Head, Quarantine, Record, Stop, StopKind};
use crate::{ControllerId, Event, EventKind, HostName, Now, RunId};

/// Whom the leader is working for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Culprit {
    Run(RunId),
    Rule(String),
    /// A rule, while it deals with the event of this number.
    Reaction(String, u64),
    Schedule(String),
    Host(HostName),
    /// A client's request, which the fault alone has ended.
    Request,
}

/// A panic, or a transition that is too large. The leader's state may be half changed.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub culprit: Option<Culprit>,
    pub message: String,
    /// The place in the source, for the log.
    pub location: Option<String>,
}

impl Leader {
    /// Sets the time and runs `work`. After an error, this and every later call does nothing, and only
    /// [`Leader::take_transitions`] and [`Leader::reload`] are of use.
    pub fn contain<T>(&mut self, now: Now, work: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        self.catch_fault(|leader| work(leader.at(now)))
    }

    /// The same for a client's request.
    pub fn serve<T>(&mut self, now: Now, request: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        self.meter.allow(Some(MAX_TASK_COST));
        let result = self.contain(now, |leader| leader.on_behalf_of(Culprit::Request, request));
        self.meter.allow(None);
        result
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Replaces a leader that has a fault, within its term. The arguments are as for [`Leader::load`], and must
    /// include all of its transitions. Each controller's link must then be reported again.
    ///
    /// Fails if there is no culprit, or it is as isolated as it can be, so that another try would end the same way.
    pub fn reload(
        self,
        now: Now,
        head: Head,
        mut records: Vec<Record>,
        controllers: &BTreeMap<ControllerId, Member>,
    ) -> Result<Leader, Fault> {
        let mut heir = Leader::empty(self.config, now, head);
        (heir.now, heir.offset, heir.skew, heir.calm_since) = (self.now, self.offset, self.skew, self.calm_since);
        (heir.rng, heir.tracer, heir.isolated) = (self.rng, self.tracer, self.isolated);
        heir.set_full(self.intake.into_full());
        let Some(fault) = self.fault else { unreachable!("only a leader with a fault is reloaded") };
        if !heir.mark(&fault, &mut records) {
            return Err(fault);
        }
        heir.take_over(records, controllers);
        // The hosts have not changed their leader, so no verdict may come later for this.
        heir.timers.keep_earlier_leases(&self.timers);
        if let Some(Culprit::Run(id)) = fault.culprit.filter(|_| heir.fault.is_none())
            && heir.runs.contains_key(&id)
        {
            let announce = |leader: &mut Leader| leader.announce(id, EventKind::RunStopping, "system");
            _ = heir.catch_fault(|leader| leader.on_behalf_of(Culprit::Run(id), announce));
        }
        Ok(heir)
    }

    /// Names whom a fault in `work` is laid to. Calls nest, and the innermost counts.
    pub(super) fn on_behalf_of<T>(&mut self, culprit: Culprit, work: impl FnOnce(&mut Leader) -> T) -> T {
        let outer = self.working_for.replace(culprit);
        let result = work(self);
        self.working_for = outer;
        result
    }

    pub(super) fn catch_fault<T>(&mut self, work: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        catch(|| {
            let result = work(self);
            self.seal();
            result
        })
        .map_err(|panic| {
            self.out.discard_open();
            let fault = Fault {
                culprit: self.working_for.take(),
                message: clipped(&panic.message, MAX_DETAIL_BYTES),
                location: panic.location,
            };
            self.fault.insert(fault).clone()
        })
    }

    /// Changes the culprit's records, here and in the store. False if nothing more can be done about it.
    pub(super) fn mark(&mut self, fault: &Fault, records: &mut [Record]) -> bool {
        let Some(culprit) = &fault.culprit else { return false };
        let reason = format!("quarantined after a fault in the controller: {}", fault.message);
        match culprit {
            Culprit::Run(id) => return self.mark_run(*id, reason, records),
            Culprit::Request => return true,
            Culprit::Reaction(..) => {}
            _ if !self.isolated.insert(culprit.clone()) => return false,
            _ => {}
        }
        let author = records.iter().find_map(|record| match (record, culprit) {
            (Record::Rule(rule), Culprit::Rule(name) | Culprit::Reaction(name, _)) if rule.rule.name == *name => {
                Some(rule.author.clone())
            }
            (Record::Schedule(one), Culprit::Schedule(name)) if one.schedule.name == *name => Some(one.author.clone()),
            _ => None,
        });
        for record in records {
            let event = match (&mut *record, culprit) {
                (Record::RuleCursor(cursor), Culprit::Rule(name) | Culprit::Reaction(name, _))
                    if cursor.name == *name =>
                {
                    // The event is passed over, or resuming the rule would meet it again.
                    let event = if let Culprit::Reaction(_, seq) = culprit { Some(*seq) } else { None };
                    cursor.through = cursor.through.max(event.unwrap_or(0));
                    cursor.paused = true;
                    cursor.failed += 1;
                    cursor.last_error = reason.clone();
                    let data = json!({"rule": name, "author": author, "event": event, "reason": reason});
                    Event::new(EventKind::RuleFailed, name, "system").data(data)
                }
                (Record::Cursor(cursor), Culprit::Schedule(name)) if cursor.name == *name => {
                    cursor.paused = true;
                    cursor.skipped += 1;
                    let data = json!({"schedule": name, "author": author, "tick": self.now.wall, "reason": reason});
                    Event::new(EventKind::ScheduleSkipped, name, "system").data(data)
                }
                _ => continue,
            };
            self.out.put(record.clone());
            self.out.event(self.now, event);
        }
        self.seal();
        true
    }

    fn mark_run(&mut self, id: RunId, reason: String, records: &mut [Record]) -> bool {
        let progress = records.iter_mut().find_map(|record| match record {
            Record::Progress(run, progress) if *run == id && progress.finished.is_none() => Some(progress),
            _ => None,
        });
        let Some(progress) = progress else { return false };
        progress.quarantine = match progress.quarantine {
            Quarantine::None => Quarantine::Steps,
            Quarantine::Steps => Quarantine::Cleanup,
            Quarantine::Cleanup => Quarantine::WrittenOff,
            Quarantine::WrittenOff => return false,
        };
        progress.stop.get_or_insert(Stop { kind: StopKind::Failures, reason, ..Default::default() });
        self.out.put(Record::Progress(id, progress.clone()));
        self.seal();
        true
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.culprit {
            Some(Culprit::Run(id)) => write!(f, "working for run {id}")?,
            Some(Culprit::Rule(name)) => write!(f, "working for rule {name}")?,
            Some(Culprit::Reaction(name, event)) => write!(f, "working for rule {name} on event {event}")?,
            Some(Culprit::Schedule(name)) => write!(f, "working for schedule {name}")?,
            Some(Culprit::Host(name)) => write!(f, "working for host {name}")?,
            Some(Culprit::Request) => write!(f, "working on a request")?,
            None => write!(f, "working")?,
        }
        write!(f, ", the leader met a fault: {}", self.message)
    }
}
