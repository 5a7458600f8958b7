//! Takes an artifact from the host that saves it, which is not trusted, and tells the leader.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use leasehand_model::request::RecordArtifact;
use leasehand_model::{Action, Artifact, AttemptId, HostName};
use leasehand_proto::Wire;
use leasehand_proto::v1::save_artifact_request::Body;
use leasehand_proto::v1::{self, peers_client::PeersClient};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status, Streaming};

use super::forward::{self, Route};
use super::response_sink::Streamed;
use super::{Answer, Api};
use crate::cluster;
use crate::uploads::ArtifactUpload;

const NAMED_WITHIN: Duration = Duration::from_secs(30);
/// How soon a host is cut off that goes on sending after its attempt has ended.
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// How long a stored artifact waits for a new leader, before its host is told to send all of it again.
const RECORD_WITHIN: Duration = Duration::from_secs(30);
/// The blobs of all artifacts that are being written to the blob store. Each takes up to 8 MiB of memory.
const MAX_WRITES: usize = 16;

/// The saves that this controller is taking.
pub struct Saves {
    /// For each attempt, the way to end its call. A later call ends the one before, so that a host cannot multiply
    /// the memory that it holds, and need not wait for a broken connection to be noticed.
    calls: Mutex<HashMap<AttemptId, Arc<Notify>>>,
    writes: Semaphore,
}

impl Default for Saves {
    fn default() -> Saves {
        Saves { calls: Mutex::default(), writes: Semaphore::new(MAX_WRITES) }
    }
}

impl Saves {
    /// Ends the attempt's earlier call, and returns what a later one will notify.
    fn begin(&self, attempt: AttemptId) -> Arc<Notify> {
        let (mut calls, replaced) = (self.calls.lock().unwrap_or_else(PoisonError::into_inner), Arc::default());
        // A call that has ended has dropped its reference.
        calls.retain(|_, call| Arc::strong_count(call) > 1);
        if let Some(earlier) = calls.insert(attempt, Arc::clone(&replaced)) {
            earlier.notify_one();
        }
        replaced
    }
}

impl Api {
    pub(super) async fn take_artifact(
        &self,
        host: HostName,
        mut messages: Streaming<v1::SaveArtifactRequest>,
    ) -> Answer<Streamed<v1::SaveArtifactResponse>> {
        let first = timeout(NAMED_WITHIN, messages.message()).await;
        let first = first.map_err(|_| Status::deadline_exceeded("the save did not name its attempt in time"))??;
        let Some(Body::Attempt(attempt)) = first.and_then(|message| message.body) else {
            return Err(Status::invalid_argument("a save must begin with its attempt"));
        };
        let attempt = AttemptId::from_wire(attempt)?;
        self.check_running(&host, attempt).await?;
        let record = self.0.run_of(attempt).await?;
        let step = record.workflow.all_steps().nth(attempt.job.step as usize);
        let Some((Action::Save(save), limit)) = step.map(|step| (&step.action, step.output_limit())) else {
            return Err(Status::permission_denied(format!("attempt {attempt} is not one of a `save` step")));
        };
        let (api, excludes, replaced) = (self.clone(), save.excludes.clone(), self.0.saves.begin(attempt));
        self.stream(|sink| async move {
            let node = &api.0;
            let upload = ArtifactUpload { blobs: &node.blobs, disks: &node.disks, writes: &node.saves.writes };
            let mut artifact = tokio::select! {
                stored = upload.receive(messages, limit, excludes) => stored?,
                ended = api.watch_attempt(&host, attempt) => return Err(ended),
                () = replaced.notified() => return Err(Status::aborted("the host has begun to send it again")),
            };
            artifact.attempt = attempt;
            artifact.host = host;
            api.report_artifact(artifact).await?;
            sink.send(v1::SaveArtifactResponse {}).await
        })
    }

    async fn check_running(&self, host: &HostName, attempt: AttemptId) -> Result<(), Status> {
        if self.check_owner(host, attempt).await?.state.is_final() {
            return Err(Status::permission_denied(format!("attempt {attempt} has ended")));
        }
        Ok(())
    }

    /// Returns once the attempt has ended. A store that cannot be read just now is no reason to lose an upload.
    async fn watch_attempt(&self, host: &HostName, attempt: AttemptId) -> Status {
        loop {
            sleep(CHECK_EVERY).await;
            match self.check_running(host, attempt).await {
                Err(status) if status.code() != Code::Unavailable => return status,
                _ => {}
            }
        }
    }

    /// Recording the same artifact twice is harmless, so this is repeated through a failover.
    async fn report_artifact(&self, artifact: Artifact) -> Result<(), Status> {
        let (deadline, mut backoff) = (Instant::now() + RECORD_WITHIN, cluster::backoff());
        loop {
            match self.tell_leader(artifact.clone()).await {
                Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => {
                    sleep(backoff.next_delay()).await;
                }
                answered => return answered,
            }
        }
    }

    async fn tell_leader(&self, artifact: Artifact) -> Result<(), Status> {
        match forward::find_leader(&self.0, false).await? {
            Route::Here => self.serve(RecordArtifact(artifact)).await,
            Route::Leader(leader) => {
                let request = forward::request::<v1::Artifact>(artifact.to_wire());
                let call = |channel| async { PeersClient::new(channel).record_artifact(request).await };
                leader.call(&self.0, call).await.map(drop)
            }
        }
    }
}
