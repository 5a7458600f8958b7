//! Weekly windows of local time, and the next instant that a set of them allows.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::error::{SyntaxError, did_you_mean, nearest, quote};
use super::zone;

/// The longest text of a window, in bytes.
const MAX_WINDOW_TEXT: usize = 256;
/// How far [`next_allowed`] looks. Windows repeat weekly and their zones' offsets yearly, so a little over a year
/// shows every way in which they combine.
pub const HORIZON_DAYS: i64 = 400;

const MINUTE_MS: i64 = 60_000;
const DAY_MS: i64 = 24 * 60 * MINUTE_MS;
const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const EVERY_DAY: [bool; 7] = [true; 7];
const DASHES: [char; 2] = ['-', '–'];

/// The earliest Unix millisecond from `now_ms` on that is inside one of `only_during`, if there are any, and outside
/// all of `not_during`. `None` if there is none within [`HORIZON_DAYS`].
pub fn next_allowed(now_ms: i64, only_during: &[Window], not_during: &[Window]) -> Option<i64> {
    let mut at = now_ms;
    while at <= now_ms.saturating_add(HORIZON_DAYS * DAY_MS) {
        at = if let Some(blackout) = not_during.iter().find(|window| window.contains(at)) {
            blackout.next_edge(at)?
        } else if only_during.is_empty() || only_during.iter().any(|window| window.contains(at)) {
            return Some(at);
        } else {
            only_during.iter().filter_map(|window| window.next_edge(at)).min()?
        };
    }
    None
}

/// A span of local time that recurs, such as `Mon-Fri 04:00-07:00 Europe/Berlin`.
///
/// It includes its start and excludes its end. If it crosses midnight, the days are those on which it starts. It follows
/// the wall clock, so daylight saving can shorten it, skip it or repeat it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// From Monday.
    days: [bool; 7],
    /// Milliseconds after local midnight, as is `end`.
    start: i64,
    end: i64,
    zone: TimeZone,
}

impl Window {
    /// Whether the Unix millisecond `ms` is inside the window.
    pub fn contains(&self, ms: i64) -> bool {
        let Some((day, time)) = self.local(ms) else { return false };
        // Day 0, the first of 1970, was a Thursday.
        let starts_on = |day: i64| self.days[(day + 3).rem_euclid(7) as usize];
        if self.start < self.end {
            starts_on(day) && (self.start..self.end).contains(&time)
        } else {
            (starts_on(day) && time >= self.start) || (starts_on(day - 1) && time < self.end)
        }
    }

    /// The first instant after `ms` at which `contains` can change: the clock reaches the start or the end, or is reset.
    fn next_edge(&self, ms: i64) -> Option<i64> {
        let (_, time) = self.local(ms)?;
        let wait = |edge: i64| (edge - time - 1).rem_euclid(DAY_MS) + 1;
        let edge = ms + wait(self.start).min(wait(self.end));
        let reset = self.zone.following(whole_second(ms)?).next();
        Some(reset.map_or(edge, |reset| edge.min(reset.timestamp().as_millisecond())))
    }

    /// The local day, counted from 1970, and the milliseconds since its midnight.
    fn local(&self, ms: i64) -> Option<(i64, i64)> {
        let offset = self.zone.to_offset(whole_second(ms)?);
        let local = ms + i64::from(offset.seconds()) * 1000;
        Some((local.div_euclid(DAY_MS), local.rem_euclid(DAY_MS)))
    }

    fn read(text: &str) -> Result<Self, String> {
        if text.len() > MAX_WINDOW_TEXT {
            return Err(format!("it is longer than {MAX_WINDOW_TEXT} bytes"));
        }
        let first_digit = text.find(|c: char| c.is_ascii_digit());
        let (days, rest) = text.split_at(first_digit.ok_or("it has no times (a whole day is `00:00-24:00`)")?);
        let (start, rest) = rest.split_once(DASHES).ok_or("it needs a start and an end with `-` between them")?;
        let (end, zone) = rest.trim().split_once(char::is_whitespace).unwrap_or((rest.trim(), ""));
        let (start, end) = (read_time(start.trim())?, read_time(end)?);
        if start == DAY_MS {
            return Err("it cannot start at `24:00`, which is `00:00` of the next day".to_owned());
        }
        if start == end {
            return Err("it ends when it starts (a whole day is `00:00-24:00`)".to_owned());
        }
        Ok(Self { days: read_days(days)?, start, end, zone: zone::find(zone)? })
    }
}

