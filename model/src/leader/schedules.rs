//! Fires schedules. A tick's cursor commits with the run that it starts, so it fires once under any failover.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::agenda::Flow;
use super::timers::Timer;
use super::{Culprit, Leader, Submission, cost};
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_REASON_BYTES, MAX_SCHEDULES};
use crate::records::{Key, Record, ScheduleCursor, ScheduleRecord};
use crate::syntax::Cadence;
use crate::{
    Change, Event, EventKind, Overlap, Refusal, RefusalKind, RunId, RunState, Schedule, ScheduleStatus, Timestamp,
    UserState,
};

/// A tick this late still runs, which covers a failover. A later one fell in an outage.
const TOLERANCE: Duration = Duration::from_secs(15);
/// Missed ticks are counted so many at a time, so that a long outage cannot hold the leader up.
const MISSED_AT_ONCE: usize = 2_000;

pub(super) struct Ticker {
    pub record: ScheduleRecord,
    cursor: ScheduleCursor,
    /// None in quarantine or safe mode, or if this version cannot read it, which no tick gets past.
    cadence: Option<Cadence>,
    pub live: BTreeSet<RunId>,
}

impl Ticker {
    fn ticks(&self) -> impl Iterator<Item = Timestamp> {
        let next = |after: Timestamp| self.cadence.as_ref()?.next_after(self.record.anchor.0, after.0).map(Timestamp);
        std::iter::successors(next(self.cursor.through).filter(|_| !self.cursor.paused), move |tick| next(*tick))
    }

    fn status(&self) -> ScheduleStatus {
        let ScheduleCursor { paused, last_run, skipped, missed, .. } = self.cursor;
        let (schedule, author) = (self.record.schedule.clone(), self.record.author.clone());
        let (next, live_runs) = (self.ticks().take(5).collect(), self.live.len() as u32);
        ScheduleStatus { schedule, author, paused, next, last_run, live_runs, skipped, missed }
    }
}

impl Leader {
    /// Adds or replaces a schedule, or with `plan` only says what that would give.
    pub fn put_schedule(&mut self, schedule: Schedule, user: &str, plan: bool) -> Result<ScheduleStatus, Refusal> {
        self.check_not_safe_mode()?;
        self.check_size(Record::Schedule(Box::new(ScheduleRecord {
            schedule: schedule.clone(),
            ..Default::default()
        })))?;
        let cadence = schedule.cadence()?;
        ensure(schedule.workflow.after.is_empty(), || "a schedule's workflow cannot have `after`".into())?;
        self.plan(schedule.workflow.triggered(schedule.timeout), user)?;
        let name = schedule.name.clone();
        self.check_schedules_author(&name, user)?;
        let earlier = self.schedules.get(&name);
        if earlier.is_none() && self.schedules.len() >= MAX_SCHEDULES {
            return Err(Refusal::new(
                RefusalKind::Full,
                format!("there are {MAX_SCHEDULES} schedules, which is the limit"),
            ));
        }
        // Adding the same file again, as configuration management does, must not move or drop a tick.
        let same_ticks = earlier.filter(|earlier| earlier.cadence.as_ref() == Some(&cadence));
        let (anchor, through) =
            same_ticks.map_or((self.now.wall, self.now.wall), |same| (same.record.anchor, same.cursor.through));
        let cursor =
            ScheduleCursor { name: name.clone(), through, ..earlier.map(|e| e.cursor.clone()).unwrap_or_default() };
        let record = ScheduleRecord { schedule, author: user.to_owned(), anchor };
        if plan {
            return Ok(Ticker { record, cursor, cadence: Some(cadence), live: BTreeSet::new() }.status());
        }
        let change = if earlier.is_some() { "replace" } else { "add" };
        self.enable_features(&record.schedule.workflow.required_features(), user)?;
        self.isolated.remove(&Culprit::Schedule(name.clone()));
        self.note_change(&name, change, user);
        self.out.put(Record::Schedule(Box::new(record.clone())));
        self.out.put(Record::Cursor(cursor.clone()));
        self.keep_schedule(record, cursor);
        self.schedule(&name)
    }

    pub fn change_schedule(&mut self, name: &str, change: Change, user: &str) -> Result<(), Refusal> {
        self.check_schedules_author(name, user)?;
        let (paused, now) = (self.schedule(name)?.paused, self.now.wall);
        match change {
            Change::Pause => self.move_cursor(name, |cursor| cursor.paused = true),
            Change::Resume if !paused => return Ok(()),
            Change::Resume => {
                if self.isolated.remove(&Culprit::Schedule(name.to_owned())) {
                    let Ticker { record, cursor, .. } = &self.schedules[name];
                    self.keep_schedule(record.clone(), cursor.clone());
                }
                self.move_cursor(name, |cursor| (cursor.paused, cursor.through) = (false, cursor.through.max(now)))
            }
            Change::Remove => {
                self.schedules.remove(name);
                self.agenda.close(&Flow::Schedule(name.into()));
                self.timers.clear(Timer::Schedule(name.to_owned()));
                self.out.delete(Key::Schedule(name.to_owned()));
                self.out.delete(Key::Cursor(name.to_owned()));
            }
        }
        self.note_change(name, change.as_str(), user);
        Ok(())
    }

