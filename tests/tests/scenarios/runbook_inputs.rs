//! A runbook's inputs.
