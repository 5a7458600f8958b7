//! Looks up what a message says beyond its events: where a run failed, and the end of jobs' output.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use leasehand_model::notify::{Details, Failures, Message, OUTPUT_BYTES};
use leasehand_model::{AttemptId, RunId, Stream};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;

use crate::node::Node;

/// A store that is slow must not silence a notifier, so after this long a message goes with what has been found.
const LOOK_UP_WITHIN: Duration = Duration::from_secs(20);
/// The runs whose failures are remembered. All notifiers and all retries share them.
const CACHED_RUNS: usize = 4_096;
/// The runs that are read at once, each with all its jobs.
const READERS: usize = 2;
/// The attempts whose output is read at once for one message.
const OUTPUT_READS: usize = 4;

pub struct Lookups {
    node: Arc<Node>,
    failures: Mutex<HashMap<RunId, Arc<OnceCell<Arc<Failures>>>>>,
    readers: Semaphore,
}

impl Lookups {
    pub fn new(node: Arc<Node>) -> Lookups {
        Lookups { node, failures: Mutex::default(), readers: Semaphore::new(READERS) }
    }

    pub async fn details_of(&self, message: &Message) -> Details {
        let (mut details, deadline) = (Details::default(), Instant::now() + LOOK_UP_WITHIN);
        let look_up = async {
            for run in message.failed_runs() {
                details.failures.extend(self.failures_of(run).await.map(|failures| (run, failures)));
            }
            let attempts = futures::stream::iter(message.attempts_with_output(&details));
            let mut outputs = attempts.map(|attempt| self.output_of(attempt)).buffer_unordered(OUTPUT_READS);
            while let Some(output) = outputs.next().await {
                details.output.extend(output);
            }
        };
        _ = tokio::time::timeout_at(deadline, look_up).await;
        details
    }

    async fn failures_of(&self, run: RunId) -> Option<Arc<Failures>> {
        let cell = {
            let mut cache = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
            if cache.len() >= CACHED_RUNS {
                cache.clear();
            }
            cache.entry(run).or_default().clone()
        };
        let read = || async {
            let _turn = self.readers.acquire().await;
            let execution = self.node.execution(run).await.map_err(drop)?;
            tokio::task::spawn_blocking(move || Arc::new(Failures::of(&execution))).await.map_err(drop)
        };
        cell.get_or_try_init(read).await.ok().cloned()
    }

    async fn output_of(&self, id: AttemptId) -> Option<(AttemptId, [String; 2])> {
        let attempt = self.node.attempt(id).await.ok()?;
        let tail = |stream| self.node.tail_of_output(&attempt, stream, OUTPUT_BYTES);
        let tails = tokio::try_join!(tail(Stream::Stdout), tail(Stream::Stderr)).ok()?;
        Some((id, <[_; 2]>::from(tails).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())))
    }
}
