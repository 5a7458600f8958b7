//! Measures values, and bounds the lists and maps that a template builds.
//!
//! Values share their parts, so twenty operations can build one that takes a million to print, compare or drop.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use minijinja::value::{Enumerator, Object, ObjectExt, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::namespace::Namespace;
use super::usage;
use crate::limits::{MAX_TEMPLATE_OPERAND_BYTES, MAX_TEMPLATE_VALUE_BYTES, MAX_TEMPLATE_VALUE_DEPTH};

/// Filters that check a new value, and a value that goes into a namespace. No template can name them.
pub const BUILT: &str = "<built>";
pub const STORED: &str = "<stored>";
/// The weight that costs one unit of fuel.
const BYTES_PER_FUEL: usize = 64;
/// The bytes of text that count as one value of work when they are searched or copied, and when they are printed.
pub const BYTES_PER_VALUE: usize = 256;
const PRINTED_BYTES_PER_VALUE: usize = 16;
/// The greatest weight of a constant that may be computed while compiling.
const MAX_CONSTANT_WEIGHT: usize = 64;

/// The name of the type of `loop`. The engine keeps that type private, so the name is taken from a real loop.
static LOOP_TYPE: LazyLock<String> = LazyLock::new(|| {
    let mut environment = Environment::empty();
    environment.add_function("type_name", |value: &Value| value.as_object().map(|object| object.type_name()));
    let source = "{% for item in [0] %}{{ type_name(loop) }}{% endfor %}";
    environment.render_str(source, ()).expect("the template is fixed, and valid")
});

/// The measurements of one or more values. A part that is shared is counted each time that it occurs.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// The bytes of all the texts, and for each value one more byte and one for each level of its depth.
    pub weight: usize,
    pub values: usize,
    /// The bytes of its texts and long numbers, and of the longest text.
    pub bytes: usize,
    pub longest: usize,
    /// The part of `bytes` that is in no list or map, and so is never printed with escapes.
    top_level_bytes: usize,
}

/// Why a value is measured, which decides the limit on its size and what it may hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Constant,
    /// An operation is about to go through it.
    Operand,
    Built,
    /// `loop.changed` is about to keep it. If it held the loop, the cycle would never be freed.
    Retained,
}

pub fn install(environment: &mut Environment<'_>) {
    for (name, depth) in [(BUILT, 0), (STORED, 1)] {
        environment.add_filter(name, move |state: &State, value: Value| -> Result<Value, Error> {
            charge_container(state, &value, depth)?;
            // A lazy sequence can wrap another, to a depth that no walk would see, so it is copied into a list.
            Ok(if value.kind() == ValueKind::Iterable { value.try_iter()?.collect() } else { value })
        });
    }
}

/// Refuses a list or map that is too large or deep, and charges fuel for the walk.
pub fn charge_container(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    let mut size = Size::default();
    let weighed = if value.as_object().is_some() { size.add(value, depth, Purpose::Built) } else { Ok(()) };
    usage::note_paid_work(size.values as u64);
    weighed?;
    state.consume_fuel((size.weight / BYTES_PER_FUEL) as u64)?;
    usage::charge_work(state, 0)
}

/// Measures values together, and charges work for going through them once.
pub fn charge_traversal(state: &State, values: &[Value], purpose: Purpose) -> Result<Size, Error> {
    let mut size = Size::default();
    let depth = usize::from(purpose == Purpose::Retained);
    let weighed = values.iter().try_for_each(|value| size.add(value, depth, purpose));
    usage::charge_work(state, size.work())?;
    weighed.map(|()| size)
}

/// The work of indexing or starting to iterate over a value: counting a text's letters, or listing a namespace's names.
pub fn access_work(value: &Value) -> u64 {
    let names = value.downcast_object_ref::<Namespace>().map_or(0, Namespace::len);
    (names + value.as_str().map_or(0, str::len) / BYTES_PER_VALUE) as u64
}

/// Measures a value with no charge. Measuring stops at the limit of an operand, so a larger value is undercounted.
pub fn size_of(value: &Value) -> Size {
    let mut size = Size::default();
    let _ = size.add(value, 0, Purpose::Operand);
    size
}

