//! Filters that choose, combine and reshape lists and maps.

use std::collections::{BTreeMap, BTreeSet};

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::call::{
    Call, Function, Outcome, WORK_PER_MAP, check_count, entries_of, function, invalid, is_list, items_of, list,
    mismatch, shallow, text_of,
};
use crate::admission::clipped;

pub const FILTERS: &[Function] = &[
    function("combine", "* recursive list_merge", combine),
    function("dict2items", "key_name value_name", map_to_items),
    function("difference", "b", |call| set_operation(call, |in_a, in_b| in_a && !in_b)),
    shallow("extract", "container morekeys", extract),
    function("flatten", "levels skip_nulls", |call| {
        let mut flat = Vec::new();
        flatten(call.value, call.limit("levels")?, call.flag_or("skip_nulls", true), &mut flat)?;
        list(flat)
    }),
    function("intersect", "b", |call| set_operation(call, |in_a, in_b| in_a && in_b)),
    function("items2dict", "key_name value_name", items_to_map),
    shallow("mandatory", "msg", |call| match call.get("msg") {
        _ if !call.value.is_undefined() => Ok(call.value.clone()),
        Some(message) => Err(invalid(clipped(&text_of(message)?, 200))),
        None => Err(ErrorKind::UndefinedError.into()),
    }),
    function("product", "*", product),
    function("subelements", "subelements skip_missing", subelements),
    function("symmetric_difference", "b", |call| set_operation(call, |in_a, in_b| in_a != in_b)),
    shallow("ternary", "true_val false_val none_val", |call| match call.get("none_val") {
        _ if call.value.is_undefined() => Err(ErrorKind::UndefinedError.into()),
        Some(for_none) if call.value.is_none() => Ok(for_none.clone()),
        _ => call.required(if call.holds(call.value)? { "true_val" } else { "false_val" }).cloned(),
    }),
    shallow("type_debug", "", |call| {
        Ok(Value::from(match call.value.kind() {
            ValueKind::Undefined => "undefined",
            ValueKind::None => "NoneType",
            ValueKind::Bool => "bool",
            ValueKind::Number if call.value.is_integer() => "int",
            ValueKind::Number => "float",
            ValueKind::String => "str",
            ValueKind::Seq | ValueKind::Iterable => "list",
            ValueKind::Map => "dict",
            _ => "object",
        }))
    }),
    function("union", "b", |call| set_operation(call, |_, _| true)),
    function("zip_longest", "* fillvalue", zip_longest),
];

/// What `combine` does where both maps have a list under one key.
const LIST_MERGES: [&str; 6] = ["replace", "keep", "append", "prepend", "append_rp", "prepend_rp"];

/// The distinct items of both lists that `is_kept` picks, in the order in which they first come.
fn set_operation(call: &Call, is_kept: fn(bool, bool) -> bool) -> Outcome {
    call.charge_sorting()?;
    let (a, b) = (items_of(call.value)?, items_of(call.required("b")?)?);
    let (in_a, in_b, mut seen) = (BTreeSet::from_iter(&a), BTreeSet::from_iter(&b), BTreeSet::new());
    list(
        a.iter()
            .chain(&b)
            .filter(|item| is_kept(in_a.contains(item), in_b.contains(item)) && seen.insert(*item))
            .cloned(),
    )
}

fn combine(call: &Call) -> Outcome {
    let list_merge = call.text_or("list_merge", "replace")?;
    if !LIST_MERGES.contains(&&*list_merge) {
        return Err(invalid(format!("`list_merge` is one of {}", LIST_MERGES.join(", "))));
    }
    call.charge_sorting()?;
    let (mut combined, is_recursive) = (BTreeMap::new(), call.flag_or("recursive", false));
    for term in [call.value].into_iter().chain(call.rest) {
        for map in if is_list(term) { items_of(term)? } else { vec![term.clone()] } {
            merge(call, &mut combined, &map, is_recursive, &list_merge)?;
        }
    }
    Ok(Value::from_pairs(combined))
}

fn merge(
    call: &Call,
    into: &mut BTreeMap<Value, Value>,
    from: &Value,
    is_recursive: bool,
    list_merge: &str,
) -> Result<(), Error> {
    let is_map = |value: &Value| value.kind() == ValueKind::Map;
    for (key, new) in entries_of(from)? {
        // Each of many maps may make a copy of all that the earlier ones put under a key, so each copy is charged.
        let merged = match into.get(&key) {
            Some(old) if is_map(old) && is_map(&new) && is_recursive => {
                call.charge(WORK_PER_MAP + 4 * call.traverse(old)?.work())?;
                let mut inner = BTreeMap::from_iter(entries_of(old)?);
                merge(call, &mut inner, &new, is_recursive, list_merge)?;
                Value::from_pairs(inner)
            }
            Some(old) if is_list(old) && is_list(&new) && list_merge == "keep" => continue,
            Some(old) if is_list(old) && is_list(&new) && list_merge != "replace" => {
                call.charge(16 * call.traverse(old)?.work())?;
                let (mut old, new) = (items_of(old)?, items_of(&new)?);
                if list_merge.ends_with("_rp") {
                    let present = BTreeSet::from_iter(&new);
                    old.retain(|item| !present.contains(item));
                }
                list(if list_merge.starts_with("append") { [old, new] } else { [new, old] }.concat())?
            }
            _ => new,
        };
        into.insert(key, merged);
    }
    Ok(())
}

