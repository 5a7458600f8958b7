//! NoFalseLoss: every loss has a cause, and a job that was ended for it is lost, never failed.
//!
//! A case is an attempt that was lost, or that was running while its host or the control plane was in trouble.

use std::collections::BTreeMap;

use leasehand_model::JobState;

use super::ledger::AttemptFacts;
use super::trouble::{Disruption, disruptions, fault_overlaps};
use super::{Finding, Ledger};
use crate::history::{FaultKind, History};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let mut troubles = BTreeMap::new();
    for attempt @ AttemptFacts { id, host, .. } in ledger.intact_attempts() {
        let Some((_, end)) = attempt.ended else { continue };
        let (from, until, slack) = (attempt.started.at, attempt.end(), history.bounds.slack);
        let disruptions = troubles.entry(host).or_insert_with(|| disruptions(history, host)).iter();
        let disruptions: Vec<_> = disruptions
            .filter(|disruption| disruption.from <= until + slack && from <= disruption.until + slack)
            .collect();
        finding.examined += u64::from(end.state == JobState::Lost || !disruptions.is_empty());

        // The leader learns of a reboot only when the host is back, and gives it work until then.
        let wrecked_since = disruptions.first().map_or(from, |disruption| disruption.from.min(from));
        let wrecked = fault_overlaps(history, &FaultKind::Wrecked((*host).clone()), wrecked_since, until);
        if end.state == JobState::Lost && !wrecked {
            let explained = disruptions.iter().any(|disruption| explains(history, disruption, attempt));
            finding.require(explained && lapsed(history, attempt), || {
                format!(
                    "{id} was lost at {until:?} ({}), though {host} had no more trouble than {disruptions:?}",
                    end.reason
                )
            });
        }
        if end.state == JobState::Failed && !wrecked {
            let killed = attempt.processes.iter().any(|process| process.exit_code.is_none());
            finding.require(!killed, || format!("{id} was killed, and is called failed ({})", end.reason));
        }
    }
}

/// Whether the disruption was long enough to lose the attempt. Trouble in the control plane alone can lose only a
/// guarded job, which its host kills when the lease runs out.
fn explains(history: &History, disruption: &Disruption, attempt: &AttemptFacts) -> bool {
    // The lease counts from the last heartbeat, which may be a fifth of it before the trouble.
    let length = disruption.until - disruption.from + history.bounds.lease / 5 + history.bounds.slack;
    length >= attempt.silence_limit(&history.bounds) && (disruption.own || attempt.step.is_guarded())
}

/// Whether the host went unacknowledged for the attempt's silence limit, or its acknowledgements are unknown.
fn lapsed(history: &History, attempt: &AttemptFacts) -> bool {
    let Some(renewals) = history.renewals.get(attempt.host) else { return true };
    let silence_limit = attempt.silence_limit(&history.bounds).saturating_sub(history.bounds.slack);
    renewals.iter().enumerate().any(|(index, renewal)| {
        let (expiry, next) = (renewal.sent + silence_limit, renewals.get(index + 1));
        expiry <= attempt.end() && next.is_none_or(|next| expiry.max(attempt.started.at) <= next.received)
    })
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::NoFalseLoss;
    use super::super::example::*;
    use super::*;
    use crate::history::Renewal;

    #[test]
    fn the_loss_of_a_healthy_host_is_caught() {
        assert_caught(NoFalseLoss, "was lost", |history| history.faults.clear());
    }

    #[test]
    fn a_loss_to_a_short_silence_is_caught() {
        assert_caught(NoFalseLoss, "was lost", |history| history.faults[0].until = at(8.0));
    }

    #[test]
    fn a_loss_of_an_unguarded_job_to_an_outage_is_caught() {
        assert_caught(NoFalseLoss, "was lost", |history| {
            history.faults[0].kind = FaultKind::Outage;
            step(history, 0).locks.clear();
            step(history, 0).retry_lost = false;
        });
    }

    #[test]
    fn the_loss_of_a_host_that_was_acknowledged_in_time_is_caught() {
        let renewals = [0.0, 4.0, 12.0, 20.0].map(|time| Renewal { sent: at(time), received: at(time) });
        assert_caught(NoFalseLoss, "was lost", |history| _ = history.renewals.insert(host("a"), renewals.into()));
    }

    #[test]
    fn a_killed_job_that_is_called_failed_is_caught() {
        assert_caught(NoFalseLoss, "called failed", |history| attempt(history, LOSS).state = JobState::Failed);
    }
}