pub fn is_small(value: &Value) -> bool {
    Size::default().add(value, 0, Purpose::Constant).is_ok()
}

/// Copies a view of other values, such as a slice or a chain, into a value of the same kind that stands alone.
///
/// Views can wrap views, so that reading one that seems empty takes exponential time or overflows the stack.
pub fn materialize(value: &Value) -> Result<Value, Error> {
    let items = value.try_iter()?;
    Ok(Value::from_object(match value.kind() {
        ValueKind::Map => {
            Materialized::Map(items.map(|key| (key.clone(), value.get_item(&key).unwrap_or_default())).collect())
        }
        ValueKind::Seq => Materialized::Items(ObjectRepr::Seq, items.collect()),
        _ => Materialized::Items(ObjectRepr::Iterable, items.collect()),
    }))
}

impl Size {
    pub fn work(&self) -> u64 {
        let printed = (self.bytes - self.top_level_bytes) / PRINTED_BYTES_PER_VALUE;
        (self.values + printed + self.top_level_bytes / BYTES_PER_FUEL) as u64
    }

    fn add(&mut self, value: &Value, depth: usize, purpose: Purpose) -> Result<(), Error> {
        let refuse = |problem: String| Err(Error::new(ErrorKind::InvalidOperation, problem));
        let text = value.as_str().map_or(0, str::len);
        let is_long_number = value.is_number() && value.as_i64().is_none_or(|number| number.unsigned_abs() > 99_999);
        self.weight += 1 + depth + text;
        self.values += 1;
        self.bytes += if is_long_number { 20 } else { text };
        if depth == 0 {
            self.top_level_bytes += text;
        }
        self.longest = self.longest.max(text);
        let (taken, limit) = match purpose {
            Purpose::Constant => (self.weight, MAX_CONSTANT_WEIGHT),
            Purpose::Operand => (self.weight.max(self.bytes), MAX_TEMPLATE_OPERAND_BYTES),
            Purpose::Built | Purpose::Retained => (self.weight, MAX_TEMPLATE_VALUE_BYTES),
        };
        if taken > limit {
            return refuse(format!("a value is larger than the limit of {limit} bytes"));
        }
        if depth > MAX_TEMPLATE_VALUE_DEPTH {
            return refuse(format!("a value is nested deeper than the limit of {MAX_TEMPLATE_VALUE_DEPTH}"));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        // A namespace can change, so inside another value it could grow after that was measured, or come to hold
        // itself.
        if depth > 0 && purpose != Purpose::Operand && object.downcast_ref::<Namespace>().is_some() {
            return refuse("a namespace cannot be put inside another value".to_owned());
        }
        if purpose == Purpose::Retained && object.type_name() == *LOOP_TYPE {
            return refuse("`loop.changed` cannot be given a loop".to_owned());
        }
        match object.repr() {
            ObjectRepr::Seq | ObjectRepr::Iterable => {
                value.try_iter()?.try_for_each(|item| self.add(&item, depth + 1, purpose))
            }
            ObjectRepr::Map => object.try_iter_pairs().into_iter().flatten().try_for_each(|(key, item)| {
                self.add(&key, depth + 1, purpose)?;
                self.add(&item, depth + 1, purpose)
            }),
            _ => Ok(()),
        }
    }
}

/// A copy of a view. The engine charges fuel by size for its own lists and maps but not for views, so a copy of the
/// engine's type would make the template cost more. It charges nothing for this type.
#[derive(Debug)]
enum Materialized {
    Items(ObjectRepr, Vec<Value>),
    Map(BTreeMap<Value, Value>),
}

impl Object for Materialized {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        match **self {
            Materialized::Items(repr, _) => repr,
            Materialized::Map(_) => ObjectRepr::Map,
        }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match &**self {
            Materialized::Items(_, items) => items.get(key.as_usize()?).cloned(),
            Materialized::Map(entries) => entries.get(key).cloned(),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match &**self {
            Materialized::Items(_, items) => Enumerator::Seq(items.len()),
            Materialized::Map(_) => self.mapped_rev_enumerator(|materialized| match materialized {
                Materialized::Map(entries) => Box::new(entries.keys().cloned()),
                Materialized::Items(..) => Box::new(std::iter::empty()),
            }),
        }
    }
}
