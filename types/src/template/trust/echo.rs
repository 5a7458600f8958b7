//! Decides when the output of a step that was given the text of a runbook's caller counts as that caller's.
//!
//! No analysis can follow a value through a program, and distrusting every such output would refuse a path from
//! `mktemp`. So an output counts as the caller's only if it has a [`Hazards`] bit that one of their values has too. A
//! caller who types an ordinary name or version then changes nothing.

use std::ops::BitOr;

use serde_json::Value as Json;

use super::shell::is_plain;
use super::trace::Insertion;
use super::{Sources, Taint};

/// A set of the ways in which a text could be more than a name.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hazards(u8);

impl Hazards {
    /// Those of every text and number within a value, the keys of maps too.
    pub fn of_value(value: &Json) -> Hazards {
        match value {
            Json::Null | Json::Bool(_) => Hazards::default(),
            Json::Number(number) => Hazards::of(&number.to_string()),
            Json::String(text) => Hazards::of(text),
            Json::Array(items) => items.iter().map(Hazards::of_value).fold(Hazards::default(), Hazards::bitor),
            Json::Object(entries) => {
                let each = entries.iter().map(|(key, value)| Hazards::of(key) | Hazards::of_value(value));
                each.fold(Hazards::default(), Hazards::bitor)
            }
        }
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn of(text: &str) -> Hazards {
        // A step may split a list, so each of its words counts.
        let starts_with = |firsts: &[char]| text.split([' ', '\t', '\n', ',']).any(|word| word.starts_with(firsts));
        let is_option = starts_with(&['-']);
        let is_absolute = starts_with(&['/', '~']);
        let names_directory = text.contains("..") || text.chars().all(|c| matches!(c, '.' | '/'));
        let bits = [is_option, is_absolute, names_directory, !is_plain(text)];
        Hazards(bits.into_iter().fold(0, |set, bit| set << 1 | u8::from(bit)))
    }
}

impl BitOr for Hazards {
    type Output = Hazards;

    fn bitor(self, other: Hazards) -> Hazards {
        Hazards(self.0 | other.0)
    }
}

/// Counts as the caller's each part of `text` that comes from a host and has one of the hazards that they `typed`.
pub fn mark(text: &str, insertions: &mut [Insertion], typed: Hazards) {
    for insertion in
        insertions.iter_mut().filter(|insertion| !typed.is_empty() && insertion.site.taint.all().has_host())
    {
        let written = &text[insertion.range.clone()];
        let value = if insertion.is_quoted { written.trim_matches('\'') } else { written };
        if Hazards::of(value).0 & typed.0 != 0 {
            insertion.site.taint |= Taint::raw(Sources::CALLER);
        }
    }
}
