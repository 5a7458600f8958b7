//! Says what a followed run's jobs wait for, once for each reason.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use leasehand_client::Client;
use leasehand_client::{Event, EventKind, Explanation, RunId, WaitKind};

use crate::console::{Console, Tone};
use crate::explain;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A lock can change hands with no event in this run, so the question is repeated, ever more rarely.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const SHOWN_REASONS: usize = 3;

/// A reason without its words, which hold ages that change all the time.
type Reason = Vec<(WaitKind, String, Option<RunId>)>;

pub struct Waits<'a> {
    client: &'a Client,
    run: RunId,
    pause: Duration,
    question: Option<LocalBoxFuture<'a, Option<Vec<Explanation>>>>,
    said: BTreeSet<Reason>,
    /// The steps with `until`, whose pauses between tries are no news.
    quiet_steps: BTreeSet<String>,
}

impl<'a> Waits<'a> {
    pub fn new(client: &'a Client, run: RunId) -> Waits<'a> {
        Waits { client, run, pause: FIRST_PAUSE, question: None, said: BTreeSet::new(), quiet_steps: BTreeSet::new() }
    }

    pub fn observe(&mut self, event: &Event) {
        if let Some(job) = event.job.as_ref().filter(|job| job.quiet && !self.quiet_steps.contains(&job.step)) {
            self.quiet_steps.insert(job.step.clone());
        }
        // A stage that begins, or a run that goes on, may well wait for something new.
        if self.pause > FIRST_PAUSE
            && (event.is_of_stage() || matches!(event.kind, EventKind::RunResumed | EventKind::RunApproved))
        {
            self.reset();
        }
    }

    /// Drops any question that is under way, because nothing is pending.
    pub fn reset(&mut self) {
        self.question = None;
        self.pause = FIRST_PAUSE;
    }

    /// Pauses, asks, and prints what is new. If the future is dropped, the next call carries on with the same question.
    pub async fn report(&mut self, console: &Console) {
        let (client, run, pause) = (self.client, self.run, self.pause);
        let ask = async move {
            tokio::time::sleep(pause).await;
            // The stream of events is what decides whether contact is lost.
            client.why(&run.to_string()).await.ok().map(|(_, explanations)| explanations)
        };
        let answer = self.question.get_or_insert_with(|| ask.boxed_local()).await;
        let news = answer.is_some_and(|mut explanations| {
            let is_pause = |one: &Explanation| one.chain.first().is_some_and(|wait| wait.kind == WaitKind::Retry);
            explanations.retain(|one| !(is_pause(one) && self.quiet_steps.contains(&one.step)));
            say_news(console, run, &mut self.said, explanations)
        });
        self.question = None;
        self.pause = if news { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
    }
}

fn say_news(console: &Console, run: RunId, said: &mut BTreeSet<Reason>, mut explanations: Vec<Explanation>) -> bool {
    // Whoever follows a run needs no telling that it can be cancelled.
    for wait in explanations.iter_mut().flat_map(|explanation| &mut explanation.chain) {
        if wait.remedy.ends_with(&format!("cancel {run}")) {
            wait.remedy.clear();
        }
    }
    let before = std::mem::replace(said, explanations.iter().map(reason).collect());
    let worth_saying = |explanation: &&Explanation| {
        // Waiting for an earlier step or stage is how a run goes. If that is held up, its own jobs say so. A request
        // for approval has been told already, with its event.
        use WaitKind::{Approval, Dispatch, Stage, Step};
        explanation.chain.first().is_some_and(|wait| !matches!(wait.kind, Dispatch | Step | Stage | Approval))
            && !before.contains(&reason(explanation))
    };
    let news: Vec<_> = explanations.iter().filter(worth_saying).collect();
    for line in news.iter().take(SHOWN_REASONS).flat_map(|explanation| explain::lines(explanation)) {
        console.note(Tone::Warning, line);
    }
    if news.len() > SHOWN_REASONS {
        console.note(Tone::Warning, format_args!("other jobs wait too; `leasehand why {run}` says for what"));
    }
    !news.is_empty()
}

fn reason(explanation: &Explanation) -> Reason {
    let links = explanation.chain.iter();
    links.map(|wait| (wait.kind, wait.name.clone(), wait.blockers.first().map(|blocker| blocker.run))).collect()
}

#[cfg(test)]
mod tests {
    use leasehand_client::Wait;

    use super::*;

    #[test]
    fn a_reason_is_said_again_only_when_it_changes() {
        let (console, mut said) = (Console::default(), BTreeSet::new());
        let mut hear = |kind, name: &str, text: &str| {
            let (mut explanation, mut wait) = (Explanation::default(), Wait::default());
            (wait.kind, wait.name, wait.text) = (kind, name.into(), text.into());
            (explanation.jobs, explanation.chain) = (1, vec![wait]);
            say_news(&console, RunId::default(), &mut said, vec![explanation]);
            console.text()
        };
        assert_eq!(hear(WaitKind::Dispatch, "", "its turn"), "");
        assert_eq!(hear(WaitKind::Lock, "a", "lock a, held for 1s"), "1 job waits for lock a, held for 1s\n");
        assert_eq!(hear(WaitKind::Lock, "a", "lock a, held for 3s"), "");
        assert_eq!(hear(WaitKind::Lock, "b", "lock b"), "1 job waits for lock b\n");
        assert_eq!(hear(WaitKind::Step, "a", "step `a` to end"), "");
    }
}
