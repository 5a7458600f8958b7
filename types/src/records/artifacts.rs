//! Finds the artifacts that a record holds, for retention.

use super::{Record, RunPart};
use crate::Artifact;

impl Record {
    /// The one that an attempt has saved, or those that a run has kept from an earlier one.
    pub fn artifacts(&self) -> &[Artifact] {
        if let Record::Run(run) = self
            && let Some(kept) = &run.kept
        {
            &kept.artifacts
        } else if let Record::RunPart(_, part) = self
            && let RunPart::Artifact(artifact) = &**part
        {
            std::slice::from_ref(artifact)
        } else {
            &[]
        }
    }
}
