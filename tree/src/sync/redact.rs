//! Masks secrets in a diff, on a host that is not told their values.
//!
//! Any secret that may go to a host could be in its files, so a diff must mask them all. Sending the values would give
//! each host secrets that no job there ever needed. A host gets only the length and salted digest of each, which is
//! enough to recognise a value that it already has.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use aws_lc_rs::digest::{Context, Digest, SHA256};
use bytes::Bytes;
use leasehand_proto::v1::{SecretDigest, SecretDigests};
use leasehand_types::limits::MIN_SECRET_BYTES;
use prost::Message;

use crate::{Error, Result};

const MARK: &[u8] = b"***";
/// How much of a SHA-256 is kept.
const DIGEST_BYTES: usize = 16;
/// How much is scanned or hashed between two looks at whether the job is to stop.
const CHECK_INTERVAL_BYTES: usize = 1 << 20;
/// The least that SHA-256 works through, however short the text.
const BLOCK_BYTES: usize = 64;

/// Fails once the job is to stop.
pub type CheckCancelled<'a> = &'a mut dyn FnMut() -> io::Result<()>;

/// Finds the text that has one of some digests.
pub struct Redactor {
    salt: Bytes,
    by_length: BTreeMap<usize, Candidates>,
    /// The work since the last check for a cancel. It carries over from line to line.
    unchecked_bytes: usize,
}

/// The secrets of one length.
struct Candidates {
    /// Which sums of bytes they have. Text with any other sum need not be hashed.
    sums: [bool; 256],
    digests: BTreeSet<Bytes>,
}

/// Encodes what a host needs to mask these values. As in a job's output, each long enough line is masked by itself.
pub fn digest_secrets<'a>(values: impl IntoIterator<Item = &'a [u8]>, salt: &[u8]) -> Bytes {
    let mut lines = BTreeSet::new();
    for value in values {
        let trimmed = value.split(|byte| matches!(byte, b'\n' | b'\r')).map(<[u8]>::trim_ascii);
        lines.extend(trimmed.filter(|line| line.len() >= MIN_SECRET_BYTES));
    }
    let digest = |line: &[u8]| SecretDigest {
        length: line.len() as u32,
        sum: line.iter().copied().fold(0, u8::wrapping_add).into(),
        sha256: Bytes::copy_from_slice(&salted(salt, line).as_ref()[..DIGEST_BYTES]),
    };
    let mut lines = Vec::from_iter(lines.into_iter().map(digest));
    // The order of the values would tell something about them.
    lines.sort_by(|one, other| one.sha256.cmp(&other.sha256));
    SecretDigests { salt: Bytes::copy_from_slice(salt), lines }.encode_to_vec().into()
}

impl Redactor {
    pub fn decode(encoded: &[u8]) -> Result<Redactor> {
        let SecretDigests { salt, lines } = SecretDigests::decode(encoded)
            .map_err(|cause| Error::Malformed(format!("the digests of the secrets to mask are damaged: {cause}")))?;
        let mut by_length = BTreeMap::new();
        for SecretDigest { length, sum, sha256 } in lines {
            let none = || Candidates { sums: [false; 256], digests: BTreeSet::new() };
            let candidates = by_length.entry(length as usize).or_insert_with(none);
            candidates.sums[usize::from(sum as u8)] = true;
            candidates.digests.insert(sha256);
        }
        Ok(Redactor { salt, by_length, unchecked_bytes: 0 })
    }

    /// Replaces each secret in a line. Those that overlap or touch become one mark.
    ///
    /// A line can be made to need a digest at every position, which for a long secret takes minutes. So this can be
    /// cancelled.
    pub fn mask(&mut self, line: &[u8], check_cancelled: CheckCancelled<'_>) -> io::Result<Vec<u8>> {
        let mut count_work = |bytes: usize| {
            self.unchecked_bytes += bytes;
            if self.unchecked_bytes < CHECK_INTERVAL_BYTES {
                return Ok(());
            }
            self.unchecked_bytes = 0;
            check_cancelled()
        };
        let mut totals = vec![0u8];
        for byte in line {
            totals.push(totals[totals.len() - 1].wrapping_add(*byte));
        }
        let mut hidden = vec![false; line.len()];
        for (length, candidates) in self.by_length.range(..=line.len()) {
            count_work(line.len())?;
            for (start, end) in (0..).zip(*length..=line.len()) {
                if !candidates.sums[usize::from(totals[end].wrapping_sub(totals[start]))] {
                    continue;
                }
                count_work(length + BLOCK_BYTES)?;
                if candidates.digests.contains(&salted(&self.salt, &line[start..end]).as_ref()[..DIGEST_BYTES]) {
                    hidden[start..end].fill(true);
                }
            }
        }
        let mut masked = Vec::with_capacity(line.len());
        for (at, byte) in line.iter().enumerate() {
            if !hidden[at] {
                masked.push(*byte);
            } else if at == 0 || !hidden[at - 1] {
                masked.extend_from_slice(MARK);
            }
        }
        Ok(masked)
    }
}

fn salted(salt: &[u8], text: &[u8]) -> Digest {
    let mut context = Context::new(&SHA256);
    context.update(salt);
    context.update(text);
    context.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(values: &[&str], line: &str) -> String {
        let digests = digest_secrets(values.iter().map(|value| value.as_bytes()), b"salt");
        assert!(values.iter().all(|value| !digests.windows(value.len()).any(|part| part == value.as_bytes())));
        String::from_utf8(Redactor::decode(&digests).unwrap().mask(line.as_bytes(), &mut || Ok(())).unwrap()).unwrap()
    }

    #[test]
    fn a_value_is_masked_anywhere_in_a_line_and_nothing_else_is() {
        assert_eq!(masked(&["hunter2"], "hunter2 db://ann:hunter2@x hunter2"), "*** db://ann:***@x ***");
        assert_eq!(masked(&["hunter2"], "hunter 2retnuh"), "hunter 2retnuh");
        assert_eq!(masked(&["abcdef", "defghi"], "<abcdefghi> <abcde>"), "<***> <abcde>");
        assert_eq!(masked(&["{\r\n  line one\r\n  line two\r\n}"], "{ line two }"), "{ *** }");
        assert_eq!(masked(&[], ""), "");
    }
}
