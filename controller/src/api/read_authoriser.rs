//! Holds what a user reads to that user's limits.

use std::collections::HashMap;
use std::sync::Arc;

use leasehand_model::rights::Rights;
use leasehand_model::{Event, RunId};
use tonic::{Code, Status};

use super::auth::Caller;
use super::{Api, refused};
use crate::node::Node;

/// How many decisions on runs are remembered while the log is read.
const REMEMBERED: usize = 4_096;

/// Decides which runs and events one user may read, for the length of one call.
pub struct ReadAuthoriser {
    node: Arc<Node>,
    rights: Arc<Rights>,
    runs: HashMap<RunId, bool>,
}

impl Api {
    pub(super) fn authoriser(&self, caller: &Caller) -> ReadAuthoriser {
        ReadAuthoriser { node: self.0.clone(), rights: caller.rights.clone(), runs: HashMap::new() }
    }

    /// The run that the caller means, if the caller may deal with it.
    pub(super) async fn open_run(&self, text: &str, caller: &Caller) -> Result<RunId, Status> {
        let id = self.0.resolve(text, &caller.name).await?;
        self.authoriser(caller).check(id).await.map(|()| id)
    }
}

impl ReadAuthoriser {
    pub async fn check(&self, id: RunId) -> Result<(), Status> {
        let (rights, node) = (&self.rights, &self.node);
        if !rights.is_limited()
            || rights.covers(&node.outline(id).await?.0, |host| node.directory.reaches(rights, host))
        {
            return Ok(());
        }
        Err(refused(rights.denied(format_args!("may not deal with run {id}, which uses other hosts or accounts"))))
    }

    pub async fn may_read_run(&mut self, id: RunId) -> Result<bool, Status> {
        if !self.rights.is_limited() {
            return Ok(true);
        }
        if let Some(seen) = self.runs.get(&id) {
            return Ok(*seen);
        }
        let seen = match self.check(id).await {
            Err(status) if matches!(status.code(), Code::PermissionDenied | Code::NotFound) => false,
            checked => checked.map(|()| true)?,
        };
        if self.runs.len() >= REMEMBERED {
            self.runs.clear();
        }
        self.runs.insert(id, seen);
        Ok(seen)
    }

    /// A job's event holds the end of its output, so it goes by the whole run.
    pub async fn may_read_event(&mut self, event: &Event) -> Result<bool, Status> {
        match event.run_id() {
            Some(run) => self.may_read_run(run).await,
            None => Ok(self.rights.hears(event, |host| self.node.directory.reaches(&self.rights, host))),
        }
    }
}
