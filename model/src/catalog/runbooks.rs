//! Runbooks: their versions, and who may start or change each.

use serde_json::json;

use super::Users;
use super::features::check_client;
use super::registry::{Registry, Resource};
use crate::context::{LeaderContext, cost};
use crate::limits::{MAX_ALL_RUNBOOKS_BYTES, MAX_RUNBOOK_VERSIONS, MAX_RUNBOOKS};
use crate::records::{Key, Record, RunbookCursor, RunbookRecord, Write};
use crate::rights::Rights;
use crate::syntax::format_size;
use crate::{
    Event, EventKind, Refusal, RefusalKind, Role, RunId, Runbook, RunbookStatus, RunbookVersion, Workflow, audit,
};

#[derive(Default)]
pub(crate) struct Runbooks {
    registry: Registry<RunbookEntry>,
    /// The size of all versions together.
    bytes: usize,
}

struct RunbookEntry {
    /// Oldest first, each with its size. There is always one.
    versions: Vec<(RunbookRecord, usize)>,
    cursor: RunbookCursor,
}

impl Resource for RunbookEntry {
    const NOUN: &str = "runbook";
    const LIMIT: usize = MAX_RUNBOOKS;

    fn name(&self) -> &str {
        &self.cursor.name
    }

    fn records(&self) -> Vec<Record> {
        let versions = self.versions().map(|record| Record::Runbook(Box::new(record.clone())));
        versions.chain([Record::RunbookCursor(self.cursor.clone())]).collect()
    }

    /// This copies no version.
    fn keys(&self) -> Vec<Key> {
        let versions = self.versions().map(|record| Key::Runbook(self.name().to_owned(), record.version.number));
        versions.chain([Key::RunbookCursor(self.name().to_owned())]).collect()
    }
}

impl Runbooks {
    /// A runbook's versions must come in their order.
    pub fn load(&mut self, cx: &LeaderContext, record: RunbookRecord) {
        let (name, bytes) = (record.runbook.name.clone(), size_of(cx, &record));
        self.bytes += bytes;
        match self.registry.get_mut(&name) {
            Some(entry) => entry.versions.push((record, bytes)),
            None => {
                let cursor = RunbookCursor { name, approved: Vec::new() };
                self.registry.load(RunbookEntry { versions: vec![(record, bytes)], cursor });
            }
        }
    }

    /// It must come after its runbook's versions.
    pub fn load_cursor(&mut self, cursor: RunbookCursor) {
        if let Some(entry) = self.registry.get_mut(&cursor.name) {
            entry.cursor = cursor;
        }
    }

    /// The names of those that a user may read.
    pub fn names(&self, cx: &LeaderContext, rights: &Rights) -> Vec<String> {
        let looked_at =
            self.registry.iter().inspect(|entry| cx.meter.charge(entry.newest().runbook.callers.len() as u64));
        looked_at.filter(|entry| entry.is_open_to(rights)).map(|entry| entry.name().to_owned()).collect()
    }

    /// What policies make of it is left out.
    pub fn status(
        &self,
        users: &Users,
        rights: &Rights,
        name: &str,
        version: Option<u32>,
    ) -> Result<RunbookStatus, Refusal> {
        let entry = self.registry.find(name)?;
        // A caller has no business with what an older version did.
        let is_open = if version.is_some_and(|number| number != entry.newest().version.number) {
            rights.manages(entry.newest().owner())
        } else {
            entry.is_open_to(rights)
        };
        if !is_open {
            return Err(rights.denied(format_args!("has limits, and may not read this of runbook {name}")));
        }
        let (record, owner) = (entry.version(version)?, entry.newest().owner());
        Ok(RunbookStatus {
            runbook: record.runbook.clone(),
            version: record.version.number,
            owner: owner.to_owned(),
            expires_at: users.expires_at(owner),
            versions: entry.versions().map(|record| record.version.clone()).collect(),
            problem: users.problem_of_owner(owner, &entry.newest().claims),
            lapsed_exceptions: Vec::new(),
        })
    }

    /// The newest version, which says who may start any and with whose rights, and the one that is asked for.
    pub fn find(
        &self,
        name: &str,
        version: Option<u32>,
    ) -> Result<(&RunbookRecord, Result<&RunbookRecord, Refusal>), Refusal> {
        let entry = self.registry.find(name)?;
        Ok((entry.newest(), entry.version(version)))
    }

    /// The last approved run of a runbook, other than this one.
    pub fn approved_before(&self, name: &str, run: RunId) -> Option<RunId> {
        self.registry.get(name)?.cursor.approved.iter().copied().find(|other| *other != run)
    }

    pub fn note_verdict(&mut self, cx: &mut LeaderContext, name: &str, run: RunId, is_approved: bool) {
        let Some(RunbookEntry { cursor, .. }) = self.registry.get_mut(name) else { return };
        let others = cursor.approved.iter().copied().filter(|other| *other != run);
        cursor.approved = is_approved.then_some(run).into_iter().chain(others).take(2).collect();
        cx.put(Record::RunbookCursor(cursor.clone()));
    }

