//! Sets up the engine, minijinja, with our checks and filters. Each way of inserting a value has an environment.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, Value, filters};

use super::trust::trace;
use super::weight::{self, Purpose};
use super::{compare, library, namespace, price, probe, target, truth, usage};
use crate::admission::clipped;

pub(super) const MAX_INDENT: usize = 16;

pub(super) static TEXT_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(inserted_text));
pub(super) static TARGET_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(target::write_any));
pub(super) static RULE_TARGET_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(target::write_names));
pub(super) static TAG_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(target::write_literal));

/// The environment for the `dest` of a sync with `delete`. An empty value or `..` would make the sync prune a directory
/// above the intended one, so both are refused.
pub(super) static PRUNED_PATH_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| {
    environment(|value| {
        let text = inserted_text(value)?;
        let parts = || text.split('/').map(str::trim);
        if parts().any(|part| !["", "."].contains(&part)) && !parts().any(|part| part == "..") {
            return Ok(text);
        }
        let refusal = format!("{:?} in `dest` could make `delete` prune a directory above", clipped(&text, 60));
        Err(Error::new(ErrorKind::InvalidOperation, refusal))
    })
});

/// Builds an engine with all our checks. `write` makes the text that a `{{ }}` inserts for a value.
pub(super) fn environment(write: fn(&Value) -> Result<String, Error>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    // In debug mode the engine describes the variables at each error, which takes quadratic time. Errors still have
    // their place in the source with that mode off.
    environment.set_debug(false);
    environment.set_fuel(Some(usage::ENGINE_FUEL));
    environment.set_recursion_limit(50);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).trim_blocks(true).build();
    environment.set_syntax(syntax.unwrap_or_default());
    // `debug()` prints every variable at once and costs no fuel, so templates may not call it.
    environment.remove_global("debug");
    compare::install(&mut environment);
    library::install(&mut environment);
    namespace::install(&mut environment);
    price::install(&mut environment);
    probe::install(&mut environment);
    trace::install(&mut environment);
    truth::install(&mut environment);
    weight::install(&mut environment);
    environment.add_filter("tojson", |state: &mut State, value: &Value, indent: Option<Value>, options: Kwargs| {
        let width = indent.clone().or(options.peek("indent")?).and_then(|width| width.as_usize());
        if width > Some(MAX_INDENT) {
            return Err(Error::new(ErrorKind::InvalidOperation, format!("the limit of an indent is {MAX_INDENT}")));
        }
        // The public `tojson` charges no fuel for its output, and only built-in filters can charge by size. `pprint`
        // gives text of a similar size, so it is run first for its charge.
        state.apply_filter("pprint", std::slice::from_ref(value))?;
        check_defined(value)?;
        filters::tojson(value, indent, options)
    });
    // Even in strict mode, these built-ins take an undefined value for empty text or zero, which would hide a misspelt
    // field. Each is kept under a `lax_` name, and wrapped in a filter that refuses such a value.
    environment.add_filter("lax_join", filters::join);
    environment.add_filter("lax_int", filters::int);
    environment.add_filter("lax_float", filters::float);
    environment.add_filter("lax_sum", filters::sum);
    for (name, lax) in [("join", "lax_join"), ("int", "lax_int"), ("float", "lax_float"), ("sum", "lax_sum")] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            let result = state.apply_filter(lax, &arguments)?;
            if let Some(value) = arguments.first() {
                check_defined(value)?;
            }
            Ok(result)
        });
    }
    environment.set_formatter(move |out: &mut Output, state, value| {
        if value.as_object().is_some() {
            weight::charge_traversal(state, std::slice::from_ref(value), Purpose::Operand)?;
        }
        Ok(out.write_str(&write(value)?)?)
    });
    environment
}

/// The text that a `{{ }}` gives for a value.
pub(super) fn inserted_text(value: &Value) -> Result<String, Error> {
    check_defined(value)?;
    Ok(match value.kind() {
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::None => "null".to_owned(),
        ValueKind::Seq | ValueKind::Map => serde_json::to_string(value).unwrap_or_default(),
        _ => value.to_string(),
    })
}

/// Refuses a value with an undefined part. JSON would write that part as null, which would hide a missing field.
pub(super) fn check_defined(value: &Value) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        ValueKind::Seq => value.try_iter()?.try_for_each(|item| check_defined(&item)),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| check_defined(&value.get_item(&key)?)),
        _ => Ok(()),
    }
}
