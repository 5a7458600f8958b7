//! Reads a folder of definitions, with no cluster.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use leasehand_client::files::{self, Draft};
use leasehand_client::{Client, Result, Rule, Runbook, Schedule};

use super::item::{Item, Key, Kind};
use super::{about, normal, refuse_all};
use crate::exit::Failure;

/// A definition's file.
pub struct File {
    pub path: PathBuf,
    /// In its normal form, with the digests of its scripts and trees, none of which is uploaded.
    pub item: Item,
    loaded: Loaded,
}

/// What a file says, while its scripts and trees are still paths.
enum Loaded {
    Whole(Item),
    Runbook(Draft<Runbook>),
    Schedule(Draft<Schedule>),
    Rule(Draft<Rule>),
}

/// The files and folders that definitions read, such as workflows and the sources of syncs. They may be YAML too.
#[derive(Default)]
pub struct Parts(Vec<PathBuf>);

/// Reads every definition, or fails with every problem.
pub async fn read(dir: &Path) -> Result<BTreeMap<Key, File>, Failure> {
    let (mut files, mut parts, mut unread, mut problems) = (BTreeMap::new(), Parts::default(), Vec::new(), Vec::new());
    let (folders, mut read_by_any) = (folders(dir)?, Parts::default());
    for (kind, folder) in folders.iter().cloned() {
        for path in entries(&folder)?.into_iter().filter(|path| is_yaml(path)) {
            match File::load(kind, &path).await {
                Ok(file) => {
                    read_by_any.add(&path, file.loaded.paths());
                    // A broken definition must not pass for a file in a synced folder, because it would be pruned.
                    parts.add(&path, file.loaded.paths().into_iter().filter(|part| part.is_file()).collect());
                    match files.entry(file.item.key()) {
                        Entry::Vacant(place) => _ = place.insert(file),
                        Entry::Occupied(first) => problems.push(named_twice(&path, first.key(), &first.get().path)),
                    }
                }
                Err(failure) => unread.push((path, failure)),
            }
        }
    }
    problems.extend(unread.into_iter().filter(|(path, _)| !parts.contains(path)).map(|(_, failure)| failure));
    for (kind, folder) in &folders {
        problems.extend(misplaced(*kind, folder, &read_by_any)?.into_iter().map(|path| {
            let (path, noun, folder) = (path.display(), kind.noun(), folder.display());
            Failure::invalid(format_args!("{path}: this {noun} would not be read; put it in {folder}, as a .yaml file"))
        }));
    }
    refuse_all(problems).map(|()| files)
}

/// The definitions of this kind that lie in subfolders or are named `.json`. They would be passed over, and so pruned.
fn misplaced(kind: Kind, folder: &Path, parts: &Parts) -> Result<Vec<PathBuf>, Failure> {
    let (mut found, mut pending) = (Vec::new(), entries(folder)?);
    pending.retain(|path| !is_yaml(path));
    while let Some(path) = pending.pop() {
        let is_json = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"));
        if parts.contains(&path) {
            continue;
        } else if path.is_dir() && !path.is_symlink() {
            pending.extend(entries(&path)?);
        } else if (is_json || is_yaml(&path)) && Loaded::read(kind, &path).is_ok() {
            found.push(path);
        }
    }
    Ok(found)
}

pub fn named_twice(path: &Path, what: impl std::fmt::Display, first: &Path) -> Failure {
    Failure::invalid(format_args!("{}: {what} is defined in {} too; rename one", path.display(), first.display()))
}

/// The folders of kinds that `dir` has.
fn folders(dir: &Path) -> Result<Vec<(Kind, PathBuf)>, Failure> {
    let mut found = Vec::new();
    for path in entries(dir)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_meant = |kind: &Kind| [kind.folder(), kind.noun()].contains(&name.trim().to_lowercase().as_str());
        match Kind::ALL.into_iter().find(is_meant) {
            Some(kind) if name == kind.folder() => found.push((kind, path)),
            // Its definitions would be passed over, and so pruned.
            Some(kind) if path.is_dir() && entries(&path)?.iter().any(|path| is_yaml(path)) => {
                let problem = format!("{} would not be read; rename it to `{}`", path.display(), kind.folder());
                return Err(Failure::invalid(problem));
            }
            _ => {}
        }
    }
    if found.is_empty() {
        let folders = Kind::ALL.map(Kind::folder).join("/, ");
        return Err(Failure::invalid(format_args!(
            "{} has none of the folders {folders}/; name the folder that holds them",
            dir.display()
        )));
    }
    Ok(found)
}

