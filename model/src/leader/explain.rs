//! Puts into words what each pending job waits for, and what that waits for in turn.

use std::collections::BTreeSet;

use super::Leader;
use super::hosts::Link;
use super::locks::LockState;
use super::queue::{Blocked, Ticket, Waiter};
use super::runs::{Gate, run_ticket};
use super::timers::Timer;
use crate::admission::clipped;
use crate::syntax::format_age;
use crate::{AttemptId, Claimant, Explanation, HostName, JobKey, JobState, Moment, RunId, Timestamp, Wait, WaitKind};

const MAX_BLOCKERS: usize = 3;
const MAX_CHAIN: usize = 16;
const MAX_EXPLANATIONS: usize = 100;
const MAX_POOL: usize = 1_000;
const MAX_WINDOW_BYTES: usize = 200;
const SAMPLE_HOSTS: usize = 5;
/// How many of the jobs that are not in the queue yet are looked at for those hosts.
const SAMPLE_JOBS: usize = 100_000;

impl Leader {
    /// The run's pending jobs, grouped by what they wait for.
    pub fn explain(&self, id: RunId) -> Vec<Explanation> {
        let Some(run) = self.runs.get(&id) else { return Vec::new() };
        let (course, mut groups) = (&run.course, Vec::<Explanation>::new());
        // A clean-up job is not among the run's counts until it has a record.
        let is_counted = |job: &JobKey| course.is_main(job.step) || course.stored(*job).is_some();
        let queued = self.queue.of_run(id).filter(|waiter| is_counted(&waiter.ticket.job)).count() as u32;
        let mut later = course.counts().get(JobState::Pending).saturating_sub(queued);
        let current = JobKey { batch: course.progress.batch, step: course.progress.step, ..Default::default() };
        let is_later = |key: &JobKey| self.queue.get(id, *key).is_none() && course.state_of(*key) == JobState::Pending;
        let mut sample = Vec::from_iter(course.keys(current).take(SAMPLE_JOBS).filter(is_later));
        if sample.is_empty() && later > 0 {
            sample.extend(course.keys(current).find(is_later));
        }
        let behind = self.wait_behind(id);
        let in_queue = self.queue.of_run(id).map(|waiter| (waiter.ticket.job, Some(self.wait_in_queue(waiter))));
        for (key, wait) in in_queue.chain(sample.into_iter().map(|key| (key, None))) {
            // The first of the later jobs stands for them all.
            let jobs = if wait.is_some() { 1 } else { std::mem::take(&mut later) };
            let wait = wait.as_ref().unwrap_or(&behind);
            let same =
                groups.iter().position(|group| (group.chain[0].kind, &group.chain[0].name) == (wait.kind, &wait.name));
            let group = match same {
                Some(index) => &mut groups[index],
                None if groups.len() == MAX_EXPLANATIONS => continue,
                None => {
                    let (step, chain) = (run.course.step(key.step).id.clone(), self.chain(id, wait.clone()));
                    groups.push_mut(Explanation { step, chain, ..Default::default() })
                }
            };
            group.jobs += jobs;
            if group.hosts.len() < SAMPLE_HOSTS {
                let host = course.stored(key).map_or(course.subject(key), |record| record.job.host.as_ref());
                group.hosts.extend(host.filter(|host| !group.hosts.contains(host)).cloned());
            }
        }
        groups
    }

    pub(super) fn wait_of_job(&self, run: RunId, job: JobKey) -> Wait {
        self.queue.get(run, job).map_or_else(|| self.wait_behind(run), |waiter| self.wait_in_queue(waiter))
    }

    /// What holds up a run that has nothing running: its gate, or else its first job.
    pub(super) fn wait_of_run(&self, id: RunId) -> Option<Wait> {
        let run = self.runs.get(&id)?;
        let workflow = &run.course.record.workflow;
        if self.is_frozen(id) && run.course.running().next().is_none() {
            return Some(self.dispatch_wait());
        }
        Some(match run.gate {
            Some(Gate::After(awaited)) => {
                let text = format!(
                    "run {awaited} to {}",
                    if run.course.record.schedule.is_empty() { "succeed" } else { "end" }
                );
                Wait {
                    blockers: vec![self.claimant_of_run(awaited)],
                    ..wait(WaitKind::Run, awaited, text, cancel(awaited))
                }
            }
            Some(Gate::Delay(until)) => self.timed(WaitKind::Delay, "the end of its delay", until, id),
            Some(Gate::Window(opens)) => self.wait_for_window(id, opens),
            Some(Gate::RunLock) => {
                let state = self.run_locks.all.get(&workflow.run_lock)?;
                self.wait_for_lock(WaitKind::RunLock, &workflow.run_lock, state, run_ticket(&run.course))
            }
            None if run.course.running().next().is_some() => return None,
            None => self.wait_in_queue(self.queue.of_run(id).next()?),
        })
    }

