//! Everything that client commands print passes through here: queued, kept in order, and never glued together.

mod evidence;
pub mod lines;
pub mod scrub;
mod style;
mod table;

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use futures::FutureExt;
use leasehand_client::{AttemptId, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::stdio;
use tokio::sync::Mutex;

pub use style::Tone;
pub use table::{Cell, Table};

/// Producers flush once this much is queued.
const QUEUE_BYTES: usize = 256 << 10;
const ERASE_LINE: &[u8] = b"\r\x1b[K";
const ERASE_LINE_ABOVE: &[u8] = b"\x1b[A\x1b[K";
/// The most lines of progress, on a terminal of twice that height or more.
const MAX_PROGRESS_LINES: usize = 14;

/// One stream of one attempt, which may leave a line unfinished.
pub type Source = (AttemptId, Stream);

/// Standard output and standard error, for one thread.
///
/// The printing methods only queue, and cannot fail or block. Inside the runtime, [`Console::flush`] writes the queue,
/// and a producer of unbounded output must call [`Console::make_room`] for backpressure. After the runtime has stopped,
/// `main` calls [`Console::finish`] or [`Console::abandon`].
#[derive(Default)]
pub struct Console {
    terminal: [bool; 2],
    colour: [bool; 2],
    /// Both streams reach one file or terminal, and so share a cursor.
    joined: bool,
    animated: bool,
    state: RefCell<State>,
    write_permit: Arc<Mutex<WritePermit>>,
}

/// The right to write next.
#[derive(Default)]
struct WritePermit;

#[derive(Default)]
struct State {
    queue: Vec<(Stream, Vec<u8>)>,
    /// Who left the cursor in the middle of a line.
    open: [Option<Source>; 2],
    progress: String,
    drawn: String,
}

impl Console {
    pub fn detect() -> Console {
        let terminal = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        let dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let plain = dumb || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let (out, err) = (fstat(stdio::stdout()).ok(), fstat(stdio::stderr()).ok());
        let same_file = out.zip(err).is_some_and(|(out, err)| (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino));
        // Whatever reads our pipe may be drawing on the same terminal.
        let piped = out.is_some_and(|out| FileType::from_raw_mode(out.st_mode) == FileType::Fifo);
        Console {
            terminal,
            colour: terminal.map(|terminal| terminal && !plain),
            joined: same_file || terminal == [true; 2],
            animated: terminal[Stream::Stderr as usize] && !dumb && !piped,
            ..Console::default()
        }
    }

    pub fn is_terminal(&self, stream: Stream) -> bool {
        self.terminal[stream as usize]
    }

    /// Whether a progress line would be seen.
    pub fn is_animated(&self) -> bool {
        self.animated
    }

    /// Makes `text` safe as part of one line, and colours it if `stream` takes colour.
    pub fn paint(&self, stream: Stream, tone: Tone, text: impl Display) -> String {
        let text = scrub::line(&text.to_string());
        if self.colour[stream as usize] { tone.apply(&text) } else { text }
    }

    /// Prints a line of a command's result. Any control character in it is shown, not obeyed.
    pub fn say(&self, text: impl Display) {
        self.painted(Stream::Stdout, &scrub::line(&text.to_string()));
    }

    /// Prints a line for the person watching, on standard error.
    pub fn note(&self, tone: Tone, text: impl Display) {
        self.painted(Stream::Stderr, &self.paint(Stream::Stderr, tone, text));
    }

    /// Prints a line whose every part is our own or came from [`Console::paint`].
    pub fn painted(&self, stream: Stream, line: &str) {
        self.append(stream, None, |buffer, _| {
            buffer.extend_from_slice(line.as_bytes());
            buffer.push(b'\n');
        });
    }

    /// Prints a question, and leaves the cursor after it.
    fn prompt(&self, text: &str) {
        let text = self.paint(Stream::Stderr, Tone::Strong, text);
        self.append(Stream::Stderr, None, |buffer, _| buffer.extend_from_slice(text.as_bytes()));
    }

    /// Asks a question, and gives the line that is typed. There is none at the end of input.
    pub async fn ask(&self, question: &str) -> io::Result<Option<String>> {
        self.prompt(question);
        self.flush().await?;
        Ok(tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?.and_then(Result::ok))
    }

    /// Whether the answer to a question is yes.
    pub async fn agrees(&self, question: &str) -> io::Result<bool> {
        let answer = self.ask(&format!("{question} [y/N] ")).await?.unwrap_or_default();
        Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    }

    /// Whether a person is there to see a question and to answer it.
    pub fn can_ask(&self) -> bool {
        io::stdin().is_terminal() && self.is_terminal(Stream::Stderr)
    }

    /// Queues bytes as they are, with no regard for lines.
    pub fn raw(&self, bytes: &[u8]) {
        self.state.borrow_mut().buffer(Stream::Stdout).extend_from_slice(bytes);
    }

    /// Lets `source` add to `stream`, after ending any line that another left unfinished. `fill` is told whether it
    /// continues a line of its own.
    fn append(&self, stream: Stream, source: Option<Source>, fill: impl FnOnce(&mut Vec<u8>, bool)) {
        let mut state = self.state.borrow_mut();
        if self.is_terminal(stream) {
            state.erase_progress();
        }
        let cursor = self.cursor(stream);
        let open = state.open[cursor].take();
        if open.is_some() && open != source {
            state.buffer(stream).push(b'\n');
        }
        let buffer = state.buffer(stream);
        fill(buffer, open.is_some() && open == source);
        if buffer.last().is_some_and(|last| *last != b'\n') {
            state.open[cursor] = source;
        }
    }

    fn is_open(&self, stream: Stream, source: Source) -> bool {
        self.state.borrow().open[self.cursor(stream)] == Some(source)
    }

    fn cursor(&self, stream: Stream) -> usize {
        if self.joined { 0 } else { stream as usize }
    }

    /// Sets the line that stays below the output on a terminal. Empty text removes it.
    pub fn set_progress(&self, text: &str) {
        self.set_progress_lines(Some((Tone::Dim, text)).filter(|_| !text.is_empty()).as_slice());
    }

    /// The same for several lines, of which [`Console::progress_height`] fit.
    pub fn set_progress_lines(&self, lines: &[(Tone, impl AsRef<str>)]) {
        if self.animated {
            // A line that wrapped, or that scrolled off the screen, could not be erased.
            let room = size(Stream::Stderr).0.saturating_sub(1);
            let lines = lines.iter().take(self.progress_height());
            let lines = lines
                .map(|(tone, text)| self.paint(Stream::Stderr, *tone, table::cut(&scrub::line(text.as_ref()), room)));
            self.state.borrow_mut().progress = Vec::from_iter(lines).join("\n");
        }
    }

    pub fn progress_height(&self) -> usize {
        (size(Stream::Stderr).1 / 2).clamp(1, MAX_PROGRESS_LINES)
    }

    /// Flushes if much is queued, so that a slow reader slows the producer instead of filling memory.
    pub async fn make_room(&self) -> io::Result<()> {
        let queued: usize = self.state.borrow().queue.iter().map(|(_, bytes)| bytes.len()).sum();
        if queued >= QUEUE_BYTES { self.flush().await } else { Ok(()) }
    }

    /// Writes what is queued, on another thread: a reader that stalls must not stop Ctrl-C or the connection.
    pub async fn flush(&self) -> io::Result<()> {
        // A dropped flush leaves its write running on the other thread, and the next one could overtake it. So the
        // permit moves to that thread, and is released only when the write ends.
        let write_permit = self.write_permit.clone().lock_owned().await;
        let queue = self.take();
        if queue.is_empty() {
            return Ok(());
        }
        tokio::task::spawn_blocking(move || write_queue(&queue, &write_permit)).await?
    }

    /// What `next` gives. If that must be waited for, what is queued is written first, and `next` is called anew.
    pub async fn flush_while_waiting<T>(&self, mut next: impl AsyncFnMut() -> T) -> io::Result<T> {
        if let Some(ready) = next().now_or_never() {
            return Ok(ready);
        }
        self.flush().await?;
        Ok(next().await)
    }

    /// Writes what is left, without the progress line. It must be called outside the runtime.
    pub fn finish(&self) -> io::Result<()> {
        self.set_progress("");
        write_queue(&self.take(), &self.write_permit.blocking_lock())
    }

    /// Like [`Console::finish`], but does not wait for a reader of standard output that has stalled.
    pub fn abandon(&self) -> io::Result<()> {
        if self.write_permit.try_lock().is_ok() {
            return self.finish();
        }
        self.set_progress("");
        let mut queue = self.take();
        queue.retain(|(stream, _)| *stream == Stream::Stderr && (!self.joined || self.is_terminal(*stream)));
        write_queue(&queue, &WritePermit)
    }

    fn take(&self) -> Vec<(Stream, Vec<u8>)> {
        let mut state = self.state.borrow_mut();
        if state.drawn != state.progress {
            state.erase_progress();
            if state.open[self.cursor(Stream::Stderr)].is_none() {
                let line = state.progress.clone();
                state.buffer(Stream::Stderr).extend_from_slice(line.as_bytes());
                state.drawn = line;
            }
        }
        std::mem::take(&mut state.queue)
    }
}

impl State {
    fn buffer(&mut self, stream: Stream) -> &mut Vec<u8> {
        if self.queue.last().is_none_or(|(last, _)| *last != stream) {
            self.queue.push((stream, Vec::new()));
        }
        let last = self.queue.len() - 1;
        &mut self.queue[last].1
    }

    fn erase_progress(&mut self) {
        let drawn = std::mem::take(&mut self.drawn);
        if !drawn.is_empty() {
            let buffer = self.buffer(Stream::Stderr);
            buffer.extend_from_slice(ERASE_LINE);
            buffer.extend(ERASE_LINE_ABOVE.repeat(drawn.matches('\n').count()));
        }
    }
}

fn descriptor(stream: Stream) -> BorrowedFd<'static> {
    match stream {
        Stream::Stdout => stdio::stdout(),
        Stream::Stderr => stdio::stderr(),
    }
}

