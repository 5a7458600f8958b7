//! `namespace()`, the one value that a template can change.
//!
//! The engine's own namespace lists all its names each time that it is tested for truth, and no fuel pays for that.
//! This replacement reports its length without listing them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::usage;
use super::weight::access_work;

/// A test that no template can name, which takes the place of `{% set namespace.name = value %}`.
pub const ASSIGN: &str = "<assign>";

#[derive(Debug)]
pub struct Namespace(Mutex<BTreeMap<Value, Value>>);

pub fn install(environment: &mut Environment<'_>) {
    environment.add_function("namespace", create);
    environment.add_test(ASSIGN, assign);
}

fn create(defaults: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let mut entries = BTreeMap::new();
    if let Some(defaults) = defaults {
        let map = defaults.as_object().filter(|_| defaults.kind() == ValueKind::Map);
        let pairs = map.and_then(|map| map.try_iter_pairs()).ok_or_else(|| {
            let problem = format!("expected object or keyword arguments, got {}", defaults.kind());
            Error::new(ErrorKind::InvalidOperation, problem)
        })?;
        entries.extend(pairs.filter(|(key, _)| key.as_str().is_some()));
    }
    Ok(Value::from_object(Namespace(Mutex::new(entries))))
}

fn assign(state: &State, value: &Value, target: &Value, name: &Value) -> Result<bool, Error> {
    // `instrument` added an instruction to load the name, and the author should not pay for it.
    usage::refund(1);
    usage::charge_work(state, access_work(name))?;
    let namespace = target.downcast_object_ref::<Namespace>().ok_or_else(|| {
        Error::new(ErrorKind::InvalidOperation, format!("can only assign to namespaces, not {}", target.kind()))
    })?;
    namespace.entries().insert(name.clone(), value.clone());
    Ok(true)
}

impl Namespace {
    pub fn len(&self) -> usize {
        self.entries().len()
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<Value, Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Namespace {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.entries().get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.entries().keys().cloned().collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.len())
    }
}
