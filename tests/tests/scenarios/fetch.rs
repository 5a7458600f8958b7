//! What `fetch` writes, from honest hosts and from others.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use leasehand_client::{Action, Error, Fetch, Fetched, JobState, Step};
use leasehand_proto::v1::fetch_frame::Body;
use leasehand_proto::v1::{EntryKind, FetchFrame, TreeEntry};
use leasehand_tests::harness::{Cluster, is_root, skip};
use leasehand_transport::fingerprint;
use prost::Message;

use crate::noise;
use crate::sync::{chmod, odd_tree, put, snapshot};

fn entry(kind: EntryKind, path: &str, target: &str) -> Vec<Body> {
    let (path, target) = (path.to_owned().into(), target.to_owned().into());
    vec![Body::Entry(TreeEntry { path, target, kind: kind.into(), mode: 0o7777, ..Default::default() })]
}

fn dir(path: &str) -> Vec<Body> {
    entry(EntryKind::Directory, path, "")
}

fn file(path: &str) -> Vec<Body> {
    let hex = fingerprint(b"new");
    let sha256 = (0..32).map(|index| u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap()).collect();
    [entry(EntryKind::File, path, ""), vec![Body::Data("new".into()), Body::Sha256(sha256)]].concat()
}

fn stream(entries: &[Vec<Body>]) -> Vec<u8> {
    let mut bytes = b"LHFETCH\x01".to_vec();
    for body in entries.concat().into_iter().chain([Body::End(entries.len() as u64)]) {
        let frame = FetchFrame { body: Some(body) }.encode_to_vec();
        bytes.extend((frame.len() as u32).to_be_bytes().into_iter().chain(frame));
    }
    bytes
}

/// Has the host send exactly these bytes, and unpacks them into `out`.
async fn unpack(cluster: &Cluster, bytes: &[u8]) -> Result<Fetched, Error> {
    cluster.sandbox.write("stream", bytes);
    let ended = cluster.execute("h1", cluster.shell("cat stream")).await;
    cluster.client.unpack(&ended.job().attempts[0], cluster.sandbox.work("out")).await
}

#[tokio::test]
async fn each_hosts_tree_arrives_exactly_in_a_directory_of_its_own() {
    let cluster = Cluster::start(2).await;
    let work = |name: &str| cluster.sandbox.work(name);
    odd_tree(&cluster);
    let expected = snapshot(work("src"));
    put(&cluster, "src/a/left.out", "");
    cluster.sandbox.program("mkfifo").args(["src/pipe"]).run().await.exits(0);
    put(&cluster, "out/h1/large", "old");
    let command = cluster.cli(["fetch", &format!("all:{}", work("src")), "out", "--exclude", "*.out"]);
    let output = command.run().await.exits(0).says("h2: skipped");
    assert!(output.sorted_lines()[0].starts_with("h1: 11 files ("), "{}", output.stdout);
    assert_eq!(["out/h1", "out/h2"].map(|dir| snapshot(work(dir))), [expected.clone(), expected]);
    let run = command.clone().args(["--json"]).run().await.exits(0).json();
    assert_eq!(
        (&run["jobs"][1]["fetched"]["dir"], &run["jobs"][1]["fetched"]["files"]),
        (&"out/h2".into(), &11.into())
    );
    let lines = command.clone().args(["--json-lines"]).run().await.exits(0).json_lines();
    assert_eq!(lines.iter().filter(|line| line["tag"].as_str().unwrap().ends_with("/fetched")).count(), 2);
    assert!(command.on_terminal().run().await.exits(0).stdout.contains("[2/2] fetching [####"));
}

#[tokio::test]
async fn a_lone_file_keeps_its_name_and_a_failure_says_why() {
    let mut cluster = Cluster::start(1).await;
    cluster.cli(["fetch", "h1:/proc/version", "out"]).run().await.exits(0);
    assert_eq!(cluster.sandbox.read("out/h1/version"), fs::read_to_string("/proc/version").unwrap());
    let missing = cluster.cli(["fetch", &format!("h1:{}", cluster.sandbox.work("missing")), "none"]);
    missing.run().await.exits(1).says("missing: No such file");
    assert!(snapshot(cluster.sandbox.work("none")).is_empty());
    cluster.cli(["fetch", "out", "h1:/proc/version"]).run().await.exits(2).says("TARGET:SRC");
    put(&cluster, "blocked/h1/version/file", "");
    cluster.cli(["fetch", "h1:/proc/version", "blocked"]).run().await.exits(1).says("could not be unpacked");
    cluster.agents[0].stop().await;
    cluster.wait_for_host("h1", leasehand_client::HostState::Offline).await;
    missing.run().await.exits(3);
}

