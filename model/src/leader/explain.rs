//! Answers `why`: what a run's pending jobs wait for, and what that waits for in turn.

use std::collections::{BTreeMap, BTreeSet};

use super::View;
use crate::request::Origin;
use crate::run::{Gate, RunMachine, Track};
use crate::{Explanation, JobKey, JobState, OutCause, OutHost, Phase, RunId, StageState, Wait, WaitKind, waits};

const MAX_CHAIN: usize = 16;
const MAX_EXPLANATIONS: usize = 100;
/// How many hosts an explanation names.
const SAMPLE_HOSTS: usize = 5;
/// How many of those that use a budget up.
const NAMED_OUT_HOSTS: usize = 10;
/// How many of the jobs that are not in the queue yet are looked at for the hosts of an explanation.
const SAMPLE_JOBS: usize = 100_000;

impl View<'_> {
    /// The run's pending jobs, grouped by what they wait for.
    pub fn explain(self, id: RunId) -> Vec<Explanation> {
        let Some(run) = self.runs.get(id) else { return Vec::new() };
        let (execution, explainer, mut groups) = (run.execution(), self.explainer(), Vec::new());
        let mut counted = BTreeMap::<Track, u32>::new();
        for key in explainer.queued_jobs(id) {
            if let Some(wait) = explainer.wait_of_job(id, key) {
                self.add_to_groups(&mut groups, run, key, &wait, 1);
            }
            // Any other job is not among the run's counts until it has a record.
            let step = execution.plan().step(key.step);
            *counted.entry(step.stage).or_default() +=
                u32::from(step.phase == Phase::Steps || execution.stored(key).is_some());
        }
        for stage in execution.plan().stage_indexes() {
            // The other pending jobs may be a million, so they are counted from the totals, and only a sample is visited.
            let pending = execution.stage_counts(stage).get(JobState::Pending);
            let mut later = pending.saturating_sub(counted.get(&Some(stage)).copied().unwrap_or(0));
            if later == 0 {
                continue;
            }
            let cursor = execution.cursor(Some(stage));
            let keys =
                || execution.main_keys(stage, JobKey { batch: cursor.batch, step: cursor.step, ..Default::default() });
            let is_later =
                |key: &JobKey| !explainer.is_queued(id, *key) && execution.state_of(*key) == JobState::Pending;
            let mut sample = Vec::from_iter(keys().take(SAMPLE_JOBS / execution.plan().stages.len()).filter(is_later));
            if sample.is_empty() {
                sample.extend(keys().find(is_later));
            }
            let wait = self.wait_of_later_jobs(run, Some(stage));
            for key in sample {
                self.add_to_groups(&mut groups, run, key, &wait, std::mem::take(&mut later));
            }
        }
        // What holds up a rollback, the clean-up, or a stage whose hosts are not known yet, holds up no listed job.
        let approvals = execution.pending_approvals().map(|record| (None, Gate::Approval(record.index)));
        for (track, gate) in run.gates().chain(approvals) {
            let Some(wait) = self.wait_at_gate(run, track, gate) else { continue };
            if groups.len() < MAX_EXPLANATIONS && !groups.iter().any(|group| is_same(group, &wait)) {
                let step = execution
                    .definition(execution.cursor(track).step.min(execution.plan().step_count() - 1))
                    .id
                    .clone();
                groups.push(Explanation { step, chain: self.chain(id, &wait), ..Default::default() });
            }
        }
        groups.iter_mut().for_each(|group| self.name_approvers(execution, &mut group.chain[0]));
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
            Some((track, gate)) => self.wait_at_gate(run, track, gate),
            None if is_idle => self.wait_of_first_job(id),
            None => None,
        }
    }

    /// What a stage's jobs wait for that are not in the queue yet.
    pub(super) fn wait_of_later_jobs(self, run: &RunMachine, track: Track) -> Wait {
        let (execution, id) = (run.execution(), run.execution().record().id);
        if self.is_frozen(id) && execution.running().next().is_none() {
            return waits::for_leader(self.cx);
        }
        if let Some(wait) = run.gate_of(track).and_then(|gate| self.wait_at_gate(run, track, gate)) {
            return wait;
        }
        let Some(stage) = track else { return waits::for_leader(self.cx) };
        let (cursor, steps) = (execution.cursor(track), &execution.plan().stage(stage).steps);
        let is_unmet = |needed: &u32| !execution.stage_progress(*needed).is_satisfied();
        let needed = execution.plan().needs(stage).into_iter().find(is_unmet);
        let (kind, name, what) = match needed.filter(|_| execution.stage_progress(stage).state == StageState::Pending) {
            Some(needed) => {
                let name = execution.stage_id(needed);
                (WaitKind::Stage, name, format!("stage `{name}` to succeed"))
            }
            None if cursor.step == steps.end => {
                let name = execution.definition(steps.end.min(execution.plan().step_count() - 1)).id.as_str();
                (WaitKind::Step, name, format!("the rescue of batch {} to end", cursor.batch + 1))
            }
            None if cursor.opened.is_some() => {
                let name = execution.definition(cursor.step).id.as_str();
                (WaitKind::Step, name, format!("step `{name}` of batch {} to end", cursor.batch + 1))
            }
            None => return waits::for_leader(self.cx),
        };
        let is_awaited = |step| execution.plan().step(step).stage == needed.or(track);
        let attempt = execution.running().find(|attempt| is_awaited(attempt.id.job.step));
        let on = attempt
            .map(|attempt| format!(", running on {} for {}", attempt.host, waits::age(self.cx, attempt.started_at)));
        let blocker = attempt.map_or_else(|| self.explainer().claimant_of_run(id), waits::claimant);
        // A cancel would end the waiting job too. If the step is held up, its own wait has the remedy.
        Wait { blockers: vec![blocker], ..waits::new(kind, name, what + &on.unwrap_or_default(), String::new()) }
    }

    fn wait_at_gate(self, run: &RunMachine, track: Track, gate: Gate) -> Option<Wait> {
        let (execution, id) = (run.execution(), run.execution().record().id);
        let step = || execution.definition(execution.cursor(track).step).id.clone();
        Some(match gate {
            Gate::After(awaited) => {
                // A schedule's run only waits its turn. Any other fails if the run that it follows is cancelled.
                let (outcome, remedy) = match execution.plan().origin {
                    Origin::Schedule(_) => ("end", waits::cancel(awaited)),
                    Origin::User | Origin::Rule(_) => ("succeed", String::new()),
                };
                let wait = waits::new(WaitKind::Run, awaited, format!("run {awaited} to {outcome}"), remedy);
                Wait { blockers: vec![self.explainer().claimant_of_run(awaited)], ..wait }
            }
            Gate::Delay(until) => waits::until(self.cx, WaitKind::Delay, "the end of its delay", until),
            Gate::Window(opens) => waits::for_window(self.cx, &execution.plan().windows, opens),
            Gate::RunLock => self.explainer().wait_for_run_lock(&run.run_lock()?)?,
            Gate::Paused => {
                let text =
                    format!("the run to be resumed, since {} has paused it", execution.progress().paused_by.as_ref()?);
                waits::new(WaitKind::Pause, id, text, format!("leasehand resume {id}"))
            }
            Gate::Approval(index) => waits::for_approval(self.cx, id, &execution.approvals()[index as usize].approval),
            Gate::Budget => self.wait_for_budget(run, track?)?,
            Gate::Sleep(until) => {
                let what = format!("the end of wait `{}`", step());
                Wait { name: step(), ..waits::until(self.cx, WaitKind::Delay, &what, until) }
            }
            Gate::Event(until) => {
                let what = format!("an event `{}`, or else the time-out of wait `{}`", run.awaited_tags(track), step());
                Wait { name: step(), ..waits::until(self.cx, WaitKind::Event, &what, until) }
            }
        })
    }

    /// Names the hosts that use the budget up, among those that share it with the hosts that the stage has left.
    fn wait_for_budget(self, run: &RunMachine, stage: u32) -> Option<Wait> {
        let (execution, id) = (run.execution(), run.execution().record().id);
        let name = execution.plan().stage(stage).budget.as_ref()?;
        let wanted = execution.candidates(stage, execution.cursor(Some(stage)).batch).into_iter().map(|(_, host)| host);
        let (budget, out) = self.catalog.budgets.obstacles(self.cx, self.fleet, name, wanted)?;
        let describe = |OutHost { host, cause, run, .. }: &OutHost| match (cause, run) {
            (OutCause::Working, Some(run)) => format!("{host} (run {run} works on it)"),
            (OutCause::Failed, Some(run)) => format!("{host} (failed in run {run})"),
            _ => format!("{host} (offline)"),
        };
        let mut named = Vec::from_iter(out.iter().take(NAMED_OUT_HOSTS).map(describe));
        named.extend((out.len() > named.len()).then(|| format!("{} more", out.len() - NAMED_OUT_HOSTS)));
        let per = if budget.per.is_empty() { String::new() } else { format!(" for each {}", budget.per) };
        let used = if named.is_empty() { String::new() } else { format!(" and is used up by {}", named.join(", ")) };
        let text = format!("room in budget `{name}`, which allows {} out{per}{used}", budget.max_out);
        let failed = out.iter().find(|host| host.cause == OutCause::Failed);
        let remedy =
            failed.map(|failed| format!("leasehand budget release {name} {}", failed.host)).unwrap_or_default();
        let working = out.iter().filter(|host| host.cause == OutCause::Working).filter_map(|host| host.run);
        let others = BTreeSet::from_iter(working.filter(|other| *other != id));
        let blockers = others.into_iter().take(3).map(|other| self.explainer().claimant_of_run(other)).collect();
        Some(Wait { blockers, ..waits::new(WaitKind::Budget, name, text, remedy) })
    }

    fn wait_of_first_job(self, id: RunId) -> Option<Wait> {
        self.explainer().wait_of_job(id, self.explainer().queued_jobs(id).next()?)
    }

    /// Counts `jobs` more under this wait, and names the host of `key` as an example.
    fn add_to_groups(self, groups: &mut Vec<Explanation>, run: &RunMachine, key: JobKey, wait: &Wait, jobs: u32) {
        let execution = run.execution();
        let group = match groups.iter().position(|group| is_same(group, wait)) {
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
        let mut seen = BTreeSet::from_iter((!matches!(first.kind, WaitKind::Step | WaitKind::Stage)).then_some(run));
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

fn is_same(group: &Explanation, wait: &Wait) -> bool {
    (group.chain[0].kind, &group.chain[0].name) == (wait.kind, &wait.name)
}
