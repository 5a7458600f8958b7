//! Follows a run for the Python package, and passes on the updates that its caller wants.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use leasehand_client::{Chunk, Client, Event, EventKind, Job, JobKey, Run, RunId, Update};
use leasehand_model::syntax::parse_duration;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Answer;
use crate::exit::Failure;
use crate::{json, words};

#[derive(Deserialize)]
pub struct Wanted {
    events: bool,
    pub output: bool,
    progress: Option<String>,
    /// Whether the ended run's jobs are needed.
    jobs: bool,
}

impl Wanted {
    pub fn period(&self) -> Result<Option<Duration>, Failure> {
        let period = self.progress.as_deref().map(parse_duration).transpose();
        period.map_err(|error| Failure::invalid(format_args!("progress: {error}")))
    }
}

/// Returns the ended run, and its jobs if they are wanted.
pub async fn to_end(
    client: &Client,
    id: RunId,
    wanted: &Wanted,
    answer: &mut Answer,
) -> Result<(Run, Vec<Job>), Failure> {
    let mut follower = if wanted.output { client.follow(id) } else { client.follow_events(id) };
    if let Some(period) = wanted.period()? {
        follower = follower.with_progress(period);
    }
    let (mut jobs, mut ended) = (BTreeMap::<JobKey, Job>::new(), None);
    while let Some(update) = follower.next().await.transpose()? {
        match update {
            Update::Event(next) => {
                if wanted.events {
                    answer.add("event", event(&next)).await?;
                }
                match next.job {
                    Some(job) if next.kind == EventKind::JobFinished && !wanted.jobs => _ = jobs.remove(&job.key),
                    Some(job) => _ = jobs.insert(job.key, job),
                    None => {}
                }
                ended = next.run.filter(|_| next.kind == EventKind::RunFinished);
            }
            Update::Output(chunk) => answer.add("output", output(&chunk, jobs.get(&chunk.attempt.job))).await?,
            Update::Progress(progress) => answer.add("progress", json::progress(&progress)).await?,
            _ => {}
        }
        answer.flush().await?;
    }
    let run = ended.ok_or_else(|| Failure::internal("the run's last event holds no run"))?;
    let total: usize = run.counts.iter().map(|(_, count)| count as usize).sum();
    let is_whole = |job: &Job| job.state.is_final() && job.attempts.iter().all(|attempt| attempt.id.number == 1);
    if !wanted.jobs {
        Ok((run, Vec::new()))
    } else if jobs.len() == total && jobs.values().all(is_whole) {
        Ok((run, jobs.into_values().collect()))
    } else {
        // A job that never started need not have had an event, and an event has only its job's latest attempt.
        Ok(client.run_with_jobs(id).await?)
    }
}

pub fn event(event: &Event) -> Value {
    let mut view = json!(json::event(event));
    view["kind"] = json!(event.kind);
    view
}

fn output(chunk: &Chunk, job: Option<&Job>) -> Value {
    json!({
        "run": chunk.attempt.run, "host": job.map(words::host_of), "step": job.map(|job| &job.step),
        "item": job.map(|job| json::embedded(&job.item)), "attempt": chunk.attempt.number, "id": chunk.attempt.to_string(),
        "stream": chunk.stream, "offset": chunk.offset, "dropped": chunk.dropped, "cut": chunk.cut,
        "data": BASE64_STANDARD.encode(&chunk.data),
    })
}
