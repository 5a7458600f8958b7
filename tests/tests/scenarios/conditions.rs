//! Conditions, filters and methods in templates.
