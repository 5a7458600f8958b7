//! What `sync` leaves on hosts, and what it says.

pub mod breaks;
mod metadata;
mod scale;
pub mod storage;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use leasehand_client::{Action, FileSync, Source, SourceOptions, Step};
use leasehand_tests::harness::{Cluster, Output, is_root, skip};

use crate::noise;

const NOBODY: u32 = 65534;

/// Everything below a directory: each path's type and mode, and its content or target.
pub fn snapshot(top: impl AsRef<Path>) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let (mut all, mut dirs) = (BTreeMap::new(), vec![top.as_ref().to_owned()]);
    while let Some(dir) = dirs.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            let found = path.symlink_metadata().unwrap();
            let content = match fs::read_link(&path) {
                Ok(target) => target.as_os_str().as_bytes().into(),
                Err(_) if found.is_file() => fs::read(&path).unwrap(),
                Err(_) => Vec::new(),
            };
            all.insert(path.strip_prefix(&top).unwrap().to_owned(), (found.mode(), content));
            dirs.extend(found.is_dir().then_some(path));
        }
    }
    all
}

/// Writes a file in the working directory, with its parents.
pub fn put(cluster: &Cluster, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
    let path = Path::new(&cluster.sandbox.work("")).join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Fills `src` with every kind of entry, under awkward names.
pub fn odd_tree(cluster: &Cluster) {
    for name in [&b"new\nline"[..], b"-rf", b"caf\xe9", b"a b/$(id) *", b"a.b", b"a/b/c/deep", &[b'x'; 255]] {
        put(cluster, Path::new("src").join(OsStr::from_bytes(name)), name);
    }
    put(cluster, "src/empty", "");
    put(cluster, "src/twin", "-rf");
    put(cluster, "src/large", noise(300_000));
    chmod(put(cluster, "src/a/run", "#!/bin/sh\n"), 0o750);
    fs::create_dir(cluster.sandbox.work("src/hollow")).unwrap();
    chmod(cluster.sandbox.work("src/hollow"), 0o710);
    for (target, name) in [("a/run", "relative"), ("/nowhere", "dangling"), (".", "loop")] {
        symlink(target, cluster.sandbox.work(&format!("src/{name}"))).unwrap();
    }
}

pub async fn sync(cluster: &Cluster, src: &str, dest: &str, options: &[&str]) -> Output {
    cluster.cli(["sync", src, &format!("h1:{}", cluster.sandbox.work(dest))]).args(options).run().await
}

/// The lines of a sync that succeeds, with paths counted from the working directory.
pub async fn changes(cluster: &Cluster, src: &str, dest: &str, options: &[&str]) -> Vec<String> {
    let output = sync(cluster, src, dest, options).await.exits(0);
    let line = |line: &str| line.strip_prefix("h1: ").unwrap().replace(&cluster.sandbox.work(""), "");
    let lines: Vec<_> = output.sorted_lines().into_iter().map(line).collect();
    output.says(if lines.is_empty() { "0 changed, 1 unchanged" } else { "1 changed (h1), 0 unchanged" });
    lines
}

pub async fn source(cluster: &Cluster, src: &str) -> Source {
    cluster.client.source(cluster.sandbox.work(src), &SourceOptions::default()).await.unwrap()
}

pub fn step(cluster: &Cluster, source: Source, dest: &str) -> Step {
    let (mut sync, mut step) = (FileSync::default(), Step::default());
    (sync.sources, sync.dest) = (vec![source], cluster.sandbox.work(dest));
    step.action = Action::Sync(sync);
    step
}

#[tokio::test]
async fn a_tree_arrives_exactly_and_only_a_difference_counts_as_a_change() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    odd_tree(&cluster);
    let created = changes(&cluster, "src", "new/dest", &[]).await;
    assert_eq!(snapshot(work("new/dest")), snapshot(work("src")));
    assert_eq!(created.len(), snapshot(work("src")).len() + 1);
    for line in [r"created new/dest/new\nline", r"created new/dest/caf\xe9"] {
        assert!(created.iter().any(|found| found == line), "{created:?}");
    }
    let inode = || fs::metadata(work("new/dest/large")).unwrap().ino();
    let before = inode();
    assert_eq!(changes(&cluster, "src/", "new/dest/", &[]).await, [""; 0]);

    // The same size and time hide nothing.
    let modified = fs::metadata(work("new/dest/a.b")).unwrap().modified().unwrap();
    fs::File::open(put(&cluster, "new/dest/a.b", "A.B")).unwrap().set_modified(modified).unwrap();
    chmod(work("src/large"), 0o600);
    chmod(work("new/dest/a"), 0o700);
    let expected = ["adjusted new/dest/a", "adjusted new/dest/large", "updated new/dest/a.b"];
    assert_eq!(changes(&cluster, "src", "new/dest", &[]).await, expected);
    assert_eq!((snapshot(work("new/dest")), inode()), (snapshot(work("src")), before));
    let run = sync(&cluster, "src", "new/dest", &["--json"]).await.exits(0).json();
    assert_eq!(run["jobs"][0]["outputs"]["changed"], "false");
}

