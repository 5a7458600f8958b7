//! Schedules and their ticks. A tick's cursor commits with the run that it starts, so it fires once under any failover.

use std::time::Duration;

use serde_json::json;

use super::features::check_client;
use super::registry::{Registry, Resource};
use super::{Activity, Users};
use crate::admission::clipped;
use crate::context::{Blame, Culprit, Flow, LeaderContext, Timer, cost};
use crate::limits::{MAX_REASON_BYTES, MAX_SCHEDULES};
use crate::records::{Record, ScheduleCursor, ScheduleRecord};
use crate::request::Submission;
use crate::rights::Rights;
use crate::syntax::Cadence;
use crate::syntax::cadence::dialect;
use crate::{
    Change, Event, EventKind, Overlap, Refusal, Role, Run, RunId, RunState, Schedule, ScheduleStatus, Timestamp,
    Workflow, audit,
};

/// A tick this late still runs, which covers a failover. A later one fell in an outage.
const TOLERANCE: Duration = Duration::from_secs(15);
/// Missed ticks are counted so many at a time, so that a long outage cannot hold the leader up.
const MISSED_AT_ONCE: usize = 2_000;

#[derive(Default)]
pub(crate) struct Schedules {
    registry: Registry<ScheduleEntry>,
}

pub(crate) struct ScheduleEntry {
    record: ScheduleRecord,
    cursor: ScheduleCursor,
    /// None in quarantine or safe mode, or if this version cannot read it. It then has no ticks.
    cadence: Option<Cadence>,
}

/// The ticks that have fallen due. They must be given back to [`Schedules::finish_ticks`] in the same transition.
pub(crate) struct DueTicks {
    latest: Timestamp,
    missed: u64,
    /// The latest tick is recent enough to start a run.
    pub is_on_time: bool,
}

impl Resource for ScheduleEntry {
    const NOUN: &str = "schedule";
    const LIMIT: usize = MAX_SCHEDULES;

    fn name(&self) -> &str {
        &self.record.schedule.name
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Schedule(Box::new(self.record.clone())), Record::Cursor(self.cursor.clone())]
    }
}

impl Schedules {
    pub fn load(&mut self, cx: &mut LeaderContext, record: ScheduleRecord, cursor: ScheduleCursor) {
        let is_quarantined = cx.quarantined.contains(&Culprit::Schedule(record.schedule.name.clone()));
        let cadence = if cx.config.safe_mode || is_quarantined { None } else { record.schedule.cadence().ok() };
        let entry = ScheduleEntry { record, cursor, cadence };
        entry.activate(cx);
        self.registry.load(entry);
    }

    pub fn names(&self) -> Vec<String> {
        self.registry.names()
    }

    pub fn status(&self, users: &Users, name: &str, activity: &Activity) -> Result<ScheduleStatus, Refusal> {
        Ok(self.registry.find(name)?.status(users, activity))
    }

    pub fn find(&self, name: &str) -> Result<&ScheduleRecord, Refusal> {
        Ok(&self.registry.find(name)?.record)
    }

    /// One of its runs has ended.
    pub fn note_result(&mut self, cx: &mut LeaderContext, run: &Run) {
        // A schedule that has had no run is a new one under an old name.
        let Some(entry) = self.registry.get_mut(&run.schedule).filter(|entry| entry.cursor.last_run.is_some()) else {
            return;
        };
        entry.cursor.last_state = Some(run.state);
        if run.state == RunState::Succeeded {
            entry.cursor.last_success_at = run.finished_at;
        }
        cx.put(Record::Cursor(entry.cursor.clone()));
    }

    /// A user has made a tick by hand.
    pub fn note_manual_run(&mut self, cx: &mut LeaderContext, name: &str, run: RunId, user: &str) {
        let Some(entry) = self.registry.get_mut(name) else { return };
        entry.cursor.last_run = Some(run);
        cx.put(Record::Cursor(entry.cursor.clone()));
        let data = json!({"schedule": name, "change": "run", "run": run, "author": entry.record.owner()});
        cx.event(changed(name, "run", format!("user/{user}")).data(data));
    }

    pub fn has_ticked_since(&self, name: &str, time: Timestamp) -> bool {
        self.registry.get(name).is_some_and(|entry| entry.cursor.through > time)
    }

