//! Keeps compiled templates and parsed inputs, within a bound on their memory.
//!
//! A program takes 13 KiB and parsed JSON many times its text, so 500,000 waiting runs cannot each keep their own.
//! Programs are shared by their source, and the values that were parsed longest ago are dropped first.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::program::{Program, SourceKind};
use super::{Meter, TemplateError, Variable};
use crate::limits::{MAX_CACHED_INPUT_BYTES, MAX_CACHED_TEMPLATE_BYTES};

/// JSON that is shorter than this is parsed for each job, which costs less than the job's other work.
const MIN_CACHED_JSON: usize = 256;

pub(super) type Compiled = Result<Arc<Program>, TemplateError>;
type Programs = [HashMap<String, Compiled>; SourceKind::COUNT];
type Slot = Mutex<Option<Variable>>;

#[derive(Default)]
pub(super) struct Cache {
    programs: Mutex<ProgramCache>,
    values: Mutex<InputCache>,
}

/// Compiled templates by their source, in two generations. When the recent generation fills half of the bound, it
/// replaces the older one. A program that is used again moves back to the recent generation.
#[derive(Default)]
struct ProgramCache {
    recent: Programs,
    recent_bytes: usize,
    older: Programs,
}

/// The slots that hold parsed JSON, oldest first, each with its estimated size.
#[derive(Default)]
struct InputCache {
    slots: VecDeque<(Weak<Slot>, usize)>,
    bytes: usize,
}

/// A cache slot for one run's parsed inputs or event.
///
/// It starts empty, and [`get`](Self::get) fills it. The value is freed with the run, or sooner if the meter's cache
/// needs the room. Any call may therefore have to parse again, and every call on one slot must pass the same texts.
#[derive(Clone, Debug, Default)]
pub struct Parsed(OnceLock<Arc<Slot>>);

impl Cache {
    pub fn program(&self, source: &str, kind: SourceKind, compile: impl FnOnce() -> Compiled) -> Compiled {
        let mut programs = lock(&self.programs);
        if let Some(known) = programs.recent[kind as usize].get(source) {
            return known.clone();
        }
        let compiled = programs.older[kind as usize].remove(source).unwrap_or_else(compile);
        if programs.recent_bytes > MAX_CACHED_TEMPLATE_BYTES / 2 {
            programs.older = std::mem::take(&mut programs.recent);
            programs.recent_bytes = 0;
        }
        programs.recent_bytes += compiled.as_ref().map_or(source.len() + 512, |program| program.bytes() + source.len());
        programs.recent[kind as usize].insert(source.to_owned(), compiled.clone());
        compiled
    }
}

impl Parsed {
    /// Returns the cached value, or else calls `parse`. That must make its value from `texts`, and always the same one.
    pub fn get<'a>(
        &self,
        meter: &Meter,
        texts: impl Iterator<Item = &'a String> + Clone,
        parse: impl FnOnce() -> Variable,
    ) -> Variable {
        if let Some(known) = self.0.get().and_then(|slot| lock(slot).clone()) {
            return known;
        }
        let value = parse();
        if texts.clone().map(String::len).sum::<usize>() >= MIN_CACHED_JSON {
            let slot = self.0.get_or_init(Default::default);
            *lock(slot) = Some(value.clone());
            lock(&meter.cache().values).insert(slot, texts.map(|text| parsed_bytes(text)).sum());
        }
        value
    }
}

impl InputCache {
    fn insert(&mut self, slot: &Arc<Slot>, bytes: usize) {
        // The slots of finished runs stay in the queue until they are evicted, so small values could make it very long.
        // Counting each as at least 4 KiB bounds its length.
        let bytes = bytes.max(4 << 10);
        while self.bytes + bytes > MAX_CACHED_INPUT_BYTES
            && let Some((oldest, freed)) = self.slots.pop_front()
        {
            self.bytes -= freed;
            if let Some(oldest) = oldest.upgrade() {
                *lock(&oldest) = None;
            }
        }
        self.bytes += bytes;
        self.slots.push_back((Arc::downgrade(slot), bytes));
    }
}

/// About how much memory JSON takes once it is parsed. A map's first node has room for eleven entries.
pub(super) fn parsed_bytes(json: &str) -> usize {
    let bytes = |byte| match byte {
        b'{' => 600,
        b'[' | b',' | b':' => 48,
        _ => 1,
    };
    64 + json.bytes().map(bytes).sum::<usize>()
}

/// Locks a cache even if it is poisoned. That is safe because each change is complete before anything can panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
