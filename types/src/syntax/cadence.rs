//! When a schedule ticks: by a cron line in a time zone, or at a fixed period.

pub mod dialect;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::duration::{MAX_DURATION, format_duration};
use super::error::{SyntaxError, did_you_mean, escape, nearest, quote};
use super::zone;

/// The longest cron line, in bytes.
const MAX_CRON_LINE: usize = 512;
/// The shortest period of [`Cadence::every`].
pub const MIN_PERIOD: Duration = Duration::from_secs(1);

const NICKNAMES: [&str; 7] = ["@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually"];
const FIELDS: [&str; 6] = ["second", "minute", "hour", "day of the month", "month", "day of the week"];

/// The times at which a schedule ticks.
///
/// When daylight saving skips an hour, the ticks of a line with fixed hours that fall in it become one, right after the
/// gap; when an hour repeats, they fire in its first pass only. A line whose hour is a wildcard (`*`, `*/2`) ticks
/// whenever the clock matches, so that `*/5 * * * *` fires every five minutes of real time throughout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cadence(Rhythm);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Rhythm {
    Cron { line: String, cron: Arc<Cron>, zone: TimeZone },
    Every(Duration),
}

impl Cadence {
    /// A line of five fields, or six with seconds first, or a name such as `@daily`. The zone defaults to UTC.
    pub fn cron(line: &str, timezone: Option<&str>) -> Result<Self, SyntaxError> {
        let zone = zone::find(timezone.unwrap_or_default()).map_err(SyntaxError::new)?;
        let cron = read_cron(line.trim()).map_err(|problem| {
            let form = "write minute, hour, day, month and weekday, as in `*/5 * * * *` or `30 4 * * Mon-Fri`";
            SyntaxError::invalid("cron line", line.trim(), format!("{problem}; {form}"))
        })?;
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(Self(Rhythm::Cron { line, cron: Arc::new(cron), zone }))
    }

    /// A tick each `period` of real time, from [`MIN_PERIOD`] to [`MAX_DURATION`].
    pub fn every(period: Duration) -> Result<Self, SyntaxError> {
        if !(MIN_PERIOD..=MAX_DURATION).contains(&period) {
            let problem = "it must be from 1s to 10 years, as in `30s`";
            return Err(SyntaxError::invalid("period", &format_duration(period), problem));
        }
        Ok(Self(Rhythm::Every(period)))
    }

    /// The first tick strictly after `after_ms`, in Unix milliseconds. A period ticks at `anchor_ms` and at each whole
    /// period after it; a cron line ignores the anchor.
    pub fn next_after(&self, anchor_ms: i64, after_ms: i64) -> Option<i64> {
        match &self.0 {
            Rhythm::Every(_) if after_ms < anchor_ms => Some(anchor_ms),
            Rhythm::Every(period) => {
                let period = period.as_millis() as i64;
                after_ms.checked_add(period - after_ms.checked_sub(anchor_ms)? % period)
            }
            Rhythm::Cron { cron, zone, .. } => {
                let after = Timestamp::from_second(after_ms.div_euclid(1000)).ok()?;
                let after = jiff::ZonedDateTime::new(after, zone.clone());
                Some(cron.find_next_occurrence(&after, false).ok()?.timestamp().as_millisecond())
            }
        }
    }
}

impl fmt::Display for Cadence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Rhythm::Cron { line, zone, .. } => write!(f, "{line} {}", zone.iana_name().unwrap_or("UTC")),
            Rhythm::Every(period) => write!(f, "every {}", format_duration(*period)),
        }
    }
}

