//! Asks every member how it is, and wins back space.

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client, StatusResponse};

use super::fault::Fault;
use super::members::{Member, Members, Repeat, within};
use super::{MAINTENANCE_TIMEOUT, READ_TIMEOUT, WRITE_TIMEOUT};
use crate::store::{Health, MemberHealth, Result, StoreError};

/// Fails only if no member answers.
pub(super) async fn health(members: &Members) -> Result<Health> {
    let statuses = futures::future::join_all(members.all.iter().map(status)).await;
    let answers: Vec<_> = statuses.iter().flatten().collect();
    if answers.is_empty() {
        return Err(StoreError::Unavailable(
            statuses.into_iter().filter_map(|s| s.err()).collect::<Vec<_>>().join("; "),
        ));
    }
    let largest =
        |bytes: fn(&StatusResponse) -> i64| answers.iter().map(|s| bytes(s).unsigned_abs()).max().unwrap_or(0);
    let raised = |alarm: &&str| answers.iter().flat_map(|status| status.errors()).any(|error| error.contains(alarm));
    let describe = |(member, status): (&Member, Option<&StatusResponse>)| MemberHealth {
        endpoint: member.endpoint.clone(),
        healthy: status.is_some_and(|status| status.leader() != 0),
        leader: status.is_some_and(|status| status.header().is_some_and(|own| own.member_id() == status.leader())),
        version: status.map_or("", StatusResponse::version).into(),
    };
    Ok(Health {
        kind: "etcd",
        size: largest(StatusResponse::db_size),
        used: largest(StatusResponse::raft_used_db_size),
        alarms: ["NOSPACE", "CORRUPT"].into_iter().filter(raised).map(String::from).collect(),
        members: members.all.iter().zip(statuses.iter().map(|status| status.as_ref().ok())).map(describe).collect(),
    })
}

/// A member serves nothing while it defragments, so they take turns. One that is down is skipped, and raises the alarm
/// again if it is still too large when it returns.
pub(super) async fn reclaim(members: &Members) -> Result<()> {
    for member in &members.all {
        if status(member).await.is_ok() {
            let done = within(MAINTENANCE_TIMEOUT, member.client.clone().defragment()).await;
            done.map_err(|fault| StoreError::Unavailable(describe_fault(member, fault)))?;
        }
    }
    let alarm = |action, options: Option<AlarmOptions>| {
        members.call(WRITE_TIMEOUT, Repeat::Always, move |mut client: Client| {
            let options = options.clone();
            async move { client.alarm(action, AlarmType::Nospace, options).await }
        })
    };
    for raised in alarm(AlarmAction::Get, None).await?.alarms() {
        let mut options = AlarmOptions::new();
        options.with_member(raised.member_id());
        alarm(AlarmAction::Deactivate, Some(options)).await?;
    }
    Ok(())
}

async fn status(member: &Member) -> std::result::Result<StatusResponse, String> {
    within(READ_TIMEOUT, member.probe.clone().status()).await.map_err(|fault| describe_fault(member, fault))
}

fn describe_fault(member: &Member, fault: Fault) -> String {
    match fault {
        Fault::Unsent(why) | Fault::Unknown(why) => format!("etcd at {}: {why}", member.endpoint),
        Fault::Answer(error) => format!("etcd at {}: {error}", member.endpoint),
    }
}
