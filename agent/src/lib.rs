//! The Leasehand agent.
