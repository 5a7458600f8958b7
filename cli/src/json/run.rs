//! Runs, jobs, attempts, plans, waits and locks as JSON, without their output.

use leasehand_client::{Attempt, Claimant, Explanation, Job, LockStatus, Outcome, Plan, Rollback, Run, RunStage, Wait};
use serde_json::{Value, json};

use super::{approval, embedded, given, millis};

pub fn run(run: &Run) -> Value {
    json!({
        "id": run.id, "state": run.state, "reason": given(&run.reason), "name": run.name, "target": run.target,
        "user": run.user, "schedule": given(&run.schedule), "rule": given(&run.rule), "depth": run.depth,
        "submitted_at": run.submitted_at, "started_at": run.started_at, "finished_at": run.finished_at,
        "hosts": run.hosts, "batches": run.batches, "counts": run.counts,
        "waiting_for": run.waiting_for.as_ref().map(wait), "stages": run.stages.iter().map(stage).collect::<Value>(),
        "rollback": run.rollback.as_ref().map(rollback), "paused": run.paused, "left_out": run.left_out_hosts,
        "left_out_count": run.left_out, "parent": run.parent, "resumes": run.resumes, "rolls_back": run.rolls_back,
        "runbook": run.runbook, "runbook_version": run.runbook_version, "owner": run.owner, "recorded": run.recorded,
        "approvals": run.approvals.iter().map(approval).collect::<Value>(),
    })
}

fn stage(stage: &RunStage) -> Value {
    json!({
        "id": stage.id, "state": stage.state, "needs": stage.needs, "reason": given(&stage.reason),
        "hosts": stage.hosts, "batches": stage.batches, "jobs": stage.counts, "started_at": stage.started_at,
        "finished_at": stage.finished_at, "rollback": stage.rollback.as_ref().map(rollback),
    })
}

fn rollback(rollback: &Rollback) -> Value {
    json!({
        "running": rollback.running, "rolled_back": rollback.rolled_back, "not_rolled_back": rollback.not_rolled_back,
        "not_rolled_back_hosts": rollback.not_rolled_back_hosts,
    })
}

pub fn job(job: &Job) -> Value {
    let result = job.attempts.last().and_then(|attempt| attempt.result.as_ref());
    json!({
        "host": job.host, "step": job.step, "item": embedded(&job.item), "batch": job.key.batch + 1,
        "state": job.state, "reason": given(&job.reason), "exit_code": job.exit_code(),
        "signal": result.and_then(|result| result.signal), "outputs": result.map(|result| &result.outputs),
        "changed": job.changed(), "waiting_for": job.waiting_for.as_ref().map(wait),
        "stage": given(&job.stage), "phase": job.phase, "ignored": job.ignored,
        "attempts": job.attempts.iter().map(attempt).collect::<Value>(),
    })
}

fn attempt(attempt: &Attempt) -> Value {
    let result = attempt.result.as_ref();
    json!({
        "number": attempt.id.number, "host": attempt.host, "state": attempt.state, "reason": given(&attempt.reason),
        "exit_code": result.and_then(|result| result.exit_code), "signal": result.and_then(|result| result.signal),
        "fence": attempt.fence, "started_at": attempt.started_at, "finished_at": attempt.finished_at,
        "runtime_ms": result.map(|result| millis(result.runtime)),
        "ran": result.or(attempt.late_result.as_ref()).map(|result| result.ran),
        "late_result": attempt.late_result.as_ref().map(late_result),
    })
}

fn late_result(outcome: &Outcome) -> Value {
    json!({
        "state": outcome.state(), "ending": outcome.ending, "exit_code": outcome.exit_code, "signal": outcome.signal,
        "ran": outcome.ran, "reason": given(&outcome.detail), "runtime_ms": millis(outcome.runtime),
    })
}

pub fn plan(plan: &Plan) -> Value {
    let steps = plan.steps.iter().map(|step| {
        json!({
            "id": step.id, "command": step.command, "guarded": step.guarded, "any": step.any, "hosts": step.hosts,
            "stage": given(&step.stage), "phase": step.phase, "jobs": step.jobs, "per_batch": step.per_batch,
        })
    });
    let stages = plan.stages.iter().map(|stage| {
        json!({
            "id": stage.id, "needs": stage.needs, "hosts": stage.hosts, "any": stage.any, "batches": stage.batches,
            "chosen_by": given(&stage.chosen_by), "when": given(&stage.when), "budget": given(&stage.budget),
        })
    });
    json!({
        "hosts": plan.hosts, "offline": plan.offline, "draining": plan.draining, "left_out": plan.left_out,
        "batches": plan.batches, "stages": stages.collect::<Value>(), "steps": steps.collect::<Value>(),
        "approvals": plan.approvals.iter().map(approval).collect::<Value>(),
    })
}

pub fn explanation(explanation: &Explanation) -> Value {
    json!({
        "jobs": explanation.jobs, "hosts": explanation.hosts, "step": explanation.step,
        "chain": explanation.chain.iter().map(wait).collect::<Value>(),
    })
}

fn wait(wait: &Wait) -> Value {
    json!({
        "kind": wait.kind, "name": given(&wait.name), "text": wait.text, "until": wait.until,
        "blockers": wait.blockers.iter().map(claimant).collect::<Value>(), "remedy": given(&wait.remedy),
    })
}

pub fn lock(lock: &LockStatus) -> Value {
    json!({
        "name": lock.name, "run_lock": lock.run_lock, "limit": lock.limit,
        "holders": lock.holders.iter().map(claimant).collect::<Value>(), "holder_count": lock.holder_count,
        "waiters": lock.waiters.iter().map(claimant).collect::<Value>(), "waiter_count": lock.waiter_count,
    })
}

fn claimant(claimant: &Claimant) -> Value {
    json!({
        "run": claimant.run, "host": claimant.host, "attempt": claimant.attempt.map(|attempt| attempt.number),
        "since": claimant.since, "last_output": given(&claimant.last_output), "last_output_at": claimant.last_output_at,
    })
}

#[cfg(test)]
mod tests {
    use leasehand_client::JobState;

    use super::*;

    #[test]
    fn a_late_result_is_shown_and_decides_nothing() {
        let (mut lost, mut tried, mut late) = (Job::default(), Attempt::default(), Outcome::default());
        (late.exit_code, late.ran) = (Some(0), true);
        (tried.state, tried.late_result) = (JobState::Lost, Some(late));
        (lost.state, lost.attempts) = (JobState::Lost, vec![tried]);
        let shown = job(&lost);
        assert_eq!((&shown["state"], shown.get("exit_code")), (&json!("lost"), Some(&Value::Null)));
        let late = &shown["attempts"][0]["late_result"];
        assert_eq!((&late["state"], &late["exit_code"]), (&json!("succeeded"), &json!(0)));
    }
}
