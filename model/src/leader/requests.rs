//! Routes each request to the part that decides it.

use super::{Leader, hosts};
use crate::catalog::{Audience, Catalog};
use crate::context::{Blame, Culprit};
use crate::features::STAGES;
use crate::records::{Key, RunPart, RunRecord, Write};
use crate::request::{
    Cancel, Decide, Emission, Emitted, Origin, Pause, PutRule, PutRunbook, PutSchedule, Reply, Request, RevokeUser,
    Revoked, RunSchedule, Screened, StoredRule, Submission, Submitted,
};
use crate::run::RunInput;
use crate::{Action, Artifact, Event, Refusal, Role, RunId, RunbookStatus, ScheduleStatus, Step};

impl Leader {
    pub(super) fn route(&mut self, request: Request) -> Result<Reply, Refusal> {
        let Leader { cx, fleet, catalog, runs, .. } = self;
        match request {
            Request::Submission(submission) => self.submit(*submission).map(Reply::Submission),
            Request::SubmitUnlessArchived(request) => self.screen(request.0).map(Reply::SubmitUnlessArchived),
            Request::Cancel(cancel) => Ok(Reply::Cancel(self.cancel(*cancel))),
            Request::Pause(pause) => self.pause(*pause).map(Reply::Pause),
            Request::RecordArtifact(request) => self.record_artifact(request.0).map(Reply::RecordArtifact),
            Request::SetBudget(request) => catalog.set_budget(cx, fleet, *request).map(Reply::SetBudget),
            Request::RemoveBudget(request) => catalog.budgets.remove(cx, *request).map(Reply::RemoveBudget),
            Request::ReleaseHost(request) => catalog.budgets.release(cx, fleet, *request).map(Reply::ReleaseHost),
            Request::Emission(emission) => self.emit(&emission).map(Reply::Emission),
            Request::ChangeHosts(request) => {
                let changed = hosts::change(&mut self.dispatcher(), &request)?;
                self.runs.recheck_policies(&mut self.cx);
                Ok(Reply::ChangeHosts(changed))
            }
            Request::CreateToken(request) => catalog.tokens.create(cx, *request).map(Reply::CreateToken),
            Request::RevokeToken(request) => catalog.tokens.revoke(cx, *request).map(Reply::RevokeToken),
            Request::Enrolment(enrolment) => {
                let holder = fleet.get(&enrolment.name).map(|host| host.record());
                if let Some(token) = catalog.tokens.check_enrolment(cx, &enrolment, holder)? {
                    hosts::enrol(&mut self.dispatcher(), &enrolment, token);
                    self.catalog.tokens.count_use(&mut self.cx, &enrolment.token_id);
                }
                Ok(Reply::Enrolment(()))
            }
            Request::AddUser(request) => catalog.add_user(cx, fleet, *request).map(Reply::AddUser),
            Request::RekeyUser(request) => catalog.users.rekey(cx, *request).map(Reply::RekeyUser),
            Request::RevokeUser(request) => self.revoke_user(*request).map(Reply::RevokeUser),
            Request::ReinstateUser(request) => catalog.reinstate_user(cx, *request).map(Reply::ReinstateUser),
            Request::PutIssuer(request) => catalog.put_issuer(cx, fleet, *request).map(Box::new).map(Reply::PutIssuer),
            Request::RemoveIssuer(request) => {
                catalog.users.issuers.remove(cx, &request.name, &request.user).map(Reply::RemoveIssuer)
            }
            Request::LogIn(request) => catalog.users.log_in(cx, *request).map(Box::new).map(Reply::LogIn),
            Request::LogOut(request) => {
                catalog.users.log_out(cx, request.0);
                Ok(Reply::LogOut(()))
            }
            Request::PutNotifier(request) => {
                catalog.put_notifier(cx, fleet, *request).map(Box::new).map(Reply::PutNotifier)
            }
            Request::RemoveNotifier(request) => catalog.notifiers.remove(cx, *request).map(Reply::RemoveNotifier),
            Request::TestNotifier(request) => catalog.notifiers.test(cx, *request).map(Reply::TestNotifier),
            Request::ReportNotifiers(request) => {
                catalog.notifiers.report(cx, request.0);
                Ok(Reply::ReportNotifiers(()))
            }
            Request::SaveNotifierCursors(_) => Ok(Reply::SaveNotifierCursors(catalog.notifiers.save_cursors(cx))),
            Request::SetSecret(request) => catalog.secrets.set(cx, fleet, *request).map(Reply::SetSecret),
            Request::RemoveSecret(request) => catalog.secrets.remove(cx, *request).map(Reply::RemoveSecret),
            Request::PutSchedule(request) => self.put_schedule(*request).map(Box::new).map(Reply::PutSchedule),
            Request::ChangeSchedule(request) => catalog.change_schedule(cx, *request).map(Reply::ChangeSchedule),
            Request::RunSchedule(request) => self.run_schedule(*request).map(Reply::RunSchedule),
            Request::PutRunbook(request) => self.put_runbook(*request).map(Box::new).map(Reply::PutRunbook),
            Request::RemoveRunbook(request) => catalog.remove_runbook(cx, *request).map(Reply::RemoveRunbook),
            Request::PutPolicy(request) => {
                catalog.put_policy(cx, fleet, *request).inspect(|_| runs.recheck_policies(cx)).map(Reply::PutPolicy)
            }
            Request::RemovePolicy(request) => {
                let removed = catalog.policies.remove(cx, &request.name, &request.user);
                removed.inspect(|()| runs.recheck_policies(cx)).map(Reply::RemovePolicy)
            }
            Request::Decide(decide) => self.decide(*decide).map(Reply::Decide),
            Request::PutRule(request) => self.put_rule(*request).map(Box::new).map(Reply::PutRule),
            Request::ChangeRule(request) => catalog.change_rule(cx, *request).map(Reply::ChangeRule),
            Request::EnableFeatures(request) => {
                catalog.features.enable(cx, fleet, &request.features, &request.user).map(Reply::EnableFeatures)
            }
            Request::Audit(audit) => {
                let who = audit.source.rsplit('/').next().unwrap_or_default();
                cx.event(Event { data: audit.data, ..Event::new(audit.kind, who, &audit.source) });
                Ok(Reply::Audit(()))
            }
            Request::DeliverEvents(request) => {
                let audience = Audience { fleet, users: &catalog.users };
                catalog.rules.deliver(cx, audience, request.after, &request.events);
                runs.listeners.deliver(cx, audience, request.after, &request.events);
                Ok(Reply::DeliverEvents(()))
            }
            Request::SaveRuleCursors(_) => Ok(Reply::SaveRuleCursors(catalog.rules.save_cursors(cx))),
            Request::ForgetRuns(request) => {
                let archived = runs.take_archived(&request.0);
                self.idempotency.retire(cx, &archived);
                runs.delete_records(cx, &archived);
                Ok(Reply::ForgetRuns(()))
            }
            Request::ForgetEvents(request) => {
                cx.write(Write::DeleteEvents(request.0));
                Ok(Reply::ForgetEvents(()))
            }
            Request::ForgetLateResults(request) => {
                for attempt in request.0 {
                    cx.delete(Key::Late(attempt));
                    cx.seal();
                }
                Ok(Reply::ForgetLateResults(()))
            }
            Request::SetFull(request) => {
                runs.set_full(request.0);
                Ok(Reply::SetFull(()))
            }
        }
    }

