//! What a file keeps when a sync writes it: its attributes, its mode and its inode.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use leasehand_tests::harness::{Cluster, is_root, skip};
use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::{NOBODY, changes, chmod, put, snapshot, sync};

const ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
const CAPABILITY: &str = "security.capability";
/// CAP_NET_RAW, permitted and effective.
const NET_RAW: [u32; 5] = [0x0200_0001, 1 << 13, 0, 0, 0];

/// The kernel's form of the mode 0640, with reading for one more user.
fn acl_for(uid: u32) -> Vec<u8> {
    let entries = [(0x01, 6, !0), (0x02, 4, uid), (0x04, 0, !0), (0x10, 4, !0), (0x20, 0, !0)];
    let words = entries.into_iter().flat_map(|(tag, rights, id): (u32, u32, u32)| [tag | rights << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

fn set(path: impl AsRef<Path>, name: &str, value: &[u8]) {
    setxattr(path.as_ref(), name, value, XattrFlags::empty()).unwrap();
}

fn get(path: impl AsRef<Path>, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    getxattr(path.as_ref(), name, &mut value).ok().map(|length| value[..length].into())
}

/// Adds the host `h1`, whose agent has mounts of its own, made by this shell text in the working directory.
async fn host_with_mounts(cluster: &mut Cluster, mounts: &str) {
    let wrapper = ["unshare", "-m", "sh", "-c", &format!("{mounts} && exec \"$@\""), "sh"];
    let launch = cluster.agent("h1", &cluster.token(&[]).await).through(wrapper);
    cluster.start_agent("h1", launch).await;
}

#[tokio::test]
async fn a_replaced_file_keeps_its_attributes_but_no_capability_and_none_under_a_new_owner() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let acl = acl_for(4101);
    let kept = [("user.note", &b"kept"[..]), ("security.selinux", b"system_u:object_r:etc_t:s0\0"), (ACL, &acl)];
    chmod(put(&cluster, "new", "new"), 0o640);
    let cases =
        [(&[][..], true), (&["--in-place"], true), (&["--owner", ":77"], true), (&["--owner", "nobody"], false)];
    for (number, (options, keeps)) in cases.into_iter().enumerate() {
        let (name, path) = (format!("dest/{number}"), put(&cluster, format!("dest/{number}"), "old"));
        kept.iter().for_each(|(name, value)| set(&path, name, value));
        set(&path, CAPABILITY, &NET_RAW.map(u32::to_le_bytes).concat());
        assert_eq!(changes(&cluster, "new", &name, options).await, [format!("updated {name}")]);
        for (name, value) in kept {
            assert_eq!(get(&path, name).as_deref() == Some(value), keeps, "{name} with {options:?}");
        }
        assert_eq!((get(&path, CAPABILITY), cluster.sandbox.read(&name)), (None, "new".into()));
    }

    // Keeping its ACL includes keeping none.
    let plain = put(&cluster, "dest/plain", "old");
    set(cluster.sandbox.work("dest"), DEFAULT_ACL, &acl);
    changes(&cluster, "new", "dest/plain", &[]).await;
    changes(&cluster, "new", "dest/fresh", &[]).await;
    assert_eq!((get(plain, ACL), get(cluster.sandbox.work("dest/fresh"), ACL)), (None, Some(acl)));
}

#[tokio::test]
async fn a_directory_that_is_taken_from_a_user_loses_its_acls() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    put(&cluster, "src/file", "private");
    for (name, uid) in [("users", 4101), ("roots", 0)] {
        let dir = cluster.sandbox.work(name);
        fs::create_dir(&dir).unwrap();
        chown(&dir, Some(uid), None).unwrap();
        [ACL, DEFAULT_ACL].iter().for_each(|kind| set(&dir, kind, &acl_for(4101)));
        let dry = sync(&cluster, "src", name, &["--owner", "nobody", "--dry-run"]).await.exits(0);
        assert_eq!(dry.stderr.contains("would remove the ACLs"), uid != 0);
        assert!(get(&dir, ACL).is_some() && get(&dir, DEFAULT_ACL).is_some());
        let output = sync(&cluster, "src", name, &["--owner", "nobody"]).await.exits(0);
        assert_eq!(output.stderr.contains("removes the ACLs"), uid != 0);
        let acls = [get(&dir, ACL), get(&dir, DEFAULT_ACL), get(format!("{dir}/file"), ACL)];
        assert_eq!(acls.map(|acl| acl.is_some()), [uid == 0; 3], "{name}");
    }
}

#[tokio::test]
async fn keep_modes_spares_what_exists_and_not_what_is_new() {
    let cluster = Cluster::start(1).await;
    let work = |name: &str| cluster.sandbox.work(name);
    for name in ["changed", "new", "same"] {
        chmod(put(&cluster, format!("src/dir/{name}"), "new"), 0o644);
    }
    chmod(put(&cluster, "dest/dir/changed", "old"), 0o600);
    chmod(put(&cluster, "dest/dir/same", "new"), 0o750);
    chmod(work("dest/dir"), 0o500);
    let options = ["--keep-modes", "--mode", "0640"];
    assert_eq!(changes(&cluster, "src", "dest", &options).await, ["created dest/dir/new", "updated dest/dir/changed"]);
    let modes = Vec::from_iter(snapshot(work("dest")).into_values().map(|(mode, _)| mode & 0o7777));
    assert_eq!(modes, [0o500, 0o600, 0o640, 0o750]);
    chmod(work("dest/dir"), 0o700);
}

#[tokio::test]
async fn in_place_reaches_a_bind_mount_and_a_file_in_a_closed_directory() {
    if !is_root() {
        return skip("root");
    }
    let mut cluster = Cluster::start(0).await;
    for name in ["real", "mounted", "closed/own", "closed/shared"] {
        chmod(put(&cluster, name, "old and longer"), 0o644);
    }
    chmod(put(&cluster, "new", "new"), 0o644);
    host_with_mounts(&mut cluster, "mount --bind real mounted").await;
    sync(&cluster, "new", "mounted", &[]).await.exits(1).says("--in-place writes into");
    assert_eq!(changes(&cluster, "new", "mounted", &["--in-place"]).await, ["updated mounted"]);
    assert_eq!(changes(&cluster, "new", "absent", &["--in-place"]).await, ["created absent"]);

    let work = |name: &str| cluster.sandbox.work(name);
    chown(work("closed/own"), Some(NOBODY), None).unwrap();
    chmod(work("closed/shared"), 0o666);
    chmod(work("closed"), 0o711);
    let options = ["--user", "nobody", "--in-place", "--keep-modes"];
    sync(&cluster, "new", "closed/own", &options[..2]).await.exits(1).says("--in-place writes into");
    changes(&cluster, "new", "closed/own", &options[..3]).await;
    sync(&cluster, "new", "closed/shared", &options[..3]).await.exits(1).says("--keep-modes leaves it");
    assert_eq!(cluster.sandbox.read("closed/shared"), "old and longer");
    changes(&cluster, "new", "closed/shared", &options).await;
    assert_eq!(["real", "closed/own", "closed/shared"].map(|name| cluster.sandbox.read(name)), ["new"; 3]);
    assert_eq!(snapshot(work("closed")).len(), 2);
}

#[tokio::test]
async fn a_file_system_that_refuses_or_ignores_chmod_takes_a_sync_and_then_shows_no_change() {
    let mut cluster = Cluster::start(0).await;
    let has_bindfs = cluster.sandbox.program("sh").args(["-c", "command -v bindfs"]).run().await.status.success();
    if !is_root() || !has_bindfs || !Path::new("/dev/fuse").exists() {
        return skip("root, FUSE and bindfs");
    }
    chmod(put(&cluster, "src/dir/public", "text"), 0o664);
    chmod(put(&cluster, "src/dir/private", "text"), 0o640);
    chmod(cluster.sandbox.work("src/dir"), 0o775);
    let mount = |name: &str, flags: &str| format!("mkdir {name} {name}.real && bindfs {flags} {name}.real {name}");
    let mounts =
        [mount("deny", "--chmod-deny"), mount("ignore", "--chmod-ignore"), mount("fat", "--chmod-deny -p 0755")];
    host_with_mounts(&mut cluster, &mounts.join(" && ")).await;
    for dest in ["deny", "ignore", "fat"] {
        let first = sync(&cluster, "src", &format!("{dest}/new"), &[]).await.exits(0);
        assert_eq!(first.stderr.matches("on its file system").count(), 1, "{first:?}");
        assert_eq!(cluster.sandbox.read(&format!("{dest}.real/new/dir/private")), "text");
        assert_eq!(changes(&cluster, "src", &format!("{dest}/new"), &["--delete"]).await, [""; 0]);
    }
    let mode = |name: &str| fs::metadata(cluster.sandbox.work(name)).unwrap().mode() & 0o777;
    assert_eq!(["deny.real/new/dir/public", "deny.real/new/dir/private"].map(mode), [0o644, 0o600]);
    sync(&cluster, "src/dir/private", "fat/key", &["--mode", "600"]).await.exits(1).says("gives it 0755");
    assert!(!Path::new(&cluster.sandbox.work("fat.real/key")).exists());
}
