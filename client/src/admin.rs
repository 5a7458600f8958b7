//! Manages hosts, join tokens, schedules and the cluster.

use leasehand_proto::{Wire, v1};
use leasehand_types::limits::MAX_RUN_BYTES;
use prost::Message;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::error::{decode, is_transient};
use crate::retry::{Effect, Failed, check_size, describe, in_doubt};
use crate::retry_budget::RetryBudget;
use crate::runs::request_id;
use crate::stubs::{self, rpc};
use crate::{
    Change, Client, Error, Host, HostChange, HostName, Result, Schedule, ScheduleStatus, Status, Submitted, Token,
    TokenSpec,
};

impl Client {
    /// The hosts that a target matches, by name. An empty target lists all, even if there are none.
    pub async fn hosts(&self, target: &str) -> Result<Vec<Host>> {
        let request = v1::ListHostsRequest { target: target.into() };
        let pages = self.session.pages(request, rpc!(fleet.list_hosts)).await?;
        pages.into_iter().flat_map(|page| page.hosts).map(decode).collect()
    }

    /// Changes the hosts that a target matches, and returns their names.
    ///
    /// No names come back from a removal whose first answer was lost in a failover.
    pub async fn change_hosts(&self, target: &str, change: HostChange) -> Result<Vec<HostName>> {
        let removal = change == HostChange::Remove;
        let request = v1::ChangeHostsRequest { target: target.into(), change: change.to_wire() };
        let answer = self.session.unary(Effect::Change, request, rpc!(fleet.change_hosts)).await;
        decode(settle(answer, removal)?.hosts)
    }

    /// Makes a join token. The text is what an agent joins with, and cannot be had again.
    pub async fn create_token(&self, spec: TokenSpec) -> Result<(Token, String)> {
        // A repeat can leave a spare token behind. Nobody knows its secret, and it expires.
        let request = v1::CreateTokenRequest { spec: spec.to_wire() };
        let answer = self.session.unary(Effect::Change, request, rpc!(tokens.create_token)).await?;
        Ok((decode(answer.token)?, answer.text))
    }

    /// The join tokens that have not expired.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        decode(self.session.unary(Effect::None, v1::ListTokensRequest {}, rpc!(tokens.list_tokens)).await?.tokens)
    }

    /// Ends a join token. Hosts that joined with it stay.
    pub async fn revoke_token(&self, id: &str) -> Result<()> {
        let request = v1::RevokeTokenRequest { id: id.into() };
        settle(self.session.unary(Effect::Change, request, rpc!(tokens.revoke_token)).await, true).map(drop)
    }

    /// Adds a schedule, or replaces the one of that name.
    pub async fn put_schedule(&self, schedule: Schedule) -> Result<ScheduleStatus> {
        self.send_schedule(schedule, Effect::Change).await
    }

    /// Checks a schedule and says when it would tick. Nothing is added.
    pub async fn plan_schedule(&self, schedule: Schedule) -> Result<ScheduleStatus> {
        self.send_schedule(schedule, Effect::None).await
    }

    /// Every schedule, by name.
    pub async fn schedules(&self) -> Result<Vec<ScheduleStatus>> {
        decode(self.session.pages(v1::ListSchedulesRequest::default(), rpc!(schedules.list_schedules)).await?)
    }

    /// One schedule.
    pub async fn schedule(&self, name: &str) -> Result<ScheduleStatus> {
        if name.is_empty() {
            return Err(Error::Invalid("a schedule's name cannot be empty".into()));
        }
        let request = v1::ListSchedulesRequest { name: name.into() };
        let mut found = self.session.pages(request, rpc!(schedules.list_schedules)).await?;
        decode(found.pop().ok_or_else(|| Error::malformed("it holds no schedule"))?)
    }

    /// Pauses, resumes or removes a schedule.
    pub async fn change_schedule(&self, name: &str, change: Change) -> Result<()> {
        let request = v1::ChangeScheduleRequest { name: name.into(), change: change.to_wire() };
        let answer = self.session.unary(Effect::Change, request, rpc!(schedules.change_schedule)).await;
        settle(answer, change == Change::Remove).map(drop)
    }

    /// Starts a run of a schedule now, even if it is paused, and leaves its ticks as they are.
    ///
    /// It is an [`Error::Conflict`] if the schedule's [`overlap`](Schedule::overlap) would skip a tick.
    pub async fn run_schedule(&self, name: &str) -> Result<Submitted> {
        let request = v1::RunScheduleRequest { name: name.into(), request_id: request_id() };
        let answer = self.session.unary(Effect::Change, request, rpc!(schedules.run_schedule)).await?;
        Ok(Submitted { run: decode(answer.run)?, existing: false })
    }

    /// The controllers, the leader and the store's health. This works without a leader.
    pub async fn status(&self) -> Result<Status> {
        decode(self.session.unary(Effect::None, v1::GetStatusRequest {}, rpc!(cluster.get_status)).await?)
    }

    /// Writes a backup of the store, and returns its size in bytes.
    ///
    /// A backup is one snapshot, so it cannot be resumed: after an error, discard what was written.
    pub async fn backup(&self, out: &mut (impl AsyncWrite + Unpin)) -> Result<u64> {
        let session = &self.session;
        let open = |channel| async move {
            let mut response = session.with_timeout(stubs::cluster(channel).backup(v1::BackupRequest {})).await?;
            let first = session.with_timeout(response.get_mut().message()).await?;
            Ok(response.map(|rest| (first, rest)))
        };
        let mut budget = RetryBudget::from_now(session.patience.calls);
        let ((mut piece, mut rest), connection) = session.call_with_retries(Effect::None, &mut budget, open).await?;
        let unwritable = |cause| Error::io("write the backup", cause);
        let mut size = 0;
        while let Some(v1::BackupResponse { data }) = piece {
            out.write_all(&data).await.map_err(unwritable)?;
            size += data.len() as u64;
            piece = session.with_timeout(rest.message()).await.map_err(|status| {
                if !is_transient(&status) {
                    return Error::refusal(&status);
                }
                Error::Disconnected(format!("the backup broke off ({}); take it again", describe(&connection, &status)))
            })?;
        }
        out.flush().await.map_err(unwritable)?;
        Ok(size)
    }

    async fn send_schedule(&self, schedule: Schedule, effect: Effect) -> Result<ScheduleStatus> {
        self.require([schedule.required_features(), schedule.workflow.template_features()].concat(), effect).await?;
        let (plan, features) = (effect == Effect::None, crate::features::known());
        let request = v1::PutScheduleRequest { schedule: schedule.to_wire(), plan, features };
        check_size("schedule", request.encoded_len(), MAX_RUN_BYTES)?;
        decode(self.session.unary(effect, request, rpc!(schedules.put_schedule)).await?)
    }
}

/// Reads the answer to a change that has no request id, whose repeat can be refused because the first try worked.
pub(crate) fn settle<A: Default>(answer: Result<A, Failed>, removal: bool) -> Result<A> {
    match answer {
        Err(Failed { error: Error::NotFound(_), repeated: true }) if removal => Ok(A::default()),
        Err(Failed { error, repeated: true }) => Err(in_doubt(&format!("its repeat was refused: {error}"))),
        answer => Ok(answer?),
    }
}
