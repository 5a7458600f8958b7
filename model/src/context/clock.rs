//! The cluster's steady clock, which each leader continues from where the last commit left it.

use std::time::Duration;

use crate::records::Head;
use crate::{Moment, Now};

/// A change between the two clocks that counts as a step of the wall clock.
const STEP_MS: u64 = 1_000;

#[derive(Clone, Copy)]
pub(super) struct Clock {
    now: Now,
    /// The cluster's steady clock less the driver's.
    offset: i64,
    /// The wall clock less the steady one, when deadlines by the calendar were last worked out.
    skew: i64,
}

impl Clock {
    /// Two machines' steady clocks cannot be compared, so the time between two leaders is taken from the wall clock.
    /// That may be wrong, which is why no lease depends on it.
    pub fn continue_from(head: &Head, now: Now) -> Clock {
        let idle = if head.steady == Moment(0) { Duration::from_millis(1) } else { now.wall.since(head.wall) };
        let steady = head.steady + idle;
        Clock {
            now: Now { steady, wall: now.wall },
            offset: steady.0 as i64 - now.steady.0 as i64,
            skew: now.wall.0 - steady.0 as i64,
        }
    }

    pub fn now(&self) -> Now {
        self.now
    }

    /// True if the wall clock has stepped.
    pub fn set(&mut self, now: Now) -> bool {
        let steady = Moment(now.steady.0.saturating_add_signed(self.offset)).max(self.now.steady);
        self.now = Now { steady, wall: now.wall };
        let skew = now.wall.0 - steady.0 as i64;
        let has_stepped = skew.abs_diff(self.skew) >= STEP_MS;
        if has_stepped {
            self.skew = skew;
        }
        has_stepped
    }

    pub fn on_drivers_clock(&self, moment: Moment) -> Moment {
        Moment(moment.0.saturating_add_signed(-self.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timestamp;

    fn at(steady: u64, wall: i64) -> Now {
        Now { steady: Moment(steady), wall: Timestamp(wall) }
    }

    #[test]
    fn a_new_leader_continues_the_steady_clock_and_notices_a_step_of_the_wall_clock_once() {
        let head = Head { steady: Moment(5_000), wall: Timestamp(100_000), ..Default::default() };
        let mut clock = Clock::continue_from(&head, at(70, 102_000));
        assert_eq!(clock.now().steady, Moment(7_000));
        assert!(!clock.set(at(170, 102_100)));
        assert!(clock.set(at(270, 50_000)));
        assert!(!clock.set(at(370, 50_100)));
        assert_eq!((clock.now().steady, clock.on_drivers_clock(Moment(8_000))), (Moment(7_300), Moment(1_070)));
    }
}
