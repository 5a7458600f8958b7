//! Unpacks what a fetch job wrote.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Buf;
use futures::FutureExt;
use tokio::sync::mpsc;

use crate::content::blocking;
use crate::source::classify;
use crate::{Attempt, Bytes, Client, Error, Result, Stream};

/// What [`Client::unpack`] wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fetched {
    /// The host's directory.
    pub dir: PathBuf,
    /// How many regular files.
    pub files: u64,
    /// Their size together.
    pub bytes: u64,
    /// Says so if the host's directory is another user's, and the files were therefore closed to all but root.
    pub warning: Option<String>,
}

/// Hands output to the thread that writes files. It ends when the sender goes, so a dropped call stops that thread.
struct Pieces {
    current: Bytes,
    coming: mpsc::Receiver<Bytes>,
}

impl Client {
    /// Unpacks the output of a [`Fetch`](crate::Fetch) job into `dest/HOST/`, waiting for it if the attempt runs.
    ///
    /// Whatever the host sent, nothing is written outside that directory or through a link. Each file is verified and
    /// replaced atomically. A stream that is cut, damaged or malformed is an [`Error::Protocol`]. On the way to `dest`,
    /// a process of root's is refused an ordinary user's link to something of another's, and must name the real path.
    pub async fn unpack(&self, attempt: &Attempt, dest: impl AsRef<Path>) -> Result<Fetched> {
        self.unpack_with(attempt, dest, |_| {}).await
    }

    /// Like [`unpack`](Client::unpack), and tells the size of each piece of the output as it arrives.
    pub async fn unpack_with(
        &self,
        attempt: &Attempt,
        dest: impl AsRef<Path>,
        mut tell: impl FnMut(u64),
    ) -> Result<Fetched> {
        let (dest, host) = (dest.as_ref().to_owned(), attempt.host.clone());
        let (dir, (sender, coming)) = (dest.join(host.as_str()), mpsc::channel(1));
        let pieces = Pieces { current: Bytes::new(), coming };
        let write = blocking(move || Ok(leasehand_tree::fetch::receive(pieces, &dest, &host)));
        let lead = format!("cannot unpack the files of {}: ", attempt.host);
        let feed = async {
            let mut output = self.output(attempt.id, Stream::Stdout, 0, true);
            while let Some(chunk) = output.next().await.transpose()? {
                if chunk.dropped > 0 {
                    let cause = match chunk.cause.as_str() {
                        "" => "the job passed its output limit, or its host could not store output for a minute",
                        known => known,
                    };
                    return Err(Error::Protocol(format!("{lead}part of the stream was dropped; {cause}")));
                }
                tell(chunk.data.len() as u64);
                if sender.send(chunk.data).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let mut write = std::pin::pin!(write.fuse());
        let written = tokio::select! {
            written = &mut write => written,
            fed = feed => {
                drop(sender);
                let written = write.await;
                fed?;
                written
            }
        };
        let received = written.map_err(Error::Io)?.map_err(|error| classify(error, &lead, Error::Protocol))?;
        Ok(Fetched { dir, files: received.files, bytes: received.bytes, warning: received.warning })
    }
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.coming.blocking_recv() else { return Ok(0) };
            self.current = next;
        }
        let length = buffer.len().min(self.current.len());
        self.current.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
