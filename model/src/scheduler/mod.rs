//! Decides when and where each job starts, what becomes of its attempts, and who holds each lock.
//!
//! It knows jobs, and nothing of the workflows that they come from. It looks each one up through [`JobOwner`], and
//! tells the owner what it has done.

mod attempts;
mod explain;
mod locks;
mod lost;
mod placement;
mod queue;
mod reboots;
mod retries;
#[cfg(test)]
mod tests;

pub(crate) use self::explain::{Explainer, HostWaits};
use self::locks::Locks;
use self::lost::LostAttempts;
use self::queue::WaitingJobs;
use crate::context::{Blame, LeaderContext};
use crate::fleet::Fleet;
use crate::job::{Clearance, JobChange, JobInfo, Jobs, QueuedJob, RunLock, SortKey};
use crate::link::Start;
use crate::records::{JobRecord, LateResult};
use crate::{Attempt, AttemptId, HostName, JobKey, Refusal, RunId, Timestamp};

/// The waiting jobs, the locks, and the lost attempts that may still be alive.
///
/// Only the lost attempts are stored. The rest follows from the jobs' records, and a new leader's runs hand it over
/// again. Nothing here acts by itself: a change *wakes* the jobs that it could concern, the leader puts those in its
/// ready queue, and each is then given to [`Dispatcher::place`], which looks at everything that the job needs afresh.
#[derive(Default)]
pub(crate) struct Scheduler {
    queue: WaitingJobs,
    locks: Locks,
    run_locks: Locks,
    lost: LostAttempts,
}

/// Whoever the jobs belong to. Every job that the scheduler asks about is of a live run.
pub(crate) trait JobOwner: Jobs {
    /// The record of a job as it stands, or as it would be if the job had one.
    fn record_of(&self, run: RunId, key: JobKey) -> JobRecord;

    /// Refuses a run that may start nothing more, whatever its jobs wait for.
    fn check_run(&self, run: RunId) -> Result<(), Refusal>;

    /// Puts in the audit trail that a job was not allowed to start, on `host` if one had been chosen.
    fn record_denial(&mut self, cx: &mut LeaderContext, run: RunId, key: JobKey, host: Option<&HostName>, reason: &str);

    /// The attempts that the job is to roll back or to do again, and that ended without their hosts' word.
    fn attempts_to_undo(&self, cx: &LeaderContext, run: RunId, key: JobKey) -> Vec<AttemptId>;

    /// A host has said how a lost attempt ended, which a rollback may need to know.
    fn late_result(&mut self, cx: &mut LeaderContext, fleet: &Fleet, late: &LateResult);

    /// Whether the job's condition holds.
    fn is_wanted(&self, cx: &LeaderContext, fleet: &Fleet, run: RunId, key: JobKey) -> Result<bool, Refusal>;

    /// Whether the job has the approvals that it needs on this host. Those that it lacks are asked for.
    fn clear_for(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        run: RunId,
        key: JobKey,
        host: &HostName,
    ) -> Clearance;

    /// The order that starts an attempt, if that can and may be made now.
    fn start_order(&self, cx: &LeaderContext, fleet: &Fleet, attempt: &Attempt) -> Result<Box<Start>, Refusal>;

    /// Stores a job's new record. Returns the job that is to wait in its place: itself for a retry, or its successor.
    fn job_changed(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        record: JobRecord,
        change: JobChange,
    ) -> Option<QueuedJob>;
}

/// The scheduler together with what it works on, for the length of one call.
pub(crate) struct Dispatcher<'a, J> {
    pub cx: &'a mut LeaderContext,
    pub fleet: &'a mut Fleet,
    state: &'a mut Scheduler,
    jobs: J,
}

impl Scheduler {
    pub fn dispatcher<'a, J: JobOwner>(
        &'a mut self,
        cx: &'a mut LeaderContext,
        fleet: &'a mut Fleet,
        jobs: J,
    ) -> Dispatcher<'a, J> {
        Dispatcher { cx, fleet, state: self, jobs }
    }

    pub fn enqueue(&mut self, job: QueuedJob) {
        self.queue.add(job);
    }

    /// The job's timer has fired.
    pub fn wake_job(&mut self, run: RunId, job: JobKey) {
        self.queue.wake_job(run, job);
    }

    /// Something has changed that any of the run's jobs may wait for.
    pub fn wake_run(&mut self, run: RunId) {
        self.queue.wake_run(run);
    }

    /// The wall clock has stepped, so the jobs that wait for a window must look at it again.
    pub fn recheck_windows(&mut self) {
        self.queue.wake_for_windows();
    }

    /// The jobs that have been woken since the last call.
    pub fn take_woken(&mut self) -> Vec<SortKey> {
        self.queue.take_woken()
    }

    /// Gives a run its lock if its turn has come. If not, it keeps its position, and is advanced when that may change.
    pub fn request_run_lock(&mut self, cx: &mut LeaderContext, claim: &RunLock) -> bool {
        let locks = std::slice::from_ref(&claim.lock);
        self.run_locks.join(locks, claim.key);
        if self.run_locks.obstacle(locks, claim.key).is_some() {
            return false;
        }
        self.keep_run_lock(claim, cx.now().wall);
        self.withdraw_run_lock(cx, claim);
        true
    }

    pub fn keep_run_lock(&mut self, claim: &RunLock, since: Timestamp) {
        self.run_locks.hold(std::slice::from_ref(&claim.lock), as_holder(claim), None, since);
    }

    /// Takes a run out of the queue for its lock.
    pub fn withdraw_run_lock(&mut self, cx: &mut LeaderContext, claim: &RunLock) {
        for next in self.run_locks.leave(std::slice::from_ref(&claim.lock), claim.key) {
            cx.ready.advance(next.run);
        }
    }

    /// The run has ended, whether it held its lock or waited for it.
    pub fn release_run_lock(&mut self, cx: &mut LeaderContext, claim: &RunLock) {
        self.withdraw_run_lock(cx, claim);
        for next in self.run_locks.release(std::slice::from_ref(&claim.lock), as_holder(claim)) {
            cx.ready.advance(next.run);
        }
    }

    /// Whether a host may still report on, or send output of, one of the run's lost attempts.
    pub fn expects_more_of(&self, run: RunId) -> bool {
        self.lost.any_of(run)
    }

    /// The size of each index, by a name for tests and their reports.
    pub fn index_sizes(&self) -> [(&'static str, usize); 4] {
        [
            ("waiting jobs", self.queue.len()),
            ("queues for hosts", self.queue.queue_count()),
            ("locks", self.locks.all.len() + self.run_locks.all.len()),
            ("lost attempts", self.lost.len()),
        ]
    }
}

impl<J: JobOwner> Blame for Dispatcher<'_, J> {
    fn context(&mut self) -> &mut LeaderContext {
        self.cx
    }
}

/// A job that is waiting or running. Its run cannot end before it has, so it is always found.
fn live_job(jobs: &(impl Jobs + ?Sized), run: RunId, key: JobKey) -> JobInfo<'_> {
    jobs.job(run, key).expect("a run outlives its jobs")
}

/// An attempt of a live run, if it is its job's latest.
fn latest_attempt(jobs: &(impl Jobs + ?Sized), id: AttemptId) -> Option<&Attempt> {
    jobs.job(id.run, id.job)?.attempts().last().filter(|attempt| attempt.id == id)
}

/// Locks are held by attempts, so a run holds its run lock as an attempt that no job has.
fn as_holder(claim: &RunLock) -> AttemptId {
    AttemptId { run: claim.key.run, ..Default::default() }
}
