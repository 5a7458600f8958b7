//! The proto forms of hosts, tokens, users, schedules' and rules' standing and the cluster's status.

use leasehand_types::exhaustive::{Exhaustive, Twin};
use leasehand_types::{
    Change, Controller, Host, HostChange, HostState, Reaction, Role, RuleStatus, ScheduleStatus, Status, StoreStatus,
    Token, TokenSpec, User, UserSpec, UserState,
};

use super::{Wire, WireError};
use crate::v1::change_hosts_request::Change as Kind;
use crate::v1::{self, Nothing};

message!(sdk Host => v1::Host {
    name, state, labels, facts, controller, slots, running, since = since_ms, conflict, via, behind,
});
message!(sdk TokenSpec => v1::TokenSpec { labels, uses, ttl = ttl_ms, name, replace, ephemeral = ephemeral_ms });
message!(sdk Token => v1::Token { id, spec, used, created_by, expires_at = expires_at_ms });
message!(sdk UserSpec => v1::UserSpec { role, hosts, run_as, tags, ttl = ttl_ms, groups, own_runs });
message!(sdk User => v1::User { name, spec, state, created_by, created_at = created_at_ms, issuer, subject, last_login_at = last_login_at_ms });
message!(sdk ScheduleStatus => v1::ScheduleStatus {
    schedule, author, paused, next = next_ms, last_run, live_runs, skipped, missed, last_state,
    last_success_at = last_success_at_ms, problem, expires_at = expires_at_ms, lapsed_exceptions,
});
message!(sdk RuleStatus => v1::RuleStatus {
    rule, author, paused, cursor, backlog, backlog_capped, waiting_for, live_runs, started, failed, last_error, last_run,
    expires_at = expires_at_ms, problem, lapsed_exceptions,
});
message!(sdk Reaction => v1::Reaction { rule, plan, reason, failed });
message!(sdk Status => v1::GetStatusResponse { controllers, store, blobs_problem, hosts, hosts_online });
message!(sdk Controller => v1::Controller { id, address, version, leader, since = since_ms });
message!(sdk StoreStatus => v1::StoreStatus { kind, healthy, problems, size_bytes, used_bytes, generation });

choice!(HostState => v1::HostState { Online, Offline, Draining, Revoked } unset Unspecified);
choice!(Role => v1::Role { Viewer, Operator, Admin } unset Unspecified);
choice!(UserState => v1::UserState { Active, Expired, Revoked } unset Unspecified else Revoked);
choice!(Change => v1::Change { Pause, Resume, Remove } unset Unspecified);

impl Wire<Option<Kind>> for HostChange {
    fn to_wire(self) -> Option<Kind> {
        Some(match self.into_twin() {
            Twin::<HostChange>::Resume => Kind::Resume(Nothing {}),
            Twin::<HostChange>::Drain => Kind::Drain(Nothing {}),
            Twin::<HostChange>::Label { set, remove } => Kind::Label(v1::LabelChange { set, remove }),
            Twin::<HostChange>::Revoke => Kind::Revoke(Nothing {}),
            Twin::<HostChange>::Remove => Kind::Remove(Nothing {}),
        })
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
