//! Tells events in words, for people who read them in a chat, a page or a mail.
//!
//! Much of the text comes from users and hosts. None of it can begin a line, so it cannot pass for a line of ours.

use serde_json::Value;

use super::alerts::starters;
use super::{Details, Entry, FailedJob, Message};
use crate::admission::clipped;
use crate::{Approval, AttemptId, Event, EventKind, Run, RunState};

const MAX_LINE_BYTES: usize = 700;
/// The hosts that a headline names.
const HEADLINE_HOSTS: usize = 5;

impl Message {
    /// One line.
    pub(super) fn summary(&self, details: &Details) -> String {
        let Some(first) = self.groups().next() else { return String::new() };
        match self.entries.len() - first.len() {
            0 => headline(first, details),
            more => format!("{} (and {more} more {})", headline(first, details), plural(more, "event")),
        }
    }

    /// Every event in a few lines, as far as about `limit` bytes go.
    pub(super) fn text(&self, details: &Details, limit: usize) -> String {
        let (mut text, mut told) = (String::new(), 0);
        for group in self.groups() {
            let mut paragraph = headline(group, details);
            for line in body(group, details, limit / 2) {
                paragraph += &format!("\n  {line}");
            }
            if told > 0 && text.len() + paragraph.len() > limit {
                let (more, after) = (self.entries.len() - told, group[0].event.seq - 1);
                text += &format!("and {more} more {}: leasehand events --after {after}\n", plural(more, "event"));
                break;
            }
            text += &clipped(&paragraph, limit);
            text.push('\n');
            told += group.len();
        }
        text
    }

    /// Hosts that come or go one after another are told of together, and any other event alone.
    fn groups(&self) -> impl Iterator<Item = &[Entry]> {
        self.entries.chunk_by(|one, next| {
            one.event.kind == next.event.kind
                && matches!(one.event.kind, EventKind::HostOffline | EventKind::HostOnline)
        })
    }
}

pub(super) fn headline(group: &[Entry], details: &Details) -> String {
    let event = &*group[0].event;
    let (data, subject) = (data_of(event), subject_of(event));
    let because = |what: String| with_reason(what, data["reason"].as_str().unwrap_or_default());
    let state = if event.kind == EventKind::HostOnline { "online" } else { "offline" };
    one_line(&match (event.kind, &event.run, &event.job) {
        (EventKind::HostOffline | EventKind::HostOnline, ..) if group.len() > 1 => {
            let hosts = Vec::from_iter(group.iter().take(HEADLINE_HOSTS).map(|entry| subject_of(&entry.event)));
            format!("{} hosts are {state}: {}", group.len(), some_of(&hosts, group.len()))
        }
        (EventKind::HostOffline | EventKind::HostOnline, ..) => because(format!("host {subject} is {state}")),
        (EventKind::ApprovalRequested, Some(run), _) => format!("{} waits for approval", title(run)),
        (EventKind::RunFinished, Some(run), _) => ending(run, details),
        (_, Some(run), _) => {
            let verb = event.tag.rsplit('/').next().unwrap_or_default().replace('_', " ");
            let stage = run.stages.first().filter(|_| event.is_of_stage());
            let stage = stage.map(|stage| format!(", {} {}", stage.id, stage.state)).unwrap_or_default();
            because(format!("{}: {verb}{stage}", title(run)))
        }
        (_, _, Some(job)) => format!("run {}: {}", job.run, job_line(&FailedJob::of(job))),
        (EventKind::ScheduleSkipped, ..) => because(format!("schedule {subject} started no run")),
        (EventKind::ScheduleMissed, ..) => format!("schedule {subject} missed {} of its ticks", data["count"]),
        (EventKind::RuleFailed, ..) => because(format!("rule {subject} could not start a run")),
        (EventKind::NotifierGaveUp, ..) => {
            because(format!("notifier {subject} gave up on events {} to {}", data["first"], data["last"]))
        }
        _ => format!("{} from {}", event.tag, event.source),
    })
}

