//! Whole workflows as users would write them: a rolling release, and everything in `examples/`.
//!
//! Every command that would touch this machine has a stand-in. That for a reboot leaves a file, on which the test kills
//! the agent with all of its jobs and starts it with a new boot id.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use leasehand_client::HostState;
use leasehand_tests::harness::{Cluster, Daemon, Launch, Output, wait_for, wait_until};
use serde_json::{Value, json};

use crate::workflows::{apply, states};

const RELEASE: &str = r#"
name: release
hosts: role=web
batch: [1, 25%]
run_lock: release
inputs: {version: {required: true}, root: {required: true}}
steps:
  - delegate: lb-1
    run: [./lbctl, disable, "{{ host.name }}"]
  - sync: {src: "files/{{ item }}", dest: "{{ inputs.root }}/{{ host.name }}/{{ item }}"}
    loop: [app.tar, hooks]
  - id: conf
    sync: {src: app.conf.j2, dest: "{{ inputs.root }}/{{ host.name }}/app.conf", template: true, mode: "0640"}
  - id: install
    shell: $LEASEHAND_HOST/hooks/install "$VERSION"
    env: {VERSION: "{{ inputs.version }}"}
    timeout: 10m
  - id: reboot
    reboot: true
    when: steps.conf.changed
  - id: health
    shell: grep -qv broken $LEASEHAND_HOST/installed
    retries: 2
    retry_delay: 10ms
  - delegate: lb-1
    run: [./lbctl, enable, "{{ host.name }}"]
always:
  - hosts: bastion
    id: report
    run: [echo, "release {{ run.id }} failed on {{ run.failed_hosts | length }} hosts"]
"#;

