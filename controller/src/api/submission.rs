//! Takes a new run to the leader, and makes the hashes by which the leader knows a request that is repeated.

use leasehand_model::Workflow;
use leasehand_model::limits::MAX_KEY_BYTES;
use leasehand_model::request::{IdempotencyKey, Screened, Submission, SubmitUnlessArchived, Submitted};
use leasehand_model::rights::Rights;
use leasehand_proto::{Wire, v1};
use leasehand_transport::fingerprint;
use tonic::{Response, Status};

use super::{Answer, Api};
use crate::uploads;

impl Api {
    /// Its uploads must have been [checked](Api::check_uploads).
    pub(super) async fn accept(&self, mut submission: Submission) -> Answer<v1::SubmitResponse> {
        submission.trace = super::trace::current();
        let leader = self.leader()?;
        let submitted = match leader.serve(SubmitUnlessArchived(submission)).await? {
            Screened::Submitted(submitted) => submitted,
            Screened::MaybeArchived(submission, batches) => {
                match self.0.archive.made_by(submission.request, &batches).await? {
                    Some(run) => Submitted { run, existing: false },
                    None => leader.serve(*submission).await?,
                }
            }
        };
        Ok(Response::new(v1::SubmitResponse { run: submitted.run.to_wire(), existing: submitted.existing }))
    }

    /// Refuses a workflow that names an upload which is not stored. It also touches each one, down to the files that
    /// manifests name, so that retention does not delete an old upload just as a run comes to need it.
    /// With `rights`, it also refuses one that this user has not shown that they have.
    pub(super) async fn check_uploads(&self, workflow: &Workflow, rights: Option<&Rights>) -> Result<(), Status> {
        let blobs = &self.0.blobs;
        let touch = async |named| match rights {
            Some(rights) => uploads::touch_all_for(blobs, rights, named).await,
            None => uploads::touch_all(blobs, named).await,
        };
        let mut missing = touch(workflow.uploads().cloned().collect()).await?;
        if missing.is_empty() {
            missing = touch(self.0.manifests.contents(blobs, workflow.trees().cloned().collect()).await?).await?;
        }
        missing.first().map_or(Ok(()), |upload| {
            Err(Status::invalid_argument(format!("upload {} is not stored; upload it first", upload.sha256)))
        })
    }
}

/// Zero stands for no request id.
pub fn request_hash(user: &str, request_id: &str) -> u64 {
    let hash =
        || u64::from_str_radix(&fingerprint(format!("{user} {request_id}").as_bytes())[..16], 16).unwrap_or_default();
    if request_id.is_empty() { 0 } else { hash().max(1) }
}

/// The hashes of an idempotency key and of the content that it stands for, unless the key is empty.
pub fn key_hashes(owner: &str, key: &str, content: impl FnOnce() -> Vec<u8>) -> Result<Option<IdempotencyKey>, Status> {
    if key.len() > MAX_KEY_BYTES {
        return Err(Status::invalid_argument(format!("the idempotency key is longer than {MAX_KEY_BYTES} bytes")));
    }
    Ok((!key.is_empty()).then(|| IdempotencyKey {
        key: fingerprint(format!("{owner} {key}").as_bytes()),
        content: fingerprint(&content()),
    }))
}
