//! Ends a quarantined run from its bare records, because even settling it by the usual rules ends in a fault.

use std::time::Duration;

use super::Leader;
use super::attempts::job_event;
use crate::admission::clipped;
use crate::limits::MARGIN;
use crate::link::Known;
use crate::records::{JobRecord, Progress, Record, RunRecord, Stray};
use crate::{Event, EventKind, Job, JobState, Run, RunState, Step};

impl Leader {
    /// Each running attempt is lost as if its host had been revoked, so its locks are held until it is surely dead.
    pub(super) fn write_off(&mut self, run: &RunRecord, progress: &mut Progress, jobs: &mut [JobRecord]) {
        let reason = progress.stop.as_ref().map(|stop| stop.reason.clone()).unwrap_or_default();
        for record in jobs.iter_mut().filter(|record| !record.job.state.is_final()) {
            let step = run.workflow.all_steps().nth(record.job.key.step as usize).cloned().unwrap_or_default();
            self.write_off_job(record, &step, &reason);
            self.seal();
        }
        let summary = Run {
            id: run.id,
            name: clipped(&run.workflow.name, 200),
            target: clipped(&run.workflow.hosts, 200),
            user: run.user.clone(),
            schedule: run.schedule.clone(),
            rule: run.rule.clone(),
            depth: run.depth,
            state: RunState::Failed,
            reason,
            submitted_at: run.submitted_at,
            started_at: progress.started_at,
            finished_at: Some(self.now.wall),
            hosts: run.hosts.len() as u32,
            counts: jobs.iter().map(|record| (record.job.state, 1)).collect(),
            ..Default::default()
        };
        // With the position past every batch, the jobs that have no record show as skipped.
        progress.batch = u32::MAX;
        progress.finished = Some(summary.clone());
        self.out.put(Record::Progress(run.id, Box::new(progress.clone())));
        let event = Event::new(EventKind::RunFinished, run.id, "system");
        self.out.event(self.now, Event { depth: run.depth, run: Some(summary), ..event });
        self.seal();
    }

    fn write_off_job(&mut self, record: &mut JobRecord, step: &Step, reason: &str) {
        // The record's own size may be the fault.
        record.job.item.clear();
        for attempt in &mut record.job.attempts {
            attempt.reason = clipped(&attempt.reason, 40);
        }
        record.job.state = JobState::Failed;
        record.job.reason = reason.to_owned();
        let running = record.job.attempts.last_mut().filter(|attempt| attempt.state == JobState::Running);
        let lost = running.map(|attempt| {
            attempt.state = JobState::Lost;
            attempt.reason = clipped(reason, 200);
            attempt.finished_at = Some(self.now.wall);
            attempt.clone()
        });
        if let Some(attempt) = &lost {
            record.job.state = JobState::Lost;
            let guarded = step.is_guarded();
            let mut grant = Default::default();
            if let Some(host) = self.hosts.get_mut(&attempt.host) {
                // The host is told to end a guarded attempt that lingers as soon as its controller links.
                host.record.lingering.push(Known { attempt: attempt.id, running: true, guarded });
                grant = host.record.grant.clone();
            }
            let lease_left = grant.ttl + grant.lease.max(step.lost_after.unwrap_or_default());
            let stray = Stray {
                attempt: attempt.id,
                host: attempt.host.clone(),
                instance: record.instance.clone(),
                step: record.job.step.clone(),
                started_at: attempt.started_at,
                locks: step.locks.clone(),
                hold: if guarded { lease_left + step.grace() + MARGIN } else { Duration::ZERO },
                kill: guarded,
                reboot: false,
                forget: self.now.steady + self.config.retain,
            };
            self.out.put(Record::Stray(Box::new(stray.clone())));
            self.keep_stray(stray);
            self.save_host(&attempt.host, None);
        }
        self.out.put(Record::Job(Box::new(record.clone())));
        let shown = Job { attempts: lost.into_iter().collect(), ..record.job.clone() };
        self.out.event(self.now, job_event(EventKind::JobFinished, shown));
    }
}
