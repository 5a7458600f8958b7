//! Expands templates. Each is expanded once, and what it inserts is never expanded again.

mod compare;
mod meter;
mod program;
mod weight;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, Value, filters};
use serde_json::Value as Json;

pub use self::meter::Meter;
use self::program::{Outcome, Program};
use crate::admission::clipped;
use crate::contain;
use crate::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_FUEL, MAX_TEMPLATES_FUEL};

/// Every name that a template may start from, somewhere.
pub const NAMES: [&str; 6] = ["inputs", "item", "event", "host", "run", "steps"];

const MAX_INDENT: usize = 16;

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

/// For a directory that is pruned, where a value that names nothing would mean the directory above.
static PRUNED: LazyLock<Environment<'static>> = LazyLock::new(|| {
    environment(|text| {
        let parts = || text.split('/').map(str::trim);
        if parts().any(|part| !["", "."].contains(&part)) && !parts().any(|part| part == "..") {
            return Ok(());
        }
        let refusal = format!("{:?} in `dest` could make `delete` prune a directory above", clipped(text, 60));
        Err(Error::new(ErrorKind::InvalidOperation, refusal))
    })
});

/// Why a template cannot be expanded, for a person.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct TemplateError(String);

/// The values that templates see.
#[derive(Clone, Debug, Default)]
pub struct Context {
    values: BTreeMap<&'static str, Value>,
    /// The operations of every template that has seen them.
    spent: Arc<AtomicU64>,
    meter: Meter,
}

impl Context {
    pub fn new(meter: &Meter) -> Context {
        Context { meter: meter.clone(), ..Default::default() }
    }

    pub fn with(mut self, name: &'static str, value: &Json) -> Context {
        self.values.insert(name, Value::from(Serde(value)));
        self
    }

    /// Leaves the name undefined if the text is not JSON, as empty text is not.
    pub fn with_json(self, name: &'static str, text: &str) -> Context {
        self.meter.charge_json(text.len());
        match serde_json::from_str(text) {
            Ok(value) => self.with(name, &value),
            Err(_) => self,
        }
    }

    /// Adds `inputs`, each of which is JSON text.
    pub fn with_inputs(self, inputs: &BTreeMap<String, String>) -> Context {
        self.meter.charge_json(inputs.values().map(String::len).sum());
        let inputs = inputs.iter().map(|(name, text)| (name.clone(), serde_json::from_str(text).unwrap_or(Json::Null)));
        self.with("inputs", &Json::Object(inputs.collect()))
    }

    pub fn render(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TEXT, source)
    }

    /// Where there is an event, each inserted value must be a plain name.
    pub fn render_target(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(if self.values.contains_key("event") { &NAME } else { &TEXT }, source)
    }

    /// Each inserted value must name something, and may not lead upwards.
    pub(crate) fn render_pruned(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&PRUNED, source)
    }

    /// In a file, a whole comment is enough to make a template.
    pub(crate) fn render_file(&self, source: &str) -> Result<String, TemplateError> {
        let commented = source.split_once("{#").is_some_and(|(_, rest)| rest.contains("#}"));
        if commented { self.expand(&TEXT, source) } else { self.render(source) }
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
        match self.run(|| Program::expression(&TEXT, source), source)?.value.unwrap_or_default() {
            value if check_defined(&value).is_err() => {
                Err(TemplateError(format!("`{}` is undefined", clipped(source, 120))))
            }
            value => Ok(value),
        }
    }

    fn render_in(&self, environment: &Environment<'_>, source: &str) -> Result<String, TemplateError> {
        if is_template(source) { self.expand(environment, source) } else { Ok(source.to_owned()) }
    }

    fn expand(&self, environment: &Environment<'_>, source: &str) -> Result<String, TemplateError> {
        let Outcome { text, .. } = self.run(|| Program::template(environment, source), source)?;
        if text.len() > MAX_RUN_BYTES {
            return Err(explain(&ErrorKind::WriteFailure.into(), source));
        }
        Ok(text)
    }

    fn run<'a>(
        &self,
        program: impl FnOnce() -> Result<Program<'a>, Error>,
        source: &str,
    ) -> Result<Outcome, TemplateError> {
        let outcome = contain::catch(|| program()?.run(self.values.clone().into())).unwrap_or_else(|panic| {
            Err(Error::new(ErrorKind::InvalidOperation, format!("the engine failed: {panic}")))
        });
        self.meter.charge(source.len() as u64 + outcome.as_ref().map_or(MAX_TEMPLATE_FUEL, |outcome| outcome.fuel));
        self.meter.charge_text(outcome.as_ref().map_or(0, |outcome| outcome.text.len()));
        let outcome = outcome.map_err(|error| explain(&error, source))?;
        if self.spent.fetch_add(outcome.fuel, Ordering::Relaxed) + outcome.fuel > MAX_TEMPLATES_FUEL {
            return Err(TemplateError(format!(
                "the templates together take more than the limit of {MAX_TEMPLATES_FUEL} operations"
            )));
        }
        Ok(outcome)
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
    check_names(Program::template(&TEXT, source))?;
    check_paths(template.undeclared_variables(true), allowed)
}

/// The same for an expression.
pub fn check_condition(source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
    let expression = TEXT.compile_expression(bare(source)).map_err(|error| explain(&error, bare(source)))?;
    check_names(Program::expression(&TEXT, bare(source)))?;
    check_paths(expression.undeclared_variables(true), allowed)
}

/// The first of our names that stands inside `{{ }}` in text that is not a template.
pub fn stray_name(text: &str) -> Option<&'static str> {
    text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)).find_map(|inside| {
        let mut words = inside.split(|c: char| !c.is_alphanumeric() && !"._$\"'".contains(c));
        words.find_map(|word| NAMES.into_iter().find(|name| word.split('.').next() == Some(name)))
    })
}

fn check_names(program: Result<Program<'_>, Error>) -> Result<(), TemplateError> {
    let checked = program.and_then(|program| program.check_names());
    checked.map_err(|error| TemplateError(clipped(error.detail().unwrap_or_default(), 200)))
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
    // It prints every variable at once, at no cost in fuel.
    environment.remove_global("debug");
    compare::install(&mut environment);
    weight::install(&mut environment);
    environment.add_filter("tojson", |state: &mut State, value: &Value, indent: Option<Value>, options: Kwargs| {
        let width = indent.clone().or(options.peek("indent")?).and_then(|width| width.as_usize());
        if width > Some(MAX_INDENT) {
            return Err(Error::new(ErrorKind::InvalidOperation, format!("the limit of an indent is {MAX_INDENT}")));
        }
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

#[cfg(test)]
mod tests;
