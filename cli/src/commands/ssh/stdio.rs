//! Moves bytes from and to the standard streams, exactly. Each direction has a thread, so neither can hold up the other.
//!
//! The streams may be shared with a caller that has made them non-blocking, as rsync does.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use leasehand_client::{Bytes, Stream};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

const PIECE_BYTES: usize = 64 << 10;
const BACKLOG: usize = 8;

/// Its thread starts with the first output.
#[derive(Default)]
pub struct Printer(Option<Writer>);

struct Writer {
    pieces: mpsc::Sender<(Stream, Bytes)>,
    thread: JoinHandle<io::Result<()>>,
}

pub fn read_stdin() -> mpsc::Receiver<Vec<u8>> {
    let (sender, pieces) = mpsc::channel(BACKLOG);
    tokio::task::spawn_blocking(move || {
        let (stdin, mut buffer) = (io::stdin(), vec![0; PIECE_BYTES]);
        while let Ok(length @ 1..) = blocking(stdin.as_fd(), PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer[..]))
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    pieces
}

/// Reads to the end, or to just past `limit`. It blocks, and leaves the rest for [`read_stdin`].
pub fn read_up_to(limit: usize) -> io::Result<Vec<u8>> {
    let (stdin, mut buffer, mut data) = (io::stdin(), vec![0; PIECE_BYTES], Vec::new());
    while data.len() <= limit
        && let length @ 1.. = blocking(stdin.as_fd(), PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer[..]))?
    {
        data.extend_from_slice(&buffer[..length]);
    }
    Ok(data)
}

/// Ends the output for its reader. The descriptor stays valid, so that nothing else comes to have its number.
pub fn close_stdout() -> io::Result<()> {
    Ok(rustix::stdio::dup2_stdout(std::fs::File::options().write(true).open("/dev/null")?)?)
}

impl Printer {
    pub async fn print(&mut self, stream: Stream, data: Bytes) -> io::Result<()> {
        let writer = self.0.get_or_insert_with(|| {
            let (pieces, waiting) = mpsc::channel(BACKLOG);
            Writer { pieces, thread: tokio::task::spawn_blocking(|| write(waiting)) }
        });
        match writer.pieces.send((stream, data)).await {
            Ok(()) => Ok(()),
            Err(_) => self.finish().await.and(Err(ErrorKind::BrokenPipe.into())),
        }
    }

    /// Waits until everything is written.
    pub async fn finish(&mut self) -> io::Result<()> {
        let Some(Writer { pieces, thread }) = self.0.take() else { return Ok(()) };
        drop(pieces);
        thread.await?
    }
}

fn write(mut pieces: mpsc::Receiver<(Stream, Bytes)>) -> io::Result<()> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    while let Some((stream, data)) = pieces.blocking_recv() {
        let (fd, mut rest) = (if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() }, &data[..]);
        while !rest.is_empty() {
            match blocking(fd, PollFlags::OUT, |fd| rustix::io::write(fd, rest)) {
                Ok(written) => rest = &rest[written..],
                Err(error) if stream == Stream::Stdout => return Err(error),
                // That nobody reads the errors is no reason to end the command.
                Err(_) => break,
            }
        }
    }
    Ok(())
}

fn blocking(
    fd: BorrowedFd<'_>,
    readiness: PollFlags,
    mut transfer: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer(fd) {
            Err(Errno::AGAIN | Errno::INTR) => _ = rustix::event::poll(&mut [PollFd::new(&fd, readiness)], None),
            done => return Ok(done?),
        }
    }
}
