//! Holds the values of a workflow's inputs to what it declares of them.
//!
//! `parse` reads a text as a type, and `check` applies a declaration's limits. The SDK's file reader calls both, so a
//! value means the same in `apply` as in `start`. This file is the controller's side: a runbook as it is added, and the
//! values of its caller.

mod check;
mod parse;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use crate::admission::{clipped, ensure};
use crate::limits::MAX_DESCRIPTION_BYTES;
use crate::syntax::{MAX_NAME, format_size};
use crate::template::{Context, Meter};
use crate::{Input, InputKind, Refusal, Workflow};

/// The choices of one input.
const MAX_CHOICES: usize = 1_000;
/// The text that a caller gives for one input, and for all of them.
const MAX_VALUE_BYTES: usize = 64 << 10;
const MAX_GIVEN_BYTES: usize = 512 << 10;
/// How deep a list or a map may nest.
const MAX_DEPTH: usize = 32;
/// How many choices, or names of inputs, a message lists.
const MAX_LISTED: usize = 20;

impl Workflow {
    /// Checks a runbook's declarations, their defaults, and that no input has more say than its limits allow.
    #[doc(hidden)]
    pub fn check_declared_inputs(&self, meter: &Meter) -> Result<(), Refusal> {
        self.check_declarations(meter)?;
        self.find_unlimited_input(meter).map_or(Ok(()), |(input, problem)| Err(input.refusal(&problem)))
    }

    /// Gives each declared input its value from a runbook's caller, or else its default.
    #[doc(hidden)]
    pub fn bind_inputs(&mut self, given: &BTreeMap<String, String>, meter: &Meter) -> Result<(), Refusal> {
        let bytes = given.iter().map(|(name, text)| name.len() + text.len()).sum::<usize>();
        ensure(bytes <= MAX_GIVEN_BYTES, || {
            format!("the inputs together are larger than the limit of {}", format_size(MAX_GIVEN_BYTES as u64))
        })?;
        let names = || self.declared_inputs.iter().map(|input| input.name.clone());
        let declared = BTreeSet::from_iter(names());
        if let Some(unknown) = given.keys().find(|name| !declared.contains(*name)) {
            let known = if declared.is_empty() { "none".to_owned() } else { listed(names()) };
            return Err(Refusal::invalid(format!("the runbook has no input {}; it has {known}", shown(unknown))));
        }
        let context = Context::new(meter);
        for input in &mut self.declared_inputs {
            let value = match given.get(&input.name) {
                Some(text) => input.parse_in(text, &context)?,
                None if input.required => return Err(input.missing()),
                None => input.default_value().unwrap_or_else(|| input.kind.empty()),
            };
            input.is_untrusted = !input.is_authors_own(&value);
            self.inputs.insert(input.name.clone(), value.to_string());
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn check_declarations(&self, meter: &Meter) -> Result<(), Refusal> {
        ensure(self.declared_inputs.len() <= Input::MAX_COUNT, || {
            format!("a workflow may have {} inputs", Input::MAX_COUNT)
        })?;
        let (context, mut names) = (Context::new(meter), BTreeSet::new());
        self.declared_inputs.iter().try_for_each(|input| {
            let checked = input.check_sizes().and_then(|()| input.check_declaration(&context).map_err(|(_, why)| why));
            checked.map_err(|problem| input.refusal(&problem))?;
            if names.insert(&input.name) { Ok(()) } else { Err(input.refusal("it is declared twice")) }
        })
    }
}

impl Input {
    /// How many inputs a workflow may declare.
    #[doc(hidden)]
    pub const MAX_COUNT: usize = 1_000;

    /// Reads the text of a runbook's caller as a controller will, with every check but `within`.
    #[doc(hidden)]
    pub fn parse(&self, text: &str) -> Result<Json, Refusal> {
        self.parse_in(text, &Context::default())
    }

    /// Checks the limits that only a declaration which goes to a controller has.
    #[doc(hidden)]
    pub fn check_sizes(&self) -> Result<(), String> {
        if self.name.len() > MAX_NAME {
            return Err(format!("its name may have {MAX_NAME} bytes"));
        } else if self.description.len() > MAX_DESCRIPTION_BYTES {
            return Err(format!("its description may have {MAX_DESCRIPTION_BYTES} bytes"));
        }
        Ok(())
    }

    fn parse_in(&self, text: &str, context: &Context) -> Result<Json, Refusal> {
        let read = || {
            if text.len() > MAX_VALUE_BYTES {
                return Err(format!("its value is larger than the limit of {}", format_size(MAX_VALUE_BYTES as u64)));
            } else if self.may_be_empty() && text.is_empty() {
                return Ok(self.kind.empty());
            }
            context.meter().charge_json(text.len());
            self.check_given(text)?;
            let value = self.accept(self.kind.parse(text)?, context)?;
            if self.required && value.as_array().is_some_and(Vec::is_empty) {
                return Err("it is required, and its list is empty".to_owned());
            } else if !self.is_authors_own(&value) {
                self.check_characters(&value)?;
            }
            Ok(value)
        };
        read().map_err(|problem| self.refusal(&problem))
    }

    /// Whether a caller can only choose among values that the author wrote.
    pub(crate) fn has_fixed_values(&self) -> bool {
        !self.choices.is_empty() || self.kind == InputKind::Boolean
    }

    fn is_authors_own(&self, value: &Json) -> bool {
        self.has_fixed_values() || value.is_boolean() || self.default_value().as_ref() == Some(value)
    }

    fn default_value(&self) -> Option<Json> {
        serde_json::from_str(self.default.as_ref()?).ok()
    }

    fn missing(&self) -> Refusal {
        let about =
            if self.description.is_empty() { String::new() } else { format!(" ({})", clipped(&self.description, 200)) };
        let choices = if self.choices.is_empty() { String::new() } else { format!(", as one of {}", self.listed()) };
        let name = &self.name;
        Refusal::invalid(format!("the input `{name}`{about} is required; give it with --input {name}=VALUE{choices}"))
    }

    #[doc(hidden)]
    pub fn refusal(&self, problem: &str) -> Refusal {
        Refusal::invalid(format!("input {}: {problem}", shown(&self.name)))
    }
}

/// A user's text, short and safe to print.
pub fn shown(text: &str) -> String {
    let escaped = clipped(text, 120).escape_debug().to_string();
    // The escapes of quotes and backslashes would make a pattern hard to recognise.
    let parts = escaped.split(r"\\").map(|part| part.replace(r"\'", "'").replace("\\\"", "\""));
    format!("`{}`", Vec::from_iter(parts).join(r"\"))
}

fn listed(texts: impl ExactSizeIterator<Item = String>) -> String {
    let rest = texts.len().saturating_sub(MAX_LISTED);
    let list = Vec::from_iter(texts.take(MAX_LISTED).map(|text| shown(&text))).join(", ");
    if rest == 0 { list } else { format!("{list} and {rest} more") }
}
