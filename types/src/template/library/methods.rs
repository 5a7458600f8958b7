//! Python's methods of text, maps and lists, but for those that change their value. Positions count letters.

use std::collections::BTreeSet;

use minijinja::formatting::{self, FormatStyle};
use minijinja::value::Tuple;
use minijinja::{Error, Value};

use super::call::{
    BYTES_PER_WORK, Buffer, Call, Function, Outcome, check_length, entries_of, function, invalid, is_list, items_of,
    list, shallow, text_of,
};
use crate::template::price::printed_bytes;

pub const OF_TEXT: &[Function] = &[
    function("capitalize", "", |call| recase(call, |index, _, _| index == 0)),
    function("casefold", "", |call| Ok(call.input()?.to_uppercase().to_lowercase().into())),
    function("center", "width fillchar", |call| pad(call, Alignment::Centre, width(call)?)),
    function("count", "sub start end", |call| {
        let (text, part) = (call.input()?, call.text("sub")?);
        Ok(window(call, &text)?.map_or(0, |(_, text)| text.matches(&*part).count()).into())
    }),
    function("endswith", "suffix start end", |call| has_affix(call, "suffix", |text, end| text.ends_with(end))),
    function("expandtabs", "tabsize", expand_tabs),
    function("find", "sub start end", |call| Ok(find(call, End::Left)?.map_or(-1, |at| at as i64).into())),
    function("format", "* **", format),
    function("index", "sub start end", |call| found(find(call, End::Left)?)),
    function("isalnum", "", |call| consists_of(call, char::is_alphanumeric)),
    function("isalpha", "", |call| consists_of(call, char::is_alphabetic)),
    function("isascii", "", |call| Ok(call.input()?.is_ascii().into())),
    function("isdecimal", "", |call| consists_of(call, |letter| letter.is_ascii_digit())),
    function("isdigit", "", |call| consists_of(call, |letter| letter.is_ascii_digit())),
    function("islower", "", |call| has_only_case(call, char::is_lowercase)),
    function("isnumeric", "", |call| consists_of(call, char::is_numeric)),
    function("isspace", "", |call| consists_of(call, char::is_whitespace)),
    function("istitle", "", |call| Ok((call.input()?.contains(is_cased) && title(call)? == *call.value).into())),
    function("isupper", "", |call| has_only_case(call, char::is_uppercase)),
    function("join", "iterable", join),
    function("ljust", "width fillchar", |call| pad(call, Alignment::Left, width(call)?)),
    function("lower", "", |call| Ok(call.input()?.to_lowercase().into())),
    function("lstrip", "chars", |call| strip(call, &[End::Left])),
    function("partition", "sep", |call| partition(call, End::Left)),
    function("removeprefix", "prefix", |call| {
        let text = call.input()?;
        Ok(text.strip_prefix(&*call.text("prefix")?).unwrap_or(&text).into())
    }),
    function("removesuffix", "suffix", |call| {
        let text = call.input()?;
        Ok(text.strip_suffix(&*call.text("suffix")?).unwrap_or(&text).into())
    }),
    function("replace", "old new count", replace),
    function("rfind", "sub start end", |call| Ok(find(call, End::Right)?.map_or(-1, |at| at as i64).into())),
    function("rindex", "sub start end", |call| found(find(call, End::Right)?)),
    function("rjust", "width fillchar", |call| pad(call, Alignment::Right, width(call)?)),
    function("rpartition", "sep", |call| partition(call, End::Right)),
    function("rsplit", "sep maxsplit", |call| split(call, End::Right)?.reverse()?.try_iter().and_then(list)),
    function("rstrip", "chars", |call| strip(call, &[End::Right])),
    function("split", "sep maxsplit", |call| split(call, End::Left)),
    function("splitlines", "keepends", |call| list(lines(&call.input()?, call.flag_or("keepends", false)))),
    function("startswith", "prefix start end", |call| has_affix(call, "prefix", |text, start| text.starts_with(start))),
    function("strip", "chars", |call| strip(call, &[End::Left, End::Right])),
    function("swapcase", "", |call| recase(call, |_, _, letter| letter.is_lowercase())),
    function("title", "", title),
    function("upper", "", |call| Ok(call.input()?.to_uppercase().into())),
    function("zfill", "width", zero_fill),
];