#[tokio::test]
async fn a_fetch_has_only_the_rights_of_its_user() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    chmod(put(&cluster, "secret", "secret"), 0o600);
    let command = cluster.cli(["fetch", &format!("h1:{}", cluster.sandbox.work("secret")), "out", "--user", "nobody"]);
    command.run().await.exits(1).says("Permission denied");
    assert!(snapshot(cluster.sandbox.work("out")).is_empty());
    chmod(put(&cluster, "unlisted/file", "").parent().unwrap(), 0o711);
    let command =
        cluster.cli(["fetch", &format!("h1:{}", cluster.sandbox.work("unlisted")), "out", "--user", "nobody"]);
    command.run().await.exits(1).says("Permission denied");
}

#[tokio::test]
async fn a_fetch_past_its_output_limit_fails_and_leaves_no_short_file() {
    let cluster = Cluster::start(1).await;
    let (mut fetch, mut step) = (Fetch::default(), Step::default());
    fetch.src = cluster.sandbox.write("large", noise(1 << 20));
    (step.action, step.max_output) = (Action::Fetch(fetch), Some(600_000));
    let ended = cluster.execute("h1", step).await;
    assert!(ended.job().state == JobState::Failed && ended.stderr().contains("max_output"), "{}", ended.stderr());
    let error = cluster.client.unpack(&ended.job().attempts[0], cluster.sandbox.work("out")).await.unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
    assert!(snapshot(cluster.sandbox.work("out/h1")).is_empty());
}

#[tokio::test]
async fn a_hostile_stream_is_refused_and_writes_nothing_outside_its_directory() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    let victim = put(&cluster, "outside/victim", "old");
    put(&cluster, "out/h1/kept", "old");
    let (outside, link) = (snapshot(work("outside")), || entry(EntryKind::Link, "link", &work("outside")));
    let whole = stream(&[file("kept")]);
    let mut damaged = file("kept");
    damaged[1] = Body::Data("bad".into());
    let deep: Vec<_> = (0..200).map(|depth| dir(&vec!["d"; depth].join("/"))).collect();
    for (bytes, says) in [
        (stream(&[file("../../outside/victim")]), "not a plain relative path"),
        (stream(&[dir(""), file(victim.to_str().unwrap())]), "not a plain relative path"),
        (stream(&[dir(""), dir(".."), file("../h2")]), "not a plain relative path"),
        (stream(&[dir(""), file("a\0b")]), "not a plain relative path"),
        (stream(&[file("")]), "not a plain relative path"),
        (stream(&[dir(""), link(), file("link/victim")]), "not inside a directory"),
        (stream(&[dir(""), file("link/victim")]), "not inside a directory"),
        (stream(&[dir(""), link(), dir("link"), file("link/victim")]), "repeated"),
        (stream(&[dir(""), entry(EntryKind::Unknown, "device", "")]), "unknown kind"),
        (stream(&[damaged]), "does not match its SHA-256"),
        (stream(&[[entry(EntryKind::File, "kept", ""), vec![Body::Hole(u64::MAX)]].concat()]), "limit of 16TiB"),
        (stream(&deep), "limit of 128 levels"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (whole[..24].to_vec(), "cut short"),
        (b"LHFETCH\x01\xff\xff\xff\xff".to_vec(), "the limit is"),
        (b"LHFETCH\x02".to_vec(), "format 2"),
        (b"Welcome to this host".to_vec(), "not the output of a fetch"),
    ] {
        let error = unpack(&cluster, &bytes).await.unwrap_err();
        assert!(matches!(&error, Error::Protocol(text) if text.contains(says)), "{error:?} lacks {says:?}");
        assert_eq!(snapshot(work("outside")), outside);
        assert!(snapshot(work("out")).keys().all(|path| path.starts_with("h1")));
        assert_eq!(cluster.sandbox.read("out/h1/kept"), "old");
    }
}

