//! The `Fleet`, `Tokens`, `Schedules` and `Cluster` services.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use leasehand_model::{Change, EventKind, HostChange, Schedule, TokenSpec};
use leasehand_proto::Wire;
use leasehand_proto::v1::cluster_server::Cluster;
use leasehand_proto::v1::fleet_server::Fleet;
use leasehand_proto::v1::schedules_server::Schedules;
use leasehand_proto::v1::{self, tokens_server::Tokens};
use leasehand_transport::JoinToken;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::guard::Caller;
use super::outlet::Streamed;
use super::runs::SLICE;
use super::{Api, refused};
use crate::store::Health;

/// `status` is for when things are broken, so it waits for nothing longer than this.
const PROBE_WITHIN: Duration = Duration::from_secs(2);

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Fleet for Api {
    type ListHostsStream = Streamed<v1::ListHostsResponse>;

    async fn list_hosts(&self, request: Request<v1::ListHostsRequest>) -> Answer<Self::ListHostsStream> {
        let (leader, rights) = (self.leader()?, Caller::of(&request)?.rights);
        let names = leader
            .call(move |leader| leader.select_for(&request.into_inner().target, &rights))
            .await?
            .map_err(refused)?;
        self.stream(|outlet| async move {
            for slice in names.chunks(SLICE).map(<[_]>::to_vec) {
                let hosts = leader.call(move |leader| leader.hosts(&slice)).await?;
                outlet.send_pages(hosts.to_wire(), |hosts| v1::ListHostsResponse { hosts }).await?;
            }
            Ok(())
        })
    }

    async fn change_hosts(&self, request: Request<v1::ChangeHostsRequest>) -> Answer<v1::ChangeHostsResponse> {
        let user = Caller::of(&request)?.name;
        let v1::ChangeHostsRequest { target, change } = request.into_inner();
        let change = HostChange::from_wire(change)?;
        if target.trim().is_empty() {
            return Err(Status::invalid_argument("the target is empty; write `all` for every host"));
        }
        let changed = self
            .leader()?
            .call(move |leader| {
                let names = leader.select(&target)?;
                leader.change_hosts(&names, &change, &user)
            })
            .await?;
        Ok(Response::new(v1::ChangeHostsResponse { hosts: changed.map_err(refused)?.to_wire() }))
    }
}

#[tonic::async_trait]
impl Tokens for Api {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Answer<v1::CreateTokenResponse> {
        let user = Caller::of(&request)?.name;
        let spec = TokenSpec::from_wire(request.into_inner().spec)?;
        let join = JoinToken::generate(self.0.authority.ca_fingerprint());
        let (id, hash) = (join.id.clone(), join.secret_hash());
        let token =
            self.leader()?.call(move |leader| leader.create_token(id, hash, spec, &user)).await?.map_err(refused)?;
        Ok(Response::new(v1::CreateTokenResponse { token: token.to_wire(), text: join.to_string() }))
    }