impl FromStr for Window {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let text = text.trim();
        Self::read(text).map_err(|problem| {
            let form = "write it like `Mon-Fri 04:00-07:00 Europe/Berlin` or `22:00-06:00`";
            SyntaxError::invalid("window", text, format!("{problem}; {form}"))
        })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.days != EVERY_DAY {
            let chosen: Vec<usize> = (0..7).filter(|&day| self.days[day]).collect();
            let spans = chosen.chunk_by(|day, next| day + 1 == *next).map(|span| match span {
                [first, .., last] => format!("{}-{}", &DAYS[*first][..3], &DAYS[*last][..3]),
                _ => DAYS[span[0]][..3].to_owned(),
            });
            write!(f, "{} ", spans.collect::<Vec<_>>().join(","))?;
        }
        let clock = |ms: i64| format!("{:02}:{:02}", ms / MINUTE_MS / 60, ms / MINUTE_MS % 60);
        write!(f, "{}-{} {}", clock(self.start), clock(self.end), self.zone.iana_name().unwrap_or("UTC"))
    }
}

fn whole_second(ms: i64) -> Option<Timestamp> {
    Timestamp::from_second(ms.div_euclid(1000)).ok()
}

fn read_time(text: &str) -> Result<i64, String> {
    let number = |digits: &str| digits.parse::<u8>().ok().filter(|_| !digits.starts_with('+')).map(i64::from);
    let parts = text.split_once(':').filter(|(hour, minute)| hour.len() <= 2 && minute.len() == 2);
    match parts.and_then(|(hour, minute)| number(hour).zip(number(minute))) {
        Some((hour @ 0..24, minute @ 0..60) | (hour @ 24, minute @ 0)) => Ok((hour * 60 + minute) * MINUTE_MS),
        _ => Err(format!("{} is not a time from `00:00` to `24:00`", quote(text))),
    }
}

fn read_days(text: &str) -> Result<[bool; 7], String> {
    if text.trim().is_empty() {
        return Ok(EVERY_DAY);
    }
    let mut days = [false; 7];
    for span in text.split(',') {
        let (first, last) = span.split_once(DASHES).unwrap_or((span, span));
        let (first, last) = (read_day(first.trim())?, read_day(last.trim())?);
        for step in 0..=(last + 7 - first) % 7 {
            days[(first + step) % 7] = true;
        }
    }
    Ok(days)
}

