//! The `Cluster` service.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use leasehand_model::EventKind;
use leasehand_model::request::EnableFeatures;
use leasehand_model::syntax::format_size;
use leasehand_proto::v1::{self, cluster_server::Cluster};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api};
use crate::store::Health;
use crate::upkeep::{Failures, Task};

/// `status` is for when things are broken, so it waits for nothing longer than this.
const PROBE_WITHIN: Duration = Duration::from_secs(2);

#[tonic::async_trait]
impl Cluster for Api {
    type BackupStream = Streamed<v1::BackupResponse>;

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Answer<v1::GetStatusResponse> {
        let node = &self.0;
        let (blobs_full, store_full, health, rights, failures, blobs) = tokio::join!(
            node.disks.blobs_problem(),
            node.disks.store_problem(),
            timeout(PROBE_WITHIN, node.store.health()),
            timeout(PROBE_WITHIN, node.store.check_rights()),
            timeout(PROBE_WITHIN, Failures::read(node)),
            timeout(PROBE_WITHIN, crate::marker::problem(&node.blobs, node.authority.cluster_id(), node.generation))
        );
        // A store that cannot answer these two is reported through its health.
        let failures = failures.ok().and_then(Result::ok).unwrap_or_default();
        let lacking_rights = rights.ok().and_then(Result::ok).flatten();
        let unusable = match blobs {
            Ok(problem) => problem.or(blobs_full),
            Err(_) => Some("the blob store does not answer".to_owned()),
        };
        let of_blobs = [unusable, failures.problem(Task::Archiving), failures.problem(Task::Retention)];
        let blobs_problem = of_blobs.into_iter().flatten().collect::<Vec<_>>().join("; ");
        let members = node.members.borrow().clone();
        let health = health
            .map_err(|_| "the store does not answer".to_owned())
            .and_then(|health| health.map_err(|error| error.to_string()));
        let Health { size, used, alarms, members: stores, .. } = health.clone().unwrap_or_else(|problem| Health {
            kind: "",
            size: 0,
            used: 0,
            alarms: vec![problem],
            members: Vec::new(),
        });
        let mut problems: Vec<_> = alarms.into_iter().chain(members.halted.clone()).collect();
        let healthy =
            problems.is_empty() && node.registration.borrow().in_touch && stores.iter().any(|member| member.healthy);
        problems.extend(store_full);
        if used > node.settings.high_water {
            let mark = format_size(node.settings.high_water);
            problems
                .push(format!("the store is full: it is above its high-water mark of {mark}, and takes no new runs"));
        }
        problems.extend(members.safe_mode());
        problems.extend([Task::Compaction, Task::Weighing].into_iter().filter_map(|task| failures.problem(task)));
        problems.extend(lacking_rights);
        problems.extend(
            stores
                .iter()
                .filter(|member| !member.healthy)
                .map(|member| format!("{} does not answer, or has no leader", member.endpoint)),
        );
        let kind = if node.settings.etcd.is_some() { "etcd" } else { "embedded" }.to_owned();
        let store = v1::StoreStatus {
            kind,
            healthy,
            problems,
            size_bytes: size,
            used_bytes: used,
            generation: node.generation,
        };
        let controller = |(id, member): (leasehand_model::ControllerId, v1::Registration)| v1::Controller {
            id: id.to_string(),
            leader: members.leader.as_ref().is_some_and(|elected| elected.id == id),
            address: member.address,
            version: member.version,
            since_ms: member.since_ms,
        };
        let mut controllers: Vec<_> = members.controllers.into_iter().map(controller).collect();
        controllers.sort_by(|one, other| one.address.cmp(&other.address));
        let (hosts, hosts_online) = node.directory.count_hosts();
        Ok(Response::new(v1::GetStatusResponse { controllers, store: Some(store), blobs_problem, hosts, hosts_online }))
    }

    async fn require_features(
        &self,
        request: Request<v1::RequireFeaturesRequest>,
    ) -> Answer<v1::RequireFeaturesResponse> {
        let Caller { name: user, rights, .. } = Caller::of(&request)?;
        let v1::RequireFeaturesRequest { features, plan } = request.into_inner();
        // Only somebody who may submit work can raise the store's format by asking. For others, their request itself does.
        if plan || rights.role < leasehand_model::Role::Operator {
            self.ask(move |view| view.check_features(&features)).await?;
        } else {
            self.serve(EnableFeatures { features, user }).await?;
        }
        Ok(Response::new(v1::RequireFeaturesResponse {}))
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Answer<Self::BackupStream> {
        // A backup is most needed when nobody leads, and no event can be recorded then. So it goes ahead without one,
        // and the controller's log is the only record of it.
        let (source, data) = (Caller::of(&request)?.source(), serde_json::json!({}));
        tracing::info!("{source} takes a backup");
        _ = timeout(PROBE_WITHIN, super::audit::record(&self.0, EventKind::AuditBackup, source, &data)).await;
        let pieces = crate::backup::stream(self.0.store.clone());
        Ok(Response::new(pieces.map_ok(|data| v1::BackupResponse { data }).map_err(Status::from).boxed()))
    }
}
