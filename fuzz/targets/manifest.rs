//! Decodes a sync's manifest, and asks where its files are stored.

#![no_main]

use leasehand_proto::v1;
use leasehand_tree::{Excludes, Manifest};
use prost::Message;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(manifest) = Manifest::decode(data.to_vec().into()) else { return };
    let wire = v1::Manifest::decode(data).unwrap();
    let _ = Excludes::new(&wire.excludes);
    for entry in wire.entries.iter().filter(|entry| !entry.path.is_empty()) {
        assert!(entry.path.split(|byte| *byte == b'/').all(|name| !matches!(name, b"" | b"." | b"..")));
    }
    let all = Vec::from_iter(0..wire.entries.len() as u32);
    let total: u64 = wire.entries.iter().map(|entry| entry.size).sum();
    for skip in [0, total / 3, total, u64::MAX] {
        let Ok(spans) = manifest.spans(&all, skip) else { continue };
        assert!(spans.iter().all(|span| span.range.end <= manifest.blobs()[span.blob].size));
        assert_eq!(spans.iter().map(|span| span.range.end - span.range.start).sum::<u64>(), total.saturating_sub(skip));
    }
});