    async fn list_tokens(&self, _: Request<v1::ListTokensRequest>) -> Answer<v1::ListTokensResponse> {
        Ok(Response::new(v1::ListTokensResponse {
            tokens: self.leader()?.call(|leader| leader.tokens()).await?.to_wire(),
        }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Answer<v1::RevokeTokenResponse> {
        let (user, text) = (Caller::of(&request)?.name, request.into_inner().id);
        // Whoever revokes a leaked token has the whole of it at hand.
        let id = text.parse::<JoinToken>().map_or_else(|_| text.trim().to_owned(), |token| token.id);
        self.leader()?.call(move |leader| leader.revoke_token(&id, &user)).await?.map_err(refused)?;
        Ok(Response::new(v1::RevokeTokenResponse {}))
    }
}

#[tonic::async_trait]
impl Schedules for Api {
    type ListSchedulesStream = Streamed<v1::ScheduleStatus>;

    async fn put_schedule(&self, request: Request<v1::PutScheduleRequest>) -> Answer<v1::ScheduleStatus> {
        let user = Caller::of(&request)?.name;
        let v1::PutScheduleRequest { schedule, plan } = request.into_inner();
        let schedule = Schedule::from_wire(schedule)?;
        if !plan {
            self.check_uploads(&schedule.workflow).await?;
        }
        let status = self.leader()?.call(move |leader| leader.put_schedule(schedule, &user, plan)).await?;
        Ok(Response::new(status.map_err(refused)?.to_wire()))
    }

    async fn list_schedules(&self, request: Request<v1::ListSchedulesRequest>) -> Answer<Self::ListSchedulesStream> {
        let rights = Caller::of(&request)?.rights;
        let (leader, only) = (self.leader()?, request.into_inner().name);
        let names = if only.is_empty() {
            leader.call(|leader| leader.schedule_names()).await?
        } else {
            // A denial inside the stream would miss the audit trail.
            let named = only.clone();
            if let Ok(status) = leader.call(move |leader| leader.schedule(&named)).await? {
                rights.check_author("schedule", &only, &status.author).map_err(refused)?;
            }
            vec![only.clone()]
        };
        self.stream(|outlet| async move {
            for name in names {
                match leader.call(move |leader| leader.schedule(&name)).await? {
                    Ok(status) if rights.manages(&status.author) => outlet.send(status.to_wire()).await?,
                    _ if only.is_empty() => {}
                    Ok(status) => rights.check_author("schedule", &only, &status.author).map_err(refused)?,
                    Err(missing) => return Err(refused(missing)),
                }
            }
            Ok(())
        })
    }

    async fn change_schedule(&self, request: Request<v1::ChangeScheduleRequest>) -> Answer<v1::ChangeScheduleResponse> {
        let user = Caller::of(&request)?.name;
        let v1::ChangeScheduleRequest { name, change } = request.into_inner();
        let change = Change::from_wire(change)?;
        self.leader()?.call(move |leader| leader.change_schedule(&name, change, &user)).await?.map_err(refused)?;
        Ok(Response::new(v1::ChangeScheduleResponse {}))
    }
}

#[tonic::async_trait]
impl Cluster for Api {
    type BackupStream = Streamed<v1::BackupResponse>;

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Answer<v1::GetStatusResponse> {
        let node = &self.0;
        let (health, blobs) = tokio::join!(
            timeout(PROBE_WITHIN, node.store.health()),
            timeout(PROBE_WITHIN, crate::marker::problem(&node.blobs, node.authority.cluster_id(), node.generation))
        );
        let blobs_problem = match blobs {
            Ok(problem) => problem.unwrap_or_default(),
            Err(_) => "the blob store does not answer".to_owned(),
        };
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
        let mut problems: Vec<_> = alarms.into_iter().chain(members.halted).collect();
        let healthy =
            problems.is_empty() && node.standing.borrow().in_touch && stores.iter().any(|member| member.healthy);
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
            leader: members.leader.as_ref().is_some_and(|seat| seat.id == id),
            address: member.address,
            version: member.version,
            since_ms: member.since_ms,
        };
        let mut controllers: Vec<_> = members.controllers.into_iter().map(controller).collect();
        controllers.sort_by(|one, other| one.address.cmp(&other.address));
        let (hosts, hosts_online) = node.directory.count_hosts();
        Ok(Response::new(v1::GetStatusResponse { controllers, store: Some(store), blobs_problem, hosts, hosts_online }))
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Answer<Self::BackupStream> {
        // A backup is most needed when nobody leads, so the log on stderr may have to stand for the event.
        let (source, data) = (Caller::of(&request)?.source(), serde_json::json!({}));
        tracing::info!("{source} takes a backup");
        _ = timeout(PROBE_WITHIN, super::audit::record(&self.0, EventKind::AuditBackup, source, &data)).await;
        let pieces = crate::backup::stream(self.0.store.clone());
        Ok(Response::new(pieces.map_ok(|data| v1::BackupResponse { data }).map_err(Status::from).boxed()))
    }
}
