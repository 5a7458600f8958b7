//! Rewrites the source of a template, so that steps from one file keep their meaning inside another.
//!
//! It works on the engine's own tokens, so text outside tags, comments, raw blocks and strings are never touched.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::machinery::{self, Token};
use serde_json::Value as Json;

use super::{NAMES, TEXT_ENV, is_template, strip_braces};
use crate::contain;
use crate::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_TOKENS};
use crate::syntax::format_size;

/// How a template goes on from one of the [`NAMES`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access<'a> {
    /// `inputs.version`
    Attribute(&'a str),
    /// `inputs['version']`
    Item(&'a str),
    /// Anything else, such as `inputs | tojson`, `inputs[item]` or `inputs.get('version')`.
    Whole,
}

type Tokens<'a> = [(Token<'a>, Range<usize>)];

/// Replaces reads of the [`NAMES`]. `replace` gives an operand that takes the place of a name and its access, or None
/// to keep them. Source that is not valid comes back as invalid, for the compiler to explain.
pub fn substitute(
    source: &str,
    is_expression: bool,
    mut replace: impl FnMut(&str, Access<'_>) -> Result<Option<String>, String>,
) -> Result<String, String> {
    if !is_expression && !is_template(source) {
        return Ok(source.to_owned());
    }
    let source = if is_expression { strip_braces(source) } else { source };
    let tokens = tokenize(source, is_expression)?;
    let variables = variables(&tokens);
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (name, access, range) in reads(&tokens) {
        let Some(operand) = replace(name, access)? else { continue };
        // Where the template has a variable of the same name, either the read or the operand could mean that one.
        if !variables.is_empty() {
            let inserted = tokenize(&operand, true)?;
            let mut names = reads(&inserted).map(|(name, ..)| name).chain([name]);
            if let Some(hidden) = names.find(|name| variables.contains(name)) {
                return Err(format!(
                    "the template's own variable `{hidden}` would hide the `{hidden}` that `{}` stands for; rename it",
                    &source[range]
                ));
            }
        }
        rewritten.push_str(&source[copied..range.start]);
        rewritten.push_str(&operand);
        copied = range.end;
        if rewritten.len() > MAX_RUN_BYTES {
            let limit = format_size(MAX_RUN_BYTES as u64);
            return Err(format!("with its inputs put in, the template is larger than the limit of {limit}"));
        }
    }
    Ok(rewritten + &source[copied..])
}

/// The operands that give a template's text when they are joined. There are none if it has a `{% %}` tag.
pub fn operands(source: &str) -> Option<Vec<String>> {
    let (mut operands, mut start) = (Vec::new(), 0);
    for (token, range) in tokenize(source, false).ok()? {
        match token {
            Token::TemplateData("") => {}
            Token::TemplateData(text) => operands.push(literal(&text.into())),
            Token::VariableStart => start = range.end,
            Token::VariableEnd => operands.push(operand(source.get(start..range.start)?)),
            Token::BlockStart => return None,
            _ => {}
        }
    }
    Some(operands)
}

/// An expression, with or without `{{ }}`, in a form that any operator can take.
pub fn operand(expression: &str) -> String {
    let expression = strip_braces(expression);
    let is_path = expression.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    if is_path { expression.to_owned() } else { format!("({expression})") }
}

/// The operand that gives a value. It never has two braces together, which some callers would take for a tag's.
pub fn literal(value: &Json) -> String {
    match value {
        Json::Null => "none".to_owned(),
        Json::Bool(_) | Json::Number(_) => operand(&value.to_string()),
        Json::String(_) => value.to_string().replace('{', r"\u007b").replace('}', r"\u007d"),
        Json::Array(items) => list_of(items.iter().map(literal)),
        Json::Object(entries) => map_of(entries.iter().map(|(key, value)| (key.as_str(), literal(value)))),
    }
}

/// Whether a template can write it after a dot.
pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn list_of(operands: impl Iterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(operands).join(", "))
}

pub fn map_of<'a>(entries: impl Iterator<Item = (&'a str, String)>) -> String {
    let entries = entries.map(|(key, operand)| format!("{}: {operand}", literal(&key.into())));
    format!("({{{}}})", Vec::from_iter(entries).join(", "))
}

/// The tokens up to the first that is not valid.
fn tokenize(source: &str, is_expression: bool) -> Result<Vec<(Token<'_>, Range<usize>)>, String> {
    let tokens = contain::catch(|| {
        let tokens = machinery::tokenize(source, is_expression, TEXT_ENV.syntax().clone()).map_while(Result::ok);
        let tokens = tokens.map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize));
        Vec::from_iter(tokens.take(MAX_TEMPLATE_TOKENS + 1))
    });
    match tokens {
        Ok(tokens) if tokens.len() <= MAX_TEMPLATE_TOKENS => Ok(tokens),
        Ok(_) => Err(format!("the template has more than the limit of {MAX_TEMPLATE_TOKENS} tokens")),
        Err(panic) => Err(format!("the template engine failed ({})", panic.message)),
    }
}

