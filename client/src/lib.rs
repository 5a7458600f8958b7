//! The Rust SDK for Leasehand.
