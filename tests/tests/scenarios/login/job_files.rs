//! A job's outputs file, script and standard input are safe from the host, and the host from them.

use std::path::Path;

use leasehand_tests::harness::{GATE, wait_for};
use serde_json::json;

use super::{printed, private_host};
use crate::noise;

#[tokio::test]
async fn a_logout_deletes_neither_the_outputs_nor_the_script_and_the_end_leaves_nothing() {
    let Some(cluster) = private_host("", &[]).await else { return };
    let script = format!(
        r#"echo early=1 >>"$LEASEHAND_OUTPUT"; dirname "$0" >dir; echo $$ >started; {GATE}
        sed -i.bak s/1/2/ "$LEASEHAND_OUTPUT"; [ -s "$0" ] && echo late=3 >>"$LEASEHAND_OUTPUT""#
    );
    cluster.sandbox.write("script.sh", script);
    let step = json!({"script": "script.sh", "user": "app", "cwd": cluster.sandbox.work("")});
    cluster.sandbox.write("flow.yaml", json!({"hosts": "h1", "steps": [step]}).to_string());
    let apply = cluster.cli(["apply", "flow.yaml", "--json"]).spawn();
    cluster.sandbox.pid_in("started").await;
    // This is what logind's RemoveIPC does.
    printed(&cluster, "root", "find /dev/shm -mindepth 1 -user app -delete").await;
    cluster.open_gate();
    assert_eq!(apply.wait().await.exits(0).json()["jobs"][0]["outputs"], json!({"early": "2", "late": "3"}));
    wait_to_go(cluster.sandbox.read("dir").trim_end()).await;
}

async fn wait_to_go(dir: &str) {
    assert!(dir.starts_with("/tmp/.leasehand-output-"), "{dir}");
    wait_for("the job's directory to go", async || (!Path::new(dir).exists()).then_some(())).await;
}

#[tokio::test]
async fn a_users_job_gets_no_room_in_run_and_the_tree_that_it_builds_is_removed() {
    let Some(cluster) = private_host("", &[]).await else { return };
    // The lock is what keeps systemd-tmpfiles away.
    let text = r#"set -e; cd "$(dirname "$LEASEHAND_OUTPUT")"; pwd; find /run -writable 2>/dev/null || true
        flock -n . echo unlocked || true; mkdir -p a/b; echo x >a/b/file; chmod 0 a/b a"#;
    let dir = printed(&cluster, "app", text).await;
    assert_eq!(dir.lines().count(), 1, "{dir}");
    wait_to_go(&dir).await;
}

#[tokio::test]
async fn the_removal_follows_no_link_and_enters_no_mount_and_no_directory_of_another_user() {
    let Some(cluster) = private_host("", &[]).await else { return };
    let text = r#"set -e; mkdir /run/kept; touch /run/kept/file; cd "$(dirname "$LEASEHAND_OUTPUT")"; pwd
        mkdir own own/mount own/others; touch own/file own/others/file; chown app own/others
        ln -s /run/kept own/link; mount --bind /run/kept own/mount"#;
    let dir = printed(&cluster, "root", text).await;
    let left = printed(&cluster, "root", &format!("cd {dir}; find own ! -type d | sort")).await;
    assert_eq!(left, "own/mount/file\nown/others/file");
}

#[tokio::test]
async fn the_files_of_a_supervisor_that_was_killed_are_removed() {
    let Some(cluster) = private_host("", &[]).await else { return };
    cluster.cli(["run", "h1", "--shell", "kill -KILL $PPID; sleep 600"]).run().await.says("supervisor was killed");
    wait_for("only this job's directory", async || {
        (printed(&cluster, "root", "ls -A /run | grep -c leasehand-output").await == "1").then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_log_that_is_sent_to_the_outputs_file_is_cut_back_while_the_job_runs() {
    let Some(cluster) = private_host("", &[]).await else { return };
    // In all it writes twice what /run holds. `sed` replaces the file, and the new one must be watched too.
    let flood = r#"set -e; echo first=1 >"$LEASEHAND_OUTPUT"; sed -i s/1/2/ "$LEASEHAND_OUTPUT"
        for round in $(seq 16); do
            yes k=v | head -c 8m >>"$LEASEHAND_OUTPUT"
            until [ "$(stat -c %s "$LEASEHAND_OUTPUT")" -le 1048576 ]; do sleep 0.01; done
        done"#;
    for user in ["root", "app"] {
        let run = cluster.cli(["run", "h1", "--json", "--user", user, "--shell", flood]).run().await.exits(0);
        assert_eq!(run.json()["jobs"][0]["outputs"], json!({"first": "2", "k": "v"}));
        assert!(run.stdout.contains("over its limit"), "{run:?}");
    }
}

#[tokio::test]
async fn a_job_starts_and_gives_outputs_when_run_is_full() {
    let Some(cluster) = private_host("cat /dev/zero >/run/junk || true", &[]).await else { return };
    let job = ["run", "h1", "--json", "--shell", r#"echo a=1 >"$LEASEHAND_OUTPUT""#];
    assert_eq!(cluster.cli(job).run().await.exits(0).json()["jobs"][0]["outputs"], json!({"a": "1"}));
}

#[tokio::test]
async fn standard_input_can_be_read_and_opened_again_but_not_written() {
    let Some(cluster) = private_host("", &[]).await else { return };
    let text = "echo x >&0 && echo wrote; (echo x >>/dev/stdin) && echo reopened; wc -c; wc -c </dev/stdin";
    // The first travels in the order, and the second is downloaded.
    for size in [100, 100_000] {
        let input = cluster.sandbox.write("input", noise(size));
        let ran = cluster.cli(["run", "h1", "--user", "app", "--stdin", &input, "--shell", text]).run().await.exits(0);
        assert_eq!(ran.stdout, format!("h1: {size}\nh1: {size}\n"));
    }
}
