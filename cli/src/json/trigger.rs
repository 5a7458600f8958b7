//! Schedules, rules, and what rules would do with an event, as JSON.

use leasehand_client::{Reaction, RuleStatus, ScheduleStatus};
use leasehand_model::limits::DEFAULT_RULE_CONCURRENCY;
use leasehand_model::syntax::cadence::dialect::as_written;
use serde_json::{Value, json};

use super::{given, millis, plan};
use crate::trigger::timeout;

pub fn schedule(status: &ScheduleStatus) -> Value {
    let schedule = &status.schedule;
    json!({
        "name": schedule.name, "cron": given(&as_written(&schedule.cron)), "every_ms": schedule.every.map(millis),
        "timezone": given(&schedule.timezone).unwrap_or("UTC"), "overlap": schedule.overlap,
        "timeout_ms": timeout(schedule.timeout, &schedule.workflow).map(millis), "target": schedule.workflow.target_summary(),
        "author": status.author, "paused": status.paused, "next": status.next, "last_run": status.last_run,
        "live_runs": status.live_runs, "skipped": status.skipped, "missed": status.missed,
        "warnings": schedule.warnings(), "last_state": status.last_state, "last_success_at": status.last_success_at,
        "problem": status.problem, "owner": status.owner(), "expires_at": status.expires_at,
        "runbook": given(&schedule.runbook), "lapsed_exceptions": status.lapsed_exceptions,
    })
}

pub fn rule(status: &RuleStatus) -> Value {
    let rule = &status.rule;
    json!({
        "name": rule.name, "match": rule.tag, "when": given(&rule.when), "from": rule.from,
        "concurrency": rule.concurrency.unwrap_or(DEFAULT_RULE_CONCURRENCY), "rate": given(&rule.rate),
        "timeout_ms": timeout(rule.timeout, &rule.workflow).map(millis), "target": rule.workflow.target_summary(),
        "author": status.author, "paused": status.paused, "cursor": status.cursor, "backlog": status.backlog,
        "backlog_capped": status.backlog_capped, "waiting_for": given(&status.waiting_for),
        "live_runs": status.live_runs, "started": status.started, "failed": status.failed,
        "last_error": given(&status.last_error), "last_run": status.last_run, "warnings": rule.warnings(),
        "owner": status.owner(), "expires_at": status.expires_at, "runbook": given(&rule.runbook),
        "problem": status.problem, "lapsed_exceptions": status.lapsed_exceptions,
    })
}

pub fn reaction(reaction: &Reaction) -> Value {
    json!({
        "rule": reaction.rule, "plan": reaction.plan.as_ref().map(plan), "reason": given(&reaction.reason),
        "failed": reaction.failed,
    })
}
