//! Ends a quarantined run from its bare records, because even settling it by the usual rules ends in a fault.

use std::collections::BTreeSet;

use super::summary::event_of;
use crate::admission::clipped;
use crate::context::LeaderContext;
use crate::job::{MAX_ATTEMPT_REASON_BYTES, job_event};
use crate::records::{JobRecord, Progress, Record, RunRecord, StageProgress};
use crate::{Attempt, EventKind, HostName, Job, JobState, Run, RunStage, RunState, Stage, StageState};

/// Ends a job that had not ended. Returns its attempt if one was running, which is now lost. The caller must hand that
/// to the scheduler in the same transition.
pub(crate) fn write_off_job(cx: &mut LeaderContext, record: &mut JobRecord, progress: &Progress) -> Option<Attempt> {
    let (job, reason) = (&mut record.job, reason_of(progress));
    // The record's own size may be the fault, so it is made as small as it can be.
    job.item.clear();
    for attempt in &mut job.attempts {
        attempt.reason = clipped(&attempt.reason, 40);
    }
    let mut lost = None;
    if let Some(attempt) = job.attempts.last_mut().filter(|attempt| attempt.state == JobState::Running) {
        attempt.state = JobState::Lost;
        attempt.reason = clipped(&reason, MAX_ATTEMPT_REASON_BYTES);
        attempt.finished_at = Some(cx.now().wall);
        lost = Some(attempt.clone());
    }
    job.state = if lost.is_some() { JobState::Lost } else { JobState::Failed };
    job.reason = reason;
    let shown = Job { attempts: lost.iter().cloned().collect(), ..job.clone() };
    cx.put(Record::Job(Box::new(record.clone())));
    cx.event(job_event(EventKind::JobFinished, shown));
    lost
}

/// Ends the run, once all its stored jobs have ended.
pub(crate) fn write_off_run(cx: &mut LeaderContext, run: &RunRecord, progress: &mut Progress, jobs: &[JobRecord]) {
    let (now, reason) = (cx.now().wall, reason_of(progress));
    for stage in progress.stages.iter_mut().filter(|stage| !stage.is_over()) {
        stage.state = match stage.state {
            StageState::Pending => StageState::Skipped,
            StageState::Running => StageState::Failed,
            ended => ended,
        };
        // Nobody knows how far it has come, so it claims no host.
        stage.rollback = None;
    }
    let of_stage = |(stage, progress): (&Stage, &StageProgress)| RunStage {
        id: clipped(&stage.id, 128),
        state: progress.state,
        ..Default::default()
    };
    let summary = Run {
        name: clipped(&run.workflow.name, 200),
        target: clipped(&run.workflow.hosts, 200),
        state: RunState::Failed,
        reason,
        started_at: progress.started_at,
        finished_at: Some(now),
        counts: jobs.iter().map(|record| (record.job.state, 1)).collect(),
        stages: run.workflow.stages.iter().zip(&progress.stages).map(of_stage).collect(),
        ..run.identity()
    };
    // With the position past every batch, the jobs that have no record show as not reached.
    progress.batch = u32::MAX;
    progress.finished = Some(summary.clone());
    cx.put(Record::Progress(run.id, Box::new(progress.clone())));
    cx.event(event_of(summary, EventKind::RunFinished, "system"));
}

/// The hosts that it leaves half done in the batches that it has open, each with the budget that it took them from.
pub(crate) fn hosts_left_half_done<'a>(
    run: &'a RunRecord,
    progress: &Progress,
    jobs: &'a [JobRecord],
) -> Vec<(&'a str, &'a HostName)> {
    let workflow = &run.workflow;
    let stages = Vec::from_iter(workflow.locations().map(|location| location.stage.unwrap_or(0)));
    let of_job = |JobRecord { job, .. }: &'a JobRecord| {
        let stage = *stages.get(job.key.step as usize)?;
        let budget = workflow.stages.get(stage).map_or(&workflow.budget, |stage| &stage.budget);
        let is_open = progress.stages.get(stage).is_some_and(|stage| !stage.is_over() && stage.batch == job.key.batch);
        (is_open && !budget.is_empty() && !job.attempts.is_empty()).then_some((budget.as_str(), job.host.as_ref()?))
    };
    Vec::from_iter(BTreeSet::from_iter(jobs.iter().filter_map(of_job)))
}

fn reason_of(progress: &Progress) -> String {
    progress.stop.as_ref().map(|stop| stop.reason.clone()).unwrap_or_default()
}
