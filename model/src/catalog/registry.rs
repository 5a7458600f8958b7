//! The one shape of every stored, named thing.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::admission::clipped;
use crate::context::LeaderContext;
use crate::records::{Key, Record};
use crate::{Refusal, RefusalKind};

/// A stored thing that has a name, with whatever the leader has worked out from it.
pub(super) trait Resource {
    /// What users call it, and the CLI command that lists them, such as `rule`.
    const NOUN: &str;
    /// How many a cluster may have.
    const LIMIT: usize;

    fn name(&self) -> &str;

    fn plural() -> String {
        format!("{}s", Self::NOUN)
    }

    /// Everything of it that is stored. Removing it deletes the keys of these.
    fn records(&self) -> Vec<Record>;

    /// The keys of those.
    fn keys(&self) -> Vec<Key> {
        self.records().iter().map(Record::key).collect()
    }

    /// The refusal of a name that none has.
    fn missing(name: &str) -> Refusal {
        let (noun, name) = (Self::NOUN, clipped(name, 130));
        Refusal::not_found(format!("there is no {noun} {name:?}; `leasehand {noun} list` shows them"))
    }
}

/// All the resources of one kind, by name. [`Registry::put`] and [`Registry::remove`] keep the store in step with it.
pub(super) struct Registry<R> {
    entries: BTreeMap<String, R>,
}

impl<R> Default for Registry<R> {
    fn default() -> Registry<R> {
        Registry { entries: BTreeMap::new() }
    }
}

impl<R: Resource> Registry<R> {
    pub fn get(&self, name: &str) -> Option<&R> {
        self.entries.get(name)
    }

    /// The caller must store whatever it changes of the resource's records.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut R> {
        self.entries.get_mut(name)
    }

    /// The resource that a request names.
    pub fn find(&self, name: &str) -> Result<&R, Refusal> {
        self.entries.get(name).ok_or_else(|| R::missing(name))
    }

    pub fn iter(&self) -> impl Iterator<Item = &R> + Clone {
        self.entries.values()
    }

    /// Those whose names come after `name`, for a listing that goes a page at a time.
    pub fn after(&self, name: &str) -> impl Iterator<Item = &R> {
        self.entries.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, entry)| entry)
    }

    pub fn names(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    /// Refuses a new name once the limit is reached. Replacing a resource takes no more room.
    pub fn check_room(&self, name: &str) -> Result<(), Refusal> {
        if self.entries.len() < R::LIMIT || self.entries.contains_key(name) {
            return Ok(());
        }
        Err(Refusal::new(RefusalKind::Full, format!("there are {} {}, which is the limit", R::LIMIT, R::plural())))
    }

    /// Stores a resource, in place of any of its name. A request must pass [`Registry::check_room`] before it has
    /// written anything, because a refusal changes nothing.
    pub fn put(&mut self, cx: &mut LeaderContext, resource: R) {
        for record in resource.records() {
            cx.put(record);
        }
        self.load(resource);
    }

    /// Takes in a resource that is stored already.
    pub fn load(&mut self, resource: R) {
        self.entries.insert(resource.name().to_owned(), resource);
    }

    pub fn remove(&mut self, cx: &mut LeaderContext, name: &str) -> Result<R, Refusal> {
        let resource = self.entries.remove(name).ok_or_else(|| R::missing(name))?;
        for key in resource.keys() {
            cx.delete(key);
        }
        Ok(resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{LastRun, Write};

    struct Widget(String);

    impl Resource for Widget {
        const NOUN: &str = "widget";
        const LIMIT: usize = 2;

        fn name(&self) -> &str {
            &self.0
        }

        fn records(&self) -> Vec<Record> {
            vec![Record::LastRun(LastRun { user: self.0.clone(), ..Default::default() })]
        }
    }

    #[test]
    fn a_full_registry_takes_replacements_and_a_removal_deletes_what_was_stored() {
        let (mut cx, mut widgets) = (LeaderContext::for_tests(), Registry::default());
        widgets.load(Widget("a".into()));
        widgets.put(&mut cx, Widget("b".into()));
        assert_eq!(widgets.check_room("a"), Ok(()));
        assert_eq!(widgets.check_room("c").unwrap_err().message, "there are 2 widgets, which is the limit");
        assert_eq!(Vec::from_iter(widgets.after("a").map(Widget::name)), ["b"]);

        let removed = widgets.remove(&mut cx, "b").unwrap();
        assert_eq!(
            cx.take_writes(),
            [Write::Put(removed.records().remove(0)), Write::Delete(Key::LastRun("b".into()))]
        );
        assert_eq!(widgets.check_room("c"), Ok(()));
    }

    #[test]
    fn a_very_long_unknown_name_is_not_repeated_whole() {
        let refusal = Registry::<Widget>::default().find(&"x".repeat(100_000)).err().unwrap();
        assert!(refusal.kind == RefusalKind::NotFound && refusal.message.len() < 200, "{refusal}");
    }
}
