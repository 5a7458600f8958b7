//! Copies the job's output from its pipes to the spool, with a thread for each stream, and applies backpressure.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use leasehand_model::Moment;
use leasehand_model::limits::MAX_INLINE_OUTPUT;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::mask::{Mask, Masker};
use crate::clock;
use crate::drain::DrainBudget;
use crate::journal::{Entry, RESERVE_LIMIT};
use crate::messages::{STREAMS, StreamProgress};
use crate::spool::Writer;

/// How long a full spool holds a job back with no upload succeeding. After that, output is dropped.
const BACKPRESSURE_TIMEOUT: Duration = Duration::from_secs(60);
/// The buffer, and the size that a pipe is given once the job has filled it.
const BUFFER_BYTES: usize = 256 << 10;
const DEFAULT_PIPE_BYTES: usize = 64 << 10;

/// The threads that read a job's standard output and error, mask its secrets, and write it to the spool.
///
/// The calls come in this order:
///
/// 1. [`Pumps::connect`], before the fork. It starts no thread, because the fork needs a single-threaded process.
/// 2. While the job runs, [`Pumps::start_those_with_output`] whenever one of [`Pumps::interests`] is ready, and
///    [`Pumps::release`] as uploads finish. Neither waits for the disk.
/// 3. [`Pumps::drain`] when the job has ended, after which [`Pumps::progress`] is final.
/// 4. [`Pumps::join`], once the result has been sent.
///
/// When the spool is full a pump stops reading, so the job blocks on its pipe. If no upload frees space within
/// [`BACKPRESSURE_TIMEOUT`], output is dropped and counted, so that an outage does not stall the job for ever.
pub struct Pumps {
    shared: Arc<Shared>,
    /// The streams that have no thread yet. Most jobs leave at least one empty, so a thread starts only at the first
    /// byte.
    silent: Vec<(Pump, PipeReader, Option<Masker>)>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    spool_limit: u64,
    max_output: u64,
    backpressure_timeout: Duration,
    /// Never held during I/O.
    usage: Mutex<SpoolUsage>,
    changed: Condvar,
    /// Readable when there is progress to tell.
    progress_event: OwnedFd,
    /// Readable once the job has ended.
    ended: OwnedFd,
}

#[derive(Default)]
struct SpoolUsage {
    progress: [StreamProgress; 2],
    /// What is in the spool and not yet stored, each span with whether it is in the reserve.
    unstored: [VecDeque<(Range<u64>, bool)>; 2],
    /// When the spool was first found full since an upload last succeeded.
    full_since: Option<Moment>,
    /// Counts the uploads that freed something.
    releases: u64,
    ended: bool,
    drained: usize,
}

impl Pumps {
    pub fn new(spool_limit: u64, max_output: u64) -> io::Result<Pumps> {
        Pumps::with_timeout(spool_limit, max_output, BACKPRESSURE_TIMEOUT)
    }

    fn with_timeout(spool_limit: u64, max_output: u64, backpressure_timeout: Duration) -> io::Result<Pumps> {
        let event = || rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let silent = StreamProgress { wrote_at: clock::now().0, ..StreamProgress::default() };
        let usage = Mutex::new(SpoolUsage { progress: [silent.clone(), silent], ..SpoolUsage::default() });
        let shared = Shared {
            spool_limit,
            max_output,
            backpressure_timeout,
            usage,
            changed: Condvar::new(),
            progress_event: event()?,
            ended: event()?,
        };
        Ok(Pumps { shared: Arc::new(shared), silent: Vec::new(), threads: Vec::new() })
    }

    pub fn connect(&mut self, entry: &Entry, pipes: [PipeReader; 2], mask: &Mask) {
        for (index, pipe) in pipes.into_iter().enumerate() {
            let writer = Writer::new(entry.clone(), STREAMS[index], self.shared.spool_limit);
            self.silent.push((Pump { shared: self.shared.clone(), index, writer, offset: 0 }, pipe, mask.stream()));
        }
    }

    pub fn start_those_with_output(&mut self) -> io::Result<()> {
        self.start(false)
    }

