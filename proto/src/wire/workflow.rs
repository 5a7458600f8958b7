//! The proto forms of workflows and schedules.

use leasehand_model::exhaustive::{Exhaustive, Twin};
use leasehand_model::{
    Action, Content, Fetch, FileSync, Lock, Login, Overlap, Rule, Schedule, Script, Source, Step, TerminalSize, Upload,
    Workflow,
};

use super::{Wire, WireError};
use crate::v1;

message!(sdk Workflow => v1::Workflow {
    name, hosts, steps, on_failure, always, batch, max_failures, run_lock, priority, delay = delay_ms,
    expire = expire_ms, timeout = timeout_ms, after, wait_online = wait_online_ms, not_during, only_during,
    templates, inputs, event, requires,
});
message!(sdk Step => v1::Step {
    id, action, env, cwd, user, stdin, timeout = timeout_ms, grace = grace_ms, max_output, any, retries,
    retry_delay = retry_delay_ms, retry_max_delay = retry_max_delay_ms, retry_lost, lost_after = lost_after_ms,
    locks, hosts, delegate, items, continue_on_error, items_from, when, secrets, requires,
});
message!(sdk Script => v1::Script { content, args, per_item });
message!(sdk FileSync => v1::FileSync {
    sources, dest, owner, group, mode, delete, excludes, dry_run, diff, keep_modes, in_place, follow_unsafe_links,
    checksum, secret_digests,
});
message!(sdk Source => v1::Source { tree, templates });
message!(sdk Fetch => v1::Fetch { src, excludes, follow_unsafe_links, sparse });
message!(Login => v1::Login { command, terminal, controller, ticket });
message!(TerminalSize => v1::TerminalSize { columns, rows });
message!(sdk Rule => v1::Rule {
    name, tag, when, from, concurrency, rate, timeout = timeout_ms, wait_online = wait_online_ms, workflow,
});
message!(sdk Upload => v1::Upload { sha256, size });
message!(sdk Lock => v1::Lock { name, limit });
message!(sdk Schedule => v1::Schedule {
    name, cron, every = every_ms, timezone, overlap, timeout = timeout_ms, workflow,
});
choice!(Overlap => v1::Overlap { Skip, Queue, Allow });

impl Wire<Option<v1::step::Action>> for Action {
    fn to_wire(self) -> Option<v1::step::Action> {
        Some(match self.into_twin() {
            Twin::<Action>::Exec(argv) => v1::step::Action::Exec(v1::Exec { argv }),
            Twin::<Action>::Shell(text) => v1::step::Action::Shell(text),
            Twin::<Action>::Script(script) => v1::step::Action::Script(script.to_wire()),
            Twin::<Action>::Sync(sync) => v1::step::Action::Sync(sync.to_wire()),
            Twin::<Action>::Fetch(fetch) => v1::step::Action::Fetch(fetch.to_wire()),
            Twin::<Action>::Reboot(argv) => v1::step::Action::Reboot(v1::Exec { argv }),
            Twin::<Action>::Ssh(login) => v1::step::Action::Ssh(login.to_wire()),
        })
    }

    fn from_wire(wire: Option<v1::step::Action>) -> Result<Self, WireError> {
        Ok(match wire.ok_or_else(WireError::unset)? {
            v1::step::Action::Exec(exec) => Action::Exec(exec.argv),
            v1::step::Action::Shell(text) => Action::Shell(text),
            v1::step::Action::Script(script) => Action::Script(Wire::from_wire(script)?),
            v1::step::Action::Sync(sync) => Action::Sync(Wire::from_wire(sync)?),
            v1::step::Action::Fetch(fetch) => Action::Fetch(Wire::from_wire(fetch)?),
            v1::step::Action::Reboot(exec) => Action::Reboot(exec.argv),
            v1::step::Action::Ssh(login) => Action::Ssh(Wire::from_wire(login)?),
        })
    }
}

impl Wire<v1::Content> for Content {
    fn to_wire(self) -> v1::Content {
        let source = match self.into_twin() {
            Twin::<Content>::Inline(bytes) => v1::content::Source::Inline(bytes),
            Twin::<Content>::Uploaded(upload) => v1::content::Source::Uploaded(upload.to_wire()),
        };
        v1::Content { source: Some(source) }
    }

    fn from_wire(wire: v1::Content) -> Result<Self, WireError> {
        Ok(match wire.source.ok_or_else(WireError::unset)? {
            v1::content::Source::Inline(bytes) => Content::Inline(bytes),
            v1::content::Source::Uploaded(upload) => Content::Uploaded(Wire::from_wire(upload)?),
        })
    }
}

impl Wire<Option<v1::Content>> for Content {
    fn to_wire(self) -> Option<v1::Content> {
        Some(Wire::<v1::Content>::to_wire(self))
    }

    fn from_wire(wire: Option<v1::Content>) -> Result<Self, WireError> {
        Wire::<v1::Content>::from_wire(wire.ok_or_else(WireError::unset)?)
    }
}
