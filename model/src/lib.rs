//! Leasehand's rules, with no I/O.
