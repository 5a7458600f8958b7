//! Manages and starts runbooks.