fn read_cron(line: &str) -> Result<Cron, String> {
    if line.len() > MAX_CRON_LINE {
        return Err(format!("it is longer than {MAX_CRON_LINE} bytes"));
    }
    let fields: Vec<&str> = line.split_whitespace().collect();
    if line.starts_with('@') {
        if !NICKNAMES.iter().any(|name| name.eq_ignore_ascii_case(line)) {
            return Err(format!("it is not one of {}{}", NICKNAMES.join(", "), did_you_mean(nearest(line, NICKNAMES))));
        }
    } else if !matches!(fields.len(), 5 | 6) {
        return Err(format!("it needs 5 fields, or 6 with seconds first, and has {}", fields.len()));
    }
    let parse = |rule| CronParser::builder().fixed_time_rule(rule).build().parse(line);
    let mut cron = parse(FixedTimeRule::SingleValue).map_err(|error| blame(&fields, &error))?;
    // By itself croner takes `0,30 2 * * *` or `*/15 2 * * *` for an interval, which loses the ticks of a skipped hour
    // and doubles those of a repeated one. The hour alone should decide that.
    let hours = cron.pattern.hours.values().len();
    let hour_is_starred = fields.iter().rev().nth(3).is_some_and(|hour| hour.starts_with('*'));
    if hours == 1 || (hours < 24 && !hour_is_starred) {
        cron = parse(FixedTimeRule::All).map_err(|error| blame(&fields, &error))?;
    }
    // No line names a year, so one that fires at all does so again and again, whenever the search starts.
    match cron.find_next_occurrence(&jiff::civil::date(2000, 1, 1).at(0, 0, 0, 0), true) {
        Ok(_) => Ok(cron),
        Err(_) => Err("it never fires, because no date fits it".to_owned()),
    }
}

/// croner does not say which field it refused, so each is tried alone among wildcards.
fn blame(fields: &[&str], error: &croner::CronError) -> String {
    let skipped = FIELDS.len().saturating_sub(fields.len());
    let culprit = fields.iter().zip(skipped..FIELDS.len()).find_map(|(field, index)| {
        let mut alone = ["*"; 6];
        alone[index] = field;
        let error = alone.join(" ").parse::<Cron>().err()?;
        Some(format!("the {} {} is wrong ({})", FIELDS[index], quote(field), reason(&error)))
    });
    culprit.unwrap_or_else(|| reason(error))
}

