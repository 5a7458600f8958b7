//! Reviews, approves and rejects runs.
