//! Checks an input's declaration, and holds a value to its choices, pattern and range.

use std::cmp::Ordering;

use serde_json::{Number, Value as Json, json};

use super::{MAX_CHOICES, listed, shown};
use crate::limits::MAX_LIMIT_BYTES;
use crate::syntax::Target;
use crate::template::substitute::is_identifier;
use crate::template::{Context, is_template};
use crate::{HostName, Input, InputKind};

/// Patterns are matched on the budget of a `context`, as the tests of a template are.
#[doc(hidden)]
impl Input {
    /// Checks the declaration. A problem comes with the key at fault.
    pub fn check_declaration(&self, context: &Context) -> Result<(), (&'static str, String)> {
        let at = |key| move |problem| (key, problem);
        if !is_identifier(&self.name) {
            let problem = "cannot name an input; use letters, digits and `_`, as in `app_version`";
            return Err(("name", format!("{} {problem}", shown(&self.name))));
        }
        self.check_pattern(context).map_err(at("pattern"))?;
        let min = self.bound(self.min.as_deref()).map_err(at("min"))?;
        let max = self.bound(self.max.as_deref()).map_err(at("max"))?;
        if min.zip(max).is_some_and(|(min, max)| compare(&min, &max).is_gt()) {
            return Err(("max", "`max` is less than `min`, so no value would do".to_owned()));
        }
        self.check_within().map_err(at("within"))?;
        self.check_choices(context).map_err(at("choices"))?;
        let Some(default) = &self.default else { return Ok(()) };
        if self.required {
            return Err(("default", "a required input would never use its default; give one of the two".to_owned()));
        }
        from_json(default).and_then(|value| self.accept(value, context)).map(drop).map_err(at("default"))
    }

    /// Whether it is optional and has no default, and so may be empty whatever its limits.
    pub fn may_be_empty(&self) -> bool {
        !self.required && self.default.is_none()
    }

    /// Refuses empty text for a required input, since that is what an unset shell variable comes to.
    pub fn check_given(&self, text: &str) -> Result<(), String> {
        if self.required && text.trim().is_empty() {
            return Err("it is required, and its value is empty; `required: false` allows that".to_owned());
        }
        Ok(())
    }

    /// Checks a value, and returns it with a choice spelt as its author did, and a host's name as it is stored.
    pub fn accept(&self, mut value: Json, context: &Context) -> Result<Json, String> {
        if self.may_be_empty() && (value == "" || value == self.kind.empty()) {
            return Ok(value);
        } else if !self.kind.holds(&value) {
            return Err(self.kind.mismatch(&value.to_string()));
        }
        let items = match &mut value {
            Json::Array(items) => items.as_mut_slice(),
            single => std::slice::from_mut(single),
        };
        if !self.choices.is_empty() {
            let choices = self.choice_values()?;
            let texts = choices.iter().map(text_of).collect::<Result<Vec<_>, _>>()?;
            context.meter().charge((items.len() * texts.len()) as u64 / 4);
            for item in items.iter_mut() {
                *item = choices[self.choose(&text_of(item)?, &texts)?].clone();
            }
        }
        self.check_items(items, context)?;
        Ok(value)
    }

    /// Refuses what would act on a terminal, add a line to a file, or make an approver read another text than runs.
    pub(super) fn check_characters(&self, value: &Json) -> Result<(), String> {
        let check = |text: &str| {
            let is_layout = |c: char| "\t\n\r".contains(c);
            let is_hidden = |c: char| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            let is_refused =
                |c: &char| if is_layout(*c) { self.pattern.is_empty() } else { c.is_control() || is_hidden(*c) };
            let Some(found) = text.chars().find(is_refused) else { return Ok(()) };
            let hint = if is_layout(found) { "; only a `pattern` can allow tabs and line breaks" } else { "" };
            Err(format!("{} holds the control character U+{:04X}{hint}", shown(text), u32::from(found)))
        };
        match value {
            Json::String(text) => check(text),
            Json::Array(items) => items.iter().try_for_each(|item| self.check_characters(item)),
            Json::Object(entries) => {
                entries.iter().try_for_each(|(key, value)| check(key).and_then(|()| self.check_characters(value)))
            }
            Json::Null | Json::Bool(_) | Json::Number(_) => Ok(()),
        }
    }

    /// Its choices, for a message.
    pub(super) fn listed(&self) -> String {
        listed(self.choice_values().unwrap_or_default().iter().map(|choice| text_of(choice).unwrap_or_default()))
    }

    fn choice_values(&self) -> Result<Vec<Json>, String> {
        self.choices.iter().map(|choice| from_json(choice)).collect()
    }

    /// Letter case and spaces around the text do not matter, unless two choices differ in nothing else.
    fn choose(&self, text: &str, choices: &[String]) -> Result<usize, String> {
        let only_similar = || {
            let mut similar = (0..choices.len()).filter(|index| choices[*index].eq_ignore_ascii_case(text.trim()));
            similar.next().filter(|_| similar.next().is_none())
        };
        let found = choices.iter().position(|choice| choice == text).or_else(only_similar);
        found.ok_or_else(|| format!("{} is not one of its choices: {}", shown(text), self.listed()))
    }

