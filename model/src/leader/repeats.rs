//! Remembers the request ids of archived runs in little room.
//!
//! They are stored until no client can repeat one, so a busy cluster would hold more of them than of anything else.
//! Past a limit only a short print of each is stored. The leader that archived them still knows them whole, and its
//! successor sends the few requests whose print it finds to be looked up in the archive.

use std::collections::VecDeque;

use super::Leader;
use super::submit::REQUEST_MEMORY;
use crate::records::{RecentRequests, Record, RequestPrints};
use crate::{Moment, RunId};

/// Below this, a new leader accepts runs without ever needing the archive.
const MAX_WHOLE: usize = 2_000;
const PRINT_BYTES: usize = 3;

#[derive(Default)]
pub(super) struct Repeats {
    /// When each record of whole ids that this leader wrote is forgotten, and how many it has.
    whole: VecDeque<(Moment, usize)>,
    /// From earlier leaders.
    inherited: Vec<RequestPrints>,
}

impl Leader {
    /// The first and last run of each archived batch in which this request may have made one. Those must be searched
    /// before it is submitted.
    pub fn batches_that_may_have(&mut self, request: u64) -> Vec<(RunId, RunId)> {
        let inherited = &mut self.finished.repeats.inherited;
        inherited.retain(|batch| self.now.steady < batch.forget);
        let has_print = |batch: &&RequestPrints| batch.prints.as_chunks().0.binary_search(&print(request)).is_ok();
        inherited.iter().filter(|_| request != 0).filter(has_print).map(|batch| (batch.first, batch.last)).collect()
    }

    /// These runs, in order and each with its request id, are leaving the store.
    pub(super) fn retire_batch(&mut self, batch: &[(RunId, u64)]) {
        let (runs, requests): (Vec<_>, Vec<_>) = batch.iter().copied().filter(|(_, request)| *request != 0).unzip();
        let (whole, forget) = (&mut self.finished.repeats.whole, self.now.steady + REQUEST_MEMORY);
        while whole.pop_front_if(|(forget, _)| *forget <= self.now.steady).is_some() {}
        if runs.is_empty() || whole.iter().map(|(_, count)| count).sum::<usize>() + runs.len() <= MAX_WHOLE {
            whole.extend((!runs.is_empty()).then_some((forget, runs.len())));
            return self.retire_requests(batch);
        }
        self.retire_requests(&batch.iter().map(|(run, _)| (*run, 0)).collect::<Vec<_>>());
        let mut prints: Vec<_> = requests.iter().copied().map(print).collect();
        prints.sort_unstable();
        let (first, last) = (runs[0], runs[runs.len() - 1]);
        self.out.put(Record::Prints(RequestPrints { first, last, prints: prints.concat().into(), forget }));
        self.keep_requests(RecentRequests { first, requests, runs, forget });
        self.seal();
    }

    pub(super) fn keep_prints(&mut self, batch: RequestPrints) {
        self.keep_requests(RecentRequests { first: batch.first, forget: batch.forget, ..Default::default() });
        self.finished.repeats.inherited.push(batch);
    }
}

/// A request id is a hash, so any of its bytes will do.
fn print(request: u64) -> [u8; PRINT_BYTES] {
    std::array::from_fn(|place| request.to_le_bytes()[place])
}
