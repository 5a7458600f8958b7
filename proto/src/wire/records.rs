//! The proto forms of stored records.

use leasehand_types::HostName;
use leasehand_types::records::{
    EnabledFeatures, FailedHost, Grant, Head, HostRecord, JobRecord, KeyRecord, LastRun, LateResult, LostAttempt,
    Progress, Quarantine, RecentRequests, Record, RequestFingerprints, RuleCursor, RuleRecord, RunRecord,
    ScheduleCursor, ScheduleRecord, Stop, StopKind, TokenRecord, UserRecord,
};

use super::{Wire, WireError, packed_hosts};
use crate::v1::record::Kind;
use crate::v1::{self, ProgressRecord, RunPartRecord};

message!(Head => v1::Head {
    term, event, run, first_run, early_runs, fence, epoch, guarded_from = guarded_from_moment, steady = moment,
    wall = wall_ms,
});
message!(HostRecord => v1::HostRecord {
    name, key, labels, facts, slots, draining, revoked, ephemeral = ephemeral_ms, grant, online, since = since_ms,
    rival, lingering, via, features,
});
message!(Grant => v1::Grant { epoch, controller, session, instance, attach_number, lease = lease_ms, ttl = ttl_ms });
message!(RunRecord => v1::RunRecord {
    id, workflow, hosts, step_hosts, user, schedule, after, submitted_at = submitted_at_ms,
    submitted = submitted_moment, first_event, request, rule, depth, trace, trace_parent, stage_hosts, left_out, parent,
    with_parent, kept, mandate, attendant, packs_hosts,
});
message!(Progress => v1::Progress {
    batch, step, cleared = cleared_moment, holds_run_lock, opened = opened_moment, started_at = started_at_ms, stop,
    finished, quarantine, stages, paused_by, asking_since = asking_since_moment, excused = excused_ms, approvers,
});
message!(Stop => v1::Stop { kind, reason, cleanup, request });
message!(JobRecord => v1::JobRecord { job, instance, not_before = not_before_moment, requeues, first_try = first_try_moment });
message!(FailedHost => v1::FailedHost { budget, host, run, fence });
message!(LostAttempt => v1::Stray {
    attempt, host, instance, step, started_at = started_at_ms, locks, hold = hold_ms, kill, reboot, forget = forget_moment,
    stage, phase, fence, lost_at = lost_at_ms, reason, reported_by,
});
message!(LateResult => v1::LateResult { attempt, outcome, reported_at = reported_at_ms });
message!(EnabledFeatures => v1::EnabledFeatures { names, format });
message!(TokenRecord => v1::TokenRecord { token, secret_hash });
message!(UserRecord => v1::UserRecord { user, key, revoked_through, sign_in, revocations });
message!(LastRun => v1::LastRun { user, run });
message!(KeyRecord => v1::KeyRecord { key, content, run, event, forget = forget_moment });
message!(RecentRequests => v1::RecentRequests { first, requests, runs, forget = forget_moment });
message!(RequestFingerprints => v1::RequestPrints { first, last, prints, forget = forget_moment });
message!(ScheduleRecord => v1::ScheduleRecord { schedule, author, anchor = anchor_ms, by_admin, claims });
message!(ScheduleCursor => v1::ScheduleCursor {
    name, paused, through = through_ms, last_run, skipped, missed, last_state, last_success_at = last_success_at_ms,
});
message!(RuleRecord => v1::RuleRecord { rule, author, by_admin, claims });
message!(RuleCursor => v1::RuleCursor {
    name, paused, through, started, failed, last_error, last_run, last_start = last_start_moment, suspended,
});

choice!(Quarantine => v1::Quarantine { None, Steps, Cleanup, WrittenOff });
choice!(StopKind => v1::StopKind { Cancel, AfterBatch, Timeout, Failures, Restore });

impl Wire<v1::HostNames> for Vec<HostName> {
    fn to_wire(self) -> v1::HostNames {
        v1::HostNames { names: self.to_wire() }
    }

    fn from_wire(wire: v1::HostNames) -> Result<Self, WireError> {
        Wire::from_wire(wire.names)
    }
}

/// Pairs the kinds of record that wrap one value. `Kind = Other` gives the name of one that differs in the proto.
macro_rules! records {
    ($($kind:ident $(= $renamed:ident)?),*) => {
        records!(@paired $(($kind $($renamed)? $kind))*);
    };
    (@paired $(($kind:ident $name:ident $($unused:ident)?))*) => {
        impl Wire<v1::Record> for Record {
            fn to_wire(self) -> v1::Record {
                let mut kind = match self {
                    $(Record::$kind(record) => Kind::$name(record.to_wire()),)*
                    Record::Progress(run, progress) => {
                        Kind::Progress(ProgressRecord { run: run.to_wire(), progress: progress.to_wire() })
                    }
                    Record::RunPart(run, part) => Kind::RunPart(RunPartRecord { run: run.to_wire(), part: part.to_wire() }),
                };
                let packed_hosts = packed_hosts::pack(&mut kind);
                v1::Record { kind: Some(kind), packed_hosts }
            }

            fn from_wire(wire: v1::Record) -> Result<Self, WireError> {
                let mut kind = wire.kind.ok_or_else(WireError::unset)?;
                if let Some(packed) = wire.packed_hosts {
                    packed_hosts::unpack(&mut kind, &packed).map_err(|error| error.within("packed_hosts"))?;
                }
                Ok(match kind {
                    $(Kind::$name(record) => Record::$kind(Wire::from_wire(record)?),)*
                    Kind::Progress(record) => {
                        Record::Progress(Wire::from_wire(record.run)?, Wire::from_wire(record.progress)?)
                    }
                    Kind::RunPart(record) => Record::RunPart(Wire::from_wire(record.run)?, Wire::from_wire(record.part)?),
                })
            }
        }
    };
}

records!(
    Host,
    Run,
    Job,
    LostAttempt = Stray,
    Late,
    Event,
    Token,
    User,
    LastRun,
    Key,
    Requests,
    Fingerprints = Prints,
    Schedule,
    Cursor,
    Rule,
    RuleCursor,
    Issuer,
    Login,
    Secret,
    Runbook,
    RunbookCursor,
    Policy,
    Notifier,
    NotifierCursor,
    Budget,
    FailedHost,
    Features
);
