//! Certificates renew themselves, even after they have expired.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use leasehand_client::{HostChange, HostState, JobState};
use leasehand_controller::pki::Authority;
use leasehand_tests::harness::{Cluster, GATE, is_root, skip, wait_until};
use leasehand_transport::{Credentials, Kind};

fn expiry(dir: &str) -> SystemTime {
    Credentials::load(Path::new(dir)).unwrap().validity().end
}

/// Certificates count whole seconds, and their last second is valid.
async fn wait_past(expiry: SystemTime) {
    wait_until("a certificate to expire", || SystemTime::now() > expiry + Duration::from_secs(1)).await;
}

async fn expire_admin(cluster: &Cluster) {
    let (profile, authority) = (cluster.profile(), Authority::open(Path::new(&cluster.controllers[0].dir)).unwrap());
    let admin = Credentials::load(Path::new(&profile)).unwrap();
    let request = authority.inspect(&admin.signing_request().unwrap()).unwrap();
    let brief = authority.issue(&request, Kind::User, "admin", Duration::ZERO).unwrap();
    admin.with_certificate(&brief, authority.ca_pem()).unwrap().save(Path::new(&profile)).unwrap();
    wait_past(expiry(&profile)).await;
}

#[tokio::test]
async fn a_host_renews_its_certificate_in_mid_job_and_after_it_has_expired() {
    let mut cluster = Cluster::builder().controller_args(["--certificate-lifetime", "3s"]).start().await;
    let dir = cluster.agent_dir("h1");
    let first = expiry(&dir);
    let run = cluster.submit("h1", cluster.shell(&format!("{GATE}; seq 100000"))).await;
    wait_past(first).await;
    assert!(expiry(&dir) > first);
    cluster.open_gate();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.stdout().lines().count()), (JobState::Succeeded, 100_000));

    cluster.agents[0].kill();
    wait_past(expiry(&dir)).await;
    cluster.agents[0].restart();
    cluster.cli(["run", "h1", "--wait-online", "1m", "--", "true"]).run().await.exits(0);
}

#[tokio::test]
async fn an_expired_user_certificate_is_renewed_and_saved() {
    let cluster = Cluster::start(0).await;
    expire_admin(&cluster).await;
    cluster.cli(["hosts"]).run().await.exits(0);
    assert!(expiry(&cluster.profile()) > SystemTime::now());
}

#[tokio::test]
async fn an_expired_certificate_in_a_read_only_profile_still_works() {
    let cluster = Cluster::start(0).await;
    expire_admin(&cluster).await;
    let profile = cluster.profile();
    let mount = r#"mount --bind -o ro "$0" "$0" && exec "$@""#;
    let read_only = ["unshare", if is_root() { "-m" } else { "-rm" }, "sh", "-c", mount, &profile];
    if !cluster.sandbox.program("true").through(read_only).run().await.status.success() {
        return skip("root, or user namespaces, to mount a directory read-only");
    }
    let stored = || fs::read(format!("{profile}/cert.pem")).unwrap();
    let before = stored();
    cluster.cli(["hosts"]).through(read_only).run().await.exits(0);
    assert_eq!(stored(), before);
}

#[tokio::test]
async fn a_revoked_host_is_cut_off_and_told_why() {
    let cluster = Cluster::start(1).await;
    cluster.client.change_hosts("h1", HostChange::Revoke).await.unwrap();
    cluster.agents[0].process().wait_to_print("revoked").await;
    cluster.wait_for_host("h1", HostState::Revoked).await;
    let marker = cluster.sandbox.work("ran");
    assert!(!cluster.cli(["run", "h1", "--", "touch", &marker]).run().await.status.success());
    assert!(!Path::new(&marker).exists());
}

#[tokio::test]
async fn shutting_a_host_out_warns_of_a_token_that_lets_it_back_and_resume_does_not_undo_it() {
    let mut cluster = Cluster::start(1).await;
    let token = cluster.cli(["token", "create", "--uses", "unlimited", "--name", "web-*", "--json"]).run().await.json();
    let (id, text) = (token["id"].as_str().unwrap(), token["token"].as_str().unwrap());
    cluster.start_agent("web-1", cluster.agent("web-1", text)).await;
    let host = async |verb, target| cluster.cli(["host", verb, target]).run().await;
    host("revoke", "web-1").await.exits(0).says(id);
    for verb in ["resume", "drain"] {
        host(verb, "web-1").await.exits(2).says("web-1 is revoked");
    }
    assert_eq!(host("resume", "all").await.exits(0).stdout, "resumed h1\n");
    host("remove", "web-1").await.exits(0).says(id);
    assert_eq!(host("revoke", "h1").await.exits(0).stderr, "");
}

#[tokio::test]
async fn the_ca_is_rotated_under_a_running_job_and_nothing_enrols_again() {
    let etcd = leasehand_tests::etcd::EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(2).start().await;
    let dirs = [0, 1].map(|index| cluster.controllers[index].dir.clone());
    let (old, sleeper) = (Authority::open(Path::new(&dirs[0])).unwrap(), cluster.sandbox.path("sleeper"));
    cluster.cli(["user", "add", "sleeper", "--role", "viewer", "--out", &sleeper]).run().await.exits(0);
    let token = cluster.token(&[]).await;
    cluster.agents[1].kill();
    let run = cluster.submit("h1", cluster.shell(&format!("{GATE}; echo done"))).await;
    let trusted = |dir: &str| fs::read_to_string(format!("{dir}/ca.pem")).unwrap();

    for verb in ["rotate", "retire"] {
        let ca = cluster.sandbox.leasehand(["ca", verb, "--dir", &dirs[0], "--json"]);
        let changed = ca.run().await.exits(0).json();
        ca.run().await.exits(2);
        for file in changed["files"].as_array().unwrap().iter().map(|file| file.as_str().unwrap()) {
            fs::copy(format!("{}/{file}", dirs[0]), format!("{}/{file}", dirs[1])).unwrap();
        }
        for index in [0, 1] {
            cluster.controllers[index].stop().await;
            cluster.controllers[index].restart();
            cluster.controllers[index].process().wait_to_print("listening").await;
            for address in &cluster.addresses {
                cluster.cli(["--controller", address, "run", "h1", "--", "true"]).run().await.exits(0);
            }
        }
        wait_until("the host to learn the CAs", || trusted(&cluster.agent_dir("h1")) == trusted(&dirs[0])).await;
        assert_eq!(trusted(&cluster.profile()), trusted(&dirs[0]));
        if verb == "rotate" {
            cluster.start_agent("late", cluster.agent("late", &token)).await;
        }
    }
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.stdout(), "done\n");

    cluster.agents[1].restart();
    cluster.cli(["run", "all", "--wait-online", "1m", "--", "true"]).run().await.exits(0);
    cluster.sandbox.leasehand(["hosts", "--profile", &sleeper]).run().await.exits(0);
    assert_eq!((trusted(&sleeper), cluster.events("host/*/enrolled").await.len()), (trusted(&dirs[0]), 3));
    let forged = old.own_credentials(&[]).unwrap();
    let dialer = leasehand_transport::Dialer::new(leasehand_transport::Trust::Mutual(&forged)).unwrap();
    let refusal = dialer.connect(&cluster.addresses[0]).await.unwrap_err();
    assert!(refusal.to_string().contains("refused our certificate"), "{refusal}");
}
