//! Approved: gated work starts only after the right people approved exactly that work on exactly those hosts.
//!
//! This goes by the log alone, and believes no request's `state`: it counts the votes itself, against the users' groups,
//! the hosts' labels and the policies as they then stood. That a run does the work of its own version of a runbook is
//! Isolated's concern. A case is one gate of one attempt.

use std::collections::{BTreeMap, BTreeSet};

use leasehand_model::syntax::{Candidate, Target};
use leasehand_model::{Action, ApprovalKind, Approvers, Event, EventKind, HostName, Job, Phase, Run, RunId};
use serde_json::Value;

use super::{Finding, Ledger};

/// What the log has shown so far.
#[derive(Default)]
struct Replay {
    labels: BTreeMap<HostName, BTreeMap<String, String>>,
    /// Each active user as `user/NAME`, with their groups as `group/NAME`.
    principals: BTreeMap<String, Vec<String>>,
    policies: BTreeMap<String, Value>,
    /// Each runbook's newest version, its gate, and whether an admin added it.
    runbooks: BTreeMap<String, (Option<u32>, Option<Approvers>, bool)>,
    /// The users who are not admins, as `user/NAME`.
    commoners: BTreeSet<String>,
    runs: BTreeMap<RunId, Gated>,
}

#[derive(Default)]
struct Gated {
    /// Who may not approve it, as `user/NAME`.
    starters: Vec<String>,
    gate: Option<Approvers>,
    /// What a policy may except it as.
    known_as: Option<String>,
    is_overridden: bool,
    /// By digest.
    requests: BTreeMap<String, Request>,
}

struct Request {
    kind: ApprovalKind,
    name: String,
    approvers: Approvers,
    /// For a policy, the hosts that it covered when it asked.
    hosts: BTreeSet<HostName>,
    /// Each voter's principals at the time.
    votes: BTreeMap<String, Vec<String>>,
}

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    // After a restore the log no longer shows what the leader knows.
    let is_before_restores = |at| ledger.history.restores.iter().all(|restore| at < restore.at);
    let mut replay = Replay::default();
    for logged in ledger.history.log.iter().take_while(|logged| is_before_restores(logged.at)) {
        match (&logged.event.job, &logged.event.run) {
            (Some(job), _) if logged.event.kind == EventKind::JobStarted => replay.judge(ledger, finding, job),
            (Some(_), _) => {}
            (None, Some(run)) => replay.see_run(&logged.event, run),
            (None, None) => replay.see(&logged.event),
        }
    }
}

impl Replay {
    fn see(&mut self, event: &Event) {
        let data: Value = serde_json::from_str(&event.data).unwrap_or_default();
        let subject = event.tag.split('/').nth(1).unwrap_or_default().to_owned();
        let (user, run) =
            (format!("user/{subject}"), data["run"].as_str().and_then(|id| self.runs.get_mut(&id.parse().ok()?)));
        match (event.kind, run) {
            (EventKind::HostEnrolled | EventKind::HostChanged, _) => {
                let labels = serde_json::from_value(data["labels"].clone()).unwrap_or_default();
                self.labels.insert(subject.parse().unwrap_or_default(), labels);
            }
            (EventKind::UserAdded, _) => {
                let groups = texts(&data["groups"]).into_iter().map(|group| format!("group/{group}"));
                self.commoners.extend((data["role"] != "admin").then(|| user.clone()));
                self.principals.insert(user.clone(), groups.chain([user]).collect());
            }
            (EventKind::UserRevoked | EventKind::UserExpired, _) => _ = self.principals.insert(user, Vec::new()),
            (EventKind::PolicyChanged, _) if data["change"] == "remove" => _ = self.policies.remove(&subject),
            (EventKind::PolicyChanged, _) => _ = self.policies.insert(subject, data),
            (EventKind::RunbookChanged, _) => {
                let gate = event.audit.as_ref().and_then(|details| details.runbook.as_ref()?.approve.clone());
                let version = data["version"].as_u64().map(|number| number as u32);
                self.runbooks.insert(subject, (version, gate, !self.commoners.contains(&event.source)));
            }
            (EventKind::PolicyOverridden, Some(run)) => run.is_overridden = !self.commoners.contains(&event.source),
            (EventKind::ScheduleChanged, Some(run)) => run.starters.push(event.source.clone()),
            _ => {}
        }
    }

    fn see_run(&mut self, event: &Event, run: &Run) {
        if event.kind == EventKind::RunSubmitted {
            let (newest, gate, by_admin) =
                run.runbook.as_ref().and_then(|name| self.runbooks.get(name)).cloned().unwrap_or_default();
            let known_as = run.runbook.as_ref().filter(|_| by_admin && newest == run.runbook_version);
            let (starters, known_as) =
                (vec![format!("user/{}", run.user)], known_as.map(|name| format!("runbook/{name}")));
            self.runs.insert(run.id, Gated { starters, gate, known_as, ..Default::default() });
        }
        let Some(approval) = event.approval() else { return };
        let hosts = self
            .labels
            .keys()
            .filter(|host| self.policies.get(&approval.name).is_some_and(|policy| self.covers(policy, host)));
        let hosts = hosts.cloned().collect();
        let Some(gated) = self.runs.get_mut(&run.id) else { return };
        if event.kind == EventKind::ApprovalRequested {
            let request = Request {
                kind: approval.kind,
                name: approval.name.clone(),
                approvers: approval.approvers.clone(),
                hosts,
                votes: BTreeMap::new(),
            };
            gated.requests.insert(approval.digest.clone(), request);
        } else if let Some(request) =
            gated.requests.get_mut(&approval.digest).filter(|_| event.kind == EventKind::RunApproved)
        {
            let principals = self.principals.get(&event.source).cloned().unwrap_or(vec![event.source.clone()]);
            request.votes.insert(event.source.clone(), principals);
        }
    }