/// The terminal's columns and rows.
fn size(stream: Stream) -> (usize, usize) {
    let size = rustix::termios::tcgetwinsize(descriptor(stream)).ok();
    let or = |given: Option<u16>, default| given.filter(|given| *given > 0).map_or(default, usize::from);
    (or(size.map(|size| size.ws_col), 80), or(size.map(|size| size.ws_row), 24))
}

fn write_queue(queue: &[(Stream, Vec<u8>)], _: &WritePermit) -> io::Result<()> {
    for (stream, bytes) in queue {
        let (fd, mut rest) = (descriptor(*stream), bytes.as_slice());
        while !rest.is_empty() {
            match rustix::io::write(fd, rest) {
                Ok(written) => rest = &rest[written..],
                Err(Errno::INTR) => {}
                // Some parents hand down a descriptor that they made non-blocking. The next write reports any failure.
                Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None),
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
impl Console {
    pub fn fake_terminal() -> Console {
        Console { terminal: [true; 2], joined: true, animated: true, ..Console::default() }
    }

    /// What a flush would write to one stream, or to both.
    pub fn written(&self, only: Option<Stream>) -> Vec<u8> {
        let wanted = |stream| only.is_none_or(|only| only == stream);
        self.take().into_iter().filter(|(stream, _)| wanted(*stream)).flat_map(|(_, bytes)| bytes).collect()
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.written(None)).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_progress_line_stays_below_the_output_and_is_drawn_only_when_it_changes() {
        let console = Console::fake_terminal();
        console.set_progress("1/3");
        assert_eq!(console.text(), "1/3");
        assert_eq!(console.text(), "");
        console.say("hello");
        assert_eq!(console.text(), "\r\x1b[Khello\n1/3");
        console.set_progress("");
        assert_eq!(console.text(), "\r\x1b[K");
    }

    #[test]
    fn every_line_of_progress_is_erased_before_output() {
        let console = Console::fake_terminal();
        console.set_progress_lines(&[(Tone::Plain, "one"), (Tone::Plain, "t\nwo")]);
        assert_eq!(console.text(), "one\nt\\nwo");
        console.say("hello");
        assert_eq!(console.text(), "\r\x1b[K\x1b[A\x1b[Khello\none\nt\\nwo");
    }

    #[test]
    fn the_progress_line_does_not_overwrite_a_prompt() {
        let console = Console::fake_terminal();
        console.append(Stream::Stdout, Some(Source::default()), |buffer, _| buffer.extend(b"password:"));
        console.set_progress("1/3");
        assert_eq!(console.text(), "password:");
    }

    #[test]
    fn a_file_gets_neither_progress_nor_colour() {
        let console = Console::default();
        console.set_progress("1/3");
        console.note(Tone::Bad, "failed");
        assert_eq!(console.text(), "failed\n");
    }
}
