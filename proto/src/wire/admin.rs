//! The proto forms of hosts, tokens, schedules' standing and the cluster's status.

use leasehand_model::{
    Controller, Host, HostChange, HostState, ScheduleChange, ScheduleStatus, Status, StoreStatus, Token, TokenSpec,
};

use super::{Wire, WireError};
use crate::v1::change_hosts_request::Change;
use crate::v1::{self, Nothing};

message!(Host => v1::Host { name, state, labels, facts, controller, slots, running, since = since_ms, conflict });
message!(TokenSpec => v1::TokenSpec { labels, uses, ttl = ttl_ms, name, replace, ephemeral = ephemeral_ms });
message!(Token => v1::Token { id, spec, used, created_by, expires_at = expires_at_ms });
message!(ScheduleStatus => v1::ScheduleStatus { schedule, author, paused, next = next_ms, last_run, live_runs, skipped, missed });
message!(Status => v1::GetStatusResponse { controllers, store, blobs_problem, hosts, hosts_online });
message!(Controller => v1::Controller { id, address, version, leader, since = since_ms });
message!(StoreStatus => v1::StoreStatus { kind, healthy, problems, size_bytes, used_bytes, generation });

choice!(HostState => v1::HostState { Online, Offline, Draining, Revoked });
choice!(ScheduleChange => v1::ScheduleChange { Pause, Resume, Remove });

impl Wire<Option<Change>> for HostChange {
    fn to_wire(self) -> Option<Change> {
        match self {
            HostChange::Resume => Some(Change::Resume(Nothing {})),
            HostChange::Drain => Some(Change::Drain(Nothing {})),
            HostChange::Label { set, remove } => Some(Change::Label(v1::LabelChange { set, remove })),
            HostChange::Revoke => Some(Change::Revoke(Nothing {})),
            HostChange::Remove => Some(Change::Remove(Nothing {})),
            _ => None,
        }
    }

    fn from_wire(wire: Option<Change>) -> Result<Self, WireError> {
        Ok(match wire.ok_or_else(|| WireError::unset().within("change"))? {
            Change::Resume(_) => HostChange::Resume,
            Change::Drain(_) => HostChange::Drain,
            Change::Label(v1::LabelChange { set, remove }) => HostChange::Label { set, remove },
            Change::Revoke(_) => HostChange::Revoke,
            Change::Remove(_) => HostChange::Remove,
        })
    }
}
