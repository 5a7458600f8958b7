//! Reads a step: its id and loop, where and whether it runs, and the settings of its jobs.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use leasehand_model::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_model::expansion::Growth;
use leasehand_model::limits::{MAX_ITEMS, MAX_RETRIES};
use leasehand_model::secret;
use leasehand_model::syntax::{check_name, parse_size};
use leasehand_model::template::is_template;
use leasehand_model::{Action, Content, HostName, Lock, Step, Timestamp, Workflow};
use serde_json::Value as Json;

use super::draft::Local;
use super::fields::Fields;
use super::place::quote;
use super::value::boolean;
use super::workflow::Reader;
use super::yaml::{Node, Value};
use crate::Result;

impl Reader {
    /// The parts of a step that decide what its texts, and later ones, may refer to.
    pub fn step_head(&self, fields: &Fields<'_>) -> Result<Step> {
        let mut step = Step::default();
        if let Some(node) = fields.get("id") {
            step.id = node.word()?.to_owned();
            node.blame(check_name("step", &step.id))?;
            let taken = |(index, other): (usize, &Step)| {
                other.id == step.id || (other.id.is_empty() && step.id == format!("step-{}", index + 1))
            };
            if let Some(index) = self.workflow.all_steps().enumerate().position(taken) {
                return Err(node.fault(format_args!("step {} already has the id `{}`", index + 1, step.id)));
            }
        }
        fields.read("loop", |node| self.read_loop(node, &mut step))?;
        Ok(step)
    }

    pub fn step(
        &self,
        mut step: Step,
        index: usize,
        fields: &Fields<'_>,
        top: &Fields<'_>,
    ) -> Result<(Step, Option<Local>)> {
        self.read_settings(top, index, &mut step)?;
        fields.set("hosts", &mut step.hosts, |node| self.target(node))?;
        fields.set("delegate", &mut step.delegate, |node| self.early(node, node.word()?, str::parse::<HostName>))?;
        step.any &= step.delegate.is_empty();
        self.read_settings(fields, index, &mut step)?;
        if let Some(node) = fields.get("delegate").filter(|_| step.any || !step.hosts.is_empty()) {
            return Err(node.fault("`delegate` goes with neither `hosts` nor `any`"));
        }
        fields.set("when", &mut step.when, |node| {
            let when = condition(node)?;
            node.blame(self.scope(Some(index)).check_when(&when, step.any)).map(|()| when)
        })?;
        let local = self.read_action(fields, index, &mut step)?;
        if let Action::Sync(_) = step.action {
            step.stdin = None;
            // The workflow's own are for the steps that run a program.
            step.secrets.clear();
            if let Some(node) = fields.get("secrets") {
                return Err(node.fault("a sync takes no secrets; let a `shell` step write the file from a variable"));
            }
        }
        fields.node.blame(probe(&step).admit(Timestamp::default()))?;
        Ok((step, local))
    }

    /// Checks a text that is expanded for each job.
    pub fn late(&self, node: &Node, text: &str, index: usize) -> Result<String> {
        node.blame(self.scope(Some(index)).check_text(text)).map(|()| text.to_owned())
    }

    fn read_loop(&self, node: &Node, step: &mut Step) -> Result<()> {
        let items = if let Value::Scalar { .. } = node.value {
            step.items_from = node.word()?.to_owned();
            node.blame(self.scope(None).check_condition(&step.items_from))?;
            if self.known.meter().check_condition(&step.items_from, &["inputs"]).is_err() {
                return Ok(());
            }
            node.blame(self.known.evaluate(&step.items_from))?
        } else {
            node.list()?;
            let rendered = RefCell::new(Growth::default());
            node.json(&|node, text| {
                if self.known.meter().check(text, &["inputs"]).is_err() && self.scope(None).check_text(text).is_ok() {
                    return Err(
                        node.fault("a list cannot use `event`; write an expression, as in loop: event.data.disks")
                    );
                }
                node.blame(self.scope(None).check_text(text))?;
                let item = node.blame(self.known.render(text))?;
                node.blame(rendered.borrow_mut().add(item.len())).map(|()| item)
            })?
        };
        let Json::Array(items) = items else {
            let found = quote(&items.to_string());
            return Err(
                node.fault(format_args!("`loop` needs a list, and this gives {found}; an input can have `type: list`"))
            );
        };
        if items.len() > MAX_ITEMS {
            return Err(node.fault(format_args!("this loop has {} items, and the limit is {MAX_ITEMS}", items.len())));
        }
        // No items would mean no loop. The controller skips a step whose expression gives none.
        step.items_from = if items.is_empty() { "[]".to_owned() } else { String::new() };
        step.items = node.blame(Growth::default().items(&items))?;
        Ok(())
    }