    pub(super) fn submit(&mut self, submission: Submission) -> Result<Submitted, Refusal> {
        if let Some(earlier) = self.idempotency.earlier_run(&submission)? {
            return Ok(earlier);
        }
        let submission = match submission.play {
            Some(play) => self.view().as_session_of(play, submission)?,
            None => submission,
        };
        let (key, request) = (submission.key.clone(), submission.request);
        let (after, trace) = (submission.after, submission.trace.clone());
        let (record, plan) = self.view().compiler().compile(submission)?;
        self.runs.check_room()?;
        self.runs.check_room_for_hosts(&record)?;
        let is_viewer =
            |user: &&str| self.catalog.users.caller(&self.cx, user).is_ok_and(|rights| rights.role < Role::Operator);
        if let Some(caller) = record.caller().filter(is_viewer).filter(|_| !plan.is_rollback) {
            self.runs.check_room_for_caller(caller)?;
        }
        if let Some(kept) = record.kept.as_ref().filter(|_| plan.can_roll_back()) {
            self.check_only_sequel(kept.from)?;
        }
        self.catalog.features.enable(&mut self.cx, &self.fleet, &record.required_features(), &record.user)?;
        let run = self.runs.create(&mut self.cx, (record, plan), after, trace);
        self.idempotency.remember_request(request, run);
        if let Some(key) = key {
            self.idempotency.remember_key(&mut self.cx, key, run);
        }
        self.tell_run(run, RunInput::Resume);
        Ok(Submitted { run, existing: false })
    }

