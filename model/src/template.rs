//! Expands templates. Each is expanded once, and what it inserts is never expanded again.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, Value, filters};
use serde_json::Value as Json;

use crate::admission::clipped;
use crate::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_FUEL};

/// Every name that a template may start from, somewhere.
pub const NAMES: [&str; 6] = ["inputs", "item", "event", "host", "run", "steps"];

static TEXT: LazyLock<Environment<'static>> = LazyLock::new(|| environment(|_| Ok(())));
/// For targets, where an event's text may give a name and nothing more.
static NAME: LazyLock<Environment<'static>> = LazyLock::new(|| {
    environment(|text| {
        let plain = !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
        let refusal = || format!("{:?} is not a plain name, and an event may not widen a target", clipped(text, 60));
        if plain && !text.eq_ignore_ascii_case("all") {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::InvalidOperation, refusal()))
        }
    })
});

/// Why a template cannot be expanded, for a person.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct TemplateError(String);

/// The values that templates see.
#[derive(Clone, Debug, Default)]
pub struct Context(BTreeMap<&'static str, Value>);

impl Context {
    pub fn with(mut self, name: &'static str, value: &Json) -> Context {
        self.0.insert(name, Value::from(Serde(value)));
        self
    }

    /// Leaves the name undefined if the text is not JSON, as empty text is not.
    pub fn with_json(self, name: &'static str, text: &str) -> Context {
        match serde_json::from_str(text) {
            Ok(value) => self.with(name, &value),
            Err(_) => self,
        }
    }

    /// Adds `inputs`, each of which is JSON text.
    pub fn with_inputs(self, inputs: &BTreeMap<String, String>) -> Context {
        let inputs = inputs.iter().map(|(name, text)| (name.clone(), serde_json::from_str(text).unwrap_or(Json::Null)));
        self.with("inputs", &Json::Object(inputs.collect()))
    }

    pub fn render(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TEXT, source)
    }

    /// Where there is an event, each inserted value must be a plain name.
    pub fn render_target(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(if self.0.contains_key("event") { &NAME } else { &TEXT }, source)
    }

    /// The value of an expression, which may stand inside `{{ }}`.
    pub fn evaluate(&self, source: &str) -> Result<Json, TemplateError> {
        serde_json::to_value(self.value_of(source)?).map_err(|error| TemplateError(error.to_string()))
    }

    pub fn holds(&self, source: &str) -> Result<bool, TemplateError> {
        // Inputs and outputs arrive as text, and nobody means `false` or `no` to be true.
        let denies = |text: &str| ["false", "no", "off", "0"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        self.value_of(source).map(|value| value.is_true() && !value.as_str().is_some_and(denies))
    }

    fn value_of(&self, source: &str) -> Result<Value, TemplateError> {
        let source = bare(source);
        let value = TEXT.compile_expression(source).and_then(|expression| expression.eval(self.0.clone()));
        match value.map_err(|error| explain(&error, source))? {
            value if check_defined(&value).is_err() => {
                Err(TemplateError(format!("`{}` is undefined", clipped(source, 120))))
            }
            value => Ok(value),
        }
    }

    fn render_in(&self, environment: &Environment<'_>, source: &str) -> Result<String, TemplateError> {
        if !is_template(source) {
            return Ok(source.to_owned());
        }
        let mut text = Bounded(Vec::new());
        let rendered = environment
            .template_from_str(source)
            .and_then(|template| template.render_captured_to(self.0.clone(), &mut text).map(drop));
        rendered.map_err(|error| explain(&error, source))?;
        Ok(String::from_utf8_lossy(&text.0).into_owned())
    }
}

/// Text with neither of these is left alone, so that `${#list}` is not taken for the start of a comment.
pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Checks a template's syntax and that it starts only from `allowed` names. Returns the paths that it reads.
pub fn check(source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
    if !is_template(source) {
        return Ok(Vec::new());
    }
    let template = TEXT.template_from_str(source).map_err(|error| explain(&error, source))?;
    check_paths(template.undeclared_variables(true), allowed)
}

/// The same for an expression.
pub fn check_condition(source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
    let expression = TEXT.compile_expression(bare(source)).map_err(|error| explain(&error, bare(source)))?;
    check_paths(expression.undeclared_variables(true), allowed)
}

/// The first of our names that stands inside `{{ }}` in text that is not a template.
pub fn stray_name(text: &str) -> Option<&'static str> {
    text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)).find_map(|inside| {
        let mut words = inside.split(|c: char| !c.is_alphanumeric() && !"._$\"'".contains(c));
        words.find_map(|word| NAMES.into_iter().find(|name| word.split('.').next() == Some(name)))
    })
}

