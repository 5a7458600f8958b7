//! Tells events in words, for people who read them in a chat, a page or a mail.
//!
//! Much of the text comes from users and hosts. None of it can begin a line, so it cannot pass for a line of ours.

use serde_json::Value;

use super::alerts::starters;
use super::layout::{self, Paragraph, Part};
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

    /// Every event's headline, and as many details as fit in about `limit` bytes.
    pub(super) fn text(&self, details: &Details, limit: usize) -> String {
        let paragraph = |group: &[Entry]| Paragraph {
            headline: headline(group, details),
            parts: body(group, details, limit / 2),
            command: self.link(group).or_else(|| command(&group[0].event)),
        };
        layout::fit(&Vec::from_iter(self.groups().map(paragraph)), limit)
    }

    /// The page of the notifier's dashboard on which a reader deals with these events.
    pub(super) fn link(&self, group: &[Entry]) -> Option<String> {
        let dashboard = Some(self.record.notifier.dashboard.trim_end_matches('/')).filter(|url| !url.is_empty())?;
        let event = &group.first()?.event;
        // The system's own tags have only checked names in them. An emitted one has any text, and is not repeated.
        let family = if event.kind == EventKind::Emitted { "" } else { event.tag.split('/').next()? };
        let page = match (event.kind, event.run_id(), family) {
            (EventKind::ApprovalRequested, Some(run), _) => format!("approvals/{run}"),
            (_, Some(run), _) => format!("runs/{run}"),
            (EventKind::HostOffline, ..) if group.len() > 1 => "fleet?state=offline".to_owned(),
            (_, _, "host") => format!("fleet?open={}", subject_of(event)),
            (_, _, "schedule" | "rule") => format!("{family}s?open={}", subject_of(event)),
            (EventKind::NotifierGaveUp, ..) => format!("notifiers?open={}", subject_of(event)),
            _ => format!("events?open={}", event.seq),
        };
        Some(format!("{dashboard}/#/{page}"))
    }

    fn groups(&self) -> impl Iterator<Item = &[Entry]> {
        self.entries.chunk_by(share_headline)
    }
}

/// Hosts that come or go one after another are told of together, and any other event alone.
pub(super) fn share_headline(one: &Entry, next: &Entry) -> bool {
    one.event.kind == next.event.kind && matches!(one.event.kind, EventKind::HostOffline | EventKind::HostOnline)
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
fn body(group: &[Entry], details: &Details, limit: usize) -> Vec<Part> {
    let (entry, event, mut parts) = (&group[0], &*group[0].event, Vec::new());
    let line = |text: &str| Part::Line(one_line(text));
    if group.len() > HEADLINE_HOSTS {
        let hosts = Vec::from_iter(group.iter().map(|entry| subject_of(&entry.event)));
        parts.extend(list(&hosts, hosts.len(), limit));
    }
    if let Some(run) = &event.run {
        parts.push(line(&origin(run)));
        if let Some(failures) = entry.failed_run().and_then(|run| details.failures.get(&run.id)) {
            for job in &failures.jobs {
                parts.push(line(&job_line(job)));
                parts.extend(output(job.attempt, details));
            }
            if failures.host_count > failures.jobs.len().min(HEADLINE_HOSTS) {
                parts.push(line("failed hosts:"));
                let hosts = Vec::from_iter(failures.hosts.iter().map(|host| host.as_str()));
                parts.extend(list(&hosts, failures.host_count, limit));
            }
        }
        let approval = event.approval().filter(|_| event.kind == EventKind::ApprovalRequested);
        parts.extend(approval.map(|approval| line(&request(approval))));
    } else if event.job.is_some() {
        parts.extend(output(entry.ended_attempt(), details));
    } else if !has_own_words(event.kind) && !["", "{}", "null"].contains(&event.data.as_str()) {
        parts.push(line(&format!("data: {}", event.data)));
    }
    let error = group.iter().find_map(|entry| entry.error.as_ref());
    parts.extend(error.map(|error| line(&format!("sent because the notifier's condition failed; {error}"))));
    parts
}

/// What the reader would run next.
fn command(event: &Event) -> Option<String> {
    let verb = if event.kind == EventKind::ApprovalRequested { "approve" } else { "show" };
    event.run.as_ref().map(|run| format!("leasehand {verb} {}", run.id))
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

fn output(attempt: Option<AttemptId>, details: &Details) -> impl Iterator<Item = Part> {
    let streams = attempt.and_then(|attempt| details.output.get(&attempt)).into_iter().flatten();
    streams.map(|stream| Part::Output(stream.lines().map(flattened).collect()))
}

/// The names, a few to a line.
fn list(names: &[&str], total: usize, limit: usize) -> Vec<Part> {
    let mut bytes = 0;
    let fitting = names.iter().take_while(|name| {
        bytes += name.len() + 2;
        bytes <= limit
    });
    let shown = fitting.count();
    let more = (shown < total).then(|| format!("and {} more", total - shown));
    names[..shown].chunks(8).map(|names| names.join(", ")).chain(more).map(Part::Line).collect()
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

fn one_line(text: &str) -> String {
    flattened(&clipped(text, MAX_LINE_BYTES))
}

/// Line breaks, and the characters that steer a terminal or the direction of text, become spaces.
fn flattened(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(steers, " ")
}

fn subject_of(event: &Event) -> &str {
    event.tag.split('/').nth(1).unwrap_or_default()
}

fn data_of(event: &Event) -> Value {
    serde_json::from_str(&event.clone().with_data().data).unwrap_or_default()
}
