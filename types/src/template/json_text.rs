//! Expands a template that gives JSON, so that inserted text cannot end a string or add a key.
//!
//! Each inserted value is first written between two marks. A second pass knows whether it stands inside a string, and
//! escapes or quotes it to fit.

use std::sync::LazyLock;

use minijinja::Environment;
use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::{Context, TemplateError, environment, inserted_text};

/// Unicode reserves this character for a program's own use. It is taken out of every value.
const MARK: char = '\u{fdd0}';

static MARKING_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| {
    environment(|value| {
        // A block that was captured has marks of its own, which a filter may since have escaped.
        let text = inserted_text(value)?.replace(MARK, "").replace("\\ufdd0", "");
        Ok(format!("{MARK}{text}{MARK}"))
    })
});

impl Context {
    /// Inside a string, a value is escaped. Outside, it stands as it is if it is JSON or a comma, and is else quoted.
    pub fn render_json(&self, source: &str) -> Result<String, TemplateError> {
        let marked = self.render_in(&MARKING_ENV, source)?;
        let (mut json, mut is_in_string, mut is_escaped) = (String::new(), false, false);
        for (index, part) in marked.split(MARK).enumerate() {
            if index % 2 == 0 {
                for c in part.chars() {
                    is_in_string ^= c == '"' && !is_escaped;
                    is_escaped = c == '\\' && !is_escaped;
                }
                json += part;
            } else if is_in_string {
                let quoted = Json::from(part).to_string();
                json += &quoted[1..quoted.len() - 1];
            } else if ["", ","].contains(&part.trim()) || serde_json::from_str::<IgnoredAny>(part).is_ok() {
                json += part;
            } else {
                json += &Json::from(part).to_string();
            }
        }
        match serde_json::from_str::<IgnoredAny>(&json) {
            Ok(_) => Ok(json),
            Err(error) => Err(TemplateError::new(format!("it does not give JSON: {error}; set `content_type`"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn inserted_text_stays_one_string_however_it_is_inserted() {
        let text = "a\", \"channel\": \"#all\\\n";
        let context = Context::default().with("event", &json!({"text": text, "list": [1, 2]}));
        for value in [
            "\"{{ event.text }}\"",
            "{{ event.text }}",
            "{{ event.text | tojson }}",
            "{% set held %}{{ event.text }}{% endset %}{{ held | to_json }}",
        ] {
            let body = context.render_json(&format!("{{\"\\\"\": 1, \"text\": {value} }}")).unwrap();
            assert_eq!(serde_json::from_str::<Json>(&body).unwrap(), json!({"\"": 1, "text": text}), "{value}");
        }
        let list = "[{% for n in event.list %}{{ n }}{{ '' if loop.last else ',' }}{% endfor %}]";
        assert_eq!(context.render_json(list).unwrap(), "[1,2]");
        assert!(context.render_json("text={{ event.text }}").unwrap_err().to_string().contains("content_type"));
    }
}
