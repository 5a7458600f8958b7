//! What people are told, and what ends, when a login expires or is replaced, or its issuer moves.

use http::Response;
use leasehand_tests::harness::Cluster;
use leasehand_tests::receiver::HttpReceiver;
use serde_json::json;

use super::Company;
use super::provider::{Signer, URL};
use crate::users::by;

#[tokio::test]
async fn a_session_that_ends_with_its_login_says_so() {
    let company = Company::new(Cluster::start(1).await).await;
    let sandbox = &company.cluster.sandbox;
    sandbox.write("corp.yaml", sandbox.read("corp.yaml").replace("viewer, ttl: 1s", "operator, ttl: 6s"));
    company.admin("issuer add corp.yaml").await.exits(0);
    company.log_in("ann", "brief", "ann").await.exits(0);
    let ssh = by(&company.cluster, "ann", "ssh h1").args(["echo begun; sleep 600"]);
    let ended = ssh.run().await.exits(255).says("sign in again");
    // On a slow machine the login is over before the session begins.
    assert!(ended.stdout.is_empty() || ended.stderr.contains("your login has expired"), "{ended:?}");
}

#[tokio::test]
async fn a_persons_login_ends_the_one_that_it_replaces_and_a_pipelines_does_not() {
    let (cluster, server) = (Cluster::start(0).await, HttpReceiver::start().await);
    let url = server.url("");
    let signer = Signer::new(&url, "first");
    // One document serves for discovery, the keys and both steps of the device flow.
    let answer = json!({
        "issuer": url, "jwks_uri": url, "device_authorization_endpoint": url, "token_endpoint": url,
        "keys": signer.jwks()["keys"], "id_token": signer.token_of("ann", "sre"),
        "device_code": "device", "user_code": "user", "verification_uri": url, "interval": 1,
    });
    server.respond(move |_| Response::new(answer.to_string()));
    let company = Company::with_issuer(cluster, signer, &format!("url: {url}")).await;
    for copy in ["first", "second"] {
        company.log_in("ann", "dev", "ann").await.exits(0);
        company.cluster.sandbox.program("cp").args(["-a", "ann", copy]).run().await.exits(0);
    }
    company.by("ann", "login --device").await.exits(0);
    company.wait_for_denial("second").await.says("has ended");
    company.by("first", "whoami").await.exits(0);
    assert_eq!(company.by("ann", "whoami --json").await.exits(0).json()["role"], "operator");
}

#[tokio::test]
async fn a_revoked_person_stays_out_when_their_provider_moves() {
    const MOVED: &str = "https://moved.invalid";
    let mut company = Company::new(Cluster::start(0).await).await;
    company.log_in("ann", "sre", "ann").await.exits(0);
    company.log_in("bob", "sre", "bob").await.exits(0);
    company.admin("user revoke ann@corp").await.exits(0);
    let sandbox = &company.cluster.sandbox;
    sandbox.write("corp.yaml", sandbox.read("corp.yaml").replace(URL, MOVED));
    company.admin("issuer add corp.yaml").await.exits(0);

    let [ann, bob] = ["ann", "bob"].map(|name| company.signer.token(&json!({"iss": MOVED, "sub": name})));
    company.trade(&bob, "bob").await.exits(0);
    company.trade(&ann, "ann").await.exits(4).says("user ann@corp is revoked");
    company.cluster.controllers[0].restart();
    company.trade(&ann, "ann").await.exits(4).says("user ann@corp is revoked");
    company.admin("user reinstate ann@corp").await.exits(0);
    company.trade(&ann, "ann").await.exits(0);

    // Each has two names by now, and either stands for both.
    company.admin("user revoke bob@corp").await.exits(0);
    company.wait_for_denial("bob").await.says("is revoked");
    let bob = company.signer.token(&json!({"iss": MOVED, "sub": "bob", "jti": "another"}));
    company.trade(&bob, "bob").await.exits(4).says("is revoked");
    company.admin("user reinstate bob@corp").await.exits(0);
    company.trade(&bob, "bob").await.exits(0);
}
