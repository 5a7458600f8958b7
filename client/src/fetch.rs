//! Unpacks what a fetch job wrote.

use std::path::{Path, PathBuf};

use leasehand_tree::fetch::{Received, receive};
use tokio::sync::mpsc;

use crate::pipe::pipe;
use crate::source::classify;
use crate::{Attempt, Client, Error, Result, Stream};

/// What [`Client::unpack`] or [`Client::download_artifact`] wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fetched {
    /// The directory that holds the files: for a fetch, the host's.
    pub dir: PathBuf,
    /// How many regular files.
    pub files: u64,
    /// Their size together.
    pub bytes: u64,
    /// Says so if that directory is another user's, and the files were therefore closed to all but root.
    pub warning: Option<String>,
}

impl Fetched {
    pub(crate) fn new(dir: PathBuf, Received { files, bytes, warning }: Received) -> Fetched {
        Fetched { dir, files, bytes, warning }
    }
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
        let dir = dest.join(host.as_str());
        let lead = &format!("cannot unpack the files of {}: ", attempt.host);
        let feed = |sender: mpsc::Sender<_>| async move {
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
        let written = pipe(feed, move |pieces| receive(pieces, &dest, &host)).await?;
        Ok(Fetched::new(dir, written.map_err(|error| classify(error, lead, Error::Protocol))?))
    }
}
