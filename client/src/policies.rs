//! Manages policies on hosts.
