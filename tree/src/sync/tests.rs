//! Whole syncs between two local directories.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::apply::apply_with_root;
use super::{Change, Placement, Scan, Supply, scan};
use crate::{Links, Manifest, Owner, Result};

static NO_TEMPLATES: BTreeMap<String, String> = BTreeMap::new();

/// Supplies a scan's contents, and keeps what the sync says.
struct Recorder<'a> {
    scan: &'a Scan,
    manifest: &'a Manifest,
    unread: VecDeque<u8>,
    said: Vec<String>,
}

impl Read for Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.unread.read(buffer)
    }
}

impl Supply for Recorder<'_> {
    fn request(&mut self, entries: &[u32], bytes: u64, _: super::Basis) -> io::Result<()> {
        for span in self.manifest.spans(entries, 0).unwrap() {
            let blob = self.scan.blobs[span.blob].read().unwrap();
            self.unread.extend(&blob[span.range.start as usize..span.range.end as usize]);
        }
        assert_eq!(self.unread.len() as u64, bytes);
        Ok(())
    }

    fn check_cancelled(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn report(&mut self, change: Change, path: &Path) {
        self.said.push(format!("{change:?} {}", path.display()));
    }

    fn show_diff(&mut self, lines: &str) {
        self.said.last_mut().unwrap().push_str(lines);
    }

    fn warn(&mut self, warning: &str) {
        self.said.push(warning.replace("would replace", "replaces").replace("would widen", "widens"));
    }
}

fn placement(dest: &Path) -> Placement<'_> {
    Placement {
        dest,
        links: Links::Safe,
        owner: Owner::default(),
        mode: None,
        keep_modes: false,
        in_place: false,
        delete: false,
        dry_run: false,
        diff: false,
        secret_digests: &[],
        excludes: &[],
        templates: &NO_TEMPLATES,
    }
}

/// Returns what the sync says, sorted.
fn sync(root: &Path, source: &Path, placement: &Placement<'_>) -> Result<Vec<String>> {
    let scan = scan(source, Links::Safe, &[], false, &mut Default::default()).unwrap();
    let manifest = Manifest::decode(scan.manifest.clone()).unwrap();
    let mut recorder = Recorder { scan: &scan, manifest: &manifest, unread: VecDeque::new(), said: Vec::new() };
    apply_with_root(root, &manifest, placement, &mut recorder, &mut Default::default())?;
    assert!(recorder.unread.is_empty(), "it asked for content that it did not read");
    recorder.said.sort();
    Ok(recorder.said)
}

/// Each path's inode, mode, content and time of last change.
fn state(path: &Path) -> Vec<(PathBuf, u64, u32, Vec<u8>, i64)> {
    let found = path.symlink_metadata().unwrap();
    let content = if found.is_file() { fs::read(path).unwrap() } else { Vec::new() };
    let mut all = vec![(path.into(), found.ino(), found.mode(), content, found.ctime_nsec())];
    if found.is_dir() {
        all.extend(fs::read_dir(path).unwrap().flat_map(|entry| state(&entry.unwrap().path())));
    }
    all
}

/// Makes nothing, a link, a file or a tree. There are few names, contents and modes, so that two trees often clash.
fn grow(path: &Path, depth: usize, rng: &mut fastrand::Rng) {
    let mode = |modes: [u32; 3], rng: &mut fastrand::Rng| Permissions::from_mode(modes[rng.usize(..3)]);
    match rng.u8(..[30, 10, 8, 6][depth]) {
        0 => {}
        1 => symlink(["/", "nowhere"][rng.usize(..2)], path).unwrap(),
        2..=5 => {
            fs::write(path, ["", "one\n", "two\n", "\0"][rng.usize(..4)]).unwrap();
            fs::set_permissions(path, mode([0o600, 0o644, 0o444], rng)).unwrap();
        }
        _ => {
            fs::create_dir(path).unwrap();
            ["a", "b", "c"].iter().for_each(|name| grow(&path.join(name), depth + 1, rng));
            fs::set_permissions(path, mode([0o700, 0o755, 0o1777], rng)).unwrap();
        }
    }
}

#[test]
fn a_dry_run_changes_nothing_and_says_what_the_sync_then_does() {
    let mut compared = 0;
    for seed in 0..200 {
        let (top, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let (top, source, dest) = (top.path(), top.path().join("source"), top.path().join("dest"));
        grow(&source, 0, &mut rng);
        grow(&dest, 0, &mut rng);
        // A link at the top is followed, and these lead out of the test's directory.
        if source.is_symlink() || dest.is_symlink() || !source.exists() {
            continue;
        }
        let excludes = Vec::from_iter((rng.u8(..4) == 0).then(|| "c".to_owned()));
        let [delete, keep_modes, in_place, diff] = [rng.u8(..4) > 0, rng.bool(), rng.bool(), rng.bool()];
        // Only root may write into a read-only file.
        let in_place = in_place && rustix::process::geteuid().is_root();
        let real = Placement { delete, keep_modes, in_place, diff, excludes: &excludes, ..placement(&dest) };
        let before = state(top);
        let foretold = sync(Path::new("/"), &source, &Placement { dry_run: true, ..real });
        assert_eq!(state(top), before, "seed {seed}");
        let done = sync(Path::new("/"), &source, &real);
        assert_eq!(foretold.as_ref().ok(), done.as_ref().ok(), "seed {seed}: {foretold:?}, {done:?}");
        if done.is_ok() {
            assert_eq!(sync(Path::new("/"), &source, &real).unwrap(), [""; 0], "seed {seed}");
            compared += 1;
        }
    }
    assert!(compared > 75, "{compared}");
}

#[test]
fn delete_refuses_the_root_by_any_name() {
    let (source, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let root = root.path();
    fs::create_dir_all(root.join("below/extra")).unwrap();
    symlink(root, root.join("link")).unwrap();
    let sync = |dest: &str| sync(root, source.path(), &Placement { delete: true, ..placement(&root.join(dest)) });
    for dest in ["", "below/..", "link", "missing/.."] {
        assert!(sync(dest).unwrap_err().to_string().contains("is the root directory"), "{dest}");
        assert!(root.join("below/extra").exists());
    }
    sync("below").unwrap();
    assert!(!root.join("below/extra").exists());
}

#[test]
fn remembered_digests_give_the_same_manifest_through_any_changes() {
    let (dir, mut rng, mut encoded) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3), Vec::new());
    for round in 0..12 {
        for _ in 0..if round == 0 { 150 } else { round % 4 } {
            let path = dir.path().join(rng.u8(..120).to_string());
            let size = [0, 10, 900, 5_000, 40_000, 300_000][rng.usize(..6)];
            // A new size for each round stands in for the time that would have passed.
            fs::write(path, vec![rng.u8(..3); if size == 0 { 0 } else { size + round }]).unwrap();
        }
        let mut cache = super::DigestCache::decode(encoded.clone()).later();
        let remembered = scan(dir.path(), Links::Safe, &[], false, &mut cache).unwrap();
        assert_eq!(
            remembered.manifest,
            scan(dir.path(), Links::Safe, &[], false, &mut Default::default()).unwrap().manifest
        );
        remembered.blobs.iter().for_each(|blob| blob.check(&blob.read().unwrap()).unwrap());
        let changed = cache.encode();
        assert!(round > 0 && round % 4 != 0 || changed.is_some() == (round == 0), "round {round}");
        encoded = changed.unwrap_or(encoded);
    }
}
