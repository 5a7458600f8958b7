//! Gives each field of a workflow its key in the display.
//!
//! Every type is taken apart through its [twin](leasehand_model::exhaustive), with no `..`, so a new field or variant
//! does not compile until it is shown. The keys are part of the JSON output, and so are a promise.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use leasehand_client::{
    Action, Approvers, Content, Fetch, FileSync, Input, InputKind, Lock, Playbook, Script, Source, Step, TerminalSize,
    Upload, Workflow,
};
use leasehand_model::exhaustive::{Exhaustive, Twin};
use leasehand_model::{Login, Save, Stage, WaitFor};

use super::node::Node;
use crate::json;

pub fn workflow(workflow: Workflow) -> Node {
    let Twin::<Workflow> {
        name,
        hosts,
        limit,
        steps,
        stages,
        rescue,
        rollback,
        budget,
        skip_offline,
        on_failure,
        always,
        batch,
        max_failures,
        run_lock,
        priority,
        delay,
        expire,
        timeout,
        after,
        wait_online,
        not_during,
        only_during,
        templates,
        inputs,
        declared_inputs,
        override_reason,
        event,
        requires,
    } = workflow.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("hosts", Node::Text(hosts)),
        ("limit", Node::Text(limit)),
        ("batch", Node::Text(batch)),
        ("max_failures", Node::Text(max_failures)),
        ("offline", Node::optional(skip_offline.then_some(true), offline)),
        ("budget", Node::Text(budget)),
        ("run_lock", Node::Text(run_lock)),
        ("run_timeout", Node::optional(timeout, Node::Duration)),
        ("priority", Node::unless_default(priority)),
        ("delay", unless_zero(delay)),
        ("after", Node::Text(after)),
        ("expire", Node::optional(expire, Node::Duration)),
        ("wait_online", unless_zero(wait_online)),
        ("not_during", Node::list(not_during, Node::Text)),
        ("only_during", Node::list(only_during, Node::Text)),
        ("requires", Node::list(requires, Node::Text)),
        ("templates", Node::unless_default(templates)),
        ("override", Node::Text(override_reason)),
        ("declared_inputs", Node::Map(declared_inputs.into_iter().map(input).collect())),
        ("inputs", Node::map(inputs, embedded)),
        ("event", embedded(event)),
        ("steps", Node::list(steps, step)),
        ("rescue", Node::list(rescue, step)),
        ("rollback", Node::list(rollback, step)),
        ("stages", Node::list(stages, stage)),
        ("on_failure", Node::list(on_failure, step)),
        ("always", Node::list(always, step)),
    ])
}

/// An input's name and its declaration.
pub fn input(input: Input) -> (String, Node) {
    let Twin::<Input> { name, kind, description, required, default, choices, pattern, min, max, within, is_untrusted } =
        input.into_twin();
    let fields = Node::fields([
        ("type", if kind == InputKind::Any { Node::Unset } else { Node::Text(kind.to_string()) }),
        ("description", Node::Text(description)),
        ("required", Node::unless_default(required)),
        ("default", Node::optional(default, |text| Node::given(embedded(text)))),
        ("choices", Node::list(choices, embedded)),
        ("pattern", Node::Text(pattern)),
        ("min", Node::optional(min, embedded)),
        ("max", Node::optional(max, embedded)),
        ("within", Node::Text(within)),
        ("from_caller", Node::unless_default(is_untrusted)),
    ]);
    (name, fields)
}

pub fn approvers(approvers: Approvers) -> Node {
    let Twin::<Approvers> { by, count, timeout } = approvers.into_twin();
    Node::fields([
        ("by", Node::list(by, Node::Text)),
        ("count", Node::optional(count, |count| Node::Json(count.into()))),
        ("timeout", Node::optional(timeout, Node::Duration)),
    ])
}

fn stage(stage: Stage) -> Node {
    let Twin::<Stage> {
        id,
        needs,
        hosts,
        within,
        any,
        when,
        batch,
        max_failures,
        skip_offline,
        budget,
        steps,
        rescue,
        rollback,
    } = stage.into_twin();
    Node::fields([
        ("id", Node::Text(id)),
        ("needs", Node::optional(needs, Node::Names)),
        ("hosts", Node::Text(hosts)),
        ("within", Node::Text(within)),
        ("any", Node::unless_default(any)),
        ("when", Node::Text(when)),
        ("batch", Node::Text(batch)),
        ("max_failures", Node::Text(max_failures)),
        ("offline", Node::optional(skip_offline, offline)),
        ("budget", Node::Text(budget)),
        ("steps", Node::list(steps, step)),
        ("rescue", Node::list(rescue, step)),
        ("rollback", Node::list(rollback, step)),
    ])
}

