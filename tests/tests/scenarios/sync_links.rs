//! A transfer that runs as root gives an ordinary user nothing, whatever that user has put in its way.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use leasehand_tests::harness::{Cluster, is_root, skip};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::sync::{changes, chmod, put, snapshot, source, step, sync};

const USER: u32 = 4101;
const REFUSAL: &str = "user 4101 owns this link";

/// A cluster with `site` to send, root's `protected`, and the user's `home` with a directory `own` in it.
async fn cluster() -> Option<Cluster> {
    if !is_root() {
        skip("root");
        return None;
    }
    let cluster = Cluster::start(1).await;
    for name in ["site/page", "protected/conf", "protected/below/conf", "home/own/note"] {
        put(&cluster, name, name);
    }
    ["home", "home/own", "home/own/note"].iter().for_each(|name| give(&cluster, name, USER));
    Some(cluster)
}

fn give(cluster: &Cluster, name: &str, uid: u32) {
    lchown(cluster.sandbox.work(name), Some(uid), Some(uid)).unwrap();
}

fn link(cluster: &Cluster, name: &str, target: &str, uid: u32) {
    symlink(target, cluster.sandbox.work(name)).unwrap();
    give(cluster, name, uid);
}

fn metadata(cluster: &Cluster, name: &str) -> fs::Metadata {
    fs::symlink_metadata(cluster.sandbox.work(name)).unwrap()
}

#[tokio::test]
async fn a_users_link_to_something_of_roots_is_refused_wherever_it_stands() {
    let Some(cluster) = cluster().await else { return };
    let work = |name: &str| cluster.sandbox.work(name);
    link(&cluster, "home/www", &work("protected"), USER);
    link(&cluster, "home/winding", "own/../../protected", USER);
    link(&cluster, "home/file", "../protected/conf", USER);
    link(&cluster, "home/dangling", "../protected/new", USER);
    link(&cluster, "roots", "home/www", 0);
    link(&cluster, "trusted", "protected", 0);
    link(&cluster, "home/through-roots", "../trusted", USER);
    let before = snapshot(work("protected"));
    let paths = ["home/www", "home/www/", "home/www/below", "home/winding", "roots", "home/through-roots"];
    for path in paths.into_iter().chain(["home/www/new/deeper", "home/dangling/new"]) {
        for (src, options) in
            [("site", &["--owner", "4101", "--delete"][..]), ("site/page", &[]), ("site", &["--dry-run"])]
        {
            sync(&cluster, src, path, options).await.exits(1).says(REFUSAL).says("--follow-unsafe-links");
        }
        cluster.cli(["fetch", "h1:/proc/version", path]).run().await.exits(2).says(REFUSAL);
    }
    for path in paths.into_iter().chain(["home/file", "home/www/conf"]) {
        cluster.cli(["fetch", &format!("h1:{}", work(path)), "out"]).run().await.exits(1).says(REFUSAL);
        sync(&cluster, path, "copy", &[]).await.exits(2).says(REFUSAL);
    }
    assert_eq!((snapshot(work("protected")), metadata(&cluster, "protected").uid()), (before.clone(), 0));
    assert!(snapshot(work("out")).is_empty() && !Path::new(&work("copy")).exists());

    // A link to a file is replaced, so it need not be followed.
    assert_eq!(changes(&cluster, "site/page", "home/file", &["--in-place"]).await, ["updated home/file"]);
    assert_eq!(snapshot(work("protected")), before);
}

#[tokio::test]
async fn a_link_of_roots_or_of_its_targets_owner_or_of_the_jobs_user_is_followed() {
    let Some(cluster) = cluster().await else { return };
    link(&cluster, "home/current", "own", USER);
    link(&cluster, "roots", "home/current", 0);
    assert_eq!(changes(&cluster, "site", "roots", &[]).await, ["created roots/page"]);
    let fetch = cluster.cli(["fetch", &format!("h1:{}", cluster.sandbox.work("roots/page")), "home/current/out"]);
    fetch.run().await.exits(0);
    assert_eq!(cluster.sandbox.read("home/own/out/h1/page"), "site/page");

    chmod(cluster.sandbox.work("protected"), 0o777);
    link(&cluster, "home/www", "../protected", USER);
    assert_eq!(changes(&cluster, "site", "home/www", &["--user", "4101"]).await, ["created home/www/page"]);
    sync(&cluster, "site", "home/www", &["--user", "4102"]).await.exits(1).says(REFUSAL);
}

#[tokio::test]
async fn the_opt_out_follows_any_link_at_both_ends() {
    let Some(cluster) = cluster().await else { return };
    link(&cluster, "home/www", "../protected", USER);
    link(&cluster, "home/latest", "../site/page", USER);
    let option = ["--follow-unsafe-links"];
    assert_eq!(changes(&cluster, "home/latest", "home/www", &option).await, ["created home/www/latest"]);
    let fetch = cluster.cli(["fetch", &format!("h1:{}", cluster.sandbox.work("home/latest")), "home/www/out"]);
    assert!(fetch.args(option).run().await.exits(0).stdout.contains("in home/www/out/h1"));
    assert_eq!(
        ["protected/latest", "protected/out/h1/latest"].map(|name| cluster.sandbox.read(name)),
        ["site/page"; 2]
    );
}

