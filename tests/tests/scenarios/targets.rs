//! A target picks the hosts that it says, and a mistake in one runs nothing.

use leasehand_client::RunFilter;
use leasehand_tests::harness::Cluster;

async fn fleet() -> Cluster {
    let mut cluster = Cluster::start(0).await;
    cluster.add_host("web-1", &[("role", "web"), ("env", "prod")]).await;
    cluster.add_host("web-2", &[("role", "web"), ("env", "test")]).await;
    cluster.add_host("db-1", &[("role", "db"), ("env", "prod")]).await;
    cluster
}

#[tokio::test]
async fn run_and_hosts_agree_on_what_a_target_matches() {
    let cluster = fleet().await;
    cluster.sandbox.write("names", "\u{feff}WEB-2 \r\n\r\ndb-1\r\n");
    let by_fact = format!("fact.arch={}&!web-*", cluster.client.hosts("db-1").await.unwrap()[0].facts["arch"]);
    let cases: [(&str, &[&str]); 10] = [
        ("all", &["db-1", "web-1", "web-2"]),
        ("WEB-1", &["web-1"]),
        ("web-[1:2]", &["web-1", "web-2"]),
        ("db-[1],web-[1-2,2]&env=test", &["db-1", "web-2"]),
        ("web-*", &["web-1", "web-2"]),
        ("env=prod&!db-1", &["web-1"]),
        ("web-2,db-1", &["db-1", "web-2"]),
        ("role=db|role=web&env=test", &["db-1", "web-2"]),
        (&by_fact, &["db-1"]),
        ("@names", &["db-1", "web-2"]),
    ];
    for (target, hosts) in cases {
        assert_eq!(cluster.cli(["hosts", target, "--names"]).run().await.exits(0).sorted_lines(), hosts, "{target}");
        let ran = cluster.cli(["run", target, "--", "printenv", "LEASEHAND_HOST"]).run().await.exits(0);
        assert_eq!(ran.sorted_lines(), hosts.iter().map(|host| format!("{host}: {host}")).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn a_mistaken_target_shows_the_right_spelling_and_runs_nothing() {
    let cluster = fleet().await;
    cluster.sandbox.write("empty", "");
    for (target, hint) in [
        ("role=wbe", "role=web"),
        ("wbe-1,db-1", "web-1"),
        ("all&!wbe-1", "web-1"),
        ("all&!env=prd", "env=prod"),
        ("role=web,!web-2", "role=web&!web-2"),
        ("role=web,env=prod", "role=web&env=prod"),
        ("role=db&env=test", "no host matches"),
        ("all&!web-[2-3]", "no host is named `web-3`"),
        ("web-[2:1]", "runs backwards"),
        ("@empty", "empty"),
        ("@absent", "absent"),
        ("", "target"),
    ] {
        cluster.cli(["run", target, "--", "true"]).run().await.exits(2).says(hint);
    }
    assert_eq!(cluster.client.runs(RunFilter::default(), 0).await.unwrap(), []);
}