fn offline(is_skipped: bool) -> Node {
    Node::Text(if is_skipped { "skip" } else { "fail" }.to_owned())
}

fn step(step: Step) -> Node {
    let Twin::<Step> {
        id,
        action,
        env,
        secrets,
        cwd,
        user,
        stdin,
        timeout,
        grace,
        max_output,
        any,
        retries,
        retry_delay,
        retry_max_delay,
        retry_lost,
        lost_after,
        locks,
        hosts,
        delegate,
        items,
        items_from,
        when,
        continue_on_error,
        ignore_errors,
        until,
        requires,
    } = step.into_twin();
    Node::fields([
        ("id", Node::Text(id)),
        keyed_action(action),
        ("hosts", Node::Text(hosts)),
        ("delegate", Node::Text(delegate)),
        ("any", Node::unless_default(any)),
        ("when", Node::Text(when)),
        ("loop", Node::list(items, embedded)),
        ("loop_from", Node::Text(items_from)),
        ("user", Node::Text(user)),
        ("cwd", Node::Text(cwd)),
        ("env", Node::map(env, Node::Text)),
        // These are the secrets' names. A workflow never holds their values.
        ("secrets", Node::map(secrets, Node::Text)),
        ("stdin", Node::optional(stdin, |stdin| Node::given(content(stdin)))),
        ("lock", Node::list(locks, lock)),
        ("timeout", Node::optional(timeout, Node::Duration)),
        ("grace", Node::optional(grace, Node::Duration)),
        ("max_output", Node::optional(max_output, Node::Size)),
        ("retries", Node::unless_default(retries)),
        ("until", Node::optional(until, Node::Duration)),
        ("retry_delay", Node::optional(retry_delay, Node::Duration)),
        ("retry_max_delay", Node::optional(retry_max_delay, Node::Duration)),
        ("retry_lost", Node::unless_default(retry_lost)),
        ("lost_after", Node::optional(lost_after, Node::Duration)),
        ("continue_on_error", Node::unless_default(continue_on_error)),
        ("ignore_errors", Node::unless_default(ignore_errors)),
        ("requires", Node::list(requires, Node::Text)),
    ])
}

fn keyed_action(action: Action) -> (&'static str, Node) {
    match action.into_twin() {
        Twin::<Action>::Exec(words) => ("run", Node::list(words, Node::Text)),
        Twin::<Action>::Shell(text) => ("shell", Node::Text(text)),
        Twin::<Action>::Script(details) => ("script", script(details)),
        Twin::<Action>::Sync(details) => ("sync", sync(details)),
        Twin::<Action>::Fetch(details) => ("fetch", fetch(details)),
        Twin::<Action>::Reboot(words) if words.is_empty() => ("reboot", Node::Json(true.into())),
        Twin::<Action>::Reboot(words) => ("reboot", Node::list(words, Node::Text)),
        Twin::<Action>::Save(details) => ("save", save(details)),
        Twin::<Action>::Approve(details) => ("approve", approvers(details)),
        Twin::<Action>::Playbook(details) => ("playbook", playbook(*details)),
        Twin::<Action>::Wait(details) => ("wait", wait(details)),
        Twin::<Action>::Ssh(details) => ("ssh", login(details)),
    }
}

fn script(script: Script) -> Node {
    let Twin::<Script> { content: shared, args, per_item } = script.into_twin();
    Node::fields_with(
        [("content", content(shared)), ("args", Node::list(args, Node::Text))],
        [("per_item", Node::list(per_item, content))],
    )
}

fn sync(sync: FileSync) -> Node {
    let Twin::<FileSync> {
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
    } = sync.into_twin();
    let (manifests, mut templates): (Vec<_>, Vec<_>) = sources.into_iter().map(source).unzip();
    // The two lists match by position, so a source without templates keeps its place unless none has any.
    if templates.iter().all(Node::is_blank) {
        templates.clear();
    }
    Node::fields_with(
        [("dest", Node::Text(dest)), ("delete", Node::Json(delete.into())), ("manifests", Node::List(manifests))],
        [
            ("artifact", Node::Text(artifact)),
            ("owner", Node::Text(owner)),
            ("group", Node::Text(group)),
            ("mode", Node::optional(mode, |mode| Node::Text(format!("{mode:04o}")))),
            ("exclude", Node::list(excludes, Node::Text)),
            ("dry_run", Node::unless_default(dry_run)),
            ("diff", Node::unless_default(diff)),
            ("keep_modes", Node::unless_default(keep_modes)),
            ("in_place", Node::unless_default(in_place)),
            ("follow_unsafe_links", Node::unless_default(follow_unsafe_links)),
            ("checksum", Node::unless_default(checksum)),
            ("templates", Node::List(templates)),
        ],
    )
}

