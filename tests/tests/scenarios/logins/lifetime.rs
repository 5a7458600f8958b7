//! A login ends with its time, a logout or a revocation, and its user's record outlives it.

use std::path::Path;
use std::time::{Duration, SystemTime};

use leasehand_proto::v1::{self, enrolment_client::EnrolmentClient};
use leasehand_tests::harness::{Cluster, wait_for, wait_until};
use leasehand_transport::{Credentials, Trust};
use tonic::Code;

use super::Company;
use crate::access::dial;
use crate::config::Prints;
use crate::users::by;

#[tokio::test]
async fn a_logins_certificate_never_renews() {
    let company = Company::new(Cluster::start(0).await).await;
    let renew = async |profile: &str| {
        let login = Credentials::load(Path::new(&company.cluster.sandbox.work(profile))).unwrap();
        let signing_request = login.signing_request().unwrap().into();
        let request = v1::RenewRequest { name: "ann@corp".into(), user: true, signing_request };
        let mut enrolment = EnrolmentClient::new(dial(&company.cluster, Trust::Anonymous(&login)).await);
        enrolment.renew(request).await.unwrap_err().code()
    };
    company.log_in("ann", "sre", "live").await.exits(0);
    assert_eq!(renew("live").await, Code::FailedPrecondition);

    company.log_in("ann", "brief", "brief").await.exits(0);
    let certificate = company.cluster.sandbox.read("brief/cert.pem");
    company.wait_for_denial("brief").await.says("sign in again");
    let brief = Credentials::load(Path::new(&company.cluster.sandbox.work("brief"))).unwrap();
    wait_until("its certificate to expire", || SystemTime::now() > brief.validity().end + Duration::from_secs(1)).await;
    company.by("brief", "hosts").await.exits(4).says("expired").says("sign in again");
    assert_eq!(renew("brief").await, Code::PermissionDenied);
    assert_eq!(company.cluster.sandbox.read("brief/cert.pem"), certificate);
    company.by("live", "whoami").await.exits(0);

    // The profile remembers its link.
    company.cluster.sandbox.write("token", company.signer.token_of("ann", "dev"));
    company.by("brief", "login --token-file token").await.exits(0);
    company.by("brief", "whoami").await.exits(0).prints("viewer");
}

#[tokio::test]
async fn a_logout_ends_every_copy_of_one_login_and_its_users_schedules_go_on() {
    let company = Company::new(Cluster::start(1).await).await;
    let (sandbox, token) = (&company.cluster.sandbox, company.signer.token_of("ann", "sre"));
    company.trade(&token, "ann").await.exits(0);
    sandbox.program("cp").args(["-a", "ann", "copy"]).run().await.exits(0);
    sandbox.write("tick.yaml", "name: tick\nevery: 1s\nworkflow: {hosts: h1, steps: [run: id]}\n");
    company.by("ann", "schedule add tick.yaml").await.exits(0);
    company.by("ann", "logout").await.exits(0).prints("signed ann@corp out");
    assert_eq!(sandbox.read("ann/key.pem"), "");
    company.wait_for_denial("copy").await.says("has ended");
    company.trade(&token, "ann").await.exits(4).says("used already");

    let newest = async || company.cluster.client.schedule("tick").await.unwrap().last_run;
    let before = newest().await;
    let run = wait_for("the schedule to fire", async || newest().await.filter(|run| Some(*run) > before)).await;
    assert!(company.cluster.transcript(run).await.stdout().starts_with("uid="));

    company.admin("user revoke ann@corp").await.exits(0);
    assert!(company.cluster.client.schedule("tick").await.unwrap().paused);
}

#[tokio::test]
async fn a_revoked_person_loses_every_login_and_gets_none_until_reinstated() {
    let company = Company::new(Cluster::start(1).await).await;
    for (subject, group, profile) in [("ann", "sre", "desk"), ("ann", "dev", "laptop"), ("bob", "sre", "bob")] {
        company.log_in(subject, group, profile).await.exits(0);
    }
    let follower = by(&company.cluster, "laptop", "events --follow").spawn();
    wait_for("the follower to print", async || {
        company.admin("emit ping").await.exits(0);
        follower.stdout().contains("ping").then_some(())
    })
    .await;
    company.admin("user revoke ann@corp").await.exits(0);
    follower.wait().await.exits(4).says("revoked");
    company.by("desk", "run h1 -- true").await.exits(4).says("revoked");
    company.log_in("ann", "sre", "new").await.exits(4).says("ann@corp is revoked");
    company.by("bob", "run h1 -- true").await.exits(0);

    company.by("bob", "user reinstate ann@corp").await.exits(4);
    company.admin("user reinstate ann@corp").await.exits(0);
    company.log_in("ann", "sre", "new").await.exits(0);
    company.by("new", "run h1 -- true").await.exits(0);
    company.by("desk", "whoami").await.exits(4).says("has ended");
    company.admin("audit --user admin").await.exits(0).prints("reinstated");
}
