//! Starts `dev`'s controller and agents, and stops them in the order that leaves no process behind.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use leasehand_client::{Client, Error, HostState, RunFilter, RunState, TokenSpec};
use leasehand_controller::{Controller, Settings};
use leasehand_transport::Credentials;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::agents::Agents;
use crate::commands::init::ADMIN;
use crate::exit::{Failure, Kind};

const START_LIMIT: Duration = Duration::from_secs(60);
/// For cancelled jobs to end. A supervisor that is still in its grace by then finishes the kill by itself.
const CANCEL_LIMIT: Duration = Duration::from_secs(15);
const STOP_LIMIT: Duration = Duration::from_secs(5);

pub struct Cluster {
    pub client: Client,
    pub address: String,
    dir: PathBuf,
    agents: Agents,
    controller: JoinSet<anyhow::Result<()>>,
    shutdown: oneshot::Sender<()>,
}

impl Cluster {
    pub async fn start(dir: &Path, lease: Option<Duration>) -> Result<Cluster, Failure> {
        let agents = Agents::new(leasehand_agent::daemon::raise_open_files());
        let profile = dir.join(ADMIN);
        if !profile.exists() {
            leasehand_controller::init(dir, &[]).map_err(Failure::invalid)?;
        }
        let mut settings = Settings::new(dir.to_owned());
        settings.listen = "127.0.0.1:0".to_owned();
        settings.lease = lease.unwrap_or(settings.lease);
        let started = Controller::start(settings).await.map_err(Failure::invalid)?;
        let address = started.address().to_owned();
        let (mut controller, (shutdown, stopped)) = (JoinSet::new(), oneshot::channel());
        controller.spawn(started.run(stopped.map(drop)));

        // The port is new at each start, and other terminals learn it from the profile.
        let unusable = |error| Failure::new(Kind::Profile, error);
        let mut credentials = Credentials::load(&profile).map_err(unusable)?;
        credentials.controllers = vec![address.clone()];
        credentials.save(&profile).map_err(unusable)?;
        let client = Client::builder().profile(profile).controllers([&address]).proxy("none").connect().await?;
        Ok(Cluster { client, address, dir: dir.to_owned(), agents, controller, shutdown })
    }

    /// Returns once every one of the hosts is online.
    pub async fn add_hosts(&mut self, count: u32) -> Result<(), Failure> {
        if count == 0 {
            return Ok(());
        }
        let mut spec = TokenSpec::default();
        spec.uses = Some(count);
        spec.name = "dev-*".to_owned();
        spec.replace = true;
        let (token, text) = self.client.create_token(spec).await?;
        let names: Vec<_> = (1..=count).map(|number| format!("dev-{number}")).collect();
        for name in &names {
            self.agents.spawn(&self.dir, name, &self.address, &text)?;
        }
        let mut missing = names;
        let outcome = tokio::select! {
            outcome = timeout(START_LIMIT, come_online(&self.client, &mut missing)) => outcome,
            failure = self.agents.first_exit() => return Err(failure),
        };
        outcome.map_err(|_| self.agents.failure(&missing[0], "did not come online"))??;
        match self.client.revoke_token(&token.id).await {
            Ok(()) | Err(Error::NotFound(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns only if the controller ends by itself.
    pub async fn failed(&mut self) -> Failure {
        let cause = match self.controller.join_next().await {
            Some(Ok(Err(error))) => format!("{error:#}"),
            Some(Err(error)) => error.to_string(),
            _ => "it gave no reason".to_owned(),
        };
        Failure::new(Kind::Disconnected, format_args!("the controller stopped: {cause}"))
    }

    /// Jobs outlive their agents by design, so they are ended first, unless `impatience` cuts that short.
    pub async fn stop(mut self, impatience: impl Future<Output = ()>) {
        if !self.controller.is_empty() {
            tokio::select! {
                _ = timeout(CANCEL_LIMIT, end_runs(&self.client)) => {}
                () = impatience => {}
            }
        }
        self.agents.stop(STOP_LIMIT).await;
        drop((self.client, self.shutdown));
        _ = timeout(STOP_LIMIT, self.controller.join_next()).await;
    }
}

/// Leaves in `missing` the hosts that are still awaited.
async fn come_online(client: &Client, missing: &mut Vec<String>) -> Result<(), Error> {
    // An old event proves nothing in a directory that is used again, so events only say when to look.
    let mut arrivals = client.events(0, "host/*/online", true);
    loop {
        let hosts = client.hosts("").await?;
        missing.retain(|name| !hosts.iter().any(|host| host.name.as_str() == name && host.state != HostState::Offline));
        if missing.is_empty() {
            return Ok(());
        }
        arrivals.next().await.transpose()?;
        while arrivals.next().now_or_never().flatten().transpose()?.is_some() {}
    }
}

async fn end_runs(client: &Client) -> Result<(), Error> {
    let mut live = RunFilter::default();
    live.states = vec![RunState::Pending, RunState::Running];
    // A schedule may start another run meanwhile.
    while let Some(run) = client.runs(live.clone(), 1).await?.pop() {
        client.cancel_matching(live.clone(), false).await?;
        client.wait(run.id).await?;
    }
    Ok(())
}
