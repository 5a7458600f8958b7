//! A job gets what a login would.
