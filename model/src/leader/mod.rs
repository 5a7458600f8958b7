//! The leader's state machine: the one place where anything is decided.
//!
//! The rules are in its parts, each of which owns its state: `catalog`, `fleet`, `run` and `scheduler`. This file has
//! the calls that a driver makes. `requests`, `host_messages` and `due_work` route those to the parts, and `run_effects`
//! carries out what a run asks of the others.

mod approvals;
mod definitions;
mod due_work;
mod explain;
mod host_messages;
mod hosts;
mod jobs;
mod loading;
mod metrics;
mod notifiers;
mod plays;
mod preview;
mod quarantine;
mod requests;
mod run_effects;
mod start_order;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeMap;

use self::jobs::RunJobs;
pub use self::metrics::{MetricsScan, ScheduleHealth, Tally};
pub use self::notifiers::NotifierLag;
pub use self::view::View;
use crate::catalog::Catalog;
pub use crate::catalog::FOUNDER;
use crate::contain::catch;
use crate::context::{Blame, LeaderContext};
pub use crate::context::{Config, Culprit, Fault, FinishedSpan, Sample, Tracer, Transition, cost};
use crate::fleet::Fleet;
pub use crate::fleet::Member;
use crate::idempotency::IdempotencyIndex;
use crate::limits::MAX_TASK_COST;
use crate::link::HostMessage;
use crate::records::{GENERATION_SHIFT, Head, Record, Stop, StopKind};
use crate::request::{Call, Reply, Request, Requester};
use crate::run::Runs;
use crate::scheduler::{Dispatcher, Scheduler};
use crate::{ControllerId, Epoch, EventKind, Moment, Now, Refusal, Term};

/// The live state of the cluster. It does no I/O and reads no clock, so the same calls always give the same results.
///
/// A driver begins a term with [`Leader::load`], commits [`Leader::opening_head`], and then works in rounds:
///
/// 1. It passes in what has arrived: [`Leader::handle`] for what gateways and the store say, [`Leader::serve`] for
///    requests, and [`Leader::read`] for questions.
/// 2. It calls [`Leader::work`], which does what has fallen due.
/// 3. It commits what [`Leader::take_transitions`] returns, and only then sends their messages and the round's
///    replies. If a commit fails, it throws the whole machine away.
/// 4. If no work is left, it sleeps until something arrives or [`Leader::next_deadline`].
///
/// Each call is given the driver's time, whose steady part must never go back.
///
/// A leader is deterministic, so a panic would also end each of its successors. No call panics, therefore. Instead the
/// leader gets a [`Leader::fault`], and ignores all further calls. The driver commits the transitions that were whole by
/// then, and passes the store's records to [`Leader::reload`], which quarantines the culprit and goes on.
pub struct Leader {
    cx: LeaderContext,
    fleet: Fleet,
    catalog: Catalog,
    runs: Runs,
    scheduler: Scheduler,
    idempotency: IdempotencyIndex,
    opening_head: Head,
    /// The last round ended early, to commit before a heavy task.
    has_deferred: bool,
    fault: Option<Fault>,
}

/// What the leader is told, and does not answer.
#[derive(Clone, Debug)]
pub enum Input {
    /// These are the registrations that stand.
    Controllers(BTreeMap<ControllerId, Member>),
    /// A controller's gateway has opened a link, in place of any that it had.
    LinkOpened(ControllerId),
    /// Something has arrived from this controller.
    Heard(ControllerId),
    Host(ControllerId, HostMessage),
    /// Until now, this process or its store was not answering, so hosts could not have attached.
    Stall,
    /// The fingerprint of the first admin's key, which `init` made before there was a store.
    Founder(String),
}

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Refused(Refusal),
    Fault(Fault),
}

impl Leader {
    /// Begins a term. `records` are all but events and late results, with each run's own record before its others.
    /// `controllers` are the registrations that stand. The new leader may have a [fault](Leader::fault) already.
    pub fn load(
        config: Config,
        now: Now,
        head: Head,
        records: Vec<Record>,
        controllers: &BTreeMap<ControllerId, Member>,
    ) -> Leader {
        let mut leader = Leader::empty(config, now, Head { term: Term(head.term.0 + 1), ..head });
        leader.take_over(records, controllers);
        leader
    }

