//! What `sync` says before it changes anything.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use leasehand_client::{Action, Workflow};
use leasehand_tests::harness::Cluster;
use serde_json::json;

use crate::sync::{changes, chmod, odd_tree, put, snapshot, source, step, sync};

/// What the one job of a sync prints, with paths counted from the working directory.
async fn printed(cluster: &Cluster, src: &str, dest: &str, options: &[&str]) -> String {
    let run = sync(cluster, src, dest, &[options, &["--json"]].concat()).await.exits(0).json();
    run["jobs"][0]["stdout"].as_str().unwrap().replace(&cluster.sandbox.work(""), "")
}

#[tokio::test]
async fn a_dry_run_lists_what_the_sync_then_does_and_changes_nothing() {
    let cluster = Cluster::start(1).await;
    odd_tree(&cluster);
    for name in ["dest/a.b", "dest/twin/in-the-way", "dest/hollow", "dest/extra/below", "dest/kept.log"] {
        put(&cluster, name, "old");
    }
    chmod(put(&cluster, "dest/empty", ""), 0o400);
    let options = ["--delete", "--exclude", "*.log"];
    for (src, dest) in [("src", "dest"), ("src", "new/tree"), ("src/a.b", "other/dir/")] {
        let before = snapshot(cluster.sandbox.work(""));
        let dry_run = sync(&cluster, src, dest, &[&options[..], &["--dry-run"]].concat()).await.exits(0);
        assert!(snapshot(cluster.sandbox.work("")) == before);
        let dry_run = dry_run.says("1 would change (h1), 0 unchanged; this was a dry run");
        let line = |line: &str| line.strip_prefix("h1: would have ").unwrap().replace(&cluster.sandbox.work(""), "");
        let foretold = Vec::from_iter(dry_run.sorted_lines().into_iter().map(line));
        assert_eq!(foretold, changes(&cluster, src, dest, &options).await);
    }
    let run = sync(&cluster, "src", "dest", &["--dry-run", "--json"]).await.exits(0).json();
    assert_eq!(run["jobs"][0]["outputs"], json!({"changed": "false", "dry_run": "true"}));
    assert_eq!(cluster.events("cluster/features/enabled").await.len(), 1);
}

#[tokio::test]
async fn a_diff_shows_text_and_says_why_it_shows_nothing_else() {
    let cluster = Cluster::start(1).await;
    for (name, old, new) in [
        ("binary", Some("a\0".into()), "b\0".into()),
        ("conf", Some("a\nb\nc\n".into()), "a\nB\nc\n".into()),
        ("grown", Some("small".into()), "x".repeat(1 << 20) + "x"),
        ("new", None::<String>, "first\n".into()),
        ("same", Some("same".into()), "same".into()),
    ] {
        put(&cluster, format!("src/{name}"), new);
        old.map(|old| put(&cluster, format!("dest/{name}"), old));
    }
    let expected = "updated dest/binary\nno diff: the file is binary\n\
        updated dest/conf\n--- dest/conf\n+++ dest/conf\n@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n\
        updated dest/grown\nno diff: the file is larger than the limit of 1MiB\n\
        created dest/new\n--- /dev/null\n+++ dest/new\n@@ -0,0 +1 @@\n+first\n";
    assert_eq!(printed(&cluster, "src", "dest", &["--diff", "--dry-run"]).await.replace("would have ", ""), expected);
    assert_eq!(printed(&cluster, "src", "dest", &["--diff"]).await, expected);
    assert!(snapshot(cluster.sandbox.work("dest")) == snapshot(cluster.sandbox.work("src")));
}

#[tokio::test]
async fn a_diff_masks_the_clusters_secrets_on_both_sides() {
    let cluster = Cluster::start(1).await;
    let key = "-- begin --\nfirst-dummy-line\nsecond-dummy-line\n";
    for (name, value) in [("old", "an-old-dummy"), ("new", "a-new-dummy"), ("key", key)] {
        cluster.client.set_secret(name, value, Default::default()).await.unwrap();
    }
    put(&cluster, "conf", format!("url=db://app:an-old-dummy@db\n{key}"));
    put(&cluster, "conf.j2", format!("url=db://{{{{ host.name }}}}:a-new-dummy@db\n{key}"));
    let diff = printed(&cluster, "conf.j2", "conf", &["--diff", "--template"]).await;
    assert!(diff.ends_with("@@\n-url=db://app:***@db\n+url=db://h1:***@db\n ***\n ***\n ***\n"), "{diff}");
    assert_eq!(cluster.sandbox.read("conf"), format!("url=db://h1:a-new-dummy@db\n{key}"));
}

