//! etcd and S3 as operators set them up, and what a load balancer hears of a controller.

use std::path::Path;

use etcd_client::{Certificate, Client, ConnectOptions, Identity, Permission, TlsOptions};
use leasehand_client::Status;
use leasehand_controller::blobs::Blobs;
use leasehand_controller::store::{EtcdSettings, EtcdStore, Store};
use leasehand_tests::etcd::{self, EtcdCluster, EtcdOptions};
use leasehand_tests::harness::{Cluster, Launch, Sandbox, in_time, unused_address, wait_for};
use leasehand_tests::s3::S3Server;
use leasehand_tests::s3_front::S3Front;
use leasehand_transport::{Credentials, Trust};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::access::dial;

/// The common name of the certificate that [`EtcdCluster::settings`] gives.
const ETCD_USER: &str = "admin";
const GRANT: &str = "etcdctl user grant-role admin root";

#[tokio::test]
async fn etcds_rights_are_probed_and_the_missing_one_is_named() {
    probe_rights(Path::new("etcd")).await;
}

#[tokio::test]
async fn etcds_rights_are_probed_on_etcd_3_5_too() {
    if let Some(program) = etcd::release_3_5() {
        probe_rights(&program).await;
    }
}

/// Gives the controller's user one right after another.
async fn probe_rights(program: &Path) {
    let etcd = EtcdCluster::start_program(program, 1, EtcdOptions { quota: None, tls: true }).await;
    let mut root = turn_authentication_on(&etcd.settings()).await;
    let sandbox = Sandbox::create();
    let (dir, address) = (sandbox.path("dir"), unused_address());
    sandbox.leasehand(["init", "--dir", &dir]).run().await.exits(0);
    let controller =
        with_etcd(sandbox.leasehand(["controller", "--dir", &dir, "--listen", &address]), &etcd.settings());

    controller.run().await.exits(2).says("etcdctl user add admin").says(GRANT);
    root.user_add(ETCD_USER, "unused", None).await.unwrap();
    root.role_add("keys").await.unwrap();
    root.user_grant_role(ETCD_USER, "keys").await.unwrap();
    root.role_grant_permission("keys", Permission::read("/leasehand/").with_prefix()).await.unwrap();
    controller.run().await.exits(2).says("write under /leasehand/").says(GRANT);
    root.role_grant_permission("keys", Permission::read_write("/leasehand/").with_prefix()).await.unwrap();

    // Whether this user may compact depends on etcd's release.
    let store = EtcdStore::connect(etcd.settings()).await.unwrap();
    let compaction = store.compact(1).await;
    let running = controller.spawn();
    running.wait_to_print(GRANT).await;
    wait_for_status(&dir, &address, |status| status.store.problems.iter().any(|text| text.contains(GRANT))).await;
    if let Err(denied) = compaction {
        assert!(denied.to_string().contains("needs the root role"), "{denied}");
        running.wait_to_print("compact its history").await;
    }
    assert!(store.reclaim().await.unwrap_err().to_string().contains("needs the root role"));

    root.user_grant_role(ETCD_USER, "root").await.unwrap();
    wait_for_status(&dir, &address, |status| status.store.healthy && status.store.problems.is_empty()).await;
    store.compact(1).await.unwrap();
    store.reclaim().await.unwrap();
}

#[tokio::test]
async fn an_etcd_with_authentication_needs_a_certificate() {
    let etcd = EtcdCluster::start(1).await;
    turn_authentication_on(&etcd.settings()).await;
    let sandbox = Sandbox::create();
    let dir = sandbox.path("dir");
    sandbox.leasehand(["init", "--dir", &dir]).run().await.exits(0);
    let controller = sandbox.leasehand(["controller", "--dir", &dir, "--listen", &unused_address()]);
    with_etcd(controller, &etcd.settings()).run().await.exits(2).says("give --etcd-cert").says("root role");
}

/// Returns a client of etcd's root user.
async fn turn_authentication_on(settings: &EtcdSettings) -> Client {
    let mut options = ConnectOptions::new();
    if let EtcdSettings { ca: Some(ca), cert: Some(cert), key: Some(key), .. } = settings {
        let [ca, cert, key] = [ca, cert, key].map(|path| std::fs::read(path).unwrap());
        let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ca)).identity(Identity::from_pem(cert, key));
        options = options.with_tls(tls);
    }
    let mut anybody = Client::connect(&settings.endpoints, Some(options.clone())).await.unwrap();
    anybody.user_add("root", "dummy", None).await.unwrap();
    anybody.role_add("root").await.unwrap();
    anybody.user_grant_role("root", "root").await.unwrap();
    anybody.auth_enable().await.unwrap();
    Client::connect(&settings.endpoints, Some(options.with_user("root", "dummy"))).await.unwrap()
}

fn with_etcd(launch: Launch, settings: &EtcdSettings) -> Launch {
    let files = [("--etcd-ca", &settings.ca), ("--etcd-cert", &settings.cert), ("--etcd-key", &settings.key)];
    let flags = files.into_iter().filter_map(|(flag, file)| Some(format!("{flag}={}", file.as_ref()?.display())));
    launch.args(["--etcd", &settings.endpoints.join(",")]).args(flags)
}

/// Asks the controller at `address`, as the admin whose profile `init` wrote in `dir`.
async fn wait_for_status(dir: &str, address: &str, condition: impl Fn(&Status) -> bool) {
    let client = || leasehand_client::Client::builder().profile(format!("{dir}/admin")).controllers([address]);
    wait_for("the status", async || client().connect().await.ok()?.status().await.ok().filter(&condition)).await;
}

