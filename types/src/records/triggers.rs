//! The records of schedules and rules: each one's definition, and how far it has come.

use super::MatchedClaims;
use crate::api::runbook::owner_or;
use crate::{Moment, Rule, RunId, RunState, Schedule, Timestamp};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleRecord {
    pub schedule: Schedule,
    pub author: String,
    /// When it was added. Fixed periods count from here.
    pub anchor: Timestamp,
    /// Whether its author was an admin then, which a policy's `except` asks. The first release did not record that.
    pub by_admin: Option<bool>,
    /// Those of the login that added it, if it has its author's rights. It never has more than they earn.
    pub claims: Vec<MatchedClaims>,
}

impl ScheduleRecord {
    /// Whose rights it has.
    pub fn owner(&self) -> &str {
        owner_or(&self.schedule.owner, &self.author)
    }
}

/// The part of a schedule that each tick rewrites, with the run that it starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleCursor {
    pub name: String,
    pub paused: bool,
    /// Every tick up to here has been dealt with.
    pub through: Timestamp,
    pub last_run: Option<RunId>,
    pub skipped: u64,
    pub missed: u64,
    pub last_state: Option<RunState>,
    pub last_success_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuleRecord {
    pub rule: Rule,
    pub author: String,
    /// Whether its author was an admin then, which a policy's `except` asks. The first release did not record that.
    pub by_admin: Option<bool>,
    /// Those of the login that added it, if it has its author's rights. It never has more than they earn.
    pub claims: Vec<MatchedClaims>,
}

impl RuleRecord {
    /// Whose rights it has.
    pub fn owner(&self) -> &str {
        owner_or(&self.rule.owner, &self.author)
    }
}

/// The part of a rule that each reaction rewrites, with the run that it starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuleCursor {
    pub name: String,
    pub paused: bool,
    /// It was paused because its author was revoked, and passes over every event until it is resumed. A backlog would
    /// otherwise run with the rights of whoever took the rule over, and keep the log from expiring meanwhile.
    pub suspended: bool,
    /// Every event up to this one has been dealt with.
    pub through: u64,
    pub started: u64,
    pub failed: u64,
    pub last_error: String,
    pub last_run: Option<RunId>,
    pub last_start: Option<Moment>,
}
