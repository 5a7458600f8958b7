//! Leasehand's gRPC protocol and stored records, and checked conversions to and from the model.

mod codec;
mod compression;
mod protocol;
mod wire;

pub use protocol::{Build, PROTOCOL};
pub use wire::{Wire, WireError};

/// The code generated from `leasehand/v1/*.proto`.
#[allow(clippy::all, rustdoc::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/leasehand.v1.rs"));
}

/// The encoded descriptors of every proto, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest gRPC message that a controller or an agent takes.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;

/// The largest that a client takes. A plan may list a run's hosts several times over.
pub const MAX_ANSWER_BYTES: usize = 64 << 20;

/// The response header that lists the controllers' addresses, separated by commas.
pub const CONTROLLERS_HEADER: &str = "leasehand-controllers";

/// The response header that asks the caller to renew its certificate, because the list of CAs has changed.
pub const RENEW_HEADER: &str = "leasehand-renew";

/// The header that marks an UNAVAILABLE as one for a request that certainly had no effect.
pub const NOT_APPLIED_HEADER: &str = "leasehand-not-applied";

/// The response header that tells an agent the address of a session's client.
pub const SSH_CLIENT_HEADER: &str = "leasehand-ssh-client";

/// The largest piece of an ssh session's input or output that passes between a controller and an agent.
pub const SSH_PIECE_BYTES: usize = 64 << 10;

/// How many pieces of input an agent holds for a job that does not read them.
pub const SSH_WINDOW: usize = 32;

/// The most bytes that one `DownloadResponse` has as data, compressed or not.
pub const DOWNLOAD_PIECE_BYTES: usize = 256 << 10;

/// The size of each piece of data in `Agents.SaveArtifact`, but for the last of a blob or manifest.
pub const SAVE_PIECE_BYTES: u64 = 256 << 10;
