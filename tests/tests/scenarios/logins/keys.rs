//! A provider's keys are found by discovery and followed as they change, and only a new login needs the provider.

use std::time::Duration;

use leasehand_client::{Client, Error};
use leasehand_tests::harness::{Cluster, GATE, unused_address};
use leasehand_tests::receiver::HttpReceiver;

use super::Company;
use super::provider::{Signer, TlsFront};
use crate::config::Prints;
use crate::users::by;

async fn with_provider(hosts: usize) -> (Company, HttpReceiver) {
    let server = HttpReceiver::start().await;
    let signer = Signer::new(&server.url(""), "first");
    signer.publish(&server);
    (Company::with_issuer(Cluster::start(hosts).await, signer, &format!("url: {}", server.url(""))).await, server)
}

/// The command would try again for much longer, since the provider may come back.
async fn assert_has_no_keys(company: &Company, token: &str, cause: &str) {
    let sign_in = Client::builder().patience(Duration::from_secs(1)).sign_in(&company.link).unwrap();
    let error = sign_in.with_token(token).await.unwrap_err();
    let Error::Unavailable(message) = &error else { panic!("{error:?}") };
    assert!(message.contains("cannot get the keys of issuer corp") && message.contains(cause), "{message}");
}

#[tokio::test]
async fn a_new_key_works_at_once_and_the_one_that_it_replaced_stops_working() {
    let (company, server) = with_provider(0).await;
    company.log_in("ann", "sre", "ann").await.exits(0);
    company.log_in("bob", "sre", "bob").await.exits(0);
    assert_eq!(server.posts("/keys").len(), 1);

    let second = Signer::new(&server.url(""), "second");
    company.trade(&second.token_of("cy", "sre"), "cy").await.exits(4).says("not signed by any key");
    second.publish(&server);
    company.trade(&second.token_of("cy", "sre"), "cy").await.exits(0);
    company.log_in("di", "sre", "di").await.exits(4).says("not signed by any key");
    company.by("ann", "whoami").await.exits(0);
}

#[tokio::test]
async fn with_the_provider_down_profiles_and_running_work_are_untouched() {
    let (mut company, mut server) = with_provider(1).await;
    company.log_in("ann", "sre", "ann").await.exits(0);
    let script = format!("cd {}; echo before; {GATE}; echo after", company.cluster.sandbox.work(""));
    let running = by(&company.cluster, "ann", "run h1 -- sh -c").args([script]).spawn();
    running.wait_to_print("before").await;
    server.go_down().await;
    // It thereby forgets the provider's keys.
    company.cluster.controllers[0].restart();
    company.cluster.open_gate();
    running.wait().await.exits(0).prints("after");
    company.by("ann", "run h1 -- true").await.exits(0);

    let token = company.signer.token_of("bob", "sre");
    assert_has_no_keys(&company, &token, "/.well-known/openid-configuration").await;
    server.come_up().await;
    company.trade(&token, "bob").await.exits(0);
}

#[tokio::test]
async fn a_provider_is_trusted_by_the_authority_in_its_issuers_file_and_by_no_other() {
    let (server, cluster) = (HttpReceiver::start().await, Cluster::start(0).await);
    let (front, other) = (TlsFront::start(&server).await, TlsFront::start(&server).await);
    let signer = Signer::new(&front.url, "first");
    signer.publish(&server);
    cluster.sandbox.write("ca.pem", &other.ca);
    let company = Company::with_issuer(cluster, signer, &format!("url: {}\nca: ca.pem", front.url)).await;
    assert_has_no_keys(&company, &company.signer.token_of("ann", "sre"), "certificate").await;

    company.cluster.sandbox.write("ca.pem", &front.ca);
    company.admin("issuer add corp.yaml").await.exits(0);
    company.log_in("ann", "sre", "ann").await.exits(0);
}

#[tokio::test]
async fn keys_on_another_server_are_fetched_only_if_an_admin_names_it() {
    let ((company, server), other) = (with_provider(0).await, HttpReceiver::start().await);
    company.signer.publish(&other);
    let discovery = serde_json::json!({"issuer": server.url(""), "jwks_uri": other.url("/keys")});
    server.respond(move |_| http::Response::new(discovery.to_string()));
    assert_has_no_keys(&company, &company.signer.token_of("ann", "sre"), "`jwks_url`").await;
    assert!(other.posts("/keys").is_empty());

    let sandbox = &company.cluster.sandbox;
    sandbox.write("corp.yaml", format!("{}jwks_url: {}\n", sandbox.read("corp.yaml"), other.url("/keys")));
    company.admin("issuer add corp.yaml").await.exits(0);
    company.log_in("ann", "sre", "ann").await.exits(0);
}

#[tokio::test]
async fn keys_come_through_the_issuers_proxy() {
    // Nothing listens at the provider's own address, so only the proxy can answer for it.
    let (proxy, address) = (HttpReceiver::start().await, unused_address());
    let signer = Signer::new(&format!("http://{address}"), "first");
    signer.publish(&proxy);
    let settings = format!("url: http://{address}\nproxy: {}", proxy.url(""));
    let company = Company::with_issuer(Cluster::start(0).await, signer, &settings).await;
    company.log_in("ann", "sre", "ann").await.exits(0);
    assert_eq!(proxy.posts("/keys")[0].header("host"), address);
}