/// Each read of one of the [`NAMES`], with its place in the source.
fn reads<'t>(tokens: &'t Tokens<'_>) -> impl Iterator<Item = (&'t str, Access<'t>, Range<usize>)> {
    let token = |index: usize| tokens.get(index).map(|(token, _)| token);
    (0..tokens.len()).filter_map(move |index| {
        let Some(Token::Ident(name)) = token(index) else { return None };
        if !NAMES.contains(name) || matches!(index.checked_sub(1).and_then(token), Some(Token::Dot)) {
            return None;
        }
        let (access, length) = match (token(index + 1), token(index + 2), token(index + 3)) {
            // This is a keyword argument, or a variable that is being set.
            (Some(Token::Assign), ..) => return None,
            (Some(Token::Dot), _, Some(Token::ParenOpen)) => (Access::Whole, 0),
            (Some(Token::Dot), Some(Token::Ident(key)), _) => (Access::Attribute(key), 2),
            (Some(Token::BracketOpen), Some(Token::Str(key)), Some(Token::BracketClose)) => (Access::Item(key), 3),
            _ => (Access::Whole, 0),
        };
        Some((*name, access, tokens[index].1.start..tokens[index + length].1.end))
    })
}

/// Those of the [`NAMES`] that the template gives to a variable or a parameter of its own, anywhere.
fn variables<'a>(tokens: &Tokens<'a>) -> BTreeSet<&'a str> {
    let mut variables = BTreeSet::new();
    // The keyword of the statement that is open, for as long as it may name variables.
    let mut keyword = "";
    for [(before, _), (token, _), (after, _)] in tokens.windows(3).filter_map(|three| three.first_chunk::<3>()) {
        match (before, token) {
            (Token::BlockStart, Token::Ident(word)) => keyword = word,
            (_, Token::BlockEnd) => keyword = "",
            (_, Token::Ident("in")) if keyword == "for" => keyword = "",
            (_, Token::Assign | Token::Pipe) if keyword == "set" => keyword = "",
            (Token::Dot, _) => {}
            _ if matches!(after, Token::Dot | Token::BracketOpen) => {}
            (_, Token::Ident(name)) if ["for", "set", "with", "macro", "call"].contains(&keyword) => {
                variables.extend(NAMES.contains(name).then_some(*name));
            }
            _ => {}
        }
    }
    variables
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::template::Context;

    fn with_host_for_inputs(source: &str) -> Result<String, String> {
        substitute(source, false, |name, access| {
            Ok((name == "inputs").then(|| match access {
                Access::Attribute(key) | Access::Item(key) => format!("host.{key}"),
                Access::Whole => "host".to_owned(),
            }))
        })
    }

    #[test]
    fn only_reads_are_replaced() {
        for (source, expected) in [
            ("é inputs.a {{ inputs.a.b ~ inputs [ 'c' ] }}\n", "é inputs.a {{ host.a.b ~ host.c }}\n"),
            (
                "{% if inputs.get('a') %}{{- inputs[item] -}}{% endif %}",
                "{% if host.get('a') %}{{- host[item] -}}{% endif %}",
            ),
            ("{{ dict(inputs=inputs.a) }}", "{{ dict(inputs=host.a) }}"),
            (
                "{% for item in inputs.a %}{% set b = inputs %}{% endfor %}",
                "{% for item in host.a %}{% set b = host %}{% endfor %}",
            ),
        ] {
            assert_eq!(with_host_for_inputs(source).unwrap(), expected);
        }
        let untouched = "{{ 'inputs.a' ~ event.inputs.a }}{# inputs.a #}{% raw %}{{ inputs.a }}{% endraw %}";
        assert_eq!(with_host_for_inputs(untouched).unwrap(), untouched);
    }

    #[test]
    fn a_variable_that_would_capture_a_read_is_refused() {
        for binding in ["for a, host in b", "set host = 1", "with a = 1, host = 2", "macro m(host)", "set inputs = 1"] {
            let refusal = with_host_for_inputs(&format!("{{% {binding} %}}{{{{ inputs.a }}}}")).unwrap_err();
            assert!(refusal.contains("rename it"), "{binding}: {refusal}");
        }
    }

    #[test]
    fn a_literal_gives_its_value_and_never_acts_as_a_tag() {
        let value = json!({"a": {"b": [-1, 0.5, null, true, "{{ run.id }} \"é\" \\ \n\u{1}"]}});
        assert!(!literal(&value).contains("}}") && !is_template(&literal(&value)));
        assert_eq!(Context::default().evaluate(&literal(&value)).unwrap(), value);
    }

    #[test]
    fn text_with_tags_comes_to_operands() {
        assert_eq!(operands("v {{- host.name }}{{ 1 + 2 }}").unwrap(), ["\"v\"", "host.name", "(1 + 2)"]);
        assert_eq!(operands("{% if a %}b{% endif %}"), None);
    }
}
