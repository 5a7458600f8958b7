//! Follows a run to its end, for `run`, `apply`, `start`, `retry`, `rollback` and `attach`.

pub mod approvals;
mod display;
pub mod feed;
mod graph;
pub mod group;
mod progress;
mod quiet;
pub mod rollback;
pub mod stages;
pub mod summary;
mod waits;

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{maybe_done, try_join};
use leasehand_client::{Client, RunId};
use leasehand_model::syntax::parse_duration;
use tokio::signal::unix::Signal;

use self::display::RunDisplay;
use self::feed::{Feed, Item};
use self::waits::Waits;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::json;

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
            let pending = display.may_be_waiting();
            if !pending {
                waits.reset();
            }
            tokio::select! {
                item = feed.next(console.is_animated() || display.is_holding()) => {
                    let item = item?;
                    if let Item::Event(event) = &item {
                        waits.observe(event);
                    }
                    if let Some(run) = display.take(item) {
                        break run;
                    }
                }
                () = waits.report(console), if pending => {}
            }
        };
        let (summary, not_started) = display.finish();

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
        for line in rollback::next_commands(self.client, &run).await {
            console.note(Tone::Plain, line);
        }
        Ok(Code::of(&run))
    }
}