    pub fn schedule(&self, name: &str) -> Result<ScheduleStatus, Refusal> {
        let missing =
            || Refusal::not_found(format!("there is no schedule {name:.130?}; `leasehand schedule list` shows them"));
        self.schedules.get(name).map(Ticker::status).ok_or_else(missing)
    }

    pub fn schedule_names(&self) -> Vec<String> {
        self.schedules.keys().cloned().collect()
    }

    pub(super) fn keep_schedule(&mut self, record: ScheduleRecord, cursor: ScheduleCursor) {
        let name = record.schedule.name.clone();
        let live = self.runs.iter().filter(|(_, run)| run.course.record.schedule == name).map(|(id, _)| *id).collect();
        let is_read = !self.config.safe_mode && !self.isolated.contains(&Culprit::Schedule(name.clone()));
        let cadence = is_read.then(|| record.schedule.cadence().ok()).flatten();
        self.agenda.open(Flow::Schedule(name.as_str().into()), &record.author);
        self.schedules.insert(name.clone(), Ticker { cadence, record, cursor, live });
        self.arm_schedule(&name);
    }

    pub(super) fn rearm_schedules(&mut self) {
        for name in self.schedule_names() {
            self.on_behalf_of(Culprit::Schedule(name.clone()), |leader| leader.arm_schedule(&name));
        }
    }

    /// After a restore, ticks since the backup may already have run.
    pub(super) fn pass_over_ticks(&mut self) {
        let now = self.now.wall;
        for name in self.schedule_names() {
            self.move_cursor(&name, |cursor| cursor.through = cursor.through.max(now));
            self.seal();
        }
    }

    pub(super) fn tick(&mut self, name: &str) {
        let now = self.now.wall;
        let Some(ticker) = self.schedules.get(name) else { return };
        let mut due: Vec<_> = ticker.ticks().take_while(|tick| *tick <= now).take(MISSED_AT_ONCE).collect();
        self.meter.charge(cost::CALENDAR * (due.len() as u64 + 2));
        let author = ticker.record.author.clone();
        let Some(&latest) = due.last() else { return self.arm_schedule(name) };
        let on_time = due.len() < MISSED_AT_ONCE && now.since(latest) <= TOLERANCE;
        due.truncate(due.len() - usize::from(on_time));
        if let (Some(first), Some(last)) = (due.first(), due.last()) {
            let data = json!({"schedule": name, "author": author, "count": due.len(), "first": first, "last": last});
            self.out.event(self.now, Event::new(EventKind::ScheduleMissed, name, "system").data(data));
        }
        let started = on_time.then(|| self.start_tick(name));
        if let Some(Err(reason)) = &started {
            let data = json!({"schedule": name, "author": author, "tick": latest, "reason": reason});
            self.out.event(self.now, Event::new(EventKind::ScheduleSkipped, name, "system").data(data));
        }
        self.move_cursor(name, |cursor| {
            cursor.through = latest;
            cursor.missed += due.len() as u64;
            match started {
                Some(Ok(run)) => cursor.last_run = Some(run),
                Some(Err(_)) => cursor.skipped += 1,
                None => {}
            }
        });
    }

    fn start_tick(&mut self, name: &str) -> Result<RunId, String> {
        let Ticker { record, live, .. } = &self.schedules[name];
        let after = match (record.schedule.overlap, live.last()) {
            (Overlap::Allow, _) | (_, None) => None,
            (Overlap::Queue, Some(run)) if live.len() == 1 => Some((*run, RunState::Running)),
            (Overlap::Queue, Some(run)) => return Err(format!("run {run} already waits its turn")),
            (Overlap::Skip, Some(run)) => return Err(format!("run {run} has not ended")),
        };
        let (workflow, user, schedule) =
            (record.schedule.workflow.triggered(record.schedule.timeout), record.author.clone(), name.to_owned());
        let submitted = self.submit(Submission { workflow, user, schedule, after, ..Default::default() });
        submitted.map(|submitted| submitted.run).map_err(|refusal| clipped(&refusal.message, MAX_REASON_BYTES))
    }

    fn check_schedules_author(&self, name: &str, user: &str) -> Result<(), Refusal> {
        let rights = self.operator(user, UserState::Active)?;
        self.schedules.get(name).map_or(Ok(()), |ticker| rights.check_author("schedule", name, &ticker.record.author))
    }

    fn move_cursor(&mut self, name: &str, change: impl FnOnce(&mut ScheduleCursor)) {
        if let Some(ticker) = self.schedules.get_mut(name) {
            change(&mut ticker.cursor);
            self.out.put(Record::Cursor(ticker.cursor.clone()));
            self.arm_schedule(name);
        }
    }

    fn arm_schedule(&mut self, name: &str) {
        let next = self.schedules.get(name).and_then(|ticker| ticker.ticks().next());
        self.timers.set(Timer::Schedule(name.to_owned()), next.map(|tick| self.now.steady + tick.since(self.now.wall)));
    }

    fn note_change(&mut self, name: &str, change: &str, user: &str) {
        let data = json!({"schedule": name, "change": change});
        self.out.event(self.now, Event::new(EventKind::ScheduleChanged, name, format!("user/{user}")).data(data));
    }
}