fn example(path: &str) -> String {
    format!("{}/../examples/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Copies an example into the sandbox, with stand-ins for some of its text.
fn adapted(cluster: &Cluster, path: &str, changes: &[(&str, &str)]) -> String {
    let text = changes.iter().fold(fs::read_to_string(example(path)).unwrap(), |text, (from, to)| {
        assert!(text.contains(from), "{path} no longer holds {from}");
        text.replace(from, to)
    });
    cluster.sandbox.write(path.rsplit('/').next().unwrap(), text)
}

fn program(cluster: &Cluster, name: &str, text: &str) -> String {
    let path = cluster.sandbox.write(name, format!("#!/bin/sh\n{text}\n"));
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

/// Hosts `ROLE-0` and so on, which are the cluster's first agents.
async fn fleet(role: &str, hosts: usize) -> Cluster {
    let mut cluster = Cluster::start(0).await;
    let touch = format!("touch {}$LEASEHAND_HOST", cluster.sandbox.work("reboot-"));
    let reboot = program(&cluster, "stand-in-reboot", &touch);
    for name in (0..hosts).map(|number| format!("{role}-{number}")) {
        let launch = cluster.agent(&name, &cluster.token(&[("role", role)]).await).args(["--reboot-command", &reboot]);
        cluster.agents.push(Daemon::start(launch, cluster.agent_dir(&name)));
    }
    for number in 0..hosts {
        cluster.wait_for_host(&format!("{role}-{number}"), HostState::Online).await;
    }
    cluster
}

#[tokio::test]
async fn the_upgrade_example_takes_old_agents_in_batches_until_none_is_behind() {
    let Some(old) = crate::upgrades::release::old_binaries() else { return };
    let mut cluster = Cluster::start(1).await;
    let names = ["old-0", "old-1", "old-2", "old-3", "old-4"];
    for name in names {
        let launch = cluster.agent(name, &cluster.token(&[]).await).installed_in(&old);
        cluster.start_agent(name, launch).await;
    }
    let behind = cluster.cli(["hosts", "--behind", "--names"]);
    let listed = behind.run().await.exits(0).stdout;
    assert_eq!(Vec::from_iter(listed.lines()), names);
    assert_eq!(cluster.cli(["hosts"]).run().await.exits(0).stdout.matches("agent 0.1.0 is behind").count(), 5);

    // The stand-in asks the test to restart its agent from this build, and waits for that as systemctl would.
    let asks = cluster.sandbox.work("restart-");
    let install = format!(
        "grep -q new $1 || exit; touch {asks}$LEASEHAND_HOST; while [ -e {asks}$LEASEHAND_HOST ]; do sleep 0.05; done"
    );
    cluster.sandbox.write("install.sh", install);
    let sent = format!("\"{}\"", cluster.sandbox.work("package-{{ host.name }}"));
    let changes = [("/var/cache/leasehand-agent.package", sent.as_str()), ("/usr/bin/leasehand-agent", "echo")];
    let file = adapted(&cluster, "upgrade-agents/upgrade.yaml", &changes);
    let package = format!("package={}", cluster.sandbox.write("new.deb", "new"));
    let hosts = format!("@{}", cluster.sandbox.write("behind", listed));
    let rollout = cluster.cli(["apply", &file, "--hosts", &hosts, "--input", &package, "--json"]).spawn();
    for (index, name) in names.iter().enumerate() {
        let asked = format!("{asks}{name}");
        wait_until("the job to ask for a restart", || Path::new(&asked).exists()).await;
        let agent = &mut cluster.agents[index + 1];
        agent.stop().await.exits(0);
        agent.launch = agent.launch.clone().installed_in(&leasehand_tests::harness::binaries());
        agent.restart();
        fs::remove_file(asked).unwrap();
    }
    let ended = rollout.wait().await.exits(0).json();
    assert!(ended["counts"] == json!({"succeeded": 15}) && ended["batches"].as_u64() > Some(2), "{ended}");
    assert_eq!(behind.run().await.exits(0).stdout, "");
}

#[tokio::test]
async fn the_lines_of_a_token_quote_their_url_and_a_refusal_makes_no_token() {
    let cluster = Cluster::start(0).await;
    let create = |args: &[&str]| cluster.cli(["token", "create", "--print"]).args(args);
    create(&["shell", "--package", "http://files.example.com/a.deb"]).run().await.exits(2).says("--sha256");
    create(&["shell", "--package", "https://files.example.com/a.zip"]).run().await.exits(2).says(".tar.gz");
    assert_eq!(cluster.client.tokens().await.unwrap().len(), 0);

    let url = "https://files.example.com/it's$(id).rpm?a=b&c=`id`";
    let made = create(&["shell", "--package", url, "--dial", "relay,[::1]:1", "--json"]).run().await.exits(0).json();
    let lines = made["enrol"].as_str().unwrap().lines();
    let values = Vec::from_iter(lines.skip_while(|line| !line.starts_with("controllers=")).take(5)).join("\n");
    let echo =
        cluster.sandbox.program("sh").args(["-c", &format!("{values}\necho \"$controllers $token $url $kind\"")]);
    let token = made["token"].as_str().unwrap();
    assert_eq!(echo.run().await.stdout, format!("controller = [\"relay:7410\",\"[::1]:1\"] {token} {url} .rpm\n"));
    assert!(create(&["cloud-init"]).run().await.exits(0).says("loopback").stdout.starts_with("#cloud-config\n"));
}

/// Runs a command, and reboots each host that asks. Returns their numbers too, in order.
async fn with_reboots(cluster: &mut Cluster, command: Launch) -> (Output, Vec<usize>) {
    let (process, mut rebooted) = (command.spawn(), Vec::new());
    while !process.has_exited() {
        let flag = |number: &usize| cluster.sandbox.work(&format!("reboot-web-{number}"));
        let asking = || (0..cluster.agents.len()).find(|number| Path::new(&flag(number)).exists());
        wait_until("a reboot or the run's end", || asking().is_some() || process.has_exited()).await;
        if let Some(number) = asking() {
            fs::remove_file(flag(&number)).unwrap();
            cluster.reboot(number);
            rebooted.push(number);
        }
    }
    rebooted.sort_unstable();
    (process.wait().await, rebooted)
}

#[tokio::test]
async fn a_release_rolls_over_ten_hosts_and_a_bad_one_stops_at_the_canary() {
    let mut cluster = fleet("web", 10).await;
    cluster.add_host("lb-1", &[]).await;
    cluster.add_host("bastion", &[]).await;
    let sandbox = cluster.sandbox.clone();
    fs::create_dir_all(sandbox.work("files/hooks")).unwrap();
    (0..10).for_each(|number| fs::create_dir(sandbox.work(&format!("web-{number}"))).unwrap());
    sandbox.write("files/app.tar", crate::noise(100_000));
    sandbox.write("app.conf.j2", "{{ host.name }} runs {{ inputs.version }}\n");
    program(&cluster, "files/hooks/install", "echo $1 > $LEASEHAND_HOST/installed");
    program(&cluster, "lbctl", "echo $LEASEHAND_HOST $* >> lb.log");
    let release = apply(&cluster, RELEASE).args(["--json", "--input", &format!("root={}", sandbox.path("work"))]);
    let version = |version| release.clone().args(["--input", &format!("version={version}")]);

    let (ran, rebooted) = with_reboots(&mut cluster, version("1.10")).await;
    assert_eq!((&ran.exits(0).json()["batches"], rebooted), (&json!(4), (0..10).collect()));
    for host in (0..10).map(|number| format!("web-{number}")) {
        assert_eq!(sandbox.read(&format!("{host}/app.conf")), format!("{host} runs 1.10\n"));
        assert_eq!(sandbox.read(&format!("{host}/installed")), "1.10\n");
        assert_eq!(fs::read(sandbox.work(&format!("{host}/app.tar"))).unwrap(), crate::noise(100_000));
    }
    let out_of_service = sandbox.read("lb.log").lines().fold((0, 0), |(now, most), line| {
        let now = if line.starts_with("lb-1 disable") { now + 1 } else { now - 1 };
        (now, now.max(most))
    });
    assert_eq!(out_of_service, (0, 3));

    let (again, rebooted) = with_reboots(&mut cluster, version("1.10")).await;
    assert_eq!((states(&again.exits(0).json(), "reboot").matches("skipped").count(), rebooted), (10, vec![]));

    sandbox.write("lb.log", "");
    let (bad, rebooted) = with_reboots(&mut cluster, version("broken")).await;
    let bad = bad.exits(1).says("web-0 health failed").json();
    assert_eq!((sandbox.read("lb.log").as_str(), rebooted), ("lb-1 disable web-0\n", vec![0]));
    assert_eq!(states(&bad, "install").matches("skipped").count(), 9);
    let report = bad["jobs"].as_array().unwrap().last().unwrap();
    assert_eq!(report["stdout"], format!("release {} failed on 1 hosts\n", bad["id"].as_str().unwrap()));
}

#[tokio::test]
async fn a_reboot_step_fails_if_its_command_does_and_times_out_if_the_host_stays_up() {
    let cluster = Cluster::start(1).await;
    let flow = |command| format!("hosts: h1\nsteps: [reboot: {{command: ['{command}'], timeout: 2s}}]");
    apply(&cluster, &flow("false")).run().await.exits(1).says("exit code 1");
    apply(&cluster, &flow("true")).run().await.exits(1).says("new boot id in 2s");
}

#[tokio::test]
async fn the_rolling_patch_example_reboots_only_where_that_is_needed() {
    let mut cluster = fleet("web", 2).await;
    let (flag, reboot) = (cluster.sandbox.work("flag"), cluster.sandbox.work("stand-in-reboot"));
    let inputs = [
        format!("upgrade=rm -f {flag}; [ $LEASEHAND_HOST = web-0 ] || touch {flag}"),
        format!("reboot_flag={flag}"),
        format!("reboot_command={reboot}"),
        "health_check=exit 0".to_owned(),
    ];
    let patch = cluster.cli(["apply", &example("rolling-patch/patch.yaml"), "--json"]);
    let (ran, rebooted) = with_reboots(&mut cluster, patch.args(inputs.iter().flat_map(|kv| ["--input", kv]))).await;
    assert_eq!((states(&ran.exits(0).json(), "reboot").as_str(), rebooted), ("web-0:skipped web-1:succeeded", vec![1]));
}

#[tokio::test]
async fn the_release_example_builds_and_migrates_once_rolls_back_a_bad_batch_and_resumes() {
    let mut cluster = fleet("web", 4).await;
    cluster.add_host("builder", &[("pool", "build")]).await;
    for (host, role) in [("db-1", "db"), ("db-2", "db"), ("worker", "worker")] {
        cluster.add_host(host, &[("role", role)]).await;
        fs::create_dir(cluster.sandbox.work(host)).unwrap();
        cluster.sandbox.write(&format!("{host}/primary"), "db-2");
    }
    cluster.cli(["budget", "set", "web", "--hosts", "role=web", "--max-out", "2"]).run().await.exits(0);
    let root = format!("root={}", cluster.sandbox.path("work"));
    let release =
        |version| cluster.cli(["apply", &example("release/release.yaml"), "--json", "-i", &root, "-i", version]);
    let versions = || {
        let hosts = ["worker", "web-0", "web-1", "web-2", "web-3"];
        hosts.map(|host| cluster.sandbox.read(&format!("{host}/current/version")).trim().to_owned())
    };

    release("version=1.0; id").run().await.exits(2).says("does not match the pattern");
    let run = release("version=1.0").run().await.exits(0).json();
    assert_eq!([states(&run, "make"), states(&run, "schema")], ["builder:succeeded", "db-2:succeeded"]);
    assert_eq!(versions(), ["1.0"; 5]);

    let broken = cluster.sandbox.write("web-2/broken", "");
    let run = release("version=1.1").run().await.exits(1).json();
    assert_eq!((states(&run, "evidence").as_str(), &run["rollback"]["rolled_back"]), ("web-2:succeeded", &json!(3)));
    assert_eq!(versions(), ["1.1", "1.0", "1.0", "1.0", "1.0"]);

    fs::remove_file(broken).unwrap();
    let resumed = cluster.cli(["retry", "last", "--resume"]).run().await.exits(0);
    assert!(!resumed.stdout.contains("built"), "{}", resumed.stdout);
    assert_eq!(versions(), ["1.1"; 5]);
    assert_eq!(cluster.sandbox.read("db-2/migrations"), "1.0\n1.1\n");
}

#[tokio::test]
async fn the_config_push_example_reloads_only_after_a_change() {
    let cluster = fleet("web", 1).await;
    let dest = format!("dest={}", cluster.sandbox.work("app.conf"));
    let push = cluster.cli(["apply", &example("config-push/push.yaml"), "--json", "-i", &dest, "-i", "reload=exit 0"]);
    for (workers, reload) in [("workers=8", "succeeded"), ("workers=8", "skipped"), ("workers=9", "succeeded")] {
        let run = push.clone().args(["-i", workers]).run().await.exits(0).json();
        assert_eq!(states(&run, "reload"), format!("web-0:{reload}"));
    }
    assert_eq!(cluster.sandbox.read("app.conf"), "name = web-0\nworkers = 9\n");
}

#[tokio::test]
async fn the_syslog_example_records_a_severe_event_as_it_was_sent() {
    let cluster = fleet("db", 1).await;
    let rule = adapted(&cluster, "syslog-reactor/rule.yaml", &[("/var/log/network", &cluster.sandbox.work("log"))]);
    cluster.cli(["rule", "add", &rule]).run().await.exits(0);
    let severe = json!({"host": "sw-1", "severity": 3, "text": "'\"$(id)\n{{ event }}"});
    for data in [&json!({"severity": 6}), &severe] {
        cluster.cli(["emit", "napalm/syslog/junos/sw-1", "--data", &data.to_string()]).run().await.exits(0);
    }
    let runs = wait_for("the rule's run", async || {
        let runs = cluster.cli(["runs", "--rule", "record-syslog", "--json"]).run().await.exits(0).json();
        (runs[0]["state"] == "succeeded").then_some(runs)
    })
    .await;
    assert_eq!(runs[0]["rule"], "record-syslog");
    let read = |file: fs::DirEntry| serde_json::from_slice::<Value>(&fs::read(file.path()).unwrap()).unwrap();
    assert_eq!(fs::read_dir(cluster.sandbox.work("log")).unwrap().flatten().map(read).collect::<Vec<_>>(), [severe]);
}

#[tokio::test]
async fn the_nightly_example_archives_each_tree() {
    let cluster = fleet("db", 1).await;
    cluster.cli(["schedule", "add", &example("nightly-job/schedule.yaml"), "--plan"]).run().await.exits(0);
    let (root, dest) = (cluster.sandbox.work("srv"), cluster.sandbox.work("archives"));
    ["data", "uploads"].iter().for_each(|tree| fs::create_dir_all(format!("{root}/{tree}")).unwrap());
    adapted(&cluster, "nightly-job/archive.yaml", &[]);
    let changes = [("cron: \"30 1 * * *\"", "every: 1s"), ("/srv", &root), ("/var/backups/nightly", &dest)];
    cluster.cli(["schedule", "add", &adapted(&cluster, "nightly-job/schedule.yaml", &changes)]).run().await.exits(0);
    let run = wait_for("a tick", async || cluster.client.schedule("nightly-archive").await.ok()?.last_run).await;
    cluster.cli(["attach", &run.to_string()]).run().await.exits(0);
    for tree in ["data", "uploads"] {
        let listing = cluster.sandbox.program("tar").args(["-tzf", &format!("{dest}/{tree}.tar.gz")]).run().await;
        assert_eq!(listing.exits(0).stdout, format!("{tree}/\n"));
    }
}
