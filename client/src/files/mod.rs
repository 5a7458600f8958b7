//! Reads the files that define workflows, schedules, rules, runbooks, policies, budgets, notifiers and issuers.
//!
//! Loading checks the whole file without a controller, and gives a [`Draft`] that still names local scripts and sync
//! sources. [`Client::freeze`](crate::Client::freeze) uploads those, and gives the value to submit.
//!
//! ```no_run
//! use leasehand_client::Client;
//! use leasehand_client::files::{Overrides, load_workflow};
//!
//! # async fn example() -> leasehand_client::Result<()> {
//! let draft = load_workflow("release.yaml", &Overrides::default().input("version", "1.10"))?;
//! let client = Client::connect().await?;
//! println!("{} hosts", client.plan(draft.preview()).await?.hosts.len());
//! client.submit(client.freeze(draft).await?).await?;
//! # Ok(())
//! # }
//! ```
//!
//! A fault in a file is an [`Error::Invalid`](crate::Error::Invalid) whose text starts with `FILE:LINE:COLUMN:`.

mod action;
mod check;
mod declaration;
mod draft;
mod fields;
mod include;
mod inputs;
mod issuer;
mod keys;
mod list;
mod names;
mod notifier;
mod place;
mod playbook;
mod policy;
mod runbook;
mod site;
mod stage;
mod step;
mod trigger;
mod value;
mod workflow;
mod yaml;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use leasehand_types::{Budget, Issuer, Policy, Rule, Runbook, Schedule, Workflow};

#[doc(hidden)]
pub use self::check::{Checked, check};
pub use self::draft::Draft;
use self::inputs::Given;
pub use self::notifier::*;
use self::place::Text;
use self::workflow::Purpose;
use self::yaml::Node;
use crate::Result;

/// What the caller adds to a workflow file.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Overrides {
    inputs: Vec<(String, String)>,
    inputs_file: Option<PathBuf>,
    hosts: Option<String>,
}

impl Overrides {
    /// Gives a value to an input that the file declares. The text is read as that input's type.
    pub fn input(mut self, name: impl Into<String>, value: impl Into<String>) -> Overrides {
        self.inputs.push((name.into(), value.into()));
        self
    }

    /// Takes the values of inputs from a YAML or JSON map in a file. Those given with [`input`](Self::input) win.
    pub fn inputs_file(self, path: impl Into<PathBuf>) -> Overrides {
        Overrides { inputs_file: Some(path.into()), ..self }
    }

    /// Keeps only those of the file's hosts that also match this target. If the file names none, this is its target.
    /// In a file with stages it narrows every target, those of steps too.
    pub fn hosts(self, target: impl Into<String>) -> Overrides {
        Overrides { hosts: Some(target.into()), ..self }
    }
}

/// Reads and checks a workflow file. A workflow with no name gets that of its file.
pub fn load_workflow(path: impl AsRef<Path>, overrides: &Overrides) -> Result<Draft<Workflow>> {
    draft(&yaml::load(path.as_ref())?, overrides, default_name(path.as_ref()))
}

/// Reads and checks a workflow from a stream. Its local paths are relative to the current directory, and its faults are
/// in the file `<stdin>`.
pub fn read_workflow(input: impl Read, overrides: &Overrides) -> Result<Draft<Workflow>> {
    read_workflow_as(input, Path::new("<stdin>"), overrides)
}

/// The same, as if the text were in a file at this path.
#[doc(hidden)]
pub fn read_workflow_as(input: impl Read, path: &Path, overrides: &Overrides) -> Result<Draft<Workflow>> {
    draft(&yaml::parse(Text::read_from(Ok(input), path)?)?, overrides, String::new())
}

/// Reads and checks a schedule file, and the workflow file that it may name.
pub fn load_schedule(path: impl AsRef<Path>) -> Result<Draft<Schedule>> {
    trigger::schedule(&yaml::load(path.as_ref())?)
}

/// Reads and checks a rule file, and the workflow file that it may name.
pub fn load_rule(path: impl AsRef<Path>) -> Result<Draft<Rule>> {
    trigger::rule(&yaml::load(path.as_ref())?)
}

/// Reads and checks a runbook file, and the workflow file that it may name. The inputs that its callers give are in
/// [`Workflow::declared_inputs`], and have no values.
pub fn load_runbook(path: impl AsRef<Path>) -> Result<Draft<Runbook>> {
    runbook::read(&yaml::load(path.as_ref())?)
}

/// Reads and checks a policy file.
pub fn load_policy(path: impl AsRef<Path>) -> Result<Policy> {
    policy::policy(&yaml::load(path.as_ref())?)
}

/// Reads and checks an issuer file, and the keys and certificates that it may name.
pub fn load_issuer(path: impl AsRef<Path>) -> Result<Issuer> {
    issuer::read(&yaml::load(path.as_ref())?)
}

/// Reads and checks the file of a disruption budget.
pub fn load_budget(path: impl AsRef<Path>) -> Result<Budget> {
    policy::budget(&yaml::load(path.as_ref())?)
}

/// Reads a YAML or JSON map as the texts for [`Invocation::inputs`](crate::Invocation::inputs).
pub fn load_input_texts(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
    inputs::texts(yaml::load(path.as_ref())?.entries()?)
}

/// A workflow's name is a template, and a file's name must not become one.
fn default_name(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().replace('{', "")
}

fn draft(root: &Node, overrides: &Overrides, default_name: String) -> Result<Draft<Workflow>> {
    let file = overrides.inputs_file.as_deref().map(yaml::load).transpose()?;
    let given = Given::Texts(&overrides.inputs, file.as_ref().map(Node::entries).transpose()?.unwrap_or_default());
    let (mut workflow, files) = workflow::read(root, given, overrides.hosts.as_deref(), Purpose::Submission)?.finish();
    if workflow.name.is_empty() {
        workflow.name = default_name;
    }
    Ok(Draft::new(workflow, files, |workflow| workflow))
}
