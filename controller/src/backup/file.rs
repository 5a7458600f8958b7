//! The backup file's format.
//!
//! It is [`MAGIC`], the file's version, the entries, a zero, and the SHA-256 of all before that. An entry is its length
//! and a `BackupEntry`. Numbers have four bytes, the highest first.

use std::io::{self, ErrorKind, Read};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use bytes::{BufMut, Bytes, BytesMut};
use leasehand_proto::v1::BackupEntry;
use leasehand_proto::v1::backup_entry::Kind;
use prost::Message;

use crate::store::MAX_COMMIT_BYTES;

const MAGIC: &[u8; 17] = b"leasehand backup\0";
const VERSION: u32 = 1;
const MAX_ENTRY_BYTES: usize = 2 * MAX_COMMIT_BYTES;

/// Why a file cannot be restored.
#[derive(Debug, thiserror::Error)]
pub(super) enum FileError {
    #[error("it is not a file that `leasehand backup` wrote; if it was compressed or encrypted, undo that first")]
    Foreign,
    #[error("it has version {0}, and this release reads only up to {VERSION}; upgrade leasehand")]
    Newer(u32),
    #[error("it is cut short; copy it again, or use another backup")]
    Truncated,
    #[error("it is damaged ({0}); copy it again, or use another backup")]
    Damaged(&'static str),
    #[error(transparent)]
    Io(io::Error),
}

pub(super) struct Writer {
    digest: Context,
    pending: BytesMut,
}

impl Writer {
    pub fn new() -> Writer {
        let mut pending = BytesMut::from(&MAGIC[..]);
        pending.put_u32(VERSION);
        Writer { digest: Context::new(&SHA256), pending }
    }

    pub fn add(&mut self, kind: Kind) {
        let entry = BackupEntry { kind: Some(kind) }.encode_to_vec();
        self.pending.put_u32(entry.len() as u32);
        self.pending.put_slice(&entry);
    }

    /// The next bytes of the file.
    pub fn take(&mut self) -> Bytes {
        self.digest.update(&self.pending);
        self.pending.split().freeze()
    }

    /// The last bytes of the file.
    pub fn finish(mut self) -> Bytes {
        self.pending.put_u32(0);
        self.digest.update(&self.pending);
        self.pending.put_slice(self.digest.finish().as_ref());
        self.pending.freeze()
    }
}

/// The entries of a file, if all of it is sound.
pub(super) fn read(input: impl Read) -> Result<Vec<Kind>, FileError> {
    let mut reader = Reader { input, digest: Context::new(&SHA256) };
    match reader.bytes(MAGIC.len()) {
        Ok(magic) if magic == MAGIC => {}
        Ok(_) | Err(FileError::Truncated) => return Err(FileError::Foreign),
        Err(error) => return Err(error),
    }
    match reader.number()? {
        version if version > VERSION => return Err(FileError::Newer(version)),
        _ => {}
    }
    let mut entries = Vec::new();
    loop {
        match reader.number()? as usize {
            0 => break,
            length if length > MAX_ENTRY_BYTES => return Err(FileError::Damaged("an entry has an impossible length")),
            length => entries.push(Bytes::from(reader.bytes(length)?)),
        }
    }
    let digest = reader.digest.clone().finish();
    if reader.bytes(SHA256_OUTPUT_LEN)? != digest.as_ref() {
        return Err(FileError::Damaged("its checksum does not match"));
    }
    if reader.bytes(1).is_ok() {
        return Err(FileError::Damaged("something follows its end"));
    }
    let kinds = entries.into_iter().map(|entry| BackupEntry::decode(entry).ok()?.kind);
    kinds.collect::<Option<_>>().ok_or(FileError::Damaged("an entry is of no known kind"))
}

struct Reader<R> {
    input: R,
    digest: Context,
}

impl<R: Read> Reader<R> {
    fn number(&mut self) -> Result<u32, FileError> {
        Ok(self.bytes(4)?.into_iter().fold(0, |number, byte| number << 8 | u32::from(byte)))
    }

    fn bytes(&mut self, count: usize) -> Result<Vec<u8>, FileError> {
        let mut bytes = vec![0; count];
        self.input.read_exact(&mut bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => FileError::Truncated,
            _ => FileError::Io(error),
        })?;
        self.digest.update(&bytes);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (Vec<Kind>, Vec<u8>) {
        let entries = vec![Kind::Marker("m".into()), Kind::Head(Bytes::new()), Kind::Record("record".into())];
        let (mut writer, mut file) = (Writer::new(), Vec::new());
        for entry in &entries {
            writer.add(entry.clone());
            file.extend(writer.take());
        }
        file.extend(writer.finish());
        (entries, file)
    }

    #[test]
    fn a_file_gives_back_its_entries() {
        let (entries, file) = sample();
        assert_eq!(read(&file[..]).unwrap(), entries);
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        let (_, file) = sample();
        for length in MAGIC.len()..file.len() {
            assert!(matches!(read(&file[..length]), Err(FileError::Truncated)), "{length}");
        }
        for bit in 0..file.len() * 8 {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&flipped[..]).is_err(), "{bit}");
        }
        assert!(matches!(read(&file.repeat(2)[..]), Err(FileError::Damaged(_))));
    }

    #[test]
    fn a_newer_file_is_told_from_a_damaged_one() {
        let (_, mut file) = sample();
        file[MAGIC.len() + 3] += 1;
        assert!(matches!(read(&file[..]), Err(FileError::Newer(2))));
    }
}
