//! The embedded store across restarts, crashes and a full disk.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use leasehand_controller::store::{EmbeddedStore, StoreError};

use super::*;

/// Tells a test that it is the child of its own first run, and where to work.
const CHILD_DIR: &str = "LEASEHAND_TEST_CHILD_DIR";

/// Adds the arguments that run the current test again.
fn again<'a>(command: &'a mut Command, dir: &Path) -> &'a mut Command {
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(CHILD_DIR, dir)
}

#[tokio::test]
async fn reopening_keeps_what_was_put_and_drops_what_was_leased() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let store = EmbeddedStore::open(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let lease = store.grant(MINUTE).await.unwrap().id;
    let mut last = write(&store, [put("kept", "1"), put("leader", "plain")]).await;
    for _ in 0..2500 {
        last = write(&store, [put_leased("leader", lease)]).await;
    }
    drop(store);

    let store = EmbeddedStore::open(&path).unwrap();
    assert_eq!(keys(&store, "").await, ["kept"]);
    assert_eq!(store.renew(lease).await, Err(StoreError::LeaseGone));
    assert_eq!(next(&mut store.watch(Span::prefix(""), last)).await, Some(Err(StoreError::Compacted)));
    assert!(write(&store, [put("leader", "new")]).await > last);
}

#[tokio::test]
async fn what_was_acknowledged_survives_kill_9_and_no_second_process_gets_in() {
    if let Some(dir) = std::env::var_os(CHILD_DIR) {
        let store = EmbeddedStore::open(&Path::new(&dir).join("store")).unwrap();
        for n in 0..100_000 {
            write(&store, [put(&format!("a/{n:06}"), "v"), put(&format!("b/{n:06}"), "v")]).await;
            eprintln!("{n}");
        }
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child = again(&mut command, dir.path()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut acknowledged = BufReader::new(child.stderr.take().unwrap()).lines();
    let seen = acknowledged.by_ref().take(200).count();
    let second = EmbeddedStore::open(&dir.path().join("store")).err();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(second.unwrap().to_string().contains("in use by another process"));

    let store = EmbeddedStore::open(&dir.path().join("store")).unwrap();
    let (a, b) = (keys(&store, "a/").await.len(), keys(&store, "b/").await.len());
    assert!(a == b && a >= seen + acknowledged.count() && seen == 200, "{a} {b} {seen}");
}

#[tokio::test]
async fn a_watch_ends_only_if_it_falls_behind_the_ring() {
    let dir = tempfile::tempdir().unwrap();
    let store = EmbeddedStore::open(&dir.path().join("store")).unwrap();
    let (mut prompt, mut stalled) = (store.watch(Span::key("k"), 0), store.watch(Span::key("k"), 0));
    for _ in 0..10 {
        let revision = write(&store, [put("k", vec![0; 1 << 20])]).await;
        assert_eq!(changes_until(&mut prompt, revision).await.len(), 1);
    }
    assert_eq!(next(&mut stalled).await.unwrap().err(), Some(StoreError::Compacted));
}

#[tokio::test]
async fn a_full_disk_refuses_writes_and_keeps_the_rest_going_until_space_returns() {
    let Some(dir) = std::env::var_os(CHILD_DIR).map(PathBuf::from) else {
        let dir = tempfile::tempdir().unwrap();
        let on_small_disk = |program: &Path| {
            let mut command = Command::new("unshare");
            let script = r#"mount -t tmpfs -o size=8m small "$0" && exec "$@""#;
            command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(dir.path()).arg(program);
            command
        };
        if !on_small_disk(Path::new("true")).status().is_ok_and(|status| status.success()) {
            return leasehand_tests::skip("user namespaces, to mount a small disk");
        }
        let child = again(&mut on_small_disk(&std::env::current_exe().unwrap()), dir.path()).output().unwrap();
        let (out, err) = (String::from_utf8_lossy(&child.stdout), String::from_utf8_lossy(&child.stderr));
        return assert!(out.contains("ok. 1 passed"), "{out}{err}");
    };
    std::fs::write(dir.join("ballast"), vec![1; 4 << 20]).unwrap();
    let store = EmbeddedStore::open(&dir.join("store")).unwrap();
    let mut stored = Vec::new();
    let error = loop {
        let key = format!("k/{:04}", stored.len());
        match store.commit(vec![], vec![put(&key, vec![1; 50_000])]).await {
            Ok(_) => stored.push(key),
            Err(error) => break error,
        }
    };
    assert_eq!(error, StoreError::NoSpace);
    assert_eq!(store.health().await.unwrap().alarms, ["NOSPACE"]);
    assert_eq!(keys(&store, "k/").await, stored);
    let lease = store.grant(MINUTE).await.unwrap().id;
    write(&store, [put_leased("leader", lease)]).await;

    std::fs::remove_file(dir.join("ballast")).unwrap();
    write(&store, [put("later", vec![1; 1 << 20])]).await;
    assert_eq!(keys(&store, "l").await, ["later", "leader"]);
    assert_eq!(store.health().await.unwrap().alarms, [""; 0]);
    drop(store);
    assert_eq!(keys(&EmbeddedStore::open(&dir.join("store")).unwrap(), "k/").await, stored);
}
