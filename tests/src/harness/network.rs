//! Network namespaces, joined by virtual cables. They have no names, and end with their processes.

use std::fs::{self, File};
use std::os::fd::AsFd;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Launch, Process, Sandbox, is_root, skip};

/// A namespace with a loopback interface and no route to anywhere.
pub struct Network {
    sandbox: Sandbox,
    holder: Process,
}

/// Keeps the calling thread, and so what it starts and dials, in a [`Network`].
pub struct NamespaceGuard {
    former: File,
}

impl Network {
    /// Says that the test is skipped if this user cannot make one.
    pub async fn create() -> Option<Network> {
        let sandbox = Sandbox::create();
        if !is_root() || !sandbox.program("unshare").args(["--net", "true"]).run().await.status.success() {
            skip("root, with the right to make network namespaces");
            return None;
        }
        let holder = sandbox.program("unshare").args(["--net", "sh", "-c", "echo ready; exec cat"]).spawn();
        holder.wait_to_print("ready").await;
        let network = Network { sandbox, holder };
        network.ip("link set lo up").run().await.exits(0);
        Some(network)
    }

    /// Moves the calling thread here. Call it before the thread opens a socket.
    pub fn enter(&self) -> NamespaceGuard {
        let former = File::open("/proc/thread-self/ns/net").unwrap();
        switch(&File::open(self.path()).unwrap());
        NamespaceGuard { former }
    }

    /// Makes a program run here.
    pub fn hold(&self, launch: Launch) -> Launch {
        launch.through(["nsenter", &format!("--net={}", self.path())])
    }

    /// `ip`, with these words.
    pub fn ip(&self, words: &str) -> Launch {
        self.hold(self.sandbox.program("ip").args(words.split(' ')))
    }

    /// Lays the cable `cableN`, with the address 10.0.N.1 here and 10.0.N.2 at the other end.
    pub async fn join(&self, other: &Network, n: u8) {
        let add = format!("link add cable{n} type veth peer name cable{n} netns {}", other.holder.pid());
        self.ip(&add).run().await.exits(0);
        for (end, last) in [(self, 1), (other, 2)] {
            end.ip(&format!("address add 10.0.{n}.{last}/24 dev cable{n}")).run().await.exits(0);
            end.ip(&format!("link set cable{n} up")).run().await.exits(0);
        }
    }

    /// What `readlink /proc/self/ns/net` prints here.
    pub fn id(&self) -> String {
        fs::read_link(self.path()).unwrap().display().to_string()
    }

    fn path(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.pid())
    }
}

impl Drop for NamespaceGuard {
    fn drop(&mut self) {
        switch(&self.former);
    }
}

fn switch(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}
