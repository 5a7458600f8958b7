//! The waits that runs and jobs have in common, in words.

use crate::context::LeaderContext;
use crate::syntax::format_age;
use crate::windows::Windows;
use crate::{Approval, Attempt, Claimant, Moment, RunId, Timestamp, Wait, WaitKind};

pub(crate) fn new(kind: WaitKind, name: impl ToString, text: String, remedy: String) -> Wait {
    Wait { kind, name: name.to_string(), text, remedy, ..Default::default() }
}

/// The remedy for run `waiting` of cancelling the one that is in its way. There is none if that is the run itself.
pub(crate) fn cancel_other(blocker: RunId, waiting: RunId) -> String {
    if blocker == waiting { String::new() } else { cancel(blocker) }
}

pub(crate) fn cancel(run: RunId) -> String {
    format!("leasehand cancel {run}")
}

/// The wait of something that only the leader itself holds up.
pub(crate) fn for_leader(cx: &LeaderContext) -> Wait {
    let (text, remedy) = match cx.config.safe_mode {
        true => ("the leader to leave safe mode", "restart the controller without --safe-mode"),
        false => ("its turn to be dispatched", ""),
    };
    new(WaitKind::Dispatch, "", text.to_owned(), remedy.to_owned())
}

pub(crate) fn until(cx: &LeaderContext, kind: WaitKind, what: &str, until: Moment) -> Wait {
    let text = format!("{what}, due in {}", format_age(until.since(cx.now().steady)));
    Wait { until: Some(cx.now().wall_at(until)), ..new(kind, "", text, String::new()) }
}

pub(crate) fn for_window(cx: &LeaderContext, windows: &Windows, opens: Option<Timestamp>) -> Wait {
    let when = opens.map(|opens| format!(", which opens in {}", format_age(opens.since(cx.now().wall))));
    let text = format!("its window ({}){}", windows.description(), when.unwrap_or_default());
    Wait { until: opens, ..new(WaitKind::Window, windows.description(), text, String::new()) }
}

pub(crate) fn for_approval(cx: &LeaderContext, run: RunId, approval: &Approval) -> Wait {
    let (by, given) = (approval.approvers.by.join(" or "), &approval.approved_by);
    let count = match approval.approvers.required() {
        1 => String::new(),
        count if given.is_empty() => format!(", {count} of them"),
        count => format!(", {count} of them (so far {})", given.join(" and ")),
    };
    let left = format_age(approval.expires_at.since(cx.now().wall));
    let text = format!("approval of {} by {by}{count}, within {left}", approval.subject());
    Wait {
        until: Some(approval.expires_at),
        ..new(WaitKind::Approval, &approval.name, text, format!("leasehand approve {run}"))
    }
}

/// A running attempt, as it shows to those who wait for it.
pub(crate) fn claimant(attempt: &Attempt) -> Claimant {
    let (host, since) = (Some(attempt.host.clone()), attempt.started_at);
    Claimant { run: attempt.id.run, attempt: Some(attempt.id), host, since, ..Default::default() }
}

/// The time since `since`, such as `3m`.
pub(crate) fn age(cx: &LeaderContext, since: Timestamp) -> String {
    format_age(cx.now().wall.since(since))
}
