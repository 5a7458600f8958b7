//! The real rsync and git, with `leasehand ssh` as their ssh.

use std::fs;

use leasehand_tests::harness::{Cluster, Output};

use crate::noise;

/// Runs shell text that finds `leasehand` on its PATH.
async fn shell(cluster: &Cluster, text: &str) -> Output {
    let binary = cluster.cli([""]).command().get_program().to_owned();
    let script = format!("PATH=${{0%/*}}:$PATH; {text}");
    let shell = cluster.sandbox.program("sh").args(["-ec", &script]).args([binary]);
    shell.env("LEASEHAND_PROFILE", cluster.profile()).env("LANG", "C.UTF-8").run().await
}

#[tokio::test]
async fn rsync_copies_a_tree_both_ways() {
    let cluster = Cluster::start(1).await;
    fs::create_dir_all(cluster.sandbox.work("tree/thère 東京")).unwrap();
    cluster.sandbox.write("tree/thère 東京/data", noise(5 << 20));
    cluster.sandbox.write("tree/empty", "");
    let script = "ln -s empty tree/link
        rsync -a -e 'leasehand ssh' tree/ h1:$PWD/there/
        rsync -az4 -e 'leasehand ssh' h1:$PWD/there/ back/
        diff -r --no-dereference tree back";
    shell(&cluster, script).await.exits(0);
    assert!(cluster.client.run("last").await.unwrap().name.starts_with("ssh rsync --server --sender"));
    shell(&cluster, "rsync -e 'leasehand ssh' h1:$PWD/missing .").await.exits(23);
}

#[tokio::test]
async fn git_clones_and_pushes() {
    let cluster = Cluster::start(1).await;
    let script = "export GIT_SSH_COMMAND='leasehand ssh'
        git config --global user.name test; git config --global user.email test@example.com
        git init -q origin; echo one > origin/file; git -C origin add file; git -C origin commit -qm one
        git clone -q h1:$PWD/origin clone; cat clone/file
        git -C clone commit -qm two --allow-empty; git -C clone push -q ssh://h1:22$PWD/origin HEAD:refs/heads/pushed
        git -C origin log --format=%s pushed";
    assert_eq!(shell(&cluster, script).await.exits(0).stdout, "one\ntwo\none\n");
    assert!(cluster.client.run("last").await.unwrap().name.starts_with("ssh git-receive-pack"));
}
