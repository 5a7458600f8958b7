//! An issuer's tokens are traded for logins, each of which has the rights of the grant that it matched.

mod changes;
mod durability;
mod keys;
mod lifetime;
pub mod provider;
mod refusals;
mod siblings;

use leasehand_tests::harness::{Cluster, Output, wait_for};
use serde_json::{Value, json};

use self::provider::{Signer, URL};
use crate::config::{Prints, run};
use crate::users::by;

const GRANTS: &str = "\
grants:
  - {claims: {groups: sre}, role: operator, groups: [sre]}
  - {claims: {groups: web}, role: operator, hosts: role=web}
  - {claims: {groups: dev}, role: viewer}
  - {claims: {groups: brief}, role: viewer, ttl: 1s}
";

/// A cluster with the issuer `corp`.
struct Company {
    cluster: Cluster,
    signer: Signer,
    link: String,
}

impl Company {
    /// The issuer's keys are given as a file.
    async fn new(cluster: Cluster) -> Company {
        let signer = Signer::new(URL, "first");
        cluster.sandbox.write("jwks.json", signer.jwks().to_string());
        Company::with_issuer(cluster, signer, &format!("url: {URL}\njwks: jwks.json")).await
    }

    async fn with_issuer(cluster: Cluster, signer: Signer, settings: &str) -> Company {
        cluster.sandbox.write("corp.yaml", format!("name: corp\nclient_id: leasehand\n{settings}\n{GRANTS}"));
        run(&cluster, "issuer add corp.yaml").await.exits(0);
        let shown = run(&cluster, "issuer show corp --json").await.exits(0).json();
        Company { cluster, signer, link: shown["link"].as_str().unwrap().into() }
    }

    /// Trades a token, on a machine that has no profile.
    async fn trade(&self, token: &str, profile: &str) -> Output {
        let sandbox = &self.cluster.sandbox;
        let file = sandbox.write(&format!("{profile}.jwt"), format!("{token}\n"));
        sandbox.leasehand(["login", &self.link, "--token-file", &file, "--out", profile]).run().await
    }

    async fn log_in(&self, subject: &str, group: &str, profile: &str) -> Output {
        self.trade(&self.signer.token_of(subject, group), profile).await
    }

    async fn by(&self, profile: &str, line: &str) -> Output {
        by(&self.cluster, profile, line).run().await
    }

    async fn admin(&self, line: &str) -> Output {
        run(&self.cluster, line).await
    }

    /// A controller's copy of the logins may lag a change for a moment.
    async fn wait_for_denial(&self, profile: &str) -> Output {
        let denied = async || Some(self.by(profile, "whoami").await).filter(|output| !output.status.success());
        wait_for("a login to end", denied).await.exits(4)
    }

    async fn audit(&self, action: &str) -> Vec<Value> {
        let trail = self.admin("audit --json").await.exits(0).json();
        trail.as_array().unwrap().iter().filter(|entry| entry["action"] == action).cloned().collect()
    }
}

#[tokio::test]
async fn a_token_is_traded_for_a_profile_that_runs_commands_under_the_issuers_name() {
    let company = Company::new(Cluster::start(1).await).await;
    company.admin("issuer list").await.exits(0).prints(URL);
    let token = company.signer.token(&json!({"sub": "0042", "email": "Ann@example.com"}));
    company.trade(&token, "ann").await.exits(0).prints("signed in as ann@corp");
    let me = company.by("ann", "whoami --json").await.exits(0).json();
    let shown = ["name", "role", "issuer", "subject", "groups"].map(|key| me[key].clone());
    assert_eq!(json!(shown), json!(["ann@corp", "operator", "corp", "0042", ["sre"]]));
    assert!(me["expires_at"].is_string(), "{me}");
    company.by("ann", "run h1 -- echo hello").await.exits(0).prints("hello");
    assert_eq!(company.audit("run/submitted").await[0]["user"], "ann@corp");
    assert_eq!(company.audit("cluster/features/enabled").await[0]["user"], "admin");
    company.by("ann", "issuer add corp.yaml").await.exits(4);
    company.admin("audit --user ann@corp").await.exits(0).prints("as operator").prints("0042");
    for name in ["ann@corp", "bob@corp"] {
        company
            .admin(&format!("user add {name} --role admin --replace --out other"))
            .await
            .exits(2)
            .says("cannot be added");
    }
}

