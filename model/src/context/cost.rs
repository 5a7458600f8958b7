//! What the leader's work costs, in the units of [`Meter`](crate::template::Meter): about 50 ns of CPU each.
//!
//! Costs are worked out from sizes and counts, and never from a clock, so that the simulator can replay them.

use std::time::Duration;

/// One call of [`Leader::work`](crate::leader::Leader::work) by a driver, after which inputs have their turn.
pub const ROUND: u64 = 40_000;
/// What a flow may spend at a stretch before the flows that have spent less go first.
pub(crate) const QUANTUM: u64 = 40_000;
/// A task that costs more holds up every input noticeably, so its flow rests afterwards.
pub(crate) const HEAVY: u64 = 100_000;

/// Any task or timer, before what it is charged for.
pub(crate) const TASK: u64 = 60;
/// Putting one job in the queue, or passing over one step.
pub(crate) const JOB: u64 = 40;
/// Putting a woken job in the ready queue.
pub(crate) const WAKE: u64 = 10;
/// Looking one host up.
pub(crate) const HOST: u64 = 4;
/// Reading one window or cron line, and finding its next time.
pub(crate) const CALENDAR: u64 = crate::windows::CALENDAR_COST;
/// One write or directive, before its bytes.
pub(crate) const MESSAGE: u64 = 50;

/// Encoding and committing so many bytes.
pub(crate) fn of_bytes(bytes: usize) -> u64 {
    bytes as u64 / 8
}

pub(crate) fn duration(cost: u64) -> Duration {
    Duration::from_nanos(cost.saturating_mul(50))
}