    /// A controller works out what is left of a run before it asks the leader, so two requests at once could each undo
    /// the same hosts, or one could build on what the other undoes.
    fn check_only_sequel(&self, from: RunId) -> Result<(), Refusal> {
        let mut later = self.runs.live(from..).map(|run| run.execution().record()).inspect(|_| self.cx.meter.charge(1));
        match later.find(|other| other.kept.as_ref().is_some_and(|kept| kept.from == from)) {
            Some(RunRecord { id, .. }) => {
                Err(Refusal::conflict(format!("run {id} is already resuming or rolling back run {from}")))
            }
            None => Ok(()),
        }
    }

    fn screen(&mut self, submission: Submission) -> Result<Screened, Refusal> {
        let batches = self.idempotency.batches_that_may_have(submission.request);
        if batches.is_empty() {
            return self.submit(submission).map(Screened::Submitted);
        }
        Ok(Screened::MaybeArchived(Box::new(submission), batches))
    }

    /// A run that has ended may still have lost attempts, and those are ended too.
    fn cancel(&mut self, Cancel { runs, user, after_batch, request }: Cancel) -> Vec<RunId> {
        let mut live = Vec::new();
        for id in runs {
            if !after_batch {
                self.scheduler.kill_lost(&mut self.cx, &self.fleet, id);
            }
            if self.runs.get(id).is_some() {
                let cancel = RunInput::Cancel { user: user.clone(), after_batch, request };
                self.on_behalf_of(Culprit::Run(id), |leader| leader.tell_run(id, cancel));
                self.cx.seal();
                live.push(id);
            }
        }
        live
    }

    fn pause(&mut self, Pause { run, paused, user }: Pause) -> Result<(), Refusal> {
        if self.runs.get(run).is_none() {
            return Err(Refusal::conflict(format!("run {run} has ended")));
        }
        if paused {
            self.catalog.features.enable(&mut self.cx, &self.fleet, &[STAGES.name.to_owned()], &user)?;
        }
        self.on_behalf_of(Culprit::Run(run), |leader| leader.tell_run(run, RunInput::Pause { user, paused }));
        Ok(())
    }

    fn record_artifact(&mut self, artifact: Artifact) -> Result<(), Refusal> {
        let id = artifact.attempt;
        let is_running = self.fleet.get(&artifact.host).is_some_and(|host| host.running().contains(&id));
        let step = self.runs.get(id.run).filter(|_| is_running).map(|run| run.execution().definition(id.job.step));
        let Some(Step { action: Action::Save(save), .. }) = step else {
            return Err(Refusal::conflict(format!("attempt {id} is not saving an artifact on host {}", artifact.host)));
        };
        let part = Box::new(RunPart::Artifact(Artifact { name: save.name.clone(), ..artifact }));
        self.on_behalf_of(Culprit::Run(id.run), |leader| leader.tell_run(id.run, RunInput::Learned(part)));
        Ok(())
    }

    fn emit(&mut self, emission: &Emission) -> Result<Emitted, Refusal> {
        let event = emission.event()?;
        if let Some(earlier) = self.idempotency.earlier_event(emission)? {
            return Ok(earlier);
        }
        self.runs.check_room()?;
        let depth = emission.cause.and_then(|run| self.runs.depth_of(run)).unwrap_or(0);
        self.cx.event(Event { depth, ..event });
        let seq = self.cx.head().event;
        self.idempotency.remember_event(&mut self.cx, emission, seq);
        Ok(Emitted { seq, existing: false })
    }