pub const OF_MAPS: &[Function] = &[
    function("copy", "", |call| Ok(Value::from_pairs(entries_of(call.value)?))),
    shallow("get", "key default", |call| {
        let key = call.required("key")?;
        call.traverse(key)?;
        crate::template::check_defined(key)?;
        let found = call.value.get_item(key)?;
        Ok(if found.is_undefined() { call.raw("default").cloned().unwrap_or(().into()) } else { found })
    }),
    function("items", "", |call| list(entries_of(call.value)?.into_iter().map(|(key, item)| Tuple::from([key, item])))),
    function("keys", "", |call| list(items_of(call.value)?)),
    function("values", "", |call| list(entries_of(call.value)?.into_iter().map(|(_, item)| item))),
];

pub const OF_LISTS: &[Function] = &[
    function("copy", "", |call| list(items_of(call.value)?)),
    function("count", "value", |call| {
        let wanted = call.required("value")?;
        Ok(call.value.try_iter()?.filter(|item| item == wanted).count().into())
    }),
    function("index", "value", |call| {
        let wanted = call.required("value")?;
        found(call.value.try_iter()?.position(|item| item == *wanted))
    }),
];

#[derive(Clone, Copy)]
pub enum Alignment {
    Left,
    Centre,
    Right,
}

/// The end of a text from which a method works.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Left,
    Right,
}

pub fn pad(call: &Call, alignment: Alignment, width: usize) -> Outcome {
    let (text, fill) = (call.input()?, call.text_or("fillchar", " ")?);
    if fill.chars().count() != 1 {
        return Err(invalid("the fill must be one character"));
    }
    let missing = width.saturating_sub(text.chars().count());
    let before = match alignment {
        Alignment::Left => 0,
        // Python puts the odd one on the left if the width is odd too.
        Alignment::Centre => missing / 2 + (missing & width & 1),
        Alignment::Right => missing,
    };
    let mut out = Buffer::default();
    out.repeat(&fill, before)?;
    out.push(&text)?;
    out.repeat(&fill, missing - before)?;
    out.finish()
}

/// The position in bytes of the letter with this index, or the end of a shorter text.
pub fn byte_index(text: &str, letters: usize) -> usize {
    text.char_indices().nth(letters).map_or(text.len(), |(at, _)| at)
}

/// Splits text at each `\n`, `\r\n` or `\r`.
pub fn lines(mut text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = text.find(['\n', '\r']).or((!text.is_empty()).then_some(text.len()))?;
        let next = text.len().min(end + if text[end..].starts_with("\r\n") { 2 } else { 1 });
        let line = &text[..if keep_ends { next } else { end }];
        text = &text[next..];
        Some(line)
    })
}

fn width(call: &Call) -> Result<usize, Error> {
    call.required("width").and_then(|_| call.count_or("width", 0))
}

fn zero_fill(call: &Call) -> Outcome {
    let text = call.input()?;
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let mut out = Buffer::default();
    out.push(sign)?;
    out.repeat("0", width(call)?.saturating_sub(text.chars().count()))?;
    out.push(digits)?;
    out.finish()
}

