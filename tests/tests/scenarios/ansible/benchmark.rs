//! One playbook over the mesh, over warm OpenSSH and under Mitogen, in turns.

use std::env;
use std::time::{Duration, Instant};

use leasehand_tests::harness::{Cluster, Launch, skip};
use leasehand_tests::openssh::OpenSsh;

use super::plays::under_mitogen;
use super::{Setup, finish};

const TASKS: usize = 50;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn a_playbook_on_one_host() {
    compare(1, 5).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn a_playbook_on_20_hosts() {
    compare(20, 1).await;
}

async fn compare(hosts: usize, rounds: usize) {
    if OpenSsh::find().is_none() {
        return skip("OpenSSH's sshd");
    }
    let rounds = env::var("LEASEHAND_BENCH_ROUNDS").map_or(rounds, |rounds| rounds.parse().unwrap());
    let cluster = Cluster::start(hosts).await;
    let sshd = OpenSsh::start(&cluster.sandbox, hosts).await;

    let kinds = [
        "command: /bin/true",
        "file: {path: '@/dir-N', state: directory}",
        "copy: {content: '{{ 999999999 | random }}', dest: '@/file-N'}",
        "lineinfile: {path: '@/lines', line: N, create: true}",
        "stat: {path: '@/lines'}",
    ];
    let task = |number: usize| {
        let task = kinds[number % kinds.len()].replace('N', &number.to_string());
        format!("    - {}\n", task.replace('@', "{{ playbook_dir }}/{{ inventory_hostname }}"))
    };
    let play =
        |tasks| format!("- hosts: all\n  gather_facts: false\n  tasks:\n{}", (0..tasks).map(task).collect::<String>());
    let names = String::from_iter((1..=hosts).map(|number| format!("h{number},")));
    let openssh = || {
        let ansible = cluster.sandbox.program("ansible-playbook").args(["-i", &names, "play.yml"]);
        let ansible = Setup::WARM.confine(&cluster, ansible).env("ANSIBLE_PIPELINING", "true");
        ansible.env("ANSIBLE_SSH_ARGS", format!("-F {}", sshd.config))
    };
    let mesh = Setup::WARM.playbook(&cluster, "");
    let mut sides =
        [("warm OpenSSH", openssh()), ("the mesh", mesh), ("Mitogen over warm OpenSSH", under_mitogen(openssh()))]
            .map(|(name, ansible)| (name, ansible, Vec::new()));

    // The first five tasks, one of each kind, fill the caches. All fifty then make the files, and neither is counted.
    cluster.sandbox.write("play.yml", play(kinds.len()));
    for (_, ansible, _) in &sides {
        finish(ansible.spawn()).await;
    }
    cluster.sandbox.write("play.yml", play(TASKS));
    time(&sides[1].1, hosts).await;
    for round in 0..rounds {
        for side in 0..sides.len() {
            let (_, ansible, times) = &mut sides[(round + side) % sides.len()];
            times.push(time(ansible, hosts).await);
        }
    }
    println!("{TASKS} tasks on {hosts} hosts, median of {rounds}:");
    let mut baseline = None;
    for (name, _, mut times) in sides {
        times.sort();
        let (median, least, most) = (times[rounds / 2], times[0], times[rounds - 1]);
        let speed = baseline.get_or_insert(median).as_secs_f64() / median.as_secs_f64();
        println!("  {name}: {median:.2?} ({least:.2?} to {most:.2?}), {speed:.2} times as fast");
    }
}

async fn time(ansible: &Launch, hosts: usize) -> Duration {
    let began = Instant::now();
    let output = finish(ansible.spawn()).await;
    let spent = began.elapsed();
    assert_eq!(output.stdout.matches(&format!("ok={TASKS} ")).count(), hosts, "{output:?}");
    spent
}
