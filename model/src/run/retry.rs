//! What a retry of a run submits.

use std::collections::BTreeSet;

use super::Execution;
use crate::admission::ensure;
use crate::records::RunRecord;
use crate::{HostName, JobKey, Refusal, Workflow};

impl Execution {
    /// The same steps, at once, on the hosts that failed or were not reached.
    pub fn retry(&self) -> Result<(Workflow, Vec<HostName>), Refusal> {
        let (id, hosts) = (self.record.id, self.unfinished_hosts());
        ensure(self.progress.finished.is_some(), || {
            format!("run {id} has not ended; wait for it, or cancel it first")
        })?;
        ensure(!hosts.is_empty(), || format!("run {id} has no host that failed or was not reached"))?;
        let RunRecord { after, workflow, schedule, .. } = &self.record;
        let gated = (after.is_some() || !workflow.after.is_empty()) && schedule.is_empty();
        ensure(!gated || self.progress.cleared.is_some(), || {
            let awaited = after.map_or_else(|| workflow.after.clone(), |run| run.to_string());
            format!(
                "run {id} ended before it was cleared to follow run {awaited}, and a retry would not wait; submit it again"
            )
        })?;
        let mut workflow = Workflow { after: String::new(), delay: Default::default(), ..self.record.workflow.clone() };
        if hosts.len() < self.record.hosts.len() {
            workflow.hosts = hosts.iter().map(HostName::as_str).collect::<Vec<_>>().join(",");
        }
        Ok((workflow, hosts))
    }

    fn unfinished_hosts(&self) -> Vec<HostName> {
        let mut lanes = BTreeSet::new();
        let went_well = |key: &JobKey| self.stored(*key).is_some_and(|record| !record.job.state.is_failure());
        for key in self.main_keys(JobKey::default()).filter(|key| !went_well(key)) {
            if self.is_per_host(key.step) {
                lanes.insert(key.lane);
            } else {
                lanes.extend(self.plan.batches()[key.batch as usize].clone());
            }
        }
        lanes.into_iter().map(|lane| self.record.hosts[lane as usize].clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Run, Step};

    #[test]
    fn a_retry_does_not_bypass_the_run_that_was_to_come_first() {
        let workflow = Workflow { after: "first".into(), ..Workflow::new("a", Step::default()) };
        let mut execution =
            Execution::new(RunRecord { workflow, hosts: vec!["a".parse().unwrap()], ..Default::default() });
        execution.progress.finished = Some(Run::default());
        assert!(execution.retry().unwrap_err().message.contains("to follow run first"));
        execution.progress.cleared = Some(Default::default());
        assert_eq!(execution.retry().unwrap().0.after, "");
    }
}
