//! Faults in the leader that nobody has foreseen, set off by a name. They stand in for the next such bug.

use leasehand_controller::layout;
use leasehand_controller::store::MAX_COMMIT_BYTES;
use leasehand_model::records::{Record, Write};

/// The id of a step, or the name of a rule, a schedule or a workflow, for which the leader panics.
pub const PANICS: &str = "panics";
/// The id of a step whose jobs' records are too large for the store.
pub const OVERSIZED: &str = "oversized";
/// The id of a step whose jobs start, and whose results cannot be stored.
pub const UNSETTLED: &str = "unsettled";

/// The real size of a write, unless it is poisoned.
pub(super) fn measure(write: Write) -> usize {
    match &write {
        Write::Put(Record::Job(record)) => match record.job.step.as_str() {
            PANICS => panic!("a poisoned step"),
            OVERSIZED => return MAX_COMMIT_BYTES,
            UNSETTLED if record.job.attempts.iter().any(|attempt| attempt.result.is_some()) => return MAX_COMMIT_BYTES,
            _ => {}
        },
        Write::Put(Record::Run(run))
            if [&run.rule, &run.schedule, &run.workflow.name].contains(&&PANICS.to_owned()) =>
        {
            panic!("a poisoned run")
        }
        _ => {}
    }
    layout::size(write)
}