fn expand_tabs(call: &Call) -> Outcome {
    let (size, mut out, mut column) = (call.count_or("tabsize", 8)?, Buffer::default(), 0);
    for letter in call.input()?.chars() {
        if letter == '\t' {
            let spaces = if size == 0 { 0 } else { size - column % size };
            out.repeat(" ", spaces)?;
            column += spaces;
        } else {
            out.push(letter.encode_utf8(&mut [0; 4]))?;
            column = if matches!(letter, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    out.finish()
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

fn title(call: &Call) -> Outcome {
    recase(call, |_, previous, _| !is_cased(previous))
}

/// Puts each letter in upper or lower case. `is_upper` gets its index, the letter before it, and the letter.
fn recase(call: &Call, is_upper: fn(usize, char, char) -> bool) -> Outcome {
    let (mut out, mut previous) = (String::new(), ' ');
    for (index, letter) in call.input()?.chars().enumerate() {
        if is_upper(index, previous, letter) {
            out.extend(letter.to_uppercase());
        } else {
            out.extend(letter.to_lowercase());
        }
        previous = letter;
    }
    Ok(out.into())
}

fn consists_of(call: &Call, is_wanted: fn(char) -> bool) -> Outcome {
    let text = call.input()?;
    Ok((!text.is_empty() && text.chars().all(is_wanted)).into())
}

fn has_only_case(call: &Call, is_wanted: fn(char) -> bool) -> Outcome {
    let text = call.input()?;
    Ok((text.contains(is_cased) && text.chars().filter(|letter| is_cased(*letter)).all(is_wanted)).into())
}

/// The part of a text between the arguments `start` and `end`, and the index at which it starts.
fn window<'t>(call: &Call, text: &'t str) -> Result<Option<(usize, &'t str)>, Error> {
    let length = text.chars().count() as i64;
    let position = |index: i64| (if index < 0 { index.saturating_add(length).max(0) } else { index }) as usize;
    let start = position(call.integer("start")?.unwrap_or(0));
    let end = position(call.integer("end")?.unwrap_or(length).min(length));
    Ok((start <= end).then(|| (start, &text[byte_index(text, start)..byte_index(text, end)])))
}

fn find(call: &Call, from: End) -> Result<Option<usize>, Error> {
    let (text, part) = (call.input()?, call.text("sub")?);
    let Some((start, text)) = window(call, &text)? else { return Ok(None) };
    let at = if from == End::Left { text.find(&*part) } else { text.rfind(&*part) };
    Ok(at.map(|at| start + text[..at].chars().count()))
}

fn found(index: Option<usize>) -> Outcome {
    index.map(Value::from).ok_or_else(|| invalid("the value is not found"))
}

fn has_affix(call: &Call, name: &str, has: fn(&str, &str) -> bool) -> Outcome {
    let (text, given) = (call.input()?, call.required(name)?);
    let Some((_, text)) = window(call, &text)? else { return Ok(false.into()) };
    for affix in if is_list(given) { items_of(given)? } else { vec![given.clone()] } {
        if has(text, &text_of(&affix)?) {
            return Ok(true.into());
        }
    }
    Ok(false.into())
}

fn strip(call: &Call, ends: &[End]) -> Outcome {
    let letters = call.get("chars").map(text_of).transpose()?;
    if letters.is_some() {
        call.charge(call.size.bytes as u64)?;
    }
    // Inserting one by one keeps only the distinct letters in memory.
    let mut unwanted = BTreeSet::new();
    unwanted.extend(letters.iter().flat_map(|letters| letters.chars()));
    let is_unwanted = |c: char| if letters.is_some() { unwanted.contains(&c) } else { c.is_whitespace() };
    let whole = call.input()?;
    let stripped = ends.iter().fold(&*whole, |text, end| match end {
        End::Left => text.trim_start_matches(is_unwanted),
        End::Right => text.trim_end_matches(is_unwanted),
    });
    Ok(stripped.into())
}

fn separator<'c>(call: &'c Call) -> Result<std::borrow::Cow<'c, str>, Error> {
    Some(call.text("sep")?).filter(|text| !text.is_empty()).ok_or_else(|| invalid("the separator is empty"))
}

fn partition(call: &Call, from: End) -> Outcome {
    let (text, separator) = (call.input()?, separator(call)?);
    let parts = match from {
        End::Left => text.split_once(&*separator).map_or([&*text, "", ""], |(a, b)| [a, &separator, b]),
        End::Right => text.rsplit_once(&*separator).map_or(["", "", &*text], |(a, b)| [a, &separator, b]),
    };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

/// The parts of a text, in the order in which they are met from that end.
fn split(call: &Call, from: End) -> Outcome {
    let (text, mut splits) = (call.input()?, call.limit("maxsplit")?);
    if call.get("sep").is_some() {
        let (separator, parts) = (separator(call)?, splits.saturating_add(1));
        return match from {
            End::Left => list(text.splitn(parts, &*separator)),
            End::Right => list(text.rsplitn(parts, &*separator)),
        };
    }
    let mut rest = &*text;
    list(std::iter::from_fn(|| {
        let (text, cut) = match from {
            End::Left => (rest.trim_start(), rest.trim_start().split_once(char::is_whitespace)),
            End::Right => (rest.trim_end(), rest.trim_end().rsplit_once(char::is_whitespace).map(|(a, b)| (b, a))),
        };
        let word;
        (word, rest) = cut.filter(|_| splits > 0).unwrap_or((text, ""));
        splits = splits.saturating_sub(1);
        (!word.is_empty()).then_some(word)
    }))
}

fn replace(call: &Call) -> Outcome {
    let (text, old, new) = (call.input()?, call.text("old")?, call.text("new")?);
    let (mut out, mut copied) = (Buffer::default(), 0);
    for (at, _) in text.match_indices(&*old).take(call.limit("count")?) {
        out.push(&text[copied..at])?;
        out.push(&new)?;
        copied = at + old.len();
    }
    out.push(&text[copied..])?;
    out.finish()
}

fn join(call: &Call) -> Outcome {
    let (separator, mut out) = (call.input()?, Buffer::default());
    for (index, item) in call.required("iterable")?.try_iter()?.enumerate() {
        out.push(if index == 0 { "" } else { &separator })?;
        out.push(&text_of(&item)?)?;
    }
    out.finish()
}

/// The engine's formatter cannot be stopped, so its output is bounded first. Any field may insert any argument, and pad
/// it to any number that follows its colon.
fn format(call: &Call) -> Outcome {
    /// The digits of the largest number that a float can hold, with their separators.
    const FLOAT_BYTES: usize = 420;

    let text = call.input()?;
    let mut largest = 0;
    for argument in call.arguments {
        largest = largest.max(printed_bytes(&call.traverse(argument)?) as usize);
    }
    // The character after the colon may be the fill, which can itself be a brace or a colon.
    let spec = |(colon, _): (usize, &str)| {
        let rest = &text[colon + 1..];
        let others = &rest[byte_index(rest, 1)..];
        let spec = if others.starts_with(['<', '>', '^']) { others } else { rest };
        spec.split(|c: char| !c.is_ascii_digit() && !"<>^+- #,_.".contains(c)).next().unwrap_or_default()
    };
    // A field's name is made of these, so a colon after anything else, as in `{}:8080`, starts no specification.
    let is_in_field = |(colon, _): &(usize, &str)| {
        text[..*colon].trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "_.".contains(c)).ends_with(['{', ']'])
    };
    let specs = text.match_indices(':').filter(is_in_field).map(spec);
    let numbers = specs.flat_map(|spec| spec.split(|c: char| !c.is_ascii_digit()));
    let widths = numbers.filter(|digits| !digits.is_empty()).map(|digits| digits.parse().unwrap_or(usize::MAX));
    let padding = widths.fold(0, usize::saturating_add).saturating_mul(char::MAX.len_utf8());
    let bytes = (text.matches('{').count() * (largest + FLOAT_BYTES)).saturating_add(padding);
    check_length(bytes / 4)?;
    call.charge((bytes / BYTES_PER_WORK) as u64)?;
    formatting::format(FormatStyle::StrFormat, &text, call.arguments).map(Value::from)
}
