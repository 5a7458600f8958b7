//! A host's own facts, its clock and its disks reach `hosts` when they change, and cost nothing while they do not.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use leasehand_controller::layout;
use leasehand_controller::store::{Span, Store};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, FakeClock, binaries, is_root, procfs, skip, wait_for, wait_until};
use serde_json::json;

use super::{printed, private_host};
use crate::upgrades::release::{install_on_controller, old_binaries};

/// Puts a file into the directory whole, since the agent may look at any moment.
fn put(cluster: &Cluster, name: &str, mode: u32, text: &str) {
    let (dir, draft) = (cluster.sandbox.path("facts.d"), cluster.sandbox.path("draft"));
    fs::create_dir_all(&dir).unwrap();
    fs::write(&draft, text).unwrap();
    fs::set_permissions(&draft, Permissions::from_mode(mode)).unwrap();
    fs::rename(draft, format!("{dir}/{name}")).unwrap();
}

async fn start_agent(cluster: &mut Cluster) {
    let config = cluster.sandbox.write("agent.toml", format!("facts-dir = {:?}", cluster.sandbox.path("facts.d")));
    let token = cluster.token(&[]).await;
    let agent = cluster.agent("h1", &token).args(["--config", &config]).env("LEASEHAND_TOKEN", token);
    cluster.start_agent("h1", agent).await;
}

/// An agent picks among the controllers at random, so this restarts it until it picks the one that does not lead.
async fn start_agent_at_follower(cluster: &mut Cluster) {
    start_agent(cluster).await;
    let attached = format!("attached to {} ", cluster.addresses[1 - cluster.leader().await]);
    wait_for("an attach to the follower", async || {
        let agent = &mut cluster.agents[0];
        agent.process().wait_to_print("attached to").await;
        let is_there = agent.process().stderr().contains(&attached);
        if !is_there {
            agent.restart();
        }
        is_there.then_some(())
    })
    .await;
}

async fn wait_for_fact(cluster: &Cluster, key: &str, value: Option<&str>) -> BTreeMap<String, String> {
    wait_for(&format!("{key} to be {value:?}"), async || {
        let facts = cluster.client.hosts("h1").await.ok()?.pop()?.facts;
        (facts.get(key).map(String::as_str) == value).then_some(facts)
    })
    .await
}

#[tokio::test]
async fn files_and_programs_give_facts_for_targets_and_templates() {
    let mut cluster = Cluster::start(0).await;
    put(&cluster, "rack", 0o644, "r12\n");
    put(&cluster, "rack~", 0o644, "r11\n");
    put(&cluster, "App.ini", 0o644, "\u{feff}[db]\r\nPort = 5432\r\n");
    let program = "#!/bin/sh\nsleep 600 &\necho \"{\\\"roles\\\": [\\\"web\\\", \\\"${LEASEHAND_TOKEN-db}\\\"]}\"";
    put(&cluster, "probe.sh", 0o755, program);
    start_agent(&mut cluster).await;
    let mut facts = wait_for_fact(&cluster, "local.rack", Some("r12")).await;
    facts.retain(|key, _| key.starts_with("local.") || key == "failed_facts");
    assert_eq!(json!(facts), json!({"local.rack": "r12", "local.app.db.port": "5432", "local.probe.roles": "web db"}));

    let step = json!({"run": ["echo", "{{ host.facts['local.app.db.port'] }}"]});
    let workflow = json!({"hosts": "fact.local.rack=r12&fact.local.probe.roles=db", "steps": [step]});
    let file = cluster.sandbox.write("flow.yaml", workflow.to_string());
    assert_eq!(cluster.cli(["apply", &file, "--json"]).run().await.exits(0).json()["jobs"][0]["stdout"], "5432\n");
}

