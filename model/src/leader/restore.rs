//! Turns the records of a backup into those of a new generation, in which nothing unfinished can run again.

use std::collections::BTreeMap;

use super::{Config, Culprit, Fault, Leader, Transition};
use crate::limits::{DEFAULT_GRACE, MARGIN};
use crate::records::{GENERATION_SHIFT, Head, Quarantine, Record, Stop, StopKind};
use crate::{Epoch, Now, Term};

const REASON: &str = "the store was restored from a backup that was made before this ended";

impl Leader {
    /// Returns the new head, and the changes to `backup`. `head.run` must be at least the highest run number in the
    /// archive.
    ///
    /// The backup may hold whatever brought the cluster down. So no template is rendered, and after a fault the
    /// restore begins again with the culprit in quarantine. It fails only if quarantine cannot help.
    pub fn restore(
        config: Config,
        now: Now,
        head: Head,
        backup: &[Record],
        generation: u64,
    ) -> Result<(Head, Vec<Transition>), Fault> {
        let base = generation << GENERATION_SHIFT;
        let head = Head { term: Term(base + 1), event: base, fence: base, epoch: Epoch(base), ..head };
        let mut faults: Vec<Fault> = Vec::new();
        loop {
            let mut leader = Leader::empty(Config { safe_mode: true, ..config }, now, head);
            let mut records = backup.to_vec();
            if let Some(fault) = faults.iter().find(|fault| !leader.mark(fault, &mut records)) {
                return Err(fault.clone());
            }
            records.iter_mut().for_each(stop_if_written_off);
            leader.take_over(records, &BTreeMap::new());
            match leader.catch_fault(Leader::end_unfinished_work) {
                Ok(()) => return Ok((leader.head(), leader.take_transitions())),
                Err(fault) => faults.push(fault),
            }
        }
    }

    fn end_unfinished_work(&mut self) {
        self.out.head.guarded_from = self.now.steady + (2 * self.config.lease + DEFAULT_GRACE + MARGIN);
        for run in self.runs.keys().copied().collect::<Vec<_>>() {
            self.on_behalf_of(Culprit::Run(run), |leader| leader.stop(run, stop(), "system"));
            self.seal();
        }
        for host in self.hosts.keys().cloned().collect::<Vec<_>>() {
            self.end_epoch_now(&host, REASON);
        }
        self.pass_over_ticks();
        self.pass_over_events();
        while self.work(u64::MAX) {}
    }
}

/// A run that is written off ends while it is loaded. Its jobs may have started after the backup was made, so they
/// must show as lost, as in any other restored run, and not as skipped.
fn stop_if_written_off(record: &mut Record) {
    if let Record::Progress(_, progress) = record
        && progress.quarantine == Quarantine::WrittenOff
        && progress.finished.is_none()
    {
        progress.stop = Some(stop());
    }
}

fn stop() -> Stop {
    Stop { kind: StopKind::Restore, reason: REASON.into(), cleanup: true, request: 0 }
}
