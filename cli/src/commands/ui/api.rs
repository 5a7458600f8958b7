//! The JSON that the page asks for. Every answer comes through the SDK, so the caller's rights bind it.
//!
//! It is private to the page, which comes in the same binary.

use std::sync::Arc;

use leasehand_client::{Client, Host, HostName, Identity, Rerun, RunFilter, RunId, Timestamp};
use leasehand_model::rights::Rights;
use serde_json::{Value, json};

use super::reply::no_such_page;
use super::runs::Jobs;
use super::{approvals, audit, events, output, runbooks};
use crate::commands::notifier;
use crate::exit::{Failure, Kind};
use crate::json;
use crate::query::Query;

const MAX_RUNS: u32 = 5_000;

pub struct Api {
    pub client: Client,
    /// As it was at the start. It only decides what the page offers.
    identity: Option<Identity>,
    jobs: Arc<Jobs>,
}

impl Api {
    pub fn new(client: Client, identity: Option<Identity>, jobs: Arc<Jobs>) -> Api {
        Api { client, identity, jobs }
    }

    pub async fn read(&self, name: &str, query: &Query) -> Result<Value, Failure> {
        let client = &self.client;
        Ok(match name {
            "me" => json!({
                "user": client.user_name(), "version": env!("CARGO_PKG_VERSION"),
                "rights": self.identity.as_ref().map(json::identity),
                "limited": self.identity.as_ref().is_some_and(|identity| Rights::of(&identity.user).is_limited()),
            }),
            "status" => json::status(&client.status().await?),
            "hosts" => client.hosts(query.text("target")).await?.iter().map(brief_host).collect(),
            "host" => {
                let name: HostName = query.required("name")?;
                let missing = || Failure::new(Kind::NotFound, format_args!("there is no host {name}"));
                json::host(client.hosts(name.as_str()).await?.iter().find(|it| it.name == name).ok_or_else(missing)?)
            }
            "runs" => {
                let limit = query.optional::<u32>("limit")?.unwrap_or(0).min(MAX_RUNS);
                client.runs(filter(query)?, limit).await?.iter().map(json::run).collect()
            }
            "run" => json::run(&client.run(query.text("run")).await?),
            "why" => client.why(query.text("run")).await?.1.iter().map(json::explanation).collect(),
            "grid" => self.jobs.grid(client, query).await?,
            "job" => self.jobs.job(client, query).await?,
            "output" => output::read(client, query).await?,
            "results" => output::results(client, query).await?,
            "locks" => client.locks().await?.iter().map(json::lock).collect(),
            "schedules" => client.schedules().await?.iter().map(json::schedule).collect(),
            "rules" => client.rules().await?.iter().map(json::rule).collect(),
            "events" => events::page(client, query).await?,
            "undo" => {
                let workflow = client.workflow(query.text("run")).await?;
                let stages = workflow.stages.iter().filter(|stage| !stage.rollback.is_empty()).map(|stage| &stage.id);
                json!({"steps": !workflow.rollback.is_empty(), "stages": Vec::from_iter(stages)})
            }
            "recording" => output::recording(client, query).await?,
            "runbooks" => runbooks::catalogue(client).await?,
            "runbook" => runbooks::form(client, query).await?,
            "host-names" => runbooks::host_names(client, query).await?,
            "approvals" => approvals::inbox(client).await?,
            "review" => approvals::review(client, query).await?,
            "notifiers" => client.notifiers().await?.iter().map(notifier::status_json).collect(),
            "audit" => audit::page(client, query).await?,
            "audit-entry" => audit::entry(client, query).await?,
            _ => return Err(no_such_page()),
        })
    }

    pub async fn change(&self, name: &str, query: &Query, body: &[u8]) -> Result<Value, Failure> {
        // Only a whole id will do: `last` may have come to mean another run than the one that was confirmed.
        let run = || query.required::<RunId>("run").map(|run| run.to_string());
        Ok(match name {
            "cancel" => json!({"cancelled": self.client.cancel(&run()?).await?.count}),
            "cancel-after-batch" => json!({"cancelled": self.client.cancel_after_batch(&run()?).await?.count}),
            "retry" => json!({"run": self.client.retry(&run()?).await?.run}),
            "pause" => json!({"run": self.client.pause(&run()?).await?}),
            "resume" => json!({"run": self.client.resume(&run()?).await?}),
            "rollback" => {
                let (submitted, warnings) = self.client.rerun(Rerun::rollback(run()?, &[])).await?;
                json!({"run": submitted.run, "warnings": warnings})
            }
            "plan" => runbooks::plan(&self.client, body).await?,
            "start" => runbooks::start(&self.client, query, body).await?,
            "approve" => approvals::approve(&self.client, &run()?, query).await?,
            "reject" => json!({"run": self.client.reject(&run()?, query.text("reason")).await?.id}),
            _ => return Err(no_such_page()),
        })
    }
}

/// A host without its facts, which are most of a large fleet's bytes.
fn brief_host(host: &Host) -> Value {
    json!({
        "name": host.name, "state": host.state, "labels": host.labels, "os": host.facts.get("os"), "via": host.via,
        "slots": host.slots, "running": host.running, "since": host.since, "conflict": !host.conflict.is_empty(),
        "warnings": crate::words::host_warnings(host),
    })
}

fn filter(query: &Query) -> Result<RunFilter, Failure> {
    let mut filter = RunFilter::default();
    filter.states = query.optional("state")?.into_iter().collect();
    filter.user = query.text("user").into();
    filter.schedule = query.text("schedule").into();
    filter.rule = query.text("rule").into();
    filter.host = query.optional("host")?;
    filter.parent = query.optional("parent")?;
    filter.since = query.optional("since")?.map(Timestamp);
    Ok(filter)
}