#[tokio::test]
async fn a_file_that_is_broken_or_not_roots_alone_is_named_and_spoils_no_other() {
    let mut cluster = Cluster::start(0).await;
    let (ran, pid) = (cluster.sandbox.work("ran"), cluster.sandbox.work("pid"));
    let mut broken = vec![
        ("a.json", 0o644, "{\"a\": }".to_owned(), "not valid JSON"),
        ("b", 0o755, "#!/bin/sh\necho a=1; exit 3".into(), "exited with code 3"),
        ("c", 0o755, "#!/bin/sh\nexec yes a=1".into(), "more than 64 KiB"),
        ("d", 0o755, format!("#!/bin/sh\nsleep 600 & echo $! >{pid}; wait"), "did not end within 10 s"),
        ("e", 0o777, format!("#!/bin/sh\ntouch {ran}"), "other users can write"),
        ("f", 0o755, "a=1".into(), "begin it with #!"),
        ("g", 0o644, "#!/bin/sh\na=1".into(), "chmod +x"),
        ("h", 0o644, "x".repeat(13 << 10), "would pass 12 KiB"),
    ];
    if is_root() {
        broken.push(("i", 0o755, format!("#!/bin/sh\ntouch {ran}"), "belongs to uid 4101"));
    }
    broken.iter().for_each(|(name, mode, text, _)| put(&cluster, name, *mode, text));
    _ = std::os::unix::fs::chown(cluster.sandbox.path("facts.d/i"), Some(4101), None);
    put(&cluster, "sound", 0o644, "yes");
    // The first link leads through a directory in which anyone can swap the second.
    symlink(cluster.sandbox.path("facts.d/sound"), cluster.sandbox.work("link")).unwrap();
    symlink(cluster.sandbox.work("link"), cluster.sandbox.path("facts.d/through")).unwrap();
    symlink("sound", cluster.sandbox.path("facts.d/direct")).unwrap();
    start_agent(&mut cluster).await;

    let facts = wait_for_fact(&cluster, "local.sound", Some("yes")).await;
    assert_eq!(Vec::from_iter(facts.keys().filter(|key| key.starts_with("local."))), ["local.direct", "local.sound"]);
    let log = cluster.agents[0].process().stderr();
    for (name, _, _, cause) in broken {
        assert!(log.lines().any(|line| line.contains(&format!("/{name}\" gives")) && line.contains(cause)), "{log}");
    }
    assert!(!fs::exists(ran).unwrap());
    let sleeper = cluster.sandbox.pid_in("pid").await;
    wait_until("the slow program's child to be killed", || !procfs::is_alive(sleeper)).await;
    assert!(cluster.cli(["hosts"]).run().await.exits(0).stdout.contains("no facts from a.json b c d"));
}

#[tokio::test]
async fn a_restart_keeps_the_facts_of_a_program_that_is_slow() {
    let mut cluster = Cluster::start(0).await;
    put(&cluster, "rack", 0o755, "#!/bin/sh\necho r1");
    start_agent(&mut cluster).await;
    wait_until("the facts to be saved", || fs::exists(cluster.agent_dir("h1") + "/facts.json").unwrap()).await;
    cluster.agents[0].stop().await.exits(0);
    put(&cluster, "rack", 0o755, "#!/bin/sh\nexec sleep 600");
    cluster.agents[0].launch = cluster.agents[0].launch.clone().args(["--slots", "7"]);
    cluster.agents[0].restart();
    let host =
        wait_for("the attach", async || cluster.client.hosts("h1").await.ok()?.pop().filter(|host| host.slots == 7));
    assert_eq!(host.await.facts["local.rack"], "r1");
}

