//! The proto forms of runs, jobs, waits and events.

use leasehand_types::{
    Artifact, Attempt, AuditDetails, Chunk, Claimant, Ending, Event, EventKind, Explanation, Extent, Job, JobCounts,
    JobState, LockStatus, Outcome, Phase, Plan, PlannedStage, PlannedStep, Rollback, Run, RunFilter, RunStage,
    RunState, StageState, Stream, Wait, WaitKind,
};

use super::{Wire, WireError};
use crate::v1;

message!(sdk Run => v1::Run {
    id, name, target, user, schedule, state, reason, submitted_at = submitted_at_ms, started_at = started_at_ms,
    finished_at = finished_at_ms, hosts, batches, counts, waiting_for, rule, depth, step_targets, stages, rollback,
    paused, left_out, left_out_hosts, parent, resumes, rolls_back, owner, runbook, runbook_version, approvals,
    recorded, in_playbook,
});
message!(sdk RunStage => v1::RunStage {
    id, needs, state, reason, hosts, batches, counts, started_at = started_at_ms, finished_at = finished_at_ms, rollback,
});
message!(sdk Rollback => v1::Rollback { running, rolled_back, not_rolled_back, not_rolled_back_hosts });
message!(sdk Artifact => v1::Artifact { name, attempt, host, entries, bytes, tree });
message!(sdk Job => v1::Job {
    run, key, host, step, item, state, reason, timeout = timeout_ms, attempts, waiting_for, stage, phase, ignored, quiet,
    playbook,
});
message!(sdk Attempt => v1::Attempt {
    id, host, state, reason, fence, started_at = started_at_ms, finished_at = finished_at_ms, result, late_result,
});
message!(sdk Outcome => v1::Outcome {
    ending, ran, exit_code, signal, detail, runtime = runtime_ms, stdout, stderr, outputs,
});
message!(sdk Extent => v1::Extent { size, dropped, tail, unsent });
message!(sdk Chunk => v1::Chunk { attempt, stream, offset, dropped, data, cut, cause });
message!(sdk Wait => v1::Wait { kind, name, text, until = until_ms, blockers, remedy });
message!(sdk Claimant => v1::Claimant {
    run, attempt, host, since = since_ms, last_output, last_output_at = last_output_at_ms,
});
message!(sdk Explanation => v1::Explanation { jobs, hosts, step, chain });
message!(sdk LockStatus => v1::LockStatus { name, run_lock, limit, holders, waiters, holder_count, waiter_count });
message!(sdk Event => v1::Event { seq, time = time_ms, kind, tag, source, data, run, job, depth, audit });
message!(sdk AuditDetails => v1::AuditDetails { address, workflow, hosts, rule, schedule, runbook });
message!(sdk RunFilter => v1::RunFilter { states, schedule, rule, user, host, since = since_ms, name, parent, derived_from });
message!(sdk Plan => v1::PlanResponse { hosts, offline, batches, steps, stages, draining, left_out, approvals });
message!(sdk PlannedStage => v1::PlannedStage { id, needs, hosts, any, chosen_by, batches, when, budget });
message!(sdk PlannedStep => v1::PlannedStep { id, command, guarded, any, hosts, stage, phase, jobs, per_batch });

choice!(RunState => v1::RunState { Pending, Running, Succeeded, Failed, Cancelled } unset Unspecified);
choice!(JobState => v1::JobState {
    Pending, Running, Succeeded, Failed, TimedOut, Cancelled, Lost, Unreachable, Skipped,
} unset Unspecified);
choice!(Ending => v1::Ending {
    Exited, NotStarted, TimedOut, Cancelled, LeaseExpired, Unknown,
} unset Unspecified else Unknown);
choice!(StageState => v1::StageState {
    Pending, Running, Succeeded, Failed, Cancelled, Skipped,
} unset Unspecified else Running);
choice!(Phase => v1::Phase { Steps, Rescue, Rollback, OnFailure, Always } else Steps);
choice!(Stream => v1::Stream { Stdout, Stderr });
choice!(WaitKind => v1::WaitKind {
    Dispatch, Host, Drain, Slot, Lock, RunLock, Delay, Retry, LostAttempt, Run, Window, Step, Stage, Pause, Budget, Event,
    Approval,
} unset Unspecified else Dispatch);
choice!(EventKind => v1::EventKind {
    RunSubmitted, RunStarted, RunStopping, RunFinished, JobStarted, JobRetrying, JobFinished, JobLateResult,
    HostEnrolled, HostOnline, HostOffline, HostConflict, HostChanged, HostRemoved, TokenCreated, TokenRevoked,
    ScheduleChanged, ScheduleSkipped, ScheduleMissed, RuleChanged, RuleFailed, Emitted,
    NotifierChanged, NotifierGaveUp,
    UserAdded, UserRevoked, UserExpired, AuditDenied, AuditBackup, SecretSet, SecretRemoved, AuditOutputDeleted,
    UserRekeyed, AuditDefinition, StageStarted, StageFinished, RollbackFinished, RunPaused, RunResumed, BudgetChanged,
    RunbookChanged, PolicyChanged, ApprovalRequested, RunApproved, RunRejected, ApprovalExpired, PolicyOverridden,
    IssuerChanged, UserLoggedIn, UserLoggedOut, UserReinstated, Other = Unspecified,
} else Other);

impl Wire<Vec<v1::JobCount>> for JobCounts {
    fn to_wire(self) -> Vec<v1::JobCount> {
        self.iter().map(|(state, count)| v1::JobCount { state: state.to_wire(), count }).collect()
    }

    fn from_wire(wire: Vec<v1::JobCount>) -> Result<Self, WireError> {
        wire.into_iter().map(|entry| Ok((JobState::from_wire(entry.state)?, entry.count))).collect()
    }
}
