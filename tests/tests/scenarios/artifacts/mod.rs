//! What `save` takes from a host, what a sync of it leaves on others, and who may download it.

mod breaks;
mod hostile;
mod retention;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, lchown, symlink};
use std::path::Path;

use leasehand_client::{Action, Client, Error, FileSync, JobState, RunId, RunState, Save, Step, Workflow};
use leasehand_tests::harness::{Cluster, Transcript, is_root, skip};
use serde_json::json;

use crate::noise;
use crate::sync::breaks::BLOB;
use crate::sync::{chmod, odd_tree, put, snapshot};

const NOBODY: u32 = 65534;

/// Saves `src`, which counts from the working directory, as the artifact `app`.
fn save(cluster: &Cluster, src: &str) -> Step {
    save_with(cluster, src, |_| {})
}

fn save_with(cluster: &Cluster, src: &str, change: impl FnOnce(&mut Save)) -> Step {
    let (mut save, mut step) = (Save::default(), Step::default());
    (save.name, save.src) = ("app".into(), src.into());
    change(&mut save);
    (step.action, step.cwd) = (Action::Save(save), cluster.sandbox.work(""));
    step
}

/// Syncs the artifact `app`, with `delete`.
fn deploy(cluster: &Cluster, host: &str, dest: &str) -> Step {
    let (mut sync, mut step) = (FileSync::default(), Step::default());
    (sync.artifact, sync.dest, sync.delete) = ("app".into(), cluster.sandbox.work(dest), true);
    (step.action, step.hosts) = (Action::Sync(sync), host.into());
    step
}

/// Submits steps whose hosts are `h1`, unless they have their own.
async fn submit(cluster: &Cluster, steps: impl Into<Vec<Step>>) -> RunId {
    let mut workflow = Workflow::new("h1", Step::default());
    workflow.steps = steps.into();
    cluster.client.submit(workflow).await.unwrap().run
}

async fn succeeds(cluster: &Cluster, run: RunId) -> Transcript {
    let ended = cluster.transcript(run).await;
    assert_eq!(ended.run().state, RunState::Succeeded, "{}{:?}", ended.stderr(), ended.job());
    ended
}

async fn carry_out(cluster: &Cluster, steps: impl Into<Vec<Step>>) -> Transcript {
    succeeds(cluster, submit(cluster, steps).await).await
}

/// Asserts that a save fails with these words, and leaves no artifact.
async fn assert_refused(cluster: &Cluster, step: Step, expected: &str) {
    let ended = cluster.execute("h1", step).await;
    let said = format!("{}{:?}", ended.stderr(), ended.job().attempts);
    assert!(ended.job().state == JobState::Failed && said.contains(expected), "expected {expected:?} in {said}");
    assert_eq!(cluster.client.artifacts(&ended.run().id.to_string()).await.unwrap(), []);
}

#[tokio::test]
async fn a_tree_reaches_another_host_and_the_client_as_it_was() {
    let cluster = Cluster::start(2).await;
    odd_tree(&cluster);
    put(&cluster, "src/a/huge", noise(BLOB + 1));
    put(&cluster, "dest/stale", "stale");
    let ended = carry_out(&cluster, [save(&cluster, "src"), deploy(&cluster, "h2", "dest")]).await;
    let (run, src) = (ended.run().id.to_string(), snapshot(cluster.sandbox.work("src")));
    assert_eq!(ended.stdout().lines().next(), Some("saved src as app: 12 files, 8.3MiB"));
    assert!(snapshot(cluster.sandbox.work("dest")) == src && ended.job().changed() && ended.stderr().is_empty());
    assert!(!carry_out(&cluster, [save(&cluster, "src"), deploy(&cluster, "h2", "dest")]).await.job().changed());

    let files = src.values().filter(|(mode, _)| mode >> 12 == 0o10);
    let bytes: usize = files.map(|(_, content)| content.len()).sum();
    let listed = cluster.cli(["artifacts", &run, "--json"]).run().await.exits(0).json();
    let manifest = &listed[0]["manifest"];
    let expected = json!({"name": "app", "run": run, "host": "h1", "entries": src.len() + 1, "bytes": bytes, "manifest": manifest});
    assert_eq!(listed, json!([expected]));
    assert!(cluster.cli(["artifacts", "last"]).run().await.exits(0).stdout.contains("8.3MiB"));
    let downloaded = cluster.cli(["artifacts", &run, "app", "new/copy", "--json"]).run().await.exits(0).json();
    assert_eq!(downloaded, json!({"name": "app", "dir": "new/copy", "files": 12, "bytes": bytes}));
    assert!(snapshot(cluster.sandbox.work("new/copy")) == src);
    cluster.cli(["artifacts", &run, "ap", "x"]).run().await.exits(2).says("no artifact \"ap\"; it has app");
    cluster.cli(["artifacts", &run, "app", "src/empty"]).run().await.exits(2).says("is not a directory");
    cluster.cli(["artifacts", &run, "app"]).run().await.exits(2).says("<DEST>");
}

