//! One trace runs from the caller to the job, and a collector's troubles are its own.

use std::collections::BTreeSet;
use std::time::Duration;

use leasehand_client::{JobState, Step};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, ClusterBuilder, GATE, unused_address, wait_for, wait_until};
use leasehand_tests::otlp::{Collector, Span};
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";
const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const SUBMIT: &str = "leasehand.v1.Runs/Submit";

#[tokio::test]
async fn one_trace_runs_from_the_cli_through_follower_leader_and_agent_into_the_job() {
    let (collector, etcd) = (Collector::start().await, EtcdCluster::start(1).await);
    let builder = Cluster::builder().etcd(etcd.endpoints(), 2).controller_env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    let builder = builder.controller_env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b");
    let cluster = start(builder, &collector.variables()).await;
    let leader = cluster.leader().await;
    let follower = &cluster.addresses[1 - leader];
    let job = "echo $TRACEPARENT $TRACESTATE $(env | grep -c OTEL_) $WORD-printed; exit 3";
    let cli = cluster.cli(["--controller", follower, "run", "h1", "--env", "WORD=sesame", "--shell", job]);
    let cli = cli.envs(collector.variables()).env("TRACEPARENT", PARENT).env("TRACESTATE", "v=1");
    let cli = cli.env("OTEL_SERVICE_NAME", "ci").env("OTEL_RESOURCE_ATTRIBUTES", "team=ops");
    let printed = cli.run().await.exits(1).stdout;

    let execute = collector.span("the agent's span", |span| span.name == "execute").await;
    assert_eq!(printed, format!("h1: 00-{TRACE}-{}-01 v=1 0 sesame-printed\n", execute.id));
    let chain = ancestry(&collector, execute, CALLER).await;
    let named: Vec<_> =
        chain.iter().map(|span| (&*span.attributes["service.name"], &*span.name, span.failed)).collect();
    let controller = "leasehand-controller";
    let expected = [
        ("leasehand-agent", "execute", true),
        (controller, "attempt", true),
        (controller, "run", true),
        (controller, SUBMIT, false),
        (controller, SUBMIT, false),
        ("ci", "leasehand run", true),
    ];
    assert_eq!(named, expected);
    assert_eq!(chain[1].attributes["process.exit.code"], "3");
    assert_eq!(chain[3].attributes["leasehand.controller"], cluster.addresses[leader]);
    assert_eq!(chain[4].attributes["leasehand.controller"], *follower);
    assert_eq!(chain[5].attributes["team"], "ops");

    let exports = collector.exports();
    let team = |headers: &http::HeaderMap| headers.get("x-team").map(|value| value.to_str().unwrap().to_owned());
    let ways: BTreeSet<_> = exports.iter().map(|export| (export.path.as_str(), team(&export.headers))).collect();
    let grpc = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
    assert_eq!(ways, [(grpc, Some("a b".into())), ("/v1/traces", None)].into());
    let raw = String::from_utf8_lossy(&collector.raw()).into_owned();
    assert!(
        raw.contains("leasehand.host") && ["sesame", "WORD", "printed", "grep"].iter().all(|text| !raw.contains(text))
    );
}

#[tokio::test]
async fn the_sdks_current_span_is_still_the_parent_after_a_wait_and_a_change_of_leader() {
    let collector = Collector::start().await;
    let mut cluster = start(Cluster::builder().agent_args(["--slots", "1"]), &collector.variables()).await;
    let tracer = SdkTracerProvider::builder().build().tracer("test");
    let _subscriber =
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)).set_default();
    let first = cluster.submit("h1", cluster.shell(GATE)).await;
    cluster.wait_for_job(first, "the slot to be taken", |job| job.state == JobState::Running).await;
    let caller = tracing::info_span!("deploy");
    let run = cluster.submit("h1", Step::shell("echo $TRACEPARENT")).instrument(caller.clone()).await;
    let caller = caller.context().span().span_context().clone();
    collector.span("the first leader's span", |span| span.name == SUBMIT).await;
    cluster.controllers[0].restart();
    cluster.wait_for_job(run, "the new leader", |job| job.state == JobState::Pending).await;
    cluster.open_gate();

    let (printed, trace) = (cluster.transcript(run).await.stdout(), caller.trace_id().to_string());
    let execute = collector.span("the agent's span", |span| span.name == "execute" && span.trace == trace).await;
    assert_eq!(printed, format!("00-{trace}-{}-01\n", execute.id));
    let chain = ancestry(&collector, execute, &caller.span_id().to_string()).await;
    assert_eq!(Vec::from_iter(chain.iter().map(|span| &span.name)), ["execute", "attempt", "run", SUBMIT]);
    assert_ne!(chain[2].attributes["process.pid"], chain[3].attributes["process.pid"]);
    collector.span("the wait", |span| span.name == "wait" && span.parent == chain[2].id).await;

    // That run had no caller's span, and its attempt began under one leader and ended under the next.
    let is_first = |span: &Span| span.name == "execute" && span.attributes["leasehand.run"] == first.to_string();
    let chain = ancestry(&collector, collector.span("the first run's span", is_first).await, "").await;
    assert_eq!(Vec::from_iter(chain.iter().map(|span| &span.name)), ["execute", "attempt", "run"]);
}

