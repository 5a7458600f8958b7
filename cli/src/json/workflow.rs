//! What a run was told to do, under the keys of a workflow file.

use leasehand_client::{Action, Content, Step, Workflow};
use serde_json::{Map, Value, json};

use super::embedded;

pub fn workflow(workflow: &Workflow) -> Value {
    let steps = |steps: &[Step]| Vec::from_iter(steps.iter().map(step));
    let inputs = Map::from_iter(workflow.inputs.iter().map(|(name, text)| (name.clone(), embedded(text))));
    let event = Some(&workflow.event).filter(|event| !event.is_empty()).map(|event| embedded(event));
    without_blanks(json!({
        "hosts": workflow.hosts, "inputs": inputs, "event": event,
        "steps": steps(&workflow.steps), "on_failure": steps(&workflow.on_failure), "always": steps(&workflow.always),
    }))
}

fn step(step: &Step) -> Value {
    let (key, action) = match &step.action {
        Action::Exec(words) => ("run", json!(words)),
        Action::Shell(text) => ("shell", json!(text)),
        Action::Script(script) => ("script", json!({"content": content(&script.content), "args": script.args})),
        Action::Sync(sync) => {
            let trees = Vec::from_iter(sync.sources.iter().map(|source| &source.tree.sha256));
            ("sync", json!({"dest": sync.dest, "delete": sync.delete, "manifests": trees}))
        }
        Action::Fetch(fetch) => ("fetch", json!({"src": fetch.src})),
        Action::Reboot(words) => ("reboot", if words.is_empty() { json!(true) } else { json!(words) }),
        Action::Ssh(login) => ("ssh", json!({"command": login.command})),
        _ => ("unknown", json!(true)),
    };
    without_blanks(json!({
        "id": step.id, key: action, "hosts": step.hosts, "delegate": step.delegate, "user": step.user, "cwd": step.cwd,
        "env": step.env, "secrets": step.secrets, "stdin": step.stdin.as_ref().map(content), "when": step.when,
        "loop": Vec::from_iter(step.items.iter().map(|item| embedded(item))),
    }))
}

/// The text itself, or for a large one its digest.
fn content(content: &Content) -> Value {
    match content {
        Content::Inline(bytes) => String::from_utf8_lossy(bytes).into(),
        Content::Uploaded(upload) => json!({"sha256": upload.sha256, "size": upload.size}),
        _ => Value::Null,
    }
}

fn without_blanks(mut view: Value) -> Value {
    let blanks = [Value::Null, json!(""), json!([]), json!({})];
    view.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !blanks.contains(value)));
    view
}
