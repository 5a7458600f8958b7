//! The proto forms of hosts, tokens, users, schedules' and rules' standing and the cluster's status.

use leasehand_model::{
    Change, Controller, Host, HostChange, HostState, Reaction, Role, RuleStatus, ScheduleStatus, Status, StoreStatus,
    Token, TokenSpec, User, UserSpec, UserState,
};

use super::{Wire, WireError};
use crate::v1::change_hosts_request::Change as Kind;
use crate::v1::{self, Nothing};

message!(Host => v1::Host { name, state, labels, facts, controller, slots, running, since = since_ms, conflict, via });
message!(TokenSpec => v1::TokenSpec { labels, uses, ttl = ttl_ms, name, replace, ephemeral = ephemeral_ms });
message!(Token => v1::Token { id, spec, used, created_by, expires_at = expires_at_ms });
message!(UserSpec => v1::UserSpec { role, hosts, run_as, tags, ttl = ttl_ms });
message!(User => v1::User { name, spec, state, created_by, created_at = created_at_ms });
message!(ScheduleStatus => v1::ScheduleStatus { schedule, author, paused, next = next_ms, last_run, live_runs, skipped, missed });
message!(RuleStatus => v1::RuleStatus {
    rule, author, paused, cursor, backlog, backlog_capped, waiting_for, live_runs, started, failed, last_error, last_run,
});
message!(Reaction => v1::Reaction { rule, plan, reason, failed });
message!(Status => v1::GetStatusResponse { controllers, store, blobs_problem, hosts, hosts_online });
message!(Controller => v1::Controller { id, address, version, leader, since = since_ms });
message!(StoreStatus => v1::StoreStatus { kind, healthy, problems, size_bytes, used_bytes, generation });

choice!(HostState => v1::HostState { Online, Offline, Draining, Revoked });
choice!(Role => v1::Role { Viewer, Operator, Admin });
choice!(UserState => v1::UserState { Active, Expired, Revoked } else Revoked);
choice!(Change => v1::Change { Pause, Resume, Remove });

impl Wire<Option<Kind>> for HostChange {
    fn to_wire(self) -> Option<Kind> {
        match self {
            HostChange::Resume => Some(Kind::Resume(Nothing {})),
            HostChange::Drain => Some(Kind::Drain(Nothing {})),
            HostChange::Label { set, remove } => Some(Kind::Label(v1::LabelChange { set, remove })),
            HostChange::Revoke => Some(Kind::Revoke(Nothing {})),
            HostChange::Remove => Some(Kind::Remove(Nothing {})),
            _ => None,
        }
    }

    fn from_wire(wire: Option<Kind>) -> Result<Self, WireError> {
        Ok(match wire.ok_or_else(|| WireError::unset().within("change"))? {
            Kind::Resume(_) => HostChange::Resume,
            Kind::Drain(_) => HostChange::Drain,
            Kind::Label(v1::LabelChange { set, remove }) => HostChange::Label { set, remove },
            Kind::Revoke(_) => HostChange::Revoke,
            Kind::Remove(_) => HostChange::Remove,
        })
    }
}
