//! Tells what kind of definition a file holds, and checks it with no cluster.

use std::path::{Path, PathBuf};

use super::fields::normalised;
use super::inputs::Given;
use super::workflow::{self, Purpose};
use super::yaml::{self, Node};
use super::{default_name, issuer, load_notifier, policy, runbook, trigger};
use crate::Result;

/// A file that has no fault.
#[derive(Clone, Debug)]
pub struct Checked {
    /// `workflow`, `schedule`, `rule`, `runbook`, `policy`, `budget`, `notifier` or `issuer`.
    pub kind: &'static str,
    /// The name of what it defines.
    pub name: String,
    /// What its author should know.
    pub warnings: Vec<String>,
    /// The other files and folders that belong to it.
    pub paths: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
enum Kind {
    Workflow,
    Notifier,
    Schedule,
    Rule,
    Runbook,
    Budget,
    Issuer,
    Policy,
}

/// Each kind, with its folder and the keys that give it away. The first that fits is taken, so a key may also belong
/// to an earlier kind.
const KINDS: [(Kind, Option<&str>, &[&str]); 8] = [
    (Kind::Workflow, None, &["steps", "stages"]),
    (Kind::Notifier, Some("notifiers"), &["webhook", "slack", "pagerduty", "email"]),
    (Kind::Schedule, Some("schedules"), &["cron", "every", "overlap", "timezone"]),
    (Kind::Rule, Some("rules"), &["match", "concurrency", "rate"]),
    (Kind::Runbook, Some("runbooks"), &["callers", "workflow"]),
    (Kind::Budget, Some("budgets"), &["max_out", "per"]),
    (Kind::Issuer, Some("issuers"), &["client_id", "grants", "jwks"]),
    (Kind::Policy, Some("policies"), &["approve", "except", "record_sessions"]),
];

/// Checks a file of any kind. Its folder's name tells the kind if it can, and otherwise its keys do.
pub fn check(path: impl AsRef<Path>) -> Result<Checked> {
    let path = path.as_ref();
    let root = yaml::load(path)?;
    let checked = |kind, name, warnings, paths| Ok(Checked { kind, name, warnings, paths });
    match kind_of(path, &root)? {
        Kind::Workflow => check_workflow(path, &root),
        Kind::Schedule => {
            let draft = trigger::schedule(&root)?;
            let schedule = draft.preview();
            checked("schedule", schedule.name.clone(), schedule.warnings(), draft.paths())
        }
        Kind::Rule => {
            let draft = trigger::rule(&root)?;
            let rule = draft.preview();
            checked("rule", rule.name.clone(), rule.warnings(), draft.paths())
        }
        Kind::Runbook => {
            let draft = runbook::read(&root)?;
            let runbook = draft.preview();
            checked("runbook", runbook.name, runbook.workflow.warnings(), draft.paths())
        }
        Kind::Policy => checked("policy", policy::policy(&root)?.name, Vec::new(), Vec::new()),
        Kind::Budget => checked("budget", policy::budget(&root)?.name, Vec::new(), Vec::new()),
        Kind::Notifier => {
            let notifier = load_notifier(path)?;
            checked("notifier", notifier.name.clone(), notifier.warnings(), Vec::new())
        }
        Kind::Issuer => checked("issuer", issuer::read(&root)?.name, Vec::new(), Vec::new()),
    }
}

fn kind_of(path: &Path, root: &Node) -> Result<Kind> {
    let absolute = std::path::absolute(path).unwrap_or_default();
    let folder = absolute.parent().and_then(Path::file_name).unwrap_or_default();
    let keys = Vec::from_iter(root.entries()?.iter().map(|entry| normalised(&entry.key)));
    let by_folder = KINDS.iter().find(|(_, own, _)| own.is_some_and(|own| folder.eq_ignore_ascii_case(own)));
    let by_keys = || KINDS.iter().find(|(_, _, own)| keys.iter().any(|key| own.contains(&key.as_str())));
    Ok(by_folder.or_else(by_keys).map_or(Kind::Workflow, |(kind, ..)| *kind))
}

/// Whoever runs a workflow may still give it hosts and values, and a rule would give it an event.
fn check_workflow(path: &Path, root: &Node) -> Result<Checked> {
    let read = |event| workflow::read(root, Given::Texts(&[], &[]), Some("all"), Purpose::Check { event });
    let (reader, note) = match read(false) {
        Ok(reader) => (reader, None),
        Err(_) => (read(true)?, Some("it reads `event`, so only a rule can start it".to_owned())),
    };
    let (workflow, files) = reader.finish();
    let warnings = note.into_iter().chain(workflow.warnings()).collect();
    let name = if workflow.name.is_empty() { default_name(path) } else { workflow.name };
    Ok(Checked { kind: "workflow", name, warnings, paths: files.paths() })
}
