//! Makes requests of the cluster, and notes each and its answer in the history.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use leasehand_client::{
    Attempt, Chunk, Client, Error, Event, Job, RunId, Step, Submission, Timestamp, Update, Workflow,
};
use leasehand_tests::harness::Sandbox;
use leasehand_tests::history::{self, Cancellation, History, Time, View};
use tokio::sync::watch;

/// What the traffic and the test share.
pub struct Record {
    pub sandbox: Sandbox,
    /// Jobs and events tell the time by the wall clock, so the history does too.
    origin: Duration,
    numbers: AtomicU64,
    notes: Mutex<Notes>,
}

#[derive(Default)]
pub struct Notes {
    pub history: History,
    pub followed: Vec<Followed>,
    /// Requests that failed for all the client's patience.
    pub errors: Vec<Error>,
}

/// What one follower of a run has received.
#[derive(Clone, Debug, Default)]
pub struct Followed {
    pub events: Vec<Event>,
    pub chunks: Vec<Chunk>,
}

impl Record {
    pub fn new(sandbox: Sandbox, origin: Duration) -> Record {
        Record { sandbox, origin, numbers: AtomicU64::new(0), notes: Mutex::default() }
    }

    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap()
    }

    pub fn now(&self) -> Time {
        self.since_origin(SystemTime::UNIX_EPOCH.elapsed().unwrap())
    }

    pub fn time_of(&self, time: Timestamp) -> Time {
        self.since_origin(time.since(Timestamp(0)))
    }

    pub fn since_origin(&self, since_1970: Duration) -> Time {
        since_1970.saturating_sub(self.origin)
    }

    /// A number that nothing else in this history has.
    pub fn number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub fn workflow(&self, target: &str, step: Step) -> Workflow {
        let mut workflow = Workflow::new(target, step);
        workflow.name = format!("work-{}", self.number());
        workflow
    }

    pub async fn submit(&self, client: &Client, workflow: Workflow, key: &str) -> Option<RunId> {
        let run = self.noted(client.submit(Submission::new(workflow.clone()).key(key)).await).map(|made| made.run);
        self.notes().history.submissions.push(history::Submission { workflow, key: key.into(), run });
        run
    }

    pub async fn cancel(&self, client: &Client, run: RunId) {
        if self.noted(client.cancel(&run.to_string()).await).is_some() {
            self.notes().history.cancels.push(Cancellation { run, at: self.now() });
        }
    }

    pub async fn sample(&self, client: &Client, run: RunId) {
        let view = self.noted(self.view(client, run).await);
        self.notes().history.samples.extend(view);
    }

    pub async fn view(&self, client: &Client, run: RunId) -> Result<View, Error> {
        let at = self.now();
        client.run_with_jobs(&run.to_string()).await.map(|(run, jobs)| View { at, run, jobs })
    }

    /// Follows a run to its end, showing `seen` all that comes.
    pub async fn follow(&self, client: &Client, run: RunId, seen: watch::Sender<Followed>) {
        let mut follower = client.follow(run);
        while let Some(update) = follower.next().await.and_then(|update| self.noted(update)) {
            seen.send_modify(|seen| match update {
                Update::Event(event) => seen.events.push(event),
                Update::Output(chunk) => seen.chunks.push(chunk),
                other => panic!("the suite does not know {other:?}"),
            });
        }
        self.notes().followed.push(seen.borrow().clone());
    }

    /// Reads the log as the history's follower number `index`, until it is dropped.
    pub async fn follow_log(&self, client: &Client, index: usize) {
        let mut reader = client.events(0, "", true);
        while let Some(event) = reader.next().await.and_then(|event| self.noted(event)) {
            self.notes().history.event_readers[index].events.push(event);
        }
    }

    fn noted<T>(&self, answer: Result<T, Error>) -> Option<T> {
        answer.map_err(|error| self.notes().errors.push(error)).ok()
    }
}

impl Followed {
    /// The job of the latest event about one.
    pub fn job(&self) -> &Job {
        self.events.iter().rev().find_map(|event| event.job.as_ref()).expect("there was an event about a job")
    }

    /// Each attempt as each event showed it.
    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.events.iter().filter_map(|event| event.job.as_ref()?.attempts.last())
    }

    pub fn output(&self) -> Vec<u8> {
        self.chunks.iter().flat_map(|chunk| chunk.data.iter().copied()).collect()
    }
}
