//! Keeps track of a followed run's stages: says when each starts and ends, and draws them for the progress.

use std::collections::{BTreeMap, HashMap};

use leasehand_client::{Event, EventKind, Phase, RunStage, StageState};
use leasehand_model::syntax::format_age;

use super::graph::{self, Node};
use super::progress::JobTally;
use super::rollback;
use crate::console::Tone;
use crate::words;

/// One long id pads no other line by more than this.
const MAX_NAME_COLUMN: usize = 32;

#[derive(Default)]
pub struct Stages {
    stages: Vec<Tracked>,
    places: HashMap<String, usize>,
    nodes: Vec<Node>,
}

struct Tracked {
    stage: RunStage,
    tally: JobTally,
    /// A job of its rollback has started, and that rollback has not ended.
    rolling_back: bool,
}

impl Stages {
    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    /// Takes in an event, and gives the line to print for it if there is one.
    pub fn observe(&mut self, event: &Event) -> Option<(Tone, String)> {
        if let Some(job) = &event.job {
            let tracked = &mut self.stages[*self.places.get(&job.stage)?];
            tracked.tally.observe_job(event.kind, job);
            let begins = event.kind == EventKind::JobStarted && job.phase == Phase::Rollback && !tracked.rolling_back;
            tracked.rolling_back |= begins;
            return begins.then(|| (Tone::Warning, format!("rolling back stage {}", job.stage)));
        }
        let run = event.run.as_ref()?;
        if self.is_empty() && !event.is_of_stage() {
            self.nodes = graph::layout(&run.stages);
            self.places = run.stages.iter().enumerate().map(|(index, stage)| (stage.id.clone(), index)).collect();
            self.stages = run.stages.iter().map(Tracked::new).collect();
        }
        for stage in run.stages.iter().filter(|_| event.is_of_stage()) {
            if let Some(index) = self.places.get(&stage.id) {
                self.stages[*index].update(stage, event.kind);
            }
        }
        // A run that rolls back another passes over most stages, and the rollback's own lines say the rest.
        let stage = run.stages.first()?;
        let is_news = run.rolls_back.is_none()
            || event.kind == EventKind::RollbackFinished
            || matches!(stage.state, StageState::Failed | StageState::Cancelled);
        news(event.kind, stage).filter(|_| is_news)
    }

    /// At most `height` lines. If the stages do not fit, those that matter most now are kept, and the last line counts
    /// the others.
    pub fn graph(&self, height: usize) -> Vec<(Tone, String)> {
        let mut shown = Vec::from_iter(self.nodes.iter().enumerate());
        let mut hidden = BTreeMap::<StageState, usize>::new();
        if shown.len() > height {
            shown.sort_by_key(|(line, node)| self.stages[node.index].urgency(*line));
            for (_, node) in shown.split_off(height.saturating_sub(1)) {
                *hidden.entry(self.stages[node.index].stage.state).or_default() += 1;
            }
            shown.sort_by_key(|(line, _)| *line);
        }
        let width = shown.iter().map(|(_, node)| node.text.len().min(MAX_NAME_COLUMN)).max().unwrap_or(0);
        let mut lines = Vec::from_iter(shown.into_iter().map(|(_, node)| {
            let (tone, status) = self.stages[node.index].status();
            (tone, format!("{:width$}  {status}", node.text))
        }));
        if !hidden.is_empty() && height > 0 {
            let counts = Vec::from_iter(hidden.iter().map(|(state, count)| format!("{count} {state}")));
            lines.push((Tone::Dim, format!("other stages: {}", counts.join(", "))));
        }
        lines
    }
}

impl Tracked {
    fn new(stage: &RunStage) -> Tracked {
        let mut tracked = Tracked { stage: stage.clone(), tally: JobTally::default(), rolling_back: false };
        tracked.update(stage, EventKind::RunSubmitted);
        tracked
    }

