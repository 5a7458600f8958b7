//! Checks stored definitions before any of them is stored.
