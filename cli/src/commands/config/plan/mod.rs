//! Compares a folder with the cluster.

mod report;

use std::collections::{BTreeMap, BTreeSet};

pub use self::report::{diff, key_json};
use super::cluster::{Cluster, Stored};
use super::folder::File;
use super::item::{Key, Kind};
use super::normal;
use crate::exit::Failure;

/// What `config apply` would do.
pub struct Plan<'a> {
    /// In the order in which they are safe to make.
    pub changes: Vec<Change<'a>>,
    /// The stored definitions that stay as they are.
    pub kept: Vec<&'a Stored>,
    /// Those of them that the folder has.
    unchanged: Vec<(&'a Key, &'a Stored)>,
    /// Those that `--prune` would remove.
    prunable: Vec<&'a Key>,
    /// Those that the folder lacks, and that `config apply` did not make.
    unmanaged: Vec<&'a Key>,
    /// Those that `--adopt` leaves out, each with the user whose rights it has.
    not_adopted: Vec<(&'a Key, &'a String)>,
}

/// What to do beyond storing what differs.
pub struct Options {
    pub prune: bool,
    /// If the definitions that do not differ are to be stored too, the owners whose rights may change hands for that.
    pub adopt_from: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Add,
    Change,
    /// Stores a definition again that does not differ.
    Adopt,
    Remove,
}

/// It has a file, a stored definition, or both.
pub struct Change<'a> {
    pub verb: Verb,
    pub key: &'a Key,
    pub stored: Option<&'a Stored>,
    pub file: Option<&'a File>,
}

impl<'a> Plan<'a> {
    pub fn new(files: &'a BTreeMap<Key, File>, cluster: &'a Cluster, options: Options) -> Plan<'a> {
        let (changes, kept, unchanged, prunable, unmanaged, not_adopted) = Default::default();
        let mut plan = Plan { changes, kept, unchanged, prunable, unmanaged, not_adopted };
        let Options { prune, adopt_from } = options;
        for (key, file) in files {
            let stored = cluster.stored.get(key);
            let owner = stored.and_then(|stored| stored.owner.as_ref()).filter(|_| file.item.has_authors_rights());
            let stranger = owner.filter(|owner| adopt_from.as_ref().is_some_and(|equals| !equals.contains(*owner)));
            let verb = match stored {
                None => Verb::Add,
                Some(stored) if !normal::are_same(&stored.item, &file.item) => Verb::Change,
                Some(_) if adopt_from.is_some() && stranger.is_none() => Verb::Adopt,
                Some(stored) => {
                    plan.not_adopted.extend(stranger.map(|owner| (key, owner)));
                    plan.kept.push(stored);
                    plan.unchanged.push((key, stored));
                    continue;
                }
            };
            plan.changes.push(Change { verb, key, stored, file: Some(file) });
        }
        // Removals go backwards, so that each comes after that of whatever needs it.
        for (key, stored) in cluster.stored.iter().rev().filter(|(key, _)| !files.contains_key(key)) {
            match (stored.is_from_config && !cluster.is_anothers(stored), prune) {
                (true, true) => {
                    plan.changes.push(Change { verb: Verb::Remove, key, stored: Some(stored), file: None });
                    continue;
                }
                (true, false) => plan.prunable.push(key),
                (false, _) => plan.unmanaged.push(key),
            }
            plan.kept.push(stored);
        }
        plan.prunable.reverse();
        plan.unmanaged.reverse();
        plan
    }

    /// The cluster checks each definition alone, and so cannot tell that together they are too many.
    pub fn check_room(&self, kind: Kind) -> Result<(), Failure> {
        let changes = || self.changes.iter().filter(|change| change.key.kind == kind);
        let total = changes().count() + self.kept.iter().filter(|stored| stored.item.key().kind == kind).count();
        if total <= kind.limit() || changes().all(|change| change.verb != Verb::Add) {
            return Ok(());
        }
        let prunes = changes().any(|change| change.verb == Verb::Remove);
        let remedy = if prunes { "; what is pruned goes last, so apply the removals by themselves first" } else { "" };
        let (plural, limit) = (kind.folder(), kind.limit());
        Err(Failure::invalid(format_args!("the cluster would have {total} {plural}, and the limit is {limit}{remedy}")))
    }

    pub fn in_folder(&self) -> impl Iterator<Item = &'a Key> {
        let stored = self.changes.iter().filter(|change| change.file.is_some()).map(|change| change.key);
        stored.chain(self.unchanged.iter().map(|(key, _)| *key))
    }
}
