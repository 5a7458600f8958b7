//! Which of a stage's lanes are in which batch.

use std::collections::BTreeSet;

use crate::syntax::Batches;

/// A stage's lanes, cut into batches.
///
/// With a budget, each batch is *fixed* when it starts, with whichever lanes the budget allows. Those that are left are
/// then cut again by the planned sizes, so the later batches are only a forecast.
#[derive(Clone, Debug, Default)]
pub(super) struct Batching {
    /// The lanes, batch by batch, and in ascending order within each.
    order: Vec<u32>,
    /// Where each batch ends in `order`.
    ends: Vec<u32>,
    fixed: usize,
}

impl Batching {
    /// `sizes` is None for one batch of all the lanes.
    pub fn new(lanes: Vec<u32>, sizes: Option<&Batches>) -> Batching {
        let mut batching = Batching { order: lanes, ends: Vec::new(), fixed: 0 };
        batching.cut_the_rest(sizes);
        batching
    }

    /// Batches that are all fixed. One may be empty.
    pub fn of<'a>(batches: impl Iterator<Item = &'a [u32]>) -> Batching {
        let mut batching = Batching::default();
        batching.fix(batches, None);
        batching
    }

    /// Fixes the next batches.
    pub fn fix<'a>(&mut self, batches: impl Iterator<Item = &'a [u32]>, sizes: Option<&Batches>) {
        let start = self.start(self.fixed as u32);
        let rest = self.order.split_off(start);
        self.ends.truncate(self.fixed);
        for lanes in batches {
            self.order.extend(lanes);
            self.ends.push(self.order.len() as u32);
        }
        self.fixed = self.ends.len();
        let taken = BTreeSet::from_iter(self.order[start..].iter().copied());
        self.order.extend(rest.into_iter().filter(|lane| !taken.contains(lane)));
        self.cut_the_rest(sizes);
    }

    pub fn is_fixed(&self, batch: u32) -> bool {
        (batch as usize) < self.fixed
    }

    pub fn count(&self) -> u32 {
        self.ends.len() as u32
    }

    /// None at all for a batch past the last.
    pub fn lanes(&self, batch: u32) -> &[u32] {
        self.ends.get(batch as usize).map_or(&[], |end| &self.order[self.start(batch)..*end as usize])
    }

    /// The lanes of this batch and of all later ones.
    pub fn lanes_from(&self, batch: u32) -> &[u32] {
        &self.order[self.start(batch.min(self.count()))..]
    }

    fn start(&self, batch: u32) -> usize {
        batch.checked_sub(1).map_or(0, |before| self.ends[before as usize] as usize)
    }

    fn cut_the_rest(&mut self, sizes: Option<&Batches>) {
        let (total, mut end) = (self.order.len(), self.start(self.count()));
        while end < total {
            end = total.min(end + sizes.map_or(total, |sizes| sizes.size(self.ends.len(), total)));
            self.ends.push(end as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lanes_that_a_batch_leaves_over_make_further_batches() {
        let sizes: Batches = "1,50%".parse().unwrap();
        let mut batching = Batching::new((0..6).collect(), Some(&sizes));
        let all =
            |batching: &Batching| Vec::from_iter((0..batching.count()).map(|batch| batching.lanes(batch).to_vec()));
        assert_eq!(all(&batching), [vec![0], vec![1, 2, 3], vec![4, 5]]);
        batching.fix([&[2][..], &[4]].into_iter(), Some(&sizes));
        assert_eq!(all(&batching), [vec![2], vec![4], vec![0, 1, 3], vec![5]]);
        assert!(batching.is_fixed(1) && !batching.is_fixed(2));
    }
}