    fn update(&mut self, stage: &RunStage, kind: EventKind) {
        self.tally.expect(&stage.counts, stage.hosts, stage.batches, stage.started_at);
        self.tally.take_ended(&stage.counts);
        self.stage = stage.clone();
        self.rolling_back &= kind != EventKind::RollbackFinished;
    }

    fn is_active(&self) -> bool {
        self.stage.state == StageState::Running || self.rolling_back
    }

    /// Sorts first what is going on, then what went wrong, then what comes next, and then what ended last.
    fn urgency(&self, line: usize) -> (u8, usize) {
        match self.stage.state {
            _ if self.is_active() => (0, line),
            StageState::Failed | StageState::Cancelled => (1, line),
            StageState::Pending => (2, line),
            _ => (3, usize::MAX - line),
        }
    }

    fn status(&self) -> (Tone, String) {
        let RunStage { state, needs, .. } = &self.stage;
        match state {
            _ if self.rolling_back => (Tone::Warning, format!("{state}, rolling back {}", self.tally.line())),
            StageState::Running => (Tone::Name, format!("{state} {}", self.tally.line())),
            // The graph shows only the last of them.
            StageState::Pending if needs.len() > 1 => (Tone::Dim, format!("{state}, needs {}", words::list(needs))),
            _ => (
                (*state).into(),
                outcome(&self.stage) + &rollback::brief(&self.stage).map_or(String::new(), |it| format!("; {it}")),
            ),
        }
    }
}

fn news(kind: EventKind, stage: &RunStage) -> Option<(Tone, String)> {
    let RunStage { id, hosts, batches, .. } = stage;
    Some(match kind {
        EventKind::StageStarted => {
            let hosts = if *hosts == 0 { String::new() } else { format!(" on {}", words::count(hosts, "host")) };
            let batches = if *batches > 1 { format!(", in {batches} batches") } else { String::new() };
            (Tone::Strong, format!("stage {id} started{hosts}{batches}"))
        }
        EventKind::StageFinished => (stage.state.into(), format!("stage {id} {}", outcome(stage))),
        EventKind::RollbackFinished => {
            let is_whole = stage.rollback.as_ref()?.not_rolled_back == 0;
            (if is_whole { Tone::Warning } else { Tone::Bad }, format!("stage {id}: {}", rollback::brief(stage)?))
        }
        _ => return None,
    })
}

/// `failed in 1.2s: 2 hosts dropped out`.
fn outcome(stage: &RunStage) -> String {
    let took = time_spent(stage).filter(|_| stage.state.is_final()).map(|took| format!(" in {took}"));
    let reason = if stage.reason.is_empty() { String::new() } else { format!(": {}", stage.reason) };
    format!("{}{}{reason}", stage.state, took.unwrap_or_default())
}

pub fn time_spent(stage: &RunStage) -> Option<String> {
    Some(format_age(stage.finished_at.unwrap_or_else(words::now).since(stage.started_at?)))
}

#[cfg(test)]
mod tests {
    use leasehand_client::Run;

    use super::*;

    #[test]
    fn two_hundred_stages_fit_the_height_and_the_running_one_is_among_them() {
        let stage = |number: u32| {
            let mut stage = RunStage::default();
            (stage.id, stage.needs) = (format!("s{number}"), vec![format!("s{}", number - 1)]);
            stage.state = match number {
                ..150 => StageState::Succeeded,
                150 => StageState::Running,
                _ => StageState::Pending,
            };
            stage
        };
        let (mut stages, mut event, mut run) = (Stages::default(), Event::default(), Run::default());
        run.stages = (1..=200).map(stage).collect();
        (event.kind, event.run) = (EventKind::RunSubmitted, Some(run));
        assert_eq!(stages.observe(&event), None);
        let lines = Vec::from_iter(stages.graph(3).into_iter().map(|(_, line)| line));
        assert!(lines[0].starts_with("* s150  running"), "{lines:?}");
        assert_eq!(lines[1..], ["* s151  pending", "other stages: 49 pending, 149 succeeded"]);
        assert!(stages.graph(0).is_empty());
    }
}