    /// Replaces a leader that has a fault, within its term. The arguments are as for [`Leader::load`], and must
    /// include all of its transitions. Each controller's link must then be reported again.
    ///
    /// Fails if there is no culprit, or it is as isolated as it can be, so that another try would end the same way.
    pub fn reload(
        self,
        now: Now,
        head: Head,
        mut records: Vec<Record>,
        controllers: &BTreeMap<ControllerId, Member>,
    ) -> Result<Leader, Fault> {
        let fault = self.fault.expect("only a leader with a fault is reloaded");
        let mut heir = Leader::empty(self.cx.config, now, head);
        heir.cx.inherit(&self.cx);
        heir.fleet = Fleet::new(self.fleet.available_since());
        heir.runs.set_full(self.runs.full().map(str::to_owned));
        if !quarantine::mark(&mut heir.cx, &fault, &mut records) {
            return Err(fault);
        }
        heir.take_over(records, controllers);
        // The hosts have not changed their leader, so no lease may end later because of the reload.
        heir.cx.timers.keep_earlier_leases(&self.cx.timers);
        if let Some(Culprit::Run(id)) = fault.culprit {
            _ = heir.catch_fault(|heir| {
                let Some(run) = heir.runs.get(id) else { return };
                heir.cx.on_behalf_of(Culprit::Run(id), |cx| run.announce(cx, EventKind::RunStopping, "system"));
            });
        }
        Ok(heir)
    }

    /// Turns a backup into a new generation, in which nothing unfinished can run again. Returns the new head, and the
    /// changes to `backup`. `head.run` must be at least the highest run number in the archive.
    ///
    /// The backup may hold whatever brought the cluster down. So no template is rendered, and after a fault the
    /// restore begins again with the culprit in quarantine. It fails only if quarantine cannot help.
    pub fn restore(
        config: Config,
        now: Now,
        head: Head,
        backup: &[Record],
        generation: u64,
    ) -> Result<(Head, Vec<Transition>), Fault> {
        let base = generation << GENERATION_SHIFT;
        let head = Head { term: Term(base + 1), event: base, fence: base, epoch: Epoch(base), ..head };
        let reason = "the store was restored from a backup that was made before this ended";
        let stop = Stop { kind: StopKind::Restore, reason: reason.into(), cleanup: true, request: 0 };
        let mut faults: Vec<Fault> = Vec::new();
        loop {
            let mut leader = Leader::empty(Config { safe_mode: true, ..config }, now, head);
            let mut records = backup.to_vec();
            for fault in &faults {
                if !quarantine::mark(&mut leader.cx, fault, &mut records) {
                    return Err(fault.clone());
                }
            }
            quarantine::stop_written_off(&mut records, &stop);
            leader.take_over(records, &BTreeMap::new());
            match leader.catch_fault(|leader| leader.end_unfinished_work(&stop)) {
                Ok(()) => return Ok((*leader.cx.head(), leader.take_transitions())),
                Err(fault) => faults.push(fault),
            }
        }
    }

    /// The head that begins the term. It counts none of the events of the transitions that follow it.
    pub fn opening_head(&self) -> Head {
        self.opening_head
    }

    /// Gives new runs spans of their own. Without this, a submitter's context is only passed on to the hosts.
    pub fn trace_with(&mut self, tracer: Tracer) {
        self.cx.tracer = Some(tracer);
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        _ = self.contain(now, |leader| match input {
            Input::Controllers(standing) => {
                leader.fleet.set_controllers(&mut leader.cx, &standing);
                leader.runs.recheck_sessions(&mut leader.cx);
            }
            Input::LinkOpened(id) => leader.fleet.begin_relink(&mut leader.cx, id),
            Input::Heard(id) => leader.fleet.note_heard(&mut leader.cx, id),
            Input::Host(from, message) => {
                leader.on_behalf_of(Culprit::Host(message.host.clone()), |leader| leader.hear_host(from, message));
            }
            Input::Stall => leader.fleet.note_stall(leader.cx.now().steady),
            Input::Founder(key) => leader.catalog.users.seed_founder(&mut leader.cx, key),
        });
    }