    /// Applies every limit but `choices` to one value, or to the items of a list.
    fn check_items(&self, items: &mut [Json], context: &Context) -> Result<(), String> {
        let (min, max) = (self.bound(self.min.as_deref())?, self.bound(self.max.as_deref())?);
        for item in items.iter_mut() {
            match item {
                Json::String(name) if self.kind == InputKind::Host => {
                    *name = name.parse::<HostName>().map_err(|error| error.to_string())?.to_string();
                }
                Json::Number(number) => {
                    if let Some(min) = min.as_ref().filter(|min| compare(number, min).is_lt()) {
                        return Err(format!("{number} is less than its `min`, which is {min}"));
                    } else if let Some(max) = max.as_ref().filter(|max| compare(number, max).is_gt()) {
                        return Err(format!("{number} is more than its `max`, which is {max}"));
                    }
                }
                _ => {}
            }
        }
        if self.pattern.is_empty() {
            return Ok(());
        }
        let texts = items.iter().map(text_of).collect::<Result<_, _>>();
        let texts = texts.map_err(|problem| format!("{problem}, so it cannot match the pattern"))?;
        match first_mismatch(&format!("(?:{})\\z", self.pattern), texts, context)? {
            Some(text) => Err(format!("{} does not match the pattern {}", shown(&text), shown(&self.pattern))),
            None => Ok(()),
        }
    }

    fn check_pattern(&self, context: &Context) -> Result<(), String> {
        if self.pattern.is_empty() {
            return Ok(());
        } else if self.kind == InputKind::Map {
            return Err("a map cannot have a `pattern`; text, a number or a list of them can".to_owned());
        }
        // It is compiled alone first, because `a)|(b` would be valid in the group that anchors it, and escape from it.
        first_mismatch(&self.pattern, vec![String::new()], context).map(drop)
    }

    fn bound(&self, text: Option<&str>) -> Result<Option<Number>, String> {
        let Some(text) = text else { return Ok(None) };
        if self.kind != InputKind::Number {
            return Err(format!("`min` and `max` are for `type: number`, and its type is {}", self.kind));
        }
        serde_json::from_str(text).map(Some).map_err(|_| self.kind.mismatch(text))
    }

    fn check_within(&self) -> Result<(), String> {
        if self.within.is_empty() {
            return Ok(());
        } else if self.kind != InputKind::Host {
            return Err(format!("`within` is for `type: host`, and its type is {}", self.kind));
        } else if is_template(&self.within) {
            return Err("an input's `within` cannot be a template; write a target, such as role=web".to_owned());
        } else if self.within.len() > MAX_LIMIT_BYTES {
            return Err(format!("an input's `within` may have {MAX_LIMIT_BYTES} bytes"));
        }
        self.within.parse::<Target>().map(drop).map_err(|error| error.to_string())
    }

    fn check_choices(&self, context: &Context) -> Result<(), String> {
        if self.choices.is_empty() {
            return Ok(());
        } else if self.kind == InputKind::Map {
            return Err("a map cannot have `choices`; text, a number or a list of them can".to_owned());
        } else if self.choices.len() > MAX_CHOICES {
            return Err(format!("an input may have {MAX_CHOICES} choices"));
        }
        context.meter().charge_json(self.choices.iter().map(String::len).sum());
        let mut choices = self.choice_values()?;
        for choice in &choices {
            let text = text_of(choice).map_err(|problem| format!("{problem}, so it cannot be a choice"))?;
            if self.kind != InputKind::List && !self.kind.holds(choice) {
                return Err(self.kind.mismatch(&text));
            }
        }
        self.check_items(&mut choices, context)
    }
}

fn from_json(text: &str) -> Result<Json, String> {
    serde_json::from_str(text).map_err(|_| format!("{} is not JSON text", shown(text)))
}

fn text_of(value: &Json) -> Result<String, String> {
    match value {
        Json::String(text) => Ok(text.clone()),
        Json::Number(_) | Json::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} is not text", shown(&value.to_string()))),
    }
}

/// Whole numbers are compared exactly, since a float cannot tell large ones apart.
fn compare(left: &Number, right: &Number) -> Ordering {
    match left.as_i128().zip(right.as_i128()) {
        Some((left, right)) => left.cmp(&right),
        None => left.as_f64().partial_cmp(&right.as_f64()).unwrap_or(Ordering::Equal),
    }
}

/// The first of these texts whose start does not match.
fn first_mismatch(regex: &str, texts: Vec<String>, context: &Context) -> Result<Option<String>, String> {
    let count = texts.len();
    let context = context.clone().with("item", &json!({"regex": regex, "texts": texts}));
    let mismatches = context.evaluate("item.texts | reject('match', item.regex) | list").map_err(|error| {
        // The message ends by quoting the expression above, which the input's author has never seen.
        let message = error.to_string();
        // Nor has anybody written a template, so the limits of one are put in other words.
        if message.starts_with("the template") && message.contains("the limit") {
            return match count {
                1 => "it takes too long to match its value with its `pattern`".to_owned(),
                _ => format!("it takes too long to match its {count} items with its `pattern`; give fewer"),
            };
        }
        message.rsplit_once(", in `").map_or(&*message, |(cause, _)| cause).to_owned()
    })?;
    Ok(mismatches[0].as_str().map(str::to_owned))
}
