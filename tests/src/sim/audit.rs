//! Ends a history: lets the world settle, looks for what was left behind, and runs the checkers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use leasehand_model::leader::Input;
use leasehand_model::records::{Key, Quarantine, Record};
use leasehand_model::request::ForgetRuns;
use leasehand_model::{Change, EventKind, HostChange, JobKey, Now, Overlap, Schedule};

use super::context::{millis, span};
use super::{Call, Ms, SECOND, TTL, World, audit_logins};
use crate::check::{Report, check};
use crate::history::{Fault, FaultKind, History, Inspection, View};

/// How long the queue may take to empty once the faults are over.
const SETTLING: Ms = 3600 * SECOND;
/// Longer than the leader remembers anything.
const LONG_AFTER: Duration = Duration::from_secs(3 * 86_400);

/// A history and its judgement.
pub struct SimResult {
    pub history: History,
    pub report: Report,
    /// What went wrong besides the named guarantees.
    pub problems: Vec<String>,
}

impl SimResult {
    /// Fails on any violation or problem.
    pub fn verdict(&self) -> Result<(), String> {
        let verdict = self.report.verdict(|_| 0).err();
        let problems = Vec::from_iter(self.problems.iter().take(5).cloned().chain(verdict));
        if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
    }
}

impl World {
    /// Waits out the faults, removes the schedules, rules and budgets, resumes the hosts and runs, lets every run end, and judges the history.
    pub fn finish(mut self) -> SimResult {
        self.settle();
        self.follow_events(usize::MAX);
        self.excuse_clones();
        self.ctx.history.schedules.clone().iter().for_each(|schedule| self.audit_schedule(schedule));
        self.audit_reactions();
        self.show_runs();
        self.audit_conditions();
        self.audit_rollbacks();
        self.ctx.problems.extend(audit_logins(&self.ctx.history));
        self.inspect_hosts();
        self.inspect_leader();
        let history = self.ctx.history;
        SimResult { report: check(&history), history, problems: self.ctx.problems }
    }

    fn settle(&mut self) {
        let ends = self.ctx.history.faults.iter().map(|fault| millis(fault.until));
        let ends = ends.chain(self.clones.iter().map(|(.., until)| *until));
        self.pass(ends.filter(|end| *end < SETTLING).max().unwrap_or(0).saturating_sub(self.now()));
        self.wait(World::clients_are_done);
        for Schedule { name, .. } in self.ctx.history.schedules.clone() {
            self.send(Call::ChangeSchedule(name, Change::Remove));
        }
        for host in 0..self.ctx.setup.hosts {
            self.send(Call::ChangeHost(self.machines[host].name.clone(), HostChange::Resume));
        }
        let paused = self.events(EventKind::RunPaused).filter_map(|event| Some(Call::Pause(event.run_id()?, false)));
        let budgets = self.events(EventKind::BudgetChanged).filter_map(|event| event.tag.split('/').nth(1));
        let removals = BTreeSet::from_iter(budgets).into_iter().map(|name| Call::RemoveBudget(name.to_owned()));
        for call in Vec::from_iter(paused.chain(removals)) {
            self.send(call);
        }
        self.change_rules(Change::Resume);
        self.wait(|world| world.clients_are_done() && world.rules_have_caught_up());
        self.change_rules(Change::Remove);
        if !self.ctx.history.subscribers.is_empty() {
            let have_caught_up = self.close_subscriptions();
            self.wait(have_caught_up);
            for name in Vec::from_iter(self.ctx.history.subscribers.keys().cloned()) {
                self.send(Call::RemoveNotifier(name));
            }
        }
        self.wait(|world| world.clients_are_done() && world.is_at_rest() && world.absentee().is_none());
        self.ctx.problems.extend(self.absentee().map(|host| format!("h{host} never attached again")));
        if self.absentee().is_none() {
            self.wait(|world| world.host_with_stale_facts().is_none());
            self.ctx
                .problems
                .extend(self.host_with_stale_facts().map(|host| format!("h{host}'s stored facts are stale")));
        }
    }

