//! Carries out a save in the supervisor's child, which by now has only the rights of the job's user.
//!
//! It writes nothing on the host, so a cancel or time-out may kill it at any point.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use leasehand_model::Save;
use leasehand_model::syntax::format_size;
use leasehand_proto::v1::save_artifact_request::Body;
use leasehand_proto::v1::{self, SaveArtifactRequest, SavedBlob};
use leasehand_tree::artifact::{Packed, Sink, pack};
use leasehand_tree::fetch::Selection;
use leasehand_tree::{Error, Links, shown};
use prost::Message;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::transfer::{TransferError, from_home};
use crate::save_protocol::Answer;
use crate::sync_protocol::framed;

/// The job's side of its socket.
struct AgentSink {
    socket: UnixStream,
    /// Why the latest pass failed, if there was one.
    last_failure: Option<String>,
}

pub fn save(save: &Save, home: &Path, output: &Path, limit: u64) -> Result<(), TransferError> {
    std::fs::write(output, "changed=false\n").map_err(TransferError::Output)?;
    let (src, links) = (&from_home(&save.src, home)?, Links::on_host(save.follow_unsafe_links));
    let selection = Selection { src, links, excludes: &save.excludes, sparse: false };
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(Error::Cut)?.into();
    let mut sink = AgentSink { socket, last_failure: None };
    loop {
        let packed = match sink.send_pass(&selection, limit) {
            Ok(packed) => Some(packed),
            // The agent has answered early, or has gone. Reading the answer tells which.
            Err(Error::Cut(_)) => None,
            Err(error) => return Err(error.into()),
        };
        match (sink.answer().map_err(|_| TransferError::AgentGone)?, packed) {
            (Answer { failure: None, .. }, Some(Packed { files, bytes, .. })) => {
                let (plural, size) = (if files == 1 { "" } else { "s" }, format_size(bytes));
                _ = writeln!(io::stdout(), "saved {} as {}: {files} file{plural}, {size}", shown(src), save.name);
                return Ok(());
            }
            (Answer { failure, is_transient: false }, _) => {
                return Err(TransferError::Refused(failure.unwrap_or_default()));
            }
            (Answer { failure, is_transient: true }, _) => sink.note_failure(failure.unwrap_or_default()),
        }
    }
}

impl AgentSink {
    /// Reads the files from the start, and sends all of them.
    fn send_pass(&mut self, selection: &Selection<'_>, limit: u64) -> Result<Packed, Error> {
        self.announce(Body::Attempt(String::new()), &[]).map_err(Error::Cut)?;
        let packed = pack(selection, limit, self)?;
        let manifest = &packed.manifest;
        let upload = v1::Upload { sha256: hex::encode(digest(&SHA256, manifest)), size: manifest.len() as u64 };
        self.announce(Body::Manifest(upload), manifest).map_err(Error::Cut)?;
        Ok(packed)
    }

    /// Fails without sending anything if an answer waits, since the agent would drop it.
    fn announce(&mut self, body: Body, bytes: &[u8]) -> io::Result<()> {
        if rustix::net::recv(&self.socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).err() != Some(Errno::AGAIN)
        {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        for mut rest in [&framed(&SaveArtifactRequest { body: Some(body) })[..], bytes] {
            while !rest.is_empty() {
                let sent = rustix::io::retry_on_intr(|| rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL))?;
                rest = &rest[sent..];
            }
        }
        Ok(())
    }

    fn answer(&mut self) -> io::Result<Answer> {
        let mut length = [0; 4];
        self.socket.read_exact(&mut length)?;
        let mut answer = vec![0; u32::from_be_bytes(length) as usize];
        self.socket.read_exact(&mut answer)?;
        Ok(Answer::decode(answer.as_slice())?)
    }

    /// An outage fails pass after pass in the same way, which is said only once.
    fn note_failure(&mut self, failure: String) {
        if self.last_failure.as_ref() != Some(&failure) {
            _ = writeln!(io::stderr(), "warning: the upload starts again: {failure}");
        }
        self.last_failure = Some(failure);
    }
}

impl Sink for AgentSink {
    fn send(&mut self, blob: SavedBlob, bytes: &[u8]) -> io::Result<()> {
        self.announce(Body::Blob(blob), bytes)
    }

    fn warn(&mut self, warning: &str) {
        _ = writeln!(io::stderr(), "warning: {warning}");
    }
}
