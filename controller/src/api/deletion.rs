//! Deletes a run's output for an admin.

use std::sync::Arc;

use leasehand_model::{EventKind, RunId};
use serde_json::json;
use tonic::Status;

use super::audit;
use crate::chunks::{self, Cause};
use crate::node::Node;

/// Returns how many bytes that freed. `source` names the admin.
///
/// The deletion is on record before it happens. But on a full disk nothing can be recorded, and this is the way to make
/// room, so then the record comes afterwards, and the controller's log may have to stand for it.
pub async fn delete_output(node: Arc<Node>, run: RunId, source: String) -> Result<u64, Status> {
    node.outline(run).await?;
    let chunks = chunks::list_chunks(&node.blobs, Some(run)).await?;
    let bytes = chunks.iter().map(|chunk| chunk.entry.size).sum::<u64>();
    let data = json!({"run": run, "bytes": bytes});
    let record = || audit::record(&node, EventKind::AuditOutputDeleted, source.clone(), &data);
    let disk_is_full = node.disks.store_problem().await.is_some();
    if !disk_is_full {
        record().await?;
    }
    tracing::info!("{source} deletes the output of run {run}, {bytes} bytes");
    chunks::delete(&node.blobs, chunks, Cause::Deleted).await?;
    if disk_is_full && let Err(status) = record().await {
        tracing::warn!("that deletion is not in the audit trail: {}", status.message());
    }
    Ok(bytes)
}