#[tokio::test]
async fn samplers_and_switches_are_obeyed() {
    let collector = Collector::start().await;
    let builder = Cluster::builder().controller_env("OTEL_TRACES_SAMPLER", "parentbased_always_off");
    let cluster = start(builder, &collector.variables()).await;
    let run = cluster.cli(["run", "h1", "--shell", "echo $TRACEPARENT"]).envs(collector.variables());
    for (name, value) in
        [("OTEL_TRACES_SAMPLER", "always_off"), ("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")]
    {
        let printed = run.clone().env(name, value).run().await.exits(0).stdout;
        assert!(printed.ends_with("-00\n"), "{name}: {printed}");
    }
    let mistaken = run.clone().env("OTEL_EXPORTER_OTLP_PROTOCOL", "smoke").run().await.exits(0);
    assert!(
        mistaken.stderr.contains("tracing is off: OTEL_EXPORTER_OTLP_PROTOCOL is \"smoke\""),
        "{}",
        mistaken.stderr
    );

    // Each process exports in order, so whatever was sampled before this has arrived with it.
    let ssh = cluster.cli(["ssh", "h1", "true"]).envs(collector.variables()).env("TRACEPARENT", PARENT);
    ssh.run().await.exits(0);
    ancestry(&collector, collector.span("the agent's span", |span| span.name == "execute").await, CALLER).await;
    assert_eq!(BTreeSet::from_iter(collector.spans().into_iter().map(|span| span.trace)), [TRACE.to_owned()].into());
}

#[tokio::test]
async fn without_an_endpoint_nothing_starts_and_a_callers_context_is_passed_on() {
    let cluster = start(Cluster::builder(), &[("OTEL_TRACES_EXPORTER", "otlp")]).await;
    let run = cluster.cli(["run", "h1", "--shell", "echo ${TRACEPARENT-unset}"]);
    assert_eq!(run.clone().env("TRACEPARENT", PARENT).run().await.exits(0).stdout, format!("h1: {PARENT}\n"));
    assert_eq!(run.clone().env("TRACEPARENT", "00-$(id)").run().await.exits(0).stdout, "h1: unset\n");
    let own = run.args(["--env", "TRACEPARENT=mine"]).env("TRACEPARENT", PARENT);
    assert_eq!(own.run().await.exits(0).stdout, "h1: mine\n");
    assert!(!exports(cluster.controllers[0].pid()) && !exports(cluster.agents[0].pid()));
}

#[tokio::test]
async fn a_dead_or_hanging_collector_holds_nothing_up() {
    let hanging = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (hanging, dead) = (format!("http://{}", hanging.local_addr().unwrap()), format!("http://{}", unused_address()));
    // Whatever waited for an export would wait an hour.
    let hang = [(ENDPOINT, &*hanging), ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"), ("OTEL_BSP_SCHEDULE_DELAY", "1")];
    let mut cluster = start(Cluster::builder().controller_env("OTEL_BSP_MAX_QUEUE_SIZE", "1"), &hang).await;
    assert!(exports(cluster.controllers[0].pid()) && exports(cluster.agents[0].pid()));
    for protocol in ["grpc", "http/protobuf"] {
        let run = cluster.cli(["run", "h1", "--", "true"]).envs(hang).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        run.run().await.exits(0);
        run.env(ENDPOINT, &dead).env("LEASEHAND_TRACE_FLUSH", "1h").run().await.exits(0);
    }
    cluster.agents[0].stop().await.exits(0);
    cluster.controllers[0].stop().await.exits(0);

    cluster.controllers[0].launch = cluster.controllers[0].launch.clone().env(ENDPOINT, &dead);
    cluster.controllers[0].restart();
    cluster.cli(["hosts"]).env("TRACEPARENT", PARENT).run().await.exits(0);
    wait_until("a warning", || cluster.controllers[0].process().stderr().contains("spans are dropped")).await;
}

/// A cluster with the host `h1`, whose controllers and agent have these variables.
async fn start(builder: ClusterBuilder, variables: &[(&str, &str)]) -> Cluster {
    let builder = variables.iter().fold(builder, |builder, (name, value)| builder.controller_env(name, value));
    let mut cluster = builder.hosts(0).lease(Duration::from_secs(60)).start().await;
    let agent = cluster.agent("h1", &cluster.token(&[]).await).envs(variables.iter().copied());
    cluster.start_agent("h1", agent).await;
    cluster
}

/// Waits for a span's parent, and so on up to the child of `root`.
async fn ancestry(collector: &Collector, span: Span, root: &str) -> Vec<Span> {
    let mut chain = vec![span];
    while let Some(child) = chain.last().filter(|span| span.parent != root).cloned() {
        let parent = || collector.spans().into_iter().find(|span| span.trace == child.trace && span.id == child.parent);
        chain.push(wait_for(&format!("the parent of {child:?}"), async || parent()).await);
    }
    chain
}

/// Whether a process has the exporter's thread.
fn exports(pid: u32) -> bool {
    let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.any(|thread| std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "otlp\n"))
}
