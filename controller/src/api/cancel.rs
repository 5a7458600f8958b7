//! Cancels one run or all that a filter picks, and then the runs that end with those.

use std::collections::BTreeSet;

use leasehand_model::request::Cancel;
use leasehand_model::{Run, RunFilter, RunId};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, cancel_request::Which};
use tonic::Status;

use super::auth::Caller;
use super::listing::{checked_filter, without_name};
use super::submission::request_hash;
use super::{Api, SLICE, refused};
use crate::leadership::{CallError, LeaderHandle};

impl Api {
    pub(super) async fn cancel_for(
        &self,
        caller: &Caller,
        v1::CancelRequest { which, after_batch, request_id }: v1::CancelRequest,
    ) -> Result<v1::CancelResponse, Status> {
        let (runs, named) = match which {
            Some(Which::Run(run)) => {
                let id = self.run_to_stop(&run, caller).await?.id;
                (vec![id], id.to_wire())
            }
            Some(Which::Filter(filter) | Which::Search(filter)) if filter != v1::RunFilter::default() => {
                caller
                    .rights
                    .check_operator("cancel by a filter, but only a run that they started")
                    .map_err(refused)?;
                (self.live_matching(checked_filter(Some(filter))?, caller).await?, String::new())
            }
            _ => {
                return Err(Status::invalid_argument("name a run to cancel, or give a filter such as --state pending"));
            }
        };
        let request = request_hash(&caller.name, &request_id);
        let cancel = Cancel { runs, user: caller.name.clone(), after_batch, request };
        // In a task of its own, so that a client that goes does not leave a wide cancel half done.
        match tokio::spawn(cancel_with_dependants(self.leader()?, cancel)).await {
            Ok(Ok((cancelled, dependants))) => Ok(v1::CancelResponse { cancelled, run: named, dependants }),
            Ok(Err(fault @ CallError::Fault(_))) => Err(fault.into()),
            // Earlier slices may have been cancelled, so the client must not be told that the call had no effect.
            _ => Err(Status::unavailable("the leader has stepped down")),
        }
    }

    /// The run that the caller means, if they may cancel or pause it.
    pub(super) async fn run_to_stop(&self, text: &str, caller: &Caller) -> Result<Run, Status> {
        let run = self.summary(self.resolve(text, caller).await?).await?;
        // Its user can stop a run even if they are a viewer, or one of its hosts has left their fleet.
        if run.user != caller.name || !caller.rights.started(&self.0.outline(run.id).await?.0) {
            caller.rights.check_operator("cancel another user's run").map_err(refused)?;
            self.authoriser(caller).check_control(run.id).await?;
        }
        Ok(run)
    }

    /// The live runs that match and that the caller may cancel, newest first.
    async fn live_matching(&self, filter: RunFilter, caller: &Caller) -> Result<Vec<RunId>, Status> {
        let (leader, rights, coarse) = (self.leader()?, caller.rights.clone(), without_name(&filter));
        let candidates = leader.read(move |view| {
            let mut ids = view.live_matching(&coarse);
            ids.retain(|id| !rights.is_limited() || view.may_cancel(&rights, *id));
            ids
        });
        let (candidates, mut matching) = (candidates.await?, Vec::new());
        if filter.name.is_empty() {
            return Ok(candidates);
        }
        for slice in candidates.chunks(SLICE).map(<[RunId]>::to_vec) {
            let runs = leader.read(move |view| Vec::from_iter(slice.into_iter().filter_map(|id| view.run(id)))).await?;
            matching.extend(runs.iter().filter(|run| filter.matches(run)).map(|run| run.id));
        }
        Ok(matching)
    }
}

/// Returns how many of the named runs were live, and how many others.
///
/// The dependants are looked for afterwards, so that none is missed that a job submitted just before its cancel. A run
/// that has ended is asked too, since this may be the repeat of a call that got only as far as the parent.
async fn cancel_with_dependants(leader: LeaderHandle, mut cancel: Cancel) -> Result<(u64, u64), CallError> {
    let named = std::mem::take(&mut cancel.runs);
    let cancelled = cancel_in_slices(&leader, &named, &cancel).await?;
    if cancel.after_batch {
        return Ok((cancelled, 0));
    }
    let mut dependants = BTreeSet::new();
    for slice in named.chunks(SLICE).map(<[RunId]>::to_vec) {
        let found = leader.read(move |view| Vec::from_iter(slice.into_iter().flat_map(|run| view.dependants(run))));
        dependants.extend(found.await?);
    }
    // A second cancel would end a run's clean-up too.
    for run in &named {
        dependants.remove(run);
    }
    let dependants = Vec::from_iter(dependants.into_iter().rev());
    Ok((cancelled, cancel_in_slices(&leader, &dependants, &cancel).await?))
}

async fn cancel_in_slices(leader: &LeaderHandle, runs: &[RunId], cancel: &Cancel) -> Result<u64, CallError> {
    let mut cancelled = 0;
    for slice in runs.chunks(SLICE / 4) {
        cancelled += leader.serve(Cancel { runs: slice.to_vec(), ..cancel.clone() }).await?.len() as u64;
    }
    Ok(cancelled)
}