    /// Refuses a client that would replace a schedule whose definition it cannot have read whole.
    pub fn check_client(&self, name: &str, known: &[String]) -> Result<(), Refusal> {
        self.registry
            .get(name)
            .map_or(Ok(()), |entry| check_client("schedule", &entry.record.schedule.required_features(), known))
    }

    /// Finds the schedule's due ticks, and reports those that were missed. None if there are none.
    pub fn take_due_ticks(&self, cx: &mut LeaderContext, name: &str) -> Option<DueTicks> {
        let (entry, now) = (self.registry.get(name)?, cx.now().wall);
        let mut missed: Vec<_> = entry.ticks().take_while(|tick| *tick <= now).take(MISSED_AT_ONCE).collect();
        cx.meter.charge(cost::CALENDAR * (missed.len() as u64 + 2));
        let Some(&latest) = missed.last() else {
            entry.arm(cx);
            return None;
        };
        let is_on_time = missed.len() < MISSED_AT_ONCE && now.since(latest) <= TOLERANCE;
        if is_on_time {
            missed.pop();
        }
        if let (Some(first), Some(last)) = (missed.first(), missed.last()) {
            let author = entry.record.owner();
            let data = json!({"schedule": name, "author": author, "count": missed.len(), "first": first, "last": last});
            cx.event(Event::new(EventKind::ScheduleMissed, name, "system").data(data));
        }
        Some(DueTicks { latest, missed: missed.len() as u64, is_on_time })
    }

    /// What a tick submits, or why its `overlap` skips it.
    pub fn submission(&self, users: &Users, name: &str, activity: &Activity) -> Result<Submission, Refusal> {
        let ScheduleRecord { schedule, author, by_admin, claims, .. } = &self.registry.find(name)?.record;
        let after = match (schedule.overlap, activity.newest) {
            (Overlap::Allow, _) | (_, None) => None,
            (Overlap::Queue, Some(run)) if activity.live == 1 => Some((run, RunState::Running)),
            (Overlap::Queue, Some(run)) => return Err(Refusal::conflict(format!("run {run} already waits its turn"))),
            (Overlap::Skip, Some(run)) => return Err(Refusal::conflict(format!("run {run} has not ended"))),
        };
        let mut submission = Submission { after, ..Submission::of_schedule(schedule, author) };
        submission.mandate.claims.clone_from(claims);
        if users.is_by_admin(*by_admin, author) {
            submission.mandate.exemptions.push(format!("schedule/{name}"));
        }
        Ok(submission)
    }

    /// Moves the cursor past the ticks. `started` is what came of the latest, if that was on time.
    pub fn finish_ticks(
        &mut self,
        cx: &mut LeaderContext,
        name: &str,
        due: DueTicks,
        started: Option<Result<RunId, Refusal>>,
    ) {
        let Some(entry) = self.registry.get_mut(name) else { return };
        entry.cursor.through = due.latest;
        entry.cursor.missed += due.missed;
        match started {
            Some(Ok(run)) => entry.cursor.last_run = Some(run),
            Some(Err(refusal)) => {
                entry.cursor.skipped += 1;
                let reason = clipped(&refusal.message, MAX_REASON_BYTES);
                let data =
                    json!({"schedule": name, "author": entry.record.owner(), "tick": due.latest, "reason": reason});
                cx.event(Event::new(EventKind::ScheduleSkipped, name, "system").data(data));
            }
            None => {}
        }
        entry.save_cursor(cx);
    }

    /// The wall clock has stepped, so each next tick is at another time on the steady one.
    pub fn rearm(&self, cx: &mut LeaderContext) {
        for entry in self.registry.iter() {
            cx.on_behalf_of(Culprit::Schedule(entry.name().to_owned()), |cx| entry.arm(cx));
        }
    }

