//! Ranges in host names, such as `web-[01:10]` and `web-[1-3,7]`.
//!
//! A range is matched as it stands, and never expanded into a list: a few bytes can stand for many thousands of names,
//! and a run may have thousands of targets.

use super::parse::OPERATORS;
use crate::syntax::error::quote;
use crate::syntax::names::{MAX_HOST_NAME, flaw};

/// The names that one term's ranges may stand for.
pub const MAX_RANGE_NAMES: u64 = 100_000;
const MAX_BRACKETS: usize = 4;
const MAX_SPANS: usize = 1_000;
const MAX_DIGITS: usize = 9;

const FORM: &str = "write a range like `[01:10]`, `[1-3,7]`, `[a:f]` or, with a step, `[0:20:5]`";

/// A host name in which some parts are in brackets.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct NameRange {
    text: String,
    /// Each pair of brackets, and the text before it.
    parts: Vec<(String, Vec<Span>)>,
    suffix: String,
}

/// One item between commas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    first: u32,
    last: u32,
    step: u32,
    spelling: Spelling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Spelling {
    /// Decimal, with zeros in front up to this width.
    Digits(usize),
    /// The value is a lower-case letter's code.
    Letter,
}

/// Splits `TARGET:PATH` at the first colon that is not inside a range.
pub fn split_at_colon(text: &str) -> Option<(&str, &str)> {
    find_outside_ranges(text, &[':']).map(|at| (&text[..at], &text[at + 1..]))
}

/// The offset of the first of `signs` that is not inside a range. Only a name has ranges: in a label's value or a
/// file's name, brackets are plain text.
pub(super) fn find_outside_ranges(text: &str, signs: &[char]) -> Option<usize> {
    let (mut in_name, mut range_end) = (true, 0);
    for (at, letter) in text.char_indices() {
        match letter {
            _ if at < range_end => {}
            _ if signs.contains(&letter) => return Some(at),
            _ if OPERATORS.contains(&letter) => in_name = true,
            '=' | '@' => in_name = false,
            '[' if in_name => {
                let rest = text[at + 1..].trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-:, ".contains(c));
                if rest.starts_with(']') {
                    range_end = text.len() - rest.len();
                }
            }
            _ => {}
        }
    }
    None
}

impl NameRange {
    /// The error is a clause for the caller's message.
    pub fn parse(word: &str) -> Result<NameRange, String> {
        let (text, mut parts) = (word.to_ascii_lowercase(), Vec::new());
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once('[') {
            let place = text[..text.len() - after.len()].chars().count();
            let refuse = |problem: &str| format!("the `[` at character {place} {problem}");
            let (body, after) = after.split_once(']').ok_or_else(|| refuse(&format!("has no `]`; {FORM}")))?;
            if parts.len() == MAX_BRACKETS {
                return Err(refuse(&format!("is past the limit of {MAX_BRACKETS} ranges in a name")));
            }
            parts.push((before.to_owned(), parse_spans(body).map_err(|problem| refuse(&problem))?));
            rest = after;
        }
        let range = NameRange { suffix: rest.to_owned(), text: word.to_owned(), parts };
        let count = range.parts.iter().map(|(_, spans)| count(spans)).fold(1, u64::saturating_mul);
        if count > MAX_RANGE_NAMES {
            return Err(format!("the range has more than {MAX_RANGE_NAMES} names; use a label, or `*`"));
        }
        match flaw(&range.name(0), "-_.", MAX_HOST_NAME) {
            Some(_) if word.contains(['*', '?']) => Err("a name cannot have both a range and a wildcard".into()),
            Some(problem) => Err(format!("a name is letters, digits and `-_.`, but in the first name {problem}")),
            None => Ok(range),
        }
    }

    /// As it was typed.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// About what it costs, for each host of the fleet, to match it and to look for an unknown name.
    pub fn cost(&self) -> u64 {
        let spans: usize = self.parts.iter().map(|(_, spans)| spans.len()).sum();
        ((8 + spans) * self.parts.len()) as u64
    }

    pub fn matches(&self, name: &str) -> bool {
        name.strip_suffix(&self.suffix).is_some_and(|stem| matches_parts(&self.parts, stem))
    }

    /// Its names in order, each made when it is asked for.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.parts.iter().map(|(_, spans)| count(spans)).product()).map(|index| self.name(index))
    }

    /// The last range counts fastest.
    fn name(&self, mut index: u64) -> String {
        let mut name = self.suffix.clone();
        for (before, spans) in self.parts.iter().rev() {
            let mut within = index % count(spans);
            index /= count(spans);
            for span in spans {
                if within < span.count() {
                    name = format!("{before}{}{name}", span.spell(span.first + within as u32 * span.step));
                    break;
                }
                within -= span.count();
            }
        }
        name
    }
}

/// Digits may follow a range, so each length of its value is tried.
fn matches_parts(parts: &[(String, Vec<Span>)], text: &str) -> bool {
    let Some(((before, spans), later)) = parts.split_first() else { return text.is_empty() };
    let Some(text) = text.strip_prefix(before.as_str()) else { return false };
    let longest = text.bytes().take(MAX_DIGITS).take_while(u8::is_ascii_digit).count().max(1);
    let mut splits = (1..=longest).filter_map(|length| text.split_at_checked(length));
    splits.any(|(value, rest)| spans.iter().any(|span| span.contains(value)) && matches_parts(later, rest))
}

fn count(spans: &[Span]) -> u64 {
    spans.iter().map(Span::count).sum()
}

