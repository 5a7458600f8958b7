//! What an expression's value is used for, which `rewrite` hands down the syntax tree.
//!
//! `and` and `or` give one of their operands. In a condition they choose it by our [rule of truth](super::truth). Where
//! the value itself is used, they pass over only empty text, so that `{{ inputs.port or 80 }}` inserts a port of `0`.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position<'a> {
    Value,
    /// Only its truth matters.
    Condition,
    /// It is given to the variable, or the attribute of a namespace, of this name.
    Assigned(&'a str),
    /// One of its attributes is taken.
    Holder,
}

/// Finds the variables that serve as conditions, so that `{% set go = a and b %}{% if go %}` means the same as
/// `{% if a and b %}`. Variables and attributes are told apart by name alone.
#[derive(Default)]
pub struct Flags<'a> {
    /// The names that are given the result of `and` or `or`.
    candidates: BTreeSet<&'a str>,
    read_as_conditions: Vec<&'a str>,
    read_as_values: Vec<&'a str>,
    holders: Vec<&'a str>,
    /// For each namespace, the attributes that are set in it.
    attributes: BTreeMap<&'a str, Vec<&'a str>>,
    /// For each name, the names whose values it may hold.
    sources: BTreeMap<&'a str, Vec<&'a str>>,
}

#[derive(Default)]
pub struct FlagNames<'a> {
    /// The variables and attributes that serve only as conditions.
    pub conditions: BTreeSet<&'a str>,
    /// The variables that serve as values too. Each is given a pair, with what it comes to in either use.
    pub paired: BTreeSet<&'a str>,
}

impl<'a> Flags<'a> {
    pub fn note_read(&mut self, name: &'a str, position: Position<'a>) {
        match position {
            Position::Condition => self.read_as_conditions.push(name),
            Position::Holder => self.holders.push(name),
            Position::Assigned(target) => self.sources.entry(target).or_default().push(name),
            Position::Value => self.read_as_values.push(name),
        }
    }

    pub fn note_attribute(&mut self, namespace: &'a str, name: &'a str) {
        self.attributes.entry(namespace).or_default().push(name);
    }

    /// Notes an `and` or an `or`.
    pub fn note_logic(&mut self, position: Position<'a>) {
        if let Position::Assigned(name) = position {
            self.candidates.insert(name);
        }
    }

    pub fn finish(mut self) -> FlagNames<'a> {
        let mut tested = BTreeSet::new();
        while let Some(name) = self.read_as_conditions.pop() {
            if tested.insert(name) {
                self.read_as_conditions.extend(self.sources.get(name).into_iter().flatten());
            }
        }
        let mut paired = BTreeSet::from_iter(tested.intersection(&self.candidates).copied());
        let copies = Vec::from_iter(tested.into_iter().filter(|name| self.sources.contains_key(name)));

        // A value that is used whole uses all its attributes. Taking one attribute does not use the others.
        let mut used = Vec::from_iter(self.read_as_values.into_iter().map(|name| (name, true)));
        used.extend(self.holders.into_iter().map(|name| (name, false)));
        while let Some((name, is_whole)) = used.pop() {
            self.candidates.remove(name);
            let attributes = if is_whole { self.attributes.remove(name) } else { None };
            used.extend(self.sources.remove(name).into_iter().chain(attributes).flatten().map(|name| (name, true)));
        }
        paired.retain(|name| !self.candidates.contains(name));
        if !paired.is_empty() {
            paired.extend(copies.into_iter().filter(|name| !self.candidates.contains(name)));
        }
        FlagNames { conditions: self.candidates, paired }
    }
}
