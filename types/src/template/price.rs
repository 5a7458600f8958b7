//! Charges for each filter and test before it runs, since one call cannot be stopped.
//!
//! The engine charges for a call's result, and mostly afterwards. Some calls take time or memory that is the product of
//! their arguments' sizes, yet give a small result. Each such call is therefore redirected to an alias, which charges
//! for the arguments and then calls the real filter or test.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::weight::{self, BYTES_PER_VALUE, Purpose, Size, access_work};
use super::{truth, usage};
use crate::limits::{MAX_TEMPLATE_FUEL, MAX_TEMPLATE_OPERAND_BYTES};

/// Filters that do not look inside the items of their value. The engine charges for each item that they pass.
const SHALLOW_FILTERS: &str =
    "attr batch count first items last length list map reject rejectattr reverse select selectattr slice";
/// All other filters of the engine, but for `abs`, `bool`, `d` and `default`, which take the same time for any value.
const DEEP_FILTERS: &str = "capitalize chain dictsort e escape float format groupby indent int join lax_float lax_int \
    lax_join lax_sum lines lower max min pprint replace round safe sort split string sum title tojson trim unique upper zip";
/// The tests whose time depends on the value, but for comparisons, which charge for themselves.
const TESTS: &str = "endingwith filter iterable lower sameas startingwith test upper";

/// The engine charges one operation for this many bytes of `pprint`.
pub const PRINTED_BYTES_PER_FUEL: u64 = 4;

type Aliases = BTreeMap<&'static str, String>;

static FILTER_ALIASES: LazyLock<Aliases> = LazyLock::new(|| aliases(&[SHALLOW_FILTERS, DEEP_FILTERS]));
static TEST_ALIASES: LazyLock<Aliases> = LazyLock::new(|| aliases(&[TESTS]));

/// Returns the alias that charges for a filter, or the same name if the filter needs no charge.
pub fn filter_alias(name: &str) -> &str {
    FILTER_ALIASES.get(name).map_or(name, String::as_str)
}

/// Returns the alias that charges for a test, or the same name if the test needs no charge.
pub fn test_alias(name: &str) -> &str {
    TEST_ALIASES.get(name).map_or(name, String::as_str)
}

pub fn install(environment: &mut Environment<'static>) {
    for (&name, alias) in FILTER_ALIASES.iter() {
        let is_shallow = SHALLOW_FILTERS.split(' ').any(|shallow| shallow == name);
        environment.add_filter(alias.as_str(), move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let mut arguments = arguments.into_values();
            if !arguments.is_empty() {
                if is_shallow {
                    charge_shallow(state, name, &mut arguments)?;
                } else {
                    charge_deep(state, name.trim_start_matches("lax_"), &arguments)?;
                }
            }
            let result = state.apply_filter(name, &arguments)?;
            if name != "chain" && result.kind() != ValueKind::Iterable {
                return Ok(result);
            }
            weight::charge_traversal(state, std::slice::from_ref(&result), Purpose::Built)?;
            weight::materialize(&result)
        });
    }
    for (&name, alias) in TEST_ALIASES.iter() {
        environment.add_test(alias.as_str(), move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            charge_test(state, name, &arguments)?;
            state.perform_test(name, &arguments)
        });
    }
}

