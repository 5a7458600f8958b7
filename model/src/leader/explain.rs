//! Answers `why`: what a run's pending jobs wait for, and what that waits for in turn.

use std::collections::BTreeSet;

use super::View;
use crate::request::Origin;
use crate::run::{Gate, RunMachine};
use crate::{Explanation, JobKey, JobState, RunId, Wait, WaitKind, waits};

const MAX_CHAIN: usize = 16;
const MAX_EXPLANATIONS: usize = 100;
/// How many hosts an explanation names.
const SAMPLE_HOSTS: usize = 5;
/// How many of the jobs that are not in the queue yet are looked at for those hosts.
const SAMPLE_JOBS: usize = 100_000;

impl View<'_> {
    /// The run's pending jobs, grouped by what they wait for.
    pub fn explain(self, id: RunId) -> Vec<Explanation> {
        let Some(run) = self.runs.get(id) else { return Vec::new() };
        let (execution, explainer, mut groups) = (run.execution(), self.explainer(), Vec::new());
        let mut counted = 0;
        for key in explainer.queued_jobs(id) {
            if let Some(wait) = explainer.wait_of_job(id, key) {
                self.add_to_groups(&mut groups, run, key, &wait, 1);
            }
            // A clean-up job is not among the run's counts until it has a record.
            counted += u32::from(execution.plan().is_main(key.step) || execution.stored(key).is_some());
        }

        // The other pending jobs may be a million, so they are counted from the run's totals, and only a sample is visited.
        let mut later = execution.counts().get(JobState::Pending).saturating_sub(counted);
        let current =
            JobKey { batch: execution.progress().batch, step: execution.progress().step, ..Default::default() };
        let is_later = |key: &JobKey| !explainer.is_queued(id, *key) && execution.state_of(*key) == JobState::Pending;
        let mut sample = Vec::from_iter(execution.keys(current).take(SAMPLE_JOBS).filter(is_later));
        if sample.is_empty() && later > 0 {
            sample.extend(execution.keys(current).find(is_later));
        }
        let wait = self.wait_of_later_jobs(run);
        for key in sample {
            self.add_to_groups(&mut groups, run, key, &wait, std::mem::take(&mut later));
        }
        groups
    }

    /// What holds up a run that has nothing running: its gate, or else its first job.
    pub(super) fn wait_of_run(self, id: RunId) -> Option<Wait> {
        let run = self.runs.get(id)?;
        let execution = run.execution();
        let is_idle = execution.running().next().is_none();
        if is_idle && self.is_frozen(id) {
            return Some(waits::for_leader(self.cx));
        }
        match run.gate() {
            Some(Gate::After(awaited)) => {
                // A schedule's run only waits its turn. Any other fails if the run that it follows is cancelled.
                let (outcome, remedy) = match execution.plan().origin {
                    Origin::Schedule(_) => ("end", waits::cancel(awaited)),
                    Origin::User | Origin::Rule(_) => ("succeed", String::new()),
                };
                let wait = waits::new(WaitKind::Run, awaited, format!("run {awaited} to {outcome}"), remedy);
                Some(Wait { blockers: vec![self.explainer().claimant_of_run(awaited)], ..wait })
            }
            Some(Gate::Delay(until)) => Some(waits::until(self.cx, WaitKind::Delay, "the end of its delay", until)),
            Some(Gate::Window(opens)) => Some(waits::for_window(self.cx, &execution.plan().windows, opens)),
            Some(Gate::RunLock) => self.explainer().wait_for_run_lock(&run.run_lock()?),
            None if is_idle => self.wait_of_first_job(id),
            None => None,
        }
    }

    /// What the run's jobs wait for that are not in the queue yet.
    pub(super) fn wait_of_later_jobs(self, run: &RunMachine) -> Wait {
        let (id, progress) = (run.execution().record().id, run.execution().progress());
        if let Some(wait) = run.gate().and_then(|_| self.wait_of_run(id)) {
            return wait;
        }
        if progress.opened.is_none() {
            return waits::for_leader(self.cx);
        }
        let (step, blocker) = (&run.execution().definition(progress.step).id, self.explainer().claimant_of_run(id));
        let on =
            blocker.host.as_ref().map(|host| format!(", running on {host} for {}", waits::age(self.cx, blocker.since)));
        let text = format!("step `{step}` of batch {} to end{}", progress.batch + 1, on.unwrap_or_default());
        // A cancel would end the waiting job too. If the step is held up, its own wait has the remedy.
        Wait { blockers: vec![blocker], ..waits::new(WaitKind::Step, step, text, String::new()) }
    }

    fn wait_of_first_job(self, id: RunId) -> Option<Wait> {
        self.explainer().wait_of_job(id, self.explainer().queued_jobs(id).next()?)
    }

    /// Counts `jobs` more under this wait, and names the host of `key` as an example.
    fn add_to_groups(self, groups: &mut Vec<Explanation>, run: &RunMachine, key: JobKey, wait: &Wait, jobs: u32) {
        let execution = run.execution();
        let is_same = |group: &Explanation| (group.chain[0].kind, &group.chain[0].name) == (wait.kind, &wait.name);
        let group = match groups.iter().position(is_same) {
            Some(index) => &mut groups[index],
            None if groups.len() == MAX_EXPLANATIONS => return,
            None => {
                let (step, chain) =
                    (execution.definition(key.step).id.clone(), self.chain(execution.record().id, wait));
                groups.push_mut(Explanation { step, chain, ..Default::default() })
            }
        };
        group.jobs += jobs;
        let host = execution.stored(key).map_or(execution.host_of(key), |record| record.job.host.as_ref());
        if let Some(host) = host.filter(|host| group.hosts.len() < SAMPLE_HOSTS && !group.hosts.contains(host)) {
            group.hosts.push(host.clone());
        }
    }

    /// Follows a wait from blocker to blocker. One that has an attempt is the root: it is running, or is lost and will
    /// be dead by a known time.
    fn chain(self, run: RunId, first: &Wait) -> Vec<Wait> {
        let mut seen = BTreeSet::from_iter((first.kind != WaitKind::Step).then_some(run));
        let mut chain = vec![first.clone()];
        while let Some(blocker) = chain.last().and_then(|wait| wait.blockers.first())
            && blocker.attempt.is_none()
            && chain.len() < MAX_CHAIN
            && seen.insert(blocker.run)
        {
            chain.extend(self.wait_of_run(blocker.run).or_else(|| self.wait_of_first_job(blocker.run)));
        }
        // Further down the chain, a remedy may be to cancel this run, or one whose success it needs.
        let needed = std::iter::successors(Some(run), |run| {
            let execution = self.runs.get(*run)?.execution();
            execution.record().after.filter(|_| !matches!(execution.plan().origin, Origin::Schedule(_)))
        });
        let harmful = Vec::from_iter(needed.take(MAX_CHAIN + 1).map(waits::cancel));
        for wait in chain.iter_mut().filter(|wait| harmful.contains(&wait.remedy)) {
            wait.remedy.clear();
        }
        chain
    }
}
