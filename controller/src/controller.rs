//! Starts a controller's parts, and stops them in order.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use leasehand_transport::{Backoff, Credentials, files, parse_address};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::archive::Archive;
use crate::blobs::Blobs;
use crate::cache::SharedReads;
use crate::cluster::{self, Peers};
use crate::disk::Disks;
use crate::gateway::HostRuntime;
use crate::marker::{self, MarkerError};
use crate::metrics::{self, Meters};
use crate::node::{Node, RECENT_RUNS};
use crate::pki::{self, Authority, Listener, TlsHandle};
use crate::store::Store;
use crate::upkeep::Eviction;
use crate::webhook::Webhook;
use crate::{Settings, api, gateway, reading};

/// How long a stopping controller tries to give up its lease, before leaving it to expire.
const RESIGN_WITHIN: Duration = Duration::from_secs(2);
const STORE_RECORDINGS_WITHIN: Duration = Duration::from_secs(5);

/// Writes a new cluster's CA, and an admin profile in `dir/admin`. `sans` are further names for its certificates.
pub fn init(dir: &Path, sans: &[String]) -> Result<()> {
    Ok(pki::init(dir, sans)?)
}

/// A running controller.
pub struct Controller {
    node: Arc<Node>,
    /// If one of these ends, the controller cannot go on.
    loops: JoinSet<Result<()>>,
    _host_runtime: HostRuntime,
}

impl Controller {
    /// Binds the address, joins the cluster and begins to serve. It waits for a store that is not yet reachable.
    pub async fn start(settings: Settings) -> Result<Controller> {
        settings.check()?;
        let authority = Authority::open(&settings.dir)?;
        let advertise = settings.advertise.as_deref().map(parse_address).transpose()?;
        let credentials = own_credentials(&authority, advertise.as_deref())?;
        let listener = Listener::bind(&settings.listen, &credentials)?;
        pki::point_admin_profile(&settings.dir, listener.local_addr());
        for warning in settings.secret_files().iter().filter_map(|path| files::exposure(path)) {
            warn!("{warning}");
        }
        let webhook = settings.webhook.as_ref().map(|webhook| Webhook::bind(webhook, listener.handle())).transpose()?;
        let meters = Meters::new(&settings, &credentials);
        // Probes are answered while the store is awaited, or a supervisor would take that wait for a hang.
        let (mut loops, joined) = (JoinSet::new(), Arc::new(OnceLock::new()));
        if let Some(address) = &settings.metrics {
            loops.spawn(metrics::Server::bind(address, meters.clone(), joined.clone())?.serve());
        }
        let blobs = settings.open_blobs()?;
        let disks = Disks::new(&settings, &blobs);
        // Even opening the store can need room. But blobs that are not this cluster's must be left alone.
        let mut eviction = Eviction::new(blobs.clone(), disks.clone());
        if blobs.directory().is_some() && matches!(marker::of_blobs(&blobs, authority.cluster_id()).await, Ok(Some(_)))
        {
            eviction.check().await;
        }
        let store = settings.open_store().await?;
        let (_host_runtime, host_runtime) =
            HostRuntime::start().context("cannot start the threads that serve hosts")?;
        let node = Arc::new(Node {
            address: advertise.unwrap_or_else(|| reachable(listener.local_addr())),
            generation: join(&*store, &blobs, &authority, settings.etcd.is_some()).await?,
            archive: Archive::new(blobs.clone()),
            members: watch::Sender::default(),
            registration: watch::Sender::default(),
            leading: watch::Sender::default(),
            directory: Default::default(),
            peers: Peers::new(&credentials)?,
            reachability: Default::default(),
            output_quotas: Default::default(),
            pipelines: Default::default(),
            output_memory: Default::default(),
            readers: Default::default(),
            stall_limits: Default::default(),
            sessions: Default::default(),
            manifests: Default::default(),
            recent_runs: SharedReads::new(RECENT_RUNS),
            saves: Default::default(),
            log: Default::default(),
            emit_limiter: Default::default(),
            denial_limiter: Default::default(),
            rendezvous: Default::default(),
            verifier: Default::default(),
            stopping: Default::default(),
            recorders: Default::default(),
            host_runtime,
            meters,
            settings,
            authority,
            store,
            blobs,
            disks,
        });
        info!(address = node.address, "listening on {}", listener.local_addr());
        _ = joined.set(node.clone());
        loops.spawn(renew_certificate(node.clone(), listener.handle(), credentials));
        loops.spawn(api::serve(node.clone(), listener));
        loops.spawn(cluster::watch_members(node.clone()));
        loops.spawn(cluster::watch_directory(node.clone()));
        loops.spawn(cluster::stay_registered(node.clone()));
        loops.spawn(cluster::stay_connected(node.clone()));
        loops.spawn_on(gateway::watch_silence(node.clone()), &node.host_runtime);
        loops.spawn(gateway::stay_linked(node.clone()));
        loops.spawn(reading::watch_log(node.clone()));
        loops.spawn(eviction.run());
        if let Some(webhook) = webhook {
            loops.spawn(webhook.serve(node.clone()));
        }
        Ok(Controller { node, loops, _host_runtime })
    }