#[tokio::test]
async fn a_link_that_keeps_changing_places_with_a_directory_is_never_followed() {
    let Some(cluster) = cluster().await else { return };
    link(&cluster, "home/other", "../protected", USER);
    let (before, source) = (snapshot(cluster.sandbox.work("protected")), source(&cluster, "site").await);
    let [one, other] = ["home/own", "home/other"].map(|name| cluster.sandbox.work(name));
    let running = Arc::new(AtomicBool::new(true));
    let watched = Arc::downgrade(&running);
    let swapper = std::thread::spawn(move || {
        while watched.upgrade().is_some_and(|running| running.load(Ordering::Relaxed)) {
            renameat_with(CWD, &one, CWD, &other, RenameFlags::EXCHANGE).unwrap();
            std::thread::yield_now();
        }
    });
    let dests = ["home/own", "home/own/below"].into_iter().cycle().take(60);
    let ended = join_all(dests.map(|dest| cluster.execute("h1", step(&cluster, source.clone(), dest)))).await;
    running.store(false, Ordering::Relaxed);
    swapper.join().unwrap();
    assert!(ended.iter().all(|ended| ended.stderr().is_empty() || ended.stderr().contains(REFUSAL)));
    assert_eq!(snapshot(cluster.sandbox.work("protected")), before);
}

#[tokio::test]
async fn a_file_that_a_user_put_there_first_is_not_adopted() {
    let Some(cluster) = cluster().await else { return };
    for options in
        [&["--owner", "root:root"][..], &["--owner", "root", "--in-place", "--keep-modes"], &["--owner", ":0"]]
    {
        let path = put(&cluster, "home/page", "site/page");
        give(&cluster, "home/page", USER);
        chmod(&path, 0o4666);
        let (mut open, before) =
            (fs::File::options().append(true).open(&path).unwrap(), metadata(&cluster, "home/page"));
        assert_eq!(changes(&cluster, "site/page", "home/page", options).await, ["adjusted home/page"]);
        open.write_all(b" and more").unwrap();
        let after = metadata(&cluster, "home/page");
        assert_eq!(cluster.sandbox.read("home/page"), "site/page", "{options:?}");
        assert_eq!((after.mode() & 0o7022, after.modified().unwrap()), (0, before.modified().unwrap()), "{options:?}");
        assert_eq!(changes(&cluster, "site/page", "home/page", options).await, [""; 0]);
    }
}

#[tokio::test]
async fn what_is_taken_from_a_user_grants_no_more_than_if_it_were_new() {
    let Some(cluster) = cluster().await else { return };
    let work = |name: &str| cluster.sandbox.work(name);
    let modes = [("", 0o750), ("/drop", 0o1770), ("/drop/key", 0o660)];
    put(&cluster, "src/drop/key", "secret");
    symlink("drop/key", work("src/link")).unwrap();
    modes.iter().for_each(|(name, mode)| chmod(work(&format!("src{name}")), *mode));
    fs::create_dir(work("shared")).unwrap();
    chmod(work("shared"), 0o1777);
    let cases = [
        (&["--owner", "root"][..], 0),
        (&["--owner", "root", "--keep-modes", "--in-place"], 0),
        (&["--owner", "root:77", "--keep-modes"], 77),
        (&["--owner", "4102"], 0),
    ];
    for (number, (options, gid)) in cases.into_iter().enumerate() {
        let dest = format!("shared/{number}");
        put(&cluster, format!("{dest}/drop/key"), "");
        link(&cluster, &format!("{dest}/link"), "drop/key", USER);
        for name in modes.map(|(name, _)| format!("{dest}{name}")) {
            give(&cluster, &name, USER);
            chmod(work(&name), 0o2777);
        }
        let dry = sync(&cluster, "src", &dest, &[options, &["--dry-run"]].concat()).await.exits(0);
        let real = sync(&cluster, "src", &dest, options).await.exits(0);
        for (output, verb) in [(dry, "would narrow"), (real, "narrows")] {
            assert_eq!(output.stderr.matches("to keep the group 4101").count(), usize::from(gid == 0), "{output:?}");
            output.says(&format!("{verb} the mode of {} from 2777 to 0750", work(&dest)));
        }
        for (name, mode) in modes.into_iter().chain([("/link", 0o777)]) {
            let found = metadata(&cluster, &format!("{dest}{name}"));
            assert_eq!((found.mode() & 0o7777, found.gid()), (mode, gid), "{name:?} with {options:?}");
        }
        assert_eq!(changes(&cluster, "src", &dest, options).await, [""; 0]);
    }
}

