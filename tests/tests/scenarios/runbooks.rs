//! Runbooks.
