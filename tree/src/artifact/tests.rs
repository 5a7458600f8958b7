//! What is packed passes the ledger and unpacks the same, and no tampering with it passes.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, EntryKind, SavedBlob, TreeEntry};
use leasehand_types::Upload;
use prost::Message;

use super::{Ledger, Sink, pack, unpack};
use crate::blobs::{BLOB_BYTES, SMALL_BYTES};
use crate::fetch::Selection;
use crate::{Links, Manifest, Result};

#[derive(Default)]
struct Sent {
    blobs: Vec<(Upload, Vec<u32>, Bytes)>,
    warnings: Vec<String>,
}

impl Sink for Sent {
    fn send(&mut self, blob: SavedBlob, bytes: &[u8]) -> io::Result<()> {
        let upload = Upload::from_wire(blob.upload).unwrap();
        assert_eq!(upload, upload_of(bytes));
        self.blobs.push((upload, blob.files, Bytes::copy_from_slice(bytes)));
        Ok(())
    }

    fn warn(&mut self, warning: &str) {
        self.warnings.push(warning.into());
    }
}

impl Sent {
    fn read(&mut self, src: &Path, limit: u64) -> Result<Bytes> {
        let selection = Selection { src, links: Links::Safe, excludes: &[], sparse: false };
        pack(&selection, limit, self).map(|packed| packed.manifest)
    }

    fn settle(&self, manifest: Bytes) -> Result<u64> {
        let mut ledger = Ledger::new(u64::MAX);
        for (upload, files, bytes) in &self.blobs {
            ledger.check_room(upload, files)?;
            ledger.add(upload, files, std::slice::from_ref(bytes))?;
        }
        ledger.settle(manifest, &[])
    }

    /// What a controller gives a client.
    fn stream(&self, encoded: &Bytes) -> Vec<u8> {
        let manifest = Manifest::decode(encoded.clone()).unwrap();
        let mut stream = encoded.to_vec();
        for span in manifest.spans(&manifest.all_entries(), 0).unwrap() {
            stream.extend(&self.blobs[span.blob].2[span.range.start as usize..span.range.end as usize]);
        }
        stream
    }
}

fn upload_of(bytes: &[u8]) -> Upload {
    Upload::new(hex::encode(digest(&SHA256, bytes)), bytes.len() as u64)
}

#[test]
fn files_on_either_side_of_each_boundary_come_back_the_same() {
    let (src, dest) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut content = vec![0; 2 * BLOB_BYTES + 1];
    fastrand::Rng::with_seed(1).fill(&mut content);
    let lengths = [0, 1, SMALL_BYTES - 1, SMALL_BYTES, BLOB_BYTES, BLOB_BYTES + 1, 2 * BLOB_BYTES, content.len(), 1];
    for (name, length) in lengths.iter().enumerate() {
        fs::write(src.path().join(name.to_string()), &content[..*length]).unwrap();
    }
    fs::set_permissions(src.path().join("1"), Permissions::from_mode(0o4777)).unwrap();
    let mut sent = Sent::default();
    let manifest = sent.read(src.path(), u64::MAX).unwrap();
    assert_eq!(sent.settle(manifest.clone()).unwrap(), 1 + lengths.len() as u64);
    assert!(matches!(&sent.warnings[..], [warning] if warning.ends_with("/1 is saved without its set-id bits")));

    let (tree, mut stream) = (upload_of(&manifest), sent.stream(&manifest));
    unpack(&stream[..], &tree, dest.path(), Links::Safe).unwrap();
    for (name, length) in lengths.iter().enumerate() {
        assert!(fs::read(dest.path().join(name.to_string())).unwrap() == content[..*length], "{length}");
    }
    assert_eq!(dest.path().join("1").metadata().unwrap().mode() & 0o7777, 0o755);

    *stream.last_mut().unwrap() ^= 1;
    let damaged = unpack(&stream[..], &tree, &dest.path().join("again"), Links::Safe).map(drop).unwrap_err();
    assert!(damaged.to_string().contains("does not match its SHA-256") && !dest.path().join("again/8").exists());
}

#[test]
fn a_file_past_the_limit_is_refused_before_it_is_read() {
    let src = tempfile::NamedTempFile::new().unwrap();
    src.as_file().set_len(1 << 40).unwrap();
    let mut sent = Sent::default();
    let refusal = sent.read(src.path(), 64 << 30).unwrap_err().to_string();
    assert!(refusal.contains("limit of 64GiB") && sent.blobs.is_empty(), "{refusal}");
}

#[test]
fn a_manifest_that_differs_from_what_was_sent_is_refused() {
    let src = tempfile::tempdir().unwrap();
    fs::write(src.path().join("a"), "first").unwrap();
    fs::write(src.path().join("b"), "other").unwrap();
    symlink("a", src.path().join("c")).unwrap();
    let mut sent = Sent::default();
    let encoded = sent.read(src.path(), 10).unwrap();
    assert_eq!(sent.settle(encoded.clone()).unwrap(), 4);
    let refused = |expected: &str, tamper: fn(&mut v1::Manifest)| {
        let mut manifest = v1::Manifest::decode(encoded.clone()).unwrap();
        tamper(&mut manifest);
        let refusal = sent.settle(manifest.encode_to_vec().into()).unwrap_err().to_string();
        assert!(refusal.contains(expected), "expected {expected:?} in {refusal:?}");
    };
    refused("other blobs", |it| it.blobs.extend(Some(upload_of(b"foreign").to_wire())));
    refused("excludes", |it| it.excludes.push("*".into()));
    refused("overlaps", |it| it.entries.push(TreeEntry { path: "d".into(), ..it.entries[1].clone() }));
    refused("not a whole file", |it| it.entries[1].size -= 1);
    refused("SHA-256", |it| it.entries[1].sha256 = it.entries[2].sha256.clone());
    refused("no file", |it| drop(it.entries.remove(1)));
    refused("set-id", |it| it.entries[1].mode = 0o4755);
    refused("writable", |it| it.entries[0].mode = 0o777);
    refused("not a file, directory or link", |it| it.entries[1].set_kind(EntryKind::Template));
    refused("has content", |it| it.entries[0].size = 1);
    refused("not a path", |it| it.entries[3].target = "a\0".into());
    refused("plain relative path", |it| it.entries[1].path = "../a".into());
    refused("not inside a directory", |it| it.entries.push(TreeEntry { path: "c/d".into(), ..it.entries[0].clone() }));

    let with_unknown_field = [&encoded[..], &[0x78, 1]].concat();
    assert!(sent.settle(with_unknown_field.into()).unwrap_err().to_string().contains("unknown"));
    let empty_entries = [0x12, 0].repeat(1 << 20);
    assert!(matches!(sent.settle(empty_entries.into()), Err(crate::Error::TooMany)));
}
