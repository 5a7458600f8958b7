//! Lists, reviews, approves and rejects the runs that wait for this user.

use std::ffi::OsStr;
use std::fmt::Display;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use leasehand_proto::v1::EntryKind;
use leasehand_proto::{Wire, v1};
use leasehand_tree::{MAX_MANIFEST_BYTES, Manifest};
use leasehand_types::syntax::format_size;
use prost::Message;

use crate::admin::settle;
use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Bytes, Client, Content, Error, Result, Review, Run, RunId, Source, Upload};

/// The most that is read into memory at once. The largest list of files fits.
const MAX_READ_BYTES: u64 = MAX_MANIFEST_BYTES;
/// A client cuts a file into pieces of 8 MiB, so one that can be read has fewer than this.
const MAX_PIECES: usize = 16;

/// A file, directory or link that a reviewed run would sync.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReviewedFile {
    /// Its path within the source. That of the top directory is empty.
    pub path: PathBuf,
    /// Its permission bits.
    pub mode: u32,
    /// What it is.
    pub kind: ReviewedKind,
    /// Where its content is stored.
    pieces: Vec<(Upload, Range<u64>)>,
}

/// What a [`ReviewedFile`] is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReviewedKind {
    /// A regular file.
    #[non_exhaustive]
    File {
        /// Its length.
        size: u64,
        /// In hex, its SHA-256 or, past 8 MiB, the SHA-256 of the SHA-256s of each 8 MiB.
        digest: String,
    },
    /// A file whose text is in [`Source::templates`].
    Template,
    /// A directory.
    Directory,
    /// A symbolic link, and where it points.
    Link(PathBuf),
}

impl Client {
    /// The runs that this user could approve, oldest first. Each has only the requests that wait for them.
    pub async fn approvals(&self) -> Result<Vec<Run>> {
        let pages = self.session.pages(v1::ListApprovalsRequest {}, rpc!(approvals.list_approvals)).await?;
        pages.into_iter().flat_map(|page| page.runs).map(decode).collect()
    }

    /// What a run that waits for this user would do.
    pub async fn review(&self, run: impl Display) -> Result<Review> {
        let request = v1::ReviewRunRequest { run: run.to_string() };
        decode(self.session.unary(Effect::None, request, rpc!(approvals.review_run)).await?)
    }

    /// Approves the requests of a review, by their digests, and none that the run has made since.
    pub async fn approve(&self, review: &Review) -> Result<Run> {
        let digests = review.approvals.iter().map(|approval| approval.digest.clone()).collect();
        self.decide(v1::DecideRequest { run: review.run.id.to_wire(), digests, approve: true, reason: String::new() })
            .await
    }

    /// Rejects a run that waits for this user, which cancels it. The reason may be empty.
    pub async fn reject(&self, run: impl Display, reason: &str) -> Result<Run> {
        self.decide(v1::DecideRequest {
            run: run.to_string(),
            digests: Vec::new(),
            approve: false,
            reason: reason.into(),
        })
        .await
    }

    /// A script or standard input, of up to 64 MiB, of a run that waits for this user or of its
    /// [`previous`](Review::previous) one.
    pub async fn reviewed_content(&self, run: RunId, content: &Content) -> Result<Bytes> {
        match content {
            Content::Inline(bytes) => Ok(bytes.clone()),
            Content::Uploaded(upload) => self.read_upload(run, upload).await,
            _ => Err(Error::Invalid("this version cannot read that kind of content".into())),
        }
    }

    /// What a source of one of their `sync` steps holds, with each directory before its contents.
    pub async fn reviewed_files(&self, run: RunId, source: &Source) -> Result<Vec<ReviewedFile>> {
        let bytes = self.read_upload(run, &source.tree).await?;
        let manifest = Manifest::decode(bytes.clone()).map_err(Error::malformed)?;
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let file = |(entry, index): (v1::TreeEntry, u32)| {
            let kind = match entry.kind() {
                EntryKind::File => ReviewedKind::File { size: entry.size, digest: hex::encode(&entry.sha256) },
                EntryKind::Template => ReviewedKind::Template,
                EntryKind::Directory => ReviewedKind::Directory,
                EntryKind::Link => ReviewedKind::Link(path(&entry.target)),
                EntryKind::Unknown => return Err(Error::malformed("a file is of an unknown kind")),
            };
            // A file that is too large to read needs no pieces, of which a hostile list could name billions.
            let wanted = Some(index).filter(|_| entry.size <= MAX_READ_BYTES);
            let spans = manifest.spans(wanted.as_slice(), 0).map_err(Error::malformed)?.into_iter();
            let pieces = spans.take(MAX_PIECES).map(|span| (manifest.blobs()[span.blob].clone(), span.range)).collect();
            Ok(ReviewedFile { path: path(&entry.path), mode: entry.mode, kind, pieces })
        };
        v1::Manifest::decode(bytes).map_err(Error::malformed)?.entries.into_iter().zip(0..).map(file).collect()
    }

    /// The content of one of those, if it is a regular file of up to 64 MiB.
    pub async fn reviewed_file(&self, run: RunId, file: &ReviewedFile) -> Result<Bytes> {
        let ReviewedKind::File { size, .. } = file.kind else {
            return Err(Error::Invalid(format!("{} is not a regular file", file.path.display())));
        };
        check_readable(size)?;
        let mut content = Vec::new();
        for (upload, range) in &file.pieces {
            content.extend(self.read_upload(run, upload).await?.slice(range.start as usize..range.end as usize));
        }
        let is_whole = content.len() as u64 == size;
        is_whole.then(|| content.into()).ok_or_else(|| Error::malformed("the file is in too many pieces"))
    }

    async fn read_upload(&self, run: RunId, upload: &Upload) -> Result<Bytes> {
        check_readable(upload.size)?;
        let request = v1::ReadUploadRequest { run: run.to_wire(), upload: upload.clone().to_wire() };
        let pages = self.session.pages(request, rpc!(approvals.read_upload)).await?;
        let bytes = Vec::from_iter(pages.iter().map(|page| &page.data[..])).concat();
        let is_whole = bytes.len() as u64 == upload.size;
        is_whole.then(|| bytes.into()).ok_or_else(|| Error::malformed("an upload has another size than its name says"))
    }

    /// The repeat of a decision is refused once the run has ended, which the decision itself may have brought about.
    async fn decide(&self, request: v1::DecideRequest) -> Result<Run> {
        decode(settle(self.session.unary(Effect::Change, request, rpc!(approvals.decide)).await, false)?)
    }
}

fn check_readable(size: u64) -> Result<()> {
    if size <= MAX_READ_BYTES {
        return Ok(());
    }
    let (size, limit) = (format_size(size), format_size(MAX_READ_BYTES));
    Err(Error::Invalid(format!("it takes {size}, and a review reads at most {limit} at once")))
}
