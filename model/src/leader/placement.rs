//! Decides whether a waiting job starts, ends or goes on waiting.

use super::hosts::{HostEntry, Link};
use super::queue::{Blocked, Ticket};
use super::timers::Timer;
use super::{Leader, cost};
use crate::syntax::format_duration;
use crate::{AttemptId, HostName, JobKey, JobState, Lock, Moment, RunId};

/// A job with no slot gives up its turn at its locks, so that it holds up no other host. After this many such turns
/// it keeps its place, or a busy lock and a busy host could starve it between them.
const MAX_MISSED_TURNS: u32 = 3;

/// Among more hosts than this, a job for any host takes the best of so many free ones, and not the best of all.
const SAMPLE: usize = 64;

impl Leader {
    /// Looks at a woken job. The slots that it was offered and has not taken go to the next in line.
    pub(super) fn place_and_offer(&mut self, ticket: Ticket) {
        let offers = self.queue.take_offers(ticket);
        self.place(ticket, &offers);
        offers.iter().for_each(|host| self.wake_host(host));
    }

    /// Looks at everything that a job needs, afresh. Waking a job for no reason is therefore harmless.
    fn place(&mut self, ticket: Ticket, offers: &[HostName]) {
        let Ticket { run, job, .. } = ticket;
        let Some(waiter) = self.queue.get(run, job).filter(|waiter| waiter.ticket == ticket) else { return };
        let course = &self.runs[&run].course;
        let (step, workflow, now) = (course.step(job.step), &course.record.workflow, self.now.steady);
        let tries = course.attempts(job).len() as u32;
        let opened = if (job.batch, job.step) == (0, 0) { course.record.submitted } else { ticket.since };
        let expiry = workflow.expire.filter(|_| tries == 0 && job.item == 0).map(|expire| opened + expire);

        if let Some(stop) = course.abort(job.step) {
            let unstarted = if tries == 0 && stop.job_state() != JobState::Lost { " before it started" } else { "" };
            return self.end_waiting(run, job, stop.job_state(), format!("{}{unstarted}", stop.reason));
        }
        if let Some(stop) = course.quarantine(job.step) {
            return self.end_waiting(run, job, JobState::Failed, stop.reason.clone());
        }
        if tries == 0 && waiter.blocked == Blocked::No {
            match course.is_wanted(job, self.subject(course, job, None), &self.meter) {
                Ok(true) => {}
                Ok(false) => return self.end_waiting(run, job, JobState::Skipped, "its `when` is false".to_owned()),
                Err(refusal) => return self.end_waiting(run, job, JobState::Failed, refusal.message),
            }
        }
        if expiry.is_some_and(|expiry| now >= expiry) {
            let (expire, wait) =
                (format_duration(workflow.expire.unwrap_or_default()), self.wait_of_job(run, job).text);
            return self.end_waiting(
                run,
                job,
                JobState::TimedOut,
                format!("expired after {expire}, waiting for {wait}"),
            );
        }
        let not_before = if step.is_guarded() { ticket.since.max(self.out.head.guarded_from) } else { ticket.since };
        if now < not_before {
            return self.park(ticket, Blocked::Until(not_before), earliest(expiry, Some(not_before)));
        }
        if self.strays.is_held(AttemptId { run, job, number: tries }) {
            return self.park(ticket, Blocked::Stray, None);
        }
        // The window was open when the batch was, but the job may have waited for something else since.
        if course.heeds_windows(job) {
            let opens = self.next_window(workflow);
            if opens != Some(self.now.wall) {
                let due = opens.map(|opens| now + opens.since(self.now.wall));
                return self.park(ticket, Blocked::Window(opens), earliest(expiry, due));
            }
        }
        let takes_ssh = |name: &&HostName| step.is_ssh() && self.hosts.get(*name).is_some_and(HostEntry::takes_ssh);
        // A job that waited found every host busy, so in a large pool only the ones that call for it are worth a look.
        let offered = || self.choose(offers).ok().filter(|_| waiter.hosts.len() > SAMPLE);
        match waiter
            .hosts
            .first()
            .filter(takes_ssh)
            .cloned()
            .or_else(offered)
            .map_or_else(|| self.choose(&waiter.hosts), Ok)
        {
            Ok(host) => {
                self.locks.join(&step.locks, ticket);
                if self.locks.obstacle(&step.locks, ticket).is_some() {
                    return self.park(ticket, Blocked::Lock, expiry);
                }
                self.dispatch(run, job, host);
            }
            Err(Blocked::Offline) => {
                let give_up = waiter.offline_since.unwrap_or(now) + workflow.wait_online;
                match self.unreachable(&waiter.hosts, now >= give_up) {
                    Some(reason) => self.end_waiting(run, job, JobState::Unreachable, reason),
                    None => self.park(ticket, Blocked::Offline, earliest(expiry, Some(give_up))),
                }
            }
            Err(blocked) => self.park(ticket, blocked, expiry),
        }
    }

    /// Takes a job out of the queue and out of every line.
    pub(super) fn withdraw(&mut self, run: RunId, job: JobKey) {
        self.timers.clear(Timer::Job(run, job));
        if let Some(ticket) = self.queue.remove(run, job) {
            let locks = &self.runs[&run].course.step(job.step).locks;
            self.locks.leave(locks, ticket).into_iter().for_each(|next| self.queue.wake(next));
            self.queue.take_offers(ticket).iter().for_each(|host| self.wake_host(host));
        }
    }

