//! The last words on a run: what did not succeed and why, in a few lines at any fleet size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use leasehand_client::{Job, JobState, Run, Stream};
use leasehand_model::syntax::format_age;

use crate::console::{Console, Tone};
use crate::words;

const SHOWN_CAUSES: usize = 20;
const SHOWN_HOSTS: usize = 10;
/// Hosts choose their reasons, so each could have its own. Further causes are counted by state alone.
const KEPT_CAUSES: usize = 1000;

#[derive(Default)]
pub struct Summary {
    causes: BTreeMap<(JobState, String), Affected>,
}

#[derive(Default)]
struct Affected {
    jobs: usize,
    first: Vec<String>,
}

impl Summary {
    /// Takes note of a job that has ended.
    pub fn add(&mut self, job: &Job) {
        if job.state == JobState::Succeeded {
            return;
        }
        let mut cause = (job.state, words::detail(job));
        if self.causes.len() >= KEPT_CAUSES && !self.causes.contains_key(&cause) {
            cause.1 = "other reasons".to_owned();
        }
        let affected = self.causes.entry(cause).or_default();
        affected.jobs += 1;
        affected.first.push(words::label(job));
        affected.first.sort();
        affected.first.truncate(SHOWN_HOSTS);
    }

    pub fn print(&self, console: &Console, run: &Run) {
        let mut causes: Vec<_> = self.causes.iter().collect();
        causes.sort_by_key(|(_, affected)| Reverse(affected.jobs));
        for ((state, detail), affected) in causes.iter().take(SHOWN_CAUSES) {
            let hosts = words::some_of(&affected.first, SHOWN_HOSTS, affected.jobs);
            console.note((*state).into(), format_args!("{hosts} {}", words::verdict(*state, detail)));
        }
        let rest: usize = causes.iter().skip(SHOWN_CAUSES).map(|(_, affected)| affected.jobs).sum();
        if rest > 0 {
            console.note(Tone::Plain, format_args!("and {rest} more; `leasehand show {}` lists them all", run.id));
        }
        console.painted(Stream::Stderr, &headline(console, Stream::Stderr, run));
    }
}

/// `run ID failed in 1.2s: 2 succeeded, 1 failed`.
pub fn headline(console: &Console, stream: Stream, run: &Run) -> String {
    let took = run.finished_at.map(|end| format!(" in {}", format_age(end.since(run.submitted_at))));
    let reason = run.reason.strip_prefix(run.state.as_str()).unwrap_or(&run.reason).trim();
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    let rest = format!("{}{reason}: {}", took.unwrap_or_default(), words::tally(&run.counts));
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
    fn ten_thousand_different_reasons_fit_a_screen() {
        let text = printed(|number| format!("reason {number}"));
        assert_eq!(text.lines().count(), SHOWN_CAUSES + 2);
        assert!(text.contains("and 8990 more failed: other reasons") && text.contains("and 981 more;"), "{text}");
    }
}
