//! Says that a session is recorded or waits for approval, and leaves the terminal as it was meanwhile, so that Ctrl-C ends the wait.

use std::collections::BTreeSet;

use leasehand_client::{Approval, ApprovalState, RunId};

use super::terminal::Raw;
use crate::console::{Console, Tone};
use crate::follow::approvals;

pub struct Gate<'a> {
    /// None if ssh is to be quiet.
    console: Option<&'a Console>,
    run: RunId,
    wants_raw: bool,
    raw: Option<Raw>,
    /// The names of the policies that the session waits for.
    pending: BTreeSet<String>,
}

impl<'a> Gate<'a> {
    /// Most sessions never wait, so the terminal is made raw at once.
    pub fn new(console: &'a Console, run: RunId, wants_raw: bool, is_quiet: bool) -> Gate<'a> {
        let mut gate =
            Gate { console: (!is_quiet).then_some(console), run, wants_raw, raw: None, pending: BTreeSet::new() };
        gate.open();
        gate
    }

    pub fn is_raw(&self) -> bool {
        self.raw.is_some()
    }

    pub async fn observe(&mut self, approval: &Approval) {
        self.raw = None;
        if let Some(console) = self.console {
            approvals::note(console, self.run, approval);
            // That nobody reads the errors is no reason to end the session.
            _ = console.flush().await;
        }
        if approval.state == ApprovalState::Pending {
            self.pending.insert(approval.name.clone());
        } else if self.pending.remove(&approval.name) && self.pending.is_empty() {
            self.open();
        }
    }

    /// Tells the user that they are recorded, even if ssh is to be quiet.
    pub async fn announce_recording(&mut self, console: &Console, policy: &str) {
        self.raw = None;
        console.note(
            Tone::Warning,
            format_args!("this session is recorded, as policy `{policy}` asks (run {})", self.run),
        );
        _ = console.flush().await;
        self.open();
    }

    /// The job may start, or has. A policy that is removed lets it go with no word, so its output is news of that too.
    pub fn open(&mut self) {
        if self.wants_raw && self.raw.is_none() {
            self.raw = Raw::enter();
        }
    }
}
