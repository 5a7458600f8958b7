//! Reads a `playbook` step.

use std::fs;

use leasehand_types::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_types::template::is_template;
use leasehand_types::{Action, Playbook, Step, secret};

use super::action::{exclude_patterns, unreadable};
use super::draft::{Kind, Local, stand_in};
use super::fields::Fields;
use super::place::quote;
use super::site::Site;
use super::yaml::Node;
use crate::Result;

/// The keys of a step that make no sense beside `playbook`. As defaults from outside the step they are passed over.
const NOT_BESIDE: [&str; 6] = ["hosts", "delegate", "any", "loop", "cwd", "stdin"];
/// A project is often a checkout, whose history is no part of it.
const DEFAULT_EXCLUDES: [&str; 1] = [".git"];

impl Site<'_> {
    /// `beside` are the keys of the step itself.
    pub fn read_playbook(&self, fields: &Fields<'_>, beside: &Fields<'_>, step: &mut Step) -> Result<Option<Local>> {
        if let Some((key, node)) = NOT_BESIDE.into_iter().find_map(|key| Some((key, beside.get(key)?))) {
            return Err(node.fault(format_args!(
                "a playbook runs once for each batch, in its project on its `runner`, so its step takes no `{key}`"
            )));
        } else if !step.hosts.is_empty() || !step.delegate.is_empty() {
            return Err(fields.node.fault("a playbook is for its stage's hosts, so its `use` cannot name others"));
        }
        (step.any, step.cwd, step.stdin) = Default::default();
        step.hosts = self.target(fields.require("runner", "pool=ops")?)?;
        if let Some(node) = fields.get("vault_password_secret") {
            node.blame(secret::check_entry(Playbook::VAULT_PASSWORD, node.word()?))?;
            step.secrets.insert(Playbook::VAULT_PASSWORD.to_owned(), node.word()?.to_owned());
        }

        let late = |node: &Node| self.late(node, node.word()?);
        let mut playbook = Playbook::default();
        let FieldsMut::<Playbook> { project, artifact, file, inventory, vars, tags, check, diff } =
            playbook.fields_mut();
        *file = late(fields.require("file", "site.yml")?)?;
        fields.set("inventory", inventory, late)?;
        fields.set("tags", tags, |node| node.one_or_many().iter().map(late).collect())?;
        fields.set("check", check, Node::flag)?;
        fields.set("diff", diff, Node::flag)?;
        for entry in fields.read("vars", Node::entries)?.unwrap_or_default() {
            vars.insert(entry.key.to_string(), entry.node.json(&|node, text| self.late(node, text))?.to_string());
        }
        let local = match fields.get("artifact") {
            Some(name) => {
                if let Some(node) = fields.get("project").or(fields.get("exclude")) {
                    return Err(node.fault("this is for a local project, and the playbook has an `artifact` instead"));
                }
                *artifact = self.artifact_name(name)?;
                None
            }
            None => {
                *project = Some(stand_in().tree);
                Some(self.local_project(fields, step, [("file", file), ("inventory", inventory)])?)
            }
        };
        step.action = Action::Playbook(Box::new(playbook));
        Ok(local)
    }

    /// `members` are keys with the paths that they name in the project.
    fn local_project(&self, fields: &Fields<'_>, step: &Step, members: [(&str, &str); 2]) -> Result<Local> {
        let node = fields.require("project", "ansible/")?;
        let paths = self.local_paths(node, step)?;
        for folder in &paths {
            node.blame(fs::read_dir(folder).map_err(|cause| unreadable(folder, &cause)))?;
            for (key, path) in members.into_iter().filter(|(_, path)| !is_template(path)) {
                if let Some(node) = fields.get(key).filter(|_| !folder.join(path).exists()) {
                    return Err(
                        node.fault(format_args!("the project has no {}; this is relative to `project`", quote(path)))
                    );
                }
            }
        }
        let excludes = fields.read("exclude", exclude_patterns)?;
        Ok(self.local(paths, Kind::Project(excludes.unwrap_or_else(|| DEFAULT_EXCLUDES.map(Into::into).into()))))
    }
}