fn check_paths(paths: HashSet<String>, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
    let mut paths = Vec::from_iter(paths);
    paths.sort();
    for root in paths.iter().filter_map(|path| path.split('.').next()) {
        if !allowed.contains(&root) && !TEXT.globals().any(|(global, _)| global == root) {
            let why = if NAMES.contains(&root) { "has no value here" } else { "is undefined" };
            return Err(TemplateError(format!(
                "`{}` {why}; this text can use {}",
                clipped(root, 60),
                allowed.join(", ")
            )));
        }
    }
    Ok(paths)
}

fn environment(vet: fn(&str) -> Result<(), Error>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_debug(true);
    environment.set_fuel(Some(MAX_TEMPLATE_FUEL));
    environment.set_recursion_limit(50);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).trim_blocks(true).build();
    environment.set_syntax(syntax.unwrap_or_default());
    environment.add_filter("tojson", |state: &mut State, value: &Value, indent: Option<Value>, options: Kwargs| {
        // Only the built-in filters can charge fuel by size.
        state.apply_filter("pprint", std::slice::from_ref(value))?;
        check_defined(value).and_then(|()| filters::tojson(value, indent, options))
    });
    // These would take an undefined value for empty text or for zero, even in strict mode.
    environment.add_filter("lax_join", filters::join);
    environment.add_filter("lax_int", filters::int);
    environment.add_filter("lax_float", filters::float);
    environment.add_filter("lax_sum", filters::sum);
    for (name, lax) in [("join", "lax_join"), ("int", "lax_int"), ("float", "lax_float"), ("sum", "lax_sum")] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            let result = state.apply_filter(lax, &arguments)?;
            arguments.first().map_or(Ok(()), check_defined).map(|()| result)
        });
    }
    environment.set_formatter(move |out: &mut Output, _, value| {
        check_defined(value)?;
        let text = match value.kind() {
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::None => "null".to_owned(),
            ValueKind::Seq | ValueKind::Map => serde_json::to_string(value).unwrap_or_default(),
            _ => value.to_string(),
        };
        vet(&text)?;
        Ok(out.write_str(&text)?)
    });
    environment
}

/// JSON has no undefined, and would pass a missing field off as null.
fn check_defined(value: &Value) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        ValueKind::Seq => value.try_iter()?.try_for_each(|item| check_defined(&item)),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| check_defined(&value.get_item(&key)?)),
        _ => Ok(()),
    }
}

fn bare(source: &str) -> &str {
    let source = source.trim();
    source
        .strip_prefix("{{")
        .and_then(|rest| rest.strip_suffix("}}"))
        .filter(|inner| !inner.contains("{{"))
        .unwrap_or(source)
        .trim()
}