    /// Carries out a request. Its reply must not be sent before the transitions so far are committed.
    pub fn serve<C: Call>(&mut self, now: Now, call: C) -> Result<C::Reply, Failure> {
        self.serve_request(now, call.into(), Requester::default()).map(C::unwrap_reply)
    }

    /// The same, for a driver that queues requests of all kinds together, and knows who makes them.
    pub fn serve_request(&mut self, now: Now, request: Request, requester: Requester) -> Result<Reply, Failure> {
        self.cx.requester = requester;
        self.cx.meter.allow(Some(MAX_TASK_COST));
        let result = self.contain(now, |leader| leader.on_behalf_of(Culprit::Request, |leader| leader.route(request)));
        self.cx.meter.allow(None);
        self.cx.requester = Requester::default();
        result.map_err(Failure::Fault)?.map_err(Failure::Refused)
    }

    /// Answers a question. The answer too must wait for the commit, since it may show what is only decided so far.
    /// A question changes nothing, so a panic in one fails only that question.
    pub fn read<T>(&mut self, now: Now, question: impl FnOnce(View) -> T) -> Result<T, Fault> {
        self.read_for(now, Requester::default(), question)
    }

    /// The same, for a driver that knows who asks.
    pub fn read_for<T>(
        &mut self,
        now: Now,
        requester: Requester,
        question: impl FnOnce(View) -> T,
    ) -> Result<T, Fault> {
        self.contain(now, |_| {})?;
        self.cx.meter.allow(Some(MAX_TASK_COST));
        self.cx.requester = requester;
        let answer = catch(|| question(self.view()));
        self.cx.requester = Requester::default();
        self.cx.meter.allow(None);
        answer.map_err(|panic| quarantine::fault_of(panic, Some(Culprit::Request)))
    }

    /// The state as of the last call, for questions that do not depend on a user's input.
    pub fn view(&self) -> View<'_> {
        let Leader { cx, fleet, catalog, runs, scheduler, idempotency, .. } = self;
        View { cx, fleet, catalog, runs, scheduler, idempotency }
    }

    /// Does due work until it has cost `budget`, so that a wide change yields to inputs. False if no more is due.
    pub fn work(&mut self, now: Now, budget: u64) -> bool {
        self.contain(now, |leader| leader.do_due_work(budget)).unwrap_or(true)
    }

    /// When `work` is next due, on the driver's clock.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.cx.next_deadline()
    }

    /// What has been decided, in order. Any prefix leaves the store consistent.
    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.cx.take_transitions()
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    fn dispatcher(&mut self) -> Dispatcher<'_, RunJobs<'_>> {
        let jobs = RunJobs { runs: &mut self.runs, catalog: &mut self.catalog };
        self.scheduler.dispatcher(&mut self.cx, &mut self.fleet, jobs)
    }

    /// Sets the time, and does `work` behind the boundary that turns a panic into a fault.
    fn contain<T>(&mut self, now: Now, work: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        self.catch_fault(|leader| {
            let has_wall_clock_stepped = leader.cx.set_time(now);
            if has_wall_clock_stepped {
                leader.runs.recheck_windows(&mut leader.cx);
                leader.scheduler.recheck_windows();
                leader.catalog.schedules.rearm(&mut leader.cx);
            }
            work(leader)
        })
    }

    fn catch_fault<T>(&mut self, work: impl FnOnce(&mut Leader) -> T) -> Result<T, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        match catch(|| work(self)) {
            Ok(result) => {
                self.cx.seal();
                Ok(result)
            }
            Err(panic) => {
                let fault = quarantine::fault_of(panic, self.cx.abandon_work());
                self.fault = Some(fault.clone());
                Err(fault)
            }
        }
    }
}

impl Blame for Leader {
    fn context(&mut self) -> &mut LeaderContext {
        &mut self.cx
    }
}
