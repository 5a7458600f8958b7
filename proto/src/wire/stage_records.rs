//! The proto forms of what is stored of a run's stages, and of the run that it resumes or rolls back.

use leasehand_types::records::{
    FixedBatch, Kept, KeptAttempt, KeptBatch, KeptResult, KeptStage, Lanes, ResumePoint, Roster, RunPart, StageProgress,
};

use super::{Wire, WireError};
use crate::v1::{self, run_part::Kind};

message!(StageProgress => v1::StageProgress {
    state, reason, batch, step, opened = opened_moment, last_event, started_at = started_at_ms,
    finished_at = finished_at_ms, rollback, rollback_stop,
});
message!(Roster => v1::Roster { stage, hosts, dropped_earlier });
message!(FixedBatch => v1::FixedBatch { stage, batch, hosts });
message!(Kept => v1::Kept { from, first, rolls_back, stages, artifacts });
message!(KeptStage => v1::KeptStage { is_done, host, done, resume_points, batches, results });
message!(ResumePoint => v1::ResumePoint { step, item, lanes });
message!(KeptBatch => v1::KeptBatch { lanes, results, lost });
message!(KeptResult => v1::KeptResult { step, order, state, exit_code, changed, outputs, host, unknown = attempt, lanes, is_for_rollback });
message!(KeptAttempt => v1::KeptAttempt { attempt, lane });

impl Wire<v1::Lanes> for Lanes {
    fn to_wire(self) -> v1::Lanes {
        let gap = |before: &mut u32, lane: u32| Some(lane.wrapping_sub(std::mem::replace(before, lane)));
        v1::Lanes { gaps: self.0.into_iter().scan(0, gap).collect() }
    }

    fn from_wire(wire: v1::Lanes) -> Result<Self, WireError> {
        let lane = |lane: &mut u32, gap: u32| {
            *lane = lane.wrapping_add(gap);
            Some(*lane)
        };
        Ok(Lanes(wire.gaps.into_iter().scan(0, lane).collect()))
    }
}

impl Wire<Option<v1::Lanes>> for Lanes {
    fn to_wire(self) -> Option<v1::Lanes> {
        Some(Wire::<v1::Lanes>::to_wire(self))
    }

    fn from_wire(wire: Option<v1::Lanes>) -> Result<Self, WireError> {
        Wire::<v1::Lanes>::from_wire(wire.unwrap_or_default())
    }
}

impl Wire<Option<v1::RunPart>> for RunPart {
    fn to_wire(self) -> Option<v1::RunPart> {
        let kind = match self {
            RunPart::Roster(roster) => Kind::Roster(roster.to_wire()),
            RunPart::Batch(batch) => Kind::Batch(batch.to_wire()),
            RunPart::Late(late) => Kind::Late(late.to_wire()),
            RunPart::Artifact(artifact) => Kind::Artifact(artifact.to_wire()),
            RunPart::Approval(record) => Kind::Approval(record.to_wire()),
        };
        Some(v1::RunPart { kind: Some(kind) })
    }

    fn from_wire(wire: Option<v1::RunPart>) -> Result<Self, WireError> {
        Ok(match wire.and_then(|part| part.kind).ok_or_else(WireError::unset)? {
            Kind::Roster(roster) => RunPart::Roster(Wire::from_wire(roster)?),
            Kind::Batch(batch) => RunPart::Batch(Wire::from_wire(batch)?),
            Kind::Approval(record) => RunPart::Approval(Wire::from_wire(record)?),
            Kind::Late(late) => RunPart::Late(Wire::from_wire(late)?),
            Kind::Artifact(artifact) => RunPart::Artifact(Wire::from_wire(artifact)?),
        })
    }
}
