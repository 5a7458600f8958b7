//! A run's jobs: all of them in brief for the grid and the timeline, and one in full.

use std::collections::BTreeMap;
use std::sync::Arc;

use leasehand_client::{Client, Job, JobKey, JobState, Run, RunId, WaitKind};
use serde_json::{Value, json};

use super::memo::{Kept, Memo};
use crate::exit::{Failure, Kind};
use crate::query::Query;
use crate::{json, words};

const MAX_JOBS: u64 = 200_000;
/// The jobs of a run whose summary has not changed are kept for this many times as long as they took to read.
const KEPT_FOR_READS: u32 = 10;
/// Those of a run that has moved on are, for so many. Everybody who watches a wide run would otherwise read it without a pause.
const KEPT_WHILE_MOVING: u32 = 3;

/// The jobs that were read lately. The API gives a run's jobs only all together, which is slow for a wide run. They are the
/// same for whoever may read the run.
#[derive(Default)]
pub struct Jobs(Memo<RunId, Snapshot>);

struct Snapshot {
    run: Run,
    jobs: Vec<Job>,
}

impl Jobs {
    /// Each job is `[key, host, state, [[started, finished, state] for each attempt]]`, which keeps a wide run small.
    /// A few have a [`remark`] after that.
    pub async fn grid(&self, client: &Client, query: &Query) -> Result<Value, Failure> {
        let snapshot = self.read(client, query).await?;
        let steps: BTreeMap<_, _> = snapshot.jobs.iter().map(|job| (job.key.step, job)).collect();
        let brief = |job: &Job| {
            let spans = job.attempts.iter().map(|it| json!([it.started_at.0, it.finished_at.map(|at| at.0), it.state]));
            let parts = [json!(job.key.to_string()), json!(host_of(job)), json!(job.state), spans.collect()];
            parts.into_iter().chain(remark(job).map(Value::from)).collect::<Value>()
        };
        let step = |job: &Job| json!({"index": job.key.step, "id": job.step, "stage": job.stage, "phase": job.phase});
        let steps: Value = steps.into_values().map(step).collect();
        let mut grid = json!({"steps": steps, "settled": snapshot.run.state.is_final()});
        grid["jobs"] = snapshot.jobs.iter().map(brief).collect();
        Ok(grid)
    }

    pub async fn job(&self, client: &Client, query: &Query) -> Result<Value, Failure> {
        let (key, snapshot) = (query.required::<JobKey>("job")?, self.read(client, query).await?);
        let missing = || Failure::new(Kind::NotFound, format_args!("run {} has no job {key}", snapshot.run.id));
        let job = snapshot.jobs.iter().find(|job| job.key == key).ok_or_else(missing)?;
        let mut view = json::job(job);
        view["host"] = host_of(job).into();
        view["step"] = words::step_of(job).into();
        view["detail"] = words::detail(job).into();
        view["playbook"] = job.playbook.into();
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
        let (id, count) = (run.id, run.counts.iter().map(|(_, count)| u64::from(count)).sum::<u64>());
        if count > MAX_JOBS {
            let message =
                format!("this run has {count} jobs, and the dashboard draws {MAX_JOBS}; use `leasehand show {id}`");
            return Err(Failure::new(Kind::Full, message));
        }
        let is_good = |kept: &Kept<Snapshot>| match kept.value.run == run {
            true => kept.is_within(KEPT_FOR_READS),
            false => kept.is_within(KEPT_WHILE_MOVING) && !run.state.is_final(),
        };
        let read = async { Ok(client.run_with_jobs(&id.to_string()).await.map(|(run, jobs)| Snapshot { run, jobs })?) };
        self.0.get(id, is_good, read).await
    }
}

/// Empty for a workflow's job that no host has had, such as a `wait`.
fn host_of(job: &Job) -> &str {
    if words::is_hostless(job) { "" } else { words::host_of(job) }
}

/// What the job's state does not say: that its failure is ignored, or that it is a `wait` or `approve` that has begun.
fn remark(job: &Job) -> Option<&'static str> {
    let waits = job
        .waiting_for
        .as_ref()
        .is_some_and(|wait| matches!(wait.kind, WaitKind::Delay | WaitKind::Event | WaitKind::Approval));
    let is_waiting = waits && job.state == JobState::Pending && words::is_hostless(job);
    if job.ignored { Some("ignored") } else { is_waiting.then_some("waiting") }
}
