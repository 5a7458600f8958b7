//! Stores notifiers and their cursors.
//!
//! The leader matches no event and renders no message for a notifier. A [`Dispatcher`](crate::notify::Dispatcher) does
//! that on another thread, and reports here how far each has come.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Catalog;
use super::registry::{Registry, Resource};
use crate::context::LeaderContext;
use crate::features::NOTIFIERS;
use crate::fleet::Fleet;
use crate::limits::MAX_NOTIFIERS;
use crate::records::{GENERATION_SHIFT, NotifierCursor, NotifierRecord, Record};
use crate::request::{Loss, NotifierBacklog, NotifierReport, PutNotifier, RemoveNotifier, TestNotifier};
use crate::{Event, EventKind, NotifierStatus, Refusal};

/// Passing over this many unwanted events is worth a write, so that a new leader need not read them again.
const SAVE_EVERY: u64 = 10_000;

#[derive(Default)]
pub(crate) struct Notifiers {
    registry: Registry<NotifierEntry>,
    /// How many there are, and the latest version that any has had.
    revision: (usize, u64),
}

struct NotifierEntry {
    record: Arc<NotifierRecord>,
    /// As it is stored.
    cursor: NotifierCursor,
    backlog: NotifierBacklog,
}

impl Resource for NotifierEntry {
    const NOUN: &str = "notifier";
    const LIMIT: usize = MAX_NOTIFIERS;

    fn name(&self) -> &str {
        &self.record.notifier.name
    }

    fn records(&self) -> Vec<Record> {
        let record = Box::new(NotifierRecord::clone(&self.record));
        vec![Record::Notifier(record), Record::NotifierCursor(Box::new(self.cursor.clone()))]
    }
}

impl Catalog {
    pub fn put_notifier(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        PutNotifier { notifier, user, plan }: PutNotifier,
    ) -> Result<NotifierStatus, Refusal> {
        cx.check_not_safe_mode()?;
        notifier.check()?;
        self.secrets.of_receiver(&notifier.receiver, &user)?;
        self.notifiers.registry.check_room(&notifier.name)?;
        let features = [NOTIFIERS.name.to_owned()];
        if plan {
            fleet.check_features(cx, &features)?;
            return Ok(NotifierStatus { notifier, author: user, ..Default::default() });
        }
        self.features.enable(cx, fleet, &features, &user)?;
        Ok(self.notifiers.put(cx, NotifierRecord { notifier, author: user, ..Default::default() }))
    }
}

impl Notifiers {
    /// Takes in what is stored. The records may come in any order.
    pub fn load(&mut self, records: Vec<NotifierRecord>, cursors: Vec<NotifierCursor>) {
        for record in records {
            self.revision = (self.revision.0 + 1, self.revision.1.max(record.version));
            let cursor = NotifierCursor { name: record.notifier.name.clone(), ..Default::default() };
            self.registry.load(NotifierEntry { record: record.into(), cursor, backlog: Default::default() });
        }
        for cursor in cursors {
            if let Some(entry) = self.registry.get_mut(&cursor.name) {
                entry.backlog.after = cursor.through;
                entry.cursor = cursor;
            }
        }
    }

    /// This changes whenever a notifier is added, replaced or removed.
    pub fn revision(&self) -> (usize, u64) {
        self.revision
    }

    pub fn stored(&self) -> Vec<(Arc<NotifierRecord>, NotifierCursor)> {
        self.registry.iter().map(|entry| (entry.record.clone(), entry.cursor.clone())).collect()
    }

    pub fn status(&self, name: &str) -> Result<NotifierStatus, Refusal> {
        Ok(self.registry.find(name)?.status())
    }

    /// A page of those whose names come after `after`.
    pub fn page(&self, after: &str, limit: usize) -> Vec<NotifierStatus> {
        self.registry.after(after).take(limit).map(NotifierEntry::status).collect()
    }

    pub fn progress(&self) -> impl Iterator<Item = (&NotifierCursor, NotifierBacklog)> {
        self.registry.iter().map(|entry| (&entry.cursor, entry.backlog))
    }

    pub fn remove(&mut self, cx: &mut LeaderContext, request: RemoveNotifier) -> Result<(), Refusal> {
        let RemoveNotifier { name, user } = request;
        self.registry.remove(cx, &name)?;
        self.revision.0 -= 1;
        cx.event(changed(&name, &user, "remove", None));
        Ok(())
    }

    pub fn test(&self, cx: &mut LeaderContext, request: TestNotifier) -> Result<Arc<NotifierRecord>, Refusal> {
        cx.check_not_safe_mode()?;
        let record = self.registry.find(&request.name)?.record.clone();
        cx.event(changed(&request.name, &request.user, "test", None));
        Ok(record)
    }