    /// Passes over every tick up to now. After a restore, those since the backup may already have had their runs.
    pub fn skip_to_now(&mut self, cx: &mut LeaderContext) {
        for name in self.registry.names() {
            let Some(entry) = self.registry.get_mut(&name) else { continue };
            entry.cursor.through = entry.cursor.through.max(cx.now().wall);
            entry.save_cursor(cx);
            cx.seal();
        }
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &str> {
        self.registry.iter().map(|entry| entry.record.owner())
    }

    pub(super) fn workflows(&self) -> impl Iterator<Item = &Workflow> {
        self.registry.iter().map(ScheduleEntry::workflow)
    }

    /// The entry that this user would add, if they may.
    pub fn prepare(
        &self,
        cx: &LeaderContext,
        mut schedule: Schedule,
        rights: &Rights,
    ) -> Result<ScheduleEntry, Refusal> {
        schedule.cron = dialect::admit(&schedule.cron)?;
        let (name, cadence) = (schedule.name.clone(), Some(schedule.cadence()?));
        let earlier = self.registry.get(&name);
        if let Some(earlier) = earlier {
            rights.check_change("schedule", &name, earlier.record.owner(), &earlier.record.claims)?;
        }
        self.registry.check_room(&name)?;
        // Configuration management adds the same file again and again, and that must not move or drop a tick.
        let (anchor, through) = match earlier.filter(|earlier| earlier.cadence == cadence) {
            Some(same) => (same.record.anchor, same.cursor.through),
            None => (cx.now().wall, cx.now().wall),
        };
        let cursor = ScheduleCursor { name, through, ..earlier.map(|entry| entry.cursor.clone()).unwrap_or_default() };
        let (author, by_admin) = (rights.user.clone(), Some(rights.role == Role::Admin));
        let claims = rights.claims_for(&schedule.owner);
        Ok(ScheduleEntry { record: ScheduleRecord { schedule, author, anchor, by_admin, claims }, cursor, cadence })
    }

    pub(super) fn put(&mut self, cx: &mut LeaderContext, entry: ScheduleEntry, owner: &Rights) {
        let name = entry.name();
        cx.quarantined.remove(&Culprit::Schedule(name.to_owned()));
        let change = if self.registry.get(name).is_some() { "replace" } else { "add" };
        let event = changed(name, change, format!("user/{}", entry.record.author));
        let event = audit::with_details(cx, event, crate::audit::of_schedule(&entry.record.schedule, owner));
        cx.event(event);
        entry.activate(cx);
        self.registry.put(cx, entry);
    }

    pub(super) fn change(
        &mut self,
        cx: &mut LeaderContext,
        name: &str,
        change: Change,
        rights: &Rights,
    ) -> Result<(), Refusal> {
        let entry = self.registry.find(name)?;
        rights.check_change("schedule", name, entry.record.owner(), &entry.record.claims)?;
        match change {
            Change::Pause => self.set_paused(cx, name, true),
            Change::Resume if !entry.cursor.paused => return Ok(()),
            Change::Resume => {
                if cx.quarantined.remove(&Culprit::Schedule(name.to_owned())) {
                    self.load(cx, entry.record.clone(), entry.cursor.clone());
                }
                self.set_paused(cx, name, false);
            }
            Change::Remove => {
                self.registry.remove(cx, name)?;
                cx.ready.close(&Flow::Schedule(name.into()));
                cx.timers.clear(Timer::Schedule(name.to_owned()));
            }
        }
        cx.event(changed(name, change.as_str(), format!("user/{}", rights.user)));
        Ok(())
    }

    /// Pauses every schedule that has this user's rights, each in a transition of its own, and returns their names.
    pub(super) fn pause_all_of(&mut self, cx: &mut LeaderContext, owner: &str, source: &str) -> Vec<String> {
        let theirs = self.registry.iter().filter(|entry| entry.record.owner() == owner);
        let names = Vec::from_iter(theirs.map(|entry| entry.name().to_owned()));
        for name in &names {
            if self.registry.get(name).is_some_and(|entry| !entry.cursor.paused) {
                self.set_paused(cx, name, true);
                cx.event(changed(name, Change::Pause.as_str(), source.to_owned()));
                cx.seal();
            }
        }
        names
    }

    fn set_paused(&mut self, cx: &mut LeaderContext, name: &str, paused: bool) {
        let Some(entry) = self.registry.get_mut(name) else { return };
        entry.cursor.paused = paused;
        if !paused {
            // The ticks that fell in the pause were not wanted, so they are neither run nor counted as missed.
            entry.cursor.through = entry.cursor.through.max(cx.now().wall);
        }
        entry.save_cursor(cx);
    }
}

impl ScheduleEntry {
    pub fn workflow(&self) -> &Workflow {
        &self.record.schedule.workflow
    }