fn entry_names(call: &Call) -> [Value; 2] {
    [("key_name", "key"), ("value_name", "value")]
        .map(|(name, default)| call.get(name).cloned().unwrap_or(default.into()))
}

fn map_to_items(call: &Call) -> Outcome {
    let (entries, names) = (entries_of(call.value)?, entry_names(call));
    call.charge(entries.len() as u64 * (WORK_PER_MAP + call.traverse(&names[0])?.work()))?;
    list(entries.into_iter().map(|(key, value)| Value::from_pairs(names.clone().into_iter().zip([key, value]))))
}

fn items_to_map(call: &Call) -> Outcome {
    call.charge_sorting()?;
    let [key, value] = entry_names(call);
    let entry = |item: Value| Ok((field(call, &item, &key)?, field(call, &item, &value)?));
    Ok(Value::from_pairs(items_of(call.value)?.into_iter().map(entry).collect::<Result<Vec<_>, Error>>()?))
}

/// Looks a key up, which may be undefined.
fn look_up(call: &Call, container: &Value, key: &Value) -> Outcome {
    call.traverse(key)?;
    if container.as_object().is_none() {
        return Err(mismatch("a list or a map", container));
    }
    container.get_item(key)
}

fn field(call: &Call, container: &Value, key: &Value) -> Outcome {
    Some(look_up(call, container, key)?).filter(|found| !found.is_undefined()).ok_or(ErrorKind::UndefinedError.into())
}

/// Looks the value up in a container, and any further keys in what is found.
fn extract(call: &Call) -> Outcome {
    let mut keys = Vec::new();
    if let Some(more) = call.get("morekeys") {
        call.traverse(more)?;
        keys = if is_list(more) { items_of(more)? } else { vec![more.clone()] };
    }
    keys.iter()
        .try_fold(look_up(call, call.required("container")?, call.value)?, |found, key| look_up(call, &found, key))
}

fn flatten(items: &Value, levels: usize, skips_nulls: bool, flat: &mut Vec<Value>) -> Result<(), Error> {
    for item in items_of(items)? {
        if is_list(&item) && levels > 0 {
            flatten(&item, levels - 1, skips_nulls, flat)?;
        } else if !(skips_nulls && (item.is_none() || matches!(item.as_str(), Some("None" | "null")))) {
            flat.push(item);
        }
    }
    check_count(flat.len())
}

/// The value and each further argument, as lists.
fn columns(call: &Call) -> Result<Vec<Vec<Value>>, Error> {
    [call.value].into_iter().chain(call.rest).map(items_of).collect()
}

/// Makes a list of `count` tuples, with an item from each column.
fn rows(call: &Call, columns: &[Vec<Value>], count: usize, row: impl Fn(usize) -> Vec<Value>) -> Outcome {
    check_count(count)?;
    call.charge(4 * (count * columns.len()) as u64)?;
    list((0..count).map(|index| Tuple::from(row(index))))
}

fn product(call: &Call) -> Outcome {
    let columns = columns(call)?;
    let count = columns.iter().map(Vec::len).fold(1, usize::saturating_mul);
    rows(call, &columns, count, |index| {
        let mut period = count;
        let pick = |column: &Vec<Value>| {
            period /= column.len();
            column[index / period % column.len()].clone()
        };
        columns.iter().map(pick).collect()
    })
}

fn zip_longest(call: &Call) -> Outcome {
    let (columns, fill) = (columns(call)?, call.raw("fillvalue").cloned().unwrap_or(().into()));
    let count = columns.iter().map(Vec::len).max().unwrap_or(0);
    rows(call, &columns, count, |index| {
        columns.iter().map(|column| column.get(index).unwrap_or(&fill).clone()).collect()
    })
}

/// Pairs each item with each entry of a list inside it.
fn subelements(call: &Call) -> Outcome {
    let path = call.required("subelements")?;
    let keys = items_of(&if is_list(path) { path.clone() } else { list(text_of(path)?.split('.'))? })?;
    let items = match call.value.kind() {
        ValueKind::Map => entries_of(call.value)?.into_iter().map(|(_, item)| item).collect(),
        _ => items_of(call.value)?,
    };
    let (mut pairs, skips_missing) = (Vec::new(), call.flag_or("skip_missing", false));
    for item in items {
        let mut inner = item.clone();
        for key in &keys {
            inner = look_up(call, &inner, key)?;
            if inner.is_undefined() {
                break;
            }
        }
        if !(inner.is_undefined() && skips_missing) {
            let entries = items_of(&inner)?;
            check_count(pairs.len() + entries.len())?;
            pairs.extend(entries.into_iter().map(|entry| Tuple::from([item.clone(), entry])));
        }
    }
    list(pairs)
}
