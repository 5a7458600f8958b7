//! Turns the tree that shows a definition into the tree of its file.
//!
//! The two have the same keys for most fields, so a new field is exported as soon as it is shown. This changes the rest:
//! what a file names by a path, and what it spells in another way.

use leasehand_client::{Action, Content, FileSync, Input, InputKind, Script, Source, Step, Workflow};
use leasehand_model::expansion::escape;
use leasehand_model::syntax::cadence::dialect::as_written;
use leasehand_model::syntax::check_name;
use leasehand_model::template::substitute::literal;
use serde_json::Value;

use super::payload::Payloads;
use crate::commands::config::item::Item;
use crate::definition::{self, Node};
use crate::exit::Failure;
use crate::json::embedded;

/// The keys of a workflow or a step that only the SDK can set.
const SDK_ONLY: [&str; 5] = ["delay", "limit", "event", "fetch", "ssh"];

/// `item` must be in its normal form.
pub async fn of(item: &Item, payloads: &Payloads<'_>) -> Result<Node, Failure> {
    let mut tree = item.clone().into_tree();
    if let Item::Schedule(schedule) = item {
        tree.set("cron", Node::Text(as_written(&schedule.cron)));
    }
    if matches!(tree.get_mut("timeout"), Some(Node::Duration(limit)) if limit.is_zero()) {
        tree.set("timeout", Node::Text("none".into()));
    }
    let Some(workflow) = item.workflow() else { return Ok(tree) };
    let mut body = tree.take("workflow");
    check_keys(&mut body)?;
    body.take("templates");
    // Values go beside the workflow, where they may have any type, and where they are not a caller's to change.
    tree.set("inputs", body.take("inputs"));
    body.replace("declared_inputs", "inputs", declarations(workflow));
    for (index, (node, step)) in steps_in(&mut body).into_iter().zip(workflow.all_steps()).enumerate() {
        let has_id = check_name("step", &step.id).is_ok();
        let label = if has_id { format!("{}-{}", index + 1, step.id) } else { (index + 1).to_string() };
        rewrite_step(node, step, &label, payloads).await?;
    }
    tree.set("workflow", body);
    Ok(tree)
}

fn check_keys(node: &mut Node) -> Result<(), Failure> {
    if let Some(key) = SDK_ONLY.into_iter().find(|key| node.get_mut(key).is_some()) {
        return Err(Failure::invalid(format_args!("it has `{key}`, which only the SDK can set, and no file")));
    }
    match node.get_mut("requires") {
        Some(_) => Err(Failure::invalid("it uses a feature that this version does not know; upgrade this client")),
        None => Ok(()),
    }
}

/// A file declares every input, also those for which a stored workflow has only a value.
fn declarations(workflow: &Workflow) -> Node {
    let mut inputs = workflow.declared_inputs.clone();
    for name in workflow.inputs.keys().filter(|name| !workflow.declared_inputs.iter().any(|it| it.name == **name)) {
        let mut input = Input::default();
        input.name.clone_from(name);
        inputs.push(input);
    }
    let declare = |input: Input| {
        let (has_default, required) = (input.default.is_some(), input.required);
        let hides_type = input.kind == InputKind::Any && (has_default || input.min.is_some() || input.max.is_some());
        let (name, mut node) = definition::input(input);
        // Without these, a file would take the type from the default or the range, and require an input with no default.
        if hides_type {
            node.set("type", Node::Text(InputKind::Any.to_string()));
        }
        if !has_default {
            node.set("required", Node::Json(required.into()));
        }
        (name, node)
    };
    Node::Map(inputs.into_iter().map(declare).collect())
}

/// The steps of a workflow or a stage, in the order of [`Workflow::all_steps`].
fn steps_in(holder: &mut Node) -> Vec<&mut Node> {
    let Node::Fields(fields) = holder else { return Vec::new() };
    let mut steps = Vec::new();
    for (key, node) in fields {
        match (*key, node) {
            ("stages", Node::List(stages)) => steps.extend(stages.iter_mut().flat_map(steps_in)),
            ("steps" | "rescue" | "rollback" | "on_failure" | "always", Node::List(list)) => steps.extend(list),
            _ => {}
        }
    }
    steps
}