/// What a folder holds, by name, without what is hidden: git's and editors' own files are.
pub fn entries(dir: &Path) -> Result<Vec<PathBuf>, Failure> {
    let listed = fs::read_dir(dir).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let listed = listed.map_err(|cause| Failure::invalid(format_args!("cannot read {}: {cause}", dir.display())))?;
    let shown = listed.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths = Vec::from_iter(shown.map(fs::DirEntry::path));
    paths.sort();
    Ok(paths)
}

/// A link that leads nowhere counts, so that it is reported.
pub fn is_yaml(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["yaml", "yml"].iter().any(|it| extension.eq_ignore_ascii_case(it)) && (path.is_file() || !path.exists())
}

impl File {
    pub async fn load(kind: Kind, path: &Path) -> Result<File, Failure> {
        let loaded = Loaded::read(kind, path)?;
        let item = loaded.resolve(None).await.map_err(|error| about(path.display(), error))?;
        Ok(File { path: path.to_owned(), item: normal::form(item), loaded })
    }

    /// Uploads its scripts and trees, and gives the definition to store.
    pub async fn freeze(&self, client: &Client) -> Result<Item, Failure> {
        self.loaded.resolve(Some(client)).await.map_err(|error| about(self.path.display(), error))
    }
}

impl Loaded {
    fn read(kind: Kind, path: &Path) -> Result<Loaded, Failure> {
        Ok(match kind {
            Kind::Budget => Loaded::Whole(Item::Budget(files::load_budget(path)?)),
            Kind::Policy => Loaded::Whole(Item::Policy(files::load_policy(path)?)),
            Kind::Notifier => Loaded::Whole(Item::Notifier(files::load_notifier(path)?)),
            Kind::Issuer => Loaded::Whole(Item::Issuer(files::load_issuer(path)?)),
            Kind::Runbook => Loaded::Runbook(files::load_runbook(path)?),
            Kind::Schedule => Loaded::Schedule(files::load_schedule(path)?),
            Kind::Rule => Loaded::Rule(files::load_rule(path)?),
        })
    }

    async fn resolve(&self, client: Option<&Client>) -> Result<Item> {
        async fn resolve<T: Clone>(draft: &Draft<T>, client: Option<&Client>) -> Result<T> {
            match client {
                Some(client) => client.freeze(draft.clone()).await,
                None => draft.clone().digest().await,
            }
        }
        match self {
            Loaded::Whole(item) => Ok(item.clone()),
            Loaded::Runbook(draft) => resolve(draft, client).await.map(Item::Runbook),
            Loaded::Schedule(draft) => resolve(draft, client).await.map(Item::Schedule),
            Loaded::Rule(draft) => resolve(draft, client).await.map(Item::Rule),
        }
    }

    fn paths(&self) -> Vec<PathBuf> {
        match self {
            Loaded::Whole(_) => Vec::new(),
            Loaded::Runbook(draft) => draft.paths(),
            Loaded::Schedule(draft) => draft.paths(),
            Loaded::Rule(draft) => draft.paths(),
        }
    }
}

impl Parts {
    /// Takes in what `reader` reads. A folder that holds the reader is left out, since a definition that syncs its own
    /// folder must not hide the faults of its neighbours.
    pub fn add(&mut self, reader: &Path, paths: Vec<PathBuf>) {
        let Ok(reader) = reader.canonicalize() else { return };
        self.0.extend(paths.iter().filter_map(|path| path.canonicalize().ok()).filter(|it| !reader.starts_with(it)));
    }

    pub fn contains(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.0.iter().any(|part| path.starts_with(part)))
    }
}
