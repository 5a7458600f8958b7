//! Compares a folder with the cluster, and shows the differences.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_client::Stream;
use serde_json::{Value, json};
use similar::TextDiff;

use super::cluster::{Cluster, Stored};
use super::folder::File;
use super::item::{Item, Key};
use super::normal;
use crate::console::{Console, Tone};
use crate::context::Context;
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
}

/// What to do beyond storing what differs.
#[derive(Clone, Copy)]
pub struct Options {
    pub prune: bool,
    pub adopt: bool,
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
    pub fn new(files: &'a BTreeMap<Key, File>, cluster: &'a Cluster, Options { prune, adopt }: Options) -> Plan<'a> {
        let (changes, kept, unchanged, prunable, unmanaged) = Default::default();
        let mut plan = Plan { changes, kept, unchanged, prunable, unmanaged };
        for (key, file) in files {
            let stored = cluster.stored.get(key);
            let verb = match stored {
                None => Verb::Add,
                Some(stored) if !normal::are_same(&stored.item, &file.item) => Verb::Change,
                Some(_) if adopt => Verb::Adopt,
                Some(stored) => {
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

    pub fn print_diff(&self, cx: &Context) {
        if !cx.json {
            self.changes.iter().for_each(|change| change.print(&cx.console));
        }
        self.conclude(cx, |verb| format!("to {}", verb.word()));
    }

    /// Prints the JSON, or else the count of each kind of change before its `phrase`. Either way it warns of what is
    /// amiss with the unchanged definitions, since "no changes" would pass for "all is well".
    pub fn conclude(&self, cx: &Context, phrase: impl Fn(Verb) -> String) {
        let standings = self.unchanged.iter().filter_map(|(key, stored)| Some((key, stored.standing.as_ref()?)));
        let warnings = Vec::from_iter(
            standings.flat_map(|(key, standing)| standing.warnings.iter().map(move |text| format!("{key}: {text}"))),
        );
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
        let foreign = self.unchanged.iter().filter(|(_, stored)| !stored.is_from_config).map(|(key, _)| *key).collect();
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