#[tokio::test]
async fn a_change_reaches_the_leader_through_a_follower_and_no_change_writes_nothing() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    put(&cluster, "rack", 0o644, "r1");
    start_agent_at_follower(&mut cluster).await;
    put(&cluster, "rack", 0o644, "r2");
    wait_for_fact(&cluster, "local.rack", Some("r2")).await;
    let log = cluster.agents[0].process().stderr();
    assert_eq!(log.matches("attached to").count(), 1, "{log}");

    // Each run of this program touches its file, so that the agent runs it again at its next look.
    let (store, runs) = (etcd.store(&[0]).await, cluster.sandbox.work("runs"));
    put(&cluster, "rack", 0o755, &format!("#!/bin/sh\necho r2; echo >>{runs}; touch \"$0\""));
    let host_record = async || store.range(&Span::prefix(layout::HOSTS), 1, None).await.unwrap().items.remove(0);
    let before = host_record().await;
    wait_until("three more looks", || cluster.sandbox.read("runs").len() >= 3).await;
    assert_eq!(host_record().await, before);
}

#[tokio::test]
async fn a_leader_of_the_first_release_ignores_a_change_and_its_successor_is_told() {
    let Some(old) = old_binaries() else { return };
    let etcd = EtcdCluster::start(1).await;
    let builder = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).lease(Duration::from_secs(20));
    let mut cluster = builder.binaries(&old).start().await;
    let leader = cluster.leader().await;
    install_on_controller(&mut cluster, 1 - leader, &binaries()).await;
    put(&cluster, "rack", 0o644, "r1");
    start_agent_at_follower(&mut cluster).await;

    put(&cluster, "rack", 0o644, "r2");
    let saved = cluster.agent_dir("h1") + "/facts.json";
    wait_until("the agent to see it", || fs::read_to_string(&saved).is_ok_and(|text| text.contains("r2"))).await;
    // The result follows the change on the same link.
    cluster.cli(["run", "h1", "--", "true"]).run().await.exits(0);
    wait_for_fact(&cluster, "local.rack", Some("r1")).await;
    let log = cluster.controllers[1 - leader].process().stderr();
    assert!(!log.contains("only a newer version knows"), "{log}");

    install_on_controller(&mut cluster, leader, &binaries()).await;
    wait_for_fact(&cluster, "local.rack", Some("r2")).await;
}

#[tokio::test]
async fn hosts_shows_a_skewed_clock_until_it_is_set_right() {
    let mut cluster = Cluster::builder().hosts(0).lease(Duration::from_secs(5)).start().await;
    let Some(clock) = FakeClock::new(&cluster.sandbox, "host.clock", 600) else {
        return skip("libfaketime (Debian's package is faketime)");
    };
    cluster.start_agent("h1", clock.apply(cluster.agent("h1", &cluster.token(&[]).await))).await;
    for (seconds, warning) in [(600, "clock 10m ahead"), (-1800, "clock 30m behind")] {
        clock.set(seconds);
        wait_for(warning, async || cluster.cli(["hosts"]).run().await.stdout.contains(warning).then_some(())).await;
        let listed = cluster.cli(["hosts", "fact.clock_skew=*", "--json"]).run().await.exits(0).json();
        assert_eq!(listed[0]["warnings"][0], warning);
    }
    clock.set(0);
    wait_for_fact(&cluster, "clock_skew", None).await;
    assert!(!cluster.cli(["hosts"]).run().await.exits(0).stdout.contains("clock"));
}

#[tokio::test]
async fn hosts_shows_a_disk_that_is_out_of_space_or_inodes_until_a_job_frees_it() {
    let Some(cluster) = private_host("mount -t tmpfs -o size=4m,nr_inodes=200 tmpfs /var", &[]).await else { return };
    for fill in ["cat /dev/zero >/var/junk", "cd /var; seq -f junk%g 300 | xargs touch"] {
        printed(&cluster, "root", &format!("{fill} || true")).await;
        wait_for_fact(&cluster, "full_disks", Some("/var")).await;
        assert!(cluster.cli(["hosts"]).run().await.exits(0).stdout.contains("disk full: /var"));
        cluster.cli(["run", "fact.full_disks=/var", "--shell", "rm /var/junk*"]).run().await.exits(0);
        wait_for_fact(&cluster, "full_disks", None).await;
    }
}
