//! One playbook over the mesh and over warm OpenSSH, in turns.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use leasehand_tests::harness::{Cluster, Launch, Process, Sandbox, skip, unused_address, wait_until};

use super::{confined, finish, playbook};

const TASKS: usize = 50;
const ROUNDS: usize = 7;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn a_playbook_over_the_mesh_and_over_openssh() {
    let path = env::var_os("PATH").unwrap();
    let Some(sshd) = env::split_paths(&path).map(|dir| dir.join("sshd")).find(|sshd| sshd.exists()) else {
        return skip("OpenSSH's sshd");
    };
    let rounds = env::var("LEASEHAND_BENCH_ROUNDS").map_or(ROUNDS, |rounds| rounds.parse().unwrap());
    let cluster = Cluster::start(1).await;
    let (ssh_config, _daemons) = warm_openssh(&cluster.sandbox, sshd).await;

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
        .env("ANSIBLE_SSH_ARGS", format!("-F {ssh_config}"));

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

/// Starts an sshd on loopback and a master connection to it. Returns the path of the client's settings.
async fn warm_openssh(sandbox: &Sandbox, sshd: PathBuf) -> (String, [Process; 2]) {
    let (dir, address) = (sandbox.path("home"), unused_address());
    let (ip, port) = address.split_once(':').unwrap();
    for key in ["host_key", "user_key"] {
        let keygen = sandbox.program("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]);
        keygen.args([format!("{dir}/{key}")]).run().await.exits(0);
    }
    let write = |name: &str, text: String| {
        fs::write(format!("{dir}/{name}"), text).unwrap();
        format!("{dir}/{name}")
    };
    write("known_hosts", format!("h1 {}", fs::read_to_string(format!("{dir}/host_key.pub")).unwrap()));
    // With an empty home, bash has no start-up file to read for each command.
    let server = format!(
        "ListenAddress {address}\nHostKey {dir}/host_key\nAuthorizedKeysFile {dir}/user_key.pub\nPidFile none\n\
         StrictModes no\nAuthenticationMethods publickey\nSubsystem sftp internal-sftp\nSetEnv HOME={dir}\n"
    );
    let client = format!(
        "HostName {ip}\nPort {port}\nIdentityFile {dir}/user_key\nIdentitiesOnly yes\nHostKeyAlias h1\n\
         UserKnownHostsFile {dir}/known_hosts\nBatchMode yes\nControlPath {dir}/master\n"
    );
    let (server, client) = (write("sshd_config", server), write("ssh_config", client));
    let sshd = sandbox.program(sshd).args(["-D", "-e", "-f", &server]).spawn();
    sshd.wait_to_print("Server listening").await;
    let master = sandbox.program("ssh").args(["-F", &client, "-MN", "h1"]).spawn();
    wait_until("the master connection", || Path::new(&format!("{dir}/master")).exists()).await;
    (client, [sshd, master])
}
