//! The Leasehand controller.

#[doc(hidden)]
pub mod archive;
#[doc(hidden)]
pub mod blobs;
pub mod layout;
#[doc(hidden)]
pub mod marker;
pub mod pki;
#[doc(hidden)]
pub mod store;