    /// A pipe that has been closed with nothing in it needs no thread, even when `all` are asked for.
    fn start(&mut self, all: bool) -> io::Result<()> {
        for (pump, pipe, masker) in std::mem::take(&mut self.silent) {
            let mut interest = [PollFd::new(&pipe, PollFlags::IN)];
            while rustix::event::poll(&mut interest, Some(&Default::default())).is_err() {}
            let found = interest[0].revents();
            // `poll` can report a hang-up without reporting bytes that were written just before it. So the pipe is
            // asked how many it holds.
            let has_output = !found.is_empty() && rustix::io::ioctl_fionread(&pipe) != Ok(0);
            if has_output || all && found.is_empty() {
                let thread = std::thread::Builder::new().spawn(move || pump.run(pipe, masker));
                let failure = |error| io::Error::other(format!("the supervisor could not start a thread: {error}"));
                self.threads.push(thread.map_err(failure)?);
            } else if found.is_empty() {
                self.silent.push((pump, pipe, masker));
            }
        }
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let silent = self.silent.iter().map(|(_, pipe, _)| PollFd::new(pipe, PollFlags::IN));
        silent.chain([PollFd::new(&self.shared.progress_event, PollFlags::IN)])
    }

    pub fn take_progress_event(&self) -> bool {
        rustix::io::read(&self.shared.progress_event, &mut [0; 8]).is_ok()
    }

    pub fn progress(&self) -> Vec<StreamProgress> {
        self.shared.lock().progress.to_vec()
    }

    /// Makes room, now that each stream is stored up to its offset.
    pub fn release(&self, stored: &[u64]) {
        let mut usage = self.shared.lock();
        let before = usage.backlog(false);
        for (spans, stored) in usage.unstored.iter_mut().zip(stored) {
            spans.retain_mut(|(span, _)| {
                span.start = span.start.max(*stored);
                !span.is_empty()
            });
        }
        if usage.backlog(false) < before {
            usage.full_since = None;
            usage.releases += 1;
            self.shared.changed.notify_all();
        }
    }

    /// Waits until the rest of each stream is in the spool, full or not. Output past its [`DrainBudget`] is discarded.
    pub fn drain(&mut self) -> io::Result<()> {
        let started = self.start(true);
        self.shared.lock().ended = true;
        signal_event(&self.shared.ended);
        self.shared.changed.notify_all();
        drop(self.shared.changed.wait_while(self.shared.lock(), |usage| usage.drained < self.threads.len()));
        started
    }

    /// Waits until nothing holds the pipes open.
    pub fn join(self) {
        for thread in self.threads {
            let _ = thread.join();
        }
    }
}

struct Pump {
    shared: Arc<Shared>,
    index: usize,
    writer: Writer,
    offset: u64,
}

impl Pump {
    /// Masking comes first, so that the spool, the tail and every offset know only the masked stream.
    fn run(mut self, mut pipe: PipeReader, mut masker: Option<Masker>) {
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut widened = false;
        while self.is_readable_before_end(&pipe)
            && let Ok(length @ 1..) = pipe.read(&mut buffer)
        {
            if length >= DEFAULT_PIPE_BYTES && !widened {
                widened = true;
                let _ = rustix::pipe::fcntl_setpipe_size(&pipe, BUFFER_BYTES);
            }
            self.mask_and_write(&buffer[..length], &mut masker);
        }
        let mut budget = DrainBudget::default();
        while let Some(wait) = budget.next_wait()
            && let Some(waited) = wait_until_readable(&pipe, wait)
            && let Ok(length @ 1..) = pipe.read(&mut buffer)
        {
            budget.record(waited, length);
            self.mask_and_write(&buffer[..length], &mut masker);
        }
        self.write(&masker.map(Masker::finish).unwrap_or_default());
        self.shared.lock().drained += 1;
        self.shared.changed.notify_all();
        drop(self);
        while let Ok(1..) = pipe.read(&mut buffer) {}
    }

    fn is_readable_before_end(&self, pipe: &PipeReader) -> bool {
        let mut interests = [PollFd::new(pipe, PollFlags::IN), PollFd::new(&self.shared.ended, PollFlags::IN)];
        while rustix::event::poll(&mut interests, None).is_err() {}
        interests[1].revents().is_empty()
    }

    fn mask_and_write(&mut self, data: &[u8], masker: &mut Option<Masker>) {
        match masker {
            Some(masker) => self.write(masker.push(data)),
            None => self.write(data),
        }
    }

