//! A run's jobs: all of them in brief for the grid and the timeline, and one in full.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use leasehand_client::{Client, Job, JobKey, Run};
use serde_json::{Value, json};

use super::query::Query;
use crate::exit::{Failure, Kind};
use crate::{json, words};

const MAX_JOBS: u64 = 200_000;
/// The jobs of a run whose summary has not changed are kept for this many times as long as they took to read.
const KEPT_FOR_READS: u32 = 10;
const KEPT_AT_MOST: Duration = Duration::from_secs(10);

/// The jobs that were read last. The API gives a run's jobs only all together, which is slow for a wide run.
#[derive(Default)]
pub struct Jobs(Mutex<Option<Arc<Snapshot>>>);

struct Snapshot {
    run: Run,
    jobs: Vec<Job>,
    good_until: Instant,
}

impl Jobs {
    /// Each job is `[key, host, state, [[started, finished, state] for each attempt]]`, which keeps a wide run small.
    pub async fn grid(&self, client: &Client, query: &Query) -> Result<Value, Failure> {
        let snapshot = self.read(client, query).await?;
        let steps: BTreeMap<_, _> = snapshot.jobs.iter().map(|job| (job.key.step, &job.step)).collect();
        let brief = |job: &Job| {
            let spans = job.attempts.iter().map(|it| json!([it.started_at.0, it.finished_at.map(|at| at.0), it.state]));
            json!([job.key.to_string(), words::host_of(job), job.state, spans.collect::<Value>()])
        };
        let steps: Value = steps.into_iter().map(|(index, id)| json!({"index": index, "id": id})).collect();
        let mut grid = json!({"steps": steps, "settled": snapshot.run.state.is_final()});
        grid["jobs"] = snapshot.jobs.iter().map(brief).collect();
        Ok(grid)
    }

    pub async fn job(&self, client: &Client, query: &Query) -> Result<Value, Failure> {
        let (key, snapshot) = (query.required::<JobKey>("job")?, self.read(client, query).await?);
        let missing = || Failure::new(Kind::NotFound, format_args!("run {} has no job {key}", snapshot.run.id));
        let job = snapshot.jobs.iter().find(|job| job.key == key).ok_or_else(missing)?;
        let mut view = json::job(job);
        view["host"] = words::host_of(job).into();
        view["step"] = words::step_of(job).into();
        view["detail"] = words::detail(job).into();
        for (index, attempt) in job.attempts.iter().enumerate() {
            let view = &mut view["attempts"][index];
            view["id"] = attempt.id.to_string().into();
            view["detail"] = words::attempt_detail(attempt).into();
            view["sizes"] =
                json!(attempt.result.as_ref().map(|it| json!({"stdout": it.stdout.size, "stderr": it.stderr.size})));
        }
        Ok(view)
    }

    /// The summary is asked for every time, so the cluster checks the caller's rights every time.
    async fn read(&self, client: &Client, query: &Query) -> Result<Arc<Snapshot>, Failure> {
        let run = client.run(query.text("run")).await?;
        let kept = self.kept().clone();
        if let Some(kept) = kept.filter(|kept| kept.run == run && Instant::now() < kept.good_until) {
            return Ok(kept);
        }
        let (id, count) = (run.id, run.counts.iter().map(|(_, count)| u64::from(count)).sum::<u64>());
        if count > MAX_JOBS {
            let message =
                format!("this run has {count} jobs, and the dashboard draws {MAX_JOBS}; use `leasehand show {id}`");
            return Err(Failure::new(Kind::Full, message));
        }
        let began = Instant::now();
        let (run, jobs) = client.run_with_jobs(&id.to_string()).await?;
        let good_until = Instant::now() + (began.elapsed() * KEPT_FOR_READS).min(KEPT_AT_MOST);
        let snapshot = Arc::new(Snapshot { run, jobs, good_until });
        *self.kept() = Some(snapshot.clone());
        Ok(snapshot)
    }

    fn kept(&self) -> MutexGuard<'_, Option<Arc<Snapshot>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
