//! Counts the work that templates do, so that the leader can budget its rounds without reading a clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Bytes of JSON that are parsed or built for one unit.
const JSON_BYTES: usize = 4;
/// Bytes of plain text that are copied or searched for one unit.
const TEXT_BYTES: usize = 64;

/// A count of work, which its clones share. One unit is about 50 ns of CPU in a release build.
///
/// The count depends only on the calls made, so a simulation can replay it. Work that fails counts too.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<AtomicU64>);

impl Meter {
    /// Returns the units counted since the last call.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Ordering::Relaxed)
    }

    pub(crate) fn charge(&self, units: u64) {
        self.0.fetch_add(units, Ordering::Relaxed);
    }

    pub(crate) fn charge_json(&self, bytes: usize) {
        self.charge(bytes.div_ceil(JSON_BYTES) as u64);
    }

    pub(crate) fn charge_text(&self, bytes: usize) {
        self.charge(bytes.div_ceil(TEXT_BYTES) as u64);
    }
}
