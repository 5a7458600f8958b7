//! The entries of the one log that followers and the audit trail read.

mod check;

use serde_json::json;

use crate::{HostName, Job, Rule, Run, RunId, Runbook, Schedule, Timestamp, Workflow};

words! {
    /// What an event reports. The word is its tag's first and last segment.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum EventKind {
        /// A kind that this version does not know. The tag and data say more.
        Other = "other",
        /// A run was accepted.
        RunSubmitted = "run/submitted",
        /// A run's first job started.
        RunStarted = "run/started",
        /// A run was told to stop.
        RunStopping = "run/stopping",
        /// A run ended.
        RunFinished = "run/finished",
        /// An attempt was given to its host.
        JobStarted = "job/started",
        /// An attempt ended, and the job went back in the queue.
        JobRetrying = "job/retrying",
        /// A job ended.
        JobFinished = "job/finished",
        /// A host reported on an attempt that was already lost.
        JobLateResult = "job/late_result",
        /// A host joined.
        HostEnrolled = "host/enrolled",
        /// A host attached after being offline.
        HostOnline = "host/online",
        /// A host's lease ran out.
        HostOffline = "host/offline",
        /// A second agent claimed a live host's identity.
        HostConflict = "host/conflict",
        /// A host was labelled, drained, resumed or revoked.
        HostChanged = "host/changed",
        /// A host was forgotten.
        HostRemoved = "host/removed",
        /// A join token was made.
        TokenCreated = "token/created",
        /// A join token was revoked.
        TokenRevoked = "token/revoked",
        /// A schedule was added, replaced, paused, resumed or removed.
        ScheduleChanged = "schedule/changed",
        /// A tick started no run.
        ScheduleSkipped = "schedule/skipped",
        /// Ticks fell in an outage, and were not run.
        ScheduleMissed = "schedule/missed",
        /// A rule was added, replaced, paused, resumed or removed.
        RuleChanged = "rule/changed",
        /// A rule could not make a run for an event.
        RuleFailed = "rule/failed",
        /// A user, a host or a webhook emitted it, under a tag of their own.
        Emitted = "emitted",
        /// A user was added or replaced.
        UserAdded = "user/added",
        /// A user was revoked.
        UserRevoked = "user/revoked",
        /// A user's time ran out.
        UserExpired = "user/expired",
        /// A call was denied.
        AuditDenied = "audit/denied",
        /// Somebody asked for a backup.
        AuditBackup = "audit/backup",
        /// A secret was given a value.
        SecretSet = "secret/set",
        /// A secret was removed.
        SecretRemoved = "secret/removed",
        /// An admin deleted a run's output.
        AuditOutputDeleted = "audit/output_deleted",
        /// A user was given a new key, and kept their rights.
        UserRekeyed = "user/rekeyed",
        /// The [`AuditDetails`] of the next entry of the audit trail, which are too large to go in it.
        AuditDefinition = "audit/definition",
        /// A notifier was added, replaced, tested or removed.
        NotifierChanged = "cluster/notifier_changed",
        /// A notifier will not deliver some events.
        NotifierGaveUp = "cluster/notifier_gave_up",
        /// A stage of a run began.
        StageStarted = "run/stage_started",
        /// A stage's steps ended, or it was skipped.
        StageFinished = "run/stage_finished",
        /// The rollback of a stage, or of a workflow that has no stages, ended.
        RollbackFinished = "run/rollback_finished",
        /// A run was paused.
        RunPaused = "run/paused",
        /// A paused run was resumed.
        RunResumed = "run/resumed",
        /// A disruption budget was set or removed, or a host was released from it.
        BudgetChanged = "cluster/budget_changed",
        /// A runbook got a new version, or was removed.
        RunbookChanged = "cluster/runbook_changed",
        /// A policy was added, replaced or removed.
        PolicyChanged = "cluster/policy_changed",
        /// A run began to wait for an approval.
        ApprovalRequested = "run/approval_requested",
        /// Somebody approved a run. More may have to.
        RunApproved = "run/approved",
        /// Somebody rejected a run.
        RunRejected = "run/rejected",
        /// A run was not approved in time.
        ApprovalExpired = "run/approval_expired",
        /// An admin submitted a run that policies do not bind.
        PolicyOverridden = "run/policy_overridden",
        /// An issuer was added, replaced or removed.
        IssuerChanged = "cluster/issuer_changed",
        /// A user traded a token for a certificate.
        UserLoggedIn = "user/logged_in",
        /// A user ended one of their logins.
        UserLoggedOut = "user/logged_out",
        /// A revoked user was allowed to sign in again.
        UserReinstated = "user/reinstated",
    }
}

exhaustive! {
    /// Something that happened.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Event {
        /// Its place in the log. Numbers rise by one, except across a restore.
        pub seq: u64,
        /// When it happened, by the leader's wall clock.
        pub time: Timestamp,
        /// What it reports.
        pub kind: EventKind,
        /// Its tag, such as `job/RUN/web-1/finished`.
        pub tag: String,
        /// Who caused it: `system`, `user/NAME`, `host/NAME`, `webhook`, `schedule/NAME` or `rule/NAME`.
        pub source: String,
        /// Its details, as JSON text.
        pub data: String,
        /// The run as it then stood, in a run's event.
        pub run: Option<Run>,
        /// The job as it then stood, in a job's event.
        pub job: Option<Job>,
        /// The [`Run::depth`] of the run that caused it, or zero.
        pub depth: u32,
        /// More of an entry of the audit trail. Only a reader of the trail gets it.
        pub audit: Option<Box<AuditDetails>>,
    }
}