    /// What a job waits for that is not in the queue yet.
    pub(super) fn wait_behind(&self, id: RunId) -> Wait {
        let run = &self.runs[&id];
        let progress = &run.course.progress;
        run.gate.and_then(|_| self.wait_of_run(id)).unwrap_or_else(|| match progress.opened {
            None => self.dispatch_wait(),
            Some(_) => {
                let (step, blocker) = (&run.course.step(progress.step).id, self.claimant_of_run(id));
                let on = blocker.host.as_ref().map(|host| format!(", running on {host} for {}", self.age(&blocker)));
                let text = format!("step `{step}` of batch {} to end{}", progress.batch + 1, on.unwrap_or_default());
                // A cancel would end the waiting job too. If the step is held up, its own wait has the remedy.
                Wait { blockers: vec![blocker], ..wait(WaitKind::Step, step, text, String::new()) }
            }
        })
    }

    pub(super) fn holders<'a>(&'a self, state: &'a LockState) -> impl Iterator<Item = Claimant> {
        state.holders.iter().map(|(id, holder)| match &holder.host {
            Some(host) => Claimant {
                run: id.run,
                attempt: Some(*id),
                host: Some(host.clone()),
                since: holder.since,
                ..Default::default()
            },
            None => Claimant { since: holder.since, ..self.claimant_of_run(id.run) },
        })
    }

    pub(super) fn claimant_of_ticket(&self, ticket: &Ticket) -> Claimant {
        let hosts = self.queue.get(ticket.run, ticket.job).map(|waiter| &waiter.hosts[..]);
        let host = if let Some([host]) = hosts { Some(host.clone()) } else { None };
        Claimant { run: ticket.run, host, since: self.now.wall_at(ticket.since), ..Default::default() }
    }

    fn chain(&self, run: RunId, first: Wait) -> Vec<Wait> {
        let mut seen = BTreeSet::from_iter((first.kind != WaitKind::Step).then_some(run));
        let mut chain = vec![first];
        // A blocker that has an attempt is the root: it is running, or is lost and will be dead by a known time.
        while let Some(blocker) =
            chain.last().and_then(|wait| wait.blockers.first()).filter(|blocker| blocker.attempt.is_none())
            && chain.len() < MAX_CHAIN
            && seen.insert(blocker.run)
        {
            let queued = || self.queue.of_run(blocker.run).next().map(|waiter| self.wait_in_queue(waiter));
            chain.extend(self.wait_of_run(blocker.run).or_else(queued));
        }
        chain
    }

    fn wait_in_queue(&self, waiter: &Waiter) -> Wait {
        let Ticket { run, job, since, .. } = waiter.ticket;
        let course = &self.runs[&run].course;
        let tries = course.attempts(job).len() as u32;
        match waiter.blocked {
            Blocked::No => self.dispatch_wait(),
            Blocked::Until(until) if until == since => {
                self.timed(WaitKind::Retry, &format!("attempt {}", tries + 1), until, run)
            }
            Blocked::Until(until) => {
                self.timed(WaitKind::LostAttempt, "guarded jobs from before the restore to be dead", until, run)
            }
            Blocked::Window(opens) => self.wait_for_window(run, opens),
            Blocked::Stray => {
                let until = self.timers.get(&Timer::Stray(AttemptId { run, job, number: tries })).unwrap_or_default();
                self.timed(WaitKind::LostAttempt, &format!("its lost attempt {tries} to be certainly dead"), until, run)
            }
            Blocked::Lock => {
                let lock = self.locks.obstacle(&course.step(job.step).locks, waiter.ticket);
                let found = lock.and_then(|lock| Some((lock, self.locks.all.get(&lock.name)?)));
                found.map_or_else(
                    || self.dispatch_wait(),
                    |(lock, state)| self.wait_for_lock(WaitKind::Lock, &lock.name, state, waiter.ticket),
                )
            }
            Blocked::Offline | Blocked::Reconnecting | Blocked::Draining | Blocked::Slot => self.wait_for_host(waiter),
        }
    }

    fn wait_for_window(&self, id: RunId, opens: Option<Timestamp>) -> Wait {
        let workflow = &self.runs[&id].course.record.workflow;
        let only = workflow.only_during.iter().map(|window| ("only", window));
        let rules = only.chain(workflow.not_during.iter().map(|window| ("not", window)));
        let rules: Vec<_> =
            rules.map(|(how, window)| format!("{how} during {}", clipped(window, MAX_WINDOW_BYTES))).collect();
        let when = opens.map(|opens| format!(", which opens in {}", format_age(opens.since(self.now.wall))));
        let text = format!("its window ({}){}", rules.join("; "), when.unwrap_or_default());
        Wait { until: opens, ..wait(WaitKind::Window, rules.join("; "), text, cancel(id)) }
    }

    /// The hosts are looked at afresh, because a job deep in a line is not woken each time that they change.
    fn wait_for_host(&self, waiter: &Waiter) -> Wait {
        let run = waiter.ticket.run;
        let (name, which) = match &waiter.hosts[..] {
            [host] => (host.to_string(), format!("host {host}")),
            hosts => (String::new(), format!("one of its {} hosts", hosts.len())),
        };
        let known = waiter.hosts.iter().filter_map(|host| self.hosts.get(host));
        // A listing has hundreds of waits, which cannot each look at a large pool.
        let chosen = if waiter.hosts.len() > MAX_POOL { Err(waiter.blocked) } else { self.choose(&waiter.hosts) };
        match chosen {
            Ok(_) => self.dispatch_wait(),
            Err(Blocked::Slot) => {
                let busy = known.flat_map(|host| {
                    let lost = host.record.lingering.iter().map(|known| known.attempt);
                    host.running.iter().copied().chain(lost).map(|id| self.claimant_of_attempt(id, &host.record.name))
                });
                let blockers: Vec<_> = busy.take(MAX_BLOCKERS).collect();
                let by =
                    blockers.first().map(|first| format!(", where all are taken, one by {}", self.describe(first)));
                let remedy = cancel(blockers.first().map_or(run, |first| first.run));
                Wait {
                    blockers,
                    ..wait(WaitKind::Slot, name, format!("a free slot on {which}{}", by.unwrap_or_default()), remedy)
                }
            }
            Err(Blocked::Draining) => {
                let draining = known.map(|host| &host.record).find(|record| record.draining && record.online);
                let remedy =
                    draining.map(|record| format!("leasehand host resume {}", record.name)).unwrap_or_default();
                wait(WaitKind::Drain, name, format!("{which}, which is draining"), remedy)
            }
            Err(Blocked::Reconnecting) => wait(WaitKind::Host, name, format!("{which} to reconnect"), cancel(run)),
            Err(_) => {
                let until =
                    waiter.offline_since.map(|since| since + self.runs[&run].course.record.workflow.wait_online);
                let left = until.map(|until| format!(", for {} more", format_age(until.since(self.now.steady))));
                let text = format!("{which}, which is offline{}", left.unwrap_or_default());
                Wait {
                    until: until.map(|until| self.now.wall_at(until)),
                    ..wait(WaitKind::Host, name, text, cancel(run))
                }
            }
        }
    }

    fn wait_for_lock(&self, kind: WaitKind, name: &str, state: &LockState, ticket: Ticket) -> Wait {
        let what = if kind == WaitKind::RunLock { "run lock" } else { "lock" };
        let own_limit = state.waiters.get(&ticket).copied().unwrap_or(1);
        let full = state.holders.len() >= state.limit().min(own_limit) as usize;
        let (blockers, how): (Vec<_>, _) = if full {
            (self.holders(state).take(MAX_BLOCKERS).collect(), "held by")
        } else {
            (
                state
                    .waiters
                    .range(..ticket)
                    .take(MAX_BLOCKERS)
                    .map(|(ahead, _)| self.claimant_of_ticket(ahead))
                    .collect(),
                "in line behind",
            )
        };
        let Some(first) = blockers.first() else { return self.dispatch_wait() };
        let others = match state.holders.len() {
            2 if full => ", and by 1 other".to_owned(),
            holders @ 3.. if full => format!(", and by {} others", holders - 1),
            _ => String::new(),
        };
        let text = format!("{what} `{name}`, {how} {}{others}", self.describe(first));
        // A lost holder lets go by itself, and cancelling it would change nothing.
        let until =
            first.attempt.filter(|id| self.strays.is_held(*id)).and_then(|id| self.timers.get(&Timer::Stray(id)));
        let remedy = if until.is_some() { String::new() } else { cancel(first.run) };
        Wait { until: until.map(|until| self.now.wall_at(until)), blockers, ..wait(kind, name, text, remedy) }
    }

    fn describe(&self, claimant: &Claimant) -> String {
        let on = claimant.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let link = claimant.host.as_ref().and_then(|host| self.hosts.get(host)).map(|host| host.link);
        let note = match claimant.attempt {
            Some(id) if self.strays.is_held(id) => " (lost, and not yet certainly dead)",
            Some(id) if self.strays.get(id).is_some() => " (lost, but still running)",
            Some(_) if link != Some(Link::Attached) => " (its host is not connected)",
            _ => "",
        };
        format!("run {}{on}{note} for {}", claimant.run, self.age(claimant))
    }

    fn age(&self, claimant: &Claimant) -> String {
        format_age(self.now.wall.since(claimant.since))
    }

    /// A run, by way of its first running attempt if it has one.
    fn claimant_of_run(&self, id: RunId) -> Claimant {
        let course = self.runs.get(&id).map(|run| &run.course);
        match course.and_then(|course| course.running().next()) {
            Some(attempt) => self.claimant_of_attempt(attempt.id, &attempt.host),
            None => Claimant {
                run: id,
                since: course.map_or(self.now.wall, |course| course.record.submitted_at),
                ..Default::default()
            },
        }
    }

    fn claimant_of_attempt(&self, id: AttemptId, host: &HostName) -> Claimant {
        let since =
            self.attempt(id).map(|attempt| attempt.started_at).or(self.strays.get(id).map(|stray| stray.started_at));
        Claimant {
            run: id.run,
            attempt: Some(id),
            host: Some(host.clone()),
            since: since.unwrap_or(self.now.wall),
            ..Default::default()
        }
    }

    fn dispatch_wait(&self) -> Wait {
        let (text, remedy) = match self.config.safe_mode {
            true => ("the leader to leave safe mode", "restart the controller without --safe-mode"),
            false => ("its turn to be dispatched", ""),
        };
        wait(WaitKind::Dispatch, "", text.to_owned(), remedy.to_owned())
    }

    fn timed(&self, kind: WaitKind, what: &str, until: Moment, run: RunId) -> Wait {
        let text = format!("{what}, due in {}", format_age(until.since(self.now.steady)));
        Wait { until: Some(self.now.wall_at(until)), ..wait(kind, "", text, cancel(run)) }
    }
}