    /// A user may have very many runs, so each ends its own waiting work, or forgets their approval, in its turn.
    fn revoke_user(&mut self, request: RevokeUser) -> Result<Revoked, Refusal> {
        let (names, revoked) = self.catalog.revoke_user(&mut self.cx, request)?;
        self.cx.meter.charge(self.runs.live_count() as u64);
        for execution in self.runs.live(..).map(|run| run.execution()) {
            let approvers = execution.pending_approvals().flat_map(|record| &record.approval.approved_by);
            let mut users = execution.record().sponsors().chain(approvers.map(String::as_str));
            if users.any(|user| names.iter().any(|name| name == user)) {
                self.cx.ready.advance(execution.record().id);
            }
        }
        Ok(revoked)
    }

    fn put_schedule(&mut self, mut request: PutSchedule) -> Result<ScheduleStatus, Refusal> {
        let (view, name) = (self.view(), request.schedule.name.clone());
        self.catalog.schedules.check_client(&name, &request.client_features)?;
        view.compiler().check_schedule(&mut request.schedule, &request.user)?;
        let activity = view.activity(&Origin::Schedule(name));
        let status = self.catalog.put_schedule(&mut self.cx, &self.fleet, request, &activity)?;
        let is_by_admin = self.catalog.users.is_by_admin(None, &status.author);
        Ok(self.view().with_lapsed_exceptions(status, is_by_admin))
    }

    fn run_schedule(&mut self, RunSchedule { name, user, request }: RunSchedule) -> Result<RunId, Refusal> {
        if let Some(run) = self.idempotency.made_by(request) {
            return Ok(run);
        }
        let (Catalog { users, schedules, .. }, origin) = (&self.catalog, Origin::Schedule(name.clone()));
        let rights = users.operator(&self.cx, &user)?;
        let record = schedules.find(&name)?;
        rights.check_change("schedule", &name, record.owner(), &record.claims)?;
        let tick = schedules.submission(users, &name, &self.view().activity(&origin)).map_err(|refusal| {
            Refusal::conflict(format!(
                "{refusal}, and the `overlap` of schedule {name} allows no other; wait for it, or cancel it"
            ))
        });
        let mut submission = Submission { request, ..tick? };
        submission.mandate.barred.push(user.clone());
        // A policy excepts the work at the times that an admin has chosen.
        if rights.role < Role::Admin {
            submission.mandate.exemptions.clear();
        }
        let run = self.submit(submission)?.run;
        self.catalog.schedules.note_manual_run(&mut self.cx, &name, run, &user);
        Ok(run)
    }

    fn put_runbook(&mut self, mut request: PutRunbook) -> Result<RunbookStatus, Refusal> {
        let (name, user) = (request.runbook.name.clone(), request.user.clone());
        self.catalog.runbooks.check_client(&name, &request.client_features)?;
        self.view().compiler().check_runbook(&mut request.runbook, &user)?;
        self.catalog.put_runbook(&mut self.cx, &self.fleet, request)?;
        self.view().runbook(&*self.catalog.users.caller(&self.cx, &user)?, &name, None)
    }

    fn decide(&mut self, decide: Decide) -> Result<(), Refusal> {
        let (id, rights) = (decide.run, self.catalog.users.caller(&self.cx, &decide.user)?);
        let indexes = self.view().asking_run(id)?.requests_to_decide(&decide, &rights)?;
        self.on_behalf_of(Culprit::Run(id), |leader| leader.tell_run(id, RunInput::Decide(decide, indexes)));
        Ok(())
    }

    fn put_rule(&mut self, mut request: PutRule) -> Result<StoredRule, Refusal> {
        let name = request.rule.name.clone();
        self.catalog.rules.check_client(&name, &request.client_features)?;
        self.view().compiler().check_rule(&mut request.rule, &request.user)?;
        self.catalog.put_rule(&mut self.cx, &self.fleet, request)?;
        Ok(StoredRule { status: self.view().rule(&name)?, last_event: self.cx.head().event })
    }
}