exhaustive! {
    /// What an entry of the audit trail needs to stand alone. In its workflows, standard input is given by its digest.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct AuditDetails {
        /// The caller's IP address, or empty if no call caused the event.
        pub address: String,
        /// What a run was told to do.
        pub workflow: Option<Workflow>,
        /// Every host that its targets matched.
        pub hosts: Vec<HostName>,
        /// A rule that was added or replaced.
        pub rule: Option<Rule>,
        /// A schedule that was.
        pub schedule: Option<Schedule>,
        /// A version of a runbook that was added.
        pub runbook: Option<Runbook>,
    }
}

impl Event {
    /// The run that it concerns.
    pub fn run_id(&self) -> Option<RunId> {
        self.run.as_ref().map(|run| run.id).or(self.job.as_ref().map(|job| job.run))
    }

    /// Whether its `run` has only the stage that it is about.
    pub fn is_of_stage(&self) -> bool {
        matches!(self.kind, EventKind::StageStarted | EventKind::StageFinished | EventKind::RollbackFinished)
    }

    /// The request for approval that it is about.
    pub fn approval(&self) -> Option<&crate::Approval> {
        use EventKind::{ApprovalExpired, ApprovalRequested, RunApproved, RunRejected};
        let is_of_approval = matches!(self.kind, ApprovalRequested | RunApproved | RunRejected | ApprovalExpired);
        self.run.as_ref().filter(|_| is_of_approval)?.approvals.first()
    }

    /// Whether it records that somebody did something, or tried to.
    #[doc(hidden)]
    pub fn is_audited(&self) -> bool {
        use EventKind::{AuditDefinition, AuditDenied, HostEnrolled, RunSubmitted};
        matches!(self.kind, AuditDefinition | AuditDenied | HostEnrolled | RunSubmitted)
            || ["user/", "controller"].iter().any(|who| self.source.starts_with(who))
    }

    /// The event as any reader gets it: without `audit`, and with `data` filled in from `run` or `job`, since the log does
    /// not store the same facts twice.
    #[doc(hidden)]
    pub fn with_data(mut self) -> Event {
        self.audit = None;
        if let Some(run) = &self.run {
            let mut data = json!({
                "run": run.id, "name": run.name, "target": run.target, "user": run.user, "state": run.state,
                "reason": given(&run.reason), "schedule": given(&run.schedule), "rule": given(&run.rule),
                "hosts": run.hosts, "jobs": run.counts, "parent": run.parent, "owner": run.owner,
                "runbook": run.runbook, "runbook_version": run.runbook_version,
            });
            if let Some(approval) = self.approval() {
                data["approval"] = json!({
                    "kind": approval.kind, "name": approval.name, "state": approval.state, "by": approval.approvers.by,
                    "count": approval.approvers.required(), "hosts": approval.hosts, "digest": approval.digest,
                    "expires_at": approval.expires_at, "approved_by": approval.approved_by,
                    "rejected_by": approval.rejected_by, "reason": given(&approval.reason),
                });
            }
            if let Some(stage) = run.stages.first().filter(|_| self.is_of_stage()) {
                data["stage"] = json!({"id": stage.id, "state": stage.state, "reason": given(&stage.reason)});
            }
            if let Some(rollback) = &run.rollback {
                data["rollback"] =
                    json!({"rolled_back": rollback.rolled_back, "not_rolled_back": rollback.not_rolled_back});
            }
            self.data = data.to_string();
        } else if let Some(job) = &self.job {
            let attempt = job.attempts.last();
            let outcome = attempt.and_then(|attempt| attempt.result.as_ref().or(attempt.late_result.as_ref()));
            self.data = json!({
                "run": job.run, "host": job.host, "step": job.step, "state": job.state, "reason": given(&job.reason),
                "attempt": attempt.map(|attempt| attempt.id.number), "fence": attempt.map(|attempt| attempt.fence),
                "exit_code": outcome.and_then(|outcome| outcome.exit_code), "stage": given(&job.stage),
            })
            .to_string();
        }
        self
    }

    /// What a rule's templates see as `event`, as JSON text.
    #[doc(hidden)]
    pub fn for_templates(&self) -> String {
        let data: serde_json::Value = serde_json::from_str(&self.clone().with_data().data).unwrap_or_default();
        json!({"seq": self.seq, "time": self.time, "tag": self.tag, "source": self.source, "data": data}).to_string()
    }

    /// What can be told of an event from the text that [`Event::for_templates`] made of it.
    #[doc(hidden)]
    pub fn from_templates(text: &str) -> Event {
        let value: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let [tag, source] = ["tag", "source"].map(|key| value[key].as_str().unwrap_or_default().to_owned());
        let family = tag.split('/').next().unwrap_or_default();
        let kind = if Event::is_reserved(family) { EventKind::Other } else { EventKind::Emitted };
        Event { kind, tag, source, data: value["data"].to_string(), ..Default::default() }
    }

    /// An event about `subject`, which makes the middle of its tag. The outbox numbers and dates it.
    #[doc(hidden)]
    pub fn new(kind: EventKind, subject: impl std::fmt::Display, source: impl Into<String>) -> Event {
        let (family, verb) = kind.as_str().split_once('/').unwrap_or_default();
        Event { kind, tag: format!("{family}/{subject}/{verb}"), source: source.into(), ..Default::default() }
    }

    #[doc(hidden)]
    pub fn data(self, data: serde_json::Value) -> Event {
        Event { data: data.to_string(), ..self }
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
