//! Real Ansible over the mesh. `scripts/test` installs it.

mod benchmark;
mod inventory;
mod plays;

use leasehand_tests::harness::{Cluster, Launch, Output, Process, wait_until};

/// `leasehand` with these arguments, set up so that Ansible keeps its files in the sandbox.
fn leasehand(cluster: &Cluster, args: &[&str]) -> Launch {
    confined(cluster, cluster.cli(args))
}

fn confined(cluster: &Cluster, launch: Launch) -> Launch {
    launch
        .env("LANG", "C.UTF-8")
        // An empty file, which takes the place of this machine's settings.
        .env("ANSIBLE_CONFIG", cluster.sandbox.write("empty.cfg", ""))
        // Every user may write there, as `become` needs.
        .env("ANSIBLE_REMOTE_TMP", cluster.sandbox.work(""))
        .env("ANSIBLE_ASYNC_DIR", cluster.sandbox.work("async"))
        .env("ANSIBLE_PYTHON_INTERPRETER", "/usr/bin/python3")
}

/// Runs a playbook from the working directory, which is its `playbook_dir`.
fn playbook(cluster: &Cluster, text: &str) -> Launch {
    leasehand(cluster, &["ansible-playbook", &cluster.sandbox.write("play.yml", text)])
}

/// Waits for the end of a long playbook. Only the time between one step and the next is limited.
async fn finish(ansible: Process) -> Output {
    while !ansible.has_exited() {
        let printed = ansible.stdout().len();
        let moved = || ansible.has_exited() || ansible.stdout().len() > printed;
        wait_until("Ansible's next step", moved).await;
    }
    let output = ansible.wait().await;
    // A failure comes last, beyond what an `Output` shows of itself.
    let last: Vec<_> = output.stdout.lines().rev().take(40).collect();
    let last: Vec<_> = last.into_iter().rev().collect();
    assert!(output.status.success(), "{}\n{}\n{}", output.status, last.join("\n"), output.stderr);
    output
}
