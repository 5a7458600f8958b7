//! A cluster moves from the latest public release's real binaries to this build's, and back, under a running workflow.

use std::path::{Path, PathBuf};
use std::time::Duration;

use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, ClusterBuilder, Launch, Process, binaries, wait_for};
use serde_json::{Value, json};

use super::release::{install, install_on_controller, old_binaries, runs_from};

/// The jobs hold a lock, so a restart that outlasted the lease would rightly end them. This one allows for a busy machine.
const LEASE: Duration = Duration::from_secs(60);
const HOSTS: [&str; 2] = ["h1", "h2"];
const SECRET: &str = "throwaway-value";
/// One stage of the workflow on one host. It runs until the test lets it go.
const STAGE: &str = r#"echo "$NAME" >> starts; echo "$NAME begins with $TOKEN"
    until [ -e "gate-$STAGE" ]; do sleep 0.1; done; echo "$NAME ends""#;
const RULE: &str = "name: greet\nmatch: greet\nworkflow: {hosts: h2, steps: [{run: [echo, '{{ event.data.n }}']}]}";

#[tokio::test]
async fn three_controllers_are_upgraded_one_by_one_and_taken_back_under_a_running_workflow() {
    let Some(old) = old_binaries() else { return };
    let (new, etcd) = (binaries(), EtcdCluster::start(1).await);
    let mut site = Site::start(Cluster::builder().etcd(etcd.endpoints(), 3), &old, 6).await;
    let first_leader = site.cluster.leader().await;
    let [early, late] = [1, 2].map(|offset| (first_leader + offset) % 3);

    // An old leader has a new follower.
    install_on_controller(&mut site.cluster, early, &new).await;
    site.assert_leader_runs_from(&old).await;
    site.finish_stage().await;

    // A new leader has an old follower. If the old one wins the election, its restart hands over to a new one.
    install_on_controller(&mut site.cluster, first_leader, &new).await;
    if site.cluster.leader().await == late {
        install_on_controller(&mut site.cluster, late, &old).await;
    }
    site.assert_leader_runs_from(&new).await;
    site.finish_stage().await;

    // Only the agents and the CLI are old.
    install_on_controller(&mut site.cluster, late, &new).await;
    site.finish_stage().await;

    // A new agent takes over the job of an old supervisor. The other agent stays old to the end.
    install(&mut site.cluster.agents[0], &new).await;
    site.finish_stage().await;

    // Nothing new has been used, so the old controllers can return. They then serve a new agent.
    for index in 0..3 {
        install_on_controller(&mut site.cluster, index, &old).await;
    }
    site.finish_stage().await;

    install(&mut site.cluster.agents[0], &old).await;
    site.finish_stage().await;
    site.assert_nothing_was_lost_or_repeated().await;
}

#[tokio::test]
async fn a_single_controller_is_upgraded_and_taken_back_under_a_running_workflow() {
    let Some(old) = old_binaries() else { return };
    let mut site = Site::start(Cluster::builder(), &old, 3).await;
    for binaries in [binaries(), old.clone(), binaries()] {
        install_on_controller(&mut site.cluster, 0, &binaries).await;
        install(&mut site.cluster.agents[0], &binaries).await;
        site.finish_stage().await;
    }
    site.assert_nothing_was_lost_or_repeated().await;
}

#[tokio::test]
async fn a_dry_run_never_reaches_the_release_and_a_plain_transfer_still_does() {
    let Some(old) = old_binaries() else { return };
    let mut cluster = Cluster::builder().binaries(&old).lease(LEASE).start().await;
    let (src, dest) = (cluster.sandbox.write("src", "text"), cluster.sandbox.work("dest"));
    let sync = cluster.cli(["sync", &src, &format!("h1:{dest}"), "--wait-online", "1m"]);
    let dry_run = sync.clone().args(["--dry-run"]);
    let refused = dry_run.run().await.says("the controller does not know this request; upgrade it");
    assert!(!refused.status.success());

    install_on_controller(&mut cluster, 0, &binaries()).await;
    dry_run.run().await.exits(1).says("the agent of h1 does not know the feature");
    assert!(!Path::new(&dest).exists());
    sync.args(["--checksum", "--follow-unsafe-links"]).run().await.exits(0);
    let fetch = cluster.cli(["fetch", &format!("h1:{dest}"), "--wait-online", "1m"]);
    fetch.clone().args(["from-old"]).run().await.exits(0);

    install(&mut cluster.agents[0], &binaries()).await;
    fetch.args(["by-old"]).installed_in(&old).run().await.exits(0);
    assert_eq!(["from-old/h1/dest", "by-old/h1/dest"].map(|name| cluster.sandbox.read(name)), ["text"; 2]);
    cluster.controllers[0].stop().await.exits(0);
    cluster.controllers[0].launch.clone().installed_in(&old).run().await.exits(2).says("has format 2");
}

/// A cluster that the old release set up, with a workflow that the old CLI submitted and still follows.
struct Site {
    follower: Process,
    cluster: Cluster,
    old: PathBuf,
    run: String,
    /// The stage whose jobs are running. It counts from 0.
    stage: usize,
    stages: usize,
}