/// The lines under a headline. A list of hosts takes up to about `limit` bytes.
fn body(group: &[Entry], details: &Details, limit: usize) -> Vec<String> {
    let (entry, event, mut lines) = (&group[0], &*group[0].event, Vec::new());
    if group.len() > HEADLINE_HOSTS {
        let hosts = Vec::from_iter(group.iter().map(|entry| subject_of(&entry.event)));
        lines.extend(list(&hosts, hosts.len(), limit));
    }
    if let Some(run) = &event.run {
        lines.push(one_line(&origin(run)));
        if let Some(failures) = entry.failed_run().and_then(|run| details.failures.get(&run.id)) {
            for job in &failures.jobs {
                lines.push(one_line(&job_line(job)));
                lines.extend(output(job.attempt, details));
            }
            if failures.host_count > failures.jobs.len().min(HEADLINE_HOSTS) {
                lines.push("failed hosts:".into());
                let hosts = Vec::from_iter(failures.hosts.iter().map(|host| host.as_str()));
                lines.extend(list(&hosts, failures.host_count, limit));
            }
        }
        if let Some(approval) = event.approval().filter(|_| event.kind == EventKind::ApprovalRequested) {
            lines.push(one_line(&request(approval)));
            lines.push(format!("leasehand approve {}", run.id));
        } else {
            lines.push(format!("leasehand show {}", run.id));
        }
    } else if event.job.is_some() {
        lines.extend(output(entry.ended_attempt(), details));
    } else if !has_own_words(event.kind) && !["", "{}", "null"].contains(&event.data.as_str()) {
        lines.push(one_line(&format!("data: {}", event.data)));
    }
    let errors = group.iter().filter_map(|entry| entry.error.as_ref()).take(1);
    lines.extend(errors.map(|error| one_line(&format!("sent because the notifier's condition failed; {error}"))));
    lines
}

/// Whether the headline says all that the event's data does.
fn has_own_words(kind: EventKind) -> bool {
    use EventKind as K;
    matches!(kind, K::HostOffline | K::HostOnline | K::ScheduleSkipped | K::RuleFailed | K::NotifierGaveUp)
}

fn ending(run: &Run, details: &Details) -> String {
    let mut text = format!(
        "{} {}",
        title(run),
        if run.state == RunState::Cancelled { "was cancelled" } else { run.state.as_str() }
    );
    let failures = details.failures.get(&run.id);
    if let Some(failures) = failures.filter(|failures| failures.host_count > 0) {
        let hosts = Vec::from_iter(failures.hosts.iter().take(HEADLINE_HOSTS).map(|host| host.as_str()));
        text += &format!(" on {}", some_of(&hosts, failures.host_count));
    }
    let first = failures.and_then(|failures| failures.jobs.first()).filter(|_| run.reason.is_empty());
    with_reason(text, first.map_or(&run.reason, |job| &job.reason))
}

fn title(run: &Run) -> String {
    format!("run {} ({})", run.id, clipped(&run.name, 100))
}

fn origin(run: &Run) -> String {
    let by = starters(run).map(|(kind, name)| format!(", {kind} {name}"));
    let hosts = plural(run.hosts as usize, "host");
    format!("by {}{}, for {} {hosts}: {}", run.user, String::from_iter(by), run.hosts, run.target)
}

fn request(approval: &Approval) -> String {
    let Approval { kind, name, approvers, expires_at, .. } = approval;
    let (count, by) = (approvers.required(), approvers.by.join(" or "));
    format!("{kind} {name} needs {count} {} from {by} before {expires_at}", plural(count as usize, "approval"))
}

fn job_line(job: &FailedJob) -> String {
    let place = job.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    with_reason(format!("step {}{place}: {}", job.step, job.state.as_str().replace('_', " ")), &job.reason)
}

fn output(attempt: Option<AttemptId>, details: &Details) -> impl Iterator<Item = String> {
    let streams = attempt.and_then(|attempt| details.output.get(&attempt)).into_iter().flatten();
    streams.flat_map(|stream| stream.lines()).map(|line| one_line(&format!("  | {line}")))
}

/// The names, a few to a line.
fn list(names: &[&str], total: usize, limit: usize) -> Vec<String> {
    let mut bytes = 0;
    let fitting = names.iter().take_while(|name| {
        bytes += name.len() + 2;
        bytes <= limit
    });
    let shown = fitting.count();
    let more = (shown < total).then(|| format!("and {} more", total - shown));
    names[..shown].chunks(8).map(|names| names.join(", ")).chain(more).collect()
}

fn some_of(names: &[&str], total: usize) -> String {
    let shown = names.join(", ");
    if total > names.len() { format!("{shown} and {} more", total - names.len()) } else { shown }
}

fn with_reason(what: String, reason: &str) -> String {
    if reason.is_empty() { what } else { format!("{what}: {reason}") }
}

fn plural(count: usize, noun: &str) -> String {
    format!("{noun}{}", if count == 1 { "" } else { "s" })
}

/// Line breaks, and the characters that steer a terminal or the direction of text, become spaces.
fn one_line(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    clipped(text, MAX_LINE_BYTES).replace(steers, " ")
}

fn subject_of(event: &Event) -> &str {
    event.tag.split('/').nth(1).unwrap_or_default()
}

fn data_of(event: &Event) -> Value {
    serde_json::from_str(&event.clone().with_data().data).unwrap_or_default()
}
