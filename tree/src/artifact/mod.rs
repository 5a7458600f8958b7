//! The three parties to an artifact: a host packs it, a controller checks it, and a client may unpack it.
//!
//! An artifact is a [`Manifest`](crate::Manifest) and its blobs, so a sync reads it like any other source. But its host
//! is not trusted, and so it is held to a stricter form: every byte of the blobs belongs to exactly one file.

mod ledger;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use leasehand_types::syntax::format_size;
pub use ledger::Ledger;
pub use pack::{Packed, Sink, pack};
pub use unpack::unpack;

/// What is wrong with an artifact that is too large, to follow its name.
fn too_large(limit: u64) -> String {
    format!("is larger than the step's limit of {}; exclude some of it, or save it in parts", format_size(limit))
}
