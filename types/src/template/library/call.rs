//! Binds a call's arguments to their names, converts them, and charges for the call.

use std::borrow::Cow;
use std::slice::from_ref;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use crate::admission::clipped;
use crate::limits::{MAX_TEMPLATE_ITEMS, MAX_TEMPLATE_VALUE_BYTES};
use crate::template::weight::{self, Purpose, Size};
use crate::template::{MAX_INDENT, check_defined, compare, inserted_text, truth, usage};

/// The work of making one value, and the bytes that are read letter by letter, or kept, for one unit of work. At these
/// rates, all the work that a template may do fills less than 100 MiB.
const WORK_PER_VALUE: u64 = 4;
pub const BYTES_PER_WORK: usize = 8;
/// The work of making a map, whose first node has room for eleven entries.
pub const WORK_PER_MAP: u64 = 600 / BYTES_PER_WORK as u64;

pub type Outcome = Result<Value, Error>;

pub struct Function {
    pub name: &'static str,
    /// The names of its parameters after the value, with spaces between them. A `*` takes any further positional
    /// arguments, so that the names after it can only be keywords. A `**` takes any other keywords.
    parameters: &'static str,
    /// It passes values on without going through them, so they may be large or undefined.
    is_shallow: bool,
    run: fn(&Call) -> Outcome,
}

pub struct Call<'a, 't, 'e> {
    state: &'a State<'t, 'e>,
    /// What the filter or test is applied to, or the method is called on.
    pub value: &'a Value,
    /// The arguments as they were given.
    pub arguments: &'a [Value],
    /// The positional arguments that `*` took.
    pub rest: &'a [Value],
    named: Vec<(&'static str, Value)>,
    /// The value and the arguments together. It is zero for a shallow function.
    pub size: Size,
}

/// Text that cannot grow past the limit on a value.
#[derive(Default)]
pub struct Buffer(String);

pub const fn function(name: &'static str, parameters: &'static str, run: fn(&Call) -> Outcome) -> Function {
    Function { name, parameters, is_shallow: false, run }
}

pub const fn shallow(name: &'static str, parameters: &'static str, run: fn(&Call) -> Outcome) -> Function {
    Function { name, parameters, is_shallow: true, run }
}

impl Function {
    pub fn call(&self, state: &State, value: &Value, arguments: &[Value]) -> Outcome {
        usage::charge_work(state, WORK_PER_VALUE * (1 + arguments.len() as u64))?;
        let mut size = Size::default();
        if !self.is_shallow {
            let operands = [from_ref(value), arguments].concat();
            size = weight::charge_traversal(state, &operands, Purpose::Operand)?;
            usage::charge_work(state, (size.values + size.bytes / BYTES_PER_WORK) as u64)?;
            operands.iter().try_for_each(check_defined)?;
        }
        let mut call = Call { state, value, arguments, rest: &[], named: Vec::new(), size };
        self.bind(&mut call)?;
        let result = (self.run)(&call)?;
        if !self.is_shallow {
            let made = weight::charge_traversal(state, from_ref(&result), Purpose::Built)?;
            call.charge(WORK_PER_VALUE * made.values as u64 + (made.bytes / BYTES_PER_WORK) as u64)?;
        }
        Ok(result)
    }

    fn bind(&self, call: &mut Call) -> Result<(), Error> {
        let name = self.name;
        let (positional, keywords) = match call.arguments.split_last() {
            Some((last, others)) if last.is_kwargs() => (others, Some(last)),
            _ => (call.arguments, None),
        };
        let parameters = || self.parameters.split_whitespace();
        let leading = parameters().take_while(|parameter| !parameter.starts_with('*'));
        call.named.extend(leading.zip(positional.iter().cloned()));
        call.rest = &positional[call.named.len()..];
        if !call.rest.is_empty() && !parameters().any(|parameter| parameter == "*") {
            return Err(invalid(format!("`{name}` is given too many arguments")));
        }
        let Some(keywords) = keywords.filter(|_| !self.parameters.ends_with("**")) else { return Ok(()) };
        for key in keywords.try_iter()? {
            let word = key.as_str().unwrap_or_default();
            let Some(parameter) = parameters().find(|parameter| *parameter == word) else {
                return Err(invalid(format!("`{name}` has no argument `{}`", clipped(word, 40))));
            };
            if call.raw(parameter).is_some() {
                return Err(invalid(format!("`{name}` is given `{parameter}` twice")));
            }
            call.named.push((parameter, keywords.get_item(&key)?));
        }
        Ok(())
    }
}

