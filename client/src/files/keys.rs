//! The keys that each part of a file may have.

/// What a step may set for its jobs, and a workflow for all of its steps.
pub const JOB: &[&str] = &[
    "timeout",
    "grace",
    "env",
    "secrets",
    "cwd",
    "user",
    "stdin",
    "max_output",
    "any",
    "retries",
    "retry_delay",
    "retry_max_delay",
    "retry_lost",
    "lost_after",
    "lock",
    "continue_on_error",
];
pub const ACTIONS: &[&str] = &["run", "shell", "script", "sync", "reboot"];

/// A kind of map.
#[derive(Clone, Copy)]
pub struct Shape {
    /// With its article, for messages.
    pub name: &'static str,
    pub keys: &'static [&'static [&'static str]],
}

pub const WORKFLOW: Shape = Shape {
    name: "a workflow",
    keys: &[
        &["name", "description", "hosts", "inputs", "steps", "on_failure", "always", "batch", "max_failures"],
        &["run_lock", "run_timeout", "priority", "expire", "wait_online", "not_during", "only_during"],
        JOB,
    ],
};
pub const STEP: Shape = Shape {
    name: "a step",
    keys: &[ACTIONS, &["id", "description", "args", "hosts", "delegate", "loop", "when"], JOB],
};
pub const SYNC: Shape =
    Shape { name: "`sync`", keys: &[&["src", "dest", "owner", "group", "mode", "template", "delete", "exclude"]] };
pub const REBOOT: Shape = Shape { name: "`reboot`", keys: &[&["command", "timeout"]] };
pub const INPUT: Shape = Shape { name: "an input", keys: &[&["required", "default", "type", "description"]] };
pub const SCHEDULE: Shape = Shape { name: "a schedule", keys: &[&["cron", "every", "timezone", "overlap"], TRIGGER] };
pub const RULE: Shape =
    Shape { name: "a rule", keys: &[&["match", "when", "from", "concurrency", "rate", "wait_online"], TRIGGER] };
const TRIGGER: &[&str] = &["name", "description", "timeout", "inputs", "workflow"];

/// What other tools call our keys.
pub const SYNONYMS: &[(&str, &str)] = &[
    ("become_user", "user"),
    ("chdir", "cwd"),
    ("cmd", "run"),
    ("command", "run"),
    ("copy", "sync"),
    ("delegate_to", "delegate"),
    ("destination", "dest"),
    ("environment", "env"),
    ("finally", "always"),
    ("if", "when"),
    ("ignore_errors", "continue_on_error"),
    ("interval", "every"),
    ("name", "id"),
    ("register", "id"),
    ("rescue", "on_failure"),
    ("retry", "retries"),
    ("schedule", "cron"),
    ("serial", "batch"),
    ("source", "src"),
    ("tag", "match"),
    ("target", "hosts"),
    ("tasks", "steps"),
    ("tz", "timezone"),
    ("vars", "inputs"),
    ("with_items", "loop"),
];

impl Shape {
    pub fn keys(self) -> impl Iterator<Item = &'static str> + Clone {
        self.keys.iter().flat_map(|group| group.iter().copied())
    }
}
