//! The `version` test, which orders versions by their numbers, so that 1.10 comes after 1.9.

use std::cmp::Ordering;

use minijinja::Error;

use super::call::{Call, Function, Outcome, function, invalid, mismatch};

pub const TESTS: &[Function] = &[
    function("version", "version operator strict version_type", test),
    function("version_compare", "version operator strict version_type", test),
];

const MAX_VERSION_BYTES: usize = 1024;

/// One part of a version. A number is its count of digits and those digits, so that it may be of any length.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Part<'a> {
    Number(usize, &'a str),
    Text(&'a str),
}

/// A release, and the pre-release of it that this version is, if any.
struct Version<'a> {
    release: Vec<Part<'a>>,
    pre_release: Vec<Part<'a>>,
}

fn test(call: &Call) -> Outcome {
    let (left, right) = (call.input()?, call.text("version")?);
    let scheme = call.text_or("version_type", if call.flag_or("strict", false) { "strict" } else { "loose" })?;
    call.charge((left.len() + right.len()) as u64)?;
    let (left, right) = (parse(left.trim(), &scheme)?, parse(right.trim(), &scheme)?);
    let order = left.release.cmp(&right.release).then_with(|| {
        left.pre_release.is_empty().cmp(&right.pre_release.is_empty()).then(left.pre_release.cmp(&right.pre_release))
    });
    let holds = match &*call.text_or("operator", "eq")? {
        "==" | "=" | "eq" => Ordering::is_eq,
        "!=" | "<>" | "ne" => Ordering::is_ne,
        "<" | "lt" => Ordering::is_lt,
        "<=" | "le" => Ordering::is_le,
        ">" | "gt" => Ordering::is_gt,
        ">=" | "ge" => Ordering::is_ge,
        other => return Err(mismatch("one of the operators < <= == != >= >", &other.into())),
    };
    Ok(holds(order).into())
}

fn parse<'a>(text: &'a str, scheme: &str) -> Result<Version<'a>, Error> {
    if text.len() > MAX_VERSION_BYTES {
        return Err(invalid(format!("the limit of a version is {MAX_VERSION_BYTES} bytes")));
    }
    let refusal = || mismatch(&format!("a {scheme} version"), &text.into());
    let (release, pre_release, least_numbers) = match scheme {
        _ if text.is_empty() => return Err(mismatch("a version", &text.into())),
        "loose" => return Ok(Version { release: loose_parts(text), pre_release: Vec::new() }),
        "strict" => {
            let (release, pre_release) = text.split_at(text.find(['a', 'b']).unwrap_or(text.len()));
            (release, loose_parts(pre_release), 2)
        }
        "semver" | "semantic" => {
            let without_build = text.split('+').next().unwrap_or_default();
            let (release, pre_release) = without_build.split_once('-').unwrap_or((without_build, ""));
            (release, pre_release.split_terminator('.').map(part).collect(), 3)
        }
        _ => return Err(invalid("`version_type` is loose, strict or semver")),
    };
    let mut release = Vec::from_iter(release.split('.').map(part));
    if !(least_numbers..=3).contains(&release.len()) || release.iter().any(|part| matches!(part, Part::Text(_))) {
        return Err(refusal());
    }
    release.resize_with(3, || part("0"));
    Ok(Version { release, pre_release })
}

/// The runs of digits, of lower-case letters and of other signs between the dots.
fn loose_parts(text: &str) -> Vec<Part<'_>> {
    let class = |letter: char| (letter.is_ascii_digit(), letter.is_ascii_lowercase());
    let mut parts = Vec::new();
    for mut rest in text.split('.') {
        while let Some(first) = rest.chars().next() {
            let run;
            (run, rest) = rest.split_at(rest.find(|letter| class(letter) != class(first)).unwrap_or(rest.len()));
            parts.push(part(run));
        }
    }
    parts
}

fn part(text: &str) -> Part<'_> {
    let digits = text.trim_start_matches('0');
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    if is_number { Part::Number(digits.len(), digits) } else { Part::Text(text) }
}
