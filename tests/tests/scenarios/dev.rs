//! `dev` gives a working cluster with no set-up, and takes it all away again.

use std::fs;

use leasehand_tests::harness::procfs::Signal;
use leasehand_tests::harness::{Sandbox, wait_for, wait_until};

async fn wait_for_hosts(sandbox: &Sandbox, count: usize) {
    wait_for("dev's hosts", async || {
        let hosts = Some(sandbox.leasehand(["hosts", "--json"]).run().await).filter(|hosts| hosts.status.success())?;
        let online = hosts.json().as_array()?.iter().filter(|host| host["state"] == "online").count();
        (online == count).then_some(())
    })
    .await;
}

#[tokio::test]
async fn dev_runs_one_command_on_real_agents_and_leaves_nothing() {
    let sandbox = Sandbox::create();
    let ran = sandbox.leasehand(["dev", "--hosts", "3", "run", "all", "--", "uname", "-s"]).run().await.exits(0);
    assert_eq!(ran.sorted_lines(), ["dev-1: Linux", "dev-2: Linux", "dev-3: Linux"]);
    sandbox.leasehand(["dev", "--hosts", "1", "run", "all", "--", "false"]).run().await.exits(1);
    wait_until("dev's processes to end", || sandbox.processes().is_empty()).await;
    assert_eq!(fs::read_dir(sandbox.path("tmp")).unwrap().count(), 0);
}

#[tokio::test]
async fn another_terminal_finds_a_running_dev_with_no_settings() {
    let sandbox = Sandbox::create();
    let dev = sandbox.leasehand(["dev", "--hosts", "2"]).spawn();
    wait_for_hosts(&sandbox, 2).await;
    let script = format!("echo $$ > {}; exec sleep 600", sandbox.work("main"));
    sandbox.leasehand(["run", "dev-2", "--detach", "--shell", &script]).run().await.exits(0);
    sandbox.pid_in("main").await;
    dev.signal(Signal::TERM);
    dev.wait().await.exits(0);
    wait_until("dev's processes and their job to end", || sandbox.processes().is_empty()).await;
    sandbox.leasehand(["hosts"]).run().await.says("no profile");
}

#[tokio::test]
async fn the_agents_of_a_killed_dev_do_not_linger() {
    let sandbox = Sandbox::create();
    let dev = sandbox.leasehand(["dev", "--hosts", "2"]).spawn();
    wait_for_hosts(&sandbox, 2).await;
    drop(dev);
    wait_until("dev's processes to end", || sandbox.processes().is_empty()).await;
    let _dev = sandbox.leasehand(["dev", "--hosts", "1"]).spawn();
    wait_for_hosts(&sandbox, 1).await;
}

#[tokio::test]
async fn dev_keeps_its_history_in_a_directory_that_it_is_given() {
    let sandbox = Sandbox::create();
    let dev = || sandbox.leasehand(["dev", "--hosts", "1", "--dir", "kept"]);
    dev().args(["run", "all", "--", "echo", "remembered"]).run().await.exits(0);
    assert_eq!(dev().args(["logs", "last"]).run().await.exits(0).stdout, "remembered\n");
    dev().args(["run", "all", "--", "true"]).run().await.exits(0);
}

#[tokio::test]
async fn a_controller_raises_its_limit_on_open_files_and_jobs_keep_theirs() {
    let sandbox = Sandbox::create();
    let limited = ["sh", "-c", r#"ulimit -n 900 && ulimit -Sn 300 && exec "$@""#, "sh"];
    let dev = sandbox.leasehand(["dev", "--hosts", "1", "--dir", "kept", "run", "all", "--shell", "ulimit -Sn"]);
    assert_eq!(dev.through(limited).run().await.exits(0).stdout, "dev-1: 300\n");
    let controller = sandbox.leasehand(["controller", "--dir", "kept", "--listen", "127.0.0.1:0"]);
    let controller = controller.through(limited).spawn();
    controller.wait_to_print("open files is 900").await;
    let limits = fs::read_to_string(format!("/proc/{}/limits", controller.pid())).unwrap();
    assert!(limits.lines().any(|line| line.contains("open files") && line.matches("900").count() == 2), "{limits}");
}