async fn rewrite_step(node: &mut Node, step: &Step, label: &str, payloads: &Payloads<'_>) -> Result<(), Failure> {
    check_keys(node)?;
    let items = Vec::from_iter(step.items.iter().map(|item| embedded(item)));
    if step.items_from.is_empty() {
        node.set("loop", Node::list(items.clone(), |item| Node::Json(escaped(item))));
    } else {
        node.take("loop");
        node.replace("loop_from", "loop", Node::Text(step.items_from.clone()));
    }
    let is_text = |stdin: &&Content| matches!(stdin, Content::Inline(bytes) if str::from_utf8(bytes).is_ok());
    if let Some(stdin) = step.stdin.as_ref().filter(|stdin| !is_text(stdin)) {
        let path = payloads.content(&format!("{label}.stdin"), stdin).await?;
        node.set("stdin", Node::fields([("file", Node::Text(path))]));
    }
    match &step.action {
        Action::Script(Script { content, per_item, args, .. }) => {
            let contents = if per_item.is_empty() { std::slice::from_ref(content) } else { per_item };
            let mut paths = Vec::new();
            for (index, content) in contents.iter().enumerate() {
                paths.push(payloads.content(&numbered(label, "script", index, contents.len()), content).await?);
            }
            let words = [path_for_item(paths, &items)].into_iter().chain(args.iter().cloned());
            node.set("script", Node::list(words.collect(), Node::Text));
        }
        Action::Sync(sync) => {
            let mut keys = node.take("sync");
            rewrite_sync(&mut keys, sync, &items, label, payloads).await?;
            node.insert(usize::from(!step.id.is_empty()), "sync", keys);
        }
        Action::Playbook(playbook) => {
            let mut keys = node.take("playbook");
            keys.take("manifest");
            if let Some(tree) = &playbook.project {
                let mut source = Source::default();
                source.tree = tree.clone();
                let (path, excludes) = payloads.source(&format!("{label}.project"), &source).await?;
                keys.insert(0, "project", Node::Text(escape(&path)));
                keys.set("exclude", Node::Json(excludes.into()));
            }
            keys.set("runner", node.take("hosts"));
            node.insert(usize::from(!step.id.is_empty()), "playbook", keys);
        }
        Action::Reboot(words) if !words.is_empty() => {
            node.set("reboot", Node::fields([("command", Node::list(words.clone(), Node::Text))]));
        }
        _ => {}
    }
    Ok(())
}

async fn rewrite_sync(
    node: &mut Node,
    sync: &FileSync,
    items: &[Value],
    label: &str,
    payloads: &Payloads<'_>,
) -> Result<(), Failure> {
    node.take("manifests");
    node.set("delete", Node::unless_default(sync.delete));
    let has_templates = sync.sources.iter().any(|source| !source.templates.is_empty());
    node.replace("templates", "template", Node::unless_default(has_templates));
    if !sync.artifact.is_empty() {
        return Ok(());
    }
    let mut paths = Vec::new();
    for (index, source) in sync.sources.iter().enumerate() {
        let (path, excludes) = payloads.source(&numbered(label, "src", index, sync.sources.len()), source).await?;
        if let Some(pattern) = sync.excludes.iter().find(|pattern| !excludes.contains(pattern)) {
            return Err(Failure::invalid(format_args!(
                "a sync excludes {pattern:?}, and its source was read without that pattern, which no file can say; \
                 give the SDK's `SourceOptions` the same patterns"
            )));
        }
        node.set("exclude", Node::list(excludes, Node::Text));
        paths.push(path);
    }
    node.insert(0, "src", Node::Text(path_for_item(paths, items)));
    Ok(())
}

fn numbered(label: &str, extension: &str, index: usize, count: usize) -> String {
    if count == 1 { format!("{label}.{extension}") } else { format!("{label}.{}.{extension}", index + 1) }
}

/// The template that gives the only path, or else each loop item's own.
fn path_for_item(paths: Vec<String>, items: &[Value]) -> String {
    match &paths[..] {
        [only] => escape(only),
        _ => format!("{{{{ {}[{}.index(item)] }}}}", literal(&paths.into()), literal(&items.into())),
    }
}

/// A file's loop items are templates, and stored ones are what those gave.
fn escaped(item: Value) -> Value {
    match item {
        Value::String(text) => escape(&text).into(),
        Value::Array(items) => items.into_iter().map(escaped).collect(),
        Value::Object(entries) => entries.into_iter().map(|(key, value)| (key, escaped(value))).collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) => item,
    }
}
