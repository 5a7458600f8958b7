//! `leasehand controller`: turns flags into settings, and runs a controller until it is told to stop.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;
use leasehand_controller::{Controller, EtcdSettings, Settings, WebhookSettings};
use leasehand_model::syntax::{parse_duration, parse_size};
use rustix::process::{Resource, Rlimit};

use crate::exit::{Code, Failure};
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  leasehand controller --dir /var/lib/leasehand
  leasehand controller --dir /var/lib/leasehand --listen 0.0.0.0:7410 --advertise ctl-1:7410 --etcd https://etcd-1:2379 --blobs s3://leasehand
  leasehand controller --config /etc/leasehand/controller.toml

LEASEHAND_LOG sets the log level: error, warn, info, debug or trace.";

/// Serve agents and clients, in the foreground
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    storage: Storage,
    /// The address to listen on [default: 127.0.0.1:7410]
    #[arg(long, env = "LEASEHAND_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    /// The address at which others reach this controller [default: the one it listens on]
    #[arg(long, env = "LEASEHAND_ADVERTISE", value_name = "ADDR")]
    advertise: Option<String>,
    /// How long a host may be silent before its jobs are lost [default: 10s]
    #[arg(long, env = "LEASEHAND_LEASE", value_name = "D", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// How long finished runs, their output and events stay readable [default: 30d]
    #[arg(long, env = "LEASEHAND_RETAIN", value_name = "D", value_parser = parse_duration)]
    retain: Option<Duration>,
    /// How long entries of the audit trail stay readable, if that is longer than --retain [default: 365d]
    #[arg(long, env = "LEASEHAND_AUDIT_RETAIN", value_name = "D", value_parser = parse_duration)]
    audit_retain: Option<Duration>,
    /// The lifetime of the certificates that it issues; they renew themselves [default: 30d]
    #[arg(long, env = "LEASEHAND_CERTIFICATE_LIFETIME", value_name = "D", value_parser = parse_duration)]
    certificate_lifetime: Option<Duration>,
    /// Refuse submissions while the store holds more than this [default: 1.5GiB]
    #[arg(long, env = "LEASEHAND_HIGH_WATER", value_name = "SIZE", value_parser = parse_size)]
    high_water: Option<u64>,
    /// Drop output and refuse uploads to keep this much disk free [default: 256MiB, or a quarter of a smaller disk]
    #[arg(long, env = "LEASEHAND_DISK_RESERVE", value_name = "SIZE", value_parser = parse_size)]
    disk_reserve: Option<u64>,
    /// Take events as HTTPS posts on this HOST:PORT [default: off]
    #[arg(long, env = "LEASEHAND_WEBHOOK", value_name = "ADDR", requires = "webhook_token_file")]
    webhook: Option<String>,
    /// A file with the secret that posts must carry, or be signed with
    #[arg(long, env = "LEASEHAND_WEBHOOK_TOKEN_FILE", value_name = "FILE", requires = "webhook")]
    webhook_token_file: Option<PathBuf>,
    /// Makes a post's tag from its `body`, `path` and `event_type` [default: webhook/PATH, plus a forge's event type]
    #[arg(long, env = "LEASEHAND_WEBHOOK_TAG", value_name = "TEMPLATE", requires = "webhook")]
    webhook_tag: Option<String>,
    /// The webhook's certificate chain, in PEM [default: the controller's own]
    #[arg(long, env = "LEASEHAND_WEBHOOK_CERT", value_name = "FILE", requires_all = ["webhook", "webhook_key"])]
    webhook_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "LEASEHAND_WEBHOOK_KEY", value_name = "FILE", requires = "webhook_cert")]
    webhook_key: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz on this HOST:PORT, over plain HTTP and to anyone [default: off]
    #[arg(long, env = "LEASEHAND_METRICS", value_name = "ADDR")]
    metrics: Option<String>,
    /// Keep leases and serve reads, cancels, removals and backups, but advance no run, rule or schedule
    #[arg(long, env = "LEASEHAND_SAFE_MODE", value_parser = clap::builder::BoolishValueParser::new())]
    safe_mode: bool,
    #[command(flatten)]
    log: leasehand_agent::daemon::LogArgs,
    /// A TOML file that can hold any of these flags, as in `lease = "10s"`
    #[arg(long, env = "LEASEHAND_CONFIG", value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
}

/// Where a cluster keeps its state.
#[derive(clap::Args)]
pub struct Storage {
    /// The directory that `leasehand init` made
    #[arg(long, env = "LEASEHAND_DIR", value_hint = ValueHint::DirPath)]
    dir: PathBuf,
    /// Keep state in this etcd cluster [default: an embedded store in DIR]
    #[arg(long, env = "LEASEHAND_ETCD", value_name = "URL,...", value_delimiter = ',')]
    etcd: Vec<String>,
    /// The CA that signed etcd's certificates
    #[arg(long, env = "LEASEHAND_ETCD_CA", value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, env = "LEASEHAND_ETCD_CERT", value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "LEASEHAND_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Keep output and finished runs in this directory, or at s3://BUCKET/PREFIX [default: in DIR]
    #[arg(long, env = "LEASEHAND_BLOBS", value_name = "PATH_OR_URL", hide_env_values = true)]
    blobs: Option<String>,
}

pub async fn run(args: Args) -> Result<Code, Failure> {
    leasehand_telemetry::start("leasehand-controller", Some(args.log.log_format));
    leasehand_agent::daemon::raise_open_files();
    let mut settings = args.storage.settings();
    settings.listen = args.listen.unwrap_or(settings.listen);
    settings.advertise = args.advertise;
    settings.metrics = args.metrics;
    settings.safe_mode = args.safe_mode;
    settings.lease = args.lease.unwrap_or(settings.lease);
    settings.retain = args.retain.unwrap_or(settings.retain);
    settings.audit_retain = args.audit_retain.unwrap_or(settings.audit_retain);
    settings.certificate_lifetime = args.certificate_lifetime.unwrap_or(settings.certificate_lifetime);
    settings.high_water = args.high_water.unwrap_or(settings.high_water);
    settings.disk_reserve = args.disk_reserve;
    settings.webhook = args.webhook.zip(args.webhook_token_file).map(|(listen, token_file)| WebhookSettings {
        listen,
        token_file,
        tag: args.webhook_tag,
        certificate: args.webhook_cert.zip(args.webhook_key),
    });

    // Every host holds a connection or two, and the usual soft limit is 1,024.
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let mut stops = StopSignals::new()?;
    let controller = tokio::select! {
        started = Controller::start(settings) => started.map_err(Failure::invalid)?,
        () = stops.next(true) => return Ok(Code::Success),
    };
    controller.run(async move { stops.next(true).await }).await.map_err(Failure::internal)?;
    Ok(Code::Success)
}

impl Storage {
    pub fn settings(self) -> Settings {
        let Storage { dir, etcd: endpoints, etcd_ca: ca, etcd_cert: cert, etcd_key: key, blobs } = self;
        let etcd = (!endpoints.is_empty()).then_some(EtcdSettings { endpoints, ca, cert, key });
        Settings { etcd, blobs, ..Settings::new(dir) }
    }
}
