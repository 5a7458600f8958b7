//! Holds what a user reads to that user's limits.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use leasehand_model::records::{Key, Record, RunRecord};
use leasehand_model::rights::Rights;
use leasehand_model::{Event, RunId, Workflow};
use tonic::{Code, Status};

use super::auth::Caller;
use super::{Api, refused};
use crate::node::Node;
use crate::reading::no_such_run;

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
        let id = self.resolve(text, caller).await?;
        self.authoriser(caller).check(id).await.map(|()| id)
    }

    /// The same for a run that is to be retried or followed. `last` then passes over ssh sessions, which a tool such as rsync
    /// opens without the user's noticing.
    pub(super) async fn open_submitted_run(&self, text: &str, caller: &Caller) -> Result<RunId, Status> {
        if !text.trim().eq_ignore_ascii_case("last") {
            return self.open_run(text, caller).await;
        }
        let [run, _] = self.0.last_runs(&caller.name).await?;
        let id = run.ok_or_else(|| no_last_run(caller))?;
        self.authoriser(caller).check(id).await.map(|()| id)
    }

    /// The run that the caller means by an id, a unique prefix or `last`. A whole id is taken at its word. A prefix matches
    /// no run that is closed to the caller, or its errors would spell out their ids.
    pub(super) async fn resolve(&self, text: &str, caller: &Caller) -> Result<RunId, Status> {
        let text = text.trim().to_ascii_lowercase();
        if text == "last" {
            let [run, session] = self.0.last_runs(&caller.name).await?;
            return run.max(session).ok_or_else(|| no_last_run(caller));
        }
        if let Ok(id) = text.parse() {
            return Ok(id);
        }
        let (mut authoriser, mut found) = (self.authoriser(caller), None);
        for number in self.0.numbers_with_prefix(&text).await? {
            let Some(id) = self.0.run_numbered(number).await?.filter(|id| id.to_string().starts_with(&text)) else {
                continue;
            };
            if !authoriser.may_read_run(id).await? && !caller.rights.started(&self.0.outline(id).await?.0) {
                continue;
            }
            if let Some(other) = found.replace(id) {
                let problem = format!("{text} is ambiguous: it begins {other} and {id}; give more of the id");
                return Err(Status::invalid_argument(problem));
            }
        }
        found.ok_or_else(|| no_such_run(format!("{:?}", text.chars().take(40).collect::<String>())))
    }
}

fn no_last_run(caller: &Caller) -> Status {
    Status::not_found(format!("there is no last run: {} has not submitted one", caller.name))
}

impl ReadAuthoriser {
    /// Refuses a run that the user may not read. Whoever has been asked to approve it may.
    pub async fn check(&self, id: RunId) -> Result<(), Status> {
        match self.check_control(id).await {
            Err(status)
                if status.code() == Code::PermissionDenied && self.rights.is_among(&self.node.approvers(id).await?) =>
            {
                Ok(())
            }
            checked => checked,
        }
    }

    /// Refuses a run that is beyond the user's limits, and not their own run of a runbook.
    pub async fn check_control(&self, id: RunId) -> Result<(), Status> {
        let (rights, node) = (&self.rights, &self.node);
        if !rights.is_limited() {
            return Ok(());
        }
        let (run, _) = node.outline(id).await?;
        let open = self.open_secrets(&run.workflow).await?;
        if rights.covers(&run, |host| node.directory.reaches(rights, host), |name| open.contains(name)) {
            return Ok(());
        }
        let why =
            if rights.sees_only_own_runs() { "is another user's" } else { "uses other hosts, accounts or secrets" };
        Err(refused(rights.denied(format_args!("may not deal with run {id}, which {why}"))))
    }

    /// Whether the user may read the event for which a rule started this run. Their own rule has been given it already.
    pub fn may_read_trigger(&self, run: &RunRecord) -> bool {
        let reaches = |host: &_| self.node.directory.reaches(&self.rights, host);
        run.owner() == self.rights.user || self.rights.hears_trigger(&run.workflow, reaches)
    }

    /// Those of the workflow's secrets that the user may use, up to the first that they may not.
    async fn open_secrets(&self, workflow: &Workflow) -> Result<BTreeSet<String>, Status> {
        let (mut named, mut open) = (BTreeSet::new(), BTreeSet::new());
        for step in workflow.all_steps() {
            named.extend(step.secrets.values().cloned());
        }
        for name in named {
            match self.node.record(Key::Secret(name.clone())).await? {
                Some(Record::Secret(record)) if self.rights.may_use(&record.secret) => open.insert(name),
                _ => break,
            };
        }
        Ok(open)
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
