//! Starts Salt and Nomad, and sets Ansible up, each with its defaults but for paths and outward look-ups.

use std::fs;

use leasehand_tests::harness::{Launch, Process, Sandbox, wait_for};
use serde_json::{Value, json};

/// A master and one minion, `h1`.
pub struct Salt {
    sandbox: Sandbox,
    pub minion: Process,
    _master: Process,
}

impl Salt {
    pub async fn start(sandbox: &Sandbox, steps: usize) -> Salt {
        let dir = sandbox.path("salt");
        fs::create_dir_all(format!("{dir}/files")).unwrap();
        let state: String = (0..steps).map(|step| format!("s{step}: {{cmd.run: [name: /bin/true]}}\n")).collect();
        fs::write(format!("{dir}/files/steps.sls"), state).unwrap();
        let start = |role: &str, mut settings: Value| {
            settings["root_dir"] = format!("{dir}/{role:.2}").into();
            // The usual place would make the paths of its sockets too long.
            settings["sock_dir"] = "/s".into();
            (settings["enable_fqdns_grains"], settings["metadata_server_grains"]) = (false.into(), false.into());
            fs::write(format!("{dir}/{role}"), settings.to_string()).unwrap();
            sandbox.program(format!("salt-{role}")).args(["-c", &dir]).spawn()
        };
        let roots = json!({"base": [format!("{dir}/files")]});
        let _master = start("master", json!({"interface": "127.0.0.1", "auto_accept": true, "file_roots": roots}));
        wait_for("Salt's master", async || tokio::net::TcpStream::connect("127.0.0.1:4506").await.ok()).await;
        let salt = Salt {
            minion: start("minion", json!({"id": "h1", "master": "127.0.0.1"})),
            _master,
            sandbox: sandbox.clone(),
        };
        wait_for("Salt's minion", async || salt.call(["test.ping"]).run().await.stdout.contains("True").then_some(()))
            .await;
        salt
    }

    pub fn call<const N: usize>(&self, words: [&str; N]) -> Launch {
        self.sandbox.program("salt").args(["-c", &self.sandbox.path("salt"), "h1"]).args(words)
    }
}

/// Ansible over the warm masters, with pipelining: `steps` tasks on each of `hosts` hosts.
pub fn ansible(sandbox: &Sandbox, ssh_config: &str, hosts: usize, steps: usize) -> Launch {
    let tasks = vec![json!({"command": "/bin/true"}); steps];
    let play = json!([{"hosts": "all", "gather_facts": false, "tasks": tasks}]);
    let inventory: String = (1..=hosts).map(|number| format!("h{number},")).collect();
    sandbox
        .program("ansible-playbook")
        .args(["-i", &inventory, &sandbox.write(&format!("play-{steps}.yml"), play.to_string())])
        .args(["-e", "ansible_python_interpreter=/usr/bin/python3"])
        .env("LANG", "C.UTF-8")
        .env("ANSIBLE_PIPELINING", "true")
        .env("ANSIBLE_SSH_ARGS", format!("-F {ssh_config}"))
}

/// One agent that is both server and client. It runs as `nobody`, so that it leaves the machine's cgroups alone.
pub struct Nomad {
    sandbox: Sandbox,
    _agent: Process,
}

impl Nomad {
    pub async fn start(sandbox: &Sandbox) -> Nomad {
        let local = "127.0.0.1";
        let settings = json!({
            "data_dir": sandbox.work("nomad-data"), "bind_addr": local, "disable_update_check": true,
            "advertise": {"http": local, "rpc": local, "serf": local},
            "consul": {"auto_advertise": false, "server_auto_join": false, "client_auto_join": false},
            "server": {"enabled": true, "bootstrap_expect": 1},
            "client": {"enabled": true, "network_interface": "lo", "options": {
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
                "driver.allowlist": "raw_exec",
            }},
            "plugin": {"raw_exec": {"config": {"enabled": true}}},
        });
        // The installed copy is in root's home, which `nobody` cannot enter.
        let binary = sandbox.work("nomad");
        sandbox.program("sh").args(["-c", r#"cp "$(command -v nomad)" "$0""#, &binary]).run().await.exits(0);
        let agent =
            sandbox.program(binary).args(["agent", "-config", &sandbox.write("nomad.json", settings.to_string())]);
        let unprivileged = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups"];
        let _agent = agent.through(unprivileged).env("CHECKPOINT_DISABLE", "1").env("TMPDIR", sandbox.work("")).spawn();
        let status = sandbox.program("nomad").args(["node", "status"]);
        wait_for("Nomad's client", async || status.run().await.stdout.contains(" ready").then_some(())).await;
        Nomad { sandbox: sandbox.clone(), _agent }
    }

    /// Runs a batch job of `/bin/true`, and prints `complete` once Nomad knows that it is.
    pub fn command(&self) -> Launch {
        const SCRIPT: &str = r#"sed "s/JOB/job-$$/" "$0" | nomad job run -detach -json - >/dev/null &&
            for _ in $(seq 600); do
                nomad job allocs -t '{{range .}}{{.ClientStatus}}{{end}}' "job-$$" | grep complete && exit
            done"#;
        let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "/bin/true"}});
        let job = json!({"Job": {"ID": "JOB", "Type": "batch", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}});
        self.sandbox.program("sh").args(["-c", SCRIPT, &self.sandbox.write("job.json", job.to_string())])
    }
}
