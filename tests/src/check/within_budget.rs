//! WithinBudget: no run takes a host out while its budget is spent, but to rescue, roll back or clean up.
//!
//! The log shows when a host's first job starts, and not the earlier moment at which its batch took it. So a start is
//! held only to the hosts that were certainly out by then, or that were certainly taken at the budget's cost themselves.
//! A case is the first start of a host in a stage that has a budget.

use std::collections::{BTreeMap, BTreeSet};

use leasehand_model::syntax::{Amount, Candidate, Target};
use leasehand_model::{Event, EventKind, HostName, Job, JobState, Phase, RunId};
use serde_json::Value;

use super::{Finding, Ledger};

/// A stage of a run, by its index.
type Stage = (RunId, Option<usize>);

/// What the log has shown so far. Every position is an event's index in it.
#[derive(Default)]
struct Replay<'a> {
    budgets: BTreeMap<String, Value>,
    labels: BTreeMap<HostName, BTreeMap<String, String>>,
    /// The last change to a budget or to what it covers. A batch that may have been taken before it is not judged.
    last_change: usize,
    /// Since when each host is offline.
    offline: BTreeMap<HostName, usize>,
    /// By budget and host, since when it is out for a failure that no later job can have mended.
    failed: BTreeMap<(&'a str, HostName), usize>,
    /// When each host last may have been out through no batch's choice, so that taking it cost nothing.
    excused: BTreeMap<HostName, usize>,
    /// The hosts that a rollback or a playbook may have left out of service, for any length of time.
    suspect: BTreeSet<HostName>,
    /// The hosts that a stage has started on, each with its budget.
    working: BTreeMap<(Stage, HostName), &'a str>,
    /// For each stage, its latest batch that has had a job, when the one before that had its last, and when this had.
    batches: BTreeMap<Stage, (u32, usize, usize)>,
    /// When each live run that has a budget was submitted.
    live: BTreeMap<RunId, usize>,
}

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    // After a restore the log no longer shows what the leader knows.
    let log = ledger.history.log.iter().take_while(|logged| !ledger.undone_at(logged.at));
    let log = log.take_while(|logged| ledger.history.restores.iter().all(|restore| logged.at < restore.at));
    let events = Vec::from_iter(log.map(|logged| &logged.event));
    // A host is certainly out from its first job in a stage to its last.
    let mut last_jobs = BTreeMap::new();
    for (index, job) in events.iter().enumerate().filter_map(|(index, event)| Some((index, event.job.as_ref()?))) {
        let is_own =
            |(_, phase, _): &(_, Phase, _)| *phase == Phase::Steps && events[index].kind != EventKind::JobLateResult;
        last_jobs.extend(
            budgeted(ledger, job)
                .filter(is_own)
                .zip(host_of(ledger, job))
                .map(|((stage, ..), host)| ((stage, host), index)),
        );
    }
    let mut replay = Replay::default();
    for (index, event) in events.into_iter().enumerate() {
        replay.working.retain(|key, _| last_jobs[key] >= index);
        match &event.job {
            Some(job) => replay.see_job(ledger, finding, index, event.kind, job),
            None => replay.see(ledger, index, event),
        }
    }
}

impl<'a> Replay<'a> {
    fn see(&mut self, ledger: &Ledger, index: usize, event: &Event) {
        let data: Value = serde_json::from_str(&event.data).unwrap_or_default();
        let subject = event.tag.split('/').nth(1).unwrap_or_default();
        let host = subject.parse::<HostName>().unwrap_or_default();
        match (event.kind, &event.run) {
            (EventKind::BudgetChanged, _) if data["change"] == "release" => {
                self.mend(&data["host"].as_str().unwrap_or_default().parse().unwrap_or_default(), index);
            }
            (EventKind::BudgetChanged, _) => {
                self.budgets.insert(subject.to_owned(), data);
                self.failed.clear();
                self.last_change = index;
            }
            (EventKind::HostEnrolled | EventKind::HostChanged | EventKind::HostRemoved, _) => {
                let is_covered = event.kind != EventKind::HostRemoved && data["revoked"] != true;
                let labels = is_covered.then(|| serde_json::from_value(data["labels"].clone()).unwrap_or_default());
                if event.kind == EventKind::HostEnrolled {
                    self.offline.insert(host.clone(), index);
                }
                if self.labels.get(&host) != labels.as_ref() {
                    self.labels.remove(&host);
                    self.mend(&host, index);
                    self.labels.extend(labels.map(|labels| (host, labels)));
                    self.last_change = index;
                }
            }
            (EventKind::HostOffline, _) => _ = self.offline.insert(host, index),
            (EventKind::HostOnline, _) => {
                self.offline.remove(&host);
                self.excused.insert(host, index);
            }
            (EventKind::RunSubmitted, Some(run)) => {
                let workflow = ledger.runs.get(&run.id).map(|run| run.workflow);
                let has_budget = workflow.is_some_and(|workflow| {
                    !workflow.budget.is_empty() || workflow.stages.iter().any(|stage| !stage.budget.is_empty())
                });
                self.live.extend(has_budget.then_some((run.id, index)));
            }
            (EventKind::RunFinished, Some(run)) => _ = self.live.remove(&run.id),
            _ => {}
        }
    }