impl Site {
    async fn start(builder: ClusterBuilder, old: &Path, stages: usize) -> Site {
        let cluster = builder.binaries(old).hosts(HOSTS.len()).lease(LEASE).start().await;
        assert!(cluster.controllers.iter().chain(&cluster.agents).all(|daemon| runs_from(daemon, old)));
        let cli = |args: &[&str]| cluster.cli(args).installed_in(old);
        let mut setting = cli(&["secret", "set", "token"]).spawn();
        setting.send(SECRET.as_bytes());
        setting.close_stdin();
        setting.wait().await.exits(0);
        cli(&["rule", "add", &cluster.sandbox.write("rule.yaml", RULE)]).run().await.exits(0);

        let workflow = json!({
            "hosts": "all",
            "inputs": {"stages": Vec::from_iter(0..stages)},
            "steps": [{
                "id": "stage", "loop": "inputs.stages", "shell": STAGE, "cwd": cluster.sandbox.work(""),
                "env": {"STAGE": "{{ item }}", "NAME": "{{ host.name }}-{{ item }}"},
                "secrets": {"TOKEN": "token"}, "lock": "rollout:2",
            }],
        });
        let follower = cli(&["apply", &cluster.sandbox.write("workflow.yaml", workflow.to_string())]).spawn();
        let run = wait_for("the workflow's run", async || cluster.client.run("last").await.ok()).await.id.to_string();
        let site = Site { follower, cluster, old: old.into(), run, stage: 0, stages };
        site.wait_for_stage().await;
        site
    }

    /// Checks that the cluster takes new work as it now is, and then moves the workflow on by one stage.
    async fn finish_stage(&mut self) {
        for address in &self.cluster.addresses {
            let args = ["run", "all", "--controller", address, "--wait-online", "1m", "--", "echo", "hello"];
            for cli in [self.old_cli(&args), self.cluster.cli(args)] {
                assert_eq!(cli.run().await.exits(0).sorted_lines(), ["h1: hello", "h2: hello"]);
            }
        }
        self.old_cli(&["emit", "greet", "--data", &json!({"n": self.stage}).to_string()]).run().await.exits(0);
        wait_for("the rule's run", async || (self.reactions().await.len() == self.stage + 1).then_some(())).await;
        for listing in [&["status"][..], &["hosts"], &["rule", "list"], &["audit"], &["show", &self.run]] {
            self.json(listing).await;
        }
        assert_eq!(self.json(&["locks"]).await[0]["holder_count"], HOSTS.len());

        self.cluster.sandbox.write(&format!("gate-{}", self.stage), "");
        self.stage += 1;
        if self.stage < self.stages {
            self.wait_for_stage().await;
        }
    }

    async fn wait_for_stage(&self) {
        for host in HOSTS {
            self.follower.wait_to_print(&format!("{host}-{} begins", self.stage)).await;
        }
    }

    async fn assert_leader_runs_from(&self, binaries: &Path) {
        assert!(runs_from(&self.cluster.controllers[self.cluster.leader().await], binaries));
    }

    async fn assert_nothing_was_lost_or_repeated(self) {
        assert_eq!(self.stage, self.stages);
        assert!(runs_from(&self.cluster.agents[1], &self.old));
        let attached = self.old_cli(&["attach", &self.run]).run().await.exits(0);
        let shown = self.json(&["show", &self.run]).await;
        assert_eq!(shown["counts"], json!({"succeeded": HOSTS.len() * self.stages}));
        assert!(shown["jobs"].as_array().unwrap().iter().all(|job| job["attempts"].as_array().unwrap().len() == 1));

        let mut greetings = Vec::new();
        for run in self.reactions().await {
            greetings.push(self.old_cli(&["logs", run["id"].as_str().unwrap()]).run().await.exits(0).stdout);
        }
        greetings.sort();
        assert_eq!(greetings, Vec::from_iter((0..self.stages).map(|stage| format!("{stage}\n"))));

        let (followed, starts) = (self.follower.wait().await.exits(0), self.cluster.sandbox.read("starts"));
        for host in HOSTS {
            let of_host = |text: &str| Vec::from_iter(text.lines().filter(|it| it.starts_with(host)).map(String::from));
            assert_eq!(of_host(&starts), Vec::from_iter((0..self.stages).map(|stage| format!("{host}-{stage}"))));
            let lines = |n| ["begins with ***", "ends"].map(|words| format!("{host} stage[{n}]: {host}-{n} {words}"));
            let expected = Vec::from_iter((0..self.stages).flat_map(lines));
            assert_eq!(of_host(&followed.stdout), expected);
            assert_eq!(of_host(&attached.stdout), expected);
        }
    }

    async fn reactions(&self) -> Vec<Value> {
        serde_json::from_value(self.json(&["runs", "--rule", "greet", "--state", "succeeded"]).await).unwrap()
    }

    async fn json(&self, args: &[&str]) -> Value {
        self.old_cli(args).args(["--json"]).run().await.exits(0).json()
    }

    fn old_cli(&self, args: &[&str]) -> Launch {
        self.cluster.cli(args).installed_in(&self.old)
    }
}
