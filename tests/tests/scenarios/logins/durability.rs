//! Issuers, logins and used tokens are stored like everything else.

use std::path::Path;

use leasehand_proto::v1::WhoAmIRequest;
use leasehand_proto::v1::users_client::UsersClient;
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for};
use leasehand_transport::{Credentials, Dialer, Trust};
use tonic::Code;

use super::Company;
use crate::config::Prints;

#[tokio::test]
async fn a_new_leader_keeps_the_logins_and_takes_no_token_again() {
    let etcd = EtcdCluster::start(1).await;
    let mut company = Company::new(Cluster::builder().etcd(etcd.endpoints(), 2).start().await).await;
    let (leader, token) = (company.cluster.leader().await, company.signer.token_of("ann", "sre"));
    company.trade(&token, "ann").await.exits(0);
    company.cluster.controllers[leader].kill();
    company.cluster.leader().await;
    company.trade(&token, "again").await.exits(4).says("used already");
    company.by("ann", "run h1 --wait-online 1m -- true").await.exits(0);
    company.log_in("bob", "sre", "bob").await.exits(0);
}

#[tokio::test]
async fn a_follower_passes_a_login_and_its_grant_on_to_the_leader() {
    let etcd = EtcdCluster::start(1).await;
    let mut company = Company::new(Cluster::builder().etcd(etcd.endpoints(), 2).start().await).await;
    let mut link: leasehand_transport::LoginLink = company.link.parse().unwrap();
    let follower = company.cluster.addresses[1 - company.cluster.leader().await].clone();
    link.controllers = vec![follower.clone()];
    company.link = link.to_string();
    let token = company.signer.token_of("ann", "sre");
    company.trade(&token, "sre").await.exits(0);
    company.log_in("ann", "dev", "dev").await.exits(0);
    company.trade(&token, "again").await.exits(4).says("used already");
    company.admin("audit --denied").await.exits(0).prints("used already");
    let line = format!("run h1 --controller {follower} -- true");
    company.by("sre", &line).await.exits(0);
    company.by("dev", &line).await.exits(4).says("viewer");
    company.by("sre", &format!("logout --controller {follower}")).await.exits(0);
    assert_eq!(company.audit("user/logged_out").await.len(), 1);
}

#[tokio::test]
async fn a_restore_brings_back_issuers_logins_revocations_and_used_tokens() {
    let mut company = Company::new(Cluster::start(0).await).await;
    let token = company.signer.token_of("ann", "sre");
    company.trade(&token, "ann").await.exits(0);
    company.log_in("bob", "sre", "bob").await.exits(0);
    company.admin("user revoke bob@corp").await.exits(0);
    company.admin("backup saved").await.exits(0);
    company.admin("issuer remove corp").await.exits(0);
    let Cluster { controllers, sandbox, .. } = &mut company.cluster;
    controllers[0].stop().await.exits(0);
    sandbox.leasehand(["restore", "saved", "--dir", &controllers[0].dir]).run().await.exits(0);
    controllers[0].restart();
    company.cluster.leader().await;

    company.by("ann", "whoami").await.exits(0).prints("ann@corp");
    company.trade(&token, "again").await.exits(4).says("used already");
    company.log_in("bob", "sre", "bob").await.exits(4).says("revoked");
    company.log_in("cy", "sre", "cy").await.exits(0);
    company.by("cy", "whoami").await.exits(0);
}

#[tokio::test]
async fn an_issuer_is_exported_applied_and_pruned_with_the_other_definitions() {
    let company = Company::new(Cluster::start(0).await).await;
    company.admin("config export fleet").await.exits(0);
    company.admin("issuer remove corp").await.exits(0);
    company.admin("config diff fleet").await.exits(1).prints("issuer corp");
    company.admin("config apply fleet").await.exits(0);
    company.admin("config diff fleet --prune").await.exits(0).prints("no changes");
    company.log_in("ann", "web", "ann").await.exits(0).prints("role=web");

    let (sandbox, file) = (&company.cluster.sandbox, "fleet/issuers/corp.yaml");
    sandbox.write(file, sandbox.read(file).replace("role=web", "role=db"));
    company.admin("config apply fleet").await.exits(0).prints("issuer corp");
    company.log_in("ann", "web", "ann").await.exits(0).prints("role=db");

    sandbox.write(file, sandbox.read(file).replace("name: corp", "name: other"));
    company.admin("config apply fleet --prune").await.exits(0);
    let issuers = company.cluster.client.issuers().await.unwrap();
    assert_eq!(Vec::from_iter(issuers.iter().map(|status| &status.issuer.name)), ["other"]);
}

#[tokio::test]
async fn a_controller_that_has_lost_its_store_vouches_for_no_login() {
    let mut etcd = EtcdCluster::start(1).await;
    let company = Company::new(Cluster::builder().etcd(etcd.endpoints(), 1).hosts(0).start().await).await;
    company.log_in("ann", "sre", "ann").await.exits(0);
    let profile = Credentials::load(Path::new(&company.cluster.sandbox.work("ann"))).unwrap();
    let channel = Dialer::new(Trust::Mutual(&profile)).unwrap().connect(&company.cluster.addresses[0]).await.unwrap();
    let ask = async || UsersClient::new(channel.clone()).who_am_i(WhoAmIRequest::default()).await;
    ask().await.unwrap();
    etcd.kill(0);
    assert_eq!(wait_for("a refusal", async || ask().await.err()).await.code(), Code::Unavailable);
    etcd.restart(0);
    wait_for("an answer", async || ask().await.ok()).await;
}
