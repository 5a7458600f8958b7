//! Compresses pieces of files and output where that pays, and bounds what comes out at the other end.

use std::io;

use bytes::Bytes;

use crate::v1::{Compressed, DownloadResponse};

/// The fastest of the ordinary levels, which outruns a gigabit link.
const LEVEL: i32 = 1;
/// Less than this fits one packet either way.
const MIN_BYTES: usize = 1 << 10;
const SAMPLE_BYTES: usize = 4 << 10;

impl Compressed {
    /// None unless it saves an eighth. A large piece is judged first by a sample, so that an archive or a video costs
    /// next to nothing.
    pub fn of(data: &[u8]) -> Option<Compressed> {
        let is_large = data.len() >= 16 * SAMPLE_BYTES;
        let sample = |quarter: usize| &data[data.len() / 4 * quarter..][..SAMPLE_BYTES];
        let shrinks = |quarter| squeeze(sample(quarter), SAMPLE_BYTES - SAMPLE_BYTES / 32).is_some();
        if data.len() < MIN_BYTES || is_large && ![1, 3].into_iter().any(shrinks) {
            return None;
        }
        Some(Compressed {
            frame: squeeze(data, data.len() - data.len() / 8)?.into(),
            size: data.len().try_into().ok()?,
        })
    }

    /// Never makes more than `limit` bytes, whatever the frame says.
    pub fn expand(&self, limit: usize) -> io::Result<Bytes> {
        let refuse = |why: String| io::Error::new(io::ErrorKind::InvalidData, format!("a compressed piece {why}"));
        let size = self.size as usize;
        if size > limit {
            return Err(refuse(format!("may give {limit} bytes, and not {size}")));
        }
        match zstd::bulk::decompress(&self.frame, size) {
            Ok(data) if data.len() == size => Ok(data.into()),
            _ => Err(refuse(format!("does not give the {size} bytes that it announces"))),
        }
    }
}

impl DownloadResponse {
    /// How many bytes of content it stands for.
    pub fn size(&self) -> u64 {
        let compressed = self.compressed.as_ref().map_or(0, |compressed| compressed.size);
        self.reused_bytes.saturating_add(self.data.len() as u64 + u64::from(compressed))
    }

    /// The bytes that it carries itself.
    pub fn into_data(self) -> io::Result<Bytes> {
        self.compressed.map_or(Ok(self.data), |compressed| compressed.expand(crate::DOWNLOAD_PIECE_BYTES))
    }
}

fn squeeze(data: &[u8], most: usize) -> Option<Vec<u8>> {
    let mut frame = Vec::with_capacity(most);
    zstd::bulk::Compressor::new(LEVEL).ok()?.compress_to_buffer(data, &mut frame).ok().map(|_| frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_comes_back_whole_and_noise_is_left_alone() {
        let text = "a line of a log\n".repeat(20_000);
        assert_eq!(Compressed::of(text.as_bytes()).unwrap().expand(text.len()).unwrap(), text);
        let mut noise = vec![0; 300_000];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        assert!([0, 100, 5_000, 300_000].iter().all(|length| Compressed::of(&noise[..*length]).is_none()));
    }

    #[test]
    fn a_frame_gives_no_more_and_no_less_than_it_announces() {
        let bomb = Compressed::of(&vec![0; 1 << 24]).unwrap();
        assert!(bomb.expand(1 << 20).unwrap_err().to_string().contains("may give"));
        for size in [0, 1 << 20, (1 << 24) + 1] {
            assert!(Compressed { size, ..bomb.clone() }.expand(usize::MAX).is_err(), "{size}");
        }
    }
}