    fn host_with_stale_facts(&self) -> Option<usize> {
        (0..self.ctx.setup.hosts).find(|host| {
            let machine = &self.machines[*host];
            let stored = self.store.records.get(&Key::Host(machine.name.clone()));
            !self.removed_hosts.contains(&machine.name)
                && matches!(stored, Some(Record::Host(record)) if record.facts != machine.facts())
        })
    }

    fn absentee(&self) -> Option<usize> {
        let mut enrolled =
            (0..self.ctx.setup.hosts).filter(|host| !self.removed_hosts.contains(&self.machines[*host].name));
        enrolled.find(|host| self.controller_of(*host).is_none())
    }

    fn wait(&mut self, condition: impl Fn(&World) -> bool) {
        let limit = self.now() + SETTLING;
        while !condition(self) && self.now() < limit {
            self.pass(SECOND);
        }
    }

    fn is_at_rest(&self) -> bool {
        let live = |record: &Record| matches!(record, Record::Progress(_, progress) if progress.finished.is_none());
        let idle = |index: usize| self.controllers[index].driver(self.now()).zip(Some(self.controllers[index].clock));
        self.ctx.history.processes.iter().all(|process| process.ended.is_some())
            && !self.store.records.values().any(live)
            && self
                .machines
                .iter()
                .all(|machine| machine.journal.is_empty() || self.removed_hosts.contains(&machine.name))
            && self.leader().and_then(idle).is_some_and(|(driver, clock)| driver.is_idle(self.now(), clock))
    }

    /// A clone harms nothing, unless some other fault lets it take over.
    fn excuse_clones(&mut self) {
        let (faults, after) = (self.ctx.history.faults.clone(), self.ctx.setup.lease + 2 * TTL + 2 * SECOND);
        for (host, from, until) in &self.clones {
            let concerns = |fault: &&Fault| match &fault.kind {
                FaultKind::Impaired(name) => name == host,
                kind => matches!(kind, FaultKind::Controller | FaultKind::Outage),
            };
            let (from, until) = (span(*from), span(until + after));
            if faults.iter().filter(concerns).any(|fault| fault.from <= until && from <= fault.until + span(after)) {
                let kinds = [FaultKind::Impaired(host.clone()), FaultKind::Wrecked(host.clone())];
                self.ctx.history.faults.extend(kinds.map(|kind| Fault { kind, from, until }));
            }
        }
    }

