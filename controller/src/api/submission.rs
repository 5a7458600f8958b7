//! Takes a new run to the leader, and makes the hashes by which the leader knows a request that is repeated.

use leasehand_model::limits::MAX_KEY_BYTES;
use leasehand_model::request::{IdempotencyKey, Screened, Submission, SubmitUnlessArchived, Submitted};
use leasehand_model::rights::Rights;
use leasehand_model::{RunId, Workflow};
use leasehand_proto::{Wire, v1};
use leasehand_transport::fingerprint;
use tonic::{Response, Status};

use super::auth::Caller;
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
        let Submitted { run, existing } = submitted;
        Ok(Response::new(v1::SubmitResponse { run: run.to_wire(), existing, warnings: Vec::new() }))
    }

    /// Gives a submission the parent that its caller claims, if that claim [holds](Api::claimed_parent).
    pub(super) async fn with_parent(
        &self,
        submission: Submission,
        claim: Option<v1::Parent>,
        caller: &Caller,
    ) -> Result<Submission, Status> {
        let v1::Parent { run, cancels_child } = claim.unwrap_or_default();
        let parent = match self.claimed_parent(&run, caller).await {
            // The caller relies on the link, so a store that cannot be read just now must not drop it.
            Err(status) if cancels_child => return Err(status),
            found => found.unwrap_or_default(),
        };
        Ok(Submission { parent, with_parent: cancels_child && parent.is_some(), ..submission })
    }

    /// The run with this whole id, if it exists and the caller may read it. Any other claim is ignored and not refused,
    /// because a job may submit to another cluster, or with a profile that has fewer rights than its own run had.
    pub(super) async fn claimed_parent(&self, claim: &str, caller: &Caller) -> Result<Option<RunId>, Status> {
        let Ok(id) = claim.parse::<RunId>() else { return Ok(None) };
        let exists = self.0.run_numbered(id.number()).await? == Some(id);
        Ok((exists && self.authoriser(caller).may_read_run(id).await?).then_some(id))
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
