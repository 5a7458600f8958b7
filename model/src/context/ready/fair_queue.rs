//! Fair queueing among parties that each have a next task.

use std::collections::{BTreeMap, BTreeSet};

use super::Task;
use crate::context::cost::QUANTUM;

/// While both kinds of party wait, one turn in so many goes to a backlogged one.
const BACKLOGGED_TURN: u32 = 8;
/// A party joins the backlogged as if it had just done a small task, or ones that keep rejoining could starve the rest.
const JOINING_COST: u64 = 500;

/// Chooses whose turn it is.
///
/// A party is light until it has spent a [`QUANTUM`] without running out of tasks. Light parties go in the order of
/// their tasks, so priorities hold exactly for as long as the leader keeps up. The others are backlogged, and of those
/// the one that has spent least goes first, as in start-time fair queueing.
pub struct FairQueue<K> {
    parties: BTreeMap<K, Party>,
    light: BTreeSet<(Task, K)>,
    backlogged: BTreeSet<(u64, K)>,
    /// The virtual time of the backlogged party that was last chosen.
    clock: u64,
    turns: u32,
}

struct Party {
    next: Task,
    /// Since it last had no task.
    spent: u64,
    /// Set while it is backlogged.
    virtual_time: Option<u64>,
}

impl<K> Default for FairQueue<K> {
    fn default() -> FairQueue<K> {
        let (parties, light, backlogged, clock, turns) = Default::default();
        FairQueue { parties, light, backlogged, clock, turns }
    }
}

impl<K: Ord + Clone> FairQueue<K> {
    /// Charges a party, and notes its next task. One that has none is forgotten.
    pub fn update(&mut self, key: &K, next: Option<Task>, cost: u64) {
        let earlier = self.parties.remove(key);
        match &earlier {
            Some(Party { virtual_time: Some(time), .. }) => _ = self.backlogged.remove(&(*time, key.clone())),
            Some(Party { next, .. }) => _ = self.light.remove(&(*next, key.clone())),
            None => {}
        }
        let Some(next) = next else { return };
        let (spent, time) = earlier.map_or((0, None), |party| (party.spent, party.virtual_time));
        let spent = spent + cost;
        // Rules have no order among themselves, so they always take turns. A wide cancel is many small flows, which
        // together must not hold up live work.
        let is_backlogged = spent >= QUANTUM || matches!(next, Task::React | Task::End(_));
        let virtual_time = is_backlogged.then(|| time.unwrap_or(self.clock + JOINING_COST) + cost);
        match virtual_time {
            Some(time) => self.backlogged.insert((time, key.clone())),
            None => self.light.insert((next, key.clone())),
        };
        self.parties.insert(key.clone(), Party { next, spent, virtual_time });
    }

    pub fn is_light(&self, key: &K) -> bool {
        self.parties.get(key).is_some_and(|party| party.virtual_time.is_none())
    }

    /// Takes every party that is light now for backlogged.
    pub fn demote_light(&mut self) {
        for (next, key) in std::mem::take(&mut self.light) {
            self.update(&key, Some(next), QUANTUM);
        }
    }

    /// The party whose turn it is, and its task.
    pub fn peek(&self) -> Option<(&K, Task)> {
        let light = self.light.first().map(|(_, key)| key);
        let backlogged = self.backlogged.first().map(|(_, key)| key);
        let key = if self.turns.is_multiple_of(BACKLOGGED_TURN) { backlogged.or(light) } else { light.or(backlogged) }?;
        Some((key, self.parties[key].next))
    }

    /// The party that [`FairQueue::peek`] named takes its turn.
    pub fn take_turn(&mut self, key: &K) {
        let time = self.parties.get(key).and_then(|party| party.virtual_time);
        self.clock = self.clock.max(time.unwrap_or_default());
        self.turns = if time.is_some() { 1 } else { self.turns % BACKLOGGED_TURN + 1 };
    }
}
