//! Matches a map's keys with those that it may have, and says which was meant when one is unknown.

use std::collections::BTreeMap;

use super::keys::{self, SYNONYMS, Shape};
use super::place::quote;
use super::yaml::{Entry, Node};
use crate::Result;

pub struct Fields<'a> {
    pub node: &'a Node,
    shape: Shape,
    found: BTreeMap<&'static str, &'a Entry>,
}

impl<'a> Fields<'a> {
    /// Keys may be in any case, with `-` for `_`. Those that start with `x-` are for holding anchors, and are skipped.
    pub fn new(node: &'a Node, shape: Shape) -> Result<Fields<'a>> {
        let mut found = BTreeMap::new();
        for entry in node.entries()?.iter().filter(|entry| !entry.key.starts_with("x-") && &*entry.key != "$schema") {
            let typed = normalised(&entry.key);
            let Some(key) = shape.keys().find(|key| *key == typed) else {
                let (key, name, hint) = (quote(&entry.key), shape.name, hint(&typed, shape));
                return Err(entry.place.fault(format_args!("unknown key {key} in {name}; {hint}")));
            };
            if let Some(first) = found.insert(key, entry) {
                let line = first.place.line;
                return Err(entry.place.fault(format_args!("the key `{key}` is given twice, first on line {line}")));
            }
        }
        Ok(Fields { node, shape, found })
    }

    pub fn get(&self, key: &str) -> Option<&'a Node> {
        debug_assert!(self.shape.keys().any(|known| known == key), "{key} is not a key of {}", self.shape.name);
        self.found.get(key).map(|entry| &entry.node)
    }

    /// What the map is, with its article.
    pub fn name(&self) -> &'static str {
        self.shape.name
    }

    pub fn nodes(&self) -> impl Iterator<Item = &'a Node> {
        self.found.values().map(|entry| &entry.node)
    }

    /// Refuses a key that is in none of the `allowed` lists, with the `problem` that it is.
    pub fn only(&self, allowed: &[&[&str]], problem: impl FnOnce(&str) -> String) -> Result<()> {
        let others = self.found.iter().filter(|(key, _)| !allowed.iter().any(|list| list.contains(key)));
        let first = others.min_by_key(|(_, entry)| (entry.place.line, entry.place.column));
        first.map_or(Ok(()), |(key, entry)| Err(entry.place.fault(problem(key))))
    }

    /// The value of a key, if it is there.
    pub fn read<T>(&self, key: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Replaces a default with the value of a key, if it is there.
    pub fn set<T>(&self, key: &str, slot: &mut T, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<()> {
        if let Some(value) = self.read(key, read)? {
            *slot = value;
        }
        Ok(())
    }

    pub fn require(&self, key: &str, example: &str) -> Result<&'a Node> {
        let missing = || self.node.fault(format_args!("{} needs `{key}`, as in {key}: {example}", self.shape.name));
        self.get(key).ok_or_else(missing)
    }
}

/// A key as the lists of keys spell it.
pub fn normalised(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace(['-', ' '], "_")
}

fn hint(typed: &str, shape: Shape) -> String {
    let synonym = SYNONYMS.iter().find(|(theirs, ours)| *theirs == typed && shape.keys().any(|key| key == *ours));
    let owners = [
        (keys::WORKFLOW, "at the top of a workflow"),
        (keys::STEP, "in a step"),
        (keys::STAGE, "in a stage"),
        (keys::SYNC, "under `sync`"),
        (keys::SCHEDULE, "in a schedule, which `leasehand schedule add` reads"),
        (keys::RULE, "in a rule, which `leasehand rule add` reads"),
        (keys::RUNBOOK, "in a runbook, which `leasehand runbook add` reads"),
        (keys::POLICY, "in a policy, which `leasehand policy add` reads"),
        (keys::APPROVE, "under `approve`"),
    ];
    let owner = owners.iter().find(|(other, _)| other.keys().any(|key| key == typed));
    let is_shared = [keys::WORKFLOW, keys::STAGE].iter().all(|other| other.keys().any(|key| key == typed));
    // A runbook's file, say, has its workflow's keys one level further in.
    if shape.keys().any(|key| key == "workflow") && synonym.is_none() && keys::WORKFLOW.keys().any(|key| key == typed) {
        return "it belongs at the top of a workflow, which goes under `workflow`".to_owned();
    }
    match (synonym.map(|(_, ours)| *ours), owner, nearest(typed, shape.keys())) {
        (Some(key), ..) | (None, None, Some(key)) => format!("did you mean `{key}`?"),
        (None, Some(_), _) if is_shared => "it belongs at the top of a workflow, or in a stage".to_owned(),
        (None, Some((_, place)), _) => format!("it belongs {place}"),
        (None, None, None) => format!("its keys are {}", shape.keys().collect::<Vec<_>>().join(", ")),
    }
}

/// The option that `typed` is most likely a misspelling of, if one is near enough.
pub fn nearest<'a>(typed: &str, options: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let (typed, tolerated) = (typed.to_lowercase(), (typed.len() / 3).clamp(1, 3));
    let options = options.filter(|option| option.len().abs_diff(typed.len()) <= tolerated);
    let (distance, option) =
        options.map(|option| (strsim::osa_distance(&typed, &option.to_lowercase()), option)).min()?;
    (distance <= tolerated).then_some(option)
}
