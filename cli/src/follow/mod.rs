//! Follows a run to its end, for `run`, `apply`, `retry` and `attach`.

pub mod feed;
pub mod group;
mod progress;
pub mod summary;
mod waits;

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{maybe_done, try_join};
use leasehand_client::Client;
use leasehand_client::{AttemptId, Ending, Event, EventKind, Job, Run, RunId};
use leasehand_model::syntax::{format_age, parse_duration};
use tokio::signal::unix::Signal;

use self::feed::{Feed, Item};
use self::progress::JobTally;
use self::summary::Summary;
use self::waits::Waits;
use crate::console::lines::Lines;
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::{json, words};

/// How a followed run is printed.
#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct View {
    /// When the run ends, print each distinct output once with its hosts, rarest last
    #[arg(long, conflicts_with = "json_lines")]
    pub group: bool,
    /// Stream the run's events and output as they happen, one JSON object a line
    #[arg(long)]
    pub json_lines: bool,
    /// Report each running job at this interval, with its time spent and time left
    #[arg(long, value_name = "D", value_parser = poll_interval)]
    pub poll: Option<Duration>,
}

fn poll_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text).map_err(|error| error.to_string())?;
    (interval >= Duration::from_millis(100)).then_some(interval).ok_or_else(|| "the shortest is 100ms".to_owned())
}

/// Prints a run as it happens, in the form that `view` asks for, and gives its exit code.
///
/// The two ways to start it differ only in what Ctrl-C does: it detaches from the run, or cancels it.
pub struct RunPrinter<'a> {
    pub cx: &'a Context,
    pub client: &'a Client,
    pub view: &'a View,
    pub run: RunId,
    /// What to say if some job's program could not be started.
    pub hint: Option<String>,
}

impl RunPrinter<'_> {
    /// Ctrl-C leaves the run alone.
    pub async fn follow_until_interrupted(&self, mut interrupts: Signal) -> Result<Code, Failure> {
        let result = tokio::select! {
            result = self.follow() => result,
            _ = interrupts.recv() => Err(Failure::new(Kind::Interrupted, "detached")),
        };
        result.map_err(|failure| failure.while_following(self.run))
    }

    /// The first Ctrl-C, which may have come already, cancels the run. The second stops waiting for it to end.
    pub async fn follow_and_cancel_on_interrupt(
        &self,
        mut interrupts: Signal,
        interrupted: bool,
    ) -> Result<Code, Failure> {
        let mut following = pin!(maybe_done(self.follow()));
        let interrupted = interrupted
            || tokio::select! {
                _ = interrupts.recv() => true,
                // Ctrl-C also ends the reader of our pipe, and the failed write can be seen before the signal.
                () = &mut following => {
                    tokio::task::yield_now().await;
                    interrupts.recv().now_or_never().is_some()
                }
            };
        let result = async {
            if interrupted {
                // Ctrl-C may also have ended the reader of our output, which makes following fail. That must not drop
                // the cancel request, so its result is only looked at afterwards.
                let both = try_join(self.cancel(), following.as_mut().map(Ok));
                tokio::select! {
                    cancelled = both => cancelled?,
                    _ = interrupts.recv() => return Err(Failure::new(Kind::Interrupted, "left before the run ended")),
                };
            }
            following.take_output().expect("following has been awaited")
        };
        result.await.map_err(|failure| failure.while_following(self.run))
    }

    async fn cancel(&self) -> Result<(), Failure> {
        let (console, run) = (&self.cx.console, self.run.to_string());
        console.note(Tone::Warning, format_args!("cancelling run {run}; press Ctrl-C again to stop waiting"));
        // A failure to print is for the follower to report.
        let (cancelled, _) = futures::join!(self.client.cancel(&run), console.flush());
        Ok(cancelled.map(drop)?)
    }

    async fn follow(&self) -> Result<Code, Failure> {
        let console = &self.cx.console;
        let at_end = !self.view.json_lines && (self.cx.json || self.view.group);
        let updates = if at_end { self.client.follow_events(self.run) } else { self.client.follow(self.run) };
        let updates = match self.view.poll {
            Some(interval) => updates.with_progress(interval),
            None => updates,
        };
        let mut feed = Feed::new(console, updates);
        let mut waits = Waits::new(self.client, self.run);
        let mut display = RunDisplay::new(console, self.view.json_lines);
        let run = loop {
            let pending = display.progress.pending() > 0;
            if !pending {
                waits.reset();
            }
            tokio::select! {
                item = feed.next(console.is_animated() || display.lines.is_holding()) => {
                    if let Some(run) = display.take(item?) {
                        break run;
                    }
                }
                () = waits.report(console), if pending => {}
            }
        };
        let RunDisplay { summary, not_started, lines, .. } = display;
        drop(lines);
        console.set_progress("");

        if at_end {
            console.flush().await?;
            let (run, jobs) = self.client.run_with_jobs(&self.run.to_string()).await?;
            if self.cx.json {
                json::print_run(console, self.client, &run, &jobs).await?;
            } else {
                group::print(console, self.client, &jobs).await?;
            }
        }
        summary.print(console, &run);
        if let Some(hint) = self.hint.as_ref().filter(|_| not_started) {
            console.note(Tone::Plain, format_args!("hint: {hint}"));
        }
        Ok(Code::of(&run))
    }
}

/// What is known of the run so far.
struct RunDisplay<'a> {
    console: &'a Console,
    lines: Lines<'a>,
    pieces: Option<json::Pieces<'a>>,
    running: HashMap<AttemptId, Job>,
    progress: JobTally,
    /// The first tick has passed. An instant run never shows progress.
    lasting: bool,
    summary: Summary,
    not_started: bool,
}

impl<'a> RunDisplay<'a> {
    fn new(console: &'a Console, json_lines: bool) -> RunDisplay<'a> {
        RunDisplay {
            console,
            lines: Lines::new(console),
            pieces: json_lines.then(|| json::Pieces::lines(console)),
            running: HashMap::new(),
            progress: JobTally::default(),
            lasting: false,
            summary: Summary::default(),
            not_started: false,
        }
    }

    /// Returns the run once it has ended.
    fn take(&mut self, item: Item) -> Option<Run> {
        match item {
            Item::Output(chunk) => {
                let unannounced = Job::default();
                let job = self.running.get(&chunk.attempt).unwrap_or(&unannounced);
                match &mut self.pieces {
                    Some(pieces) => pieces.push(job, chunk),
                    None => self.lines.push(&words::label(job), &chunk),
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
            self.console.set_progress(&self.progress.line());
        }
        None
    }

    fn event(&mut self, event: &Event) {
        self.progress.observe(event);
        if let Some(job) = &event.job {
            self.job_event(event.kind, job);
        }
        if self.pieces.is_some() {
            json::print(self.console, &json::event(event));
        }
    }

    fn job_event(&mut self, kind: EventKind, job: &Job) {
        if kind == EventKind::JobFinished {
            self.summary.add(job);
        }
        let Some(attempt) = job.attempts.last() else { return };
        if kind == EventKind::JobStarted {
            self.running.insert(attempt.id, job.clone());
            return;
        }
        self.running.remove(&attempt.id);
        self.lines.end(attempt.id);
        if let Some(pieces) = &mut self.pieces {
            pieces.end(job, attempt.id);
        }
        self.not_started |= attempt.result.as_ref().is_some_and(|result| result.ending == Ending::NotStarted);
        let sequel = match kind {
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