    /// Reads the keys that a step and the top of a workflow share, over what `step` has.
    fn read_settings(&self, fields: &Fields<'_>, index: usize, step: &mut Step) -> Result<()> {
        let FieldsMut::<Step> {
            timeout,
            lost_after,
            grace,
            retry_delay,
            retry_max_delay,
            retries,
            retry_lost,
            any,
            continue_on_error,
            max_output,
            locks,
            cwd,
            user,
            stdin,
            env,
            secrets,
            // Only a step has these, and `step_head` and `step` read them.
            id: _,
            items: _,
            items_from: _,
            hosts: _,
            delegate: _,
            when: _,
            action: _,
            // No file sets this.
            requires: _,
            ignore_errors: _,
            until: _,
        } = step.fields_mut();
        let duration = |node: &Node| node.duration().map(Some);
        fields.set("timeout", timeout, Node::limit)?;
        fields.set("lost_after", lost_after, duration)?;
        fields.set("grace", grace, duration)?;
        fields.set("retry_delay", retry_delay, duration)?;
        fields.set("retry_max_delay", retry_max_delay, duration)?;
        fields.set("retries", retries, |node| match node.whole()? {
            retries @ ..=MAX_RETRIES => Ok(retries),
            _ => Err(node.fault(format_args!("a job may have {MAX_RETRIES} retries"))),
        })?;
        fields.set("retry_lost", retry_lost, Node::flag)?;
        fields.set("any", any, Node::flag)?;
        fields.set("continue_on_error", continue_on_error, Node::flag)?;
        fields.set("max_output", max_output, |node| node.blame(parse_size(node.word()?)).map(Some))?;
        fields.set("lock", locks, |node| node.one_or_many().iter().map(|node| self.lock(node)).collect())?;
        // `cwd: ~` is null to YAML, and is refused as such, because no shell would expand it.
        fields.set("cwd", cwd, |node| self.late(node, node.word()?, index))?;
        fields.set("user", user, |node| self.late(node, node.word()?, index))?;
        fields.set("stdin", stdin, |node| Ok(Some(Content::Inline(self.late(node, node.text()?, index)?.into()))))?;
        for entry in fields.read("env", Node::entries)?.unwrap_or_default() {
            if entry.key.is_empty() || entry.key.contains(['=', '\0']) {
                let name = quote(&entry.key);
                return Err(entry
                    .place
                    .fault(format_args!("{name} cannot name a variable; write env: {{NAME: value}}")));
            }
            let text = if let Value::Empty = entry.node.value { "" } else { entry.node.text()? };
            env.insert(entry.key.to_string(), self.late(&entry.node, text, index)?);
            secrets.remove(&*entry.key);
        }
        read_secrets(fields, env, secrets)
    }

    fn lock(&self, node: &Node) -> Result<Lock> {
        let text = node.word()?;
        // A colon inside a template is not the one before the limit.
        let (name, limit) = text.rsplit_once(':').filter(|(_, limit)| !limit.contains('}')).unwrap_or((text, "1"));
        let name = self.early(node, name.trim(), |name| format!("{name}:{limit}").parse::<Lock>())?;
        let limit = limit.trim().parse().map_err(|_| node.fault("a lock's limit is a plain number, as in `repo:3`"))?;
        Ok(Lock::new(name, limit))
    }
}

/// A step's own entry for a variable replaces the workflow's, whether that is a value or a secret.
fn read_secrets(
    fields: &Fields<'_>,
    env: &mut BTreeMap<String, String>,
    secrets: &mut BTreeMap<String, String>,
) -> Result<()> {
    let plain = fields.read("env", Node::entries)?.unwrap_or_default();
    let plain: HashSet<_> = plain.iter().map(|entry| &entry.key).collect();
    for entry in fields.read("secrets", Node::entries)?.unwrap_or_default() {
        let name = entry.node.word()?;
        entry.node.blame(secret::check_entry(&entry.key, name))?;
        if plain.contains(&entry.key) {
            return Err(entry.place.fault(format_args!("{} is in both `env` and `secrets`", quote(&entry.key))));
        }
        env.remove(&*entry.key);
        secrets.insert(entry.key.to_string(), name.to_owned());
    }
    Ok(())
}

/// A `when`, with YAML's booleans as templates write them.
pub fn condition(node: &Node) -> Result<String> {
    let word = node.word()?;
    Ok(boolean(word).map_or_else(|| word.to_owned(), |flag| flag.to_string()))
}

/// The step alone, without the texts that cannot be judged before they are expanded.
fn probe(step: &Step) -> Workflow {
    let mut step = step.clone();
    (step.hosts, step.delegate) = Default::default();
    step.locks.retain(|lock| !is_template(&lock.name));
    let mut workflow = Workflow::new("all", step);
    workflow.templates = true;
    workflow
}