fn read_day(text: &str) -> Result<usize, String> {
    let abbreviates = |day: &&str| day.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text));
    DAYS.iter().position(abbreviates).filter(|_| text.len() >= 2).ok_or_else(|| {
        let spelling = nearest(text, DAYS.into_iter().flat_map(|day| [&day[..3], day]));
        format!("{} is not a day of the week{}", quote(text), did_you_mean(spelling))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::syntax::{assert_refused, seeded, unix_ms};

    fn window(text: &str) -> Window {
        text.parse().unwrap()
    }

    #[test]
    fn the_usual_spellings_are_read() {
        for (text, canonical) in [
            ("Mon-Fri 04:00-07:00 Europe/Berlin", "Mon-Fri 04:00-07:00 Europe/Berlin"),
            (" 4:00 – 7:30 ", "04:00-07:30 UTC"),
            ("friday - MON, Wed 22:00-24:00 utc", "Mon,Wed,Fri-Sun 22:00-24:00 UTC"),
            ("Tues 22:00-06:00 america/port-au-prince", "Tue 22:00-06:00 America/Port-au-Prince"),
        ] {
            assert_eq!(window(text).to_string(), canonical);
        }
    }

    #[test]
    fn a_bad_window_is_refused_with_its_cause() {
        for (text, cause) in [
            ("Sat-Sun", "no times"),
            ("04:00", "a start and an end"),
            ("4-7", "`4` is not a time"),
            ("04:00-24:01", "`24:01` is not a time"),
            ("04:60-07:00", "`04:60` is not a time"),
            ("24:00-07:00", "cannot start"),
            ("04:00-04:00", "ends when it starts"),
            ("Mon-Fir 04:00-07:00", "did you mean `Fri`"),
            ("Mon, 04:00-07:00", "not a day"),
            ("04:00-07:00 Berlin", "did you mean `Europe/Berlin`"),
        ] {
            assert_refused(text.parse::<Window>(), cause);
        }
    }

    #[test]
    fn a_window_that_crosses_midnight_belongs_to_the_day_it_starts() {
        let night = window("Fri 22:00-06:00");
        let inside = ["05T05:00:00", "05T22:00:00", "06T05:59:59.999", "06T06:00:00", "06T23:00:00"]
            .map(|time| night.contains(unix_ms(&format!("2026-06-{time}Z"))));
        assert_eq!(inside, [false, true, true, false, false]);
    }

    #[test]
    fn a_blackout_that_ends_in_the_skipped_hour_ends_with_the_gap() {
        let blackout = [window("01:00-02:30 Europe/Berlin")];
        let allowed = next_allowed(unix_ms("2026-03-29T01:10+01:00"), &[], &blackout);
        assert_eq!(allowed, Some(unix_ms("2026-03-29T03:00+02:00")));
    }

    #[test]
    fn windows_that_agree_only_in_summer_wait_for_it() {
        let (only, not) = ([window("12:00-13:00 Europe/London")], [window("12:00-13:00 UTC")]);
        assert_eq!(next_allowed(unix_ms("2025-11-01T00:00Z"), &only, &not), Some(unix_ms("2026-03-29T11:00Z")));
    }

    #[test]
    fn windows_that_exclude_each_other_allow_nothing() {
        assert_eq!(next_allowed(5, &[], &[]), Some(5));
        assert_eq!(next_allowed(0, &[window("Mon 04:00-05:00")], &[window("03:00-06:00")]), None);
        assert_eq!(next_allowed(0, &[], &[window("00:00-24:00 Europe/Berlin")]), None);
        assert_eq!(next_allowed(i64::MAX, &[window("04:00-05:00")], &[]), None);
    }

    fn any_window() -> impl Strategy<Value = Window> {
        let zones = ["UTC", "Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "America/Havana"];
        let quarter = || prop_oneof![0..16i64, 0..96i64].prop_map(|quarter| quarter * 15 * MINUTE_MS);
        (any::<[bool; 7]>(), quarter(), quarter(), prop::sample::select(zones.to_vec())).prop_map(
            |(days, start, end, zone)| Window {
                days: if days.contains(&true) { days } else { EVERY_DAY },
                start,
                end: if start == end { DAY_MS } else { end },
                zone: zone::find(zone).unwrap(),
            },
        )
    }

    fn on_the_wall_clock(window: &Window, ms: i64) -> bool {
        let now = window.zone.to_datetime(Timestamp::from_millisecond(ms).unwrap());
        let time = (i64::from(now.hour()) * 60 + i64::from(now.minute())) * MINUTE_MS;
        let end = if window.end > window.start { window.end } else { window.end + DAY_MS };
        [(now.weekday(), time), (now.weekday().previous(), time + DAY_MS)]
            .iter()
            .any(|(day, time)| window.days[day.to_monday_zero_offset() as usize] && (window.start..end).contains(time))
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn a_written_window_reads_back(original in any_window()) {
            prop_assert_eq!(window(&original.to_string()), original);
        }

        #[test]
        fn the_next_allowed_instant_is_the_first_minute_that_a_scan_allows(
            only in prop::collection::vec(any_window(), 0..3),
            not in prop::collection::vec(any_window(), 0..3),
            before_change in -60 * MINUTE_MS..240 * MINUTE_MS,
            skipped_changes in 0..2usize,
        ) {
            let year = Timestamp::from_millisecond(unix_ms("2026-01-01T00:00Z")).unwrap();
            let change = only.iter().chain(&not).find_map(|window| window.zone.following(year).nth(skipped_changes));
            let now = change.map_or(year, |change| change.timestamp()).as_millisecond() - before_change;
            let end = now + 8 * DAY_MS;
            let minutes = (now / MINUTE_MS + 1..=end / MINUTE_MS).map(|minute| minute * MINUTE_MS);
            let expected = std::iter::once(now).chain(minutes).find(|&at| {
                let inside = |window| on_the_wall_clock(window, at);
                (only.is_empty() || only.iter().any(inside)) && !not.iter().any(inside)
            });
            prop_assert_eq!(next_allowed(now, &only, &not).filter(|&at| at <= end), expected);
        }
    }
}