#[tokio::test]
async fn a_file_becomes_its_destination_or_goes_into_it_and_a_tree_may_be_empty() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "app.tar", "content");
    carry_out(&cluster, [save(&cluster, "app.tar"), deploy(&cluster, "", "renamed"), deploy(&cluster, "", "in/")])
        .await;
    for dest in ["copy", "dir/", "in"] {
        cluster.cli(["artifacts", "last", "app", dest]).run().await.exits(0);
    }
    for name in ["renamed", "in/app.tar", "copy", "dir/app.tar"] {
        assert_eq!(cluster.sandbox.read(name), "content", "{name}");
    }
    cluster.sandbox.program("mkfifo").args(["pipe"]).run().await.exits(0);
    cluster.cli(["artifacts", "last", "app", "pipe"]).run().await.exits(2).says("device, socket or pipe");

    fs::create_dir(cluster.sandbox.work("hollow")).unwrap();
    let ended = carry_out(&cluster, [save(&cluster, "hollow"), deploy(&cluster, "", "in")]).await;
    assert!(ended.stdout().starts_with("saved hollow as app: 0 files"), "{}", ended.stdout());
    cluster.cli(["artifacts", "last", "app", "void"]).run().await.exits(0);
    assert!(snapshot(cluster.sandbox.work("in")).is_empty() && snapshot(cluster.sandbox.work("void")).is_empty());
}

#[tokio::test]
async fn excluded_and_special_files_and_dangerous_modes_are_left_behind() {
    let cluster = Cluster::start(1).await;
    chmod(put(&cluster, "src/tool", "tool"), 0o6777);
    put(&cluster, "src/build.log", "theirs");
    put(&cluster, "dest/own.log", "own");
    cluster.sandbox.program("mkfifo").args(["src/pipe"]).run().await.exits(0);
    let step = save_with(&cluster, "src", |save| save.excludes = vec!["*.log".into()]);
    let warnings = carry_out(&cluster, [step, deploy(&cluster, "", "dest")]).await.stderr();
    assert!(warnings.contains("skipped src/pipe") && warnings.contains("src/tool is saved without its set-id bits"));
    let expected = [("own.log".into(), (0o100644, b"own".into())), ("tool".into(), (0o100755, b"tool".into()))];
    assert_eq!(snapshot(cluster.sandbox.work("dest")), expected.into());
}

#[tokio::test]
async fn a_download_writes_through_no_link_and_removes_nothing() {
    let cluster = Cluster::start(1).await;
    for name in ["src/dir/file", "src/file", "outside/file", "dest/other"] {
        put(&cluster, name, name);
    }
    symlink("../outside", cluster.sandbox.work("dest/dir")).unwrap();
    symlink("../outside/file", cluster.sandbox.work("dest/file")).unwrap();
    carry_out(&cluster, [save(&cluster, "src")]).await;
    cluster.cli(["artifacts", "last", "app", "dest"]).run().await.exits(0);
    let contents = ["dest/dir/file", "dest/file", "outside/file", "dest/other"].map(|name| cluster.sandbox.read(name));
    assert_eq!(contents, ["src/dir/file", "src/file", "outside/file", "dest/other"]);
}

#[tokio::test]
async fn a_source_that_is_missing_or_too_large_fails_its_step() {
    let cluster = Cluster::start(1).await;
    assert_refused(&cluster, save(&cluster, "missing"), "cannot read missing: No such file").await;
    fs::File::create(cluster.sandbox.work("vast")).unwrap().set_len(65 << 30).unwrap();
    assert_refused(&cluster, save(&cluster, "vast"), "vast is larger than the step's limit of 64GiB").await;
    put(&cluster, "src/one", noise(600_000));
    put(&cluster, "src/two", noise(600_001));
    let mut limited = save(&cluster, "src");
    limited.max_output = Some(1 << 20);
    assert_refused(&cluster, limited, "src is larger than the step's limit of 1MiB").await;
}

#[tokio::test]
async fn an_artifact_does_not_take_the_disks_reserve() {
    let mut cluster = Cluster::start(1).await;
    let disk = rustix::fs::statvfs(cluster.sandbox.work("")).unwrap();
    // Twice the free space leaves none for uploads, and is far from closing the store.
    let reserve = (2 * disk.f_bavail * disk.f_frsize).to_string();
    cluster.controllers[0].launch = cluster.controllers[0].launch.clone().args(["--disk-reserve", &reserve]);
    cluster.controllers[0].restart();
    cluster.leader().await;
    put(&cluster, "src", noise(3 * BLOB));
    assert_refused(&cluster, save(&cluster, "src"), "the controller's disk is full").await;
}

