//! Ends a quarantined run from its bare records, because even settling it by the usual rules ends in a fault.

use crate::admission::clipped;
use crate::context::LeaderContext;
use crate::job::job_event;
use crate::records::{JobRecord, Progress, Record, RunRecord};
use crate::{Attempt, Event, EventKind, Job, JobState, Run, RunState};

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
        attempt.reason = clipped(&reason, 200);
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
    let summary = Run {
        id: run.id,
        name: clipped(&run.workflow.name, 200),
        target: clipped(&run.workflow.hosts, 200),
        user: run.user.clone(),
        schedule: run.schedule.clone(),
        rule: run.rule.clone(),
        depth: run.depth,
        state: RunState::Failed,
        reason: reason_of(progress),
        submitted_at: run.submitted_at,
        started_at: progress.started_at,
        finished_at: Some(cx.now().wall),
        hosts: run.hosts.len() as u32,
        counts: jobs.iter().map(|record| (record.job.state, 1)).collect(),
        ..Default::default()
    };
    // With the position past every batch, the jobs that have no record show as not reached.
    progress.batch = u32::MAX;
    progress.finished = Some(summary.clone());
    cx.put(Record::Progress(run.id, Box::new(progress.clone())));
    cx.event(Event { depth: run.depth, run: Some(summary), ..Event::new(EventKind::RunFinished, run.id, "system") });
}

fn reason_of(progress: &Progress) -> String {
    progress.stop.as_ref().map(|stop| stop.reason.clone()).unwrap_or_default()
}
