//! The proto forms of workflows and schedules.

use leasehand_types::exhaustive::{Exhaustive, Twin};
use leasehand_types::{
    Action, Content, Fetch, FileSync, Lock, Login, Overlap, Playbook, Rule, Save, Schedule, Script, Source, Stage,
    Step, TerminalSize, Tunnel, Upload, WaitFor, Workflow,
};

use super::{Wire, WireError};
use crate::v1::{self, step::LaterAction};

message!(sdk Workflow => v1::Workflow {
    name, hosts, steps, on_failure, always, batch, max_failures, run_lock, priority, delay = delay_ms,
    expire = expire_ms, timeout = timeout_ms, after, wait_online = wait_online_ms, not_during, only_during,
    templates, inputs, event, requires, stages, rescue, rollback, skip_offline, limit, budget, declared_inputs,
    override_reason,
});
message!(sdk Stage => v1::Stage {
    id, needs, hosts, within, any, when, batch, max_failures, skip_offline, budget, steps, rescue, rollback,
});
message!(sdk Step => v1::Step {
    id, env, cwd, user, stdin, timeout = timeout_ms, grace = grace_ms, max_output, any, retries,
    retry_delay = retry_delay_ms, retry_max_delay = retry_max_delay_ms, retry_lost, lost_after = lost_after_ms,
    locks, hosts, delegate, items, continue_on_error, items_from, when, secrets, requires, ignore_errors, until = until_ms,
} and action = (action, later_action));
message!(sdk Save => v1::Save { name, src, excludes, follow_unsafe_links });
message!(sdk Playbook => v1::Playbook { project, artifact, file, inventory, vars, tags, check, diff });
message!(sdk WaitFor => v1::WaitFor { duration = duration_ms, event, when, from });
message!(sdk Script => v1::Script { content, args, per_item });
message!(sdk FileSync => v1::FileSync {
    sources, dest, owner, group, mode, delete, excludes, dry_run, diff, keep_modes, in_place, follow_unsafe_links,
    checksum, secret_digests, artifact,
});
message!(sdk Source => v1::Source { tree, templates });
message!(sdk Fetch => v1::Fetch { src, excludes, follow_unsafe_links, sparse });
message!(Login => v1::Login { command, terminal, controller, ticket, tunnel, recorded_by });
message!(Tunnel => v1::Tunnel { destinations });
message!(TerminalSize => v1::TerminalSize { columns, rows });
message!(sdk Rule => v1::Rule {
    name, tag, when, from, concurrency, rate, timeout = timeout_ms, wait_online = wait_online_ms, workflow, runbook,
    inputs, owner, from_config,
});
message!(sdk Upload => v1::Upload { sha256, size });
message!(sdk Lock => v1::Lock { name, limit });
message!(sdk Schedule => v1::Schedule {
    name, cron, every = every_ms, timezone, overlap, timeout = timeout_ms, workflow, runbook, inputs, owner, from_config,
});
choice!(Overlap => v1::Overlap { Skip, Queue, Allow });

/// The two fields of a step that say what it does.
type Actions = (Option<v1::step::Action>, Option<LaterAction>);

impl Wire<Actions> for Action {
    fn to_wire(self) -> Actions {
        let later = |action| (Some(v1::step::Action::Exec(v1::Exec::default())), Some(action));
        let action = match self.into_twin() {
            Twin::<Action>::Exec(argv) => v1::step::Action::Exec(v1::Exec { argv }),
            Twin::<Action>::Shell(text) => v1::step::Action::Shell(text),
            Twin::<Action>::Script(script) => v1::step::Action::Script(script.to_wire()),
            Twin::<Action>::Sync(sync) => v1::step::Action::Sync(sync.to_wire()),
            Twin::<Action>::Fetch(fetch) => v1::step::Action::Fetch(fetch.to_wire()),
            Twin::<Action>::Reboot(argv) => v1::step::Action::Reboot(v1::Exec { argv }),
            Twin::<Action>::Ssh(login) => v1::step::Action::Ssh(login.to_wire()),
            Twin::<Action>::Save(save) => return later(LaterAction::Save(save.to_wire())),
            Twin::<Action>::Playbook(playbook) => return later(LaterAction::Playbook(playbook.to_wire())),
            Twin::<Action>::Wait(wait) => return later(LaterAction::Wait(wait.to_wire())),
            Twin::<Action>::Approve(approvers) => return later(LaterAction::Approve(approvers.to_wire())),
        };
        (Some(action), None)
    }

    fn from_wire((action, later): Actions) -> Result<Self, WireError> {
        if let Some(later) = later {
            if action.is_some_and(|action| action != v1::step::Action::Exec(v1::Exec::default())) {
                return Err(WireError::new("a step has one action, and this one has two"));
            }
            return Ok(match later {
                LaterAction::Save(save) => Action::Save(Wire::from_wire(save)?),
                LaterAction::Approve(approvers) => Action::Approve(Wire::from_wire(approvers)?),
                LaterAction::Playbook(playbook) => Action::Playbook(Wire::from_wire(playbook)?),
                LaterAction::Wait(wait) => Action::Wait(Wire::from_wire(wait)?),
            });
        }
        Ok(match action.ok_or_else(WireError::unset)? {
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

impl Wire<v1::Needs> for Vec<String> {
    fn to_wire(self) -> v1::Needs {
        v1::Needs { stages: self }
    }

    fn from_wire(wire: v1::Needs) -> Result<Self, WireError> {
        Ok(wire.stages)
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