#[tokio::test]
async fn a_person_is_known_by_their_subject_whatever_name_they_claim() {
    let company = Company::new(Cluster::start(0).await).await;
    let mut names = Vec::new();
    for (subject, claimed) in [("1", "ann"), ("2", "ann"), ("1", "bob")] {
        let token = company.signer.token(&json!({"sub": subject, "preferred_username": claimed}));
        company.trade(&token, "profile").await.exits(0);
        names.push(company.by("profile", "whoami --json").await.exits(0).json()["name"].clone());
    }
    assert!(names[0] == "ann@corp" && names[1] != names[0] && names[2] == names[0], "{names:?}");
}

#[tokio::test]
async fn a_grant_with_no_claim_to_match_is_refused() {
    let cluster = Cluster::start(0).await;
    for grant in ["{role: admin}", "{claims: {}, role: admin}", "{claims: {sub: '*'}, role: admin}"] {
        cluster.sandbox.write("corp.yaml", format!("name: corp\nurl: {URL}\nclient_id: a\ngrants: [{grant}]\n"));
        run(&cluster, "issuer add corp.yaml").await.exits(2).says("corp.yaml:4:").says("needs a claim to match");
    }
    let mut issuer = leasehand_client::Issuer::default();
    (issuer.name, issuer.url, issuer.client_id) = ("corp".into(), URL.into(), "a".into());
    issuer.grants.push(leasehand_client::LoginGrant::default());
    let refusal = cluster.client.put_issuer(issuer).await.unwrap_err().to_string();
    assert!(refusal.contains("needs a claim to match"), "{refusal}");
    assert!(cluster.client.issuers().await.unwrap().is_empty());
}

#[tokio::test]
async fn each_live_login_of_one_subject_has_only_its_own_grant() {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    let company = Company::new(cluster).await;
    for group in ["dev", "web", "sre"] {
        company.log_in("ci", group, group).await.exits(0).prints("ci@corp");
    }
    company.by("dev", "run web-1 -- true").await.exits(4).says("viewer");
    company.by("web", "run web-1 -- true").await.exits(0);
    assert!(!company.by("web", "run h1 -- touch reached").await.status.success());
    assert_eq!(company.audit("run/submitted").await.len(), 1);

    // Nor does a later login with fewer rights take any from an earlier one.
    company.log_in("ci", "dev", "later").await.exits(0);
    company.by("sre", "run h1 -- true").await.exits(0);
    assert_eq!(company.by("web", "whoami --json").await.exits(0).json()["hosts"], "role=web");
}

#[tokio::test]
async fn a_schedule_gains_nothing_from_another_login_of_its_author() {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    let company = Company::new(cluster).await;
    let schedule = "name: nightly\nevery: 1d\nworkflow: {hosts: all, steps: [shell: echo on $LEASEHAND_HOST]}\n";
    company.cluster.sandbox.write("nightly.yaml", schedule);
    company.log_in("ci", "web", "web").await.exits(0);
    company.by("web", "schedule add nightly.yaml").await.exits(0);
    company.log_in("ci", "sre", "sre").await.exits(0);
    let ran = company.admin("schedule run nightly").await.exits(0).prints("on web-1");
    assert!(!ran.stdout.contains("on h1"), "{ran:?}");
}

#[tokio::test]
async fn a_change_to_a_grant_binds_the_live_logins_and_removing_the_issuer_ends_them() {
    let company = Company::new(Cluster::start(1).await).await;
    company.log_in("ann", "sre", "ann").await.exits(0);
    let (sandbox, first) = (&company.cluster.sandbox, company.cluster.sandbox.read("corp.yaml"));
    sandbox.write("corp.yaml", first.replace("role: operator, groups", "role: viewer, groups"));
    company.admin("issuer add corp.yaml").await.exits(0);
    company.by("ann", "run h1 -- true").await.exits(4).says("viewer");

    company.admin("issuer remove corp").await.exits(0);
    company.wait_for_denial("ann").await.says("was changed or removed");
    company.log_in("ann", "sre", "again").await.exits(2).says("no issuer corp");
    sandbox.write("corp.yaml", first);
    company.admin("issuer add corp.yaml").await.exits(0);
    company.by("ann", "run h1 -- true").await.exits(4).says("sign in again");
}
