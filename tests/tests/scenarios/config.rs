//! Configuration from a folder.
