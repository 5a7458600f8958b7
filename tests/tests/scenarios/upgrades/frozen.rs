//! What a public release recorded never changes, or a break of compatibility could be hidden by recording it again.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use leasehand_tests::harness::Sandbox;

use super::{ROOT, recorded_releases};

const CHECKSUMS: &str = "tests/fixtures/frozen.sha256";

#[test]
fn no_file_of_a_release_has_changed() {
    assert_eq!(changes(ROOT.as_ref()), "", "these files are frozen; see tests/fixtures/README.md");
}

#[test]
fn every_file_of_a_release_has_a_checksum() {
    let checksums = fs::read_to_string(format!("{ROOT}/{CHECKSUMS}")).unwrap();
    let listed = checksums.lines().map(|line| Path::new(ROOT).join(line.split_once("  ").unwrap().1));
    let files = recorded_releases().into_iter().flat_map(|release| fs::read_dir(release).unwrap());
    let files = files.map(|file| file.unwrap().path()).chain([super::protos::FIRST_BASELINE.into()]);
    let real = |path: std::path::PathBuf| path.canonicalize().unwrap();
    assert_eq!(BTreeSet::from_iter(files.map(real)), BTreeSet::from_iter(listed.map(real)));
}

#[tokio::test]
async fn a_changed_or_missing_file_is_named_and_the_script_rewrites_none() {
    let sandbox = Sandbox::create();
    let copy = sandbox.program("env").args(["--chdir", ROOT, "cp", "--recursive", "--parents"]);
    copy.args(["tests/fixtures", "proto/baseline.txt", "scripts/refresh", &sandbox.work("")]).run().await.exits(0);
    for asked in ["v1", "protos", "fixtures", "../fixtures/v1"] {
        sandbox.program(sandbox.work("scripts/refresh")).args([asked]).run().await.exits(2).says("frozen");
    }
    assert_eq!(changes(sandbox.work("").as_ref()), "");

    sandbox.write("proto/baseline.txt", sandbox.read("proto/baseline.txt") + "leasehand.v1.New: message\n");
    fs::remove_file(sandbox.work("tests/fixtures/v1/store.tar.gz")).unwrap();
    let changes = changes(sandbox.work("").as_ref());
    assert!(changes.contains("baseline.txt: FAILED") && changes.contains("store.tar.gz: FAILED"), "{changes}");
}

/// What `sha256sum` has against the frozen files of the tree at `root`.
fn changes(root: &Path) -> String {
    let mut check = Command::new("sha256sum");
    check.args(["--check", "--strict", "--quiet", CHECKSUMS]).current_dir(root).env("LC_ALL", "C");
    let output = check.output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}
