//! Final: a final state never changes, and a late result decides nothing. A case is a sighting of a final state
//! after the first, in the log or in a view.

use std::collections::BTreeMap;
use std::fmt::Display;

use leasehand_model::{Attempt, AttemptId, EventKind, Job, JobKey, JobState, Run, RunId, RunState};

use super::{Finding, Ledger};

/// The final states that have been seen.
#[derive(Default)]
struct Seen {
    runs: BTreeMap<RunId, RunState>,
    jobs: BTreeMap<(RunId, JobKey), JobState>,
    attempts: BTreeMap<AttemptId, JobState>,
}

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let (mut seen, mut lost) = (Seen::default(), BTreeMap::new());
    for event in history.log.iter().map(|logged| &logged.event) {
        let Some(run) = event.run_id().filter(|run| !ledger.undone(*run)) else { continue };
        if event.kind == EventKind::JobLateResult {
            event.job.iter().for_each(|job| check_late_result(job, &lost, finding));
            continue;
        }
        if let Some(job) = &event.job {
            let attempts = job.attempts.iter().filter(|attempt| attempt.state == JobState::Lost);
            lost.extend(attempts.map(|attempt| (attempt.id, (job, attempt))));
        }
        let job_over = event.job.as_ref().is_some_and(|job| seen.jobs.contains_key(&(run, job.key)));
        finding.require(!job_over && !seen.runs.contains_key(&run), || {
            format!("event {} ({}) came after the end of its job or run", event.seq, event.tag)
        });
        seen.note(event.run.as_ref(), event.job.as_slice(), finding);
    }
    // A sample may be older than the log's end, so only its final states are held against it.
    for view in history.samples.iter().chain(&history.finals).filter(|view| !ledger.undone(view.run.id)) {
        seen.note(Some(&view.run), &view.jobs, finding);
    }
}

/// `lost` has each lost attempt and its job, as the event of the loss showed them.
fn check_late_result(job: &Job, lost: &BTreeMap<AttemptId, (&Job, &Attempt)>, finding: &mut Finding) {
    let describe = |job: &Job, attempt: &Attempt| {
        (job.stage.clone(), job.phase, job.step.clone(), Attempt { late_result: None, ..attempt.clone() })
    };
    for attempt in &job.attempts {
        finding.examined += 1;
        let (id, now) = (attempt.id, describe(job, attempt));
        let before = lost.get(&id).map(|(job, attempt)| describe(job, attempt));
        finding.require(before.as_ref() == Some(&now), || match &before {
            Some(before) => format!("the late result of {id} changed it from {before:?} to {now:?}"),
            None => format!("{id} has a late result, and was not lost"),
        });
    }
}

impl Seen {
    fn note(&mut self, run: Option<&Run>, jobs: &[Job], finding: &mut Finding) {
        if let Some(run) = run.filter(|run| run.state.is_final()) {
            compare(self.runs.insert(run.id, run.state), run.state, format_args!("run {}", run.id), finding);
        }
        for Job { run, key, state, attempts, .. } in jobs {
            if state.is_final() {
                compare(self.jobs.insert((*run, *key), *state), *state, format_args!("job {run}-{key}"), finding);
            }
            for attempt in attempts.iter().filter(|attempt| attempt.state.is_final()) {
                compare(self.attempts.insert(attempt.id, attempt.state), attempt.state, attempt.id, finding);
            }
        }
    }
}

fn compare<S: PartialEq + Display>(before: Option<S>, now: S, what: impl Display, finding: &mut Finding) {
    if let Some(before) = before {
        finding.examined += 1;
        finding.require(before == now, || format!("{what} changed from {before} to {now}"));
    }
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Final;
    use super::super::example::*;
    use super::*;

    #[test]
    fn a_lost_attempt_that_turns_into_a_success_is_caught() {
        assert_caught(Final, "changed from lost to succeeded", |history| {
            history.finals[0].jobs[0].attempts[0].state = JobState::Succeeded;
        });
    }

    #[test]
    fn a_late_result_that_forgets_its_attempts_fence_is_caught() {
        assert_caught(Final, "the late result of", |history| {
            let mut late = history.log[LOSS].clone();
            late.event.kind = EventKind::JobLateResult;
            late.event.job.as_mut().unwrap().attempts[0].fence = 0;
            history.log.push(late);
        });
    }

    #[test]
    fn a_job_that_starts_again_after_its_end_is_caught() {
        assert_caught(Final, "after the end", |history| history.log.push(history.log[LOSS + 1].clone()));
    }
}
