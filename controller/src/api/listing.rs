//! Lists the runs that a filter picks, from the leader and the archive together.

use std::time::Duration;

use leasehand_model::{Run, RunFilter, RunId, Timestamp};
use leasehand_proto::{Wire, v1};
use tonic::Status;

use super::auth::Caller;
use super::read_authoriser::ReadAuthoriser;
use super::response_sink::{ResponseSink, Streamed};
use super::{Answer, Api, SLICE};

const DEFAULT_LIMIT: u32 = 50;
const MAX_LIMIT: u32 = 1_000_000;
/// A listing looks past this many runs that turn out not to match, or to be closed to its caller, and no further.
const MAX_PASSED_OVER: usize = 20_000;
/// Matching takes up to the product of the pattern's length and the name's.
const MAX_NAME_PATTERN_BYTES: usize = 256;
/// This is below the shortest time for which the SDK waits for a page.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// An id above that of every run.
pub(super) fn after_all_runs() -> RunId {
    RunId::new(u64::MAX, u32::MAX)
}

impl Api {
    pub(super) fn list_runs_for(
        &self,
        caller: &Caller,
        v1::ListRunsRequest { filter, limit }: v1::ListRunsRequest,
    ) -> Answer<Streamed<v1::ListRunsResponse>> {
        if limit > MAX_LIMIT {
            return Err(Status::invalid_argument(format!("a listing may have {MAX_LIMIT} runs")));
        }
        let (filter, limit) = (checked_filter(filter)?, if limit == 0 { DEFAULT_LIMIT } else { limit } as usize);
        let (api, caller) = (self.clone(), caller.clone());
        self.stream(|sink| async move {
            let cut_short_at = tokio::select! {
                sent = api.send_runs(&filter, limit, &caller, &sink) => sent?,
                gone = send_heartbeats(&sink) => return Err(gone),
            };
            let end = Some(v1::ListingEnd { cut_short_at_ms: cut_short_at.to_wire() });
            sink.send(v1::ListRunsResponse { runs: Vec::new(), end }).await
        })
    }

    /// Sends up to `left` runs. If the search is cut short, it returns how far back it came.
    async fn send_runs(
        &self,
        filter: &RunFilter,
        mut left: usize,
        caller: &Caller,
        sink: &ResponseSink<v1::ListRunsResponse>,
    ) -> Result<Option<Timestamp>, Status> {
        let passes_over = caller.rights.is_limited() || filter.host.is_some() || !filter.name.is_empty();
        let (mut authoriser, mut before, mut passed_over) = (self.authoriser(caller), after_all_runs(), 0);
        loop {
            let wanted = if passes_over { SLICE } else { left.min(SLICE) };
            let (page, mut runs) = (self.page_of_runs(filter, before, wanted).await?, Vec::new());
            let (ended, reached) = (page.len() < wanted, page.last().map(|run| run.submitted_at));
            for run in page {
                before = run.id;
                if runs.len() == left {
                    break;
                } else if self.is_listed(&run, filter, &mut authoriser).await? {
                    runs.push(run);
                } else {
                    passed_over += 1;
                }
            }
            left -= runs.len();
            sink.send_pages(runs.to_wire(), |runs| v1::ListRunsResponse { runs, end: None }).await?;
            if ended || left == 0 {
                return Ok(None);
            } else if passed_over >= MAX_PASSED_OVER {
                return Ok(reached);
            }
        }
    }

    /// The newest runs below `before` that may match. Their names and hosts are left for the caller to check.
    pub(super) async fn page_of_runs(
        &self,
        filter: &RunFilter,
        before: RunId,
        limit: usize,
    ) -> Result<Vec<Run>, Status> {
        let coarse = without_name(filter);
        let mut runs = self.leader()?.read(move |view| view.runs(&coarse, before, limit)).await?;
        let is_full = runs.len() == limit;
        // The archive can add nothing between runs whose numbers are consecutive.
        let unbroken = is_full
            && runs.windows(2).all(|pair| pair[0].id.number() == pair[1].id.number() + 1)
            && runs[0].id.number() >= before.number().saturating_sub(1).min(self.0.head().await?.run);
        if !unbroken {
            let lowest = runs.last().filter(|_| is_full).map(|run| run.id).unwrap_or_default();
            runs.extend(self.0.archive.runs(filter, lowest..before, limit).await?);
            runs.sort_by_key(|run| std::cmp::Reverse(run.id));
            runs.dedup_by_key(|run| run.id);
            runs.truncate(limit);
        }
        Ok(runs)
    }

    async fn is_listed(&self, run: &Run, filter: &RunFilter, authoriser: &mut ReadAuthoriser) -> Result<bool, Status> {
        if !filter.matches(run) {
            return Ok(false);
        }
        // The leader has checked the hosts of a live run. Of one that has ended it keeps only the summary.
        if let Some(host) = filter.host.as_ref().filter(|_| run.state.is_final())
            && !self.0.has_host(run.id, host).await?
        {
            return Ok(false);
        }
        authoriser.may_read_run(run.id).await
    }
}

/// A search may find nothing for a long time, and a client that hears nothing gives it up and starts it again. So it is
/// sent empty pages, until it has gone.
async fn send_heartbeats(sink: &ResponseSink<v1::ListRunsResponse>) -> Status {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        if let Err(gone) = sink.send(v1::ListRunsResponse::default()).await {
            return gone;
        }
    }
}

pub(super) fn checked_filter(filter: Option<v1::RunFilter>) -> Result<RunFilter, Status> {
    let filter = RunFilter::from_wire(filter)?;
    if filter.name.len() > MAX_NAME_PATTERN_BYTES {
        return Err(Status::invalid_argument(format!("a pattern of names may have {MAX_NAME_PATTERN_BYTES} bytes")));
    }
    Ok(filter)
}

/// The filter to put to the leader. That goes through all its runs without a break, and a costly pattern would hold up
/// every lease and deadline for as long.
pub(super) fn without_name(filter: &RunFilter) -> RunFilter {
    let mut coarse = filter.clone();
    coarse.name.clear();
    coarse
}
