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
type Programs = [HashMap<String, Compiled>; 2];
type Slot = Mutex<Option<Variable>>;

#[derive(Default)]
pub(super) struct Cache {
    programs: Mutex<ProgramCache>,
    values: Mutex<InputCache>,
}

/// When the recent programs fill half of the bound, they become the older ones, and those are dropped.
#[derive(Default)]
struct ProgramCache {
    recent: Programs,
    recent_bytes: usize,
    older: Programs,
}

#[derive(Default)]
struct InputCache {
    slots: VecDeque<(Weak<Slot>, usize)>,
    bytes: usize,
}

/// The place for one run's parsed inputs or event. They are freed with the run, or sooner if room is needed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Parsed(OnceLock<Arc<Slot>>);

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
        programs.recent_bytes += compiled.as_ref().map_or(source.len() + 512, |program| program.bytes());
        programs.recent[kind as usize].insert(source.to_owned(), compiled.clone());
        compiled
    }
}

impl Parsed {
    /// `parse` must always give the same value, which it makes from `texts`.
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
        // The least size bounds the length of the queue, in which the slots of finished runs stay too.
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
fn parsed_bytes(json: &str) -> usize {
    let bytes = |byte| match byte {
        b'{' => 600,
        b'[' | b',' | b':' => 48,
        _ => 1,
    };
    64 + json.bytes().map(bytes).sum::<usize>()
}

/// Each change to a cache is whole before anything can panic, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
