//! Keeps one copy of a value that many hosts have in common.

use std::collections::BTreeSet;
use std::sync::Arc;

/// A value that nobody holds any more is forgotten by the time that the interner has doubled in size.
#[derive(Default)]
pub struct Interner<T> {
    values: BTreeSet<Arc<T>>,
    /// How many were in use when the others were last forgotten.
    kept: usize,
}

impl<T: Ord> Interner<T> {
    /// Points `value` at the shared copy, or makes it that copy.
    pub fn intern(&mut self, value: &mut Arc<T>) {
        if let Some(shared) = self.values.get(value) {
            *value = shared.clone();
            return;
        }
        if self.values.len() > 2 * self.kept {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.kept = self.values.len();
        }
        self.values.insert(value.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_and_unused_ones_do_not_pile_up() {
        let (mut interner, [mut first, mut second]) = (Interner::default(), [0, 0].map(Arc::new));
        interner.intern(&mut first);
        (1..1_000).for_each(|unused| interner.intern(&mut Arc::new(unused)));
        interner.intern(&mut second);
        assert!(Arc::ptr_eq(&first, &second) && interner.values.len() <= 3);
    }
}
