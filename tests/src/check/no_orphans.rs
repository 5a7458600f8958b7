//! NoOrphans: an attempt on a silent host is lost in time, and nothing stays unfinished.
//!
//! A case is an attempt that was running in a silence which outlasted its deadline.

use std::time::Duration;

use super::{Finding, Ledger};
use crate::history::{FaultKind, History, Time};

const SECOND: Duration = Duration::from_secs(1);

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    for silence in &history.faults {
        let FaultKind::Silent(host) = &silence.kind else { continue };
        for attempt in ledger.intact_attempts().filter(|attempt| attempt.host == host && attempt.end() > silence.from) {
            let due = deadline(history, silence.from, attempt.silence_limit(&history.bounds));
            if !attempt.is_reboot() && due <= silence.until && attempt.started.at < silence.until {
                finding.examined += 1;
                finding.require(attempt.end() <= due, || {
                    let (id, from, end) = (attempt.id, silence.from, attempt.ended.map(|(end, _)| end.at));
                    format!("{host} was silent from {from:?}, so {id} was due to end by {due:?}; it ended at {end:?}")
                });
            }
        }
    }
    for view in &history.finals {
        let stuck = view.jobs.iter().find(|job| !job.state.is_final());
        finding.require(view.run.state.is_final() && stuck.is_none(), || {
            let job = stuck.map(|job| (job.key, job.state, job.waiting_for.as_ref().map(|wait| &wait.text)));
            format!("run {} never ended: it is {}, with the job {job:?}", view.run.id, view.run.state)
        });
    }
}

/// By when an attempt must be lost if its host is silent from `from` on.
fn deadline(history: &History, from: Time, silence_limit: Duration) -> Time {
    let plain = silence_limit + SECOND + history.bounds.slack;
    let mut outages = Vec::from_iter(history.faults.iter().filter_map(|fault| match fault.kind {
        FaultKind::Controller => Some((fault.from, fault.from)),
        FaultKind::Outage => Some((fault.from, fault.until)),
        _ => None,
    }));
    outages.sort();
    let mut due = from + plain;
    for (began, counted_from) in outages {
        if began <= due {
            due = due.max(counted_from + plain + 2 * history.bounds.ttl + SECOND);
        }
    }
    due
}

#[cfg(test)]
mod tests {
    use leasehand_model::JobState;

    use super::super::Guarantee::NoOrphans;
    use super::super::check;
    use super::super::example::*;
    use crate::history::FaultKind;

    #[test]
    fn a_late_verdict_is_caught() {
        assert_caught(NoOrphans, "was due to end by 16s", |history| history.log[LOSS].at = at(16.1));
    }

    #[test]
    fn a_lost_controller_adds_two_ttls_and_a_second_and_no_more() {
        let mut history = good();
        history.faults.push(fault(FaultKind::Controller, 6.0, 90.0));
        history.log[LOSS].at = at(24.0);
        assert!(check(&history).violations(NoOrphans).is_empty());
        history.log[LOSS].at = at(24.1);
        assert_eq!(check(&history).violations(NoOrphans).len(), 1);
    }

    #[test]
    fn a_job_that_stays_running_is_caught() {
        assert_caught(NoOrphans, "never ended", |history| history.finals[0].jobs[0].state = JobState::Running);
    }
}
