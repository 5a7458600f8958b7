//! Reads a step: its loop, where it runs, and the settings of its jobs.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use leasehand_types::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_types::expansion::Growth;
use leasehand_types::limits::{MAX_ITEMS, MAX_RETRIES};
use leasehand_types::secret;
use leasehand_types::syntax::parse_size;
use leasehand_types::template::is_template;
use leasehand_types::{Action, Content, HostName, Lock, Phase, Step, Timestamp, Workflow};
use serde_json::Value as Json;

use super::action::check_readable;
use super::draft::{Kind, Local, stand_in};
use super::fields::Fields;
use super::include::has_template;
use super::keys;
use super::list::{Defaults, Enclosing};
use super::place::quote;
use super::site::Site;
use super::value::boolean;
use super::yaml::{Node, Value};
use crate::Result;

const DELEGATE_ALONE: &str = "`delegate` goes with neither `hosts` nor `any`";

impl Site<'_> {
    /// Reads where a step runs and the settings of its jobs, from the outermost defaults to its own keys.
    pub fn read_settings(
        &self,
        fields: &Fields<'_>,
        inherited: &[(Site<'_>, &Defaults<'_>)],
        phase: Phase,
        step: &mut Step,
    ) -> Result<()> {
        if fields.get("wait").is_some() {
            return read_wait_settings(fields, inherited, step);
        } else if fields.get("approve").is_some() {
            // It runs nothing, and a default such as `ignore_errors` must not let a run go on without its approval.
            return Ok(());
        }
        for (site, Defaults { fields, kind, file: _ }) in inherited {
            if let Enclosing::Use(_) = kind {
                site.read_placement(fields, step)?;
            }
            site.read_job_settings(fields, step)?;
            // A rescue runs where its host failed, and a rollback on each host that was touched, whichever those were.
            step.any &= !matches!(kind, Enclosing::Stages) && !matches!(phase, Phase::Rescue | Phase::Rollback);
            // A rollback that failed must not pass for done unless its own step says so.
            step.ignore_errors &= phase != Phase::Rollback;
        }
        self.read_placement(fields, step)?;
        step.any &= step.delegate.is_empty();
        self.read_job_settings(fields, step)?;
        match fields.get("delegate").filter(|_| step.any) {
            Some(node) => Err(node.fault(DELEGATE_ALONE)),
            None => Ok(()),
        }
    }

    /// Reads the action, and checks the step as a whole.
    pub fn read_job(&self, fields: &Fields<'_>, step: &mut Step) -> Result<Option<Local>> {
        let local = self.read_action(fields, step)?;
        if let Action::Sync(_) | Action::Save(_) = step.action {
            step.stdin = None;
            // The workflow's own are for the steps that run a program.
            step.secrets.clear();
            if let Some(node) = fields.get("secrets") {
                return Err(node.fault(match step.action {
                    Action::Sync(_) => "a sync takes no secrets; let a `shell` step write the file from a variable",
                    _ => "a save takes no secrets",
                }));
            }
        }
        fields.node.blame(probe(step).admit(Timestamp::default())).map(|()| local)
    }

    /// The local file that is the step's standard input, if the innermost `stdin` names one.
    pub fn stdin_file(
        &self,
        fields: &Fields<'_>,
        inherited: &[(Site<'_>, &Defaults<'_>)],
        step: &Step,
    ) -> Result<Option<Local>> {
        let mut holders = inherited.iter().map(|(_, defaults)| defaults.fields).rev();
        let node = fields.get("stdin").or_else(|| holders.find_map(|fields| fields.get("stdin")));
        let Some(node) = node.filter(|node| step.stdin.is_some() && matches!(node.value, Value::Map(_))) else {
            return Ok(None);
        };
        let file = Fields::new(node, keys::STDIN)?.require("file", "dump.sql")?;
        let path = file.place.resolve(file.word()?);
        file.blame(check_readable(&path))?;
        Ok(Some(self.local(vec![path], Kind::Stdin)))
    }

    /// Either key replaces what a `use` step has said with the other.
    fn read_placement(&self, fields: &Fields<'_>, step: &mut Step) -> Result<()> {
        let hosts = fields.read("hosts", |node| self.target(node))?;
        let delegate = fields.read("delegate", |node| match hosts {
            Some(_) => Err(node.fault(DELEGATE_ALONE)),
            None => self.early(node, node.word()?, str::parse::<HostName>),
        })?;
        if hosts.is_some() || delegate.is_some() {
            (step.hosts, step.delegate) = (hosts.unwrap_or_default(), delegate.unwrap_or_default());
        }
        Ok(())
    }

    pub fn read_loop(&self, node: &Node, step: &mut Step) -> Result<()> {
        let known = &self.file.known;
        let items = if let Value::Scalar { .. } = node.value {
            step.items_from = node.blame(self.translate(node.word()?, true))?;
            node.blame(self.scope().check_condition(&step.items_from))?;
            let paths = known.meter().check_condition(&step.items_from, &["inputs"]);
            if !paths.is_ok_and(|paths| self.first_open(&paths).is_none()) {
                return Ok(());
            }
            node.blame(known.evaluate(&step.items_from))?
        } else {
            node.list()?;
            // A list that reads an input with no value becomes an expression, for the controller to evaluate.
            if !self.open.is_empty() && has_template(node) {
                let list = self.argument(node)?;
                if list.known().is_none() {
                    step.items_from = list.operand();
                    return node.blame(self.scope().check_condition(&step.items_from));
                }
            }
            let rendered = RefCell::new(Growth::default());
            node.json(&|node, text| {
                let text = self.late(node, text)?;
                if !self.is_known(&text) {
                    return Err(
                        node.fault("a list cannot use `event`; write an expression, as in loop: event.data.disks")
                    );
                }
                let item = node.blame(known.render(&text))?;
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

    /// Reads the keys that a step shares with what encloses it, over what `step` has.
    fn read_job_settings(&self, fields: &Fields<'_>, step: &mut Step) -> Result<()> {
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
            ignore_errors,
            until,
            max_output,
            locks,
            cwd,
            user,
            stdin,
            env,
            secrets,
            // Only a step has these, and they are read elsewhere.
            id: _,
            items: _,
            items_from: _,
            hosts: _,
            delegate: _,
            when: _,
            action: _,
            // No file sets this.
            requires: _,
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
        fields.set("until", until, Node::limit)?;
        // These are two ways to repeat a job, so either replaces a default for the other.
        match (fields.get("until").filter(|_| until.is_some()), fields.get("retries").filter(|_| *retries > 0)) {
            (Some(node), Some(_)) => return Err(node.fault("`until` repeats a job in place of `retries`; give one")),
            (Some(_), None) => *retries = 0,
            (None, Some(_)) => *until = None,
            (None, None) => {}
        }
        fields.set("ignore_errors", ignore_errors, Node::flag)?;
        fields.set("retry_lost", retry_lost, Node::flag)?;
        fields.set("any", any, Node::flag)?;
        fields.set("continue_on_error", continue_on_error, Node::flag)?;
        fields.set("max_output", max_output, |node| node.blame(parse_size(node.word()?)).map(Some))?;
        fields.set("lock", locks, |node| node.one_or_many().iter().map(|node| self.lock(node)).collect())?;
        // `cwd: ~` is null to YAML, and is refused as such, because no shell would expand it.
        fields.set("cwd", cwd, |node| self.late(node, node.word()?))?;
        fields.set("user", user, |node| self.late(node, node.word()?))?;
        fields.set("stdin", stdin, |node| match node.value {
            // This stands in for a file until that is read.
            Value::Map(_) => Ok(Some(Content::Inline(Default::default()))),
            _ => Ok(Some(Content::Inline(self.late(node, node.text()?)?.into()))),
        })?;
        for entry in fields.read("env", Node::entries)?.unwrap_or_default() {
            if entry.key.is_empty() || entry.key.contains(['=', '\0']) {
                let name = quote(&entry.key);
                return Err(entry
                    .place
                    .fault(format_args!("{name} cannot name a variable; write env: {{NAME: value}}")));
            }
            let text = if let Value::Empty = entry.node.value { "" } else { entry.node.text()? };
            env.insert(entry.key.to_string(), self.late(&entry.node, text)?);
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

/// A wait runs nothing, so of all the settings only those about its failure apply.
fn read_wait_settings(fields: &Fields<'_>, inherited: &[(Site<'_>, &Defaults<'_>)], step: &mut Step) -> Result<()> {
    for fields in inherited.iter().map(|(_, defaults)| defaults.fields).chain([fields]) {
        fields.set("ignore_errors", &mut step.ignore_errors, Node::flag)?;
        fields.set("continue_on_error", &mut step.continue_on_error, Node::flag)?;
    }
    Ok(())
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

/// The step alone, without what needs other steps, or cannot be judged before it is expanded.
fn probe(step: &Step) -> Workflow {
    let mut step = step.clone();
    (step.hosts, step.delegate) = Default::default();
    step.locks.retain(|lock| !is_template(&lock.name));
    match &mut step.action {
        Action::Sync(sync) => (sync.artifact, sync.sources) = (String::new(), vec![stand_in()]),
        Action::Playbook(playbook) => {
            (playbook.artifact, playbook.project) = (String::new(), Some(stand_in().tree));
            step.hosts = "all".to_owned();
        }
        Action::Wait(wait) if is_template(&wait.event) => wait.event = "any".to_owned(),
        _ => {}
    }
    let mut workflow = Workflow::new("all", step);
    workflow.templates = true;
    workflow
}