fn explain(error: &Error, source: &str) -> TemplateError {
    let line = error
        .line()
        .filter(|_| source.trim_end().contains('\n'))
        .map(|line| format!(" on line {line}"))
        .unwrap_or_default();
    // The whole tag around the fault says more than the one token at which it was noticed.
    let start = error
        .range()
        .and_then(|range| source.get(..range.start))
        .and_then(|before| before.rfind("{{").max(before.rfind("{%")));
    let rest = &source[start.unwrap_or(0)..];
    let tag = clipped(
        &rest[..["}}", "%}"].iter().filter_map(|end| rest.find(end)).min().map_or(rest.len(), |end| end + 2)],
        120,
    );
    let cause = match error.kind() {
        ErrorKind::UndefinedError => "a value is undefined".to_owned(),
        ErrorKind::OutOfFuel => format!("the template takes more than the limit of {MAX_TEMPLATE_FUEL} operations"),
        ErrorKind::WriteFailure => format!("the template gives more than the limit of {MAX_RUN_BYTES} bytes"),
        kind => error.detail().map_or_else(|| kind.to_string(), |detail| clipped(detail, 200)),
    };
    TemplateError(format!("{cause}{line}, in `{tag}`"))
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RUN_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn event(data: Json) -> Context {
        Context::default().with("event", &json!({ "data": data }))
    }

    #[test]
    fn inserted_text_is_not_expanded_again() {
        let text = "{{ event }} {% if %} \"'$(id)\n";
        assert_eq!(event(json!(text)).render("{{ event.data }}\n").unwrap(), format!("{text}\n"));
    }

    #[test]
    fn values_that_are_not_text_are_written_as_json() {
        assert_eq!(
            event(json!([true, null, "a"])).render("{{ event.data[0] }} {{ event.data }}").unwrap(),
            r#"true [true,null,"a"]"#
        );
    }

    #[test]
    fn a_missing_field_is_named() {
        for source in [
            "a {{ event.data.hots }} b",
            "{{ event.data.hots | tojson }}",
            "{{ [event.data.hots] }}",
            "{{ {'a': [event.data.hots]} | tojson }}",
            "{{ [event.data.hots] | join }}",
            "{{ [event.data.hots] | sum }}",
            "{{ event.data.hots | float }}",
            "{{ event.data.hots | string }}",
            "{{ event.data.hots | int }}",
            "{{ event.data.hots | upper }}",
            "{{ event.data.hots | length }}",
            "{{ event.data.hots ~ 'x' }}",
        ] {
            let error = event(json!({})).render(source).expect_err(source).to_string();
            assert!(error.contains("undefined") && error.contains("event.data.hots"), "{source}: {error}");
        }
        assert!(event(json!({})).holds("event.data.hots").is_err());
        let names = event(json!([{"name": "a"}, {"name": "b"}]));
        assert_eq!(names.render("{{ event.data | map(attribute='name') | join(',') }}").unwrap(), "a,b");
        assert_eq!(names.render("{{ event.data | join('+', attribute='name') }}").unwrap(), "a+b");
        assert!(names.render("{{ event.data | map(attribute='nmae') | join }}").is_err());
        assert_eq!(event(json!({})).render("{{ event.data.hots | default('x') }}").unwrap(), "x");
    }

    #[test]
    fn an_event_cannot_widen_a_target() {
        assert_eq!(event(json!("db-1")).render_target("{{ event.data }}").unwrap(), "db-1");
        for wide in ["all", "ALL", "*", "a,b", "!a", "role=db", ""] {
            assert!(event(json!(wide)).render_target("{{ event.data }}").is_err(), "{wide}");
        }
    }

    #[test]
    fn cost_and_size_are_limited() {
        let loops = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(Context::default().render(loops).unwrap_err().to_string().contains("limit"));
        assert!(
            Context::default()
                .render("{% for a in range(99) %}{{ 'x' * 10000 }}{% endfor %}")
                .unwrap_err()
                .to_string()
                .contains("limit")
        );
    }

    #[test]
    fn only_our_names_are_noticed_in_shell_text() {
        assert_eq!(stray_name("docker ps --format '{{.Names}} {{ .host }} {{json .run}}'"), None);
        assert_eq!(stray_name("echo {{ inputs.version }}"), Some("inputs"));
        assert_eq!(stray_name("echo {{item|upper}}"), Some("item"));
    }
}
