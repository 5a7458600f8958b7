//! Durations such as `1h30m`: read, written exactly, and rounded for people.

use std::time::Duration;

use super::error::{SyntaxError, did_you_mean, nearest, quote};
use super::number::Decimal;

/// The longest duration: ten years.
pub const MAX_DURATION: Duration = Duration::from_millis(3653 * DAY);

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

const UNITS: [(u64, &[&str]); 6] = [
    (7 * DAY, &["w", "wk", "wks", "week", "weeks"]),
    (DAY, &["d", "day", "days"]),
    (HOUR, &["h", "hr", "hrs", "hour", "hours"]),
    (MINUTE, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "msec", "msecs", "millisecond", "milliseconds"]),
];

/// Parses `500ms`, `1.5h`, `1h30m`, `10 min` or `0` into whole milliseconds. A day is always 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, SyntaxError> {
    let text = text.trim();
    milliseconds(text).map(Duration::from_millis).map_err(|problem| {
        SyntaxError::invalid("duration", text, format!("{problem}; write it like `500ms`, `10s`, `1h30m` or `2d`"))
    })
}

fn milliseconds(text: &str) -> Result<u64, String> {
    if text.is_empty() {
        return Err("it is empty".to_owned());
    }
    if text.starts_with('-') {
        return Err("it is negative".to_owned());
    }
    let (mut rest, mut total, mut previous_unit) = (text, 0, None);
    while !rest.is_empty() {
        let (number, tail) = Decimal::split(rest).ok_or_else(|| format!("cannot read a number at {}", quote(rest)))?;
        let (name, tail) = tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        let is_first = previous_unit.is_none();
        let unit = match name {
            "" if is_first && tail.is_empty() && number.is_zero() => return Ok(0),
            "" if is_first && tail.is_empty() => {
                return Err(format!("it has no unit{}", did_you_mean(Some(format!("{text}s")))));
            }
            "" => return Err(format!("the number at {} has no unit", quote(rest))),
            // Read as minutes, `--retain 3M` would throw away three months of history.
            "M" if is_first => return Err("`M` could mean minutes or months, so use `m` or `d`".to_owned()),
            _ => unit_named(name)?,
        };
        if previous_unit.replace(unit).is_some_and(|previous| previous <= unit) {
            return Err("units must go from large to small, each once".to_owned());
        }
        total += number.times_exactly(unit).ok_or("it is not a whole number of milliseconds")?;
        rest = tail.trim_start();
    }
    if total > MAX_DURATION.as_millis() {
        return Err("it is longer than 10 years".to_owned());
    }
    Ok(total as u64)
}

fn unit_named(name: &str) -> Result<u64, String> {
    let known = UNITS.iter().find(|(_, names)| names.iter().any(|known| known.eq_ignore_ascii_case(name)));
    known.map(|(unit, _)| *unit).ok_or_else(|| {
        // Any short word is one edit away from some abbreviation.
        let words = UNITS.iter().flat_map(|(_, names)| names.iter()).filter(|word| word.len() > 3);
        format!("{} is not one of the units ms, s, m, h, d and w{}", quote(name), did_you_mean(nearest(name, words)))
    })
}

/// Writes a duration to the millisecond, in a form that [`parse_duration`] reads back: `10s`, `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    let mut rest = duration.as_millis();
    if rest == 0 {
        return "0s".to_owned();
    }
    let mut text = String::new();
    // Weeks are left out: `30d` is easier to read than `4w2d`.
    for (unit, names) in &UNITS[1..] {
        let count = rest / u128::from(*unit);
        rest %= u128::from(*unit);
        if count > 0 {
            text += &format!("{count}{}", names[0]);
        }
    }
    text
}

/// Writes a duration roughly, in one unit: `120ms`, `4.2s`, `3m`, `3h`, `5d`.
pub fn format_age(age: Duration) -> String {
    let ms = age.as_millis();
    let rounded = |unit: u64| (ms + u128::from(unit / 2)) / u128::from(unit);
    let tenths = rounded(SECOND / 10);
    if ms < SECOND.into() {
        format!("{ms}ms")
    } else if tenths < 100 {
        format!("{}.{}s", tenths / 10, tenths % 10)
    } else if rounded(SECOND) < 120 {
        format!("{}s", rounded(SECOND))
    } else if rounded(MINUTE) < 120 {
        format!("{}m", rounded(MINUTE))
    } else if rounded(HOUR) < 48 {
        format!("{}h", rounded(HOUR))
    } else {
        format!("{}d", rounded(DAY))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::syntax::{assert_refused, seeded};

    #[test]
    fn the_usual_spellings_are_read() {
        for (text, ms) in [
            ("0", 0),
            ("500ms", 500),
            (" 10S ", 10_000),
            (".5s", 500),
            ("1.5h", 90 * MINUTE),
            ("1H 30M", 90 * MINUTE),
            ("10 min", 10 * MINUTE),
            ("1w2d", 9 * DAY),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
    }

    #[test]
    fn a_doubtful_duration_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "empty"),
            ("10", "did you mean `10s`"),
            ("1h30", "`30` has no unit"),
            ("-5s", "negative"),
            ("3M", "minutes or months"),
            ("5 minuts", "did you mean `minute"),
            ("1s1s", "large to small"),
            ("0.5ms", "whole number"),
            ("1.2.3s", "cannot read a number"),
            ("3654d", "10 years"),
            ("9999999999999999999w", "10 years"),
        ] {
            assert_refused(parse_duration(text), cause);
        }
    }

    #[test]
    fn durations_are_written_exactly_and_ages_roughly() {
        for (ms, exact, rough) in [
            (0, "0s", "0ms"),
            (120, "120ms", "120ms"),
            (4_240, "4s240ms", "4.2s"),
            (9_970, "9s970ms", "10s"),
            (170_000, "2m50s", "3m"),
            (90 * MINUTE, "1h30m", "90m"),
            (3 * HOUR, "3h", "3h"),
            (30 * DAY, "30d", "30d"),
        ] {
            let duration = Duration::from_millis(ms);
            assert_eq!((format_duration(duration).as_str(), format_age(duration).as_str()), (exact, rough));
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_written_duration_reads_back(ms in 0..=3653 * DAY, shift in 0..40) {
            let duration = Duration::from_millis(ms >> shift);
            prop_assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
        }
    }
}
