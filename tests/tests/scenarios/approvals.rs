//! Approvals and policies.
