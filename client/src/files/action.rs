//! Reads what a step does, and finds the local files that it names.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use leasehand_tree::sync::scan;
use leasehand_tree::{Excludes, Links};
use leasehand_types::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_types::expansion::Scope;
use leasehand_types::limits::MAX_SCRIPT_BYTES;
use leasehand_types::syntax::{TagPattern, check_name, format_size};
use leasehand_types::{Action, FileSync, Save, Script, Step, WaitFor, template};

use super::draft::{Kind, Local, stand_in};
use super::fields::Fields;
use super::keys::{self, ACTION_KINDS, ACTIONS, ActionKind};
use super::place::quote;
use super::runbook::approvers;
use super::site::Site;
use super::trigger::sources;
use super::yaml::{Node, Value};
use crate::Result;

impl Site<'_> {
    pub fn read_action(&self, fields: &Fields<'_>, step: &mut Step) -> Result<Option<Local>> {
        let mut actions = ACTION_KINDS.iter().filter_map(|&(key, kind)| Some((key, kind, fields.get(key)?)));
        let none = || {
            let actions = ACTIONS.join(", ");
            fields.node.fault(format_args!("a step needs one of {actions} or use, as in run: [uptime]"))
        };
        let (key, kind, node) = actions.next().ok_or_else(none)?;
        if let Some((other, _, node)) = actions.next() {
            return Err(node.fault(format_args!("this step has both `{key}` and `{other}`; start each step with `- `")));
        }
        if let Some(args) = fields.get("args").filter(|_| kind != ActionKind::Script) {
            return Err(args.fault("`args` goes only with `script`; `run` takes a list, as in run: [ls, -l]"));
        }
        match kind {
            ActionKind::Exec => step.action = Action::Exec(self.command(node)?),
            ActionKind::Shell => {
                node.word()?;
                node.blame(Scope::check_shell(node.text()?))?;
                step.action = Action::Shell(node.text()?.to_owned());
            }
            ActionKind::Script => return self.read_script(node, fields.get("args"), step).map(Some),
            ActionKind::Sync => return self.read_sync(&Fields::new(node, keys::SYNC)?, step),
            ActionKind::Save => step.action = Action::Save(self.save(&Fields::new(node, keys::SAVE)?)?),
            ActionKind::Wait => step.action = Action::Wait(self.wait(node, fields)?),
            ActionKind::Approve => {
                fields.only(keys::BESIDE_APPROVE, |key| match key {
                    "timeout" => {
                        "its `timeout` goes under `approve`, as in approve: {by: group/sre, timeout: 4h}".into()
                    }
                    _ => format!("`approve` runs on no host, and nothing goes on without it, so it takes no `{key}`"),
                })?;
                step.action = Action::Approve(approvers(node)?);
            }
            ActionKind::Reboot => self.read_reboot(node, step)?,
            ActionKind::Playbook => return self.read_playbook(&Fields::new(node, keys::PLAYBOOK)?, fields, step),
        }
        Ok(None)
    }

    fn command(&self, node: &Node) -> Result<Vec<String>> {
        if let Value::Scalar { text, .. } = &node.value {
            // Spaces inside `{{ }}` do not part words.
            let mut outside = text.trim().split("{{").map(|part| part.rsplit("}}").next().unwrap_or(part));
            if outside.any(|part| part.contains(char::is_whitespace)) {
                return Err(node.fault(
                    "this runs with no shell, so it takes a list, as in [systemctl, restart, app]; \
                     for a command line, use `shell`",
                ));
            }
            return Ok(vec![self.late(node, node.word()?)?]);
        }
        if node.list()?.is_empty() {
            return Err(node.fault("the command is empty; write it as in [systemctl, restart, app]"));
        }
        self.words(node.list()?)
    }

    fn words(&self, nodes: &[Node]) -> Result<Vec<String>> {
        nodes.iter().map(|node| self.late(node, node.text()?)).collect()
    }

    fn read_script(&self, node: &Node, args: Option<&Node>, step: &mut Step) -> Result<Local> {
        let empty = || node.fault("`script` needs a path, as in script: [deploy.sh, --fast]");
        let (path, own) = node.one_or_many().split_first().ok_or_else(empty)?;
        if let Some(args) = args.filter(|_| !own.is_empty()) {
            return Err(args.fault("the script has arguments in its list too; give them in one place"));
        }
        let mut script = Script::default();
        script.args = self.words(args.map_or(Ok(own), Node::list)?)?;
        let paths = self.local_paths(path, step)?;
        paths.iter().try_for_each(|file| path.blame(check_script(file)))?;
        step.action = Action::Script(script);
        Ok(self.local(paths, Kind::Script))
    }

    fn read_sync(&self, fields: &Fields<'_>, step: &mut Step) -> Result<Option<Local>> {
        let late = |node: &Node| self.late(node, node.word()?);
        let mut sync = FileSync::default();
        let FieldsMut::<FileSync> {
            sources,
            artifact,
            dest,
            owner,
            group,
            mode,
            delete,
            excludes,
            dry_run,
            diff,
            keep_modes,
            in_place,
            follow_unsafe_links,
            checksum,
            secret_digests: _,
        } = sync.fields_mut();
        *dest = late(fields.require("dest", "/etc/app.conf")?)?;
        fields.set("owner", owner, late)?;
        fields.set("group", group, late)?;
        fields.set("delete", delete, Node::flag)?;
        fields.set("dry_run", dry_run, Node::flag)?;
        fields.set("diff", diff, Node::flag)?;
        fields.set("keep_modes", keep_modes, Node::flag)?;
        fields.set("in_place", in_place, Node::flag)?;
        fields.set("follow_unsafe_links", follow_unsafe_links, Node::flag)?;
        fields.set("checksum", checksum, Node::flag)?;
        fields.set("exclude", excludes, exclude_patterns)?;
        *mode = fields.read("mode", octal_mode)?;
        let template = fields.read("template", Node::flag)?.unwrap_or(false);
        if let Some(name) = fields.get("artifact") {
            if let Some(src) = fields.get("src") {
                return Err(src.fault("a sync sends either a local `src` or an `artifact`; give one of the two"));
            }
            if let Some(node) = fields.get("template").filter(|_| template) {
                return Err(node.fault("an artifact comes from a host, so it is never a template"));
            }
            *artifact = self.artifact_name(name)?;
            step.action = Action::Sync(sync);
            return Ok(None);
        }
        let src = fields.require("src", "files/app.conf")?;
        let paths = self.local_paths(src, step)?;
        for path in &paths {
            src.blame(fs::metadata(path).map_err(|cause| unreadable(path, &cause)))?;
            if template {
                for (name, text) in src
                    .blame(scan(path, Links::on_client(*follow_unsafe_links), excludes, true, &mut Default::default()))?
                    .templates
                {
                    let file = if path.is_dir() { path.join(name) } else { path.clone() };
                    let fault = |fault: String| src.fault(format_args!("template {}: {fault}", file.display()));
                    let text = self.translate(&text, false).map_err(fault)?;
                    self.scope().check_text(&text).map_err(|refusal| fault(refusal.to_string()))?;
                }
            }
        }
        *sources = vec![stand_in()];
        step.action = Action::Sync(sync);
        let names = self.file.names.as_ref().filter(|_| template).cloned();
        Ok(Some(self.local(paths, Kind::Sync { template, names })))
    }

    fn save(&self, fields: &Fields<'_>) -> Result<Save> {
        let mut save = Save::default();
        let FieldsMut::<Save> { name, src, excludes, follow_unsafe_links } = save.fields_mut();
        *name = self.artifact_name(fields.require("name", "app")?)?;
        let node = fields.require("src", "/srv/build/dist")?;
        *src = self.late(node, node.word()?)?;
        fields.set("exclude", excludes, exclude_patterns)?;
        fields.set("follow_unsafe_links", follow_unsafe_links, Node::flag)?;
        Ok(save)
    }

    pub fn artifact_name(&self, node: &Node) -> Result<String> {
        // A check that lacks an input's value needs only the same name for the same template.
        let written = node.word()?;
        let name = self.name(node)?.unwrap_or_else(|| written.replace(|c: char| !c.is_ascii_alphanumeric(), ""));
        node.blame(check_name("artifact", &name)).map(|()| name)
    }

    fn wait(&self, node: &Node, step: &Fields<'_>) -> Result<WaitFor> {
        step.only(keys::BESIDE_WAIT, |key| match key {
            "timeout" => "a wait's `timeout` goes under it, as in wait: {event: deploy/done, timeout: 1h}".to_owned(),
            _ => format!("a wait comes once for each batch and runs on no host, so it takes no `{key}`"),
        })?;
        let span = |node: &Node| match node.duration()? {
            Duration::ZERO => Err(node.fault("this must be more than zero, such as `30s`")),
            span => Ok(span),
        };
        let mut wait = WaitFor::default();
        let FieldsMut::<WaitFor> { duration, event, when, from } = wait.fields_mut();
        if !matches!(node.value, Value::Map(_)) {
            *duration = span(node)?;
            return Ok(wait);
        }
        let fields = Fields::new(node, keys::WAIT)?;
        let tag = fields.require("event", "deploy/done; for a time alone, write wait: 5m")?;
        *event = self.late(tag, tag.word()?)?;
        if self.is_known(event) {
            tag.blame(tag.blame(self.file.known.render(event))?.parse::<TagPattern>())?;
        }
        *duration = span(fields.require("timeout", "1h")?)?;
        fields.set("when", when, |node| {
            let when = self.wait_condition(node)?;
            node.blame(self.scope().check_wait_when(&when)).map(|()| when)
        })?;
        fields.set("from", from, sources)?;
        Ok(wait)
    }

    pub fn local(&self, paths: Vec<PathBuf>, kind: Kind) -> Local {
        Local { step: self.step.unwrap_or_default(), paths, kind }
    }

    fn read_reboot(&self, node: &Node, step: &mut Step) -> Result<()> {
        let mut command = Vec::new();
        if let Value::Map(_) = node.value {
            let fields = Fields::new(node, keys::REBOOT)?;
            fields.set("command", &mut command, |node| self.command(node))?;
            fields.set("timeout", &mut step.timeout, |node| {
                node.limit()?.map(Some).ok_or_else(|| node.fault("a reboot needs a limit, such as `30m`"))
            })?;
        } else if !node.flag().unwrap_or(false) {
            return Err(node.fault(
                "write `reboot: true`, or reboot: {command: [shutdown, -r, now], timeout: 20m}; `when` makes it conditional",
            ));
        }
        step.action = Action::Reboot(command);
        Ok(())
    }

    /// One path, or one for each loop item if it depends on that.
    pub fn local_paths(&self, node: &Node, step: &Step) -> Result<Vec<PathBuf>> {
        let text = self.late(node, node.word()?)?;
        let frozen =
            "a local path is frozen at submission, so it can use only `inputs`, and `item` of a loop without `event`";
        let meter = self.file.known.meter();
        let mut used = meter.check(&text, &["inputs", "item"]).map_err(|_| node.fault(frozen))?;
        let reads_item = used.iter().any(|path| path.split('.').next() == Some("item"));
        if reads_item && !step.items_from.is_empty() {
            used.extend(meter.check_condition(&step.items_from, &["inputs"]).map_err(|_| node.fault(frozen))?);
        }
        if self.lacks_value(node, &used, "a local path")? {
            return Ok(Vec::new());
        }
        let contexts = match reads_item {
            false => vec![self.file.known.clone()],
            true => step.items.iter().map(|item| self.file.known.clone().with_json("item", item)).collect(),
        };
        let path = |context: &template::Context| match node.blame(context.render(&text))? {
            // It would mean the whole directory of the workflow.
            path if path.trim().is_empty() => Err(node.fault("the template gives no path")),
            path => Ok(node.place.resolve(&path)),
        };
        contexts.iter().map(path).collect()
    }
}