/// The digest of a source's manifest, and its templates by path.
fn source(source: Source) -> (Node, Node) {
    let Twin::<Source> { tree, templates } = source.into_twin();
    // The size is that of the manifest, and would be taken for that of the files.
    let Twin::<Upload> { sha256, size: _ } = tree.into_twin();
    (Node::Text(sha256), Node::map(templates, Node::Text))
}

fn fetch(fetch: Fetch) -> Node {
    let Twin::<Fetch> { src, excludes, follow_unsafe_links, sparse } = fetch.into_twin();
    Node::fields_with(
        [("src", Node::Text(src))],
        [
            ("exclude", Node::list(excludes, Node::Text)),
            ("follow_unsafe_links", Node::unless_default(follow_unsafe_links)),
            ("sparse", Node::unless_default(sparse)),
        ],
    )
}

fn save(save: Save) -> Node {
    let Twin::<Save> { name, src, excludes, follow_unsafe_links } = save.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("src", Node::Text(src)),
        ("exclude", Node::list(excludes, Node::Text)),
        ("follow_unsafe_links", Node::unless_default(follow_unsafe_links)),
    ])
}

/// Its runner is the `hosts` of its step, and its vault's password one of that step's `secrets`.
fn playbook(playbook: Playbook) -> Node {
    let Twin::<Playbook> { project, artifact, file, inventory, vars, tags, check, diff } = playbook.into_twin();
    Node::fields([
        ("file", Node::Text(file)),
        ("manifest", Node::optional(project, |tree| Node::Text(tree.sha256))),
        ("artifact", Node::Text(artifact)),
        ("inventory", Node::Text(inventory)),
        ("vars", Node::map(vars, embedded)),
        ("tags", Node::list(tags, Node::Text)),
        ("check", Node::unless_default(check)),
        ("diff", Node::unless_default(diff)),
    ])
}

fn wait(wait: WaitFor) -> Node {
    let Twin::<WaitFor> { duration, event, when, from } = wait.into_twin();
    if event.is_empty() {
        return Node::Duration(duration);
    }
    Node::fields([
        ("event", Node::Text(event)),
        ("when", Node::Text(when)),
        ("from", Node::list(from, Node::Text)),
        ("timeout", Node::Duration(duration)),
    ])
}

fn login(login: Login) -> Node {
    // The controller and the ticket only lead the agent to the waiting client, and are not for others to read.
    let Login { command, terminal, tunnel, recorded_by, controller: _, ticket: _ } = login;
    let size = |TerminalSize { columns, rows }| {
        Node::fields([("columns", Node::Json(columns.into())), ("rows", Node::Json(rows.into()))])
    };
    let others = [
        ("terminal", Node::optional(terminal, size)),
        ("tunnel_to", Node::optional(tunnel, |tunnel| Node::given(Node::list(tunnel.destinations, Node::Text)))),
        ("recorded_by", Node::optional(recorded_by, Node::Text)),
    ];
    Node::fields_with([("command", Node::Text(command))], others)
}

/// The text itself, or the digest of what is large or is no text.
fn content(content: Content) -> Node {
    let fingerprint = |upload: Upload| {
        let Twin::<Upload> { sha256, size } = upload.into_twin();
        Node::fields([("sha256", Node::Text(sha256)), ("size", Node::Size(size))])
    };
    match content.into_twin() {
        Twin::<Content>::Inline(bytes) => match str::from_utf8(&bytes) {
            Ok(text) => Node::Text(text.to_owned()),
            Err(_) => {
                let hex = digest(&SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
                let node = fingerprint(Upload::new(hex, bytes.len() as u64));
                Node::Binary(bytes, Box::new(node))
            }
        },
        Twin::<Content>::Uploaded(upload) => fingerprint(upload),
    }
}

fn lock(lock: Lock) -> Node {
    let Twin::<Lock> { name, limit } = lock.into_twin();
    Node::Text(if limit == 1 { name } else { format!("{name}:{limit}") })
}

fn unless_zero(duration: Duration) -> Node {
    if duration.is_zero() { Node::Unset } else { Node::Duration(duration) }
}

/// The value that JSON text stands for.
fn embedded(text: String) -> Node {
    Node::Json(json::embedded(&text))
}
