//! A sync job's side of its socket to the agent, and of its standard output.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use bytes::{Buf, Bytes};
use leasehand_proto::v1::DownloadResponse;
use leasehand_tree::shown;
use leasehand_tree::sync::{Basis, Change, DigestCache, Supply};
use nix::sys::signal::{SIGHUP, SIGINT, SIGTERM, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use prost::Message;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::sync_protocol::{Download, Reply, Request, Wish, framed};

pub struct AgentSupply {
    /// TERM, INT and HUP are blocked and read from here between steps. Dying at once could leave a temporary file or
    /// link.
    signals: SignalFd,
    unread: Bytes,
    transfer: Transfer,
    pub changes: BufWriter<Box<dyn Write>>,
    pub changed: bool,
    dry_run: bool,
}

/// How far the latest download has come.
#[derive(Default)]
struct Transfer {
    /// Its offset counts the bytes that are in hand.
    download: Download,
    /// The bytes that the replies so far stand for.
    announced: u64,
    basis: Basis,
    /// The chunks of the basis that come next.
    reused: VecDeque<u32>,
}

pub fn stops() -> SigSet {
    SigSet::from_iter([SIGTERM, SIGINT, SIGHUP])
}

impl AgentSupply {
    pub fn new(changes: Box<dyn Write>, dry_run: bool) -> nix::Result<AgentSupply> {
        stops().thread_block()?;
        let signals = SignalFd::with_flags(&stops(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(AgentSupply {
            signals,
            unread: Bytes::new(),
            transfer: Transfer::default(),
            changes: BufWriter::new(changes),
            changed: false,
            dry_run,
        })
    }

    /// What the last sync to this place remembered. If that is not to be `trusted`, it is forgotten.
    pub fn recall(&mut self, trusted: bool) -> io::Result<DigestCache> {
        self.send(Wish::Recall(trusted))?;
        Ok(DigestCache::decode(self.next_reply()?.data.into()))
    }

    pub fn remember(&mut self, cache: DigestCache) -> io::Result<()> {
        let Some(encoded) = cache.encode() else { return Ok(()) };
        self.send(Wish::Remember(encoded.into()))?;
        self.next_reply().map(drop)
    }

    /// The next bytes of the download, which may be none for now.
    fn next_content(&mut self) -> io::Result<Bytes> {
        let Some(index) = self.transfer.reused.pop_front() else {
            let mut piece = self.next_reply()?;
            self.transfer.announced += piece.size();
            self.transfer.reused = std::mem::take(&mut piece.reused).into();
            return piece.into_data();
        };
        self.check_cancelled()?;
        self.transfer.basis.read(index).map_or_else(|| self.download_rest_whole().map(|()| Bytes::new()), Ok)
    }

    /// An old file has changed since it was described. The replies that count on it are passed over.
    fn download_rest_whole(&mut self) -> io::Result<()> {
        while self.transfer.announced < self.transfer.download.bytes {
            self.transfer.announced += self.next_reply()?.size();
        }
        let download = self.transfer.download.clone();
        self.transfer = Transfer { announced: download.offset, download: download.clone(), ..Default::default() };
        self.send(Wish::Download(download))
    }

    fn next_reply(&mut self) -> io::Result<DownloadResponse> {
        let _ = self.changes.flush();
        let mut length = [0; 4];
        self.receive(&mut length)?;
        let mut reply = vec![0; u32::from_be_bytes(length) as usize];
        self.receive(&mut reply)?;
        let Reply { piece, failure } = Reply::decode(Bytes::from(reply))?;
        failure.map_or(Ok(piece), |failure| Err(io::Error::other(failure)))
    }

    fn send(&mut self, wish: Wish) -> io::Result<()> {
        let request = framed(&Request { wish: Some(wish) });
        let mut rest = request.as_slice();
        while !rest.is_empty() {
            self.wait(PollFlags::OUT)?;
            match rustix::net::send(io::stdin(), rest, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Err(Errno::AGAIN) => {}
                Err(Errno::PIPE | Errno::CONNRESET) => return Err(agent_gone()),
                sent => rest = &rest[sent?..],
            }
        }
        Ok(())
    }

    fn receive(&mut self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            self.wait(PollFlags::IN)?;
            match rustix::io::read(io::stdin(), &mut *buffer) {
                Ok(0) | Err(Errno::CONNRESET) => return Err(agent_gone()),
                read => buffer = &mut buffer[read?..],
            }
        }
        Ok(())
    }

    fn wait(&mut self, until: PollFlags) -> io::Result<()> {
        let socket = io::stdin();
        let mut interests = [PollFd::new(&socket, until), PollFd::new(&self.signals, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut interests, None))?;
        if interests[1].revents().is_empty() { Ok(()) } else { self.check_cancelled() }
    }
}

impl Read for AgentSupply {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            self.unread = self.next_content()?;
            self.transfer.download.offset += self.unread.len() as u64;
            self.transfer.basis.release(self.transfer.download.offset);
        }
        let length = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

impl Supply for AgentSupply {
    fn request(&mut self, entries: &[u32], bytes: u64, mut basis: Basis) -> io::Result<()> {
        let signature = basis.sign(|| self.check_cancelled())?;
        let download = Download { entries: entries.into(), bytes, ..Default::default() };
        self.transfer = Transfer { download: download.clone(), basis, ..Default::default() };
        self.send(Wish::Download(Download { signature, ..download }))
    }

    fn check_cancelled(&mut self) -> io::Result<()> {
        self.signals.read_signal()?.map_or(Ok(()), |_| Err(io::Error::other("the job was told to stop")))
    }

    fn report(&mut self, change: Change, path: &Path) {
        let verb = match change {
            Change::Created => "created",
            Change::Updated => "updated",
            Change::Adjusted => "adjusted",
            Change::Deleted => "deleted",
        };
        self.changed = true;
        let mood = if self.dry_run { "would have " } else { "" };
        let _ = writeln!(self.changes, "{mood}{verb} {}", shown(path));
    }

    fn show_diff(&mut self, lines: &str) {
        let _ = self.changes.write_all(lines.as_bytes());
    }

    fn warn(&mut self, warning: &str) {
        let _ = self.changes.flush();
        let _ = io::stderr().write_all(format!("warning: {warning}\n").as_bytes());
    }
}

fn agent_gone() -> io::Error {
    io::Error::other("the agent stopped or restarted; no file is half written, so run the sync again")
}
