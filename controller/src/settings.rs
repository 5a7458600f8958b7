//! What a controller is started with.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use leasehand_model::ControllerId;
use leasehand_model::features::{self, Feature};
use leasehand_model::leader::Config;
use leasehand_model::limits::MAX_DURATION;
use leasehand_transport::DEFAULT_PORT;

use crate::WebhookSettings;
use crate::blobs::Blobs;
use crate::store::{EmbeddedStore, EtcdSettings, EtcdStore, Store};

const STORE_FILE: &str = "store.redb";

/// A controller's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The directory that `init` made.
    pub dir: PathBuf,
    /// The address to listen on.
    pub listen: String,
    /// Where agents, clients and other controllers reach it, if not at `listen`.
    pub advertise: Option<String>,
    /// The hosts' lease, while this controller leads.
    pub lease: Duration,
    /// How long finished runs and events stay readable.
    pub retain: Duration,
    /// How long entries of the audit trail do, if that is longer.
    pub audit_retain: Duration,
    /// How long the certificates that it issues last.
    pub certificate_lifetime: Duration,
    /// The size of the store's data above which it takes no new runs.
    pub high_water: u64,
    /// The free space that output and uploads leave on the disk; by default 256 MiB, or a quarter of a small disk.
    pub disk_reserve: Option<u64>,
    /// The cluster's etcd. Without it the store is a file in `dir`.
    pub etcd: Option<EtcdSettings>,
    /// A directory or an `s3://` URL; `blobs` in `dir` by default.
    pub blobs: Option<String>,
    /// The HTTPS endpoint that takes events, if there is to be one.
    pub webhook: Option<WebhookSettings>,
    /// Where to serve metrics, health and readiness, if anywhere.
    pub metrics: Option<String>,
    /// While it leads, advance no run, rule or schedule.
    pub safe_mode: bool,
    /// What it says that it knows.
    pub features: &'static [Feature],
}

impl Settings {
    /// The defaults, for a single controller in `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Settings {
        let month = Duration::from_secs(30 * 86_400);
        Settings {
            dir: dir.into(),
            listen: format!("127.0.0.1:{DEFAULT_PORT}"),
            advertise: None,
            lease: Duration::from_secs(10),
            retain: month,
            audit_retain: Duration::from_secs(365 * 86_400),
            certificate_lifetime: month,
            high_water: 3 << 29,
            disk_reserve: None,
            etcd: None,
            blobs: None,
            webhook: None,
            metrics: None,
            safe_mode: false,
            features: features::KNOWN,
        }
    }

    /// Which store these settings mean, in words.
    pub fn store_name(&self) -> String {
        match &self.etcd {
            Some(etcd) => format!("etcd at {}", etcd.endpoints.join(",")),
            None => format!("the embedded store {}", self.dir.join(STORE_FILE).display()),
        }
    }

    /// The files that hold its keys and tokens.
    pub(crate) fn secret_files(&self) -> Vec<PathBuf> {
        let mut files = crate::pki::key_files(&self.dir).to_vec();
        files.extend(self.etcd.as_ref().and_then(|etcd| etcd.key.clone()));
        if let Some(webhook) = &self.webhook {
            files.push(webhook.token_file.clone());
            files.extend(webhook.certificate.as_ref().map(|(_, key)| key.clone()));
        }
        files
    }

    pub(crate) fn leader_config(&self, me: ControllerId) -> Config {
        let Settings { lease, retain, features, safe_mode, .. } = *self;
        Config { me, lease, retain, seed: fastrand::u64(..), measure: crate::layout::size, features, safe_mode }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let second = Duration::from_secs(1);
        ensure!((second..=3600 * second).contains(&self.lease), "--lease must be from 1s to 1h, such as 10s");
        ensure!((second..=MAX_DURATION).contains(&self.retain), "--retain must be from 1s to ten years, such as 30d");
        ensure!(
            (second..=MAX_DURATION).contains(&self.audit_retain),
            "--audit-retain must be from 1s to ten years, such as 365d"
        );
        ensure!(
            (2 * second..=MAX_DURATION).contains(&self.certificate_lifetime),
            "--certificate-lifetime must be from 2s to ten years, such as 30d"
        );
        Ok(())
    }

    pub(crate) async fn open_store(&self) -> Result<Arc<dyn Store>> {
        Ok(match &self.etcd {
            Some(etcd) => Arc::new(EtcdStore::connect(etcd.clone()).await?),
            None => Arc::new(EmbeddedStore::open(&self.dir.join(STORE_FILE))?),
        })
    }

    pub(crate) fn open_blobs(&self) -> Result<Blobs> {
        let default = self.dir.join("blobs");
        let location = self.blobs.as_deref().or(default.to_str()).context("the path of --dir must be UTF-8")?;
        Ok(Blobs::open(location)?)
    }
}
