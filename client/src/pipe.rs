//! Hands a download to the thread that writes its files.

use std::io::{self, Read};

use bytes::Buf;
use futures::FutureExt;
use tokio::sync::mpsc;

use crate::content::blocking;
use crate::{Bytes, Error, Result};

/// What the thread reads. It ends when the sender goes, so a dropped call stops that thread.
pub(crate) struct Pieces {
    current: Bytes,
    coming: mpsc::Receiver<Bytes>,
}

/// Runs `write` on a thread, and gives it what `feed` sends. A failure of `feed` is returned before that of `write`,
/// which only knows that its input was cut short.
pub(crate) async fn pipe<T: Send + 'static, F: Future<Output = Result<()>>>(
    feed: impl FnOnce(mpsc::Sender<Bytes>) -> F,
    write: impl FnOnce(Pieces) -> T + Send + 'static,
) -> Result<T> {
    let (sender, coming) = mpsc::channel(1);
    let mut write = std::pin::pin!(blocking(move || Ok(write(Pieces { current: Bytes::new(), coming }))).fuse());
    let written = tokio::select! {
        written = &mut write => written,
        fed = feed(sender) => {
            let written = write.await;
            fed?;
            written
        }
    };
    written.map_err(Error::Io)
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
