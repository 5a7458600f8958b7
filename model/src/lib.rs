//! Leasehand's rules, with no I/O.

pub mod syntax;
