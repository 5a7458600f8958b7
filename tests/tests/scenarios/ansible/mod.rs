//! Real Ansible over the mesh. `scripts/test` installs it.

/// Makes a test of each of these scenarios for each release of Ansible, with warm interpreters and without.
macro_rules! in_every_setup {
    ($($scenario:ident),* $(,)?) => {
        in_setups!([warm = WARM, cold = COLD, older_warm = OLDER_WARM, older_cold = OLDER_COLD] [$($scenario),*]);
    };
}

/// The same with warm interpreters only.
macro_rules! in_both_releases {
    ($($scenario:ident),* $(,)?) => {
        in_setups!([newer = WARM, older = OLDER_WARM] [$($scenario),*]);
    };
}

macro_rules! in_setups {
    ([$($name:ident = $setup:ident),*] $scenarios:tt) => {
        $(in_setups!($name $setup $scenarios);)*
    };
    ($name:ident $setup:ident [$($scenario:ident),*]) => {
        mod $name {
            $(#[tokio::test]
            async fn $scenario() {
                super::$scenario(super::Setup::$setup).await;
            })*
        }
    };
}

mod benchmark;
mod inventory;
mod plays;
pub mod steps;
mod warm;

use std::env;

use leasehand_tests::harness::{Cluster, Launch, Output, Process, binaries, wait_until};

/// Which Ansible a scenario runs, and how.
#[derive(Clone, Copy, PartialEq)]
pub struct Setup {
    /// One of the Python environments that `scripts/test` installs.
    environment: &'static str,
    is_cold: bool,
}

impl Setup {
    pub const WARM: Setup = Setup { environment: "python", is_cold: false };
    const COLD: Setup = Setup { is_cold: true, ..Setup::WARM };
    const OLDER_WARM: Setup = Setup { environment: "older-ansible", is_cold: false };
    const OLDER_COLD: Setup = Setup { is_cold: true, ..Setup::OLDER_WARM };

    /// `leasehand` with these arguments.
    fn leasehand(self, cluster: &Cluster, args: &[&str]) -> Launch {
        self.confine(cluster, cluster.cli(args))
    }

    /// Runs a playbook from the working directory, which is its `playbook_dir`.
    fn playbook(self, cluster: &Cluster, text: &str) -> Launch {
        self.leasehand(cluster, &["ansible-playbook", &cluster.sandbox.write("play.yml", text)])
    }

    fn confine(self, cluster: &Cluster, launch: Launch) -> Launch {
        // An empty file, which takes the place of this machine's settings.
        let launch = launch.env("ANSIBLE_CONFIG", cluster.sandbox.write("empty.cfg", ""));
        self.variables(cluster).into_iter().fold(launch, |launch, (name, value)| launch.env(name, value))
    }

    /// They choose the programs, and have Ansible keep its files in the sandbox.
    fn variables(self, cluster: &Cluster) -> [(&'static str, String); 7] {
        let (home, path) = (env::var("HOME").unwrap(), env::var("PATH").unwrap());
        let ansible = format!("{home}/.cache/leasehand-tests/{}/bin", self.environment);
        [
            ("PATH", format!("{ansible}:{}:{path}", binaries().display())),
            ("LANG", "C.UTF-8".into()),
            ("LEASEHAND_ANSIBLE_COLD", self.is_cold.to_string()),
            ("ANSIBLE_HOME", cluster.sandbox.path("home/.ansible")),
            // Every user may write there, as `become` needs.
            ("ANSIBLE_REMOTE_TMP", cluster.sandbox.work("")),
            ("ANSIBLE_ASYNC_DIR", cluster.sandbox.work("async")),
            ("ANSIBLE_PYTHON_INTERPRETER", "/usr/bin/python3".into()),
        ]
    }

    /// Only the default setup repeats what is there to catch a rare fault.
    fn rounds(self, many: usize) -> usize {
        if self == Setup::WARM { many } else { 1 }
    }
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
