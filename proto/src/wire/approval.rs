//! The proto forms of runbooks, approvals and policies, and of what is stored of them.

use leasehand_types::records::{
    ApprovalRecord, Mandate, PlaySession, RunbookCursor, RunbookRecord, RunbookRef, StartGate,
};
use leasehand_types::{
    Approval, ApprovalKind, ApprovalState, ApprovedRun, Approvers, Input, InputKind, Invocation, Policy, Review,
    Runbook, RunbookStatus, RunbookVersion,
};

use super::{Wire, WireError};
use crate::v1;

message!(sdk Runbook => v1::Runbook { name, description, callers, approve, owner, workflow, from_config });
message!(sdk RunbookStatus => v1::RunbookStatus {
    runbook, version, owner, expires_at = expires_at_ms, versions, problem, lapsed_exceptions,
});
message!(sdk RunbookVersion => v1::RunbookVersion { number, author, added_at = added_at_ms });
message!(sdk Invocation => v1::Invocation {
    runbook, version, inputs, limit, skip_offline, delay = delay_ms, after, override_reason,
});
message!(sdk Input => v1::Input {
    name, kind, description, required, default, choices, pattern, min, max, within, is_untrusted = untrusted,
});
message!(sdk Approvers => v1::Approvers { by, count, timeout = timeout_ms });
message!(sdk Approval => v1::Approval {
    kind, name, approvers, state, digest, hosts, requested_at = requested_at_ms, expires_at = expires_at_ms, approved_by,
    rejected_by, reason,
});
message!(sdk Review => v1::Review { run, approvals, hosts, all_hosts, workflow, plan, previous });
message!(sdk ApprovedRun => v1::ApprovedRun { id, workflow, hosts });
message!(sdk Policy => v1::Policy { name, description, hosts, approve, except, record_sessions, from_config });

message!(RunbookRecord => v1::RunbookRecord { runbook, version, stamp, by_admin, claims });
message!(RunbookCursor => v1::RunbookCursor { name, approved });
message!(RunbookRef => v1::RunbookRef { name, version, stamp, author });
message!(Mandate => v1::Mandate { owner, runbook, gates, barred, exemptions, claims, caller_claims, play });
message!(PlaySession => v1::PlaySession { attempt, is_approved });
message!(StartGate => v1::StartGate { kind, name, approvers });
message!(ApprovalRecord => v1::ApprovalRecord {
    index, approval, hosts, stage, job, deadline = deadline_moment, revocations, projects,
});

choice!(InputKind => v1::InputKind { Any, String, Number, Boolean, List, Map, Host } else String);
choice!(ApprovalKind => v1::ApprovalKind { Step, Runbook, Policy } else Policy);
choice!(ApprovalState => v1::ApprovalState { Pending, Approved, Rejected, Expired, Withdrawn } else Withdrawn);
