//! A runbook's inputs.

mod files;
