//! The Leasehand controller.
