//! Answers questions about what the leader holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::catalog::{Activity, Audience, Catalog};
use crate::context::LeaderContext;
use crate::fleet::{Fleet, HostEntry};
use crate::idempotency::IdempotencyIndex;
use crate::plan::Compiler;
use crate::records::{Head, SecretRecord};
use crate::request::Origin;
use crate::rights::Rights;
use crate::run::{Backlog, RunMachine, Runs};
use crate::scheduler::{Explainer, Scheduler};
use crate::{
    Artifact, Assumed, BudgetStatus, Event, Host, HostName, Job, JobKey, JobState, LockStatus, Refusal, Run, RunFilter,
    RunId, Token, Upload, User, Workflow,
};

/// The leader's state, to read. Nothing that is reached through it can write, send or set a timer.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) cx: &'a LeaderContext,
    pub(super) fleet: &'a Fleet,
    pub(super) catalog: &'a Catalog,
    pub(super) runs: &'a Runs,
    pub(super) scheduler: &'a Scheduler,
    pub(super) idempotency: &'a IdempotencyIndex,
}

impl<'a> View<'a> {
    /// The cluster's counters.
    pub fn head(self) -> Head {
        *self.cx.head()
    }

    // Runs.

    /// A run that is in the store, live or not.
    pub fn run(self, id: RunId) -> Option<Run> {
        match self.runs.get(id) {
            Some(run) => Some(Run { waiting_for: self.wait_of_run(id), ..run.execution().summary() }),
            None => self.runs.finished(id).cloned(),
        }
    }

    /// A [page](crate::run::Execution::page) of a live run's jobs, from `from` on. None if the run is not live.
    pub fn jobs(self, id: RunId, from: JobKey, limit: usize) -> Option<Vec<Job>> {
        let run = self.runs.get(id)?;
        let (mut jobs, later) = (run.execution().page(from, limit), &mut BTreeMap::new());
        for job in jobs.iter_mut().filter(|job| job.state == JobState::Pending) {
            let track = run.execution().plan().step(job.key.step).stage;
            let of_stage = || later.entry(track).or_insert_with(|| self.wait_of_later_jobs(run, track)).clone();
            job.waiting_for = Some(self.explainer().wait_of_job(id, job.key).unwrap_or_else(of_stage));
        }
        Some(jobs)
    }

    /// The runs in the store that match, with lower ids than `before`, newest first.
    pub fn runs(self, filter: &RunFilter, before: RunId, limit: usize) -> Vec<Run> {
        let live = self.runs.live(..before).rev().map(RunMachine::execution).filter(|run| run.matches(filter));
        let ended = self.runs.finished_before(before).filter(|run| filter.matches(run));
        let mut ids: Vec<_> =
            live.map(|run| run.record().id).take(limit).chain(ended.map(|run| run.id).take(limit)).collect();
        ids.sort_unstable_by(|one, other| other.cmp(one));
        ids.into_iter().take(limit).filter_map(|id| self.run(id)).collect()
    }

    /// Every live run that matches, newest first, so that cancelling them in order starts none that waits behind another.
    pub fn live_matching(self, filter: &RunFilter) -> Vec<RunId> {
        let live = self.runs.live(..).rev().map(RunMachine::execution);
        live.filter(|run| run.matches(filter)).map(|run| run.record().id).collect()
    }

    /// Whether a live run is the user's own, or one that they could have submitted.
    pub fn may_cancel(self, rights: &Rights, run: RunId) -> bool {
        let record = self.runs.get(run).map(|run| run.execution().record());
        let is_open = |secret: &str| self.catalog.secrets.is_open_to(rights, secret);
        record.is_some_and(|run| {
            rights.started(run) || rights.covers(run, |host| self.fleet.is_within(rights, host), is_open)
        })
    }

    /// The live runs, at any depth, that a cancel of this one must cancel too.
    pub fn dependants(self, run: RunId) -> Vec<RunId> {
        self.runs.dependants(run)
    }

    /// The run that a recent request made.
    pub fn made_by(self, request: u64) -> Option<RunId> {
        self.idempotency.made_by(request)
    }

    /// The first and last run of each archived batch in which this request may have made one. Those must be searched
    /// before it is submitted.
    pub fn batches_that_may_have(self, request: u64) -> Vec<(RunId, RunId)> {
        self.idempotency.batches_that_may_have(request)
    }

    /// A page of the locks or run locks whose names come after `after`.
    pub fn locks(self, run_lock: bool, after: &str, limit: usize) -> Vec<LockStatus> {
        self.explainer().locks(run_lock, after, limit)
    }

    // Hosts.

    /// Those of a user's hosts that a target matches, by name. An empty target matches all of them.
    pub fn select_for(self, target: &str, rights: &Rights) -> Result<Vec<HostName>, Refusal> {
        self.fleet.select_for(self.cx, target, rights)
    }

    pub fn hosts(self, names: &[HostName]) -> Vec<Host> {
        names.iter().filter_map(|name| self.fleet.get(name)).map(HostEntry::summary).collect()
    }

    // The catalog.

    pub fn tokens(self) -> Vec<Token> {
        self.catalog.tokens.list(self.cx)
    }

    /// A page of the users whose names come after `after`.
    pub fn users(self, after: &str, limit: usize) -> Vec<User> {
        self.catalog.users.page(after, limit)
    }

