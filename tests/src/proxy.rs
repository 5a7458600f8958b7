//! A TCP proxy on loopback that can stall or reset the connections of chosen processes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::{fs, io};

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::harness::unused_address;

/// Passes connections on to one server, until it is dropped.
pub struct Proxy {
    address: String,
    rule: watch::Sender<Rule>,
    _task: JoinSet<()>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Pass,
    /// The connections of this process, or of all.
    Stall(Option<u32>),
    Reset(Option<u32>),
}

impl Proxy {
    /// Listens on an address of its own. The server need not be up.
    pub async fn start(server: &str) -> Proxy {
        let server: SocketAddr = server.parse().unwrap();
        assert!(server.ip().is_loopback(), "{server} is not on loopback");
        let (address, rule, mut task) = (unused_address(), watch::Sender::new(Rule::Pass), JoinSet::new());
        task.spawn(accept(TcpListener::bind(&address).await.unwrap(), server, rule.subscribe()));
        Proxy { address, rule, _task: task }
    }

    /// Where it listens.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Holds back all that a process, or everyone, sends and is sent, as a network that drops packets does.
    pub fn stall(&self, process: Option<u32>) {
        self.rule.send_replace(Rule::Stall(process));
    }

    /// Closes the connections of a process, or of everyone, and each new one at once.
    pub fn reset(&self, process: Option<u32>) {
        self.rule.send_replace(Rule::Reset(process));
    }

    /// Passes everything again. What was held back arrives late.
    pub fn heal(&self) {
        self.rule.send_replace(Rule::Pass);
    }
}

async fn accept(listener: TcpListener, server: SocketAddr, rule: watch::Receiver<Rule>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => drop(connections.spawn(relay(accepted.unwrap().0, server, rule.clone()))),
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, mut rule: watch::Receiver<Rule>) -> io::Result<()> {
    let ends = (client.peer_addr()?, client.local_addr()?);
    let applies = |process: Option<u32>| process.is_none_or(|pid| owns(pid, ends));
    let mut copy = std::pin::pin!(async {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    });
    loop {
        let current = *rule.borrow_and_update();
        let stalled = match current {
            Rule::Reset(process) if applies(process) => return Ok(()),
            Rule::Stall(process) => applies(process),
            _ => false,
        };
        tokio::select! {
            biased;
            changed = rule.changed() => changed.map_err(io::Error::other)?,
            copied = &mut copy, if !stalled => return copied,
        }
    }
}

/// Whether the process holds the socket with these local and remote addresses. All dial from one address, so only the
/// kernel can tell them apart.
fn owns(pid: u32, (local, remote): (SocketAddr, SocketAddr)) -> bool {
    let spell = |address| match address {
        SocketAddr::V4(v4) => format!("{:08X}:{:04X}", u32::from_ne_bytes(v4.ip().octets()), v4.port()),
        SocketAddr::V6(_) => unreachable!("the proxy listens on IPv4"),
    };
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let held: BTreeSet<_> = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let ends = format!("{} {}", spell(local), spell(remote));
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let mut inodes = table.lines().filter(|row| row.contains(&ends)).filter_map(|row| row.split_whitespace().nth(9));
    inodes.any(|inode| held.contains(std::path::Path::new(&format!("socket:[{inode}]"))))
}
