//! One playbook over the mesh and over warm OpenSSH, in turns.

use std::env;
use std::time::{Duration, Instant};

use leasehand_tests::harness::{Cluster, Launch, skip};
use leasehand_tests::openssh::OpenSsh;

use super::{confined, finish, playbook};

const TASKS: usize = 50;
const ROUNDS: usize = 7;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn a_playbook_over_the_mesh_and_over_openssh() {
    if OpenSsh::find().is_none() {
        return skip("OpenSSH's sshd");
    }
    let rounds = env::var("LEASEHAND_BENCH_ROUNDS").map_or(ROUNDS, |rounds| rounds.parse().unwrap());
    let cluster = Cluster::start(1).await;
    let sshd = OpenSsh::start(&cluster.sandbox, 1).await;

    let kinds = [
        "command: /bin/true",
        "file: {path: '{{ playbook_dir }}/dir-N', state: directory}",
        "copy: {content: '{{ 999999999 | random }}', dest: '{{ playbook_dir }}/file-N'}",
        "lineinfile: {path: '{{ playbook_dir }}/lines', line: N, create: true}",
        "stat: {path: '{{ playbook_dir }}/lines'}",
    ];
    let task = |number: usize| format!("    - {}\n", kinds[number % kinds.len()].replace('N', &number.to_string()));
    let play = format!("- hosts: h1\n  gather_facts: false\n  tasks:\n{}", (0..TASKS).map(task).collect::<String>());
    let mesh = playbook(&cluster, &play);
    let openssh = confined(&cluster, cluster.sandbox.program("ansible-playbook"))
        .args(["-i", "h1,", "play.yml"])
        .env("ANSIBLE_PIPELINING", "true")
        .env("ANSIBLE_SSH_ARGS", format!("-F {}", sshd.config));

    let mut sides = [(mesh, Vec::new()), (openssh, Vec::new())];
    // The first round makes the files and fills the caches, and is not counted.
    for round in 0..=rounds {
        for side in [round % 2, 1 - round % 2] {
            let (ansible, times) = &mut sides[side];
            times.extend(Some(time(ansible).await).filter(|_| round > 0));
        }
    }
    let [mesh, openssh] = sides.map(|(_, mut times)| {
        times.sort();
        (times[rounds / 2], format!("{:.2?} ({:.2?} to {:.2?})", times[rounds / 2], times[0], times[rounds - 1]))
    });
    let ratio = mesh.0.as_secs_f64() / openssh.0.as_secs_f64();
    println!(
        "{TASKS} tasks, median of {rounds}: {} over the mesh and {} over warm OpenSSH: {ratio:.2} times",
        mesh.1, openssh.1
    );
}

async fn time(ansible: &Launch) -> Duration {
    let began = Instant::now();
    let output = finish(ansible.spawn()).await;
    let spent = began.elapsed();
    assert!(output.stdout.contains(&format!("ok={TASKS} ")), "{output:?}");
    spent
}
