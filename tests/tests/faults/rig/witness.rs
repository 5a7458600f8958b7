//! A job that prints lines all through a fault, with a client attached to it.

use leasehand_client::{Attempt, JobState, RunId, Step};
use leasehand_tests::harness::in_time;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::job::{Task, Temper, Truth};
use super::record::Followed;
use super::{Rig, SIZE, host};

/// No default or accident gives this exit code.
pub const CODE: i32 = 42;

pub struct Witness {
    pub run: RunId,
    gate: String,
    seen: watch::Receiver<Followed>,
    _task: JoinSet<()>,
}

impl Rig {
    /// One on each host, each followed through another controller.
    pub async fn witnesses(&self) -> Vec<Witness> {
        futures::future::join_all((0..SIZE).map(|index| self.witness(host(index), index, |_| {}))).await
    }

    /// Starts one, and waits for its first line at a client that was given only controller `through`.
    pub async fn witness(&self, target: impl ToString, through: usize, adjust: impl FnOnce(&mut Step)) -> Witness {
        let gate = format!("gate-{}", self.record.number());
        let task = Task { lines: 1, code: CODE, temper: Temper::Stubborn, gate: gate.clone(), ..Task::default() };
        let mut step = self.record.step(task);
        adjust(&mut step);
        let (run, client, record) = (self.submit(target, step).await, self.client(through).await, self.record.clone());
        let ((sender, seen), mut task) = (watch::channel(Followed::default()), JoinSet::new());
        task.spawn(async move { record.follow(&client, run, sender).await });
        let mut witness = Witness { run, gate, seen, _task: task };
        witness.wait_for("a witness's first line", |seen| !seen.chunks.is_empty()).await;
        witness
    }

    /// Lets them end, and asserts that each client saw every line once, and the true exit code.
    pub async fn hear(&mut self, witnesses: impl IntoIterator<Item = Witness>) {
        for mut witness in witnesses {
            witness.speaks().await;
            let seen = self.release(&mut witness).await;
            let (job, truth) = (seen.job(), self.truth(&witness));
            assert_eq!((job.state, job.exit_code()), (JobState::Failed, Some(CODE)), "{job:?}");
            let (output, written) = (seen.output(), truth.written());
            assert!(output == written, "run {} printed {} bytes, and {} came", job.run, written.len(), output.len());
            self.heard.push(written.iter().filter(|byte| **byte == b'\n').count());
        }
    }

    /// Lets one end, and returns all that its client saw.
    pub async fn release(&self, witness: &mut Witness) -> Followed {
        self.cluster.sandbox.write(&witness.gate, "");
        in_time("a witness to end", async { while witness.seen.changed().await.is_ok() {} }).await;
        witness.seen.borrow().clone()
    }

    /// What its first attempt says of itself.
    pub fn truth(&self, witness: &Witness) -> Truth {
        let fence = witness.seen.borrow().attempts().next().unwrap().fence;
        self.record.truths().into_iter().find(|truth| truth.process.fence == fence).unwrap()
    }
}

impl Witness {
    /// Waits for more live output.
    pub async fn speaks(&mut self) {
        let before = self.seen.borrow().chunks.len();
        self.wait_for("a witness's next line", |seen| seen.chunks.len() > before).await;
    }

    /// Waits until its client is told that its first attempt is lost.
    pub async fn lost(&mut self) -> Attempt {
        let ended = |seen: &Followed| seen.attempts().find(|attempt| attempt.state.is_final()).cloned();
        self.wait_for("a witness to be lost", |seen| ended(seen).is_some()).await;
        let attempt = ended(&self.seen.borrow()).unwrap();
        assert_eq!(attempt.state, JobState::Lost, "{attempt:?}");
        attempt
    }

    async fn wait_for(&mut self, what: &str, condition: impl FnMut(&Followed) -> bool) {
        let met = in_time(what, self.seen.wait_for(condition)).await.is_ok();
        assert!(met, "run {} ended without {what}: {:?}", self.run, self.seen.borrow().events.last());
    }
}
