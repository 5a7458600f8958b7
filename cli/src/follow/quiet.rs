//! Holds back the output of jobs with `until`, so that only that of each one's last attempt is printed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use leasehand_client::{Chunk, Job, JobKey};
use leasehand_model::syntax::format_size;

use crate::console::lines::Lines;
use crate::console::{Console, Tone};
use crate::words;

/// How much of the end of one attempt's output is held, and of all attempts' together.
const MAX_EACH: usize = 256 << 10;
const MAX_ALL: usize = 16 << 20;
/// What a chunk takes besides its data, so that many tiny ones are bounded too.
const CHUNK_OVERHEAD: usize = size_of::<Chunk>();

#[derive(Default)]
pub struct QuietJobs {
    held: BTreeMap<JobKey, Tail>,
    size: usize,
    /// The steps of which it has been said that they are being repeated.
    announced: BTreeSet<u32>,
}

/// The end of the output of a job's latest attempt.
#[derive(Default)]
struct Tail {
    chunks: VecDeque<Chunk>,
    size: usize,
    /// The bytes before `chunks`, which did not fit.
    passed: u64,
}

impl QuietJobs {
    pub fn hold(&mut self, chunk: &Chunk) {
        let tail = self.held.entry(chunk.attempt.job).or_default();
        self.size -= tail.size;
        let room = MAX_EACH.min(MAX_ALL - self.size);
        let excess = chunk.data.len().saturating_sub(room.saturating_sub(CHUNK_OVERHEAD));
        // The data is copied, because a slice would keep the whole buffer that it was received in.
        let mut kept = chunk.clone();
        kept.data = chunk.data[excess..].to_vec().into();
        kept.offset += excess as u64;
        tail.passed += excess as u64;
        tail.size += kept.data.len() + CHUNK_OVERHEAD;
        tail.chunks.push_back(kept);
        while tail.size > room
            && let Some(oldest) = tail.chunks.pop_front()
        {
            tail.size -= oldest.data.len() + CHUNK_OVERHEAD;
            tail.passed += oldest.data.len() as u64;
        }
        self.size += tail.size;
    }

    /// Drops what is held of a job, because another attempt of it begins.
    pub fn forget(&mut self, job: JobKey) {
        self.take(job);
    }

    /// Prints what is held of a job that has ended.
    pub fn print(&mut self, job: &Job, console: &Console, lines: &mut Lines) {
        let Some(tail) = self.take(job.key) else { return };
        let label = words::label(job);
        if tail.passed > 0 {
            let (size, run, step) = (format_size(tail.passed), job.run, &job.step);
            let mark =
                format_args!("{label}: [the first {size} are not shown; see `leasehand logs {run} --step {step}`]");
            console.note(Tone::Warning, mark);
        }
        tail.chunks.iter().for_each(|chunk| lines.push(&label, chunk));
        if let Some(last) = tail.chunks.back() {
            lines.end(last.attempt);
        }
    }

    /// Says that a job is being repeated, once for each step.
    pub fn announce(&mut self, job: &Job, console: &Console) {
        if self.announced.insert(job.key.step) {
            console.note(Tone::Dim, format_args!("step {} is repeated until it succeeds", job.step));
        }
    }

    fn take(&mut self, job: JobKey) -> Option<Tail> {
        self.held.remove(&job).inspect(|tail| self.size -= tail.size)
    }
}

#[cfg(test)]
mod tests {
    use leasehand_client::{AttemptId, Stream};

    use super::*;

    fn chunk(lane: u32, text: &str) -> Chunk {
        let attempt = AttemptId { job: JobKey { lane, ..Default::default() }, ..Default::default() };
        Chunk::new(attempt, Stream::Stdout, 0, text.as_bytes().to_vec().into())
    }

    fn printed(quiet: &mut QuietJobs, lane: u32) -> String {
        let (console, mut job) = (Console::default(), Job::default());
        job.key.lane = lane;
        quiet.print(&job, &console, &mut Lines::new(&console));
        console.text()
    }

    #[test]
    fn only_the_latest_attempt_is_printed() {
        let mut quiet = QuietJobs::default();
        quiet.hold(&chunk(0, "first\n"));
        quiet.forget(JobKey::default());
        quiet.hold(&chunk(0, "second"));
        assert_eq!((printed(&mut quiet, 0), quiet.size), ("any: second\n".into(), 0));
    }

    #[test]
    fn floods_take_bounded_memory_and_what_is_missing_is_marked() {
        let (mut quiet, flood) = (QuietJobs::default(), "x".repeat(MAX_EACH) + "end\n");
        for lane in (0..100).cycle().take(200) {
            quiet.hold(&chunk(lane, &flood));
            assert!(quiet.size <= MAX_ALL && quiet.held.values().all(|tail| tail.size <= MAX_EACH));
        }
        let first = printed(&mut quiet, 0);
        assert!(first.starts_with("any: [the first ") && first.ends_with("xend\n"));
        assert!(printed(&mut quiet, 99).contains("are not shown"));
    }
}
