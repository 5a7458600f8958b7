//! Runs jobs on a cluster through the SDK, and collects what comes of them.

use std::collections::BTreeMap;

use leasehand_client::{AttemptId, Event, Follower, Job, Run, RunId, Step, Stream, Update, Workflow};

use super::{Cluster, in_time, wait_for};

/// Shell text that holds a job until [`Cluster::open_gate`].
pub const GATE: &str = "until [ -e gate ]; do sleep 0.05; done";

impl Cluster {
    /// A step that runs shell text in the sandbox's working directory.
    pub fn shell(&self, text: &str) -> Step {
        let mut step = Step::shell(text);
        step.cwd = self.sandbox.work("");
        step
    }

    /// Lets every job pass [`GATE`].
    pub fn open_gate(&self) {
        self.sandbox.write("gate", "");
    }

    /// Submits one step.
    pub async fn submit(&self, target: &str, step: Step) -> RunId {
        self.client.submit(Workflow::new(target, step)).await.unwrap().run
    }

    /// Submits one step and follows it to its end.
    pub async fn execute(&self, target: &str, step: Step) -> Transcript {
        self.transcript(self.submit(target, step).await).await
    }

    /// Follows a run from its beginning to its end.
    pub async fn transcript(&self, run: RunId) -> Transcript {
        let mut transcript = Transcript::default();
        transcript.read_to_end(&mut self.client.follow(run)).await;
        transcript
    }

    /// Waits until a run's first job meets a condition.
    pub async fn wait_for_job(&self, run: RunId, what: &str, condition: impl Fn(&Job) -> bool) -> Job {
        wait_for(what, async || {
            self.client.run_with_jobs(&run.to_string()).await.ok()?.1.into_iter().next().filter(&condition)
        })
        .await
    }

    /// The events in the log whose tags match.
    pub async fn events(&self, tag: &str) -> Vec<Event> {
        let (mut reader, mut events) = (self.client.events(0, tag, false), Vec::new());
        while let Some(event) = in_time("the end of the log", reader.next()).await {
            events.push(event.unwrap());
        }
        events
    }
}

/// What a follower received. Adding to it asserts that nothing is repeated, or missing without a mark.
#[derive(Debug, Default)]
pub struct Transcript {
    /// The events.
    pub events: Vec<Event>,
    /// How many bytes were marked as dropped.
    pub dropped: u64,
    streams: BTreeMap<(AttemptId, Stream), (Vec<u8>, u64)>,
}

impl Transcript {
    /// Reads until the follower ends.
    pub async fn read_to_end(&mut self, follower: &mut Follower) {
        while let Some(update) = in_time("a run's next update", follower.next()).await {
            self.add(update.unwrap());
        }
    }

    /// Reads until standard output holds `text`.
    pub async fn read_until(&mut self, follower: &mut Follower, text: &str) {
        while !self.stdout().contains(text) {
            let update = in_time(&format!("the output {text:?}"), follower.next()).await;
            self.add(update.unwrap_or_else(|| panic!("the run ended without {text:?}: {self:?}")).unwrap());
        }
    }

    /// Takes one update.
    pub fn add(&mut self, update: Update) {
        match update {
            Update::Event(event) => {
                assert!(self.events.last().is_none_or(|last| last.seq < event.seq), "{event:?} is out of order");
                self.events.push(event);
            }
            Update::Output(chunk) => {
                let (bytes, end) = self.streams.entry((chunk.attempt, chunk.stream)).or_default();
                assert_eq!(chunk.offset, *end + chunk.dropped, "a gap or repeat in {}", chunk.attempt);
                bytes.extend_from_slice(&chunk.data);
                *end = chunk.end();
                self.dropped += chunk.dropped;
            }
            other => panic!("the harness does not know {other:?}"),
        }
    }

    /// The run as its latest event has it.
    pub fn run(&self) -> &Run {
        self.events.iter().rev().find_map(|event| event.run.as_ref()).expect("there was an event about the run")
    }

    /// The job of the latest event about one.
    pub fn job(&self) -> &Job {
        self.events.iter().rev().find_map(|event| event.job.as_ref()).expect("there was an event about a job")
    }

    /// One stream of every attempt, one attempt after another.
    pub fn bytes(&self, stream: Stream) -> Vec<u8> {
        let wanted = self.streams.iter().filter(|((_, which), _)| *which == stream);
        wanted.map(|(_, (bytes, _))| bytes.as_slice()).collect::<Vec<_>>().concat()
    }

    /// Standard output, as text.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.bytes(Stream::Stdout)).into()
    }

    /// Standard error, as text.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.bytes(Stream::Stderr)).into()
    }
}
