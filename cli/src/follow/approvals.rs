//! Tells whoever follows a run that it waits for an approval, and what becomes of that.

use leasehand_client::{Approval, ApprovalState, Event, RunId};

use crate::console::{Console, Tone};
use crate::words;

/// Prints an event's news, if it is about an approval.
pub fn note_event(console: &Console, event: &Event) {
    if let Some((run, approval)) = event.run_id().zip(event.approval()) {
        note(console, run, approval);
    }
}

pub fn note(console: &Console, run: RunId, approval: &Approval) {
    if approval.state != ApprovalState::Pending {
        return console.note(approval.state.into(), words::approval(approval));
    }
    console.note(Tone::Warning, format_args!("waiting for approval of {}", words::approval(approval)));
    if approval.approved_by.is_empty() {
        console.note(Tone::Dim, format_args!("  `leasehand why {run}` says who can run `leasehand approve {run}`"));
    }
}
