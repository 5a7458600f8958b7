//! Reads notifiers.
