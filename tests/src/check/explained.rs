//! Explained: every pending job names what it waits for, and that is real and can be cleared.
//! A case is a pending job in a sample.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_model::{Claimant, JobState, RunId, Wait, WaitKind};

use super::trouble::fault_overlaps;
use super::{Finding, Ledger};
use crate::history::{FaultKind, Time};

/// How long the leader's next commit may take.
const DISPATCH_TIME: Duration = Duration::from_secs(2);

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let mut undispatched = BTreeMap::new();
    for view in history.samples.iter().filter(|view| !ledger.undone(view.run.id)) {
        for job in view.jobs.iter().filter(|job| job.state == JobState::Pending) {
            let (run, key, at) = (job.run, job.key, view.at);
            finding.examined += 1;
            let Some(wait) = &job.waiting_for else {
                finding.violations.push(format!("job {run}-{key} was pending at {at:?}, with no reason"));
                continue;
            };
            if let Some(flaw) = flaw(ledger, run, wait, at) {
                finding.violations.push(format!("job {run}-{key} waited at {at:?} for {:?}, but {flaw}", wait.text));
            }
            if wait.kind != WaitKind::Dispatch {
                undispatched.remove(&(run, key, job.attempts.len()));
                continue;
            }
            let since = *undispatched.entry((run, key, job.attempts.len())).or_insert(at);
            let disrupted =
                [FaultKind::Controller, FaultKind::Outage].iter().any(|kind| fault_overlaps(history, kind, since, at));
            finding.require(at <= since + DISPATCH_TIME + history.bounds.slack || disrupted, || {
                format!("job {run}-{key} waited for nothing but its dispatch from {since:?} to {at:?}")
            });
        }
    }
}

fn flaw(ledger: &Ledger, run: RunId, wait: &Wait, at: Time) -> Option<String> {
    use WaitKind::{Budget, Dispatch, Host, Lock, Run, RunLock, Slot, Stage, Step, Window};

    let held = matches!(wait.kind, Lock | RunLock | Slot | Run | Step | Stage);
    // The jobs of its own run, or of the one that it follows, are running, or are pending and so are checked too.
    let passes = matches!(wait.kind, Dispatch | Step | Stage | Run)
        || wait.blockers.first().is_some_and(|blocker| blocker.run == run);
    // No command brings a host back or opens a window. A budget must name the hosts that use it up.
    let passes =
        passes || matches!(wait.kind, Host | Window) || (wait.kind == Budget && wait.text.contains("used up by"));
    if wait.text.is_empty() {
        Some("that says nothing".into())
    } else if held && wait.blockers.is_empty() {
        Some("nobody is named as being in the way".into())
    } else if wait.remedy.contains(&format!("cancel {run}")) {
        Some("the remedy is to cancel the run itself".into())
    } else if !passes && wait.remedy.is_empty() && wait.until.is_none() {
        Some("there is neither a remedy nor an end".into())
    } else {
        let innocent = wait.blockers.iter().find(|blocker| !may_block(ledger, wait, blocker, at));
        innocent.map(|blocker| format!("run {} was not in the way", blocker.run))
    }
}

fn may_block(ledger: &Ledger, wait: &Wait, blocker: &Claimant, at: Time) -> bool {
    if ledger.undone(blocker.run) {
        return true;
    }
    let Some(run) = ledger.runs.get(&blocker.run) else { return false };
    // A leader that has been deposed and does not know it yet may answer from what it last knew.
    let recent = at.saturating_sub(ledger.history.bounds.ttl + ledger.history.bounds.slack);
    let Some(id) = blocker.attempt else { return run.finished.is_none_or(|end| end.at >= recent) };
    ledger.attempts.get(&id).is_some_and(|attempt| {
        let live = attempt.ended.is_none_or(|(logged, end)| logged.at >= recent || end.state == JobState::Lost);
        live && (wait.kind != WaitKind::Lock || attempt.step.locks.iter().any(|lock| lock.name == wait.name))
    })
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Explained;
    use super::super::example::*;
    use super::*;

    #[test]
    fn a_pending_job_with_no_reason_is_caught() {
        assert_caught(Explained, "no reason", |history| history.samples[0].jobs[0].waiting_for = None);
    }

    #[test]
    fn a_blocker_that_cannot_be_seen_is_caught() {
        assert_caught(Explained, "not in the way", |history| {
            history.samples[0].jobs[0].waiting_for.as_mut().unwrap().blockers[0].run = run(9);
        });
    }

    #[test]
    fn advice_to_cancel_the_waiting_run_is_caught() {
        assert_caught(Explained, "the run itself", |history| {
            let job = &mut history.samples[0].jobs[0];
            job.waiting_for.as_mut().unwrap().remedy = format!("leasehand cancel {}", job.run);
        });
    }

    #[test]
    fn a_job_that_the_queue_forgot_is_caught() {
        assert_caught(Explained, "nothing but its dispatch", |history| {
            history.samples[0].jobs[0].waiting_for.as_mut().unwrap().kind = WaitKind::Dispatch;
            history.samples.push(history.samples[0].clone());
            history.samples[1].at += at(3.0);
        });
    }
}
