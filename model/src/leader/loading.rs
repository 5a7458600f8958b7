//! Builds a leader's state from the store's records, for a new term or a restore.

use std::collections::BTreeMap;

use super::{Leader, hosts};
use crate::catalog::{Catalog, Claim, HostOutcome};
use crate::context::{Blame, Config, Culprit, LeaderContext};
use crate::fleet::Fleet;
use crate::fleet::Member;
use crate::idempotency::IdempotencyIndex;
use crate::job::JobOptions;
use crate::limits::{DEFAULT_GRACE, MARGIN};
use crate::records::{Head, Quarantine, Record, Stop};
use crate::run::{RunInput, Runs, StoredRun, hosts_left_half_done, write_off_job, write_off_run};
use crate::scheduler::Scheduler;
use crate::{ControllerId, Now};

impl Leader {
    pub(super) fn empty(config: Config, now: Now, head: Head) -> Leader {
        let cx = LeaderContext::new(config, now, head);
        Leader {
            fleet: Fleet::new(cx.now().steady),
            catalog: Catalog::default(),
            runs: Runs::default(),
            scheduler: Scheduler::default(),
            idempotency: IdempotencyIndex::default(),
            opening_head: *cx.head(),
            has_deferred: false,
            fault: None,
            cx,
        }
    }

    pub(super) fn take_over(&mut self, records: Vec<Record>, controllers: &BTreeMap<ControllerId, Member>) {
        _ = self.catch_fault(|leader| {
            leader.fleet.set_controllers(&mut leader.cx, controllers);
            leader.load_records(records);
            leader.idempotency.retire_orphaned_keys(&mut leader.cx, |run| leader.runs.state_of(run).is_some());
        });
    }

    pub(super) fn load_records(&mut self, records: Vec<Record>) {
        let Leader { cx, fleet, catalog, scheduler, idempotency, .. } = self;
        let (mut runs, mut failed_hosts) = (Vec::new(), Vec::new());
        let (mut schedules, mut schedule_cursors) = (Vec::new(), BTreeMap::new());
        let mut runbook_cursors = Vec::new();
        let (mut rules, mut rule_cursors) = (Vec::new(), BTreeMap::new());
        let (mut notifiers, mut notifier_cursors) = (Vec::new(), Vec::new());
        for record in records {
            match record {
                Record::Host(host) => fleet.load(cx, *host),
                Record::LostAttempt(lost) => scheduler.load_lost(cx, *lost),
                Record::Token(token) => catalog.tokens.load(cx, *token),
                Record::User(user) => catalog.users.load(cx, *user),
                Record::Issuer(issuer) => catalog.users.issuers.load(*issuer),
                Record::Login(login) => catalog.users.logins.load(cx, *login),
                Record::Secret(secret) => catalog.secrets.load(*secret),
                Record::Notifier(notifier) => notifiers.push(*notifier),
                Record::NotifierCursor(cursor) => notifier_cursors.push(*cursor),
                Record::Features(enabled) => catalog.features.load(enabled),
                Record::Key(key) => idempotency.load_key(cx, key),
                Record::Requests(requests) => idempotency.load_requests(cx, requests),
                Record::Fingerprints(batch) => idempotency.load_fingerprints(cx, batch),
                Record::Schedule(schedule) => schedules.push(*schedule),
                Record::Cursor(cursor) => _ = schedule_cursors.insert(cursor.name.clone(), cursor),
                Record::Rule(rule) => rules.push(*rule),
                Record::RuleCursor(cursor) => _ = rule_cursors.insert(cursor.name.clone(), cursor),
                Record::Runbook(runbook) => catalog.runbooks.load(cx, *runbook),
                Record::RunbookCursor(cursor) => runbook_cursors.push(cursor),
                Record::Policy(policy) => catalog.policies.load(*policy),
                Record::Budget(budget) => catalog.budgets.load(budget),
                Record::FailedHost(failed) => failed_hosts.push(failed),
                Record::Run(_) | Record::Progress(..) | Record::RunPart(..) | Record::Job(_) => {
                    StoredRun::collect(&mut runs, record);
                }
                // Controllers read these from the store when they are asked for.
                Record::Event(_) | Record::Late(_) | Record::LastRun(_) => {}
            }
        }
        catalog.notifiers.load(notifiers, notifier_cursors);
        failed_hosts.into_iter().for_each(|failed| catalog.budgets.load_failed(failed));
        runbook_cursors.into_iter().for_each(|cursor| catalog.runbooks.load_cursor(cursor));
        for record in schedules {
            let name = record.schedule.name.clone();
            let cursor = schedule_cursors.remove(&name).unwrap_or_default();
            cx.on_behalf_of(Culprit::Schedule(name), |cx| catalog.schedules.load(cx, record, cursor));
        }
        for record in rules {
            let name = record.rule.name.clone();
            let cursor = rule_cursors.remove(&name).unwrap_or_default();
            cx.on_behalf_of(Culprit::Rule(name), |cx| catalog.rules.load(cx, record, cursor));
        }
        // Runs come last, since their attempts take slots on hosts.
        for run in runs {
            self.on_behalf_of(Culprit::Run(run.record.id), |leader| leader.load_run(run));
        }
    }

    fn load_run(&mut self, mut run: StoredRun) {
        if run.progress.quarantine == Quarantine::WrittenOff && run.progress.finished.is_none() {
            self.write_off(&mut run);
        }
        let id = run.record.id;
        self.idempotency.remember_request(run.record.request, id);
        self.runs.load(run);
        self.tell_run(id, RunInput::Resume);
    }

    fn write_off(&mut self, StoredRun { record, progress, jobs, parts: _ }: &mut StoredRun) {
        let Leader { cx, fleet, scheduler, catalog, .. } = self;
        for job in jobs.iter_mut().filter(|job| !job.job.state.is_final()) {
            if let Some(attempt) = write_off_job(cx, job, progress) {
                let step = record.workflow.all_steps().nth(job.job.key.step as usize).cloned().unwrap_or_default();
                let options = JobOptions::new(&step, job.job.phase, &record.workflow);
                scheduler.adopt_written_off(cx, fleet, &attempt, job, &options);
            }
            cx.seal();
        }
        for (budget, host) in hosts_left_half_done(record, progress, jobs) {
            let claim = Claim { budget, run: record.id, stage: 0 };
            catalog.budgets.settle(cx, fleet, claim, std::iter::once((host, HostOutcome::Failed, 0)));
            catalog.budgets.forget_if_idle(budget);
        }
        write_off_run(cx, record, progress, jobs);
        cx.seal();
    }

    /// What a restore does. Whatever happened after the backup is unknown, and may have been the rest of any run.
    pub(super) fn end_unfinished_work(&mut self, stop: &Stop) {
        self.cx.head_mut().guarded_from = self.cx.now().steady + (2 * self.cx.config.lease + DEFAULT_GRACE + MARGIN);
        for id in Vec::from_iter(self.runs.live(..).map(|run| run.execution().record().id)) {
            self.on_behalf_of(Culprit::Run(id), |leader| leader.tell_run(id, RunInput::Stop(stop.clone())));
            self.cx.seal();
        }
        for host in self.fleet.names() {
            hosts::end_epoch(&mut self.dispatcher(), &host, &stop.reason);
        }
        self.catalog.schedules.skip_to_now(&mut self.cx);
        self.catalog.rules.skip_to_end(&mut self.cx);
        self.catalog.notifiers.skip_to_restore(&mut self.cx);
        while self.do_due_work(u64::MAX) {}
    }
}