    pub(super) fn release_locks(&mut self, locks: &[Lock], holder: AttemptId) {
        self.locks.release(locks, holder).into_iter().for_each(|next| self.queue.wake(next));
    }

    pub(super) fn wake_host(&mut self, name: &HostName) {
        if self.hosts.get(name).is_some_and(HostEntry::is_free) {
            self.queue.offer(name);
        }
    }

    /// The host has gone offline, or an admin has changed it.
    pub(super) fn wake_lines(&mut self, name: &HostName) {
        let stuck = |line: &[HostName]| {
            // Hosts often go offline in the order of their names, so one that is still online is likeliest to come next.
            let (before, after) = line.split_at(line.partition_point(|other| other < name));
            after
                .iter()
                .chain(before)
                .filter_map(|name| self.hosts.get(name))
                .all(|host| host.link == Link::Offline || host.record.draining)
        };
        self.queue.wake_lines(name, stuck);
        self.wake_host(name);
    }

    fn park(&mut self, ticket: Ticket, blocked: Blocked, until: Option<Moment>) {
        let Ticket { run, job, .. } = ticket;
        let Some(waiter) = self.queue.get_mut(run, job) else { return };
        waiter.missed_turns += u32::from((waiter.blocked, blocked) == (Blocked::Lock, Blocked::Slot));
        waiter.blocked = blocked;
        waiter.offline_since = (blocked == Blocked::Offline).then(|| waiter.offline_since.unwrap_or(self.now.steady));
        let (for_host, for_locks) = match blocked {
            Blocked::No | Blocked::Until(_) | Blocked::Window(_) | Blocked::Stray => (false, false),
            Blocked::Offline | Blocked::Draining => (true, false),
            Blocked::Slot => (true, waiter.missed_turns >= MAX_MISSED_TURNS),
            // This lasts a lease at most, and a failover should not reorder the lines.
            Blocked::Reconnecting => (true, true),
            Blocked::Lock => (false, true),
        };
        if for_host {
            self.queue.join_line(run, job)
        } else {
            self.queue.leave_line(run, job)
        }
        let locks = &self.runs[&run].course.step(job.step).locks;
        if for_locks {
            self.locks.join(locks, ticket);
        } else {
            self.locks.leave(locks, ticket).into_iter().for_each(|next| self.queue.wake(next));
        }
        self.timers.set(Timer::Job(run, job), until);
    }

    /// Why a job whose hosts are all offline waits no longer, if it does not.
    fn unreachable(&self, names: &[HostName], waited: bool) -> Option<String> {
        let may_return = names.iter().filter_map(|name| self.hosts.get(name)).any(|host| !host.record.revoked);
        match names {
            _ if may_return && !waited => None,
            [name] if may_return => Some(format!("host {name} is offline")),
            [name] => Some(format!("host {name} was revoked or removed")),
            _ => Some(format!("none of its {} hosts is online", names.len())),
        }
    }

    /// The least loaded host with a free slot, or else the most hopeful reason why there is none.
    pub(super) fn choose(&self, names: &[HostName]) -> Result<HostName, Blocked> {
        // Each attempt's fence is one higher, so successive samples begin at different hosts.
        let start = if names.len() > SAMPLE { self.out.head.fence as usize * SAMPLE % names.len() } else { 0 };
        let (before, after) = names.split_at(start);
        let known = after.iter().chain(before).filter_map(|name| {
            self.meter.charge(cost::HOST);
            self.hosts.get(name)
        });
        let share = |host: &&HostEntry| ((host.load() << 16) / host.record.slots as usize, host.last_fence);
        if let Some(host) = known.clone().filter(|host| host.is_free()).take(SAMPLE).min_by_key(share) {
            return Ok(host.record.name.clone());
        }
        let mut best = (3, Blocked::Offline);
        for host in known {
            let reason = match host.link {
                Link::Offline => continue,
                _ if host.record.draining => (2, Blocked::Draining),
                Link::Attached => return Err(Blocked::Slot),
                Link::Detached | Link::Ending => (1, Blocked::Reconnecting),
            };
            best = std::cmp::min_by_key(best, reason, |(rank, _)| *rank);
        }
        Err(best.1)
    }
}

pub(super) fn earliest(one: Option<Moment>, other: Option<Moment>) -> Option<Moment> {
    one.into_iter().chain(other).min()
}

#[cfg(test)]
mod tests {
    use super::super::testing::{leader, submit};
    use crate::{Step, Workflow};

    #[test]
    fn jobs_for_any_of_many_hosts_spread_evenly_and_fill_every_slot() {
        let mut leader = leader(300);
        let mut add = |jobs| {
            (0..jobs).for_each(|_| {
                _ = submit(&mut leader, Workflow::new("all", Step { any: true, ..Step::exec(["true"]) }))
            });
            let loads = || leader.hosts.values().map(|host| host.load());
            (loads().min().unwrap(), loads().max().unwrap(), leader.queue.len())
        };
        assert_eq!(add(200), (0, 1, 0));
        assert_eq!(add(1_001), (4, 4, 1));
    }
}