fn wait(kind: WaitKind, name: impl ToString, text: String, remedy: String) -> Wait {
    Wait { kind, name: name.to_string(), text, remedy, ..Default::default() }
}

fn cancel(run: RunId) -> String {
    format!("leasehand cancel {run}")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::testing::{leader, submit};
    use super::*;
    use crate::{Lock, Step, Workflow};

    #[test]
    fn a_lock_names_its_first_holder_and_counts_the_others() {
        for (limit, hosts, others) in [(1, "h0", ""), (2, "h0,h1", ", and by 1 other"), (3, "all", ", and by 2 others")]
        {
            let mut leader = leader(3);
            let step = Step { locks: vec![Lock::new("db", limit)], ..Step::exec(["true"]) };
            let holder = submit(&mut leader, Workflow::new(hosts, step.clone()));
            let waiter = submit(&mut leader, Workflow::new("h0", step));
            let (wait, age) = (leader.explain(waiter).remove(0).chain.remove(0), format_age(Duration::ZERO));
            assert_eq!(wait.text, format!("lock `db`, held by run {holder} on h0 for {age}{others}"));
            assert_eq!(wait.remedy, cancel(holder));
        }
    }

    #[test]
    fn a_job_that_waits_for_its_own_earlier_step_is_offered_no_cancel() {
        let (mut leader, mut workflow) = (leader(3), Workflow::new("h0", Step::exec(["true"])));
        workflow.steps.push(Step::exec(["true"]));
        let run = submit(&mut leader, workflow);
        let chain = leader.explain(run).remove(0).chain;
        assert_eq!((chain.len(), chain[0].kind, chain[0].remedy.as_str()), (1, WaitKind::Step, ""));
    }
}
