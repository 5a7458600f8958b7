//! A job gets what a login would.

mod facts;
mod job_files;
mod old_kernel;

use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, is_root, skip};

/// Gives the agent an /etc, a /run and a /dev/shm of its own, and the account `app` (4101), which is in `ops` too.
const PRIVATE_HOST: &str = r#"set -e; mkdir upper overlay
    mount -t overlay overlay -o lowerdir=/etc,upperdir=upper,workdir=overlay /etc
    mount -t tmpfs -o mode=755,size=64m tmpfs /run; mount -t tmpfs tmpfs /dev/shm
    echo 'app:*:4101:4101::/:/bin/sh' >>/etc/passwd; printf 'app:x:4101:\nops:x:4102:app\n' >>/etc/group
    mkdir -p /etc/security/limits.d; rm -f /etc/security/limits.d/*; : >/etc/security/limits.conf; : >/etc/environment
    ulimit -Sn 1024; ulimit -Hn 4000"#;

/// A cluster whose host `h1` is such a one. `setup` is shell text that runs there before the agent.
async fn private_host(setup: &str, agent_args: &[&str]) -> Option<Cluster> {
    let mut cluster = Cluster::start(0).await;
    if !is_root() || !cluster.sandbox.program("unshare").args(["-m", "true"]).run().await.status.success() {
        skip("root and mount namespaces");
        return None;
    }
    let script = format!("{PRIVATE_HOST}\n{setup}\nexec \"$@\"");
    let agent = cluster.agent("h1", &cluster.token(&[]).await).args(agent_args);
    let agent = agent.through(["unshare", "-m", "--propagation", "private", "sh", "-c", &script, "sh"]);
    cluster.start_agent("h1", agent).await;
    Some(cluster)
}

/// What shell text prints on `h1`. It must succeed.
async fn printed(cluster: &Cluster, user: &str, text: &str) -> String {
    let run = cluster.cli(["run", "h1", "--json", "--user", user, "--shell", text]).run().await.exits(0).json();
    run["jobs"][0]["stdout"].as_str().unwrap().trim_end().into()
}

#[tokio::test]
async fn limits_are_those_that_pam_gives_and_change_only_where_they_are_named() {
    let setup = r#"cd /etc/security
        printf '* - nofile 2000\n@ops soft nofile 2500\napp hard nofile 3000\n* soft cpu 10\n' >limits.conf
        printf '4000:4999 - fsize 4096\n* hard nofile 3500\n@:4102 soft stack 4096\napp - nofiles 1\n' >limits.d/10-a.conf
        printf '@ops soft nofile 2600 # later\r\napp - priority 19\r\n' >limits.d/20-b.conf
        echo 'app - nofile 99' >limits.d/30-c.conf.dpkg-old"#;
    let Some(cluster) = private_host(setup, &[]).await else { return };
    cluster.agents[0].process().wait_to_print("10-a.conf:4: there is no item \"nofiles\"").await;
    let named = "grep -E 'open files|file size|stack size' /proc/self/limits | grep -v core; ulimit -t";
    let ours = printed(&cluster, "app", named).await;
    assert_eq!(
        printed(&cluster, "app", "echo $(ulimit -Sn) $(ulimit -Hn) $(ulimit -t) $(nice)").await,
        "2600 3000 600 19"
    );
    assert_eq!(printed(&cluster, "root", &format!("/usr/sbin/runuser -u app -- sh -c \"{named}\"")).await, ours);
    assert_eq!(cluster.cli(["ssh", "app@h1", named]).run().await.exits(0).stdout.trim_end(), ours);

    let unnamed = "grep -E 'processes|locked|core|pending' /proc/self/limits";
    assert_eq!(printed(&cluster, "app", unnamed).await, printed(&cluster, "root", unnamed).await);
    assert_eq!(printed(&cluster, "root", "echo $(ulimit -Sn) $(ulimit -Hn)").await, "1024 4000");
}

#[tokio::test]
async fn an_edit_holds_from_the_next_job_on_and_a_reused_supervisor_keeps_nothing() {
    let Some(cluster) = private_host("", &[]).await else { return };
    let edit = "echo 'root - nofile 500' >/etc/security/limits.conf; echo SITE=north >/etc/environment";
    printed(&cluster, "root", edit).await;
    let undo = "echo $(ulimit -Hn) $SITE; : >/etc/security/limits.conf; : >/etc/environment";
    assert_eq!(printed(&cluster, "root", undo).await, "500 north");
    assert_eq!(printed(&cluster, "root", "echo $(ulimit -Hn) $SITE").await, "4000");
}

#[tokio::test]
async fn a_limit_that_the_agent_may_not_raise_stops_no_job() {
    let setup = r#"echo 'app - nofile unlimited' >/etc/security/limits.conf
        set -- setpriv --bounding-set -sys_resource "$@""#;
    let Some(cluster) = private_host(setup, &[]).await else { return };
    assert_eq!(printed(&cluster, "app", "echo $(ulimit -Sn) $(ulimit -Hn)").await, "4000 4000");
}

#[tokio::test]
async fn variables_come_from_the_host_then_the_agent_then_the_job() {
    let setup = r#"printf 'PATH=/nowhere\nHOME=/nowhere\nTZ=Asia/Tokyo\nA=host\nB=host\nC=host\n' >/etc/environment
        export TZ=UTC; install -d -m 755 /run/user; install -d -m 700 -o 4101 /run/user/4101 /run/user/0
        echo 'job-env = ["B=agent, and more", "C=agent"]' >agent.toml"#;
    let Some(cluster) = private_host(setup, &["--config", "agent.toml"]).await else { return };
    let text = r#"echo "${PATH%%:*} $HOME $TZ|$A|$B|$C|$XDG_RUNTIME_DIR""#;
    let expected = "/usr/local/sbin / UTC|host|agent, and more|job|/run/user/4101\n";
    let job = cluster.cli(["run", "h1", "--user", "app", "--env", "C=job", "--shell", text]);
    assert_eq!(job.run().await.exits(0).stdout, format!("h1: {expected}"));
    let session = cluster.cli(["ssh", "h1", "-l", "app", "-o", "SetEnv=C=job", text]);
    assert_eq!(session.run().await.exits(0).stdout, expected);
    // That directory is another user's.
    assert_eq!(printed(&cluster, "root", "echo ${XDG_RUNTIME_DIR-none} ${SSH_CONNECTION-none}").await, "none none");

    for (variable, cause) in [("PLAIN", "write NAME=VALUE"), ("LEASEHAND_RUN=1", "Leasehand's own")] {
        cluster.sandbox.agent(["--dir", "unused", "--job-env", variable]).run().await.exits(2).says(cause);
    }
}

#[tokio::test]
async fn a_session_knows_its_clients_address_through_any_controller() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    for address in &cluster.addresses {
        let ssh = ["ssh", "h1", "--controller", address, "-o", "SetEnv=SSH_CONNECTION=forged", "echo $SSH_CONNECTION"];
        let said = cluster.cli(ssh).run().await.exits(0).stdout;
        let [client, port, host, "0"] = said.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{said}") };
        let [client, _] = [client, host].map(|ip| ip.parse::<std::net::IpAddr>().unwrap());
        assert!(client.is_loopback() && port.parse::<u16>().unwrap() > 0, "{said}");
    }
}