fn reason(error: &croner::CronError) -> String {
    escape(error.to_string().trim_start_matches("Component error: ").trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::syntax::{assert_refused, seeded, unix_ms};

    #[track_caller]
    fn assert_berlin_ticks(line: &str, after: &str, expected: &[&str]) {
        let cadence = Cadence::cron(line, Some("Europe/Berlin")).unwrap();
        let mut at = unix_ms(&format!("2026-{after}"));
        for tick in expected {
            at = cadence.next_after(0, at).unwrap();
            assert_eq!(at, unix_ms(&format!("2026-{tick}")), "{line} at {tick}");
        }
    }

    #[test]
    fn lines_may_have_seconds_names_and_stray_spaces() {
        assert_berlin_ticks("*/20 * * * * *", "06-01T10:00:19.999Z", &["06-01T10:00:20Z", "06-01T10:00:40Z"]);
        assert_berlin_ticks(" 30  4 * * mon-FRI ", "06-05T10:00Z", &["06-08T04:30+02"]);
        assert_berlin_ticks("@Daily", "06-01T10:00Z", &["06-02T00:00+02"]);
        assert_eq!(Cadence::cron("0 0 29 2 *", None).unwrap().next_after(0, 0), Some(unix_ms("1972-02-29T00:00Z")));
    }

    #[test]
    fn fixed_ticks_in_the_skipped_hour_fire_once_after_the_gap() {
        assert_berlin_ticks("30 2 * * *", "03-29T00:00+01", &["03-29T03:00+02", "03-30T02:30+02"]);
        assert_berlin_ticks("*/15 2 * * *", "03-29T00:00+01", &["03-29T03:00+02", "03-30T02:00+02"]);
        assert_berlin_ticks("0 2,3 * * *", "03-29T00:00+01", &["03-29T03:00+02", "03-30T02:00+02"]);
    }

    #[test]
    fn fixed_ticks_in_the_repeated_hour_fire_once() {
        assert_berlin_ticks("30 2 * * *", "10-25T00:00+02", &["10-25T02:30+02", "10-26T02:30+01"]);
        assert_berlin_ticks("0,30 2 * * *", "10-25T02:00+02", &["10-25T02:30+02", "10-26T02:00+01"]);
    }

    #[test]
    fn a_search_from_the_second_pass_does_not_repeat_a_fixed_tick() {
        assert_berlin_ticks("30 2 * * *", "10-25T02:10+01", &["10-26T02:30+01"]);
        assert_berlin_ticks("30 * * * *", "10-25T02:10+01", &["10-25T02:30+01"]);
    }

    #[test]
    fn a_wildcard_hour_keeps_its_rhythm_through_both_changes() {
        for line in ["30 * * * *", "30 0-23 * * *"] {
            assert_berlin_ticks(line, "03-29T00:00Z", &["03-29T00:30Z", "03-29T01:30Z", "03-29T02:30Z"]);
            assert_berlin_ticks(line, "10-25T00:00Z", &["10-25T00:30Z", "10-25T01:30Z", "10-25T02:30Z"]);
        }
    }

    #[test]
    fn a_period_ticks_on_multiples_from_its_anchor() {
        let cadence = Cadence::every(Duration::from_secs(30)).unwrap();
        let ticks = [-90_000, 500, 30_499, 30_500, i64::MAX].map(|after| cadence.next_after(500, after));
        assert_eq!(ticks, [Some(500), Some(30_500), Some(30_500), Some(60_500), None]);
        assert_refused(Cadence::every(Duration::from_millis(999)), "from 1s");
    }

    #[test]
    fn a_bad_line_is_refused_with_its_cause() {
        for (line, cause) in [
            ("* * * *", "has 4"),
            ("0 0 0 1 1 * 2030", "has 7"),
            ("0 25 * * *", "the hour `25`"),
            ("*/0 * * * *", "the minute `*/0`"),
            ("61 0 0 * * *", "the second `61`"),
            ("0 0 * * Moonday", "the day of the week `Moonday`"),
            ("0 0 30 2 *", "never fires"),
            ("@dialy", "did you mean `@daily`"),
            ("@reboot", "not one of"),
        ] {
            assert_refused(Cadence::cron(line, None), cause);
        }
        assert_refused(Cadence::cron("@daily", Some("Europe/Berln")), "did you mean `Europe/Berlin`");
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn ticks_around_a_clock_change_are_those_of_a_scan(
            name in prop::sample::select(vec!["Europe/Berlin", "Australia/Lord_Howe", "America/Havana", "America/Nuuk"]),
            skipped_changes in 0..2usize,
            minutes in prop::array::uniform2(prop::sample::select(vec![0i8, 15, 30, 59])),
            hours in prop::option::weighted(0.75, prop::array::uniform2(prop::sample::select(vec![23i8, 0, 1, 2, 3]))),
            from_change in -9_000_000..9_000_000i64,
        ) {
            let zone = zone::find(name).unwrap();
            let year = Timestamp::from_millisecond(unix_ms("2026-01-01T00:00Z")).unwrap();
            let change = zone.following(year).nth(skipped_changes).unwrap().timestamp().as_second() / 60;
            let after = change * 60_000 + from_change;

            // Minutes are counted from 1970. A fixed tick fires when the wall clock first reaches or passes it.
            let offset = |minute: i64| zone.to_offset(Timestamp::from_second(minute * 60).unwrap()).seconds();
            let wall = |minute: i64| minute + i64::from(offset(minute)) / 60;
            let fits = |wall: i64| {
                minutes.contains(&((wall % 60) as i8)) && hours.is_none_or(|h| h.contains(&((wall / 60 % 24) as i8)))
            };
            let mut reached = wall(change - 300);
            let expected = (change - 299..).find(|&minute| {
                let fires = if hours.is_some() { (reached + 1..=wall(minute)).any(fits) } else { fits(wall(minute)) };
                reached = reached.max(wall(minute));
                fires && minute * 60_000 > after
            });

            let hour_field = hours.map_or("*".to_owned(), |[a, b]| format!("{a},{b}"));
            let cadence = Cadence::cron(&format!("{},{} {hour_field} * * *", minutes[0], minutes[1]), Some(name));
            prop_assert_eq!(cadence.unwrap().next_after(0, after), expected.map(|minute| minute * 60_000));
        }
    }
}
