//! Prints many jobs' output at once, a whole line at a time, each behind its host's name.

use std::collections::BTreeMap;

use leasehand_client::{AttemptId, Chunk, Stream};
use leasehand_model::syntax::format_size;

use super::scrub::Scrubber;
use super::{Console, Source, Tone};

/// A line longer than this is printed before it ends.
const MAX_LINE: usize = 1 << 20;
/// All unfinished lines together.
const MAX_HELD: usize = 16 << 20;
/// Ticks after which an unfinished line is printed: while all is quiet, and while other output flows. In a flood the
/// rest of a line may merely be queued behind other hosts' output.
const QUIET_TICKS: u32 = 3;
const BUSY_TICKS: u32 = 10;
/// C's stdio writes to a pipe in blocks of this size, wherever the lines end.
const STDIO_BLOCK: u64 = 4096;

/// Assembles chunks into lines.
pub struct Lines<'a> {
    console: &'a Console,
    tails: BTreeMap<Source, Tail>,
    held: usize,
    /// Output has come since the last tick.
    busy: bool,
}

#[derive(Default)]
struct Tail {
    prefix: String,
    /// The start of a line, not yet printed.
    held: Vec<u8>,
    /// The line was cut by a buffer, and is no prompt.
    mid_block: bool,
    /// The start of the current line has been printed.
    begun: bool,
    /// Ticks since the held line began.
    ticks: u32,
    scrubber: Option<Scrubber>,
}

impl<'a> Lines<'a> {
    pub fn new(console: &'a Console) -> Lines<'a> {
        Lines { console, tails: BTreeMap::new(), held: 0, busy: false }
    }

    /// Prints the lines that `chunk` completes on the stream that it came from. An empty `label` adds no prefix.
    pub fn push(&mut self, label: &str, chunk: &Chunk) {
        self.push_to(chunk.stream, label, chunk);
    }

    /// Like [`Lines::push`], on a stream of the caller's choice.
    pub fn push_to(&mut self, stream: Stream, label: &str, chunk: &Chunk) {
        let (console, source) = (self.console, (chunk.attempt, stream));
        if chunk.dropped > 0 || chunk.cut {
            self.end_stream(source);
            console.note(Tone::Warning, gap(label, chunk));
        }
        let tail = self.tails.entry(source).or_insert_with(|| Tail {
            prefix: if label.is_empty() { String::new() } else { console.paint(stream, Tone::Name, label) + ": " },
            scrubber: console.is_terminal(stream).then(Scrubber::default),
            ..Tail::default()
        });
        let scrubbed = tail.scrubber.as_mut().map(|scrubber| scrubber.push(&chunk.data));
        let data = scrubbed.as_ref().map_or(&chunk.data[..], |text| text.as_bytes());
        let (whole, rest) = data.split_at(memchr::memrchr(b'\n', data).map_or(0, |at| at + 1));

        self.held -= tail.held.len();
        if !whole.is_empty() {
            tail.print(console, source, whole);
        }
        let too_long = tail.held.len() + rest.len() > MAX_LINE.min(MAX_HELD - self.held);
        if too_long || console.is_open(stream, source) {
            tail.print(console, source, rest);
        } else {
            tail.held.extend_from_slice(rest);
        }
        self.held += tail.held.len();
        tail.mid_block = chunk.end().is_multiple_of(STDIO_BLOCK);
        self.busy = true;
    }

    /// Whether [`Lines::tick`] may have something to print.
    pub fn is_holding(&self) -> bool {
        self.held > 0
    }

    /// Marks a pause in the input, and prints lines that have long been unfinished: a job may be waiting behind one.
    pub fn tick(&mut self) {
        let patience = if std::mem::take(&mut self.busy) { BUSY_TICKS } else { QUIET_TICKS };
        for (source, tail) in self.tails.iter_mut().filter(|(_, tail)| !tail.held.is_empty() && !tail.mid_block) {
            tail.ticks += 1;
            if tail.ticks >= patience {
                self.held -= tail.held.len();
                tail.print(self.console, *source, b"");
            }
        }
    }

    /// Prints the rest of an attempt's output, and forgets the attempt.
    pub fn end(&mut self, attempt: AttemptId) {
        Stream::ALL.iter().for_each(|stream| self.end_stream((attempt, *stream)));
    }

    fn end_stream(&mut self, source: Source) {
        let Some(mut tail) = self.tails.remove(&source) else { return };
        self.held -= tail.held.len();
        let rest = tail.scrubber.as_mut().map(Scrubber::finish).unwrap_or_default();
        tail.print(self.console, source, rest.as_bytes());
        if self.console.is_open(source.1, source) {
            tail.print(self.console, source, b"\n");
        }
    }
}

/// However following ends, what was received is printed.
impl Drop for Lines<'_> {
    fn drop(&mut self) {
        while let Some(source) = self.tails.keys().next().copied() {
            self.end_stream(source);
        }
    }
}

