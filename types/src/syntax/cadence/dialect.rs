//! Finds the cron lines that the parser would read differently from the scheduler that they were written for.
//!
//! A stored line must keep its ticks, so the way in which lines are read never changes. A new line is instead refused,
//! or stored in a spelling that means what its author did: a `+` before the weekday makes a day fit both day fields.
//! Every release reads that spelling alike.

use crate::syntax::SyntaxError;
use crate::syntax::error::quote;

const WEEKDAYS: [&str; 7] = ["Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"];

/// The line to store for one that is being added.
pub fn admit(line: &str) -> Result<String, SyntaxError> {
    if let Some(problem) = explain_year(line).or_else(|| explain_quartz(line)) {
        return Err(SyntaxError::invalid("cron line", line.trim(), problem));
    }
    Ok(match day_fields(line) {
        Some((day, weekday)) if needs_both(day, weekday) => with_weekday(line, &format!("+{weekday}")),
        _ => line.to_owned(),
    })
}

/// A stored line without the `+` that [`admit`] would add again.
pub fn as_written(line: &str) -> String {
    match day_fields(line).and_then(|(day, weekday)| Some((day, weekday.strip_prefix('+')?))) {
        Some((day, weekday)) if needs_both(day, weekday) => with_weekday(line, weekday),
        _ => line.to_owned(),
    }
}

/// A line that ticks as a stored one does, and that [`admit`] leaves as it is. For most lines it is the line itself.
pub fn equivalent(line: &str) -> String {
    let mut fields: Vec<String> = line.split_whitespace().map(str::to_owned).collect();
    let Some((day, weekday)) = day_fields(line) else { return fields.join(" ") };
    let last = fields.len() - 1;
    if needs_both(day, weekday) {
        // It ticks on the days that fit either field, as crontab does once neither starts with `*`.
        for (index, whole_range) in [(last - 2, "1-31"), (last, "0-6")] {
            if let Some(rest) = fields[index].strip_prefix('*') {
                fields[index] = format!("{whole_range}{rest}");
            }
        }
    } else if let Some(named) = explain_quartz(line).and_then(|_| with_names(weekday, 0)) {
        fields[last] = named;
    }
    fields.join(" ")
}

/// A warning about a stored line that [`admit`] would have changed or refused.
pub fn warning(line: &str) -> Option<String> {
    let (day, weekday) = day_fields(line)?;
    if let Some(problem) = explain_year(line) {
        return Some(format!("it may tick at the wrong times: {problem}"));
    }
    if needs_both(day, weekday) {
        return Some(format!(
            "it ticks on each day that fits either {} or {}, where crontab takes only those that fit both; add the \
             schedule again to get those",
            quote(day),
            quote(weekday)
        ));
    }
    explain_quartz(line).map(|problem| format!("it may tick a day late: {problem}"))
}

fn day_fields(line: &str) -> Option<(&str, &str)> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, day, _, weekday] | [_, _, _, day, _, weekday] => Some((day, weekday)),
        _ => None,
    }
}

/// In crontab a day need fit only one of the two fields, unless one of them starts with `*`. The parser makes that
/// exception only for a `*` that stands alone, and so differs for `*/2`.
fn needs_both(day: &str, weekday: &str) -> bool {
    let is_open = |field: &str| matches!(field.split(',').next(), Some("*" | "?"));
    (day.starts_with('*') || weekday.starts_with('*'))
        && !is_open(day)
        && !is_open(weekday)
        && !weekday.starts_with('+')
}

/// AWS has six fields, from the minute to the year, with a `?` for the day or the weekday. Read with the seconds first,
/// those two are the hour and the month, where no scheduler puts a `?`.
fn explain_year(line: &str) -> Option<String> {
    let ([_, _, "?", _, _, _] | [_, _, _, _, "?", _]) = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    Some("six fields start with the second here, and do not end with the year as in AWS; leave the year out".to_owned())
}

/// Quartz and AWS want a `?` for the day if there is a weekday, and count weekdays from 1 for Sunday. Spring and
/// Kubernetes take the same form and count from 0, so the numbers alone cannot tell which days are meant.
fn explain_quartz(line: &str) -> Option<String> {
    let ("?", weekday) = day_fields(line)? else { return None };
    let (in_quartz, in_crontab) = (with_names(weekday, 1)?, with_names(weekday, 0)?);
    (in_quartz != in_crontab).then(|| {
        format!(
            "Quartz counts weekdays from 1 for Sunday, and crontab from 0; write {} for Quartz's days, or {} for \
             crontab's",
            quote(&with_weekday(line, &in_quartz)),
            quote(&with_weekday(line, &in_crontab))
        )
    })
}

/// A weekday field with names in place of its numbers. Returns `None` if one is no weekday when `sunday` is Sunday.
fn with_names(field: &str, sunday: usize) -> Option<String> {
    let mut named = String::new();
    for part in field.split_inclusive([',', '-']) {
        // The number after a `/` or `#` is a step or a week.
        let (digits, rest) = part.split_at(part.find(|c: char| !c.is_ascii_digit()).unwrap_or(part.len()));
        if !digits.is_empty() {
            let number = digits.parse::<usize>().ok().filter(|number| *number <= 7)?;
            named.push_str(WEEKDAYS[number.checked_sub(sunday)? % 7]);
        }
        named.push_str(rest);
    }
    Some(named)
}

