//! One machine's clocks: a steady one with its own origin and rate, and a wall clock that may be wrong and may step.

use leasehand_model::{Moment, Now, Timestamp};

use super::Ms;
use super::context::SimContext;

const MILLION: u64 = 1_000_000;
/// The worst drift in parts per million, which is twice what NTP will slew.
const MAX_DRIFT: u64 = 1_000;
const MAX_SKEW: i64 = 2_000;

#[derive(Clone, Copy)]
pub(super) struct Clock {
    booted: Ms,
    /// The steady clock's reading at `booted`.
    origin: u64,
    /// Its milliseconds in a million true ones.
    rate: u64,
    /// What the wall clock would have shown at true time zero.
    pub wall: i64,
}

impl Clock {
    pub fn boot(ctx: &mut SimContext) -> Clock {
        let (drift, skew) = if ctx.setup.rough { (MAX_DRIFT, MAX_SKEW) } else { (0, 0) };
        Clock {
            booted: ctx.now,
            origin: ctx.rng.u64(1_000..10_000_000),
            rate: ctx.rng.u64(MILLION - drift..=MILLION + drift),
            wall: ctx.setup.wall.0 + ctx.rng.i64(-skew..=skew),
        }
    }

    pub fn steady(self, now: Ms) -> Moment {
        Moment(self.origin + (now - self.booted) * self.rate / MILLION)
    }

    pub fn read(self, now: Ms) -> Now {
        Now { steady: self.steady(now), wall: Timestamp(self.wall + now as i64) }
    }

    /// The true time at which the steady clock first shows `moment`.
    pub fn when(self, moment: Moment) -> Ms {
        self.booted + moment.0.saturating_sub(self.origin).saturating_mul(MILLION).div_ceil(self.rate)
    }
}