    /// No tick is dealt with twice, and the overlap policy bounds the live runs.
    fn audit_schedule(&mut self, schedule: &Schedule) {
        let Schedule { name, overlap, every, .. } = schedule;
        let (mut live, mut most, mut ticks, mut times) = (BTreeSet::new(), 0, 0, Vec::new());
        for event in self.ctx.history.log.iter().map(|logged| &logged.event) {
            let own = event.tag.starts_with(&format!("schedule/{name}/"));
            match (event.kind, event.run.as_ref().filter(|run| run.schedule == *name)) {
                (EventKind::RunSubmitted, Some(run)) => ticks += u64::from(live.insert(run.id)),
                (EventKind::RunFinished, Some(run)) => _ = live.remove(&run.id),
                // A tick by hand follows its run's submission.
                (EventKind::ScheduleChanged, _) if own && event.data.contains(r#""change":"run""#) => ticks -= 1,
                (EventKind::ScheduleSkipped, _) if own => ticks += 1,
                (EventKind::ScheduleMissed, _) if own => {
                    let data: serde_json::Value = serde_json::from_str(&event.data).expect("an event's data is JSON");
                    ticks += data["count"].as_u64().expect("missed ticks are counted");
                }
                _ => {}
            }
            times.extend((own || event.source == format!("schedule/{name}")).then_some(event.time));
            most = most.max(live.len());
        }
        let allowed = match overlap {
            Overlap::Skip => 1,
            Overlap::Queue => 2,
            _ => usize::MAX,
        };
        let life = times.iter().max().zip(times.first()).map(|(last, added)| last.since(*added));
        let due = life.zip(*every).map_or(u64::MAX, |(life, every)| millis(life) / millis(every));
        if self.ctx.history.restores.is_empty() && (most > allowed || ticks > due) {
            self.ctx.problems.push(format!("{name} had {most} live runs, and {ticks} ticks where {due} were due"));
        }
    }

    /// No attempt is made for a job whose `when` is false.
    fn audit_conditions(&mut self) {
        for View { run, jobs, .. } in &self.ctx.history.finals {
            let Some(execution) = self.store.execution(run.id) else { continue };
            for job in jobs.iter().filter(|job| !job.attempts.is_empty()) {
                let when =
                    execution.record().workflow.all_steps().nth(job.key.step as usize).map_or("", |step| &step.when);
                let excluded = job.host.as_ref().map(|host| format!("host.name != '{host}'"));
                if when == "not inputs.text" || excluded.is_some_and(|excluded| when == excluded) {
                    self.ctx.problems.push(format!("job {}-{} ran in spite of `{when}`", run.id, job.key));
                }
            }
        }
    }

    fn show_runs(&mut self) {
        let runs = BTreeSet::from_iter(self.ctx.history.log.iter().filter_map(|logged| logged.event.run_id()));
        for run in runs {
            let Some(execution) = self.store.execution(run) else { continue };
            let live = self.leader().and_then(|_| self.shown_jobs(run));
            let jobs = live.unwrap_or_else(|| execution.jobs(JobKey::default()).collect());
            if execution.summary().counts != jobs.iter().map(|job| (job.state, 1)).collect()
                && execution.progress().quarantine != Quarantine::WrittenOff
            {
                self.ctx.problems.push(format!("run {run} ended with counts that differ from its jobs"));
            }
            self.ctx.history.finals.push(View { at: self.ctx.time(), run: execution.summary(), jobs });
        }
    }

    fn inspect_hosts(&mut self) {
        for machine in self.machines.iter().filter(|machine| !self.removed_hosts.contains(&machine.name)) {
            let leftovers = machine.journal.keys().map(ToString::to_string).collect();
            self.ctx
                .history
                .inspections
                .push(Inspection { place: format!("the journal of {}", machine.name), leftovers });
        }
    }

    /// Archives every run and lets days pass for the leader alone. It must then hold nothing, nor must the store.
    fn inspect_leader(&mut self) {
        let Some(controller) = self.leader().map(|index| &mut self.controllers[index]) else {
            return self.ctx.problems.push("no controller leads".into());
        };
        let now = controller.clock.read(self.ctx.now);
        let Some(mut driver) = controller.process.take().and_then(|process| process.driver) else { return };
        let leader = &mut driver.leader;
        _ = leader.serve(now, ForgetRuns(leader.view().archivable(usize::MAX, usize::MAX)));
        leader.handle(now, Input::Controllers(BTreeMap::new()));
        for later in [LONG_AFTER, 2 * LONG_AFTER] {
            leader.work(Now { steady: now.steady + later, wall: now.wall + later }, 1_000_000_000);
        }
        self.ctx.problems.extend(leader.fault().map(ToString::to_string));
        let held = leader.view().index_sizes().into_iter().filter(|(_, count)| *count > 0);
        let leftovers = held.map(|(what, count)| format!("{count} {what}")).collect();
        let mut inspections = vec![Inspection { place: "the leader".into(), leftovers }];

        let logged = self.ctx.history.log.len();
        self.store.apply_all(&mut self.ctx, leader.take_transitions());
        self.ctx.history.log.truncate(logged);
        let lasting = |key: &&Key| {
            matches!(
                key,
                Key::Secret(_)
                    | Key::Features
                    | Key::Runbook(..)
                    | Key::RunbookCursor(_)
                    | Key::Policy(_)
                    | Key::Host(_)
                    | Key::User(_)
                    | Key::Issuer(_)
                    | Key::Event(_)
                    | Key::Late(_)
                    | Key::LastRun(_)
            )
        };
        let leftovers = self.store.records.keys().filter(|key| !lasting(key)).map(|key| format!("{key:?}")).collect();
        inspections.push(Inspection { place: "the store".into(), leftovers });
        self.ctx.history.inspections.extend(inspections);
    }
}
