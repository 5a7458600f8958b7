//! The waiting jobs, indexed by what they await, so that a change touches only those that it could start.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::job::{QueuedJob, SortKey};
use crate::{AttemptId, HostName, JobKey, Moment, RunId, Timestamp, WaitKind};

pub(super) struct WaitingJob {
    pub key: SortKey,
    /// The hosts of which one must execute it.
    pub hosts: Arc<[HostName]>,
    pub blocked: Blocked,
    /// When it began to wait, or will have ended its pause before a retry.
    pub queued: Moment,
    /// When it is timed out, if it has not started by then.
    pub expires: Option<Moment>,
    /// Since when none of those hosts has been online.
    pub offline_since: Option<Moment>,
    /// How often its turn at its locks came while it had no slot.
    pub missed_turns: u32,
    pub queue: Option<WaitQueueId>,
}

/// What held a job up when it was last looked at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Blocked {
    No,
    /// It pauses before a retry, or is guarded and the store was restored a moment ago.
    Until(Moment),
    /// With the time at which it opens.
    Window(Option<Timestamp>),
    /// Its previous attempt is lost, and may still be alive.
    LostAttempt,
    /// It is to roll back or do again this attempt, which is lost and may still be alive.
    Undoing(AttemptId),
    /// It needs the approval with this index among its run's.
    Approval(u32),
    Offline,
    Reconnecting,
    Draining,
    Slot,
    Lock,
}

pub(crate) type WaitQueueId = u64;

/// The jobs that wait for any one of the same hosts.
struct WaitQueue {
    hosts: Arc<[HostName]>,
    keys: BTreeSet<SortKey>,
}

#[derive(Default)]
pub(super) struct WaitingJobs {
    waiters: BTreeMap<(RunId, JobKey), WaitingJob>,
    /// Jobs to look at, until the ready queue takes them.
    woken: Vec<SortKey>,
    /// The hosts that have offered a job a slot. They offer it to the next job once this one has been looked at.
    offers: BTreeMap<SortKey, Vec<HostName>>,
    queues: BTreeMap<WaitQueueId, WaitQueue>,
    queue_ids: BTreeMap<Arc<[HostName]>, WaitQueueId>,
    queues_of: BTreeMap<HostName, BTreeSet<WaitQueueId>>,
    last_queue: WaitQueueId,
    /// The jobs that are blocked by [`Blocked::Undoing`], by its attempt.
    undoing: BTreeSet<(AttemptId, RunId, JobKey)>,
}

impl WaitingJobs {
    pub fn add(&mut self, QueuedJob { key, hosts, queued, expires }: QueuedJob) {
        let (blocked, offline_since, missed_turns, queue) = (Blocked::No, None, 0, None);
        let waiter = WaitingJob { key, hosts, blocked, queued, expires, offline_since, missed_turns, queue };
        self.waiters.insert((key.run, key.job), waiter);
        self.wake(key);
    }

    pub fn remove(&mut self, run: RunId, job: JobKey) -> Option<SortKey> {
        self.leave_queue(run, job);
        self.set_blocked(run, job, Blocked::No);
        self.waiters.remove(&(run, job)).map(|waiter| waiter.key)
    }

    pub fn set_blocked(&mut self, run: RunId, job: JobKey, blocked: Blocked) {
        let Some(waiter) = self.waiters.get_mut(&(run, job)) else { return };
        if let Blocked::Undoing(attempt) = std::mem::replace(&mut waiter.blocked, blocked) {
            self.undoing.remove(&(attempt, run, job));
        }
        if let Blocked::Undoing(attempt) = blocked {
            self.undoing.insert((attempt, run, job));
        }
    }

    /// Wakes the jobs that wait to roll this attempt back.
    pub fn wake_undoing(&mut self, attempt: AttemptId) {
        let from = self.undoing.range((attempt, RunId::default(), JobKey::default())..);
        let jobs = from.take_while(|(awaited, ..)| *awaited == attempt);
        self.woken.extend(jobs.map(|(_, run, job)| self.waiters[&(*run, *job)].key));
    }

    pub fn get(&self, run: RunId, job: JobKey) -> Option<&WaitingJob> {
        self.waiters.get(&(run, job))
    }

    pub fn get_mut(&mut self, run: RunId, job: JobKey) -> Option<&mut WaitingJob> {
        self.waiters.get_mut(&(run, job))
    }

    pub fn of_run(&self, run: RunId) -> impl Iterator<Item = &WaitingJob> {
        self.waiters
            .range((run, JobKey::default())..)
            .map(|(_, waiter)| waiter)
            .take_while(move |waiter| waiter.key.run == run)
    }