    /// What was given up goes into the log before the cursor moves past it.
    pub fn report(&mut self, cx: &mut LeaderContext, reports: Vec<NotifierReport>) {
        for NotifierReport { name, id, backlog, cursor, losses } in reports {
            let Some(entry) = self.registry.get_mut(&name).filter(|entry| entry.record.id == id) else { continue };
            for loss in &losses {
                cx.event(gave_up(&name, loss));
                cx.seal();
            }
            entry.backlog = backlog;
            if let Some(cursor) = cursor {
                entry.cursor = *cursor;
                entry.save_cursor(cx);
            } else if backlog.after >= entry.cursor.through + SAVE_EVERY {
                entry.save_cursor(cx);
            }
        }
    }

    /// Stores how far each has read, and returns the event after which retention must keep the log for them.
    pub fn save_cursors(&mut self, cx: &mut LeaderContext) -> Option<u64> {
        for name in self.registry.names() {
            if let Some(entry) = self.registry.get_mut(&name).filter(|entry| entry.cursor.through < entry.backlog.after)
            {
                entry.save_cursor(cx);
            }
        }
        self.registry.iter().map(|entry| entry.cursor.through).min()
    }

    /// Moves every notifier to where a restore begins the log anew. Nobody knows which events were delivered after the
    /// backup was made, and sending them all again could page people for days of old failures.
    pub fn skip_to_restore(&mut self, cx: &mut LeaderContext) {
        let last = cx.head().event >> GENERATION_SHIFT << GENERATION_SHIFT;
        for name in self.registry.names() {
            let Some(entry) = self.registry.get_mut(&name) else { continue };
            let reason = "the store was restored from a backup; what had not been sent by then will not be".into();
            let loss = Loss { first: entry.cursor.through + 1, last, reason, ..Default::default() };
            cx.event(gave_up(&name, &loss));
            crate::notify::record_loss(&mut entry.cursor, cx.now().wall, &loss);
            entry.backlog.after = last;
            entry.save_cursor(cx);
        }
    }

    /// A new notifier begins at the end of the log. A new version goes on where the old one was.
    fn put(&mut self, cx: &mut LeaderContext, record: NotifierRecord) -> NotifierStatus {
        let name = record.notifier.name.clone();
        let earlier = self.registry.get(&name);
        let change = if earlier.is_some() { "replace" } else { "add" };
        cx.event(changed(&name, &record.author, change, Some(record.notifier.to_json())));
        let version = cx.head().event;
        let (id, cursor, backlog) = match earlier {
            Some(earlier) => (earlier.record.id, earlier.cursor.clone(), earlier.backlog),
            None => (cx.rng.u64(..), Default::default(), NotifierBacklog { after: version, ..Default::default() }),
        };
        self.revision = (self.revision.0 + usize::from(earlier.is_none()), version);
        let cursor = NotifierCursor { name, through: backlog.after, ..cursor };
        let entry = NotifierEntry { record: NotifierRecord { id, version, ..record }.into(), cursor, backlog };
        let status = entry.status();
        self.registry.put(cx, entry);
        status
    }
}

impl NotifierEntry {
    fn status(&self) -> NotifierStatus {
        let NotifierEntry { record, cursor, backlog } = self;
        NotifierStatus {
            notifier: record.notifier.clone(),
            author: record.author.clone(),
            cursor: backlog.after,
            backlog: backlog.events,
            backlog_capped: backlog.is_capped,
            oldest: backlog.oldest,
            delivered: cursor.delivered,
            given_up: cursor.given_up,
            failed_attempts: cursor.failed_attempts,
            failing_since: cursor.failing_since,
            retry_at: backlog.retry_at,
            last_error: cursor.last_error.clone(),
            last_delivered_at: cursor.last_delivered_at,
            open_alerts: cursor.alerts.len() as u32,
            deliveries: cursor.deliveries.clone(),
        }
    }

    fn save_cursor(&mut self, cx: &mut LeaderContext) {
        self.cursor.through = self.backlog.after;
        cx.put(Record::NotifierCursor(Box::new(self.cursor.clone())));
        cx.seal();
    }
}

fn changed(name: &str, user: &str, change: &str, definition: Option<Value>) -> Event {
    let mut data = json!({"notifier": name, "change": change});
    if let Some(definition) = definition {
        data["definition"] = definition;
    }
    Event::new(EventKind::NotifierChanged, name, format!("user/{user}")).data(data)
}

/// Another notifier or a rule may react to this event, and fail in turn. Its depth ends such a loop.
fn gave_up(name: &str, Loss { first, last, count, depth, reason }: &Loss) -> Event {
    let count = Some(count).filter(|count| **count > 0);
    let data = json!({"notifier": name, "first": first, "last": last, "count": count, "reason": reason});
    Event { depth: depth + 1, ..Event::new(EventKind::NotifierGaveUp, name, "system").data(data) }
}