    /// Refuses a client that would replace a runbook whose definition it cannot have read whole.
    pub fn check_client(&self, name: &str, known: &[String]) -> Result<(), Refusal> {
        let required = self.registry.get(name).map(|entry| entry.newest().runbook.required_features());
        check_client("runbook", &required.unwrap_or_default(), known)
    }

    /// The version that this user would add, if they may. None if the newest is the same.
    pub fn prepare(
        &self,
        cx: &LeaderContext,
        runbook: Runbook,
        author: &Rights,
    ) -> Result<Option<RunbookRecord>, Refusal> {
        let (name, earlier) = (runbook.name.clone(), self.registry.get(&runbook.name));
        if let Some(earlier) = earlier {
            author.check_change("runbook", &name, earlier.newest().owner(), &earlier.newest().claims)?;
        }
        self.registry.check_room(&name)?;
        let number = earlier.map_or(1, |earlier| earlier.newest().version.number + 1);
        let version = RunbookVersion { number, author: author.user.clone(), added_at: cx.now().wall };
        let (by_admin, claims) = (author.role == Role::Admin, author.claims_for(&runbook.owner));
        let record = RunbookRecord { runbook, version, stamp: 0, by_admin, claims };
        let is_same = |newest: &RunbookRecord| {
            (&newest.runbook, newest.owner(), newest.by_admin) == (&record.runbook, record.owner(), record.by_admin)
                && newest.claims == record.claims
        };
        if earlier.is_some_and(|earlier| is_same(earlier.newest())) {
            return Ok(None);
        }
        let dropped = earlier.filter(|earlier| earlier.versions.len() == MAX_RUNBOOK_VERSIONS);
        if self.bytes + size_of(cx, &record) > MAX_ALL_RUNBOOKS_BYTES + dropped.map_or(0, |full| full.versions[0].1) {
            let limit = format_size(MAX_ALL_RUNBOOKS_BYTES as u64);
            let message = format!("the versions of all runbooks may take {limit}; remove a runbook, with its history");
            return Err(Refusal::new(RefusalKind::Full, message));
        }
        Ok(Some(record))
    }

    pub(super) fn put(&mut self, cx: &mut LeaderContext, mut record: RunbookRecord, owner: &Rights) {
        let (name, RunbookVersion { number, author, .. }) = (record.runbook.name.clone(), &record.version);
        let change = if *number == 1 { "add" } else { "replace" };
        let data = json!({"runbook": name, "change": change, "version": number, "owner": owner.user});
        let event = Event::new(EventKind::RunbookChanged, &name, format!("user/{author}")).data(data);
        let event = audit::with_details(cx, event, crate::audit::of_runbook(&record.runbook, owner));
        cx.event(event);
        record.stamp = cx.head().event;
        cx.put(Record::Runbook(Box::new(record.clone())));
        self.load(cx, record);
        if let Some(entry) = self.registry.get_mut(&name).filter(|entry| entry.versions.len() > MAX_RUNBOOK_VERSIONS) {
            let (oldest, bytes) = entry.versions.remove(0);
            self.bytes -= bytes;
            cx.delete(Key::Runbook(name, oldest.version.number));
        }
    }

    pub(super) fn remove(&mut self, cx: &mut LeaderContext, name: &str, rights: &Rights) -> Result<(), Refusal> {
        let newest = self.registry.find(name)?.newest();
        rights.check_change("runbook", name, newest.owner(), &newest.claims)?;
        self.bytes -= self.registry.remove(cx, name)?.versions.iter().map(|(_, bytes)| bytes).sum::<usize>();
        let data = json!({"runbook": name, "change": "remove"});
        cx.event(Event::new(EventKind::RunbookChanged, name, format!("user/{}", rights.user)).data(data));
        Ok(())
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &str> {
        self.registry.iter().map(|entry| entry.newest().owner())
    }

    pub(super) fn workflows(&self) -> impl Iterator<Item = &Workflow> {
        self.registry.iter().flat_map(RunbookEntry::versions).map(|record| &record.runbook.workflow)
    }
}

impl RunbookEntry {
    fn versions(&self) -> impl Iterator<Item = &RunbookRecord> {
        self.versions.iter().map(|(record, _)| record)
    }

    fn newest(&self) -> &RunbookRecord {
        &self.versions[self.versions.len() - 1].0
    }

    fn version(&self, number: Option<u32>) -> Result<&RunbookRecord, Refusal> {
        let Some(number) = number else { return Ok(self.newest()) };
        self.versions().find(|record| record.version.number == number).ok_or_else(|| {
            let (name, first, last) = (self.name(), self.versions[0].0.version.number, self.newest().version.number);
            Refusal::not_found(format!("runbook {name} has no version {number}; it has {first} to {last}"))
        })
    }

    fn is_open_to(&self, rights: &Rights) -> bool {
        rights.manages(self.newest().owner()) || rights.is_among(&self.newest().runbook.callers)
    }
}

fn size_of(cx: &LeaderContext, record: &RunbookRecord) -> usize {
    let bytes = (cx.config.measure)(Write::Put(Record::Runbook(Box::new(record.clone()))));
    cx.meter.charge(cost::of_bytes(bytes));
    bytes
}
