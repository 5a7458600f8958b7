//! Compares values by what they say. Outputs, labels and facts are text, and minijinja puts all text above any number.

use std::cmp::Ordering;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value, tests};

use super::weight::{self, Purpose, charge};
use crate::admission::clipped;

/// A filter that no template can name, for the first links of `a < b < c`. It gives the answer and `b`.
pub const CHAINED: &str = "<chained>";

const TESTS: [&str; 16] =
    ["eq", "equalto", "==", "ne", "!=", "lt", "lessthan", "<", "le", "<=", "gt", "greaterthan", ">", "ge", ">=", "in"];

pub fn install(environment: &mut Environment<'_>) {
    for name in TESTS {
        environment.add_test(name, move |state: &State, left: &Value, right: &Value| compare(state, name, left, right));
    }
    environment.add_filter(CHAINED, |state: &State, left: Value, right: Value, name: &str| {
        compare(state, name, &left, &right).map(|holds| Value::from(vec![holds.into(), right]))
    });
}

fn compare(state: &State, name: &str, left: &Value, right: &Value) -> Result<bool, Error> {
    if left.is_undefined() || right.is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    match name {
        "in" => return contains(state, right, left),
        "notin" => return contains(state, right, left).map(|found| !found),
        _ => [left, right].into_iter().try_for_each(|value| read(state, value))?,
    }
    Ok(match name {
        "eq" | "equalto" | "==" => equal(left, right),
        "ne" | "!=" => !equal(left, right),
        "lt" | "lessthan" | "<" => order(left, right)?.is_lt(),
        "le" | "lte" | "<=" => order(left, right)?.is_le(),
        "gt" | "greaterthan" | ">" => order(left, right)?.is_gt(),
        "ge" | "gte" | ">=" => order(left, right)?.is_ge(),
        _ => return Err(ErrorKind::UnknownTest.into()),
    })
}

/// Charges for going through a value once.
fn read(state: &State, value: &Value) -> Result<(), Error> {
    state.consume_fuel(value.as_str().map_or(0, |text| text.len() as u64 / 64))?;
    charge(state, value, 0)
}

fn contains(state: &State, whole: &Value, part: &Value) -> Result<bool, Error> {
    match whole.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            for item in whole.try_iter()? {
                state.consume_fuel(1)?;
                if compare(state, "eq", part, &item)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        ValueKind::String | ValueKind::Map => {
            weight::read(state, std::slice::from_ref(part), Purpose::Operand)?;
            tests::is_in(state, part, whole)
        }
        _ => Err(Error::new(ErrorKind::InvalidOperation, format!("`in` cannot look inside {}", describe(whole)))),
    }
}

/// Two texts are equal only letter for letter, so that version 1.10 is not 1.1.
fn equal(left: &Value, right: &Value) -> bool {
    let says = |text: &Value, other: &Value| match (text.as_str(), other.kind()) {
        (Some(_), ValueKind::Number) => number(text).is_some_and(|number| number == *other),
        (Some(text), ValueKind::Bool) => text.trim().eq_ignore_ascii_case(&other.is_true().to_string()),
        _ => false,
    };
    left == right || says(left, right) || says(right, left)
}

fn order(left: &Value, right: &Value) -> Result<Ordering, Error> {
    match (number(left), number(right)) {
        (Some(left), Some(right)) => Ok(left.cmp(&right)),
        _ if left.kind() == right.kind() && !left.is_none() => Ok(left.cmp(right)),
        _ => {
            let (left, right) = (describe(left), describe(right));
            let remedy = "test for it first, or make it a number with `| int` or `| float`";
            Err(Error::new(ErrorKind::InvalidOperation, format!("cannot compare {left} with {right}; {remedy}")))
        }
    }
}

fn number(value: &Value) -> Option<Value> {
    let Some(text) = value.as_str().map(str::trim) else { return value.is_number().then(|| value.clone()) };
    let fraction = || text.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from);
    text.parse::<i128>().ok().map(Value::from).or_else(fraction)
}

fn describe(value: &Value) -> String {
    match value.kind() {
        ValueKind::None => "null".to_owned(),
        ValueKind::String => format!("the text {:?}", clipped(value.as_str().unwrap_or_default(), 40)),
        ValueKind::Number => format!("the number {value}"),
        kind => format!("a {kind}"),
    }
}
