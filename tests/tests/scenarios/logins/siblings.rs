//! Logins of one subject with different grants gain nothing from each other.

use leasehand_tests::harness::{Cluster, wait_for};

use super::Company;
use crate::config::Prints;

/// `wide` may use `h1`, and `narrow` only `web-1`. The latest login is the wide one.
async fn two_logins() -> Company {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    let company = Company::new(cluster).await;
    company.log_in("ci", "web", "narrow").await.exits(0);
    company.log_in("ci", "sre", "wide").await.exits(0);
    company
}

#[tokio::test]
async fn a_narrow_login_does_not_own_what_a_wide_one_has_made() {
    let company = two_logins().await;
    let (sandbox, workflow) = (&company.cluster.sandbox, "workflow: {hosts: h1, steps: [run: [sleep, '600']]}");
    for (kind, settings) in [("runbook", ""), ("schedule", "every: 1d"), ("rule", "match: app/*")] {
        sandbox.write("made.yaml", format!("name: made\n{settings}\n{workflow}\n"));
        company.by("wide", &format!("{kind} add made.yaml")).await.exits(0);
        company.by("narrow", &format!("{kind} remove made")).await.exits(4).says("a login with another grant");
    }
    company.by("narrow", "schedule resume made").await.exits(4);
    for start in ["start made --detach", "run h1 --detach -- sleep 600"] {
        let run = company.by("wide", start).await.exits(0).stdout.trim().to_owned();
        for command in ["logs", "pause", "cancel"] {
            company.by("narrow", &format!("{command} {run}")).await.exits(4);
        }
        company.by("wide", &format!("cancel {run}")).await.exits(0);
    }
}

#[tokio::test]
async fn a_narrow_logins_schedule_gets_no_more_from_a_runbook_of_a_wide_one() {
    let company = two_logins().await;
    let sandbox = &company.cluster.sandbox;
    sandbox.write("deploy.yaml", "name: deploy\nworkflow: {hosts: all, steps: [run: id]}\n");
    company.by("wide", "runbook add deploy.yaml").await.exits(0);
    sandbox.write("tick.yaml", "name: tick\nevery: 1d\nrunbook: deploy\n");
    company.by("narrow", "schedule add tick.yaml").await.exits(0);
    company.admin("schedule run tick").await.exits(0).prints("uid=");
    assert_eq!(company.admin("runs --json").await.exits(0).json()[0]["hosts"], 1);
}

#[tokio::test]
async fn an_approval_from_before_a_revocation_stays_void_after_reinstating() {
    let company = Company::new(Cluster::start(1).await).await;
    let runbook = "name: gated\napprove: {by: [group/sre], count: 2}\nworkflow: {hosts: h1, steps: [run: id]}\n";
    company.cluster.sandbox.write("gated.yaml", runbook);
    company.admin("runbook add gated.yaml").await.exits(0);
    let run = company.admin("start gated --detach").await.exits(0).stdout.trim().to_owned();
    let approve = async |name: &str| {
        company.log_in(name, "sre", name).await.exits(0);
        company.by(name, &format!("approve {run} --yes")).await.exits(0);
        company.cluster.client.run(&run).await.unwrap().approvals[0].approved_by.clone()
    };
    assert_eq!(approve("ann").await, ["ann@corp"]);
    company.log_in("bob", "sre", "bob").await.exits(0);
    for name in ["ann", "bob"] {
        company.admin(&format!("user revoke {name}@corp")).await.exits(0);
        company.admin(&format!("user reinstate {name}@corp")).await.exits(0);
    }
    let approvers = async || company.cluster.client.run(&run).await.unwrap().approvals.remove(0).approved_by;
    wait_for("the approval to be dropped", async || approvers().await.is_empty().then_some(())).await;
    assert_eq!(approve("ann").await, ["ann@corp"]);
    assert_eq!(approve("bob").await, ["ann@corp", "bob@corp"]);
}

#[tokio::test]
async fn logins_that_match_one_grant_by_different_values_own_the_same_work() {
    let company = Company::new(Cluster::start(1).await).await;
    let sandbox = &company.cluster.sandbox;
    let grant = "  - {claims: {groups: [day, night]}, role: operator, hosts: h1}\n";
    sandbox.write("corp.yaml", sandbox.read("corp.yaml") + grant);
    company.admin("issuer add corp.yaml").await.exits(0);
    for group in ["day", "night"] {
        company.log_in("ann", group, group).await.exits(0);
    }
    sandbox.write("tick.yaml", "name: tick\nevery: 1d\nworkflow: {hosts: h1, steps: [run: id]}\n");
    company.by("day", "schedule add tick.yaml").await.exits(0);
    company.by("night", "schedule remove tick").await.exits(0);
}