#[tokio::test]
async fn a_taken_entry_gets_the_group_of_a_set_gid_parent_and_one_of_roots_keeps_its_group_and_mode() {
    let Some(cluster) = cluster().await else { return };
    let work = |name: &str| cluster.sandbox.work(name);
    ["team/users/page", "team/file", "team/roots/page"].iter().for_each(|name| _ = put(&cluster, name, "old"));
    ["team/users", "team/file"].iter().for_each(|name| give(&cluster, name, USER));
    for (name, gid, mode) in [("team", 77, 0o2775), ("team/roots", 78, 0o775), ("team/roots/page", 78, 0o664)] {
        lchown(work(name), None, Some(gid)).unwrap();
        chmod(work(name), mode);
    }
    chmod(work("site"), 0o700);
    for (src, dest) in [("site", "team/users"), ("site/page", "team/file"), ("site", "team/roots")] {
        changes(&cluster, src, dest, &["--owner", "4102", "--keep-modes"]).await;
    }
    let found = ["team/users", "team/file", "team/roots", "team/roots/page"].map(|name| metadata(&cluster, name));
    assert_eq!(found.each_ref().map(|found| found.gid()), [77, 77, 78, 78]);
    assert_eq!([&found[2], &found[3]].map(|found| found.mode() & 0o7777), [0o775, 0o664]);
}

#[tokio::test]
async fn a_fetch_is_closed_to_a_user_who_could_have_made_the_hosts_directory_first() {
    let Some(cluster) = cluster().await else { return };
    let work = |name: &str| cluster.sandbox.work(name);
    for (name, mode) in [("conf", 0o644), ("below", 0o755), ("below/conf", 0o644)] {
        chmod(work(&format!("protected/{name}")), mode);
    }
    // The owner and mode of DEST_DIR, whether the user owns DEST_DIR/h1, who ran sudo, and whether the files are closed.
    let cases = [
        (0, 0o1777, true, None, true),
        (USER, 0o755, true, None, true),
        (USER, 0o755, true, Some("4102"), true),
        (USER, 0o755, true, Some("4101"), false),
        (0, 0o755, true, None, false),
        (USER, 0o755, false, None, false),
    ];
    for (number, (owner, mode, is_users, caller, is_closed)) in cases.into_iter().enumerate() {
        let dest = format!("out{number}");
        fs::create_dir(work(&dest)).unwrap();
        give(&cluster, &dest, owner);
        chmod(work(&dest), mode);
        if is_users {
            fs::create_dir_all(work(&format!("{dest}/h1/below"))).unwrap();
            ["h1", "h1/below"].iter().for_each(|name| give(&cluster, &format!("{dest}/{name}"), USER));
        }
        let fetch = cluster.cli(["fetch", &format!("h1:{}", work("protected")), &dest]);
        let output = fetch.envs(caller.map(|uid| ("SUDO_UID", uid))).run().await.exits(0);
        assert_eq!(output.stderr.contains("belongs to user 4101"), is_closed, "case {number}");
        for name in ["conf", "below/conf"] {
            let found = metadata(&cluster, &format!("{dest}/h1/{name}"));
            let expected = if is_closed { 0o600 } else { 0o644 };
            assert_eq!((found.uid(), found.mode() & 0o777), (0, expected), "case {number}");
        }
        assert_eq!(metadata(&cluster, &format!("{dest}/h1")).uid(), if is_users { USER } else { 0 });
    }
}

#[tokio::test]
async fn a_hard_link_is_written_in_place_only_where_no_other_user_could_have_made_it() {
    let Some(cluster) = cluster().await else { return };
    for name in ["home/conf", "protected/twin"] {
        fs::hard_link(cluster.sandbox.work("protected/conf"), cluster.sandbox.work(name)).unwrap();
    }
    chmod(cluster.sandbox.work("protected"), 0o755);
    sync(&cluster, "site/page", "home/conf", &["--in-place"]).await.exits(1).says("is a hard link");
    assert_eq!(cluster.sandbox.read("protected/conf"), "protected/conf");
    assert_eq!(changes(&cluster, "site/page", "protected/twin", &["--in-place"]).await, ["updated protected/twin"]);
    assert_eq!(cluster.sandbox.read("protected/conf"), "site/page");
}

#[tokio::test]
async fn a_steps_working_directory_is_under_the_rule_too() {
    let Some(cluster) = cluster().await else { return };
    link(&cluster, "home/www", "../protected", USER);
    let mut step = step(&cluster, source(&cluster, "site").await, "");
    step.cwd = cluster.sandbox.work("home/www");
    if let leasehand_client::Action::Sync(sync) = &mut step.action {
        sync.dest = "new".into();
    }
    let ended = cluster.execute("h1", step).await;
    assert!(ended.job().reason.contains(REFUSAL), "{:?}", ended.job());
    assert!(!Path::new(&cluster.sandbox.work("protected/new")).exists());
}