#[tokio::test]
async fn a_save_has_the_rights_of_its_user_and_follows_no_unsafe_link() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let as_nobody = |src| {
        let mut step = save(&cluster, src);
        step.user = "nobody".into();
        step
    };
    chmod(put(&cluster, "private/key", "key"), 0o600);
    assert_refused(&cluster, as_nobody("private"), "private/key: Permission denied").await;
    let own = put(&cluster, "own", "own");
    chmod(&own, 0o600);
    chown(own, Some(NOBODY), None).unwrap();
    carry_out(&cluster, [as_nobody("own"), deploy(&cluster, "", "copy")]).await;
    let copy = fs::metadata(cluster.sandbox.work("copy")).unwrap();
    assert_eq!((copy.uid(), copy.mode(), cluster.sandbox.read("copy")), (0, 0o100600, "own".into()));

    symlink("private", cluster.sandbox.work("bait")).unwrap();
    lchown(cluster.sandbox.work("bait"), Some(NOBODY), None).unwrap();
    let mut inside = save(&cluster, "key");
    inside.cwd = cluster.sandbox.work("bait");
    for step in [save(&cluster, "bait"), inside] {
        assert_refused(&cluster, step, "user 65534 owns this link").await;
    }
    cluster.cli(["artifacts", "last", "app", "bait"]).run().await.exits(2).says("it has none");
    carry_out(&cluster, [save_with(&cluster, "bait", |save| save.follow_unsafe_links = true)]).await;
    cluster.cli(["artifacts", "last", "app", "bait/new"]).run().await.says("user 65534 owns this link");
    assert!(!Path::new(&cluster.sandbox.work("private/new")).exists());
    cluster.cli(["artifacts", "last", "app", "bait/new", "--follow-unsafe-links"]).run().await.exits(0);
    assert_eq!(cluster.sandbox.read("private/new/key"), "key");
}

#[tokio::test]
async fn a_limited_user_has_the_artifacts_of_their_own_hosts_and_no_others() {
    let cluster = Cluster::start(2).await;
    let add = async |name: &str, role: &str| {
        let profile = cluster.sandbox.path(name);
        cluster.cli(["user", "add", name, "--role", role, "--hosts", "h1", "--out", &profile]).run().await.exits(0);
        Client::builder().profile(profile).connect().await.unwrap()
    };
    let (operator, viewer) = (add("ann", "operator").await, add("vic", "viewer").await);
    put(&cluster, "mine", "mine");
    let mut workflow = Workflow::new("h1", save(&cluster, "mine"));
    workflow.steps.push(deploy(&cluster, "", "deployed"));
    let open = operator.submit(workflow).await.unwrap().run;
    succeeds(&cluster, open).await;
    viewer.download_artifact(&open.to_string(), "app", cluster.sandbox.work("seen")).await.unwrap();
    assert_eq!([cluster.sandbox.read("deployed"), cluster.sandbox.read("seen")], ["mine", "mine"]);

    put(&cluster, "theirs", "theirs");
    let closed = cluster.execute("h2", save(&cluster, "theirs")).await.run().id.to_string();
    assert!(matches!(viewer.artifacts(&closed).await, Err(Error::Denied(_))));
    assert_eq!(hostile::read_as(&cluster, "vic", &closed).await, Err(tonic::Code::PermissionDenied));
    assert_eq!(hostile::read_as(&cluster, "vic", &open.to_string()).await, Ok(()));

    // Knowing the manifest's digest is not enough to have it synced.
    let mut source = leasehand_client::Source::default();
    source.tree = cluster.client.artifacts(&closed).await.unwrap().remove(0).tree;
    let theft = operator.submit(Workflow::new("h1", crate::sync::step(&cluster, source, "stolen"))).await;
    assert!(theft.unwrap_err().to_string().contains("is not stored"));
}

#[tokio::test]
async fn a_run_that_saved_nothing_has_no_artifacts() {
    let cluster = Cluster::start(1).await;
    cluster.execute("h1", Step::shell("true")).await;
    assert_eq!(cluster.cli(["artifacts", "last", "--json"]).run().await.exits(0).json(), json!([]));
    cluster.cli(["artifacts", "last", "app", "dest"]).run().await.exits(2).says("it has none");
    assert!(!Path::new(&cluster.sandbox.work("dest")).exists());
}
