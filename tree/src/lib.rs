//! Reads, lists and safely writes trees of files: all of `sync`, `fetch` and `save` but the network.
//!
//! [`sync::scan`] makes a [`Manifest`] on the client, and [`sync::apply`] carries one out on a host. [`fetch::send`]
//! writes a host's files as a stream, which [`fetch::receive`] unpacks. [`artifact::pack`] makes a manifest on a host,
//! which an [`artifact::Ledger`] checks.
//!
//! The path that the user named is followed only through safe [`Links`]. Below it, every call takes one name and an
//! open directory, and follows no link. All of it blocks.

// What only a host does is left out elsewhere, and with it the uses of some helpers.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

pub mod artifact;
pub mod fetch;
pub mod sync;

mod blobs;
mod checksum;
mod dir;
mod error;
mod excludes;
mod manifest;
mod os;
mod permissions;
mod resolve;
mod staged;
mod validate;
mod walk;

pub use error::{Error, Result, shown};
pub use excludes::Excludes;
pub use manifest::{MAX_MANIFEST_BYTES, Manifest, Span};
pub use permissions::Owner;
pub use resolve::{Links, create_directories, open_directory};

/// How much of a file is handled at once.
const PIECE_BYTES: usize = 256 << 10;
