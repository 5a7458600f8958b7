//! Compares a folder with the cluster, and shows the differences.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use leasehand_client::Stream;
use serde_json::{Value, json};
use similar::TextDiff;

use super::cluster::{Cluster, Stored};
use super::folder::File;
use super::item::{Item, Key, Kind};
use super::normal;
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{definition, json, trigger, words};

/// After this long on one definition, its diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(1);
/// How many definitions a note names.
const NAMED: usize = 10;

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
    /// Why some were not adopted.
    warnings: Vec<String>,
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
        let (changes, kept, unchanged, prunable, unmanaged, warnings) = Default::default();
        let mut plan = Plan { changes, kept, unchanged, prunable, unmanaged, warnings };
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
                    plan.warnings.extend(stranger.map(|owner| {
                        format!("{key}: not adopted, as it would have your rights in place of {owner}'s; `owner: {owner}` in its file keeps them")
                    }));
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

    pub fn print_diff(&self, cx: &Context, cluster: &Cluster) {
        if !cx.json {
            self.changes.iter().for_each(|change| change.print(&cx.console));
        }
        let mut warnings = Vec::from_iter(self.changes.iter().filter_map(|change| change.rights_warning(cluster)));
        warnings.extend(cluster.warnings(self.unchanged.iter().map(|(key, _)| *key)));
        self.conclude(cx, |verb| format!("to {}", verb.word()), warnings);
    }

    /// Prints the warnings, and then the JSON, or else the count of each kind of change before its `phrase`.
    pub fn conclude(&self, cx: &Context, phrase: impl Fn(Verb) -> String, mut warnings: Vec<String>) {
        warnings.extend_from_slice(&self.warnings);
        trigger::warn(&cx.console, &warnings);
        if cx.json {
            let keys = |keys: &[&Key]| Value::from_iter(keys.iter().map(|key| key_json(key)));
            let view = json!({
                "changes": Value::from_iter(self.changes.iter().map(Change::to_json)), "unchanged": self.unchanged.len(),
                "prunable": keys(&self.prunable), "unmanaged": keys(&self.unmanaged), "warnings": warnings,
            });
            return json::print(&cx.console, &view);
        }
        let counts = [Verb::Add, Verb::Change, Verb::Adopt, Verb::Remove].into_iter().filter_map(|verb| {
            let count = self.changes.iter().filter(|change| change.verb == verb).count();
            (count > 0).then(|| format!("{count} {}", phrase(verb)))
        });
        let counts = if self.changes.is_empty() { "no changes".to_owned() } else { Vec::from_iter(counts).join(", ") };
        cx.console.say(format_args!("{counts}; {} unchanged", self.unchanged.len()));
        let foreign = self
            .unchanged
            .iter()
            .filter(|(_, stored)| !stored.is_from_config && self.warnings.is_empty())
            .map(|(key, _)| *key)
            .collect();
        for (keys, remark) in [
            (&self.prunable, "no longer in the folder, so --prune would remove"),
            (&self.unmanaged, "not in the folder, and never pruned"),
            (&foreign, "stored by other means, and not pruned until `config apply --adopt` has taken it over"),
        ] {
            if !keys.is_empty() {
                cx.console.note(Tone::Dim, format_args!("{remark}: {}", words::some_of(keys, NAMED, keys.len())));
            }
        }
    }
}

impl Verb {
    fn word(self) -> &'static str {
        self.forms().0
    }

    pub fn past(self) -> &'static str {
        self.forms().1
    }

    fn forms(self) -> (&'static str, &'static str) {
        match self {
            Verb::Add => ("add", "added"),
            Verb::Change => ("change", "changed"),
            Verb::Adopt => ("adopt", "adopted"),
            Verb::Remove => ("remove", "removed"),
        }
    }
}

impl Change<'_> {
    /// A diff does not show that a definition which somebody added by hand is about to get other rights.
    fn rights_warning(&self, cluster: &Cluster) -> Option<String> {
        let stored =
            self.stored.filter(|stored| !stored.is_from_config && stored.owner.as_ref() != Some(&cluster.user))?;
        let owner = stored.owner.as_ref().filter(|_| self.file.is_some_and(|file| file.item.has_authors_rights()))?;
        Some(format!(
            "{}: it has the rights of {owner}, and will have those of whoever applies it; `owner: {owner}` keeps them",
            self.key
        ))
    }

    fn diff(&self) -> String {
        diff(self.stored.map(|stored| &stored.item), self.file.map(|file| &file.item))
    }

    fn print(&self, console: &Console) {
        let file = self.file.map(|file| format!(" ({})", file.path.display())).unwrap_or_default();
        let heading = format!("{} {}{file}", self.verb.word(), self.key);
        console.painted(Stream::Stdout, &console.paint(Stream::Stdout, Tone::Strong, heading));
        for line in self.diff().lines() {
            let tone = match line.chars().next() {
                Some('+') => Tone::Good,
                Some('-') => Tone::Bad,
                Some('@') => Tone::Dim,
                _ => Tone::Plain,
            };
            console.painted(Stream::Stdout, &console.paint(Stream::Stdout, tone, line));
        }
        console.say("");
    }

    fn to_json(&self) -> Value {
        let mut view = key_json(self.key);
        view["change"] = self.verb.word().into();
        view["file"] = json!(self.file.map(|file| file.path.display().to_string()));
        view["diff"] = self.diff().into();
        view
    }
}

/// A unified diff of two definitions, as `show` prints them.
pub fn diff(old: Option<&Item>, new: Option<&Item>) -> String {
    let [old, new] = [old, new].map(|item| {
        item.map(|item| definition::lines(&item.clone().into_tree()).join("\n") + "\n").unwrap_or_default()
    });
    TextDiff::configure().timeout(PATIENCE).diff_lines(&old, &new).unified_diff().to_string()
}

pub fn key_json(key: &Key) -> Value {
    json!({"kind": key.kind.noun(), "name": key.name})
}