#[tokio::test]
async fn links_from_an_earlier_fetch_are_not_followed_and_set_id_bits_are_dropped() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    put(&cluster, "outside/victim", "old");
    let outside = snapshot(work("outside"));
    let link = |name, target| entry(EntryKind::Link, name, &work(target));
    unpack(&cluster, &stream(&[dir(""), link("a", "outside"), link("b", "outside/victim")])).await.unwrap();
    let fetched = unpack(&cluster, &stream(&[dir(""), dir("a"), file("a/victim"), file("b")])).await.unwrap();
    let written = snapshot(fetched.dir);
    assert_eq!(["a", "a/victim", "b"].map(|name| written[Path::new(name)].0), [0o40755, 0o100755, 0o100755]);

    fs::remove_dir_all(work("out/h1")).unwrap();
    symlink(work("outside"), work("out/h1")).unwrap();
    assert!(matches!(unpack(&cluster, &stream(&[file("victim")])).await, Err(Error::Io(_))));
    assert_eq!(snapshot(work("outside")), outside);
}

#[tokio::test]
async fn holes_take_no_space_on_the_way_or_at_the_end() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    let (data, far) = (noise(600_000), 1 << 40);
    let files =
        [("both", 9 << 20, vec![1 << 20, 5 << 20]), ("empty", 3 << 20, vec![]), ("far", far + 600_000, vec![0, far])];
    for (name, size, offsets) in &files {
        let file = fs::File::options().write(true).open(put(&cluster, format!("src/{name}"), "")).unwrap();
        file.set_len(*size).unwrap();
        offsets.iter().for_each(|offset| file.write_all_at(&data, *offset).unwrap());
    }
    let run = cluster.cli(["fetch", &format!("h1:{}", work("src")), "out", "--json"]).run().await.exits(0).json();
    assert_eq!(run["jobs"][0]["fetched"]["bytes"], files.iter().map(|(_, size, _)| size).sum::<u64>());
    for (name, size, offsets) in &files {
        let (file, mut found) = (fs::File::open(work(&format!("out/h1/{name}"))).unwrap(), vec![0; data.len()]);
        assert_eq!(file.metadata().unwrap().len(), *size, "{name}");
        assert!(file.metadata().unwrap().blocks() * 512 < 2 << 20, "{name}");
        assert!(
            offsets.iter().all(|offset| file.read_exact_at(&mut found, *offset).is_ok() && found == data),
            "{name}"
        );
    }
    assert!(fs::read(work("out/h1/both")).unwrap() == fs::read(work("src/both")).unwrap());
    let stored = snapshot(cluster.sandbox.path("controller-0/blobs/output"));
    assert!(stored.values().map(|(_, content)| content.len()).sum::<usize>() < 3 << 20);

    // A caller that has not asked for holes may be unable to read them.
    let (mut fetch, mut step) = (Fetch::default(), Step::default());
    fetch.src = work("src/empty");
    step.action = Action::Fetch(fetch);
    assert!(cluster.execute("h1", step).await.bytes(leasehand_client::Stream::Stdout).len() > 3 << 20);
}

#[tokio::test]
async fn files_directories_and_links_keep_their_times() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    for number in 0..100 {
        put(&cluster, format!("src/{number}/inner/file"), "text");
    }
    symlink("nowhere", work("src/link")).unwrap();
    cluster.sandbox.program("touch").args(["-h", "-d", "@1500000000", "src/link"]).run().await.exits(0);
    let (paths, before_1970) = (Vec::from_iter(snapshot(work("src")).into_keys()), UNIX_EPOCH - Duration::new(500, 7));
    for (path, number) in paths.iter().filter(|path| !path.ends_with("link")).zip(0..) {
        let file = fs::File::open(Path::new(&work("src")).join(path)).unwrap();
        file.set_modified(before_1970 + Duration::from_secs(number * 100)).unwrap();
    }
    cluster.cli(["fetch", &format!("h1:{}", work("src")), "out"]).run().await.exits(0);
    for path in paths {
        let time = |top| Path::new(&work(top)).join(&path).symlink_metadata().unwrap().modified().unwrap();
        assert_eq!(time("out/h1"), time("src"), "{path:?}");
    }
}
