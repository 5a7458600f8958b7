//! Counts the work that templates do, so that the leader can budget its rounds without reading a clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::TemplateError;
use super::cache::Cache;

/// Bytes of JSON that are parsed or built for one unit.
const JSON_BYTES: usize = 4;
/// Bytes of plain text that are copied or searched for one unit.
const TEXT_BYTES: usize = 64;

/// Estimates the CPU time that templates take. One unit is about 50 ns in a release build. Clones share one count.
///
/// Whatever compiles, runs or prepares values for a template adds to the count, even if it fails. The owner reads the
/// count with [`take`](Self::take) or [`total`](Self::total), and can cap it with [`allow`](Self::allow). The cap is
/// checked before each template starts, so one that has started may pass it.
///
/// The count depends only on the calls made and never on a clock, so a simulation can replay it. The caches of programs
/// and parsed inputs belong to the meter for the same reason: a hit costs less than a miss.
#[derive(Clone, Default)]
pub struct Meter(Arc<Shared>);

#[derive(Default)]
struct Shared {
    total: AtomicU64,
    taken: AtomicU64,
    /// No template is started once the total has passed this. Zero means that there is no limit.
    limit: AtomicU64,
    cache: Cache,
}

impl Meter {
    /// Returns the units counted since the last call.
    pub fn take(&self) -> u64 {
        let total = self.total();
        total.saturating_sub(self.0.taken.swap(total, Ordering::Relaxed))
    }

    /// Returns all the units that it has ever counted.
    pub fn total(&self) -> u64 {
        self.0.total.load(Ordering::Relaxed)
    }

    /// Refuses further templates once `units` more have been counted. `None` lifts the limit.
    pub fn allow(&self, units: Option<u64>) {
        self.0.limit.store(units.map_or(0, |units| self.total() + units), Ordering::Relaxed);
    }

    /// Fails if the allowance is used up. Each template has limits of its own, but a workflow can have a hundred
    /// thousand templates, so their sum needs a limit too.
    pub(crate) fn check_allowance(&self) -> Result<(), TemplateError> {
        let limit = self.0.limit.load(Ordering::Relaxed);
        if limit != 0 && self.total() > limit {
            return Err(TemplateError::new(
                "the templates together pass the limit on the time to read and run them".into(),
            ));
        }
        Ok(())
    }

    pub fn charge(&self, units: u64) {
        self.0.total.fetch_add(units, Ordering::Relaxed);
    }

    pub fn charge_json(&self, bytes: usize) {
        self.charge(bytes.div_ceil(JSON_BYTES) as u64);
    }

    pub fn charge_text(&self, bytes: usize) {
        self.charge(bytes.div_ceil(TEXT_BYTES) as u64);
    }

    pub(super) fn cache(&self) -> &Cache {
        &self.0.cache
    }
}

impl std::fmt::Debug for Meter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Meter").field(&self.total()).finish()
    }
}