    /// A page of the secrets whose names come after `after`.
    pub fn secrets(self, after: &str, limit: usize) -> Vec<SecretRecord> {
        self.catalog.secrets.page(after, limit)
    }

    /// A page of the budgets whose names come after `after`. Only an empty page is the end.
    pub fn budgets(self, after: &str, limit: usize) -> Vec<BudgetStatus> {
        self.catalog.budgets.page(self.cx, self.fleet, after, limit)
    }

    pub fn schedule_names(self) -> Vec<String> {
        self.catalog.schedules.names()
    }

    pub fn rule_names(self) -> Vec<String> {
        self.catalog.rules.names()
    }

    /// How many of these events a rule would take in.
    pub fn count_matching(self, rule: &str, events: &[Arc<Event>]) -> usize {
        self.catalog.rules.count_matching(self.audience(), rule, events)
    }

    /// The positions in the log after which some rule or `wait` job wants to read. The driver answers each with
    /// [`DeliverEvents`](crate::request::DeliverEvents).
    pub fn log_demand(self) -> BTreeSet<u64> {
        self.catalog.rules.demand(self.cx).into_iter().chain(self.runs.listeners.demand(self.cx)).collect()
    }

    // Features.

    /// Refuses features that this controller, or another that is registered, does not know.
    pub fn check_features(self, required: &[String]) -> Result<(), Refusal> {
        self.fleet.check_features(self.cx, required)
    }

    /// A feature that the cluster uses and this build lacks. If there is one, this controller must not lead.
    pub fn missing_feature(self) -> Option<String> {
        self.catalog.features.missing(self.cx)
    }

    /// The format that the store's marker must have at least.
    pub fn store_format(self) -> u32 {
        self.catalog.features.store_format()
    }

    // Archiving and retention.

    pub fn backlog(self) -> Backlog {
        self.runs.backlog(self.cx)
    }

    /// The oldest runs that may be archived: up to `max_runs`, and no more once they have `max_jobs` stored jobs.
    pub fn archivable(self, max_runs: usize, max_jobs: usize) -> Vec<RunId> {
        self.runs.archivable(max_runs, max_jobs)
    }

    /// Whether a host may still report on, or send output of, one of the run's lost attempts.
    pub fn expects_more_of(self, run: RunId) -> bool {
        self.scheduler.expects_more_of(run)
    }

    /// The runs that have ended and are still in the store, in order.
    pub fn finished_runs(self) -> Vec<RunId> {
        let mut ids: Vec<_> = self.runs.finished_before(RunId::new(u64::MAX, u32::MAX)).map(|run| run.id).collect();
        ids.reverse();
        ids
    }

    /// The uploads that live runs and stored workflows may still read.
    pub fn uploads_in_use(self) -> BTreeSet<Upload> {
        self.workflows()
            .flat_map(Workflow::uploads)
            .chain(self.artifacts().map(|artifact| &artifact.tree))
            .cloned()
            .collect()
    }

    /// Those of them that are manifests, and so name further uploads.
    pub fn trees_in_use(self) -> BTreeSet<Upload> {
        self.workflows()
            .flat_map(Workflow::trees)
            .chain(self.artifacts().map(|artifact| &artifact.tree))
            .cloned()
            .collect()
    }

    /// How many of each passing thing the leader holds. All fall to zero once every run is archived and time has
    /// passed, which is how the simulator finds leaks.
    pub fn index_sizes(self) -> Vec<(&'static str, usize)> {
        let own = [
            ("live runs", self.runs.live_count()),
            ("finished runs", self.backlog().runs),
            ("indexes of runs", self.runs.index_len()),
            ("taken slots", self.fleet.starting_at(None).map(HostEntry::load).sum()),
            ("remembered requests", self.idempotency.len()),
            ("budgets in use", self.catalog.budgets.in_use()),
            ("timers", self.cx.timers.len()),
            ("due tasks", self.cx.ready.task_count()),
            ("flows in the ready queue", self.cx.ready.len()),
        ];
        own.into_iter().chain(self.scheduler.index_sizes()).collect()
    }

    pub(super) fn compiler(self) -> Compiler<'a> {
        Compiler { cx: self.cx, fleet: self.fleet, catalog: self.catalog, assumed: Assumed::NOTHING }
    }

    pub(super) fn explainer(self) -> Explainer<'a> {
        self.scheduler.explainer(self.cx, self.fleet, self.runs)
    }

    pub(super) fn audience(self) -> Audience<'a> {
        Audience { fleet: self.fleet, users: &self.catalog.users }
    }

    pub(super) fn activity(self, origin: &Origin) -> Activity {
        let live = self.runs.started_by(origin);
        Activity {
            live: live.map_or(0, BTreeSet::len),
            newest: live.and_then(BTreeSet::last).copied(),
            full: self.runs.check_room().err(),
        }
    }

    /// Whether safe mode keeps this run where it is. A run that was stopped may still end.
    pub(super) fn is_frozen(self, id: RunId) -> bool {
        self.cx.config.safe_mode && !self.runs.get(id).is_some_and(|run| run.execution().is_aborted())
    }

    fn artifacts(self) -> impl Iterator<Item = &'a Artifact> {
        self.runs.live(..).flat_map(|run| run.execution().stored_artifacts())
    }

    fn workflows(self) -> impl Iterator<Item = &'a Workflow> {
        self.runs.live(..).map(|run| &run.execution().record().workflow).chain(self.catalog.workflows())
    }
}
