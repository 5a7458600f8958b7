//! Shows a plan: its diffs, its counts and its warnings, as text or as JSON.

use std::time::Duration;

use leasehand_client::Stream;
use serde_json::{Value, json};
use similar::TextDiff;

use super::{Change, Plan, Verb};
use crate::commands::config::cluster::Cluster;
use crate::commands::config::item::{Item, Key};
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::{definition, json, trigger, words};

/// After this long on one definition, its diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(1);
/// How many definitions a note names.
const NAMED: usize = 10;

impl Plan<'_> {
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
        warnings.extend(self.not_adopted.iter().map(|(key, owner)| {
            format!(
                "{key}: not adopted, as it would have your rights in place of {owner}'s; `owner: {owner}` in its file \
                 keeps them"
            )
        }));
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
        // After `--adopt`, each of these has had a warning of its own.
        let foreign = self.unchanged.iter().filter(|(_, stored)| !stored.is_from_config && self.not_adopted.is_empty());
        let foreign = foreign.map(|(key, _)| *key).collect();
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
