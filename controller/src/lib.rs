//! The Leasehand controller.

#[doc(hidden)]
pub mod blobs;
pub mod layout;
pub mod pki;
#[doc(hidden)]
pub mod store;
