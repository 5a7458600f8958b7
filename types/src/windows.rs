//! The times at which a run may start a batch.

use crate::Timestamp;
use crate::admission::clipped;
use crate::syntax::{SyntaxError, Window, next_allowed};
use crate::template::Meter;

/// The most of each window's text that a wait repeats.
const MAX_SHOWN_BYTES: usize = 200;
/// What it costs a [`Meter`] to read one window or cron line, and to find its next time.
pub const CALENDAR_COST: u64 = 200;

/// A run's `only_during` and `not_during`, parsed. The default is always open.
#[derive(Clone, Debug, Default)]
pub struct Windows {
    only: Vec<Window>,
    not: Vec<Window>,
    is_unreadable: bool,
    /// Such as `only during Mon 04:00-07:00; not during …`.
    description: String,
    /// Of finding the next opening.
    cost: u64,
}

/// A run's windows do not let it start now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Closed {
    /// None if they never will.
    pub opens: Option<Timestamp>,
}

impl Windows {
    pub fn parse(only: &[String], not: &[String]) -> Result<Windows, SyntaxError> {
        let parse = |texts: &[String]| texts.iter().map(|text| text.parse()).collect::<Result<Vec<Window>, _>>();
        Ok(Windows { only: parse(only)?, not: parse(not)?, is_unreadable: false, ..Windows::unreadable(only, not) })
    }

    /// A stored run may have a window that this build cannot read, such as one in a zone that it does not know. To
    /// ignore a blackout would be worse than to wait, so such windows never open.
    pub fn of_stored_run(only: &[String], not: &[String]) -> Windows {
        Windows::parse(only, not).unwrap_or_else(|_| Windows::unreadable(only, not))
    }

    /// The earliest time, from `now` on, at which a batch may start.
    pub fn next_opening(&self, now: Timestamp) -> Option<Timestamp> {
        if self.is_unreadable {
            None
        } else if self.only.is_empty() && self.not.is_empty() {
            Some(now)
        } else {
            next_allowed(now.0, &self.only, &self.not).map(Timestamp)
        }
    }

    pub fn check_open(&self, now: Timestamp, meter: &Meter) -> Result<(), Closed> {
        meter.charge(self.cost);
        let opens = self.next_opening(now);
        if opens == Some(now) { Ok(()) } else { Err(Closed { opens }) }
    }

    pub fn description(&self) -> &str {
        &self.description
    }

    fn unreadable(only: &[String], not: &[String]) -> Windows {
        let all = only.iter().map(|text| ("only", text)).chain(not.iter().map(|text| ("not", text)));
        let shown = all.clone().map(|(how, text)| format!("{how} during {}", clipped(text, MAX_SHOWN_BYTES)));
        Windows {
            only: Vec::new(),
            not: Vec::new(),
            is_unreadable: true,
            description: Vec::from_iter(shown).join("; "),
            cost: all.map(|(_, text)| CALENDAR_COST + text.len() as u64 / 8).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_blackout_that_cannot_be_read_never_opens() {
        let now = Timestamp(0);
        assert_eq!(Windows::of_stored_run(&[], &[]).next_opening(now), Some(now));
        let odd = Windows::of_stored_run(&[], &["04:00-07:00 Mars/Olympus".into()]);
        assert_eq!((odd.next_opening(now), odd.description()), (None, "not during 04:00-07:00 Mars/Olympus"));
    }
}
