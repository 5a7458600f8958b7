//! Sets up logs and traces, the same way in every binary.
