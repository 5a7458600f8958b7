//! Says which hosts a run rolled back and which it did not, and what could be done about that.

use std::collections::BTreeMap;

use leasehand_client::{Client, HostName, Job, Phase, Rollback, Run, RunStage, RunState, StageState};

use crate::console::Tone;
use crate::words;

const SHOWN_HOSTS: usize = 20;
/// The summary has lines for so many stages. Those that left hosts behind come first.
const SHOWN_STAGES: usize = 10;

/// For each stage, the hosts that its rollback has had jobs for, and whether all of those went well.
#[derive(Default)]
pub struct RolledBack(BTreeMap<String, BTreeMap<HostName, bool>>);

impl RolledBack {
    /// Takes note of a job that has ended.
    pub fn add(&mut self, job: &Job) {
        if let Some(host) = job.host.as_ref().filter(|_| job.phase == Phase::Rollback) {
            let hosts = self.0.entry(job.stage.clone()).or_default();
            *hosts.entry(host.clone()).or_insert(true) &= !job.has_failed();
        }
    }

    pub fn lines(&self, run: &Run) -> Vec<(Tone, String)> {
        let staged = run.stages.iter().filter_map(|stage| Some((stage.id.as_str(), stage.rollback.as_ref()?)));
        let plain = run.rollback.iter().filter(|_| run.stages.is_empty()).map(|rollback| ("", rollback));
        let mut rollbacks = Vec::from_iter(staged.chain(plain));
        rollbacks.sort_by_key(|(_, rollback)| rollback.not_rolled_back == 0);
        let mut lines = Vec::new();
        for (stage, rollback) in rollbacks.iter().take(SHOWN_STAGES) {
            let place = if stage.is_empty() { String::new() } else { format!(" in stage {stage}") };
            if rollback.rolled_back > 0 {
                lines.push((Tone::Warning, format!("rolled back{place}: {}", self.names(stage, rollback))));
            }
            if rollback.not_rolled_back > 0 {
                lines.push((Tone::Bad, format!("NOT ROLLED BACK{place}: {}", left_behind(rollback))));
            }
        }
        if let more @ 1.. = rollbacks.len().saturating_sub(SHOWN_STAGES) {
            let more = words::count(more, "more stage");
            lines.push((Tone::Plain, format!("`leasehand show {}` has the rollbacks of {more}", run.id)));
        }
        lines
    }

    /// The controller's count decides. The jobs give the names only if they agree with it, which they may not while the
    /// rollback goes on, or if a step has hosts of its own.
    fn names(&self, stage: &str, rollback: &Rollback) -> String {
        let went_well = self.0.get(stage).into_iter().flatten().filter(|(_, went_well)| **went_well);
        let hosts = went_well.map(|(host, _)| host).filter(|host| !rollback.not_rolled_back_hosts.contains(host));
        match Vec::from_iter(hosts) {
            hosts if hosts.len() == rollback.rolled_back as usize => words::some_of(&hosts, SHOWN_HOSTS, hosts.len()),
            _ => words::count(rollback.rolled_back, "host"),
        }
    }
}

/// `3 hosts rolled back, 1 NOT (web-2)`.
pub fn brief(stage: &RunStage) -> Option<String> {
    let rollback = stage.rollback.as_ref()?;
    let mut text = format!("{} rolled back", words::count(rollback.rolled_back, "host"));
    if rollback.running {
        text += " so far";
    }
    if rollback.not_rolled_back > 0 {
        text += &format!(", {} NOT ({})", rollback.not_rolled_back, left_behind(rollback));
    }
    Some(text)
}

fn left_behind(rollback: &Rollback) -> String {
    if rollback.not_rolled_back_hosts.is_empty() {
        return "a step that had no host yet".into();
    }
    words::some_of(&rollback.not_rolled_back_hosts, SHOWN_HOSTS, rollback.not_rolled_back as usize)
}

/// The commands that could follow a release that did not succeed. A run with no stages and no rollback gets none.
pub async fn next_commands(client: &Client, run: &Run) -> Vec<String> {
    if run.state == RunState::Succeeded || run.stages.is_empty() && run.rollback.is_none() && run.rolls_back.is_none() {
        return Vec::new();
    }
    if run.rolls_back.is_some() {
        // Rolling the first run back again would also undo the stages that this one was told to leave alone.
        return vec![format!("to roll back what is left: leasehand retry {}", run.id)];
    }
    let mut lines = vec![format!("to go on from where it stopped: leasehand retry {} --resume", run.id)];
    if run.rollback.as_ref().is_some_and(|rollback| rollback.not_rolled_back > 0) || can_undo_more(client, run).await {
        lines.push(format!("to roll back what is left: leasehand rollback {}", run.id));
    }
    lines
}

/// Whether a stage that succeeded has rollback steps. It is only for advice, so a call that fails means no.
async fn can_undo_more(client: &Client, run: &Run) -> bool {
    let has_succeeded = |stage: &RunStage| stage.state == StageState::Succeeded;
    if !run.stages.iter().any(has_succeeded) {
        return false;
    }
    let written = client.workflow(&run.id.to_string()).await.map(|workflow| workflow.stages).unwrap_or_default();
    run.stages.iter().zip(&written).any(|(stage, written)| has_succeeded(stage) && !written.rollback.is_empty())
}