#[tokio::test]
async fn a_file_goes_to_its_destination_or_into_it() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "file", "text");
    assert_eq!(changes(&cluster, "file", "a/b/other", &[]).await, ["created a/b/other"]);
    assert_eq!(changes(&cluster, "file", "a/b", &["--delete"]).await, ["created a/b/file"]);
    assert_eq!(changes(&cluster, "file", "c/", &["--mode", "640"]).await, ["created c/file"]);
    assert_eq!(snapshot(cluster.sandbox.work("c"))[Path::new("file")], (0o100640, b"text".into()));
    assert_eq!(cluster.sandbox.read("a/b/other"), "text");
    sync(&cluster, "a", "file", &[]).await.exits(1).says("is not a directory");
}

#[tokio::test]
async fn types_change_and_nothing_is_written_through_a_link() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    for name in ["was-file/x", "was-link/secret", "was-file-link", "was-hard-link", "was-full", "was-empty"] {
        chmod(put(&cluster, format!("src/{name}"), "new"), 0o644);
    }
    symlink("elsewhere", work("src/now-link")).unwrap();
    for name in ["outside/secret", "dest/was-file", "dest/was-full/x", "dest/now-link/x"] {
        put(&cluster, name, "old");
    }
    chmod(put(&cluster, "outside/same", "new"), 0o600);
    fs::create_dir(work("dest/was-empty")).unwrap();
    fs::hard_link(work("outside/same"), work("dest/was-hard-link")).unwrap();
    for (target, name) in [("outside", "was-link"), ("outside/secret", "was-file-link"), ("outside", "extra")] {
        symlink(work(target), work(&format!("dest/{name}"))).unwrap();
    }
    let (outside, before) = (snapshot(work("outside")), snapshot(work("dest")));
    sync(&cluster, "src", "dest", &[]).await.exits(1).says("is a directory that is not empty");
    assert_eq!(snapshot(work("dest")), before);
    changes(&cluster, "src", "dest", &["--delete"]).await;
    assert_eq!((snapshot(work("dest")), snapshot(work("outside"))), (snapshot(work("src")), outside));
}

#[tokio::test]
async fn delete_removes_what_the_source_lacks_and_never_what_is_excluded() {
    let cluster = Cluster::start(1).await;
    for name in ["keep", "new.log", "cache/x"] {
        put(&cluster, format!("src/{name}"), "");
    }
    for name in ["extra", "old.log", "gone/a/b", "half/x", "half/y.log", "cache/y"] {
        put(&cluster, format!("dest/{name}"), "");
    }
    let excludes = ["--exclude", "*.log", "--exclude", "/cache/"];
    assert_eq!(changes(&cluster, "src", "dest", &excludes).await, ["created dest/keep"]);
    let deleted = changes(&cluster, "src", "dest", &[&excludes[..], &["--delete"]].concat()).await;
    assert_eq!(deleted, ["extra", "gone", "gone/a", "gone/a/b", "half/x"].map(|name| format!("deleted dest/{name}")));
    let left: Vec<_> = snapshot(cluster.sandbox.work("dest")).into_keys().collect();
    assert_eq!(left, ["cache", "cache/y", "half", "half/y.log", "keep", "old.log"].map(PathBuf::from));
}

#[tokio::test]
async fn owners_are_given_or_kept_and_a_set_id_bit_survives() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let of = |name: &str| fs::symlink_metadata(cluster.sandbox.work(name)).unwrap();
    chmod(put(&cluster, "src/dir/file", "new"), 0o4755);
    symlink("file", cluster.sandbox.work("src/dir/link")).unwrap();
    chown(put(&cluster, "dest/dir/file", "old"), Some(1234), Some(5678)).unwrap();
    changes(&cluster, "src", "dest", &[]).await;
    assert_eq!((of("dest/dir/file").uid(), of("dest/dir/file").gid()), (1234, 5678));
    let adjusted = changes(&cluster, "src", "dest", &["--owner", "nobody:77"]).await;
    for name in ["dest", "dest/dir", "dest/dir/file", "dest/dir/link"] {
        assert!(adjusted.contains(&format!("adjusted {name}")), "{adjusted:?}");
        assert_eq!((of(name).uid(), of(name).gid()), (NOBODY, 77), "{name}");
    }
    assert_eq!(of("dest/dir/file").mode(), 0o104755);
    assert_eq!(changes(&cluster, "src", "dest", &["--owner", ":77"]).await, [""; 0]);
    sync(&cluster, "src", "dest", &["--owner", "no-such"]).await.exits(1).says("no user \"no-such\"");
}

