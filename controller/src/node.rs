//! What a controller's tasks and request handlers share.

use std::sync::Arc;

use leasehand_model::RunId;
use leasehand_model::records::RunRecord;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Settings;
use crate::api::{DenialRateLimiter, EmitRateLimiter, Saves, SshRendezvous, StallLimits};
use crate::archive::Archive;
use crate::blobs::Blobs;
use crate::cache::SharedReads;
use crate::cluster::{Directory, Members, Peers, Reachability, RegistrationStatus};
use crate::disk::Disks;
use crate::gateway::Sessions;
use crate::leadership::LeaderHandle;
use crate::metrics::Meters;
use crate::oidc::Verifier;
use crate::pki::Authority;
use crate::reading::{Log, OutputMemory, OutputQuotas, Pipelines};
use crate::store::Store;
use crate::uploads::Manifests;

pub const RECENT_RUNS: usize = 16;

pub struct Node {
    pub settings: Settings,
    /// Where others reach this controller.
    pub address: String,
    pub generation: u64,
    pub authority: Authority,
    pub store: Arc<dyn Store>,
    pub blobs: Blobs,
    pub disks: Disks,
    pub archive: Archive,
    pub manifests: Manifests,
    /// The runs for which hosts have last moved files or output.
    pub recent_runs: SharedReads<RunId, RunRecord>,
    pub saves: Saves,
    pub members: watch::Sender<Members>,
    pub registration: watch::Sender<RegistrationStatus>,
    /// Set while this controller leads.
    pub leading: watch::Sender<Option<LeaderHandle>>,
    pub directory: Directory,
    pub peers: Peers,
    pub reachability: Reachability,
    pub sessions: Sessions,
    /// See [`HostRuntime`](crate::gateway::HostRuntime).
    pub host_runtime: Handle,
    pub log: Log,
    pub output_quotas: OutputQuotas,
    pub pipelines: Pipelines,
    pub output_memory: OutputMemory,
    /// Each reader of output holds a clone.
    pub readers: Arc<()>,
    pub stall_limits: StallLimits,
    pub emit_limiter: EmitRateLimiter,
    pub denial_limiter: DenialRateLimiter,
    pub rendezvous: SshRendezvous,
    pub verifier: Verifier,
    pub meters: Meters,
    /// Ends every task that a request started.
    pub stopping: CancellationToken,
    /// The tasks that store recordings. A controller that stops waits for them.
    pub recorders: TaskTracker,
}

impl Node {
    /// Runs a request's task, for no longer than the controller runs.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // The wrapper would otherwise have room for the task twice.
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(Box::pin(task)));
    }

    /// Returns when this controller can no longer vouch for what it knows.
    pub async fn out_of_touch(&self) {
        _ = self.registration.subscribe().wait_for(|registration| !registration.in_touch).await;
    }
}
