//! The record that every commit rewrites.

use crate::{Epoch, Moment, Term, Timestamp};

/// Where a cluster's first run number is drawn from. The first release counted from 1, and never got this far.
const FIRST_RUN_NUMBERS: std::ops::Range<u64> = 1 << 32..1 << 39;

/// Counters carry the store's generation above this bit, so that it orders them first.
pub const GENERATION_SHIFT: u32 = 40;

/// The cluster's counters, each the last value handed out. Every transaction writes them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Head {
    pub term: Term,
    pub event: u64,
    pub run: u64,
    /// The serial number from which runs are counted. It is random, so that the ids of two clusters begin differently.
    pub first_run: u64,
    /// How many runs the first release had numbered from 1 before that was chosen.
    pub early_runs: u64,
    pub fence: u64,
    pub epoch: Epoch,
    /// No guarded job starts before this. After a restore, holders that the backup never knew may live so long.
    pub guarded_from: Moment,
    /// The leader's clocks, from which the next leader continues the steady one.
    pub steady: Moment,
    pub wall: Timestamp,
}

impl Head {
    /// Hands out the next run's serial number.
    pub fn count_run(&mut self, rng: &mut fastrand::Rng) -> u64 {
        if self.run < FIRST_RUN_NUMBERS.start {
            self.early_runs = self.run;
            self.first_run = rng.u64(FIRST_RUN_NUMBERS);
            self.run = self.first_run;
        } else {
            self.run += 1;
        }
        self.run
    }

    /// The serial numbers of the latest `count` runs, the later stretch first.
    pub fn latest_runs(&self, count: u64) -> [std::ops::Range<u64>; 2] {
        let counted = (self.run.saturating_sub(count) + 1).max(self.first_run)..self.run + 1;
        let left = count - (counted.end - counted.start);
        [counted, self.early_runs.saturating_sub(left) + 1..self.early_runs + 1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_of_the_first_release_jumps_to_a_random_number_once_and_its_earlier_runs_are_still_found() {
        let mut head = Head { run: 7, ..Default::default() };
        assert_eq!(head.latest_runs(5), [3..8, 1..1]);
        let mut rng = fastrand::Rng::with_seed(1);
        let first = head.count_run(&mut rng);
        assert!(FIRST_RUN_NUMBERS.contains(&first) && head.count_run(&mut rng) == first + 1);
        assert_eq!(head.latest_runs(5), [first..first + 2, 5..8]);
    }
}