impl Call<'_, '_, '_> {
    /// Charges for work that is about to be done.
    pub fn charge(&self, work: u64) -> Result<(), Error> {
        usage::charge_work(self.state, work)
    }

    /// Charges for putting the operands' parts in order, or looking each up among the others.
    pub fn charge_sorting(&self) -> Result<(), Error> {
        self.charge(self.size.work() * u64::from(self.size.values.max(1).ilog2()))
    }

    /// Charges for going through a value that a shallow function does look at.
    pub fn traverse(&self, value: &Value) -> Result<Size, Error> {
        weight::charge_traversal(self.state, from_ref(value), Purpose::Operand)
    }

    pub fn holds(&self, value: &Value) -> Result<bool, Error> {
        truth::decide(self.state, value)
    }

    /// What `part in whole` gives.
    pub fn contains(&self, whole: &Value, part: &Value) -> Outcome {
        compare::contains(self.state, whole, part).map(Value::from)
    }

    /// The value as text.
    pub fn input(&self) -> Result<Cow<'_, str>, Error> {
        text_of(self.value)
    }

    /// An argument, even if it is `none`.
    pub fn raw(&self, name: &str) -> Option<&Value> {
        self.named.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// An optional argument, for which `none` stands for the default.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.raw(name).filter(|value| !value.is_none())
    }

    pub fn required(&self, name: &str) -> Result<&Value, Error> {
        self.raw(name).ok_or_else(|| invalid(format!("the argument `{name}` is missing")))
    }

    pub fn text(&self, name: &str) -> Result<Cow<'_, str>, Error> {
        text_of(self.required(name)?)
    }

    pub fn text_or<'s>(&'s self, name: &str, default: &'s str) -> Result<Cow<'s, str>, Error> {
        self.get(name).map_or(Ok(default.into()), text_of)
    }

    /// Like each conversion here, it may go through the whole argument, which is paid for once. So call it before a loop.
    pub fn flag_or(&self, name: &str, default: bool) -> bool {
        self.get(name).map_or(default, truth::is_true)
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>, Error> {
        self.get(name).map(integer_of).transpose()
    }

    /// A width or a count. One below zero is taken for zero.
    pub fn count_or(&self, name: &str, default: usize) -> Result<usize, Error> {
        Ok(self.integer(name)?.map_or(default, |count| usize::try_from(count).unwrap_or(0)))
    }

    /// The most times that something is to be done. One below zero means that there is no limit.
    pub fn limit(&self, name: &str) -> Result<usize, Error> {
        Ok(self.integer(name)?.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX))
    }

    pub fn indent(&self) -> Result<Option<usize>, Error> {
        match self.get("indent").map(|_| self.count_or("indent", 0)).transpose()? {
            Some(width) if width > MAX_INDENT => Err(invalid(format!("the limit of an indent is {MAX_INDENT}"))),
            width => Ok(width),
        }
    }
}

impl Buffer {
    pub fn push(&mut self, text: &str) -> Result<(), Error> {
        self.repeat(text, 1)
    }

    pub fn repeat(&mut self, text: &str, times: usize) -> Result<(), Error> {
        check_length(self.0.len().saturating_add(text.len().saturating_mul(times)))?;
        self.0.extend(std::iter::repeat_n(text, if text.is_empty() { 0 } else { times }));
        Ok(())
    }

    pub fn finish(self) -> Outcome {
        Ok(self.0.into())
    }
}

pub fn invalid(problem: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem)
}

/// Refuses to make a text of this many bytes, if that is too many.
pub fn check_length(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_TEMPLATE_VALUE_BYTES {
        return Err(invalid(format!("a value is larger than the limit of {MAX_TEMPLATE_VALUE_BYTES} bytes")));
    }
    Ok(())
}

/// Refuses to make a list of this many items, if that is too many.
pub fn check_count(items: usize) -> Result<(), Error> {
    if items > MAX_TEMPLATE_ITEMS {
        return Err(invalid(format!("a list is longer than the limit of {MAX_TEMPLATE_ITEMS} items")));
    }
    Ok(())
}

/// Collects a list, and stops at the limit.
pub fn list<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Outcome {
    let items = Vec::from_iter(items.into_iter().take(MAX_TEMPLATE_ITEMS + 1).map(Into::<Value>::into));
    check_count(items.len()).map(|()| items.into())
}

/// A text, or a number or boolean as it would be inserted.
pub fn text_of(value: &Value) -> Result<Cow<'_, str>, Error> {
    match (value.as_str(), value.kind()) {
        (Some(text), _) => Ok(text.into()),
        (None, ValueKind::Number | ValueKind::Bool) => inserted_text(value).map(Cow::Owned),
        _ => Err(mismatch("text", value)),
    }
}

/// Outputs, labels and facts are text, so text that spells a number counts as one.
pub fn number_of(value: &Value) -> Result<f64, Error> {
    let number = text_of(value).ok().and_then(|text| text.trim().parse::<f64>().ok());
    number.filter(|number| number.is_finite()).ok_or_else(|| mismatch("a number", value))
}

pub fn integer_of(value: &Value) -> Result<i64, Error> {
    let spelt = value.as_str().and_then(|text| text.trim().parse().ok());
    spelt.or(value.as_i64()).ok_or_else(|| mismatch("a whole number", value))
}

pub fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// The items of a list, or the keys of a map. Text is refused, since going through its letters is rarely what was
/// meant.
pub fn items_of(value: &Value) -> Result<Vec<Value>, Error> {
    if is_list(value) || value.kind() == ValueKind::Map {
        Ok(value.try_iter()?.collect())
    } else {
        Err(mismatch("a list", value))
    }
}

pub fn entries_of(value: &Value) -> Result<Vec<(Value, Value)>, Error> {
    let pairs = value.as_object().filter(|_| value.kind() == ValueKind::Map).and_then(|map| map.try_iter_pairs());
    pairs.map(Iterator::collect).ok_or_else(|| mismatch("a map", value))
}

pub fn mismatch(wanted: &str, found: &Value) -> Error {
    let found = match found.kind() {
        ValueKind::Undefined => return ErrorKind::UndefinedError.into(),
        ValueKind::None => "null".to_owned(),
        ValueKind::String => format!("the text {:?}", clipped(found.as_str().unwrap_or_default(), 40)),
        ValueKind::Seq | ValueKind::Iterable => "a list".to_owned(),
        kind => format!("a {kind}"),
    };
    invalid(format!("expected {wanted}, but found {found}"))
}
