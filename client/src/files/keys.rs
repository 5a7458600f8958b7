//! The keys that each part of a file may have.
//!
//! The lists are made from the model's fields and variants, so a new one does not compile until it has a key here, or
//! is said to have none. The test `the_schemas_have_exactly_the_keys_that_the_reader_takes` then asks for the key in
//! `schema/`.

use leasehand_types::exhaustive::Twin;
use leasehand_types::{
    Action, Approvers, Budget, FileSync, Input, Issuer, Playbook, Policy, Rule, Runbook, Save, Schedule, Script, Stage,
    Step, UserSpec, WaitFor, Workflow,
};

/// Sorts every field of a struct into lists of keys. A key has its field's name, unless `field = "key"` gives another.
macro_rules! field_keys {
    ($model:ident {
        $($(#[$meta:meta])* const $list:ident = [$($field:ident $(= $key:literal)?),* $(,)?];)*
        without_key = [$($keyless:ident),* $(,)?];
    }) => {
        $($(#[$meta])* const $list: &[&str] = &[$(field_keys!(@key $field $($key)?)),*];)*

        // This is never called. It makes the compiler report a field that is in no list as missing.
        const _: fn(Twin<$model>) -> Twin<$model> =
            |twin| Twin::<$model> { $($($field: twin.$field,)*)* $($keyless: twin.$keyless,)* };
    };
    (@key $field:ident) => { stringify!($field) };
    (@key $field:ident $key:literal) => { $key };
}

/// Gives every variant of [`Action`] the key that asks for it in a step, or none.
macro_rules! action_keys {
    ($($variant:ident = $key:literal),*; without_key = [$($keyless:ident),* $(,)?];) => {
        /// A variant of [`Action`] that a file can ask for.
        #[derive(Clone, Copy, PartialEq)]
        pub enum ActionKind {
            $($variant,)*
        }

        pub const ACTIONS: &[&str] = &[$($key),*];
        pub const ACTION_KINDS: &[(&str, ActionKind)] = &[$(($key, ActionKind::$variant)),*];

        // This is never called. It makes the compiler report a variant that is not listed as not covered.
        const _: fn(Twin<Action>) = |action| match action {
            $(Twin::<Action>::$variant { .. } => {})*
            $(Twin::<Action>::$keyless { .. } => {})*
        };
    };
}

field_keys!(Workflow {
    const WORKFLOW_ONLY = [
        name, hosts, inputs, steps, on_failure, always, batch, max_failures, run_lock, timeout = "run_timeout",
        priority, expire, wait_online, not_during, only_during, stages, rescue, rollback, budget,
        skip_offline = "offline",
    ];
    // The submitter, a rule or the reader itself sets these.
    without_key = [delay, after, limit, templates, event, requires, declared_inputs, override_reason];
});

field_keys!(Stage {
    const STAGE_ONLY = [
        id, needs, hosts, within, when, batch, max_failures, skip_offline = "offline", budget, steps, rescue, rollback,
    ];
    // Its key is among the job settings.
    without_key = [any];
});

field_keys!(Step {
    /// What a step may set for its jobs, and a workflow for all of its steps.
    const JOB = [
        timeout, grace, env, secrets, cwd, user, stdin, max_output, any, retries, retry_delay, retry_max_delay,
        retry_lost, lost_after, locks = "lock", continue_on_error, ignore_errors, until,
    ];
    const STEP_ONLY = [id, hosts, delegate, items = "loop", when];
    // The action has a key for each kind, and `loop` gives `items_from` too.
    without_key = [action, items_from, requires];
});

action_keys! {
    Exec = "run",
    Shell = "shell",
    Script = "script",
    Sync = "sync",
    Reboot = "reboot",
    Save = "save",
    Wait = "wait",
    Approve = "approve",
    Playbook = "playbook";
    // These need a client that waits for their output.
    without_key = [Fetch, Ssh];
}

field_keys!(Script {
    const BESIDE_SCRIPT = [args];
    // These come from the path that `script` itself gives.
    without_key = [content, per_item];
});

field_keys!(FileSync {
    const SYNC_ONLY = [
        sources = "src", dest, owner, group, mode, delete, excludes = "exclude", dry_run, diff, keep_modes, in_place,
        follow_unsafe_links, checksum, artifact,
    ];
    // A controller sets this.
    without_key = [secret_digests];
});

field_keys!(Save {
    const SAVE_ONLY = [name, src, excludes = "exclude", follow_unsafe_links];
    without_key = [];
});

field_keys!(Playbook {
    const PLAYBOOK_ONLY = [project, artifact, file, inventory, vars, tags, check, diff];
    without_key = [];
});

field_keys!(WaitFor {
    const WAIT_ONLY = [event, when, from, duration = "timeout"];
    without_key = [];
});

field_keys!(Schedule {
    const SCHEDULE_ONLY = [name, cron, every, timezone, overlap, timeout, workflow, runbook, inputs, owner];
    without_key = [from_config];
});

field_keys!(Rule {
    const RULE_ONLY = [
        name, tag = "match", when, from, concurrency, rate, timeout, wait_online, workflow, runbook, inputs, owner,
    ];
    without_key = [from_config];
});

field_keys!(Runbook {
    const RUNBOOK_ONLY = [name, description, callers, approve, owner, workflow];
    without_key = [from_config];
});

field_keys!(Policy {
    const POLICY_ONLY = [name, description, hosts, approve, except, record_sessions];
    without_key = [from_config];
});

field_keys!(Issuer {
    const ISSUER_ONLY =
        [name, description, url, client_id, ttl, grants, name_claim, scopes, redirect_port, jwks, jwks_url, ca, proxy];
    without_key = [from_config];
});

field_keys!(UserSpec {
    const RIGHTS = [role, groups, hosts, run_as, tags, own_runs, ttl];
    without_key = [];
});

field_keys!(Budget {
    const BUDGET_ONLY = [name, hosts, max_out, per];
    without_key = [from_config];
});

field_keys!(Approvers {
    const APPROVE_ONLY = [by, count, timeout];
    without_key = [];
});

field_keys!(Input {
    const INPUT_ONLY = [required, default, kind = "type", choices, pattern, min, max, within, description];
    // The name is the key of the entry, and a controller sets the other.
    without_key = [name, is_untrusted];
});

/// A kind of map.
#[derive(Clone, Copy)]
pub struct Shape {
    /// With its article, for messages.
    pub name: &'static str,
    pub keys: &'static [&'static [&'static str]],
}

pub const WORKFLOW: Shape = Shape { name: "a workflow", keys: &[WORKFLOW_ONLY, &["description"], JOB] };
pub const STAGE: Shape = Shape { name: "a stage", keys: &[STAGE_ONLY, &["description"], JOB] };
pub const STEP: Shape =
    Shape { name: "a step", keys: &[ACTIONS, &["use", "inputs"], BESIDE_SCRIPT, STEP_ONLY, &["description"], JOB] };
pub const SAVE: Shape = Shape { name: "`save`", keys: &[SAVE_ONLY] };
pub const PLAYBOOK: Shape =
    Shape { name: "`playbook`", keys: &[PLAYBOOK_ONLY, &["runner", "exclude", "vault_password_secret"]] };
pub const WAIT: Shape = Shape { name: "`wait`", keys: &[WAIT_ONLY] };
pub const SYNC: Shape = Shape { name: "`sync`", keys: &[SYNC_ONLY, &["template"]] };
pub const REBOOT: Shape = Shape { name: "`reboot`", keys: &[&["command", "timeout"]] };
pub const STDIN: Shape = Shape { name: "`stdin`", keys: &[&["file"]] };
pub const INPUT: Shape = Shape { name: "an input", keys: &[INPUT_ONLY] };
pub const APPROVE: Shape = Shape { name: "`approve`", keys: &[APPROVE_ONLY] };
pub const SCHEDULE: Shape = Shape { name: "a schedule", keys: &[SCHEDULE_ONLY, &["description"]] };
pub const RULE: Shape = Shape { name: "a rule", keys: &[RULE_ONLY, &["description"]] };
pub const RUNBOOK: Shape = Shape { name: "a runbook", keys: &[RUNBOOK_ONLY, &["inputs"]] };
pub const POLICY: Shape = Shape { name: "a policy", keys: &[POLICY_ONLY] };
pub const ISSUER: Shape = Shape { name: "an issuer", keys: &[ISSUER_ONLY] };
pub const GRANT: Shape = Shape { name: "a grant", keys: &[&["claims"], RIGHTS] };
pub const BUDGET: Shape = Shape { name: "a budget", keys: &[BUDGET_ONLY, &["description"]] };

/// Those keys of a step that go with `use`, with `wait`, and with `approve`.
pub const BESIDE_USE: &[&[&str]] = &[&["use", "inputs", "id", "when", "hosts", "delegate", "description"], JOB];
pub const BESIDE_WAIT: &[&[&str]] = &[&["wait", "id", "when", "description", "ignore_errors", "continue_on_error"]];
pub const BESIDE_APPROVE: &[&[&str]] = &[&["approve", "id", "when", "description"]];
/// Those keys of a workflow that a used file may have. Its `name` and `hosts` are for when it is applied by itself.
pub const OF_USED_FILE: &[&[&str]] = &[&["steps", "inputs", "name", "hosts", "description"], JOB];

/// What other tools call our keys.
pub const SYNONYMS: &[(&str, &str)] = &[
    ("approval", "approve"),
    ("approvers", "by"),
    ("audience", "client_id"),
    ("become_user", "user"),
    ("chdir", "cwd"),
    ("check_mode", "dry_run"),
    ("cmd", "run"),
    ("command", "run"),
    ("copy", "sync"),
    ("delegate_to", "delegate"),
    ("depends_on", "needs"),
    ("destination", "dest"),
    ("enum", "choices"),
    ("environment", "env"),
    ("finally", "always"),
    ("if", "when"),
    ("import_tasks", "use"),
    ("include", "use"),
    ("include_tasks", "use"),
    ("interval", "every"),
    ("issuer", "url"),
    ("jwks_uri", "jwks_url"),
    ("max_unavailable", "max_out"),
    ("maximum", "max"),
    ("minimum", "min"),
    ("name", "id"),
    ("options", "choices"),
    ("pause", "wait"),
    ("regex", "pattern"),
    ("register", "id"),
    ("retry", "retries"),
    ("schedule", "cron"),
    ("serial", "batch"),
    ("sleep", "wait"),
    ("source", "src"),
    ("tag", "match"),
    ("target", "hosts"),
    ("tasks", "steps"),
    ("tz", "timezone"),
    ("vars", "inputs"),
    ("with", "inputs"),
    ("with_items", "loop"),
];

impl Shape {
    pub fn keys(self) -> impl Iterator<Item = &'static str> + Clone {
        self.keys.iter().flat_map(|group| group.iter().copied())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_schema_describes_every_job_option_and_offers_every_action() {
        let schema: Value = serde_json::from_str(include_str!("../../../schema/workflow.json")).unwrap();
        let definitions = &schema["definitions"];
        for key in JOB {
            assert!(definitions["job"]["properties"][key].is_object(), "the schema's `job` lacks `{key}`");
        }
        let offered = definitions["step"]["oneOf"].as_array().unwrap();
        for key in ACTIONS {
            assert!(offered.contains(&json!({"required": [key]})), "the `oneOf` of the schema's `step` lacks `{key}`");
        }
    }
}
