//! Playbooks as people have them, run unchanged.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use leasehand_client::{RunFilter, RunState};
use leasehand_tests::harness::{Cluster, Launch, is_root, skip};

use super::{Setup, finish};
use crate::{noise, python_dir};

in_every_setup!(
    synchronize_in_a_loop_never_fails_with_facts,
    synchronize_in_a_loop_never_fails_without_facts,
    synchronize_in_a_loop_works_under_mitogen,
    an_async_task_outlives_the_session_that_started_it,
    files_raw_commands_and_become_work_with_pipelining,
    files_raw_commands_and_become_work_without_pipelining,
    the_environment_and_ansible_cfg_can_turn_pipelining_off,
    a_host_that_freezes_in_a_task_is_unreachable_within_its_lease,
);

/// Each round is a play that synchronizes an empty file to nine new names.
async fn synchronize(setup: Setup, rounds: usize, gather_facts: bool, adjust: impl FnOnce(Launch) -> Launch) {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("empty", "");
    let play = |round| {
        format!(
            r#"
- hosts: all
  gather_facts: {gather_facts}
  tasks:
    - ansible.posix.synchronize: {{src: empty, dest: "{{{{ playbook_dir }}}}/copies/{round}-{{{{ item }}}}"}}
      loop: [1, 2, 3, 4, 5, 6, 7, 8, 9]
"#
        )
    };
    fs::create_dir(cluster.sandbox.work("copies")).unwrap();
    finish(adjust(setup.playbook(&cluster, &(0..rounds).map(play).collect::<String>())).spawn()).await;
    assert_eq!(fs::read_dir(cluster.sandbox.work("copies")).unwrap().count(), rounds * 9);
    // The host shares our files, so only its record shows that they went over the mesh.
    let mut filter = RunFilter::default();
    filter.states.push(RunState::Succeeded);
    let runs = cluster.client.runs(filter, 1000).await.unwrap();
    assert_eq!(runs.iter().filter(|run| run.name.contains("rsync --server")).count(), rounds * 9);
}

async fn synchronize_in_a_loop_never_fails_with_facts(setup: Setup) {
    synchronize(setup, setup.rounds(10), true, |ansible| ansible).await;
}

async fn synchronize_in_a_loop_never_fails_without_facts(setup: Setup) {
    synchronize(setup, setup.rounds(10), false, |ansible| ansible).await;
}

async fn synchronize_in_a_loop_works_under_mitogen(setup: Setup) {
    for gather_facts in [true, false] {
        synchronize(setup, 1, gather_facts, under_mitogen).await;
    }
}

pub fn under_mitogen(ansible: Launch) -> Launch {
    let script = "import ansible_mitogen as m; print(m.__path__[0], end='/plugins/strategy')";
    let plugins =
        std::process::Command::new(format!("{}/python3", python_dir())).args(["-c", script]).output().unwrap();
    assert!(plugins.status.success(), "{plugins:?}");
    let plugins = String::from_utf8(plugins.stdout).unwrap();
    ansible.env("ANSIBLE_STRATEGY_PLUGINS", plugins).env("ANSIBLE_STRATEGY", "mitogen_linear")
}

async fn an_async_task_outlives_the_session_that_started_it(setup: Setup) {
    let cluster = Cluster::start(1).await;
    let play = r#"
- hosts: all
  gather_facts: false
  tasks:
    - shell: sleep 5; echo woke > {{ playbook_dir }}/woke
      async: 6
      poll: 1
"#;
    finish(setup.playbook(&cluster, play).spawn()).await;
    assert_eq!(cluster.sandbox.read("woke"), "woke\n");
}

async fn move_files_and_change_user(setup: Setup, pipelining: bool) {
    let cluster = Cluster::start(1).await;
    let (sandbox, data) = (&cluster.sandbox, noise(300_000));
    sandbox.write("données.bin", &data);
    sandbox.write("modèle.j2", "Grüße, {{ inventory_hostname }}\n");
    let variables = format!("ansible_pipelining={pipelining} as_root={}", is_root());
    let ansible = setup.playbook(&cluster, include_str!("modules.yml")).args(["-vvv", "-e", &variables]);
    let output = finish(ansible.spawn()).await;
    assert_eq!(output.stdout.contains("AnsiballZ_stat.py"), !pipelining);
    assert_eq!(sandbox.read("thère 東京/rendu é"), "Grüße, h1\n");
    assert!(fs::read(sandbox.work("revenu ü")).unwrap() == data);
    if !is_root() {
        return skip("root, for `become` and `remote_user`");
    }
    assert!(fs::read(sandbox.work("devenu ñ")).unwrap() == data);
    assert_eq!(fs::metadata(sandbox.work("devenu ñ")).unwrap().uid(), 65534);
}

async fn files_raw_commands_and_become_work_with_pipelining(setup: Setup) {
    move_files_and_change_user(setup, true).await;
}

async fn files_raw_commands_and_become_work_without_pipelining(setup: Setup) {
    move_files_and_change_user(setup, false).await;
}

async fn the_environment_and_ansible_cfg_can_turn_pipelining_off(setup: Setup) {
    let cluster = Cluster::start(1).await;
    let off = cluster.sandbox.write("off.cfg", "[ssh_connection]\r\npipelining = False ; for requiretty\r\n");
    for (variables, pipelined) in [
        (vec![], true),
        (vec![("ANSIBLE_PIPELINING", "false")], false),
        (vec![("ANSIBLE_SSH_PIPELINING", "0")], false),
        (vec![("ANSIBLE_CONFIG", &*off)], false),
        (vec![("ANSIBLE_CONFIG", &*off), ("ANSIBLE_PIPELINING", "true")], true),
    ] {
        let ping = setup.leasehand(&cluster, &["ansible", "all", "-vvv", "-m", "ping"]).envs(variables.clone());
        let output = finish(ping.spawn()).await;
        assert_eq!(output.stdout.contains("AnsiballZ_ping.py"), !pipelined, "{variables:?}");
    }
}

async fn a_host_that_freezes_in_a_task_is_unreachable_within_its_lease(setup: Setup) {
    let lease = Duration::from_secs(4);
    let cluster = Cluster::builder().lease(lease).start().await;
    let play = r#"
- hosts: all
  gather_facts: false
  tasks:
    - shell: echo $$ > {{ playbook_dir }}/pid; sleep 600
"#;
    let ansible = setup.playbook(&cluster, play).spawn();
    cluster.sandbox.pid_in("pid").await;
    cluster.agents[0].freeze().await;
    let frozen = Instant::now();
    ansible.wait_to_print("UNREACHABLE").await;
    let waited = frozen.elapsed();
    assert!(waited < lease + Duration::from_secs(2), "{waited:?}");
    let output = ansible.wait().await.exits(4);
    assert!(output.stdout.contains("h1: lost: no heartbeat for 4s"), "{output:?}");
}