    fn see_job(&mut self, ledger: &Ledger<'a>, finding: &mut Finding, index: usize, kind: EventKind, job: &Job) {
        let Some((stage, phase, budget)) = budgeted(ledger, job).filter(|_| kind != EventKind::JobLateResult) else {
            return;
        };
        if phase == Phase::Rollback || job.playbook {
            // The log does not say which hosts a rollback has, or has mended, until their own jobs come. Of a
            // playbook's it never says.
            let hosts = Vec::from_iter(self.labels.keys().cloned());
            hosts.iter().for_each(|host| self.mend(host, index));
            self.suspect.extend(hosts.into_iter().filter(|_| job.has_failed()));
        }
        if phase == Phase::Rollback {
            return;
        }
        let submitted = self.live.get(&job.run).copied().unwrap_or(0);
        let batch = self.batches.entry(stage).or_insert((job.key.batch, submitted, index));
        *batch = (job.key.batch, if batch.0 == job.key.batch { batch.1 } else { batch.2 }, index);
        let taken_after = batch.1;
        let Some(host) = host_of(ledger, job).filter(|_| phase == Phase::Steps) else { return };
        if kind == EventKind::JobStarted {
            if !self.working.contains_key(&(stage, host.clone())) {
                self.judge(finding, job, budget, &host, taken_after);
                self.working.insert((stage, host.clone()), budget);
            }
            if self.failed.contains_key(&(budget, host.clone())) {
                self.mend(&host, index);
            }
        } else if job.has_failed() && self.working.contains_key(&(stage, host.clone())) {
            // Another run that is working there may yet start a job that mends it, which the arm above sees.
            self.failed.entry((budget, host.clone())).or_insert(index);
        }
        // A host that is left half done stays out too, and the log does not show when that is recorded.
        if kind == EventKind::JobFinished && job.state != JobState::Succeeded {
            self.excused.insert(host, index);
        }
    }

    /// The host may be back in service from here on, and may have been out until here.
    fn mend(&mut self, host: &HostName, index: usize) {
        self.failed.retain(|(_, failed), _| failed != host);
        self.excused.insert(host.clone(), index);
    }

    fn judge(&self, finding: &mut Finding, job: &Job, name: &str, host: &HostName, taken_after: usize) {
        let Some(budget) = self.budgets.get(name).filter(|_| self.last_change < taken_after) else { return };
        let text = |key: &str| budget[key].as_str().unwrap_or_default();
        let (Ok(target), Ok(max_out)) = (text("hosts").parse::<Target>(), text("max_out").parse::<Amount>()) else {
            return;
        };
        let group_of = |name: &HostName| {
            let labels = self.labels.get(name)?;
            target.matches(&Candidate { name, labels, facts: &BTreeMap::new() }).then(|| labels.get(text("per")))
        };
        let Some(group) = group_of(host) else { return };
        finding.examined += 1;
        let group = Vec::from_iter(self.labels.keys().filter(|other| group_of(other) == Some(group)));
        let allowed = max_out.of(group.len()).max(text("max_out").contains('%').into());

        let oldest = self.live.values().min().copied().unwrap_or(0);
        let out_since =
            |host: &HostName| self.offline.get(host).into_iter().chain(self.failed.get(&(name, host.clone()))).min();
        let was_paid_for = |host: &HostName| {
            self.last_change < oldest
                && out_since(host).is_none()
                && !self.suspect.contains(host)
                && self.excused.get(host).is_none_or(|excused| *excused < oldest)
        };
        let working =
            BTreeSet::from_iter(self.working.iter().filter(|(_, budget)| **budget == name).map(|((_, host), _)| host));
        let is_out = |other: &&HostName| {
            *other != host
                && (out_since(other).is_some_and(|since| *since < taken_after)
                    || (working.contains(other) && was_paid_for(other)))
        };
        let out = Vec::from_iter(group.into_iter().filter(is_out));
        finding.require(out.len() < allowed || working.contains(host) || !was_paid_for(host), || {
            format!(
                "job {}-{} took {host} out, though budget {name} allows {allowed}, and {out:?} were out",
                job.run, job.key
            )
        });
    }
}

/// The job's stage, its list and its budget, if it has one.
fn budgeted<'a>(ledger: &Ledger<'a>, job: &Job) -> Option<(Stage, Phase, &'a str)> {
    let run = ledger.runs.get(&job.run)?;
    let (stage, phase, _) = run.step(job.key.step)?;
    let own = stage.map(|stage| &run.workflow.stages[stage].budget).filter(|budget| !budget.is_empty());
    let budget = own.unwrap_or(&run.workflow.budget);
    (!budget.is_empty() && !matches!(phase, Phase::OnFailure | Phase::Always)).then_some((
        (job.run, stage),
        phase,
        budget,
    ))
}

/// The host of its stage that the job is for. A step's own hosts are not its stage's.
fn host_of(ledger: &Ledger, job: &Job) -> Option<HostName> {
    let (.., step) = ledger.runs.get(&job.run)?.step(job.key.step)?;
    job.host.clone().filter(|_| step.hosts.is_empty())
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::WithinBudget;
    use super::super::example::*;
    use super::*;

    #[test]
    fn a_host_that_is_taken_while_another_is_offline_is_caught() {
        assert_caught(WithinBudget, "were out", |history| history.log[RETURN].event.kind = EventKind::Other);
    }

    #[test]
    fn two_hosts_that_are_taken_at_once_are_caught() {
        assert_caught(WithinBudget, "were out", |history| {
            let mut second = history.log[BUDGETED + 1].clone();
            second.event.job.as_mut().unwrap().host = Some(host("a"));
            history.log.insert(BUDGETED, second.clone());
            history.log[BUDGETED].event.kind = EventKind::JobStarted;
            history.log.insert(BUDGETED + 2, second);
        });
    }
}
