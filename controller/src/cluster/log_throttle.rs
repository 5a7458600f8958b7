//! Keeps a lasting fault from flooding the log.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use leasehand_model::Moment;

const PAUSE: Duration = Duration::from_secs(30);

/// Allows one log line for each subject in each [`PAUSE`]. It holds the time until which each subject is suppressed.
#[derive(Default)]
pub struct LogThrottle(Mutex<HashMap<String, Moment>>);

impl LogThrottle {
    /// Whether a line about `subject` may be logged now. If so, the subject is suppressed from now on for a [`PAUSE`].
    pub fn allows(&self, subject: &str, now: Moment) -> bool {
        let mut quiet = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        quiet.retain(|_, until| now < *until);
        if quiet.contains_key(subject) {
            return false;
        }
        quiet.insert(subject.to_owned(), now + PAUSE);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_subject_gets_one_line_a_pause() {
        let (log_throttle, start) = (LogThrottle::default(), Moment(0));
        let lines = [("a", start), ("b", start), ("a", start + PAUSE / 2), ("a", start + PAUSE)];
        assert_eq!(lines.map(|(subject, now)| log_throttle.allows(subject, now)), [true, true, false, true]);
    }
}