#[tokio::test]
async fn a_retention_that_s3_refuses_shows_at_every_controller_and_a_setting_mends_it() {
    let Some(server) = S3Server::start().await else { return };
    let (etcd, front) = (EtcdCluster::start(1).await, S3Front::start(&server).await);
    let builder = Cluster::builder().etcd(etcd.endpoints(), 2);
    let builder = builder.controller_args(["--blobs", &server.location("fleet"), "--retain", "2s"]);
    let builder =
        server.environment().iter().fold(builder, |builder, (name, value)| builder.controller_env(name, value));
    let builder = builder.controller_env("AWS_ENDPOINT_URL_S3", front.endpoint());
    let builder =
        builder.controller_env("AWS_SERVER_SIDE_ENCRYPTION", "AES256").controller_env("AWS_USER_AGENT", "ours");
    let mut cluster = builder.start().await;
    cluster.execute("h1", cluster.shell("head -c 100000 /dev/zero")).await;

    front.refuse_bulk_deletes();
    let blobs = Blobs::open_s3(&server.location("fleet"), &server.settings()).unwrap();
    // Output that no run knows of is deleted once it is older than retention.
    let stray = format!("output/{}/chunk", leasehand_model::RunId::new(1_000_000, 1));
    blobs.put(&stray, "left by a crash".into()).await.unwrap();
    let init = cluster.sandbox.path("init");
    for address in &cluster.addresses {
        let says_why = |text: &str| text.starts_with("retention is failing") && text.contains("NotImplemented");
        wait_for_status(&init, address, |status| says_why(&status.blobs_problem)).await;
    }
    assert!(cluster.cli(["status"]).run().await.exits(0).stdout.contains("blobs:  retention is failing"));
    let backup = cluster.sandbox.path("backup");
    cluster.cli(["backup", &backup]).run().await.exits(0);
    assert!(!String::from_utf8_lossy(&std::fs::read(backup).unwrap()).contains("NotImplemented"));

    front.allow_bulk_deletes();
    for address in &cluster.addresses {
        wait_for_status(&init, address, |status| status.blobs_problem.is_empty()).await;
    }

    for controller in &mut cluster.controllers {
        controller.stop().await.exits(0);
    }
    front.refuse_bulk_deletes();
    blobs.put(&stray, "left by a crash".into()).await.unwrap();
    let (controller, metrics) = (&mut cluster.controllers[0], unused_address());
    controller.launch = controller.launch.clone().args(["--metrics", &metrics]);
    controller.restart();
    let scrape = cluster.sandbox.program("curl").args(["-s", &format!("http://{metrics}/metrics")]);
    let failing = "leasehand_upkeep_failing{task=\"retention\"} 1";
    wait_for("the metric", async || scrape.run().await.stdout.contains(failing).then_some(())).await;

    controller.stop().await.exits(0);
    controller.launch = controller.launch.clone().env("AWS_DISABLE_BULK_DELETE", "true");
    controller.restart();
    wait_for("the output to be deleted", async || blobs.list("output").await.unwrap().is_empty().then_some(())).await;

    let heads = front.request_heads();
    let writes: Vec<_> = heads.iter().filter(|head| head.starts_with("put ")).collect();
    assert!(writes.iter().any(|head| head.contains("/output/")), "{writes:#?}");
    assert!(writes.iter().all(|head| head.contains("x-amz-server-side-encryption: aes256")), "{writes:#?}");
    assert!(heads.iter().all(|head| head.contains("user-agent: ours")), "{heads:#?}");
}

#[tokio::test]
async fn a_bucket_can_be_addressed_by_its_host_and_a_bad_setting_stops_the_start() {
    let Some(server) = S3Server::start().await else { return };
    let (sandbox, front) = (Sandbox::create(), S3Front::start(&server).await);
    let dir = sandbox.path("dir");
    sandbox.leasehand(["init", "--dir", &dir]).run().await.exits(0);
    let flags = ["controller", "--dir", &dir, "--listen", &unused_address(), "--blobs", &server.location("fleet")];
    let controller =
        server.environment().iter().fold(sandbox.leasehand(flags), |it, (name, value)| it.env(name, value));
    let controller = controller.env("AWS_ENDPOINT_URL_S3", front.endpoint());

    let refused = controller.clone().env("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "ture").run().await;
    refused.exits(2).says("check AWS_VIRTUAL_HOSTED_STYLE_REQUEST");
    let running = controller.env("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true").env("AWS_SSE", "1").spawn();
    running.wait_to_print("no effect on the blob store: AWS_SSE").await;
    let first = wait_for("a request", async || front.request_heads().into_iter().next()).await;
    assert!(first.starts_with("get /fleet/marker "), "{first}");
}

#[tokio::test]
async fn grpc_health_follows_the_store() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 1).hosts(1).start().await;
    // A caller who is not yet in the controller's cache is looked up in the store. The status counts the cached hosts.
    wait_for("the host to be cached", async || (cluster.client.status().await.ok()?.hosts == 1).then_some(())).await;
    let host = Credentials::load(cluster.agent_dir("h1").as_ref()).unwrap();
    let mut health = HealthClient::new(dial(&cluster, Trust::Mutual(&host)).await);
    let mut reports = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut wait_until_it_is = async |status: ServingStatus| {
        while in_time("a report", reports.message()).await.unwrap().unwrap().status() != status {}
        let mut checked =
            async || health.check(HealthCheckRequest::default()).await.ok().map(|it| it.get_ref().status());
        wait_for("a check to agree", async || checked().await.filter(|found| *found == status)).await;
    };
    wait_until_it_is(ServingStatus::Serving).await;
    etcd.freeze(0);
    wait_until_it_is(ServingStatus::NotServing).await;
    etcd.thaw(0);
    wait_until_it_is(ServingStatus::Serving).await;
}
