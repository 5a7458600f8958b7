//! Follows a run by calling the user's functions.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use crate::{Chunk, Client, Error, Event, EventKind, Job, Progress, Result, Run, RunId, Update};

type Callback<'a, T> = Option<Box<dyn FnMut(&T) + Send + 'a>>;
type OutputCallback<'a> = Option<Box<dyn FnMut(&Job, &Chunk) + Send + 'a>>;

/// Functions for [`Client::watch`] to call. Each replaces an earlier one of its kind.
///
/// For each attempt the order is started, then output and progress, then retrying or finished. A job that never ran
/// (it was unreachable, its `when` was false, or it is a `wait`) gets only finished, and one that the run did not reach gets nothing.
/// They are called on the task that awaits `watch`, so they must not block for long.
///
/// ```no_run
/// use std::time::Duration;
///
/// use leasehand_client::{Callbacks, Client, Step, Workflow};
///
/// # async fn example(client: Client) -> leasehand_client::Result<()> {
/// let submitted = client.submit(Workflow::new("role=db", Step::shell("backup-now"))).await?;
/// let mut states = Vec::new();
/// let callbacks = Callbacks::default()
///     .on_progress(Duration::from_secs(10), |tick| println!("{:?} so far, {:?} left", tick.spent, tick.left))
///     .on_finished(|job| states.push(job.state));
/// let run = client.watch(submitted.run, callbacks).await?;
/// println!("{}: {states:?}", run.state);
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct Callbacks<'a> {
    event: Callback<'a, Event>,
    started: Callback<'a, Job>,
    period: Option<Duration>,
    progress: Callback<'a, Progress>,
    output: OutputCallback<'a>,
    retrying: Callback<'a, Job>,
    finished: Callback<'a, Job>,
}

impl<'a> Callbacks<'a> {
    /// Every event of the run, before any other callback for it. Output and progress are not events.
    pub fn on_event(self, call: impl FnMut(&Event) + Send + 'a) -> Self {
        Self { event: Some(Box::new(call)), ..self }
    }

    /// An attempt was given to its host.
    pub fn on_started(self, call: impl FnMut(&Job) + Send + 'a) -> Self {
        Self { started: Some(Box::new(call)), ..self }
    }

    /// An attempt is still running; see [`Follower::with_progress`](crate::Follower::with_progress).
    pub fn on_progress(self, period: Duration, call: impl FnMut(&Progress) + Send + 'a) -> Self {
        Self { period: Some(period), progress: Some(Box::new(call)), ..self }
    }

    /// An attempt wrote more. Without this callback, no output is transferred.
    pub fn on_output(self, call: impl FnMut(&Job, &Chunk) + Send + 'a) -> Self {
        Self { output: Some(Box::new(call)), ..self }
    }

    /// An attempt ended, and its job will have another.
    pub fn on_retrying(self, call: impl FnMut(&Job) + Send + 'a) -> Self {
        Self { retrying: Some(Box::new(call)), ..self }
    }

    /// A job ended, in whatever [`state`](Job::state).
    pub fn on_finished(self, call: impl FnMut(&Job) + Send + 'a) -> Self {
        Self { finished: Some(Box::new(call)), ..self }
    }
}

impl Client {
    /// Follows a run from its beginning, calling `callbacks`, and gives the run once it has ended, however it ended.
    pub async fn watch(&self, run: RunId, mut callbacks: Callbacks<'_>) -> Result<Run> {
        let mut follower = if callbacks.output.is_some() { self.follow(run) } else { self.follow_events(run) };
        if let Some(period) = callbacks.period {
            follower = follower.with_progress(period);
        }
        let mut running = HashMap::new();
        while let Some(update) = follower.next().await {
            let event = match update? {
                Update::Event(event) => event,
                Update::Progress(progress) => {
                    call(&mut callbacks.progress, &progress);
                    continue;
                }
                Update::Output(chunk) => {
                    let job =
                        running.get(&chunk.attempt.job).ok_or_else(|| Error::malformed("output before a start"))?;
                    callbacks.output.iter_mut().for_each(|call| call(job, &chunk));
                    continue;
                }
            };
            call(&mut callbacks.event, &event);
            match (event.kind, event.job, event.run) {
                (EventKind::JobStarted, Some(job), _) => {
                    call(&mut callbacks.started, &job);
                    running.insert(job.key, job);
                }
                (EventKind::JobRetrying, Some(job), _) => call(&mut callbacks.retrying, &job),
                (EventKind::JobFinished, Some(job), _) => {
                    running.remove(&job.key);
                    call(&mut callbacks.finished, &job);
                }
                (EventKind::RunFinished, _, Some(run)) => return Ok(run),
                _ => {}
            }
        }
        Err(Error::malformed("the run's last event holds no run"))
    }
}

fn call<T>(callback: &mut Callback<'_, T>, value: &T) {
    if let Some(callback) = callback {
        callback(value);
    }
}

impl fmt::Debug for Callbacks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callbacks").finish_non_exhaustive()
    }
}
