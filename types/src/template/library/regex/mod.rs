//! Ansible's filters and tests for regular expressions.

mod search;

use minijinja::value::Tuple;
use minijinja::{Error, Value};

pub use self::search::reset;
use self::search::{Match, Regex};
use super::call::{Buffer, Call, Function, Outcome, check_count, function, invalid, list, mismatch, text_of};

pub const FILTERS: &[Function] = &[
    function("regex_escape", "re_type", escape),
    function("regex_findall", "regex multiline ignorecase", find_all),
    function("regex_replace", "pattern replacement ignorecase multiline count mandatory_count", replace),
    function("regex_search", "regex * ignorecase multiline", search),
];

pub const TESTS: &[Function] = &[
    function("match", "pattern ignorecase multiline", |call| test(call, "match")),
    function("regex", "pattern ignorecase multiline match_type", |call| {
        test(call, &call.text_or("match_type", "search")?)
    }),
    function("search", "pattern ignorecase multiline", |call| test(call, "search")),
];

/// A part of a replacement.
enum Piece {
    Text(String),
    Group(usize),
}

fn escape(call: &Call) -> Outcome {
    let special = match &*call.text_or("re_type", "python")? {
        "python" => "()[]{}?*+-|^$\\.&~# \t\n\r\u{b}\u{c}",
        "posix_basic" => "[].^$*\\",
        _ => return Err(invalid("`re_type` is python or posix_basic")),
    };
    let mut out = Buffer::default();
    for letter in call.input()?.chars() {
        out.push(if special.contains(letter) { "\\" } else { "" })?;
        out.push(letter.encode_utf8(&mut [0; 4]))?;
    }
    out.finish()
}

fn test(call: &Call, match_type: &str) -> Outcome {
    let (text, pattern) = (call.input()?, call.text("pattern")?);
    let (pattern, is_anchored) = match match_type {
        "search" => (pattern, false),
        "match" => (pattern, true),
        "fullmatch" => (format!("(?:{pattern})\\z").into(), true),
        _ => return Err(invalid("`match_type` is search, match or fullmatch")),
    };
    Ok(Regex::new(call, &pattern, &text)?.find(call, &text, 0, is_anchored)?.is_some().into())
}

/// The first match, or the groups of it that the further arguments name, or null.
fn search(call: &Call) -> Outcome {
    let text = call.input()?;
    let regex = Regex::new(call, &call.text("regex")?, &text)?;
    let Some(found) = regex.find(call, &text, 0, false)? else { return Ok(().into()) };
    if call.rest.is_empty() {
        return Ok(found.group(0).into());
    }
    let group = |reference: &Value| match parse_replacement(&text_of(reference)?, &regex)?[..] {
        [Piece::Group(index)] => Ok(found.value(call, index)?.unwrap_or(().into())),
        _ => Err(mismatch(r"a group such as '\\1' or '\\g<name>'", reference)),
    };
    list(call.rest.iter().map(group).collect::<Result<Vec<_>, _>>()?)
}

/// Each match, or its one group, or a list of its groups.
fn find_all(call: &Call) -> Outcome {
    let text = call.input()?;
    let regex = Regex::new(call, &call.text("regex")?, &text)?;
    let mut results = Vec::new();
    regex.for_each(call, &text, usize::MAX, |found| {
        let group = |index| Ok::<_, Error>(found.value(call, index)?.unwrap_or("".into()));
        results.push(match regex.groups() {
            count @ (0 | 1) => group(count)?,
            count => Tuple::from((1..=count).map(group).collect::<Result<Vec<_>, _>>()?).into(),
        });
        check_count(results.len())
    })?;
    Ok(results.into())
}

fn replace(call: &Call) -> Outcome {
    let text = call.input()?;
    let regex = Regex::new(call, &call.text("pattern")?, &text)?;
    let replacement = call.text_or("replacement", "")?;
    call.charge(4 * replacement.len() as u64)?;
    let pieces = parse_replacement(&replacement, &regex)?;
    let limit = Some(call.limit("count")?).filter(|count| *count > 0).unwrap_or(usize::MAX);
    let (mut out, mut copied, mut count) = (Buffer::default(), 0, 0);
    regex.for_each(call, &text, limit, |found: &Match| {
        call.charge(pieces.len() as u64)?;
        out.push(&text[copied..found.range().start])?;
        copied = found.range().end;
        count += 1;
        pieces.iter().try_for_each(|piece| match piece {
            Piece::Text(text) => out.push(text),
            Piece::Group(index) => out.push(found.group(*index).unwrap_or_default()),
        })
    })?;
    let expected = call.count_or("mandatory_count", 0)?;
    if expected > 0 && count != expected {
        return Err(invalid(format!("the pattern matches {count} times, and not {expected}")));
    }
    out.push(&text[copied..])?;
    out.finish()
}

/// Reads Python's `\1`, `\g<1>`, `\g<name>` and escapes.
fn parse_replacement(mut text: &str, regex: &Regex) -> Result<Vec<Piece>, Error> {
    let mut pieces = Vec::new();
    while let Some(first) = text.chars().next() {
        text = &text[first.len_utf8()..];
        let digits = text.bytes().take(2).take_while(u8::is_ascii_digit).count();
        let mut literal = first;
        match first {
            // A playbook may write '\1' with one backslash, which a template reads as the character of that number.
            '\u{1}'..='\u{7}' if first as usize <= regex.groups() => {
                pieces.push(Piece::Group(first as usize));
                continue;
            }
            '\\' if digits > 0 || text.starts_with("g<") => {
                let name;
                (name, text) = match text.strip_prefix("g<") {
                    Some(rest) => {
                        rest.split_once('>').ok_or_else(|| invalid("a `\\g<` in the replacement has no `>`"))?
                    }
                    None => text.split_at(digits),
                };
                pieces.push(Piece::Group(
                    regex.group_index(name).ok_or_else(|| mismatch("one of the pattern's groups", &name.into()))?,
                ));
                continue;
            }
            '\\' => {
                let escapes = [('\\', '\\'), ('n', '\n'), ('r', '\r'), ('t', '\t')];
                if let Some((_, meant)) = escapes.into_iter().find(|(written, _)| text.starts_with(*written)) {
                    (literal, text) = (meant, &text[1..]);
                }
            }
            _ => {}
        }
        match pieces.last_mut() {
            Some(Piece::Text(text)) => text.push(literal),
            _ => pieces.push(Piece::Text(literal.into())),
        }
    }
    Ok(pieces)
}