    /// Its `problem` is left out, because only the compiler can tell, and so is what policies make of it.
    pub fn status(&self, users: &Users, activity: &Activity) -> ScheduleStatus {
        let ScheduleCursor { paused, last_run, skipped, missed, last_state, last_success_at, .. } = self.cursor;
        ScheduleStatus {
            schedule: self.record.schedule.clone(),
            author: self.record.author.clone(),
            paused,
            next: self.ticks().take(5).collect(),
            last_run,
            live_runs: activity.live as u32,
            skipped,
            missed,
            last_state,
            last_success_at,
            problem: None,
            expires_at: users.expires_at(self.record.owner()),
            lapsed_exceptions: Vec::new(),
        }
    }

    /// Those that come after its cursor.
    fn ticks(&self) -> impl Iterator<Item = Timestamp> {
        let next = |after: Timestamp| self.cadence.as_ref()?.next_after(self.record.anchor.0, after.0).map(Timestamp);
        std::iter::successors(next(self.cursor.through).filter(|_| !self.cursor.paused), move |tick| next(*tick))
    }

    fn activate(&self, cx: &mut LeaderContext) {
        cx.ready.open(Flow::Schedule(self.name().into()), self.record.owner());
        self.arm(cx);
    }

    fn save_cursor(&self, cx: &mut LeaderContext) {
        cx.put(Record::Cursor(self.cursor.clone()));
        self.arm(cx);
    }

    fn arm(&self, cx: &mut LeaderContext) {
        let due = self.ticks().next().map(|tick| cx.now().steady + tick.since(cx.now().wall));
        cx.timers.set(Timer::Schedule(self.name().to_owned()), due);
    }
}

fn changed(name: &str, change: &str, source: String) -> Event {
    Event::new(EventKind::ScheduleChanged, name, source).data(json!({"schedule": name, "change": change}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::User;

    const MINUTE: Duration = Duration::from_secs(60);

    fn put(cx: &mut LeaderContext, schedules: &mut Schedules, overlap: Overlap) {
        let schedule = Schedule { name: "s".into(), every: Some(MINUTE), overlap, ..Default::default() };
        let entry = schedules.prepare(cx, schedule, &Rights::of(&User::founder())).unwrap();
        schedules.put(cx, entry, &Rights::of(&User::founder()));
    }

    #[test]
    fn after_an_outage_only_the_latest_tick_runs_and_adding_the_same_file_drops_none() {
        let (mut cx, mut schedules) = (LeaderContext::for_tests(), Schedules::default());
        put(&mut cx, &mut schedules, Overlap::Skip);
        cx.pass(3 * MINUTE + TOLERANCE);
        put(&mut cx, &mut schedules, Overlap::Skip);
        let due = schedules.take_due_ticks(&mut cx, "s").unwrap();
        assert_eq!((due.missed, due.is_on_time), (2, true));
        schedules.finish_ticks(&mut cx, "s", due, Some(Ok(RunId::new(1, 0))));
        assert!(schedules.take_due_ticks(&mut cx, "s").is_none());
    }

    #[test]
    fn a_stored_line_keeps_its_ticks_until_its_schedule_is_added_again() {
        let (mut cx, mut schedules) = (LeaderContext::for_tests(), Schedules::default());
        let schedule = Schedule { name: "s".into(), cron: "0 3 */2 * Mon".into(), ..Default::default() };
        let record = ScheduleRecord { schedule: schedule.clone(), ..Default::default() };
        schedules.load(&mut cx, record, ScheduleCursor { name: "s".into(), ..Default::default() });
        // 1 January 1970 was a Thursday.
        let seen = |schedules: &Schedules| {
            let status = schedules.status(&Users::default(), "s", &Activity::default()).unwrap();
            (status.next.iter().all(|tick| tick.0 / 86_400_000 % 7 == 4), status.schedule.warnings().len())
        };
        assert_eq!(seen(&schedules), (false, 1));
        let entry = schedules.prepare(&cx, schedule, &Rights::of(&User::founder())).unwrap();
        schedules.put(&mut cx, entry, &Rights::of(&User::founder()));
        assert_eq!(seen(&schedules), (true, 0));
    }

    #[test]
    fn a_queueing_schedule_keeps_at_most_one_run_waiting() {
        let (mut cx, mut schedules, run) = (LeaderContext::for_tests(), Schedules::default(), RunId::new(1, 0));
        put(&mut cx, &mut schedules, Overlap::Queue);
        let submission =
            |live| schedules.submission(&Users::default(), "s", &Activity { live, newest: Some(run), full: None });
        assert_eq!(submission(1).unwrap().after, Some((run, RunState::Running)));
        assert!(submission(2).unwrap_err().message.contains("already waits"));
    }
}
