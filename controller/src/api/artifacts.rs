//! The `Artifacts` service, and the checks of artifacts that other calls need.

use std::collections::BTreeSet;
use std::pin::pin;

use futures::{StreamExt, TryStreamExt};
use leasehand_model::records::{Key, Record, RunPart, RunRecord};
use leasehand_model::request::Submission;
use leasehand_model::{Artifact, Upload};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, artifacts_server::Artifacts};
use tonic::{Code, Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api};
use crate::uploads;

#[tonic::async_trait]
impl Artifacts for Api {
    type ReadArtifactStream = Streamed<v1::ReadArtifactResponse>;

    async fn list_artifacts(&self, request: Request<v1::ListArtifactsRequest>) -> Answer<v1::ListArtifactsResponse> {
        let run = self.open_submitted_run(&request.get_ref().run, &Caller::of(&request)?).await?;
        let artifacts: Vec<_> = self.0.execution(run).await?.artifacts().cloned().collect();
        Ok(Response::new(v1::ListArtifactsResponse { run: run.to_wire(), artifacts: artifacts.to_wire() }))
    }

    async fn read_artifact(&self, request: Request<v1::ReadArtifactRequest>) -> Answer<Self::ReadArtifactStream> {
        let v1::ReadArtifactRequest { run, name, offset } = request.get_ref();
        let run = self.open_submitted_run(run, &Caller::of(&request)?).await?;
        let artifact = self.0.execution(run).await?.artifact(name).cloned();
        let artifact = artifact.ok_or_else(|| Status::not_found(format!("run {run} has no artifact {name:.100}")))?;
        let (blobs, tree) = (&self.0.blobs, &artifact.tree);
        let manifest = self.0.manifests.get(blobs, tree).await.map_err(|status| explain_loss(&artifact, status))?;
        let listing = uploads::read(blobs.clone(), tree.clone(), *offset..u64::MAX).await?;
        let skip = offset.saturating_sub(tree.size);
        let contents = uploads::read_entries(blobs.clone(), &manifest, &manifest.all_entries(), skip)?;
        self.resumable_stream(request, |_, sink| async move {
            let mut pieces = pin!(uploads::in_pieces(listing.chain(contents)));
            while let Some(data) = pieces.try_next().await.map_err(|status| explain_loss(&artifact, status))? {
                sink.send(v1::ReadArtifactResponse { data }).await?;
            }
            Ok(())
        })
    }
}

impl Api {
    /// Whether `tree` is the manifest of the artifact of that name in a run that is still in the store.
    pub(super) async fn is_artifact(&self, run: &RunRecord, name: &str, tree: &Upload) -> Result<bool, Status> {
        let is_it = |artifact: &Artifact| artifact.name == name && artifact.tree == *tree;
        if run.kept.iter().flat_map(|kept| &kept.artifacts).any(is_it) {
            return Ok(true);
        }
        let saved = self.0.record(Key::RunPart(run.id, RunPart::artifact_key(name))).await?;
        Ok(saved.iter().flat_map(Record::artifacts).any(is_it))
    }

    /// Refuses a run that needs an earlier run's artifact which is no longer whole. It also touches their uploads, so that
    /// retention does not delete one just as the new run comes to keep it.
    pub(super) async fn check_artifacts(&self, submission: &Submission) -> Result<(), Status> {
        let blobs = &self.0.blobs;
        for artifact in submission.needed_artifacts() {
            let trees = BTreeSet::from([artifact.tree.clone()]);
            let is_whole = uploads::touch_all(blobs, trees.clone()).await?.is_empty()
                && uploads::touch_all(blobs, self.0.manifests.contents(blobs, trees).await?).await?.is_empty();
            if !is_whole {
                let remedy = "apply the workflow again to make it anew";
                return Err(Status::not_found(format!("{}; {remedy}", loss(artifact))));
            }
        }
        Ok(())
    }
}

fn explain_loss(artifact: &Artifact, status: Status) -> Status {
    if status.code() == Code::NotFound { Status::not_found(loss(artifact)) } else { status }
}

fn loss(artifact: &Artifact) -> String {
    format!("artifact {} of run {} is no longer in the blob store", artifact.name, artifact.attempt.run)
}