impl Tail {
    /// Prints what is held, then `data`.
    fn print(&mut self, console: &Console, source: Source, mut data: &[u8]) {
        let held = std::mem::take(&mut self.held);
        let Some(last) = data.last().or(held.last()) else { return };
        let begun = std::mem::replace(&mut self.begun, *last != b'\n');
        self.ticks = 0;
        // Whoever interrupted the line has ended it already.
        if begun && held.is_empty() && !console.is_open(source.1, source) {
            data = data.strip_prefix(b"\n").unwrap_or(data);
            if data.is_empty() {
                return;
            }
        }
        console.append(source.1, Some(source), |buffer, continued| {
            if !continued {
                buffer.extend_from_slice(self.prefix.as_bytes());
            }
            buffer.extend_from_slice(&held);
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', &data[..data.len().saturating_sub(1)]) {
                buffer.extend_from_slice(&data[start..=end]);
                buffer.extend_from_slice(self.prefix.as_bytes());
                start = end + 1;
            }
            buffer.extend_from_slice(&data[start..]);
        });
    }
}

/// The mark that stands for the bytes missing before `chunk`, or after one that is cut.
pub fn gap(label: &str, chunk: &Chunk) -> String {
    let (size, stream, at) = (format_size(chunk.dropped), chunk.stream, chunk.offset.saturating_sub(chunk.dropped));
    let separator = if label.is_empty() { "" } else { ": " };
    if chunk.cut {
        return format!(
            "{label}{separator}[{stream} after byte {at} could not be read from the blob store; try `leasehand logs`]"
        );
    }
    let cause = if chunk.cause.is_empty() { "over a limit, or lost with the host" } else { &chunk.cause };
    format!("{label}{separator}[{size} of {stream} dropped after byte {at}: {cause}]")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(number: u32, stream: Stream, data: &[u8]) -> Chunk {
        Chunk::new(AttemptId { number, ..Default::default() }, stream, 0, data.to_vec().into())
    }

    fn out(number: u32, data: &str) -> Chunk {
        chunk(number, Stream::Stdout, data.as_bytes())
    }

    #[test]
    fn lines_of_two_hosts_stay_whole() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        lines.push("a", &out(1, "one\n\ntw"));
        lines.push("b", &out(2, "uno\ndo"));
        lines.push("a", &out(1, "o\n"));
        drop(lines);
        assert_eq!(console.text(), "a: one\na: \nb: uno\na: two\nb: do\n");
    }

    #[test]
    fn a_pipe_gets_the_exact_bytes_on_the_right_stream() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        lines.push("a", &chunk(1, Stream::Stdout, b"\xff\0\x1b[2J\r\n"));
        lines.push("a", &chunk(1, Stream::Stderr, b"oops\n"));
        assert_eq!(console.written(Some(Stream::Stdout)), b"a: \xff\0\x1b[2J\r\n");
    }

    #[test]
    fn a_terminal_gets_no_control_sequence_and_no_forged_prefix() {
        let console = Console::fake_terminal();
        let mut lines = Lines::new(&console);
        lines.push("a", &out(1, "x\x1b"));
        (0..QUIET_TICKS).for_each(|_| lines.tick());
        lines.push("a", &out(1, "[2J\rb: fine\n"));
        assert_eq!(console.text(), "a: x\\x1b[2J\na: b: fine\n");
    }

    #[test]
    fn a_released_prompt_is_continued_by_its_own_job_and_ended_by_another() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        lines.push("a", &out(1, "password:"));
        lines.tick();
        assert_eq!(console.text(), "");
        (0..QUIET_TICKS).for_each(|_| lines.tick());
        lines.push("a", &out(1, " ..."));
        assert_eq!(console.text(), "a: password: ...");
        lines.push("b", &out(2, "hello\n"));
        lines.push("a", &out(1, "no\n"));
        assert_eq!(console.text(), "\nb: hello\na: no\n");
    }

    #[test]
    fn a_line_that_was_ended_early_is_not_ended_twice() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        lines.push("a", &out(1, "wait"));
        lines.push("b", &out(2, "wait"));
        (0..QUIET_TICKS).for_each(|_| lines.tick());
        lines.push("a", &out(1, "\n"));
        lines.push("b", &out(2, "\n\n"));
        assert_eq!(console.text(), "a: wait\nb: wait\nb: \n");
    }

    #[test]
    fn a_line_cut_by_a_stdio_buffer_waits_for_its_end() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        lines.push("a", &out(1, &"x".repeat(4096)));
        (0..QUIET_TICKS).for_each(|_| lines.tick());
        assert_eq!(console.text(), "");
    }

    #[test]
    fn endless_lines_take_bounded_memory_and_lose_nothing() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        let (piece, mut printed) = ("x".repeat(MAX_LINE / 2), 0);
        let mut count = || printed += memchr::memchr_iter(b'x', &console.written(None)).count();
        for number in (0..20).cycle().take(60) {
            lines.push("a", &out(number, &piece));
            let held = || lines.tails.values().map(|tail| tail.held.len());
            assert!(held().all(|held| held <= MAX_LINE) && held().sum::<usize>() <= MAX_HELD);
            count();
        }
        drop(lines);
        count();
        assert_eq!(printed, 60 * piece.len());
    }

    #[test]
    fn a_gap_is_marked_and_its_two_sides_are_not_joined() {
        let console = Console::default();
        let mut lines = Lines::new(&console);
        lines.push("a", &out(1, "head"));
        let mut after = out(1, "tail\n");
        (after.offset, after.dropped) = (2052, 2048);
        lines.push("a", &after);
        let text = console.text();
        assert!(text.starts_with("a: head\na: [2KiB of stdout dropped after byte 4"), "{text}");
        assert!(text.ends_with("]\na: tail\n"), "{text}");
    }
}
