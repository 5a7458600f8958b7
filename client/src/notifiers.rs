//! Manages notifiers.
