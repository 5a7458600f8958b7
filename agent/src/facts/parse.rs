//! Turns a facts file, or what a facts program printed, into facts.

use leasehand_model::syntax::MAX_NAME;
use serde_json::Value;

use super::FactMap;

/// Reads JSON, `key=value` lines with optional `[sections]`, or plain text. Each key begins with `local.NAME`.
pub fn facts(name: &str, bytes: &[u8]) -> Result<FactMap, String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text")?.trim_start_matches('\u{feff}');
    let (prefix, mut facts) = (format!("local.{}", word(name)), FactMap::new());
    match serde_json::from_str(text) {
        // A bare `1.10` is a version, and must not become the number 1.1.
        Ok(json @ (Value::Object(_) | Value::Array(_) | Value::String(_))) => flatten(&prefix, &json, &mut facts)?,
        Err(error) if text.trim_start().starts_with('{') => return Err(format!("it is not valid JSON: {error}")),
        _ => read_lines(&prefix, text, &mut facts)?,
    }
    Ok(facts)
}

/// Makes text fit to be part of a key that a target can name.
pub fn word(text: &str) -> String {
    text.trim().replace(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c), "_")
}

fn read_lines(prefix: &str, text: &str, facts: &mut FactMap) -> Result<(), String> {
    let is_content = |(line, _): &(&str, usize)| !line.is_empty() && !line.starts_with(['#', ';']);
    let lines = Vec::from_iter(text.lines().map(str::trim).zip(1..).filter(is_content));
    if !lines.is_empty() && !lines.iter().any(|(line, _)| line.contains('=') || section(line).is_some()) {
        return insert(prefix, &Vec::from_iter(lines.iter().map(|(line, _)| *line)).join(" "), facts);
    }
    let mut within = prefix.to_owned();
    for (line, number) in lines {
        match (section(line), line.split_once('=').filter(|(key, _)| !key.is_empty())) {
            (Some(name), _) => within = format!("{prefix}.{}", word(name)),
            (None, Some((key, value))) => insert(&format!("{within}.{}", word(key)), unquoted(value.trim()), facts)?,
            (None, None) => return Err(format!("line {number} is not key=value")),
        }
    }
    Ok(())
}

fn section(line: &str) -> Option<&str> {
    line.strip_prefix('[')?.strip_suffix(']')
}

fn unquoted(value: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

/// The parser of JSON bounds the depth.
fn flatten(key: &str, json: &Value, facts: &mut FactMap) -> Result<(), String> {
    let text = |json: &Value| json.as_str().map_or_else(|| json.to_string(), str::to_owned);
    let is_nested = |json: &Value| json.is_object() || json.is_array();
    match json {
        Value::Null => Ok(()),
        Value::Object(fields) => {
            fields.iter().try_for_each(|(name, inner)| flatten(&format!("{key}.{}", word(name)), inner, facts))
        }
        Value::Array(items) if items.iter().any(is_nested) => {
            items.iter().enumerate().try_for_each(|(index, inner)| flatten(&format!("{key}.{index}"), inner, facts))
        }
        // A target matches a fact word by word too, so this makes `fact.local.NAME=ITEM` ask for one item.
        Value::Array(items) => insert(key, &Vec::from_iter(items.iter().map(text)).join(" "), facts),
        scalar => insert(key, &text(scalar), facts),
    }
}

fn insert(key: &str, value: &str, facts: &mut FactMap) -> Result<(), String> {
    if key.len() > MAX_NAME {
        return Err(format!("the key {key:.40}… is longer than {MAX_NAME} bytes"));
    }
    facts.insert(key.to_ascii_lowercase(), value.replace(char::is_control, " "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        let pairs = facts("My App", text.as_bytes())?.into_iter().map(|(key, value)| format!("{key}={value}"));
        Ok(Vec::from_iter(pairs).join("|").replace("local.my_app", "~"))
    }

    #[test]
    fn each_format_is_read_as_people_save_it() {
        for (text, expected) in [
            ("r12\n", "~=r12"),
            ("1.10\n", "~=1.10"),
            ("# roles\nweb\r\ndb\n", "~=web db"),
            ("\u{feff}Tier = Gold \r\n; note\r\nurl=\"a=b\"\r\n", "~.tier=Gold|~.url=a=b"),
            ("top=1\n[db main]\nport=5432", "~.db_main.port=5432|~.top=1"),
            (r#"{"A": {"b": 2, "c": null}, "on": true, "tags": ["x", 1]}"#, "~.a.b=2|~.on=true|~.tags=x 1"),
            (r#"[{"name": "sda\u001b[0m"}]"#, "~.0.name=sda [0m"),
            ("\n", ""),
        ] {
            assert_eq!(read(text).as_deref(), Ok(expected), "{text:?}");
        }
    }

    #[test]
    fn a_mistake_names_its_cause_and_place() {
        assert_eq!(read("a=1\n\noops\n").unwrap_err(), "line 3 is not key=value");
        assert!(read("{\"a\": 1,\n}").unwrap_err().contains("at line 2"));
        assert!(read(&format!("{}=1", "k".repeat(128))).unwrap_err().contains("longer than 128"));
        assert!(read(&"{\"a\":".repeat(9_000)).unwrap_err().contains("recursion limit"));
        assert_eq!(read("a\x00=\x001\x00").unwrap_err(), "it is not UTF-8 text");
    }
}
