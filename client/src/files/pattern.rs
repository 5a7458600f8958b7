//! Holds an input's values to its `pattern`.

use leasehand_model::template::Context;
use serde_json::{Value as Json, json};

use super::place::quote;
use super::yaml::Node;
use crate::Result;

/// A regular expression that must match a whole value. It runs as a template's test does, within the same limits.
pub struct Pattern<'a> {
    text: &'a str,
    context: &'a Context,
}

impl<'a> Pattern<'a> {
    pub fn read(node: &'a Node, context: &'a Context) -> Result<Pattern<'a>> {
        node.word()?;
        let pattern = Pattern { text: node.text()?, context };
        // It is compiled alone first, because `a)|(b` would be valid in the group that anchors it, and escape from it.
        node.blame(pattern.mismatches(pattern.text, vec![String::new()]))?;
        Ok(pattern)
    }

    /// Checks a value, or each item of a list.
    pub fn check(&self, value: &Json) -> Result<(), String> {
        let text = |value: &Json| match value {
            Json::String(text) => Ok(text.clone()),
            Json::Number(_) | Json::Bool(_) => Ok(value.to_string()),
            _ => Err(format!("{} is not text, so it cannot match the pattern", quote(&value.to_string()))),
        };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let texts = items.iter().map(text).collect::<Result<_, _>>()?;
        match self.mismatches(&format!("(?:{})\\z", self.text), texts)?[0].as_str() {
            Some(text) => Err(format!("{} does not match the pattern {}", quote(text), quote(self.text))),
            None => Ok(()),
        }
    }

    /// The list of those texts whose start does not match.
    fn mismatches(&self, regex: &str, texts: Vec<String>) -> Result<Json, String> {
        let context = self.context.clone().with("item", &json!({"regex": regex, "texts": texts}));
        context.evaluate("item.texts | reject('match', item.regex) | list").map_err(|error| {
            // The message ends by quoting the expression above, which the file's author has never seen.
            let message = error.to_string();
            message.rsplit_once(", in `").map_or(&*message, |(cause, _)| cause).to_owned()
        })
    }
}