    pub fn starting_at(&self, first: (RunId, JobKey)) -> impl Iterator<Item = &WaitingJob> {
        self.waiters.range(first..).map(|(_, waiter)| waiter)
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// The size of the largest index of queues.
    pub fn queue_count(&self) -> usize {
        let sizes =
            [self.queues.len(), self.queue_ids.len(), self.queues_of.len(), self.offers.len(), self.undoing.len()];
        sizes.into_iter().max().unwrap_or(0)
    }

    pub fn take_woken(&mut self) -> Vec<SortKey> {
        std::mem::take(&mut self.woken)
    }

    pub fn take_offers(&mut self, key: SortKey) -> Vec<HostName> {
        self.offers.remove(&key).unwrap_or_default()
    }

    pub fn wake(&mut self, key: SortKey) {
        self.woken.push(key);
    }

    pub fn wake_all(&mut self, keys: Vec<SortKey>) {
        self.woken.extend(keys);
    }

    pub fn wake_job(&mut self, run: RunId, job: JobKey) {
        if let Some(key) = self.get(run, job).map(|waiter| waiter.key) {
            self.wake(key);
        }
    }

    pub fn wake_run(&mut self, run: RunId) {
        let keys: Vec<_> = self.of_run(run).map(|waiter| waiter.key).collect();
        self.woken.extend(keys);
    }

    /// Wakes the jobs that wait for a window.
    pub fn wake_for_windows(&mut self) {
        let parked = self.waiters.values().filter(|waiter| matches!(waiter.blocked, Blocked::Window(_)));
        self.woken.extend(parked.map(|waiter| waiter.key));
    }

    /// Offers a host's free slot to the first job that waits for it.
    pub fn offer(&mut self, host: &HostName) {
        let firsts = self.queues_of.get(host).into_iter().flatten().filter_map(|id| self.queues[id].keys.first());
        if let Some(first) = firsts.min().copied() {
            self.woken.push(first);
            let offering = self.offers.entry(first).or_default();
            if !offering.contains(host) {
                offering.push(host.clone());
            }
        }
    }

    /// Wakes every job in those of a host's queues whose hosts meet a condition.
    pub fn wake_queues(&mut self, host: &HostName, condition: impl Fn(&[HostName]) -> bool) {
        let queues = self.queues_of.get(host).into_iter().flatten().map(|id| &self.queues[id]);
        self.woken.extend(queues.filter(|queue| condition(&queue.hosts)).flat_map(|queue| &queue.keys));
    }

    pub fn join_queue(&mut self, run: RunId, job: JobKey) {
        let Some(waiter) = self.waiters.get_mut(&(run, job)).filter(|waiter| waiter.queue.is_none()) else { return };
        let id = *self.queue_ids.entry(waiter.hosts.clone()).or_insert_with(|| {
            self.last_queue += 1;
            for host in waiter.hosts.iter() {
                self.queues_of.entry(host.clone()).or_default().insert(self.last_queue);
            }
            self.last_queue
        });
        let queue =
            self.queues.entry(id).or_insert_with(|| WaitQueue { hosts: waiter.hosts.clone(), keys: BTreeSet::new() });
        queue.keys.insert(waiter.key);
        waiter.queue = Some(id);
        // Equal lists of hosts then share one allocation.
        waiter.hosts = queue.hosts.clone();
    }

    pub fn leave_queue(&mut self, run: RunId, job: JobKey) {
        let Some(waiter) = self.waiters.get_mut(&(run, job)) else { return };
        let Some((id, queue)) = waiter.queue.take().and_then(|id| Some((id, self.queues.get_mut(&id)?))) else {
            return;
        };
        queue.keys.remove(&waiter.key);
        if queue.keys.is_empty() {
            self.queues.remove(&id);
            self.queue_ids.remove(&waiter.hosts);
            for host in waiter.hosts.iter() {
                let Some(queues) = self.queues_of.get_mut(host) else { continue };
                queues.remove(&id);
                if queues.is_empty() {
                    self.queues_of.remove(host);
                }
            }
        }
    }
}

impl WaitingJob {
    /// Whether its condition has yet to be evaluated.
    pub fn is_unexamined(&self) -> bool {
        matches!(self.blocked, Blocked::No | Blocked::Undoing(_))
    }
}

impl Blocked {
    /// The kind of wait that users see. `since` is from the job's sort key, where it is the end of a retry's pause.
    pub(super) fn kind(self, since: Moment) -> WaitKind {
        match self {
            Blocked::No => WaitKind::Dispatch,
            Blocked::Until(until) if until == since => WaitKind::Retry,
            Blocked::Until(_) | Blocked::LostAttempt | Blocked::Undoing(_) => WaitKind::LostAttempt,
            Blocked::Offline | Blocked::Reconnecting => WaitKind::Host,
            Blocked::Approval(_) => WaitKind::Approval,
            Blocked::Draining => WaitKind::Drain,
            Blocked::Slot => WaitKind::Slot,
            Blocked::Window(_) => WaitKind::Window,
            Blocked::Lock => WaitKind::Lock,
        }
    }
}