fn with_weekday(line: &str, weekday: &str) -> String {
    let line = line.trim_end();
    format!("{}{weekday}", line.trim_end_matches(|c: char| !c.is_whitespace()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::{Cadence, assert_refused, unix_ms};

    /// The days of June 2026 on which a stored line ticks. The first is a Monday.
    fn days(line: &str) -> Vec<i64> {
        let (cadence, start) = (Cadence::cron(line, None).unwrap(), unix_ms("2026-06-01T00:00Z"));
        let ticks = std::iter::successors(cadence.next_after(0, start), |tick| cadence.next_after(0, *tick));
        ticks.map(|tick| 1 + (tick - start) / 86_400_000).take_while(|day| *day <= 30).collect()
    }

    #[test]
    fn a_day_field_that_starts_with_a_star_must_fit_with_the_other() {
        for (line, expected) in [
            ("0 3 */2 * Mon", &[1, 15, 29][..]),
            ("0 0 3 */7 * 1,2", &[1, 8, 15, 22, 29]),
            ("0 3 */1 * Sun", &[7, 14, 21, 28]),
            (" 0 3 1-7 * */7 ", &[7]),
        ] {
            let stored = admit(line).unwrap();
            assert_eq!(days(&stored), expected, "{line}");
            assert_eq!((as_written(&stored).trim(), warning(&stored)), (line.trim(), None));
            assert_eq!(admit(&stored).unwrap(), stored);
        }
    }

    #[test]
    fn other_lines_are_stored_as_they_are() {
        for line in [
            "0 3 1,15 * Mon",
            "0 3 1-31/2 * Mon",
            "0 3 */2 * *",
            "0 3 * * */2",
            "0 3 1 * +Mon",
            "0 0 9 * * 1-5",
            "0 9 ? * Mon-Fri",
            "0 0 9 ? * Mon-Fri",
            "0 0 9 ? * Fri#3",
            "0 0 9 ? * 0",
            "0 0 9 */2 * ?",
            "@daily",
        ] {
            assert_eq!((admit(line).unwrap().as_str(), as_written(line).as_str(), warning(line)), (line, line, None));
        }
        assert_eq!(days("0 3 2,16 * Mon"), [1, 2, 8, 15, 16, 22, 29]);
    }

    #[test]
    fn a_quartz_line_with_a_numeric_weekday_is_refused_with_a_spelling_that_works() {
        for (weekday, spelling, expected) in [
            ("2-3", "Mon-Tue", &[1, 2, 8, 9, 15, 16, 22, 23, 29, 30][..]),
            ("1,7", "Sun,Sat", &[6, 7, 13, 14, 20, 21, 27, 28]),
            ("6#3", "Fri#3", &[19]),
            ("6L", "FriL", &[26]),
        ] {
            let right = format!("0 0 9 ? * {spelling}");
            assert_refused(admit(&format!("0 0 9 ? * {weekday}")), &format!("`{right}` for Quartz's"));
            assert_eq!(days(&admit(&right).unwrap()), expected);
        }
    }

    #[test]
    fn a_line_from_aws_is_refused_with_or_without_its_year() {
        assert_refused(admit("0 9 ? * 2"), "`0 9 ? * Mon` for Quartz's");
        assert!(warning("0 9 ? * 2").unwrap().contains("a day late"));
        assert_eq!(days("0 9 ? * 2"), [2, 9, 16, 23, 30]);
        for line in ["0 9 ? * 2 *", "0 9 1 * ? *"] {
            assert_refused(admit(line), "leave the year out");
        }
    }

    #[test]
    fn every_stored_line_has_an_equivalent_that_can_be_added() {
        let ticks = |line: &str| {
            let cadence = Cadence::cron(line, None).unwrap();
            Vec::from_iter(std::iter::successors(Some(0), |tick| cadence.next_after(0, *tick)).take(200))
        };
        let old =
            ["0 3 */10 * Mon", "0 3 1-7 * */7", "0 3 */2 * */3", "0 0 3 */7 * 1,2", "0 9 ? * 2-6", "0 0 9 ? * 6#3"];
        for line in old.into_iter().chain(["0 9 ? * 5-7", "0 9 ? * 1-5/2"]) {
            let same = equivalent(line);
            assert_ne!(same, line);
            assert_eq!((admit(&same).unwrap(), ticks(&same)), (same.clone(), ticks(line)), "{line}");
        }
        for line in ["@daily", "0 3 */2 * +Mon", "0 3 1,15 * Mon", "0 9 ? * Mon-Fri"] {
            assert_eq!(equivalent(line), line);
        }
    }

    #[test]
    fn a_stored_line_keeps_its_ticks_and_gets_a_warning() {
        assert_eq!(days("0 3 */10 * Mon"), [1, 8, 11, 15, 21, 22, 29]);
        assert!(warning("0 3 */10 * Mon").unwrap().contains("either `*/10` or `Mon`"));
        assert_eq!(days("0 0 9 ? * 2"), [2, 9, 16, 23, 30]);
        assert!(warning("0 0 9 ? * 2").unwrap().contains("`0 0 9 ? * Mon`"));
    }
}
