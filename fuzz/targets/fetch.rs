//! Unpacks what a host sends for a fetch, twice, and checks that nothing is written beside that host's directory.

#![no_main]

use std::path::Path;

use leasehand_proto::v1::FetchFrame;
use leasehand_proto::v1::fetch_frame::Body;
use prost::Message;
use ring::digest::{Context, SHA256};

/// The destination is this deep in the temporary folder, and no stream may have as many `..`. So even a receiver that
/// followed them all would stay inside.
const DEPTH: usize = 4;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if data.windows(2).filter(|pair| pair == b"..").count() >= DEPTH {
        return;
    }
    // A second stream meets the files and links that the first has left.
    let second = data.windows(7).skip(1).position(|magic| magic == b"LHFETCH").map_or(0, |place| place + 1);
    let streams = [if second == 0 { data } else { &data[..second] }, &data[second..]].map(with_digests);
    let [Some(first), Some(second)] = streams else { return };
    let folder = tempfile::tempdir().unwrap();
    let dest = folder.path().join("d/".repeat(DEPTH));
    std::fs::create_dir_all(&dest).unwrap();
    for stream in [first, second] {
        let _ = leasehand_tree::fetch::receive(&stream[..], &dest, &"d".parse().unwrap());
    }
    dest.ancestors().take(DEPTH + 1).for_each(assert_holds_only_the_way_down);
});

/// Fills in each empty digest, which a fuzzer could not guess. Gives nothing if an entry has an absolute path.
fn with_digests(data: &[u8]) -> Option<Vec<u8>> {
    let (head, mut rest) = data.split_at(data.len().min(8));
    let (mut stream, mut digest) = (head.to_vec(), Context::new(&SHA256));
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((bytes, after)) = after.split_at_checked(u32::from_be_bytes(*length) as usize)
        && let Ok(mut frame) = FetchFrame::decode(bytes)
    {
        match &mut frame.body {
            Some(Body::Entry(entry)) if entry.path.starts_with(b"/") || entry.target.starts_with(b"/") => return None,
            Some(Body::Entry(_)) => digest = Context::new(&SHA256),
            Some(Body::Data(data)) => digest.update(data),
            Some(Body::Sha256(sum)) if sum.is_empty() => *sum = digest.clone().finish().as_ref().to_vec().into(),
            _ => {}
        }
        stream.extend((frame.encoded_len() as u32).to_be_bytes());
        stream.extend(frame.encode_to_vec());
        rest = after;
    }
    stream.extend(rest);
    Some(stream)
}

fn assert_holds_only_the_way_down(directory: &Path) {
    for entry in std::fs::read_dir(directory).unwrap().map(Result::unwrap) {
        assert!(entry.file_name() == "d" && entry.file_type().unwrap().is_dir(), "{:?} was written", entry.path());
    }
}