fn aliases(lists: &[&'static str]) -> Aliases {
    lists.iter().flat_map(|list| list.split(' ')).map(|name| (name, format!("<priced-{name}>"))).collect()
}

fn charge_shallow(state: &State, name: &str, arguments: &mut Vec<Value>) -> Result<(), Error> {
    let mut work = access_work(&arguments[0]) + path_work(name, arguments);
    match name {
        "map" => {
            weight::charge_traversal(state, keyword(arguments, "attribute").as_slice(), Purpose::Operand)?;
            redirect_to_alias(state, arguments.get_mut(1), filter_alias)?;
        }
        "select" | "reject" => redirect_test(state, arguments, 1)?,
        "selectattr" | "rejectattr" => {
            weight::charge_traversal(state, arguments.get(1..2).unwrap_or_default(), Purpose::Operand)?;
            redirect_test(state, arguments, 2)?;
        }
        "attr" => {
            weight::charge_traversal(state, &arguments[1..], Purpose::Operand)?;
        }
        // Each batch reserves room for its whole count, up to this many.
        "batch" => work += arguments.get(1).and_then(Value::as_usize).unwrap_or(0).min(1024) as u64 * 4,
        _ => {}
    }
    // `map` and its like copy their arguments for each item.
    usage::charge_work(state, work + item_count(&arguments[0]) * (arguments.len() as u64 / 8))
}

/// Without a test, `select` and its like would go by the engine's rule of truth, so they are given ours.
fn redirect_test(state: &State, arguments: &mut Vec<Value>, index: usize) -> Result<(), Error> {
    if arguments.len() == index {
        arguments.push(Value::from(()));
    }
    match arguments.get_mut(index) {
        Some(test) if test.is_none() => *test = truth::SELECTED.into(),
        test => redirect_to_alias(state, test, test_alias)?,
    }
    Ok(())
}

/// `map` and `select` call a filter or test whose name is an argument, which would bypass the charge. This replaces
/// that argument with the alias.
fn redirect_to_alias(state: &State, argument: Option<&mut Value>, alias: fn(&str) -> &str) -> Result<(), Error> {
    let Some(argument) = argument.filter(|argument| !argument.is_kwargs()) else { return Ok(()) };
    weight::charge_traversal(state, std::slice::from_ref(argument), Purpose::Operand)?;
    match argument.as_str() {
        // A template could reach our internal filters and tests by passing a name as text, so names in angle brackets
        // are refused. Both ends are checked, because `<` and `<=` are tests that anyone may use.
        Some(name) if name.starts_with('<') && name.ends_with('>') => {
            Err(Error::new(ErrorKind::InvalidOperation, "there is no filter or test of that name"))
        }
        Some(name) => {
            *argument = alias(name).into();
            Ok(())
        }
        None => Ok(()),
    }
}

fn charge_deep(state: &State, name: &str, arguments: &[Value]) -> Result<(), Error> {
    let value = &arguments[0];
    let count = item_count(value);
    // These only make a view, which is charged as it is copied.
    if name == "zip" || (name == "chain" && value.kind() != ValueKind::Map) {
        return usage::charge_work(state, arguments.iter().map(|argument| 1 + access_work(argument)).sum());
    }
    let size = weight::charge_traversal(state, arguments, Purpose::Operand)?;
    let per_text = |bytes: usize| (bytes / BYTES_PER_VALUE) as u64;
    // Each comparison of two texts makes a copy of both in lower case, so one long text can be copied for every item.
    // The items of a text are its letters.
    let longest = match value.as_str() {
        Some(_) => keyword(arguments, "default").map_or(0, |default| weight::size_of(&default).longest),
        None => size.longest,
    };
    let scan = count * per_text(longest);
    let extra_work = match name {
        "min" | "max" => scan,
        "sort" | "dictsort" | "groupby" | "unique" => {
            let keys = attribute(name, arguments).and_then(|keys| Some(keys.as_str()?.split(',').count() as u64));
            // Each of several keys may be a copy of the item's text.
            let copies = keys.filter(|keys| *keys > 1).map_or(0, |keys| keys * (count + size.bytes as u64 / 8));
            scan + copies + size.work() / 4 * u64::from(count.max(1).ilog2())
        }
        // Each letter is looked for among all those to be trimmed.
        "trim" if arguments.len() > 1 => {
            let letters = printed_bytes(&weight::charge_traversal(state, &arguments[1..], Purpose::Operand)?);
            (printed_bytes(&size) - letters).saturating_mul(letters) / BYTES_PER_VALUE as u64
        }
        // Texts and tuples are copied at each addition, and lists at every 32nd.
        "sum" => match arguments.get(2).filter(|start| !start.is_kwargs()).cloned().or(keyword(arguments, "start")) {
            Some(start) if start.as_str().is_some() => count * per_text(size.bytes) / 2,
            Some(start) if start.is_tuple() => count * size.values as u64 / 4,
            Some(start) if start.as_object().is_some() => count * size.values as u64 / 64,
            _ => 0,
        },
        // Each key is looked for in every map.
        "chain" => size.work() * arguments.len() as u64 / 2,
        "format" => return check_format(state, arguments),
        // Printing indents each line once for every level above it, and the engine charges only afterwards. A value
        // that the fuel could never pay for is refused before it is printed.
        "pprint" | "tojson" if size.weight as u64 > PRINTED_BYTES_PER_FUEL * MAX_TEMPLATE_FUEL => {
            return Err(ErrorKind::OutOfFuel.into());
        }
        "pprint" | "tojson" => (size.weight - size.values).saturating_sub(size.bytes) as u64,
        // A precision outside 0 to 20 is worked out through a text of up to a thousand digits, and so costs more.
        "round" => {
            let precision = keyword(arguments, "precision").or(arguments.get(1).cloned());
            if precision.and_then(|digits| digits.as_i64()).is_none_or(|digits| (0..=20).contains(&digits)) {
                4
            } else {
                100
            }
        }
        _ => 0,
    };
    usage::charge_work(state, extra_work + path_work(name, arguments))
}

/// `%(name)s` can insert one entry of a map any number of times, so the output can be far larger than the arguments.
/// This charges as if each such placeholder inserted the largest entry.
fn check_format(state: &State, arguments: &[Value]) -> Result<(), Error> {
    let named = arguments[0].as_str().map_or(0, |text| text.matches("%(").count()) as u64;
    let maps = arguments[1..].iter().filter(|_| named > 0).filter_map(|map| map.as_object()?.try_iter_pairs());
    let mut largest = 0;
    for (_, entry) in maps.flatten() {
        largest = largest.max(printed_bytes(&weight::charge_traversal(state, &[entry], Purpose::Operand)?));
    }
    if named * largest > 4 * MAX_TEMPLATE_OPERAND_BYTES as u64 {
        return Err(ErrorKind::OutOfFuel.into());
    }
    usage::charge_work(state, named * largest / 32)
}

fn charge_test(state: &State, name: &str, arguments: &[Value]) -> Result<(), Error> {
    let texts = || arguments.iter().map(access_work);
    match name {
        // These make text of a list or map. Of two texts they read no more than the shorter.
        "startingwith" | "endingwith" if arguments.iter().any(|value| value.as_object().is_some()) => {
            weight::charge_traversal(state, arguments, Purpose::Operand).map(drop)
        }
        "startingwith" | "endingwith" | "sameas" => usage::charge_work(state, texts().min().unwrap_or(0)),
        "lower" | "upper" => usage::charge_work(state, 64 * texts().sum::<u64>()),
        _ => usage::charge_work(state, texts().sum()),
    }
}

/// The work of following an attribute's path for each item.
fn path_work(name: &str, arguments: &[Value]) -> u64 {
    let Some(path) = attribute(name, arguments) else { return 0 };
    // A path that is not text is used as a key, and each lookup may compare all of it.
    let length = match path.as_str() {
        Some(text) => text.len() as u64,
        None => 16 * weight::size_of(&path).work(),
    };
    item_count(&arguments[0]) * (length / 16)
}

fn attribute(name: &str, arguments: &[Value]) -> Option<Value> {
    let place = match name {
        "selectattr" | "rejectattr" | "sum" | "groupby" => arguments.get(1),
        "join" => arguments.get(2),
        _ => None,
    };
    place
        .filter(|path| !path.is_kwargs() && !path.is_none() && !path.is_undefined())
        .cloned()
        .or_else(|| keyword(arguments, "attribute"))
}

fn keyword(arguments: &[Value], name: &str) -> Option<Value> {
    arguments.last().filter(|last| last.is_kwargs())?.get_attr(name).ok().filter(|value| !value.is_undefined())
}

/// How many items a value has, or for a text a bound on its letters.
fn item_count(value: &Value) -> u64 {
    value.as_str().map(str::len).or_else(|| value.len()).unwrap_or(0) as u64
}

/// About how many bytes values take as text.
pub fn printed_bytes(size: &Size) -> u64 {
    (size.bytes + 4 * size.values) as u64
}
