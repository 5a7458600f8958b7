//! What the leader's work costs, in the units of [`Meter`](crate::template::Meter): about 50 ns of CPU each.
//!
//! Costs are worked out from sizes and counts, and never from a clock, so that the simulator can replay them.

use std::time::Duration;

/// One call of [`Leader::work`](super::Leader::work) by a driver, after which inputs have their turn.
pub const ROUND: u64 = 40_000;
/// What a flow may spend at a stretch before the flows that have spent less go first.
pub(super) const QUANTUM: u64 = 40_000;
/// A task that costs more holds up every input noticeably, so its flow rests afterwards.
pub(super) const HEAVY: u64 = 100_000;

/// Any task or timer, before what it is charged for.
pub(super) const TASK: u64 = 60;
/// Putting one job in the queue, or passing over one step.
pub(super) const JOB: u64 = 40;
/// Putting a woken job on the agenda.
pub(super) const WAKE: u64 = 10;
/// Looking one host up.
pub(super) const HOST: u64 = 4;
/// Reading one window or cron line, and finding its next time.
pub(super) const CALENDAR: u64 = 200;
/// One write or directive, before its bytes.
pub(super) const MESSAGE: u64 = 50;

/// Encoding and committing so many bytes.
pub(super) fn of_bytes(bytes: usize) -> u64 {
    bytes as u64 / 8
}

pub(super) fn duration(cost: u64) -> Duration {
    Duration::from_nanos(cost.saturating_mul(50))
}
