//! The last words on a run: what did not succeed and why, in a few lines at any fleet size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use leasehand_client::{Job, JobCounts, JobState, Run, Stream};
use leasehand_model::syntax::format_age;

use super::rollback::RolledBack;
use crate::console::{Console, Tone};
use crate::words;

const SHOWN_CAUSES: usize = 20;
const SHOWN_HOSTS: usize = 10;
/// Hosts choose their reasons, so each could have its own. Further causes are counted by state alone.
const KEPT_CAUSES: usize = 1000;

#[derive(Default)]
pub struct Summary {
    /// By state, by whether the failure is ignored, and by detail.
    causes: BTreeMap<(JobState, bool, String), Affected>,
    rolled_back: RolledBack,
}

#[derive(Default)]
struct Affected {
    jobs: usize,
    first: Vec<String>,
}

impl Summary {
    /// Takes note of a job that has ended.
    pub fn add(&mut self, job: &Job) {
        self.rolled_back.add(job);
        if job.state == JobState::Succeeded {
            return;
        }
        let mut cause = (job.state, job.ignored, words::detail(job));
        if self.causes.len() >= KEPT_CAUSES && !self.causes.contains_key(&cause) {
            cause.2 = "other reasons".to_owned();
        }
        let affected = self.causes.entry(cause).or_default();
        affected.jobs += 1;
        affected.first.push(words::label(job));
        affected.first.sort();
        affected.first.dedup();
        affected.first.truncate(SHOWN_HOSTS);
    }

    pub fn print(&self, console: &Console, run: &Run) {
        let mut causes: Vec<_> = self.causes.iter().collect();
        causes.sort_by_key(|((_, ignored, _), affected)| (*ignored, Reverse(affected.jobs)));
        for ((state, ignored, detail), affected) in causes.iter().take(SHOWN_CAUSES) {
            let hosts = words::some_of(&affected.first, SHOWN_HOSTS, affected.jobs);
            let (tone, mark) = if *ignored { (Tone::Dim, " (ignored)") } else { ((*state).into(), "") };
            console.note(tone, format_args!("{hosts} {}{mark}", words::verdict(*state, detail)));
        }
        let rest: usize = causes.iter().skip(SHOWN_CAUSES).map(|(_, affected)| affected.jobs).sum();
        if rest > 0 {
            console.note(Tone::Plain, format_args!("and {rest} more; `leasehand show {}` lists them all", run.id));
        }
        self.rolled_back.lines(run).into_iter().for_each(|(tone, line)| console.note(tone, line));
        let ignored = self.causes.iter().filter(|((_, ignored, _), _)| *ignored);
        let ignored = Vec::from_iter(ignored.map(|((state, ..), affected)| (*state, affected.jobs as u32)));
        console.painted(Stream::Stderr, &headline_ignoring(console, Stream::Stderr, run, &ignored));
    }
}

/// Names the hosts that were offline at submission, if the run skips those.
pub fn note_left_out(console: &Console, run: &Run) {
    if let Some(hosts) = left_out(run) {
        console.note(Tone::Warning, format_args!("left out, being offline: {hosts}"));
    }
}

pub fn left_out(run: &Run) -> Option<String> {
    (run.left_out > 0).then(|| words::some_of(&run.left_out_hosts, usize::MAX, run.left_out as usize))
}

/// `run ID failed in 1.2s: 2 succeeded, 1 failed`.
pub fn headline(console: &Console, stream: Stream, run: &Run) -> String {
    headline_ignoring(console, stream, run, &[])
}

/// The same, with these jobs counted as `ignored` instead of under their states.
pub fn headline_ignoring(console: &Console, stream: Stream, run: &Run, ignored: &[(JobState, u32)]) -> String {
    let took = run.finished_at.map(|end| format!(" in {}", format_age(end.since(run.submitted_at))));
    let reason = run.reason.strip_prefix(run.state.as_str()).unwrap_or(&run.reason).trim();
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    let paused = if run.paused && !run.state.is_final() { ", paused" } else { "" };
    let ignored_as = |wanted| ignored.iter().filter(|(state, _)| *state == wanted).map(|(_, count)| count).sum();
    let counts: JobCounts =
        run.counts.iter().map(|(state, count)| (state, count.saturating_sub(ignored_as(state)))).collect();
    let ignored: u32 = ignored.iter().map(|(_, count)| count).sum();
    let tally = [
        Some(words::tally(&counts)).filter(|tally| !tally.is_empty()),
        (ignored > 0).then(|| format!("{ignored} ignored")),
        (run.left_out > 0).then(|| format!("{} left out", words::count(run.left_out, "host"))),
    ];
    let tally = Vec::from_iter(tally.into_iter().flatten()).join(", ");
    let tally = if tally.is_empty() { tally } else { format!(": {tally}") };
    let rest = format!("{paused}{}{reason}{tally}", took.unwrap_or_default());
    let state = console.paint(stream, run.state.into(), run.state);
    format!("run {} {state}{}", run.id, console.paint(stream, Tone::Plain, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(reason: impl Fn(u32) -> String) -> String {
        let (console, mut summary) = (Console::default(), Summary::default());
        for number in 0..10_000 {
            let mut job = Job::default();
            job.host = Some(format!("h{number:04}").parse().unwrap());
            (job.state, job.reason) = (JobState::Failed, reason(number));
            summary.add(&job);
        }
        summary.print(&console, &Run::default());
        console.text()
    }

    #[test]
    fn hosts_that_failed_alike_share_a_line() {
        let text = printed(|number| if number == 77 { "odd\x1b[2J".into() } else { "disk full".into() });
        let lines: Vec<_> = text.lines().collect();
        assert!(
            lines[0].starts_with("h0000, ") && lines[0].ends_with("h0009 and 9989 more failed: disk full"),
            "{text}"
        );
        assert_eq!((lines[1], lines.len()), (r"h0077 failed: odd\x1b[2J", 3));
    }

    #[test]
    fn an_ignored_failure_is_marked_and_not_counted_as_one() {
        let (console, mut summary, mut job, mut run) =
            (Console::default(), Summary::default(), Job::default(), Run::default());
        job.host = Some("h1".parse().unwrap());
        (job.state, job.ignored) = (JobState::Failed, true);
        summary.add(&job);
        run.counts = [(JobState::Succeeded, 2), (JobState::Failed, 1)].into_iter().collect();
        summary.print(&console, &run);
        let text = console.text();
        assert!(text.starts_with("h1 failed (ignored)\n") && text.ends_with(": 2 succeeded, 1 ignored\n"), "{text}");
    }

    #[test]
    fn ten_thousand_different_reasons_fit_a_screen() {
        let text = printed(|number| format!("reason {number}"));
        assert_eq!(text.lines().count(), SHOWN_CAUSES + 2);
        assert!(text.contains("and 8990 more failed: other reasons") && text.contains("and 981 more;"), "{text}");
    }
}
