//! Compares values, converting text that spells a number or a boolean.
//!
//! Outputs, labels and facts are text, and minijinja orders all text above any number, so `"3" > 90` would be true.
//! Every comparison operator and test therefore goes through this module.

use std::cmp::Ordering;

use minijinja::machinery::ast::CompareOpKind;
use minijinja::value::{Object, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, tests};

use super::weight::{self, Purpose, charge_container};
use crate::admission::clipped;

/// The filter for each link but the last of a chain such as `a < b < c`. It returns the result together with `b`, which
/// the next link needs. No template can name it.
pub const CHAINED: &str = "<chained>";

/// The tests that replace the engine's own. `instrument` turns an operator into a call of the first name in its row.
const TESTS: [(Operator, &[&str]); 7] = [
    (Operator::Eq, &["eq", "equalto", "=="]),
    (Operator::Ne, &["ne", "!="]),
    (Operator::Lt, &["lt", "lessthan", "<"]),
    (Operator::Le, &["le", "<="]),
    (Operator::Gt, &["gt", "greaterthan", ">"]),
    (Operator::Ge, &["ge", ">="]),
    (Operator::In, &["in"]),
];

/// A comparison. It is also an engine value, so that a compiled template can pass it to [`CHAINED`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    In,
    NotIn,
}

impl Operator {
    pub const ALL: [Operator; 8] = [
        Operator::Eq,
        Operator::Ne,
        Operator::Lt,
        Operator::Le,
        Operator::Gt,
        Operator::Ge,
        Operator::In,
        Operator::NotIn,
    ];
}

impl From<CompareOpKind> for Operator {
    fn from(kind: CompareOpKind) -> Operator {
        match kind {
            CompareOpKind::Eq => Operator::Eq,
            CompareOpKind::Ne => Operator::Ne,
            CompareOpKind::Lt => Operator::Lt,
            CompareOpKind::Lte => Operator::Le,
            CompareOpKind::Gt => Operator::Gt,
            CompareOpKind::Gte => Operator::Ge,
            CompareOpKind::In => Operator::In,
            CompareOpKind::NotIn => Operator::NotIn,
        }
    }
}

impl Object for Operator {}

pub fn install(environment: &mut Environment<'_>) {
    for (operator, names) in TESTS {
        for name in names {
            environment.add_test(*name, move |state: &State, left: &Value, right: &Value| {
                compare(state, operator, left, right)
            });
        }
    }
    environment.add_filter(CHAINED, |state: &State, left: Value, right: Value, operator: &Operator| {
        compare(state, *operator, &left, &right).map(|holds| Value::from(vec![holds.into(), right]))
    });
}

fn compare(state: &State, operator: Operator, left: &Value, right: &Value) -> Result<bool, Error> {
    if left.is_undefined() || right.is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    // A search charges for each item as it reaches it.
    if !matches!(operator, Operator::In | Operator::NotIn) {
        charge_operand(state, left)?;
        charge_operand(state, right)?;
    }
    Ok(match operator {
        Operator::Eq => equal(left, right),
        Operator::Ne => !equal(left, right),
        Operator::Lt => order(left, right)?.is_lt(),
        Operator::Le => order(left, right)?.is_le(),
        Operator::Gt => order(left, right)?.is_gt(),
        Operator::Ge => order(left, right)?.is_ge(),
        Operator::In => contains(state, right, left)?,
        Operator::NotIn => !contains(state, right, left)?,
    })
}

/// Charges for going through a value once.
fn charge_operand(state: &State, value: &Value) -> Result<(), Error> {
    state.consume_fuel(value.as_str().map_or(0, |text| text.len() as u64 / 64))?;
    charge_container(state, value, 0)
}

pub fn contains(state: &State, whole: &Value, part: &Value) -> Result<bool, Error> {
    match whole.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            for item in whole.try_iter()? {
                state.consume_fuel(1)?;
                if compare(state, Operator::Eq, part, &item)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        ValueKind::String | ValueKind::Map => {
            weight::charge_traversal(state, std::slice::from_ref(part), Purpose::Operand)?;
            tests::is_in(state, part, whole)
        }
        _ => Err(Error::new(ErrorKind::InvalidOperation, format!("`in` cannot look inside {}", describe(whole)))),
    }
}

/// Text equals a number or a boolean that it spells. Two texts are not converted, or version 1.10 would equal 1.1.
fn equal(left: &Value, right: &Value) -> bool {
    let spells = |text: &Value, other: &Value| match (text.as_str(), other.kind()) {
        (Some(_), ValueKind::Number) => number(text).is_some_and(|number| number == *other),
        (Some(text), ValueKind::Bool) => text.trim().eq_ignore_ascii_case(&other.is_true().to_string()),
        _ => false,
    };
    left == right || spells(left, right) || spells(right, left)
}

fn order(left: &Value, right: &Value) -> Result<Ordering, Error> {
    match (number(left), number(right)) {
        (Some(left), Some(right)) => Ok(left.cmp(&right)),
        _ if left.kind() == right.kind() && !left.is_none() => Ok(left.cmp(right)),
        _ => {
            let left = describe(left);
            let right = describe(right);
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