#[tokio::test]
async fn a_sync_has_only_the_rights_of_its_user() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let (work, nobody) = (|name: &str| cluster.sandbox.work(name), ["--user", "nobody", "--delete"]);
    put(&cluster, "src/closed/file", "one");
    chmod(work("src/closed"), 0o555);
    changes(&cluster, "src", "own", &nobody).await;
    put(&cluster, "src/closed/file", "two");
    assert_eq!(changes(&cluster, "src", "own", &nobody).await, ["updated own/closed/file"]);
    assert_eq!(changes(&cluster, "src", "own", &nobody).await, [""; 0]);
    assert_eq!(snapshot(work("own")), snapshot(work("src")));
    assert_eq!(fs::metadata(work("own/closed/file")).unwrap().uid(), NOBODY);

    put(&cluster, "roots/file", "root's");
    sync(&cluster, "src/closed/file", "roots/", &nobody).await.exits(1).says("Permission denied");
    chmod(work("roots"), 0o777);
    sync(&cluster, "src/closed/file", "roots/", &nobody).await.exits(1).says("an owner or group that this user");
    assert_eq!((cluster.sandbox.read("roots/file"), snapshot(work("roots")).len()), ("root's".into(), 1));
}

#[tokio::test]
async fn a_template_is_expanded_for_each_host() {
    let cluster = Cluster::start(2).await;
    put(&cluster, "src/conf", "name={{ host.name }}\r\n");
    let dest = format!("all:{}", cluster.sandbox.work("{{ host.name }}"));
    let command = cluster.cli(["sync", "src", &dest, "--template"]);
    command.run().await.exits(0).says("2 changed (h1, h2), 0 unchanged");
    assert_eq!(["h1/conf", "h2/conf"].map(|name| cluster.sandbox.read(name)), ["name=h1\r\n", "name=h2\r\n"]);
    put(&cluster, "h2/conf", "edited");
    command.run().await.exits(0).says("1 changed (h2), 1 unchanged");
    changes(&cluster, "src", "plain", &[]).await;
    assert_eq!(cluster.sandbox.read("plain/conf"), "name={{ host.name }}\r\n");
    for (content, says) in [(vec![0xff], "not UTF-8"), (vec![b'x'; 600_000], "512KiB"), (b"{{ hots }}".into(), "hots")]
    {
        put(&cluster, "src/bad", content);
        command.run().await.exits(2).says(says);
    }
}

#[tokio::test]
async fn a_special_file_is_skipped_or_refused_and_bad_input_runs_nothing() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "src/file", "text");
    cluster.sandbox.program("mkfifo").args(["src/pipe"]).run().await.exits(0);
    for (src, options, says) in [
        ("src/pipe", &[][..], "is a device, socket or pipe"),
        ("missing", &[], "cannot read missing"),
        ("missing", &["--plan"], "cannot read missing"),
        ("src", &["--mode", "rw"], "octal"),
        ("src", &["--exclude", "*.[ch]"], "only `*`, `?` and `**`"),
        ("src", &["--user", ""], "--user is empty"),
    ] {
        sync(&cluster, src, "dest", options).await.exits(2).says(says);
    }
    cluster.cli(["sync", "src", "h1"]).run().await.exits(2).says("TARGET:DEST");
    assert!(sync(&cluster, "src", "dest", &["--plan"]).await.exits(0).stdout.contains("step sync"));
    assert!(cluster.client.runs(Default::default(), 0).await.unwrap().is_empty());
    assert!(storage::stored(&cluster).is_empty());

    sync(&cluster, "src", "dest", &[]).await.exits(0).says("skipped src/pipe");
    assert_eq!(snapshot(cluster.sandbox.work("dest")).len(), 1);
    sync(&cluster, "src/file", "src/pipe", &[]).await.exits(1).says("is a device, socket or pipe");
}

#[tokio::test]
async fn a_terminal_gets_a_bar_and_a_key_makes_one_run() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "file", noise(1 << 20));
    let command = cluster.cli(["sync", "file", &format!("h1:{}", cluster.sandbox.work("copy")), "--key", "k"]);
    assert!(command.clone().on_terminal().run().await.exits(0).stdout.contains("####] 1MiB of 1MiB"));
    let again = command.args(["--detach", "--json"]).run().await.exits(0).json();
    assert_eq!(again["existing"], true);
}