/// The error completes a sentence about the opening bracket.
fn parse_spans(body: &str) -> Result<Vec<Span>, String> {
    let body = body.trim();
    if body.len() > 1 && body.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        // A shell reads `[12]` as 1 or 2, and a cluster scheduler as 12.
        return Err(format!("could hold one value or several; drop the brackets, or {FORM}"));
    } else if body.split(',').count() > MAX_SPANS {
        return Err(format!("has more than the limit of {MAX_SPANS} items"));
    }
    let span = |item: &str| Span::parse(item).map_err(|problem| format!("holds {}, {problem}", quote(item.trim())));
    body.split(',').map(span).collect()
}

impl Span {
    fn parse(item: &str) -> Result<Span, String> {
        let malformed = || format!("which is no range; {FORM}");
        let sign = if item.contains(':') { ':' } else { '-' };
        let (first, last, step) = match Vec::from_iter(item.splitn(4, sign).map(str::trim))[..] {
            [only] => (only, only, "1"),
            [first, last] => (first, last, "1"),
            [first, last, step] if sign == ':' => (first, last, step),
            _ => return Err(malformed()),
        };
        let spelling = match first.as_bytes() {
            [b'a'..=b'z'] => Spelling::Letter,
            [b'0', _, ..] => Spelling::Digits(first.len()),
            _ => Spelling::Digits(1),
        };
        let step = Spelling::Digits(1).read(step).filter(|step| *step > 0).ok_or_else(malformed)?;
        match (spelling.read(first), spelling.read(last)) {
            (Some(first), Some(last)) if first <= last => Ok(Span { first, last, step, spelling }),
            (Some(_), Some(_)) => Err("which runs backwards".into()),
            _ => Err(malformed()),
        }
    }

    fn count(&self) -> u64 {
        u64::from((self.last - self.first) / self.step) + 1
    }

    fn contains(&self, text: &str) -> bool {
        let is_in =
            |value: u32| (self.first..=self.last).contains(&value) && (value - self.first).is_multiple_of(self.step);
        self.spelling.read(text).is_some_and(is_in)
    }

    fn spell(&self, value: u32) -> String {
        match self.spelling {
            Spelling::Digits(width) => format!("{value:0width$}"),
            Spelling::Letter => char::from(value as u8).into(),
        }
    }
}

impl Spelling {
    /// The value of text that is spelt exactly this way.
    fn read(self, text: &str) -> Option<u32> {
        match (self, text.as_bytes()) {
            (Spelling::Letter, [letter @ b'a'..=b'z']) => Some((*letter).into()),
            (Spelling::Digits(width), digits)
                if digits.len() <= MAX_DIGITS && digits.iter().all(u8::is_ascii_digit) =>
            {
                let is_padded_right = digits.len() == width || (digits.len() > width && digits[0] != b'0');
                text.parse().ok().filter(|_| is_padded_right)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_matches_exactly_the_names_that_it_lists() {
        let cases = [
            ("h[8:11]", "h8 h9 h10 h11"),
            ("h[08-11]", "h08 h09 h10 h11"),
            ("h[0-1,07,010]", "h0 h1 h07 h010"),
            ("h[098:100]", "h098 h099 h100"),
            ("h[0:11:5]", "h0 h5 h10"),
            ("[A:c].x", "a.x b.x c.x"),
            ("h[1-2][0-1]", "h10 h11 h20 h21"),
            ("h[1,10]0", "h10 h100"),
            ("r[1-2]n[a,b]", "r1na r1nb r2na r2nb"),
        ];
        for (text, names) in cases {
            let range = NameRange::parse(text).unwrap();
            assert_eq!(Vec::from_iter(range.names()).join(" "), names);
            for name in cases.iter().flat_map(|(_, names)| names.split(' ')).chain(["h", "", "h00", "hh8"]) {
                assert_eq!(range.matches(name), names.split(' ').any(|listed| listed == name), "{text} and {name}");
            }
        }
    }

    #[test]
    fn a_malformed_or_huge_range_is_refused() {
        for (text, cause) in [
            ("h[]", "which is no range"),
            ("h[1,]", "which is no range"),
            ("h[1-b]", "which is no range"),
            ("h[1:010]", "which is no range"),
            ("h[1:5:0]", "which is no range"),
            ("h[1-2-3]", "which is no range"),
            ("h[1:99999999999]", "which is no range"),
            ("h[3-1]", "holds `3-1`, which runs backwards"),
            ("h[12]", "one value or several"),
            ("h[0:100000]", "more than 100000 names"),
            ("[0:999999999][0:999999999][0:999999999]", "more than 100000 names"),
            ("[1][1][1][1][1]", "at character 13 is past the limit of 4"),
            ("h[1-2]*", "both a range and a wildcard"),
            ("h[1-2]]", "`]` at character 3"),
            (&format!("h[{}1]", "1,".repeat(MAX_SPANS)), "1000 items"),
        ] {
            let problem = NameRange::parse(text).unwrap_err();
            assert!(problem.contains(cause), "{text}: {problem}");
        }
    }

    #[test]
    fn only_a_colon_inside_a_names_range_does_not_end_a_target() {
        for (text, target) in [
            ("web-[01:10]:/srv/[a:b]", "web-[01:10]"),
            ("role=web&!web-[1:2,4]:x", "role=web&!web-[1:2,4]"),
            ("rack=[a:b]", "rack=[a"),
            ("@list[a:b]", "@list[a"),
            ("web-[1:/srv/x]", "web-[1"),
        ] {
            assert_eq!(split_at_colon(text).unwrap().0, target);
        }
        assert_eq!(split_at_colon("web-[1:2]"), None);
    }
}