    fn write(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let kept = self.spool_prefix(data);
            let (done, rest) = data.split_at(kept.unwrap_or(data.len()));
            self.record_written(done, kept.is_some());
            data = rest;
        }
    }

    /// Spools the start of `data`, waiting for room if that may help. `None` means that it is all to be dropped.
    fn spool_prefix(&mut self, data: &[u8]) -> Option<usize> {
        let shared = &self.shared;
        let allowed = shared.max_output.checked_sub(self.offset).filter(|left| *left > 0)?.min(data.len() as u64);
        loop {
            let usage = shared.lock();
            let (room, releases) = (usage.room(shared.spool_limit), usage.releases);
            drop(usage);
            if room > 0
                && let Ok(written @ 1..) = self.writer.write(self.offset, &data[..allowed.min(room) as usize])
            {
                return Some(written);
            }
            let mut usage = shared.lock();
            if usage.releases != releases || (usage.ended && room == 0) {
                continue;
            }
            let now = clock::now();
            let left = (*usage.full_since.get_or_insert(now) + shared.backpressure_timeout).since(now);
            // With nothing to upload, no room will come.
            if left.is_zero() || usage.ended || usage.backlog(false) == 0 {
                return None;
            }
            drop(shared.changed.wait_timeout(usage, left));
        }
    }

    fn record_written(&mut self, data: &[u8], kept: bool) {
        let span = self.offset..self.offset + data.len() as u64;
        self.offset = span.end;
        let usage = &mut *self.shared.lock();
        let progress = &mut usage.progress[self.index];
        if kept {
            if progress.spooled < span.start {
                // Output was dropped before this span, and is now counted as a hole. The tail still has some of those
                // bytes, which would be both delivered and counted as dropped, so it is cleared.
                progress.holes += span.start - progress.spooled;
                progress.tail.clear();
            }
            progress.spooled = span.end;
            let (spans, in_reserve) = (&mut usage.unstored[self.index], self.writer.in_reserve());
            match spans.back_mut() {
                Some((last, place)) if last.end == span.start && *place == in_reserve => last.end = span.end,
                _ => spans.push_back((span.clone(), in_reserve)),
            }
        }
        let new = &data[data.len().saturating_sub(MAX_INLINE_OUTPUT)..];
        let old = &progress.tail[(progress.tail.len() + new.len()).saturating_sub(MAX_INLINE_OUTPUT)..];
        progress.tail = [old, new].concat().into();
        progress.size = span.end;
        progress.wrote_at = clock::now().0;
        signal_event(&self.shared.progress_event);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, SpoolUsage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SpoolUsage {
    /// How many more bytes may be spooled. Once the job has ended there is no limit: little is left to read, and
    /// waiting for room would make the result wait for an upload.
    fn room(&self, limit: u64) -> u64 {
        let room = limit.saturating_sub(self.backlog(false)).min(RESERVE_LIMIT.saturating_sub(self.backlog(true)));
        if self.ended { u64::MAX } else { room }
    }

    fn backlog(&self, reserve_only: bool) -> u64 {
        let spans = self.unstored.iter().flatten().filter(|(_, in_reserve)| *in_reserve || !reserve_only);
        spans.map(|(span, _)| span.end - span.start).sum()
    }
}

/// Returns how long that took, or `None` if the pipe is still open and empty after `limit`.
fn wait_until_readable(pipe: &PipeReader, limit: Duration) -> Option<Duration> {
    let began = Instant::now();
    loop {
        let left = Timespec::try_from(limit.saturating_sub(began.elapsed())).unwrap_or_default();
        if let Ok(ready) = rustix::event::poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&left)) {
            return (ready > 0).then(|| began.elapsed());
        }
    }
}

fn signal_event(event: &OwnedFd) {
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use leasehand_model::Stream;

    use super::*;
    use crate::spool;

    #[test]
    fn only_a_pipe_that_still_has_a_writer_is_waited_for() {
        let (pipe, writer) = io::pipe().unwrap();
        assert_eq!(wait_until_readable(&pipe, Duration::from_millis(1)), None);
        drop(writer);
        assert!(wait_until_readable(&pipe, Duration::from_secs(60)).is_some());
    }

    #[test]
    fn output_is_dropped_only_while_a_full_spool_makes_no_progress() {
        let dir = tempfile::tempdir().unwrap();
        let entry = Entry { home: dir.path().into(), reserve: None };
        let mut pumps = Pumps::with_timeout(100, u64::MAX, Duration::from_millis(20)).unwrap();
        let ((stdout, mut job), (stderr, _)) = (io::pipe().unwrap(), io::pipe().unwrap());
        pumps.connect(&entry, [stdout, stderr], &Mask::default());
        job.write_all(&[b'a'; 130]).unwrap();
        while pumps.progress()[0].size < 130 {
            rustix::event::poll(&mut Vec::from_iter(pumps.interests()), None).unwrap();
            pumps.start_those_with_output().unwrap();
            pumps.take_progress_event();
        }
        pumps.release(&[100, 0]);
        job.write_all(b"again").unwrap();
        pumps.drain().unwrap();

        let progress = &pumps.progress()[0];
        assert_eq!((progress.size, progress.dropped(), &*progress.tail), (135, 30, &b"again"[..]));
        let read = |from| spool::read(&entry, Stream::Stdout, from..135, 1000).unwrap();
        assert_eq!(read(0), (0, vec![b'a'; 100].into()));
        assert_eq!(read(100), (130, "again".into()));
    }
}
