//! The facts that the files and programs in `--facts-dir` give.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_model::link::{FAILED_FILES_FACT, facts_size};
use leasehand_transport::files;
use tokio::time::Instant;

use super::{FactMap, INTERVAL, parse, program, trust};
use crate::children::Exits;
use crate::disk;

/// How often everything is read and run again, though the directory has not changed.
const REFRESH: Duration = Duration::from_secs(60);
const MAX_FILES: usize = 64;
const PROGRAMS_AT_ONCE: usize = 4;
/// Of one file, or of what one program prints.
pub const MAX_SOURCE_BYTES: usize = 64 << 10;
/// All local facts, counted as a controller counts. The agent's own need the rest of what a controller takes.
const MAX_BYTES: usize = 12 << 10;
/// The files that the fact about failures names. The log has them all.
const MAX_NAMED_FAILURES: usize = 4;
/// What editors and package managers leave beside a file.
const LEFTOVERS: [&str; 7] = ["~", ".bak", ".orig", ".swp", ".rpmnew", ".rpmsave", ".rpmorig"];

pub struct LocalFacts {
    dir: PathBuf,
    /// Holds the last facts, for an attach that cannot wait for a slow program.
    memory: PathBuf,
    exits: Exits,
}

/// The directory's files in order, each with what would show a change to it.
type Listing = Result<Vec<(PathBuf, Option<(u64, i64, i64)>)>, String>;

enum Source {
    Text(Vec<u8>),
    Program,
}

impl LocalFacts {
    pub fn new(dir: PathBuf, state_dir: &Path, exits: Exits) -> LocalFacts {
        LocalFacts { dir: std::path::absolute(&dir).unwrap_or(dir), memory: state_dir.join("facts.json"), exits }
    }

    /// What the last agent process found. It blocks.
    pub fn remembered(&self) -> FactMap {
        let text = fs::read(&self.memory).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    }

    /// Gathers the facts now, whenever a file changes, and at each refresh. Never returns.
    pub async fn watch(&self, mut publish: impl FnMut(FactMap)) {
        let (mut listed, mut due) = (None, Instant::now());
        let (mut saved, mut logged) = (None, BTreeSet::new());
        loop {
            let dir = self.dir.clone();
            let listing = disk::run(move || list(&dir)).await;
            if listed.as_ref() != Some(&listing) || Instant::now() >= due {
                let (facts, problems) = self.gather(&listing).await;
                problems.difference(&logged).for_each(|problem| tracing::warn!("--facts-dir: {problem}"));
                publish(facts.clone());
                if saved.as_ref() != Some(&facts) {
                    let (memory, text) = (self.memory.clone(), serde_json::to_string(&facts).unwrap_or_default());
                    let _ = disk::run(move || files::replace(&memory, &text)).await;
                }
                (listed, due, saved, logged) = (Some(listing), Instant::now() + REFRESH, Some(facts), problems);
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Returns the facts, and what is wrong. A file that is at fault gives no fact at all, and spoils no other.
    async fn gather(&self, listing: &Listing) -> (FactMap, BTreeSet<String>) {
        let (mut facts, mut failed) = (FactMap::new(), Vec::new());
        let paths: Vec<PathBuf> = listing.iter().flatten().map(|(path, _)| path.clone()).collect();
        if let Err(problem) = listing {
            failed.push((self.dir.clone(), problem.clone()));
        }
        if let Some(first) = paths.get(MAX_FILES) {
            failed.push((first.clone(), format!("it and those after it are past the limit of {MAX_FILES} files")));
        }
        let read = |path: PathBuf| async move { (self.read(&path).await, path) };
        let mut results = stream::iter(paths).take(MAX_FILES).map(read).buffered(PROGRAMS_AT_ONCE);
        while let Some((found, path)) = results.next().await {
            match found {
                Ok(found) if facts_size(&facts) + facts_size(&found) <= MAX_BYTES => facts.extend(found),
                Ok(_) => failed.push((path, format!("with it the facts would pass {} KiB", MAX_BYTES >> 10))),
                Err(problem) => failed.push((path, problem)),
            }
        }
        if !failed.is_empty() {
            let name = |path: &Path| parse::word(&path.file_name().unwrap_or_default().to_string_lossy());
            let names = failed.iter().take(MAX_NAMED_FAILURES).map(|(path, _)| format!("{:.64}", name(path)));
            facts.insert(FAILED_FILES_FACT.into(), Vec::from_iter(names).join(" "));
        }
        (facts, failed.iter().map(|(path, problem)| format!("{path:?} gives no facts: {problem}")).collect())
    }

    async fn read(&self, path: &Path) -> Result<FactMap, String> {
        let opened = path.to_owned();
        let text = match disk::run(move || open(&opened)).await.map_err(|error| error.to_string())? {
            Source::Text(text) => text,
            Source::Program => program::run(path, &self.exits).await?,
        };
        if text.len() > MAX_SOURCE_BYTES {
            return Err(format!("it gives more than {} KiB", MAX_SOURCE_BYTES >> 10));
        }
        parse::facts(&path.file_stem().unwrap_or_default().to_string_lossy(), &text)
    }
}

/// A directory that does not exist is empty, so that one setting can serve hosts with and without facts.
fn list(dir: &Path) -> Listing {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(|error| error.to_string())?,
    };
    trust::check_directory(dir).map_err(|error| error.to_string())?;
    let is_wanted = |name: &str| {
        !name.starts_with('.') && !name.contains(".dpkg-") && !LEFTOVERS.iter().any(|end| name.ends_with(end))
    };
    let wanted = entries.flatten().filter(|entry| is_wanted(&entry.file_name().to_string_lossy()));
    let mut paths = Vec::from_iter(wanted.map(|entry| entry.path()).filter(|path| !path.is_dir()));
    paths.sort();
    let stamp = |path: &Path| path.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()));
    Ok(paths.iter().take(MAX_FILES + 1).map(|path| (path.clone(), stamp(path))).collect())
}

fn open(path: &Path) -> io::Result<Source> {
    trust::check(path)?;
    let found = path.metadata()?;
    if !found.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if found.mode() & 0o111 != 0 {
        return Ok(Source::Program);
    }
    if path.extension().is_some_and(|end| end == "yaml" || end == "yml") {
        return Err(io::Error::other("YAML is not read; write JSON or key=value lines"));
    }
    let mut text = Vec::new();
    File::open(path)?.take(MAX_SOURCE_BYTES as u64 + 1).read_to_end(&mut text)?;
    if text.starts_with(b"#!") {
        return Err(io::Error::other("it is a script, but not executable; chmod +x it"));
    }
    Ok(Source::Text(text))
}
