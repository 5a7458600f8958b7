//! Prints each update of a followed run, and keeps its progress up to date.

use std::collections::HashMap;

use leasehand_client::{AttemptId, Ending, Event, EventKind, Job, JobState, Run};
use leasehand_model::syntax::format_age;

use super::approvals;
use super::feed::Item;
use super::progress::JobTally;
use super::quiet::QuietJobs;
use super::stages::Stages;
use super::summary::{self, Summary};
use crate::console::lines::Lines;
use crate::console::{Console, Tone};
use crate::play::Renderer;
use crate::{json, words};

/// What is known of the run so far.
pub struct RunDisplay<'a> {
    console: &'a Console,
    lines: Lines<'a>,
    pieces: Option<json::Pieces<'a>>,
    running: HashMap<AttemptId, Job>,
    quiet: QuietJobs,
    plays: Renderer,
    progress: JobTally,
    stages: Stages,
    paused: bool,
    /// The first tick has passed. An instant run never shows progress.
    lasting: bool,
    summary: Summary,
    not_started: bool,
}

impl<'a> RunDisplay<'a> {
    pub fn new(console: &'a Console, json_lines: bool) -> RunDisplay<'a> {
        RunDisplay {
            console,
            lines: Lines::new(console),
            pieces: json_lines.then(|| json::Pieces::lines(console)),
            running: HashMap::new(),
            quiet: QuietJobs::default(),
            plays: Renderer::default(),
            progress: JobTally::default(),
            stages: Stages::default(),
            paused: false,
            lasting: false,
            summary: Summary::default(),
            not_started: false,
        }
    }

    pub fn may_be_waiting(&self) -> bool {
        self.progress.may_be_waiting() || !self.stages.is_empty()
    }

    /// Whether a tick may have a line to print.
    pub fn is_holding(&self) -> bool {
        self.lines.is_holding()
    }

    /// Returns the run once it has ended.
    pub fn take(&mut self, item: Item) -> Option<Run> {
        match item {
            Item::Output(chunk) => {
                let unannounced = Job::default();
                let job = self.running.get(&chunk.attempt).unwrap_or(&unannounced);
                match &mut self.pieces {
                    Some(pieces) => pieces.push(job, chunk),
                    None if job.quiet => self.quiet.hold(&self.plays.render(job, chunk)),
                    None => self.lines.push(&words::label(job), &self.plays.render(job, chunk)),
                }
                return None;
            }
            Item::Event(event) => {
                self.event(&event);
                if event.kind == EventKind::RunFinished {
                    return event.run;
                }
            }
            Item::Progress(progress) if self.pieces.is_some() => json::print_progress(self.console, &progress),
            Item::Progress(progress) => {
                let left = progress.left.map(|left| format!(", {} left", format_age(left))).unwrap_or_default();
                let (label, spent) = (words::label(&progress.job), format_age(progress.spent));
                self.console.note(Tone::Dim, format_args!("{label} running for {spent}{left}"));
            }
            Item::Tick => {
                self.lines.tick();
                self.lasting = self.console.is_animated();
            }
        }
        if self.lasting {
            self.draw_progress();
        }
        None
    }

    /// Prints what is held and removes the progress. Gives the summary, and whether some program could not be started.
    pub fn finish(self) -> (Summary, bool) {
        drop(self.lines);
        self.console.set_progress("");
        (self.summary, self.not_started)
    }

    fn draw_progress(&self) {
        let mut lines = self.stages.graph(self.console.progress_height() - 1);
        let total = match (self.paused, self.stages.is_empty()) {
            (true, _) => self.progress.line_at("paused: "),
            (false, true) => self.progress.line(),
            (false, false) => self.progress.line_at(""),
        };
        lines.push((Tone::Dim, total));
        self.console.set_progress_lines(&lines);
    }

    fn event(&mut self, event: &Event) {
        self.progress.observe(event);
        if let Some((tone, news)) = self.stages.observe(event) {
            self.console.note(tone, news);
        }
        approvals::note_event(self.console, event);
        if let Some(run) = &event.run {
            self.run_event(event, run);
        }
        if let Some(job) = &event.job {
            self.job_event(event.kind, job);
        }
        if self.pieces.is_some() {
            json::print(self.console, &json::event(event));
        }
    }

    fn run_event(&mut self, event: &Event, run: &Run) {
        self.paused = run.paused;
        let who = event.source.strip_prefix("user/").unwrap_or(&event.source);
        match event.kind {
            EventKind::RunSubmitted => summary::note_left_out(self.console, run),
            EventKind::RunPaused => self.console.note(
                Tone::Warning,
                format_args!("paused by {who}: no batch or stage starts until `leasehand resume {}`", run.id),
            ),
            EventKind::RunResumed => self.console.note(Tone::Plain, format_args!("resumed by {who}")),
            _ => {}
        }
    }

    fn job_event(&mut self, kind: EventKind, job: &Job) {
        if kind == EventKind::JobFinished {
            self.summary.add(job);
            self.quiet.print(job, self.console, &mut self.lines);
        }
        let Some(attempt) = job.attempts.last() else { return };
        if kind == EventKind::JobStarted {
            self.quiet.forget(job.key);
            self.running.insert(attempt.id, job.clone());
            return;
        }
        self.running.remove(&attempt.id);
        self.plays.end(attempt.id).inspect(|rest| self.lines.push(&words::label(job), rest));
        self.lines.end(attempt.id);
        if let Some(pieces) = &mut self.pieces {
            pieces.end(job, attempt.id);
        }
        self.not_started |= attempt.result.as_ref().is_some_and(|result| result.ending == Ending::NotStarted);
        let sequel = match kind {
            EventKind::JobRetrying if job.quiet && attempt.state != JobState::Lost => {
                return self.quiet.announce(job, self.console);
            }
            EventKind::JobRetrying => match job.waiting_for.as_ref().and_then(|wait| wait.until) {
                Some(time) if time > words::now() => format!("; retrying {}", words::relative(time)),
                _ => "; retrying".to_owned(),
            },
            EventKind::JobLateResult => String::new(),
            _ => return,
        };
        let verdict = words::verdict(attempt.state, &words::attempt_detail(attempt));
        let (label, number) = (words::label(job), attempt.id.number);
        self.console.note(Tone::Warning, format_args!("{label} attempt {number} {verdict}{sequel}"));
    }
}
