//! What a controller counts as it happens, from its start on.

use std::path::Path;
use std::time::{Duration, Instant};

use leasehand_model::leader::Sample;
use leasehand_model::{JobState, RunState};
use leasehand_transport::{Credentials, parse_certificates};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use rustls::pki_types::CertificateDer;

use super::By;
use crate::Settings;

const LATENCIES: [f64; 14] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
const WAITS: [f64; 11] = [0.01, 0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3_600.0, 14_400.0, 86_400.0];
const CALLERS: [&str; 4] = ["user", "host", "anonymous", "webhook"];

/// Clones share their values.
#[derive(Clone)]
pub struct Meters {
    commits: Histogram,
    dispatches: Histogram,
    waits: Histogram,
    terms: Counter,
    lost: Counter,
    jobs: By<Counter>,
    runs: By<Counter>,
    denials: By<Counter>,
    expiries: By<Gauge>,
    dropped_output: Counter,
    shed_followers: Counter,
    events_read: Counter,
}

impl Meters {
    pub fn new(settings: &Settings, own: &Credentials) -> Meters {
        let meters = Meters {
            commits: Histogram::new(LATENCIES),
            dispatches: Histogram::new(LATENCIES),
            waits: Histogram::new(WAITS),
            terms: Counter::default(),
            lost: Counter::default(),
            jobs: zeroes("state", JobState::ALL.iter().filter(|state| state.is_final()).map(|state| state.as_str())),
            runs: zeroes("state", RunState::ALL.iter().filter(|state| state.is_final()).map(|state| state.as_str())),
            denials: zeroes("caller", CALLERS),
            expiries: By::default(),
            dropped_output: Counter::default(),
            shed_followers: Counter::default(),
            events_read: Counter::default(),
        };
        meters.handle_renewed(own);
        let (etcd, webhook) = (settings.etcd.as_ref(), settings.webhook.as_ref());
        for (name, file) in [
            ("etcd_ca", etcd.and_then(|etcd| etcd.ca.as_deref())),
            ("etcd_client", etcd.and_then(|etcd| etcd.cert.as_deref())),
            ("webhook", webhook.and_then(|webhook| Some(webhook.certificate.as_ref()?.0.as_path()))),
        ] {
            meters.set_expiry(name, &file.and_then(certificates_in).unwrap_or_default());
        }
        meters
    }

    pub fn handle_renewed(&self, own: &Credentials) {
        self.set_expiry("controller", own.chain());
        self.set_expiry("ca", own.authorities());
    }

    pub fn time_commit(&self, took: Duration) {
        self.commits.observe(took.as_secs_f64());
    }

    pub fn count_term(&self) {
        self.terms.inc();
    }

    pub fn count_denial(&self, caller: &'static str) {
        self.denials.get_or_create(&[("caller", caller)]).inc();
    }

    pub fn count_dropped_output(&self, bytes: u64) {
        self.dropped_output.inc_by(bytes);
    }

    pub fn count_shed_follower(&self) {
        self.shed_followers.inc();
    }

    pub fn count_events_read(&self, events: usize) {
        self.events_read.inc_by(events as u64);
    }

    /// The sample's transition was decided at `decided`, and has just been committed and sent.
    pub fn record(&self, sample: Sample, decided: Instant) {
        match sample {
            Sample::AttemptStarted { waited, held } => {
                let seconds = (waited + decided.elapsed()).as_secs_f64();
                self.waits.observe(seconds);
                if !held {
                    self.dispatches.observe(seconds);
                }
            }
            Sample::AttemptLost => _ = self.lost.inc(),
            Sample::JobFinished(state) => _ = self.jobs.get_or_create(&[("state", state.as_str())]).inc(),
            Sample::RunFinished(state) => _ = self.runs.get_or_create(&[("state", state.as_str())]).inc(),
            Sample::Span(span) => leasehand_telemetry::report(*span),
        }
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        let Meters { commits, dispatches, waits, terms, lost, jobs, runs, denials, expiries, .. } = self.clone();
        registry.register("commit_seconds", "The time of each of the leader's transactions", commits);
        registry.register("dispatch_seconds", "From ready to ordered, of attempts that nothing held up", dispatches);
        registry.register("queue_wait_seconds", "From queued to ordered, of all attempts", waits);
        registry.register("terms", "Times that this controller became the leader", terms);
        registry.register("attempts_lost", "Attempts that ended with their outcome unknown", lost);
        registry.register("jobs_finished", "Jobs that ended after being queued", jobs);
        registry.register("runs_finished", "Runs that ended", runs);
        registry.register("denials", "Calls refused for want of an identity or a right", denials);
        registry.register("certificate_expiry_timestamp_seconds", "When a certificate in use expires", expiries);
        let Meters { dropped_output, shed_followers, events_read, .. } = self.clone();
        registry.register(
            "output_dropped_bytes",
            "Output that was not stored, since the disk was full",
            dropped_output,
        );
        registry.register("followers_shed", "Responses that were ended, since their clients stalled", shed_followers);
        registry.register("events_read", "Events that were read from the log for clients", events_read);
    }

    /// A chain is good until the first of its certificates expires.
    fn set_expiry(&self, name: &'static str, certificates: &[CertificateDer<'_>]) {
        let parsed = certificates.iter().filter_map(|der| x509_parser::parse_x509_certificate(der).ok());
        if let Some(first) = parsed.map(|(_, certificate)| certificate.validity().not_after.timestamp()).min() {
            self.expiries.get_or_create(&[("certificate", name)]).set(first);
        }
    }
}

/// A series that first appears with a count of one shows no increase, so each is there from the start.
fn zeroes(label: &'static str, values: impl IntoIterator<Item = &'static str>) -> By<Counter> {
    let family = By::<Counter>::default();
    values.into_iter().for_each(|value| _ = family.get_or_create_owned(&[(label, value)]));
    family
}

/// A file that cannot be read gives no metric. Its fault is reported by the code that needs the file.
fn certificates_in(file: &Path) -> Option<Vec<CertificateDer<'static>>> {
    parse_certificates(&std::fs::read_to_string(file).ok()?).ok()
}