pub fn exclude_patterns(node: &Node) -> Result<Vec<String>> {
    let pattern = |node: &Node| {
        let pattern = node.word()?.to_owned();
        node.blame(Excludes::new([&pattern])).map(|_| pattern)
    };
    node.one_or_many().iter().map(pattern).collect()
}

fn octal_mode(node: &Node) -> Result<u32> {
    let word = node.word()?;
    let mode = u32::from_str_radix(word.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| node.fault(format_args!("the mode {} is not octal, such as \"0644\"", quote(word))))
}

fn check_script(path: &Path) -> Result<(), String> {
    check_readable(path).map_err(|problem| {
        let spaced = path.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b' '));
        let hint = if spaced { "; arguments go in a list, as in script: [deploy.sh, --fast]" } else { "" };
        problem + hint
    })?;
    if fs::metadata(path).is_ok_and(|file| file.len() > MAX_SCRIPT_BYTES) {
        return Err(format!(
            "a script may have {}; sync a larger program, and run that",
            format_size(MAX_SCRIPT_BYTES)
        ));
    }
    Ok(())
}

pub fn check_readable(path: &Path) -> Result<(), String> {
    File::open(path).and_then(|mut file| file.read(&mut [0])).map(drop).map_err(|cause| unreadable(path, &cause))
}

pub fn unreadable(path: &Path, cause: &std::io::Error) -> String {
    format!("cannot read {}: {cause}; local paths are relative to this file", quote(&path.display().to_string()))
}
