//! Stops runs. A stop is committed as an intent, and each job then ends in a transition of its own.

use super::Leader;
use super::quarantine::Culprit;
use super::timers::Timer;
use crate::admission::clipped;
use crate::limits::MAX_REASON_BYTES;
use crate::link::Command;
use crate::records::{Stop, StopKind};
use crate::{AttemptId, EventKind, RunFilter, RunId};

/// A user's request to cancel.
#[derive(Clone, Debug, Default)]
pub struct Cancel {
    pub user: String,
    pub after_batch: bool,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
}

impl Leader {
    /// True if the run was live. A run that has ended may still have lost attempts, and those are ended too.
    pub fn cancel(&mut self, id: RunId, cancel: &Cancel) -> bool {
        if !cancel.after_batch {
            self.doom_strays(id);
        }
        let Some(course) = self.runs.get(&id).map(|run| &run.course) else { return false };
        let (step, earlier) = (course.progress.step, course.progress.stop.as_ref());
        let repeated = earlier.is_some_and(|stop| cancel.request != 0 && stop.request == cancel.request);
        let needless = if cancel.after_batch { earlier.is_some() } else { course.abort(step).is_some() };
        if !repeated && !needless {
            let (kind, when) = if cancel.after_batch {
                (StopKind::AfterBatch, " after a batch")
            } else {
                (StopKind::Cancel, course.during())
            };
            // Clean-up steps run after a cancel, so only a cancel that finds them running ends them.
            let cleanup = !course.is_main(step);
            let stop =
                Stop { kind, reason: format!("cancelled by {}{when}", cancel.user), cleanup, request: cancel.request };
            self.on_behalf_of(Culprit::Run(id), |leader| leader.stop(id, stop, &format!("user/{}", cancel.user)));
            self.seal();
        }
        true
    }

    /// Every live run that matches, newest first, so that cancelling them in order starts none that waits behind another.
    pub fn live_matching(&self, filter: &RunFilter) -> Vec<RunId> {
        let courses = self.runs.values().rev().map(|run| &run.course);
        let matching = courses.filter(|course| course.matches(filter));
        matching.map(|course| course.record.id).collect()
    }

    /// The host has ended an attempt as cancelled. If nobody ordered that, it was a session whose client had gone.
    pub(super) fn abandon_ssh(&mut self, id: AttemptId) {
        let course = &self.runs[&id.run].course;
        if course.step(id.job.step).is_ssh() && course.progress.stop.is_none() {
            let reason = "its client went away".to_owned();
            self.stop(id.run, Stop { kind: StopKind::Cancel, reason, cleanup: false, request: 0 }, "system");
        }
    }

    pub(super) fn stop(&mut self, id: RunId, stop: Stop, source: &str) {
        let stop = Stop { reason: clipped(&stop.reason, MAX_REASON_BYTES), ..stop };
        self.update(id, |progress| progress.stop = Some(stop));
        self.announce(id, EventKind::RunStopping, source);
        self.hurry(id);
        let course = &self.runs[&id].course;
        if course.abort(course.progress.step).is_some() {
            let running: Vec<_> = course.running().map(|attempt| (attempt.host.clone(), attempt.id)).collect();
            for (host, attempt) in running {
                if self.is_reboot(attempt) {
                    self.timers.set(Timer::Reboot(attempt), self.now.steady);
                } else {
                    self.order(&host, Command::Kill(attempt));
                }
            }
            self.queue.wake_run(id);
        }
    }
}
