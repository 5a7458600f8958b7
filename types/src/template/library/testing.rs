//! Tests of lists, truth, paths and the results of steps.

use std::collections::BTreeSet;

use minijinja::value::ValueKind;
use minijinja::{ErrorKind, Value};

use super::call::{Call, Function, Outcome, function, items_of, mismatch, shallow};
use crate::JobState;
use crate::template::truth::is_true;

pub const TESTS: &[Function] = &[
    function("abs", "", |call| Ok(call.input()?.starts_with('/').into())),
    function("all", "", |call| Ok(items_of(call.value)?.iter().all(is_true).into())),
    function("any", "", |call| Ok(items_of(call.value)?.iter().any(is_true).into())),
    shallow("callable", "", |call| Ok(is_callable(call.value).into())),
    shallow("changed", "", |call| Ok(call.holds(&result_field(call, "changed")?)?.into())),
    function("contains", "value", |call| call.contains(call.value, call.required("value")?)),
    shallow("failed", "", |call| has_state(call, JobState::is_failure)),
    shallow("falsy", "convert_bool", |call| Ok((!truthy(call)?.is_true()).into())),
    function("issubset", "b", |call| includes(call, call.required("b")?, call.value)),
    function("issuperset", "b", |call| includes(call, call.value, call.required("b")?)),
    shallow("skipped", "", |call| has_state(call, |state| state == JobState::Skipped)),
    function("subset", "b", |call| includes(call, call.required("b")?, call.value)),
    shallow("succeeded", "", |call| has_state(call, |state| !state.is_failure())),
    shallow("success", "", |call| has_state(call, |state| !state.is_failure())),
    function("superset", "b", |call| includes(call, call.value, call.required("b")?)),
    shallow("truthy", "convert_bool", truthy),
];

/// Whether a value is a macro or a function. The engine keeps those types private, so this goes by their names.
pub fn is_callable(value: &Value) -> bool {
    value
        .as_object()
        .is_some_and(|object| ["::Macro", "::BoxedFunction"].iter().any(|name| object.type_name().ends_with(name)))
}

fn truthy(call: &Call) -> Outcome {
    if call.value.is_undefined() { Err(ErrorKind::UndefinedError.into()) } else { Ok(call.holds(call.value)?.into()) }
}

fn includes(call: &Call, whole: &Value, part: &Value) -> Outcome {
    call.charge_sorting()?;
    let whole = items_of(whole)?;
    let whole = BTreeSet::from_iter(&whole);
    Ok(items_of(part)?.iter().all(|item| whole.contains(item)).into())
}

fn result_field(call: &Call, name: &str) -> Outcome {
    let field = if call.value.kind() == ValueKind::Map { call.value.get_attr(name)? } else { Value::UNDEFINED };
    if field.is_undefined() { Err(mismatch("a step's result, such as steps.build", call.value)) } else { Ok(field) }
}

fn has_state(call: &Call, is_wanted: fn(JobState) -> bool) -> Outcome {
    let word = result_field(call, "state")?;
    let state = JobState::ALL.iter().find(|state| word.as_str() == Some(state.as_str()));
    state.map(|state| is_wanted(*state).into()).ok_or_else(|| mismatch("the state of a job", &word))
}