    /// Where others reach it.
    pub fn address(&self) -> &str {
        &self.node.address
    }

    /// Serves until `shutdown`, then hands over at once.
    pub async fn run(mut self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let ended = tokio::select! {
            () = shutdown => Ok(()),
            Some(ended) = self.loops.join_next() => ended.map_err(Into::into).flatten().and(Err(anyhow!("a task ended"))),
        };
        // Nothing may be acknowledged or decided once the lease is given up.
        self.loops.shutdown().await;
        self.node.sessions.handle_unregistered();
        self.node.stopping.cancel();
        let registered = self.node.registration.borrow().registered;
        if let Some(registered) = registered {
            _ = timeout(RESIGN_WITHIN, self.node.store.revoke(registered.lease)).await;
        }
        self.node.recorders.close();
        _ = timeout(STORE_RECORDINGS_WITHIN, self.node.recorders.wait()).await;
        info!("stopped");
        ended
    }
}

async fn join(store: &(dyn Store + 'static), blobs: &Blobs, authority: &Authority, etcd: bool) -> Result<u64> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
    loop {
        let joined = async {
            if let Some(lacking) = store.check_rights().await? {
                warn!("{lacking}");
            }
            marker::join(store, blobs, authority.cluster_id(), etcd).await
        };
        match joined.await {
            Ok(generation) => return Ok(generation),
            Err(MarkerError::Refused(why)) => bail!(why),
            Err(MarkerError::Unavailable(why)) => warn!("waiting to join: {why}"),
        }
        sleep(backoff.next_delay()).await;
    }
}

async fn renew_certificate(node: Arc<Node>, tls: TlsHandle, mut credentials: Credentials) -> Result<()> {
    loop {
        // Certificates go by the wall clock, which may step, so no one long sleep will do.
        sleep(Duration::from_secs(60)).await;
        let now = SystemTime::now();
        if credentials.renewal_due(now) || !credentials.validity().contains(&now) {
            credentials =
                own_credentials(&node.authority, node.settings.advertise.as_ref().map(|_| node.address.as_str()))?;
            tls.replace(&credentials)?;
            node.peers.replace(&credentials)?;
            node.meters.handle_renewed(&credentials);
        }
    }
}

fn own_credentials(authority: &Authority, advertise: Option<&str>) -> Result<Credentials> {
    let host = advertise.and_then(|address| address.rsplit_once(':')).map(|(host, _)| host.trim_matches(['[', ']']));
    Ok(authority.own_credentials(&Vec::from_iter(host.map(str::to_owned)))?)
}

/// A wildcard address cannot be dialled, so the machine's name stands in for it.
fn reachable(bound: SocketAddr) -> String {
    if bound.ip().is_unspecified() {
        format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), bound.port())
    } else {
        bound.to_string()
    }
}
