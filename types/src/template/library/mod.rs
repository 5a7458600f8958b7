//! The filters, tests and methods that the engine lacks: the rest of Jinja's, Ansible's everyday ones, and Python's.
//!
//! Each is a [`Function`] in a table, and every call goes through [`Function::call`]. That charges for going through
//! the arguments once beforehand, and for the result afterwards. So a function whose time and result are in proportion
//! to its arguments needs no charge of its own. Any other must call [`Call::charge`] before it does the work, and build
//! its result in a [`Buffer`](call::Buffer) or with [`list`](call::list), which stop at the limits.

mod call;
mod collections;
mod encoding;
mod html;
mod json;
mod methods;
mod numbers;
mod paths;
mod regex;
mod testing;
mod text;
mod version;
mod yaml;

use std::sync::atomic::{AtomicBool, Ordering};

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use self::call::Function;
pub use self::regex::reset;
use super::callees::Callee;

pub const JOINER: &str = "joiner";

const FILTERS: [&[Function]; 9] = [
    collections::FILTERS,
    encoding::FILTERS,
    html::FILTERS,
    json::FILTERS,
    numbers::FILTERS,
    paths::FILTERS,
    regex::FILTERS,
    text::FILTERS,
    yaml::FILTERS,
];
const TESTS: [&[Function]; 3] = [regex::TESTS, testing::TESTS, version::TESTS];
const METHODS: [&[Function]; 3] = [methods::OF_TEXT, methods::OF_MAPS, methods::OF_LISTS];

pub fn install(environment: &mut Environment<'_>) {
    for filter in FILTERS.into_iter().flatten() {
        environment.add_filter(filter.name, move |state: &State, value: &Value, arguments: Rest<ValueOrKwargs>| {
            filter.call(state, value, &arguments.into_values())
        });
    }
    for test in TESTS.into_iter().flatten() {
        environment.add_test(test.name, move |state: &State, value: &Value, arguments: Rest<ValueOrKwargs>| {
            test.call(state, value, &arguments.into_values()).map(|result| result.is_true())
        });
    }
    environment.set_unknown_method_callback(call_method);
    environment.add_function(JOINER, joiner);
}

pub fn has(callee: &Callee) -> bool {
    let (tables, name): (&[&[Function]], _) = match callee {
        Callee::Filter(name) => (&FILTERS, name),
        Callee::Test(name) => (&TESTS, name),
        Callee::Method(name) => (&METHODS, name),
    };
    tables.iter().copied().flatten().any(|function| function.name == name)
}

/// The name of a filter or test without the collection that Ansible's linter asks for.
pub fn short_name(name: &str) -> &str {
    name.strip_prefix("ansible.builtin.").unwrap_or(name)
}

fn call_method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let table = match value.kind() {
        ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
        ValueKind::String => methods::OF_TEXT,
        // A macro that the template keeps under this name comes first. The engine calls it after this error.
        ValueKind::Map if value.get_attr(name).is_ok_and(|field| testing::is_callable(&field)) => &[],
        ValueKind::Map => methods::OF_MAPS,
        ValueKind::Seq | ValueKind::Iterable => methods::OF_LISTS,
        _ => &[],
    };
    table.iter().find(|method| method.name == name).ok_or(ErrorKind::UnknownMethod)?.call(state, value, arguments)
}

/// Makes a function that gives nothing when it is first called, and the separator from then on.
fn joiner(separator: Option<Value>) -> Result<Value, Error> {
    // The text is shared, because a copy would be neither charged for nor seen by the limit on a value's size.
    let (separator, is_used) = (separator.unwrap_or(", ".into()), AtomicBool::new(false));
    separator.as_str().ok_or_else(|| call::mismatch("text", &separator))?;
    Ok(Value::from_function(move || if is_used.swap(true, Ordering::Relaxed) { separator.clone() } else { "".into() }))
}

#[cfg(test)]
mod tests;
