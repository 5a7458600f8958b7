//! Schedules, as users write and see them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::runbook::owner_or;
use crate::syntax::cadence::dialect;
use crate::syntax::{Cadence, check_name};
use crate::{Refusal, RunId, RunState, Timestamp, Workflow};

words! {
    /// What a tick does while the schedule's last run is still live.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Overlap {
        /// Start nothing.
        Skip = "skip",
        /// Start a run that waits its turn, unless one already waits.
        Queue = "queue",
        /// Start a run beside it.
        Allow = "allow",
    }
}

words! {
    /// Something that a user does to a schedule or a rule.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Change {
        /// Start no runs.
        Pause = "pause",
        /// Start runs again: a schedule from now, and a rule from where it stopped.
        Resume = "resume",
        /// Forget it. Its live runs go on.
        Remove = "remove",
    }
}

exhaustive! {
    /// A workflow that runs by the clock.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Schedule {
        /// Its name. Adding a schedule replaces one of the same name.
        pub name: String,
        /// A cron line. Give this or `every`. A stored one has a `+` before its weekday if a day must fit both day fields.
        pub cron: String,
        /// A fixed period.
        pub every: Option<Duration>,
        /// The cron line's time zone; UTC by default.
        pub timezone: String,
        /// What a tick does while the last run is live.
        pub overlap: Overlap,
        /// The time-out of each run: an hour by default, and none if zero.
        pub timeout: Option<Duration>,
        /// What it runs.
        pub workflow: Workflow,
        /// The runbook that it starts, in place of `workflow`.
        pub runbook: String,
        /// The texts for that runbook's inputs.
        pub inputs: BTreeMap<String, String>,
        /// Whose rights its runs have; its author's by default. Only an admin may name another user.
        pub owner: String,
        /// `config apply` made it, and so may prune it.
        pub from_config: bool,
    }
}

exhaustive! {
    /// A schedule and what it has done.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct ScheduleStatus {
        /// The schedule.
        pub schedule: Schedule,
        /// Who added it. Its runs have their rights, unless it has an owner.
        pub author: String,
        /// Whether it is paused.
        pub paused: bool,
        /// Its next five ticks.
        pub next: Vec<Timestamp>,
        /// Its latest run.
        pub last_run: Option<RunId>,
        /// How many of its runs are live.
        pub live_runs: u32,
        /// Ticks that started no run.
        pub skipped: u64,
        /// Ticks that fell in an outage.
        pub missed: u64,
        /// How the last of its runs to end has ended.
        pub last_state: Option<RunState>,
        /// When one of its runs last succeeded.
        pub last_success_at: Option<Timestamp>,
        /// Why its next tick cannot start a run, if that is known.
        pub problem: Option<String>,
        /// When the identity whose rights it has expires, and it stops working.
        pub expires_at: Option<Timestamp>,
        /// The policies that name it in `except` and bind it all the same, because no admin has added it as it is.
        pub lapsed_exceptions: Vec<String>,
    }
}

impl ScheduleStatus {
    /// Whose rights its runs have.
    pub fn owner(&self) -> &str {
        owner_or(&self.schedule.owner, &self.author)
    }
}

impl Schedule {
    /// What its author should know about a stored schedule: that its cron line ticks on other days than it would in
    /// crontab or Quartz, and the [warnings](Workflow::warnings) of its workflow.
    pub fn warnings(&self) -> Vec<String> {
        dialect::warning(&self.cron).into_iter().chain(self.workflow.warnings()).collect()
    }

    /// Checks everything but the workflow, and says when it ticks.
    #[doc(hidden)]
    pub fn cadence(&self) -> Result<Cadence, Refusal> {
        check_name("schedule name", &self.name)?;
        let zone = Some(self.timezone.as_str()).filter(|zone| !zone.is_empty());
        match (self.cron.is_empty(), self.every) {
            (false, None) => Ok(Cadence::cron(&self.cron, zone)?),
            // A period has no use for a zone, but a misspelt one is still a mistake.
            (true, Some(every)) => Ok(Cadence::cron("* * * * *", zone).and_then(|_| Cadence::every(every))?),
            _ => Err(Refusal::invalid("a schedule needs one of `cron: \"*/5 * * * *\"` and `every: 30s`")),
        }
    }
}