    fn judge(&self, ledger: &Ledger, finding: &mut Finding, job: &Job) {
        let (Some(gated), Some(facts), Some(attempt)) =
            (self.runs.get(&job.run), ledger.runs.get(&job.run), job.attempts.last())
        else {
            return;
        };
        // A rollback that a user asks for is a run of its own, and not the mending of an approved one.
        let is_mending = facts.step(job.key.step).is_some_and(|(_, phase, step)| {
            let of_run =
                ledger.attempts.values().filter(|other| other.id.run == job.run && other.fence < attempt.fence);
            let mut touched = of_run.filter_map(|other| {
                Some(other.host)
                    .into_iter()
                    .chain(other.started.event.job.as_ref()?.host.as_ref())
                    .find(|host| **host == attempt.host)
            });
            phase != Phase::Steps && (!step.hosts.is_empty() || !step.delegate.is_empty() || touched.next().is_some())
        }) && facts.submitted.event.run.as_ref().is_some_and(|run| run.rolls_back.is_none());
        let mut require = |kind, name: Option<&str>, by: &[String], count: u32| {
            let grants = |request: &Request| {
                let asked = &request.approvers;
                let (by, count) = if is_mending { (&asked.by[..], asked.required()) } else { (by, count) };
                let counts = |(voter, principals): &(&String, &Vec<String>)| {
                    !gated.starters.contains(voter) && principals.iter().any(|principal| by.contains(principal))
                };
                (request.kind == kind && name.is_none_or(|name| name == request.name))
                    && (kind != ApprovalKind::Policy || is_mending || request.hosts.contains(&attempt.host))
                    && request.votes.iter().filter(counts).count() >= count as usize
            };
            finding.examined += 1;
            finding.require(gated.requests.values().any(grants), || {
                format!(
                    "{} started on {} without {count} of {by:?} having approved it for its {kind}",
                    attempt.id, attempt.host
                )
            });
        };
        if let Some(gate) = &gated.gate {
            require(ApprovalKind::Runbook, None, &gate.by, gate.required());
        }
        for (name, policy) in self.policies.iter().filter(|(_, policy)| self.covers(policy, &attempt.host)) {
            let is_excepted = gated.known_as.as_ref().is_some_and(|known| texts(&policy["except"]).contains(known));
            if !is_excepted && !gated.is_overridden {
                let count = policy["approve"]["count"].as_u64().unwrap_or(1) as u32;
                require(ApprovalKind::Policy, Some(name), &texts(&policy["approve"]["by"]), count);
            }
        }
        let Some((stage, Phase::Steps, _)) = facts.step(job.key.step) else { return };
        for (_, _, step) in (0..job.key.step).filter_map(|index| facts.step(index)).filter(|earlier| earlier.0 == stage)
        {
            if let (Action::Approve(gate), "") = (&step.action, step.when.as_str()) {
                require(ApprovalKind::Step, Some(&step.id), &gate.by, gate.required());
            }
        }
    }

    fn covers(&self, policy: &Value, name: &HostName) -> bool {
        let target = policy["hosts"].as_str().and_then(|text| text.parse::<Target>().ok());
        let facts = &BTreeMap::new();
        target
            .zip(self.labels.get(name))
            .is_some_and(|(target, labels)| target.matches(&Candidate { name, labels, facts }))
    }
}

fn texts(list: &Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use leasehand_model::EventKind;

    use super::super::Guarantee::Approved;
    use super::super::example::*;

    #[test]
    fn a_start_that_nobody_approved_is_caught() {
        assert_caught(Approved, "without 1 of", |history| history.log[APPROVAL].event.kind = EventKind::Other);
    }

    #[test]
    fn an_approval_by_somebody_else_is_caught() {
        assert_caught(Approved, "without 1 of", |history| history.log[APPROVAL].event.source = "user/eve".into());
    }

    #[test]
    fn an_approval_of_ones_own_run_is_caught() {
        assert_caught(Approved, "without 1 of", |history| {
            history.log[APPROVAL - 2].event.run.as_mut().unwrap().user = "ann".into();
        });
    }

    #[test]
    fn a_host_that_came_under_the_policy_after_the_request_is_caught() {
        assert_caught(Approved, "without 1 of", |history| {
            let labelled = history.log[LABELLED].clone();
            history.log[LABELLED].event.data = "{}".into();
            history.log.insert(APPROVAL + 1, labelled);
        });
    }
}
