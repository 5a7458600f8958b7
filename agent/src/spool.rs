//! The spool's files: each stream is a series of segments, named by their offsets. Dropped output is a hole.
//!
//! The supervisor only adds to it. The agent reads it, and frees what the controllers have stored.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use leasehand_model::Stream;
use leasehand_model::limits::MAX_OUTPUT_CHUNK;

use crate::journal::Entry;

/// The size of a segment, and the backlog at which an upload begins. Both streams must reach it well within the limit.
pub fn chunk_size(spool_limit: u64) -> u64 {
    (spool_limit / 4).clamp(1, MAX_OUTPUT_CHUNK as u64)
}

/// Adds to one stream.
pub struct Writer {
    entry: Entry,
    stream: Stream,
    segment_size: u64,
    open: Option<Segment>,
}

struct Segment {
    file: File,
    span: Range<u64>,
    in_reserve: bool,
}

impl Writer {
    pub fn new(entry: Entry, stream: Stream, spool_limit: u64) -> Writer {
        Writer { entry, stream, segment_size: chunk_size(spool_limit), open: None }
    }

    /// Writes the start of `data`, and returns how much that was.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<usize> {
        if let Some(segment) = self.open.as_mut().filter(|segment| segment.span.end == offset) {
            let room = (segment.span.start + self.segment_size - offset) as usize;
            if let Ok(written @ 1..) = segment.file.write(&data[..data.len().min(room)]) {
                segment.span.end += written as u64;
                return Ok(written);
            }
        }
        self.open = None;
        // Each segment tries the disk first, since the job may have freed it.
        let data = &data[..data.len().min(self.segment_size as usize)];
        let segment = self
            .begin(&self.entry.home, offset, data)
            .or_else(|error| self.begin(self.entry.create_overflow_dir(error)?, offset, data))?;
        Ok((self.open.insert(segment).span.end - offset) as usize)
    }

    /// Whether the last bytes went to memory.
    pub fn in_reserve(&self) -> bool {
        self.open.as_ref().is_some_and(|segment| segment.in_reserve)
    }

    fn begin(&self, dir: &Path, offset: u64, data: &[u8]) -> io::Result<Segment> {
        let path = dir.join(format!("{}.{offset}", self.stream));
        let mut file = File::create(&path)?;
        let written = file.write(data).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Segment { file, span: offset..offset + written as u64, in_reserve: dir != self.entry.home })
    }
}

/// Reads the first unbroken run of at most `max` bytes within `span`, and says where it begins.
///
/// `span` must end within what the supervisor has announced. Further on, a segment that is made while the directory
/// is being listed could pass for a hole.
pub fn read(entry: &Entry, stream: Stream, span: Range<u64>, max: usize) -> io::Result<(u64, Bytes)> {
    let segments = segments(entry, stream)?;
    let first = segments.partition_point(|(offset, _)| *offset <= span.start).saturating_sub(1);
    let mut data = Vec::with_capacity(span.end.saturating_sub(span.start).min(max as u64) as usize);
    let mut start = span.start;
    for (offset, path) in segments[first..].iter().take_while(|(offset, _)| *offset < span.end) {
        if data.is_empty() {
            start = start.max(*offset);
        }
        let next = start + data.len() as u64;
        if *offset > next || data.len() == max {
            break;
        }
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        file.seek(SeekFrom::Start(next - offset))?;
        file.take(span.end.saturating_sub(next).min((max - data.len()) as u64)).read_to_end(&mut data)?;
    }
    Ok((if data.is_empty() { span.end } else { start }, data.into()))
}

/// Deletes the segments that are stored, except the one with the last stored byte.
///
/// A restarted agent resumes uploading at the first segment that it finds. Keeping that one means that everything
/// before it is known to be stored, and a gap after it is known to be dropped output.
pub fn free(entry: &Entry, stream: Stream, stored: u64) -> io::Result<()> {
    let segments = segments(entry, stream)?;
    let begun = segments.partition_point(|(offset, _)| *offset < stored);
    segments[..begun.saturating_sub(1)].iter().try_for_each(|(_, path)| fs::remove_file(path))
}

/// From the first byte in the spool to just past the last.
pub fn span(entry: &Entry, stream: Stream) -> io::Result<Range<u64>> {
    let segments = segments(entry, stream)?;
    match (segments.first(), segments.last()) {
        (Some((first, _)), Some((last, path))) => Ok(*first..last + path.metadata().map_or(0, |file| file.len())),
        _ => Ok(0..0),
    }
}

fn segments(entry: &Entry, stream: Stream) -> io::Result<Vec<(u64, PathBuf)>> {
    let prefix = format!("{stream}.");
    let mut found = Vec::new();
    for dir in entry.dirs() {
        let files = match fs::read_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        for file in files {
            let name = file?.file_name();
            let offset = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.parse::<u64>().ok());
            found.extend(offset.map(|offset| (offset, dir.join(&name))));
        }
    }
    found.sort_unstable();
    Ok(found)
}
