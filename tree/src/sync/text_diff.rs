//! Shows how a file's content changes, as a unified diff.

use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use leasehand_types::syntax::format_size;
use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, capture_diff_slices_deadline, group_diff_ops};

use super::redact::{CheckCancelled, Redactor};
use crate::dir::HeldFile;
use crate::{Result, shown};

/// The largest file, old or new, that is compared line by line.
pub const MAX_FILE_BYTES: u64 = 1 << 20;
/// Once a job's diffs have this size, it shows no more.
const MAX_TOTAL_BYTES: usize = 16 << 20;
/// After this long on one file, the diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(1);
const CONTEXT_LINES: usize = 3;

/// Renders the diffs of one job.
pub struct TextDiffer {
    redactor: Redactor,
    rendered_bytes: usize,
}

impl TextDiffer {
    pub fn new(secret_digests: &[u8]) -> Result<TextDiffer> {
        Ok(TextDiffer { redactor: Redactor::decode(secret_digests)?, rendered_bytes: 0 })
    }

    /// Returns the diff, or a line that says why there is none. `new` is `None` if the file is too large. Only a cancel
    /// makes it fail.
    pub fn render(
        &mut self,
        path: &Path,
        held: Option<&HeldFile>,
        new: Option<&[u8]>,
        check_cancelled: CheckCancelled<'_>,
    ) -> io::Result<String> {
        let text = match self.texts(held, new) {
            Ok((old, new)) => {
                let (hunks, path) = (self.hunks(&old, new, check_cancelled)?, shown(path));
                let old_path = if held.is_some() { &path } else { "/dev/null" };
                if hunks.is_empty() { hunks } else { format!("--- {old_path}\n+++ {path}\n{hunks}") }
            }
            Err(why) => format!("no diff: {why}\n"),
        };
        self.rendered_bytes += text.len();
        Ok(text)
    }

    /// The old text and the new, or why they are not compared.
    fn texts<'a>(&self, held: Option<&HeldFile>, new: Option<&'a [u8]>) -> Result<(Vec<u8>, &'a [u8]), String> {
        if self.rendered_bytes >= MAX_TOTAL_BYTES {
            return Err(format!("this job has shown its limit of {}", format_size(MAX_TOTAL_BYTES as u64)));
        }
        let too_large = || format!("the file is larger than the limit of {}", format_size(MAX_FILE_BYTES));
        let (new, mut old) = (new.ok_or_else(too_large)?, Vec::new());
        if let Some(held) = held {
            let read =
                File::open(held.proc_path()).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut old));
            read.map_err(|cause| format!("cannot read the old file: {cause}"))?;
        }
        if old.len() as u64 > MAX_FILE_BYTES {
            return Err(too_large());
        } else if old.contains(&0) || new.contains(&0) {
            return Err("the file is binary".into());
        }
        Ok((old, new))
    }

    /// Lines are masked after they are compared, so that a secret that changes still shows as a change.
    fn hunks(&mut self, old: &[u8], new: &[u8], check_cancelled: CheckCancelled<'_>) -> io::Result<String> {
        let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
        let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + PATIENCE));
        let mut text = String::new();
        for hunk in group_diff_ops(operations, CONTEXT_LINES) {
            _ = writeln!(text, "{}", UnifiedHunkHeader::new(&hunk));
            for change in hunk.iter().flat_map(|operation| operation.iter_changes(&old, &new)) {
                let (line, end) = match change.value().strip_suffix(b"\n") {
                    Some(line) => (line, "\n"),
                    None => (change.value(), "\n\\ No newline at end of file\n"),
                };
                _ = write!(text, "{}{}{end}", change.tag(), escaped(&self.redactor.mask(line, check_cancelled)?));
            }
        }
        Ok(text)
    }
}

/// Anybody who can write a file could otherwise move the reader's cursor, and hide a part of the diff.
fn escaped(line: &[u8]) -> String {
    crate::error::escape(line, |letter| letter.is_control() && letter != '\t')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::digest_secrets;

    #[test]
    fn line_ends_and_control_characters_are_visible() {
        let hunks = TextDiffer::new(&[])
            .unwrap()
            .hunks(b"same\na\r\nend", b"same\na\n\x1b[8m\tcaf\xe9\n", &mut || Ok(()))
            .unwrap();
        let expected = "@@ -1,3 +1,3 @@\n same\n-a\\r\n-end\n\\ No newline at end of file\n+a\n+\\u{1b}[8m\tcaf\\xe9\n";
        assert_eq!(hunks, expected);
    }

    #[test]
    fn a_secret_that_changes_shows_as_a_change() {
        let mut differ = TextDiffer::new(&digest_secrets([&b"first"[..], b"second"], &[1])).unwrap();
        let hunks = differ.hunks(b"key=first\n", b"key=second\n", &mut || Ok(())).unwrap();
        assert_eq!(hunks, "@@ -1 +1 @@\n-key=***\n+key=***\n");
    }

    #[test]
    fn a_cancel_ends_the_masking_of_one_long_line_and_of_many_short_ones() {
        // Every stretch of these lines has the secret's length and sum, and so must be hashed.
        for (secret_bytes, line_bytes) in [(64 << 10, MAX_FILE_BYTES as usize - 1), (8, 15)] {
            let secret = [b"ac".to_vec(), vec![b'b'; secret_bytes - 2]].concat();
            let text =
                [vec![b'b'; line_bytes], vec![b'\n']].concat().repeat(MAX_FILE_BYTES as usize / (line_bytes + 1));
            let mut differ = TextDiffer::new(&digest_secrets([&secret[..]], &[1])).unwrap();
            let mut answers = [Ok(()), Ok(()), Err(io::Error::other("cancelled"))].into_iter();
            let rendered = differ.render("f".as_ref(), None, Some(&text), &mut || answers.next().unwrap());
            assert_eq!(rendered.unwrap_err().to_string(), "cancelled");
        }
    }

    #[test]
    fn a_job_shows_no_diff_past_its_limit() {
        let (mut differ, line) = (TextDiffer::new(&[]).unwrap(), vec![b'x'; MAX_FILE_BYTES as usize]);
        let texts =
            Vec::from_iter((0..17).map(|_| differ.render("f".as_ref(), None, Some(&line), &mut || Ok(())).unwrap()));
        assert!(texts[15].starts_with("--- /dev/null\n+++ f\n"));
        assert_eq!(texts[16], "no diff: this job has shown its limit of 16MiB\n");
    }
}
