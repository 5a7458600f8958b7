//! The phrases that several commands share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use leasehand_client::{
    Approval, ApprovalState, Attempt, Ending, Host, HostState, Job, JobCounts, JobState, Outcome, Run, RunId, Timestamp,
};
use leasehand_model::link::{CLOCK_SKEW_FACT, FAILED_FILES_FACT, FULL_DISKS_FACT};
use leasehand_model::syntax::format_age;

use crate::console::Tone;

pub fn now() -> Timestamp {
    Timestamp(jiff::Timestamp::now().as_millisecond())
}

/// `3m ago` or `in 2h`.
pub fn relative(time: Timestamp) -> String {
    let now = now();
    if time > now { format!("in {}", format_age(time.since(now))) } else { format!("{} ago", age(time)) }
}

pub fn age(since: Timestamp) -> String {
    format_age(now().since(since))
}

/// `1 host` or `3 hosts`.
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// `a, b and 7 more`: at most `limit` of `items`, which are the first of `total`.
pub fn some_of(items: &[impl Display], limit: usize, total: usize) -> String {
    let shown: Vec<_> = items.iter().take(limit).map(ToString::to_string).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub fn list(items: &[impl Display]) -> String {
    some_of(items, items.len(), items.len())
}

/// `text` as one word for a shell.
pub fn quoted(text: &str) -> String {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn labels(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// What a host says is wrong with it. Of a host that is gone, that is no longer known.
pub fn host_warnings(host: &Host) -> Vec<String> {
    let version = host.facts.get(leasehand_model::link::VERSION_FACT).filter(|_| is_behind(host));
    let behind = version.map(|version| format!("agent {version:.40} is behind"));
    if matches!(host.state, HostState::Offline | HostState::Revoked) {
        return Vec::from_iter(behind);
    }
    let clock = host.facts.get(CLOCK_SKEW_FACT).and_then(|seconds| seconds.parse::<i64>().ok()).map(|seconds| {
        let direction = if seconds < 0 { "behind" } else { "ahead" };
        format!("clock {} {direction}", format_age(Duration::from_secs(seconds.unsigned_abs())))
    });
    let disks = host.facts.get(FULL_DISKS_FACT).map(|paths| format!("disk full: {paths:.300}"));
    let facts = host.facts.get(FAILED_FILES_FACT).map(|files| format!("no facts from {files:.300}"));
    [clock, disks, facts, behind].into_iter().flatten().collect()
}

/// Whether its agent should be upgraded. A revoked host's never will be.
pub fn is_behind(host: &Host) -> bool {
    host.behind && host.state != HostState::Revoked
}

/// `2 succeeded, 1 failed`.
pub fn tally(counts: &JobCounts) -> String {
    counts.iter().map(|(state, count)| format!("{count} {state}")).collect::<Vec<_>>().join(", ")
}

pub fn host_of(job: &Job) -> &str {
    job.host.as_ref().or(job.attempts.last().map(|attempt| &attempt.host)).map_or("any", |host| host.as_str())
}

/// Whether it is a workflow's job that no host has had, such as a `wait`.
pub fn is_hostless(job: &Job) -> bool {
    job.host.is_none() && job.attempts.is_empty() && !is_lone(job)
}

/// What stands before a job's lines: its host, and its step unless the run is one command.
pub fn label(job: &Job) -> String {
    if is_lone(job) {
        host_of(job).to_owned()
    } else if is_hostless(job) {
        format!("step {}", step_of(job))
    } else {
        format!("{} {}", host_of(job), step_of(job))
    }
}

/// The other runs that led to this one, each with the words that go before it.
pub fn origins(run: &Run) -> impl Iterator<Item = (&'static str, RunId)> {
    let origins = [("child of", run.parent), ("resumes", run.resumes), ("rolls back", run.rolls_back)];
    origins.into_iter().filter_map(|(relation, other)| Some((relation, other?)))
}

/// `by ann, through schedule nightly`.
pub fn submitter(run: &Run) -> String {
    let trigger = [("schedule", &run.schedule), ("rule", &run.rule)].into_iter().find(|(_, name)| !name.is_empty());
    format!("by {}{}", run.user, trigger.map(|(kind, name)| format!(", through {kind} {name}")).unwrap_or_default())
}

/// `restart, version 3`, if the run is a runbook's.
pub fn runbook_of(run: &Run) -> Option<String> {
    Some(format!("{}, version {}", run.runbook.as_ref()?, run.runbook_version?))
}

/// ``policy `prod` by 2 of group/sre, user/ann``: what asks for an approval, and who must give it.
pub fn request(approval: &Approval) -> String {
    let Approval { kind, name, approvers, .. } = approval;
    match approvers.required() {
        1 => format!("{kind} `{name}` by {}", approvers.by.join(" or ")),
        count => format!("{kind} `{name}` by {count} of {}", list(&approvers.by)),
    }
}

/// What has become of a request for approval.
pub fn approval(approval: &Approval) -> String {
    let Approval { kind, name, reason, .. } = approval;
    let given = approval.approved_by.join(" and ");
    match (approval.state, &approval.rejected_by) {
        (ApprovalState::Pending, _) => {
            let given = if given.is_empty() { given } else { format!(" (so far {given})") };
            format!("{}{given}, which expires {}", request(approval), relative(approval.expires_at))
        }
        (ApprovalState::Approved, _) => format!("{kind} `{name}` approved by {given}"),
        (_, Some(user)) if reason.is_empty() => format!("{kind} `{name}` rejected by {user}"),
        (_, Some(user)) => format!("{kind} `{name}` rejected by {user}: {reason}"),
        (ApprovalState::Expired, None) => format!("the approval for {kind} `{name}` has expired"),
        (state, None) => format!("the approval for {kind} `{name}` is {state}"),
    }
}

/// Whether its step has the id that a command, and not a person, gives.
pub fn is_lone(job: &Job) -> bool {
    job.key.step == 0 && job.item.is_empty() && ["", "run", "sync", "fetch"].contains(&job.step.as_str())
}

/// `install`, or in a loop `install[nginx]`. An item that is not a short, plain word is shown by its index.
pub fn step_of(job: &Job) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
    match job.item.trim_matches('"') {
        _ if job.item.is_empty() => job.step.clone(),
        word if (1..=32).contains(&word.len()) && word.chars().all(plain) => format!("{}[{word}]", job.step),
        _ => format!("{}[{}]", job.step, job.key.item),
    }
}

/// `failed: exit code 3`, with no word said twice: `cancelled by admin`, `timed_out after 5s`.
pub fn verdict(state: JobState, detail: &str) -> String {
    match detail.strip_prefix(&state.as_str().replace('_', " ")) {
        Some(rest) if rest.is_empty() || rest.starts_with(' ') => format!("{state}{rest}"),
        _ if detail.is_empty() => state.to_string(),
        _ => format!("{state}: {detail}"),
    }
}

/// The colour of a job's state. A failure that is ignored is no alarm.
pub fn tone(job: &Job) -> Tone {
    if job.ignored { Tone::Dim } else { job.state.into() }
}

/// Why a job stands where it does.
pub fn detail(job: &Job) -> String {
    match (&job.waiting_for, job.attempts.last()) {
        (Some(wait), _) if job.state == JobState::Pending => format!("waits for {}", wait.text),
        (_, Some(attempt)) if job.reason.is_empty() || job.reason == attempt.reason => attempt_detail(attempt),
        _ => job.reason.clone(),
    }
}

pub fn attempt_detail(attempt: &Attempt) -> String {
    let detail = match &attempt.result {
        Some(result) if attempt.reason.is_empty() => outcome_detail(result),
        _ => attempt.reason.clone(),
    };
    match &attempt.late_result {
        Some(late) if detail.is_empty() => {
            format!("its host reported later: {}", verdict(late.state(), &outcome_detail(late)))
        }
        Some(late) => format!("{detail}; its host reported later: {}", verdict(late.state(), &outcome_detail(late))),
        None => detail,
    }
}

fn outcome_detail(outcome: &Outcome) -> String {
    match (outcome.ending, outcome.exit_code, outcome.signal) {
        _ if !outcome.detail.is_empty() => outcome.detail.clone(),
        _ if !outcome.ran => "it never ran".to_owned(),
        (Ending::Exited, Some(code @ 1..), _) => format!("exit code {code}"),
        (Ending::Exited, None, Some(signal)) => format!("killed by signal {signal}"),
        _ => String::new(),
    }
}
