//! The redb file: its format, its lock, and reopening it after an I/O error.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use crate::store::{Item, Result, Revision, Span, StoreError};

const FORMAT: u64 = 1;
/// A key's creation, its last change and its value.
const ITEMS: TableDefinition<&str, (i64, i64, &[u8])> = TableDefinition::new("items");
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const CACHE_BYTES: usize = 16 << 20;

/// The items as they stood at one moment. The file reuses no page that it can see.
pub(super) type View = ReadOnlyTable<&'static str, (i64, i64, &'static [u8])>;

pub(super) struct Disk {
    pub path: PathBuf,
    /// No revision above this has been handed out. Every write raises it, so it also tells whether a write landed.
    pub ceiling: Revision,
    /// Bytes of keys and values.
    pub used: u64,
    /// `None` after an error, because redb then refuses everything until it is reopened.
    database: Option<Database>,
    /// redb's own lock lapses while it is being reopened.
    lock: File,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let cannot = |e: io::Error| StoreError::Broken(format!("cannot open the store {}: {e}", path.display()));
        let private = |path: &Path| OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path);
        let lock = private(&path.with_added_extension("lock")).map_err(cannot)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::Broken(format!(
                "the store {} is in use by another process; stop it, or give this controller its own directory",
                path.display()
            )),
            TryLockError::Error(e) => cannot(e),
        })?;
        private(path).map_err(cannot)?;
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        File::open(parent).and_then(|dir| dir.sync_all()).map_err(cannot)?;
        let mut disk = Self { path: path.into(), ceiling: 0, used: 0, database: None, lock };
        disk.reopen()?;
        Ok(disk)
    }

    /// Does nothing while the file is open.
    ///
    /// After a crash redb walks the whole file here. Its quick repair would avoid that at the price of a second fsync
    /// in every commit, and the file holds only live work.
    pub fn reopen(&mut self) -> Result<()> {
        if self.database.is_some() {
            return Ok(());
        }
        let database = Database::builder().set_cache_size(CACHE_BYTES).create(&self.path);
        self.database = Some(database.map_err(|e| self.explain(e.into()))?);
        let [format, ceiling, used] = self.attempt(|database| match database.begin_read()?.open_table(META) {
            Err(TableError::TableDoesNotExist(_)) => Ok([FORMAT, 0, 0]),
            meta => {
                let meta = meta?;
                let read = |name| meta.get(name).map(|found| found.map_or(0, |number| number.value()));
                Ok([read("format")?, read("ceiling")?, read("used")?])
            }
        })?;
        if format > FORMAT {
            self.database = None;
            return Err(StoreError::Broken(format!(
                "the store {} has format {format}, and this release reads only up to {FORMAT}; upgrade Leasehand",
                self.path.display()
            )));
        }
        self.ceiling = ceiling.cast_signed();
        self.used = used;
        Ok(())
    }

    /// A key's creation and last change.
    pub fn revisions(&mut self, key: &str) -> Result<Option<(Revision, Revision)>> {
        let mut found = None;
        self.scan(&Span::key(key), |_, (created, modified, _)| found.replace((created, modified)).is_none())?;
        Ok(found)
    }

    pub fn keys(&mut self, span: &Span) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        self.scan(span, |key, _| {
            keys.push(key.into());
            true
        })?;
        Ok(keys)
    }

    /// Reads until it has `limit` items or `max_bytes`, and says whether more follow.
    pub fn items(&mut self, span: &Span, limit: usize, max_bytes: usize) -> Result<(Vec<Item>, bool)> {
        let (mut items, mut bytes, mut more) = (Vec::new(), 0, false);
        self.scan(span, |key, (created, modified, value)| {
            more = items.len() == limit || bytes >= max_bytes;
            if !more {
                bytes += key.len() + value.len();
                items.push(Item { key: key.into(), value: Bytes::copy_from_slice(value), created, modified });
            }
            !more
        })?;
        Ok((items, more))
    }

    /// `None` before the first write.
    pub fn view(&mut self) -> Result<Option<View>> {
        if self.ceiling == 0 {
            return Ok(None);
        }
        self.attempt(|database| Ok(Some(database.begin_read()?.open_table(ITEMS)?)))
    }

    /// Visits a span for as long as `visit` returns true.
    fn scan(&mut self, span: &Span, mut visit: impl FnMut(&str, (i64, i64, &[u8])) -> bool) -> Result<()> {
        // The first write makes the tables.
        if span.is_empty() || self.ceiling == 0 {
            return Ok(());
        }
        self.attempt(|database| {
            let table = database.begin_read()?.open_table(ITEMS)?;
            for entry in table.range(span.start.as_str()..span.end.as_str())? {
                let (key, value) = entry?;
                if !visit(key.value(), value.value()) {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Puts each item that is given and deletes each other key, with one fsync. After an error, only reopening tells
    /// whether it landed.
    pub fn write<'a>(
        &mut self,
        writes: impl Iterator<Item = (&'a str, Option<&'a Item>)>,
        ceiling: Revision,
    ) -> Result<()> {
        let mut used = self.used;
        self.attempt(|database| {
            let transaction = database.begin_write()?;
            let mut items = transaction.open_table(ITEMS)?;
            for (key, item) in writes {
                let old = match item {
                    Some(item) => items.insert(key, (item.created, item.modified, &item.value[..]))?,
                    None => items.remove(key)?,
                };
                used += item.map_or(0, |item| key.len() + item.value.len()) as u64;
                used = used.saturating_sub(old.map_or(0, |old| key.len() + old.value().2.len()) as u64);
            }
            let mut meta = transaction.open_table(META)?;
            for (name, number) in [("format", FORMAT), ("ceiling", ceiling.cast_unsigned()), ("used", used)] {
                meta.insert(name, number)?;
            }
            drop((items, meta));
            Ok(transaction.commit()?)
        })?;
        self.ceiling = ceiling;
        self.used = used;
        Ok(())
    }

    fn attempt<T>(&mut self, work: impl FnOnce(&Database) -> std::result::Result<T, redb::Error>) -> Result<T> {
        let done = self.database.as_ref().ok_or(redb::Error::PreviousIo).and_then(work);
        done.map_err(|error| {
            self.database = None;
            self.explain(error)
        })
    }

    fn explain(&self, error: redb::Error) -> StoreError {
        use io::ErrorKind::{FileTooLarge, InvalidData, QuotaExceeded, StorageFull};
        let path = self.path.display();
        match error {
            redb::Error::Io(e) if matches!(e.kind(), StorageFull | QuotaExceeded | FileTooLarge) => StoreError::NoSpace,
            redb::Error::Io(e) if e.kind() != InvalidData => StoreError::Unavailable(format!("{path}: {e}")),
            redb::Error::PreviousIo => StoreError::Unavailable(format!("{path}: an earlier read or write failed")),
            other => StoreError::Broken(format!("the store {path} is not usable ({other}); restore it from a backup")),
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.database = None;
        // Closing is not enough, because a child that is being spawned shares the descriptor for a moment.
        let _ = self.lock.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_and_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        let database = Database::create(&path).unwrap();
        let write = database.begin_write().unwrap();
        write.open_table(META).unwrap().insert("format", FORMAT + 1).unwrap();
        write.commit().unwrap();
        drop(database);
        for _ in 0..2 {
            assert!(Disk::open(&path).err().unwrap().to_string().contains("has format 2"));
        }
    }

    #[test]
    fn a_file_that_is_no_store_is_refused_and_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        std::fs::write(&path, "notes".repeat(1000)).unwrap();
        assert!(matches!(Disk::open(&path), Err(StoreError::Broken(_))));
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "notes".repeat(1000));
    }
}