#[tokio::test]
async fn the_options_are_keys_of_a_step_and_a_plan_shows_what_deletes() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "site/page", "new\n");
    put(&cluster, "srv/extra", "");
    chmod(put(&cluster, "srv/page", "old\n"), 0o600);
    let dest = cluster.sandbox.work("srv");
    let real = json!({
        "src": "site", "dest": dest, "delete": true, "keep_modes": true, "in_place": true, "checksum": true,
        "follow_unsafe_links": true,
    });
    let workflow = json!({"hosts": "h[1:1]", "steps": [
        {"id": "look", "sync": {"src": "site", "dest": dest, "delete": true, "dry_run": true, "diff": true}},
        {"id": "mend", "sync": real, "when": "steps.look.changed"},
    ]});
    let apply = cluster.cli(["apply", &cluster.sandbox.write("workflow.yaml", workflow.to_string())]);
    let plan = apply.clone().args(["--plan", "--json"]).run().await.exits(0).json();
    assert_eq!([0, 1].map(|index| &plan["steps"][index]["delete"]), [false, true]);
    assert_eq!(plan["steps"][0]["command"], format!("sync --dry-run {dest}"));
    assert!(
        sync(&cluster, "site", "srv", &["--delete", "--plan"]).await.exits(0).stdout.contains("  deletes whatever")
    );
    assert!(!sync(&cluster, "site", "srv", &["--plan"]).await.exits(0).stdout.contains("deletes"));
    assert!(cluster.events("cluster/features/enabled").await.is_empty());

    let output = apply.run().await.exits(0);
    assert!(output.stdout.contains("h1 look: -old\n"), "{}", output.stdout);
    assert_eq!(Vec::from_iter(snapshot(&dest).into_values()), [(0o100600, b"new\n".into())]);
    let shown = cluster.cli(["show", "last", "--workflow", "--json"]).run().await.exits(0).json();
    let (look, mend) = (&shown["steps"][0], &shown["steps"][1]);
    assert_eq!(look["requires"], json!(["sync-dry-run", "sync-diff"]));
    assert_eq!(mend["requires"], json!(["sync-keep-modes", "sync-in-place"]));
    for key in ["keep_modes", "in_place", "checksum", "follow_unsafe_links"] {
        assert_eq!(mend["sync"][key], true, "{shown}");
    }
}

#[tokio::test]
async fn the_spelling_that_rsync_reads_otherwise_gets_a_warning_and_on_a_terminal_a_question() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "site/page", "");
    let (other, dest) = (put(&cluster, "srv/other", ""), format!("h[1:1]:{}", cluster.sandbox.work("srv/")));
    let command = cluster.cli(["sync", "site", &dest, "--delete"]);
    let answer = async |text: &[u8]| {
        let mut asking = command.clone().on_terminal().spawn();
        asking.wait_to_print("delete everything else in").await;
        asking.send(text);
        asking.wait().await
    };
    let declined = answer(b"\n").await;
    assert!(!declined.status.success() && declined.stdout.contains("srv/site") && other.exists(), "{declined:?}");
    command.clone().args(["--dry-run"]).on_terminal().run().await.exits(0);
    answer(b"y\n").await.exits(0);
    assert!(!other.exists());
    command.clone().args(["--yes"]).on_terminal().run().await.exits(0);
    command.run().await.exits(0).says("unlike rsync");
    for (src, dest) in [("site/", "srv/"), ("site/.", "srv/"), ("site", "srv"), ("site/page", "srv/")] {
        assert!(!sync(&cluster, src, dest, &["--delete"]).await.exits(0).stderr.contains("rsync"), "{src} {dest}");
    }
}

#[tokio::test]
async fn a_wider_mode_and_a_replaced_link_to_a_directory_are_named() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    for (name, old, old_mode, mode) in
        [("same", "new", 0o600, 0o644), ("other", "old", 0o640, 0o604), ("narrower", "old", 0o666, 0o600)]
    {
        chmod(put(&cluster, format!("src/dir/{name}"), "new"), mode);
        chmod(put(&cluster, format!("dest/dir/{name}"), old), old_mode);
    }
    chmod(work("src/dir"), 0o755);
    chmod(work("dest/dir"), 0o700);
    put(&cluster, "src/data/file", "");
    fs::create_dir(work("volume")).unwrap();
    symlink("../volume", work("dest/data")).unwrap();
    symlink("dir", work("src/current")).unwrap();
    symlink("data", work("dest/current")).unwrap();
    let expected = [
        "replaces dest/data, which is a link to the directory ../volume; to keep such a link, exclude it",
        "widens the mode of dest/dir from 0700 to 0755; see --keep-modes",
        "widens the mode of dest/dir/other from 0640 to 0604; see --keep-modes",
        "widens the mode of dest/dir/same from 0600 to 0644; see --keep-modes",
    ];
    for options in [&["--dry-run"][..], &[]] {
        let said = sync(&cluster, "src", "dest", options).await.exits(0).stderr.replace(&work(""), "");
        let said = said.replace("would replace", "replaces").replace("would widen", "widens");
        let mut warnings = Vec::from_iter(said.lines().filter_map(|line| line.strip_prefix("h1: warning: this ")));
        warnings.sort_unstable();
        assert_eq!(warnings, expected, "{said}");
    }
    assert!(Path::new(&work("volume")).read_dir().unwrap().next().is_none());
}

#[tokio::test]
async fn a_caller_cannot_choose_what_is_masked() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "file", "");
    let mut step = step(&cluster, source(&cluster, "file").await, "dest");
    if let Action::Sync(sync) = &mut step.action {
        sync.secret_digests = "x".into();
    }
    let refusal = cluster.client.submit(Workflow::new("h1", step)).await.unwrap_err();
    assert!(refusal.to_string().contains("only a controller may set"), "{refusal}");
}
