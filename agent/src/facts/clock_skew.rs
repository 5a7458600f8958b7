//! How far the host's wall clock is from its controller's. Leases do not mind, but certificates and the host's logs do.

use std::time::{Duration, SystemTime};

use leasehand_model::Timestamp;

/// A slower answer says too little of when the controller read its clock. A faster one is right to within a second.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(2);
/// In milliseconds. The gap between the two is twice the error of a measurement, so a steady skew cannot come and go.
const SHOWN_FROM: i64 = 5_000;
const HIDDEN_BELOW: i64 = 3_000;

pub fn wall_clock() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64)
}

/// The milliseconds by which this host is ahead.
pub fn measure(ours: Timestamp, controllers: Timestamp, round_trip: Duration) -> Option<i64> {
    let on_the_way = round_trip.as_millis() as i64 / 2;
    (round_trip <= MAX_ROUND_TRIP).then(|| ours.0.saturating_sub(controllers.0).saturating_sub(on_the_way))
}

/// The seconds to report after a measurement. A figure stands until it is clearly off, since each change is stored.
pub fn to_show(shown: Option<i64>, measured: i64) -> Option<i64> {
    let is_near = |seconds: &i64| {
        let ms = seconds.saturating_mul(1000);
        ms.abs_diff(measured) <= (ms.unsigned_abs() / 10).max(3_000)
    };
    let threshold = if shown.is_some() { HIDDEN_BELOW } else { SHOWN_FROM };
    let rounded = (measured as f64 / 1000.0).round() as i64;
    (measured.saturating_abs() >= threshold).then(|| shown.filter(is_near).unwrap_or(rounded))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_link_is_not_taken_for_a_wrong_clock() {
        assert_eq!(measure(Timestamp(11_000), Timestamp(10_000), Duration::from_secs(2)), Some(0));
        assert_eq!(measure(Timestamp(19_000), Timestamp(10_000), Duration::from_secs(9)), None);
    }

    #[test]
    fn jitter_changes_nothing_and_a_step_or_a_repair_does() {
        let mut shown = None;
        let measured = [4_900, 5_100, 3_100, 5_900, -600_200, -599_000, -630_000, -700_000, 2_900, 4_900];
        let after = measured.map(|measured| {
            shown = to_show(shown, measured);
            shown.unwrap_or(0)
        });
        assert_eq!(after, [0, 5, 5, 5, -600, -600, -600, -700, 0, 0]);
    }
}
